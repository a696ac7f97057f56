"""Joins the jobs of a stack with its Python code: which files each job runs, and what those files settle."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from envdoctor.inputs.launch.flag_map import build_jobs, read_named_model
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting
from envdoctor.inputs.launch.programs import normalise_method
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.knowledge.frameworks import get_framework, load_frameworks
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import Argument, Code, CodeUse
from envdoctor.model.facts import UNKNOWN, Fact, Facts, Job, Location, Unchecked
from envdoctor.model.keys import FLAG, LAUNCH, MODEL, Key
from envdoctor.model.script_keys import ScriptKey

Files = frozenset[str]
Values = dict[str, Fact]
_IMPLIED = {ScriptKey.IMPLIED: Fact(True)}
_MODEL_KEYWORDS = ("model", "pretrained_model_name_or_path")


def complete_jobs(facts: Facts) -> Facts:
    """Gives each job its files. An entry point that trains or loads a model, and is in no job, becomes one."""
    if not facts.code:
        return facts
    reader = _CodeReader(facts.code)
    located = [(job, reader.find_files(job)) for job in facts.jobs]
    covered = {path for job, files in located if files and not _is_recipe(job) for path in files}
    others = [files for path, files in reader.entries.items() if path not in covered]
    has_trainer = any(job.is_training for job in facts.jobs)
    implied = [(job, files) for files in others for job in reader.imply_jobs(files, has_trainer)]
    jobs = list(_complete_all(reader, located, implied, frozenset[str]().union(*others)))
    return facts._replace(jobs=tuple(jobs), unchecked=(*facts.unchecked, *reader.unchecked))


def _complete_all(
    reader: _CodeReader,
    located: list[tuple[Job, Files | None]],
    implied: list[tuple[Job, Files]],
    others: Files,
) -> Iterator[Job]:
    # Unless the training is in sight, the files settle nothing but their models.
    is_in_sight = located or any(job.is_training for job, _ in implied)
    # No job stands for these files, so what they use counts for every job.
    rest = others.difference(*(files for _, files in implied))
    for job, files in (*located, *implied):
        yield from (
            reader.complete(job, files, rest) if is_in_sight else reader.add_models(job, files or others)
        )


def _is_recipe(job: Job) -> bool:
    return job.origin.line is None


def _is_wrapped(job: Job) -> bool:
    """A framework such as ms-swift reads its settings, so the user's code need not mention them."""
    return get_framework(job.values.get(Key.LAUNCH_FRAMEWORK, Fact("")).value).wraps


def _build_setting(call: CodeUse, argument: Argument, name: str) -> Setting:
    return Setting(f"{name}=", str(argument.value), call.location.path, argument.line)


class _CodeReader:
    def __init__(self, code: Code) -> None:
        self._code, self._tables = code, load_matrix().section("parts")
        self.entries = {path: file.reaches for path, file in code.files.items() if file.reach == "entry"}
        self.unchecked: list[Unchecked] = []
        self._reached = frozenset[str]().union(*self.entries.values())
        self._paths = {os.path.normpath(path): path for path in code.files}
        self._launched = {launch.origin[:2]: launch.path for launch in code.launches}
        self._calls: dict[str, list[CodeUse]] = defaultdict(list)
        for use in code.uses:
            if use.kind == "call":
                self._calls[use.location.path].append(use)
        self._list_calls = functools.cache(
            lambda files: [call for path in sorted(files) for call in self._calls.get(path, ())]
        )
        self._list_words = functools.cache(
            lambda files: frozenset[str]().union(*(code.files[path].words for path in files))
        )
        self._read_settings = functools.cache(self._find_settings)
        self._read_models = functools.cache(self._find_models)
        self._read_trainers = functools.cache(self._find_trainers)

    def find_files(self, job: Job) -> Files | None:
        """The files that the job may run. None if its program is not in sight."""
        command = job.values.get(ScriptKey.COMMAND)
        launched = self._launched.get(command.origin[:2]) if command and command.origin else None
        if launched in self.entries:
            return self.entries[launched]
        if ScriptKey.CALL in job.values:
            if not (path := self._paths.get(os.path.normpath(job.origin.path))):
                return None
            users = frozenset[str]().union(*(files for files in self.entries.values() if path in files))
            # Any file may be part of a training job that nothing starts. Inference beside it stands alone.
            is_apart = self.entries and not job.is_training
            return self.entries.get(path) or users or frozenset([path] if is_apart else self._code.files)
        if not _is_recipe(job):
            return frozenset() if ScriptKey.PROGRAM in job.values else None
        # Unless the code has a parser, a framework's own command reads the recipe.
        is_parsed = any("Parser" in call.target.last for call in self._list_calls(self._reached))
        return self._reached if is_parsed and not _is_wrapped(job) else None

    def imply_jobs(self, files: Files, has_trainer: bool) -> list[Job]:
        """One job for each training method of an entry point, or else one if it loads a model."""
        found = self._read_trainers(files)
        if not found or (
            has_trainer and ScriptKey.TRAINER not in found[0]
        ):  # a bare loop then adds only doubts
            found = self._read_models(files)[:1]
        return [
            Job(next(iter(values.values())).origin or Location(""), values | _IMPLIED) for values in found
        ]

    def complete(self, job: Job, files: Files | None, other_files: Files) -> Iterator[Job]:
        job = job._replace(files=files, other_files=other_files)
        if files and not _is_wrapped(job):
            job = self._drop_stored_flags(job, files)
        if not files or _is_recipe(job) or _is_wrapped(job):
            return iter([job])
        settled = self._read_settings(files)
        if job.values.get(Key.LAUNCH_ROLE, Fact("trainer")).value == "trainer":
            trainers = self._read_trainers(files)
            settled = settled | {
                key: fact
                for values in trainers
                for key, fact in values.items()
                if key in (Key.LAUNCH_ROLE, ScriptKey.TRAINER) or not trainers[1:]
            }
        elif ScriptKey.CALL in job.values:  # The keywords of other calls are not those of an engine.
            settled = {key: fact for key, fact in settled.items() if not FLAG.holds(key)}
        still_open = {
            key: fact for key, fact in settled.items() if job.values.get(key, Fact(UNKNOWN)) == Fact(UNKNOWN)
        }
        values = {**job.values, **still_open}
        if added := [key for key in still_open if FLAG.holds(key) and key not in job.values]:
            earlier = values.get(ScriptKey.FROM_CODE, Fact("")).value
            values[ScriptKey.FROM_CODE] = Fact(" ".join([str(earlier), *added]))
        if ScriptKey.COMMAND in values:
            values[ScriptKey.LEFT_OFF] = Fact(" ".join(self._list_left_off(values)))
        return self.add_models(job._replace(values=values), files)

    def _drop_stored_flags(self, job: Job, files: Files) -> Job:
        """Removes each flag that the script parses but never applies, and the settings that follow from it."""
        table, words = self._tables["stored_flags"], self._list_words(files)
        loads_model = words.issuperset(table["with"])
        if not loads_model or words.intersection(table["passed_on"]) or self._hides_settings(files):
            return job
        idle = (job.values.get(FLAG(name)) for name, own in table["unless"].items() if words.isdisjoint(own))
        origins = {fact.origin for fact in idle if fact and fact.origin}
        return job._replace(values={key: one for key, one in job.values.items() if one.origin not in origins})

    def _list_left_off(self, values: Values) -> Iterator[str]:
        flags = {
            key: fact.value for key, fact in values.items() if FLAG.holds(key) and fact.value is not False
        }
        if any(value == UNKNOWN and re.search("config|recipe|cfg", key) for key, value in flags.items()):
            return
        text = " ".join(f"{key} {value}" for key, value in flags.items()).lower()
        for name, pattern in self._tables["off_unless_asked"].items():
            if values.get(LAUNCH(name), Fact(UNKNOWN)) == Fact(UNKNOWN) and not re.search(pattern, text):
                yield LAUNCH(name)

    def _find_trainers(self, files: Files) -> list[Values]:
        """The settings of each different way in which the files train."""
        found: dict[object, Values] = {}
        for call in self._list_calls(files):
            if call.target.last.endswith("Trainer"):
                values = dict(_describe_trainer(call))
                found.setdefault(tuple(fact.value for fact in values.values()), values)
        loops = (path for path in sorted(files) if ".backward(" in self._code.files[path].words)
        if not found and (path := next(loops, None)):
            return [{Key.LAUNCH_ROLE: Fact("trainer", Location(path, 1, "a training loop"))}]
        return list(found.values())

    def _find_settings(self, files: Files) -> Values:
        """Those that a literal argument gives, and those that nothing in the files could turn on."""
        builder = JobBuilder(Location(""))
        for call in self._list_calls(files):
            for argument in call.arguments if call.is_sure else ():
                if argument.name in self._tables["keywords"] and argument.value is not None:
                    builder.flags.setdefault(argument.name, _build_setting(call, argument, argument.name))
        values = build_jobs([builder], ScriptFiles("")).jobs[0].values if builder.flags else {}
        settings = {key: fact for key, fact in values.items() if LAUNCH.holds(key) or FLAG.holds(key)}
        for call in self._list_calls(files):
            given = (f"{each.name}={each.maker}" for each in call.arguments if not each.is_optional)
            for text in (call.target.last, *given) if call.is_sure else ():
                if name := self._tables["turned_on_by"].get(text):
                    settings.setdefault(LAUNCH(name), Fact(True, call.location))
        return self._find_impossible(files) | settings | dict(self._list_call_flags(files))

    def _list_call_flags(self, files: Files) -> Iterator[tuple[str, Fact]]:
        words = self._list_words(files)
        for name, row in self._tables["flags_of_calls"].items():
            for call in self._list_calls(files) if words.isdisjoint(row.get("unless", ())) else ():
                if call.is_sure and not call.patched and re.fullmatch(row["call"], call.target.dotted):
                    given = [
                        (f"{each.name}={each.maker or repr(each.value)}", each)
                        for each in call.arguments
                        if not each.is_optional
                    ]
                    found = [
                        [each for text, each in given if re.fullmatch(one, text)] for one in row["arguments"]
                    ]
                    if all(found) and call.only_with == ((),):
                        last = found[-1][0]
                        shown = f"{last.name}=" if last.name else f"{call.target.last}({last.value!r})"
                        yield FLAG(name), Fact(True, Location(call.location.path, last.line, shown))

    def _hides_settings(self, files: Files) -> bool:
        frameworks = set(self._tables["frameworks"])
        return any(
            "*" in file.dynamic or file.imports & frameworks or file.reach == "unreached"
            for file in map(self._code.files.__getitem__, files)
        )

    def _find_impossible(self, files: Files) -> Values:
        if self._hides_settings(files):
            return {}
        words, rows = self._list_words(files), self._tables["settings"].items()
        return {LAUNCH(name): Fact(row["then"]) for name, row in rows if words.isdisjoint(row["unless"])}

    def add_models(self, job: Job, files: Files) -> Iterator[Job]:
        """The job with the model that its code names, and a copy for each further one, such as a reward model."""
        models = self._read_models(files)
        if Key.MODEL not in job.values and models:
            job = job._replace(values={**job.values, **models[0]})
        yield job
        shared = {key: fact for key, fact in job.values.items() if not MODEL.holds(key)} | _IMPLIED
        shared |= dict.fromkeys((Key.LAUNCH_USE_VLLM, Key.LAUNCH_LIGER), Fact(False))
        for model in models:
            if model[Key.MODEL].value != job.values[Key.MODEL].value:
                yield job._replace(values=shared | model)

    def _find_models(self, files: Files) -> list[Values]:
        """Those that the code always loads through transformers."""
        found: dict[str, Values] = {}
        for call in self._list_calls(files):
            if call.is_sure and re.fullmatch(self._tables["loads_model"], call.target.dotted):
                for position, argument in enumerate(call.arguments):
                    is_model = argument.name in _MODEL_KEYWORDS or not (argument.name or position)
                    if is_model and isinstance(argument.value, str) and argument.value not in found:
                        nearby = ScriptFiles(call.location.path)
                        found[argument.value] = read_named_model(
                            _build_setting(call, argument, "model"), nearby
                        )
                        self.unchecked += nearby.unchecked
        return list(found.values())


def _describe_trainer(call: CodeUse) -> Iterator[tuple[str, Fact]]:
    origin = call.location._replace(text=call.target.last)
    yield Key.LAUNCH_ROLE, Fact("trainer", origin)
    yield ScriptKey.TRAINER, Fact(True, origin)
    for framework in load_frameworks().values():
        pattern = framework.launch.trainer_class
        if pattern and (match := re.fullmatch(pattern, call.target.last)):
            yield Key.LAUNCH_FRAMEWORK, Fact(framework.name, origin)
            if call.is_sure:
                yield Key.LAUNCH_METHOD, Fact(normalise_method(match[1].lower()), origin)
