"""Requirements that an installer refuses whatever else is asked: what does not exist, and what cannot be built."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import PYTHONS, Catalog, Platform
from envdoctor.knowledge.indexes import find_source
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import bits
from envdoctor.model.facts import Install, Observation, Requirement
from envdoctor.resolve.candidates import pinned_version
from envdoctor.rules.builds import is_index_build
from envdoctor.wording import format_list

_MOST_LINES = 4
_SUBJECT = "{name}"  # in a cause that several packages share


class Refusal(NamedTuple):
    why: str  # the same for lines that have the same cause
    fix: str
    is_certain: bool = True  # False if a package that is installed already would satisfy the line


def find_refusal(one: Requirement, install: Install, platform: Platform, matrix: Matrix) -> Refusal | None:
    """Why the installer stops at this line, though it may never have to choose a version."""
    if one.url:
        if re.match(r"file:///.*_\d{10,}/work\b", one.url):
            why = "`pip freeze` wrote the folder in which conda built the package. No other machine has it."
            return Refusal(why, "Keep only the name, or write the list with `pip list --format=freeze`.")
        return None
    table, pin = matrix.policy["uninstallable"], pinned_version(one) or ""
    source = find_source(one.name, install, matrix.hardware.indexes)
    if (row := table["absent"].get(one.name)) and (row.get("is_never_installed") or not source.may_hold_more):
        if install.installer != "conda":
            return Refusal(f"{_SUBJECT} {row['why']}", _word_fix(row), row.get("is_never_installed", False))
    if source.may_hold_more or not source.is_known:
        return None
    local = versions.local(pin)
    if local and install.no_deps and one in install.overrides:
        return None  # A lock holds the address of each file.
    if local and local == install.torch_backend and not install.installer:
        return None  # a base image holds it
    if local and is_index_build(local) and one.name != "vllm":
        if local == source.build or source.build == "auto" or any(local in url for url in install.indexes):
            return None
        why = f"Only PyTorch's {local} index has +{local} builds, and this install does not use it."
        return Refusal(why, f"Add --extra-index-url https://download.pytorch.org/whl/{local}", False)
    if local or (one.specifier.startswith("===") and not versions.parse(pin)):
        why = "This version names a build that was made elsewhere. The package index has no such builds."
        return Refusal(why, "Pin a published release, or install that build first.", False)
    if catalog := matrix.full_catalog(one.name):
        return _find_unpublished(catalog, pin, matrix) if pin else None
    if one.name in table["unbuildable"] and (pin or not one.specifier):
        return find_build_failure(one.name, pin or "9999", install, platform, matrix)
    return None


def _find_unpublished(catalog: Catalog, pin: str, matrix: Matrix) -> Refusal | None:
    if not catalog.lists_all or catalog.position(pin) is not None:
        return None
    if catalog.is_newer(pin) and pin not in matrix.policy["withdrawn"].get(catalog.name, ()):
        return None
    hollow = matrix.policy["hollow"].get(catalog.name)
    nearest = _list_nearest([one for one in catalog.versions if one != hollow], pin)
    return Refusal(
        f"The package index has no {catalog.name} {pin}: it was withdrawn, or never published.",
        f"Pin {nearest} instead." if nearest else "Remove it, or install it from its source.",
        False,
    )


def _list_nearest(released: Sequence[str], version: str) -> str:
    """The releases on each side of a version."""
    usable = [one for one in released if not versions.is_development(one)]
    at = bisect.bisect_left(usable, versions.numbers(version), key=versions.numbers)
    return " or ".join(usable[max(at - 1, 0) : at + 1])


def fails_to_build(name: str, version: str, platform: Platform, matrix: Matrix) -> bool:
    """Whether the release has no wheel for the platform, and its build is known to fail there."""
    row, catalog = matrix.policy["uninstallable"]["unbuildable"].get(name), matrix.full_catalog(name)
    if row is None or (catalog and catalog.matching(f"=={version}") & catalog.with_wheel(platform)):
        return False
    limits = (version, row.get("releases", "")), (platform.python, row.get("pythons", ""))
    return all(versions.satisfies(*limit) for limit in limits)


def find_build_failure(
    name: str, version: str, install: Install, platform: Platform, matrix: Matrix
) -> Refusal | None:
    if install.no_build_isolation or not fails_to_build(name, version, platform, matrix):
        return None
    row, catalog = matrix.policy["uninstallable"]["unbuildable"][name], matrix.full_catalog(name)
    if not catalog:
        return Refusal(row["why"], _word_fix(row), False)
    later = (
        catalog.matching(f">{version}") & catalog.installable(platform) & ~(catalog.yanked | catalog.unread)
    )
    built = [
        catalog.versions[at]
        for at in bits(later)
        if not fails_to_build(name, catalog.versions[at], platform, matrix)
    ]
    older = (platform._replace(python=one) for one in PYTHONS[: platform.position // 2][::-1])
    python = next((one.python for one in older if not fails_to_build(name, version, one, matrix)), "")
    is_named = any(one.name == name for one in install.requirements)
    other = (
        built and f"{name} {built[-1]} or later"
        if is_named
        else "a later release of the package that needs it"
    )
    fixes = ", or ".join(filter(None, (python and f"Python {python}", other or "")))
    why = f"{name} {version} has no wheel for Python {platform.python}. {row['why']}"
    return Refusal(why, f"Use {fixes}." if fixes else _word_fix(row), False)


def _word_fix(row: dict[str, str]) -> str:
    return (
        f"Ask for {row['instead']} instead." if "instead" in row else row.get("fix", "Use another release.")
    )


def list_contradictions(requirements: Sequence[Requirement]) -> Iterator[tuple[Requirement, Refusal]]:
    """Lines that ask for one package in ranges that have no version in common."""
    first: dict[str, Requirement] = {}
    for one in requirements:
        other = first.setdefault(one.name, one) if one.specifier and not one.url else one
        if (
            other is not one
            and versions.specifier_set(f"{other.specifier},{one.specifier}").is_unsatisfiable()
        ):
            refusal = Refusal(f"No version of {one.name} is in both ranges.", "Remove one of the lines.")
            yield from ((other, refusal), (one, refusal))


def report_refusal(refusal: Refusal, lines: Sequence[Requirement], *, is_certain: bool) -> Observation:
    return Observation(
        "unsatisfiable",
        f"{format_list([one.spelled for one in lines], most=_MOST_LINES)} cannot be installed",
        tuple(dict.fromkeys(one.name for one in lines)),
        tuple(one.origin for one in lines[:_MOST_LINES] if one.origin),
        refusal.why.replace(_SUBJECT, "Each of these" if lines[1:] else lines[0].name),
        refusal.fix,
        "error" if is_certain else "warning",
    )
