import torch
from tiny_deepspeed import make_engine, measure_update

update = measure_update(make_engine(torch.bfloat16, bf16={"enabled": True}), [2.0, 4.0])
assert update == 6, f"two steps with the gradients 2 and 4 move the weight by {update}"
