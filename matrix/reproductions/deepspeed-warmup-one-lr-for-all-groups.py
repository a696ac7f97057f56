import torch
from deepspeed.runtime.lr_schedules import WarmupLR

optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (1e-5, 1e-4)])
WarmupLR(optimizer, warmup_num_steps=2).step(5)
assert optimizer.param_groups[1]["lr"] != 1e-5, "the second group has the first group's rate"
