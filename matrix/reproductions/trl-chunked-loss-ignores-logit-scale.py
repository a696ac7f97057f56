import torch
from tiny import make_rows, make_trl_trainer, measure_update
from transformers import GraniteConfig, GraniteForCausalLM


def measure(loss_type):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = GraniteForCausalLM(GraniteConfig(vocab_size=16, logits_scaling=8.0, **sizes))
    return measure_update(make_trl_trainer("SFT", make_rows(8), model=model, loss_type=loss_type))


ratio = measure("chunked_nll") / measure("nll")
assert abs(ratio - 1) < 0.01, ratio
