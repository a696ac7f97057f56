"""Finds and edits the statements of requirements and constraints files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.requirements import parse_line, split_logical_lines
from envdoctor.inputs.text import reread_text
from envdoctor.model.facts import Location, Requirement

if TYPE_CHECKING:
    from envdoctor.editing.files import EditedFile

INCLUDE_OPTIONS = ("--requirement", "--constraint")

_SPACE = r"(?:\s|\\(?=[\r\n]))"  # a backslash at the end of a line counts as space
_CLAUSE = rf"[<>=!~]=*{_SPACE}*[\w.*+!-]+"
_RANGE = rf"{_CLAUSE}(?:{_SPACE}*,(?:{_SPACE}*{_CLAUSE})?)*"
_NAME_AND_VERSION = rf"\s*[\w.-]+(?:\s*\[[^\]]*\])?({_SPACE}*(?:{_RANGE}|\([^)]*\)|@\s*\S*[^\s;]))?"
_HASH = rf"{_SPACE}+--hash(?:=|{_SPACE}+)\w+:\w+"
_COMMENT = r"[ \t]+#[^\r\n]*\Z"


class RequirementsLine(NamedTuple):
    """One logical line, which covers the physical lines `first` to `last`."""

    path: str
    first: int
    last: int
    text: str  # joined, and without its comment
    requirement: Requirement | None
    options: tuple[tuple[str, str], ...]
    comment: str  # the one at its end, with the space before it
    is_constraint: bool  # whether its file was named by -c
    is_valid: bool  # if pip refuses it, it has no requirement and no options

    @property
    def hashes(self) -> list[str]:
        return [value for option, value in self.options if option == "--hash"]

    def locate(self, value: str) -> str | None:
        """The path that an option's value names from this file's folder, if it exists."""
        path = os.path.normpath(os.path.join(os.path.dirname(self.path), value.removeprefix("file://")))
        return path if os.path.exists(path) else None


def read_statements(path: str) -> list[RequirementsLine]:
    """The statements of a file and of the local files that it includes."""
    return list(_walk(path, False, set()))


def _walk(path: str, is_constraint: bool, seen: set[tuple[str, bool]]) -> Iterator[RequirementsLine]:
    if (key := (os.path.realpath(path), is_constraint)) in seen:
        return
    seen.add(key)
    text = reread_text(path)
    lines = text.split("\n")
    for first, last, code in split_logical_lines(text):
        try:
            (requirement, options), is_valid = parse_line(code, Location(path, first)), True
        except InputError:
            requirement, options, is_valid = None, (), False
        comment = "".join(re.findall(_COMMENT, lines[last - 1]))
        statement = RequirementsLine(
            path, first, last, code, requirement, options, comment, is_constraint, is_valid
        )
        yield statement
        for option, value in () if requirement else options:
            if option in INCLUDE_OPTIONS and (included := statement.locate(value)):
                yield from _walk(included, is_constraint or option == "--constraint", seen)


def remove_hashes(text: str) -> str:
    return re.sub(_HASH, "", text) if "--hash" in text else text


def format_hashes(hashes: Sequence[str], newline: str = "\n") -> str:
    return "".join(f" \\{newline}    --hash={digest}" for digest in hashes)


def edit_requirement(
    file: EditedFile,
    statement: RequirementsLine,
    *,
    name: str | None = None,
    version: str | None = None,
    hashes: Sequence[str] | None = None,
    comment: str | None = None,
) -> None:
    """Changes the given parts only. `version` is all that follows the name and extras: `==1.0` or ` @ URL`."""
    code = re.sub(_COMMENT, "", file.read(statement.first, statement.last))
    one = statement.requirement
    if version is not None and one and one.name and re.match(r"\s*(-|[\w+]+://)", code):  # a URL alone
        code = one._replace(specifier=version).spelled + (f"; {one.marker}" if one.marker else "")
    elif version is not None:
        edited = replace_version(code, version)
        expected = replace_version(statement.text, version)
        # A line can also be continued in the middle of a word. It is then written as one line.
        code = edited if "".join(re.split(_SPACE, edited)) == "".join(expected.split()) else expected
    if name:
        code = re.sub(r"[\w.-]+", name, code, count=1)
    if hashes is not None:
        code = remove_hashes(code).rstrip(" \t\\") + format_hashes(hashes, file.newline)
    old_comment = "".join(re.findall(_COMMENT, file.read(statement.last, statement.last)))
    if comment:
        code = code.removesuffix("\\")
    file.replace(statement.first, statement.last, code + (old_comment if comment is None else comment))


def comment_out(file: EditedFile, statement: RequirementsLine) -> None:
    text = file.read(statement.first, statement.last)
    file.replace(statement.first, statement.last, re.sub(r"[^\r\n]+", r"# \g<0>", text))


def replace_version(code: str, version: str) -> str:
    """The requirement with other text after its name and extras."""
    found = re.match(_NAME_AND_VERSION, code)
    assert found
    old, rest = found[1] or "", code[found.end() :]
    if version.startswith("==") and (operator := re.fullmatch(rf"({_SPACE}*===?{_SPACE}*)[\w.+!-]+", old)):
        version = operator[1] + version.removeprefix("==")
    gap = " " if "@" in version and rest.startswith(";") else ""  # or the marker would be part of the URL
    return code[: found.end() - len(old)] + version + gap + rest
