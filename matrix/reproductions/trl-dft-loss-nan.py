from types import SimpleNamespace

import torch
from trl.trainer.sft_trainer import dft_loss

outputs = SimpleNamespace(logits=torch.zeros(1, 3, 4))
loss = dft_loss(outputs, torch.full((1, 3), -100), torch.tensor(0))
assert loss == 0, loss
