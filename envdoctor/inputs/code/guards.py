"""The conditions under which a statement runs. They are worked out only for statements that use a package."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from envdoctor.analysis.api.version_sets import ALWAYS, VersionSet, intersect
from envdoctor.model.code import CERTAINTIES, Certainty

MAX_CONDITIONS = 16
VERSION_TEST = re.compile(
    r"(?i)version|hasattr|signature|argspec|dataclass_fields|\bfields\b|is_\w*(greater|less|least)"
    r"|is_(torch_)?(npu|xpu|hpu|mps)"  # as unlikely as another version
)


class Guard(NamedTuple):
    conditions: Sequence[VersionSet] = (ALWAYS,)  # the statement runs when any of them holds
    certainty: Certainty = "always"


class Branch:
    """A place in the code, as the list of guards that lead to it."""

    def __init__(
        self,
        find_guard: Callable[[], Guard] = Guard,
        caught: tuple[ast.expr | None, ...] = (),
        outer: Branch | None = None,
    ) -> None:
        self._outer = outer  # the branch that it was made from
        self._find_guard = find_guard
        self.caught = caught  # the exception classes of the handlers around it

    @functools.cached_property
    def guard(self) -> Guard:
        return self._find_guard()

    def narrow(self, find_guard: Callable[[], Guard]) -> Branch:
        return Branch(
            lambda: combine(self.guard, find_guard()) if self.guard.conditions else self.guard,
            self.caught,
            self,
        )

    def within(self, other: Branch) -> Branch:
        if other is TOP or other.leads_to(self):
            return self
        return other if self is TOP and not other.caught else self.narrow(lambda: other.guard)

    def catching(self, caught: tuple[ast.expr | None, ...]) -> Branch:
        return Branch(lambda: self.guard, caught, self)

    def leads_to(self, other: Branch) -> bool:
        """Whether the code gets to the other place only through this one."""
        place: Branch | None = other
        while place and place is not self:
            place = place._outer
        return place is self


TOP = Branch()
NEVER, CONDITIONAL, GUARDED = Guard(()), Guard(certainty="conditional"), Guard(certainty="guarded")


@functools.cache
def least_certain(*certainties: Certainty) -> Certainty:
    return max(certainties, key=CERTAINTIES.index)


def combine(first: Guard, second: Guard) -> Guard:
    conditions = list(dict.fromkeys(intersect(first.conditions, second.conditions)))
    if len(conditions) > MAX_CONDITIONS:
        return first._replace(certainty="guarded")
    return Guard(conditions, least_certain(first.certainty, second.certainty))


def join(guards: Sequence[Guard]) -> Guard:
    """The guard of a place that any of these lead to. Only the most certain ways count."""
    possible = [guard for guard in guards if guard.conditions]
    certainty: Certainty = min(
        (guard.certainty for guard in possible), key=CERTAINTIES.index, default="always"
    )
    conditions = [each for guard in possible if guard.certainty == certainty for each in guard.conditions]
    return Guard([ALWAYS] if ALWAYS in conditions else list(dict.fromkeys(conditions)), certainty)
