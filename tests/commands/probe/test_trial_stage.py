import json

import pytest

from envdoctor.inputs.stacks import read_stacks

PACKAGES = {"transformers": "5.17.0", "accelerate": "1.15.0", "deepspeed": "0.19.9"}
SCRIPT = "torchrun --nproc_per_node 2 t.py --gradient_checkpointing true --deepspeed ds.json --model Qwen3-8B"


@pytest.fixture
def probe(cluster, tmp_path, monkeypatch):
    """`how` is what the stand-in worker does while its spec contains the text `when`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    (tmp_path / "train.sh").write_text(SCRIPT)

    def probe(how=None, when="", nodes=1, packages=PACKAGES, gpus=1):
        script = {"gpus": gpus, "packages": packages, "trial": how, "when": when}
        return cluster.run(*[script] * nodes, jobs=read_stacks(["train.sh"])[0].jobs, timeout=2)

    return probe


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_healthy_job_passes_and_leaves_no_folder(probe, tmp_path, nodes):
    outcome = probe(nodes=nodes)
    assert (outcome.observations, "updates are within" in outcome.checked[0]) == ([], True)
    folder = tmp_path / json.loads((tmp_path / "temporary").read_text())
    assert folder.name.startswith("envdoctor-") and not folder.exists()


def test_the_setting_that_triggers_a_fault_is_named_with_a_workaround(probe):
    (found,) = probe("scale", '"stage": 3').observations
    assert found.summary == "Gradients are 4 times too small"
    assert found.fix.startswith("Use ZeRO stage 2: with that change, the trial passed")
    assert found.locations[0][:2] == ("ds.json", 1)


def test_a_fault_without_a_trigger_blames_the_packages(probe):
    (found,) = probe("crash").observations
    assert (found.rule_id, "the installed packages cause it" in found.detail) == ("trial-crash", True)
    assert "hunter2" not in repr(found)


def test_collectives_of_different_sizes_are_a_hang_although_gloo_stops(probe):
    (found,) = probe("mismatch").observations
    assert (found.rule_id, "different collectives" in found.summary) == ("trial-hang", True)


def test_a_hang_that_needs_unusual_data_is_a_warning(probe):
    (found,) = probe("hang", '"masks_a_batch": true').observations
    assert (found.rule_id, found.max_severity) == ("trial-hang", "warning")
    assert "rank 0 and rank 1 in gather (accelerate/operations.py:7)" in found.detail


@pytest.mark.parametrize(("how", "when"), [("refuse", ""), ("crash", '"model_type": "qwen3"'), ("break", "")])
def test_a_fault_of_the_trial_itself_is_unchecked(probe, how, when):
    outcome = probe(how, when)
    assert not outcome.observations
    assert [gap for gap in outcome.unchecked if gap.what.startswith("training")]


@pytest.mark.parametrize(("when", "rules"), [("ld_alpha", []), ('"stage": 3', ["trial-wrong-update"])])
def test_only_a_difference_that_remains_without_unknown_settings_is_a_finding(probe, tmp_path, when, rules):
    (tmp_path / "train.sh").write_text(f"{SCRIPT} --ld_alpha 0.5")
    outcome = probe("scale", when)
    assert [each.rule_id for each in outcome.observations] == rules
    assert "ld_alpha" in [gap.what for gap in outcome.unchecked]


def test_a_trial_that_passes_lists_what_it_did_not_verify(probe, tmp_path):
    (tmp_path / "train.sh").write_text(f"{SCRIPT} --ld_alpha 0.5")
    gaps = [gap.what for gap in probe().unchecked]
    assert {"the effect of ld_alpha", "your data, tokenizer and chat template"} <= {*gaps}


def test_an_unknown_setting_can_be_the_trigger_of_a_hang(probe, tmp_path):
    (tmp_path / "train.sh").write_text(f"{SCRIPT} --ld_alpha 0.5")
    (found,) = probe("hang", "ld_alpha").observations
    assert found.rule_id == "trial-hang" and "only with --ld_alpha 0.5" in found.detail


@pytest.mark.parametrize(("gpus", "rules"), [(0, []), (1, ["trial-crash"])])
def test_a_crash_of_a_release_that_needs_a_gpu_is_unchecked_on_the_cpu(probe, tmp_path, gpus, rules):
    (tmp_path / "train.sh").write_text("trl sft")
    outcome = probe("crash", packages=PACKAGES | {"trl": "1.15.0"}, gpus=gpus)
    assert [each.rule_id for each in outcome.observations] == rules


def test_a_missing_package_is_unchecked(probe):
    outcome = probe(packages={"transformers": "5.17.0"})
    assert outcome.unchecked[-1].why == "this Python has no accelerate and deepspeed"


def test_the_trial_goes_on_without_the_data_that_made_it_hang(probe):
    outcome = probe("hang", '"masks_a_batch": true')
    assert "updates are within" in outcome.checked[0]
