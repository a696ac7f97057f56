import torch
from deepspeed.runtime.lr_schedules import WarmupLR

optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-5)
WarmupLR(optimizer, warmup_num_steps=2).step(5)
assert optimizer.param_groups[0]["lr"] == 1e-5, optimizer.param_groups[0]["lr"]
