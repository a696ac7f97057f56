"""Functions that only put together the keywords of a call, as in `SFTConfig(**build_arguments(config))`."""

from __future__ import annotations

import ast
import functools
import re

from envdoctor.analysis.api.outline import Function
from envdoctor.analysis.api.syntax import last_name
from envdoctor.model.code import Argument

_UNPACKED = re.compile(r"\*\*(?:self\.)?(\w+)(\(?)")
_CALL = re.compile(r"(?:self\.)?(\w+)\(")


@functools.lru_cache(maxsize=64)
def find_builders(text: str) -> frozenset[str]:
    """The file's functions whose result is unpacked, directly or through a variable."""
    names: set[str] = set()
    for name, is_called in set(_UNPACKED.findall(text)):
        calls = map(_CALL.match, text.split(f"{name} = ")[1:])
        names.update([name] if is_called else (call[1] for call in calls if call))
    return frozenset(name for name in names if text.count(f"def {name}(") == 1)


def list_returned_keys(function: Function) -> list[Argument]:
    """The keys that its result is sure to have, then "*" for any others. Empty if none is known."""
    nodes = list(ast.walk(function))
    returned = [each.value for each in nodes if isinstance(each, ast.Return)]
    value = returned[0] if len(returned) == 1 else None
    if isinstance(value, ast.Name):
        value = _find_only_value(value, function, nodes)
    keys: list[Argument] = []
    if isinstance(value, ast.Dict):
        constants = (each for each in value.keys if isinstance(each, ast.Constant))
        keys = [Argument(each.value, each.lineno) for each in constants if isinstance(each.value, str)]
    elif isinstance(value, ast.Call) and last_name(value) == "dict":
        keys = [Argument(each.arg, each.lineno) for each in value.keywords if each.arg]
    return [*keys, Argument("*", function.lineno)] if keys else []


def _keeps_keys(node: ast.Subscript | ast.Attribute) -> bool:
    return not isinstance(node.ctx, ast.Del) and last_name(node) in ("", "update", "setdefault", "get")


def _find_only_value(variable: ast.Name, function: Function, nodes: list[ast.AST]) -> ast.expr | None:
    """What is assigned to it, if all its other uses only add keys."""
    harmless: list[ast.AST] = [variable]
    values = []
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node in function.body:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id == variable.id:
                harmless.append(target)
                values.append(node.value)
        elif isinstance(node, ast.Subscript | ast.Attribute) and _keeps_keys(node):
            harmless.append(node.value)
    uses = (each for each in nodes if isinstance(each, ast.Name) and each.id == variable.id)
    return values[0] if len(values) == 1 and all(each in harmless for each in uses) else None
