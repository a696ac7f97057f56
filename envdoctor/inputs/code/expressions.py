"""Follows expressions, and records the attributes, calls and patches in them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from envdoctor.analysis.api.outline import Function
from envdoctor.analysis.api.syntax import (
    catches,
    last_name,
    parameters,
    split_attribute_chain,
    trace_kwargs,
    words,
)
from envdoctor.inputs.code.builders import list_returned_keys
from envdoctor.inputs.code.files import PythonFile
from envdoctor.inputs.code.guards import CONDITIONAL, TOP, Branch, Guard
from envdoctor.inputs.code.values import (
    Constant,
    Instance,
    Keywords,
    Meanings,
    OwnClass,
    OwnModule,
    OwnParser,
)
from envdoctor.knowledge.api_index import list_argument_parsers, list_names_only_packages, list_version_checks
from envdoctor.model.code import Argument, CodePatch, CodeUse, Symbol, UseKind
from envdoctor.model.facts import Location

MAX_MEANINGS = 4
MAX_LITERAL = 200
_EXCEPTIONS = {"attribute": "AttributeError", "import": "ImportError"}


class FoundUse(NamedTuple):
    use: CodeUse
    owner: tuple[str, ...]  # the names of the outermost function, or class and method, that hold it


class StatementContext(Protocol):
    """What an expression needs from the statements around it."""

    def decide(self, test: ast.expr, branch: Branch) -> tuple[Branch, Branch]: ...

    def check_version(self, requirement: str, line: int, branch: Branch) -> None: ...

    def read_own_attribute(self, module: OwnModule, name: str) -> Meanings: ...


class ExpressionReader(StatementContext):
    def __init__(self, file: PythonFile) -> None:
        self.file = file
        self.uses: list[FoundUse] = []
        self.patches: list[CodePatch] = []
        self.parsers: list[OwnParser] = []
        self.dynamic: set[str] = set()
        self.names: dict[str, Meanings] = {}
        self.builders: dict[str, Function] = {}  # the functions whose result some call unpacks
        self.owner: tuple[str, ...] = ()
        self.cls: OwnClass | None = None
        self.function: Function | None = None
        self.tried: list[tuple[CodeUse, Branch]] = []  # the uses whose errors are caught

    def record(self, use: CodeUse, branch: Branch) -> None:
        owner = self.owner if self.function or use.kind == "override" else ()
        exception = _EXCEPTIONS.get(use.kind, "TypeError")
        exception = "ModuleNotFoundError" if use.kind == "import" and not use.target.attributes else exception
        conditions, certainty = branch.guard
        if any(catches(handler, exception) for handler in branch.caught):
            certainty = "handled"
            self.tried.append((use, branch))
        if conditions:
            self.uses.append(FoundUse(use._replace(only_with=tuple(conditions), certainty=certainty), owner))

    def make_use(self, kind: UseKind, target: Symbol, line: int, name: str = "") -> CodeUse:
        text = f"{name}=" if kind in ("keyword", "field") else f"def {name}" if name else target.dotted
        return CodeUse(kind, target, Location(self.file.path, line, text), name)

    def read(self, node: ast.AST, branch: Branch) -> Meanings:
        """What the expression may be. Its uses are recorded on the way."""
        match node:
            case ast.Name():
                return self._read_reference(node, branch) if self.names.get(node.id) else ()
            case ast.Constant():
                return [(Constant(node.value), TOP)] if isinstance(node.value, (str, int, float)) else ()
            case ast.Attribute():
                return self._read_attribute(node, branch)
            case ast.Call():
                return self._read_call(node, branch)
            case ast.Dict():
                return self._read_dictionary(node, branch)
            case ast.Tuple() | ast.List():
                return [([get_only(self.read(item, branch)) for item in node.elts], TOP)]
            case ast.IfExp():
                return self._read_choice(node, branch)
            case ast.BoolOp():
                for operand in node.values:
                    self.read(operand, branch)
                    branch = self.decide(operand, branch)[isinstance(node.op, ast.Or)]
            case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self._read_inner_scope(node, branch)
            case _:
                self.read_children(node, branch)
        return ()

    def read_children(self, node: ast.AST, branch: Branch) -> None:
        for field in node._fields:
            if type(child := getattr(node, field)) is list:
                self.read_all(child, branch)
            elif isinstance(child, ast.expr):
                self.read(child, branch)

    def read_all(self, nodes: Sequence[ast.AST], branch: Branch) -> None:
        for node in nodes:
            if node and node._fields and type(node) is not ast.Constant:
                self.read(node, branch)

    def _read_choice(self, node: ast.IfExp, branch: Branch) -> Meanings:
        """An arm of which nothing is known still counts, so that the other is not taken for certain."""
        self.read(node.test, branch)
        arms = self.decide(node.test, branch)
        parts = [self.read(part, arm) for part, arm in zip((node.body, node.orelse), arms, strict=True)]
        return [
            (value, arm.within(at))
            for known, arm in (zip(parts, arms, strict=True) if any(parts) else ())
            for value, at in known or [(None, TOP)]
        ]

    def _read_reference(self, node: ast.Name, branch: Branch) -> Meanings:
        meanings = self._read_name(node.id)
        for value, bound in meanings:
            if isinstance(value, Symbol) and value.attributes:
                self.record(self.make_use("attribute", value, node.lineno), branch.within(bound))
        return meanings

    def _read_dictionary(self, node: ast.Dict, branch: Branch) -> Meanings:
        keys = [(key.value if isinstance(key, ast.Constant) else 0) if key else None for key in node.keys]
        self.read_all([key for key in node.keys if key], branch)
        return [(Keywords(list(self._read_keywords(keys, node.keys, node.values, branch))), TOP)]

    def _read_name(self, name: str) -> Meanings:
        meanings = self.names.get(name, ())
        for value, _ in meanings:
            if isinstance(value, Keywords):  # Whoever gets the dictionary may take keys out of it.
                value.items[:] = [(Argument("*", 0), TOP)]
        return meanings

    def _read_inner_scope(self, node: ast.expr, branch: Branch) -> None:
        outer = self.names
        loops: list[ast.comprehension] = getattr(node, "generators", [])
        bound = (
            parameters(node)
            if isinstance(node, ast.Lambda)
            else [n for loop in loops for n in words(loop.target)]
        )
        self.names = outer | dict.fromkeys(bound, ())
        is_plain = loops and not any(loop.ifs for loop in loops)
        self.read_all(
            list(ast.iter_child_nodes(node)), branch if is_plain else branch.narrow(lambda: CONDITIONAL)
        )
        self.names = outer

    def _read_attribute(self, node: ast.Attribute, branch: Branch, is_recorded: bool = True) -> Meanings:
        root, attributes = split_attribute_chain(node)
        found = []
        for value, bound in self._read_owner(root, branch):
            for result, inner in self._follow(value, attributes):
                found.append((result, bound.within(inner)))
                if is_recorded and isinstance(result, Symbol) and isinstance(value, Symbol):
                    self.record(self.make_use("attribute", result, node.lineno), branch.within(found[-1][1]))
        return found[:MAX_MEANINGS]

    def _read_owner(self, node: ast.expr, branch: Branch) -> Meanings:
        """As `read`, for the start of a longer expression, which records the use as a whole."""
        if isinstance(node, ast.Attribute):
            return self._read_attribute(node, branch, is_recorded=False)
        return self._read_name(node.id) if isinstance(node, ast.Name) else self.read(node, branch)

    def _follow(self, value: object, attributes: tuple[str, ...]) -> Meanings:
        if not attributes or isinstance(value, Symbol):
            return [(value.child(*attributes) if isinstance(value, Symbol) else value, TOP)]
        inner: Meanings = ()
        if isinstance(value, OwnModule):
            inner = self.read_own_attribute(value, attributes[0])
        elif isinstance(value, Instance) and isinstance(value.cls, OwnClass):
            inner = value.cls.attributes.get(attributes[0], ())
        return [
            (result, at.within(last))
            for each, at in inner
            for result, last in self._follow(each, attributes[1:])
        ]

    def record_patch(self, owner: ast.expr, name: str, branch: Branch) -> Meanings:
        """Notes an assignment to `owner.name`, and returns what `owner` may be."""
        owners = self._read_owner(owner, branch)
        for value, _ in owners:
            if isinstance(value, Symbol):
                target = value.child(name) if name else value
                self.patches.append(CodePatch(target, Location(self.file.path, owner.lineno, target.dotted)))
        return owners

    def _read_keywords(
        self,
        names: Sequence[object],
        places: Sequence[ast.AST | None],
        values: Sequence[ast.expr],
        branch: Branch,
    ) -> Iterator[tuple[Argument, Branch]]:
        """A name of None unpacks its value."""
        for name, place, node in zip(names, places, values, strict=True):
            if name is not None:
                keyword = name if isinstance(name, str) else "*"
                yield _make_argument(keyword, getattr(place, "lineno", 0), self.read(node, branch)), TOP
                continue
            meanings = self.names.get(node.id, ()) if isinstance(node, ast.Name) else self.read(node, branch)
            known = [(value, at) for value, at in meanings if isinstance(value, Keywords)]
            yield from ((item, at.within(inner)) for value, at in known for item, inner in value.items)
            if len(known) != 1 or len(meanings) != 1:
                yield Argument("*", node.lineno), TOP

    def read_arguments(
        self, call: ast.Call, branch: Branch
    ) -> tuple[list[Meanings], list[tuple[Argument, Branch]]]:
        positional = [self.read(node, branch) for node in call.args]
        arguments = [
            (_make_argument("*" if isinstance(node, ast.Starred) else "", node.lineno, meanings), TOP)
            for node, meanings in zip(call.args, positional, strict=True)
        ]
        names, values = [each.arg for each in call.keywords], [each.value for each in call.keywords]
        return positional, arguments + list(self._read_keywords(names, call.keywords, values, branch))

    def _read_call(self, call: ast.Call, branch: Branch) -> Meanings:
        name = last_name(call.func)
        if name not in self.names and (special := self._read_builtin(call, name, branch)) is not None:
            return special
        if name in self.builders and (keys := list_returned_keys(self.builders[name])):
            self.read_arguments(call, branch)
            return [(Keywords([(each, TOP) for each in keys]), TOP)]
        callees, receivers = self._read_callee(call, branch)
        if not (
            callees or receivers
        ):  # Most calls are of something unknown, so their arguments need no list.
            self.read_all(
                [*call.args, *(each.value for each in call.keywords if not _is_unpacked_name(each))], branch
            )
            return ()
        positional, arguments = self.read_arguments(call, branch)
        for value, bound in receivers:
            self._call_method(value, call, arguments, branch.within(bound))
        results: list[tuple[object, Branch]] = []
        for value, bound in callees:
            if isinstance(value, Symbol):
                self._record_call(value, call.lineno, arguments, branch.within(bound))
            elif isinstance(value, OwnClass):
                self._call_own_class(value, call.lineno, arguments, branch.within(bound))
            if isinstance(value, Symbol) and value.last in list_argument_parsers() and call.args[:1]:
                given = get_only(positional[0])
                self.parsers.append(
                    OwnParser(value, given if isinstance(given, list) else [given], self.owner)
                )
                results.append((self.parsers[-1], bound))
            elif isinstance(value, Symbol | OwnClass):
                results.append((Instance(value), bound))
        return results

    def _read_callee(self, call: ast.Call, branch: Branch) -> tuple[Meanings, Meanings]:
        """What may be called, and the objects whose method it may be."""
        if not isinstance(method := call.func, ast.Attribute):
            return self._read_owner(method, branch), ()
        if isinstance(method.value, ast.Name) and method.attr in ("update", "get", "items", "keys"):
            return (), self.names.get(method.value.id, ())
        owners = self._read_owner(method.value, branch)
        modules = [(value, at) for value, at in owners if isinstance(value, Symbol | OwnModule)]
        callees = [
            (each, at.within(inner))
            for value, at in modules
            for each, inner in self._follow(value, (method.attr,))
        ]
        for value, at in modules:
            if isinstance(value, Symbol):
                self.record(
                    self.make_use("attribute", value.child(method.attr), method.lineno), branch.within(at)
                )
        return callees, owners

    def _read_builtin(self, call: ast.Call, name: str, branch: Branch) -> Meanings | None:
        if name == "super" and self.cls:
            is_own = not call.args or last_name(call.args[0]) == self.owner[0]
            return [(Instance(self.cls, is_super=True), TOP)] if is_own else ()
        if name == "dict" and isinstance(call.func, ast.Name) and not call.args:
            return [(Keywords(self.read_arguments(call, branch)[1]), TOP)]
        if name not in ("setattr", "getattr") or len(call.args) < 2 or not isinstance(call.func, ast.Name):
            return None
        attribute = get_literal(self.read(call.args[1], branch))
        self.read_all(call.args[2:], branch)
        if name == "setattr":
            self.record_patch(call.args[0], attribute if isinstance(attribute, str) else "", branch)
        elif isinstance(attribute, str) and len(call.args) == 2:
            return self.read(
                ast.copy_location(ast.Attribute(call.args[0], attribute, ast.Load()), call), branch
            )
        else:
            self.dynamic.update(
                each.root for each, _ in self.read(call.args[0], branch) if isinstance(each, Symbol)
            )
        return ()

    def _call_method(
        self, value: object, call: ast.Call, arguments: list[tuple[Argument, Branch]], branch: Branch
    ) -> None:
        name = last_name(call.func)
        if isinstance(value, OwnParser) and name.startswith("add_"):
            value.added += [
                each.value if isinstance(each.value, str) else "*" for each, _ in arguments if not each.name
            ]
        elif isinstance(value, OwnParser):
            value.calls.append((name, call, branch))
        elif isinstance(value, Keywords) and name == "update":
            value.items += [
                (each if each.name else Argument("*", 0), branch.within(at)) for each, at in arguments
            ]
        elif isinstance(value, Instance):
            cls = value.cls
            base = cls if isinstance(cls, Symbol) else None if cls.defines(name, value.is_super) else cls.base
            line = call.func.end_lineno or call.lineno
            if base and name == "__init__":
                self._record_call(base, line, arguments, branch)
            elif base and base.root not in list_names_only_packages():
                self.record(
                    self.make_use("attribute", base.child(name), line)._replace(on_instance=True), branch
                )
                self._record_call(base.child(name), line, arguments, branch, on_instance=True)

    def _record_call(
        self,
        target: Symbol,
        line: int,
        arguments: list[tuple[Argument, Branch]],
        branch: Branch,
        on_instance: bool = False,
    ) -> None:
        if target.root in list_names_only_packages():
            self.record(self.make_use("attribute", target, line), branch)
            return
        if (template := list_version_checks().get(target.last)) and arguments and arguments[0][0].value:
            self.check_version(template.format(arguments[0][0].value), line, branch)
        given = tuple(
            each if at.guard == Guard() else each._replace(value=None, is_optional=not at.leads_to(branch))
            for each, at in arguments
            if at.guard.conditions
        )
        self.record(
            self.make_use("call", target, line)._replace(arguments=given, on_instance=on_instance), branch
        )
        for each, at in arguments:
            if each.name.strip("*"):
                self.record(self.make_use("keyword", target, each.line, each.name), branch.within(at))

    def _call_own_class(
        self, cls: OwnClass, line: int, arguments: list[tuple[Argument, Branch]], branch: Branch
    ) -> None:
        """Follows the arguments through the user's constructors to that of the framework's class."""
        if not (base := cls.base) or any(each.is_custom for each in cls.own_ancestors):
            return
        for each in cls.own_ancestors:
            if init := each.methods.get("__init__"):
                if (taken := _list_taken_keywords(init)) is None:
                    return
                arguments = _remove_keywords(arguments, taken.__contains__)
            elif each.is_dataclass:
                fields = {name for own in each.own_ancestors for name in own.fields}
                kept = _remove_keywords(arguments, fields.__contains__)
                given = tuple(item for item, _ in kept)
                self.record(self.make_use("call", base, line)._replace(arguments=given), branch)
                for item, at in kept[:-1]:
                    self.record(self.make_use("field", base, item.line, item.name), branch.within(at))
                return
            elif each.fields:  # The base may turn these into arguments, as msgspec does.
                arguments = _remove_keywords(arguments, each.fields.__contains__)
        self._record_call(base, line, arguments, branch)


def _make_argument(name: str, line: int, meanings: Meanings) -> Argument:
    only = get_only(meanings)
    maker = only.cls.last if isinstance(only, Instance) and isinstance(only.cls, Symbol) else ""
    return Argument(name, line, get_literal(meanings), maker)


def _is_unpacked_name(keyword: ast.keyword) -> bool:
    return keyword.arg is None and isinstance(keyword.value, ast.Name)


def _list_taken_keywords(init: Function) -> set[str] | None:
    """The keywords that a constructor keeps, if it passes all the others on to its base class."""
    keys, receiver = trace_kwargs(init) if init.args.kwarg and not init.decorator_list else ([], "")
    return {*keys, *parameters(init)} if receiver == "^" else None


def _remove_keywords(
    arguments: list[tuple[Argument, Branch]], is_taken: Callable[[str], bool]
) -> list[tuple[Argument, Branch]]:
    kept = [(each, at) for each, at in arguments if each.name.strip("*") and not is_taken(each.name)]
    return [*kept, (Argument("*", 0), TOP)]


def get_only(meanings: Meanings) -> object:
    return meanings[0][0] if len(meanings) == 1 else None


def get_literal(meanings: Meanings) -> str | int | float | None:
    only = get_only(meanings)
    return only.value if isinstance(only, Constant) and len(str(only.value)) <= MAX_LITERAL else None
