"""Edits the requirements that a setup.py has as plain strings in a list."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from envdoctor.analysis.api.outline import parse
from envdoctor.editing.files import EditedFile
from envdoctor.editing.requirements import replace_version
from envdoctor.inputs.aliases import normalise_name
from envdoctor.model.findings import Move


def find_entry(text: str, number: int, name: str) -> tuple[int, int] | None:
    """The columns of the text between the quotes, for the entry on this line that asks for the package."""
    for entry in (
        each for node in _walk(text) if isinstance(node, ast.List | ast.Tuple) for each in node.elts
    ):
        if isinstance(entry, ast.Constant) and entry.lineno == entry.end_lineno == number:
            start, end = (_find_column(text, number, at) for at in (entry.col_offset, entry.end_col_offset))
            plain = re.fullmatch(r"""(["'])(([\w.-]+).*)\1""", text.split("\n")[number - 1][start:end])
            if plain and plain[2] == entry.value and normalise_name(plain[3]) == name:
                return start + 1, end - 1
    return None


def _walk(text: str) -> Iterator[ast.AST]:
    return (node for statement in parse(text) or () for node in ast.walk(statement))


def _find_column(text: str, number: int, offset: int | None) -> int:
    return len(text.split("\n")[number - 1].encode()[:offset].decode())  # ast counts bytes


def _list_values(nodes: Sequence[ast.AST], names: set[str]) -> Iterator[ast.List | ast.Tuple]:
    """The lists that are given to these variables or keywords."""
    for node in nodes:
        if isinstance(node, ast.Assign | ast.keyword) and isinstance(node.value, ast.List | ast.Tuple):
            name = node.arg if isinstance(node, ast.keyword) else getattr(node.targets[0], "id", "")
            if name in names and node.value.elts:
                yield node.value


def _find_new_place(text: str, number: int, after: str) -> tuple[int, int, int] | None:
    """The line and the columns of the entry that a new one follows.

    Hugging Face's projects turn one list into a lookup table. An entry there installs nothing by itself.
    """
    nodes = list(_walk(text))
    inside = (each for node in nodes if isinstance(node, ast.DictComp) for each in ast.walk(node))
    tables = _list_values(nodes, {each.id for each in inside if isinstance(each, ast.Name)})
    if not any(entry.lineno == number for table in tables for entry in table.elts):
        place = find_entry(text, number, after)
        return place and (number, place[0] - 1, place[1] + 1)
    for entry in (each for one in _list_values(nodes, {"install_requires"}) for each in one.elts):
        if (line := entry.lineno) == entry.end_lineno:
            return (
                line,
                _find_column(text, line, entry.col_offset),
                _find_column(text, line, entry.end_col_offset),
            )
    return None


def edit_setup_py(file: EditedFile, moves: Sequence[tuple[int, Move]]) -> list[Move]:
    """Returns the moves whose entry was not found."""
    text = re.sub(r"\r\n?", "\n", file.original)

    def locate(number: int, move: Move) -> tuple[int, int, int] | None:
        if move.after:
            return _find_new_place(text, number, move.after)
        place = find_entry(text, number, move.name)
        return place and (number, *place)

    places = [(locate(*each), each[1]) for each in moves]
    found = [(place, move) for place, move in places if place]
    # From right to left, so that the other columns stay true.
    for (number, start, end), move in sorted(found, key=lambda each: each[0][2])[::-1]:
        line = file.read(number, number)
        if move.after:
            gap = " " if line[:start].strip() else file.newline + line[:start]
            quote = "'" if "'" in line[start:end] and '"' not in line[start:end] else '"'
            line = f"{line[:end]},{gap}{quote}{move.pin}{quote}{line[end:]}"
        else:
            line = line[:start] + replace_version(line[start:end], move.specifier) + line[end:]
        file.replace(number, number, line)
    return [move for place, move in places if not place]
