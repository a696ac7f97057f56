import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model

model, inputs = make_model(), torch.tensor([[4, 5]])
before = model(inputs).logits
config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
after = get_peft_model(model, config)(inputs).logits
assert torch.allclose(before, after), "a new adapter changed the output"
