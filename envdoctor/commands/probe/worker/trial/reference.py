"""The tiny model in float32 on the CPU, with no sharding, padding or accumulation.

The trial runs Adam with no momentum and a huge epsilon, so each update is the gradient times a constant.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..reporter import SkippedError
from .adapters import merge_adapter
from .losses import LOSSES, Loss, TokenSequence, split_sequences
from .model import list_weights, make_teacher
from .recorded import EVALUATION, RecordedRun, flatten, measure_distance, measure_rounding

_BALANCE = "load_balancing_loss_func"
_SUSPICIOUS = 0.03  # a relative error above which the effect of rounding is measured


class Reference:
    def __init__(self, model: Any, run: RecordedRun, spec: dict[str, Any]) -> None:
        self.model, self.run, self.spec = model, run, spec
        run.arguments["loss_type"] = run.arguments.get("loss_type") or spec.get("loss_type")
        # LLaMA-Factory keeps use_dft_loss outside of the trainer.
        run.arguments.update(use_dft_loss=spec["arguments"].get("use_dft_loss"), variant=spec["variant"])
        run.arguments["fits_prompt"] = spec.get("fits_prompt")
        self.base = {name: weight.detach() for name, weight in list_weights(model)}
        adapter = spec["adapter"]
        adapted = dict.fromkeys(adapter["roles"], self.base | adapter["weights"]) if adapter else {}
        self.initial = adapted.get("policy", self.base)
        # The weights of the job's own reference model, or of its teacher.
        self.anchor = make_teacher(model) if spec["variant"] == "gkd" else adapted.get("reference", self.base)
        self.image_token = getattr(model.config, "image_token_id", None)

    def merge_adapter(self, weights: dict[str, Any]) -> dict[str, Any]:
        if not self.spec["lora"]:
            return {name: weights[name].float() for name in self.initial}
        weights = {name: weight.float() for name, weight in weights.items()}
        return merge_adapter(weights, self.model.state_dict(), self.run.logs[0])

    def _forward(self, weights: dict[str, Any], sequence: TokenSequence, **options: bool) -> Any:
        inputs = {"input_ids": sequence.ids[None], "use_cache": False, **sequence.inputs, **options}
        inputs["attention_mask"] = torch.ones_like(sequence.ids[None])  # or image positions look like packing
        if sequence.inputs and self.spec["built"]["marks_images"]:
            inputs["mm_token_type_ids"] = (sequence.ids[None] == self.image_token).int()
        is_tied = weights.keys() == self.initial.keys()  # an adapter can change one of two tied weights
        return torch.func.functional_call(self.model, weights, (), inputs, tie_weights=is_tied)

    def score(
        self, weights: dict[str, Any], sequence: TokenSequence, temperature: float = 1, smoothing: float = 0
    ) -> Any:
        logits = self._forward(weights, sequence).logits[0]
        if self.spec["variant"] == "reward":
            return logits
        logps = (logits[:-1] / temperature).log_softmax(-1)
        if self.spec["variant"] == "gkd":  # it compares whole distributions
            return logps[sequence.targets[1:]]
        logps = (1 - smoothing) * logps.gather(1, sequence.ids[1:, None])[:, 0] + smoothing * logps.mean(1)
        return logps[sequence.targets[1:]]

    def _require_known_loss(self, batch: dict[str, Any]) -> None:
        arguments = self.run.arguments
        for name, known in self.spec["known_loss"].items():
            value = arguments.get(name)
            if value and any(each not in known for each in (value if isinstance(value, list) else [value])):
                raise SkippedError(f"the reference has no loss for {name}={value}")
        corrected = self.spec["uses_engine"] and arguments.get("vllm_importance_sampling_correction")
        if corrected and "importance_sampling_ratio" not in batch:
            raise SkippedError("the reference has no loss for this importance sampling correction")

    def compare_update(self, step: int) -> dict[str, Any]:
        run, names = self.run, self.run.list_trained()
        batches, actual = run.read_batches(step), run.read_change(step) / run.logs[0]["step_size"]
        result: dict[str, Any] = {
            "batches": len(batches) // len({rank for rank, _ in batches} or {0}),
            "finite": bool(actual.isfinite().all()),
        }
        if not result["finite"]:
            return result
        run.arguments["is_first_step"] = step == 1
        if not batches:
            raise SkippedError("no micro-batch was recorded")
        before = run.read_weights(step - 1)
        if run.arguments.get("sync_ref_model") and step > 1:
            if self.spec["lora"]:
                raise SkippedError("the reference does not know sync_ref_model with an adapter")
            share = run.arguments["ref_model_mixup_alpha"]
            self.anchor = {name: old.lerp(before[name].float(), share) for name, old in self.anchor.items()}
        leaves = {name: weight.float().requires_grad_(name in names) for name, weight in before.items()}
        gradients, losses = self._differentiate(batches, leaves, names, torch.float32)
        if not (gradients.any() and all(loss.weightings for loss in losses)):
            return result
        ranks, counts = [rank for rank, _ in batches], [loss.size for loss in losses]
        factors = {kind: _weigh(kind, ranks, counts) for kind in ("job", "rank", "micro-batch", "position")}
        if self.spec["balance"] and hasattr(sys.modules[self.model.__module__], _BALANCE):
            # The routers' loss is measured and then taken out, so that the rest is compared as usual.
            rows = torch.stack(
                [_flatten_gradient(self._balance(b, leaves), leaves, names) for _, b in batches]
            )
            both = torch.cat([rows, gradients])
            shares = (torch.linalg.pinv(both @ both.T) @ (both @ actual))[: len(rows)]
            if rows.mean(0).norm() > 0.1 * (factors["job"] @ gradients).norm():
                result["balance"] = float(shares.sum())
            actual = actual - shares @ rows
        errors = {kind: measure_distance(actual, each @ gradients) for kind, each in factors.items()}
        best = factors[min(losses[0].weightings, key=errors.__getitem__)]
        expected = best @ gradients
        noise = measure_rounding(run.read_weights(step), names) / run.logs[0]["step_size"]
        rounding = float(noise.norm() / expected.norm())
        if measure_distance(actual, expected) > _SUSPICIOUS and run.find_precision() != "fp32":
            # How far the reference itself moves in bf16. A router that is near a tie can move it a lot.
            rounded = self._differentiate(batches, leaves, names, torch.bfloat16)[0]
            rounding += measure_distance(best @ rounded, expected)
        loss = float(best @ torch.stack([each.total.detach().double() for each in losses]))
        if measure_distance(actual, expected) > _SUSPICIOUS + 2 * rounding:
            result["ignored"] = self._find_ignored(batches, leaves, names, actual, best, expected)
        return {
            **result,
            **_explain(actual, gradients * best[:, None]),
            **_find_worst_tensor(actual, expected, {name: before[name].numel() for name in names}, noise),
            "rounding": rounding,
            "is_small": run.logs[0]["step_size"] < self.spec["step_size"],
            "micro_batch_mean_error": min(errors["micro-batch"], errors["position"]),
            "counts_tokens": run.logs[0]["counts_tokens"],
            "logged_norm_ratio": (run.get_logged("grad_norm", step) or 0) / float(expected.norm()),
            # The loss of GRPO is near zero, and that of DPO can be.
            "logged_loss_ratio": (run.get_logged("loss", step) or 0) / loss if loss > 0.3 else 0,
            **dict.fromkeys(("logged_norm_ratio", "logged_loss_ratio") if self.spec["balance"] else (), 0),
        }

    def _find_ignored(
        self,
        batches: list[Any],
        leaves: dict[str, Any],
        names: list[str],
        actual: Any,
        best: Any,
        expected: Any,
    ) -> str:
        """A setting of the loss without which the reference gives the actual update."""
        given = self.run.arguments
        for name, off in self.spec["loss_settings"].items():
            if given.get(name) and given[name] != off:
                gradients = self._differentiate(batches, leaves, names, torch.float32, **{name: off})[0]
                if measure_distance(actual, best @ gradients) < measure_distance(actual, expected) / 4:
                    return str(name)
        return ""

    def _balance(self, batch: Any, leaves: dict[str, Any]) -> Any:
        """The loss that makes the routers use all experts, as the architecture defines it."""
        weights, sequences = self.merge_adapter(leaves), split_sequences(batch, self.image_token)
        layers = [self._forward(weights, each, output_router_logits=True).router_logits for each in sequences]
        logits = tuple(map(torch.cat, zip(*layers, strict=True)))
        chosen = self.model.config.get_text_config().num_experts_per_tok
        loss = getattr(sys.modules[self.model.__module__], _BALANCE)(logits, logits[0].shape[-1], chosen)
        return self.spec["balance"] * loss

    def _compute_loss(
        self, batch: Any, leaves: dict[str, Any], dtype: Any = torch.float32, **changed: Any
    ) -> Loss:
        self._require_known_loss(batch)
        arguments = self.run.arguments | changed
        temperature = arguments.get("temperature", 1) if self.spec["method"] == "grpo" else 1
        smoothing = arguments.get("label_smoothing_factor", 0) if self.spec["method"] == "sft" else 0
        weights, first = (
            {n: w.to(dtype) for n, w in each.items()} for each in (self.merge_adapter(leaves), self.anchor)
        )

        def score(sequence: TokenSequence, initial: bool = False) -> Any:
            return self.score(first if initial else weights, sequence, temperature, smoothing)

        compute = LOSSES.get(self.spec["variant"], LOSSES[self.spec["method"]])
        return compute(split_sequences(batch, self.image_token), batch, score, arguments)

    def _differentiate(
        self, batches: list[Any], leaves: dict[str, Any], names: list[str], dtype: Any, **changed: Any
    ) -> tuple[Any, list[Loss]]:
        """One row of gradients for each micro-batch."""
        rows, losses = [], []
        for _, batch in batches:
            losses.append(self._compute_loss(batch, leaves, dtype, **changed))
            rows.append(_flatten_gradient(losses[-1].total, leaves, names))
        return torch.stack(rows), losses

    def compare_evaluation(self) -> dict[str, Any]:
        """Trainers weigh the batches in different ways, and each way gives a value within their range."""
        logged, weights = self.run.get_logged("eval_loss", 1), self.run.read_weights(1)
        is_unknown = self.spec["method"] == "grpo" or self.spec["variant"] == "kto" or self.spec["balance"]
        is_unknown = is_unknown or self.spec["variant"] == "gkd" or self.run.arguments.get("sync_ref_model")
        if logged is None:
            return {}
        if is_unknown:
            raise SkippedError("the reference cannot compute it for this loss")
        losses = [self._compute_loss(batch, weights) for _, batch in self.run.read_batches(EVALUATION)]
        means = [float(loss.total) / loss.size for loss in losses]
        return {"logged": logged, "lowest": min(means), "highest": max(means)}

    def compare_generation(self) -> dict[str, Any]:
        """For each step: the mean difference in log-probability to the trainer's weights, and to the first ones."""
        gaps: dict[int, list[Any]] = {}
        temperatures = {1, self.run.arguments.get("temperature", 1)}  # engines report before or after it
        batches = self.run.read_batches(epoch=1)
        trained = [each for _, batch in batches for each in split_sequences(batch, self.image_token)]
        images = {tuple(each.ids[~each.targets].tolist()): each.inputs for each in trained}
        for step, prompt, tokens, logps in (rollout for log in self.run.logs for rollout in log["rollouts"]):
            ids, inputs = torch.tensor(prompt + tokens), images.get(tuple(prompt), {})
            if not tokens or (self.image_token in prompt and not inputs):
                continue
            sequence = TokenSequence(ids, torch.arange(len(ids)) >= len(prompt), inputs)
            candidates = [self.merge_adapter(self.run.read_weights(step)), self.initial]
            scores = [torch.stack([self.score(w, sequence, t) for t in temperatures]) for w in candidates]
            gaps.setdefault(step, []).append((torch.stack(scores) - torch.tensor(logps)).abs())
        if not gaps:
            raise SkippedError("the framework did not call the generate method of vllm or transformers")
        return {str(step): torch.cat(each, 2).mean(2).amin(1).tolist() for step, each in gaps.items()}


def _flatten_gradient(loss: Any, leaves: dict[str, Any], names: list[str]) -> Any:
    found = torch.autograd.grad(loss, [leaves[n] for n in names], allow_unused=True) if loss.grad_fn else ()
    used = {name: each for name, each in zip(names, found, strict=False) if each is not None}
    return flatten({name: used.get(name, torch.zeros_like(leaves[name])) for name in names}, names)


def _weigh(weighting: str, ranks: list[int], counts: list[int]) -> Any:
    """Each micro-batch's factor, if the loss is averaged within each group of this kind, and then over the groups."""
    groups = {
        "job": [0] * len(ranks),
        "rank": ranks,
        "micro-batch": list(range(len(ranks))),
        "position": [ranks[:at].count(rank) for at, rank in enumerate(ranks)],  # in the step, over all ranks
    }[weighting]
    totals = dict.fromkeys(groups, 0)
    for at, group in enumerate(groups):
        totals[group] += counts[at]
    return torch.tensor([1 / max(totals[group], 1) / len(totals) for group in groups], dtype=torch.float64)


def _explain(actual: Any, parts: Any) -> dict[str, Any]:
    """`factors` says how many times each micro-batch counts in the actual update. It is None for an empty one."""
    expected = parts.sum(0)
    factors = torch.linalg.pinv(parts @ parts.T) @ (parts @ actual)
    visible = parts.norm(dim=1) > 0.02 * expected.norm()
    return {
        "error": measure_distance(actual, expected),
        "norm_ratio": float(actual.norm() / expected.norm()),
        "cosine": float(torch.nn.functional.cosine_similarity(actual, expected, dim=0)),
        "factors": [round(float(factor), 3) if visible[at] else None for at, factor in enumerate(factors)],
        "unexplained": measure_distance(factors @ parts, actual),
    }


def _find_worst_tensor(actual: Any, expected: Any, sizes: dict[str, int], noise: Any) -> dict[str, Any]:
    """A small tensor can be all wrong while the whole update is nearly right."""
    pairs = zip(sizes, actual.split([*sizes.values()]), expected.split([*sizes.values()]), noise, strict=True)
    errors = {
        name: (measure_distance(got, wanted), not got.any())
        for name, got, wanted, rounding in pairs
        if wanted.norm() > max(10 * rounding, 0.005 * expected.norm())
    }
    worst = max(errors, key=errors.__getitem__, default="")
    error, is_unchanged = errors.get(worst, (0, False))
    return {"worst_tensor": worst, "worst_error": error, "is_unchanged": is_unchanged}
