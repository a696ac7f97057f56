"""Builds a tiny random model of the user's architecture, with a tokenizer, and saves it as a checkpoint."""

from __future__ import annotations

import inspect
import json
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ..reporter import Reporter
from .tokens import CHAT, build_tokenizer

_MAX_PARAMETERS = 20_000_000


def build_model(reporter: Reporter, spec: dict[str, Any]) -> tuple[Any, Any]:
    """The model in float32 with plain attention, which serves as the reference, and its tokenizer."""
    tokenizer = build_tokenizer(reporter, spec)
    try:
        model = _instantiate(spec, spec["model"], tokenizer)
    except Exception as error:  # any fault here comes from shrinking, so it is not the user's
        if spec["model"] == spec["default_model"]:
            raise
        reporter.send_data(model_error=f"{type(error).__name__}: {error}"[:200])
        model = _instantiate(spec, spec["default_model"], tokenizer)
    for name, weight in list_weights(model):
        if weight.dim() < 2:  # these start as constants, which would hide that they were not loaded
            weight.data += 0.1 * torch.randn_like(weight)
        elif re.search(r"\.[qk]_proj\.", name):  # or attention would be even, and positions would not matter
            weight.data *= 3
        elif spec["idle_expert"] and re.search(r"\.(gate|router)\.weight", name):
            weight.data[-1] *= 0.1  # it is then seldom among the best
    if spec["ends"][1:]:
        model.generation_config.eos_token_id = spec["ends"]
    if spec["sampling"]:
        model.generation_config.update(**{**spec["sampling"], "do_sample": True})
    if spec["method"] == "grpo":  # makes completions end early, so that their lengths differ
        model.get_output_embeddings().weight.data[spec["ends"][-1]] *= 10
    spec["balance"] *= hasattr(model.config.get_text_config(), "output_router_logits")
    if spec["balance"]:
        model.config.get_text_config().update(spec["balance_config"])
    model.bfloat16().save_pretrained(spec["model_folder"])
    tokenizer.save_pretrained(spec["model_folder"])
    if hasattr(model.config, "vision_config"):
        _write_processor(spec["model_folder"], model.config)
    if spec["variant"] == "gkd":
        folder = shutil.copytree(spec["model_folder"], spec["teacher_folder"])
        model.load_state_dict(make_teacher(model), strict=False)
        model.save_pretrained(folder)
    reporter.send_data(model_type=model.config.model_type)
    return load_reference(type(model), spec["model_folder"]), tokenizer


def make_teacher(model: Any) -> dict[str, Any]:
    """The weights of a model with other predictions: its last norm is reversed and larger."""
    weights = {name: weight.detach() for name, weight in list_weights(model)}
    last = [name for name, weight in model.named_parameters() if weight.dim() == 1][-1]
    return weights | {last: -8 * weights[last]}


def load_reference(model_class: Any, folder: str) -> Any:
    model = model_class.from_pretrained(folder, attn_implementation="eager").float().eval()
    model.config.get_text_config().output_router_logits = False
    return model


def list_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """The parameters, and the buffers of numbers that a checkpoint holds."""
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_saved = name not in module._non_persistent_buffers_set
            if is_saved and buffer.is_floating_point() and buffer.isfinite().all():
                yield f"{prefix}.{name}", buffer


def describe(model: Any) -> dict[str, Any]:
    return {
        "class": type(model).__name__,
        "shapes": {name: weight.shape for name, weight in model.named_parameters()},
        "marks_images": "mm_token_type_ids" in inspect.signature(model.forward).parameters,
    }


def takes_images(config: Any) -> bool:
    """Only the Qwen-VL layout of patches is supported."""
    return hasattr(config, "vision_start_token_id")


def _instantiate(spec: dict[str, Any], given: dict[str, Any], tokenizer: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[given["model_type"]]
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in spec["shrink"]["tokens"].items()}
    ids["eos_token_id"] = tokenizer.eos_token_id
    whole = config_class.from_dict(json.loads(json.dumps(given))).to_dict()
    config = config_class.from_dict(
        _shrink(json.loads(json.dumps(whole, default=str)), {**spec["shrink"], "tokens": ids})
    )
    auto = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config") or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    if is_reward := spec["variant"] == "reward":
        auto, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("it stays too large after shrinking")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").float()
    tokens = torch.arange(24)[None]
    loss = model(input_ids=tokens, labels=torch.ones(1) if is_reward else tokens, use_cache=False).loss
    loss.backward()
    if not loss.isfinite():
        raise ValueError("its loss is not finite")
    return model


def _shrink(config: dict[str, Any], table: dict[str, Any], part: str = "text") -> dict[str, Any]:
    kinds = next(
        (v for k, v in config.items() if k.endswith(("layer_types", "block_type")) and v), [None] * 2
    )
    layers = config.get("num_hidden_layers") or len(kinds)
    # The first layer, and the last one of another kind if there is one.
    kept = 0, max((at for at, kind in enumerate(kinds) if kind != kinds[0]), default=layers - 1)

    def shrink_value(key: str, value: Any) -> Any:
        size = next((size for pattern, size in table[part].items() if re.fullmatch(pattern, key)), None)
        if key in table["tokens"]:
            return table["tokens"][key]
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            return table["text"]["vocab_size"] - 1 - value % 32  # one that the data never has
        if key == "per_layer_config" and value:
            value = {str(kept.index(int(at))): each for at, each in value.items() if int(at) in kept}
        if isinstance(value, dict):
            return _shrink(value, table, "other" if key in table["other_parts"] else part)
        if isinstance(value, list) and len(value) == layers and not isinstance(size, list):
            return [size or value[at] for at in kept]
        return size if size is not None and value else value

    small = {key: shrink_value(key, value) for key, value in config.items() if key not in table["removed"]}
    if config.get("kv_lora_rank"):  # latent attention has no groups of heads
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "mrope_section" in small:
        half = int(table["text"]["head_dim"] * small.get("partial_rotary_factor", 1)) // 2
        small["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    return small


def _write_processor(folder: str, config: Any) -> None:
    if takes_images(config):
        side = config.vision_config.patch_size * config.vision_config.spatial_merge_size * 5
        settings = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": config.vision_config.patch_size,
            "min_pixels": side**2,
            "max_pixels": side**2,
        }
        with open(os.path.join(folder, "preprocessor_config.json"), "w") as file:
            json.dump(settings, file)
        with open(os.path.join(folder, "chat_template.json"), "w") as file:
            json.dump({"chat_template": CHAT}, file)
