"""Which packages an install may bring, by name alone. It also covers those whose versions are not predicted."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Contents, Install, Package


def list_contents(
    installs: Sequence[Install], packages: Mapping[str, Package], matrix: Matrix
) -> Contents | None:
    """None if something that is asked for may bring anything, as an image or a project from git may."""
    brings, pending = matrix.section("full.brings"), list(packages)
    unknown: dict[str, None] = {}
    for install in (install for install in installs if not install.uninstall):
        is_conda = install.installer == "conda"
        pending += matrix.policy["conda"]["brings"] if is_conda else ()
        for one in install.requirements:
            nodes = [one.name, *(f"{one.name}[{extra}]" for extra in one.extras)]
            is_known = matrix.full_catalog(one.name) or all(node in brings for node in nodes)
            is_tool = is_conda and re.fullmatch(matrix.policy["conda"]["not_python"], one.name)
            if not (is_known or is_tool or one.is_expanded or (one.name and install.no_deps)):
                if one.url or not one.name:
                    return None
                unknown[one.name] = None
            if one.origin and "dockerfile" in one.origin.path.lower():  # its base image may hold anything
                return None
            pending += nodes
    seen: set[str] = set()
    for node in pending:
        if node not in seen:
            seen.add(node)
            package = packages.get(node.partition("[")[0])
            pending += _list_brought(
                node, package.version if package and package.basis != "guessed" else None, matrix
            )
    return Contents(frozenset(node for node in seen if "[" not in node), tuple(unknown))


@functools.cache
def _list_brought(node: str, version: str | None, matrix: Matrix) -> list[str]:
    """What this release requires, or what any release does if it is not certain which."""
    name = node.partition("[")[0]
    catalog = matrix.full_catalog(name) if version else None
    position = catalog.position(version) if catalog else None
    releases = -1 if not catalog or position is None or catalog.unread >> position & 1 else 1 << position
    needed = matrix.section("full.brings").get(node, {})
    return [name, *(other for other, mask in needed.items() if mask & releases)]
