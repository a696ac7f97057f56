"""Chooses the matrix's packages for a request, with no network."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from envdoctor.commands.pin.annotations import RuleAnnotations
from envdoctor.commands.pin.flash_attn import find_prebuilt_wheels
from envdoctor.commands.pin.request import follows_branch
from envdoctor.commands.pin.types import ASSUMED_GPU, PinRequest
from envdoctor.errors import NoSolutionError
from envdoctor.knowledge import versions
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import (
    ABSENT,
    ANY_CHOICE,
    Choices,
    choice_at,
    choices_of,
    position_of,
    split,
    union,
)
from envdoctor.model.facts import Facts, Package, Requirement
from envdoctor.model.findings import Finding, least_severe
from envdoctor.resolve.candidates import CandidateSet, is_foreign, pinned_version
from envdoctor.resolve.incompatibilities import compile_rules
from envdoctor.resolve.preferences import (
    Preferences,
    Solution,
    group_by_rule,
    list_named_versions,
    shift_date,
)
from envdoctor.resolve.problem import REQUIRES, Incompatibility, Reason, Terms, list_broken, rule_out
from envdoctor.resolve.repair_problem import RepairProblem, choose_jobs
from envdoctor.rules.builds import find_index_build, find_torch_index_build, is_index_build
from envdoctor.rules.context import build_stack_context
from envdoctor.rules.engine import fill_job_defaults
from envdoctor.rules.infer import infer_hardware, is_cuda_library
from envdoctor.target import parse_target


class Plan(NamedTuple):
    """The chosen versions, before uv adds the packages outside the matrix."""

    versions: Mapping[str, str]  # each of the matrix's packages that the stack holds
    locked: frozenset[str]  # those that must have exactly this version; uv may move the others
    cutoff_date: str  # the date at which the stack was current
    torch_build: str  # its local version, where the default wheel will not do
    why: Mapping[str, str]  # the rule that bounds a package
    bounded: frozenset[str]  # those that an installer could move to a faulty release if they had no pin
    dropped: frozenset[str]  # existing packages that cannot stay as they are
    moved: Mapping[str, str] = {}  # why an existing package has another version
    lost: Sequence[Finding] = ()  # features of the existing stack that no solution keeps


def make_plan(request: PinRequest, matrix: Matrix) -> Plan:
    """Raises NoSolutionError with the reason and the nearest request that works."""
    failed = []
    for build in _list_torch_builds(request, matrix):
        attempt = _Attempt(request, matrix, build)
        if solution := attempt.solve():
            return attempt.to_plan(solution)
        failed.append(attempt)
    raise NoSolutionError(failed[0].explain_failure())


def find_requested_build(request: PinRequest) -> str:
    """The build of torch that the request's indexes or settings name."""
    settings = request.settings
    urls = [
        dict(settings.package_indexes).get("torch", ""),
        *(value for _, value in request.options),
        *settings.indexes,
    ]
    return find_index_build(urls) or (
        settings.torch_backend if is_index_build(settings.torch_backend) else ""
    )


def _list_torch_builds(request: PinRequest, matrix: Matrix) -> Iterator[str]:
    """The default wheels first, unless the user asks for or has another build."""
    asked = next((pinned_version(one) for one in request.wanted if one.name == "torch"), None)
    if asked and (build := find_torch_index_build(asked, request.platform.arch, matrix)):
        yield build
        return
    torch = request.existing.get("torch")
    had = find_torch_index_build(torch.version or "", request.platform.arch, matrix) if torch else ""
    had = had or find_requested_build(request)
    listed = {row.local for row in matrix.hardware.torch_builds(request.platform.arch)}
    yield from dict.fromkeys([had, "", *sorted(listed, reverse=True)])


class _Attempt:
    """The request, with one build of torch."""

    def __init__(self, request: PinRequest, matrix: Matrix, torch_build: str) -> None:
        self._request, self._matrix = request, matrix
        self._requirements = [one for one in request.wanted if not is_foreign(one, matrix)]
        limits = [one for one in request.limits if not is_foreign(one, matrix)]
        fixed, foreign = _find_fixed(request, matrix)
        self._movable = {
            name: package
            for name, package in request.existing.items()
            if name in matrix.packages and name not in fixed and name not in foreign
        }
        names = [one.name for one in self._requirements]
        self._requested = {*names, *(name for name in self._movable if not is_cuda_library(name))}
        target = request.target._replace(completeness="predicted")
        self._problem = RepairProblem(
            matrix,
            request.platform,
            _add_job(target, request, matrix),
            dict.fromkeys([*names, *self._movable], ANY_CHOICE),
            movable=self._movable.values(),
            fixed=fixed,
            foreign=foreign,
            requirements=self._requirements,
            pinned={one.name for one in (*self._requirements, *limits) if pinned_version(one)},
            ignored=request.ignored,
            torch_build=torch_build,
            settings=request.settings,
        )
        self._candidates = self._problem.candidates
        self._problem.faults += _warn_for_assumed_gpu(self._candidates, target)
        self._problem.faults += _prefer_prebuilt_flash_attn(self._candidates)
        # An error that only this repository's jobs have is avoided if possible, and otherwise reported.
        errors = self._problem.select_faults("error")
        general = compile_rules(self._candidates, target) if request.job != Facts() else errors
        is_general = {one.reason for one in general}.__contains__
        self._job_errors = [one for one in errors if not is_general(one.reason)]
        self._problem.hard += [
            *self._rule_out_missing_builds(),
            *(one for one in errors if is_general(one.reason)),
        ]
        self._requests = self._list_requests(limits)
        self._hollow = _list_hollow(self._candidates, request)

    def _list_requests(self, limits: list[Requirement]) -> list[Incompatibility]:
        request, domains = self._candidates.request, self._candidates.domains
        # A repair may drop a library that cannot work here, but never a main package.
        kept = [Requirement(name) for name in self._movable if name in self._matrix.policy["main_packages"]]
        return [
            *map(request, (*self._requirements, *kept)),
            *(request(one, required=False) for one in limits if one.name in domains),
        ]

    def _rule_out_missing_builds(self) -> Iterator[Incompatibility]:
        candidates, build = self._candidates, self._candidates.torch_build
        if not (build.startswith("cu") and "torch" in candidates.domains):
            return
        is_own_index = build == find_requested_build(self._request)
        listed = self._matrix.hardware.torch_builds(candidates.platform.arch)
        ranges = [row.releases for row in listed if row.local == build and (row.verified or is_own_index)]
        # The user's own torch exists, whatever the table says.
        own = [pinned_version(one) for one in self._requirements if one.name == "torch"]
        own += [self._movable["torch"].version] if "torch" in self._movable else []
        ranges += [f"=={version}" for version in own if version and versions.local(version) == build]
        offered = choices_of(union(map(candidates.catalogs["torch"].matching, ranges)))
        yield rule_out("torch", ~offered & ~ABSENT, f"has no known {build} build")

    def solve(self) -> Solution | None:
        problem, catalogs = self._problem, self._candidates.catalogs
        kept = sorted((name for name in self._movable if name in self._requested), key=self._matrix.depth)
        current = {
            name: choice_at(catalogs[name].nearest(self._movable[name].version or "")) for name in kept
        }
        request, candidates = self._request, self._candidates
        current = {} if request.upgrade else current
        is_open = request.upgrade or any(map(follows_branch, candidates.fixed.values()))
        dates = (request.last_change, request.settings.cutoff_of(""), *self._list_foreign_dates())
        preferences = Preferences(
            self._requested,
            goals=[
                *([{name: ABSENT}] for name in kept),
                *group_by_rule(self._job_errors),
                *problem.list_usage_goals(by_file=True),
            ],
            # An empty package is no reason to go back, and a request for a later release is an upgrade.
            forward=any(map(self._explain_hollow, current))
            or any(
                one.name in current
                and not choices_of(catalogs[one.name].matching(one.specifier))
                & Choices(2 * current[one.name] - 1)
                for one in self._requirements
            ),
            new_warnings=problem.list_new_warnings(current, is_complete=False) if current else (),
            limits=[
                *list_named_versions(candidates, self._requirements),
                *([one.terms] for one in self._hollow),
            ],
            current=current,
            later_goals=problem.list_usage_goals(by_file=False),
            warnings=[*candidates.displacing, *problem.select_faults("warning")],
            notes=problem.select_faults("note"),
            newest=is_open,
            last_change=min(filter(None, dates), default=""),
        )
        before = dict.fromkeys(catalogs, ABSENT) | current
        broken = list_broken([*self._requests, *problem.hard], before) if current else []
        culprits = list(dict.fromkeys(name for one in broken for name in one.terms if name in current))
        solution = problem.solve(self._requests, preferences, culprits)
        while solution and (outdated := list(self._rule_out_outdated(solution.chosen))):
            problem.hard += outdated
            solution = problem.solve(self._requests, preferences, culprits)
        return solution

    def _list_foreign_dates(self) -> Iterator[str]:
        """A main package that is older than the matrix sets the stack's date too, though no rule knows it."""
        for name, package in self._candidates.fixed.items():
            catalog = self._matrix.catalog(name) if name in self._matrix.policy["main_packages"] else None
            if (
                catalog
                and package.version
                and versions.numbers(package.version) < versions.numbers(catalog.versions[0])
            ):
                yield catalog.dates[0]

    def _rule_out_outdated(self, chosen: Terms) -> Iterator[Incompatibility]:
        """A framework's early releases declare so little that they fit anything, but they are no answer."""
        candidates, policy = self._candidates, self._matrix.policy
        asked = [
            one
            for one in self._requirements
            if one.name in policy["main_packages"] and chosen[one.name] != ABSENT
        ]
        newest = max((candidates.date(one.name, chosen[one.name]) for one in asked), default="")
        held_back = {
            name for one in self._problem.usage for name in one.terms if chosen[name] < one.terms[name]
        }
        for one in asked:
            if one.name in policy["top"] and one.name not in held_back and one.name not in self._movable:
                catalog = candidates.catalogs[one.name]
                best = candidates.date(one.name, choices_of(catalog.matching(one.specifier)))
                too_old = choices_of(catalog.until(min(shift_date(best, -365), shift_date(newest, -730))))
                if chosen[one.name] & too_old:
                    yield rule_out(one.name, too_old, "is years older than the rest of the request")

    def to_plan(self, solution: Solution) -> Plan:
        chosen = solution.chosen
        picked = self._candidates.chosen_versions(chosen)
        for one in self._requirements:
            if (exact := pinned_version(one)) and versions.local(exact) and one.name != "torch":
                picked[one.name] = exact
        faults = self._problem.select_faults("error", "warning")
        avoided = [one for one in faults if not one.is_broken_by(chosen)]
        annotations = RuleAnnotations(self._candidates, chosen, avoided, self._request.target)
        if self._candidates.torch_build:  # The matrix does not have what that build asks of its libraries.
            open_names = {one.name for one in self._requirements if not pinned_version(one)}
            for name in filter(
                is_cuda_library, open_names - self._movable.keys() - annotations.list_bounded()
            ):
                picked.pop(name, None)
        locked = {*self._matrix.policy["stack"], *self._requested, *annotations.list_added()}
        displaced = {one.reason.subjects[1] for one in list_broken(self._candidates.displacing, chosen)}
        return Plan(
            picked,
            frozenset(locked & picked.keys()),
            solution.cutoff_date,
            self._candidates.torch_build,
            annotations.write_comments(),
            frozenset(annotations.list_bounded()),
            frozenset(self._movable.keys() - picked.keys() | displaced),
            {} if self._request.upgrade else self._explain_moves(chosen),
            self._problem.list_lost_features(chosen),
        )

    def _explain_moves(self, chosen: Terms) -> dict[str, str]:
        present = self._problem.present
        unmet = (one.reason.requirement for one in list_broken(self._requests, present))
        names = self._movable.keys() - {one.name for one in unmet if one}
        moved = (
            name for name in sorted(names) if present[name] and chosen[name] not in (present[name], ABSENT)
        )
        return {name: self._explain_move(name, chosen) or "it follows the other changes" for name in moved}

    def _explain_move(self, name: str, chosen: Terms) -> str:
        from envdoctor.resolve.explain import explain_move

        problem, candidates, was = self._problem, self._candidates, self._problem.present[name]
        if cause := self._explain_hollow(name):
            return cause
        # The dependencies of the old release changed because it moved, so they are not the reason.
        hard = [
            one
            for one in problem.hard
            if one.reason.rule != REQUIRES
            or one.reason.subjects[0] != name
            or one.reason.subjects[1] in self._requested
        ]
        causes = (hard, [*self._job_errors, *problem.usage], problem.select_faults("warning"))
        return next(filter(None, (explain_move(candidates, each, chosen, name, was) for each in causes)), "")

    def _explain_hollow(self, name: str) -> str:
        """Empty unless the existing release needs a package that holds no module, through one of its dependencies."""
        candidates, was = self._candidates, self._problem.present[name]
        for hollow in self._hollow if was else ():
            ((user, releases),) = hollow.terms.items()
            needs = candidates.catalogs[name].needs(position_of(was), candidates.platform)
            ranges = (
                candidates.catalogs[user].matching(each.specifier) for each in needs if each.name == user
            )
            if any(not choices_of(admitted) & ~releases for admitted in ranges):
                return f"its {user} {hollow.reason.text}"
        return ""

    def explain_failure(self) -> str:
        from envdoctor.resolve.explain import explain_conflict

        reasons, lines = explain_conflict(self._candidates, [*self._requests, *self._problem.hard])
        blamed = [reason.requirement for reason in reasons if reason.requirement]
        asked = " and ".join(one.spelled for one in blamed) or "this request"
        lines = [f"no working stack has {asked}", *(f"  {line}" for line in lines)]
        if nearest := self._find_nearest_request(blamed):
            lines.append(f"nearest request that works: {nearest}")
        return "\n".join(lines)

    def _find_nearest_request(self, blamed: Sequence[Requirement]) -> str:
        candidates = self._candidates
        others = [[one.terms] for one in self._requests if one.reason.requirement not in blamed]
        ranges = {
            one.name: candidates.catalogs[one.name].matching(one.specifier) for one in blamed if one.specifier
        }
        preferences = Preferences(
            self._requested,
            goals=[*([{one.name: ABSENT}] for one in self._requirements), *others],
            current={name: choices_of(max(split(releases))) for name, releases in ranges.items() if releases},
        )
        if not (solution := self._problem.solve((), preferences, list(ranges))):
            return ""
        words = []
        for one in self._request.wanted:
            if one in self._requirements and candidates.request(one).is_broken_by(solution.chosen):
                if solution.chosen[one.name] == ABSENT:
                    continue
                one = one._replace(specifier=f"=={candidates.version(one.name, solution.chosen[one.name])}")
            words.append(f"'{one.spelled}'" if re.search(r"[<>\[!*]", one.spelled) else one.spelled)
        return " ".join(dict.fromkeys(words))


def _find_fixed(request: PinRequest, matrix: Matrix) -> tuple[dict[str, Package], dict[str, Package]]:
    """The existing and the requested packages whose version the matrix cannot choose."""
    existing = {
        name: package
        for name, package in request.existing.items()
        if package.url or (name not in matrix.packages and not request.upgrade)
    }
    foreign = (one for one in request.wanted if is_foreign(one, matrix))
    return existing, {one.name: Package(one.name, pinned_version(one), one.origin) for one in foreign}


def _add_job(target: Facts, request: PinRequest, matrix: Matrix) -> Facts:
    if request.job == Facts():
        return target
    facts = target.overlaid(request.job._replace(jobs=tuple(choose_jobs(request.job.jobs))))
    context = build_stack_context(facts._replace(packages=request.existing), matrix)
    return facts._replace(jobs=fill_job_defaults(context, matrix))


def _list_hollow(candidates: CandidateSet, request: PinRequest) -> list[Incompatibility]:
    """The releases that require a package whose only release holds no module, unless that release is pinned."""
    hollow = dict(candidates.matrix.policy["hollow"].items() - request.existing_versions.items())
    return [
        rule_out(name, choices_of(row.declared_by), f"needs {row.name}, which no longer holds its module")
        for name, catalog in candidates.catalogs.items()
        for row in catalog.requirements
        if row.name in hollow and not row.for_extra
    ]


def _warn_for_assumed_gpu(candidates: CandidateSet, target: Facts) -> Iterator[Incompatibility]:
    """A guess at the GPU may change the choice, but never makes a request fail."""
    if not target.gpus:
        assumed = infer_hardware(target.overlaid(parse_target(ASSUMED_GPU)), candidates.matrix)
        for terms, reason in compile_rules(candidates, assumed, about="gpu"):
            yield Incompatibility(terms, reason._replace(severity=least_severe(reason.severity, "warning")))


def _prefer_prebuilt_flash_attn(candidates: CandidateSet) -> Iterator[Incompatibility]:
    """Warns about each flash-attn release that would have to be compiled for the chosen torch."""
    if not {"torch", "flash-attn"} <= candidates.domains.keys():
        return
    reason = Reason("source-build", "no prebuilt wheel is known for this torch", "warning", "slowdown")
    for torch in split(candidates.domains["torch"] & ~ABSENT):
        torch_version = candidates.version("torch", torch)
        wheels = find_prebuilt_wheels(torch_version, candidates.platform, candidates.matrix)
        if ready := union(candidates.catalogs["flash-attn"].matching(f"=={version}") for version in wheels):
            yield Incompatibility({"torch": torch, "flash-attn": ~choices_of(ready) & ~ABSENT}, reason)
