"""setup.py, read as data and never run.

Literals, names, `+`, `append` and `extend` are followed. Other code stands for the one requirements
file that it names, or else for requirements that cannot be known.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.projects.project import Project, check_python_range
from envdoctor.inputs.requirements import (
    RequirementsReader,
    combine_installs,
    make_unreadable_install,
    split_logical_lines,
)
from envdoctor.knowledge.frameworks import list_wrapping_packages, load_packages
from envdoctor.model.facts import Install, Location

MAX_LENGTH = 500_000
# Nested f-strings, t-strings, type parameters, newer forms of `except`, and lazy imports.
_NEWER_SYNTAX = (
    r"""(?i)\b(r?[ft]|[ft]r)["']"""
    r"|^\s*((type|class|(async )?def) \w+\[|type \w+ =|except ?\*|except .*,|lazy )"
)
_NEWEST_SYNTAX = (3, 15)


class Text(NamedTuple):
    text: str
    line: int


class File(NamedTuple):
    name: str
    line: int


class Unknown(NamedTuple):
    line: int


Item = Text | File | Unknown
Items = tuple[Item, ...]  # a string is a list of one
SetupValue = Items | dict[str, "SetupValue"]


@functools.lru_cache(maxsize=256)  # one helper function reads every requirements file
def _list_leaves(node: ast.AST) -> list[ast.Name | ast.Constant]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Constant)]


@functools.lru_cache(maxsize=8)  # many scripts install the same project
def _parse(text: str) -> tuple[ast.Module, list[ast.Call]]:
    """The module and its calls of `setup`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = ast.parse(text)
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    return module, [
        call for call in calls if getattr(call.func, "id", getattr(call.func, "attr", "")) == "setup"
    ]


def _find_framework(folder: str) -> str | None:
    """A framework may compute its own name. Its package then lies beside the script."""
    own = (each for each in load_packages().values() if each.name in list_wrapping_packages())
    return next((each.name for each in own if os.path.isdir(os.path.join(folder, each.import_name))), None)


def read_setup_py(text: str, path: str, reader: RequirementsReader) -> Project:
    if len(text) > MAX_LENGTH:
        raise InputError(f"longer than the limit of {MAX_LENGTH:,} characters", path)
    script = _Script(os.path.dirname(path))
    try:
        module, calls = _parse(text)
        script.run(module.body)
        arguments = {key: value for call in calls for key, value in script.read_keywords(call).items()}
    except SyntaxError as error:
        if sys.version_info < _NEWEST_SYNTAX and re.search(_NEWER_SYNTAX, error.text or ""):
            what = f"{path}, which needs a newer Python than the one that runs envdoctor"
            return Project(path, base=make_unreadable_install(what, Location(path, error.lineno)))
        raise InputError(f"not valid Python: {error.msg}", path, error.lineno) from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError("not valid Python, or nested too deeply", path) from None

    def read_value(value: SetupValue) -> Install:
        return combine_installs(part for item in _flatten(value) for part in _read_item(item, path, reader))

    name = _as_string(arguments.get("name", ()))
    if name is None and "name" in arguments:
        name = _find_framework(os.path.dirname(path))
    extras = arguments.get("extras_require", {})
    return Project(
        path=path,
        name=normalise_name(name or ""),
        base=read_value(arguments.get("install_requires", ()))._replace(
            requires_python=check_python_range(_as_string(arguments.get("python_requires", ())) or "")
        ),
        extras={
            normalise_name(extra): read_value(value)
            for extra, value in (extras if isinstance(extras, dict) else {"dynamic": extras}).items()
            if ":" not in extra
        },
    )


def _read_item(item: Item, path: str, reader: RequirementsReader) -> Iterator[Install]:
    origin = Location(path, item.line)
    if isinstance(item, File):
        yield reader.include(item.name, origin)
    elif isinstance(item, Unknown):
        yield make_unreadable_install("requirements that setup.py computes", origin)
    else:
        yield from (reader.parse(line.text, origin) for line in split_logical_lines(item.text))


def _flatten(*values: SetupValue) -> Items:
    """The values end to end. Repeats are dropped, so that no script can double a list without bound."""
    lists = (_flatten(*value.values()) if isinstance(value, dict) else value for value in values)
    return tuple(dict.fromkeys(item for items in lists for item in items))


def _as_string(value: SetupValue) -> str | None:
    only = value[0] if isinstance(value, tuple) and len(value) == 1 else None
    return only.text if isinstance(only, Text) else None


class _Script:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.names: dict[str, SetupValue] = {}
        self.functions: dict[str, ast.FunctionDef] = {}

    def read_keywords(self, call: ast.Call) -> dict[str, SetupValue]:
        return self.build_mapping([(keyword.arg, keyword.value) for keyword in call.keywords])

    def build_mapping(self, entries: list[tuple[str | None, ast.expr]]) -> dict[str, SetupValue]:
        mapping: dict[str, SetupValue] = {}
        for key, node in entries:
            value = self.evaluate(node)
            if key is not None:
                mapping[key] = (
                    value if not isinstance(value, dict) else {k: _flatten(v) for k, v in value.items()}
                )
            elif isinstance(value, dict):
                mapping |= value
        return mapping

    def run(self, statements: list[ast.stmt], certain: bool = True) -> None:
        for node in statements:
            if isinstance(node, ast.FunctionDef):
                self.functions[node.name] = node
                if node.name in ("main", "setup_package"):
                    self.run(node.body, certain)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.store(target, self.evaluate_if(node.value, certain))
            elif isinstance(node, ast.AugAssign):
                self.extend(node.target, self.evaluate_if(node.value, certain))
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                if isinstance(call.func, ast.Attribute) and call.func.attr in ("append", "extend", "update"):
                    self.extend(
                        call.func.value, self.evaluate_if(call.args[0] if call.args else call, certain)
                    )
            elif isinstance(node, ast.With):
                for item in node.items:
                    self.store(item.optional_vars, self.evaluate(item.context_expr))
                self.run(node.body, certain)
            elif isinstance(node, ast.If | ast.For | ast.While | ast.Try):
                self.run_branches(node, certain)

    def run_branches(self, node: ast.If | ast.For | ast.While | ast.Try, certain: bool) -> None:
        is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if isinstance(node, ast.For):
            self.store(node.target, self.find_named_file(node.iter))
        self.run(node.body, certain and (is_main or isinstance(node, ast.Try)))
        self.run(node.orelse, certain=False)

    def evaluate_if(self, node: ast.expr, certain: bool) -> SetupValue:
        """Under a condition, only a line from a file that is being read is still known."""
        if certain:
            return self.evaluate(node)
        is_line = any(isinstance(item, File) for item in _flatten(*self.list_values_in(node)))
        return self.find_named_file(node) if is_line else (Unknown(node.lineno),)

    def store(self, target: ast.expr | None, value: SetupValue) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple) and target.elts:
            # As in `requirements, links = parse("requirements.txt")`.
            self.store(target.elts[0], tuple(item for item in _flatten(value) if not isinstance(item, Text)))
        elif isinstance(target, ast.Subscript):
            table, key = self.evaluate(target.value), _as_string(self.evaluate(target.slice))
            if isinstance(table, dict) and key:
                table[key] = _flatten(value)

    def extend(self, target: ast.expr, more: SetupValue) -> None:
        before = self.evaluate(target)
        if not isinstance(before, dict):
            self.store(target, _flatten(before, more))
        elif isinstance(more, dict):
            before |= more

    def evaluate(self, node: ast.expr) -> SetupValue:
        if isinstance(node, ast.Constant):
            return (Text(node.value, node.lineno),) if isinstance(node.value, str) else ()
        if isinstance(node, ast.Name):
            return self.names.get(node.id, (Unknown(node.lineno),))
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return _flatten(*map(self.evaluate, node.elts))
        if isinstance(node, ast.Starred):
            return self.evaluate(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            sides = (node.left, node.right)
            joins_text = ast.Constant in map(type, sides)
            return self.find_named_file(node) if joins_text else _flatten(*map(self.evaluate, sides))
        if isinstance(node, ast.Dict):
            keys = [(_as_string(self.evaluate(key)) or "dynamic") if key else None for key in node.keys]
            return self.build_mapping(list(zip(keys, node.values, strict=True)))
        if isinstance(node, ast.DictComp) and (table := self.read_lookup_table(node)):
            return table
        if isinstance(node, ast.Subscript) and isinstance(mapping := self.evaluate(node.value), dict):
            return mapping.get(_as_string(self.evaluate(node.slice)) or "", (Unknown(node.lineno),))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return self.evaluate_call(node.func.id, node)
        return self.find_named_file(node)

    def evaluate_call(self, name: str, node: ast.Call) -> SetupValue:
        if name in ("list", "tuple", "set", "sorted") and node.args:
            return self.evaluate(node.args[0])
        if name == "dict" and not node.args:
            return self.read_keywords(node)
        keys = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
        for table in self.list_values_in(self.functions[name]) if name in self.functions else ():
            if isinstance(table, dict) and keys and all(key in table for key in keys):
                return _flatten(*(table[str(key)] for key in keys))
        return self.find_named_file(node if node.args or name not in self.functions else self.functions[name])

    def read_lookup_table(self, node: ast.DictComp) -> dict[str, SetupValue]:
        """Hugging Face's projects list every requirement once, and look them up by name."""
        listed = (item for item in _flatten(*self.list_values_in(node)) if isinstance(item, Text))
        return {re.split(r"[^\w.-]", item.text)[0]: (item,) for item in listed}

    def list_values_in(self, node: ast.AST) -> Iterator[SetupValue]:
        names = (part.id for part in _list_leaves(node) if isinstance(part, ast.Name))
        return (self.names[name] for name in dict.fromkeys(names) if name in self.names)

    def find_named_file(self, node: ast.expr | ast.FunctionDef) -> Items:
        """The one requirements file that this code names, directly or through a variable."""
        reached = _flatten(*self.list_values_in(node))
        constants = sorted(
            (part.lineno, part.col_offset, part.value)
            for part in _list_leaves(node)
            if isinstance(part, ast.Constant) and isinstance(part.value, str)
        )
        texts = [item.text for item in reached if isinstance(item, Text)] + [text for _, _, text in constants]
        files = {item.name for item in reached if isinstance(item, File)}
        for before, text in zip(["", *texts], texts, strict=False):
            if text.endswith((".txt", ".in")):
                guesses = (os.path.join(folder, text) for folder in (before, "", "requirements"))
                found = (name for name in guesses if os.path.isfile(os.path.join(self.folder, name)))
                files.add(next(found, ""))
        return (
            (File(files.pop(), node.lineno),)
            if len(files) == 1 and "" not in files
            else (Unknown(node.lineno),)
        )
