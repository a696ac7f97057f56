import pytest

PPO = "python -m verl.trainer.main_ppo"
RAY_PPO = "python -m openrlhf.cli.train_ppo_ray --vllm_num_engines 2"
SWIFT_WITH_VLLM = "ms-swift==3.7.1\nvllm==0.10.1"
SWIFT_WITH_TRL = "ms-swift==3.12.6\ntrl==0.16.1"


@pytest.mark.parametrize(
    ("rule", "pins", "faulty", "healthy"),
    [
        ("verl-value-loss-doubled", "verl==0.4.0", PPO, f"{PPO} algorithm.adv_estimator=grpo"),
        (
            "swift-vllm-log-requests-argument",
            SWIFT_WITH_VLLM,
            "swift deploy --infer_backend vllm",
            "swift infer --infer_backend vllm",
        ),
        ("swift-rollout-needs-trl-017", SWIFT_WITH_TRL, "swift rollout", "swift deploy --infer_backend vllm"),
        (
            "openrlhf-cumem-off-new-vllm",
            "openrlhf==0.9.4\nvllm==0.16.0",
            RAY_PPO,
            f"{RAY_PPO} --vllm_sync_backend gloo",
        ),
    ],
)
def test_a_fault_that_a_default_reaches_is_found(envdoctor, tmp_path, rule, pins, faulty, healthy):
    def is_found(command):
        (tmp_path / "requirements.txt").write_text(pins)
        (tmp_path / "run.sh").write_text(command)
        findings = envdoctor("check", ".", "--format", "json").json["findings"]
        return rule in {finding["rule"] for finding in findings}

    assert is_found(faulty)
    assert not is_found(healthy)
