"""Finds the releases that the target cannot install, and others to take their place. It builds none of them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import filterfalse

import tomli

from envdoctor.commands.pin.types import PinRequest
from envdoctor.commands.pin.uv import Offer, Uv, UvConflictError
from envdoctor.inputs.aliases import normalise_name
from envdoctor.knowledge.imports import is_known_package, list_providers
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.versions import public
from envdoctor.resolve.corrections import Correction
from envdoctor.resolve.neighbours import choose_nearest

_NAMES_PER_RUN = 24


def _find_offers(uv: Uv, specifiers: Mapping[str, str], *flags: str) -> dict[str, Offer]:
    """The best release in each range. A package that has none is left out."""
    keys = {name: (name + specifiers[name], flags) for name in sorted(specifiers)}
    new = [name for name, key in keys.items() if key not in uv.offers]
    # uv stops at the first such package and must then start again, so a long list is asked in parts.
    for part in (new[at : at + _NAMES_PER_RUN] for at in range(0, len(new), _NAMES_PER_RUN)):
        found = _find_some_offers(uv, {name: specifiers[name] for name in part}, flags)
        uv.offers |= {keys[name]: found.get(name) for name in part}
    return {name: offer for name, key in keys.items() if (offer := uv.offers[key])}


def _find_some_offers(uv: Uv, specifiers: Mapping[str, str], flags: Sequence[str]) -> dict[str, Offer]:
    open_names = set(specifiers)
    while open_names:
        lines = [name + specifiers[name] for name in sorted(open_names)]
        try:
            lock = tomli.loads(uv.compile(lines, ["--no-deps", "--format=pylock.toml", *flags]))
        except UvConflictError as conflict:
            if open_names.isdisjoint(conflict.required):
                raise
            open_names -= conflict.required
            continue
        offers = {}
        for entry in lock["packages"]:
            wheels = entry.get("wheels", [])
            date = max(str(file.get("upload-time", ""))[:10] for file in wheels or [entry.get("sdist", {})])
            is_compiled = any("-none-any.whl" not in str(file) for file in wheels)
            offers[entry["name"]] = Offer(entry["version"], date, bool(wheels), is_compiled)
        return offers
    return {}


def _find_later_wheels(uv: Uv, pins: Mapping[str, str], limits: Mapping[str, str] = {}) -> dict[str, Offer]:
    """For each pin, the first release from that one on that has a wheel and is within its limits."""
    ranges = {name: f">={public(pins[name])},{limits.get(name, '')}".rstrip(",") for name in pins}
    return _find_offers(uv, ranges, "--only-binary=:all:", "--resolution=lowest-direct")


class WheelChoices:
    """Replaces what the target cannot install. Compiling an old release for a new Python nearly always fails."""

    def __init__(self, request: PinRequest, matrix: Matrix, uv: Uv) -> None:
        self._request, self._matrix, self._uv = request, matrix, uv
        self._wheels: dict[str, Offer] = {}  # what stands in for a release
        self._freed: set[str] = set()  # pinned to a release that is gone, and with no wheel to stand in
        self._dates: dict[str, str] = {}  # of the pinned releases
        self._seen: set[tuple[str, str]] = set()
        self._ranges: dict[str, str] = {}
        for one in (one for one in (*request.wanted, *request.limits) if one.specifier):
            self._ranges[one.name] = f"{self._ranges.get(one.name, '')},{one.specifier}".lstrip(",")
        self.left_out: dict[str, Correction] = {}

    @property
    def flags(self) -> list[str]:
        return [f"--only-binary={name}" for name in sorted(self._wheels)]

    @property
    def versions(self) -> dict[str, str]:
        return {name: offer.version for name, offer in self._wheels.items()}

    def list_dates(self, cutoff: str) -> dict[str, str]:
        """The packages whose date is not the stack's. The code's author had those that the files name at the time."""
        request = self._request
        then = min(max(request.listed_on, cutoff), request.last_change or cutoff)
        dates = dict.fromkeys(sorted(request.names - self._matrix.packages.keys() - {""}), then)
        released = self._dates | {name: one.date for name, one in self._wheels.items()}
        dates |= {name: max(day, dates.get(name, cutoff)) for name, day in released.items()}
        return {name: day for name, day in dates.items() if day != cutoff}

    def replace_unavailable(self, pins: Mapping[str, str]) -> dict[str, str]:
        """The pins to use in place of the user's. Also leaves out the names that the index does not have."""
        names = (one.name for one in self._request.wanted if one.name not in self._matrix.packages)
        asked = self._select_unseen(dict.fromkeys(names, "") | dict(pins))
        offers = _find_offers(self._uv, {name: version and f"=={version}" for name, version in asked.items()})
        self._dates |= {name: offers[name].date for name in offers.keys() & pins.keys()}
        for name in asked.keys() & self._matrix.policy["hollow"].keys():
            self._leave_out(name, "nothing needs it, and its only release on the index holds no module")
        if self._request.lists_system:
            self._leave_out_old_tools(asked, offers)
        self._replace_sources(
            {name: offers[name] for name in offers.keys() & pins.keys() - self.left_out.keys()}
        )
        for name in sorted(asked.keys() - offers.keys() - self.left_out.keys()):
            if self._is_own_package(name):
                self._leave_out(name, "the repository has its own code of this name, and the index lacks it")
            elif name in pins and (self._take_nearest(name, pins[name]) or self._free(name)):
                continue
            elif not self._leave_out_module(name):
                self._leave_out_unused(name, "the index has no release for this target")
        kept = pins.keys() - self._freed - self.left_out.keys()
        return {name: self._wheels[name].version if name in self._wheels else pins[name] for name in kept}

    def avoid_compiling(self, versions: Mapping[str, str]) -> bool:
        """Returns whether any of these releases gave way to a later one that has a wheel."""
        chosen = {*self._matrix.policy["stack"], *self._wheels}
        new = self._select_unseen({name: versions[name] for name in versions.keys() - chosen})
        offers = _find_offers(self._uv, {name: f"=={new[name]}" for name in new})
        return self._replace_sources(offers, self._ranges)

    def avoid_old_sources(self, date_flags: Sequence[str]) -> None:
        """uv would compile an open package of an earlier Python's time only to read its dependencies."""
        names = {one.name for one in self._request.wanted} - self._matrix.packages.keys()
        ranges = {name: self._ranges.get(name, "") for name in names - {*self._wheels, *self.left_out}}
        self._replace_sources(_find_offers(self._uv, ranges, *date_flags), self._ranges)

    def avoid_building(self, name: str, version: str) -> bool:
        """Returns whether there is a way around a release whose build failed."""
        if name in self._wheels or name in self.left_out:
            return False
        why = (
            "it cannot be built on its own, so install it afterwards with --no-build-isolation if you need it"
        )
        return self._leave_out_module(name) or self._take_nearest(name, version) or self._leave_out(name, why)

    def _leave_out_old_tools(self, asked: Mapping[str, str], offers: Mapping[str, Offer]) -> None:
        """Each source release takes seconds to read. A name whose release is not on the index may be other software."""
        wheels = {name for name, offer in offers.items() if offer.has_wheel}
        for name in filterfalse(is_known_package, sorted(asked.keys() - wheels)):
            self._leave_out_unused(name, "the file lists a whole system, this has no wheel")
        # Another package may still need one of them.
        pins = {name: asked[name] for name in asked.keys() & self.left_out.keys() if asked[name]}
        self._wheels |= _find_later_wheels(self._uv, pins)

    def _select_unseen(self, pins: Mapping[str, str]) -> dict[str, str]:
        unseen = dict(pins.items() - self._seen)
        self._seen.update(pins.items())
        return unseen

    def _replace_sources(self, offers: Mapping[str, Offer], limits: Mapping[str, str] = {}) -> bool:
        """A source release of pure Python builds anywhere, so it stays."""
        sources = {name: offer.version for name, offer in offers.items() if not offer.has_wheel}
        found = _find_later_wheels(self._uv, sources, limits)
        later = {name: one for name, one in found.items() if one.is_compiled}
        self._wheels |= later
        return bool(later)

    def _take_nearest(self, name: str, version: str) -> bool:
        earlier = _find_offers(self._uv, {name: f"<{public(version)}"}, "--only-binary=:all:")
        sides = (*earlier.values(), *_find_later_wheels(self._uv, {name: version}).values())
        if offers := {offer.version: offer for offer in sides}:
            self._wheels[name] = offers[choose_nearest(list(offers), version)]
        return bool(offers)

    def _free(self, name: str) -> bool:
        self._freed.update(_find_offers(self._uv, {name: ""}))
        return name in self._freed

    def _is_own_package(self, name: str) -> bool:
        code = self._request.job.code
        folders = (
            os.path.dirname(path) for path in (code.files if code else ()) if path.endswith("__init__.py")
        )
        return name not in self._matrix.packages and name in map(
            normalise_name, map(os.path.basename, folders)
        )

    def _leave_out_module(self, name: str) -> bool:
        """For a line that cannot be installed and names a module. If the code imports it, its package is added."""
        providers = list_providers(name.replace("-", "_"))
        is_module = bool(providers) and name not in providers
        return is_module and self._leave_out(
            name, f"this is a module of {providers[0]}, and cannot be installed"
        )

    def _leave_out_unused(self, name: str, why: str) -> None:
        """Only code that is in sight can show that the job does without a package."""
        if code := self._request.job.code:
            imported = {
                module for file in code.files.values() if file.reach != "unreached" for module in file.imports
            }
            if all(name not in (normalise_name(module), *list_providers(module)) for module in imported):
                self._leave_out(name, f"{why}, and the training code imports no module of that name")

    def _leave_out(self, name: str, why: str) -> bool:
        """What the command line asks for is never left out."""
        if (line := self._request.lines.get(name)) and line.origin:
            self.left_out[name] = Correction(line, None, why)
        return name in self.left_out
