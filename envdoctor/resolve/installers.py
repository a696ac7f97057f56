"""The order in which pip and uv try releases. Where a request has several solutions, it decides which one they find.

The results are preferences: the solver checks them, and completes them if an installer gave up.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from envdoctor.knowledge.masks import ABSENT, ANY_CHOICE, NO_CHOICE, Choices, bits, split
from envdoctor.resolve.problem import Terms

_CONFLICTS = 5  # after this many, uv changes a package's priority
_MOST_STEPS = 5000
_PINNED, _EARLY, _LATE, _PLAIN = range(4)  # uv's priorities


class Need(NamedTuple):
    """A requirement. An extra counts as a package of its own, "ray[default]", which needs the same release of ray."""

    name: str
    specifier: str
    admitted: Choices
    declared_by: Choices = ANY_CHOICE

    @property
    def is_exact(self) -> bool:
        return "==" in self.specifier and "*" not in self.specifier


class Request(NamedTuple):
    """What an installer is asked, and what it can learn from the index."""

    needs: Sequence[Need]
    list_needs: Callable[[str, Choices], Sequence[Need]]
    offered: Terms  # the releases that it takes from a range
    other_python: Terms  # those that it would take on another Python
    kept: Terms

    def list_options(self, name: str, within: Choices, *, is_pinned: bool) -> Iterator[Choices]:
        """What is installed, then the newest first. Only an exact pin gets a release that is not offered."""
        name = _strip_extra(name)
        options = within if is_pinned and within.bit_count() == 1 else within & self.offered[name]
        kept = options & self.kept.get(name, NO_CHOICE)
        return chain(split(kept), split(options & ~kept))


def follow_pip(request: Request) -> dict[str, Choices]:
    """pip refuses a release only for its other choices' ranges, and chooses again a package that no longer fits."""
    asked: dict[str, dict[str, Need]] = defaultdict(dict)  # by package, then by the package that asks
    for number, need in enumerate(request.needs):
        asked[need.name][f"#{number}"] = need
    position = {name: number for number, name in enumerate(asked)}
    chosen: dict[str, Choices] = {}

    def intersect(name: str) -> Choices:
        within = ~ABSENT
        for need in asked.get(name, {}).values():
            within &= need.admitted
        return within

    def rank(name: str) -> tuple[bool, bool, int, bool, str]:
        ranges = "".join(need.specifier for need in asked[name].values())
        is_exact = any(need.is_exact for need in asked[name].values())
        return not is_exact, not has_upper_bound(ranges), position.get(name, len(position)), not ranges, name

    pending = {name: rank(name) for name in asked}
    for _ in range(_MOST_STEPS):
        if not pending:
            break
        del pending[name := min(pending, key=pending.__getitem__)]
        package = _strip_extra(name)
        is_pinned = any(need.is_exact for each in (name, package) for need in asked.get(each, {}).values())
        for choice in request.list_options(name, intersect(name) & intersect(package), is_pinned=is_pinned):
            needs = request.list_needs(name, choice)
            if all(need.admitted & intersect(need.name) for need in needs):
                break
        else:
            chosen[name] = NO_CHOICE
            continue
        chosen[name] = choice
        for need in needs:
            asked[need.name][name] = need
            if not chosen.get(need.name, NO_CHOICE) & need.admitted:
                if chosen.pop(need.name, NO_CHOICE):
                    for askers in asked.values():
                        askers.pop(need.name, None)
                pending[need.name] = rank(need.name)
    return chosen


def has_upper_bound(specifier: str) -> bool:
    return any(operator in specifier for operator in ("<", "==", "~="))


class _Assignment(NamedTuple):
    name: str
    before: Choices
    after: Choices
    level: int  # the number of decisions so far
    cause: Terms | None  # None for a decision


class UvSearch:
    """PubGrub with uv's priorities: https://docs.astral.sh/uv/reference/internals/resolver/"""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._open: dict[str, Choices] = defaultdict(lambda: ANY_CHOICE)
        self._chosen: dict[str, Choices] = {}
        self._trail: list[_Assignment] = []
        self._known: dict[str, dict[object, Terms]] = defaultdict(dict)  # combinations that are not allowed
        self._tried: dict[str, Choices] = defaultdict(Choices)
        self._priority: dict[str, tuple[int, int]] = {}
        self._queue: dict[str, tuple[tuple[int, int], str]] = {}
        self._changed: set[str] = set()  # a new priority counts only when the package's choices change
        self._pinned: set[str] = set()
        self._counts = Counter[tuple[int, str]]()
        self._due: list[tuple[int, str]] = []
        self._has_gone_back = self._has_met_python = False

    def follow(self) -> dict[str, Choices]:
        for need in self._request.needs:
            self._notice(need)
            self._assign(need.name, need.admitted, {})
        for _ in range(_MOST_STEPS):
            self._update_queue()
            if not self._queue:
                break
            name = min(self._queue.values())[1]
            self._try(name)
            if not self._propagate(name):
                break
        return self._chosen

    def _update_queue(self) -> None:
        while self._due:
            self._due.remove(due := min(self._due))
            kind, name = due
            had, number = self._priority[_strip_extra(name)]
            if had not in (_EARLY, kind):
                self._priority[_strip_extra(name)] = kind, number
                if kind == _LATE and name in self._chosen:
                    self._undo(list(self._chosen).index(name))
        for name in self._changed:
            if name in self._chosen or self._open[name] & ABSENT:
                self._queue.pop(name, None)
            else:
                self._queue[name] = self._priority[_strip_extra(name)], name
        self._changed.clear()

    def _try(self, name: str) -> None:
        package, left = _strip_extra(name), self._open[name]
        within = left & self._chosen.get(package, left) or left
        choice = next(self._request.list_options(name, within, is_pinned=package in self._pinned), NO_CHOICE)
        newer = left & self._request.other_python[package] & ~Choices(2 * choice - 1)
        if newer and choice != self._request.kept.get(package):
            # Each of these counts as a conflict, and makes uv go back to where it first met the package.
            for _ in bits(newer):
                self._count(name if self._has_met_python else "", [name])
                self._has_met_python = True
            self._learn({name: newer})
            self._undo(self._find_level(name, NO_CHOICE))
        elif not choice:
            self._learn({name: left})
        elif refusing := self._add_needs(name, choice):
            self._count(name, refusing[:1] if refusing[0] != package else [])
        else:
            self._chosen[name] = choice
            self._assign(name, choice, None)

    def _add_needs(self, name: str, choice: Choices) -> list[str]:
        """Gives the packages that refuse them. uv looks for those only after it has gone back once."""
        needs = () if self._tried[name] & choice else self._request.list_needs(name, choice)
        self._tried[name] |= choice
        for need in needs:
            self._notice(need)
            # As in PubGrub, the releases that share a requirement share one combination.
            self._learn({name: need.declared_by & self._tried[name], need.name: ~need.admitted}, (name, need))
        left = self._open
        refusing = (
            one.name for one in needs if not left[one.name] & left[_strip_extra(one.name)] & one.admitted
        )
        return list(refusing) if self._has_gone_back else []

    def _notice(self, need: Need) -> None:
        package = _strip_extra(need.name)
        kind, number = self._priority.get(package, (_PLAIN, len(self._priority)))
        self._priority[package] = _PINNED if need.is_exact else kind, number
        if need.is_exact:
            self._pinned.add(package)

    def _count(self, refused: str, culprits: Sequence[str]) -> None:
        for key in [(_EARLY, refused), *((_LATE, name) for name in culprits)] if culprits else ():
            self._counts[key] += 1
            if key[1] and self._counts[key] == _CONFLICTS:
                self._due.append(key)

    def _learn(self, terms: Terms, key: object = None) -> None:
        """The terms replace earlier ones with the same key."""
        key = key or id(terms)
        for name in terms:
            self._known[name].pop(key, None)
            self._known[name][key] = terms

    def _assign(self, name: str, choices: Choices, cause: Terms | None) -> None:
        before = self._open[name]
        self._open[name] = before & choices
        self._trail.append(_Assignment(name, before, before & choices, len(self._chosen), cause))
        self._changed.add(name)

    def _undo(self, level: int) -> None:
        self._has_gone_back = True
        while self._trail and self._trail[-1].level > level:
            last = self._trail.pop()
            self._open[last.name] = last.before
            self._changed.add(last.name)
            if last.cause is None:
                del self._chosen[last.name]

    def _find_level(self, name: str, without: Choices) -> int:
        """Of the first step for the package that leaves none of these choices."""
        return next(step.level for step in self._trail if step.name == name and not step.after & without)

    def _propagate(self, tried: str) -> bool:
        """Returns False if there is no solution."""
        changed, left = [tried], self._open
        while changed:
            for terms in reversed(self._known[changed.pop()].values()):
                undecided = None
                for name, mask in terms.items():
                    if left[name] & ~mask:
                        if undecided or not left[name] & mask:
                            break
                        undecided = name
                else:
                    if undecided is None:
                        if not (changed := self._go_back(terms, tried)):
                            return False
                        break
                    self._assign(undecided, ~terms[undecided], terms)
                    if undecided not in changed:
                        changed.append(undecided)
        return True

    def _go_back(self, terms: Terms, tried: str) -> list[str]:
        """Undoes the decisions that led to a conflict, and gives the package whose choices are now fewer."""
        while True:
            own = (step for step in self._trail if step.name in terms)
            steps = [
                step for step in own if step.before & ~terms[step.name] and not step.after & ~terms[step.name]
            ]
            if not steps or not (last := steps[-1]).level:
                return []
            name, level = last.name, steps[-2].level if steps[1:] else 0
            # The last step may meet its term only together with an earlier step for the same package.
            rest = (~last.cause[name] if last.cause else last.after) & ~terms[name]
            level = max(level, self._find_level(name, rest))
            is_final = not last.cause or level < last.level
            if last.cause and not is_final:
                terms = _combine(terms, last.cause, name)
            self._count(tried, [other for other in terms if _strip_extra(other) != _strip_extra(name)])
            if is_final:
                self._undo(level)
                self._learn(terms)
                self._assign(name, ~terms[name], terms)
                return [name]


def _combine(first: Terms, second: Terms, name: str) -> Terms:
    """What follows from two forbidden combinations that both hold this package."""
    both = {
        other: first.get(other, ANY_CHOICE) & second.get(other, ANY_CHOICE) for other in {**first, **second}
    }
    both[name] = first[name] | second[name]
    return {other: mask for other, mask in both.items() if mask != ANY_CHOICE}


@functools.cache
def _strip_extra(name: str) -> str:
    return name.partition("[")[0]
