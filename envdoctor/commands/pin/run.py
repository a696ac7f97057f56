"""Plans, locks and checks a request, until the finished set has no error."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from envdoctor.commands.pin.flash_attn import find_prebuilt_wheels
from envdoctor.commands.pin.imports import list_additions, list_unknown_imports
from envdoctor.commands.pin.lines import format_requirement
from envdoctor.commands.pin.outside import revise_request
from envdoctor.commands.pin.plan import Plan, find_requested_build, make_plan
from envdoctor.commands.pin.request import follows_branch, list_relaxed_requests
from envdoctor.commands.pin.types import PinRequest, Pins
from envdoctor.errors import NoSolutionError
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import list_missing_packages
from envdoctor.knowledge.versions import public, satisfies
from envdoctor.model.facts import Facts, Package
from envdoctor.model.findings import Finding, Report
from envdoctor.resolve.candidates import pinned_version
from envdoctor.resolve.repair import TORCH_INDEX
from envdoctor.rules.builds import find_index_build
from envdoctor.rules.engine import evaluate
from envdoctor.rules.infer import is_cuda_library
from envdoctor.wording import format_list

if TYPE_CHECKING:
    from envdoctor.commands.pin.uv import Uv

_OpenUv = Callable[[tuple[tuple[str, str], ...]], "Uv"]  # for a plan's index options
_ROUNDS = 4


def resolve_pins(request: PinRequest, matrix: Matrix, *, offline: bool = False) -> Pins:
    """Raises NoSolutionError, or EnvdoctorError if the index cannot be reached."""
    pins = _pin_offline(request, matrix) if offline else _pin_with_imports(request, matrix)
    return _defer_projects(pins)


def _pin_with_imports(request: PinRequest, matrix: Matrix) -> Pins:
    """Only the finished set shows which imports nothing provides, so it is made again with those."""
    from envdoctor.commands.pin.uv import Uv

    platform, own_names, project = request.platform, request.names - matrix.packages.keys(), request.project
    open_uv = functools.cache(lambda options: Uv(platform, options, own_names, project))
    pins = _lock_or_relax(request, matrix, open_uv)
    request = pins.request
    for _ in range(_ROUNDS):
        if not (additions := list_additions(pins, matrix)):
            break
        # One package that fits no stack must not keep the others out.
        for group in [additions, *([one] for one in additions if additions[1:])]:
            wanted = (*request.wanted, *(one.new for one in group if one.new))
            larger = request._replace(wanted=wanted, corrections=(*request.corrections, *group))
            with contextlib.suppress(NoSolutionError):
                pins, request = _lock(larger, matrix, open_uv), larger
                if group is additions:
                    break
        else:
            break
    if unknown := list(list_unknown_imports(pins.request, pins.versions)):
        text = (
            f"The training code imports {format_list(unknown)}, which no pinned package is known to provide."
        )
        return pins._replace(cautions=(*pins.cautions, text))
    return pins


def _lock_or_relax(request: PinRequest, matrix: Matrix, open_uv: _OpenUv) -> Pins:
    try:
        return _lock(request, matrix, open_uv)
    except NoSolutionError as error:
        for relaxed in list_relaxed_requests(request, str(error), matrix):
            with contextlib.suppress(NoSolutionError):
                return _lock(relaxed, matrix, open_uv)
        raise


def _defer_projects(pins: Pins) -> Pins:
    """A project's own line would bring back the requirements that were just changed."""
    request = pins.request
    projects = [one for one in request.verbatim if one.is_expanded]
    has_moved = any(
        one.origin and satisfies(pins.versions[name], one.specifier) is False
        for name, one in request.lines.items()
        if name in pins.versions
    )
    if not (projects and (has_moved or any(one.old for one in request.corrections))):
        return pins
    lines = " ".join(dict.fromkeys(format_requirement(one) for one in projects))
    text = f"These pins differ from what the project asks for, so install it afterwards: pip install --no-deps {lines}"
    request = request._replace(verbatim=tuple(one for one in request.verbatim if one not in projects))
    return pins._replace(request=request, cautions=(*pins.cautions, text))


def _pin_offline(request: PinRequest, matrix: Matrix) -> Pins:
    plan = make_plan(request, matrix)
    outside = {name for name, p in request.existing.items() if name not in matrix.packages and not p.url}
    kept = () if request.upgrade else outside - plan.dropped
    versions = {name: plan.versions[name] for name in plan.locked | plan.bounded}
    versions |= {name: version for name, version in request.existing_versions.items() if name in kept}
    needed = _find_users(request, plan.versions, matrix)
    versions |= {name: version for name, version in matrix.policy["hollow"].items() if name in needed}
    versions |= _keep_cuda_libraries(request, plan, versions, matrix)
    report = _check(request, {**plan.versions, **versions}, matrix, complete=False)
    if errors := _list_general_errors(request, {**plan.versions, **versions}, report, matrix, complete=False):
        raise _make_refusal(errors)
    freed = frozenset(outside - versions.keys())
    return _finish(request, plan, versions, report, matrix)._replace(complete=False, freed=freed)


def _keep_cuda_libraries(
    request: PinRequest, plan: Plan, versions: Mapping[str, str], matrix: Matrix
) -> dict[str, str]:
    """Versions for the existing libraries that the plan leaves open. They move only with torch or for a finding."""
    had = {name: p.version for name, p in request.existing.items() if p.version and not p.url}
    libraries = {name: had[name] for name in had.keys() - versions.keys() if name in matrix.packages}
    planned = {name: plan.versions[name] for name in libraries if name in plan.versions}
    torch = had.get("torch")
    torch_moved = torch and public(torch) != public(versions.get("torch", ""))
    if libraries == planned or request.upgrade or torch_moved:
        return planned
    kept = {name: version for name, version in libraries.items() if is_cuda_library(name)}
    report = _check(request, {**plan.versions, **versions, **kept}, matrix, complete=False)
    blamed = _list_blamed(report.findings)
    if report.fails() and blamed.isdisjoint(kept):
        return planned
    return planned | {name: kept[name] for name in kept.keys() - blamed}


def _list_blamed(findings: Sequence[Finding]) -> set[str]:
    return {name for finding in findings if finding.severity != "note" for name in finding.subjects}


def _list_general_errors(
    request: PinRequest, versions: Mapping[str, str], report: Report, matrix: Matrix, *, complete: bool
) -> list[Finding]:
    """The errors that do not come from the repository's own jobs. Only these stop `pin`."""
    errors = _list_errors(report)
    if not errors or request.job == Facts():
        return errors
    general = _check(request._replace(job=Facts()), versions, matrix, complete=complete).findings
    return [each for each in errors if any((each.rule, "error") == other[:2] for other in general)]


def _make_refusal(errors: Sequence[Finding]) -> NoSolutionError:
    causes = "".join(f"\n  {finding.message} [{finding.rule}]" for finding in errors)
    return NoSolutionError(f"no choice of versions is free of errors:{causes}")


def _lock(request: PinRequest, matrix: Matrix, open_uv: _OpenUv) -> Pins:
    from envdoctor.commands.pin.lock import Locker
    from envdoctor.commands.pin.uv import UvConflictError

    @functools.cache
    def make_locker(options: tuple[tuple[str, str], ...]) -> Locker:
        return Locker(request, matrix, open_uv(options))

    plan = make_plan(request, matrix)
    # Until setuptools dropped pkg_resources, packages imported it without declaring it, and a new environment has none.
    is_old = "setuptools" in matrix.packages and plan.cutoff_date < matrix.policy["setuptools_assumed_until"]
    added = frozenset(["setuptools"] * (is_old and bool(request.project)))
    held: frozenset[str] = frozenset()
    errors: list[Finding] = []
    guided = True
    for _ in range(_ROUNDS):
        try:
            locked = make_locker(_choose_options(request, plan)).lock(plan, added, held)
        except UvConflictError as conflict:
            if not guided:
                raise NoSolutionError(f"no working stack meets the request:\n{conflict}") from None
            # Something outside the matrix bounds the stack, so start from what uv can install, and repair that.
            guided, found = False, make_locker(_choose_options(request, plan)).resolve_without_plan(plan)
            plan = _repair(request, found, matrix)
            continue
        report = _check(request, locked.versions, matrix, complete=True)
        errors = _list_general_errors(request, locked.versions, report, matrix, complete=True)
        blamed = _list_blamed(report.findings) & plan.versions.keys()
        moved = {name for name in blamed if locked.versions.get(name) != plan.versions[name]} - held
        absent = {name for finding in errors for name in list_missing_packages(matrix.rules[finding.rule])}
        absent |= _list_blamed(
            [finding for finding in report.findings if finding.rule == "undeclared-import"]
        )
        missing = absent - locked.versions.keys() - request.existing.keys() - added
        if not (moved or missing):
            if revised := revise_request(request, plan, locked.versions, _list_errors(report), matrix):
                with contextlib.suppress(NoSolutionError):
                    pins = _lock(revised, matrix, open_uv)
                    if errors or len(_list_errors(pins.report)) < len(_list_errors(report)):
                        return pins
            if errors:
                break
            corrections = dict.fromkeys(request.corrections + locked.left_out)
            request = request._replace(corrections=tuple(corrections))
            pins = _finish(request, plan, _leave_open(request, locked.versions, matrix), report, matrix)
            late = tuple(
                f"{name} {locked.versions[name]} is later than the packages that need it. Check what it holds."
                for name in sorted(locked.late - matrix.policy["hollow"].keys() - matrix.packages.keys())
            )
            return pins._replace(
                cutoff=locked.cutoff, moved={**pins.moved, **locked.moved}, cautions=pins.cautions + late
            )
        plan, added, held = plan._replace(locked=plan.locked | moved), added | missing, held | moved
    raise _make_refusal(errors)


def _list_errors(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == "error"]


def _leave_open(request: PinRequest, versions: Mapping[str, str], matrix: Matrix) -> dict[str, str]:
    """A commit of unknown date may need any release of its dependencies, so our guesses for them are not pinned."""
    commits = [
        one for one in request.existing.values() if one.url and not one.version and not follows_branch(one)
    ]
    guessed = {need.name for one in commits if "git+" in (one.url or "") for need in one.needs or ()}
    guessed = guessed & matrix.packages.keys() - request.names - {*matrix.policy["stack"], "numpy"}
    return {name: version for name, version in versions.items() if name not in guessed}


def _repair(request: PinRequest, found: Mapping[str, str], matrix: Matrix) -> Plan:
    existing = {
        name: Package(name, version) for name, version in found.items() if name in matrix.policy["stack"]
    }
    urls = {name: package for name, package in request.existing.items() if package.url}
    repaired = make_plan(request._replace(existing=existing | urls, upgrade=False), matrix)
    return repaired._replace(
        locked=repaired.locked & {*matrix.policy["stack"], *(repaired.locked - found.keys())}
    )


def _check(request: PinRequest, versions: Mapping[str, str], matrix: Matrix, *, complete: bool) -> Report:
    packages = {name: package for name, package in request.existing.items() if package.url}
    packages |= {one.name: Package(one.name, pinned_version(one)) for one in request.wanted}
    packages |= {name: Package(name, version) for name, version in versions.items()}
    # A URL's own requirements are not known, so they may bring what seems to be missing.
    seen = complete and all(package.needs is not None for package in request.existing.values() if package.url)
    stack = Facts(packages=packages, completeness="all" if seen else "predicted")
    report = evaluate(request.target.overlaid(request.job).overlaid(stack), matrix)
    replaced = {*request.settings.excluded, *(one.name for one in request.settings.overrides)}
    redeclared = {one.name for one in request.settings.redeclared}

    def is_relevant(finding: Finding) -> bool:
        if finding.rule in ("declared-conflict", "missing-dependency"):
            return finding.subjects[-1] not in replaced and not redeclared.issuperset(finding.subjects[:-1])
        return finding.subjects != ("launch",)  # no version fixes a mistake in a script

    findings = (each for each in report.findings if each.rule not in request.ignored and is_relevant(each))
    return Report(tuple(findings), (*request.unchecked, *report.unchecked))


def _choose_options(request: PinRequest, plan: Plan) -> tuple[tuple[str, str], ...]:
    # A page for each package, since uv would take everything else from PyTorch's index too, at stale versions.
    pages = [
        ("--find-links", f"{TORCH_INDEX}/{plan.torch_build}/{name}/")
        for name, version in sorted(plan.versions.items())
        if plan.torch_build and version.endswith(f"+{plan.torch_build}")
    ]
    own = [option for option in request.options if find_index_build([option[1]]) in ("", plan.torch_build)]
    has_index = any(option != "--find-links" and find_index_build([value]) for option, value in own)
    return tuple(dict.fromkeys(own if has_index else [*own, *pages]))


def _finish(
    request: PinRequest, plan: Plan, versions: Mapping[str, str], report: Report, matrix: Matrix
) -> Pins:
    wheels, build_after = {}, []
    if version := versions.get("flash-attn"):
        if url := find_prebuilt_wheels(versions.get("torch", ""), request.platform, matrix).get(version):
            wheels["flash-attn"] = url
        else:
            build_after.append("flash-attn")
    why = {name: text for name, text in plan.why.items() if versions.get(name) == plan.versions[name]}
    ours = {
        one.requirement.name for one in request.statements if one.requirement and "# added: " in one.comment
    }
    listed = {*request.lines, *request.existing} - ours
    why = {name: text for name, text in why.items() if not (name in listed and text.startswith("added: "))}
    options = _choose_options(request, plan)
    pins = Pins(dict(sorted(versions.items())), why, wheels, tuple(build_after), options, request, report)
    if any(versions.get(name, version) != version for name, version in request.existing_versions.items()):
        pins = pins._replace(moved=plan.moved, fixed=_list_fixed(request, report, matrix))
    return pins._replace(cautions=tuple(_list_cautions(request, plan, versions, matrix)))


def _list_fixed(request: PinRequest, after: Report, matrix: Matrix) -> tuple[Finding, ...]:
    """The errors and warnings of the existing versions that the new ones do not have."""
    from envdoctor.commands.fix.plan import list_fixed

    existing = Facts(
        packages={name: one for name, one in request.existing.items() if name in matrix.packages}
    )
    before = evaluate(request.target.overlaid(request.job).overlaid(existing), matrix)
    fixed = (each for each in list_fixed(before, after) if each.subjects != ("launch",))
    return tuple(each for each in fixed if each.rule not in request.ignored)


def _find_users(request: PinRequest, versions: Mapping[str, str], matrix: Matrix) -> dict[str, str]:
    """For each dependency of these releases, one that needs it."""
    users: dict[str, str] = {}
    for name, version in versions.items():
        if (catalog := matrix.catalog(name)) and (position := catalog.position(version)) is not None:
            needs = (need for need in catalog.needs(position, request.platform) if not need.for_extra)
            users |= {need.name: f"{name} {version}" for need in needs}
    return users


def _list_cautions(
    request: PinRequest, plan: Plan, versions: Mapping[str, str], matrix: Matrix
) -> Iterator[str]:
    users = _find_users(request, {**plan.versions, **versions}, matrix)
    for name, version in matrix.policy["hollow"].items():
        if name in users or name in versions:
            who = f"{users[name]} needs" if name in users else "These pins have"
            yield (
                f"{who} {name}. The index has only {name} {version}, a later upload under that name"
                " with no module in it, so importing it fails. Check it before you install it."
            )
    yield from (f"With these versions {finding.message}." for finding in plan.lost)
    if overrides := [one.spelled for one in request.settings.overrides if one.name in versions]:
        yield f"The project overrides {format_list(overrides)}, so install with its overrides or with --no-deps."
    if (build := find_requested_build(request)) and build != plan.torch_build and "torch" in versions:
        yield f"No stack works with the {build} build of torch that the files ask for, so these pins use another build."
