import json

import pytest

PINS = (
    "torch==2.10.0\ntransformers==5.6.2\ntrl==1.10.0\naccelerate==1.13.0\ndeepspeed==0.18.9\nvllm==0.19.1\n"
)
ACCELERATE = "distributed_type: DEEPSPEED\nnum_machines: 1\nnum_processes: 8\ndeepspeed_config:\n"
WITH_FILE = ACCELERATE + "  deepspeed_config_file: ds.json\n"
LAUNCH = "accelerate launch --config_file a.yaml"
TRAINER = "from transformers import Trainer\nTrainer().train()"


@pytest.fixture
def judge(envdoctor, tmp_path, monkeypatch):
    """The launch findings, each as its rule less the prefix, and its severity."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def run(script, files=(), pins=PINS, gpu="H100:8"):
        given = {
            "requirements.txt": pins,
            "train.py": TRAINER,
            "run.sh": script,
            "ds.json": {},
            **dict(files),
        }
        for name, content in given.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        findings = envdoctor("check", ".", "--gpu", gpu, "--format", "json").json["findings"]
        return {one["rule"][7:]: one["severity"] for one in findings if one["rule"].startswith("launch-")}

    return run


@pytest.mark.parametrize(
    ("config", "command", "is_refused"),
    [
        (WITH_FILE + "mixed_precision: bf16", "train.py", True),
        (WITH_FILE + "mixed_precision: 'no'", "train.py", True),
        (WITH_FILE + "  zero_stage: 3", "train.py", True),
        (ACCELERATE + "  zero_stage: 3", "train.py --deepspeed ds.json", True),
        (WITH_FILE + "  zero3_init_flag: true", "train.py", False),
        (WITH_FILE + "mixed_precision: bf16", "--mixed_precision bf16 train.py", False),
        (ACCELERATE + "  zero_stage: 3\nmixed_precision: bf16", "train.py", False),
        ("distributed_type: MULTI_GPU\nmixed_precision: bf16", "train.py --deepspeed ds.json", False),
    ],
)
def test_accelerate_beside_a_deepspeed_file(judge, config, command, is_refused):
    expected = {"accelerate-deepspeed-conflict": "error"} if is_refused else {}
    assert judge(f"{LAUNCH} {command}", {"a.yaml": config}) == expected


@pytest.mark.parametrize(
    ("name", "enabled", "flags", "differs"),
    [
        ("fp16", True, "--bf16", True),
        ("bf16", True, "--fp16 true", True),
        ("bf16", False, "--bf16", True),
        ("bf16", True, "--bf16 false", True),
        ("fp16", "auto", "--bf16", False),
        ("fp16", False, "--bf16", False),
        ("bf16", True, "--bf16", False),
    ],
)
def test_deepspeed_precision(judge, name, enabled, flags, differs):
    found = judge(f"torchrun train.py --deepspeed ds.json {flags}", {"ds.json": {name: {"enabled": enabled}}})
    assert found == ({"deepspeed-precision-mismatch": "error"} if differs else {})


@pytest.mark.parametrize("config", ["trl import SFTConfig", "transformers import TrainingArguments"])
def test_deepspeed_precision_in_python(judge, config):
    code = f"from {config} as Config\nfrom transformers import Trainer\n"
    code += "Trainer(args=Config(bf16=True, deepspeed='ds.json')).train()"
    found = judge("torchrun train.py", {"train.py": code, "ds.json": {"fp16": {"enabled": True}}})
    assert found == {"deepspeed-precision-mismatch": "error"}


@pytest.mark.parametrize(
    ("nodes", "command", "expected"),
    [
        (2, f"srun {LAUNCH}", {"slurm-extra-nodes": "error"}),
        (2, LAUNCH, {"slurm-idle-nodes": "warning"}),
        (1, f"srun {LAUNCH} --num_machines 2 --machine_rank $R", {"slurm-nodes-differ": "error"}),
        (2, "srun torchrun --nnodes 2 --node_rank 0", {"node-rank-wrong": "error"}),
        (2, f"srun {LAUNCH} --num_machines $SLURM_NNODES --machine_rank $R", {}),
        (2, f"srun --nodes=1 {LAUNCH}", {}),
        (4, "srun torchrun --nnodes 4 --rdzv_backend c10d", {}),
    ],
)
def test_slurm_nodes(judge, nodes, command, expected):
    assert (
        judge(f"#!/bin/bash\n#SBATCH --nodes={nodes}\n{command} train.py", {"a.yaml": ACCELERATE}) == expected
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("vllm serve ckpt -tp 8", "error"),
        ("vllm serve ckpt -tp 3", "error"),
        ("vllm serve ckpt -tp 4", None),
        ("vllm serve Qwen/Qwen2.5-7B-Instruct -tp 8", "error"),
        ("vllm serve out/qwen2.5-7b-tuned -tp 8", "warning"),
        ("vllm serve Qwen/Qwen1.5-7B -tp 8", None),
        ("trl grpo --model_name_or_path ckpt --use_vllm --vllm_tensor_parallel_size 8", "error"),
        (
            "trl grpo --model_name_or_path ckpt --use_vllm --vllm_mode server --vllm_tensor_parallel_size 8",
            None,
        ),
    ],
)
def test_tensor_parallel_size_against_heads(judge, command, expected):
    config = {"model_type": "qwen2", "num_attention_heads": 12, "num_key_value_heads": 2}
    assert judge(command, {"ckpt/config.json": config}).get("tensor-parallel-heads") == expected


BIG = "--model_name_or_path Qwen/Qwen2.5-72B"


@pytest.mark.parametrize(
    ("command", "gpu", "expected"),
    [
        ("vllm serve Qwen/Qwen2.5-72B", "H100:8", "error"),
        ("vllm serve Qwen/Qwen2.5-72B -tp 2", "A100-40GB:8", "error"),
        ("vllm serve Qwen/Qwen2.5-72B -tp 2", "A100:8", None),
        ("vllm serve Qwen/Qwen2.5-72B-Instruct-AWQ", "H100:8", None),
        ("vllm serve Qwen/Qwen2.5-72B --cpu-offload-gb 80", "H100:8", None),
        (f"trl sft {BIG} --multi_gpu --num_processes 8", "H100:8", "error"),
        (f"trl sft {BIG} --multi_gpu --num_processes 8 --load_in_4bit", "H100:8", None),
        (f"trl sft {BIG} --accelerate_config zero3 --num_processes 8", "H100:8", None),
        (f"trl sft {BIG} --accelerate_config zero3 --num_processes 2", "RTX 4090:2", "error"),
        (f"python train.py {BIG}", "RTX 4090:2", "warning"),
    ],
)
def test_weights_against_gpu_memory(judge, command, gpu, expected):
    assert judge(command, gpu=gpu).get("weights-do-not-fit") == expected


@pytest.mark.parametrize(
    ("script", "extra", "expected"),
    [
        ("trl sft --use_liger_kernel", "", {"needs-liger-kernel": "error"}),
        ("trl sft --use_liger_kernel\ntrl dpo", "", {"needs-liger-kernel": "warning"}),
        ("trl sft --use_liger_kernel", "liger-kernel==0.8.0", {}),
        ("trl sft --use_peft", "", {"needs-peft": "warning"}),
    ],
)
def test_a_feature_without_its_package(judge, script, extra, expected):
    assert judge(script, pins=PINS + extra) == expected


VERL = "python -m verl.trainer.main_ppo"
ACTOR = "actor_rollout_ref.actor"
RAY = "python -m openrlhf.cli.train_ppo_ray"


@pytest.mark.parametrize(
    ("command", "pins", "expected"),
    [
        (VERL, "verl==0.6.1", None),
        (f"{VERL} data.train_batch_size=128", "verl==0.6.1", "error"),
        (f'{VERL} data.train_batch_size=128 "$@"', "verl==0.6.1", "warning"),
        (f"{VERL} data.train_batch_size=$N", "verl==0.6.1", None),
        (f"{VERL} data.train_batch_size=128 {ACTOR}.use_dynamic_bsz=True", "verl==0.6.1", None),
        (f"{VERL} data.train_batch_size=128", "verl==0.9.1", "error"),
        (f"{VERL} data.train_batch_size=128", "verl==0.10.0", None),
        (f"{VERL} data.train_batch_size=128 {ACTOR}.use_dynamic_bsz=False", "verl==0.10.0", "error"),
        (f"{VERL} trainer.n_gpus_per_node=6", "verl==0.6.1", "error"),
        (f"{VERL} trainer.n_gpus_per_node=6 actor_rollout_ref.rollout.n=3", "verl==0.6.1", None),
        (f"{VERL} trainer.n_gpus_per_node=1", "verl==0.6.1", "error"),
        (f"{VERL} {ACTOR}.ppo_micro_batch_size_per_gpu=5", "verl==0.6.1", "error"),
        (f"{VERL} {ACTOR}.ppo_micro_batch_size_per_gpu=5 actor_rollout_ref.rollout.n=5", "verl==0.6.1", None),
        (f"{RAY} --train_batch_size 16", "openrlhf==0.8.5", "error"),
        (f"{RAY} --train_batch_size 16", "openrlhf==0.10.0", None),
        (f"{RAY} --train_batch_size 16 --ring_attn_size 2", "openrlhf==0.8.5", None),
        (f"{RAY} --train.batch_size 20", "openrlhf==0.11.2", "error"),
        (f"{RAY} --rollout_batch_size 32", "openrlhf==0.8.5", "error"),
        (f"{RAY} --colocate_all_models --vllm_num_engines 4", "openrlhf==0.8.5", "error"),
        ("deepspeed --num_gpus 6 --module openrlhf.cli.train_sft", "openrlhf==0.8.5", "error"),
    ],
)
def test_a_frameworks_own_arithmetic(judge, command, pins, expected):
    assert judge(command, pins=pins).get("framework-sizes-misfit") == expected
