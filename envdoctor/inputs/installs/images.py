"""What a base image's name and tag say about its content."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from envdoctor.inputs.requirements import make_unreadable_install, parse_requirement
from envdoctor.inputs.shell.state import Word
from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.frameworks import load_frameworks
from envdoctor.knowledge.indexes import TORCH_COMPANIONS, TORCH_PACKAGES
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Fact, Facts, Install, Location
from envdoctor.model.keys import ENV, Key
from envdoctor.redaction import redact
from envdoctor.system.env_vars import is_allowed, shown_value

_BARE = (
    r"(?:.*/)?(?:scratch|ubuntu|debian|alpine|centos|rockylinux|almalinux|fedora|amazonlinux|python|cuda|"
    r"cuda-dl-base|miniconda3|miniforge3|mambaforge|micromamba|uv)"
)
_FAMILIES = {"ngc": "nvidia/pytorch", "vllm": "vllm/vllm-openai"}  # the tables of images.toml
_GLIBC_OF_UBUNTU = {"20.04": "2.31", "22.04": "2.35", "24.04": "2.39"}


def read_image_name(image: str, origin: Location, keyword: str = "FROM") -> Facts:
    name, _, tag = re.sub(r"^[^/]*:\d+/", "", image.partition("@")[0]).partition(":")
    origin = origin._replace(text=redact(f"{keyword} {image}"))
    values = {}
    if (cuda := re.search(r"(?:^|cuda)(\d\d\.\d+)\b.*-devel", tag)) and name.endswith(
        ("cuda", "pytorch/pytorch")
    ):
        values[Key.HOST_NVCC] = cuda[1]
    if (python := re.match(r"(?:python)?(3\.\d+(?:\.\d+)?)", tag)) and name.endswith(("python", "/uv")):
        values[Key.PYTHON] = python[1]
    if (ubuntu := re.search(r"ubuntu[:-]?(\d\d\.04)", image)) and ubuntu[1] in _GLIBC_OF_UBUNTU:
        values[Key.HOST_GLIBC] = _GLIBC_OF_UBUNTU[ubuntu[1]]
    family = next((key for key, suffix in _FAMILIES.items() if name.endswith(suffix)), "")
    row = load_matrix().hardware.find_image(family, tag.removeprefix("v")) if family else {}
    if row:
        values[Key.PYTHON] = row["python"]
    if row and family == "ngc":  # its entry point turns these libraries on if the driver needs them
        values[ENV("LD_LIBRARY_PATH")] = "/usr/local/cuda/compat/lib"
    return Facts(
        installs=tuple(_list_contents(name, tag, image, row, origin)),
        values={key: Fact(value, origin) for key, value in values.items()},
    )


def read_image_variables(variables: Mapping[str, Word], path: str, prefix: str = "") -> dict[str, Fact]:
    return {
        ENV(name): Fact(shown_value(name, word.text), Location(path, word.line, prefix + name))
        for name, word in variables.items()
        if word.known and is_allowed(name)
    }


def _list_contents(
    name: str, tag: str, image: str, row: Mapping[str, str], origin: Location
) -> list[Install]:
    if re.fullmatch(_BARE, name):
        return []
    if name.endswith("pytorch/pytorch") and (torch := re.match(r"(2\.\d\d?\.\d)-cuda(\d\d)\.(\d)", tag)):
        pins = [f"torch=={torch[1]}+cu{torch[2]}{torch[3]}", *_list_companions(torch[1])]
        pins += ["numpy<2"] if versions.series(torch[1]) < (2, 3) else []  # the image is older than numpy 2
        return [
            Install(
                tuple(parse_requirement(pin, origin) for pin in pins), torch_backend=f"cu{torch[2]}{torch[3]}"
            )
        ]
    contents = [make_unreadable_install(f"the base image {image}", origin._replace(text=""))]
    engines = {each.launch.image: each.package for each in load_frameworks().values()}
    engine = engines.get("/".join(name.split("/")[-2:]))
    if engine and (release := re.match(r"v(\d+(?:\.\d+){2,3}(?:\.post\d+)?)(?:-|$)", tag)):
        named = re.search(r"-(cu\d{3})\b", tag)
        build = named[1] if named else row.get("build", "")
        pins = [f"{engine}=={release[1]}" + (f"+{build}" if named and row else "")]
        pins += _list_pinned_torch(engine, release[1]) if row else []
        requirements = tuple(parse_requirement(pin, origin) for pin in pins)
        contents.append(Install(requirements, no_deps=True, torch_backend=build if row else ""))
    elif re.search(r"torch|nemo", image):
        # Such images hold builds of their own, which satisfy any later request for plain torch.
        pins = [f"torch=={row['torch']}", "torchvision"] if "torch" in row else ["torch"]
        requirements = tuple(parse_requirement(pin, origin)._replace(url=redact(image)) for pin in pins)
        contents.append(
            Install(requirements, torch_backend="cu" + row["cuda"].replace(".", "") if "cuda" in row else "")
        )
    return contents


def _list_companions(torch: str) -> Iterator[str]:
    """Pins of the releases that came out together with this torch."""
    matrix = load_matrix()
    days = {
        name: dict(zip(catalog.dates, catalog.versions, strict=True))
        for name in TORCH_PACKAGES
        if (catalog := matrix.catalog(name))
    }
    day = next((day for day, version in days["torch"].items() if version == torch), "")
    return (f"{name}=={days[name][day]}" for name in TORCH_COMPANIONS if day in days[name])


def _list_pinned_torch(engine: str, version: str) -> list[str]:
    catalog = load_matrix().catalog(engine)
    if not catalog or (position := catalog.position(version)) is None:
        return []
    needs = catalog.needs(position, Platform("3.12"))
    return [
        need.name + need.specifier for need in needs if need.name in TORCH_PACKAGES and not need.for_extra
    ]
