"""Turns each framework's own flags into the launch settings that rules name. Defaults are added later."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from envdoctor.errors import InputError
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting, read_config
from envdoctor.inputs.launch.layout import apply_layout
from envdoctor.inputs.launch.programs import normalise_method
from envdoctor.inputs.launch.sharding import apply_sharding
from envdoctor.inputs.models import read_model
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import Word, is_known
from envdoctor.knowledge.framework_types import FlagMeaning, build_flags
from envdoctor.knowledge.frameworks import load_frameworks
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import Code
from envdoctor.model.facts import UNKNOWN, Fact, Facts, Job, Location, Unchecked, Value
from envdoctor.model.keys import ENV, FLAG, Key
from envdoctor.model.script_keys import expand_key
from envdoctor.redaction import is_secret_name
from envdoctor.system.env_vars import is_allowed, shown_value

_JSON = re.compile(r'\{\s*"')


def _is_on(value: Value) -> bool:
    return str(value).lower() not in ("false", "0", "", "none", "null", "f", "n")


_TYPES: dict[str, Callable[[Value], Value | None]] = {
    "switch": _is_on,
    "negated": lambda value: not _is_on(value),
    "number": lambda value: value if type(value) in (int, float) else UNKNOWN,
    "group size": lambda value: value if type(value) is int and value > 1 else 0,
    "method": lambda value: normalise_method(value) if isinstance(value, str) else None,
    "text": lambda value: value,
}


def _convert(meaning: FlagMeaning, value: Value) -> Value | None:
    """None if this value does not decide the setting."""
    if value == UNKNOWN:
        return UNKNOWN
    if meaning.values:
        return next((to for was, to in meaning.values.items() if re.fullmatch(was, str(value).lower())), None)
    if meaning.on is not None:
        return meaning.on if _is_on(value) else None
    return _TYPES[meaning.type or "switch"](value)


@functools.cache
def _list_meanings() -> list[FlagMeaning]:
    """From the highest priority down."""
    shared, meanings = load_matrix().section("launch")["flags"], []
    own = (meaning for framework in load_frameworks().values() for meaning in framework.flags)
    for meaning in (*build_flags("", shared["flags"]), *own):
        if not (meaning.type or meaning.values or meaning.on is not None):
            meaning = meaning._replace(**shared["settings"].get(meaning.setting, {}))
        names = {meaning.flag.format(engine=prefix): None for prefix in _collect("engine_prefixes")}
        meanings += [meaning._replace(flag=name) for name in names]
    return meanings


@functools.cache
def _collect(field: str) -> list[str]:
    """A list of flags.toml, and what each framework adds to it."""
    added = (name for each in load_frameworks().values() for name in getattr(each.launch, field))
    return [*load_matrix().section("launch")["flags"][field], *added]


def build_jobs(jobs: Iterable[JobBuilder], files: ScriptFiles) -> Facts:
    built = tuple(_build_job(job, files) for job in jobs)
    code = Code(launches=tuple(dict.fromkeys(files.launches))) if files.launches else None
    return Facts(jobs=built, code=code, unchecked=tuple(dict.fromkeys(files.unchecked)))


def _build_job(job: JobBuilder, files: ScriptFiles) -> Job:
    for name, setting in list(job.flags.items()):
        is_json = (name == "fsdp_config" and setting.text.endswith(".json")) or _JSON.match(setting.text)
        if is_json and name != "deepspeed" and job.framework.launch.json_options:
            _unpack_json(name, setting, job, files)
    apply_sharding(job, files)
    _apply_flags(job)
    apply_layout(job)
    _apply_model(job, files)
    values = {FLAG(name): setting.fact for name, setting in job.flags.items()}
    for name, setting in job.variables.items():
        if fact := variable_fact(name, setting):
            values[ENV(name)] = fact
    return Job(job.origin, values | job.values, frozenset(job.known_unset))


def variable_fact(name: str, setting: Setting) -> Fact | None:
    """None for a variable that is neither on the allow-list nor a plain switch."""
    shown = shown_value(name, Word(setting.text, 0).shown)
    if not is_allowed(name) and (shown in (UNKNOWN, "") or is_secret_name(name)):
        return None
    return Fact(
        shown if is_known(setting.text) else UNKNOWN, Location(setting.path, setting.line, f"{name}={shown}")
    )


def _unpack_json(name: str, setting: Setting, job: JobBuilder, files: ScriptFiles) -> None:
    """An option whose value is JSON also gives one flag for each of its keys."""
    found = read_config(setting, files)
    job.flags.update(
        {f"{name}.{key}": one._replace(label=f"{name}.{one.label}") for key, one in found.items()}
    )
    if not found:
        job.open_flags()


def _apply_flags(job: JobBuilder) -> None:
    for meaning in reversed(_list_meanings()):
        setting = job.flags.get(meaning.flag)
        if setting and (not meaning.exclusive or meaning.framework == job.framework.name):
            if (value := _convert(meaning, setting.value)) is not None:
                job.put(expand_key(meaning.setting), value, setting)
    if (
        job.flag("num_generations")
        and job.framework.launch.trainer_class
        and job.flag("reward_funcs", "use_vllm")
    ):
        job.values.setdefault(Key.LAUNCH_METHOD, Fact("grpo", job.flags["num_generations"].origin))


def _apply_model(job: JobBuilder, files: ScriptFiles) -> None:
    # A flag whose value is an empty variable looks like a switch.
    if (setting := job.flag(*_collect("model_flags")) or job.model) and setting.text != "true":
        job.values.update(read_named_model(setting, files))


def read_named_model(setting: Setting, files: ScriptFiles) -> dict[str, Fact]:
    """A folder that is unknown does not hide the model's name, as in $HOME/models/Qwen3-8B."""
    if not is_known(setting.text.rstrip("/").rpartition("/")[2]):
        return {Key.MODEL: Fact(UNKNOWN, setting.origin)}
    model = Fact(setting.origin.text.removeprefix(setting.label), setting.origin)
    try:
        return read_model(model, setting.text, files.search)
    except InputError as error:
        files.unchecked.append(Unchecked(f"the config of the model {model.value}", str(error)))
        return {Key.MODEL: model}
