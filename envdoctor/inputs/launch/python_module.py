"""One parsed Python file: its calls, its names, its literals and the variables that it sets."""

from __future__ import annotations

import ast
import warnings
from collections import Counter
from collections.abc import Iterator

from envdoctor.errors import InputError
from envdoctor.inputs.launch.job_builder import Setting
from envdoctor.inputs.shell.state import SOME_TEXT


class PythonModule:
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
        # Lines under these may be meant for another version.
        self.guarded = [
            (node.lineno, node.end_lineno or 0)
            for node in self.nodes
            if isinstance(node, ast.Try)
            or (
                isinstance(node, ast.If) and getattr(getattr(node.test, "left", None), "id", "") != "__name__"
            )
        ]

    def _find_imports(self) -> Iterator[tuple[str, str]]:
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (
                    (alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names
                )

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

    def resolve_name(self, node: ast.expr) -> str:
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        return ".".join([self.imported.get(node.id, node.id), *parts]) if isinstance(node, ast.Name) else ""

    def is_guarded(self, node: ast.expr) -> bool:
        return any(first <= node.lineno <= last for first, last in self.guarded)

    def read_setting(self, name: str, node: ast.expr) -> Setting:
        bound = self.aliases.get(node.id) if isinstance(node, ast.Name) else None
        value, text = bound if isinstance(bound, ast.Constant) else node, SOME_TEXT
        if isinstance(value, ast.Constant):
            text = str(value.value)
        elif (dotted := self.resolve_name(value)).startswith("torch."):
            text = dotted.removeprefix("torch.")
        elif isinstance(value, ast.Dict):
            text = "true"
        elif isinstance(value, ast.List | ast.Tuple):
            text = " ".join(self.read_setting(name, item).text for item in value.elts) or text
        return Setting(f"{name}=", text, self.path, node.lineno)

    def read_settings(self, name: str, node: ast.expr) -> Iterator[tuple[str, Setting]]:
        if not (isinstance(node, ast.Constant) and node.value is None):
            yield name, self.read_setting(name, node)
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield from self.read_settings(f"{name}.{key.value}", value)

    def _find_variables(self) -> Iterator[tuple[str, Setting, bool]]:
        """With whether each overrides an inherited value. Only statements at the top level are sure to run."""
        certain = {node.value for node in self.tree.body if isinstance(node, ast.Assign | ast.Expr)}
        pairs: list[tuple[ast.expr | None, ast.expr, ast.expr]] = [
            (target.slice, value, value)
            for target, value in self.assignments
            if isinstance(target, ast.Subscript) and self.resolve_name(target.value) == "os.environ"
        ]
        for call in self.calls:
            name, given = self.resolve_name(call.func), call.args
            if name == "os.environ.setdefault" and len(given) == 2:
                pairs.append((given[0], given[1], call))
            elif name == "os.environ.update" and given and isinstance(given[0], ast.Dict):
                pairs += [
                    (key, value, call) for key, value in zip(given[0].keys, given[0].values, strict=True)
                ]
        for key, value, statement in sorted(pairs, key=lambda pair: pair[1].lineno):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                setting = self.read_setting(key.value, value)
                overrides = getattr(getattr(statement, "func", None), "attr", "") != "setdefault"
                yield (
                    key.value,
                    setting if statement in certain else setting._replace(text=SOME_TEXT),
                    overrides,
                )
