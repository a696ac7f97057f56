"""Finds the packages that an entry point always imports, and that the stack surely lacks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from envdoctor.knowledge import versions
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.knowledge.imports import list_providers
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Contents, Facts, Location, Observation
from envdoctor.model.keys import Key
from envdoctor.wording import format_list

_PACKAGING = ("setuptools", "pip", "wheel")  # whether a new environment has these depends on who made it


def is_left_out(name: str, facts: Facts) -> bool:
    """Nothing in the install brings the package, and the repository tells nobody to install it."""
    if not facts.code or name in facts.code.requested or not _is_absent(name, facts):
        return False
    return not (_is_advised(name, facts.code.install_advice) or _may_come_from_another_list(name, facts))


def _may_come_from_another_list(name: str, facts: Facts) -> bool:
    """The script may be meant for another of the repository's environments, which gets the package indirectly."""
    if not facts.code or facts.may_install is None:
        return False
    brings = load_matrix().section("full.brings")
    others = facts.code.requested - facts.may_install
    return "" in others or any(name in brings.get(other, ()) for other in others)  # "" is a project from git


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
    """One observation for all the missing packages. Those that only side scripts need give a warning."""
    if not facts.code or facts.assumption or not (facts.contents or facts.completeness == "all"):
        return
    code, unknown = facts.code, facts.contents.unknown if facts.contents else ()
    if facts.contents and unknown:
        if "torch" not in facts.contents.names:
            return  # The whole stack then comes through an unknown package, such as the project's own.
        facts = facts._replace(contents=Contents(facts.contents.names))
    # A notebook's host has its own packages.
    entries = {
        path: file for path, file in code.files.items() if file.required and not path.endswith(".ipynb")
    }
    lacking = {
        path: found for path, file in entries.items() if (found := _list_missing(file.required, facts))
    }
    main = _select_main(entries, lacking, facts)
    missing = {name: place for path in reversed(main or lacking) for name, place in lacking[path].items()}
    # Any package may require a small helper, but few require a part of the training stack.
    if names := sorted(name for name in missing if not unknown or name in load_matrix().policy["stack"]):
        doubt = (
            f"It could come only through {format_list(unknown, most=3)}, whose requirements are not known."
        )
        yield Observation(
            "code-not-installed",
            f"The code imports {format_list(names, most=4)}, which "
            + ("the environment lacks" if facts.completeness == "all" else "nothing installs"),
            tuple(names),
            tuple(map(missing.__getitem__, names)),
            doubt if unknown else "",
            fix=f"Add {format_list(names)} to the requirements.",
            max_severity="error" if main and is_whole(facts) and not unknown else "warning",
        )


def _select_main(entries: Collection[str], failing: Collection[str], facts: Facts) -> list[str]:
    """The failing scripts that a reader of the README would run to train."""
    assert facts.code
    if not facts.is_documented:
        return list(failing)
    training = [job.files or () for job in facts.jobs if job.is_training]
    scripts = [path for path in entries if not training or any(path in files for files in training)]
    main = [path for path in scripts if path in failing]
    # A few of many scripts that no command starts are most likely variants with packages of their own.
    launched = {launch.path for launch in facts.code.launches}
    return main if 2 * len(main) >= len(scripts) else [path for path in main if path in launched]


def is_whole(facts: Facts) -> bool:
    """A file that no command installs may add to other packages. A framework from git may need more."""
    from_git = (one for one in facts.requirements if (one.url or "").startswith("git+"))
    return facts.completeness == "all" or (
        all(install.installer for install in facts.installs)
        and not any(one.name in load_matrix().policy["top"] for one in from_git)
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
