"""Decides which of a job's settings its tiny copy keeps, and which of them can be switched off."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from envdoctor.commands.probe.trial.model import find_folder, find_model
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.versions import satisfies
from envdoctor.model.facts import UNKNOWN, Facts, Job, Location, Unchecked, Value
from envdoctor.model.keys import ARGUMENT, DEEPSPEED, ENV, FLAG, Key, Namespace
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.launch.defaults import fill_defaults
from envdoctor.rules.launch.jobs import InRange, get_count, get_value

Table = dict[str, Any]

DEFAULT_FRAMEWORK = "transformers"
_MAX_RANKS, _MAX_ACCUMULATION, _MAX_BATCH = 8, 4, 2
_ONLINE = ("grpo", "rloo")
_OWN, _NOT_COPIED = "the trial has its own values", "the trial does not copy these settings"
_NEEDS_GPU = "it needs a GPU"
# Switches that change the trial's own data or model, and no setting of the job.
MASKS, SHORT_WINDOW, MIXED_IMAGES, ARCHITECTURE = "masks", "short window", "mixed images", "architecture"
CONVERSATIONS, IDLE_EXPERT, TOKENIZER = "conversations", "idle expert", "tokenizer"
ADAPTER_FOLDER = "adapter"
RANKS, ZERO_STAGE, EVALUATION = "ranks", "zero stage", "evaluation"
PACKAGE_OF_SETTING = {Key.LAUNCH_DEEPSPEED: "deepspeed", Key.LAUNCH_PEFT: "peft", Key.LAUNCH_USE_VLLM: "vllm"}


class Switch(NamedTuple):
    """Something that a second attempt can leave out."""

    key: str  # a fact of the job, or one of the constants above
    trigger: str  # completes "It happens only with ..."
    workaround: str = ""  # empty if the user cannot simply change it
    origin: Location | None = None


class TrialPlan(NamedTuple):
    job: Job  # with its defaults filled in
    framework: str
    method: str  # sft, dpo or grpo; `entry["variant"]` is the job's own, which may be related to these
    entry: Table  # the entries of matrix/trials/FRAMEWORK.toml that apply, merged
    settings: dict[str, Value]  # the facts of the job that the copy keeps
    model: Table  # its config.json, or only its model_type
    ranks: int
    on_gpu: bool
    unchecked: tuple[Unchecked, ...]

    @property
    def name(self) -> str:
        origin = self.job.origin
        return f"{origin.path}:{origin.line}" if origin.line else origin.path


def load_tables() -> Mapping[str, Any]:
    return dict(load_matrix().section("trials"))


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name, re.VERBOSE))


def list_in(values: Mapping[str, Any], namespace: Namespace) -> dict[str, Any]:
    """The values of one namespace, by their names without it."""
    return {key.partition(".")[2]: value for key, value in values.items() if namespace.holds(key)}


def is_training(job: Job) -> bool:
    """A program that envdoctor does not know counts if it takes Trainer's flags, or runs on many ranks."""
    if role := get_value(job, Key.LAUNCH_ROLE):
        return role == "trainer"
    signs = (Key.LAUNCH_GRAD_ACCUM, ScriptKey.BATCH_SIZE, Key.LAUNCH_DEEPSPEED, Key.LAUNCH_FSDP)
    is_distributed = get_value(job, Key.LAUNCH_LAUNCHER) not in (None, "python")
    return is_distributed or any(get_value(job, key) for key in signs)


def make_plan(job: Job, facts: Facts, ranks: int, on_gpu: bool) -> TrialPlan:
    """`facts` describe the environment, and `ranks` is how many the probe has."""

    def in_range(name: str, specifier: str) -> bool | None:
        package = facts.packages.get(name)
        return satisfies(package.version, specifier) if package and package.version else None

    job = fill_defaults(job, in_range, load_matrix().section("launch"))
    gaps: list[Unchecked] = []
    framework = str(get_value(job, Key.LAUNCH_FRAMEWORK) or DEFAULT_FRAMEWORK)
    method = str(get_value(job, Key.LAUNCH_METHOD) or "sft")
    entries = load_tables().get(framework, {}).get("entry")
    since = entries and entries[0].get("since", {}).get(method)
    is_supported = entries and method in entries[0]["methods"] and not get_value(job, Key.LAUNCH_MEGATRON)
    is_supported = is_supported and not (since and in_range(*since) is False)
    if not is_supported:
        why = "it has no trial, so its precision and its DeepSpeed or FSDP settings ran through Trainer"
        gaps.append(Unchecked(f"{framework} {get_value(job, Key.LAUNCH_METHOD) or 'itself'}", why))
        framework, method = DEFAULT_FRAMEWORK, "sft"
    elif not get_value(job, ScriptKey.PROGRAM):
        gaps.append(
            Unchecked("the program's own code", f"it is never run; the trial uses {framework} directly")
        )
    settings = dict(_keep_launch_settings(job, method, on_gpu, gaps))
    found = find_model(job, load_tables()["common"]["model"])
    model = found or load_tables()["common"]["model"]["default"]
    if not found:
        why = f"its config.json was not found, so the trial used {model['model_type']}; name it with --model"
        gaps.append(Unchecked(f"the architecture of {get_value(job, Key.MODEL) or 'the model'}", why))
    variant, method = method, load_tables()["common"]["related"].get(method, method)
    conditions = {"method": method, "variant": variant, "engine": Key.LAUNCH_USE_VLLM in settings}
    entry = _merge_entries(job, framework, conditions, in_range) | {"variant": variant}
    has_layout = matches(load_tables()["common"]["model"]["takes_images"], model["model_type"])
    entry["takes_images"] = has_layout and entry.get("takes_images")
    signs = load_tables()["common"]["flags"]["evaluation"]
    entry["evaluates"] = any(get_value(job, FLAG(name)) not in (None, False, "no") for name in signs)
    is_chat_model = re.search(load_tables()["common"]["model"]["chats"], str(get_value(job, Key.MODEL)))
    entry["chats"] = bool(entry.get("chat_row") and (is_chat_model or entry["takes_images"]))
    entry["dtype_argument"] = "dtype" if in_range("transformers", ">=4.56") else "torch_dtype"
    packs = any(get_value(job, FLAG(name)) for name in ("packing", "neat_packing"))
    entry["follows_template"] = variant in entry.get("follows_template", ()) and not (
        packs or entry["takes_images"]
    )
    entry["real_folder"] = find_folder(job, "tokenizer_config.json")
    is_changed = any(
        matches(load_tables()["common"]["tokenizer"]["changed_by"], name)
        for name in list_in(job.values, FLAG)
    )
    entry["copies_tokenizer"] = bool(entry["follows_template"] and entry["real_folder"]) and not is_changed
    own = "data and vocabulary" if entry["copies_tokenizer"] else "data, tokenizer and chat template"
    gaps.append(
        Unchecked(f"your {own}" + ", and your own rewards" * (method == "grpo"), "the trial has its own")
    )
    if "vision_config" in model and not entry["takes_images"]:
        gaps.append(Unchecked("images", f"the trial of {framework} {variant} gives this model only text"))
    if is_supported:
        settings |= _keep_flags(job, entry, on_gpu, settings, bool(found))
    settings |= _keep_deepspeed(job, gaps) if Key.LAUNCH_DEEPSPEED in settings else {}
    settings |= _keep_variables(job)
    if entry["driver"] in ("trainer", "trl"):
        settings |= _keep_arguments(job, Key.LAUNCH_PEFT in settings, on_gpu)
    gaps += _list_left_out(job, entry, settings, on_gpu, bool(is_supported))
    if ARGUMENT("tp_size") in settings:
        gaps.append(Unchecked("save and resume", "with tp_size, most releases need code of the job's own"))
    if (get_count(job, Key.LAUNCH_SEQUENCE_PARALLEL) or 0) > 1 and not list_splits(settings):
        gaps.append(Unchecked("sequence parallelism", "the trial cannot copy it here"))
    ranks = min(get_count(job, Key.LAUNCH_PROCESSES) or _MAX_RANKS, max(ranks, 2), _MAX_RANKS)
    ranks = 2 if list_splits(settings) else ranks
    if Key.LAUNCH_USE_VLLM in settings and not on_gpu and ranks > 1:
        gaps.append(Unchecked("more than one rank", "vllm's CPU backend runs only one colocated engine"))
        ranks = 1
    return TrialPlan(job, framework, method, entry, settings, model, ranks, on_gpu, tuple(gaps))


def _merge_entries(job: Job, framework: str, conditions: Table, in_range: InRange) -> Table:
    entry: Table = {}
    for each in load_tables()[framework]["entry"]:
        holds = all(each.get(name, value) == value for name, value in conditions.items())
        holds = holds and ("flag" not in each or bool(get_value(job, FLAG(each["flag"]))))
        if holds and ("versions" not in each or in_range(*each["versions"])):
            entry |= each | {key: entry.get(key, {}) | each.get(key, {}) for key in ("arguments", "names")}
    return entry


def _keep_variables(job: Job) -> dict[str, Value]:
    carried = load_tables()["common"]["env"]["carried"]
    given = list_in(job.values, ENV).items()
    return {ENV(name): fact.value for name, fact in given if matches(carried, name) and fact.value != UNKNOWN}


def _keep_arguments(job: Job, uses_lora: bool, on_gpu: bool) -> dict[str, Value]:
    """The options of LoraConfig in the job's code, and one kind of parallelism from accelerate's config."""
    common = load_tables()["common"]
    kept: dict[str, Value] = {}
    for name, value in _list_leaves(job, ARGUMENT).items():
        if value == UNKNOWN or _classify([common["code"]], name, value):
            continue
        if ARGUMENT(name) in common["splits"]:
            kept |= {ARGUMENT(name): 2} if on_gpu and not list_splits(kept) else {}
        elif uses_lora and (matches(common["lora"]["options"], name) or _is_safe(name, value)):
            kept[ARGUMENT(name)] = value
    return kept


def _is_safe(name: str, value: Value) -> bool:
    table = load_tables()["common"]["flags"]
    return _fit(table, name, value) is not None and not matches(table["not_copied"], name)


def _classify(tables: Sequence[Table], name: str, value: Value) -> str:
    """Whether the setting is `inert`, is `read` in another way, or gets the trial's `own` value. Otherwise empty."""
    for pattern, values in (pair for table in tables for pair in table.get("read", {}).items()):
        if matches(pattern, name) and matches(values, str(value)):
            return "read"
    kinds = (kind for kind in ("inert", "own") for table in tables if matches(table.get(kind, ""), name))
    return next(kinds, "")


def _list_left_out(
    job: Job, entry: Table, settings: Mapping[str, Value], on_gpu: bool, is_supported: bool
) -> Iterator[Unchecked]:
    """Every setting that the copy lacks, for whatever reason, unless the data says that it need not have it."""
    common = load_tables()["common"]
    tables = {ARGUMENT: [common["code"]], DEEPSPEED: [common["deepspeed"]], ENV: [common["env"]]}
    if is_supported:  # otherwise the whole framework is unchecked
        tables = {FLAG: [common["flags"], entry], **tables}
    names: dict[str, list[str]] = {_OWN: [], _NEEDS_GPU: [], _NOT_COPIED: []}
    for namespace, own_tables in tables.items():
        for name, value in _list_leaves(job, namespace).items():
            kind = _classify(own_tables, name, value)
            if namespace(name) in settings or kind in ("inert", "read"):
                continue
            needs_gpu = not on_gpu and (_needs_gpu(job, name) or namespace(name) in common["splits"])
            why = _NEEDS_GPU if needs_gpu else _OWN if kind else _NOT_COPIED
            names[why].append("DeepSpeed's " * (namespace == DEEPSPEED) + name)
    yield from (Unchecked(", ".join(each), why) for why, each in names.items() if each)
    if trusted := [name for name in list_in(settings, FLAG) if matches(common["flags"]["trusted"], name)]:
        yield Unchecked(f"the effect of {', '.join(trusted)}", "the reference takes it from the framework")


def list_splits(settings: Mapping[str, Value]) -> list[str]:
    """The settings with which two ranks share each micro-batch."""
    return [key for key in load_tables()["common"]["splits"] if settings.get(key) == 2]


def _keep_launch_settings(
    job: Job, method: str, on_gpu: bool, gaps: list[Unchecked]
) -> Iterator[tuple[str, Value]]:
    for key in (
        Key.LAUNCH_DTYPE,
        Key.LAUNCH_ATTENTION,
        Key.LAUNCH_PEFT,
        Key.LAUNCH_DEEPSPEED,
        Key.LAUNCH_FSDP,
        Key.LAUNCH_USE_VLLM,
        Key.LAUNCH_QUANTIZED,
        Key.LAUNCH_GRAD_ACCUM,
        ScriptKey.BATCH_SIZE,
    ):
        fact = job.values.get(key)
        if not (fact and fact.value) or (fact.value == UNKNOWN and not fact.origin):
            continue
        if why := _explain_omission(job, key, fact.value, method, on_gpu):
            gaps.append(Unchecked(describe_setting(job, key), why))
        else:
            limit = {Key.LAUNCH_GRAD_ACCUM: _MAX_ACCUMULATION, ScriptKey.BATCH_SIZE: _MAX_BATCH}.get(key)
            yield key, min(get_count(job, key) or 2, limit) if limit else fact.value


def _explain_omission(job: Job, key: str, value: Value, method: str, on_gpu: bool) -> str:
    if key == Key.LAUNCH_QUANTIZED or value == "fp8":
        return "the trial cannot copy it"
    if key == Key.LAUNCH_USE_VLLM and (
        method not in _ONLINE or get_value(job, Key.LAUNCH_VLLM_MODE) != "colocate"
    ):
        return "only a colocated engine is tried; `probe --server` tests the path to a server"
    if not on_gpu and (key == Key.LAUNCH_FSDP or value == "fp16" or str(value).startswith("flash")):
        return _NEEDS_GPU
    if key == Key.LAUNCH_DEEPSPEED and get_value(job, Key.LAUNCH_ZERO) is None:
        return "its config could not be read"
    has_stand_in = key in (Key.LAUNCH_GRAD_ACCUM, ScriptKey.BATCH_SIZE, Key.LAUNCH_FSDP)
    return "its value is not known" if value == UNKNOWN and not has_stand_in else ""


def _list_leaves(job: Job, namespace: Namespace) -> dict[str, Value]:
    """Without the settings that are only the name of a mapping."""
    given = list_in(job.values, namespace)
    parents = {name.rpartition(".")[0] for name in given}
    return {name: fact.value for name, fact in given.items() if name not in parents}


def _fit(table: Table, name: str, value: Value) -> Value | None:
    """The value for the trial. It is None if it is not known or not supported, or could name a file or code."""
    flags = load_tables()["common"]["flags"]
    is_plain = (
        not isinstance(value, str) or matches(flags["plain_value"], value) or matches(flags["patterns"], name)
    )
    if value == UNKNOWN or not is_plain or value not in table["only"].get(name, [value]):
        return None
    return min(value, table["limits"][name]) if name in table["limits"] and type(value) is int else value


def _is_listed(entry: Table, name: str, *kinds: str) -> bool:
    tables = load_tables()["common"]["flags"], entry
    return any(matches(table.get(kind, ""), name) for table in tables for kind in kinds)


def is_neutral(plan: TrialPlan, key: str) -> bool:
    """Whether a setting must leave the result as it is."""
    return not FLAG.holds(key) or _is_listed(plan.entry, key.partition(".")[2], "neutral")


def list_unknown(plan: TrialPlan) -> list[str]:
    """The settings that are passed on although the reference does not know what they do."""
    known = [FLAG(name) for key in ("model_flags", "adapter_flags") for name in plan.entry.get(key) or ()]
    flags = [
        FLAG(name)
        for name in list_in(plan.settings, FLAG)
        if not _is_listed(plan.entry, name, "neutral", "modelled", "engine")
    ]
    lossy = load_tables()["common"]["deepspeed"]["lossy"]
    others = [
        key for key, value in plan.settings.items() if DEEPSPEED.holds(key) and value and matches(lossy, key)
    ]
    options = load_tables()["common"]["lora"]["options"]
    others += [ARGUMENT(name) for name in list_in(plan.settings, ARGUMENT) if not matches(options, name)]
    return [key for key in flags + others if key not in known + list_splits(plan.settings)]


def _uses_plain_lora(job: Job, entry: Table) -> bool:
    tuner = get_value(job, FLAG(entry["names"]["tuner"]))
    return get_value(job, Key.LAUNCH_PEFT) is True and tuner in (None, "lora")


def _needs_gpu(job: Job, flag: str) -> bool:
    table = load_tables()["common"]["flags"]
    uses_flash = str(get_value(job, Key.LAUNCH_ATTENTION)).startswith("flash")
    return matches(table["needs_gpu"], flag) or (uses_flash and matches(table["needs_flash"], flag))


def _keep_flags(
    job: Job, entry: Table, on_gpu: bool, launch: Collection[str], knows_model: bool
) -> dict[str, Value]:
    table = load_tables()["common"]["flags"]
    kept: dict[str, Value] = {}
    for name, given in _list_leaves(job, FLAG).items():
        kind, value = _classify([table, entry], name, given), _fit(table, name, given)
        if name in (entry.get("adapter_flags") or ()) and given and _uses_plain_lora(job, entry):
            value, is_kept = ADAPTER_FOLDER, True
        elif kind == "inert" or any(matches(each, name) for each in (*table["read"], table["specific"])):
            is_kept = False
        elif _is_listed(entry, name, "engine"):
            is_kept = Key.LAUNCH_USE_VLLM in launch
        elif name in entry.get("model_flags", ()):
            is_kept = knows_model
        elif name.startswith("fsdp"):  # the flag `fsdp` takes the place of accelerate's config
            is_own = name.partition(".")[0] in ("fsdp", "fsdp_config")
            is_kept = Key.LAUNCH_FSDP in launch and (is_own or FLAG("fsdp") not in job.values)
        else:
            is_kept = _is_listed(entry, name, "neutral", "modelled") or (not kind and _is_safe(name, given))
        if is_kept and value is not None and (on_gpu or value is False or not _needs_gpu(job, name)):
            kept[FLAG(name)] = value
    return kept


def _keep_deepspeed(job: Job, gaps: list[Unchecked]) -> dict[str, Value]:
    table = load_tables()["common"]["deepspeed"]
    kept = {}
    for name, given in _list_leaves(job, DEEPSPEED).items():
        value = "auto" if matches(table["automatic"], name) else _fit(table, name, given)
        if matches(table["carried"], name) and value is not None and not _classify([table], name, given):
            kept[DEEPSPEED(name)] = "cpu" if value == "nvme" else value
            gaps += [Unchecked(f"DeepSpeed's {name}", "the trial offloads to the CPU")] * (value == "nvme")
    if get_value(job, Key.LAUNCH_OFFLOAD_OPTIMIZER) in ("cpu", "nvme"):
        gaps.append(Unchecked("DeepSpeed's CPU Adam kernel", "the trial uses torch's Adam"))
    return {DEEPSPEED("zero_optimization.stage"): get_value(job, Key.LAUNCH_ZERO) or 0, **kept}


def describe_setting(job: Job, key: str) -> str:
    fact = job.values[key]
    is_own_line = fact.origin and fact.origin != job.origin and fact.origin.text
    return fact.origin.text if fact.origin and is_own_line else f"{key.partition('.')[2]}={fact.value}"


def has_experts(plan: TrialPlan) -> bool:
    return bool(re.search(load_tables()["common"]["model"]["experts"], str(plan.model)))


def list_switches(plan: TrialPlan) -> list[Switch]:
    """In the order in which they are tried: the smallest change to the job first."""
    settings, job = plan.settings, plan.job

    def drop(keys: Collection[str], workaround: str = "Remove {}") -> Iterator[Switch]:
        for key in keys:
            if settings.get(key) is not None and job.values[key].origin:
                shown = describe_setting(job, key)
                yield Switch(key, shown, workaround.format(shown), job.values[key].origin)

    switches = []
    if plan.method == "sft":
        switches.append(Switch(MASKS, "a micro-batch in which every label is masked"))
    if plan.entry["takes_images"] == "some":
        switches.append(Switch(MIXED_IMAGES, "text-only samples among samples with images"))
    elif plan.entry["chats"]:
        form = "conversations with images" if plan.entry["takes_images"] else "conversations"
        switches.append(Switch(CONVERSATIONS, f"samples that are {form}"))
    if has_experts(plan):
        switches.append(Switch(IDLE_EXPERT, "a micro-batch that leaves an expert unused"))
    if settings.get(Key.LAUNCH_GRAD_ACCUM, plan.entry.get("accumulation", 1)) != 1:
        switches.append(Switch(SHORT_WINDOW, "a short accumulation window at the end of an epoch"))
    if plan.entry["evaluates"]:
        switches.append(Switch(EVALUATION, "evaluation during training", "Switch the evaluation off"))
    switches += drop([key for key in settings if FLAG.holds(key) and not key.startswith(FLAG("fsdp"))])
    switches += drop([key for key in settings if ARGUMENT.holds(key)])
    switches += drop([key for key in list_unknown(plan) + list_splits(settings) if DEEPSPEED.holds(key)])
    switches += drop(
        [key for key in settings if ENV.holds(key)] + [Key.LAUNCH_ATTENTION, Key.LAUNCH_USE_VLLM]
    )
    if stage := settings.get(DEEPSPEED("zero_optimization.stage")):
        origin, other = job.values[Key.LAUNCH_ZERO].origin, choose_other_stage(stage)
        switches.append(Switch(ZERO_STAGE, f"ZeRO stage {stage}", f"Use ZeRO stage {other}", origin))
    switches += drop(
        [Key.LAUNCH_GRAD_ACCUM] * (settings.get(Key.LAUNCH_GRAD_ACCUM) != 1), "Set the accumulation to 1"
    )
    switches += drop([Key.LAUNCH_PEFT], "Train without LoRA")
    switches += drop([Key.LAUNCH_DEEPSPEED], "Train without DeepSpeed")
    switches += drop([Key.LAUNCH_FSDP], "Train without FSDP")
    switches += drop([Key.LAUNCH_DTYPE] * (settings.get(Key.LAUNCH_DTYPE) != "fp32"), "Train in fp32")
    if plan.entry["copies_tokenizer"]:
        switches.append(Switch(TOKENIZER, "the model's own special tokens and chat template"))
    if plan.ranks > 1:
        switches.append(Switch(RANKS, "more than one rank"))
    if plan.model != load_tables()["common"]["model"]["default"]:
        switches.append(Switch(ARCHITECTURE, f"the {plan.model['model_type']} architecture"))
    return switches


def choose_other_stage(stage: Value) -> int:
    return 2 if stage == 3 else 3
