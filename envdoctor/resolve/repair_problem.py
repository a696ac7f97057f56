"""The limits on a new set of versions. The fixes of `check` and `triage`, and `pin`, all solve this one problem."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import ABSENT, ANY_CHOICE
from envdoctor.model.facts import Facts, Install, Job, Package, Requirement, Severity
from envdoctor.model.findings import Finding
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.resolve.candidates import CandidateSet, collect_extras, find_catalogs
from envdoctor.resolve.incompatibilities import admit_undeclared, compile_rules
from envdoctor.resolve.preferences import Preferences, Solution, find_smallest_repair
from envdoctor.resolve.problem import CODE, REQUIRES, Incompatibility, Terms, list_broken
from envdoctor.resolve.usage import FEATURE, compile_features, compile_usage

_NO_SETTINGS = Install()
_MAX_JOBS = 4


def choose_jobs(jobs: Sequence[Job], findings: Sequence[Finding] = ()) -> list[Job]:
    """A few launch commands stand for all: those that the findings point to, and then one of each kind."""
    places = [{job.origin, *(fact.origin for fact in job.values.values())} for job in jobs]
    blamed = [
        max(range(len(jobs)), key=lambda at: len(places[at].intersection(finding.locations)))
        for finding in findings
        if finding.severity != "note" and not all(each.isdisjoint(finding.locations) for each in places)
    ]
    kinds: dict[object, int] = {}
    for number, job in enumerate(jobs):
        facts = map(job.values.get, (Key.MODEL, Key.LAUNCH_METHOD, ScriptKey.PROGRAM))
        kinds.setdefault(tuple(fact and fact.value for fact in facts), number)
    unknown = [number for number, job in enumerate(jobs) if not job.values]
    order = dict.fromkeys([*unknown, *blamed, *kinds.values(), *range(len(jobs))])
    return [jobs[at] for at in list(order)[: _MAX_JOBS + len(unknown)]]


class RepairProblem:
    """The candidates, what no solution may break (`hard`), what the rules report (`faults`), and what the job uses."""

    def __init__(
        self,
        matrix: Matrix,
        platform: Platform,
        target: Facts,
        roots: Terms,
        *,
        movable: Iterable[Package],  # installed, and may change
        fixed: Mapping[str, Package],  # installed, and not for us to choose
        requirements: Iterable[Requirement],
        ignored: Collection[str],  # ids of rules
        torch_build: str,
        foreign: Mapping[str, Package] = {},  # requested, but not a release of the matrix
        pinned: Collection[str] = (),  # may take a yanked release or a pre-release
        settings: Install = _NO_SETTINGS,  # the installer's overrides, exclusions and dates
        reach: bool = True,  # whether packages other than the roots may be chosen
    ) -> None:
        # An installer would move a small package outside the matrix to suit the stack, so it limits nothing.
        following = {
            name: package._replace(needs=())
            for name, package in fixed.items()
            if name not in matrix.packages and not package.url and name not in matrix.policy["constraining"]
        }
        self.candidates = candidates = CandidateSet(
            matrix,
            platform,
            roots,
            fixed={**fixed, **following, **foreign},
            extras=collect_extras(requirements),
            unbound=following.keys() - foreign.keys() | {one.name for one in settings.overrides},
            torch_build=torch_build,
            reach=reach,
            find_catalog=find_catalogs(settings, matrix.catalog, platform),
        )
        if reach:
            admit_undeclared(candidates, target)
        installed = {one.name: candidates.choice(one) for one in movable if one.name in candidates.domains}
        self.present = dict.fromkeys(candidates.domains, ABSENT) | installed
        self.hard = [*candidates.list_unavailable(pinned, compiling=False, kept=installed)]
        self.hard += [*candidates.declared, *candidates.list_too_new(settings)]
        self.faults = compile_rules(candidates, target)
        self._ignored, self._code = ignored, target.code
        usage = [one for one in compile_usage(candidates, target) if one.reason.rule not in ignored]
        self.usage = [one for one in usage if one.reason.severity == "error"]
        self.faults += [one for one in usage if one.reason.severity != "error"]

    def tolerate_conflicts(self, blamed: Collection[str]) -> None:
        """Makes a warning of each declared range that the present stack breaks, unless it is about these packages.

        A later install step may replace what an earlier one needed, and the installer goes on.
        """
        hard = []
        for one in self.hard:
            terms, reason = one
            if (
                reason.rule == REQUIRES
                and reason.subjects[1] not in blamed
                and one.is_broken_by(self.present)
            ):
                if (owner := reason.subjects[0]) in terms:
                    warning = reason._replace(rule="declared-conflict", severity="warning")
                    self.faults.append(Incompatibility(terms, warning))
                    terms = {**terms, owner: terms[owner] & ~self.present[owner]}
            if all(terms.values()):
                hard.append(Incompatibility(terms, reason))
        self.hard = hard

    def select_faults(self, *severities: Severity) -> list[Incompatibility]:
        """The faults of these severities, apart from those that the user ignores."""
        reported = (one for one in self.faults if one.reason.rule not in self._ignored)
        return [one for one in reported if one.reason.severity in severities]

    def list_usage_goals(self, *, by_file: bool) -> list[list[Terms]]:
        """One goal for each thing that the job uses. What works now comes first.

        With `by_file`, the broken uses of a file are one goal. If it must be edited anyway, no version moves for it.
        """
        broken = {one.reason for one in list_broken(self.usage, self.present)}
        groups: dict[object, list[Terms]] = {}
        for terms, reason in sorted(self.usage, key=lambda one: one.reason in broken):
            groups.setdefault((by_file and reason in broken and reason.path) or reason, []).append(terms)
        return list(groups.values())

    @functools.cached_property
    def features(self) -> list[Incompatibility]:
        """They need the API index, so they are read only when a framework moves."""
        return list(compile_features(self.candidates, self._code, self.present))

    def _list_lost(self, chosen: Terms) -> list[Incompatibility]:
        top = self.candidates.domains.keys() & self.candidates.matrix.policy["top"]
        has_moved = any(self.present[name] not in (ABSENT, chosen[name]) for name in top)
        return list_broken(self.features, chosen) if has_moved else []

    def list_lost_features(self, chosen: Terms) -> list[Finding]:
        lost = dict.fromkeys(one.reason for one in self._list_lost(chosen))
        return [Finding(FEATURE, "warning", "crash", reason.subjects, reason.text) for reason in lost]

    def list_new_warnings(self, stated: Collection[str], *, is_complete: bool) -> list[Incompatibility]:
        """The warnings of a crash, hang or wrong result that the present stack does not have.

        Code that may never run counts only for `stated` versions, since nobody has tried it with the others.
        Unless the stack `is_complete`, a package that it lacks may be at any release.
        """
        warnings = [one for one in self.select_faults("warning") if one.reason.effect != "slowdown"]
        warnings = [one for one in warnings if one.reason.rule != CODE or one.reason.subjects[0] in stated]
        present = {
            name: ANY_CHOICE if choice == ABSENT and not is_complete else choice
            for name, choice in self.present.items()
        }
        known = {one.reason for one in list_broken(warnings, present)}
        return [one for one in warnings if one.reason not in known]

    def solve(
        self, also_hard: Sequence[Incompatibility], preferences: Preferences, culprits: Sequence[str]
    ) -> Solution | None:
        """The smallest change. `culprits` are the packages that are most likely to have to move."""
        hard = [*self.hard, *also_hard]
        solution = find_smallest_repair(self.candidates, hard, preferences, culprits)
        if solution and self._list_lost(solution.chosen):
            goals = [*preferences.goals, *([one.terms] for one in self.features)]
            return find_smallest_repair(self.candidates, hard, preferences._replace(goals=goals), culprits)
        return solution
