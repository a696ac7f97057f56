"""Measures how far a recorded run is from what it should be. The probe decides what the figures mean."""

from __future__ import annotations

import contextlib
import copy
import glob
import importlib
import json
import operator
import os
import re
import statistics
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

from ..reporter import Reporter, SkippedError
from .data_path import DataPath
from .losses import TokenSequence
from .model import list_weights, load_reference
from .recorded import RecordedRun, flatten, measure_distance, measure_rounding
from .reference import Reference
from .tokens import compare_encoding


def compare_all(reporter: Reporter, spec: dict[str, Any], store: Any, model: Any, data: DataPath) -> None:
    """Sends one JSON object for each comparison. One that cannot be made holds the reason."""

    def send(name: str, measure: Callable[..., dict[str, Any]], *args: object) -> None:
        reporter.begin("comparison")
        try:
            result = measure(*args)
        except Exception as error:
            reason = str(error) if isinstance(error, SkippedError) else f"{type(error).__name__}: {error}"
            result = {"unchecked": reason[:200]}
        reporter.send_data(**{name: json.dumps(result)})

    if spec["real_folder"]:
        send("tokenizer", compare_encoding, spec["real_folder"])
    reporter.begin("wait")
    run, steps = RecordedRun(store, "train", spec), spec["steps"]
    reference = Reference(model.requires_grad_(False), run, spec)
    send("precision", lambda: {"name": run.find_precision()})
    send("loaded", _compare_loaded, run, reference)
    send("trained", _describe_trained, run, spec, model)
    send("ranks", _compare_ranks, run)
    send("samples", data.count_samples, run)
    if spec["method"] == "grpo":
        send("groups", data.compare_groups, run)
        send("rewards", lambda: run.logs[0]["rewards"])
        send("sampling", lambda: run.logs[0]["sampling"])
        send("engine", reference.compare_generation)
    send("labels", data.count_wrong_labels, run)
    if spec["follows_template"]:
        send("template", data.compare_template, run)
    for step in run.steps[: steps["compared"]]:
        send(f"update {step}", reference.compare_update, step)
    send("schedule", _describe_schedule, run)
    if not run.read_change(run.steps[-1]).isfinite().all():  # the trial's large steps can cause this
        reporter.send_data(compared="1", resumed=json.dumps({"unchecked": "the trial's weights overflowed"}))
        return
    send("clipping", _measure_clipping, run, steps["clipped"])
    send("decay", _measure_decay, run, spec)
    send("evaluation", reference.compare_evaluation)
    for folder in glob.glob(f"train/**/checkpoint-{steps['saved']}", recursive=True)[:1]:
        send("saved", _compare_saved, folder, run.read_weights(steps["saved"]), model)
        send("merged", _compare_merged, folder, run.read_weights(steps["saved"]), reference)
    send("exported", _compare_saved, "train-export", run.read_weights(run.steps[-1]), model)
    reporter.send_data(compared="1")
    if spec["resumes"]:
        reporter.begin("wait")
        resumed = RecordedRun(store, "resume", spec)
        send("anchor", _compare_anchors, Reference(model, resumed, spec), steps["saved"])
        send("resumed", _compare_resumed, run, resumed, steps, data)


def _compare_weights(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, Any]:
    if missing := [
        name for name in expected if name not in actual or actual[name].shape != expected[name].shape
    ]:
        raise SkippedError(f"the framework changed the layout of {missing[0]}")
    wrong = [n for n in expected if not measure_distance(actual[n].float(), expected[n].float()) < 0.02]
    return {"wrong": len(wrong), "total": len(expected), "first": "".join(wrong[:1])}


def _compare_loaded(run: RecordedRun, reference: Reference) -> dict[str, Any]:
    """Some adapters start with a part of the weights, so it is the sum that must be right."""
    weights = run.read_weights(0)
    with contextlib.suppress(SkippedError, KeyError, RuntimeError):
        weights = reference.merge_adapter(weights)
    return _compare_weights(weights, reference.initial)


def _describe_trained(run: RecordedRun, spec: dict[str, Any], model: Any) -> dict[str, Any]:
    """`parts` says, for each part that the model has, whether any of its weights is trained."""
    first, last, trained = run.read_weights(0), run.read_weights(run.steps[0]), run.list_trained()
    matrices = [name for name in first if name not in trained and first[name].dim() > 1]
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    adapted = {re.split(r"\.(lora_|modules_to_save|weight$)", name)[0] for name in trained}
    return {
        "not_adapted": [
            name for name in layers if re.fullmatch(spec["adapted"], name) and name not in adapted
        ],
        "stopped": sorted({*trained} - {*run.list_trained(run.steps[-1])}),
        "parts": {
            part: any(re.search(pattern, name) for name in trained)
            for part, pattern in spec["parts"].items()
            if any(re.search(pattern, name) for name in first)
        },
        "moved": [n for n in matrices if measure_distance(last[n].float(), first[n].float()) > 0.02][:1],
    }


def _read_adapter(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, "adapter_model.safetensors")
    saved = safetensors.torch.load_file(path) if os.path.exists(path) else {}
    return {name.replace("base_model.model.", "", 1): weight for name, weight in saved.items()}


def _compare_saved(folder: str, live: dict[str, Any], model: Any) -> dict[str, Any]:
    if saved := _read_adapter(folder):
        adapter = {
            name.replace(".default", ""): weight
            for name, weight in live.items()
            if re.search(r"lora_\w+\.default", name)
        }
        adapter |= {
            n.replace(".modules_to_save.default", ""): w for n, w in live.items() if "_save.default" in n
        }
        adapter = {name.replace("_vector.weight", "_vector"): weight for name, weight in adapter.items()}
        empty = {name: torch.zeros_like(w) for name, w in adapter.items() if not saved.get(name, w).numel()}
        return _compare_weights({**saved, **empty}, adapter)
    if os.path.exists(os.path.join(folder, "model.safetensors")):
        loaded = dict(list_weights(load_reference(type(model), folder)))
        return _compare_weights(loaded, {name: live[name] for name in loaded.keys() & live.keys()} or live)
    return {}  # a sharded checkpoint, which only a resume can test


def _compare_merged(folder: str, live: dict[str, Any], reference: Reference) -> dict[str, Any]:
    """Loads the adapter with peft, merges it, saves the model and loads that, as people do before they serve it."""
    if not _read_adapter(folder) or reference.spec["variant"] in ("reward", "gkd"):
        return {}
    sequence = TokenSequence(torch.arange(32, 96), torch.ones(64).bool(), {})
    adapted = importlib.import_module("peft").PeftModel.from_pretrained(
        copy.deepcopy(reference.model), folder
    )

    def score(model: Any) -> Any:
        logits = model(input_ids=sequence.ids[None]).logits[0, :-1].detach()
        return logits.log_softmax(-1).gather(1, sequence.ids[1:, None])[:, 0]

    initial, trained = reference.score(reference.base, sequence), score(adapted)
    # For an adapter that the reference does not know, peft's output counts.
    with contextlib.suppress(SkippedError):
        trained = reference.score(reference.merge_adapter(live), sequence)
    adapted.merge_and_unload().save_pretrained("merged")
    merged = score(load_reference(type(reference.model), "merged"))
    return (
        {"error": measure_distance(merged - initial, trained - initial)} if (trained - initial).any() else {}
    )


def _compare_ranks(run: RecordedRun) -> dict[str, Any]:
    first = run.logs[0]["sums"]
    steps = [
        step for step in first if any(abs(log["sums"][step] / first[step] - 1) > 1e-6 for log in run.logs)
    ]
    return {"differ_at": [int(step) for step in steps]}


def _describe_schedule(run: RecordedRun) -> dict[str, Any]:
    """`rates` holds, for each step, the lowest and the highest of all groups, as a part of the learning rate."""
    arguments = run.arguments
    rates = [
        [pick(each) / arguments["learning_rate"] for pick in (min, max)] for each in run.logs[0]["rates"]
    ]
    return {"rates": rates, "kind": arguments["lr_scheduler_type"], "warmup": arguments["warmup_steps"]}


def _measure_clipping(run: RecordedRun, step: int) -> dict[str, Any]:
    limit, size = run.logs[0].get("clipping", (0, 0))
    if not limit or not (run.get_logged("grad_norm", step) or 0) > limit:
        return {}
    noise = measure_rounding(run.read_weights(step), run.list_trained()).norm()
    return {
        "ratio": float(run.read_change(step).norm() / size / limit),
        "rounding": float(noise / size / limit),
    }


def _measure_decay(run: RecordedRun, spec: dict[str, Any]) -> dict[str, Any]:
    """How far the matrices of each part shrink. Trainers differ in whether they decay biases and norms."""
    step = spec["steps"]["decayed"]
    if step not in run.steps or not run.read_change(3).any():  # some releases skip a short step
        return {}
    before, after = run.read_weights(step - 1), run.read_weights(step)
    matrices = [name for name in run.list_trained() if before[name].dim() > 1 and before[name].any()]
    matrices = [name for name in matrices if ".default." in name] or matrices  # not a reference's adapter
    shrunk: dict[str, list[float]] = {}
    for name in matrices:
        part = next((flag for flag, rate in spec["rates"].items() if re.search(rate["weights"], name)), "")
        if not before[name].equal(after[name]):  # an optimizer skips a weight that got no gradient
            shrunk.setdefault(part, []).append(
                float(1 - after[name].float().norm() / before[name].float().norm())
            )
    medians = {part: statistics.median(each) for part, each in shrunk.items()}
    return {"shrunk": medians or {"": 0}, "decays": bool(run.arguments["weight_decay"])}


def _compare_anchors(reference: Reference, saved: int) -> dict[str, Any]:
    """The error of the first resumed update, with the job's reference model and with the checkpoint as that."""
    run, spec = reference.run, reference.spec
    has_anchor = spec["variant"] in ("dpo", "grpo") and run.arguments.get("beta")
    if not has_anchor or run.arguments.get("sync_ref_model") or run.steps[:1] != [saved + 1]:
        return {}
    kept = reference.compare_update(saved + 1)
    reference.anchor = reference.merge_adapter(run.read_weights(saved))
    moved = reference.compare_update(saved + 1)
    if "error" not in kept or "error" not in moved:
        raise SkippedError("the reference cannot compute this update")
    return {"kept": kept["error"], "moved": moved["error"], "rounding": moved["rounding"]}


def _compare_resumed(
    run: RecordedRun, resumed: RecordedRun, steps: dict[str, int], data: DataPath
) -> dict[str, Any]:
    saved = steps["saved"]
    if resumed.logs[0]["first_step"] != saved or resumed.steps[:1] != [saved + 1]:
        return {"steps": resumed.steps, "expected_steps": run.steps[saved:]}
    names = run.list_trained()
    if names != resumed.list_trained():
        return {"other_weights": min({*names} ^ {*resumed.list_trained()})}
    initial, stored = (flatten(run.read_weights(step), names) for step in (0, saved))
    moments = [sum(log["optimizer_sum"] for log in each.logs) for each in (run, resumed)]
    samples = [
        [data.list_samples(each.read_batches(s)) for s in run.steps[saved:][:2]] for each in (run, resumed)
    ]
    epochs = dict(map(tuple, run.logs[0]["batches"]))
    place = sum(epochs.get(step) == epochs.get(saved + 1) for step in range(1, saved + 2))  # in its epoch
    return {
        "replays_first_epoch": sorted(samples[1][0]) == sorted(data.list_samples(run.read_batches(place))),
        "weights_error": measure_distance(
            flatten(resumed.read_weights(saved), names) - initial, stored - initial
        ),
        "same_samples": [sorted(one) == sorted(other) for one, other in zip(*samples, strict=True)],
        "is_short": [len(each) < len(samples[0][0]) for each in samples[0]],
        "same_rates": all(map(operator.eq, resumed.logs[0]["rates"], run.logs[0]["rates"][saved:])),
        "update_error": measure_distance(resumed.read_change(saved + 1), run.read_change(saved + 1)),
        "optimizer_error": abs(moments[1] / moments[0] - 1) if moments[0] else 0,
    }
