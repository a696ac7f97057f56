"""The releases of one package."""

import bisect
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from envdoctor.knowledge import versions
from envdoctor.knowledge.masks import Releases, release_at, runs
from envdoctor.model.facts import Build, Dependency

PYTHONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
ARCHES = ("x86_64", "aarch64")


class Platform(NamedTuple):
    """A Linux target."""

    python: str
    arch: str = "x86_64"
    glibc: str | None = None

    @property
    def position(self) -> int:
        """Its bit in a mask of platforms. An unknown Python counts as the nearest one."""
        return _find_python(self.python) * len(ARCHES) + (self.arch == "aarch64")


@functools.cache
def _find_python(python: str) -> int:
    return min(max(versions.series(python)[1] - 8, 0), len(PYTHONS) - 1)


PLATFORMS = tuple(Platform(python, arch) for python in PYTHONS for arch in ARCHES)


@functools.cache
def normalise_version(version: str) -> str:
    """Equal for "5.0", "5.0.0" and "5.0.0+cu128"."""
    return re.sub(r"(\.0)+(?=$|\.post)", "", versions.public(version))


class DeclaredRequirement(NamedTuple):
    """One line of metadata, with all the releases of the package that have it."""

    name: str
    specifier: str
    extras: Sequence[str]
    for_extra: str  # the extra of the declaring package that asks for it
    platforms: int  # where its marker holds: one bit for each Platform.position
    declared_by: Releases
    admitted: Releases | None  # the releases of `name` in the range; None if it is outside the matrix


class Catalog:
    """All the releases of one package that the matrix holds, the oldest first."""

    def __init__(self, name: str, table: Mapping[str, Any]) -> None:
        self.name = name
        self.versions: list[str] = table["versions"]
        self.dates: list[str] = table["dates"]
        self.everything = Releases((1 << len(self.versions)) - 1)
        self.yanked: Releases = table["yanked"]
        self.prereleases: Releases = table["prereleases"]
        self.source_only: Releases = table["source_only"]
        self.uninstallable: dict[str, str] = table["uninstallable"]
        self.covered: Releases = table.get(
            "covered", self.everything
        )  # those that the rules were written for
        self.unread: Releases = table.get("unread", 0)  # nothing is known of them but their versions
        self.lists_all: bool = table.get("lists_all", False)  # no other version was published
        self.needs = functools.cache(self._list_needs)
        self.list_declared = functools.cache(self._select_declared)
        self._table = table
        self._masks: dict[str, Releases] = table["masks"]  # of the ranges that the matrix itself names
        self._positions: dict[str, int] = dict(zip(table["keys"], range(len(self.versions)), strict=True))

    @functools.cached_property
    def requirements(self) -> list[DeclaredRequirement]:
        return [tuple.__new__(DeclaredRequirement, row) for row in self._table["requirements"]]

    @functools.cached_property
    def _by_extra(self) -> dict[str, list[DeclaredRequirement]]:
        grouped: dict[str, list[DeclaredRequirement]] = {}
        for row in self.requirements:
            grouped.setdefault(row.for_extra, []).append(row)
        return grouped

    def list_requirements(self, extras: Collection[str]) -> list[DeclaredRequirement]:
        """Those of these extras, where "" is the package itself."""
        return [row for extra in sorted(extras) for row in self._by_extra.get(extra, ())]

    def _select_declared(
        self, release: Releases, extra: str, platform: Platform
    ) -> list[DeclaredRequirement]:
        """The requirements of one release, or of one of its extras."""
        return _select_rows(self._by_extra.get(extra, ()), release, platform)

    def with_requirements(self, rows: Sequence[DeclaredRequirement]) -> "Catalog":
        return Catalog(self.name, {**self._table, "requirements": rows})

    def position(self, version: str | None) -> int | None:
        if version is None:
            return None
        return self._positions.get(version if version in self._positions else normalise_version(version))

    def matching(self, specifier: str) -> Releases:
        """The releases in a range. Local parts are ignored: they name a build, not a release."""
        if not specifier:
            return self.everything
        if specifier in self._masks:
            return self._masks[specifier]
        if exact := re.fullmatch(r"===?\s*([0-9.]+(\.post[0-9]+)?)(\+[\w.]+)?", specifier):
            if (position := self.position(exact[1])) is not None:
                return release_at(position)
        return self._masks.setdefault(specifier, select_releases(self.versions, specifier))

    def admits(self, version: str, specifier: str) -> bool | None:
        position = self._positions.get(normalise_version(version))
        if position is None or specifier not in self._masks or "+" in specifier:
            return versions.satisfies(version, specifier)
        return bool(self._masks[specifier] >> position & 1)

    def until(self, date: str) -> Releases:
        """The releases published on or before a date."""
        dates, masks = self._timeline
        return Releases(masks[bisect.bisect_right(dates, date)])

    @functools.cached_property
    def _timeline(self) -> tuple[list[str], list[int]]:
        order = sorted(range(len(self.dates)), key=self.dates.__getitem__)
        return sorted(self.dates), list(
            itertools.accumulate((1 << position for position in order), initial=0)
        )

    def is_newer(self, version: str) -> bool:
        return self.position(version) is None and versions.numbers(version) > versions.numbers(
            self.versions[-1]
        )

    def nearest(self, version: str) -> int:
        """The position of the release, or of the last one before it."""
        position = self.position(version)
        if position is None:
            position = bisect.bisect_right(self.versions, versions.numbers(version), key=versions.numbers) - 1
        return max(position, 0)

    def supports_python(self, platform: Platform) -> Releases:
        return Releases(self._table["python"][platform.position])

    def installable(self, platform: Platform, *, compiling: bool = False) -> Releases:
        """Releases that have a wheel for the platform, or only an sdist. If `compiling`, any sdist counts."""
        sources: Releases = self._table["sdists"] if compiling else self.source_only
        return (self.with_wheel(platform) | sources) & self.supports_python(platform)

    def with_wheel(self, platform: Platform) -> Releases:
        wheels = Releases(0)
        for glibc, mask in self._table["wheels"][platform.position]:
            if platform.glibc is None or versions.numbers(glibc) <= versions.numbers(platform.glibc):
                wheels |= mask
        return wheels

    def _list_needs(
        self, position: int, platform: Platform, *, with_extras: bool = True
    ) -> tuple[Dependency, ...]:
        rows = self.requirements if with_extras else self.list_requirements([""])
        return tuple(
            Dependency(row.name, row.specifier, tuple(row.extras), row.for_extra)
            for row in _select_rows(rows, release_at(position), platform)
        )

    def build(self, position: int, arch: str = "x86_64") -> Build | None:
        """Of the wheel on the default index."""
        for mask, (cuda, sass, ptx, cxx11_abi, nccl) in self._table["builds"].get(arch, ()):
            if mask >> position & 1:
                return Build(cuda, None if sass is None else tuple(sass), tuple(ptx), cxx11_abi, nccl)
        return None

    def describe(self, mask: Releases) -> str:
        """The releases in words, such as "0.7.0 to 0.7.2, 0.8.1"."""
        return ", ".join(
            self.versions[first] if first == last else f"{self.versions[first]} to {self.versions[last]}"
            for first, last in runs(mask & self.everything)
        )


def _select_rows(
    rows: Sequence[DeclaredRequirement], release: Releases, platform: Platform
) -> list[DeclaredRequirement]:
    platform_bit = 1 << platform.position
    return [row for row in rows if row.declared_by & release and row.platforms & platform_bit]


def select_releases(released: list[str], specifier: str) -> Releases:
    specifier = re.sub(r"\+[\w.]+", "", specifier)
    admitted = set(versions.specifier_set(specifier).filter(released, key=versions.parse))  # type: ignore[arg-type]
    return Releases(sum(1 << position for position, version in enumerate(released) if version in admitted))
