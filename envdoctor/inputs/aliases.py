"""What people and conda call the distributions of a training stack."""

from __future__ import annotations

import functools
import re

from envdoctor.knowledge.frameworks import load_packages

# Enough to tell a list of versions from other text, and a training stack from a docs build.
CORE_PACKAGES = frozenset(name for name, package in load_packages().items() if package.core)
_CONDA_NAMES = {alias: name for name, package in load_packages().items() for alias in package.conda_names}
_PROSE_NAMES = {alias: name for name, package in load_packages().items() for alias in package.aliases}


@functools.lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """As packaging.utils does it, whose imports take a fifth of the time of checking a requirements file."""
    return re.sub(r"[-_.]+", "-", name).lower()


def from_conda(name: str) -> str:
    return _CONDA_NAMES.get(name.lower(), normalise_name(name))


def from_prose(name: str) -> str:
    normal = normalise_name(name.replace(" ", "-"))
    return _PROSE_NAMES.get(normal, normal)


def from_source(url: str) -> str:
    """The core package that a repository, an archive or a checkout is named after; else empty."""
    path = re.split(r"[?#]|/archive/|/releases/", url)[0].rstrip("/")
    path = re.sub(r"^[^/]*//[^/]*", "", path).partition("@")[0]
    name = from_prose(re.sub(r"(\.git|-\d.*)$", "", path.rpartition("/")[2]))
    # flash-attention's subfolders, for one, hold other distributions.
    return name if name in CORE_PACKAGES and "subdirectory=" not in url else ""


def names_other_accelerator(text: str) -> bool:
    """Whether an image's or a file's name says that it is not for NVIDIA's GPUs."""
    # "Neuron" is also a common word in the names of projects and scripts.
    neuron = r"neuronx|aws.?neuron|neuron.?sdk|(dockerfile|requirements).neuron(?![a-z])|trainium|inferentia"
    others = r"rocm|ascend(?!ing)|gaudi|intel-?gpu|(?<![a-z])(cann|[nxth]pu|amd(?!64))(?![a-z])"
    return re.search(f"{neuron}|{others}", text.lower()) is not None
