"""Says what the difference between the updates and those of the reference means."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from envdoctor.commands.probe.trial.faults import SUBJECTS, Fault, Verdict
from envdoctor.commands.probe.trial.plan import Table
from envdoctor.model.facts import Unchecked
from envdoctor.wording import format_list

_ALIKE = 0.15  # two factors that differ by less count as equal
_MAX_ROUNDING = 0.15  # above this, rounding of the weights hides too much of the update
_WRONG_TENSOR = 0.45  # the relative error of one tensor's update


def _is_wrong(update: Table, tolerance: float, is_stable: bool) -> bool:
    """After a step as large as the trial's, DPO and GRPO are not stable: rounding affects them much more."""
    if is_stable and update["worst_error"] > _WRONG_TENSOR + 4 * update["rounding"]:
        return True
    return bool(update["error"] > (tolerance if is_stable else 3 * tolerance) + 2 * update["rounding"])


def judge_updates(updates: list[Table], spec: Table, tolerance: float, verdict: Verdict) -> Iterator[Fault]:
    if False in [update["finite"] for update in updates]:
        yield Fault("trial-wrong-update", "The weights become NaN or infinite", is_always_wrong=True)
        return
    usable = [update for update in updates if update.get("rounding", 1) < _MAX_ROUNDING]
    stable = [u for at, u in enumerate(updates) if spec["method"] == "sft" or not at or u.get("is_small")]
    if {"num_iterations", "steps_per_generation"} & {*spec["arguments"]}:
        stable = stable[:1]  # later, rounding decides which tokens are clipped
    if spec["arguments"].get("steps_per_generation", spec["accumulation"]) != spec["accumulation"]:
        stable = []  # tokens are counted for each generation, and not for each step
    # The first step is the most exact one, unless rounding can change the choice of experts.
    exact = [] if spec["has_experts"] else updates[:1]
    wrong = [u for u in usable if _is_wrong(u, tolerance * (0.5 if u in exact else 1), u in stable)]
    full = [update for update in wrong if update["batches"] == spec["accumulation"]]
    if spec.get("balance") and usable and "balance" not in usable[0]:
        verdict.unchecked.append(
            Unchecked("the routers' balancing loss", "the reference could not measure it")
        )
    yield from _judge_balance([each for each in usable[:1] if "balance" in each])
    if full or (wrong and all(update["batches"] != spec["accumulation"] for update in usable)):
        yield _describe_update((full or wrong)[0], spec, tolerance)
        return
    if wrong:
        yield _as_short_window(_describe_update(wrong[0], spec, tolerance))
    else:
        yield from _judge_logs([each for each in usable if each["batches"] == spec["accumulation"]])
    _record_right_updates([each for each in usable if each not in wrong], len(updates), verdict)


def _judge_balance(updates: list[Table]) -> Iterator[Fault]:
    for factor in (each["balance"] for each in updates if not 0.65 < each["balance"] < 1.5):
        effect = "no effect" if abs(factor) < 0.1 else f"{factor:.2g} times the weight that the job gives it"
        yield Fault("trial-wrong-update", f"The routers' balancing loss has {effect}", "", "warning")


def _as_short_window(fault: Fault) -> Fault:
    summary = f"In the short last step of an epoch, {fault.summary[0].lower()}{fault.summary[1:]}"
    return fault._replace(rule_id="trial-short-window", summary=summary, severity="note")


def _record_right_updates(right: list[Table], total: int, verdict: Verdict) -> None:
    if errors := [each["error"] for each in right]:
        verdict.passed.append(
            f"{len(errors)} of {total} updates are within {max(errors):.1%} of the reference"
        )
    elif total:
        verdict.unchecked.append(Unchecked(SUBJECTS["update"], "rounding errors hide too much of it"))


def _judge_logs(updates: list[Table]) -> Iterator[Fault]:
    for key, rule_id, what in (
        ("logged_norm_ratio", "trial-wrong-norm", "gradient norm"),
        ("logged_loss_ratio", "trial-wrong-loss", "loss"),
    ):
        ratios = [each[key] for each in updates if each[key]]
        if ratios and all(abs(ratio - 1) > 2 * _ALIKE for ratio in ratios):
            yield Fault(
                rule_id, f"The {what} is reported as {ratios[0]:.2g} times its true value", "", "warning"
            )


def _describe_update(update: Table, spec: Table, tolerance: float) -> Fault:
    detail = (
        f"Against plain torch, the update has {update['norm_ratio']:.3g} times the length, a cosine of "
        f"{update['cosine']:.2f} and a relative error of {update['error']:.2f}."
    )
    if update["norm_ratio"] < 0.01:
        return Fault("trial-wrong-update", "The weights do not change", detail)
    if update["is_unchanged"] and not spec["has_experts"]:  # rounding can leave an expert unused
        return Fault("trial-wrong-update", f"The optimizer does not change {update['worst_tensor']}", detail)
    if name := update.get("ignored"):
        return Fault("trial-wrong-update", f"The loss ignores {name}", detail)
    if update["error"] < min(tolerance, update["worst_error"] / 4):
        detail = f"Against plain torch, it has a relative error of {update['worst_error']:.2f}."
        summary = f"The update of {update['worst_tensor']} is wrong"
        return Fault("trial-wrong-update", summary, detail, is_certain=spec["method"] == "sft")
    if update["micro_batch_mean_error"] < min(3 * tolerance + 2 * update["rounding"], update["error"] / 2):
        summary = "Every micro-batch has the same weight, however many tokens it has"
        detail += " This matters if your samples differ in length."
        # For some model classes, Trainer does this on purpose.
        return Fault(
            "trial-uneven-weighting", summary, detail, "warning" if update["counts_tokens"] else "note"
        )
    # A lost micro-batch with few tokens changes the whole update only a little.
    is_lost = any(factor is not None and abs(factor) < _ALIKE / 3 for factor in update["factors"])
    is_explained = update["unexplained"] < min(2 * tolerance, update["error"] / 3)
    if is_explained and (is_lost or update["error"] > _ALIKE):
        # No setting is meant to scale the gradients by the number of accumulation steps.
        scale, steps = max(update["norm_ratio"], 1 / update["norm_ratio"]), spec["accumulation"]
        is_by_steps = steps > 2 and update["cosine"] > 0.99 and abs(scale / steps - 1) < 0.05
        summary = describe_factors(update["factors"], update["batches"])
        return Fault("trial-wrong-update", summary, detail, is_always_wrong=is_by_steps)
    # Only the loss of SFT has one definition. For the others, the reference may not know a newer variant.
    return Fault("trial-wrong-update", "The gradients are wrong", detail, is_certain=spec["method"] == "sft")


def describe_factors(factors: list[Any], window: int) -> str:
    """`factors` says how many times each micro-batch counts, rank by rank. None stands for an empty one."""
    known = {divmod(at, window): factor for at, factor in enumerate(factors) if factor is not None}
    largest = max(known.values(), key=abs)
    if all(abs(factor / largest - 1) < _ALIKE for factor in known.values()):
        scale = statistics.median(known.values())
        if scale < 0:
            return "The gradients have the wrong sign"
        return f"Gradients are {float(f'{max(scale, 1 / scale):.2g}'):g} times too {'large' if scale > 1 else 'small'}"
    counted = [place for place, factor in known.items() if abs(factor / largest) > _ALIKE / 3]
    ranks, positions = ({place[part] for place in counted} for part in (0, 1))
    lost_ranks, lost = (
        sorted({place[0] for place in known} - ranks),
        sorted({place[1] for place in known} - positions),
    )
    if lost and positions in ({0}, {window - 1}):
        return f"Only the {'first' if 0 in positions else 'last'} micro-batch of each step counts"
    if lost:
        return f"The gradient of micro-batch {format_list(str(at + 1) for at in lost)} of {window} is lost"
    if lost_ranks:
        return f"The gradients of rank {format_list(map(str, lost_ranks))} are lost"
    return f"Micro-batches count between {min(known.values()):.2g} and {max(known.values()):.2g} times, not once each"
