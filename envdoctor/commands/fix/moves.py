"""Finds the lines that a repair changes, and gives the facts as they would be after those changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from envdoctor.editing.moves import can_edit
from envdoctor.inputs.kinds import classify_name
from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.indexes import TORCH_PACKAGES
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.markers import applies
from envdoctor.model.facts import Facts, Install, Location, Package, Requirement
from envdoctor.model.findings import Move
from envdoctor.resolve.candidates import pinned_version
from envdoctor.resolve.repair import Repair, choose_install
from envdoctor.rules.builds import find_index_build
from envdoctor.rules.infer import is_cuda_library, platform_of

MoveKey = tuple[str, int | None, str]  # a file, a line and a package
Moves = Mapping[MoveKey, Move]


def make_key(origin: Location | None, name: str) -> MoveKey:
    return (origin.path, origin.line, name) if origin else ("", None, name)


def is_in_lock(origin: Location | None) -> bool:
    return origin is not None and classify_name(origin.path) == "lock"


def place_moves(repair: Repair, facts: Facts, installed: Facts, matrix: Matrix) -> Iterator[Moves]:
    """The ways to write a repair, the best first. `facts` are as the user wrote them."""
    if not facts.installs:
        yield dict(_place_in_environment(repair, facts))
        return
    steps = (number for number, each in enumerate(facts.installs) if not (each.uninstall or each.no_deps))
    first = choose_install(facts.installs, matrix)
    renamed = {name: pin for name, pin in repair.pins.items() if pin.name != name}
    for step in dict.fromkeys([first, max(steps, default=first)]):
        moves = [move for name, pin in renamed.items() for move in _place_name(name, pin, facts)]
        for name in (name for name in repair.pins if name not in renamed):
            moves += _place_pin(repair.pins[name], step, facts, installed, matrix)
        yield {make_key(move.location, move.name): move for move in moves}


def _place_in_environment(repair: Repair, facts: Facts) -> Iterator[tuple[MoveKey, Move]]:
    anchor = next(iter(facts.packages.values()))
    for name, version in repair.versions.items():
        had = facts.packages.get(name)
        move = Move(
            name, version and f"=={version}", (had and had.version) or "", location=(had or anchor).origin
        )
        move = move._replace(after="" if had else anchor.name, is_implied=name not in repair.pins)
        yield make_key(move.location, name), move


def _place_pin(pin: Requirement, step: int, facts: Facts, installed: Facts, matrix: Matrix) -> Iterator[Move]:
    """Each line that names the package changes. If no line does, the install `step` gets a new one."""
    had = installed.packages.get(pin.name) or Package(pin.name, basis="predicted")
    move = Move(pin.name, pin.specifier, had.version or "", had.basis == "stated")
    platform, is_asked = platform_of(installed, matrix.policy["pythons"][0]), False
    is_indirect = had.origin is not None and had.origin.line is None
    for number, install in enumerate(facts.installs):
        for one, origin in _list_lines(install, pin, platform):
            if number < step and not (is_in_lock(origin) or can_edit(origin, one.name)):
                continue  # such as a base image's package, which the later step replaces
            specifier = _drop_known_build(pin.specifier, one.specifier, install)
            if specifier != one.specifier or (one.url and not specifier):
                yield move._replace(specifier=specifier, old=pinned_version(one) or move.old, location=origin)
            # A pin in an earlier step does not hold if a later step replaces the package.
            is_replaced = number < step and (specifier == one.specifier or is_indirect)
            is_asked |= not is_replaced and (one in install.requirements or bool(pinned_version(one)))
    if not is_asked:
        install = _find_serving_install(pin.name, step, facts.installs)
        anchor, specifier = _find_anchor(install, matrix), _drop_known_build(pin.specifier, "", install)
        yield move._replace(specifier=specifier, location=anchor.origin, after=anchor.name)


def _find_serving_install(name: str, step: int, installs: Sequence[Install]) -> Install:
    """A step that asks only PyTorch's index would not find most releases of other packages."""
    if name in TORCH_PACKAGES or not find_index_build([installs[step].main_index]):
        return installs[step]
    serving = (
        each
        for each in reversed(installs)
        if each.requirements and each.installer != "conda" and not (each.uninstall or each.no_deps)
        if not find_index_build([each.main_index])
    )
    return next(serving, installs[step])


def _place_name(name: str, pin: Requirement, facts: Facts) -> Iterator[Move]:
    """Only a requirements file has a line for each package."""
    for one in facts.requirements:
        if one.name == name and one.origin and classify_name(one.origin.path) == "requirements":
            yield Move(name, pin.specifier, pinned_version(one) or "", location=one.origin, new_name=pin.name)


def _list_lines(
    install: Install, pin: Requirement, platform: Platform
) -> Iterator[tuple[Requirement, Location]]:
    """The lines that ask for the package, and the limits on it that do not allow the pin."""
    version = pinned_version(pin)
    for one in () if install.uninstall else (*install.requirements, *install.constraints, *install.overrides):
        if one.name == pin.name and one.origin and applies(one.marker, platform):
            if one in install.requirements or not (version and versions.satisfies(version, one.specifier)):
                yield one, one.origin


def _drop_known_build(specifier: str, old: str, install: Install) -> str:
    """The index already chooses the build, unless the old line named it too."""
    is_chosen = install.torch_backend or find_index_build(install.indexes)
    return specifier.partition("+")[0] if is_chosen and "+" not in old else specifier


def _find_anchor(install: Install, matrix: Matrix) -> Requirement:
    """The requirement after which new ones go: in a list the first, and in a command the top of the stack."""
    named = [one for one in install.requirements if one.name and one.origin and not one.url]
    if not named:
        return install.requirements[0]

    def find_editable(lines: Sequence[Requirement]) -> Requirement:
        """Stops at the first, because each test reads the file."""
        return next((one for one in lines if one.origin and can_edit(one.origin, one.name)), lines[0])

    top = find_editable(sorted(named, key=lambda one: matrix.depth(one.name)))
    path = top.origin.path if top.origin else ""
    is_list = classify_name(path) in ("project", "requirements")
    return find_editable([one for one in named if one.origin and one.origin.path == path]) if is_list else top


def select_moves(facts: Facts, moves: Moves) -> dict[MoveKey, Move]:
    """Those that change this stack."""
    lines = (
        one for each in facts.installs for one in (*each.requirements, *each.constraints, *each.overrides)
    )
    keys = {make_key(one.origin, one.name) for one in lines}
    keys.update(make_key(package.origin, package.name) for package in facts.packages.values())
    return {key: move for key, move in moves.items() if (*key[:2], move.after or move.name) in keys}


def apply_moves(facts: Facts, moves: Moves) -> Facts:
    """`moves` are those that `select_moves` gave for this stack."""
    if not moves:
        return facts
    if facts.installs:
        return facts._replace(installs=tuple(_edit_install(install, moves) for install in facts.installs))
    names = {move.name for move in moves.values()}
    # An installer replaces torch's own libraries with it. The repair has met all that the new releases declare.
    packages = {
        name: package
        for name, package in facts.packages.items()
        if package.name not in names and not ("torch" in names and (is_cuda_library(name) or name == "nccl"))
    }
    for move in (move for move in moves.values() if move.specifier):
        packages[move.name] = Package(move.name, move.specifier[2:], move.location, needs=())
    blamed = names | ({"nccl"} if any(map(is_cuda_library, names)) else set())
    seen = tuple(each for each in facts.observations if blamed.isdisjoint(each.subjects))
    return facts._replace(packages=packages, observations=seen)


def _edit_install(install: Install, moves: Moves) -> Install:
    def edit(lines: tuple[Requirement, ...]) -> tuple[Requirement, ...]:
        edits = ((one, moves.get(make_key(one.origin, one.name))) for one in lines)
        return tuple(
            one._replace(name=move.new_name or one.name, specifier=move.specifier, url=None) if move else one
            for one, move in edits
            if not (move and move.new_name == "")
        )

    if install.uninstall:
        return install
    keys = {make_key(one.origin, one.name) for one in install.requirements}
    added = (
        Requirement(move.name, move.specifier, origin=move.location)
        for key, move in moves.items()
        if move.after and (*key[:2], move.after) in keys
    )
    return install._replace(
        requirements=(*edit(install.requirements), *added),
        constraints=edit(install.constraints),
        overrides=edit(install.overrides),
    )
