"""Makes choices one at a time, in a strategy's order of preference, keeping only those that can still be completed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from envdoctor.knowledge.masks import ABSENT, Choices
from envdoctor.resolve.problem import Incompatibility, Reason, Terms

if TYPE_CHECKING:
    from envdoctor.resolve.sat import SatSolver


class DeadEndError(Exception):
    """An earlier choice, which propagation accepted, leaves some package with none."""


class Search:
    """The choices that are still open.

    Propagation never rejects a possible choice, but may accept one that fails later. With `sat` it is exact.
    """

    def __init__(
        self, domains: Terms, incompatibilities: Iterable[Incompatibility], sat: SatSolver | None = None
    ) -> None:
        self.domains = dict(domains)
        self._sat = None
        self._watching: dict[str, list[Terms]] = defaultdict(list)
        if not all(self.domains.values()) or not self.forbid([one.terms for one in incompatibilities]):
            raise DeadEndError
        self._sat = sat

    def narrow(self, name: str, choices: Choices) -> bool:
        """Keeps the package within `choices`, if that can be done."""
        return bool(self.domains[name] & choices) and self.forbid([{name: self.domains[name] & ~choices}])

    def narrow_all(self, choices: Terms) -> bool:
        return self.forbid([{name: ~mask} for name, mask in choices.items()])

    def narrow_to_first(self, options: Iterable[Terms]) -> bool:
        """Applies the first option that can be applied."""
        return any(map(self.narrow_all, options))

    def forbid(self, combinations: Sequence[Terms]) -> bool:
        """Rules out all the combinations, or, if that leaves no solution, none of them."""
        domains = self.domains
        live = []
        for terms in combinations:  # This runs often enough that `all` would double its time.
            for name, mask in terms.items():
                if not domains[name] & mask:
                    break
            else:
                live.append(terms)
        if not live:
            return True
        watched = [terms for terms in live if len(terms) > 1]
        for terms in watched:
            for name in terms:
                self._watching[name].append(terms)
        trial = dict(domains)
        if self._propagate(trial, live) and (self._sat is None or self._sat.commit(live)):
            self.domains = trial
            return True
        for terms in watched:
            for name in terms:
                self._watching[name].pop()
        return False

    def choose(self, name: str, preferred: Iterable[Choices]) -> None:
        if not any(self.narrow(name, choice) for choice in preferred):
            raise DeadEndError

    def is_open(self, name: str) -> bool:
        return self.domains[name].bit_count() > 1

    def complete(self, order: Sequence[str], choose: Callable[[str], None]) -> None:
        """Chooses, first in `order` first, for each package that something needs. The rest are left out."""
        pending = list(order)
        while pending := [name for name in pending if self.is_open(name)]:
            needed = next((name for name in pending if not self.domains[name] & ABSENT), None)
            if needed is not None:
                choose(needed)
            elif not self.narrow_all(dict.fromkeys(pending, ABSENT)) and not self.narrow(pending[0], ABSENT):
                choose(pending[0])

    def _propagate(self, domains: dict[str, Choices], first: Sequence[Terms]) -> bool:
        changed: dict[str, None] = {}
        combinations = first
        while True:
            for terms in combinations:
                undecided = None
                for name, mask in terms.items():
                    overlap = domains[name] & mask
                    if not overlap:
                        break
                    if overlap != domains[name]:
                        if undecided is not None:
                            break
                        undecided = name
                else:
                    if undecided is None:
                        return False
                    domains[undecided] &= ~terms[undecided]
                    changed[undecided] = None
            if not changed:
                return True
            name = next(iter(changed))
            del changed[name]
            combinations = self._watching[name]


def solve(
    domains: Terms, incompatibilities: Sequence[Incompatibility], strategy: Callable[[Search], None]
) -> Terms | None:
    """The one choice for each package that the strategy ends with, or None if there is no solution.

    A run by propagation that gets to the end made the same choices as the exact one, and loads no SAT solver.
    """
    try:
        search = Search(domains, incompatibilities)
    except DeadEndError:
        return None
    try:
        strategy(search)
    except DeadEndError:
        from envdoctor.resolve.sat import SatSolver

        with SatSolver(domains) as sat:
            if not sat.commit([one.terms for one in incompatibilities]):
                return None
            search = Search(domains, incompatibilities, sat)
            strategy(search)
    return search.domains


def find_conflict(domains: Terms, incompatibilities: Sequence[Incompatibility]) -> list[Reason]:
    """Reasons that cannot all be met, though they can without any one of them. Earlier ones are preferred."""
    from envdoctor.resolve.sat import SatSolver

    grouped: dict[Reason, list[Terms]] = defaultdict(list)
    for one in incompatibilities:
        grouped[one.reason].append(one.terms)
    reasons = list(grouped)
    with SatSolver(domains) as sat:
        return [reasons[number] for number in sat.smallest_conflict(list(grouped.values()))]
