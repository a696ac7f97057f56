import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_mask_to_padding_states

states = apply_mask_to_padding_states(torch.ones(1, 2, 1), torch.tensor([[0, 1]]))
assert states.flatten().tolist() == [0, 1], "the padding reaches the linear attention"
