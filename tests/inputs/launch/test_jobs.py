import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envdoctor.errors import InputError
from envdoctor.inputs.launch import may_launch
from envdoctor.inputs.launch.reader import read_launch
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.model.facts import UNKNOWN


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    return tmp_path


def only_job(text, path="run.sh"):
    assert may_launch(text, {"py": "python", "yaml": "recipe"}.get(path.rpartition(".")[2], "shell"))
    (job,) = read_launch(text, ScriptFiles(path)).jobs
    return job


def values(job, keys):
    found = {key: job.values.get(key) or job.values.get(f"launch.{key}") for key in keys}
    return {key: fact and fact.value for key, fact in found.items()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "NPROC_PER_NODE=4 swift rlhf --rlhf_type grpo --model $HOME/m/Qwen3-8B --use_vllm true --vllm_mode colocate"
            " --vllm_tensor_parallel_size 2 --sleep_level 1 --tuner_type full --attn_impl flash_attn",
            {"framework": "swift", "method": "grpo", "processes": 4, "vllm_mode": "colocate", "tensor_parallel": 2,
             "sleep_level": 1, "peft": False, "attention": "flash_attention_2", "model": "$.../m/Qwen3-8B"},
        ),
        (
            "swift sft --deepspeed zero3_offload --torch_dtype float16",
            {"zero": 3, "offload_param": "cpu", "ds.zero_optimization.stage": 3, "dtype": "fp16", "processes": None},
        ),
        (
            "lm_eval --model vllm --model_args pretrained=Qwen/Qwen3-8B,tensor_parallel_size=2,dtype=half --tasks a",
            {"framework": "vllm", "model": "Qwen/Qwen3-8B", "tensor_parallel": 2, "processes": 2, "dtype": "fp16"},
        ),
        ("accelerate launch -m lm_eval --model hf --model_args pretrained=m", {"framework": None, "model": "m"}),
        ("accelerate launch --downcast_bf16 train.py --use_vllm true", {"use_vllm": True}),
        ("export NPROC_PER_NODE=8; CUDA_VISIBLE_DEVICES=0 swift export --model m", {"processes": 1}),
        ("NNODES=2 NPROC_PER_NODE=8 megatron pt", {"megatron": True, "method": "pretrain", "processes": 16}),
        (
            "swift rollout --vllm_data_parallel_size 2 --vllm_engine_kwargs '{\"gdn_prefill_backend\": \"triton\"}'",
            {"role": "server", "processes": 2, "gdn_prefill_backend": "triton"},
        ),
        ("torchrun --standalone --nproc-per-node=2 swift/cli/sft.py", {"method": "sft", "processes": 2}),
        ("trl grpo --num_processes 4 --accelerate_config zero2", {"processes": 4, "zero": 2}),
        ("trl sft --nproc_per_node 2", {"processes": 2, "launcher": "torchrun", "flag.nproc_per_node": None}),
        ("trl vllm-serve --model m --tensor-parallel-size 2", {"role": "server", "processes": 2}),
        (
            "vllm serve --enforce-eager org/m -tp 2 --no-enable-prefix-caching",
            {"model": "org/m", "enforce_eager": True, "tensor_parallel": 2, "prefix_caching": False},
        ),
        ("vllm serve m -tp 8 -pp 2", {"processes": 16, "processes_per_node": None}),
        ("vllm serve m -tp 2 --nnodes 2 --distributed-executor-backend mp", {"processes_per_node": 1}),
        ("vllm bench throughput --model m --quantization fp8", {"role": "infer", "quantized": True}),
        ("python3 -m sglang.launch_server --model-path m --tp 4", {"framework": "sglang", "processes": 4}),
        (
            "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.name=vllm"
            " +actor_rollout_ref.actor.strategy=fsdp2 trainer.nnodes=2 trainer.n_gpus_per_node=8",
            {"framework": "verl", "method": "grpo", "use_vllm": True, "fsdp": 2, "processes": 16},
        ),
        (
            "export NCCL_DEBUG=INFO\nray job submit --runtime-env-json='{\"env_vars\": {\"NCCL_PROTO\": \"LL\"}}' --"
            " python3 -m openrlhf.cli.train_ppo_ray --vllm_num_engines 2 --colocate_all_models --zero_stage 3",
            {"use_vllm": True, "vllm_mode": "colocate", "zero": 3, "env.NCCL_PROTO": "LL", "env.NCCL_DEBUG": None},
        ),
        (
            "deepspeed --include localhost:0,1 --module openrlhf.cli.train_sft --ds.zero_stage 2",
            {"launcher": "deepspeed", "processes": 2, "zero": 2, "method": "sft"},
        ),
        ("CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train --stage rm", {"processes_per_node": 2, "method": "reward"}),
        ("nohup env NCCL_ALGO=Ring uv run --with vllm vllm serve m > log 2>&1 &", {"env.NCCL_ALGO": "Ring"}),
        ("conda run -n vllm $PYTHON -m vllm.entrypoints.openai.api_server --model m", {"model": "m"}),
        (
            '#SBATCH --nodes=2\nCMD="torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 t.py"\nsrun -l bash -c "$CMD"',
            {"processes": 16, "framework": None},
        ),
        ("docker run --shm-size 2g -e NCCL_P2P_DISABLE=1 vllm/vllm-openai:latest --model m",
         {"host.shm_mib": 2048, "env.NCCL_P2P_DISABLE": "1", "model": "m"}),
        ("docker run --gpus all image vllm serve m", {"host.shm_mib": 64}),
        ("docker run --ipc=host image vllm serve m", {"host.shm_mib": None}),
        ("ray start --head", {"framework": "ray"}),
    ],
)  # fmt: skip
def test_commands(text, expected):
    assert values(only_job(text), expected) == expected


@pytest.mark.parametrize(
    ("text", "closed"),
    [
        ("swift sft --model $MODEL", True),
        ('vllm serve "$MODEL" --port 1', True),
        ('swift sft --model m "$@"', False),
        ("swift sft --model m $MORE", False),
        ("swift sft --packing $EXTRA_ARGS", False),
        ("vllm serve m --enforce-eager $MORE", False),
        ("swift sft missing.yaml", False),
        ("llamafactory-cli train $RECIPE", False),
        ("torchrun train.py --use_vllm true", False),
    ],
)
def test_flags_are_closed_only_when_all_were_seen(text, closed):
    job = only_job(text)
    assert ("flag" in job.known_unset) == closed
    assert "env" not in job.known_unset


def test_an_unresolved_value_is_unknown_and_not_unset():
    job = only_job("export NCCL_PROTO=$P\nswift rlhf --use_vllm $ON --deepspeed $DS --model $M")
    keys = ("flag.use_vllm", "use_vllm", "zero", "model", "env.NCCL_PROTO")
    assert values(job, keys) == dict.fromkeys(keys, UNKNOWN)


@pytest.mark.parametrize(
    "text", ["pip install vllm trl", "echo swift sft", "python prepare.py --out x", "vllm -h"]
)
def test_other_commands_are_no_jobs(text):
    assert read_launch(text, ScriptFiles("run.sh")).jobs == ()


def test_named_files_are_read_from_the_projects_root(project):
    (project / "scripts").mkdir()
    (project / "ds.json").write_text(
        '{\n\t"zero_optimization": {\n\t\t"stage": 3\n\t}\n}', encoding="utf-8-sig"
    )
    (project / "acc.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n"
    )
    (project / "r.yaml").write_text(
        "use_vllm: true\nbf16: true\nenv:\n  NCCL_ALGO: Tree\n", encoding="utf-16"
    )
    (project / "grpo.py").write_text("from trl import GRPOTrainer\n")
    text = "accelerate launch --config_file $ROOT/acc.yaml --num_processes 7 grpo.py --config r.yaml"
    files = ScriptFiles("scripts/run.sh")
    (job,) = read_launch(text, files).jobs
    expected = {"method": "grpo", "processes": 7, "zero": 3, "overlap_comm": True, "env.NCCL_ALGO": "Tree"}
    assert values(job, expected) == expected
    assert job.values["launch.zero"].origin == ("ds.json", 3, "zero_optimization.stage: 3")
    assert sorted(files.texts) == ["acc.yaml", "ds.json", "grpo.py", "r.yaml"]
    assert job.known_unset == {"ds"}


def test_a_sourced_file_sets_variables(project):
    (project / "env.sh").write_text("export NPROC_PER_NODE=4\n")
    assert values(only_job('. "$(dirname "$0")/env.sh"\nswift sft'), ["processes"]) == {"processes": 4}


def test_the_command_line_outranks_its_recipe(project):
    (project / "r.yaml").write_text("stage: dpo\nfinetuning_type: lora\n")
    job = only_job("llamafactory-cli train r.yaml finetuning_type=full")
    assert values(job, ["method", "peft"]) == {"method": "dpo", "peft": False}
    assert "flag" in job.known_unset


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "adapter: qlora\nsample_packing: true\nflash_attention: true\n",
            {"peft": True, "packing": True, "attention": "flash_attention_2"},
        ),
        (
            "adapter:\nrl: grpo\ntrl:\n  use_vllm: true\n",
            {"method": "grpo", "peft": None, "use_vllm": True},
        ),
    ],
)
@pytest.mark.parametrize("command", ["axolotl train", "accelerate launch -m axolotl.cli.train"])
def test_an_axolotl_recipe_gives_its_settings(project, command, lines, expected):
    (project / "r.yaml").write_text(f"base_model: Qwen/Qwen3-8B\n{lines}")
    expected = {**expected, "framework": "axolotl", "model": "Qwen/Qwen3-8B"}
    assert values(only_job(f"{command} r.yaml"), expected) == expected


def test_a_recipe_that_cannot_be_read_is_listed(project):
    (project / "bad.yaml").write_text("a: [")
    facts = read_launch("swift sft bad.yaml\nswift sft --deepspeed gone.json", ScriptFiles("run.sh"))
    assert ["not valid YAML" in facts.unchecked[0].why, "not found" in facts.unchecked[1].why] == [True, True]


def test_accelerate_without_a_config_may_shard():
    assert values(only_job("accelerate launch t.py"), ["deepspeed"]) == {"deepspeed": UNKNOWN}


def test_a_recipe_alone_stays_open():
    job = only_job("model_name_or_path: m\nuse_vllm: true\nnum_generations: 4\n", "r.yaml")
    assert values(job, ["framework", "method"]) == {"framework": "trl", "method": "grpo"}
    assert not job.known_unset


PROGRAM = """import os
from trl import GRPOConfig as Config, GRPOTrainer
os.environ["NCCL_PROTO"] = "Simple"
os.environ.setdefault("NCCL_ALGO", "Tree")
if debugging:
    os.environ["NCCL_DEBUG"] = "INFO"
MODE = "colocate"
config = Config(use_vllm=True, vllm_mode=MODE, temperature=args.temperature, bf16=True, deepspeed=None)
config.bf16 = supported()
GRPOTrainer(model="org/m", args=config).train()
"""


def test_python_literals():
    job = only_job(PROGRAM, "train.py")
    expected = {
        "method": "grpo", "vllm_mode": "colocate", "temperature": UNKNOWN, "flag.bf16": UNKNOWN, "model": "org/m",
        "deepspeed": UNKNOWN, "peft": UNKNOWN, "env.NCCL_PROTO": "Simple", "env.NCCL_DEBUG": UNKNOWN,
    }  # fmt: skip
    assert values(job, expected) == expected
    assert (job.origin.line, job.known_unset) == (8, {"flag"})


def test_a_script_and_its_python_file_make_one_job(project):
    (project / "train.py").write_text(PROGRAM)
    job = only_job("NCCL_ALGO=Ring NCCL_PROTO=LL torchrun --nproc_per_node 2 train.py --temperature 0.5")
    expected = {"processes": 2, "temperature": 0.5, "env.NCCL_ALGO": "Ring", "env.NCCL_PROTO": "Simple"}
    assert values(job, expected) == expected


def test_arguments_of_the_trainer_the_adapter_and_accelerate(project):
    (project / "a.yaml").write_text("parallelism_config:\n  parallelism_config_cp_size: 2\n")
    (project / "t.py").write_text(
        "from trl import GRPOConfig, GRPOTrainer\n"
        "lora = LoraConfig(target_modules=['q_proj', 'lm_head'], modules_to_save=None)\n"
        "GRPOTrainer(args=GRPOConfig(), peft_config=lora, tools=[add])\n"
    )
    job = only_job("accelerate launch --config_file a.yaml t.py")
    expected = {"arg.cp_size": 2, "arg.target_modules": "q_proj lm_head"}
    expected |= {"arg.modules_to_save": None, "arg.tools": UNKNOWN}
    assert values(job, expected) == expected


def test_only_the_real_classes_count():
    assert not read_launch("import vllm\nfrom mine import LLM\nLLM('m')", ScriptFiles("t.py")).jobs
    job = only_job("import vllm\nvllm.LLM('m', tensor_parallel_size=2, **more)", "t.py")
    assert (values(job, ["model", "processes"]), job.known_unset) == ({"model": "m", "processes": 2}, set())


@pytest.mark.parametrize(
    "text",
    [
        "TRACKER_API_KEY=hunter2 MY_THING=hunter2 VLLM_API_KEY=hunter2 swift sft",
        "VLLM_API_KEY=hunter2 \\\n\nswift sft",
        "swift sft --hub_token hunter2 --swanlab_token=hunter2 --dataset https://me:hunter2@host/x?sig=hunter2",
        'swift sft --model https://me:hunter2@host/m --extra \'{"api_key": "hunter2"}\'',
        "swift sft --hub_token hunter2\n  --swanlab_token hunter2",
        'swift sft --deepspeed \'{"comet": {"api_key": "hunter2"}}\'',
        'swift sft --deepspeed \'{"api_key": "hunter2", [\'',
        "vllm serve m --api-key one hunter2=\n  --port 1",
        "python -m openrlhf.cli.train_sft --use_wandb hunter2 --logger.wandb.key hunter2",
        "docker run -e HF_TOKEN=hunter2 image vllm serve m",
    ],
)
def test_secrets_are_kept_nowhere(text):
    launch = read_launch(text, ScriptFiles("run.sh"))
    assert launch.jobs
    assert "hunter2" not in repr(launch)


def test_only_listed_variables_and_switches_are_kept():
    job = only_job("NCCL_ALGO=Ring USE_HF=1 PROJECT=mine MY_TOKEN=1 swift sft")
    assert [key for key in job.values if key.startswith("env.")] == ["env.NCCL_ALGO", "env.USE_HF"]


WORDS = [
    "swift", "sft", "rlhf", "trl", "grpo", "vllm", "serve", "torchrun", "accelerate", "launch", "deepspeed", "python",
    "-m", "-c", "t.py", "bash", "srun", "docker", "run", "env", "ray", "job", "submit", "--", "--deepspeed", "zero2",
    "--config", "--config_file", "--num_processes", "--num_machines", "--nnodes", "--nproc_per_node", "-tp", "0", "2",
    "-1", "auto", "$X", '"$@"', "''", "'{\"a\":'", "A=1", "--shm-size", "\\\n", "\n", "&", "#",
]  # fmt: skip


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=12))
def test_any_command_line_gives_jobs_or_a_message(words):
    for start in ("", "vllm serve ", "accelerate launch "):
        with contextlib.suppress(InputError):
            assert all(
                job.origin.line for job in read_launch(start + " ".join(words), ScriptFiles("run.sh")).jobs
            )


def test_accelerate_may_turn_off_the_sharded_loading_of_zero3(project):
    config = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n  zero3_init_flag: false\n"
    (project / "a.yaml").write_text(config)
    job = only_job("accelerate launch --config_file a.yaml train.py")
    assert job.values["arg.zero3_init_flag"].value is False
