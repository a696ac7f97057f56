"""Reads a requirements file that pip refuses, where its lines still say clearly what was meant."""

from __future__ import annotations

import re

from envdoctor.inputs.aliases import from_conda, normalise_name
from envdoctor.inputs.requirements import RequirementsReader, combine_installs, split_logical_lines
from envdoctor.inputs.text import read_text, shown_path
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Location, Requirement, Unchecked
from envdoctor.resolve.corrections import Correction
from envdoctor.wording import format_list

_COMMAND = r"[!%]?(?:python3? -m |uv )?pip3? install (.+)"
_HARMLESS_FLAGS = ("-U", "--upgrade", "-q", "--quiet", "--no-cache-dir", "--no-build-isolation")
_PLAIN_WORD = r"\w[\w.,\[\]<>=!~*+-]*"
_LOOSE_PIN = r"([\w.\[\],-]+)(?:\s*=\s*|\s+)(\d[\w.+]*)"
_CONDA_EXPORT = r"([\w.-]+)=([\w.+!-]+)=([\w.+]+)"


def read_mistyped(path: str, matrix: Matrix) -> tuple[Facts, list[Correction]]:
    """Raises InputError for a line whose meaning is not clear."""
    reader, installs, corrections, of_conda = RequirementsReader(), [], [], []
    for line in split_logical_lines(read_text(path)):
        origin = Location(shown_path(path), line.first)
        if not (exported := re.fullmatch(_CONDA_EXPORT, line.text)):
            meant = _respell(line.text)
            own = [reader.read_line(text, origin) for text in meant or [line.text]]
            old, why = Requirement(line.text, origin=origin), "pip does not accept this line"
            corrections += [Correction(old, new, why) for each in own if meant for new in each.requirements]
            installs += own
        elif exported[3] == "pypi_0":
            installs.append(reader.read_line(f"{normalise_name(exported[1])}=={exported[2]}", origin))
        elif exported[3].startswith(("py", "cuda")) and (name := from_conda(exported[1])) in matrix.packages:
            installs.append(reader.read_line(f"{name}=={exported[2]}", origin))
        else:
            of_conda.append(exported[1])
    why = "conda's names need not match the index's, so these are pinned only if something needs them"
    gaps = (Unchecked(format_list(of_conda), why),) if of_conda else ()
    return Facts(shown_path(path), installs=(combine_installs(installs),), unchecked=gaps), corrections


def _respell(text: str) -> list[str]:
    """The requirements that a command or a pin without == stands for. Empty for any other line."""
    if command := re.fullmatch(_COMMAND, text):
        words = [word.strip("'\"") for word in command[1].split() if word not in _HARMLESS_FLAGS]
        return words if all(re.fullmatch(_PLAIN_WORD, word) for word in words) else []
    return [f"{pin[1]}=={pin[2]}"] if (pin := re.fullmatch(_LOOSE_PIN, text)) else []
