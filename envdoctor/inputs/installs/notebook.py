"""Notebooks: the `!pip` and `%pip` lines and the `%%bash` cells, from top to bottom."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator

from envdoctor.errors import InputError
from envdoctor.inputs.installs.script import ScriptFacts, ScriptReader
from envdoctor.inputs.launch import may_launch
from envdoctor.inputs.launch.flag_map import build_jobs
from envdoctor.inputs.requirements import RequirementsReader
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.reader import Branch
from envdoctor.inputs.shell.state import SOME_TEXT
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Facts, Unchecked

_FROM_COLAB = r'"colab": *\{|from google\.colab '


def read_notebook(text: str, path: str, reader: RequirementsReader) -> ScriptFacts:
    """The jobs are those that its commands start, or else those of its Python."""
    script = ScriptReader.start(path, reader)
    for line, command, branch in _locate_parts(text, path, _find_commands):
        cwd = script.files.cwd
        script.add(
            script.walker.walk(command.removeprefix("!").removeprefix("%"), line, {}, branch), script.jobs
        )
        script.files.cwd = script.files.cwd if command.startswith("%cd") else cwd
    launch = script.finish_jobs()
    if not launch.jobs and may_launch(text, "python"):
        launch = _read_python_cells(text, script.files)
    hosted = load_matrix().policy["on_colab"] if re.search(_FROM_COLAB, text) else ()
    stacks = script.installs.list_stacks(Facts(path))
    return ScriptFacts([each._replace(omitted=each.omitted.union(hosted)) for each in stacks], launch)


def extract_python(text: str, path: str, is_valid: Callable[[str], bool] = bool) -> str:
    """The cells as one program, with each on its own line of the file where there is room."""
    parts, free = [], 1
    for line, code, _ in _locate_parts(text, path, _find_python):
        if is_valid(code):
            parts.append("\n" * (line - free) + code + "\n")
            free += parts[-1].count("\n")
    return "".join(parts)


def _read_python_cells(text: str, files: ScriptFiles) -> Facts:
    from envdoctor.inputs.launch.python_file import read_python_jobs

    try:
        return build_jobs(read_python_jobs(extract_python(text, files.path), files), files)
    except InputError as error:
        return Facts(unchecked=(Unchecked(f"the Python in {files.path}", str(error)),))


def _locate_parts(
    text: str, path: str, parts_of: Callable[[str], Iterator[tuple[str, Branch]]]
) -> Iterator[tuple[int, str, Branch]]:
    """The parser keeps no positions, so each part's first line is sought in the file."""
    position, line = 0, 1
    for source in _read_code_cells(text, path):
        for part, branch in parts_of(source):
            found = text.find(json.dumps(part.partition("\n")[0].partition(SOME_TEXT)[0])[1:-1], position)
            if found >= 0:
                position, line = found, line + text.count("\n", position, found)
            yield line, part, branch


def _find_python(source: str) -> Iterator[tuple[str, Branch]]:
    """A cell's code, less the commands to IPython, which also removes the indentation of its first line."""
    if indented := re.match(r"(?:[ \t]*\n)*([ \t]+)", source):
        source = re.sub(f"(?m)^{indented[1]}", "", source)
    if not source.lstrip().startswith(("%%", "pip ")):
        yield re.sub(r"(?m)^([ \t]*)[!%](?:.*\\\n)*.*", r"\1pass", source), ()


def _read_code_cells(text: str, path: str) -> list[str]:
    try:
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError("not a valid Jupyter notebook", path) from None


def _find_commands(source: str) -> Iterator[tuple[str, Branch]]:
    if re.match(r"\s*%%(bash|sh|shell)\b", source):
        yield source.lstrip().replace("%%", "", 1).partition("\n")[2], ()
        return
    condition = arm = 0
    for number, line in enumerate(re.split(r"(?<!\\)\n", source)):
        if re.match(r"(if|try)\b", line):
            condition, arm = -abs(hash((source, number))), 0  # negative, unlike the shell's conditions
        elif re.match(r"(elif|else|except)\b", line):
            arm += 1
        elif re.match(r"\s*(!|%(pip|uv|conda|mamba|cd)\b)|pip install", line):
            script = re.sub(r"(?<!\$)\{[^{}]*\}", SOME_TEXT, line.lstrip())
            yield script, ((condition, arm),) if line[0].isspace() and condition else ()
