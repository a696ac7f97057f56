"""Completes a plan with the packages outside the matrix, as they were at the plan's cutoff date."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from envdoctor.commands.pin.plan import Plan
from envdoctor.commands.pin.request import is_recorded
from envdoctor.commands.pin.types import PinRequest
from envdoctor.commands.pin.uv import Uv, UvBuildError, UvConflictError
from envdoctor.commands.pin.wheels import WheelChoices
from envdoctor.errors import NoSolutionError
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.versions import numbers, parse, public
from envdoctor.model.facts import Dependency, Package, Requirement
from envdoctor.resolve.candidates import pinned_version
from envdoctor.resolve.corrections import Correction
from envdoctor.resolve.preferences import shift_date
from envdoctor.rules.infer import is_cuda_library, read_exact_version

_MOST_EXCEPTIONS = _MOST_CONFLICTS = 4
_Result = TypeVar("_Result")


class Lock(NamedTuple):
    versions: Mapping[str, str]
    cutoff: str | None  # None if no date gave a solution
    moved: Mapping[str, str] = {}  # why an existing package could not stay
    late: frozenset[str] = frozenset()  # dependencies that had no release at the cutoff date
    left_out: tuple[Correction, ...] = ()


def _spell(specifiers: Mapping[str, str]) -> list[str]:
    return [name + specifier for name, specifier in specifiers.items()]


def _list_standard_versions(request: PinRequest) -> dict[str, str]:
    """A Linux distribution's own version, such as 1.12.1-git2020-dfsg1, stands for the release that it starts with."""
    return {
        name: version if parse(version) else ".".join(map(str, numbers(version))) or "0"
        for name, version in request.existing_versions.items()
    }


def _list_unlisted_pins(request: PinRequest, matrix: Matrix) -> dict[str, str]:
    """The pins on releases that are older than the matrix's, or withdrawn, for packages that come as wheels."""
    pins = {one.name: pinned_version(one) or "" for one in request.wanted if is_recorded(one, request)}
    return {
        name: version
        for name, version in pins.items()
        if version and version == public(version) and (catalog := matrix.catalog(name))
        if catalog.position(version) is None and not (catalog.source_only or catalog.is_newer(version))
    }


class Locker:
    def __init__(self, request: PinRequest, matrix: Matrix, uv: Uv) -> None:
        self._request, self._matrix, self._uv = request, matrix, uv
        self._unlisted = _list_unlisted_pins(request, matrix)
        self._choices = WheelChoices(request, matrix, uv)

    def lock(self, plan: Plan, added: frozenset[str], held: frozenset[str] = frozenset()) -> Lock:
        """Raises UvConflictError if a package outside the matrix refuses the plan. `held` must keep its versions."""
        while True:
            found = self._retry_builds(lambda: self._lock_once(plan, added, held))
            if not self._choices.avoid_compiling(found.versions):
                gone = (one for name, one in self._choices.left_out.items() if name not in found.versions)
                return found._replace(left_out=tuple(gone))

    def _retry_builds(self, resolve: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return resolve()
            except UvBuildError as error:
                if not self._choices.avoid_building(error.name, error.version):
                    raise NoSolutionError(f"no stack meets the request:\n{error}") from None

    def _lock_once(self, plan: Plan, added: frozenset[str], held: frozenset[str]) -> Lock:
        request, policy = self._request, self._matrix.policy
        locked = {name: plan.versions[name] for name in sorted(plan.locked)}
        unbuilt = {name: version for name, version in locked.items() if self._needs_building(name, version)}
        kept = {} if request.upgrade else _list_standard_versions(request)
        names = {*self._list_kept(plan), *added}
        asked = {one.name for one in (*request.wanted, *request.limits) if one.specifier}
        stated = {name: kept[name] for name in names & kept.keys() - asked - self._matrix.packages.keys()}
        stated |= self._unlisted
        own = self._choices.replace_unavailable(stated)
        # "===" keeps out another build of the same release, such as a CPU wheel in a local folder.
        exact = {name: f"==={version}" for name, version in locked.items() if name not in unbuilt}
        exact |= {name: f"=={version}" for name, version in own.items()}
        roots = self._list_roots(unbuilt, names)
        excludes = [*unbuilt, *(name for name, package in request.existing.items() if package.url)]
        files = self._make_files(
            excludes, {**plan.versions, **kept, **self._choices.versions, **own, **locked}
        )
        cutoffs, undated = self._choose_dates(plan, kept)
        if request.last_change:
            self._choices.avoid_old_sources(self._make_flags(cutoffs[0], undated))
        moved = {
            name: f"the index has no wheel of {name} {version} for this target"
            for name, version in stated.items()
            if own.get(name) != version
        }
        try:
            found = self._resolve_dated([*roots, *_spell(exact)], files, cutoffs[:1], undated)
        except UvConflictError as conflict:
            # The user's own pins give way last, after our choices for the helpers that the user left open.
            helpers = {one.name for one in request.wanted} & locked.keys() - {*policy["stack"], *kept, *held}
            # A later release of another package might accept such a helper, but the date matters more.
            exact = {name: pin for name, pin in exact.items() if name not in helpers & conflict.names}
            freed = self._loosen(roots, exact, files, [helpers, set(own)]) & own.keys()
            # A freed package goes to the stack's date, and not to today.
            found = self._resolve_dated([*roots, *_spell(exact)], files, cutoffs, undated - freed)
            changed = (name for name in freed if found.versions.get(name) != own[name])
            moved = {
                name: f"{name} {stated[name]} conflicts with the other packages" for name in changed
            } | moved
        # A package that is not dated has good reason to need later ones.
        late = frozenset() if own or found.late & request.names else found.late
        return found._replace(versions={**found.versions, **unbuilt}, moved=moved, late=late)

    def _choose_dates(self, plan: Plan, kept: Mapping[str, str]) -> tuple[list[str | None], set[str]]:
        """The cutoff dates to try, and the packages that they do not limit."""
        pinned = (one.name for one in self._request.wanted if pinned_version(one))
        undated = {*plan.locked, *kept, *pinned, *self._matrix.policy["keep_current"]}
        dates = {name: self._find_release_date(name, version) for name, version in plan.versions.items()}
        undated |= {name for name, date in dates.items() if date > plan.cutoff_date}
        return self._list_cutoffs(plan.cutoff_date, max(dates.values(), default=plan.cutoff_date)), undated

    def _list_roots(self, unbuilt: Mapping[str, str], names: set[str]) -> list[str]:
        wanted = (
            one._replace(specifier="") if one.name in self._unlisted else one for one in self._request.wanted
        )
        left_out = self._choices.left_out.keys()
        return [
            *(one.spelled for one in wanted if one.name not in {*unbuilt, *left_out}),
            *(Requirement(*need[:3]).spelled for need in self._list_hidden_dependencies(unbuilt)),
            *sorted(names - left_out),
        ]

    def _loosen(
        self,
        roots: Sequence[str],
        exact: dict[str, str],
        files: Mapping[str, Sequence[str]],
        groups: list[set[str]],
    ) -> set[str]:
        """Removes pins from `exact` until uv accepts it. They come from the `groups`, the first one first."""
        pinned = set(exact)
        for _ in range(_MOST_CONFLICTS):
            try:
                self._uv.resolve([*roots, *_spell(exact)], self._choices.flags, files)
                return pinned - exact.keys()
            except UvConflictError as conflict:
                named = (sorted(group & conflict.names & exact.keys()) for group in groups)
                if not (blamed := next(filter(None, named), None)):
                    raise
                # The package that another one limits gives way, and not the one that limits it.
                del exact[max(blamed, key=conflict.count_ranges)]
        # These were never installed together. uv still prefers their versions, and settles the rest in one run.
        for name in exact.keys() & set().union(*groups):
            del exact[name]
        return pinned - exact.keys()

    def _resolve_dated(
        self,
        roots: Sequence[str],
        files: Mapping[str, Sequence[str]],
        cutoffs: list[str | None],
        undated: set[str],
    ) -> Lock:
        """Tries each cutoff date in turn. No date limits the `undated` packages."""
        conflict, exceptions = UvConflictError(), 0
        late: set[str] = set()
        while cutoffs:
            cutoff = cutoffs[0]
            try:
                versions = self._uv.resolve(roots, self._make_flags(cutoff, undated | late), files)
                return Lock(versions, cutoff, late=frozenset(late & versions.keys()))
            except UvConflictError as error:
                conflict = error
            # A package with no release before the cutoff gets an exception, so that the others keep the date.
            if (new := set(conflict.too_new) - undated - late) and (
                exceptions := exceptions + 1
            ) <= _MOST_EXCEPTIONS:
                late |= new
            else:
                cutoffs.pop(0)
        raise conflict

    def _make_flags(self, cutoff: str | None, undated: set[str]) -> list[str]:
        """The project's own exclude-newer holds for every package, also for those that we do not date."""
        own = dict(self._request.settings.exclude_newer)
        others = self._choices.list_dates(cutoff).items() if cutoff else ()
        days = {name: min(day, own.get("", day)) for name, day in others}
        days |= {**dict.fromkeys(sorted(undated) if cutoff else (), own.get("", "")), **own}
        days[""] = min(filter(None, (cutoff, own.get(""))), default="")
        ends = {name: f"{shift_date(day, 1)}T00:00:00Z" if day else "false" for name, day in days.items()}
        general = [f"--exclude-newer={ends['']}"] if days[""] else []
        return [
            *self._choices.flags,
            *general,
            *(f"--exclude-newer-package={name}={end}" for name, end in ends.items() if name),
        ]

    def resolve_without_plan(self, plan: Plan) -> Mapping[str, str]:
        """What uv would choose by itself, at the plan's date if it can."""
        roots = self._list_roots({}, {name for name, one in self._request.existing.items() if not one.url})
        urls = (name for name, one in self._request.existing.items() if one.url)
        excludes, preferred = ["flash-attn", *urls], _list_standard_versions(self._request)
        files = self._make_files(excludes, preferred)
        cutoffs, undated = self._choose_dates(plan._replace(locked=frozenset()), preferred)
        try:
            return self._retry_builds(lambda: self._resolve_dated(roots, files, [*cutoffs], undated)).versions
        except UvConflictError as error:
            raise NoSolutionError(f"no stack meets the request:\n{error}") from None

    def _make_files(self, excludes: Sequence[str], preferred: Mapping[str, str]) -> dict[str, Sequence[str]]:
        return {
            "constraints": [one._replace(extras=()).spelled for one in self._request.limits],
            "overrides": [one._replace(extras=()).spelled for one in self._request.settings.overrides],
            "excludes": [*excludes, *self._request.settings.excluded],
            "output-file": [f"{name}=={version}" for name, version in preferred.items()],  # uv prefers these
        }

    def _list_cutoffs(self, first: str, newest_release: str) -> list[str | None]:
        """Later dates are for a package that needs them, and none for an index that gives no dates."""
        dates = (first, shift_date(first, 90), shift_date(first, 365), shift_date(newest_release, 1))
        return [*sorted({min(max(date, first), self._matrix.date) for date in dates}), None]

    def _find_release_date(self, name: str, version: str) -> str:
        catalog = self._matrix.catalog(name)
        return catalog.dates[catalog.nearest(version)] if catalog else ""

    def _needs_building(self, name: str, version: str) -> bool:
        catalog = self._matrix.catalog(name)
        return bool(catalog and catalog.source_only >> catalog.nearest(version) & 1)

    def _list_hidden_dependencies(self, unbuilt: Mapping[str, str]) -> Iterator[Dependency]:
        """The dependencies of the packages that uv is not given, because it would run their setup.py."""
        for name, version in unbuilt.items():
            extras = {extra for one in self._request.wanted if one.name == name for extra in one.extras}
            needs = self._list_dependencies(Package(name, version))
            yield from (need for need in needs if not need.for_extra or need.for_extra in extras)
        for package in self._request.existing.values():
            yield from (package.needs or ()) if package.url else ()

    def _list_dependencies(self, package: Package) -> tuple[Dependency, ...]:
        catalog = self._matrix.catalog(package.name)
        if catalog and (position := catalog.position(package.version)) is not None:
            return catalog.needs(position, self._request.platform)
        return package.needs or ()

    def _list_kept(self, plan: Plan) -> Iterator[str]:
        """The existing packages, except those that only a replaced release needed."""
        existing = self._request.existing
        replaced = [
            p for p in existing.values() if not p.url and plan.versions.get(p.name, p.version) != p.version
        ]
        needs = (need for package in replaced for need in self._list_dependencies(package))
        gone = {*plan.dropped, *(need.name for need in needs if read_exact_version(need))}
        if any(package.name == "torch" for package in replaced):
            gone.update(filter(is_cuda_library, existing))
        return (name for name, package in existing.items() if not package.url and name not in gone)
