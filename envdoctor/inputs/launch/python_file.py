"""The jobs of a Python file: one for each trainer config or engine that it builds."""

from __future__ import annotations

import ast
import functools
import re

from envdoctor.errors import InputError
from envdoctor.inputs.launch import may_launch
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting
from envdoctor.inputs.launch.lookups import Lookups
from envdoctor.inputs.launch.programs import (
    CONFIG_SUFFIXES,
    RECIPE_OPTIONS,
    apply_recipe,
    match_program,
    normalise_method,
    put_program,
)
from envdoctor.inputs.launch.python_module import PythonModule
from envdoctor.inputs.launch.sharding import SHARDING
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import SOME_TEXT
from envdoctor.knowledge.framework_types import Framework, Program
from envdoctor.knowledge.frameworks import load_frameworks, load_packages
from envdoctor.model.facts import Location, Unchecked
from envdoctor.model.keys import ARGUMENT, FLAG, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.redaction import is_secret_name

_PARSED_ARGUMENTS = "training_args"
_SETS_VALUE = re.compile(
    rf"environ(?:\[[^\]]{{1,200}}\]\s*=|\.setdefault|\.update)|{_PARSED_ARGUMENTS}\.\w+ = "
)
_LOOP = r"\.backward\(|optim\w*\.step\("
_KEPT = 32  # a repository's many scripts start the same few programs
# A Python program passes these to the model or the trainer, not to the config.
_SET_IN_CODE = ("peft", "quantized", "attention", "resume", "multi_turn")
_PLAIN_TRAINER = Program(
    "transformers", "TrainingArguments", pattern=r"transformers\.(?:\w+\.)*(?:Seq2Seq)?TrainingArguments"
)
_MODEL_OPTIONS = {"attn_implementation", "experts_implementation", "dtype", "torch_dtype"}
_SETTING_OF_CALL = {"LoraConfig": Key.LAUNCH_PEFT, "BitsAndBytesConfig": Key.LAUNCH_QUANTIZED}


def read_python_jobs(text: str, files: ScriptFiles) -> list[JobBuilder]:
    """A file on its own, which any launcher may start."""
    outer = JobBuilder(Location(files.path))
    outer.leave_unknown(*SHARDING)
    outer.open_flags()
    return _parse(text, files.path).list_jobs(outer)


def read_started_python_jobs(path: str, text: str, outer: JobBuilder, files: ScriptFiles) -> list[JobBuilder]:
    """The jobs of a file that a script starts, given what the command line says."""
    frameworks, methods, is_worth_parsing = _skim(text)
    jobs: list[JobBuilder] = []
    if is_worth_parsing:
        try:
            reader = _parse(text, path)
        except InputError as error:
            files.unchecked.append(Unchecked(path, str(error)))
        else:
            reader.apply_default_recipe(outer, files)
            jobs = reader.list_jobs(outer)
            reader.replace_parsed_flags(outer)
    has_loop = bool(jobs and re.search(_LOOP, text))
    if jobs and (any(job.get(Key.LAUNCH_ROLE) == "trainer" for job in jobs) or not (methods or has_loop)):
        return jobs
    # A script that trains beside an engine of its own is a training job too.
    if frameworks := [each for each in frameworks if not (jobs and each.engine)]:
        outer.put(Key.LAUNCH_FRAMEWORK, min(frameworks, key=lambda each: each.engine).name)
    if methods or has_loop:
        outer.put(Key.LAUNCH_ROLE, "trainer")
    if len(methods) == 1:
        outer.put(Key.LAUNCH_METHOD, normalise_method(methods[0].lower()))
    if jobs:
        outer.put(ScriptKey.IMPLIED, True)
    outer.open_flags()
    return [*jobs, outer]


@functools.lru_cache(maxsize=_KEPT)
def _skim(text: str) -> tuple[list[Framework], list[str], bool]:
    """The frameworks that it imports, the methods of the trainers that it names, and whether a parser may find more."""
    by_import = {load_packages()[f.package].import_name: f for f in load_frameworks().values() if f.programs}
    imported = re.findall(rf"(?m)^[ \t]*(?:from|import) ({'|'.join(by_import)})\b", text)
    frameworks = [by_import[name] for name in dict.fromkeys(imported)]
    patterns = [each.launch.trainer_class for each in frameworks if each.launch.trainer_class]
    methods = list({method for pattern in patterns for method in re.findall(rf"\b{pattern}\b", text)})
    return frameworks, methods, may_launch(text, "python") or bool(_SETS_VALUE.search(text))


@functools.lru_cache(maxsize=_KEPT)
def _parse(text: str, path: str) -> _JobReader:
    return _JobReader(text, path)


class _JobReader:
    def __init__(self, text: str, path: str) -> None:
        self._module = module = PythonModule(text, path)
        classes = [program for each in load_frameworks().values() for program in each.config_classes]
        classes += [] if _skim(text)[0] else [_PLAIN_TRAINER]
        calls = sorted(self._module.calls, key=lambda call: call.lineno)
        self.programs = [
            (call, found)
            for call in calls
            if (found := match_program(self._module.resolve_name(call.func), classes))
        ]
        self.is_patched = any(
            re.search(rf"(?:from|import) {load_packages()[each.package].import_name}\b", text)
            for each in load_frameworks().values()
            if each.launch.replaces_configs
        )
        self._lookups = Lookups(module)

    def apply_default_recipe(self, command: JobBuilder, files: ScriptFiles) -> None:
        for name in RECIPE_OPTIONS if command.flag(*RECIPE_OPTIONS) is None else ():
            if (found := self._lookups.find_option(name, command)) and found.text.endswith(CONFIG_SUFFIXES):
                options = dict(command.flags)
                apply_recipe(found, command, files)
                command.flags.update(options)

    def list_jobs(self, outer: JobBuilder) -> list[JobBuilder]:
        """Also gives `outer` the variables that the file sets."""
        for name, setting, overrides in self._module.variables:
            if overrides or name not in outer.variables:
                outer.variables[name] = setting
        return [self._build_job(call, program, outer) for call, program in self.programs]

    def replace_parsed_flags(self, job: JobBuilder) -> None:
        """An assignment to the arguments that the file's parser gave replaces the command's option."""
        for target, value in self._module.assignments:
            if (
                isinstance(target, ast.Attribute)
                and self._module.resolve_name(target.value) == _PARSED_ARGUMENTS
            ):
                job.flags.pop(target.attr, None)
                for name, setting in self._module.read_settings(target.attr, value):
                    job.flags[name] = (
                        setting._replace(text=SOME_TEXT) if self._module.is_guarded(value) else setting
                    )

    def _look_up(self, name: str, node: ast.expr, outer: JobBuilder) -> Setting:
        node = self._lookups.choose(node, outer)
        return self._lookups.find(node, outer) or self._module.read_setting(name, node)

    def _build_job(self, call: ast.Call, program: Program, outer: JobBuilder) -> JobBuilder:
        job = outer.copy()
        job.origin = Location(self._module.path, call.lineno)
        put_program(program, job)
        job.put(ScriptKey.CALL, True)
        if self.is_patched or self._module.is_guarded(call):
            job.put(ScriptKey.LENIENT, True)
        if self.is_patched:
            job.put(ScriptKey.CONFIG_REPLACED, True)
        job.flags, job.known_unset = {}, job.known_unset | {FLAG}
        arguments = [(keyword.arg, keyword.value) for keyword in call.keywords]
        if program.takes_model and call.args:
            arguments.append(("model", call.args[0]))
        looked_up = []
        for argument, value in arguments:
            if argument is None:
                job.open_flags()
                job.flags.update(self._lookups.list_section(value, outer))
                continue
            chosen = self._lookups.choose(value, outer)
            found = None if is_secret_name(argument) else self._lookups.find(chosen, outer)
            job.flags.update({argument: found} if found else self._module.read_settings(argument, chosen))
            looked_up += [FLAG(argument)] if found or chosen is not value else []
        job.put(ScriptKey.FROM_CODE, " ".join(looked_up))
        self._apply_later_changes(call, job)
        if job.framework.launch.trainer_class or program.name == _PLAIN_TRAINER.name:
            self._apply_model_code(job, outer)
        return job

    def _apply_later_changes(self, call: ast.Call, job: JobBuilder) -> None:
        holders = {
            self._module.resolve_name(target) for target, value in self._module.assignments if value is call
        }
        for target, value in self._module.assignments:
            if isinstance(target, ast.Attribute) and self._module.resolve_name(target.value) in holders:
                job.flags[target.attr] = self._module.read_setting(target.attr, value)._replace(
                    text=SOME_TEXT
                )
                job.put(ScriptKey.CHANGED_LATER, True)

    def _apply_model_code(self, job: JobBuilder, outer: JobBuilder) -> None:
        loaders = []
        for call in self._module.calls:
            name = self._module.resolve_name(call.func)
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            model = call.args[0] if call.args else given.get("model") or given.get("model_name")
            loads = name.endswith(".from_pretrained") and "Model" in name and "Classification" not in name
            trains = re.search(rf"\b{job.framework.launch.trainer_class or 'Trainer'}\b", name)
            if (trains or name.endswith("LoraConfig")) and not self._module.is_guarded(call):
                for argument in filter(None, given):
                    settings = self._module.read_settings(argument, given[argument])
                    job.values.update({ARGUMENT(key): each.fact for key, each in settings})
            if model and (loads or trains):
                setting = self._look_up("model", model, outer)
                if setting.text != SOME_TEXT:
                    job.model = job.model or setting
            loaders += [call] if loads else []
            if (key := _SETTING_OF_CALL.get(name.rpartition(".")[2])) and not self._module.is_guarded(call):
                job.put(key, True)
            adapter = given.get("peft_config")
            if isinstance(adapter, ast.Call) and self._module.resolve_name(adapter.func).startswith("peft."):
                job.put(Key.LAUNCH_PEFT, True)
        for option in _MODEL_OPTIONS:
            if found := self._read_model_option(option, loaders, outer):
                job.flags.setdefault(f"model_init_kwargs.{option}", found)
        job.leave_unknown(*_SET_IN_CODE)

    def _read_model_option(self, option: str, loaders: list[ast.Call], outer: JobBuilder) -> Setting | None:
        """Under a condition, another call may load the model instead, as after a failure with FlashAttention."""
        found = {
            call: self._look_up(option, each.value, outer)
            for call in loaders
            for each in call.keywords
            if each.arg == option
        }
        for call, setting in found.items():
            is_shared = all(each in found and found[each].text == setting.text for each in loaders)
            return (
                setting
                if is_shared or not self._module.is_guarded(call)
                else setting._replace(text=SOME_TEXT)
            )
        return None
