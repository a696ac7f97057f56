"""Says what the measurements of one attempt mean."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from envdoctor.commands.probe.trial.faults import SUBJECTS, Fault, Verdict
from envdoctor.commands.probe.trial.plan import Table, load_tables
from envdoctor.commands.probe.trial.updates import judge_updates
from envdoctor.model.facts import Unchecked
from envdoctor.wording import format_list

_LABEL_FAULTS = {
    "cut": "Answers are cut short, or belong to another prompt",
    "answer": "Tokens of the answer are left out of the loss",
    "prompt": "The prompt is trained as if it were the answer",
    "history": "Earlier turns of a conversation have the wrong labels",
    "end": "The end of the answer is not trained, so the model does not learn to stop",
}
# Not every job's data has such samples.
_PART_FAULTS = {
    "dropped": "A sample above the length limit is dropped, although it should be truncated",
    "not cut": "A sample above the length limit is not truncated",
    "lost system": "The system prompt does not reach the model",
    "lost reply": "Earlier turns of a conversation do not reach the model",
    "lost reasoning": "The reasoning of an answer does not reach the model",
    "lost call": "A tool call does not reach the model",
    "lost result": "The result of a tool does not reach the model",
    "wrong system": "The system prompt is trained",
    "wrong reasoning": "The reasoning of an answer is left out of the loss",
    "wrong call": "A tool call is left out of the loss",
    "wrong result": "The result of a tool is trained",
}


def judge(results: Mapping[str, Table], spec: Table) -> Verdict:
    """`results` comes from worker/trial/compare.py, by the name of the comparison."""
    verdict = Verdict([], [], [])
    measured = {}
    for name, result in results.items():
        if "unchecked" in result:
            verdict.unchecked.append(Unchecked(SUBJECTS[name.split()[0]], result["unchecked"]))
        elif result:
            measured[name] = result
    tolerance = load_tables()["common"]["tolerance"][measured.get("precision", {}).get("name", "bf16")]
    updates = [result for name, result in measured.items() if name.startswith("update")]
    right = []
    for name, subject in SUBJECTS.items():
        if name == "update":
            faults = list(judge_updates(updates, spec, tolerance, verdict))
        elif name in measured and name in _JUDGES:
            context = {"tolerance": tolerance, "subject": subject}
            context["has_faults"] = any(each.comparison == SUBJECTS["update"] for each in verdict.faults)
            faults = list(_JUDGES[name](measured[name], spec | context))
            right += [] if faults else [subject]
        else:
            continue
        verdict.faults.extend(fault._replace(comparison=subject) for fault in faults)
    if right:
        verdict.passed.append(f"no fault in {format_list(right, len(right))}")
    shrunk = measured.get("decay", {}).get("shrunk", {})
    if flags := [flag for flag in spec["rates"] if not {flag, ""} <= shrunk.keys()]:
        why = "the trial needs to train both that part and the language model to compare their rates"
        verdict.unchecked.append(Unchecked(f"the effect of {', '.join(flags)}", why))
    gaps = measured.get("engine", {}).values()
    if gaps and spec["uses_engine"] and max(gap[1] for gap in gaps) < 2 * _get_engine_tolerance():
        verdict.unchecked.append(Unchecked("the weight sync", "the weights changed too little to show it"))
    return verdict


def _judge_weights(result: Table, spec: Table) -> Iterator[Fault]:
    if result["wrong"]:
        detail = f"{result['wrong']} of {result['total']} tensors differ, such as {result['first']}."
        if spec["subject"] == SUBJECTS["loaded"]:
            yield Fault("trial-wrong-load", "The loaded weights differ from the checkpoint", detail)
        else:
            summary = f"{spec['subject'].capitalize()} differ from the trained ones"
            yield Fault("trial-wrong-checkpoint", summary, detail, is_always_wrong=True)


def _judge_trained(result: Table, spec: Table) -> Iterator[Fault]:
    for part, is_trained in result["parts"].items():
        if is_trained != spec["trained_parts"].get(part, is_trained):
            what = "trains the {}, which it should freeze" if is_trained else "does not train the {}"
            yield Fault("trial-wrong-update", f"The job {what.format(part)}", "", "warning")
    if names := result["not_adapted"]:
        detail = f"{len(names)} layers that its targets select have none, such as {names[0]}."
        yield Fault("trial-wrong-update", "Some layers get no LoRA adapter", detail, "warning")
    if names := result["stopped"]:
        detail = f"{len(names)} tensors are frozen after a save or an evaluation, such as {names[0]}."
        yield Fault("trial-wrong-update", "Some weights stop training during the run", detail)
    for name in result["moved"]:
        yield Fault("trial-wrong-update", f"The frozen weight {name} changes")


def _judge_merged(result: Table, spec: Table) -> Iterator[Fault]:
    if result["error"] > 0.1:
        summary = "After the saved adapter is merged, the model differs from the trained one"
        detail = (
            f"What the adapter adds to the log-probabilities has a relative error of {result['error']:.2f}."
        )
        yield Fault("trial-wrong-checkpoint", summary, detail, "warning", is_always_wrong=True)


def _judge_ranks(result: Table, spec: Table) -> Iterator[Fault]:
    for step in result["differ_at"][:1]:
        when = f"after step {step}" if step else "before the first step"
        yield Fault("trial-ranks-differ", f"The ranks have different weights {when}", is_always_wrong=True)


def _judge_samples(result: Table, spec: Table) -> Iterator[Fault]:
    """GRPO drops the last incomplete batch of prompts, and packing can cut a prompt in two."""
    share = 0.6 if spec["generates"] else 0.85 if spec["packs"] else 0.95
    if result["total"] and result["distinct"] < spec["samples"] * share:
        detail = f"In one epoch, the model saw {result['distinct']} of {spec['samples']} samples."
        copies = spec["group"] if spec["method"] == "grpo" else 1 + spec["has_pairs"]
        what = "repeated, and others are lost" if result["total"] > result["distinct"] * copies else "lost"
        yield Fault("trial-wrong-samples", f"Some samples are {what}", detail)
    elif result["total"] and result["same_order"] and spec["has_epochs"] and spec["shuffles"]:
        yield Fault("trial-wrong-samples", "Every epoch has the samples in the same order", "", "warning")


def _judge_labels(counts: Table, spec: Table) -> Iterator[Fault]:
    for name, summary in _LABEL_FAULTS.items():
        share = (0.5 if name == "cut" else 0.1) if spec["packs"] else 0  # a packed row can end anywhere
        if counts.get(name, 0) > share * counts["total"]:
            yield Fault(
                "trial-wrong-labels", summary, f"It happens in {counts[name]} of {counts['total']} sequences."
            )
    may_split = spec["arguments"].get("packing_strategy", "bfd") != "bfd"
    for name, summary in _PART_FAULTS.items():
        if counts.get(name, 0) > (0.05 * counts["total"] if spec["packs"] else 0):
            detail = f"It happens in {counts[name]} of {counts['total']} sequences."
            yield Fault("trial-wrong-labels", summary, detail, "warning")
    is_wrapped = spec["arguments"].get("packing_strategy") == "wrapped"
    if counts.get("joined") and spec.get("separates_samples") and not is_wrapped:
        detail = f"In {counts['joined']} sequences, nothing tells the model where the next sample starts."
        yield Fault("trial-wrong-labels", "Packed samples attend to each other", detail, "warning")
    if counts.get("orphan") and spec.get("keeps_samples_whole") and not may_split:
        summary = "A long sample is split, and its rest is trained without the prompt"
        yield Fault("trial-wrong-labels", summary, "", "warning")


def _judge_sampling(result: Table, spec: Table) -> Iterator[Fault]:
    changes = [f"{name} is {used:g} instead of {given:g}" for name, (given, used) in result.items()]
    is_default = list(result) == ["top_k"] and "top_k" not in spec["arguments"]  # the job did not ask for it
    summary = "Generation does not use the job's sampling settings"
    yield Fault(
        "trial-wrong-rollouts", summary, f"Its {format_list(changes)}.", "note" if is_default else "warning"
    )


def _judge_rewards(result: Table, spec: Table) -> Iterator[Fault]:
    for name, scores in result.items():
        for (good, bad), example in zip(scores, spec["rewards"][name], strict=True):
            if not good > bad:
                detail = f"It gives {good:g} to {example['good']!r} and {bad:g} to {example['bad']!r}"
                detail += f", when the solution is {example['solution']!r}." if "solution" in example else "."
                summary = f"The {name} reward does not prefer a good completion to a bad one"
                yield Fault("trial-wrong-rollouts", summary, detail, "warning")
                break


def _get_engine_tolerance() -> float:
    return float(load_tables()["common"]["engine_tolerance"])


def _judge_engine(gaps: Table, spec: Table) -> Iterator[Fault]:
    limit, who = _get_engine_tolerance(), "The engine" if spec["uses_engine"] else "Generation"
    for step, (to_current, to_initial) in gaps.items():
        if not to_current <= limit:
            what = "still has the old weights" if to_initial <= limit else "and the trainer disagree"
            detail = f"After {step} updates, their log-probabilities differ by {to_current:.3f} on average."
            yield Fault("trial-engine-differs", f"{who} {what}", detail)
            return


def _judge_groups(result: Table, spec: Table) -> Iterator[Fault]:
    groups, whole, masks = result["groups"], result["whole"], result["wrong_masks"]
    past_end = sum(trained > length > 0 for trained, length in masks)  # a chance pad token only shortens one
    if 2 * whole < groups:
        detail = f"Only {whole} of {groups} prompts had a whole group."
        yield Fault("trial-wrong-rollouts", "A prompt does not get num_generations completions", detail)
    elif 2 * result["repeating"] > whole and spec["group"] > 2:
        yield Fault("trial-wrong-rollouts", "The completions of a group are copies of each other")
    elif result["wrong_advantages"]:
        detail = f"They differ in {result['wrong_advantages']} of {whole} groups."
        yield Fault(
            "trial-wrong-rollouts", "The advantages do not follow from the rewards of the group", detail
        )
    elif not result["constant_advantage"] < 0.05:
        summary = "Groups whose rewards are all equal get advantages"
        detail = f"In a step in which no reward differed within a group, one was {result['constant_advantage']:.2g}."
        yield Fault("trial-wrong-rollouts", summary, detail, "warning")
    elif past_end > 1 or len(masks) > groups * spec["group"] / 10:
        summary = "The loss does not cover each completion up to its end token"
        detail = f"It happens in {len(masks)} completions. In one, it covers {masks[0][0]} of {masks[0][1]} tokens."
        yield Fault("trial-wrong-rollouts", summary, detail, "warning")


def compute_rates(kind: str, warmup: int, steps: int) -> list[float]:
    """The usual schedules, as parts of the learning rate."""
    warmup = 0 if kind == "constant" else warmup
    done = [(step - warmup) / (steps - warmup) for step in range(warmup, steps)]
    later = {"linear": [1 - x for x in done], "cosine": [(1 + math.cos(math.pi * x)) / 2 for x in done]}
    return [step / warmup for step in range(warmup)] + later.get(kind, [1.0] * len(done))


def _judge_schedule(result: Table, spec: Table) -> Iterator[Fault]:
    lowest, rates = zip(*result["rates"], strict=True)
    detail = f"As parts of the learning rate, the steps had {', '.join(f'{rate:.2g}' for rate in rates)}"
    least = min((rate["share"] for rate in spec["rates"].values()), default=1)
    if any(high * least - low > 0.01 for low, high in result["rates"]):
        yield Fault("trial-wrong-optimizer", "Some parameters get another learning rate than others")
    elif "scheduler" in spec["arguments"].get("deepspeed", {}):  # DeepSpeed's schedules start one step late
        if not 0.8 < max(rates[1:]) < 1.01 or not rates[-1] > 0:
            yield Fault(
                "trial-wrong-optimizer", "The schedule does not give the job's learning rate", f"{detail}."
            )
        elif rates[0] > lowest[1] + 0.1:
            yield Fault("trial-wrong-optimizer", "The first step skips the warm-up", f"{detail}.", "warning")
    else:
        expected = compute_rates(result["kind"], int(result["warmup"]), spec["arguments"]["max_steps"])
        if any(abs(rate - wanted) > 0.01 for rate, wanted in zip(rates, expected, strict=False)):
            detail += f" instead of {', '.join(f'{rate:.2g}' for rate in expected)}."
            yield Fault(
                "trial-wrong-optimizer",
                f"The learning rate does not follow the {result['kind']} schedule",
                detail,
            )


def _judge_clipping(result: Table, spec: Table) -> Iterator[Fault]:
    if not abs(result["ratio"] - 1) < 0.1 + 2 * result["rounding"]:
        summary = f"After clipping, the gradient is {result['ratio']:.2g} times as long as the limit"
        yield Fault("trial-wrong-optimizer", summary)


def _judge_decay(result: Table, spec: Table) -> Iterator[Fault]:
    """`shrunk` has the weights with the main learning rate under the empty name. See the worker's StepControl."""
    shrunk = result["shrunk"]
    if "" not in shrunk:
        return
    if result["decays"] and abs((effect := max(shrunk[""] / spec["decay"] - 1, 0)) - 1) > 0.3:
        yield Fault(
            "trial-wrong-optimizer", f"Weight decay has {effect:.1f} times the effect that it should have"
        )
    for flag in (each for each in spec["rates"] if each in shrunk and shrunk[""] > spec["decay"] / 2):
        if abs((ratio := shrunk[flag] / shrunk[""] / spec["rates"][flag]["share"]) - 1) > 0.3:
            yield Fault(
                "trial-wrong-optimizer", f"The weights for {flag} get {ratio:.2g} times that learning rate"
            )


def _judge_text(result: Table, spec: Table) -> Iterator[Fault]:
    found, expected = result["found"], result["expected"]
    if found == expected:
        return
    at = max(next(at for at in range(len(found) + 1) if found[: at + 1] != expected[: at + 1]) - 20, 0)
    detail = f"The model gets {found[at : at + 80]!r} instead of {expected[at : at + 80]!r}."
    if spec["subject"] == SUBJECTS["tokenizer"]:
        summary = "The tokenizer encodes text wrongly, unlike the model's tokenizer.json"
        yield Fault("trial-wrong-samples", summary, detail, "warning", is_always_wrong=True)
    else:
        summary = "Conversations reach the model in another form than the chat template gives"
        yield Fault("trial-wrong-samples", summary, detail, "warning")


def _judge_evaluation(result: Table, spec: Table) -> Iterator[Fault]:
    logged, lowest, highest = result["logged"], result["lowest"], result["highest"]
    if not 0.9 * lowest - 0.05 < logged < 1.1 * highest + 0.05:
        summary = f"The evaluation loss is reported as {logged:.3g}, but its batches have {lowest:.3g} to {highest:.3g}"
        yield Fault("trial-wrong-loss", summary, "", "warning")


def _judge_anchor(result: Table, spec: Table) -> Iterator[Fault]:
    limit = spec["tolerance"] + 2 * result["rounding"]
    if result["moved"] < limit and result["kept"] > max(3 * result["moved"], 2 * limit):
        detail = f"Its update has a relative error of {result['kept']:.2f}"
        detail += f", and of {result['moved']:.2f} if the checkpoint is taken as the reference."
        yield Fault("trial-wrong-resume", "A resumed run uses the checkpoint as its reference model", detail)


def _judge_resume(result: Table, spec: Table) -> Iterator[Fault]:
    def describe(what: str, detail: str = "") -> Fault:
        return Fault("trial-wrong-resume", f"A resumed run {what}", detail, is_always_wrong=True)

    repeats, tolerance = not spec["generates"], spec["tolerance"]  # rollouts are random
    # After a wrong short step, an unbroken run still holds gradients that no checkpoint has.
    repeats = repeats and not (spec["has_epochs"] and spec["has_faults"])
    keeps_order = spec["method"] != "grpo" or not {"num_iterations", "steps_per_generation"} & {
        *spec["arguments"]
    }
    same = result.get("same_samples", [])
    differs = same.index(False) if False in same else None
    if "steps" in result:
        detail = f"It ran steps {result['steps']} instead of {result['expected_steps']}."
        yield describe("does not continue where it stopped", detail)
    elif "other_weights" in result:
        yield describe("trains other weights than an unbroken run", f"One is {result['other_weights']}.")
    elif result["weights_error"] > tolerance:
        yield describe("does not get the saved weights")
    elif not result["same_rates"]:
        yield describe("has other learning rates than an unbroken run")
    elif repeats and differs != 0 and result["update_error"] > tolerance:
        yield describe("makes another update than an unbroken run")
    elif repeats and differs != 0 and result["optimizer_error"] > tolerance:
        yield describe("does not get the optimizer's state")
    elif differs is not None and result["is_short"][differs]:
        note = describe(
            "leaves out the last step of the epoch", "It was seen with an epoch that ends in a short step."
        )
        yield note._replace(rule_id="trial-short-window", severity="note")
    elif differs == 0 and result["replays_first_epoch"]:
        detail = "In that epoch, some samples are trained twice and others not at all."
        yield describe("has the order of the first epoch in a later one", detail)._replace(severity="note")
    elif differs is not None and keeps_order:
        yield describe("sees other samples than an unbroken run")._replace(severity="warning")


_JUDGES = {
    **dict.fromkeys(("loaded", "saved", "exported"), _judge_weights),
    **dict.fromkeys(("tokenizer", "template"), _judge_text),
    "trained": _judge_trained,
    "merged": _judge_merged,
    "ranks": _judge_ranks,
    "samples": _judge_samples,
    "labels": _judge_labels,
    "sampling": _judge_sampling,
    "engine": _judge_engine,
    "rewards": _judge_rewards,
    "groups": _judge_groups,
    "schedule": _judge_schedule,
    "clipping": _judge_clipping,
    "decay": _judge_decay,
    "evaluation": _judge_evaluation,
    "anchor": _judge_anchor,
    "resumed": _judge_resume,
}
