"""Finds version changes that fix a finding and do not cause another known error."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from envdoctor.knowledge.catalog import Catalog
from envdoctor.knowledge.indexes import TORCH_COMPANIONS
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import ABSENT, ANY_CHOICE, Choices, choices_of, position_of
from envdoctor.knowledge.rule import list_missing_packages
from envdoctor.knowledge.versions import local
from envdoctor.model.facts import NCCL_WHEELS, Facts, Install, Package, Requirement
from envdoctor.model.findings import Finding
from envdoctor.resolve.candidates import CandidateSet, is_release, pinned_version
from envdoctor.resolve.install_step import choose_as_installer
from envdoctor.resolve.predict import predict_install
from envdoctor.resolve.preferences import (
    Preferences,
    find_best,
    find_much_older,
    group_by_rule,
    list_named_versions,
    shift_date,
)
from envdoctor.resolve.problem import CODE, Incompatibility, Reason, Terms, list_broken, rule_out
from envdoctor.resolve.repair_problem import RepairProblem, choose_jobs
from envdoctor.rules.builds import find_torch_index_build
from envdoctor.rules.context import build_stack_context
from envdoctor.rules.engine import fill_job_defaults
from envdoctor.rules.import_ranges import list_needed_ranges
from envdoctor.rules.infer import infer_facts, is_cuda_library, platform_of

TORCH_INDEX = "https://download.pytorch.org/whl"
_SMALL_UPGRADE_DAYS = 120  # how far a package moves to fix only a warning
_UNMET_RANGES = ("unsatisfiable", "declared-conflict", "built-for-other-torch")


def add_fixes(
    findings: Sequence[Finding], facts: Facts, matrix: Matrix, ignored: Collection[str] = ()
) -> tuple[Finding, ...]:
    """Gives the pins of one repair to the findings that it fixes. Unlike a plan's, they are not checked again."""
    repair = Fixer(findings, facts, matrix, ignored).repair()
    pins = tuple(pin.spelled for pin in repair.pins.values())
    return tuple(finding._replace(pins=pins if finding in repair.fixed else ()) for finding in findings)


def choose_install(installs: Sequence[Install], matrix: Matrix) -> int:
    """The step that gets new pins: the last one that brings the top of the stack with its dependencies."""

    def rank(number: int) -> tuple[bool, bool, float, int]:
        install = installs[number]
        depth = min((matrix.depth(one.name) for one in install.requirements if not one.url), default=math.inf)
        return not install.uninstall, not install.no_deps, -depth, number

    return max(range(len(installs)), key=rank)


def _is_about(one: Incompatibility, finding: Finding) -> bool:
    def named(subjects: Sequence[str]) -> set[str]:
        return {"nccl" if name in NCCL_WHEELS else name for name in subjects}

    rule = CODE if finding.rule.startswith("code-") else finding.rule
    return one.reason.rule == rule and named(one.reason.subjects) <= named(finding.subjects)


class Repair(NamedTuple):
    pins: Mapping[str, Requirement] = {}  # by the name as written; a pin without a name removes its line
    versions: Mapping[
        str, str
    ] = {}  # of every package that changes, also without a pin; empty if it goes away
    fixed: Sequence[Finding] = ()
    lost: Sequence[Finding] = ()  # features of the present stack that no repair keeps


def list_absent_helpers(finding: Finding, matrix: Matrix) -> Sequence[str]:
    """The packages whose absence is the fault, apart from those that the solver adds itself."""
    if finding.rule == "code-not-installed":
        return finding.subjects
    missing = list_missing_packages(matrix.rules[finding.rule]) if finding.severity != "note" else []
    return [name for name in missing if name in finding.subjects and name not in matrix.packages]


class Fixer:
    """Finds version changes for the findings of one stack."""

    def __init__(
        self, findings: Sequence[Finding], facts: Facts, matrix: Matrix, ignored: Collection[str]
    ) -> None:
        self._findings, self._matrix, self._ignored = findings, matrix, ignored
        facts = infer_facts(facts, matrix)
        self._facts, self._all_jobs = facts._replace(jobs=()), facts.jobs
        self.include_jobs(findings, facts.packages)
        releases = [
            one for name, one in facts.packages.items() if name == one.name and is_release(one, matrix)
        ]
        self._movable = {one.name: one for one in sorted(releases, key=lambda one: matrix.depth(one.name))}
        self._platform = platform_of(facts, min(matrix.policy["pythons"], key=self._count_missing_wheels))
        self._problem_for_one = functools.cache(
            lambda name: self._build_problem(self._facts, {name: ANY_CHOICE}, reach=False)
        )

    def include_jobs(self, findings: Sequence[Finding], packages: Mapping[str, Package]) -> bool:
        """Adds the launch commands of these findings, with these versions' defaults. Returns whether any is new."""
        if not self._all_jobs:
            return False
        facts = self._facts._replace(packages=packages, jobs=tuple(choose_jobs(self._all_jobs, findings)))
        jobs = fill_job_defaults(build_stack_context(facts, self._matrix), self._matrix)
        new = tuple(job for job in jobs if job not in self._facts.jobs)
        self._facts = self._facts._replace(jobs=self._facts.jobs + new)
        return bool(new)

    def _count_missing_wheels(self, python: str) -> int:
        platform = platform_of(self._facts, python)
        names = self._movable.keys() & self._matrix.policy["stack"]
        catalogs = filter(None, map(self._matrix.catalog, names))
        installed = ((one, one.nearest(self._movable[one.name].version or "")) for one in catalogs)
        return sum(not catalog.installable(platform) >> position & 1 for catalog, position in installed)

    def find_single_move(self, finding: Finding) -> tuple[str, ...]:
        """A pin of one package that fixes a warning, if that is enough."""
        if finding.severity != "warning" or self._movable.keys().isdisjoint(finding.subjects):
            return ()
        needed = list_missing_packages(self._matrix.rules[finding.rule])
        if missing := [name for name in needed if name not in self._facts.packages]:
            names = [name for name in missing if name in self._matrix.packages]
        else:
            lowest_first = sorted(finding.subjects, key=lambda name: -self._matrix.depth(name))
            names = [name for name in lowest_first if name in self._movable]
        return next(filter(None, (self._move_one(finding, name) for name in names)), ())

    def _build_problem(self, target: Facts, roots: Terms, *, reach: bool) -> RepairProblem:
        moving = self._movable.keys() if reach else roots.keys()
        staying = ((name, one) for name, one in target.packages.items() if one.name not in moving)
        step = target.installs[choose_install(target.installs, self._matrix)] if target.installs else None
        torch = self._movable.get("torch")
        torch_version = torch.version or "" if torch and "torch" in moving else ""
        return RepairProblem(
            self._matrix,
            self._platform,
            target,
            roots,
            movable=self._movable.values(),
            fixed={name: one for name, one in staying if one.basis != "implied"},
            requirements=self._facts.requirements,
            ignored=self._ignored,
            torch_build=find_torch_index_build(torch_version, self._platform.arch, self._matrix),
            settings=Install() if not step or step.no_deps else step,
            reach=reach,
        )

    def _move_one(self, finding: Finding, name: str) -> tuple[str, ...]:
        """A release of this package that fixes a warning, while all the others stay."""
        problem = self._problem_for_one(name)
        candidates, present = problem.candidates, problem.present
        faults = problem.select_faults("error", "warning")
        own = [one for one in (*faults, *problem.usage) if _is_about(one, finding)]
        if finding.rule not in _UNMET_RANGES and not list_broken(own, present):
            return ()
        tolerated = {one.reason.rule for one in list_broken(problem.select_faults("warning"), present)}
        others = [one for one in faults if one.reason.severity == "error" or one.reason.rule not in tolerated]
        others += [one for one in problem.usage if not one.is_broken_by(present)]
        others += problem.features
        preferences = Preferences((name,), current={} if present[name] == ABSENT else present)
        for excluded in _list_exclusions(candidates.catalogs[name], present[name]):
            hard = [*problem.hard, *own, *others, rule_out(name, excluded)]
            if solution := find_best(candidates, hard, preferences):
                return (f"{name}=={candidates.version(name, solution.chosen[name])}",)
        return ()

    def repair(self, *, strict: bool = False) -> Repair:
        """One set of pins for all the errors, and for the warnings that need no stated version to move.

        With `strict`, stated versions move for warnings too.
        """
        stated = {name for name, one in self._movable.items() if one.basis == "stated"}
        urgent = self._select_findings(("error", "warning") if strict else ("error",), self._movable.keys())
        if not (urgent or self._select_findings(("warning",), self._movable.keys() - stated)):
            return Repair()
        required = list(dict.fromkeys([*self._list_required(), *self._list_brought(urgent)]))
        roots = dict.fromkeys(self._movable, ANY_CHOICE) | dict.fromkeys(required, ~ABSENT)
        problem = self._build_problem(self._assume_complete(), roots, reach=True)
        if self._facts.installs[1:] and all(each.rule != "unsatisfiable" for each in self._findings):
            unmet = (each for each in urgent if each.rule in _UNMET_RANGES)
            problem.tolerate_conflicts({name for each in unmet for name in each.subjects})
        faults = [*problem.select_faults("error", "warning"), *problem.usage]
        before = list_broken(faults, problem.present)
        # An error that the stack has now may be impossible to fix. A new error is never allowed.
        known = {one.reason for one in before}
        hard = [one for one in problem.select_faults("error") if one.reason not in known]
        preferences = self._build_preferences(problem, required, known, strict)
        if not urgent:
            hard += [rule_out(name, ~problem.present[name]) for name in stated]
        culprits = list(dict.fromkeys(name for finding in urgent for name in finding.subjects))
        if (solution := problem.solve(hard, preferences, culprits)) is None:
            return Repair()
        chosen, after = solution.chosen, list_broken(faults, solution.chosen)
        avoided = [one for one in faults if not one.is_broken_by(chosen)]
        changed = {name: choice for name, choice in chosen.items() if choice != problem.present[name]}
        return Repair(
            _PinWriter(problem, chosen, self._facts, list(preferences.current)).write(culprits, avoided),
            dict.fromkeys(changed, "") | problem.candidates.chosen_versions(changed),
            [finding for finding in self._findings if _is_fixed(finding, before, after)],
            problem.list_lost_features(chosen),
        )

    def repair_lines(self) -> Repair:
        """Corrections of the lines that name no package or build of the index."""
        refused = {name for each in self._findings if each.rule == "unsatisfiable" for name in each.subjects}
        if not refused:
            return Repair()
        from envdoctor.resolve.corrections import list_safe_corrections

        lines = [one for one in self._facts.requirements if one.name in refused]
        found = list_safe_corrections(lines, self._platform.arch, self._matrix)
        return Repair({each.old.name: each.new or Requirement("") for each in found if each.old})

    def repair_neighbours(self) -> Repair:
        """New pins for withdrawn releases and for packages outside the matrix, if they stop the install."""
        if all(finding.rule != "unsatisfiable" for finding in self._findings):
            return Repair()
        from envdoctor.resolve.neighbours import list_neighbour_pins

        pins = list_neighbour_pins(self._findings, self._facts, self._platform, self._matrix)
        return Repair({pin.name: pin for pin in pins})

    def repair_imports(self) -> Repair:
        """Lines for the packages that the code imports and the install lacks, or has in a release without the name."""
        absent = [name for each in self._findings for name in list_absent_helpers(each, self._matrix)]
        outdated = {
            name for each in self._findings if each.rule == "code-needs-release" for name in each.subjects
        }
        if not (self._facts.installs and (absent or outdated)):
            return Repair()
        ranges = [one for one in list_needed_ranges(self._facts.code) if one.name in outdated]
        return Repair({one.name: one for one in (*map(Requirement, absent), *ranges)})

    def _assume_complete(self) -> Facts:
        """A repair chooses every package of the matrix, so one that it leaves out is absent."""
        return (
            self._facts
            if self._facts.completeness == "all"
            else self._facts._replace(completeness="predicted")
        )

    def _select_findings(self, severities: Collection[str], names: Set[str]) -> list[Finding]:
        return [
            each
            for each in self._findings
            if each.severity in severities and not names.isdisjoint(each.subjects)
        ]

    def _list_required(self) -> list[str]:
        """The packages that a repair may not remove: those that the user asked for or has."""
        excluded = {name for install in self._facts.installs for name in install.excluded}
        requested = dict.fromkeys(one.name for one in self._facts.requirements if one.name not in excluded)
        follows_torch = {name for name in self._movable if is_cuda_library(name) and "torch" in self._movable}
        stated = {name for name, one in self._movable.items() if one.basis == "stated"} - follows_torch
        missing = [
            name for name in requested if name in self._matrix.packages and name not in self._facts.packages
        ]
        return [name for name in self._movable if name in requested or name in stated] + missing

    def _list_brought(self, findings: Sequence[Finding]) -> list[str]:
        """The packages that stay whatever moves, because one outside the matrix or an earlier step brings them."""
        if not self._facts.installs:
            return []
        needed = {need.name for one in self._movable.values() for need in one.needs or ()}
        brought = [name for name in self._movable if name not in needed and not is_cuda_library(name)]
        # What an earlier step left behind need not fit the later ones, so it counts only if it has a fault.
        blamed = {name for finding in findings for name in finding.subjects}
        return [name for name in brought if name in blamed or not self._facts.installs[1:]]

    def _list_index_companions(self) -> list[str]:
        """Those from a PyTorch index whose torch a later step replaced. That index has none for the new torch."""
        torch = self._movable.get("torch")
        if not (torch and torch.basis != "stated" and self._facts.installs[1:]):
            return []
        broken = (each.subjects for each in self._findings if each.rule == "built-for-other-torch")
        names = (name for subjects in broken for name in subjects if name in TORCH_COMPANIONS)
        return [name for name in names if name in self._movable and local(self._movable[name].version or "")]

    def _build_preferences(
        self, problem: RepairProblem, required: list[str], known: Collection[Reason], strict: bool
    ) -> Preferences:
        stated = {name: problem.present[name] for name, one in self._movable.items() if one.basis == "stated"}
        asked = (one for one in self._facts.requirements if one.name in required)
        # A pin that a later step replaced still says what the user wants.
        ranges = [one for one in asked if not (pinned_version(one) and one.name in stated)]
        errors, warnings = problem.select_faults("error"), problem.select_faults("warning")
        return Preferences(
            required,
            goals=[
                *group_by_rule([one for one in errors if one.reason in known]),
                *problem.list_usage_goals(by_file=True),
            ],
            new_warnings=problem.list_new_warnings(stated, is_complete=True),
            limits=[
                *group_by_rule(warnings if strict else ()),
                *([problem.candidates.request(one).terms] for one in ranges),
                *list_named_versions(problem.candidates, ranges),
                *([{name: ~problem.present[name]}] for name in self._list_index_companions()),
            ],
            current=stated,
            later_goals=problem.list_usage_goals(by_file=False),
            incidental={name: problem.present[name] for name in self._movable if name not in stated},
            warnings=warnings,
        )


def _is_fixed(finding: Finding, before: list[Incompatibility], after: list[Incompatibility]) -> bool:
    was_broken, is_broken = (any(_is_about(one, finding) for one in broken) for broken in (before, after))
    return finding.rule in _UNMET_RANGES or (was_broken and not is_broken)


def _list_exclusions(catalog: Catalog, present: Choices) -> Iterator[Choices]:
    """What to rule out on each try: first all but a small upgrade, and then only releases that are much older."""
    if present == ABSENT:
        yield ABSENT
        return
    released, not_newer = catalog.dates[position_of(present)], Choices(2 * present - 1)
    yield not_newer | ~choices_of(catalog.until(shift_date(released, _SMALL_UPGRADE_DAYS)))
    long_ago = choices_of(find_much_older(catalog, released))
    # torch cannot load under CUDA libraries older than its own.
    yield not_newer if is_cuda_library(catalog.name) else ABSENT | present | long_ago


class _PinWriter(NamedTuple):
    """Turns a solution into the few pins that lead an installer to it."""

    problem: RepairProblem
    chosen: Terms
    facts: Facts
    stated: list[str]

    def write(self, culprits: list[str], avoided: list[Incompatibility]) -> dict[str, Requirement]:
        present, chosen = self.problem.present, self.chosen
        # Without a pin on a culprit, an installer would download gigabytes of wheels while it backtracks.
        moved = {name for name in present if chosen[name] not in (present[name], ABSENT)}
        names = [name for name in dict.fromkeys([*self.stated, *culprits]) if name in moved]
        if (
            self.facts.requirements or self.facts.completeness != "partial"
        ):  # what a report leaves out may be fine
            while name := self._find_next_pin(names, avoided):
                names.append(name)
        return self._make_pins(names)

    def _find_next_pin(self, names: list[str], avoided: list[Incompatibility]) -> str | None:
        """A package that an installer, given only these pins, would put at a release with a fault."""
        got = self._predict(names)
        blamed = [name for one in list_broken(avoided, got) for name in one.terms]
        for name in blamed:
            if got[name] == self.chosen[name] or name in names or name in self.facts.omitted:
                continue
            if self.chosen[name] != ABSENT:
                return name
            # No pin can keep a package out, so look at the packages that require it.
            unmet = list_broken(self.problem.candidates.declared, {**got, name: ABSENT})
            blamed += [other for one in unmet for other in one.terms if other not in blamed]
        return None

    def _predict(self, names: list[str]) -> Terms:
        candidates, present = self.problem.candidates, self.problem.present
        if self.facts.requirements:
            return _predict_fresh_install(self.facts, self._make_pins(names), candidates)
        pins = self._make_pins([name for name in (*names, *self.stated) if self.chosen[name] != ABSENT])
        hard = [*map(candidates.request, pins.values()), *self.problem.hard]
        return choose_as_installer(candidates, hard, list(present), present) or self.chosen

    def _make_pins(self, names: list[str]) -> dict[str, Requirement]:
        """Exact pins, and new ranges for the packages outside the matrix whose own pins would conflict."""
        candidates, matrix = self.problem.candidates, self.problem.candidates.matrix
        outside = {
            one.name: pinned_version(one)
            for one in self.facts.requirements
            if one.name not in matrix.packages
        }
        pins = {name: Requirement(name, f"=={candidates.version(name, self.chosen[name])}") for name in names}
        for name in names:
            for need in candidates.catalogs[name].needs(position_of(self.chosen[name]), candidates.platform):
                held = outside.get(need.name)
                if held and not need.for_extra and matrix.admits(need.name, held, need.specifier) is False:
                    pins[need.name] = Requirement(need.name, need.specifier)
        return pins


def _predict_fresh_install(facts: Facts, pins: Mapping[str, Requirement], candidates: CandidateSet) -> Terms:
    """What the request would get with these pins in place of its own."""
    named = {one.name for install in facts.installs for one in install.requirements}
    last = choose_install(facts.installs, candidates.matrix)
    installs = []
    for number, install in enumerate(facts.installs):
        changed = [one._replace(specifier=pins.get(one.name, one).specifier) for one in install.requirements]
        added = [pin for name, pin in pins.items() if name not in named and number == last]
        limits = tuple(one for one in install.constraints if one.name not in pins)
        if number > last:  # If a later step would replace a pin, the plan writes the pin there.
            limits += tuple(pins.values())
        installs.append(install._replace(requirements=(*changed, *added), constraints=limits))
    request = Facts(installs=tuple(installs), gpus=facts.gpus, values=facts.values)
    packages = predict_install(request, candidates.matrix).packages
    return {
        name: (name in packages and candidates.choice(packages[name])) or ABSENT
        for name in candidates.domains
    }
