import pytest

from envdoctor.inputs.launch.reader import read_launch
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.versions import satisfies
from envdoctor.rules.launch.defaults import fill_defaults
from envdoctor.rules.launch.faults import check_launches
from envdoctor.rules.launch.jobs import get_value, is_unset


def versions(pins):
    pinned = dict(pin.split("==") for pin in pins.split())
    return lambda name, specifier: satisfies(pinned[name], specifier) if name in pinned else None


def jobs_of(scripts, pins=""):
    scripts = {"run.sh": scripts} if isinstance(scripts, str) else scripts
    jobs = [job for path, text in scripts.items() for job in read_launch(text, ScriptFiles(path)).jobs]
    return [fill_defaults(job, versions(pins), load_matrix().section("launch")) for job in jobs]


def faults(scripts, pins="", gpus=None):
    return check_launches(jobs_of(scripts, pins), gpus, versions(pins), load_matrix().section("launch"))


def verdicts(scripts, pins="", gpus=None):
    """Each fault's rule, less its prefix, and the milder of its ceiling and its rule's."""
    rules, order = load_matrix().rules, ["error", "warning", "note"]
    return [
        (
            fault.rule_id.removeprefix("launch-"),
            max(fault.max_severity, rules[fault.rule_id].ceiling or "error", key=order.index),
        )
        for fault in faults(scripts, pins, gpus)
    ]


GRPO = "swift rlhf --rlhf_type grpo --use_vllm true"


@pytest.mark.parametrize(
    ("text", "pins", "key", "expected"),
    [
        ("trl grpo --use_vllm", "trl==0.15.1", "vllm_mode", "inprocess"),
        ('trl grpo --use_vllm true "$@"', "trl==0.15.1", "vllm_mode", "inprocess"),
        ("trl grpo --use_vllm", "trl==0.29.1", "vllm_mode", "server"),
        ("trl grpo --use_vllm", "trl==1.0.0", "vllm_mode", "colocate"),
        ("trl grpo --use_vllm --vllm_mode server", "trl==1.0.0", "vllm_mode", "server"),
        ("trl grpo --use_vllm --vllm_mode $MODE", "trl==1.0.0", "vllm_mode", None),
        ('trl grpo --use_vllm true "$@"', "trl==1.0.0", "vllm_mode", None),
        ("trl grpo --use_vllm", "", "vllm_mode", None),
        ("trl grpo", "", "use_vllm", False),
        ('trl grpo "$@"', "", "use_vllm", None),
        ('trl sft "$@"', "", "use_vllm", False),
        ("trl grpo --use_vllm --vllm_enable_sleep_mode", "trl==1.0.0", "sleep_level", 2),
        ("trl grpo --use_vllm --vllm_enable_sleep_mode", "", "sleep_level", None),
        ("trl grpo --use_vllm", "trl==1.0.0", "sleep_level", 0),
        ("trl grpo --use_vllm", "trl==0.29.1", "tensor_parallel", None),
        (GRPO, "ms-swift==3.2.2", "vllm_mode", "inprocess"),
        (f"NPROC_PER_NODE=4 {GRPO} --num_infer_workers 4", "ms-swift==3.2.2", "vllm_mode", "colocate"),
        (f"{GRPO} --vllm_mode server", "ms-swift==3.8.0", "vllm_mode", "colocate"),
        (f"{GRPO} --vllm_server_host $HOST", "ms-swift==3.8.0", "vllm_mode", "server"),
        ("swift sft --deepspeed zero2", "ms-swift==3.2.1", "overlap_comm", True),
        ("swift sft --deepspeed zero2", "ms-swift==3.2.2", "overlap_comm", False),
        (GRPO, "ms-swift==3.6.4", "grad_accum", None),
        (GRPO, "ms-swift==3.7.0", "grad_accum", 1),
        ("swift rlhf", "ms-swift==3.7.0", "grad_accum", None),
        (GRPO, "ms-swift==4.6.0", "temperature", 0.9),
        ("megatron sft", "ms-swift==3.7.0", "padding_free", True),
        ("python -m openrlhf.cli.train_sft", "", "overlap_comm", False),
        ("python -m openrlhf.cli.train_sft --overlap_comm", "", "overlap_comm", True),
        ("python -m openrlhf.cli.train_sft --zero_stage 3", "", "overlap_comm", True),
        ("swift sft", "", "peft", True),
        ("megatron sft", "", "peft", False),
        ("swift sft", "", "zero", 0),
        ("accelerate launch trl/scripts/sft.py", "", "zero", None),
    ],
)
def test_defaults(text, pins, key, expected):
    (job,) = jobs_of(text, pins)
    assert get_value(job, f"launch.{key}") == expected


def test_without_vllm_there_is_no_mode():
    (job,) = jobs_of("swift sft")
    assert is_unset(job, "launch.vllm_mode")
    assert is_unset(job, "ds.zero_optimization.stage")


@pytest.mark.parametrize(
    ("text", "kind", "line"),
    [
        ("swift sft \\\n  --model m\n  --packing true", "lost-continuation", 2),
        ("swift sft \\\n  # --lr 1 \\\n  --packing true", "lost-continuation", 2),
        ("swift sft --model m \\\n\n  --packing true", "lost-continuation", 2),
        ("swift sft \\\n  --model m \\ \n  --packing true", "space-after-backslash", 2),
        ("swift sft \\\n  --model m \\  # why\n  --packing true", "space-after-backslash", 2),
        ("python -m verl.trainer.main_ppo a.b=1\n  trainer.nnodes=2", "lost-continuation", 1),
        ("torchrun --nproc_per_node 2\n  train.py --lr 1", "lost-continuation", 1),
        ("NPROC_PER_NODE=2 \\\n# MAX_PIXELS=1 \\\nswift sft", "lost-continuation", 2),
    ],
)
def test_broken_lines(text, kind, line):
    for saved in (text, text.replace("\n", "\r\n")):
        assert verdicts(saved) == [(kind, "error")]
        assert faults(saved)[0].locations[0].line == line


SERVER = "CUDA_VISIBLE_DEVICES=0,1 swift rollout --vllm_tensor_parallel_size 2"
CLIENT = f"NPROC_PER_NODE=2 {GRPO} --vllm_mode server --vllm_server_host 127.0.0.1"
TRL = "torchrun --nproc_per_node 3 -m trl.scripts.grpo --per_device_train_batch_size 2"


@pytest.mark.parametrize(
    ("text", "pins", "gpus", "expected"),
    [
        ("swift sft \\\n  --model m \\\n\necho done", "", None, None),
        ("swift sft --model m\n# --packing true \\", "", None, None),
        ("NPROC_PER_NODE=2\nswift sft", "", None, ("variable-not-exported", "warning")),
        ("NCCL_P2P_DISABLE=1\nvllm serve m", "", None, ("variable-not-exported", "warning")),
        ("NPROC_PER_NODE=2\ntorchrun --nproc_per_node $NPROC_PER_NODE swift/cli/sft.py", "", None, None),
        ("NPROC_PER_NODE=2\nNPROC_PER_NODE=$NPROC_PER_NODE swift sft", "", None, None),
        ("NNODES=${NNODES:-1}\nswift sft", "", None, None),
        ("CUDA_VISIBLE_DEVICES=0,1 NPROC_PER_NODE=4 swift sft", "", None, ("more-processes-than-gpus", "error")),
        ("#SBATCH --gres=gpu:h100:4\nNPROC_PER_NODE=8 swift sft", "", None, ("more-processes-than-gpus", "error")),
        ("vllm serve m -tp 4", "", 2, ("more-processes-than-gpus", "error")),
        ("vllm serve m -tp 4 --distributed-executor-backend ray", "", 2, None),
        ("torchrun --nproc_per_node 4 mine.py", "", 2, ("more-processes-than-gpus", "warning")),
        ("accelerate launch --num_processes 16 --num_machines 2 t.py", "", 8, None),
        ("trl grpo --use_vllm --num_processes 8", "trl==0.15.2", 8, ("more-processes-than-gpus", "error")),
        ("trl grpo --use_vllm --num_processes 7", "trl==0.15.2", 8, None),
        ("NNODES=2 NODE_RANK=2 swift sft", "", None, ("node-rank-wrong", "error")),
        (f"NPROC_PER_NODE=6 {GRPO} --vllm_mode colocate --vllm_tensor_parallel_size 4", "", None,
         ("tensor-parallel-misfit", "error")),
        (f"{TRL} --num_generations 4", "trl==0.29.1", None, ("grpo-batch-misfit", "error")),
        (f"{TRL} --num_generations 4", "", None, None),
        (f"{TRL} --num_generations 4 --gradient_accumulation_steps 2", "trl==0.17.0", None, None),
        (f"{TRL} --num_generations 4 --gradient_accumulation_steps 2", "trl==0.16.1", None,
         ("grpo-batch-misfit", "error")),
        (f"{TRL} --num_generations 4 --generation_batch_size 12", "trl==0.29.1", None, None),
        (f"{TRL} --num_generations 4", "trl==0.14.0", None, None),
        ("swift sft --gradient_accumulation_steps 2 --deepspeed '{\"gradient_accumulation_steps\": 4}'", "", None,
         ("deepspeed-config-mismatch", "error")),
        (f"{SERVER} &\nCUDA_VISIBLE_DEVICES=2,3 {CLIENT}", "", None, None),
        (f"{SERVER} &\nCUDA_VISIBLE_DEVICES=1,2 {CLIENT}", "", None, ("server-shares-gpu", "error")),
        (f"{SERVER} &\nCUDA_VISIBLE_DEVICES=2,1 {CLIENT}", "", None, ("server-shares-gpu", "warning")),
        (f"swift rollout &\n{CLIENT}", "", None, ("server-shares-gpu", "error")),
        (f"{SERVER} &\nCUDA_VISIBLE_DEVICES=0,1 {CLIENT.replace('127.0.0.1', 'other')}", "", None, None),
        (f'if [ "$1" = s ]; then {SERVER}; else CUDA_VISIBLE_DEVICES=2,3 {CLIENT}; fi', "", None, None),
        (f"{SERVER}\nCUDA_VISIBLE_DEVICES=2,3 {CLIENT}", "", None, ("server-in-foreground", "warning")),
        (f"{SERVER} --port 9 &\nCUDA_VISIBLE_DEVICES=2,3 {CLIENT}", "", None, ("server-port-differs", "warning")),
        ("swift sft --tuner_type lora", "ms-swift==3.8.0", None, ("option-missing", "error")),
        ("swift sft --train_type lora", "ms-swift==4.1.0", None, ("option-missing", "error")),
        ("swift sft --train_type lora --num_train_epoch 1", "ms-swift==3.8.0", None, None),
        ("swift sft --train_type lora --ignore_args_error true", "ms-swift==4.1.0", None, None),
        ("swift sft --train_type lora", "ms-swift==99.0", None, None),
        ("swift sft --train_type lora", "", None, None),
        ("swift sft --evaluation_strategy no", "ms-swift==3.8.0 transformers==4.52.1", None,
         ("option-missing", "error")),
        ("swift sft --warmup_ratio 0.1", "ms-swift==4.6.0 transformers==5.15.1", None, None),
        ("swift sft --lerning_rate 1", "ms-swift==3.8.0", None, ("option-unknown", "warning")),
        ("trl vllm-serve --model m", "trl==0.15.2", None, ("option-missing", "error")),
        ("vllm serve m --gdn-prefill-backend triton", "vllm==0.17.1", None, ("option-missing", "error")),
        ("vllm serve m --gdn-prefill-backend triton --no-enforce-eager -O3", "vllm==0.18.0", None, None),
        ("python -m openrlhf.cli.train_ppo_ray --actor.adam.lr 1", "openrlhf==0.11.0", None, None),
        ("vllm serve m --disable-prefix-caching", "vllm==0.33.0", None, None),
        ("VLLM_USE_V1=0 vllm serve m", "vllm==0.12.0", None, ("variable-ignored", "warning")),
        ("VLLM_USE_V1=1 vllm serve m", "vllm==0.12.0", None, ("variable-ignored", "note")),
        ("VLLM_USE_V1=0 vllm serve m", "vllm==0.11.0", None, None),
    ],
)  # fmt: skip
def test_faults(text, pins, gpus, expected):
    assert verdicts(text, pins, gpus) == ([expected] if expected else [])


def test_a_config_field_that_was_removed():
    call = "GRPOConfig(max_prompt_length=512)"
    plain, guarded = ({"t.py": f"from trl import GRPOConfig\n{code}"} for code in (call, f"if old: {call}"))
    assert verdicts(plain, "trl==0.27.2") == []
    assert verdicts(plain, "trl==0.28.0") == [("option-missing", "error")]
    assert verdicts(guarded, "trl==0.28.0") == [("option-missing", "warning")]


def node(rank, rest="", processes=8):
    return (
        f"export NNODES=2 NODE_RANK={rank} MASTER_ADDR=first NPROC_PER_NODE={processes}\n"
        f"swift rlhf --rlhf_type grpo --model m {rest}\n"
    )


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ({"node0.sh": node(0), "node1.sh": node(1)}, []),
        ({"master.sh": node(0, "--use_vllm true"), "worker.sh": node(1)}, [("nodes-disagree", "error")]),
        ({"a.sh": node(0, "--max_steps 5"), "b.sh": node(1, "--max_steps 6")}, [("nodes-disagree", "error")]),
        ({"node0.sh": node(0, "--use_vllm true"), "node1.sh": node(1, '"$@"')}, []),
        ({"one/node0.sh": node(0, "--use_vllm true"), "two/node1.sh": node(1)}, []),
        ({"small.sh": node(0, "--use_vllm true"), "large.sh": node(0)}, []),
        ({"node0.sh": node(0), "node1.sh": node(0)}, [("node-rank-wrong", "error")]),
        ({"node0.sh": node(0), "node1.sh": node(1, processes=7)}, [("nodes-unequal", "note")]),
    ],
)
def test_nodes(scripts, expected):
    assert verdicts(scripts) == expected


def test_unequal_nodes_are_not_multiplied():
    sizes = "--num_generations 7 --per_device_train_batch_size 1 --gradient_accumulation_steps 1"
    assert verdicts({"node0.sh": node(0, sizes, 3), "node1.sh": node(1, sizes, 4)}) == [
        ("nodes-unequal", "note")
    ]


def test_a_lost_line_that_splits_the_nodes_is_one_hang():
    (fault,) = faults({"node0.sh": node(0, "--use_vllm true"), "node1.sh": node(1, "\n  --use_vllm true \\")})
    assert fault.locations[0][:2] == ("node1.sh", 2)
    assert fault.summary.endswith("disagree on use_vllm")
    assert load_matrix().rules[fault.rule_id].effect == "hang"


@pytest.mark.parametrize(("override", "is_reported"), [("", True), ("trainer.n_gpus_per_node=4", False)])
def test_an_override_on_the_command_line_replaces_the_recipe_of_any_program(
    envdoctor, tmp_path, override, is_reported
):
    (tmp_path / "job.yaml").write_text("trainer:\n  n_gpus_per_node: 8\n")
    (tmp_path / "train.py").write_text("import verl\ntrainer.train()\n")
    (tmp_path / "run.sh").write_text(
        f"CUDA_VISIBLE_DEVICES=0,1,2,3 python train.py config=job.yaml {override}\n"
    )
    assert (
        "launch-more-processes-than-gpus" in envdoctor("check", "run.sh", "--format=json").rules("warning")
    ) == is_reported
