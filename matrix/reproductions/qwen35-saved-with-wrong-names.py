from safetensors.torch import load_file, save_file
from tiny import make_qwen35

model = make_qwen35()
model.config.save_pretrained("published")
save_file(model.state_dict(), "published/model.safetensors")
type(model).from_pretrained("published").save_pretrained("saved")
unknown = load_file("saved/model.safetensors").keys() - model.state_dict().keys()
assert not unknown, min(unknown)
