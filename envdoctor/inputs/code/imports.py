"""What a stack's entry points import, and where else the repository may tell people to install it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from itertools import combinations

from envdoctor.inputs.discovery.folders import list_enclosing_folders
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.api_index import list_indexed_packages
from envdoctor.model.code import Code
from envdoctor.model.facts import Fact, Facts
from envdoctor.model.keys import IMPORTS

_READMES = ("README.md", "readme.md", "Readme.md", "README.rst")
_ADVICE = re.compile("install|安装|max_jobs")
_ABOUT_INSTALLING = re.compile(r"install|set ?up|environment|require|dependenc|prerequisite|安装|环境|依赖")


def add_import_facts(facts: Facts, code: Code) -> Facts:
    required = [pair for file in code.files.values() for pair in file.required]
    if not required:
        return facts
    values = {IMPORTS(name): Fact(True, place) for name, place in reversed(required)}
    for file in code.files.values():
        packages = sorted((place, name) for name, place in file.required if name in list_indexed_packages())
        for (place, first), (later, second) in combinations(packages, 2):
            if place.path == later.path and place.line != later.line:
                values.setdefault(IMPORTS(f"{first}.before.{second}"), Fact(True, place))
    return facts._replace(values={**facts.values, **values}, known_unset=facts.known_unset | {IMPORTS})


def read_build_settings(facts: Facts) -> str:
    """The lines that set MAX_JOBS beside a build without isolation, in lower case."""
    builds = (one for install in facts.installs if install.no_build_isolation for one in install.requirements)
    texts = map(reread_text, sorted({one.origin.path for one in builds if one.origin}))
    return "".join(f"\n{line.lower()}" for text in texts for line in text.split("\n") if "MAX_JOBS" in line)


def read_install_advice(paths: Iterable[str]) -> str:
    """What the READMEs above these files say about installing, in lower case. People follow prose too."""
    folders = {folder for path in paths for folder in list_enclosing_folders(os.path.dirname(path))}
    readmes = sorted(os.path.join(folder, name) for folder in folders for name in _READMES)
    return "\n".join(part for path in readmes for part in _select_advice(reread_text(path)))


@functools.lru_cache(maxsize=32)  # every stack reads the same few pages
def _select_advice(readme: str) -> list[str]:
    text = readme.lower()
    sections = "".join(text.split("```")[::2]).split("\n#")
    return [
        *filter(_ADVICE.search, text.split("\n")),
        *(each for each in sections if _ABOUT_INSTALLING.search(each.partition("\n")[0])),
    ]
