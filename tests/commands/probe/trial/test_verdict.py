import pytest

from envdoctor.commands.probe.trial.updates import describe_factors
from envdoctor.commands.probe.trial.verdict import judge

SPEC = {"method": "sft", "packs": False, "samples": 40, "accumulation": 4, "group": 4, "decay": 0.1}
SPEC |= {"trained_parts": {"projector": True}, "keeps_samples_whole": True, "has_experts": False}
SPEC |= {"has_epochs": True, "shuffles": True, "uses_engine": True, "arguments": {"max_steps": 4}}
SPEC |= {"generates": False, "has_pairs": False, "rewards": {"format": [{"good": "<a>", "bad": "a"}]}}
SPEC |= {"rates": {}}
RIGHT = {"batches": 4, "finite": True, "error": 0.006, "norm_ratio": 1, "cosine": 1, "factors": [1] * 8}
RIGHT |= {
    "unexplained": 0.005,
    "rounding": 0.01,
    "micro_batch_mean_error": 0.4,
    "counts_tokens": True,
    "logged_norm_ratio": 1,
    "logged_loss_ratio": 1,
    "worst_tensor": "norm",
    "worst_error": 0.01,
    "is_unchanged": False,
}
SCALED = RIGHT | {"error": 0.75, "norm_ratio": 0.25, "factors": [0.25] * 8}
DROPPED = RIGHT | {"error": 0.13, "factors": [1, 0, 1, 1] * 2}
RESUMED = {
    "weights_error": 0,
    "same_samples": [True, True],
    "update_error": 0,
    "optimizer_error": 0,
    "is_short": [False, True],
    "same_rates": True,
    "replays_first_epoch": False,
}
REPLAYED = RESUMED | {"same_samples": [False, False], "replays_first_epoch": True}
TRAINED = {"parts": {}, "moved": [], "not_adapted": [], "stopped": []}
GROUPS = {"groups": 8, "whole": 8, "repeating": 0, "wrong_advantages": 0, "wrong_masks": []}
GROUPS |= {"constant_advantage": 0.001}
DOUBLED = {"found": "<s><s>user", "expected": "<s>user"}


def schedule(*rates):
    return {"rates": [[rate, rate] for rate in rates], "kind": "linear", "warmup": 2}


@pytest.mark.parametrize(
    ("factors", "meaning"),
    [
        ([0.25, 0.26, None, 0.25], "Gradients are 4 times too small"),
        ([16, 16, 16, 16], "Gradients are 16 times too large"),
        ([0, 1, 0.01, 1], "Only the last micro-batch of each step counts"),
        ([2, 2, 0, 0], "The gradients of rank 1 are lost"),
        ([1, 2, 1, 2], "Micro-batches count between 1 and 2 times, not once each"),
    ],
)
def test_factors_are_put_into_words(factors, meaning):
    assert describe_factors(factors, 2) == meaning


@pytest.mark.parametrize(
    ("results", "rule", "severity", "words"),
    [
        ({"update 1": RIGHT, "update 2": SCALED}, "wrong-update", "error", "4 times too small"),
        ({"update 1": RIGHT, "update 3": SCALED | {"batches": 2}}, "short-window", "note", "short last step"),
        ({"resumed": REPLAYED}, "wrong-resume", "note", "order of the first epoch"),
        ({"trained": TRAINED | {"not_adapted": ["up_proj"]}}, "wrong-update", "warning", "no LoRA adapter"),
        ({"trained": TRAINED | {"stopped": ["lora_A"]}}, "wrong-update", "error", "stop training"),
        ({"labels": {"total": 38, "history": 5}}, "wrong-labels", "error", "Earlier turns"),
        ({"update 1": SCALED | {"is_unchanged": True}}, "wrong-update", "error", "does not change norm"),
        ({"update 1": DROPPED}, "wrong-update", "error", "micro-batch 2 of 4 is lost"),
        ({"update 1": SCALED | {"norm_ratio": 0}}, "wrong-update", "error", "do not change"),
        ({"update 1": {"batches": 4, "finite": False}}, "wrong-update", "error", "NaN"),
        ({"update 1": SCALED | {"micro_batch_mean_error": 0}}, "uneven-weighting", "warning", "same weight"),
        ({"update 1": RIGHT | {"logged_norm_ratio": 0.5}}, "wrong-norm", "warning", "0.5 times"),
        ({"loaded": {"wrong": 2, "total": 9, "first": "w"}}, "wrong-load", "error", "loaded weights"),
        ({"ranks": {"differ_at": [1, 2]}}, "ranks-differ", "error", "after step 1"),
        ({"samples": {"distinct": 20, "total": 40}}, "wrong-samples", "error", "repeated"),
        ({"engine": {"0": [0.01, 0.01], "1": [0.9, 0.01]}}, "engine-differs", "error", "old weights"),
        ({"resumed": RESUMED | {"optimizer_error": 0.4}}, "wrong-resume", "error", "optimizer"),
        ({"resumed": RESUMED | {"same_samples": [False, False]}}, "wrong-resume", "warning", "other samples"),
        ({"resumed": RESUMED | {"same_samples": [True, False]}}, "short-window", "note", "last step"),
        ({"resumed": RESUMED | {"same_rates": False}}, "wrong-resume", "error", "learning rates"),
        ({"update 1": RIGHT | {"worst_error": 1}}, "wrong-update", "error", "update of norm"),
        ({"update 1": RIGHT | {"logged_loss_ratio": 4}}, "wrong-loss", "warning", "4 times"),
        ({"evaluation": {"logged": float("nan"), "lowest": 5, "highest": 6}}, "wrong-loss", "warning", "nan"),
        ({"samples": {"distinct": 40, "total": 40, "same_order": True}}, "wrong-samples", "warning", "order"),
        ({"labels": {"total": 38, "prompt": 38}}, "wrong-labels", "error", "The prompt is trained"),
        ({"sampling": {"top_p": [1, 0.8]}}, "wrong-rollouts", "warning", "sampling settings"),
        ({"sampling": {"top_k": [0, 50]}}, "wrong-rollouts", "note", "sampling settings"),
        ({"groups": GROUPS | {"whole": 1}}, "wrong-rollouts", "error", "num_generations"),
        ({"groups": GROUPS | {"repeating": 8}}, "wrong-rollouts", "error", "copies"),
        ({"groups": GROUPS | {"wrong_advantages": 3}}, "wrong-rollouts", "error", "advantages"),
        ({"groups": GROUPS | {"wrong_masks": [[3, 4]] * 9}}, "wrong-rollouts", "warning", "end token"),
        ({"groups": GROUPS | {"wrong_masks": [[16, 4]] * 2}}, "wrong-rollouts", "warning", "end token"),
        ({"schedule": schedule(0, 1, 0, 0)}, "wrong-optimizer", "error", "linear schedule"),
        ({"clipping": {"ratio": 1.41, "rounding": 0.02}}, "wrong-optimizer", "error", "1.4 times"),
        ({"decay": {"shrunk": {"": 0.1}, "decays": True}}, "wrong-optimizer", "error", "decay has 0.0 times"),
        ({"groups": GROUPS | {"constant_advantage": 0.9}}, "wrong-rollouts", "warning", "all equal"),
        ({"groups": GROUPS | {"constant_advantage": float("nan")}}, "wrong-rollouts", "warning", "all equal"),
        ({"template": DOUBLED}, "wrong-samples", "warning", "chat template"),
        ({"template": {"found": "a", "expected": "ab"}}, "wrong-samples", "warning", "chat template"),
        ({"tokenizer": {"found": "Thecat", "expected": "The cat"}}, "wrong-samples", "warning", "encodes"),
        ({"merged": {"error": 0.17}}, "wrong-checkpoint", "warning", "merged"),
        ({"update 1": SCALED | {"ignored": "beta"}}, "wrong-update", "error", "ignores beta"),
        ({"update 1": RIGHT | {"balance": 4.02}}, "wrong-update", "warning", "4 times the weight"),
        ({"update 1": RIGHT | {"balance": 0.01}}, "wrong-update", "warning", "no effect"),
        ({"trained": TRAINED | {"parts": {"projector": False}}}, "wrong-update", "warning", "not train"),
        ({"trained": TRAINED | {"moved": ["w"]}}, "wrong-update", "error", "frozen weight w"),
        ({"labels": {"total": 38, "orphan": 1}}, "wrong-labels", "warning", "without the prompt"),
        ({"rewards": {"format": [[1, 1]]}}, "wrong-rollouts", "warning", "format reward does not prefer"),
        ({"labels": {"total": 38, "wrong result": 5}}, "wrong-labels", "warning", "result of a tool"),
        ({"labels": {"total": 38, "lost system": 5}}, "wrong-labels", "warning", "system prompt"),
        ({"labels": {"total": 38, "dropped": 1}}, "wrong-labels", "warning", "should be truncated"),
        ({"anchor": {"kept": 0.2, "moved": 0.01, "rounding": 0}}, "wrong-resume", "error", "reference model"),
        ({"resumed": {"other_weights": "w"}}, "wrong-resume", "error", "other weights"),
    ],
)
def test_each_difference_gets_its_meaning(results, rule, severity, words):
    (fault,) = judge(results, SPEC).faults
    assert (fault.rule_id, fault.severity, words in fault.summary) == (f"trial-{rule}", severity, True)


def test_right_measurements_pass():
    results = {"groups": GROUPS, "schedule": schedule(0, 0.5, 1, 0.5), "resumed": RESUMED, "update 1": RIGHT}
    results |= {
        "labels": {"total": 9, "right": 9},
        "decay": {"shrunk": {"": 0.201}, "decays": True},
        "template": {"found": "<s>user", "expected": "<s>user"},
        "rewards": {"format": [[1, 0]]},
    }
    verdict = judge(results, SPEC)
    assert (verdict.faults, "the learning rates" in verdict.passed[1]) == ([], True)


@pytest.mark.parametrize(("kept", "moved"), [(0.01, 0.2), (0.02, 0.001), (0.9, 0.25)])
def test_a_reference_model_has_moved_only_if_the_checkpoint_explains_the_update(kept, moved):
    assert not judge({"anchor": {"kept": kept, "moved": moved, "rounding": 0}}, SPEC).faults


@pytest.mark.parametrize(
    ("promised", "strategy", "faults"), [(True, "bfd", 1), (True, "wrapped", 0), (False, "bfd", 0)]
)
def test_joined_samples_are_a_fault_only_where_packing_should_separate_them(promised, strategy, faults):
    spec = SPEC | {"packs": True, "separates_samples": promised, "arguments": {"packing_strategy": strategy}}
    assert len(judge({"labels": {"total": 99, "joined": 20}}, spec).faults) == faults


@pytest.mark.parametrize(
    ("shrunk", "faults", "gaps"),
    [
        ({"": 0.1, "vit_lr": 0.026}, [], []),
        ({"": 0.1, "vit_lr": 0.1}, ["The weights for vit_lr get 4 times that learning rate"], []),
        ({"vit_lr": 0.1}, [], ["the effect of vit_lr"]),
        ({"": 0.1}, [], ["the effect of vit_lr"]),
    ],
)
def test_the_rate_of_a_part_is_compared_with_the_main_one_or_is_unchecked(shrunk, faults, gaps):
    results = {"decay": {"shrunk": shrunk, "decays": False}, "schedule": schedule(0, 0.5, 1, 0.5)}
    results["schedule"]["rates"][2] = [0.25, 1]
    verdict = judge(results, SPEC | {"rates": {"vit_lr": {"share": 0.25}}})
    assert ([each.summary for each in verdict.faults], [each.what for each in verdict.unchecked]) == (
        faults,
        gaps,
    )


def test_a_balancing_loss_that_was_not_measured_is_unchecked():
    (gap,) = judge({"update 1": RIGHT}, SPEC | {"balance": 1}).unchecked
    assert "balancing loss" in gap.what


def test_the_tolerance_follows_the_precision():
    results = {"update 1": RIGHT | {"error": 0.04}}
    assert [
        bool(judge(results | {"precision": {"name": name}}, SPEC).faults) for name in ("bf16", "fp32")
    ] == [False, True]


@pytest.mark.parametrize("update", [SCALED | {"rounding": 0.5}, {"unchecked": "no such loss"}])
def test_an_update_that_was_not_measured_neither_passes_nor_fails(update):
    verdict = judge({"update 1": update}, SPEC)
    assert (verdict.faults, verdict.passed, verdict.unchecked[0].what) == ([], [], "the update")
