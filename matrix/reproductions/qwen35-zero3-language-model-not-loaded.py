from tiny import make_qwen35
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.deepspeed import _apply_weight_conversions_to_state_dict

model = make_qwen35()
saved = dict(model.state_dict())
loaded = _apply_weight_conversions_to_state_dict(model, saved, get_model_conversion_mapping(model))
lost = model.state_dict().keys() - loaded.keys()
assert not lost, f"the ZeRO-3 loader drops {min(lost)}"
