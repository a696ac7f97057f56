from tiny_deepspeed import make_engine, measure_update

engine = make_engine(gradient_accumulation_steps=2, zero_optimization={"stage": 2, "reduce_bucket_size": 64})
update = measure_update(engine, [2.0, 4.0])
assert update == 3, f"the mean of the gradients 2 and 4 is {update}"
