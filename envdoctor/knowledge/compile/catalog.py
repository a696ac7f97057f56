"""Turns releases into a Catalog's table, with every marker, tag and range evaluated ahead of time."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import (
    ARCHES,
    PLATFORMS,
    DeclaredRequirement,
    Platform,
    normalise_version,
    select_releases,
)
from envdoctor.knowledge.expressions import MaskOf
from envdoctor.knowledge.markers import build_marker_environment
from envdoctor.knowledge.masks import Releases
from envdoctor.knowledge.release_files import Release
from envdoctor.model.facts import Build

_parse = functools.cache(Requirement)
_LEGACY_GLIBC = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}


def compile_catalog(releases: Sequence[Release], mask_of: MaskOf) -> dict[str, Any]:
    def where(test: Callable[[Release], object]) -> int:
        return sum(1 << position for position, release in enumerate(releases) if test(release))

    builds: dict[str, dict[Build, int]] = {arch: defaultdict(int) for arch in ARCHES}
    for position, release in enumerate(releases):
        for arch, build in zip(ARCHES, (release.build, release.aarch64_build), strict=True):
            if build:
                builds[arch][build] |= 1 << position
    return {
        "versions": [release.version for release in releases],
        "keys": [normalise_version(release.version) for release in releases],
        "dates": [release.date for release in releases],
        "yanked": where(lambda release: release.yanked),
        "prereleases": where(lambda release: versions.is_development(release.version)),
        "sdists": where(lambda release: release.sdist),
        "source_only": where(lambda release: release.sdist and not release.wheels),
        "uninstallable": {
            release.version: release.uninstallable for release in releases if release.uninstallable
        },
        "python": [where(functools.partial(_supports, platform.python)) for platform in PLATFORMS],
        "wheels": [_wheels_by_glibc(releases, platform) for platform in PLATFORMS],
        "builds": {arch: [(mask, build) for build, mask in masks.items()] for arch, masks in builds.items()},
        "masks": {},
        "requirements": _requirements(releases, mask_of),
    }


def compile_full_catalogs(
    covered: Mapping[str, list[Release]],
    others: Mapping[str, list[Release]],
    unread: Mapping[str, str],
    brings: Mapping[str, str],
) -> dict[str, Any]:
    """The sections that predictions use. A release that was not read requires nothing and installs anywhere."""
    published = {}
    for name in sorted({*covered, *others, *unread}):
        bare = (Release(version, "", wheels=("py3-none-any",)) for version in unread.get(name, "").split())
        by_key = {Version(one.version): one for one in (*bare, *others.get(name, ()), *covered.get(name, ()))}
        published[name] = [by_key[key] for key in sorted(by_key)]
    listed = {name: [release.version for release in releases] for name, releases in published.items()}
    mask_of = functools.cache(
        lambda name, specifier: select_releases(listed[name], specifier) if name in listed else None
    )
    tables = {name: compile_catalog(releases, mask_of) for name, releases in published.items()}
    for name, table in tables.items():
        older = [listed[name].index(release.version) for release in others.get(name, ()) if name in covered]
        table["covered"] = -1 << max(older, default=-1) + 1
        table["lists_all"] = name in unread
        table["unread"] = sum(1 << at for at, date in enumerate(table["dates"]) if not date)
        table["dates"] = list(itertools.accumulate(table["dates"], lambda before, date: date or before))
        table["requirements"] = [row for row in table["requirements"] if row.specifier or row.name in listed]
        if table["prereleases"].bit_count() == len(listed[name]):  # installers then take a pre-release
            table["prereleases"] = 0
    needed = {node: dict.fromkeys(names.split(), -1) for node, names in brings.items()}
    for name, releases in published.items():
        needed |= list_needed_names(name, releases)
    return {"full": dict.fromkeys(tables), "full.brings": needed} | {f"full.{n}": tables[n] for n in tables}


def list_needed_names(owner: str, releases: Sequence[Release]) -> dict[str, dict[str, int]]:
    """For the package and each of its extras: what it requires, and in which releases."""
    needed: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for (name, _, extras, extra, _), mask in _group_requirements(releases).items():
        for node in [f"{name}[{each}]" for each in extras] or [name]:
            needed[f"{owner}[{extra}]" if extra else owner][node] |= mask
    return needed


def compile_uninstallable(table: Mapping[str, Any]) -> dict[str, Any]:
    """uninstallable.toml, with a row for each absent name."""
    absent: dict[str, Any] = {}
    for row in table["absent"]:
        shared = {key: row[key] for key in row if key not in ("names", "instead")}
        absent |= dict.fromkeys(row.get("names", "").split(), shared)
        absent |= {name: shared | {"instead": other} for name, other in row.get("instead", {}).items()}
    return {**table, "absent": absent}


def _supports(python: str, release: Release) -> bool:
    # A late patch release stands for its series, so that ">=3.9.2" and "!=3.14.1" admit it.
    return bool(versions.satisfies(f"{python}.50", release.python))


def _wheels_by_glibc(releases: Sequence[Release], platform: Platform) -> list[tuple[str, int]]:
    masks: dict[str, int] = defaultdict(int)
    for position, release in enumerate(releases):
        for tag in release.wheels:
            for glibc in _glibc_floors(tag, platform):
                masks[glibc] |= 1 << position
    return sorted(masks.items())


@functools.cache
def _glibc_floors(tag: str, platform: Platform) -> list[str]:
    """The glibc floor of each way in which the wheel fits the platform."""
    interpreters, abi, systems = tag.split("-")
    minor = versions.series(platform.python)[1]
    older = range(minor + 1)
    accepted = {"py3", *(f"py3{number}" for number in older), f"cp3{minor}"}
    if "abi3" in abi.split("."):
        accepted |= {f"cp3{number}" for number in older}
    if accepted.isdisjoint(interpreters.split(".")) or abi.endswith("t"):
        return []
    floors = []
    for system in systems.split("."):
        family = system.removesuffix(f"_{platform.arch}")
        if system == "any" or family == "linux":
            floors.append("0")
        elif family in _LEGACY_GLIBC:
            floors.append(_LEGACY_GLIBC[family])
        elif match := re.fullmatch(r"manylinux_(\d+)_(\d+)", family):
            floors.append(f"{match[1]}.{match[2]}")
    return floors


@functools.cache
def _platforms_by_extra(marker: str) -> dict[str, int]:
    if not marker:
        return {"": (1 << len(PLATFORMS)) - 1}
    parsed = Marker(marker)
    return {
        canonicalize_name(extra): sum(
            1 << platform.position
            for platform in PLATFORMS
            if parsed.evaluate({**build_marker_environment(platform), "extra": extra})
        )
        for extra in re.findall(r'extra == "([^"]+)"', marker) or [""]
    }


def _requirements(releases: Sequence[Release], mask_of: MaskOf) -> list[DeclaredRequirement]:
    rows = sorted(_group_requirements(releases).items())
    declared = (DeclaredRequirement(*key, Releases(mask), mask_of(*key[:2])) for key, mask in rows)
    # An extra's requirements matter only where they name a package of the matrix.
    return [row for row in declared if not row.for_extra or row.admitted is not None]


def _group_requirements(releases: Sequence[Release]) -> dict[tuple[str, str, tuple[str, ...], str, int], int]:
    declared_by: dict[str, int] = defaultdict(int)
    for position, release in enumerate(releases):
        for text in release.requires:
            declared_by[text] |= 1 << position
    rows: dict[tuple[str, str, tuple[str, ...], str, int], int] = defaultdict(int)
    for text, mask in declared_by.items():
        try:
            requirement = _parse(text)
        except InvalidRequirement:
            continue  # a few old releases declare ranges that no current installer reads
        name, specifier = canonicalize_name(requirement.name), str(requirement.specifier)
        extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
        for extra, platforms in _platforms_by_extra(str(requirement.marker or "")).items():
            if platforms:
                rows[name, specifier, extras, extra, platforms] |= mask
    return rows
