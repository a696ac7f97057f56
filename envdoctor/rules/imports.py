"""Finds the packages that an entry point always imports, and that the stack surely lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator

from envdoctor.knowledge import versions
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.knowledge.imports import list_providers
from envdoctor.model.facts import Facts, Location, Observation
from envdoctor.model.keys import Key
from envdoctor.wording import format_list

_PACKAGING = ("setuptools", "pip", "wheel")  # whether a new environment has these depends on who made it


def is_left_out(name: str, facts: Facts) -> bool:
    """Nothing in the install brings the package, and the repository tells nobody to install it."""
    if not facts.code or name in facts.code.requested or not _is_absent(name, facts):
        return False
    return not _is_advised(name, facts.code.install_advice)


def _is_absent(name: str, facts: Facts) -> bool:
    if name in facts.packages or name in facts.omitted:
        return False
    return facts.completeness == "all" or (facts.may_install is not None and name not in facts.may_install)


def _is_advised(name: str, advice: str) -> bool:
    names = (name, *(load_packages()[name].aliases if name in load_packages() else ()))
    spellings = "|".join(each.replace("-", "[-_ ]?") for each in names)
    return re.search(rf"(?<![a-z])({spellings})(?![a-z]| login)", advice) is not None


def may_keep_old_setuptools(facts: Facts) -> bool:
    """Before Python 3.12, most environments start with a setuptools that pip then leaves as it is."""
    python = facts.text(Key.PYTHON)
    if facts.text(Key.PYTHON_ENV) == "uv" or (python and versions.series(python) >= (3, 12)):
        return False
    return not (python and Key.PYTHON_ENV in facts.values)


def check_imports(facts: Facts) -> Iterator[Observation]:
    """One observation for all the missing packages."""
    if not facts.code or facts.assumption or (facts.may_install is None and facts.completeness != "all"):
        return
    missing: dict[str, Location] = {}
    for path, file in facts.code.files.items():
        if file.required and not path.endswith(".ipynb"):  # a notebook's host has its own packages
            missing = _list_missing(file.required, facts) | missing
    if names := sorted(missing):
        # A file that no command installs may be meant for an environment that already has packages.
        is_whole = facts.completeness == "all" or all(install.installer for install in facts.installs)
        yield Observation(
            "code-not-installed",
            f"The code imports {format_list(names, most=4)}, which "
            + ("the environment lacks" if facts.completeness == "all" else "nothing installs"),
            tuple(names),
            tuple(map(missing.__getitem__, names)),
            fix=f"Add {format_list(names)} to the requirements.",
            max_severity="error" if is_whole else "warning",
        )


def _list_missing(required: tuple[tuple[str, Location], ...], facts: Facts) -> dict[str, Location]:
    assert facts.code
    replaced = {patch.target.dotted for patch in facts.code.patches}  # by an entry in sys.modules
    missing = {}
    for module, place in required:
        providers = list_providers(module) if module not in replaced else ()
        if (
            not providers
            or providers[0] in _PACKAGING
            or not all(_is_absent(each, facts) for each in providers)
        ):
            continue
        if not all(is_left_out(each, facts) for each in providers):
            return {}  # The script needs another step or stack, which may bring the other packages too.
        missing[providers[0]] = place
    return missing
