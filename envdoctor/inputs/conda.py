"""conda's environment files and package specifications."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import CORE_PACKAGES, from_conda
from envdoctor.inputs.projects import expand_local_projects
from envdoctor.inputs.requirements import (
    RequirementsReader,
    combine_installs,
    make_unreadable_install,
    parse_requirement,
)
from envdoctor.inputs.yaml_tree import read_yaml
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Fact, Facts, Install, Location, Requirement
from envdoctor.model.keys import Key

_SPECIFICATION = r"(?:\S+::)?([\w.-]+)\s*((?:[<>=!~]=?\s*)?\d[^=\s]*(?:(?<=[<>!])=[^=\s]*)*)?([=\s].*)?"
_CUDA_PACKAGES = ("pytorch-cuda", "cudatoolkit", "cuda-version")


class CondaRequest(NamedTuple):
    install: Install
    python: Fact | None
    others: frozenset[str]  # the other packages, under the names that they most likely have for pip


def parse_conda_specs(specifications: Iterable[tuple[str, Location]]) -> CondaRequest:
    """Only Python, the core packages and a few pins are taken, as conda's other names need not match pip's."""
    requirements: list[Requirement] = []
    python, build = None, ""
    others: set[str] = set()
    policy = load_matrix().policy["conda"]
    for text, origin in specifications:
        others.add(_guess_pip_name(text))
        if not (parts := re.fullmatch(_SPECIFICATION, text.strip())):
            if from_conda(re.split(r"[^\w.-]", text.strip())[0]) in CORE_PACKAGES:
                requirements += make_unreadable_install(text, origin).requirements
            continue
        name, version = from_conda(parts[1]), (parts[2] or "").replace(" ", "")
        build = _find_torch_build(parts[1], version, parts[3] or "") or build
        if name == "python" and (minor := re.match(r"=*(3\.\d\d?(\.\d\d?)?)(?!\d)", version)):
            python = Fact(minor[1], origin._replace(text=f"python {minor[1]}"))
        elif name in CORE_PACKAGES - {"nccl"} or (version and name in policy["same_name"]):
            try:
                requirements.append(parse_requirement(name + _convert_version(version), origin))
            except InputError:  # conda has forms that pip lacks, such as 2.4|2.5
                requirements += make_unreadable_install(text, origin).requirements
    limits = [Requirement("torch", policy["on_pytorch_channel"])] if "pytorch-cuda" in others else []
    install = Install(tuple(requirements), constraints=tuple(limits), installer="conda", torch_backend=build)
    others -= {*CORE_PACKAGES, *(each.name for each in requirements), "python", ""}
    return CondaRequest(install, python, frozenset(others))


def _guess_pip_name(specification: str) -> str:
    name = from_conda(re.split(r"[^\w.-]", specification.strip().rpartition("::")[2])[0])
    name = name.removesuffix("-base")
    return "opencv-python" if name in ("opencv", "py-opencv") else name


def _find_torch_build(name: str, version: str, build: str) -> str:
    """The build of torch that a package or a build string selects, under its name on PyTorch's indexes."""
    if name in _CUDA_PACKAGES:
        build = "cuda" + version.lstrip("=")
    elif from_conda(name) != "torch" and name != "cpuonly":
        return ""
    cuda = re.search(r"cuda(1\d)\.?(\d)", build)
    return f"cu{cuda[1]}{cuda[2]}" if cuda else "cpu" if "cpu" in name + build else ""


def _convert_version(version: str) -> str:
    """`=2.4` is any 2.4 release."""
    if not (loose := re.fullmatch(r"=?(\d[\w.]*?)(\.?\*)?", version)):
        return version
    return f"=={loose[1]}" + (".*" if loose[2] or loose[1].count(".") < 2 else "")


def read_environment(text: str, path: str, reader: RequirementsReader) -> Facts:
    """conda's packages, then pip's on top of them."""
    dependencies = read_yaml(text, path).fields.get("dependencies")
    if dependencies is None or dependencies.text:
        raise InputError("a conda environment needs a list named dependencies", path)
    entries = dependencies.items
    request = parse_conda_specs((entry.text, Location(path, entry.line)) for entry in entries if entry.text)
    pip_lists = [entry.fields["pip"] for entry in entries if "pip" in entry.fields]
    pip = combine_installs(
        reader.read_line(line.text, Location(path, line.line))
        if line.text and each.items
        else reader.refuse("pip needs a list with one requirement in each item", Location(path, line.line))
        for each in pip_lists
        for line in each.items or [each]
        if line.value
    )
    return Facts(
        label=path,
        installs=tuple(
            install
            for install in (
                request.install,
                expand_local_projects(pip, reader, "pip")._replace(installer="pip"),
            )
            if install.requirements
        ),
        values={Key.PYTHON_ENV: Fact("conda", Location(path))}
        | ({Key.PYTHON: request.python} if request.python else {}),
        omitted=request.others | {"setuptools"},  # conda installs setuptools with pip
    )
