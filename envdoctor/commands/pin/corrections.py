"""Corrects the lines of a file that no installer can meet as they are written. It needs no network."""

from __future__ import annotations

import os
from collections.abc import Sequence

from envdoctor.commands.pin.types import PinRequest
from envdoctor.knowledge import versions
from envdoctor.knowledge.imports import list_providers
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.markers import applies
from envdoctor.model.facts import Install, Requirement
from envdoctor.resolve.branches import is_upstream_branch
from envdoctor.resolve.candidates import pinned_version
from envdoctor.resolve.corrections import Correction, correct_name, drop_build


def correct_lines(
    request: PinRequest, lines: Sequence[Requirement], install: Install, matrix: Matrix
) -> tuple[PinRequest, list[Requirement]]:
    """The request with a record of each correction, and the lines to use."""
    corrections = list(request.corrections)
    kept: list[Requirement] = []
    has_index = bool(install.indexes or install.package_indexes or install.torch_backend or request.options)
    for one in lines:
        found = None
        if applies(one.marker, request.platform):
            found = correct_name(one, matrix) or (
                _correct_url(one, request.last_change, matrix)
                if one.url
                else _correct_version(one, has_index, matrix)
            )
        corrections += [found] if found else []
        kept += filter(None, [found.new if found else one])
    return request._replace(corrections=tuple(corrections)), kept


def is_gone(url: str) -> bool:
    """`pip freeze` records the path that a package was installed from, which may be on another machine."""
    from urllib.parse import unquote

    path = unquote(url.removeprefix("file://").partition("#")[0])
    return url.startswith("file:///") and "$" not in url and not os.path.exists(path)


def _correct_url(one: Requirement, last_change: str, matrix: Matrix) -> Correction | None:
    if last_change and is_gone(one.url or "") and not one.editable:
        # Anyone can upload a package under a private package's name, so only a known name goes to the index.
        version = ".".join(map(str, versions.numbers(pinned_version(one) or "")))
        new = one._replace(url=None, specifier=version and f"=={version}")
        is_known = one.name in matrix.packages or list_providers(one.name.replace("-", "_"))
        return Correction(one, new if is_known else None, "the path is not on this machine")
    catalog = matrix.full_catalog(one.name)
    if not (last_change and catalog and is_upstream_branch(one, matrix)):
        return None
    later = (
        version
        for version, date in zip(catalog.versions, catalog.dates, strict=True)
        if date > last_change and len(versions.numbers(version)) <= 2 and not versions.is_development(version)
    )
    if not (version := next(later, "")):
        return None
    why = f"this is the release that the branch became after the code's last change, {last_change}"
    return Correction(one, one._replace(url=None, editable=False, specifier=f"=={version}"), why)


def _correct_version(one: Requirement, has_index: bool, matrix: Matrix) -> Correction | None:
    version, catalog = pinned_version(one) or "", matrix.catalog(one.name)
    if versions.local(version).startswith("cu") and not has_index:
        return drop_build(one)
    release = version.partition(".dev")[0]
    if catalog and catalog.position(version) is None and catalog.position(release) is not None:
        return Correction(one, one._replace(specifier=f"=={release}"), "that version was never published")
    return None
