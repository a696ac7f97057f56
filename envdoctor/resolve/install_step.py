"""One run of an installer, on top of what is installed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.hardware import cuda_of_local
from envdoctor.knowledge.indexes import TORCH_PACKAGES, find_source
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import (
    ABSENT,
    NO_CHOICE,
    Choices,
    Releases,
    choices_of,
    position_of,
    split,
    union,
)
from envdoctor.model.facts import Build, Dependency, Install, Location, Observation, Package
from envdoctor.resolve.candidates import (
    PRERELEASE,
    CandidateSet,
    collect_extras,
    find_catalogs,
    is_foreign,
    is_release,
    pinned_version,
)
from envdoctor.resolve.installers import Need, Request, UvSearch, follow_pip, has_upper_bound
from envdoctor.resolve.problem import Incompatibility, Terms, list_broken, rule_out
from envdoctor.resolve.solver import Search, solve
from envdoctor.rules.builds import UNKNOWN_BUILD, find_torch_index_build, name_index_build
from envdoctor.rules.infer import is_cuda_library, read_exact_version, select_build_dependencies

Packages = Mapping[str, Package]


def choose_as_installer(
    candidates: CandidateSet, incompatibilities: Sequence[Incompatibility], order: Sequence[str], kept: Terms
) -> Terms | None:
    """As pip and uv choose: what is installed if it fits, or else the newest, in the order asked."""

    def strategy(search: Search) -> None:
        def choose(name: str) -> None:
            search.choose(name, chain([kept.get(name, NO_CHOICE)], split(search.domains[name] & ~ABSENT)))

        search.complete(order, choose)

    return solve(candidates.domains, incompatibilities, strategy)


class InstallStep:
    """All the install's requirements name published releases. `foreign` are the others that it installs."""

    def __init__(
        self,
        install: Install,
        installed: Packages,
        foreign: Packages,
        platform: Platform,
        driver_cuda: str,
        matrix: Matrix,
    ) -> None:
        self._install, self._installed, self._platform, self._matrix = install, installed, platform, matrix
        self._foreign, self._driver_cuda = foreign, driver_cuda
        self._find_catalog = find_catalogs(install, matrix.full_catalog, platform)
        self._source = functools.cache(lambda name: find_source(name, install, matrix.hardware.indexes))
        self.requested = {one.name: one for one in install.requirements}
        self._overridden = {one.name for one in install.overrides}
        limits = [one for one in install.constraints if not is_foreign(one, matrix, self._find_catalog)]
        self.pins = {one.name: one for one in (*limits, *install.requirements) if pinned_version(one)}
        self._roots = self._list_roots()
        self.disputed: set[str] = set()
        self.candidates = candidates = self._collect_candidates()
        self.kept = {
            name: candidates.choice(package)
            for name, package in installed.items()
            if name in candidates.domains
            and not (install.reinstall or (install.upgrade and name in self.requested))
        }
        # A range that names a pre-release lets the installer take one.
        named = {one.name for one in install.requirements if versions.is_development(one.specifier)}
        self._unavailable = [
            *candidates.list_unavailable({*self.pins, *named}, compiling=True, kept=self.kept)
        ]
        hidden = [*candidates.list_too_new(install), *self._list_missing_builds()]
        self._limits = [
            *map(candidates.request, install.requirements),
            *(candidates.request(one, required=False) for one in limits if one.name in candidates.domains),
            # What is installed already need not be on the index.
            *(
                one._replace(terms={n: mask & ~self.kept.get(n, NO_CHOICE) for n, mask in one.terms.items()})
                for one in hidden
            ),
            *candidates.declared,
        ]

    def _list_roots(self) -> dict[str, Choices]:
        """Going back beyond the covered releases counts as a conflict, unless uv does it or a pin is as old."""
        stack, roots = self._matrix.policy["stack"], dict[str, Choices]()
        known = [
            (one, catalog) for one in self._install.requirements if (catalog := self._find_catalog(one.name))
        ]
        goes_back = self._install.installer == "uv" or any(
            one.name in stack
            and pinned_version(one)
            and not catalog.matching(one.specifier) & catalog.covered
            for one, catalog in known
        )
        for one, catalog in known:
            asked = catalog.matching(one.specifier)
            if one.name in stack and not (goes_back or pinned_version(one)):
                asked = asked & catalog.covered or asked
            roots[one.name] = roots.get(one.name, NO_CHOICE) | choices_of(asked)
        return roots

    def _collect_candidates(self) -> CandidateSet:
        install, roots = self._install, self._roots
        # What an earlier step installed from elsewhere stays, as long as this one does not name it.
        fixed = {
            name: package._replace(needs=None)
            for name, package in self._installed.items()
            if name not in roots and not is_release(package, self._matrix, self._find_catalog)
        }
        unbound = self._overridden | (fixed.keys() - self._foreign.keys())
        if self._has_other_torch_build():
            # Another build of a release may ask for other CUDA libraries than the default wheel does.
            unbound.update(filter(is_cuda_library, (*roots, *fixed)))
        if install.no_deps:
            unbound.update(roots, self._foreign)
        self._unbound = frozenset(unbound)
        return CandidateSet(
            self._matrix,
            self._platform,
            roots,
            fixed=fixed,
            extras=collect_extras(install.requirements),
            unbound=unbound,
            reach=not install.no_deps,
            find_catalog=self._find_catalog,
        )

    def _has_other_torch_build(self) -> bool:
        source, pin, had = self._source("torch"), self.pins.get("torch"), self._installed.get("torch")
        named = (pin and pinned_version(pin)) or "", (had and had.version) or ""
        return bool(source.build or not source.is_known or any(map(versions.local, named)))

    def _list_torch_builds(self, name: str = "torch") -> list[str]:
        """The builds that the installer looks for, the one that it prefers first."""
        if (build := self._source(name).build) != "auto":
            return [build]
        newest = versions.numbers(self._driver_cuda)[:1]
        builds = sorted(self._matrix.hardware.indexes["torch"], reverse=True)
        return [one for one in builds if versions.numbers(cuda_of_local(one) or "")[:1] <= newest]

    def _list_missing_builds(self) -> Iterator[Incompatibility]:
        for name in self.candidates.domains.keys() & TORCH_PACKAGES:
            source, builds = self._source(name), self._list_torch_builds(name)
            if source.is_only and source.is_known and builds:
                ranges = (self._matrix.hardware.indexes["torch"].get(build, "") for build in builds)
                held = union(self.candidates.select_built_with(name, each) for each in ranges)
                yield rule_out(name, ~held & ~ABSENT, f"is not on PyTorch's {' or '.join(builds)} index")

    @functools.cached_property
    def _problem(self) -> object:
        """All that decides the solution. The lines that it came from do not."""
        lines = tuple(one._replace(origin=None) for one in self._install.requirements)
        return (
            (self._install._replace(requirements=lines), self._platform, self._matrix, self._unbound),
            tuple(tuple(one.terms.items()) for one in (*self._unavailable, *self._limits)),
            tuple(self.candidates.domains.items()),
            tuple(self.kept.items()),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InstallStep) and self._problem == other._problem

    def __hash__(self) -> int:
        return hash(self._problem)

    def solve(self) -> Terms | None:
        """Also fills `disputed`: where requests limit each other, installers differ on which one goes back."""
        chosen, self.disputed = _solve_once(self)
        return chosen

    def follow_installers(self) -> tuple[Terms | None, set[str]]:
        disputed: set[str] = set()
        request = self._build_request()
        if (by_pip := self._choose(follow_pip(request))) is None:
            return None, disputed
        if self._install.prerelease:  # the requirements of a pre-release are not known
            disputed = self.find_affected(by_pip, set(self._list_behind_prerelease(by_pip)))
        if self._install.installer == "pip":
            return by_pip, disputed
        tried = UvSearch(request).follow()
        is_same = all(choice == by_pip.get(name, choice) for name, choice in tried.items())
        by_uv = by_pip if is_same else self._choose(tried) or by_pip
        disputed |= {name for name in by_pip if by_pip[name] != by_uv[name]}
        return by_uv if self._install.installer == "uv" else by_pip, disputed

    def _list_behind_prerelease(self, chosen: Terms) -> Iterator[str]:
        for name, choice in chosen.items():
            allowed = choices_of(self.candidates.catalogs[name].prereleases) & self.candidates.domains[name]
            if choice != ABSENT and allowed > choice:
                yield name

    def _choose(self, tried: Terms) -> Terms | None:
        order = [*(name for name in tried if "[" not in name), *self.candidates.domains]
        limits = [*self._unavailable, *self._limits]
        return choose_as_installer(self.candidates, limits, order, {**self.kept, **tried})

    def _build_request(self) -> Request:
        candidates = self.candidates
        offered = {name: choices & ~ABSENT for name, choices in candidates.domains.items()}
        for terms, _ in self._limits:
            if len(terms) == 1:
                ((name, refused),) = terms.items()
                offered[name] &= ~refused
        other_python = {}
        for name, catalog in candidates.catalogs.items():
            kept = self.kept.get(name, NO_CHOICE)
            offered[name] &= choices_of(~(catalog.yanked | catalog.prereleases)) | kept
            other_python[name] = offered[name] & choices_of(~catalog.supports_python(self._platform))
            offered[name] &= choices_of(catalog.installable(self._platform, compiling=True))
        needs = [
            Need(name, one.specifier, self._roots[one.name] & ~candidates.request(one).terms[one.name])
            for one in self._install.requirements
            for name in (one.name, *(f"{one.name}[{extra}]" for extra in one.extras))
        ]
        return Request(needs, functools.cache(candidates.list_needs), offered, other_python, self.kept)

    def list_built(self, chosen: Terms) -> Iterator[str]:
        """The packages that the step builds from source, because no index has a wheel of them."""
        for name, choice in chosen.items():
            if choice in (ABSENT, self.kept.get(name)):
                continue
            if not choice & choices_of(self.candidates.catalogs[name].with_wheel(self._platform)):
                line = self.requested.get(name)
                if not (line and line.url) and not self._source(name).may_hold_more:
                    yield name

    def list_unbounded(self, chosen: Terms, names: Iterable[str]) -> set[str]:
        """Those of these packages whose newest release neither the request nor a pinned package rules out."""
        needs = [
            need for name in self.pins.keys() & chosen.keys() for need in self._list_needs(name, chosen[name])
        ]
        unbounded = chosen.keys() & names
        for name, specifier in (one[:2] for each in (needs, self._install.requirements) for one in each):
            if name in unbounded and has_upper_bound(specifier):
                catalog = self.candidates.catalogs[name]
                newest = next(split(choices_of(catalog.everything & ~catalog.prereleases)))
                if choices_of(catalog.matching(specifier)) < newest:
                    unbounded.remove(name)
        return unbounded

    def find_affected(self, chosen: Terms, names: set[str]) -> set[str]:
        """These packages, and those whose version follows from the release that one of them gets."""
        affected = [name for name in chosen if name in names and name not in self.pins]
        for name in affected:
            needs = self._list_needs(name, chosen[name])
            bounded = {need.name for need in needs if has_upper_bound(need.specifier)}
            affected += (bounded & chosen.keys()).difference(affected, self.pins)
        return set(affected)

    def _list_needs(self, name: str, choice: Choices) -> tuple[Dependency, ...]:
        catalog = self.candidates.catalogs[name]
        return (
            () if choice == ABSENT else catalog.needs(position_of(choice), self._platform, with_extras=False)
        )

    def find_replaced(self, chosen: Terms) -> set[str]:
        """The packages that came from elsewhere in an earlier step, and that the chosen releases do not accept."""
        earlier = self.candidates.fixed.keys() - self._foreign.keys() - self._overridden
        if not earlier or self._install.no_deps:
            return set()
        refused = {one.reason.subjects[1] for one in list_broken(self.candidates.displacing, chosen)}
        # After an exact pin, a package of unknown version has that version, whether or not it was replaced.
        if unknown := {name for name in earlier if not self._installed[name].version}:
            needs = (need for name in chosen for need in self._list_needs(name, chosen[name]))
            refused |= unknown & {need.name for need in needs if read_exact_version(need)}
        return refused & earlier

    @functools.cached_property
    def failure(self) -> Observation:
        """Why the step has no solution."""
        from envdoctor.resolve.explain import report_unsatisfiable

        candidates, causes = self.candidates, [*self._unavailable, *self._limits]
        may_fit_preview = self._may_fit_preview()
        # A conflict that holds on every Python is the one to report.
        if choose_as_installer(candidates, self._limits, list(candidates.domains), {}) is None:
            causes = self._limits
        # With the requests as the only limits on their packages, the explanation can name them.
        for name, choices in self._roots.items():
            candidates.domains[name] = (
                choices
                | ABSENT
                | candidates.request(self.requested[name]).terms[name]
                & choices_of(candidates.catalogs[name].everything)
            )
        found = report_unsatisfiable(candidates, causes)
        if may_fit_preview:
            found = found._replace(
                detail=f"{found.detail} uv may avoid this with a pre-release, and pip does not."
            )
        is_known = all(self._source(name).is_known for name in found.subjects)
        is_certain = is_known and not (self._may_fit_older(found) or may_fit_preview)
        return found._replace(
            max_severity="error" if is_certain else "warning", fix=self._name_other_indexes()
        )

    def _name_other_indexes(self) -> str:
        """The advice for a pinned torch that the chosen index of PyTorch does not have."""
        pin, source = self.pins.get("torch"), self._source("torch")
        version, held = (pin and pinned_version(pin)) or "", self._matrix.hardware.indexes["torch"]
        builds = [
            build for build, releases in held.items() if version and versions.satisfies(version, releases)
        ]
        if not (builds and source.is_only and source.build in held) or source.build in builds:
            return ""
        return f"Use PyTorch's {' or '.join(builds)} index, which has torch {version}."

    def _may_fit_preview(self) -> bool:
        """Unlike pip, uv takes a pre-release when no release fits. Those of a coming release may ask for less."""
        if self._install.installer not in ("uv", ""):
            return False
        candidates, limits = self.candidates, list(self._limits)
        for one in self._unavailable:
            if one.reason.text == PRERELEASE:
                catalog = candidates.catalogs[name := one.reason.subjects[0]]
                released = Releases((1 << (catalog.everything & ~catalog.prereleases).bit_length()) - 1)
                one = one._replace(terms={**one.terms, name: one.terms[name] & choices_of(released)})
            limits.append(one)
        return choose_as_installer(candidates, limits, list(candidates.domains), {}) is not None

    def _may_fit_older(self, conflict: Observation) -> bool:
        """Whether an installer would also try releases that `_list_roots` left out."""
        return any(
            choices_of(self.candidates.catalogs[name].matching(self.requested[name].specifier))
            & ~self._roots[name]
            for name in conflict.subjects
            if name in self._roots
        )

    def list_packages(self, chosen: Terms, guessed: set[str]) -> Iterator[Package]:
        """The packages that the step installs, and those that it keeps and pins."""
        torch = (
            self._name_build("torch", chosen["torch"], guessed)
            if chosen.get("torch", ABSENT) != ABSENT
            else self._installed.get("torch")
        )
        has_other_cuda = torch is not None and bool(
            torch.build or find_torch_index_build(torch.version or "", self._platform.arch, self._matrix)
        )
        for name, choice in chosen.items():
            if choice == ABSENT or (choice == self.kept.get(name) and name not in self.pins):
                continue
            if has_other_cuda and is_cuda_library(name) and name not in self.requested:
                continue  # only torch's default wheel would bring it
            package = self._name_build(name, choice, guessed)
            needs = None
            if name in self._matrix.packages:
                declared = self._list_needs(name, choice)
                needs = tuple(
                    need
                    for need in select_build_dependencies(
                        package, declared, self._platform.arch, self._matrix
                    )
                    if need.name not in self._overridden
                    and not (has_other_cuda and is_cuda_library(need.name))
                )
            yield package._replace(origin=self._locate(package), needs=needs)

    def _name_build(self, name: str, choice: Choices, guessed: set[str]) -> Package:
        """The package as its index gives it, or as it is installed if that fits."""
        pin, source = self.pins.get(name), self._source(name)
        version = (pin and pinned_version(pin)) or self.candidates.version(name, choice)
        if choice == self.kept.get(name) and not versions.local(version):
            return self._installed[name]._replace(basis="stated") if pin else self._installed[name]
        is_guess = name in guessed or not source.is_known or source.build == "auto"
        package = Package(name, version, basis="stated" if pin else "guessed" if is_guess else "predicted")
        if versions.local(version) or name not in (*TORCH_PACKAGES, "vllm"):
            return package
        if not source.is_known:
            return package._replace(build=Build(cuda_of_local(source.build)))
        build = source.build and (source.build if name == "vllm" else self._find_index_build(name, choice))
        if not build:
            return package if build == "" else package._replace(build=UNKNOWN_BUILD)
        named = name_index_build(name, version, build, self._platform.arch, self._matrix)
        return package._replace(version=named, build=None if "+" in named else Build(cuda_of_local(build)))

    def _find_index_build(self, name: str, choice: Choices) -> str | None:
        """The build of torch or of a companion. Empty for the default wheel, and None if it is not known."""
        builds, select = self._list_torch_builds(name), self.candidates.select_built_with
        rows = list(self._matrix.hardware.torch_builds(self._platform.arch))
        for build in builds:
            if not build.startswith("cu") or any(
                row.local == build and choice & select(name, row.releases) for row in rows
            ):
                return build
        ranges = (self._matrix.hardware.indexes["torch"].get(build, "") for build in builds)
        return None if not builds or any(choice & select(name, each) for each in ranges) else ""

    def _locate(self, package: Package) -> Location | None:
        """The line that asks for the package, or else the first file of the install."""
        line = self.pins.get(package.name) or self.requested.get(package.name)
        text = f"{line.spelled if line else package.name} resolves to {package.version}"
        if line and line.origin:
            return line.origin if package.name in self.pins else line.origin._replace(text=text)
        paths = [one.origin.path for one in self._install.requirements if one.origin]
        return Location(paths[0], None, text) if paths else None


# The same step often stands in several files, and a plan tries it again after other earlier steps.
_solve_once = functools.lru_cache(maxsize=256)(InstallStep.follow_installers)
