"""Reads a requirements file that pip refuses, where its lines still say clearly what was meant."""

from __future__ import annotations

import re

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import from_conda, normalise_name
from envdoctor.inputs.requirements import (
    RequirementsReader,
    combine_installs,
    parse_line,
    split_logical_lines,
)
from envdoctor.inputs.text import read_text, shown_path
from envdoctor.knowledge.imports import is_known_package
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Location, Requirement, Unchecked
from envdoctor.resolve.corrections import Correction
from envdoctor.wording import format_list

_COMMAND = r"[!%]?(?:python3? -m |uv )?pip3? install (.+)"
_HARMLESS_FLAGS = ("-U", "--upgrade", "-q", "--quiet", "--no-cache-dir", "--no-build-isolation")
_PLAIN_WORD = r"\w[\w.,\[\]<>=!~*+-]*"
_LOOSE_PIN = r"([\w.\[\],-]+)(?:\s*=\s*|\s+)(\d[\w.+]*)"
_CONDA_EXPORT = r"([\w.-]+)=([\w.+!-]+)=([\w.+]+)"
# A list's bullet, a remark at the end, and a version that is only a word.
_DECORATION = r"^([-*•]|\d+\.)\s+|\s*(#|\s//|\s\([^\W\d]).*|==(latest|\*)$"
# What a document or a shell puts around the list. The group is the word that ends a here-document.
_WRAPPER = (
    r"""(?:```|~~~)\w*|[-=_*\s]{3,}|\"{3}|@["']|["']@.*|%%writefile .*|cat\b.*<<-?\s*["']?(\w+).*|//.*"""
)
_TEXT = r"[^\W\d][\w &,:.()'-]*"
_NOT_A_REQUIREMENT = "this is not a requirement"


def read_mistyped(path: str, matrix: Matrix) -> tuple[Facts, list[Correction]]:
    """Raises InputError for a line whose meaning is not clear."""
    reader, installs, corrections, of_conda = RequirementsReader(), [], [], []
    closing = None
    for line in split_logical_lines(read_text(path)):
        origin = Location(shown_path(path), line.first)
        old = Requirement(line.text, origin=origin)
        if exported := re.fullmatch(_CONDA_EXPORT, line.text):
            if name := _name_on_index(exported[1], exported[3], matrix):
                installs.append(reader.read_line(f"{name}=={exported[2]}", origin))
            else:
                of_conda.append(exported[1])
        elif (wrapper := re.fullmatch(_WRAPPER, line.text)) or line.text == closing:
            closing = (wrapper and wrapper[1]) or closing
            corrections.append(Correction(_parse(line.text, origin) or old, None, _NOT_A_REQUIREMENT))
        elif meant := _respell(line.text) or _undecorate(line.text):
            own = [reader.read_line(text, origin) for text in meant]
            why = "pip does not accept this line"
            corrections += [Correction(old, new, why) for each in own for new in each.requirements]
            installs += own
        elif _is_heading(line.text):
            corrections.append(Correction(old, None, _NOT_A_REQUIREMENT))
        else:
            installs.append(reader.read_line(line.text, origin))
    why = "conda's names need not match the index's, so these are pinned only if something needs them"
    gaps = (Unchecked(format_list(of_conda), why),) if of_conda else ()
    return Facts(shown_path(path), installs=(combine_installs(installs),), unchecked=gaps), corrections


def is_conda_export(text: str) -> bool:
    return re.search(rf"(?m)^{_CONDA_EXPORT}\s*$", text) is not None


def _name_on_index(name: str, build: str, matrix: Matrix) -> str:
    """Empty for a package of conda that the index may lack, or have as other software."""
    if build == "pypi_0":
        return normalise_name(name)
    name = from_conda(name)
    return name if build.startswith(("py", "cuda")) and name in matrix.packages else ""


def _parse(text: str, origin: Location) -> Requirement | None:
    """pip reads some of the text around a list, such as EOF, as a requirement."""
    try:
        return parse_line(text, origin).requirement
    except InputError:
        return None


def _is_valid(text: str) -> bool:
    try:
        parse_line(text, Location(""))
    except InputError:
        return False
    return True


def _respell(text: str) -> list[str]:
    """The requirements that a command or a pin without == stands for. Empty for any other line."""
    if command := re.fullmatch(_COMMAND, text):
        words = [word.strip("'\"") for word in command[1].split() if word not in _HARMLESS_FLAGS]
        return words if all(re.fullmatch(_PLAIN_WORD, word) for word in words) else []
    return [f"{pin[1]}=={pin[2]}"] if (pin := re.fullmatch(_LOOSE_PIN, text)) else []


def _undecorate(text: str) -> list[str]:
    """The requirements in an invalid line of a list. Each word must be a known name, or have a version."""
    if _is_valid(text):
        return []
    text = re.sub(_DECORATION, "", text).replace("=>", ">=").replace("≥", ">=")
    words = [word.strip("'\"`,") for word in re.split(r"[,\s]+(?=['\"`]?[^\W\d])", text)]
    words = [next(iter(_respell(word)), word) for word in words]
    is_clear = all(
        _is_valid(word) and re.fullmatch(_PLAIN_WORD, word) and (re.search("[<>=]", word) or _is_known(word))
        for word in words
    )
    return words if is_clear else []


def _is_known(word: str) -> bool:
    return is_known_package(normalise_name(word.partition("[")[0]))


def _is_heading(text: str) -> bool:
    """Words that lack their #. One with a number or a package's name in it may be a requirement."""
    words = re.findall(r"[\w.-]*\w", text)
    is_text = re.fullmatch(_TEXT, text) and not re.search(r"\d|\binstall\b", text) and not _is_valid(text)
    return bool(is_text) and not any(map(_is_known, words))
