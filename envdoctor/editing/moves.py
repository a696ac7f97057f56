"""Applies version changes to the files that ask for the packages. Each editor is imported only when needed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from envdoctor.errors import InputError
from envdoctor.inputs.kinds import classify_content, classify_name, is_conda_environment, may_install
from envdoctor.inputs.text import reread_text
from envdoctor.model.facts import Location
from envdoctor.model.findings import Move

if TYPE_CHECKING:
    from envdoctor.editing.files import EditedFile


def _classify(path: str, text: str) -> str:
    """The editor that a file needs, or an empty string."""
    kind = classify_name(path) or classify_content(text)
    if kind == "project":
        return {".py": "setup.py", ".cfg": ""}.get(os.path.splitext(path)[1].lower(), "pyproject")
    if kind == "yaml" and is_conda_environment(text):
        return "conda"
    if kind in ("requirements", "text") and not (kind == "text" and may_install(text)):
        return "" if "--hash" in text else "requirements"  # new hashes need the index
    return "shell" if kind in ("dockerfile", "makefile", "script", "yaml", "text", "guide") else ""


def can_edit(location: Location, name: str) -> bool:
    """Whether this line names the package in a form whose version can be changed."""
    text = reread_text(location.path) if location.line and os.path.isfile(location.path) else ""
    if not (text and location.line and (editor := _classify(location.path, text))):
        return False
    line = "".join(text.split("\n")[location.line - 1 : location.line])
    if editor in ("pyproject", "requirements"):
        return True
    if editor == "setup.py":
        from envdoctor.editing.setup_py import find_entry

        return find_entry(text, location.line, name) is not None
    from envdoctor.editing.words import find_word

    is_continued = "\n".join(text.split("\n")[: location.line - 1]).rstrip().endswith("\\")
    is_prose = classify_name(location.path) == "guide" and not (is_continued or may_install(line))
    return not is_prose and find_word(line, name) is not None


def edit_files(moves: Iterable[Move]) -> dict[str, EditedFile]:
    """The files that change, in memory. Raises InputError if a change cannot be made."""
    from envdoctor.editing.files import EditedFile

    by_file: dict[str, list[tuple[Location, Move]]] = {}
    for move in moves:
        if move.location:
            by_file.setdefault(os.path.realpath(move.location.path), []).append((move.location, move))
    files = {}
    for listed in by_file.values():
        path = listed[0][0].path
        files[path] = file = EditedFile(path)
        for move in _edit_file(
            path, file, [(place.line or 0, move) for place, move in dict.fromkeys(listed)]
        ):
            cause = f"cannot write {move.pin} here, so no file was changed"
            raise InputError(cause, path, move.location.line if move.location else None)
    return {path: file for path, file in files.items() if file.text != file.original}


def _edit_file(path: str, file: EditedFile, moves: Sequence[tuple[int, Move]]) -> list[Move]:
    """Returns the moves that could not be made."""
    from envdoctor.editing.requirements import comment_out, edit_requirement, read_statements
    from envdoctor.editing.words import edit_word

    editor = _classify(path, re.sub(r"\r\n?", "\n", file.original))
    if editor == "pyproject":
        from envdoctor.editing.pyproject import edit_pyproject

        return edit_pyproject(file, [move for _, move in moves])
    if editor == "setup.py":
        from envdoctor.editing.setup_py import edit_setup_py

        return edit_setup_py(file, moves)
    if editor != "requirements":
        # Each new word goes straight after the old one, so the last is added first.
        ordered = [pair for pair in moves if not pair[1].after] + [
            pair for pair in moves[::-1] if pair[1].after
        ]
        return [
            move for line, move in ordered if not edit_word(file, line, move, is_conda_file=editor == "conda")
        ]
    statements = {
        each.first: each for each in read_statements(path) if each.path == path and each.requirement
    }
    for line, move in moves:
        if line in statements and not move.after:
            if move.new_name == "":
                comment_out(file, statements[line])
            else:
                edit_requirement(file, statements[line], name=move.new_name, version=move.specifier)
    file.append([move.pin for _, move in moves if move.after])
    return [move for line, move in moves if line not in statements]
