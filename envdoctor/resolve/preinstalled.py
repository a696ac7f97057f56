"""The setuptools that a new environment starts with. Old packages need its pkg_resources, which release 82 removed."""

from __future__ import annotations

from envdoctor.knowledge import versions
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Package
from envdoctor.model.keys import Key

_OLD = "75.3.0"  # stands for any of the releases, 56 to 80, that such environments get


def list_preinstalled(facts: Facts, matrix: Matrix) -> dict[str, Package]:
    """Until Python 3.13, conda adds the newest release that it has. Until 3.12, `python -m venv` adds an old one."""
    tool, python = facts.values.get(Key.PYTHON_ENV), facts.text(Key.PYTHON)
    if not (tool and python and (catalog := matrix.catalog("setuptools"))):
        return {}
    if versions.series(python) >= {"conda": (3, 13), "venv": (3, 12)}.get(str(tool.value), (0, 0)):
        return {}
    version = catalog.versions[-1] if tool.value == "conda" and versions.series(python) >= (3, 10) else _OLD
    origin = tool.origin and tool.origin._replace(text=f"{tool.value} installs setuptools {version}")
    return {"setuptools": Package("setuptools", version, origin, basis="predicted")}
