"""Finds the packages that the training code imports, or that its settings need, and a set of pins lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from envdoctor.commands.pin.types import PinRequest, Pins
from envdoctor.inputs.aliases import normalise_name
from envdoctor.knowledge.imports import list_providers
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import list_missing_packages
from envdoctor.model.facts import Location, Requirement
from envdoctor.resolve.corrections import Correction
from envdoctor.resolve.repair import list_absent_helpers


def _find_unprovided(request: PinRequest, installed: Collection[str]) -> dict[str, Location]:
    files = request.job.code.files.values() if request.job.code else ()
    present = {*installed, *request.names, *request.settings.excluded}
    gone = {one.old.name for one in request.corrections if one.old and not one.new}
    return {
        module: place
        for module, place in reversed([pair for file in files for pair in file.required])
        if ("." not in module or list_providers(module))
        and present.isdisjoint({normalise_name(module)} - gone | {*list_providers(module)})
    }


def find_imported_packages(request: PinRequest, installed: Collection[str]) -> dict[str, Correction]:
    """Anyone can upload a package under a module's name, so the matrix or another file must know the name."""
    elsewhere = request.job.code.requested if request.job.code else frozenset()
    return {
        name: Correction(
            None,
            Requirement(name),
            f"{place.path}:{place.line} imports {module}, and the requirements lack it",
        )
        for module, place in sorted(_find_unprovided(request, installed).items())
        for name in list_providers(module)[:1] or elsewhere & {normalise_name(module)}
    }


def list_additions(pins: Pins, matrix: Matrix) -> list[Correction]:
    request = pins.request
    added = find_imported_packages(request, pins.versions)
    for finding in pins.report.findings:
        # The plan is made before the set is complete, when such an error is only a warning.
        lacking = list_missing_packages(matrix.rules[finding.rule]) if finding.severity == "error" else []
        for name in (*list_absent_helpers(finding, matrix), *filter(finding.subjects.__contains__, lacking)):
            if name not in {*pins.versions, *request.names, *request.settings.excluded}:
                added.setdefault(name, Correction(None, Requirement(name), finding.message))
    return list(added.values())


def list_unknown_imports(request: PinRequest, installed: Collection[str]) -> Iterator[str]:
    for module, place in sorted(_find_unprovided(request, installed).items()):
        yield f"{module} ({place.path}:{place.line})"
