"""uv's settings. `[tool.uv]`, uv.toml, flags and variables all use the same names for them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.requirements import combine_installs
from envdoctor.inputs.toml_text import Table
from envdoctor.model.facts import Install, Redeclaration, Requirement
from envdoctor.redaction import redact_url

ParseEntry = Callable[[str, str], Install]  # takes a requirement, and the key that lists it

_DAYS_PER_UNIT = {"w": 7, "d": 1, "h": 1 / 24}
_NEVER = "sys_platform == 'never'"


def read_uv_settings(table: Table, parse: ParseEntry) -> Install:
    def read(key: str, entries: list[str | Table]) -> tuple[Requirement, ...]:
        return combine_installs(parse(each, key) for each in entries if isinstance(each, str)).requirements

    def read_scoped(key: str, entries: list[str | Table]) -> Iterator[Redeclaration]:
        for entry in (each for each in entries if not isinstance(each, str)):
            name, version = normalise_name(entry["package"]["name"]), entry["package"].get("version", "")
            listed = read(key, entry["dependencies"])
            if key == "exclude-dependencies":
                listed = tuple(each._replace(marker=_NEVER) for each in listed)
            yield Redeclaration(name, version, listed, is_complete=False)

    constraints, overrides, excluded, metadata = (
        (key, _get_list(table, key))
        for key in (
            "constraint-dependencies",
            "override-dependencies",
            "exclude-dependencies",
            "dependency-metadata",
        )
    )
    declared = (
        Redeclaration(
            normalise_name(entry["name"]),
            entry.get("version", ""),
            read(metadata[0], entry.get("requires-dist", [])),
            is_complete=True,
        )
        for entry in table.get(metadata[0], [])
    )
    return read_index_settings(table)._replace(
        installer="uv",
        first_index=table.get("index-strategy") != "unsafe-best-match",
        constraints=read(*constraints),
        overrides=read(*overrides),
        excluded=tuple(each.name for each in read(*excluded)),
        redeclared=(*declared, *read_scoped(*overrides), *read_scoped(*excluded)),
        no_build_isolation=any(
            map(table.get, ("no-build-isolation", "no-build-isolation-package", "extra-build-dependencies"))
        ),
    )


def read_index_settings(table: Table) -> Install:
    """The settings that say where releases come from, and which of them count."""
    listed = table.get("index", [])
    main = next((each["url"] for each in listed if each.get("default")), table.get("index-url", ""))
    urls = [each["url"] for each in listed if not (each.get("explicit") or each.get("default"))]
    urls += [*table.get("extra-index-url", []), main, *table.get("find-links", [])]
    cutoffs = {"": table["exclude-newer"]} if "exclude-newer" in table else {}
    cutoffs |= table.get("exclude-newer-package", {})
    return Install(
        indexes=tuple(dict.fromkeys(redact_url(url) for url in urls if url)),
        main_index=redact_url(main),
        exclude_newer=tuple((normalise_name(name), parse_cutoff(str(day))) for name, day in cutoffs.items()),
        prerelease=table.get("prerelease") == "allow",
    )


def parse_cutoff(text: str) -> str:
    """The last whole day that a date, a time or an age such as "2 weeks" admits. Empty for no limit."""
    import datetime

    try:
        if moment := re.match(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d))?", text):
            day, days_back = datetime.date.fromisoformat(moment[1]), float(int(moment[2] or 24) < 12)
        elif parts := re.findall(r"(\d{1,6})\s*([wdh])", text.lower()):
            day, days_back = datetime.date.today(), sum(int(n) * _DAYS_PER_UNIT[unit] for n, unit in parts)
        else:
            return ""
        return (day - datetime.timedelta(days_back)).isoformat()
    except (ValueError, OverflowError):
        return ""


def _get_list(table: Table, key: str) -> list[str | Table]:
    entries = table.get(key, [])
    if not isinstance(entries, list):
        raise TypeError(key)
    return entries
