import json
import re
from pathlib import Path

import pytest
import tomli

from envdoctor.commands.probe.trial import plan as plans
from envdoctor.commands.probe.trial.spec import build_spec
from envdoctor.inputs.stacks import read_stacks
from envdoctor.model.facts import Facts, Package

VERSIONS = {"transformers": "5.17.0", "trl": "1.10.0", "ms-swift": "4.5.3"}
ZERO3 = {
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 5e8,
        "offload_param": {"device": "nvme", "nvme_path": "/x"},
    },
    "tensorboard": {"enabled": True, "output_path": "/logs"},
    "compression_training": {"on": True},
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))

    def plan(script, files=(), on_gpu=True, ranks=1, **versions):
        for name, text in {"train.sh": script, "zero3.json": json.dumps(ZERO3), **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        (job,) = read_stacks(["train.sh"])[0].jobs
        versions = VERSIONS | {name.replace("_", "-"): version for name, version in versions.items()}
        facts = Facts(packages={name: Package(name, version) for name, version in versions.items()})
        return plans.make_plan(job, facts, ranks, on_gpu)

    return plan


def gaps(plan):
    return " | ".join(f"{gap.what}: {gap.why}" for gap in plan.unchecked)


def test_the_copy_keeps_the_settings_and_shrinks_the_sizes(plan):
    made = plan(
        "torchrun --nproc_per_node 8 -m trl.scripts.sft --model_name_or_path Qwen/Qwen3-30B-A3B --use_peft true"
        " --gradient_accumulation_steps 16 --gradient_checkpointing true --deepspeed zero3.json"
    )
    spec = build_spec(made, (), True)
    arguments, zero = spec["arguments"], spec["arguments"]["deepspeed"]["zero_optimization"]
    assert (spec["trainer"], spec["model"]["model_type"], spec["ranks"]) == ("trl:SFTTrainer", "qwen3_moe", 2)
    assert (arguments["gradient_accumulation_steps"], arguments["gradient_checkpointing"]) == (4, True)
    assert spec["lora"] and arguments["bf16"]
    assert (zero["stage"], zero["reduce_bucket_size"], zero["offload_param"]) == (
        3,
        100_000,
        {"device": "cpu"},
    )
    assert "compression_training" in gaps(made)


def test_nothing_that_runs_code_or_leaves_the_machine_is_copied(plan):
    made = plan(
        "WANDB_API_KEY=abc123 NPROC_PER_NODE=2 swift rlhf --rlhf_type grpo --external_plugins mine.py --report_to wandb"
        " --push_to_hub true --hub_token hf_secret --output_dir /data/out --dataset private/set --deepspeed zero3.json"
    )
    text = json.dumps(build_spec(made, (), True))
    assert not [
        word
        for word in ("mine.py", "abc123", "hf_secret", "/data/out", "private/set", "/logs")
        if word in text
    ]
    assert '"report_to": "none"' in text and "push_to_hub" not in text
    assert "external_plugins" in gaps(made)


def test_other_settings_are_passed_on_unless_they_could_name_a_file_or_code(plan):
    made = plan(
        "trl dpo --ld_alpha 0.5 --loss_type ipo sft --loss_weights 1 0.5 --hook my.module --notes /data/x"
        """ --use_ray true --optim adafactor --accelerator_config '{"even_batches": false}'"""
        " --dataloader_num_workers 8"
    )
    arguments = build_spec(made, (), True)["arguments"]
    assert (arguments["ld_alpha"], arguments["dataloader_num_workers"]) == (0.5, 1)
    assert (arguments["loss_type"], arguments["loss_weights"]) == (["ipo", "sft"], [1, 0.5])
    assert arguments["accelerator_config"] == {"even_batches": False}
    assert "hook, notes, use_ray, optim: the trial does not copy" in gaps(made)
    assert plans.list_unknown(made) == ["flag.ld_alpha"]


def test_the_schedule_and_the_evaluation_get_the_sizes_of_the_trial(plan):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "Muon"}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-5, "warmup_num_steps": 500}}
    made = plan("swift sft --model m --val_dataset x.json --deepspeed d.json", {"d.json": json.dumps(config)})
    arguments = build_spec(made, (), True)["arguments"]
    assert (arguments["warmup_steps"], arguments["val_dataset"]) == (2, "data/evaluation.jsonl")
    assert arguments["deepspeed"]["scheduler"]["params"] == {
        "warmup_max_lr": "auto",
        "warmup_num_steps": "auto",
    }
    assert "optimizer" not in arguments["deepspeed"] and "optimizer.type" in gaps(made)


@pytest.mark.parametrize(("flags", "step"), [("--num_train_epochs 1", 1), ("--max_steps 99", 1), ("", 4)])
def test_a_job_of_several_epochs_resumes_in_the_second(plan, flags, step):
    assert build_spec(plan(f"trl sft {flags}"), (), True)["steps"]["saved"] == step


def test_the_tiny_model_gets_the_sampling_settings_of_the_real_one(plan):
    files = {"ckpt/generation_config.json": '{"top_k": 20, "eos_token_id": 151645}'}
    assert build_spec(plan("trl grpo --model_name_or_path ckpt", files), (), True)["sampling"] == {
        "top_k": 20
    }


def test_a_plain_trainer_program_is_read_from_its_code(plan):
    code = (
        "from transformers import TrainingArguments\nfrom peft import LoraConfig\nconfig = LoraConfig()\n"
        "TrainingArguments('out', gradient_accumulation_steps=2, deepspeed='zero3.json')\n"
    )
    spec = build_spec(plan("torchrun --nproc_per_node 2 train.py", {"train.py": code}), (), True)
    assert (spec["driver"], spec["accumulation"], bool(spec["lora"])) == ("trainer", 2, True)
    assert spec["arguments"]["deepspeed"]["zero_optimization"]["stage"] == 3


def test_on_the_cpu_what_needs_a_gpu_is_unchecked(plan):
    script = "trl sft --attn_implementation flash_attention_2 --packing true --use_liger_kernel true --fsdp full_shard"
    made = plan(script, on_gpu=False)
    spec = build_spec(made, (), True)
    assert not {"packing", "use_liger_kernel", "fsdp"} & spec["arguments"].keys()
    assert spec["load"]["attn_implementation"] is None
    assert "packing, use_liger_kernel, fsdp: it needs a GPU" in gaps(made)
    assert "flash_attention_2: it needs a GPU" in gaps(made)


def test_another_framework_lends_its_deepspeed_settings_to_trainer(plan):
    made = plan("deepspeed --module openrlhf.cli.train_sft --zero_stage 2 --bf16")
    assert build_spec(made, (), True)["arguments"]["deepspeed"]["zero_optimization"]["stage"] == 2
    assert (made.framework, "openrlhf" in gaps(made)) == ("transformers", True)


@pytest.mark.parametrize(("version", "flag"), [("3.12.6", "train_type"), ("4.5.3", "tuner_type")])
def test_flags_follow_the_installed_version(plan, version, flag):
    assert build_spec(plan("swift sft --model m", ms_swift=version), (), True)["arguments"][flag] == "lora"


def test_a_local_config_gives_the_architecture(plan):
    config = {"model_type": "olmo2", "hidden_size": 4096}
    assert plan("trl sft --model_name_or_path ckpt", {"ckpt/config.json": json.dumps(config)}).model == config


def test_a_job_of_one_process_gets_one_rank(plan):
    assert plan("python -m trl.scripts.sft", ranks=8).ranks == 1


def test_fsdp_from_accelerate_goes_through_its_variables(plan):
    config = (
        "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n  fsdp_transformer_layer_cls_to_wrap: Big\n"
    )
    made = plan("accelerate launch --config_file a.yaml -m trl.scripts.sft", {"a.yaml": config})
    env = build_spec(made, (), True)["env"]
    assert (env["ACCELERATE_USE_FSDP"], env["FSDP_VERSION"], "Big" in env.values()) == ("true", "2", False)
    assert "| fsdp_transformer_layer_cls_to_wrap: the trial does not copy" in gaps(made)


def test_every_switch_changes_the_copy(plan):
    made = plan(
        "NCCL_P2P_DISABLE=1 NPROC_PER_NODE=2 swift sft --model Qwen/Qwen2.5-VL-7B --deepspeed zero3 --attn_impl eager"
        " --gradient_accumulation_steps 2 --torch_dtype bfloat16 --tuner_type lora"
        """ --gradient_checkpointing_kwargs '{"use_reentrant": false}'"""
    )
    switches = plans.list_switches(made)
    specs = {json.dumps(build_spec(made, off, True)) for off in [(), *([each.key] for each in switches)]}
    assert len(specs) == len(switches) + 1 == 14


def test_lora_options_in_code_are_copied(plan):
    code = (
        "from peft import LoraConfig\nfrom trl import SFTConfig, SFTTrainer\n"
        "lora = LoraConfig(target_modules=['q_proj', 'up_proj'], init_lora_weights='pissa',"
        " rank_pattern={'q_proj': 4})\n"
        "SFTTrainer('Qwen/Qwen3-30B-A3B', SFTConfig(packing=True), peft_config=lora).train()\n"
    )
    spec = build_spec(plan("torchrun --nproc_per_node 2 t.py", {"t.py": code}), (), True)
    assert spec["lora"]["target_modules"] == ["q_proj", "up_proj"]
    assert (spec["lora"]["init_lora_weights"], spec["lora"]["rank_pattern"]) == ("pissa", {"q_proj": 4})
    assert spec["trained_parts"] == {"routed experts": True}


@pytest.mark.parametrize(("on_gpu", "sharing"), [(True, 2), (False, 1)])
def test_sequence_parallelism_is_tried_on_two_ranks_of_a_gpu(plan, on_gpu, sharing):
    made = plan("NPROC_PER_NODE=8 swift sft --sequence_parallel_size 4", on_gpu=on_gpu)
    spec = build_spec(made, (), True)
    assert (spec["sharing"], spec["arguments"].get("sequence_parallel_size", 1)) == (sharing, sharing)
    assert ("sequence" in gaps(made)) != on_gpu
    assert "sequence_parallel_size" not in build_spec(made, [plans.RANKS], True)["arguments"]


@pytest.mark.parametrize(
    ("model", "form", "images"),
    [
        ("Qwen2.5-7B", str, False),
        ("Qwen2.5-7B-Instruct", list, False),
        ("Qwen2.5-VL-7B-Instruct", list, "all"),
    ],
)
def test_the_form_of_the_samples_follows_the_model(plan, model, form, images):
    made = plan(f"trl dpo --model_name_or_path Qwen/{model}")
    spec, plain = build_spec(made, (), True), build_spec(made, [plans.CONVERSATIONS], True)
    assert (type(spec["row"]["prompt"]), spec["images"]) == (form, images)
    assert (type(plain["row"]["prompt"]), plain["images"]) == (str, False)


@pytest.mark.parametrize(
    ("script", "adapted"),
    [
        ("trl sft --use_peft true", ["self_attn.q_proj", "mlp.up_proj"]),
        ("trl sft --use_peft true --lora_target_modules q_proj v_proj", ["self_attn.q_proj"]),
        ("llamafactory-cli train --finetuning_type lora --lora_target up_proj,k_proj", ["mlp.up_proj"]),
        ("swift sft --freeze_llm true", []),
        ("swift sft --target_regex '.*v_proj'", []),
        ("swift sft --tuner_type full", []),
    ],
)
def test_the_targets_of_lora_say_which_layers_must_be_adapted(plan, script, adapted):
    pattern = build_spec(plan(script), (), True)["adapted"]
    layers = ["self_attn.q_proj", "mlp.up_proj", "mlp.gate", "mlp.experts.0.up_proj"]
    assert [name for name in layers if re.fullmatch(pattern, f"model.layers.1.{name}")] == adapted
    assert not re.fullmatch(pattern, "model.vision_tower.encoder.layers.1.self_attn.q_proj")


@pytest.mark.parametrize(
    ("flags", "version", "weight", "argument"),
    [
        ("", "1.6.0", 0, None),
        ("", "1.10.0", 1, 1),
        ("--router_aux_loss_coef 0", "1.10.0", 0, 0),
        ("", "1.15.0", 1, None),
    ],
)
def test_a_balancing_loss_that_is_on_by_default_is_raised(plan, flags, version, weight, argument):
    spec = build_spec(plan(f"trl sft --model_name_or_path Qwen/Qwen3-30B-A3B {flags}", trl=version), (), True)
    assert (spec["balance"], spec["arguments"].get("router_aux_loss_coef")) == (weight, argument)


@pytest.mark.parametrize(
    ("script", "trains"),
    [
        ("swift sft", True),
        ("swift sft --loss_scale last_round", False),
        ("swift rlhf --rlhf_type dpo", False),
        ("llamafactory-cli train --stage sft --mask_history true", False),
        ("trl sft", False),
        ("trl sft --assistant_only_loss true", True),
    ],
)
def test_the_job_decides_whether_earlier_answers_are_trained(plan, script, trains):
    assert bool(build_spec(plan(script), (), True)["trains_history"]) == trains


@pytest.mark.parametrize(
    ("script", "variant", "entry_point", "has_pairs"),
    [
        ("swift pt", "pretrain", "swift.cli.pt", False),
        ("swift rlhf --rlhf_type kto", "kto", "swift.cli.rlhf", False),
        ("swift rlhf --rlhf_type simpo", "simpo", "swift.cli.rlhf", True),
        ("trl reward", "reward", "trl:RewardTrainer", True),
        ("trl rloo", "rloo", "trl:RLOOTrainer", False),
    ],
)
def test_related_methods_run_their_own_trainers(plan, script, variant, entry_point, has_pairs):
    spec = build_spec(plan(script), (), True)
    assert (spec["variant"], spec["has_pairs"]) == (variant, has_pairs)
    assert entry_point == spec.get("trainer", spec.get("module"))


def test_a_release_with_another_interface_for_the_method_runs_through_trainer(plan):
    old = plan("trl rloo", trl="0.21.0")
    assert (old.framework, "trl rloo: it has no trial" in gaps(old)) == ("transformers", True)


def test_the_teacher_is_the_trials_own(plan):
    spec = build_spec(plan("swift rlhf --rlhf_type gkd --teacher_model /models/large"), (), True)
    assert spec["arguments"]["teacher_model"] == spec["teacher_folder"]
    assert "/models/large" not in json.dumps(spec)


def test_only_the_frameworks_own_rewards_get_examples(plan):
    spec = build_spec(plan("swift rlhf --rlhf_type grpo --reward_funcs accuracy mine"), (), True)
    assert list(spec["rewards"]) == ["accuracy"]


def test_the_adapters_of_an_earlier_job_are_replaced_by_a_tiny_one(plan):
    script = "swift rlhf --rlhf_type dpo --adapters /data/sft --ref_adapters /data/sft"
    made = plan(script)
    spec = build_spec(made, (), True)
    assert spec["adapter"]["roles"] == ["policy", "reference"] and not plans.list_unknown(made)
    assert spec["arguments"]["adapters"] == spec["adapter"]["folder"] and "/data/sft" not in json.dumps(spec)
    assert "adapters" not in build_spec(made, ["launch.peft"], True)["arguments"]
    assert "adapters, ref_adapters: the trial does not copy" in gaps(plan(f"{script} --tuner_type full"))


@pytest.mark.parametrize(
    ("script", "parts", "truncates"),
    [
        ("swift sft --model Qwen/Qwen3-8B --agent_template hermes", ["system", "reasoning", "call"], False),
        ("swift sft --model Qwen/Qwen3-4B-Instruct-2507 --truncation_strategy right", ["system"], True),
        ("swift pt --truncation_strategy right", [], False),
        ("trl sft", ["system"], True),
        ("trl sft --truncation_mode keep_end", ["system"], False),
    ],
)
def test_the_samples_have_only_what_the_job_can_take(plan, script, parts, truncates):
    spec = build_spec(plan(script), (), True)
    assert (spec["message_parts"], spec["truncates"]) == (parts, truncates)


def test_arguments_in_code_are_passed_on_or_unchecked(plan):
    code = (
        "from peft import LoraConfig\nfrom trl import GRPOConfig, GRPOTrainer\n"
        "lora = LoraConfig(r=8, lora_bias=True, use_dora=True, layers_to_transform=[0, 1], revision='a/b')\n"
        "GRPOTrainer(model='Qwen/Qwen3-8B', args=GRPOConfig(), peft_config=lora, tools=[add]).train()\n"
    )
    made = plan("torchrun --nproc_per_node 2 t.py", {"t.py": code})
    lora = build_spec(made, (), True)["lora"]
    assert (lora["lora_bias"], lora["layers_to_transform"]) == (True, [0, 1])
    assert plans.list_unknown(made) == ["arg.lora_bias", "arg.layers_to_transform"]
    assert "r: the trial has its own values | revision, tools: the trial does not copy" in gaps(made)


@pytest.mark.parametrize(
    ("script", "gap"),
    [
        ("swift sft --tuner_type vera", "tuner_type: the trial does not copy"),
        ("llamafactory-cli train --finetuning_type freeze", "finetuning_type: the trial does not copy"),
        ("trl sft --attn_implementation flex_attention", "attn_implementation: the trial does not copy"),
        (
            "swift rlhf --rlhf_type grpo --soft_max_length 99 --output_dir o",
            "| soft_max_length: the trial has its own",
        ),
        ("NCCL_DEBUG=INFO NCCL_IB_HCA=mlx5 trl sft", "| NCCL_IB_HCA: the trial does not copy"),
        ("swift sft --loss_scale hermes", "the effect of loss_scale"),
    ],
)
def test_a_setting_that_the_copy_lacks_is_named(plan, script, gap):
    assert gap in gaps(plan(script))


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("program", ["trl sft", "trl grpo", "swift rlhf", "llamafactory train"])
def test_no_option_of_a_framework_is_dropped_in_silence(plan, program, on_gpu):
    """Each reaches the copy's arguments, is listed as unchecked, or is inert or read according to the data."""
    options = tomli.loads((Path(__file__).parents[4] / "matrix/launch/options.toml").read_text())
    tables = (
        options[each]
        for each in options
        if each in (program, "TrainingArguments", f"{program[4:].upper()}Config")
    )
    names = {name for table in tables for name in " ".join(table["options"].values()).split()}
    flags = plans.load_tables()["common"]["flags"]
    names = {name for name in names if not any(plans.matches(each, name) for each in flags["read"])}
    names -= {"config", "task_type"}  # these would make it another job
    names -= {"dataset_streaming"}  # it changes the data set, and is no argument
    start = program.replace("factory", "factory-cli") + " --use_peft true" * program.startswith("trl")
    made = plan(f"{start} {' '.join(f'--{name} 2' for name in sorted(names))}", on_gpu=on_gpu)
    spec = build_spec(made, (), True)
    copied = {
        *spec["arguments"],
        *(f"{prefix}{name}" for name in spec["lora"] or () for prefix in ("", "lora_")),
    }
    silent = names - copied - {*re.findall(r"\w+", gaps(made))}
    inert = f"{flags['inert']}|{made.entry.get('inert', '')}"
    assert len(names) > 150 and [name for name in silent if not plans.matches(inert, name)] == []


@pytest.mark.parametrize(
    ("script", "copies"),
    [
        ("trl sft", True),
        ("trl grpo", True),
        ("trl sft --packing true", False),
        ("trl sft --chat_template_path other/model", False),
        ("swift sft", False),
    ],
)
def test_the_models_own_special_tokens_and_template_are_copied_where_the_job_uses_them(
    plan, tmp_path, script, copies
):
    files = {"ckpt/config.json": '{"model_type": "llama"}', "ckpt/tokenizer_config.json": "{}"}
    files["ckpt/generation_config.json"] = '{"eos_token_id": [1, 106]}'
    made = plan(f"{script} --model{'_name_or_path' * script.startswith('trl')} ckpt", files)
    spec = build_spec(made, (), True)
    assert (spec["real_folder"], spec["real_ends"]) == (str(tmp_path / "ckpt"), [1, 106])
    assert (spec["copies_tokenizer"], "tokenizer and chat template" not in gaps(made)) == (copies, copies)
    assert not build_spec(made, [plans.TOKENIZER], True)["copies_tokenizer"]


@pytest.mark.parametrize(("given", "group"), [("", 6), ("--num_generations 4", 4)])
def test_rewards_that_are_normalised_twice_get_groups_whose_mean_can_be_inexact(plan, given, group):
    script = f"torchrun --nproc_per_node 2 -m trl.scripts.grpo {given} --multi_objective_aggregation"
    spec = build_spec(plan(f"{script} normalize_then_sum"), (), True)
    assert (spec["group"], 2 * spec["batch"] % group) == (group, 0)
    assert build_spec(plan(f"{script} sum_then_normalize"), (), True)["group"] == 4


def test_a_part_gets_a_share_of_the_trials_learning_rate(plan):
    arguments = build_spec(plan("swift sft --vit_lr 1e-6"), (), True)["arguments"]
    assert arguments["vit_lr"] == arguments["learning_rate"] / 4
