"""The arguments of trainer configs and to vllm's LLM, and the variables that a Python file sets."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterator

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
            module = _parse(text, path)
        except InputError as error:
            files.unchecked.append(Unchecked(path, str(error)))
        else:
            module.apply_default_recipe(outer, files)
            module.set_variables(outer)
            jobs = module.list_jobs(outer)
            module.replace_parsed_flags(outer)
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
def _parse(text: str, path: str) -> _Module:
    return _Module(text, path)


class _Module:
    def __init__(self, text: str, path: str) -> None:
        self.path = path
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError("not Python that can be parsed", path, getattr(error, "lineno", None)) from None
        self.nodes = list(ast.walk(self.tree))
        self.assignments = [
            (target, node.value)
            for node in self.nodes
            if isinstance(node, ast.Assign)
            for target in node.targets
        ]
        self.imported = dict(self._find_imports())
        self.aliases = self._find_aliases()
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.variables = list(self._find_variables())
        classes = [program for each in load_frameworks().values() for program in each.config_classes]
        classes += [] if _skim(text)[0] else [_PLAIN_TRAINER]
        calls = sorted(self.calls, key=lambda call: call.lineno)
        self.programs = [
            (call, found)
            for call in calls
            if (found := match_program(self._resolve_name(call.func), classes))
        ]
        self.is_patched = any(
            re.search(rf"(?:from|import) {load_packages()[each.package].import_name}\b", text)
            for each in load_frameworks().values()
            if each.launch.replaces_configs
        )
        # Lines under these may be meant for another version.
        self.guarded = [
            (node.lineno, node.end_lineno or 0)
            for node in self.nodes
            if isinstance(node, ast.Try)
            or (
                isinstance(node, ast.If) and getattr(getattr(node.test, "left", None), "id", "") != "__name__"
            )
        ]

    @functools.cached_property
    def lookups(self) -> Lookups:
        stored = (ast.Attribute, ast.Subscript)
        targets = [
            each for each in self.nodes if isinstance(each, stored) and not isinstance(each.ctx, ast.Load)
        ]
        return Lookups(self.path, self.calls, self.aliases, targets)

    def apply_default_recipe(self, command: JobBuilder, files: ScriptFiles) -> None:
        for name in RECIPE_OPTIONS if command.flag(*RECIPE_OPTIONS) is None else ():
            if (found := self.lookups.find_option(name, command)) and found.text.endswith(CONFIG_SUFFIXES):
                options = dict(command.flags)
                apply_recipe(found, command, files)
                command.flags.update(options)

    def _find_aliases(self) -> dict[str, ast.expr]:
        """The names that are bound once."""
        bindings = Counter(
            node.arg if isinstance(node, ast.arg) else node.id
            for node in self.nodes
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        )
        return {
            target.id: value
            for target, value in self.assignments
            if isinstance(target, ast.Name) and bindings[target.id] == 1
        }

    def list_jobs(self, outer: JobBuilder) -> list[JobBuilder]:
        return [self._build_job(call, program, outer) for call, program in self.programs]

    def replace_parsed_flags(self, job: JobBuilder) -> None:
        """An assignment to the arguments that the file's parser gave replaces the command's option."""
        for target, value in self.assignments:
            if isinstance(target, ast.Attribute) and self._resolve_name(target.value) == _PARSED_ARGUMENTS:
                job.flags.pop(target.attr, None)
                for name, setting in self._read_settings(target.attr, value):
                    job.flags[name] = setting._replace(text=SOME_TEXT) if self._is_guarded(value) else setting

    def set_variables(self, job: JobBuilder) -> None:
        for name, setting, overrides in self.variables:
            if overrides or name not in job.variables:
                job.variables[name] = setting

    def _find_imports(self) -> Iterator[tuple[str, str]]:
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (
                    (alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names
                )

    def _resolve_name(self, node: ast.expr) -> str:
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        return ".".join([self.imported.get(node.id, node.id), *parts]) if isinstance(node, ast.Name) else ""

    def _read_setting(self, name: str, node: ast.expr) -> Setting:
        bound = self.aliases.get(node.id) if isinstance(node, ast.Name) else None
        value, text = bound if isinstance(bound, ast.Constant) else node, SOME_TEXT
        if isinstance(value, ast.Constant):
            text = str(value.value)
        elif (dotted := self._resolve_name(value)).startswith("torch."):
            text = dotted.removeprefix("torch.")
        elif isinstance(value, ast.Dict):
            text = "true"
        elif isinstance(value, ast.List | ast.Tuple):
            text = " ".join(self._read_setting(name, item).text for item in value.elts) or text
        return Setting(f"{name}=", text, self.path, node.lineno)

    def _look_up(self, name: str, node: ast.expr, outer: JobBuilder) -> Setting:
        node = self.lookups.choose(node, outer)
        return self.lookups.find(node, outer) or self._read_setting(name, node)

    def _read_settings(self, name: str, node: ast.expr) -> Iterator[tuple[str, Setting]]:
        if not (isinstance(node, ast.Constant) and node.value is None):
            yield name, self._read_setting(name, node)
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield from self._read_settings(f"{name}.{key.value}", value)

    def _find_variables(self) -> Iterator[tuple[str, Setting, bool]]:
        """With whether each overrides an inherited value. Only statements at the top level are sure to run."""
        certain = {node.value for node in self.tree.body if isinstance(node, ast.Assign | ast.Expr)}
        pairs: list[tuple[ast.expr | None, ast.expr, ast.expr]] = [
            (target.slice, value, value)
            for target, value in self.assignments
            if isinstance(target, ast.Subscript) and self._resolve_name(target.value) == "os.environ"
        ]
        for call in self.calls:
            name, given = self._resolve_name(call.func), call.args
            if name == "os.environ.setdefault" and len(given) == 2:
                pairs.append((given[0], given[1], call))
            elif name == "os.environ.update" and given and isinstance(given[0], ast.Dict):
                pairs += [
                    (key, value, call) for key, value in zip(given[0].keys, given[0].values, strict=True)
                ]
        for key, value, statement in sorted(pairs, key=lambda pair: pair[1].lineno):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                setting = self._read_setting(key.value, value)
                overrides = getattr(getattr(statement, "func", None), "attr", "") != "setdefault"
                yield (
                    key.value,
                    setting if statement in certain else setting._replace(text=SOME_TEXT),
                    overrides,
                )

    def _build_job(self, call: ast.Call, program: Program, outer: JobBuilder) -> JobBuilder:
        job = outer.copy()
        job.origin = Location(self.path, call.lineno)
        put_program(program, job)
        job.put(ScriptKey.CALL, True)
        if self.is_patched or self._is_guarded(call):
            job.put(ScriptKey.LENIENT, True)
        if self.is_patched:
            job.put(ScriptKey.CONFIG_REPLACED, True)
        job.flags, job.known_unset = {}, job.known_unset | {FLAG}
        self.set_variables(job)
        arguments = [(keyword.arg, keyword.value) for keyword in call.keywords]
        if program.takes_model and call.args:
            arguments.append(("model", call.args[0]))
        looked_up = []
        for argument, value in arguments:
            if argument is None:
                job.open_flags()
                job.flags.update(self.lookups.list_section(value, outer))
                continue
            chosen = self.lookups.choose(value, outer)
            found = None if is_secret_name(argument) else self.lookups.find(chosen, outer)
            job.flags.update({argument: found} if found else self._read_settings(argument, chosen))
            looked_up += [FLAG(argument)] if found or chosen is not value else []
        job.put(ScriptKey.FROM_CODE, " ".join(looked_up))
        self._apply_later_changes(call, job)
        if job.framework.launch.trainer_class or program.name == _PLAIN_TRAINER.name:
            self._apply_model_code(job, outer)
        return job

    def _is_guarded(self, node: ast.expr) -> bool:
        return any(first <= node.lineno <= last for first, last in self.guarded)

    def _apply_later_changes(self, call: ast.Call, job: JobBuilder) -> None:
        holders = {self._resolve_name(target) for target, value in self.assignments if value is call}
        for target, value in self.assignments:
            if isinstance(target, ast.Attribute) and self._resolve_name(target.value) in holders:
                job.flags[target.attr] = self._read_setting(target.attr, value)._replace(text=SOME_TEXT)
                job.put(ScriptKey.CHANGED_LATER, True)

    def _apply_model_code(self, job: JobBuilder, outer: JobBuilder) -> None:
        loaders = []
        for call in self.calls:
            name = self._resolve_name(call.func)
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            model = call.args[0] if call.args else given.get("model") or given.get("model_name")
            loads = name.endswith(".from_pretrained") and "Model" in name and "Classification" not in name
            trains = re.search(rf"\b{job.framework.launch.trainer_class or 'Trainer'}\b", name)
            if (trains or name.endswith("LoraConfig")) and not self._is_guarded(call):
                for argument in filter(None, given):
                    settings = self._read_settings(argument, given[argument])
                    job.values.update({ARGUMENT(key): each.fact for key, each in settings})
            if model and (loads or trains):
                setting = self._look_up("model", model, outer)
                if setting.text != SOME_TEXT:
                    job.model = job.model or setting
            loaders += [call] if loads else []
            if (key := _SETTING_OF_CALL.get(name.rpartition(".")[2])) and not self._is_guarded(call):
                job.put(key, True)
            adapter = given.get("peft_config")
            if isinstance(adapter, ast.Call) and self._resolve_name(adapter.func).startswith("peft."):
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
            return setting if is_shared or not self._is_guarded(call) else setting._replace(text=SOME_TEXT)
        return None
