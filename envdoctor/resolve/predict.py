"""What a fresh install of a request would get, worked out from the matrix alone."""

from __future__ import annotations

import functools

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import PYTHONS, Catalog, Platform
from envdoctor.knowledge.hardware import cuda_of_local
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.markers import applies
from envdoctor.knowledge.masks import ABSENT, choices_of
from envdoctor.model.facts import (
    NCCL_WHEELS,
    Build,
    Facts,
    Install,
    Observation,
    Package,
    Requirement,
    Severity,
    Unchecked,
    UnstatedTarget,
)
from envdoctor.model.keys import Key
from envdoctor.redaction import redact_url
from envdoctor.resolve.branches import replace_branches
from envdoctor.resolve.candidates import is_foreign, is_release, pinned_version
from envdoctor.resolve.install_step import InstallStep
from envdoctor.resolve.installers import has_upper_bound
from envdoctor.resolve.preinstalled import list_preinstalled
from envdoctor.resolve.problem import Terms
from envdoctor.resolve.refusals import (
    Refusal,
    find_build_failure,
    find_refusal,
    list_contradictions,
    report_refusal,
)
from envdoctor.rules.infer import infer_hardware, platform_of
from envdoctor.wording import format_list


def predict_install(facts: Facts, matrix: Matrix) -> Facts:
    """The facts with the packages that their installs would bring."""
    return _predict_releases(replace_branches(facts, matrix), matrix)._replace(installs=facts.installs)


def _predict_releases(facts: Facts, matrix: Matrix) -> Facts:
    target = infer_hardware(facts, matrix)
    attempts, given = [], tuple({**list_preinstalled(facts, matrix), **facts.packages}.items())
    for python in _list_pythons(facts, matrix):
        platform, cuda = platform_of(target, python), target.text(Key.DRIVER_CUDA) or ""
        attempt = _predict(facts.installs, given, platform, cuda, matrix)
        if not any(attempt.obstacles):
            return attempt.finish(facts)
        attempts.append(attempt)
    return min(attempts, key=lambda attempt: attempt.obstacles).finish(facts)


def _list_pythons(facts: Facts, matrix: Matrix) -> list[str]:
    """The versions to try, in order."""
    if stated := facts.text(Key.PYTHON):
        return [stated]
    usual: list[str] = matrix.policy["pythons"]
    if not (allowed := ",".join(filter(None, (install.requires_python for install in facts.installs)))):
        return usual
    fitting = [
        one for one in PYTHONS if any(versions.satisfies(f"{one}.{patch}", allowed) for patch in range(30))
    ]
    return [one for one in usual if one in fitting] or fitting or usual


@functools.lru_cache(maxsize=256)  # the stacks of a repository often start with the same steps
def _solve_step(
    install: Install,
    installed: tuple[tuple[str, Package], ...],
    foreign: tuple[tuple[str, Package], ...],
    platform: Platform,
    driver_cuda: str,
    matrix: Matrix,
) -> tuple[InstallStep, Terms | None]:
    step = InstallStep(install, dict(installed), dict(foreign), platform, driver_cuda, matrix)
    return step, step.solve()


class _Prediction:
    """Runs all the installs of a stack in order, for one platform."""

    def __init__(
        self,
        installs: tuple[Install, ...],
        given: tuple[tuple[str, Package], ...],
        platform: Platform,
        driver_cuda: str,
        matrix: Matrix,
    ) -> None:
        self._platform, self._driver_cuda, self._matrix = platform, driver_cuda, matrix
        self._given, self._packages = dict(given), dict(given)
        self._observations: list[Observation] = []
        self._unchecked: list[Unchecked] = []
        self._outside: dict[str, None] = {}  # requested, but not covered
        self._has_unknown_limits = False  # something was installed whose requirements are not known
        self._capped: set[str] = set()  # those that another build of a known package may hold back
        self._has_unpinned = False
        self._failed_step: InstallStep | None = None
        self._has_failed_build = False
        self._compiles = False  # a pinned release has no wheel for this Python
        self._steps = 0
        self._has_image = False  # no command names the content of an earlier step
        self._has_old_pip = versions.series(platform.python) < (3, 9) or any(
            one.name == "pip" and has_upper_bound(one.specifier)
            for each in installs
            for one in each.requirements
        )
        for install in installs:
            if not self._failed_step:  # a build stops at the step that fails
                self._steps += 1
                self._run(install)
                self._has_image |= not install.installer

    @property
    def obstacles(self) -> tuple[bool, ...]:
        """What another Python may avoid, the most severe first."""
        return self._failed_step is not None, self._has_failed_build, self._compiles

    def finish(self, given: Facts) -> Facts:
        observations, unchecked = (
            [*given.observations, *self._observations],
            [*given.unchecked, *self._unchecked],
        )
        if self._failed_step:
            observations.append(self._failed_step.failure)
        if self._outside:
            unchecked.append(Unchecked(format_list(list(self._outside), most=6), "outside the matrix"))
        if self._has_unpinned and not given.text(Key.PYTHON):
            why = f"none was stated: unpinned versions are those for {self._platform.python}"
            unchecked.append(UnstatedTarget("Python", why))
        was_partial = given.packages and given.completeness != "all"
        contents = None
        if (given.code or given.jobs) and not (was_partial or self._failed_step):
            from envdoctor.resolve.contents import list_contents

            present = {name: Package(name) for name in given.omitted} | self._packages
            contents = list_contents(given.installs, present, self._matrix)
        return given._replace(
            contents=contents,
            packages=dict(self._packages),
            completeness="partial"
            if was_partial or self._failed_step or self._has_unknown_limits or self._capped
            else "predicted",
            observations=tuple(observations),
            unchecked=tuple(unchecked),
        )

    def _run(self, install: Install) -> None:
        requirements, limits, overrides = (
            [one for one in lines if applies(one.marker, self._platform) and one.name not in install.excluded]
            for lines in (install.requirements, install.constraints, install.overrides)
        )
        if install.uninstall:
            for one in requirements:
                self._packages.pop(one.name, None)
            return
        replaced = {one.name: one for one in overrides}
        requirements = [replaced.get(one.name, one)._replace(extras=one.extras) for one in requirements]
        self._note_unchecked(requirements)
        requirements = [one for one in requirements if one.name and not self._is_satisfied(one, install)]
        self._check_lines(requirements, install)
        others = (one for one in requirements if is_foreign(one, self._matrix, self._matrix.full_catalog))
        foreign = {one.name: self._take_as_written(one, install) for one in others}
        self._packages.update(foreign)
        if known := tuple(one for one in requirements if one.name not in foreign):
            self._resolve(install._replace(requirements=known, constraints=(*limits, *overrides)), foreign)

    def _note_unchecked(self, requirements: list[Requirement]) -> None:
        for one in requirements:
            if not one.name:
                self._has_unknown_limits = True
                if "://" not in (one.url or ""):  # The user's own file or project often pins them.
                    self._doubt_main_libraries()
                what = (one.origin.text if one.origin else "") or redact_url(one.url or "")
                self._unchecked.append(Unchecked(what, "what it installs is not known"))
            elif one.name not in self._matrix.packages and (not one.url or "://" in one.url):
                self._outside[one.name] = None

    def _is_satisfied(self, one: Requirement, install: Install) -> bool:
        """Whether a package that came from elsewhere meets the requirement, so that the installer leaves it."""
        had = self._packages.get(one.name)
        if (
            not had
            or one.url
            or install.upgrade
            or install.reinstall
            or is_release(had, self._matrix, self._matrix.full_catalog)
        ):
            return False
        if had.version:
            return not one.specifier or bool(versions.satisfies(had.version, one.specifier))
        pin = pinned_version(one)
        return not one.specifier or (bool(had.url) and (not pin or versions.is_development(pin)))

    def _take_as_written(self, one: Requirement, install: Install) -> Package:
        """A requested package that is not a release of the default index, or whose releases are not known."""
        if self._limits_others(one.name) and not one.is_expanded:
            self._add_unknown_limits(one)
        build = (
            Build(cuda_of_local(install.torch_backend))
            if one.name == "torch" and one.url and install.torch_backend
            else None
        )
        return Package(
            one.name, pinned_version(one), one.origin, url=one.url and redact_url(one.url), build=build
        )

    def _add_unknown_limits(self, one: Requirement) -> None:
        """A build from source most likely has upper bounds on the same packages as some release of it."""
        catalog = self._matrix.full_catalog(one.name)
        if catalog and catalog.requirements:
            rows = (row for row in catalog.requirements if row.for_extra in ("", *one.extras))
            self._capped.update([one.name], (row.name for row in rows if has_upper_bound(row.specifier)))
        else:
            self._has_unknown_limits = True
            self._doubt_main_libraries()

    def _doubt_main_libraries(self) -> None:
        """A step with unknown requirements may replace them."""
        for name in self._packages.keys() & self._matrix.policy["main_libraries"]:
            if self._packages[name].basis == "predicted":
                self._packages[name] = self._packages[name]._replace(basis="guessed")

    def _limits_others(self, name: str) -> bool:
        return name in self._matrix.policy["constraining"] or name in self._matrix.policy["main_packages"]

    def _check_lines(self, requirements: list[Requirement], install: Install) -> None:
        refused: dict[Refusal, list[Requirement]] = {}
        for one in requirements:
            had = self._packages.get(one.name)
            if not (had and had.version == pinned_version(one) is not None):
                if refusal := find_refusal(one, install, self._platform, self._matrix):
                    refused.setdefault(refusal, []).append(one)
        for one, refusal in list_contradictions([one for one in requirements if one.name in self._outside]):
            refused.setdefault(refusal, []).append(one)
        for refusal, lines in refused.items():
            # A list of installed packages often names a special build, which an earlier command provides.
            pins = [pinned_version(one) or "" for one in lines]
            is_special = any(versions.is_development(pin) or versions.local(pin) for pin in pins)
            may_be_installed = self._has_unknown_limits or (is_special and not install.installer)
            found = report_refusal(refusal, lines, is_certain=refusal.is_certain or not may_be_installed)
            # The command that installs this file is not in sight, and most likely names the index.
            needs_index = not install.installer and all(map(versions.local, pins))
            is_note = needs_index and not refusal.is_certain
            self._observations.append(found._replace(max_severity="note") if is_note else found)

    def _resolve(self, install: Install, foreign: dict[str, Package]) -> None:
        installed, elsewhere = tuple(self._packages.items()), tuple(foreign.items())
        step, chosen = _solve_step(
            install, installed, elsewhere, self._platform, self._driver_cuda, self._matrix
        )
        self._check_pins(step, chosen)
        if chosen is None and (wheels := [one for one in install.requirements if one.url]):
            # A wheel from a file or a URL may have other requirements than the release that it is named after.
            foreign = foreign | {one.name: self._take_as_written(one, install) for one in wheels}
            self._packages.update(foreign)
            others = tuple(one for one in install.requirements if one.name not in foreign)
            self._resolve(install._replace(requirements=others), foreign)
        elif chosen is None:
            self._failed_step = step
            twice = {one.name for one, _ in list_contradictions(install.requirements)}
            for name, pin in step.pins.items():
                if name in step.requested:
                    self._packages[name] = Package(
                        name, None if name in twice else pinned_version(pin), pin.origin
                    )
        elif replaced := step.find_replaced(chosen):
            removed = {name: self._packages.pop(name) for name in replaced}
            self._resolve(install, foreign)
            self._packages |= {name: Package(name) for name in removed.keys() - self._packages.keys()}
            self._check_image_torch(removed.get("torch"))
        else:
            had_torch = "torch" in self._packages
            self._record(step, chosen)
            for package in (
                self._packages[name] for name in step.list_built(chosen) if name in self._packages
            ):
                if package.name in self._matrix.policy["built_with_torch"]:
                    self._check_torch_for_build(package, install, had_torch=had_torch)
                else:
                    self._check_build(package, install)

    def _check_build(self, package: Package, install: Install) -> None:
        name, version = package.name, package.version or ""
        if refusal := find_build_failure(name, version, install, self._platform, self._matrix):
            self._has_failed_build = True
            line = Requirement(name, f"=={version}", origin=package.origin)
            is_certain = package.basis != "guessed" and not self._has_unknown_limits
            self._observations.append(report_refusal(refusal, [line], is_certain=is_certain))

    def _check_torch_for_build(self, package: Package, install: Install, *, had_torch: bool) -> None:
        if install.installer not in ("pip", "uv") or (
            install.no_build_isolation and install.installer == "uv"
        ):
            return
        if had_torch and install.no_build_isolation:
            return
        if install.no_build_isolation:
            why = "before torch is installed"
            # A package that is not known may have brought torch, and a first command may run in an old environment.
            is_certain = self._steps > 1 and all(map(self._matrix.full_catalog, self._outside))
        else:
            why = "without --no-build-isolation"
            in_image = package.origin is not None and "dockerfile" in package.origin.path.lower()
            may_be_old_pip = self._has_image or (had_torch and (in_image or self._has_old_pip))
            is_certain = install.installer == "uv" or not may_be_old_pip
        severity: Severity = "error" if is_certain else "warning"
        if install.no_build_isolation and (self._has_unknown_limits or self._capped):
            severity = "note"  # a project from source nearly always brings torch
        elif self._has_unknown_limits and self._has_image:
            severity = "warning"
        origins = (package.origin,) if package.origin else ()
        summary = f"{install.installer} cannot build {package.name} {why}"
        self._observations.append(
            Observation("build-without-torch", summary, (package.name,), origins, max_severity=severity)
        )

    def _record(self, step: InstallStep, chosen: Terms) -> None:
        catalogs = step.candidates.catalogs
        unread = [name for name, choice in chosen.items() if choice & choices_of(catalogs[name].unread)]
        self._has_unknown_limits |= any(map(self._limits_others, unread))
        limited = self._capped.union(*(self._list_capped(catalogs[name]) for name in unread))
        if self._has_unknown_limits:
            limited = limited.union(self._matrix.policy["stack"], self._matrix.policy["often_limited"])
        guessed = step.disputed | step.find_affected(chosen, step.list_unbounded(chosen, limited))
        packages = list(step.list_packages(chosen, guessed))
        if any(package.name in NCCL_WHEELS for package in packages):  # it overwrites the other wheels' file
            for name in self._packages.keys() & NCCL_WHEELS:
                if chosen.get(name, ABSENT) == ABSENT:
                    del self._packages[name]
        for package in packages:
            self._has_unpinned |= package.basis != "stated" and package.name in self._matrix.packages
            self._packages[package.name] = package

    def _list_capped(self, catalog: Catalog) -> list[str]:
        """A release that was not read most likely limits the same packages as the oldest one that was."""
        read = catalog.everything & ~catalog.unread
        needs = (
            catalog.needs((read & -read).bit_length() - 1, self._platform, with_extras=False) if read else ()
        )
        return [need.name for need in needs if has_upper_bound(need.specifier)]

    def _check_pins(self, step: InstallStep, chosen: Terms | None) -> None:
        for name, pin in step.pins.items():
            if name not in step.requested and (chosen or {}).get(name, ABSENT) == ABSENT:
                continue
            catalog = step.candidates.catalogs[name]
            release = catalog.matching(pin.specifier)
            self._compiles |= not release & catalog.installable(self._platform)
            if chosen and release & catalog.yanked and name in self._matrix.policy["stack"]:
                summary = f"{name} {pinned_version(pin)} was yanked"
                origins = (pin.origin,) if pin.origin else ()
                seen = Observation("yanked-release", summary, (name,), origins)
                self._observations += [] if seen in self._observations else [seen]

    def _check_image_torch(self, had: Package | None) -> None:
        """An image's own torch has a build, because its CUDA is known."""
        torch = self._packages.get("torch")
        if had and had.url and had.build and torch and torch.version:
            summary = f"torch {torch.version} replaces the base image's own torch {had.version}"
            origins = tuple(one.origin for one in (torch, had) if one.origin)
            self._observations.append(Observation("image-torch-replaced", summary, ("torch",), origins))


# A check predicts the same install again for each target, each script and each fix that it tries.
_predict = functools.lru_cache(maxsize=64)(_Prediction)
