"""Turns a plan into the JSON object that the worker runs. Each node does this from its own files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from envdoctor.commands.probe.trial import plan as plans
from envdoctor.commands.probe.trial.model import find_ends, find_sampling
from envdoctor.commands.probe.trial.plan import Table, TrialPlan, list_in, load_tables, matches
from envdoctor.model.facts import UNKNOWN, Value
from envdoctor.model.keys import ARGUMENT, DEEPSPEED, ENV, FLAG, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.launch.jobs import get_count, get_value

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_LORA_RANK = 8
_PACKED = 6  # about as many samples fit into one packed row


def build_spec(plan: TrialPlan, off: Collection[str], resumes: bool) -> Table:
    """`off` holds the keys of the switches to leave out."""
    common, entry, settings = load_tables()["common"], plan.entry, _switch_off(plan.settings, off)
    is_own_model = plans.ARCHITECTURE not in off and plan.model != common["model"]["default"]
    name = os.path.basename(str(get_value(plan.job, Key.MODEL) or "").rstrip("/")) if is_own_model else ""
    for flag in entry.get("model_flags", ()) if plans.ARCHITECTURE in off else ():
        settings.pop(FLAG(flag), None)
    for flag in () if Key.LAUNCH_PEFT in settings else entry.get("adapter_flags") or ():
        settings.pop(FLAG(flag), None)
    flags, known_loss = list_in(settings, FLAG), common["known_loss"]
    epochs = get_value(plan.job, FLAG("num_train_epochs")) or (
        1 if FLAG("max_steps") in plan.job.values else 3
    )
    has_epochs = isinstance(epochs, int | float) and epochs > 1
    chats = entry["chats"] and plans.CONVERSATIONS not in off
    has_images = is_own_model and chats == entry["chats"]
    spec = {
        "format": "text",
        "distributed": Key.LAUNCH_DEEPSPEED in settings or Key.LAUNCH_FSDP in settings,
        "files": {},
        **entry,
        **_choose_sizes(plan, settings, off),
        "method": plan.method,
        "has_pairs": plan.method == "dpo" and entry["variant"] not in ("kto", "gkd"),
        "generates": plan.method == "grpo" or entry["variant"] == "gkd",
        "resumes": resumes,
        "masks_a_batch": plan.method == "sft" and plans.MASKS not in off,
        "images": has_images and ("all" if plans.MIXED_IMAGES in off else entry["takes_images"]),
        "row": entry["chat_row" if chats else "row"],
        "text_field": "text" if get_value(plan.job, FLAG("dataset_text_field")) == "text" else "content",
        "masks_prompt": entry["masks_prompt"] and flags.get("completion_only_loss") is not False,
        "trains_end": entry.get("trains_end", entry["masks_prompt"]),
        "trains_history": entry.get("trains_history")
        and not (flags.get("mask_history") or flags.get("loss_scale") == "last_round"),
        "message_parts": _list_message_parts(plan, name),
        "trainer_settings": common["trainer_settings"],
        "shuffles": entry.get("shuffles", True)
        and not any(value is False for name, value in flags.items() if "shuffle" in name),
        "rewards": _select_rewards(plan),
        "has_experts": plans.has_experts(plan),
        "idle_expert": plans.has_experts(plan) and plans.IDLE_EXPERT not in off,
        "loss_settings": common["loss_settings"][plan.method],
        "uses_engine": Key.LAUNCH_USE_VLLM in settings,
        "model": plan.model if is_own_model else common["model"]["default"],
        "default_model": common["model"]["default"],
        # ms-swift chooses the model's template by the name of its folder.
        "model_folder": "models/" + (re.sub(r"[^\w.-]|^\.+", "", name) or common["model"]["default_name"]),
        "shrink": common["shrink"],
        "step_size": common["step_size"][plan.method],
        "known_loss": known_loss["all"] | known_loss[plan.method] | entry.get("known_loss", {}),
        "decay": common["decay"],
        "has_epochs": has_epochs,
        "steps": common["steps"] | {"saved": 4 if has_epochs else 1},  # in the middle of the last epoch
        "evaluates": entry["evaluates"] and plans.EVALUATION not in off,
        "streams": bool(flags.get("dataset_streaming")),
        "sampling": find_sampling(plan.job) if plan.method == "grpo" else {},
        "copies_tokenizer": entry["copies_tokenizer"] and not {plans.TOKENIZER, plans.ARCHITECTURE} & {*off},
        "real_ends": find_ends(plan.job),
        "rates": {name: rate for name, rate in common["rates"].items() if flags.get(name)},
        "removed_env": f"(?x){common['env']['removed']}",
        "env": common["env"]["set"] | {name: str(value) for name, value in list_in(settings, ENV).items()},
    }
    cut = next((flags[name] for name in flags if name.startswith("truncation_")), entry.get("truncation"))
    is_plain = entry["variant"] == "sft" and not (spec["packs"] or spec["images"] or spec["sharing"] > 1)
    spec["truncates"] = is_plain and "truncation" in entry and cut in common["flags"]["cuts_end"]
    spec["teacher_folder"] = f"teacher/{spec['model_folder']}"
    spec["arguments"] = _list_arguments(spec, flags) | _choose_arguments(spec, plan, flags)
    _add_model_settings(spec, plan, settings, off)
    _add_sharding(spec, settings, flags)
    _add_balance(spec, plan, flags)
    _add_trained_parts(spec, flags)
    spec["adapter"] = _describe_adapter(plan, flags)
    spec["adapted"] = _select_adapted(spec, flags) if spec["lora"] and not spec["adapter"] else ""
    return spec


def _list_message_parts(plan: TrialPlan, model_name: str) -> list[str]:
    """What some conversations get besides their questions and answers."""
    entry = plan.entry
    has_system = entry.get("has_history", True)
    reasons = entry.get("has_reasoning") and re.search(
        load_tables()["common"]["model"]["reasons"], model_name
    )
    calls = any(get_value(plan.job, FLAG(name)) for name in entry.get("tool_flags", ()))
    return [part for part, has in (("system", has_system), ("reasoning", reasons), ("call", calls)) if has]


def _describe_adapter(plan: TrialPlan, flags: Mapping[str, Value]) -> Table:
    """The adapter of an earlier job, and whether the policy or the reference model starts with it."""
    roles = [role for name, role in (plan.entry.get("adapter_flags") or {}).items() if name in flags]
    layers = load_tables()["common"]["lora"]["language_layers"] + "[qkvo]_proj"
    options = {
        "folder": plans.ADAPTER_FOLDER,
        "layers": layers,
        "r": _LORA_RANK,
        "lora_alpha": 2 * _LORA_RANK,
    }
    return {"roles": roles, **options} if roles else {}


def _select_rewards(plan: TrialPlan) -> Table:
    """The examples for those of the framework's own rewards that the job names."""
    names = str(get_value(plan.job, FLAG("reward_funcs"))).split() if "reward_table" in plan.entry else []
    examples = load_tables()["common"]["rewards"]
    return {name: examples[kind] for name in names if (kind := plan.entry["reward_kinds"].get(name))}


def _choose_sizes(plan: TrialPlan, settings: Mapping[str, Value], off: Collection[str]) -> Table:
    """The samples fill two whole accumulation windows and a short one."""
    ranks = 1 if plans.RANKS in off else plan.ranks
    accumulation = int(settings.get(Key.LAUNCH_GRAD_ACCUM) or plan.entry.get("accumulation", 1))
    needs_two = plan.method == "grpo" or plan.entry["variant"] == "kto"
    batch = 2 if needs_two else int(settings.get(ScriptKey.BATCH_SIZE, 2))
    last_window = accumulation if plans.SHORT_WINDOW in off else max(accumulation // 2, 1)
    packs = any(value for key, value in settings.items() if key.endswith("packing"))
    sharing = 2 if plans.list_splits(settings) else 1
    group = 4 if ranks // sharing % 2 == 0 else 2  # so that a group of GRPO lies on two ranks
    normalises_twice = any(
        settings.get(key) == value for key, value in load_tables()["common"]["twice"].items()
    )
    if normalises_twice and get_count(plan.job, FLAG("num_generations")) not in (2, 4):
        group, batch = 6, 12 // group  # the mean of two or four equal rewards is always exact
    rows = ranks // sharing * batch * (2 * accumulation + last_window)
    repeats = group if plan.method == "grpo" and plan.entry.get("repeats_prompts", True) else 1
    samples = rows * _PACKED if packs else rows // repeats
    sizes = {"ranks": ranks, "accumulation": accumulation, "batch": batch, "group": group}
    return {**sizes, "samples": samples, "packs": packs, "sharing": sharing}


def _read_value(name: str, value: Value) -> Any:
    """Launch settings hold a list as words, and None as its name."""
    if value == "None":
        return None
    if matches(load_tables()["common"]["flags"]["lists"], name) or (
        name == "loss_type" and " " in str(value)
    ):
        words = [json.loads(w) if re.fullmatch(r"\d+(\.\d+)?", w) else w for w in str(value).split()]
        return words if value != "all-linear" and re.fullmatch(r"[\w. ]+", str(value)) else value
    return value


def _list_arguments(spec: Table, flags: Mapping[str, Value]) -> Table:
    common = load_tables()["common"]
    elsewhere = [key for key in flags if key.startswith("fsdp_") and not key.startswith("fsdp_config")]
    if spec["driver"] in ("trainer", "trl"):
        elsewhere += [*common["lora"]["flags"], "dataset_streaming"]
    return {
        **common["arguments"],
        **{
            key: value for key, value in spec["arguments"].items() if spec["uses_engine"] or "vllm" not in key
        },
        **_nest({key: _read_value(key, value) for key, value in flags.items() if key not in elsewhere}),
    }


def _choose_arguments(spec: Table, plan: TrialPlan, flags: Mapping[str, Value]) -> Table:
    """The trial's own sizes, for the features that the job uses."""
    job, steps = plan.job, spec["accumulation"]
    chosen = {"per_device_train_batch_size": spec["batch"], "gradient_accumulation_steps": steps}
    if not flags.get("dataloader_num_workers"):
        chosen |= {"dataloader_num_workers": 0, "dataloader_persistent_workers": False}
    if not plan.on_gpu:
        chosen["use_cpu"] = True
    if any(
        get_value(job, key) for key in (FLAG("warmup_steps"), FLAG("warmup_ratio"), DEEPSPEED("scheduler"))
    ):
        chosen["warmup_steps"] = 2
    if get_value(job, FLAG("max_grad_norm")) == 0:
        chosen["max_grad_norm"] = 0.0
    if spec["evaluates"]:
        chosen |= {"eval_strategy": "steps", **spec.get("evaluation", {})}
    if plan.method == "grpo":
        chosen["num_generations"] = spec["group"]
        chosen |= {"beta": load_tables()["common"]["kl_weight"]} if flags.get("beta") else {}
    chosen |= {name: value for name, value in load_tables()["common"]["raised"].items() if flags.get(name)}
    chosen |= {
        name: rate["share"] * load_tables()["common"]["arguments"]["learning_rate"]
        for name, rate in spec["rates"].items()
    }
    if spec["copies_tokenizer"]:
        limits = load_tables()["common"]["tokenizer"]["limits"]
        chosen |= {name: limit for name, limit in limits.items() if name in spec["arguments"]}
    if spec["group"] > 4:  # an evaluation needs whole groups too
        chosen["per_device_eval_batch_size"] = spec["group"]
    if spec["variant"] == "gkd":  # releases differ in whether it also applies to the loss
        chosen["temperature"] = 1.0
    if flags.get("sync_ref_model"):
        chosen["ref_model_sync_steps"] = 1
    if "dataset_text_field" in spec["arguments"]:
        chosen["dataset_text_field"] = spec["text_field"]
    given = flags.get("steps_per_generation")
    if isinstance(size := flags.get("generation_batch_size"), int):
        per_step = (get_count(job, Key.LAUNCH_PROCESSES) or plan.ranks) * (
            get_count(job, ScriptKey.BATCH_SIZE) or 1
        )
        given, chosen["generation_batch_size"] = size // per_step, None
    if isinstance(given, int):  # fewer, as many or more than in a step
        ratio = given / (get_count(job, Key.LAUNCH_GRAD_ACCUM) or 1)
        chosen["steps_per_generation"] = max(int(steps * (0.5 if ratio < 1 else 2 if ratio > 1 else 1)), 1)
    return chosen


def _switch_off(settings: Mapping[str, Value], off: Collection[str]) -> dict[str, Value]:
    kept = {key: value for key, value in settings.items() if key not in off}
    if Key.LAUNCH_GRAD_ACCUM in off:
        kept[Key.LAUNCH_GRAD_ACCUM] = 1
    if Key.LAUNCH_DTYPE in off:
        kept[Key.LAUNCH_DTYPE] = "fp32"
    if plans.ZERO_STAGE in off:
        stage = DEEPSPEED("zero_optimization.stage")
        kept = {key: value for key, value in kept.items() if "offload_param" not in key}
        kept[stage] = plans.choose_other_stage(settings[stage])
    dropped = [FLAG("fsdp")] if Key.LAUNCH_FSDP not in kept else []
    if {plans.RANKS, Key.LAUNCH_FSDP, Key.LAUNCH_DEEPSPEED} & {*off}:
        dropped += [key for key in plans.list_splits(kept) if plans.RANKS in off or not FLAG.holds(key)]
    dropped += [DEEPSPEED("bf16"), DEEPSPEED("fp16")] if Key.LAUNCH_DTYPE in off else []
    return {key: value for key, value in kept.items() if not key.startswith(tuple(dropped))}


def _nest(flat: Mapping[str, Any]) -> Table:
    nested: Table = {}
    for key in sorted(flat):
        *parents, name = key.split(".")
        level = nested
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        level[name] = flat[key]
    return nested


def _choose_precision(plan: TrialPlan, settings: Mapping[str, Value]) -> str:
    """Empty if the job leaves it to its framework."""
    enabled = [name for name in ("bf16", "fp16") if settings.get(DEEPSPEED(f"{name}.enabled")) is True]
    enabled += ["fp32"] if get_value(plan.job, FLAG("bf16")) is False else []
    return str(settings.get(Key.LAUNCH_DTYPE) or "".join(enabled[:1]))


def _add_model_settings(
    spec: Table, plan: TrialPlan, settings: Mapping[str, Value], off: Collection[str]
) -> None:
    """Precision, attention and LoRA. A framework with `names` takes them as flags; otherwise we load the model."""
    arguments, names = spec["arguments"], spec["names"]
    if dtype := _choose_precision(plan, settings):
        arguments |= {"bf16": dtype == "bf16", "fp16": dtype == "fp16"}
    stated = (get_value(plan.job, FLAG(name)) for name in load_tables()["common"]["flags"]["load_dtype"])
    load_dtype = next((str(each) for each in stated if each in _DTYPES.values()), "")
    if Key.LAUNCH_DTYPE in off or (load_dtype == "float16" and not plan.on_gpu):
        load_dtype = "float32"
    attention, uses_lora = settings.get(Key.LAUNCH_ATTENTION), Key.LAUNCH_PEFT in settings
    if not plan.job.values.get(Key.LAUNCH_ATTENTION, (None, None))[1]:
        attention = None  # a default, which some architectures do not support
    spec["load"] = {spec["dtype_argument"]: load_dtype or "float32", "attn_implementation": attention}
    options = load_tables()["common"]["lora"]["flags"]
    given = {options[name]: value for name, value in list_in(settings, FLAG).items() if name in options}
    given |= list_in(settings, ARGUMENT)
    spec["parallelism"] = {name: given.pop(name) for name in [*given] if name.endswith("p_size")}
    if "tp_size" in spec["parallelism"]:
        spec["load"]["tp_plan"], arguments["save_only_model"] = "auto", True
        spec["steps"]["saved"], spec["resumes"], arguments["save_strategy"] = 0, False, "no"
    elif spec["parallelism"] and spec["driver"] == "trl":
        arguments["pad_to_multiple_of"] = 8
    spec["lora_targets"] = str(given.get("target_modules", "")) if uses_lora else ""
    spec["lora"] = uses_lora and {
        "r": _LORA_RANK,
        "lora_alpha": 2 * _LORA_RANK,
        "target_modules": "all-linear",
        **_nest({name: _read_value(name, value) for name, value in given.items()}),
    }
    as_flags = {
        "model": spec["model_folder"],
        "teacher": spec["teacher_folder"],
        "dtype": load_dtype or _DTYPES.get(dtype),
        "attention": spec.get("attention", {}).get(attention, attention),
        "tuner": _choose_tuner(plan) if uses_lora else "full",
        "lora_rank": _LORA_RANK,
    }
    arguments |= {names[key]: value for key, value in as_flags.items() if key in names and value}


def _choose_tuner(plan: TrialPlan) -> str:
    given = get_value(plan.job, FLAG(plan.entry["names"].get("tuner", "")))
    return str(given) if given in plan.entry.get("tuners", ()) else "lora"


def _add_balance(spec: Table, plan: TrialPlan, flags: Mapping[str, Value]) -> None:
    """`balance` is the weight of the routers' loss, which is raised so that it shows."""
    table = load_tables()["common"]["balance"]
    by_default = plan.entry.get("balanced_by") if spec["has_experts"] else None
    names = [name for name in table["flags"] if flags.get(name, name == by_default)]
    config = spec["model"].get("text_config", spec["model"])
    in_config = config.get("output_router_logits")
    in_config = bool(in_config or get_value(plan.job, FLAG("model_init_kwargs.output_router_logits")))
    is_off = any(flags.get(name) == 0 for name in table["flags"])
    uses_config = in_config or (by_default == "config" and config.get("router_aux_loss_coef") != 0)
    is_on = names or (uses_config and not is_off and spec["driver"] in ("trainer", "trl"))
    spec["balance"] = table["weight"] if is_on and spec["model"] != spec["default_model"] else 0
    spec["balance_config"] = {"router_aux_loss_coef": spec["balance"], "output_router_logits": in_config}
    spec["arguments"] |= dict.fromkeys(names, spec["balance"])


def _add_trained_parts(spec: Table, flags: Mapping[str, Value]) -> None:
    """Which parts of the model the job asks to train or to freeze."""
    parts = load_tables()["common"]["parts"]
    spec["parts"] = {name: part["weights"] for name, part in parts.items()}
    spec["trained_parts"] = {
        name: not flags[flag]
        for name, part in parts.items()
        for flag in part["frozen_by"]
        if flag in flags
        and (flags[flag] or not spec["lora"])  # with LoRA, its targets decide too
        and not any(name.startswith("trainable_") or name == "modules_to_save" for name in flags)
    }
    if re.search(r"all-linear|(?<![\w.])(gate|up|down)_proj", spec["lora_targets"]) and spec["driver"] in (
        "trainer",
        "trl",
    ):
        spec["trained_parts"]["routed experts"] = True


def _select_adapted(spec: Table, flags: Mapping[str, Value]) -> str:
    """A pattern for layers that must have an adapter. It is empty if more than their names decides that."""
    table = load_tables()["common"]["lora"]
    given = {**spec["lora"], **flags}
    if any(value and matches(table["narrowed_by"], name) for name, value in given.items()):
        return ""
    targets = flags.get("target_modules") or flags.get("lora_target") or spec["lora_targets"] or "all"
    words = re.split(r"[ ,]+", str(targets))
    names = [name for name in table["usual_targets"] if {name, "all", "all-linear"} & {*words}]
    return f"{table['language_layers']}({'|'.join(names)})" if names else ""


def _add_sharding(spec: Table, settings: Mapping[str, Value], flags: Mapping[str, Value]) -> None:
    common = load_tables()["common"]
    if Key.LAUNCH_DEEPSPEED in settings:
        config = {"bf16.enabled": "auto", "fp16.enabled": "auto", **list_in(settings, DEEPSPEED)}
        config = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in config.items()}
        config = _nest(config | common["deepspeed"]["set"])
        for name, parameters in common["deepspeed"]["sections"].items():
            section = config.pop(name, {})
            if "type" in section:
                config[name] = section | {"params": section.get("params", {}) | parameters}
        spec["arguments"]["deepspeed"] = config
    elif Key.LAUNCH_FSDP in settings and "fsdp" not in flags:  # from accelerate's config
        given = {name.upper(): str(value) for name, value in flags.items() if name.startswith("fsdp_")}
        version = settings[Key.LAUNCH_FSDP]
        spec["env"] |= (
            common["env"]["fsdp"] | {"FSDP_VERSION": str(1 if version == UNKNOWN else version)} | given
        )
