"""Writes a LoRA adapter, and adds adapters to the weights that they adapt, without peft."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from typing import Any

import safetensors.torch
import torch

from ..reporter import SkippedError

_PART = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save)\.(\w+)(\.\w+)?")


def write_adapter(model: Any, folder: str, options: dict[str, Any]) -> dict[str, Any]:
    """Stands for an adapter from an earlier job. Returns the weights that it changes, with it added."""
    saved: dict[str, Any] = {}
    changed, rank = {}, options["r"]
    for name, weight in model.named_parameters():
        if re.fullmatch(options["layers"], layer := name.removesuffix(".weight")):
            shapes = (rank, weight.shape[1]), (len(weight), rank)
            down, up = ((0.04 * torch.randn(shape)).bfloat16().float() for shape in shapes)
            saved |= {f"base_model.model.{layer}.lora_A.weight": down}
            saved |= {f"base_model.model.{layer}.lora_B.weight": up}
            changed[name] = weight.detach() + options["lora_alpha"] / rank * up @ down
    if not saved:
        raise SkippedError("the trial cannot make an adapter for this architecture")
    os.makedirs(folder, exist_ok=True)
    safetensors.torch.save_file(saved, os.path.join(folder, "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": options["lora_alpha"]}
    with open(os.path.join(folder, "adapter_config.json"), "w") as file:
        json.dump(config | {"target_modules": options["layers"]}, file)
    return changed


def merge_adapter(weights: dict[str, Any], names: Collection[str], log: dict[str, Any]) -> dict[str, Any]:
    """`names` are those of the plain model, and `log` is the recorder's."""
    weights = weights | {name: weights[first] for name, first in log["aliases"].items()}
    merged = {name: weights[name] for name in names if name in weights}
    for name in sorted(weights.keys() - merged.keys()):
        parts = _PART.fullmatch(name)
        if not parts:
            raise SkippedError(f"the reference does not know the weight {name}")
        module, kind, adapter, suffix = parts.groups()
        if adapter != "default":
            continue
        if kind == "modules_to_save":
            merged[module + suffix] = weights[name]
        elif suffix == ".bias":
            raise SkippedError("the reference does not know adapters with a bias")
        elif kind.endswith("A"):
            down, up = weights[name], weights[name.replace(kind, kind[:-1] + "B")] * log["scales"][module]
            target = f"{module}.weight"
            if target in merged:
                change = up @ down
            else:
                target, change = _multiply_experts(module, down, up, merged)
            if "embedding" in kind or change.shape != merged[target].shape:
                change = change.mT
            whole = merged[target] + change
            if (length := weights.get(f"{module}.lora_magnitude_vector.default.weight")) is not None:  # DoRA
                whole = whole * (length / whole.detach().norm(dim=1))[:, None]
            merged[target] = whole
    return merged


def _multiply_experts(module: str, down: Any, up: Any, weights: dict[str, Any]) -> tuple[str, Any]:
    """A module of experts has several weights, each with one matrix for each expert. Their shapes differ."""
    for name, weight in weights.items():
        is_own = name.rpartition(".")[0] == module.replace(".base_layer", "")
        if is_own and sorted(weight.shape[1:]) == sorted((len(up), down.shape[1])):
            factors = up.view(len(up), -1, len(weight)), down.view(len(weight), -1, down.shape[1])
            return name, torch.einsum("ore,eri->eoi", *factors)
    raise SkippedError(f"the reference does not know the adapter of {module}")
