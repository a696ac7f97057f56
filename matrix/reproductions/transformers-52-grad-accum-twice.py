from tiny import compare_accumulation, make_rows, make_trainer

ratio = compare_accumulation(lambda **sizes: make_trainer(make_rows(4), **sizes))
assert abs(ratio - 1) < 0.01, ratio
