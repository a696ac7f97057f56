"""Corrects lines that no installer can meet as they are written. `pin` and the plans of `check` share these."""

from __future__ import annotations

import fnmatch
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envdoctor.knowledge import versions
from envdoctor.knowledge.hardware import cuda_of_local
from envdoctor.knowledge.indexes import TORCH_PACKAGES
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Package, Requirement
from envdoctor.resolve.candidates import pinned_version
from envdoctor.rules.builds import infer_build

_CONDA_BUILD_FOLDER = r"file:///(.*_\d{13}/work(/.*)?|(.*/)?(croot|conda-bld|feedstock_root)/.*)"


class Correction(NamedTuple):
    """A line of the user's that was replaced or left out, or one that was added."""

    old: Requirement | None
    new: Requirement | None
    why: str
    is_system: bool = False  # the line shows that its file lists all the packages of a machine


def correct_name(one: Requirement, matrix: Matrix) -> Correction | None:
    """For a line whose name, or whose path from conda, no index has."""
    table, is_from_conda = matrix.section("imports"), re.fullmatch(_CONDA_BUILD_FOLDER, one.url or "")
    if one.url and not is_from_conda:
        return None
    if one.name in sys.stdlib_module_names or one.name in table["not_packages"]:
        return Correction(one, None, "Python or CUDA provides this, and no package from the index does")
    absent, unbuildable = (
        matrix.policy["uninstallable"][kind].get(one.name, {}) for kind in ("absent", "unbuildable")
    )
    if absent.get("is_part_of_host") and not one.url:
        return Correction(one, None, f"this {absent['why'].rstrip('.')}", is_system=bool(pinned_version(one)))
    if (meant := (absent or unbuildable).get("instead", "")) and "<" not in meant:
        new = one._replace(name=meant, specifier=one.specifier * (meant in matrix.packages), url=None)
        return Correction(one, new, f"the package that is meant is called {meant}")
    # A name with no version was written by a person, who may really need it.
    if (is_from_conda or pinned_version(one)) and any(
        fnmatch.fnmatchcase(one.name, pattern) for pattern in table["system"]
    ):
        return Correction(one, None, "this belongs to the operating system or to conda", is_system=True)
    if is_from_conda:
        return Correction(one, one._replace(url=None), "the path is on the machine where conda built it")
    return None


def list_safe_corrections(lines: Sequence[Requirement], arch: str, matrix: Matrix) -> Iterator[Correction]:
    """Those that lose nothing that the job may need. `lines` are those that an installer refuses."""
    torch = next((pinned_version(one) for one in lines if one.name == "torch"), None) or ""
    default = infer_build(Package("torch", versions.public(torch)), arch, matrix) if torch else None
    # A driver that runs one CUDA runs the others of that major version.
    major = versions.numbers((default and default.cuda) or "")[:1]
    for one in lines:
        cuda = cuda_of_local(versions.local(pinned_version(one) or ""))
        if found := correct_name(one, matrix):
            yield found
        elif one.name in TORCH_PACKAGES and cuda and versions.numbers(cuda)[:1] == major:
            yield drop_build(one)


def drop_build(one: Requirement) -> Correction:
    new = one._replace(specifier=f"=={versions.public(pinned_version(one) or '')}")
    return Correction(one, new, "the files name no index that has this build")
