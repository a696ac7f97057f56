import torch
from tiny_deepspeed import make_engine, measure_update

engine = make_engine(gradient_accumulation_steps=1, zero_optimization={"stage": 2, "reduce_bucket_size": 64})
engine.backward(engine(torch.full((1, 8), 2.0)).sum())
update = measure_update(engine, [4.0])
assert update == 6, f"the sum of the gradients 2 and 4 is {update}"
