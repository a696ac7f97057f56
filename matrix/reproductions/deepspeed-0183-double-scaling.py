from tiny_deepspeed import make_engine, measure_update

engine = make_engine(gradient_accumulation_steps=2, zero_optimization={"stage": 1, "reduce_bucket_size": 64})
update = measure_update(engine, [2.0, 4.0], scale_wrt_gas=False)
assert update == 6, f"the sum of the gradients 2 and 4 is {update}"
