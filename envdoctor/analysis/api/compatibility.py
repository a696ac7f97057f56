"""Whether a use in the user's code works with some releases, and with which releases it fails."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from envdoctor.analysis.api.entry_points import MAIN_METHODS
from envdoctor.analysis.api.lookup import Answers, IndexEntry, IndexLookup, read_reference
from envdoctor.analysis.api.version_sets import Explorer, VersionSet, intersect
from envdoctor.knowledge.api_index import PackageIndex, list_indexed_packages
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import Releases
from envdoctor.model.code import CallShape, CodeMismatch, CodeUse, Signature, Symbol, UseKind

MAX_FORWARDS = 8
_LOOPS = ("train", "_inner_training_loop")  # A trainer that replaces these may never call the other methods.
_BOUND = r"([<>]=?|[=!]=)\d+(\.\d+)*(\.(dev|post)\d+)?"


class Question(NamedTuple):
    """The part of a use that decides whether it works."""

    kind: UseKind
    targets: tuple[Symbol, ...]
    name: str = ""
    call: CallShape | None = None
    on_instance: bool = False
    signature: Signature | None = None
    replaced: frozenset[str] = frozenset()


class CodeFailure(NamedTuple):
    """A use fails when each of `releases` is installed at a release in its mask, and none of `without` is."""

    releases: tuple[tuple[str, Releases], ...]
    without: tuple[str, ...]
    mismatch: CodeMismatch


def make_question(use: CodeUse) -> Question:
    call = None
    if use.kind == "call":
        names = [argument.name for argument in use.arguments]
        call = CallShape(names.count(""), tuple(name for name in names if name.strip("*")), "*" in names)
    targets = (use.target, *use.others)
    return Question(use.kind, targets, use.name, call, use.on_instance, use.signature, use.replaced)


def applies_to(mismatch: CodeMismatch, use: CodeUse) -> bool:
    """Code that uses another platform's name under a condition most likely tests for that platform."""
    return mismatch.kind != "platform" or use.is_sure


def group_uses(uses: Iterable[CodeUse]) -> list[CodeUse]:
    """The first of each group of uses that fail with the same releases."""
    groups: dict[object, CodeUse] = {}
    for use in uses:
        groups.setdefault((make_question(use), use.only_with, use.is_sure), use)
    return list(groups.values())


class ApiChecker:
    def __init__(self, matrix: Matrix) -> None:
        self.open_package = functools.cache(functools.partial(PackageIndex, matrix))
        self._matrix = matrix
        self._known: Answers = {}
        self._explorer = Explorer(self._list_choices)
        self.list_outcomes = functools.cache(self._list_outcomes)
        self._grouped: dict[int, tuple[Sequence[CodeUse], dict[Question, list[CodeUse]]]] = {}

    @staticmethod
    @functools.lru_cache(maxsize=4)
    def open(matrix: Matrix) -> ApiChecker:
        """One checker for each matrix, because it remembers its answers."""
        return ApiChecker(matrix)

    def locate(self, versions: Mapping[str, str | None]) -> dict[str, int]:
        """The bit of each indexed release among these versions of distributions, by import name."""
        found = {}
        for root, name in list_indexed_packages().items():
            catalog = self._matrix.catalog(name) if name in versions else None
            if catalog and (position := catalog.position(versions[name])) is not None:
                found[root] = 1 << position & self.open_package(root).read
        return {root: bit for root, bit in found.items() if bit}

    def find_outside(self, name: str, specifier: str) -> VersionSet | None:
        """The condition that an indexed distribution is installed outside the range."""
        root = next((root for root, each in list_indexed_packages().items() if each == name), None)
        if not root or not re.fullmatch(rf"{_BOUND}(,{_BOUND})*", specifier):
            return None
        outside = self.open_package(root).read & ~(self._matrix.mask_of(name, specifier) or 0)
        return ((root, outside),) if outside else None

    def _list_choices(self, root: str) -> int:
        """Every release, and above them the bit for "not installed"."""
        return (2 << len(self.open_package(root).versions)) - 1

    def open_judge(self, installed: Mapping[str, int]) -> UseJudge:
        def find_bit(root: str) -> int:
            return installed.get(root) or 1 << len(self.open_package(root).versions)

        return UseJudge(self.open_package, functools.cache(find_bit), self._known)

    def group_by_question(self, uses: Sequence[CodeUse]) -> dict[Question, list[CodeUse]]:
        """Many stacks, and every candidate for a fix, share one tuple of uses. It is grouped once."""
        if id(uses) not in self._grouped:
            groups: dict[Question, list[CodeUse]] = {}
            for use in uses:
                groups.setdefault(make_question(use), []).append(use)
            self._grouped[id(uses)] = uses, groups
        return self._grouped[id(uses)][1]

    def _list_outcomes(self, question: Question) -> list[tuple[VersionSet, CodeMismatch | None]]:
        """Asks about one combination of releases, then about one for which that answer is not known, and so on."""
        outcomes = []
        pending: list[dict[str, int]] = [{}]
        while pending:
            choices = pending.pop()
            judge = self.open_judge({root: mask & -mask for root, mask in choices.items()})
            mismatch = judge.judge(question)
            for root, same in judge.same_for.items():
                left = choices.get(root, self._list_choices(root))
                if left & ~same:
                    pending.append({**choices, root: left & ~same})
                    choices[root] = left & same
            outcomes.append((tuple(sorted(choices.items())), mismatch))
        return self._explorer.merged(outcomes)

    def find_conditions(self, question: Question, *, fails: bool) -> list[VersionSet]:
        conditions = [when for when, mismatch in self.list_outcomes(question) if bool(mismatch) is fails]
        return self._explorer.union(conditions)

    def list_failures(self, use: CodeUse) -> list[CodeFailure]:
        """Every combination of releases with which the use surely fails, given the guards around it."""
        return [
            self._describe(condition, mismatch)
            for when, mismatch in self.list_outcomes(make_question(use))
            if mismatch and mismatch.is_certain and applies_to(mismatch, use)
            for condition in intersect([when], use.only_with)
        ]

    def _describe(self, condition: VersionSet, mismatch: CodeMismatch) -> CodeFailure:
        releases, without = [], []
        for root, mask in condition:
            package = self.open_package(root)
            if published := mask & ~(1 << len(package.versions)):
                releases.append((package.name, Releases(published)))
            else:
                without.append(package.name)
        return CodeFailure(tuple(releases), tuple(without), mismatch)

    def find_supporting(self, use: CodeUse, name: str, versions: Mapping[str, str | None]) -> Releases:
        """The indexed releases of one distribution with which the use works, beside these versions of the others.

        A keyword does not work with a release that lacks its function.
        """
        root = next(root for root, each in list_indexed_packages().items() if each == name)
        installed = self.locate(versions)
        supporting = self.open_package(root).read
        for question in (make_question(use), Question("attribute", (use.target,))):
            for condition in intersect(self.find_conditions(question, fails=True), use.only_with):
                if all(installed.get(each, 0) & mask for each, mask in condition if each != root):
                    supporting &= ~dict(condition).get(root, -1)
        return Releases(supporting)


class UseJudge(IndexLookup):
    def judge(self, question: Question) -> CodeMismatch | None:
        """The answer for the installed releases."""
        return self._remember(question, lambda: self.answer(question), None)

    def answer(self, question: Question) -> CodeMismatch | None:
        """None if the use works, or if that cannot be told."""
        found = self.resolve(question.targets[0])
        if question.kind in ("import", "attribute"):
            return found if isinstance(found, CodeMismatch) else None
        if question.call and not (found or question.on_instance):
            return self._check_class_call(question.targets[0])
        if question.kind == "refusal":
            return CodeMismatch("refused", question.targets[0].root, "") if found else None
        if not isinstance(found, IndexEntry) or not found.key:
            return None  # A missing target is reported where it is imported.
        if question.kind == "keyword":
            return self._check_keyword(found, question.name, MAX_FORWARDS)
        if question.call:
            return self._check_count(found, question.call, question.on_instance)
        if question.signature:
            return self._check_override(found, question.name, question.signature, question.replaced)
        classes = [self.resolve_entry(target) for target in question.targets]
        ancestors = [each for cls in classes for each in (self.list_ancestors(cls) if cls else [None])]
        return self._check_field(ancestors, question.name, question.kind == "option")

    def _check_class_call(self, target: Symbol) -> CodeMismatch | None:
        """A method that is called on a class must be in its source, even if no release has it."""
        cls = self.resolve_entry(Symbol(target.module, target.attributes[:-1]))
        found = self.find_member(cls, target.last, on_class=True) if cls and cls.key else None
        return found if isinstance(found, CodeMismatch) else None

    def _list_receivers(self, callee: IndexEntry) -> list[IndexEntry | None]:
        """The function, then the methods that its `super()` call may reach. A dataclass stands for its `__init__`."""
        owner, _, method = callee.key.rpartition(".")
        if not owner and not self.is_class(callee):
            return [callee]
        ancestors = self.list_ancestors(IndexEntry(callee.module, owner) if owner else callee)
        if not owner and any(each and self.has(each, "@custom") for each in ancestors):
            return [None]
        method = method if owner else "__init__"
        is_struct = any(each and self.has(each, "@struct") for each in ancestors)
        receivers: list[IndexEntry | None] = []
        for each in ancestors:
            if not each or self.has(each, f".{method}"):
                return [*receivers, None]
            if own := self.find_own_method(each, method):
                receivers.append(own)
                if not self.has(own, "^"):
                    break
            elif method == "__init__" and (is_struct or self.has(each, "@dataclass")):
                return [*receivers, each]
        return receivers

    def _check_keyword(self, callee: IndexEntry, name: str, forwards: int) -> CodeMismatch | None:
        for each in self._list_receivers(callee) if forwards else ():
            if not each or self.has(each, "@custom") or self.has(each, "**") or self.has(each, name):
                return None
            if self.is_class(each):
                return self._check_field(self.list_ancestors(each), name, False)
            for token in self.select(each, lambda token: token[0] == ">"):
                symbol = read_reference(token[1:], each.module)
                target = symbol and self.resolve_entry(symbol)
                return self._check_keyword(target, name, forwards - 1) if target and target.key else None
            if not self.has(each, "^"):
                return CodeMismatch("keyword", each.module.package.root, each.key, name)
        return None

    def _check_field(
        self, classes: Sequence[IndexEntry | None], name: str, is_flag: bool
    ) -> CodeMismatch | None:
        known = [cls for cls in classes if cls]
        if len(known) < len(classes):
            return None
        for cls in known:
            masks = (
                [mask for token, mask in cls.tokens.items() if matches_flag(name, token)] if is_flag else []
            )
            if self.holds(cls.module.package, functools.reduce(int.__or__, masks, cls.tokens.get(name, 0))):
                return None
        if any(not self.is_class(cls) or self.has(cls, "@custom") for cls in known):
            return None
        owner = next((cls for cls in reversed(known) if name in cls.tokens), known[0])
        return CodeMismatch("keyword", owner.module.package.root, owner.key, name)

    def _check_count(self, callee: IndexEntry, call: CallShape, on_instance: bool) -> CodeMismatch | None:
        function = next(iter(self._list_receivers(callee)), None)
        if not function or self.is_class(function) or self.has(function, "@custom"):
            return None
        passes_self = "." in callee.key and not on_instance and not self.has(function, "@static")
        count, root = max(call.positional - passes_self, 0), function.module.package.root
        too_many = self.select(
            function, lambda token: token[0] == "#" and token != "#*" and int(token[1:]) < count
        )
        if next(too_many, None):
            return CodeMismatch("too-many", root, function.key)
        if call.unpacks or self.has(function, "@renames"):
            return None

        def list_missing(token: str) -> list[str]:
            return [
                name
                for name in token[1:-1].split(",")[count:]
                if token[0] == "(" and name not in call.keywords
            ]

        token = next(self.select(function, list_missing), None)
        return CodeMismatch("required", root, function.key, list_missing(token)[0]) if token else None

    def _check_override(
        self, base: IndexEntry, name: str, signature: Signature, replaced: frozenset[str]
    ) -> CodeMismatch | None:
        calls: list[tuple[str, str, str]] = []  # the package, the calling method and the arguments
        above: list[IndexEntry] = []
        skips_main_caller = False
        has_own_loop = not replaced.isdisjoint(_LOOPS)
        for cls in self.list_ancestors(base):
            if not cls:
                break
            for token in self.select(cls, lambda token: token.startswith(f"{name}<")):
                caller, _, arguments = token[len(name) + 1 : -1].partition("(")
                methods = (self.find_own_method(each, caller) for each in above)
                if caller in replaced or any(each and not self.has(each, "@extends") for each in methods):
                    skips_main_caller |= caller in MAIN_METHODS
                else:
                    calls.append((cls.module.package.root, caller, arguments))
            above.append(cls)
            if self.list_ancestors(cls)[1:]:
                loops = filter(None, (self.find_own_method(cls, each) for each in _LOOPS))
                has_own_loop |= any(not self.has(loop, "@extends") for loop in loops)
        refused = [call for call in calls if not signature.accepts(parse_call(call[2]))]
        if not refused:
            return None
        root, caller, arguments = max(refused, key=lambda call: call[1] in MAIN_METHODS)
        has_other_way = any(call[1] == caller and call not in refused for call in calls)
        # If the training's own call fits, another caller, such as evaluation, may never run.
        skips_main_caller |= any(call[1] in MAIN_METHODS for call in calls)
        is_certain = not (has_other_way or has_own_loop) and (caller in MAIN_METHODS or not skips_main_caller)
        return CodeMismatch("override", root, arguments, name, is_certain)


def parse_call(arguments: str) -> CallShape:
    count, *names = arguments.split(",")
    return CallShape(int(count), tuple(name for name in names if name != "*"), "*" in names)


def matches_flag(flag: str, field: str) -> bool:
    """argparse takes the start of a name too, and HfArgumentParser adds `no_` forms and aliases."""
    return field.lstrip("-").startswith(flag) or flag == f"no_{field}"
