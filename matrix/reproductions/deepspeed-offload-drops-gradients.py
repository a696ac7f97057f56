from tiny_deepspeed import make_engine, measure_update

zero = {"stage": 2, "reduce_bucket_size": 64, "offload_optimizer": {"device": "cpu"}}
engine = make_engine(gradient_accumulation_steps=4, zero_optimization=zero)
update = measure_update(engine, [4.0, 8.0, 16.0, 32.0])
assert update == 15, f"the mean of the gradients 4, 8, 16 and 32 is {update}"
