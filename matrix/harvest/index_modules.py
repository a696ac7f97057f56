"""What one module provides, read from its file alone. Each distinct statement is parsed once."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envdoctor.analysis.api.outline import (
    Function,
    children,
    drop_functions,
    is_dummy,
    is_type_checking,
    own_names,
    parse,
    split_statements,
)
from envdoctor.analysis.api.syntax import find_uses, list_self_calls, resolve_relative, spell
from envdoctor.model.code import Symbol
from matrix.harvest.index_definitions import (
    Declaration,
    Detail,
    changes_arguments,
    declare_class,
    declare_function,
    list_strings,
    may_decorate,
)

_DEFINITION = re.compile(r"(?:@.*?\n)?^(?:async +)?(def|class) +(\w+)", re.S | re.M)
_CREATES_NAMES = re.compile(
    r"(?:globals|locals|vars)\(\)(?:\[[^\n]*\] *=[^=]|\.update|\.setdefault|\n|[,)] )|\bsetattr\((?:sys\.modules|this)"
    r"|sys\.modules\[__name__\](?!,? *(?:name|\"))|^\s*exec\(",
    re.M,
)
# Tests that are false on a Linux machine with NVIDIA GPUs.
_OTHER_PLATFORM = re.compile(
    r"is_sagemaker_\w+_enabled|is_(torch_)?(xla|tpu|npu|xpu|hpu|mlu|musa|sdaa|neuroncore)_available"
)
_DEPRECATION = re.compile(
    r"deprecate_kwarg\(\s*(?:old_name=)?\"(\w+)\",[^)]*?new_name=\"(\w+)\""
    r"|[`'](?:--)?(?:\w+\.)*(\w+)[`'](?: \w+){0,3} (?:is|has been|was|will be) (?:now )?(?:deprecated|renamed|removed)"
    r"[^`']{0,160}?(?:[Uu]se|of|to|by)[\s\"f]+(?:the )?[`'](?:--)?(?:\w+\.)*(\w+)[`'(=]"
    r"|\b(\w+) is deprecated[^`']{0,120}?[Uu]se[\s\"f]+(\w+) instead"
)


class Binding(NamedTuple):
    """One statement's meaning for one name."""

    name: str
    imported: tuple[int, str, str] | None = None  # the level, module and name of an import
    copied: str = ""  # the dotted name that it is assigned
    declarations: tuple[Declaration, ...] = ()
    certain: bool = True  # it is not inside a branch
    for_types: bool = False  # it is under TYPE_CHECKING
    for_other_platform: bool = False
    is_instance: bool = False  # `copied` is called, and the name is assigned the result


class Piece(NamedTuple):
    """What one top-level statement contributes."""

    bindings: tuple[Binding, ...] = ()
    strings: tuple[str, ...] = ()
    exports: tuple[str, ...] | None = None  # a literal `__all__`
    module_aliases: tuple[str, ...] = ()
    assigned: tuple[str, ...] = ()  # `Class.attribute`
    wrappers: tuple[tuple[str, bool], ...] = ()  # a function, and whether it changes arguments as a decorator


class ModuleSummary(NamedTuple):
    facts: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a key with its tokens
    decorators: tuple[tuple[str, str], ...] = ()  # a key, and the dotted name of its decorator
    wrappers: tuple[tuple[str, bool], ...] = ()
    names: frozenset[str] = frozenset()
    stars: tuple[str, ...] = ()
    exports: tuple[str, ...] | None = None
    is_open: bool = False  # it may have names that its source does not contain
    is_lazy: bool = False
    is_brief: bool = False  # where its imports come from is not worth the space
    gathers: bool = False  # it provides the `__all__` of every module below it
    popped: tuple[str, ...] = ()  # the keywords that its functions take out of their `kwargs`
    additions: tuple[Symbol, ...] = ()  # what it assigns to other modules


class ModuleReader:
    def __init__(self) -> None:
        self._pieces: dict[tuple[int, Detail], Piece | None] = {}

    def read(self, text: str, module: str, is_package: bool, detail: Detail) -> ModuleSummary:
        texts = list(split_statements(text))
        pieces = [self._read_piece(each, detail) for each in texts]
        found = [piece for piece in pieces if piece]
        if len(found) < len(pieces):
            if (tree := parse(text)) is None:
                return ModuleSummary(is_open=True)
            found = [_read_statements(tree, text, detail)]
        return _summarise(found, texts, module, is_package)._replace(
            is_brief=detail != "methods" and not is_package
        )

    def _read_piece(self, text: str, detail: Detail) -> Piece | None:
        if detail in ("constructors", "members") and "\n    def " in text and _is_class(text):
            short = drop_functions(text, lambda name, _: name.startswith("__init"), lambda _: "")
            if (piece := self._parse_piece(short, detail)) and piece.bindings[0].declarations:
                return piece
        return self._parse_piece(text, detail)

    def _parse_piece(self, text: str, detail: Detail) -> Piece | None:
        if (key := (hash(text), detail)) not in self._pieces:
            header = _DEFINITION.match(text)
            skipped = (
                header and detail == "names" and header[2] != "__getattr__" and "sys.modules[" not in text
            )
            tree = None if skipped else parse(text)
            if tree is not None:
                self._pieces[key] = _read_statements(tree, text, detail)
            else:  # A definition that does not parse may use the syntax of a newer Python.
                self._pieces[key] = Piece((Binding(header[2]),)) if header else None
        return self._pieces[key]


def _is_class(text: str) -> bool:
    return bool((header := _DEFINITION.match(text)) and header[1] == "class")


def _read_statements(tree: Sequence[ast.stmt], text: str, detail: Detail) -> Piece:
    searched = [
        node for node in tree if not isinstance(node, Function | ast.ClassDef) or "getattr" in node.name
    ]
    strings = {word for node in searched for each in list_strings(node) for word in _split_names(each)}
    assigned = [
        spell(each)
        for node in tree
        for each in getattr(node, "targets", ())
        if isinstance(each, ast.Attribute)
    ]
    aliases = (
        _list_module_aliases(tree) if re.search(r"sys\.modules(\[(?!__name__\])|\.(setd|upd))", text) else ()
    )
    functions = [node for node in tree if isinstance(node, Function)]
    wrappers = tuple((node.name, changes_arguments(node)) for node in functions if may_decorate(node))
    bindings = tuple(binding for node in tree for binding in _list_bindings(node, detail))
    for cache in (own_names, find_uses, list_self_calls):  # They would keep every syntax tree alive.
        cache.cache_clear()
    return Piece(bindings, tuple(strings), _read_exports(tree), tuple(aliases), tuple(assigned), wrappers)


def _read_exports(tree: Sequence[ast.stmt]) -> tuple[str, ...] | None:
    for node in reversed(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and own_names(node) == ["__all__"]:
            is_literal = all(isinstance(each, ast.Constant) for each in getattr(node.value, "elts", [None]))
            return tuple(list_strings(node)) if is_literal else None
    return None


def _split_names(text: str) -> list[str]:
    """A lazy module lists names such as "LLM", "models.llama" or ".engine:LLM"."""
    return [word for word in re.split("[.:]", text) if word.isidentifier()] if " " not in text else []


def _list_module_aliases(tree: Sequence[ast.stmt]) -> Iterator[str]:
    for statement in tree:
        for node in ast.walk(statement):
            if isinstance(node, ast.JoinedStr) and isinstance(end := node.values[-1], ast.Constant):
                yield from re.findall(r"^\*\w+$", f"*{end.value!s}")
        yield from (words[-1] for text in list_strings(statement) if (words := _split_names(text)))


def _list_bindings(node: ast.AST, detail: Detail) -> Iterator[Binding]:
    names = own_names(node)
    if isinstance(node, ast.Import):
        for name, alias in zip(names, node.names, strict=True):
            yield Binding(name, (0, alias.name if alias.asname else name, ""))
    elif isinstance(node, ast.ImportFrom):
        for name, alias in zip(names, node.names, strict=True):
            if not is_dummy(node):
                yield Binding(name, (node.level, node.module or "", alias.name))
    elif isinstance(node, ast.ClassDef) and detail != "names":
        yield Binding(node.name, declarations=tuple(declare_class(node, detail)))
    elif isinstance(node, Function) and detail != "names":
        yield Binding(node.name, declarations=(declare_function(node, node.name),))
    elif (
        isinstance(node, ast.Assign) and len(names) == 1 and isinstance(node.value, ast.Name | ast.Attribute)
    ):
        yield Binding(names[0], copied=spell(node.value))
    elif isinstance(node, ast.Assign) and len(names) == 1 and isinstance(node.value, ast.Call):
        yield Binding(names[0], copied=spell(node.value), is_instance=True)
    else:
        yield from map(Binding, names)
    for child in children(node):
        test = node.test if isinstance(node, ast.If) and child in node.body else None
        for binding in _list_bindings(child, detail):
            yield _place_under(binding, test)


def _place_under(binding: Binding, test: ast.expr | None) -> Binding:
    if test and is_type_checking(test):
        return binding._replace(certain=False, for_types=True)
    if test and _OTHER_PLATFORM.fullmatch(spell(test)):
        return binding._replace(certain=False, for_other_platform=True)
    return binding._replace(certain=False)


class _Namespace:
    """The names of a module, built up one statement at a time."""

    def __init__(self, module: str, is_package: bool) -> None:
        self._module = module
        self._is_package = is_package
        self.targets: dict[str, Symbol | None] = {}  # None if the name may mean several things
        self.declared: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        self.decorators: dict[str, list[tuple[str, str]]] = {}
        self.stars: list[str] = []
        self._classes: dict[str, str] = {}  # the class of each variable that holds an instance

    def bind(self, binding: Binding) -> None:
        name, own = binding.name, Symbol(self._module, (binding.name,))
        owner, _, method = binding.copied.partition(".")
        if binding.is_instance:
            self._classes[name] = binding.copied if binding.certain else ""
            binding = binding._replace(copied="")
        elif method and self.declared.get(self._classes.get(owner, "")):
            # Such as `list_models = api.list_models`, which takes the keywords of the method.
            bound = Declaration(name, ("#*",), ((">", f"{self._classes[owner]}.{method}"),))
            binding = binding._replace(copied="", declarations=(bound,))
        target = self.resolve(binding.copied) or own if binding.copied else own
        if binding.imported:
            level, module, original = binding.imported
            module = resolve_relative(self._module, self._is_package, level, module)
            target = Symbol(module, (original,) if original else ())
        if name == "*":
            self.stars.append(target.module)
        elif not binding.certain and name in self.targets and (self.targets[name] != target or target == own):
            self.targets[name], self.declared[name], self.decorators[name] = None, [], []
        else:
            self.declared[name] = [(each.key, self._complete(each, name)) for each in binding.declarations]
            self.decorators[name] = [
                (each.key, (self.resolve(decorator) or Symbol(decorator)).dotted)
                for each in binding.declarations
                for decorator in each.decorators
            ]
            self.targets[name] = target

    def resolve(self, dotted: str) -> Symbol | None:
        root, *attributes = dotted.split(".")
        target = self.targets.get(root)
        return target and target.child(*attributes)

    def _complete(self, declaration: Declaration, name: str) -> tuple[str, ...]:
        tokens = list(declaration.tokens)
        for prefix, dotted in declaration.references:
            target = self.resolve(dotted)
            if target and target != Symbol(self._module, (name,)):
                module = "" if target.module == self._module else target.module
                tokens.append(f"{prefix}{module}:{'.'.join(target.attributes)}")
            elif dotted != "object":
                tokens.append("**" if prefix == ">" else f"{prefix}?")
        return tuple(tokens)

    def list_facts(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for name, target in self.targets.items():
            if self.declared[name]:
                yield from self.declared[name]
            elif target is None or target == Symbol(self._module, (name,)):
                yield "=", (name,)
            else:
                original = ".".join(target.attributes)
                yield f"<{target.module}", (name if original == name else f"{name}={original}",)


def _summarise(pieces: list[Piece], texts: list[str], module: str, is_package: bool) -> ModuleSummary:
    text = "".join(texts)
    bindings = [binding for piece in pieces for binding in piece.bindings]
    replaces_itself = "LazyModule(" in text and "sys.modules[__name__]" in text
    has_getattr = any(binding.name == "__getattr__" for binding in bindings)
    is_lazy = replaces_itself or has_getattr
    space = _Namespace(module, is_package)
    for binding in bindings:
        if is_lazy or not (binding.for_types or binding.for_other_platform):
            space.bind(binding)
    extra = _list_hidden_names(texts)
    extra.update(word for piece in pieces for word in piece.strings if is_lazy)
    facts = [
        *space.list_facts(),
        ("~", tuple(sorted(extra - space.targets.keys()))),
        ("?", tuple({each.name for each in bindings if each.for_other_platform} - space.targets.keys())),
        ("+renamed", _list_renames(text)),
    ]
    facts += _list_later_changes(pieces, space)
    return ModuleSummary(
        facts=tuple(fact for fact in facts if fact[1]),
        decorators=tuple(pair for pairs in space.decorators.values() for pair in pairs),
        wrappers=tuple(pair for piece in pieces for pair in piece.wrappers),
        names=frozenset(space.targets.keys() | extra),
        stars=tuple(space.stars),
        exports=_choose_exports(pieces, text),
        is_open=not replaces_itself and _is_open(texts, has_getattr),
        is_lazy=replaces_itself,
        gathers=replaces_itself and "define_import_structure" in space.targets,
        popped=tuple(re.findall(r'kwargs\.pop\("(\w+)"', text)),
        additions=_list_additions(pieces, space),
    )


def _list_hidden_names(texts: list[str]) -> set[str]:
    """The names that `global` or `:=` bind."""
    found = [
        name for text in texts if "  global " in text for name in re.findall(r"  global ([\w, ]+)", text)
    ]
    found += [
        name
        for text in texts
        if ":=" in text and not _DEFINITION.match(text)
        for name in re.findall(r"(\w+) :=", text)
    ]
    return set(re.findall(r"\w+", " ".join(found)))


def _list_later_changes(pieces: list[Piece], space: _Namespace) -> Iterator[tuple[str, tuple[str, ...]]]:
    for piece in pieces:
        yield "+modules", piece.module_aliases
        for owner, _, name in (dotted.partition(".") for dotted in piece.assigned):
            if space.declared.get(owner) and "." not in name:
                yield owner, (f".{name}",)


def _list_additions(pieces: list[Piece], space: _Namespace) -> tuple[Symbol, ...]:
    return tuple(filter(None, (space.resolve(dotted) for piece in pieces for dotted in piece.assigned)))


def _choose_exports(pieces: list[Piece], text: str) -> tuple[str, ...] | None:
    lists = [piece.exports for piece in pieces if piece.exports is not None]
    return lists[0] if len(lists) == 1 and not re.search(r"__all__(\.| *\+=)| __all__ *=", text) else None


def _is_open(texts: list[str], has_getattr: bool) -> bool:
    hooks = [text for text in texts if "def __getattr__(" in text and not re.search("^class ", text, re.M)]
    refuses = bool(hooks) and all("raise AttributeError" in text and "hasattr(" not in text for text in hooks)
    words = ("globals()", "locals()", "vars()", "sys.modules", "exec(", "setattr(this")
    suspects = (text for text in texts if any(word in text for word in words) and text not in hooks)
    return (has_getattr and not refuses) or any(map(_CREATES_NAMES.search, suspects))


def _list_renames(text: str) -> tuple[str, ...]:
    """`old>new` for what its deprecation notices say."""
    lines = [found.start() for word in ("deprecate", "renamed") for found in re.finditer(word, text)]
    matches = (match for at in lines for match in _DEPRECATION.findall(text, max(at - 90, 0), at + 400))
    return tuple(sorted({">".join(filter(None, match)) for match in matches}))
