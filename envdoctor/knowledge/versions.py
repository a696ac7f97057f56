"""Version arithmetic. packaging is imported on first use, as most checks need only the matrix's masks."""

from __future__ import annotations

import functools
import re
from operator import eq, ge, gt, le, lt, ne
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

_PLAIN = r"[0-9]{1,18}(?:\.[0-9]{1,18})*"
_COMPARE = {"<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne}


def public(version: str) -> str:
    return version.partition("+")[0]


def local(version: str) -> str:
    return version.partition("+")[2]


@functools.cache
def numbers(version: str) -> tuple[int, ...]:
    """The leading dotted numbers, without trailing zeros: (5, 15) for "5.15.0-107-generic"."""
    leading = re.match(_PLAIN, version)
    parts = [int(part) for part in leading[0].split(".")] if leading else []
    while parts and not parts[-1]:
        parts.pop()
    return tuple(parts)


def series(version: str) -> tuple[int, ...]:
    """Major and minor."""
    return (*numbers(version), 0, 0)[:2]


@functools.cache
def parse(version: str) -> Version | None:
    from packaging.version import InvalidVersion, Version

    try:
        return Version(version)
    except InvalidVersion:
        return None


@functools.cache
def specifier_set(specifier: str) -> SpecifierSet:
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(specifier, prereleases=True)


@functools.cache
def satisfies(version: str, specifier: str) -> bool | None:
    """As an installer judges it. None for text that is no version."""
    clauses = [re.fullmatch(rf"([<>]=?|[=!]=)({_PLAIN})", clause) for clause in specifier.split(",")]
    if all(clauses) and re.fullmatch(_PLAIN, version):
        return all(_COMPARE[one[1]](numbers(version), numbers(one[2])) for one in clauses if one)
    parsed = parse(version)
    return None if parsed is None else parsed in specifier_set(specifier)


@functools.cache
def is_development(version: str) -> bool:
    return re.search(r"[0-9][._-]?(a|b|c|rc|dev|alpha|beta|pre)", public(version)) is not None


def neighbours(version: str) -> tuple[str, str]:
    """For a development build: a version just below its release, and that release."""
    release = numbers(version) or (0, 0, 1)
    below = (*release[:-1], release[-1] - 1, 99999)
    return ".".join(map(str, below)), ".".join(map(str, release))
