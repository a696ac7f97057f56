"""The Python version of a request that names none, from the other places where a repository states it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from envdoctor.inputs.discovery.folders import list_enclosing_folders
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.versions import satisfies
from envdoctor.model.facts import Fact, Facts, Location
from envdoctor.model.keys import Key

_VERSION = r"(3\.\d\d?)(?:\.\d+)?"
_PINNED = rf"(?m)^(?:cpython[-@])?{_VERSION}"
_IN_COMMAND = rf"(?:create [^\n]*python==?|--python[ =](?:python)?|uv python pin |- python==?){_VERSION}\b"
# "3.9+", "3.10 or later" and "3.10-3.12" leave the choice open.
_MORE_VERSIONS = (
    r"[\d+]|\.\d|(?:\]\(\S*\))?[*` ]*(?:[-\u2013~/+]|, *3|(?:or|and|to) +(?:3|[a-z]+(?:er|ve)\b|up))"
)
_IN_PROSE = rf"(?<!re using )[Pp]ython(?: version)?[ *`:=]*{_VERSION}(?!{_MORE_VERSIONS})"
# Older limits rule out no usual version. A badge spells + as %2B.
_AT_LEAST = (
    r"(?i)python(?: version)?[ *`:|-]*(?=(?:>=|\u2265) *3|3\.\d+(?:\.\d+)?(?:\+|%2B| or (?!3)))\W*(3\.1[1-9])"
)
_COMMENTED_OUT = r"#[ \t]*(?:conda|mamba|micromamba) create [^\n]*"
_OWN_STACK = r"(?m)^\s*- transformers\b"  # An environment with this is an alternative to the other lists.
_READMES = ("README.md", "Readme.md", "readme.md")
_SOURCES = (
    (".python-version", _PINNED),
    *((name, _IN_COMMAND) for name in (*_READMES, "README.rst")),
    ("environment.yml", _IN_COMMAND),
    *((name, pattern) for pattern in (_IN_PROSE, _AT_LEAST) for name in _READMES),
)


def find_python_version(path: str) -> str | None:
    """The version that uv takes for the project of this file."""
    fact = find_stated_python(os.path.dirname(path), _SOURCES[:1])
    return str(fact.value) if fact else None


def find_stated_python(folder: str, sources: tuple[tuple[str, str], ...] = _SOURCES) -> Fact | None:
    """The version, or the limit such as ">=3.11", in the nearest file that has one. Several leave the choice open."""
    for each in _list_own_folders(folder):
        for name, pattern in sources:
            text = re.sub(_COMMENTED_OUT, "", reread_text(path := os.path.join(each, name)))
            if name == "environment.yml" and re.search(_OWN_STACK, text):
                continue
            if found := text and list(re.finditer(pattern, text)):
                version, line = found[0][1], text.count("\n", 0, found[0].start()) + 1
                is_single = all(match[1] == version for match in found)
                version = f">={version}" if pattern is _AT_LEAST else version
                return Fact(version, Location(path, line, f"python {version}")) if is_single else None
    return None


def _list_own_folders(folder: str) -> list[str]:
    """The folders above count only where they are known to belong to the same repository."""
    folders = list(list_enclosing_folders(folder))
    is_inside = folders[-1] in ("", ".") or os.path.exists(os.path.join(folders[-1], ".git"))
    return folders if is_inside and not folder.startswith("..") else folders[:1]


def add_wheel_python(stack: Facts) -> Facts:
    """A wheel that is built for one version can be installed on no other."""
    facts = dict(_list_wheel_pythons(stack)) if Key.PYTHON not in stack.values else {}
    return _set_python(stack, facts.popitem()[1]) if len(facts) == 1 else stack


def _list_wheel_pythons(stack: Facts) -> Iterator[tuple[str, Fact]]:
    for each in stack.requirements:
        if each.url and "python" not in each.marker and (tag := re.search(r"-cp3(\d+)-cp3\1m?-", each.url)):
            yield tag[1], Fact(f"3.{tag[1]}", each.origin)


def add_stated_python(stack: Facts, find: Callable[[], Fact | None]) -> Facts:
    if not stack.installs or Key.PYTHON in stack.values or not (fact := find()):
        return stack
    if not str(fact.value).startswith(">="):
        return _set_python(stack, fact) if is_python_allowed(stack, str(fact.value)) else stack
    if not is_python_allowed(stack, str(fact.value)[2:]):
        return stack
    *earlier, last = stack.installs
    allowed = ",".join(filter(None, (last.requires_python, str(fact.value))))
    return stack._replace(installs=(*earlier, last._replace(requires_python=allowed)))


def is_python_allowed(stack: Facts, minor: str) -> bool:
    """Whether some release of this minor version suits all the projects of the stack."""
    ranges = {install.requires_python for install in stack.installs} - {""}
    return all(
        satisfies(f"{minor}.0", each) or satisfies(f"{minor}.99", each) or minor in each.partition("==")[2]
        for each in ranges
    )


def _set_python(stack: Facts, fact: Fact) -> Facts:
    return stack._replace(values={**stack.values, Key.PYTHON: fact})
