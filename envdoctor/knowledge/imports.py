"""Which package installs which module."""

from __future__ import annotations

from envdoctor.knowledge.loader import load_matrix


def list_providers(module: str) -> tuple[str, ...]:
    """The packages that install a top-level module, the usual one first. Empty if the matrix does not know it."""
    table, name = load_matrix().section("imports"), module.lower().replace("_", "-")
    return tuple(table["providers"].get(module.lower()) or [name] * (name in table["same_name"]))


def is_known_package(name: str) -> bool:
    """Whether the matrix has this normalised name, as that of a package or of a module."""
    matrix = load_matrix()
    providers = matrix.section("imports")["providers"].values()
    is_listed = list_providers(name.replace("-", "_")) or any(name in each for each in providers)
    return name in matrix.packages or bool(is_listed)
