"""Repairs the pins that the resolver cannot choose: withdrawn releases, and packages outside the matrix."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import starmap

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Catalog, Platform
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import bits
from envdoctor.model.facts import Facts, Package, Requirement
from envdoctor.model.findings import Finding
from envdoctor.resolve.candidates import is_release, pinned_version
from envdoctor.resolve.preferences import find_much_older
from envdoctor.resolve.refusals import fails_to_build


def choose_nearest(published: Sequence[str], version: str) -> str:
    """The release just before or just after. It is the one in the same series, or else the later one."""
    target = versions.numbers(version)
    ordered = sorted(published, key=versions.numbers)
    later = [each for each in ordered if versions.numbers(each) >= target]
    pair = [*later[:1], *ordered[: len(ordered) - len(later)][-1:]]
    return max(
        pair, key=lambda each: [versions.numbers(each)[:size] == target[:size] for size in (1, 2)], default=""
    )


def list_neighbour_pins(
    findings: Sequence[Finding], facts: Facts, platform: Platform, matrix: Matrix
) -> Iterator[Requirement]:
    """For each such pin that stops an install: the nearest release that fits the other pins."""
    stated = _StatedVersions(facts, platform, matrix)
    blamed = {name for finding in findings if finding.rule == "unsatisfiable" for name in finding.subjects}
    # An installer names only its first conflict, so the other pins of that step are tested too.
    steps = ({one.name for one in install.requirements} for install in facts.installs)
    beside = set[str]().union(*(names for names in steps if names & blamed))
    names = [
        name for name in stated.pins if name in blamed or (name in beside and stated.list_refusing(name))
    ]
    catalogs = list(filter(None, map(matrix.full_catalog, names)))
    covered = [one for one in catalogs if is_release(Package(one.name, stated.pins[one.name]), matrix)]
    others = [one for one in catalogs if one not in covered]
    for catalog in others:
        stated.move(catalog)
    for catalog in others:
        stated.move(catalog, to_accept_others=True)
    # The resolver does not read the ranges of packages outside the matrix.
    for catalog in covered:
        is_unbuildable = fails_to_build(catalog.name, stated.pins[catalog.name], platform, matrix)
        if is_unbuildable or stated.list_refusing(catalog.name).keys() - matrix.packages.keys():
            stated.move(catalog)
    for name in names:
        if stated.held[name] != stated.pins[name]:
            yield Requirement(name, f"=={stated.held[name]}")
        elif not matrix.full_catalog(name) and (ranges := stated.list_refusing(name)):
            yield Requirement(name, ",".join(sorted(set(ranges.values()))))  # its releases are not known


class _StatedVersions:
    """`pins` are the user's exact versions. `held` are all stated versions, with the moves so far."""

    def __init__(self, facts: Facts, platform: Platform, matrix: Matrix) -> None:
        self._platform, self._matrix = platform, matrix
        self.pins = {one.name: pin for one in facts.requirements if (pin := pinned_version(one))}
        stated = (one for one in facts.packages.values() if one.basis == "stated")
        self.held = {one.name: one.version for one in stated if one.version} | self.pins
        self._read_ranges = functools.cache(self._find_ranges)

    def _find_ranges(self, name: str, version: str) -> dict[str, str]:
        catalog = self._matrix.full_catalog(name)
        if not catalog or (position := catalog.position(version)) is None:
            return {}
        needs = catalog.needs(position, self._platform, with_extras=False)
        return {need.name: need.specifier for need in needs if need.specifier}

    def _list_asked(self, name: str) -> dict[str, str]:
        """The range that each held package asks of this one."""
        ranges = {other: self._read_ranges(other, version) for other, version in self.held.items()}
        return {other: each[name] for other, each in ranges.items() if name in each}

    def _refuses(self, name: str, specifier: str) -> bool:
        return name in self.held and self._matrix.admits(name, self.held[name], specifier) is False

    def list_refusing(self, name: str) -> dict[str, str]:
        return {other: each for other, each in self._list_asked(name).items() if self._refuses(name, each)}

    def _accepts_others(self, name: str, version: str) -> bool:
        return not any(starmap(self._refuses, self._read_ranges(name, version).items()))

    def move(self, catalog: Catalog, *, to_accept_others: bool = False) -> None:
        """To the nearest release that the others accept, if there is one."""
        name = catalog.name
        allowed = catalog.installable(self._platform) & ~(catalog.yanked | catalog.prereleases)
        for specifier in self._list_asked(name).values():
            allowed &= catalog.matching(specifier)
        if name in self._matrix.policy["uninstallable"]["unbuildable"]:
            allowed &= ~catalog.unread  # only assumed to have a wheel
        allowed = allowed & ~catalog.source_only or allowed
        if released := catalog.dates[catalog.nearest(self.pins[name])]:
            allowed = allowed & ~find_much_older(catalog, released) or allowed
        options = {catalog.versions[at] for at in bits(allowed)} - {self._matrix.policy["hollow"].get(name)}
        if to_accept_others and not self._accepts_others(name, self.held[name]):
            # An older series may accept them only because its code is years older.
            recent = (each for each in options if versions.series(each) >= versions.series(self.pins[name]))
            options = {each for each in recent if self._accepts_others(name, each)} or options
        self.held[name] = choose_nearest(sorted(options), self.pins[name]) or self.held[name]
