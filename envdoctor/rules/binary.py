"""Whether compiled GPU code can run on the given GPUs and driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from envdoctor.knowledge.indexes import TORCH_COMPANIONS
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.versions import local, numbers, public, satisfies, series
from envdoctor.model.facts import Build, Facts, Location, Observation, Package, Severity
from envdoctor.model.keys import Key
from envdoctor.rules.builds import UNKNOWN_BUILD, infer_build, is_index_build
from envdoctor.rules.context import list_distinct_gpus
from envdoctor.rules.severity import collect_origins

# Every job loads torch's and vllm's kernels. The others are reached only by some.
_SEVERITY_OF: Mapping[str, Severity] = {
    "torch": "error",
    "vllm": "error",
    "nccl": "warning",
    "xformers": "warning",
}
_JETSON = ((5, 3), (6, 2), (7, 2), (8, 7))
_OLDEST_TARGET_OF_CUDA_13 = (7, 5)
_FIRST_CUDA_FOR_JETSON_FAMILIES = (13, 2)  # from here, code for sm_80 also runs on an Orin
_FIRST_CUDA_OF_GENERATION = {9: (11, 8), 10: (12, 8), 11: (12, 8), 12: (12, 8)}


def code_runs_on(architecture: str, capability: str, *, ptx: bool, cuda: str | None = None) -> bool:
    """NVIDIA's rules for one architecture such as "86", "90a" or "100f"."""
    digits = architecture.rstrip("af")
    built, card = (int(digits[:-1]), int(digits[-1])), series(capability)
    if architecture.endswith("a"):
        return card == built
    if ptx and not architecture.endswith("f"):
        return card >= built
    if built in _JETSON or (card in _JETSON and numbers(cuda or "") < _FIRST_CUDA_FOR_JETSON_FAMILIES):
        return card == built
    return card[0] == built[0] and card >= built


def has_code_for(build: Build, capability: str) -> bool | None:
    if not build.sass:
        too_old = numbers(build.cuda or "") >= (13,) and series(capability) < _OLDEST_TARGET_OF_CUDA_13
        return False if too_old else None
    return any(
        code_runs_on(architecture, capability, ptx=False, cuda=build.cuda) for architecture in build.sass
    ) or any(code_runs_on(architecture, capability, ptx=True) for architecture in build.ptx)


def _predates(torch: Package, capability: str) -> bool:
    """Whether it is one of PyTorch's builds, which hold no PTX, from a toolkit that is older than the GPU."""
    cuda = torch.build.cuda if torch.build and is_index_build(local(torch.version or "")) else ""
    return "." in (cuda or "") and series(cuda or "") < _FIRST_CUDA_OF_GENERATION.get(
        series(capability)[0], ()
    )


def _list_builds(facts: Facts, matrix: Matrix) -> dict[str, Build]:
    """The default wheel stands in for a build that is not known."""
    packages = facts.packages
    builds = {name: build for name in _SEVERITY_OF if name in packages and (build := packages[name].build)}
    for name in [name for name in builds if builds[name] == UNKNOWN_BUILD]:
        builds[name] = infer_build(packages[name]._replace(build=None), facts.arch, matrix) or UNKNOWN_BUILD
    return builds


def check_binaries(facts: Facts, matrix: Matrix) -> Iterator[Observation]:
    """Builds that the GPUs or the driver cannot run."""
    packages = facts.packages
    builds = _list_builds(facts, matrix)
    gpus = [gpu for gpu in list_distinct_gpus(facts) if gpu.capability]
    for gpu in gpus:
        too_old = "torch" in builds and _predates(packages["torch"], gpu.capability or "")
        verdicts = {name: has_code_for(builds[name], gpu.capability or "") for name in builds}
        if lacking := [name for name in builds if verdicts[name] is False or (name == "torch" and too_old)]:
            sass = builds[lacking[0]].sass
            what = f"no GPU code for the {gpu.name} (compute capability {gpu.capability})"
            detail = f"This {lacking[0]} was compiled for sm_{', sm_'.join(sass)} only." if sass else ""
            yield _blame(
                facts, lacking, Observation("no-kernel-image", what, ("gpu",), detail=detail), gpu.origin
            )
    if gpus and "torch" in builds and builds["torch"].cuda == "":
        what = "no CUDA support, so it cannot use the GPU"
        yield _blame(facts, ["torch"], Observation("torch-without-cuda", what, ("gpu",)))
    yield from _check_driver(facts, builds, matrix)


def _check_driver(facts: Facts, builds: Mapping[str, Build], matrix: Matrix) -> Iterator[Observation]:
    if not (supported := facts.text(Key.DRIVER_CUDA)):
        return
    if newer := [name for name in builds if numbers(builds[name].cuda or "")[:1] > numbers(supported)[:1]]:
        cuda = str(builds[newer[0]].cuda)
        driver = " ".join(filter(None, ("driver", facts.text(Key.DRIVER))))
        floor = matrix.hardware.driver_floor(cuda)
        what = f"CUDA {cuda} code, but {driver} supports only CUDA {supported} and older"
        detail = f"CUDA {cuda} needs driver {floor} or later." if floor else ""
        fault = Observation("driver-too-old-for-major", what, ("driver",), detail=detail)
        yield _blame(facts, newer, fault, facts.values[Key.DRIVER_CUDA].origin)


def _blame(facts: Facts, names: list[str], fault: Observation, device: Location | None = None) -> Observation:
    """Adds the packages to a fault whose summary says what they have: "torch 2.9.0 has ..."."""
    packages = facts.packages
    always_loaded = [name for name in names if _SEVERITY_OF[name] == "error"]
    # An implied package may be another build of the pinned release.
    known = [name for name in always_loaded if packages[name].build != UNKNOWN_BUILD]
    is_certain = any(packages[name].basis in ("stated", "predicted") for name in known)
    shown = always_loaded or names
    who = " and ".join(f"{name} {packages[name].version}" for name in shown)
    doubt = ", if that is the default wheel" if always_loaded and not known else ""
    return fault._replace(
        summary=f"{who} {'have' if shown[1:] else 'has'} {fault.summary}{doubt}",
        subjects=(*(packages[name].name for name in names), *fault.subjects),
        locations=collect_origins(*(packages[name] for name in shown)) + ((device,) if device else ()),
        max_severity="error" if is_certain else "warning",
    )


def have_other_cuda(one: Build | None, other: Build | None) -> bool:
    """Whether both are known to be CUDA builds, of different major versions."""
    return len({numbers(build.cuda)[0] for build in (one, other) if build and build.cuda}) > 1


def check_companions(facts: Facts, matrix: Matrix) -> Iterator[Observation]:
    """Pairs of packages that must come from the same build."""

    def mismatch(one: Package, other: Package, summary: str) -> Observation:
        subjects, origins = (one.name, other.name), collect_origins(one, other)
        return Observation("companion-of-other-build", summary, subjects, origins, max_severity="warning")

    packages, torch = facts.packages, facts.packages.get("torch")
    for companion in filter(None, map(packages.get, TORCH_COMPANIONS)):
        if torch and companion.basis in ("stated", "predicted"):
            build = infer_build(companion, facts.arch, matrix)
            if build and torch.build and have_other_cuda(build, torch.build):
                summary = f"{companion.name} {companion.version} was built for CUDA {build.cuda}"
                yield mismatch(
                    companion, torch, f"{summary}, and torch {torch.version} for {torch.build.cuda}"
                )
    if (kernels := packages.get("flashinfer-cubin")) and (flashinfer := packages.get("flashinfer-python")):
        if (
            kernels.version
            and flashinfer.version
            and public(kernels.version) != public(flashinfer.version)
            and satisfies(flashinfer.version, matrix.policy["flashinfer_refuses_cubin"])
        ):
            summary = f"flashinfer {flashinfer.version} refuses flashinfer-cubin {kernels.version}"
            yield mismatch(flashinfer, kernels, summary)
