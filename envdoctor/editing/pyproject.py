"""Edits the requirements of a pyproject.toml, in the standard tables and in those of uv and Poetry."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, String

from envdoctor.editing.files import EditedFile
from envdoctor.editing.requirements import replace_version
from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.toml_text import LineIndex
from envdoctor.model.findings import Move


def edit_pyproject(file: EditedFile, moves: Sequence[Move]) -> list[Move]:
    """Returns the moves whose line was not found."""
    # tomlkit ends its new lines with "\n". A file with mixed line endings keeps each as it is.
    newline = "\n" if "\n" in file.original.replace(file.newline, "") else file.newline
    text = file.original.replace(newline, "\n")
    try:
        document, lines = tomlkit.parse(text), LineIndex(text)
    except TOMLKitError:
        return list(moves)
    pending = list(moves)
    for header, key, holder, place in list(_list_entries(document)):
        entry, is_list = holder[place], isinstance(holder, Array)
        name = normalise_name(re.split(r"[^\w.-]", entry.strip())[0] if is_list else place)
        line = lines.find(header, key, entry) if is_list else lines.find(header, place)
        for move in moves:
            if (
                move.location
                and (move.location.line, move.after or move.name) == (line, name)
                and move in pending
            ):
                pending.remove(move)
                (_edit_list if is_list else _edit_poetry_table)(holder, place, move)
    file.replace_all(tomlkit.dumps(document).replace("\n", newline))
    return pending


def _list_entries(document: Any) -> Iterator[tuple[str, str, Any, Any]]:
    """Each requirement's header and key, with the list or table that holds it and its place there."""

    def walk(table: Any, header: str) -> Iterator[tuple[str, str, Any, Any]]:
        for key, value in table.items():
            if isinstance(value, Array) and not re.search(r"poetry\.(.*\.)?dependencies$", header):
                yield from (
                    (header, key, value, at) for at, each in enumerate(value) if isinstance(each, str)
                )
            elif re.search(r"poetry\.(.*\.)?dependencies$", header):
                yield header, key, table, key
            elif isinstance(value, dict):
                yield from walk(value, f"{header}.{key}".lstrip("."))

    return (entry for entry in walk(document, "") if re.search("dependenc", entry[0] + entry[1]))


def _quote_like(model: Any, text: str) -> String:
    return tomlkit.string(text, literal=isinstance(model, String) and model.as_string().startswith("'"))


def _edit_list(entries: Any, place: int, move: Move) -> None:
    if move.after:
        entries.append(_quote_like(entries[place], move.pin))
    else:
        entries[place] = _quote_like(entries[place], replace_version(str(entries[place]), move.specifier))


def _edit_poetry_table(table: Any, name: str, move: Move) -> None:
    version = move.specifier.removeprefix("==")
    if move.after:
        table[move.name] = version or "*"
    elif isinstance(table[name], str):
        table[name] = _quote_like(table[name], version)
    else:
        for entry in table[name] if isinstance(table[name], list) else [table[name]]:
            entry["version"] = version
