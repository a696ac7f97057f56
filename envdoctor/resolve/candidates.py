"""The packages that a request can reach, their choices, and what their metadata forbids."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Catalog, DeclaredRequirement, Platform
from envdoctor.knowledge.indexes import TORCH_PACKAGES
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.markers import applies
from envdoctor.knowledge.masks import (
    ABSENT,
    ANY_CHOICE,
    NO_CHOICE,
    NO_RELEASES,
    Choices,
    Releases,
    bits,
    choice_at,
    choices_of,
    position_of,
    release_at,
    releases_of,
    union,
)
from envdoctor.model.facts import Install, Package, Requirement
from envdoctor.resolve.installers import Need
from envdoctor.resolve.problem import REQUESTED, REQUIRES, Incompatibility, Reason, Terms, rule_out
from envdoctor.rules.builds import is_index_build, name_index_build
from envdoctor.rules.infer import is_cuda_library

FindCatalog = Callable[[str], Catalog | None]
PRERELEASE = "is a pre-release"


def pinned_version(requirement: Requirement) -> str | None:
    match = re.search(r"(?:^|,)\s*===?\s*([\w.+!-]+)\s*(?:,|$)", requirement.specifier)
    return match[1] if match else None


class CandidateSet:
    """The packages that may be chosen, with the choices for each (`domains`) and what their metadata forbids."""

    def __init__(
        self,
        matrix: Matrix,
        platform: Platform,
        roots: Terms,
        *,
        fixed: Mapping[str, Package] = {},
        extras: Mapping[str, Collection[str]] = {},
        unbound: Collection[str] = (),
        torch_build: str = "",
        reach: bool = True,
        find_catalog: FindCatalog | None = None,
    ) -> None:
        """`roots` are the choices open to the packages to start from, and `fixed` packages have no choice.

        Declared ranges on `unbound` packages are ignored. Without `reach`, only the roots may be chosen.
        """
        self.matrix, self.platform, self.fixed, self.torch_build = matrix, platform, fixed, torch_build
        self.domains: dict[str, Choices] = {}
        self.catalogs: dict[str, Catalog] = {}
        self.declared: list[Incompatibility] = []
        self.displacing: list[Incompatibility] = []  # choices for which an unbound package would have to move
        self.extras_read: dict[str, set[str]] = {}  # "" is the package itself
        self._unbound, self._reach, self._find_catalog = unbound, reach, find_catalog or matrix.catalog
        # An installer chooses a predicted neighbour again to fit, so no range on it needs testing.
        stated = {name for name in fixed if fixed[name].basis not in ("predicted", "guessed")}
        self._held = stated | (fixed.keys() & matrix.packages.keys())
        self._pending: list[str] = []
        # What a package that must be installed leaves open to another. Other releases need not be read.
        self._possible: dict[str, Choices] = {}
        # For a package and one release: the choices of other packages that ask for exactly that release.
        self._pinned_by: dict[str, dict[Releases, dict[str, Choices]]] = {}
        for name, choices in roots.items():
            self.admit(name, choices)
        for package in fixed.values():
            for need in package.needs or ():
                self._require(package.name, {}, need.name, need.specifier, None)
        self.explore(extras)

    def admit(self, name: str, choices: Choices = ANY_CHOICE) -> bool:
        """Adds a package that may be chosen. Returns whether it is one."""
        if name not in self.domains and name not in self.fixed and (catalog := self._find_catalog(name)):
            self.catalogs[name] = catalog
            self.domains[name] = choices & (choices_of(catalog.everything) | ABSENT)
            self._pending.append(name)
        return name in self.domains

    def explore(self, extras: Mapping[str, Collection[str]] = {}) -> None:
        """Reads the requirements of the packages admitted since the last call."""
        while self._pending:
            owner = self._pending.pop(0)
            self._read(owner, _expand_extras(self.catalogs[owner], extras.get(owner, ())), {})

    def _read(self, owner: str, active: Collection[str], given: Terms) -> None:
        """The owner's requirements under the `active` extras, which the `given` choices ask of it."""
        self.extras_read.setdefault(owner, set()).update(active)
        domain = self.domains[owner] & self._possible.get(owner, ANY_CHOICE)
        platform_bit = 1 << self.platform.position
        other_build = self._is_from_torch_index(owner)
        for row in self.catalogs[owner].list_requirements(active):
            name, choices = row.name, choices_of(row.declared_by) & domain
            if not (choices and row.platforms & platform_bit) or name == owner:
                continue
            if (row.admitted is None and name not in self._held) or (other_build and is_cuda_library(name)):
                continue
            asking = {**given, owner: choices}
            self._require(owner, asking, name, row.specifier, row.admitted)
            if choices == domain and not given and row.admitted and name not in self._unbound:
                self._possible[name] = self._possible.get(name, ANY_CHOICE) & choices_of(row.admitted)
            if row.extras and self._reach and name in self.domains and name not in asking:
                self._read(name, _expand_extras(self.catalogs[name], row.extras) - {""}, asking)

    def _require(
        self, owner: str, asking: Terms, name: str, specifier: str, admitted: Releases | None
    ) -> None:
        reason = _make_reason(owner, name)
        if name in self._unbound and name not in self.fixed:
            specifier, admitted = "", None
        if name in self.fixed:
            version = self.fixed[name].version if name in self._held else None
            if asking and specifier and version and self.matrix.admits(name, version, specifier) is False:
                found = self.displacing if name in self._unbound else self.declared
                found.append(Incompatibility(asking, reason))
        elif name in self.domains or (self._reach and self.admit(name)):
            admitted = self.catalogs[name].matching(specifier) if admitted is None else admitted
            if asking and specifier.startswith("==") and admitted.bit_count() == 1:
                pinned_by = self._pinned_by.setdefault(name, {}).setdefault(admitted, {})
                pinned_by[owner] = pinned_by.get(owner, NO_CHOICE) | asking[owner]
            if refused := asking.get(name, self.domains[name]) & ~choices_of(admitted):
                self.declared.append(Incompatibility({**asking, name: refused}, reason))

    def list_needs(self, node: str, choice: Choices) -> list[Need]:
        """What one release, or an extra of it such as "ray[default]", asks of the packages that may be chosen."""
        owner, _, extra = node.removesuffix("]").partition("[")
        needs = [Need(owner, "==", choice, choice)] if extra else []
        for row in self.catalogs[owner].list_declared(releases_of(choice), extra, self.platform):
            if row.name in self.domains:
                is_free = row.name in self._unbound or row.admitted is None
                admitted = self.catalogs[row.name].everything if is_free else row.admitted or NO_RELEASES
                nodes = {row.name, *(f"{row.name}[{each}]" for each in row.extras)} - {node}
                specifier, declared_by = "" if is_free else row.specifier, choices_of(row.declared_by)
                needs += [
                    Need(name, specifier, choices_of(admitted), declared_by) for name in sorted(nodes)[::-1]
                ]
        if order := self.matrix.policy["requirement_order"].get(owner):
            names = order.split()
            needs.sort(key=lambda need: names.index(need.name if need.name in names else "*"))
        return needs if self._reach else []

    def request(self, requirement: Requirement, *, required: bool = True) -> Incompatibility:
        """Forbids what is outside the requirement's range. If `required`, the package must be installed too."""
        admitted = choices_of(self.catalogs[requirement.name].matching(requirement.specifier))
        reason = Reason(REQUESTED, requirement.spelled, requirement=requirement)
        return Incompatibility({requirement.name: ~(admitted if required else admitted | ABSENT)}, reason)

    def list_unavailable(
        self, pinned: Collection[str], *, compiling: bool, kept: Mapping[str, Choices] = {}
    ) -> Iterator[Incompatibility]:
        """Releases that an installer cannot take, or takes only when they are kept or pinned exactly."""
        python, arch, glibc = self.platform
        target = f"Python {python} on {arch}" + (f" with glibc {glibc}" if glibc else "")
        for name, catalog in self.catalogs.items():
            unasked = NO_RELEASES if name in pinned else ~releases_of(kept.get(name, NO_CHOICE))
            for releases, why in ((catalog.yanked, "was yanked"), (catalog.prereleases, PRERELEASE)):
                yield from self._rule_out_unless_pinned(
                    name, releases & unasked & releases_of(self.domains[name]), why
                )
            supported = catalog.supports_python(self.platform)
            installable = catalog.installable(self.platform, compiling=compiling)
            causes = [
                (~supported, f"does not support Python {python}"),
                (supported & ~installable, f"has no wheel for {target}"),
            ]
            for version, why in catalog.uninstallable.items():
                causes.append((release_at(catalog.versions.index(version)), f"cannot be installed: {why}"))
            for releases, why in causes:
                if choices := choices_of(releases) & self.domains[name]:
                    yield rule_out(name, choices, why)

    def _rule_out_unless_pinned(self, name: str, releases: Releases, why: str) -> Iterator[Incompatibility]:
        for release, unless in self._pinned_by.get(name, {}).items() if releases else ():
            if release & releases:
                releases &= ~release
                terms, reason = rule_out(name, choices_of(release), why)
                yield Incompatibility({**terms, **{owner: ~unless[owner] for owner in unless}}, reason)
        if releases:
            yield rule_out(name, choices_of(releases), why)

    def list_too_new(self, install: Install) -> Iterator[Incompatibility]:
        """Releases that uv's exclude-newer hides."""
        for name, catalog in self.catalogs.items() if install.exclude_newer else ():
            if day := install.cutoff_of(name):
                yield rule_out(
                    name,
                    choices_of(~catalog.until(day)),
                    f"was published after {day}, the date in exclude-newer",
                )

    def select_built_with(self, name: str, torch_range: str) -> Choices:
        """The releases of torch in a range, or those of a companion that came out together with them."""
        torch = self._find_catalog("torch")
        if name == "torch" or not torch:
            return choices_of(self.catalogs[name].matching(torch_range))
        days = {torch.dates[position] for position in bits(torch.matching(torch_range))}
        return union(choice_at(at) for at, day in enumerate(self.catalogs[name].dates) if day in days)

    def version(self, name: str, choice: Choices) -> str:
        version = self.catalogs[name].versions[position_of(choice)]
        if not self._is_from_torch_index(name):
            return version
        return name_index_build(name, version, self.torch_build, self.platform.arch, self.matrix)

    def _is_from_torch_index(self, name: str) -> bool:
        return bool(self.torch_build) and name in TORCH_PACKAGES

    def date(self, name: str, choice: Choices) -> str:
        return self.catalogs[name].dates[position_of(choice)]

    def chosen_versions(self, chosen: Terms) -> dict[str, str]:
        return {name: self.version(name, choice) for name, choice in chosen.items() if choice != ABSENT}

    def choice(self, package: Package) -> Choices:
        """NO_CHOICE if the matrix lacks this release."""
        position = self.catalogs[package.name].position(package.version)
        return NO_CHOICE if position is None else choice_at(position)


@functools.cache
def _make_reason(owner: str, name: str) -> Reason:
    return Reason(REQUIRES, subjects=(owner, name))


def find_catalogs(install: Install, find: FindCatalog, platform: Platform) -> FindCatalog:
    """`find`, with the requirements that the install's settings replace or exclude."""

    def find_changed(name: str) -> Catalog | None:
        if name in install.excluded or not (catalog := find(name)):
            return None
        rows = [row for row in catalog.requirements if row.name not in install.excluded]
        for _, version, requirements, is_complete in (one for one in install.redeclared if one.name == name):
            releases = catalog.matching(version and f"=={version}")
            names = {one.name for one in requirements}
            rows = [
                row._replace(declared_by=row.declared_by & ~releases)
                if is_complete or row.name in names
                else row
                for row in rows
            ]
            for one in (one for one in requirements if applies(one.marker, platform)):
                admitted = other.matching(one.specifier) if (other := find(one.name)) else None
                rows.append(
                    DeclaredRequirement(one.name, one.specifier, one.extras, "", -1, releases, admitted)
                )
        return catalog.with_requirements(rows)

    return functools.cache(find_changed) if install.redeclared or install.excluded else find


def _expand_extras(catalog: Catalog, asked: Iterable[str]) -> set[str]:
    """The extras asked for, and those that they ask of the same package."""
    active = {"", *asked}
    own = [row for row in catalog.requirements if row.name == catalog.name] if len(active) > 1 else []
    while more := {extra for row in own if row.for_extra in active for extra in row.extras} - active:
        active |= more
    return active


def collect_extras(requirements: Iterable[Requirement]) -> dict[str, set[str]]:
    extras: dict[str, set[str]] = {}
    for one in requirements:
        extras.setdefault(one.name, set()).update(one.extras)
    return extras


def is_foreign(requirement: Requirement, matrix: Matrix, find: FindCatalog | None = None) -> bool:
    """Whether it asks for something other than a release that the matrix holds."""
    catalog = (find or matrix.catalog)(requirement.name)
    if catalog is None or (requirement.url and not requirement.specifier):
        return True
    local = versions.local(pinned_version(requirement) or "")
    if local and not is_index_build(local):
        return True
    return not (
        catalog.matching(requirement.specifier)
        or versions.specifier_set(requirement.specifier).is_unsatisfiable()
    )


def is_release(package: Package, matrix: Matrix, find: FindCatalog | None = None) -> bool:
    """Whether it is a release that the matrix holds, and not one built elsewhere."""
    catalog = (find or matrix.catalog)(package.name)
    return catalog is not None and not package.url and catalog.position(package.version) is not None
