"""Edits the requirements that a setup.py has as plain strings in a list."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from envdoctor.analysis.api.outline import parse
from envdoctor.editing.files import EditedFile
from envdoctor.editing.requirements import replace_version
from envdoctor.inputs.aliases import normalise_name
from envdoctor.model.findings import Move


def find_entry(text: str, number: int, name: str) -> tuple[int, int] | None:
    """The columns of the text between the quotes, for the entry on this line that asks for the package."""
    nodes = (node for statement in parse(text) or () for node in ast.walk(statement))
    for entry in (each for node in nodes if isinstance(node, ast.List | ast.Tuple) for each in node.elts):
        if isinstance(entry, ast.Constant) and entry.lineno == entry.end_lineno == number:
            line = text.split("\n")[number - 1].encode()  # ast counts bytes
            start, end = (len(line[:at].decode()) for at in (entry.col_offset, entry.end_col_offset))
            plain = re.fullmatch(r"""(["'])(([\w.-]+).*)\1""", line.decode()[start:end])
            if plain and plain[2] == entry.value and normalise_name(plain[3]) == name:
                return start + 1, end - 1
    return None


def edit_setup_py(file: EditedFile, moves: Sequence[tuple[int, Move]]) -> list[Move]:
    """Returns the moves whose entry was not found."""
    text = re.sub(r"\r\n?", "\n", file.original)
    places = [(find_entry(text, number, move.after or move.name), number, move) for number, move in moves]
    found = [(place, bool(move.after), number, move) for place, number, move in places if place]
    # From right to left, so that the other columns stay true.
    for (start, end), is_new, number, move in sorted(found, key=lambda each: each[:2])[::-1]:
        line = file.read(number, number)
        indent, quote = line[: start - 1], line[end]
        if is_new:
            gap = " " if indent.strip() else file.newline + indent
            line = f"{line[: end + 1]},{gap}{quote}{move.pin}{line[end:]}"
        else:
            line = line[:start] + replace_version(line[start:end], move.specifier) + line[end:]
        file.replace(number, number, line)
    return [move for place, _, move in places if not place]
