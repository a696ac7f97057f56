import torch
from deepspeed.runtime.lr_schedules import WarmupCosineLR

optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(2)], lr=0.1)
WarmupCosineLR(optimizer, total_num_steps=100, warmup_num_steps=10)
first, second = (group["lr"] for group in optimizer.param_groups)
assert first == second, (first, second)
