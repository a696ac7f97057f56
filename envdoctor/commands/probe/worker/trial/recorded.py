"""Reads what the recorder of each rank has stored."""

from __future__ import annotations

import json
from typing import Any

import safetensors.torch
import torch

from ..reporter import SkippedError

EVALUATION = "evaluation"  # stands for a step in the key of a micro-batch


class RecordedRun:
    def __init__(self, store: Any, name: str, spec: dict[str, Any]) -> None:
        ranks, self.sharing = spec["ranks"], spec["sharing"]
        store.wait([f"{name}/done/{rank}" for rank in range(ranks)])
        if not store.check([f"{name}/0"]):
            raise SkippedError("the framework did not train through transformers' Trainer")
        self.store, self.name = store, name
        self.logs = [json.loads(store.get(f"{name}/{rank}")) for rank in range(ranks)]
        self.arguments = self.logs[0]["arguments"]
        self.steps = [int(step) for step in self.logs[0]["sums"]][1:]

    def read_weights(self, step: int) -> dict[str, Any]:
        weights = safetensors.torch.load_file(f"{self.name}-{step}.safetensors")
        return {name.rpartition(" ")[2]: weight for name, weight in weights.items()}

    def list_trained(self, step: int = 0) -> list[str]:
        weights = safetensors.torch.load_file(f"{self.name}-{step or self.steps[0]}.safetensors")
        return [name for name in weights if " " not in name]

    def read_change(self, step: int) -> Any:
        """What a step subtracted from the trained weights."""
        names = self.list_trained()
        return flatten(self.read_weights(step - 1), names) - flatten(self.read_weights(step), names)

    def read_batches(self, step: int | str | None = None, epoch: int | None = None) -> list[tuple[int, Any]]:
        """The micro-batches of a step or of an epoch, each with its rank."""
        return [
            (rank, self._read_batch(rank, number))
            for rank in range(0, len(self.logs), self.sharing)
            for number, (its_step, its_epoch) in enumerate(self.logs[rank]["batches"])
            if its_step == step or (its_epoch == epoch and its_step != EVALUATION)
        ]

    def _read_batch(self, rank: int, number: int) -> dict[str, Any]:
        """Ranks that share a micro-batch each get all of it, or else a part of each sequence."""
        parts = [
            safetensors.torch.load(self.store.get(f"{self.name}/{rank + at}/{number}"))
            for at in range(self.sharing)
        ]
        if self.sharing == 1 or "shift_labels" not in parts[-1] or parts[-1]["position_ids"][0, 0] == 0:
            return dict(parts[0])
        names = ("input_ids", "position_ids", "shift_labels")
        return {name: torch.cat([part[name] for part in parts], 1) for name in names}

    def get_logged(self, name: str, step: int) -> float | None:
        value: float | None = self.logs[0]["logged"].get(f"{name} {step}")
        return value

    def find_precision(self) -> str:
        """The lowest that the run used."""
        types = {weight.dtype for weight in self.read_weights(self.logs[0]["first_step"]).values()}
        if self.arguments.get("bf16") or torch.bfloat16 in types:
            return "bf16"
        return "fp16" if self.arguments.get("fp16") or torch.float16 in types else "fp32"


def flatten(weights: dict[str, Any], names: list[str]) -> Any:
    return torch.cat([weights[name].detach().flatten().double() for name in names])


def measure_distance(actual: Any, expected: Any) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def measure_rounding(weights: dict[str, Any], names: list[str]) -> Any:
    """For each tensor, about how far it moves when it is stored in its own precision."""
    return torch.stack([weights[n].float().norm() * torch.finfo(weights[n].dtype).eps / 3 for n in names])
