import torch
from trl import GKDTrainer

student, teacher, beta = torch.tensor([0.9, 0.1]), torch.tensor([0.2, 0.8]), 0.1
mixture = beta * teacher + (1 - beta) * student
expected = beta * teacher @ (teacher / mixture).log() + (1 - beta) * student @ (student / mixture).log()
loss = GKDTrainer.generalized_jsd_loss(student.log()[None, None], teacher.log()[None, None], beta=beta)
assert torch.isclose(loss, expected), (loss, expected)
