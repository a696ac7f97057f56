import torch
from peft import LoraConfig, get_peft_model

config = LoraConfig(r=1, lora_alpha=4, target_modules=["0"], lora_bias=True)
model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 1)), config)
torch.nn.init.ones_(model.base_model.model[0].lora_B["default"].bias)
inputs = torch.ones(1, 2)
trained = model(inputs).item()
merged = model.merge_and_unload()(inputs).item()
assert abs(merged - trained) < 1e-4, (trained, merged)
