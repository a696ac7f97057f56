"""Finds the packages that the training code imports and a set of pins lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from envdoctor.commands.pin.types import Correction, PinRequest
from envdoctor.inputs.aliases import normalise_name
from envdoctor.knowledge.imports import list_providers
from envdoctor.model.facts import Location, Requirement


def _find_unprovided(request: PinRequest, installed: Collection[str]) -> dict[str, Location]:
    files = request.job.code.files.values() if request.job.code else ()
    present = {*installed, *request.names, *request.settings.excluded}
    return {
        module: place
        for module, place in reversed([pair for file in files for pair in file.required])
        if ("." not in module or list_providers(module))
        and present.isdisjoint([normalise_name(module), *list_providers(module)])
    }


def list_additions(request: PinRequest, installed: Collection[str]) -> list[Correction]:
    """Anyone can upload a package under a module's name, so the matrix or another file must know the name."""
    elsewhere = request.job.code.requested if request.job.code else frozenset()
    added = {
        name: Correction(
            None,
            Requirement(name),
            f"{place.path}:{place.line} imports {module}, and the requirements lack it",
        )
        for module, place in sorted(_find_unprovided(request, installed).items())
        for name in list_providers(module)[:1] or elsewhere & {normalise_name(module)}
    }
    return list(added.values())


def list_unknown_imports(request: PinRequest, installed: Collection[str]) -> Iterator[str]:
    for module, place in sorted(_find_unprovided(request, installed).items()):
        yield f"{module} ({place.path}:{place.line})"
