"""Picks one of the stacks that work: the nearest to the present one, or recent releases of one period."""

import datetime
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Catalog
from envdoctor.knowledge.masks import (
    ABSENT,
    ALL_RELEASES,
    NO_CHOICE,
    Choices,
    Releases,
    choices_of,
    position_of,
    split,
    union,
)
from envdoctor.model.facts import Requirement
from envdoctor.model.findings import EFFECTS
from envdoctor.resolve.candidates import CandidateSet
from envdoctor.resolve.problem import CODE, REQUIRES, Incompatibility, Terms, list_broken
from envdoctor.resolve.solver import Search, solve

_FURTHEST_BACK_DAYS = 365
_SETTLING_DAYS = 14  # after a release, for other packages to publish their fixes
_WIDE_WINDOWS = (180, 365, 730, 1460)  # days
_NARROW_WINDOWS = (30, 60, 120)
_DAYS_FOR_A_CHANGE, _DAYS_FOR_AN_OLDER_SERIES, _CHEAP_DAYS = 30, 60, 150  # what a repair costs


class Preferences(NamedTuple):
    """What the solver tries to keep, the most important first. It gives up any of them that it must."""

    requested: Collection[str]
    goals: Sequence[Sequence[Terms]] = ()  # groups of combinations to avoid
    forward: bool = False  # no current package goes back
    new_warnings: Sequence[Incompatibility] = ()  # those that the present stack does not have
    limits: Sequence[Sequence[Terms]] = ()  # more groups to avoid, such as leaving a range
    current: Terms = {}  # releases to keep, or else to stay near
    later_goals: Sequence[Sequence[Terms]] = ()  # groups that are no reason to leave a current release
    incidental: Terms = {}  # releases to keep, or else to choose again
    warnings: Sequence[Incompatibility] = ()
    notes: Sequence[Incompatibility] = ()  # enough to skip a recommended release
    moves_first: str = ""  # the current package to keep last
    newest: bool = False  # of today, and not of the requested releases' time
    last_change: str = ""  # the date after which the job's code was not changed


class Solution(NamedTuple):
    chosen: Terms
    cutoff_date: str  # the date at which the stack was current


def shift_date(date: str, days: int) -> str:
    return (datetime.date.fromisoformat(date) + datetime.timedelta(days)).isoformat()


def find_much_older(catalog: Catalog, date: str) -> Releases:
    """The releases that are too old to replace one of this date."""
    return catalog.until(shift_date(date, -_FURTHEST_BACK_DAYS))


def find_next_minor_date(catalog: Catalog, position: int) -> str | None:
    """The date of the next minor release."""
    series = versions.series(catalog.versions[position])
    later = range(position + 1, len(catalog.versions))
    return next((catalog.dates[at] for at in later if versions.series(catalog.versions[at]) > series), None)


def group_by_rule(incompatibilities: Sequence[Incompatibility]) -> list[list[Terms]]:
    """One group for each rule and its subjects, or each use in the code. Ranges come first, then the worst effects."""
    groups: dict[tuple[bool, int, str, tuple[str, ...]], list[Terms]] = {}
    for terms, reason in incompatibilities:
        key = (
            reason.rule not in (REQUIRES, "outside-supported-range"),
            EFFECTS.index(reason.effect),
            reason.rule,
            (*reason.subjects, reason.text * (reason.rule == CODE)),
        )
        groups.setdefault(key, []).append(terms)
    return [groups[key] for key in sorted(groups)]


def list_named_versions(candidates: CandidateSet, ranges: Sequence[Requirement]) -> list[list[Terms]]:
    """Goals that keep the release which a range such as `<=0.6.3` names. Its author most likely tested that one."""
    bounds = ((one.name, re.search(r"<=\s*([\w.]+)", one.specifier)) for one in ranges)
    return [
        [{name: ~choices_of(candidates.catalogs[name].matching(f"=={bound[1]}"))}]
        for name, bound in bounds
        if bound
    ]


def find_best(
    candidates: CandidateSet, hard: Sequence[Incompatibility], preferences: Preferences
) -> Solution | None:
    strategy = _Strategy(candidates, preferences)
    chosen = solve(candidates.domains, hard, strategy.run)
    return None if chosen is None else Solution(chosen, strategy.cutoff_date)


def find_smallest_repair(
    candidates: CandidateSet,
    hard: Sequence[Incompatibility],
    preferences: Preferences,
    culprits: Sequence[str],
) -> Solution | None:
    """Keeps the top of the stack and, if that is costly, tries moving each culprit or framework instead."""
    policy, current = candidates.matrix.policy, preferences.current
    top = [name for name in policy["top"] if name in current]

    def cost(solution: Solution) -> tuple[int, int, bool, int]:
        """Packages dropped, warnings added, whether packages move in both directions, and then days moved."""
        chosen = solution.chosen
        moved = [
            name
            for name in policy["stack"]
            if name in current and chosen[name] not in (current[name], ABSENT)
        ]
        days = sum(
            (_DAYS_FOR_A_CHANGE + _measure_distance(candidates, name, current[name], chosen[name]))
            * (3 if name in top else 1)
            for name in moved
        )
        return (
            sum(chosen[name] == ABSENT for name in current),
            len({one.reason.rule for one in list_broken(preferences.new_warnings, chosen)}),
            len({chosen[name] > current[name] for name in moved if name in policy["main_packages"]}) > 1,
            days,
        )

    solution = find_best(candidates, hard, preferences)
    if solution and cost(solution)[2] and not preferences.forward:
        solution = min(
            solution, find_best(candidates, hard, preferences._replace(forward=True)) or solution, key=cost
        )
    for name in dict.fromkeys([*culprits, *top]):
        if solution is None or cost(solution) <= (0, 0, False, _CHEAP_DAYS):
            break
        if solution.chosen.get(name) == current.get(name, NO_CHOICE):
            other = find_best(candidates, hard, preferences._replace(moves_first=name))
            solution = min(solution, other or solution, key=cost)
    return solution


def _measure_distance(candidates: CandidateSet, name: str, was: Choices, choice: Choices) -> int:
    """In days. Going back to an older minor release counts extra, as it loses features that the user may need."""
    first, second = (datetime.date.fromisoformat(candidates.date(name, one)) for one in (was, choice))
    days, listed = (second - first).days, candidates.catalogs[name].versions
    is_older_series = versions.series(listed[position_of(choice)]) < versions.series(listed[position_of(was)])
    far_back = max(-days - _NARROW_WINDOWS[1], 0) * (name in candidates.matrix.policy["top"])
    return abs(days) + 3 * far_back + _DAYS_FOR_AN_OLDER_SERIES * is_older_series


def _infer_upper_bounds(
    candidates: CandidateSet, owner: str, others: Collection[str]
) -> Iterator[list[Terms]]:
    """For each dependency: old releases of the owner, paired with releases that its later ones exclude."""
    catalog, by_dependency = candidates.catalogs[owner], defaultdict(list)
    for row in catalog.requirements:
        if row.admitted and row.name != owner and row.name in others:
            if row.for_extra in candidates.extras_read[owner]:
                by_dependency[row.name, row.for_extra].append((row.specifier, row.declared_by, row.admitted))
    for (name, _), rows in by_dependency.items():
        unbounded = union(
            releases for specifier, releases, _ in rows if "<" not in specifier and "==" not in specifier
        )
        group: list[Terms] = []
        for specifier, releases, admitted in rows:
            first = (releases & -releases).bit_length() - 1
            if "<" in specifier and (older := unbounded & Releases((1 << first) - 1)):
                unreleased = ~candidates.catalogs[name].until(catalog.dates[first])
                too_new = unreleased & Releases(-1 << admitted.bit_length())
                group.append({owner: choices_of(older), name: choices_of(too_new)})
        yield group


class _Strategy:
    """Applies the preferences one after another. Each is skipped if it would leave no solution."""

    def __init__(self, candidates: CandidateSet, preferences: Preferences) -> None:
        self._candidates, self._preferences = candidates, preferences
        matrix = candidates.matrix
        self._stack = [name for name in matrix.policy["stack"] if name in candidates.domains]
        self._main_packages = matrix.policy["main_packages"]
        self._new = candidates.domains.keys() - {*preferences.current, *preferences.incidental}
        self._warnings = group_by_rule(preferences.warnings)
        self._recommended = matrix.section("recommended")
        self._today = self.cutoff_date = matrix.date

    def run(self, search: Search) -> None:
        for group in self._preferences.goals:
            search.forbid(group)
        self._avoid_new_warnings(search)
        for group in self._preferences.limits:
            search.forbid(group)
        self._keep_current(search)
        for group in self._preferences.later_goals:
            search.forbid(group)
        self.cutoff_date = self._today if self._preferences.newest else self._find_cutoff_date(search)
        best_dates = self._avoid_old_releases(search)
        for group in self._warnings:
            search.forbid(group)
        self._keep_close_in_time(search, best_dates)
        for name in sorted(self._new.difference(self._main_packages)):
            for group in _infer_upper_bounds(self._candidates, name, self._new):
                search.forbid(group)
        order = [*self._stack, *sorted(self._candidates.domains.keys() - set(self._stack))]
        search.complete(order, lambda name: self._choose(search, name))

    def _avoid_new_warnings(self, search: Search) -> None:
        dates = {
            name: self._candidates.date(name, choice) for name, choice in self._preferences.current.items()
        }
        frameworks = [dates[name] for name in self._candidates.matrix.policy["top"] if name in dates]
        for name, choice in self._preferences.current.items():
            if self._preferences.forward and name in self._stack:
                search.narrow(name, ~Choices(choice - 1) | ABSENT)
            # Old releases declare so little that going back years fits everything, but it repairs nothing.
            search.narrow_all(self._window({name: min([dates[name], *frameworks])}, _WIDE_WINDOWS[1]))
        for group in group_by_rule(self._preferences.new_warnings):
            search.forbid(group)

    def _keep_current(self, search: Search) -> None:
        current, moves_first = self._preferences.current, self._preferences.moves_first
        date, near = self._candidates.date, _NARROW_WINDOWS[0]
        for name, choice in current.items():
            if name != moves_first:
                search.narrow(name, choice)
        if moves_first:
            search.narrow(moves_first, current[moves_first])
        # What must move anyway does not stop at a release that still crashes.
        for group in self._warnings if any(map(search.is_open, current)) else ():
            search.forbid([terms for terms in group if terms.keys() <= current.keys()])
        for name in filter(search.is_open, current):
            # What must move goes to the nearest such release, or a little further if that avoids another warning.
            nearest = self._sort_by_distance(name, search.domains[name])
            search.narrow_to_first(self._window({name: date(name, one)}, near, near) for one in nearest)

    def _find_cutoff_date(self, search: Search) -> str:
        """The day when the first requested main package was superseded, but after each one's oldest choice."""
        ends, starts = [self._preferences.last_change or self._today], []
        for name in self._preferences.requested:
            had = None if self._preferences.forward else self._preferences.current.get(name)
            choices = had or search.domains.get(name, NO_CHOICE) & ~ABSENT
            if choices and name in self._stack:
                starts.append(shift_date(self._candidates.date(name, min(split(choices))), _SETTLING_DAYS))
                if name in self._main_packages:
                    ends.append(
                        find_next_minor_date(self._candidates.catalogs[name], position_of(choices))
                        or self._today
                    )
        return min(max([min(ends), *starts]), self._today)

    def _avoid_old_releases(self, search: Search) -> dict[str, str]:
        """Returns the date of the best open release of each requested package that is new to the stack."""
        dates = {
            name: self._candidates.date(name, self._sort_by_cutoff(name, search.domains[name])[0])
            for name in self._stack
            if name not in self._preferences.current and search.is_open(name)
        }
        requested = {
            name: date
            for name, date in dates.items()
            if name in self._preferences.requested and name in self._new
        }
        # All at once, so that one package does not go back by years to let another be the newest.
        search.narrow_to_first(self._window(requested, days) for days in _WIDE_WINDOWS)
        for name, date in dates.items():
            if name in self._main_packages:
                search.narrow_all(self._window({name: date}, _WIDE_WINDOWS[1]))
        return requested

    def _keep_close_in_time(self, search: Search, dates: Mapping[str, str]) -> None:
        """A package for which another one recommends a release is left free, so that it can take that release."""
        requested = self._preferences.requested
        tested = {
            other for owner, _, others in self._recommended if owner in requested for other, _ in others
        }
        untested = {name: date for name, date in dates.items() if name not in tested}
        search.narrow_to_first(self._window(untested, days, 2 * days) for days in _NARROW_WINDOWS)

    def _window(self, dates: Mapping[str, str], before: int, after: int | None = None) -> Terms:
        """For each package, the choices released within so many days of its date."""
        windows = {}
        for name, date in dates.items():
            until = self._candidates.catalogs[name].until
            not_later = ALL_RELEASES if after is None else until(shift_date(date, after))
            windows[name] = choices_of(not_later & ~until(shift_date(date, -before))) | ABSENT
        return windows

    def _sort_by_cutoff(self, name: str, domain: Choices) -> list[Choices]:
        """The releases up to the cutoff date, newest first, and then the later ones, oldest first."""
        earlier = choices_of(self._candidates.catalogs[name].until(self.cutoff_date))
        return [*split(domain & earlier), *sorted(split(domain & ~earlier & ~ABSENT))]

    def _sort_by_distance(self, name: str, domain: Choices) -> list[Choices]:
        current = self._preferences.current[name]
        return sorted(
            split(domain & ~ABSENT), key=lambda one: _measure_distance(self._candidates, name, current, one)
        )

    def _choose(self, search: Search, name: str) -> None:
        if name in self._preferences.current:
            search.choose(name, self._sort_by_distance(name, search.domains[name]))
        elif not search.narrow(name, self._preferences.incidental.get(name, NO_CHOICE)):
            search.narrow(name, self._find_recommended(name, search.domains))
            search.choose(name, self._sort_by_cutoff(name, search.domains[name]))

    def _find_recommended(self, name: str, domains: Terms) -> Choices:
        """The releases that the makers of the packages chosen so far test them with."""
        choices = NO_CHOICE
        for owner, releases, others in self._recommended:
            if owner in domains and not domains[owner] & ~choices_of(releases):
                choices |= union(choices_of(mask) for other, mask in others if other == name)
        for terms, _ in self._preferences.notes if choices else ():
            if name in terms and all(
                other == name or not domains[other] & ~mask for other, mask in terms.items()
            ):
                choices &= ~terms[name]
        return choices
