"""The jobs that a shell or sbatch script starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from envdoctor.errors import InputError
from envdoctor.inputs.launch.arguments import parse_program_arguments
from envdoctor.inputs.launch.flag_map import build_jobs
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting
from envdoctor.inputs.launch.launchers import apply_wrappers, strip_launcher
from envdoctor.inputs.launch.programs import (
    CONFIG_SUFFIXES,
    RECIPE_OPTIONS,
    apply_lm_eval,
    apply_program,
    apply_recipe,
    recognise,
)
from envdoctor.inputs.launch.script_mistakes import ScriptMistakes
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import Word
from envdoctor.inputs.shell.walk import ShellCall, starts_shell
from envdoctor.inputs.shell.wrappers import is_program
from envdoctor.model.code import CodeLaunch
from envdoctor.model.facts import Fact, Facts, Location
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey

MAX_JOBS = 1_000
_TRAINS = re.compile(r"train|finetun|grpo|rloo|rlhf|(?<![a-z])(sft|dpo|ppo|kto|rl)(?![a-z])", re.IGNORECASE)
_RUNS_MODEL = re.compile(r"Trainer\(|\.train\(\)|LLM\(|Engine[(.]|(sft|rlhf)_main\(|deepspeed\.initialize")
_ENGINE_FLAGS = {"use_vllm", "deepspeed", "tensor_parallel_size", "learning_rate"}
_SBATCH_NODES = re.compile(r"^#SBATCH +(?:--nodes[= ]|-N ?) *(\d{1,6})\s", re.MULTILINE)
_SBATCH_GPUS = re.compile(
    r"^#SBATCH +(--gres[= ]gpu:|--gpus-per-node[= ])(?:[A-Za-z][\w.-]*:)?(\d{1,4})\s", re.MULTILINE
)


class JobFinder:
    """Keeps the jobs of a script. Give it each call in order."""

    def __init__(self, files: ScriptFiles) -> None:
        self.files = files
        self._jobs: list[JobBuilder] = []
        self._ray_nodes: list[JobBuilder] = []
        self._allocation: dict[str, Fact] = {}
        self._mistakes: dict[int, ScriptMistakes] = {}  # for each text

    def read_sbatch(self, text: str) -> dict[str, Word]:
        """Notes the GPUs that the #SBATCH lines ask for, and returns the variables that Slurm would set."""
        variables = {}
        if nodes := _SBATCH_NODES.search(text):
            count = Word(nodes[1], text.count("\n", 0, nodes.start()) + 1)
            variables = {"SLURM_NNODES": count, "SLURM_JOB_NUM_NODES": count}
            origin = Location(self.files.path, count.line, nodes[0].strip())
            self._allocation[ScriptKey.SLURM_NODES] = Fact(int(nodes[1]), origin)
        if gpus := _SBATCH_GPUS.search(text):
            line = text.count("\n", 0, gpus.start()) + 1
            variables["SLURM_GPUS_ON_NODE"] = Word(gpus[2], line)
            origin = Location(self.files.path, line, gpus[0].strip())
            self._allocation[ScriptKey.GPUS] = Fact(int(gpus[2]), origin)
        return variables

    def add(self, call: ShellCall) -> None:
        if not is_program(call.words) or starts_shell(call.words):
            return
        located = _locate_at_caller(call)
        for job in self._read_call(located.words, self._start_job(located)):
            self._jobs.append(job)
            if len(self._jobs) > MAX_JOBS:
                raise InputError(f"the script starts more than {MAX_JOBS:,} jobs", self.files.path)
            for source, path in (
                (each.source, each.path) for each in (*call.callers, call) if each.source.commands
            ):
                if id(source.commands) not in self._mistakes:
                    self._mistakes[id(source.commands)] = ScriptMistakes(source, path)
                self._mistakes[id(source.commands)].mark(source.position, job)

    def finish(self) -> Facts:
        return build_jobs(self._jobs or self._ray_nodes[:1], self.files)

    def _start_job(self, call: ShellCall) -> JobBuilder:
        path = self.files.path
        job = JobBuilder(Location(path, call.line))
        job.variables = {
            name: Setting(f"{name}=", w.text, path, w.line) for name, w in call.environment.items()
        }
        job.values.update(self._allocation)
        job.put(ScriptKey.COMMAND, True)
        job.put(
            ScriptKey.BRANCH, " ".join(f"{condition}:{arm}" for condition, arm in call.branch + call.turns)
        )
        job.put(ScriptKey.BACKGROUND, call.background)
        job.put(ScriptKey.RAY_STARTED, bool(self._ray_nodes))
        apply_wrappers(call, job, self.files)
        return job

    def _read_call(self, words: Sequence[Word], job: JobBuilder) -> Iterator[JobBuilder]:
        if words[0].name == "ray":
            if [word.text for word in words[1:2]] == ["start"]:
                job.origin = job.origin._replace(text="ray start")
                job.put(Key.LAUNCH_FRAMEWORK, "ray")
                job.open_flags()
                self._ray_nodes.append(job)
            return
        words = strip_launcher(words, job, self.files)
        if words and (found := recognise(words)):
            apply_program(*found, job, self.files)
            yield job
        elif words and words[0].name in ("lm_eval", "lm-eval"):
            if apply_lm_eval(words[1:], job, self.files.path):
                yield job
        elif Key.LAUNCH_LAUNCHER in job.values or (words and words[0].text.endswith(".py")):
            yield from self._read_users_program(words, job)

    def _note_launch(
        self, launch: CodeLaunch, options: Mapping[str, Setting], recipe: str | None, job: JobBuilder
    ) -> None:
        flags = _locate_names({key: each for key, each in options.items() if each.label[:2] == "--"}, "--")
        keys = _locate_names({key: each for key, each in job.flags.items() if each.label == f"{key}: "}, "")
        self.files.launches.append(
            launch._replace(options=flags, recipe_option=recipe or "", recipe_keys=keys)
        )

    def _read_users_program(self, words: Sequence[Word], job: JobBuilder) -> Iterator[JobBuilder]:
        name = words[0].text if words else ""
        options, rest, whole = parse_program_arguments(words[1:], self.files.path)
        launcher = job.get(Key.LAUNCH_LAUNCHER)
        shown = Setting("", os.path.basename(name), self.files.path, 0).origin.text
        job.origin = job.origin._replace(text=f"{launcher or ''} {shown}".strip())
        found = self.files.read_named(name if name.endswith(".py") else f"{name.replace('.', '/')}.py")
        trains = _RUNS_MODEL.search(found[1]) if found else _TRAINS.search(shown)
        is_job = launcher not in (None, "python") or trains or options.keys() & _ENGINE_FLAGS
        named = {key: options[key] for key in RECIPE_OPTIONS if key in options} | dict(
            zip([""], rest, strict=False)
        )
        option = next((key for key in named if named[key].text.endswith(CONFIG_SUFFIXES)), None)
        if option is not None and (is_job or (found and "Parser(" in found[1])):
            apply_recipe(
                named[option]._replace(text=named[option].text.removeprefix("config=")), job, self.files
            )
            # Words such as `trainer.n_gpus_per_node=4` replace the values of the recipe.
            job.flags.update(parse_program_arguments(words[1:], self.files.path, overrides=True).options)
        if found or is_job:
            self._note_launch(CodeLaunch(name, job.origin, found[0] if found else ""), options, option, job)
        if not is_job:
            return  # data preparation and the like
        job.flags.update(options)
        if not (found and whole):
            job.open_flags()
        if found:
            from envdoctor.inputs.launch.python_file import read_started_python_jobs

            yield from read_started_python_jobs(*found, job, self.files)
        else:
            yield job


def _locate_names(settings: Mapping[str, Setting], prefix: str) -> tuple[tuple[str, Location], ...]:
    return tuple(
        (key, Location(each.path, each.line, prefix + key))
        for key, each in settings.items()
        if key.isidentifier()
    )


def _locate_at_caller(call: ShellCall) -> ShellCall:
    """A job in another script is reported at the line that runs that script."""
    own = [each for each in call.callers if each.path == call.callers[0].path]
    if not own or call.path == own[0].path:
        return call
    line, inherited = own[-1].line, own[-1].environment

    def move(words: Sequence[Word]) -> list[Word]:
        return [Word(word.text, line) for word in words]

    def move_new(variables: Mapping[str, Word]) -> dict[str, Word]:
        return {name: w if inherited.get(name) == w else Word(w.text, line) for name, w in variables.items()}

    inner = call.wrappers[len(own[-1].wrappers) :]
    wrappers = [
        each._replace(words=move(each.words), environment=move_new(each.environment)) for each in inner
    ]
    return call._replace(
        words=move(call.words),
        environment=move_new(call.environment),
        line=line,
        wrappers=[*own[-1].wrappers, *wrappers],
    )
