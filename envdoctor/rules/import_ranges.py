"""Finds the imports that only some releases of a package outside the API index can satisfy."""

from __future__ import annotations

import re
from collections.abc import Iterator

from envdoctor.knowledge import versions
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import Code
from envdoctor.model.facts import Facts, Observation, Requirement


def list_needed_ranges(code: Code | None) -> list[Requirement]:
    """Each has the import as its origin. Scripts that need different ranges of one package give none."""
    imported = {
        pair for file in (code.files.values() if code else ()) for pair in file.required if "." in pair[0]
    }
    needed: dict[str, dict[str, Requirement]] = {}
    for text, known in load_matrix().section("imports")["ranges"].items() if imported else ():
        name, specifier = re.split("(?=[<>])", text)
        prefixes = tuple(f"{each}." for each in known)
        if places := [place for dotted, place in imported if f"{dotted}.".startswith(prefixes)]:
            needed.setdefault(name, {})[specifier] = Requirement(name, specifier, origin=min(places))
    return [one for ranges in needed.values() if len(ranges) == 1 for one in ranges.values()]


def check_import_ranges(facts: Facts) -> Iterator[Observation]:
    for need in list_needed_ranges(facts.code):
        asked = [one.specifier for one in facts.requirements if one.name == need.name and not one.url]
        package = facts.packages.get(need.name)
        if version := package and package.version:
            is_wrong, has = versions.satisfies(version, need.specifier) is False, f"the stack has {version}"
            is_certain = package is not None and package.basis != "guessed"
        else:
            is_open = bool(asked) and not re.search("<|[=~]=", "".join(asked))
            is_wrong, has = (
                is_open and need.specifier.startswith("<"),
                "a fresh install gets its newest release",
            )
            is_certain = is_wrong and not _may_be_limited(need.name, facts)
        if is_wrong and need.origin:
            yield Observation(
                "code-needs-release",
                f"The code needs {need.spelled}, and {has}",
                (need.name,),
                (need.origin,),
                fix=f"Require {need.spelled}, or change the import.",
                max_severity="error" if is_certain else "warning",
            )


def _may_be_limited(name: str, facts: Facts) -> bool:
    """Whether another package of the install may require it, and so hold it back."""
    if facts.may_install is None:
        return True
    brings = load_matrix().section("full.brings")
    extras = (f"{one.name}[{extra}]" for one in facts.requirements for extra in one.extras)
    return any(name in brings.get(node, ()) for node in (*facts.may_install, *extras))
