"""Tells a script that no Python can parse from one that needs a newer Python than ours."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

from envdoctor.inputs.code.files import PythonFile
from envdoctor.inputs.installs.markdown import is_side_task
from envdoctor.model.facts import Location, Observation

_NEWER_SYNTAX = r"""(?i)\b(r?[ft]|[ft]r)["']|^\s*(type|except|lazy|(def|class) \w+\[)|\[[^\]]*\*"""


def check_syntax(file: PythonFile) -> Iterator[Observation]:
    if re.match(r"#!.*\b(ba|z)?sh\b", file.text):  # a shell script, whatever its name says
        return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(file.text)
    except SyntaxError as error:
        line = "".join(file.text.split("\n")[(error.lineno or 1) - 1 :][:1])
        may_be_newer = "f-string" in error.msg or re.search(_NEWER_SYNTAX, line)
        is_template = re.search(r"\{[{%]", file.text)
        # A tool that does not train may run on a Python 2 of its own.
        is_tool = "Missing parentheses" in error.msg and is_side_task(file.path)
        if isinstance(error, IndentationError) or not (may_be_newer or is_template or is_tool):
            summary = f"Python cannot parse {file.path}: {error.msg}"
            yield Observation("code-syntax-error", summary, (), (Location(file.path, error.lineno),))
    except (ValueError, RecursionError, MemoryError):
        return
