"""Completes facts with what the matrix lets us infer from them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import NCCL_WHEELS, Dependency, Fact, Facts, Gpu, Package
from envdoctor.model.keys import ENV, Key
from envdoctor.rules.builds import (
    GPU_PACKAGES,
    find_torch_index_build,
    infer_build,
    is_index_build,
    read_wheel_torch,
)

_EXACT = re.compile(r"==([\w.+]+)")
_MIN_DEPENDENCIES_OF_A_COMPLETE_LISTING = 8


def infer_facts(facts: Facts, matrix: Matrix) -> Facts:
    facts = infer_hardware(facts, matrix)
    packages = {name: _add_dependencies(package, facts, matrix) for name, package in facts.packages.items()}
    if facts.completeness == "listing":
        facts = facts._replace(completeness="all" if _is_complete(packages, facts.omitted) else "partial")
    if facts.completeness == "partial":
        _imply_exact_pins(packages, facts, matrix)
    for name in GPU_PACKAGES:
        if name in packages:
            packages[name] = packages[name]._replace(build=infer_build(packages[name], facts.arch, matrix))
    wheels = [packages[name] for name in NCCL_WHEELS if name in packages]
    if wheels and "nccl" not in packages:
        # With several wheels, the file belongs to whichever was installed last.
        packages["nccl"] = wheels[0]._replace(needs=()) if len(wheels) == 1 else Package("nccl")
    values = dict(facts.values)
    if (flash_attn := packages.get("flash-attn")) and (torch := packages.get("torch")):
        # Installed files have had their symbols compared, which is a finding of its own if they clash.
        built_for = versions.series(read_wheel_torch(flash_attn) or "")
        if flash_attn.build or built_for == versions.series(torch.version or ""):
            values[Key.TORCH_FITS_FLASH_ATTN] = Fact(True)
    return facts._replace(packages=packages, values=values)


def infer_hardware(facts: Facts, matrix: Matrix) -> Facts:
    """Fills in what follows from the names of the GPUs and the driver's version."""
    values = dict(facts.values)
    gpus = facts.gpus
    if gpus:
        models = {gpu.name: matrix.hardware.model(gpu.name) for gpu in gpus}
        gpus = tuple(gpu._replace(capability=gpu.capability or models[gpu.name].get("cc")) for gpu in gpus)
        origin = gpus[0].origin
        values.setdefault(Key.GPU_COUNT, Fact(len(gpus), origin))
        values.setdefault(Key.GPU_MIXED, Fact(len(models) > 1, origin))
        for key, column in ((Key.GPU_NVLINK, "nvlink"), (Key.HOST_ARCH, "arch")):
            if column in models[gpus[0].name]:
                values.setdefault(key, Fact(models[gpus[0].name][column], origin))
    cuda = matrix.hardware.cuda_of_driver(facts.text(Key.DRIVER) or "")
    if cuda and not _uses_forward_compatibility(facts, matrix):
        values.setdefault(Key.DRIVER_CUDA, Fact(cuda, values[Key.DRIVER].origin))
    return facts._replace(gpus=gpus, values=values)


def _uses_forward_compatibility(facts: Facts, matrix: Matrix) -> bool:
    """Whether NVIDIA's cuda-compat libraries replace the driver's. They work only on data-centre GPUs."""
    is_on = (facts.text(ENV("VLLM_ENABLE_CUDA_COMPATIBILITY")) or "").lower() in ("1", "true")
    is_on |= re.search(r"cuda[^:]*[/-]compat\b", facts.text(ENV("LD_LIBRARY_PATH")) or "") is not None
    return is_on and all(matrix.hardware.model(gpu.name).get("datacenter") for gpu in facts.gpus or ())


def platform_of(facts: Facts, python: str) -> Platform:
    """The target, with `python` as the version if the facts give none."""
    return Platform(facts.text(Key.PYTHON) or python, facts.arch, facts.text(Key.HOST_GLIBC))


def list_gpu_facts(gpu: Gpu) -> dict[str, Fact]:
    known = {
        Key.GPU_NAME: gpu.name,
        Key.GPU_CC: gpu.capability,
        Key.GPU_MEMORY_MIB: gpu.memory_mib,
        Key.GPU_MIG: gpu.mig,
    }
    return {key: Fact(value, gpu.origin) for key, value in known.items() if value is not None}


def _add_dependencies(package: Package, facts: Facts, matrix: Matrix) -> Package:
    if package.needs is not None or not (catalog := matrix.catalog(package.name)):
        return package
    position = catalog.position(package.version)
    if position is None or package.url:
        return package
    # With no Python stated, keep what old and new ones agree on.
    old, new = (catalog.needs(position, platform_of(facts, python)) for python in ("3.10", "3.13"))
    needs = [need for need in old if need in new]
    return package._replace(needs=select_build_dependencies(package, needs, facts.arch, matrix))


def select_build_dependencies(
    package: Package, default: Sequence[Dependency], arch: str, matrix: Matrix
) -> tuple[Dependency, ...]:
    """Which of the default wheel's requirements hold for this build of the release."""
    needs = [need for need in default if not need.for_extra]
    version = package.version or ""
    if not (local := versions.local(version)):
        return tuple(needs)
    if not is_index_build(local):
        return ()
    if package.name != "torch":
        return tuple(need for need in needs if need.name == "torch")
    if find_torch_index_build(version, arch, matrix):
        needs = [need for need in needs if not is_cuda_library(need.name)]
        return tuple(need for need in needs if local.startswith("cu") or need.name != "triton")
    return tuple(needs)


def is_cuda_library(name: str) -> bool:
    """Whether the name is one that differs from one build of torch to the next."""
    return name.startswith(("nvidia-", "cuda-"))


def _is_complete(packages: Mapping[str, Package], omitted: frozenset[str]) -> bool:
    """A listing that was cut would lack some of the small packages that the big ones require."""
    needed = {need.name for package in packages.values() for need in package.needs or ()} - omitted
    return len(needed) >= _MIN_DEPENDENCIES_OF_A_COMPLETE_LISTING and needed <= packages.keys()


def read_exact_version(need: Dependency) -> str | None:
    match = _EXACT.fullmatch(need.specifier)
    return match[1] if match else None


def _imply_exact_pins(packages: dict[str, Package], facts: Facts, matrix: Matrix) -> None:
    pending = list(packages.values())
    for package in pending:
        for need in package.needs or ():
            version = need.name in matrix.packages and need.name not in packages and read_exact_version(need)
            if not version:
                continue
            if need.name in NCCL_WHEELS and not packages.keys().isdisjoint(NCCL_WHEELS):
                continue
            implied = Package(need.name, version, package.origin, "implied")
            packages[need.name] = _add_dependencies(implied, facts, matrix)
            pending.append(packages[need.name])
