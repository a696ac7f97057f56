"""Declared requirements that the stack does not meet: what `pip check` finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from envdoctor.knowledge import versions
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Dependency, Facts, Observation, Package
from envdoctor.rules.builds import read_wheel_torch
from envdoctor.rules.infer import read_exact_version
from envdoctor.rules.severity import collect_origins

_MAX_NAMED = 4


def check_requirements(facts: Facts, matrix: Matrix) -> Iterator[Observation]:
    """One observation for each package that is missing or at the wrong version."""
    packages = facts.packages
    unmet_by_name: dict[str, list[tuple[Package, Dependency]]] = {}
    for package, need in _list_dependencies(packages):
        found = packages.get(need.name)
        if found is None:
            if facts.completeness != "all" or need.name in facts.omitted:
                continue
        elif not _conflicts(found, need, matrix):
            continue
        elif _cannot_load(package, need, found, matrix):
            yield Observation(
                "built-for-other-torch",
                f"{package.name} {package.version} was compiled for torch {read_exact_version(need)}"
                f" and cannot load under {found.version}",
                (package.name, "torch"),
                collect_origins(package, found),
                max_severity="warning" if "guessed" in (package.basis, found.basis) else "error",
            )
            continue
        unmet_by_name.setdefault(need.name, []).append((package, need))
    stack = matrix.policy["stack"]
    for name, unmet in unmet_by_name.items():
        statements = [
            f"{package.name} {package.version} requires {name}{need.specifier}" for package, need in unmet
        ]
        found = packages.get(name)
        involved = [package for package, _ in unmet[:_MAX_NAMED]] + ([found] if found else [])
        yield Observation(
            "declared-conflict" if found else "missing-dependency",
            f"{statements[0]}, not {found.version}" if found else f"{statements[0]}, which is not installed",
            tuple(dict.fromkeys([*(package.name for package, _ in unmet), name])),
            collect_origins(*involved),
            f"Also: {'; '.join(statements[1:_MAX_NAMED])}." if statements[1:] else "",
            # An extra is often used only in part, and a job may never import an unrelated package.
            max_severity="error"
            if any(p.name in stack and not need.for_extra for p, need in unmet)
            else "warning",
        )


def check_wheel_torch(facts: Facts) -> Iterator[Observation]:
    torch = facts.packages.get("torch")
    if torch is None or torch.version is None:
        return
    for package in facts.packages.values():
        named = "+" in (package.version or "") and not package.build and read_wheel_torch(package)
        if named and versions.series(named) != versions.series(torch.version):
            summary = f"this {package.name} wheel was compiled for torch {named}, not {torch.version}"
            # Some wheels do load under a neighbouring release.
            yield Observation(
                "built-for-other-torch",
                summary,
                (package.name, "torch"),
                collect_origins(package, torch),
                max_severity="warning",
            )


def _list_dependencies(packages: Mapping[str, Package]) -> Iterator[tuple[Package, Dependency]]:
    for name, package in packages.items():
        if name != "nccl" and package.basis != "implied":
            yield from ((package, need) for need in package.needs or ())


def _conflicts(found: Package, need: Dependency, matrix: Matrix) -> bool:
    if not need.specifier or found.version is None or found.basis == "implied":
        return False
    if found.basis != "stated" and found.name not in matrix.packages:
        return False  # the prediction chose it to fit
    return (
        need.specifier != f"=={found.version}"
        and matrix.admits(need.name, found.version, need.specifier) is False
    )


def _cannot_load(package: Package, need: Dependency, found: Package, matrix: Matrix) -> bool:
    if need.name != "torch" or package.name not in matrix.policy["torch_extensions"] or package.url:
        return False
    built_for = read_exact_version(need)
    return built_for is not None and versions.series(built_for) != versions.series(found.version or "")
