"""What one function or class accepts, read from its syntax alone. docs/refreshing-the-matrix.md lists the tokens.

A list may hold too much, which only hides a fault. It must never hold too little.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Literal, NamedTuple

from envdoctor.analysis.api.outline import Function, children, own_names, walk_scope
from envdoctor.analysis.api.syntax import (
    calls_base,
    last_name,
    list_self_calls,
    read_call_shape,
    read_defaults,
    spell,
    trace_kwargs,
)
from envdoctor.model.code import CallShape

Detail = Literal["names", "constructors", "members", "methods"]
_FIELD_BASES = ("Struct", "NamedTuple")
_OMITTED = {"constructors": [".*"], "members": ["@brief"]}  # the token that stands for a class's attributes


class Declaration(NamedTuple):
    """A function, class or method. Names in `references` are still those of its module."""

    key: str
    tokens: tuple[str, ...] = ()
    references: tuple[tuple[str, str], ...] = ()  # a token's prefix, and the dotted name that completes it
    decorators: tuple[str, ...] = ()


def list_strings(node: ast.AST) -> list[str]:
    constants = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def declare_function(node: Function, key: str, bound: bool = False) -> Declaration:
    arguments = node.args
    decorators = [last_name(decorator) for decorator in node.decorator_list]
    skipped = int(bound and "staticmethod" not in decorators)
    positional = [parameter.arg for parameter in (*arguments.posonlyargs, *arguments.args)][skipped:]
    keywords = [*positional, *(parameter.arg for parameter in arguments.kwonlyargs)]
    defaults = read_defaults(node)
    required = [name for name in keywords if name not in defaults]
    tokens = ["#*" if arguments.vararg else f"#{len(positional)}"]
    tokens += [f"({','.join(required)})"] if required else []
    tokens += ["@static"] if bound and {"staticmethod", "classmethod"} & set(decorators) else []
    renamed, others = _split_decorators(node)
    tokens += ["@renames"] if renamed else []
    read, receiver = trace_kwargs(node) if arguments.kwarg else ([], "")
    if receiver == "?":
        return Declaration(key, (*tokens, "**"), (), others)
    tokens += [*keywords, *renamed, *read, *(["^"] if receiver == "^" else [])]
    return Declaration(key, tuple(tokens), ((">", receiver),) if receiver.strip("^") else (), others)


def _split_decorators(node: Function) -> tuple[list[str], tuple[str, ...]]:
    """The keywords that its deprecating decorators name, and its other decorators."""
    renaming = [each for each in node.decorator_list if "deprecate" in last_name(each) and _names_in(each)]
    others = tuple(spell(each) for each in node.decorator_list if each not in renaming)
    return [name for decorator in renaming for name in _names_in(decorator)], others


def _names_in(node: ast.AST) -> list[str]:
    return [text for text in list_strings(node) if text.isidentifier()]


def may_decorate(node: Function) -> bool:
    """A decorator returns its argument, or a function that it defines."""
    own = {inner.name for inner in node.body if isinstance(inner, Function)} | {
        each.arg for each in node.args.args[:1]
    }
    return isinstance(last := node.body[-1], ast.Return) and getattr(last.value, "id", "") in own


def changes_arguments(node: Function) -> bool:
    """Whether this function, used as a decorator, may change what the function or class accepts."""
    for inner in ast.walk(node):
        if last_name(inner) in ("__init__", "setattr", "dataclass", "__signature__"):
            return True
        if inner is not node and isinstance(inner, Function) and _edits_arguments(inner):
            return True
    return False


def _edits_arguments(wrapper: Function) -> bool:
    if not wrapper.args.kwarg:
        return not may_decorate(wrapper)
    if any(each.arg not in ("self", "cls") for each in wrapper.args.args):
        return True
    name = wrapper.args.kwarg.arg
    passed = [
        node
        for node in ast.walk(wrapper)
        if isinstance(node, ast.Call)
        and any(not each.arg and last_name(each.value) == name for each in node.keywords)
    ]
    mentions = sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(wrapper))
    adds = any(len(call.keywords) > 1 or len(call.args) > len(wrapper.args.args) + 1 for call in passed)
    return (
        adds
        or mentions != len(passed)
        or not passed
        or bool(wrapper.args.kwonlyargs or wrapper.args.defaults)
    )


def declare_class(node: ast.ClassDef, detail: Detail) -> Iterator[Declaration]:
    with_methods = detail == "methods"
    statements = [inner for statement in node.body for inner in walk_scope(statement)]
    methods = [each for each in statements if isinstance(each, Function) and not _is_accessor(each)]
    members = {name for statement in statements for name in own_names(statement)}
    tokens = [*_list_traits(node, methods, members), *_OMITTED.get(detail, ())]
    if detail == "members":
        callables = {name for each in statements if _may_be_called(each) for name in own_names(each)}
        yield Declaration("+members", tuple(name for name in callables if "__" not in name))
        yield Declaration("+stored", tuple(members - callables | _list_stored(node)))
    if node.decorator_list or node.bases:
        tokens += _list_fields(statements)
    by_name = {each.name: each for each in methods if with_methods or each.name == "__init__"}
    is_trainer = "train" in node.name.lower()  # Overrides are checked for trainers only.
    if with_methods:
        tokens += [
            f".{name}" for name in sorted((members | _list_stored(node)) - by_name.keys() - set(tokens))
        ]
        tokens += _list_calls(by_name) if is_trainer else []
    elif "__init__" in members - by_name.keys():
        tokens.append(".__init__")
    bases = tuple((f"{number}:", spell(base)) for number, base in enumerate(node.bases))
    yield Declaration(node.name, tuple(tokens), bases, tuple(map(spell, node.decorator_list)))
    yield from (_declare_method(method, node, is_trainer) for method in by_name.values())


def _may_be_called(statement: ast.AST) -> bool:
    data = ast.Constant | ast.List | ast.Tuple | ast.Set | ast.Dict | ast.UnaryOp | ast.BinOp | None
    return not (isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(statement.value, data))


def _list_traits(node: ast.ClassDef, methods: list[Function], members: set[str]) -> Iterator[str]:
    yield "@class"
    metaclass = next((last_name(each.value) for each in node.keywords if each.arg == "metaclass"), "ABCMeta")
    hooks = [each for each in methods if each.name == "__init_subclass__" and changes_arguments(each)]
    if metaclass != "ABCMeta" or "__new__" in members or hooks:
        yield "@custom"
    # That of torch's Module finds only the parameters and submodules of an instance.
    if "__getattr__" in members and node.name != "Module":
        yield ".*"
    if any(last_name(base) in _FIELD_BASES for base in node.bases):
        yield "@struct"


def _declare_method(method: Function, cls: ast.ClassDef, is_trainer: bool) -> Declaration:
    found = declare_function(method, f"{cls.name}.{method.name}", bound=True)
    if method not in cls.body:  # Another branch may define it differently.
        found = Declaration(found.key, ("#*", "**"))
    extends = is_trainer and any(calls_base(inner, method.name) for inner in ast.walk(method))
    return found._replace(tokens=(*found.tokens, "@extends")) if extends else found


def _is_accessor(method: Function) -> bool:
    return any(last_name(each).endswith(("property", "setter", "deleter")) for each in method.decorator_list)


def _list_fields(statements: list[ast.AST]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            options = {each.arg: each.value for each in getattr(statement.value, "keywords", ())}
            is_argument = getattr(options.get("init"), "value", True)
            if is_argument and not spell(statement.annotation).endswith("ClassVar"):
                yield statement.target.id
                flags = [
                    text for text in list_strings(options.get("metadata", ast.Pass())) if text[:1] == "-"
                ]
                yield from (f"-{flag.lstrip('-').replace('-', '_')}" for flag in flags if " " not in flag)


def _list_stored(node: ast.ClassDef) -> set[str]:
    """The attributes that its methods assign on `self`."""
    pending, found = [*node.body], set()
    for statement in pending:
        pending += statement.body if isinstance(statement, Function) else children(statement)  # type: ignore[arg-type]
        for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
            for each in getattr(target, "elts", [target]):
                if isinstance(each, ast.Attribute) and last_name(each.value) == "self":
                    found.add(each.attr)
    return found


def _list_calls(methods: dict[str, Function]) -> list[str]:
    """`method<caller(2,keyword)` for each call on `self`."""
    found = set()
    for caller, method in methods.items():
        for name, shape in (*list_self_calls(method), *_list_callbacks(method, methods)):
            words = [str(shape.positional), *shape.keywords, *["*"] * shape.unpacks]
            found.add(f"{name}<{caller}({','.join(words)})")
    return sorted(found)


def _list_callbacks(caller: Function, methods: dict[str, Function]) -> Iterator[tuple[str, CallShape]]:
    """The methods that it passes to another method, as in `self.load(sampler_fn=self.sampler)`, which calls them."""
    for call in ast.walk(caller):
        if isinstance(call, ast.Call) and (receiver := methods.get(spell(call.func).removeprefix("self."))):
            for keyword in call.keywords:
                if isinstance(keyword.value, ast.Attribute) and last_name(keyword.value.value) == "self":
                    for inner in ast.walk(receiver):
                        if isinstance(inner, ast.Call) and spell(inner.func) == keyword.arg:
                            yield keyword.value.attr, read_call_shape(inner)
