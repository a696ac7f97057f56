"""The values that a Python file takes from its command line or its recipe, as in `args.lr` or `cfg["train"]["lr"]`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

from envdoctor.analysis.api.syntax import last_name
from envdoctor.inputs.launch.job_builder import JobBuilder, Setting, flag_name
from envdoctor.inputs.launch.python_module import PythonModule
from envdoctor.model.keys import FLAG

_CONVERSIONS = ("int", "float", "bool", "str", "dict")
_HOLDER = r"(?i).*(cfg|conf|args|opt|param|settings).*"  # the name of an object that holds all the settings
_REPLACES_DEFAULTS = {"setattr", "set_defaults", "vars"}
_MAX_ALIASES = 4


class Lookups:
    def __init__(self, module: PythonModule) -> None:
        self._path, self._aliases, calls = module.path, module.aliases, module.calls
        members = [each for each in module.nodes if isinstance(each, ast.Attribute | ast.Subscript)]
        assigned = (self._list_keys(each) for each in members if not isinstance(each.ctx, ast.Load))
        removed = [call.args[0] for call in calls if last_name(call.func) == "pop" and call.args]
        removed += (
            each.slice
            for each in members
            if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Del)
        )
        self._changed = {keys[-1] for keys in assigned if keys} | set(map(_read_key, removed))
        self._may_remove_any = any(isinstance(each, ast.Name) for each in removed)
        self._options: dict[str, tuple[list[str], Setting | None]] = {}
        for call in (call for call in calls if last_name(call.func) == "add_argument"):
            for name, spellings, default in self._read_option(call):
                self._options[name] = ([], None) if name in self._options else (spellings, default)
        self._keeps_defaults = _REPLACES_DEFAULTS.isdisjoint(last_name(call.func) for call in calls)

    def _read_option(self, call: ast.Call) -> Iterator[tuple[str, list[str], Setting | None]]:
        """Its name in the code, its spellings on the command line, and its default."""
        given = {each.arg: each.value for each in call.keywords}
        written = sorted(filter(None, map(_read_key, call.args)), key=lambda each: each[:2] != "--")
        action, dest = _read_key(given.get("action")), _read_key(given.get("dest"))
        default = self._follow(given.get("default", ast.Constant(False if action else None)))
        value = default.value if isinstance(default, ast.Constant) else None
        setting = Setting(f"{written[0]} ", str(value), self._path, call.lineno) if written else None
        if written and written[0][0] == "-":
            spellings = (
                list(map(flag_name, written)) if action == "store_true" or "action" not in given else []
            )
            yield (
                dest or flag_name(written[0]),
                spellings,
                setting if spellings and value is not None else None,
            )

    def _follow(self, node: ast.expr) -> ast.expr:
        return self._aliases.get(node.id, node) if isinstance(node, ast.Name) else node

    def _list_keys(self, node: ast.expr, depth: int = 0) -> list[str]:
        """The keys after the variable that the expression starts from."""
        match node:
            case ast.Attribute(value=owner, attr=key):
                return [*self._list_keys(owner, depth), key]
            case (
                ast.Subscript(value=owner, slice=index)
                | ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[index, *_])
            ):
                return [*self._list_keys(owner, depth), flag_name(_read_key(index))]
            case ast.Call(func=ast.Name(id=name), args=[inner]) if name in _CONVERSIONS:
                return self._list_keys(inner, depth)
            case ast.Name(id=name) if name in self._aliases and depth < _MAX_ALIASES:
                return self._list_keys(self._aliases[name], depth + 1)
        return []

    def _find_name(self, keys: list[str], flags: Mapping[str, Setting]) -> str | None:
        """A function may be given only one section, so the keys may be the end of a longer name."""
        while keys and (name := ".".join(keys)) not in flags:
            inner = [each for each in flags if each.endswith(f".{name}")]
            if inner or not re.fullmatch(_HOLDER, keys[0]):
                return inner[0] if len(inner) == 1 else None
            keys = keys[1:]
        return name if keys else None

    def find(self, node: ast.expr, command: JobBuilder) -> Setting | None:
        keys = self._list_keys(node)
        if not keys or keys[-1] in self._changed:
            return None
        if name := self._find_name(keys, command.flags):
            return command.flags[name]
        match self._follow(node):
            case ast.Attribute(value=owner) if re.fullmatch(_HOLDER, last_name(owner)):
                return self.find_option(keys[-1], command)
        return None

    def choose(self, node: ast.expr, command: JobBuilder) -> ast.expr:
        """Of `a if args.switch else b`, the side that the command selects."""
        choice = self._follow(node)
        if not isinstance(choice, ast.IfExp):
            return node
        test = self.find(choice.test, command) or self._follow(choice.test)
        is_known = isinstance(test, Setting | ast.Constant) and type(value := test.value) is bool
        return (choice.body if value else choice.orelse) if is_known else node

    def find_option(self, name: str, command: JobBuilder) -> Setting | None:
        """The value of an option of the file's parser. A recipe or an abbreviation may replace its default."""
        spellings, default = self._options.get(name, ([], None))
        if given := command.flag(*spellings):
            return given
        may_be_given = FLAG not in command.known_unset or any(
            each.label.endswith(": ") or any(one.startswith(key) for one in spellings)
            for key, each in command.flags.items()
        )
        return default if self._keeps_defaults and not may_be_given and name not in self._changed else None

    def list_section(self, node: ast.expr, command: JobBuilder) -> dict[str, Setting]:
        """What `**cfg["train"]` unpacks."""
        name = None if self._may_remove_any else self._find_name(self._list_keys(node), command.flags)
        return {
            key: each
            for full, each in command.flags.items()
            if name and (key := full.removeprefix(f"{name}.")) != full and key not in self._changed
        }


def _read_key(node: ast.expr | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
