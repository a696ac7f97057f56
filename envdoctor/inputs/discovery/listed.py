"""A README that lists its packages under a heading such as "Requirements", in a repository with no other list."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from envdoctor.inputs.aliases import CORE_PACKAGES, from_prose
from envdoctor.inputs.documents import Document
from envdoctor.inputs.installs.markdown import find_list_items
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.imports import is_known_package
from envdoctor.model.facts import Facts, Install, Location, Requirement

_ITEM = r"([A-Za-z][\w.-]*)(?:[ :]*([<>=~]=|[<>]|) *v?(\d+(?:\.\d+)+)(\+$)?(?:\+\w+)?)?"


def add_listed_packages(documents: list[Document], readme: str) -> list[Document]:
    if any(each.stacks or each.report or each.mistakes for each in documents):
        return documents
    listed = tuple(_read_items(find_list_items(reread_text(readme)), readme))
    if CORE_PACKAGES.isdisjoint(each.name for each in listed):
        return documents
    own = Document(readme, "guide", stacks=(Facts(readme, installs=(Install(listed),)),))
    return [own, *(each for each in documents if each.path != readme)]


def _read_items(items: Sequence[tuple[str, int]], path: str) -> Iterator[Requirement]:
    """A bare version, as in "PyTorch 2.4", stands for its series."""
    for text, line in items:
        if (item := re.fullmatch(_ITEM, text)) and is_known_package(name := from_prose(item[1])):
            operator = item[2] or (">=" if item[4] else "==")
            is_series = item[3] and not (item[2] or item[4]) and item[3].count(".") == 1
            specifier = operator + item[3] + ".*" * bool(is_series) if item[3] else ""
            yield Requirement(name, specifier, origin=Location(path, line, text))
