"""Notes the learning rates that the job's schedule sets, and then makes each step one that can be measured."""

from __future__ import annotations

from typing import Any


class StepControl:
    def __init__(self, trainer: Any, spec: dict[str, Any]) -> None:
        self.trainer, self.spec = trainer, spec
        self.optimizer = trainer.optimizer
        while hasattr(self.optimizer, "optimizer"):
            self.optimizer = self.optimizer.optimizer
        self.scheduled: list[tuple[Any, Any]] = []
        self.rate = 0.0

    def begin(self, size: float, decay: float, limit: float) -> list[float]:
        """The step subtracts `size` times the gradient, which is clipped at `limit`, and a part of the weights.

        That part is `decay` times the group's relative learning rate, and twice that if the job decays the group.
        So one step shows, under any sharding, which rate and which decay each weight gets.
        """
        groups, arguments = self.optimizer.param_groups, self.trainer.args
        self.scheduled = [(group["lr"], group["weight_decay"]) for group in groups]
        self.rate = size * self.spec["arguments"]["adam_epsilon"]
        highest = max(group["lr"] for group in groups)
        for group in groups:
            share = group["weight_decay"] / arguments.weight_decay if arguments.weight_decay else 0
            part = decay * (1 + share) * (group["lr"] / highest if highest else 1)
            group.update(lr=self.rate, weight_decay=float(part / self.rate))
        arguments.max_grad_norm = limit
        if self.trainer.is_deepspeed_enabled:  # it has copied the limit
            engine = self.trainer.model_wrapped
            engine._config.gradient_clipping = engine.optimizer.clip_grad = limit
        return [float(rate) for rate, _ in self.scheduled]

    def end(self) -> None:
        """Puts back what the scheduler has not replaced, so that a checkpoint holds the job's own values."""
        for group, (rate, decay) in zip(self.optimizer.param_groups, self.scheduled, strict=False):
            group.update(lr=rate if group["lr"] == self.rate else group["lr"], weight_decay=decay)

    def sum_second_moments(self) -> float:
        """Adam's second moments add up over all steps, so they show whether a resume restored them."""
        states = getattr(self.optimizer, "state", {}).values()
        moments = [state["exp_avg_sq"] for state in states if "exp_avg_sq" in state]
        return sum(
            float((each.to_local() if hasattr(each, "to_local") else each).float().sum()) for each in moments
        )
