"""Python scripts that list their own packages in a header (PEP 723), which `uv run` installs apart."""

from __future__ import annotations

import re

from envdoctor.inputs.projects.uv_settings import read_uv_settings
from envdoctor.inputs.requirements import RequirementsReader, combine_installs
from envdoctor.inputs.toml_text import LineIndex, parse_toml, report_bad_structure
from envdoctor.model.facts import Fact, Facts, Install, Location
from envdoctor.model.keys import Key

_HEADER = r"(?m)^# /// script[ \t]*\n((?:#(?: .*)?\n)+?)# ///[ \t]*$"


def read_inline_script(text: str, path: str, reader: RequirementsReader) -> Facts | None:
    """None if the script has no header."""
    if not (header := re.search(_HEADER, text)):
        return None
    start = text.count("\n", 0, header.start(1))
    toml = "\n" * start + re.sub(r"(?m)^# ?", "", header[1])
    table, lines = parse_toml(toml, path), LineIndex(toml)

    def parse(entry: str, key: str = "dependencies") -> Install:
        return reader.parse(entry, Location(path, lines.find(key, entry)))

    with report_bad_structure(path):
        settings = read_uv_settings(table.get("tool", {}).get("uv", {}), parse)
        install = combine_installs([settings, *map(parse, table.get("dependencies", []))])
        install = install._replace(installer="uv", requires_python=str(table.get("requires-python", "")))
    return Facts(path, installs=(install,), values={Key.PYTHON_ENV: Fact("uv", Location(path, start))})
