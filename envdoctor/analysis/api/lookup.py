"""Follows a symbol through the API index, across re-exports, base classes and packages."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from envdoctor.knowledge.api_index import ModuleIndex, PackageIndex, list_indexed_packages
from envdoctor.model.code import CodeMismatch, Symbol

T = TypeVar("T", bound=Hashable)
Answers = dict[Hashable, list[tuple[dict[str, int], object]]]
_NEUTRAL_BASES = ("abc.ABC", "typing.Generic", "typing.NamedTuple", "msgspec.Struct")


class IndexEntry(NamedTuple):
    """A module, or with a key one of its functions, classes or methods."""

    module: ModuleIndex
    key: str = ""

    @property
    def tokens(self) -> dict[str, int]:
        return self.module.read_tokens(self.key)


Resolved = IndexEntry | CodeMismatch | None  # None: it is there, or may be, but nothing more is known


class IndexLookup:
    """Answers for one release of each package, which `find_bit` gives.

    Each answer is kept in `known` with all the releases for which it is the same, so other stacks reuse it.
    """

    def __init__(
        self, open_package: Callable[[str], PackageIndex], find_bit: Callable[[str], int], known: Answers
    ) -> None:
        self.open_package = open_package
        self._find_bit = find_bit
        self._known = known
        self._active: set[Hashable] = set()
        self.same_for: dict[str, int] = {}  # the releases that agree with these on all that was asked

    def holds(self, package: PackageIndex, mask: int) -> bool:
        if not mask:
            return False
        root = package.root
        holds = bool(self._find_bit(root) & mask)
        self.same_for[root] = self.same_for.get(root, -1) & (mask if holds else ~mask)
        return holds

    def has(self, entry: IndexEntry, token: str) -> bool:
        return self.holds(entry.module.package, entry.tokens.get(token, 0))

    def select(self, entry: IndexEntry, test: Callable[[str], object]) -> Iterator[str]:
        """The entry's tokens that pass the test and hold."""
        return (token for token in entry.tokens if test(token) and self.has(entry, token))

    def _remember(self, key: Hashable, compute: Callable[[], T], recursive: T) -> T:
        outer, answers = self.same_for, self._known.setdefault(key, [])
        for same_for, answer in answers:  # noqa: B007
            for root, mask in same_for.items():
                if not self._find_bit(root) & mask:
                    break
            else:
                break
        else:
            if key in self._active:
                return recursive
            self._active.add(key)
            same_for = self.same_for = {}
            answers.append((same_for, answer := compute()))
            self._active.remove(key)
            self.same_for = outer
        for root, mask in same_for.items():
            outer[root] = outer.get(root, -1) & mask
        return answer  # type: ignore[return-value]

    def resolve(self, symbol: Symbol) -> Resolved:
        def compute() -> Resolved:
            if not symbol.attributes:
                return self._resolve_module(symbol.module)
            owner = self.resolve(Symbol(symbol.module, symbol.attributes[:-1]))
            if not isinstance(owner, IndexEntry):
                return owner
            find = self._resolve_class_member if owner.key else self._resolve_module_member
            return find(owner, symbol.attributes[-1])

        return self._remember(symbol, compute, None)

    def resolve_entry(self, symbol: Symbol) -> IndexEntry | None:
        found = self.resolve(symbol)
        return found if isinstance(found, IndexEntry) else None

    def _resolve_module(self, name: str) -> Resolved:
        root = name.partition(".")[0]
        if root not in list_indexed_packages():
            return None
        package = self.open_package(root)
        module = package.find_module(name)
        if module and self.holds(package, module.releases):
            return IndexEntry(module)
        parent_name, _, leaf = name.rpartition(".")
        parent = self.resolve(Symbol(parent_name)) if parent_name else None
        if not isinstance(parent, IndexEntry):
            return parent
        # A package can add aliases to sys.modules, and a compiled module can hold modules.
        doubts = 0 if module else parent.module.match_patterns("~", "")
        for ancestor in filter(None, (parent.module, package.find_module(root))):
            doubts |= ancestor.match_patterns("+modules", leaf)
        return None if self.holds(package, doubts) else CodeMismatch("module", root, name)

    def _resolve_module_member(self, owner: IndexEntry, name: str) -> Resolved:
        module, package = owner.module, owner.module.package
        if self.holds(package, defined := module.find_defining_releases(name)):
            return IndexEntry(module, name)
        bindings = list(module.list_bindings(name))
        meaning = next((meaning for mask, meaning in bindings if self.holds(package, mask)), None)
        if isinstance(meaning, Symbol):
            return self.resolve_entry(meaning)
        child = package.find_module(f"{module.name}.{name}")
        if child and self.holds(package, child.releases):
            return IndexEntry(child)
        if meaning or name.startswith("__") or self.holds(package, module.match_patterns("+modules", name)):
            return None
        if not child and self.holds(package, module.match_patterns("~", name)):
            return None
        if self.has(IndexEntry(module, "?"), name):
            return CodeMismatch("platform", package.root, module.name, name)
        # Compiled code adds names that no release's Python has to the top modules, and it adds tensor types.
        is_compiled = package.has_compiled_names and (module.name.count(".") < 2 or name.endswith("Tensor"))
        if (is_compiled and not (defined or bindings or child)) or self._makes_name(module, name):
            return None
        return CodeMismatch("name", package.root, module.name, name)

    def _makes_name(self, module: ModuleIndex, name: str) -> bool:
        root = self.has(IndexEntry(module, "~"), "+made") and module.package.find_module(module.package.root)
        return bool(root and self.has(IndexEntry(root, "+made"), name))

    def list_ancestors(self, cls: IndexEntry) -> tuple[IndexEntry | None, ...]:
        """The class and its bases, in the order of lookup. None stands for a base that is not in the index."""

        def compute() -> tuple[IndexEntry | None, ...]:
            found: list[IndexEntry | None] = [cls]
            for token in sorted(self.select(cls, lambda token: token[0].isdigit())):
                symbol = read_reference(token.partition(":")[2], cls.module)
                if not symbol or symbol.dotted not in _NEUTRAL_BASES:
                    base = symbol and self.resolve_entry(symbol)
                    found += self.list_ancestors(base) if base and self.is_class(base) else [None]
            return tuple(each for at, each in enumerate(found) if not each or each not in found[at + 1 :])

        return self._remember(cls, compute, (None,))

    def is_class(self, entry: IndexEntry) -> bool:
        return self.has(entry, "@class")

    def find_own_method(self, cls: IndexEntry, name: str) -> IndexEntry | None:
        key = f"{cls.key}.{name}"
        defined = self.holds(cls.module.package, cls.module.find_defining_releases(key))
        return IndexEntry(cls.module, key) if defined else None

    def _resolve_class_member(self, cls: IndexEntry, name: str) -> Resolved:
        """Attributes are often added from outside, so only a member of other releases counts as missing."""
        found = self.find_member(cls, name)
        if not isinstance(found, CodeMismatch):
            return found
        for each in filter(None, self.list_ancestors(cls)):
            is_listed = self.has(each, "@brief") and name in each.module.read_tokens("+members")
            if is_listed or each.module.find_defining_releases(f"{each.key}.{name}"):
                return found._replace(root=each.module.package.root)
        return None

    def find_member(self, cls: IndexEntry, name: str, on_class: bool = False) -> Resolved:
        """What the source of the class and its bases gives for this name."""
        for each in self.list_ancestors(cls) if self.is_class(cls) else [None]:
            if not each or self.has(each, f".{name}") or self.has(each, name):
                return None
            if method := self.find_own_method(each, name):
                return method
            if self.has(each, "@custom") or self.has(each, "@struct"):
                return None
            if self.has(each, ".*") and not (on_class and self.find_own_method(each, "__getattr__")):
                return None
            if self.has(each, "@brief") and self.has(IndexEntry(each.module, "+members"), name):
                return None
        is_builtin = "__" in name or hasattr(abc.ABC, name)
        return None if is_builtin else CodeMismatch("name", cls.module.package.root, cls.key, name)


def read_reference(text: str, module: ModuleIndex) -> Symbol | None:
    """Reads `module:name.attribute`, in which an empty module is this one."""
    home, colon, attributes = text.partition(":")
    return Symbol(home or module.name, tuple(filter(None, attributes.split(".")))) if colon else None
