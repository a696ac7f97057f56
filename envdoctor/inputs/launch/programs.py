"""Recognises the frameworks' own programs, and reads their options and recipes."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from envdoctor.inputs.launch.arguments import parse_program_arguments
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting, flatten, read_config
from envdoctor.inputs.launch.launchers import (
    NODE_VARIABLES,
    apply_accelerate,
    apply_node_variables,
    apply_torchrun,
)
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import Word
from envdoctor.inputs.yaml_tree import read_yaml
from envdoctor.knowledge.framework_types import Program
from envdoctor.knowledge.frameworks import get_framework, load_frameworks
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Location
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey, expand_key

_PROGRAMS = [program for framework in load_frameworks().values() for program in framework.programs]
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
RECIPE_OPTIONS: tuple[str, ...] = ("config", "config_file", "config_path", "cfg", "recipe")
_ACCELERATE_OPTIONS = re.compile(
    r"config_file|accelerate_config|num_processes|num_machines|machine_rank|main_process_\w+|gpu_ids|multi_gpu"
    r"|mixed_precision|use_deepspeed|use_fsdp|zero_stage|fsdp_version|offload_\w+_device|deepspeed_config_file"
)


@functools.cache
def compile_program_patterns() -> re.Pattern[str]:
    """Matches any program: a command with its subcommands, a module or a file, all joined by dots."""
    return re.compile("|".join(rf"\b(?:{program.pattern})" for program in _PROGRAMS))


def match_program(name: str, programs: Iterable[Program]) -> Program | None:
    for program in programs:
        if match := re.fullmatch(program.pattern, name):
            return program._replace(name=program.name.format(*match.groups()))
    return None


def recognise(words: Sequence[Word]) -> tuple[Program, Sequence[Word]] | None:
    """The program and its arguments."""
    first = words[0].text
    parts = first.removesuffix(".py").split("/")
    names = [".".join(parts[-length:]) for length in (4, 3)] if first.endswith(".py") else parts[-1:]
    for used, name in itertools.product((1, 2, 3), names):
        joined = ".".join([name, *(word.text for word in words[1:used])])
        if compile_program_patterns().fullmatch(joined) and (program := match_program(joined, _PROGRAMS)):
            return program, words[used:]
    for name, framework in load_frameworks().items():
        prefix = framework.launch.option_prefix
        if prefix and any(word.text.lstrip("+").startswith(prefix) for word in words):
            return Program(name, f"{name} recipe"), words[1:]
    return None


def put_program(program: Program, job: JobBuilder) -> None:
    job.origin = Location(job.origin.path, job.origin.line, program.name.replace(".", " "))
    job.put(Key.LAUNCH_FRAMEWORK, program.framework)
    job.put(Key.LAUNCH_ROLE, program.role)
    job.put(ScriptKey.PROGRAM, program.name)
    for name, value in program.set.items():
        job.put(expand_key(name), value)
    method = program.name.rpartition(" ")[2].removesuffix("Config").lower()
    if program.role == "trainer" and method not in ("rlhf", "train", "recipe", "trainingarguments"):
        job.put(Key.LAUNCH_METHOD, normalise_method(method))


def normalise_method(name: str) -> str:
    return str(load_matrix().section("launch")["flags"]["methods"].get(name, name))


def apply_program(program: Program, words: Sequence[Word], job: JobBuilder, files: ScriptFiles) -> None:
    put_program(program, job)
    style = job.framework.launch
    takes_model = program.takes_model and not any(word.text.partition("=")[0] == "--model" for word in words)
    options, rest, whole = parse_program_arguments(words, files.path, style.overrides, int(takes_model))
    for short, full in style.short_options.items():
        for found in filter(None, [re.fullmatch(short, name) for name in options]):
            setting = options.pop(found[0])
            options[full] = (
                setting._replace(label="-" + found[0][: found.start(1)], text=found[1])
                if found.lastindex
                else setting
            )
    if takes_model and rest:
        options["model"] = rest.pop(0)
    recipe = options.pop("config", None)
    if rest and style.recipe_argument and (rest[0].text.endswith(CONFIG_SUFFIXES) or not whole):
        recipe = rest[0]
    if recipe:
        apply_recipe(recipe, job, files)
    job.flags.update(options)
    # A program with no pattern is the user's own, and may set any option in its code.
    if not (whole and program.pattern) or options.keys() & {"config_name", "config_path", "cn"}:
        job.open_flags()
    _apply_own_launcher(program.starts, whole, job, files)


def _apply_own_launcher(starts: str, whole: bool, job: JobBuilder, files: ScriptFiles) -> None:
    launcher, every_gpu = job.get(Key.LAUNCH_LAUNCHER), starts == "torchrun on every gpu"
    listed = job.variables.get("CUDA_VISIBLE_DEVICES")
    has_one_gpu = listed and listed.text.isdigit() and "FORCE_TORCHRUN" not in job.variables
    if starts == "accelerate" and launcher is None:
        _apply_accelerate_options(whole, job, files)
    elif launcher in (None, "python") and (starts == "torchrun" or (every_gpu and not has_one_gpu)):
        apply_node_variables(job)
        job.put(ScriptKey.EVERY_GPU, every_gpu)


def apply_recipe(setting: Setting, job: JobBuilder, files: ScriptFiles) -> None:
    found = read_config(setting, files)
    put_recipe(found, job)
    if not found:
        job.open_flags()


def put_recipe(settings: dict[str, Setting], job: JobBuilder) -> None:
    for name, setting in settings.items():
        section, _, variable = name.partition(".")
        if section.lower() != "env":
            job.flags[name] = setting
        elif variable and (
            section == "env" or variable not in job.variables
        ):  # ms-swift's ENV does not replace an inherited value
            job.variables[variable] = setting._replace(label=f"{variable}=")


def _apply_accelerate_options(whole: bool, job: JobBuilder, files: ScriptFiles) -> None:
    """`trl METHOD` hands the options that are not its own to accelerate, or in later releases to torchrun."""
    own = {name: job.flags.pop(name) for name in list(job.flags) if _ACCELERATE_OPTIONS.fullmatch(name)}
    layout = {name: job.flags.pop(name) for name in map(str.lower, NODE_VARIABLES) if name in job.flags}
    if layout and not own:
        job.put(Key.LAUNCH_LAUNCHER, "torchrun")
        apply_torchrun(layout, whole and "nproc_per_node" in layout, job)
        return
    job.put(Key.LAUNCH_LAUNCHER, "accelerate")
    config = own.pop("accelerate_config", None)
    if config and os.path.splitext(config.text)[1]:
        own["config_file"] = config
    elif config and (preset := re.fullmatch(r"(zero|fsdp)(\d)|multi_gpu|single_gpu", config.text)):
        switch = {"zero": "use_deepspeed", "fsdp": "use_fsdp", None: "multi_gpu"}[preset[1]]
        number = config._replace(text=preset[2] or "")
        own = {switch: config, "zero_stage": number, "fsdp_version": number, **own}
    apply_accelerate(own, whole, job, files)


def read_recipe_jobs(text: str, files: ScriptFiles) -> list[JobBuilder]:
    """A recipe on its own. Its command line is not known, so what it omits stays unknown."""
    fields = read_yaml(text, files.path).fields
    job = JobBuilder(Location(files.path, None, "recipe"))
    job.open_flags()
    for name, framework in load_frameworks().items():
        for shape in framework.recipes:
            if all(fields.keys() & keys.split("|") for keys in shape.keys):
                job.put(Key.LAUNCH_FRAMEWORK, name)
                job.put(Key.LAUNCH_ROLE, "trainer")
                if shape.program:
                    put_program(Program(name, shape.program), job)
                put_recipe(dict(flatten(fields, files.path)), job)
                return [job]
    return []


def apply_lm_eval(words: Sequence[Word], job: JobBuilder, path: str) -> bool:
    """It passes --model_args to the engine that --model names. False for an API or an unknown engine."""
    options, _, whole = parse_program_arguments(words, path)
    engine = options["model"].text.partition("-")[0] if "model" in options else "hf"
    if get_framework(engine).engine:
        put_program(Program(engine, "lm_eval", "infer"), job)
    elif engine == "hf":
        job.origin = job.origin._replace(text="lm_eval")
        job.put(Key.LAUNCH_ROLE, "infer")
    else:
        return False
    given = options.get("model_args")
    pairs = [
        re.fullmatch(r"(\w+)=(.*)", part) for part in re.findall(r"[^\s,]+", given.text if given else "")
    ]
    for pair in pairs:
        if given and pair:
            name = "model" if pair[1] == "pretrained" else pair[1]
            job.flags[name] = given._replace(label=f"{pair[1]}=", text=pair[2])
    if not (whole and pairs and all(pairs)) or engine == "hf":
        job.open_flags()
    return True
