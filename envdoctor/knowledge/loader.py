"""The compiled matrix, read a section at a time as a check comes to need it."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from envdoctor.knowledge.catalog import Catalog
from envdoctor.knowledge.hardware import Hardware
from envdoctor.knowledge.masks import Releases
from envdoctor.knowledge.packed import read_section
from envdoctor.knowledge.rule import Rule
from envdoctor.knowledge.rule_table import RulesById, RuleTable
from envdoctor.knowledge.versions import satisfies
from envdoctor.model.facts import NCCL_WHEELS

_HERE = os.path.dirname(__file__)
_COMPILED = os.path.join(_HERE, "compiled")
_SOURCE = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "matrix")
_SOURCES_OF_GROUP = {
    "imports": (),
    "tables": ("hardware", "frameworks"),
    "launch": ("launch",),
    "trials": ("trials",),
    "frameworks": ("frameworks",),
    "catalogs": ("releases", "hardware"),
    "full": ("releases", "neighbours"),
    "analysed": ("releases", "frameworks"),
    "recommended": ("releases",),
    "rules": ("releases", "rules", "frameworks"),
    "links": ("releases", "api"),
    "names": ("api",),
    "models": ("releases", "models"),
    "parts": (),
}


class Matrix:
    """All that envdoctor knows: releases, rules and hardware."""

    def __init__(self, section: Callable[[str], Any], own_rules: Iterable[Rule] = ()) -> None:
        self.section = section
        self.own_rules = tuple(own_rules)
        self._catalogs: dict[str, Catalog] = {}
        self.full_catalog = functools.cache(self._read_full_catalog)
        self._open_instances = functools.cache(self._read_instances)

    def with_rules(self, rules: Iterable[Rule]) -> Matrix:
        """This matrix plus a team's own rules, which replace any of the same id."""
        return Matrix(self.section, rules)

    @functools.cached_property
    def rules(self) -> RulesById:
        return RulesById(RuleTable(self.section("rules"), Rule), self.own_rules)

    @functools.cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.section("tables"))

    @functools.cached_property
    def policy(self) -> Mapping[str, Any]:
        return dict(self.section("tables")["policy"])

    @functools.cached_property
    def packages(self) -> Mapping[str, str]:
        """Each covered package, with the date of its latest release."""
        return dict(self.section("catalogs"))

    @property
    def date(self) -> str:
        return max(self.packages.values())

    def catalog(self, name: str) -> Catalog | None:
        if name not in self._catalogs and name in self.packages:
            table = self.section(f"catalogs.{name}")
            if name in NCCL_WHEELS:
                table["masks"] |= self.section("rules.nccl")[name]
            self._catalogs[name] = Catalog(name, table)
        return self._catalogs.get(name)

    def _read_full_catalog(self, name: str) -> Catalog | None:
        """Every published release of a covered package or of a neighbour. Its masks differ from `catalog`'s."""
        return Catalog(name, self.section(f"full.{name}")) if name in self.section("full") else None

    def depth(self, name: str) -> int:
        """How far down the stack a package lies."""
        stack: list[str] = self.policy["stack"]
        return stack.index(name) if name in stack else len(stack)

    def mask_of(self, name: str, specifier: str) -> Releases | None:
        catalog = self.catalog(name)
        return catalog.matching(specifier) if catalog else None

    def admits(self, name: str, version: str, specifier: str) -> bool | None:
        """Whether the version is in the range, as an installer judges it."""
        catalog = self.catalog(name)
        return catalog.admits(version, specifier) if catalog else satisfies(version, specifier)

    def select_instances(self, releases: Mapping[str, Releases], keys: Container[str]) -> list[Rule]:
        """The derived rules about what these releases ask of each other."""
        tables = (table for name in releases for table in self._open_instances(name))
        return [rule for table in tables for rule in table.select(releases, keys)]

    def _read_instances(self, name: str) -> list[RuleTable]:
        stored = [self.section(f"links.{name}")] if name in self.section("links") else []
        if name in self.packages:
            stored.append(self.section(f"catalogs.{name}")["instances"])
        return [
            RuleTable(each, lambda **fields: self.rules[fields["id"]]._replace(**fields))
            for each in stored
            if each["ids"]
        ]


def _source_stamp(group: str) -> object:
    from envdoctor.cache import tree_stamp

    folders = [os.path.join(_SOURCE, name) for name in _SOURCES_OF_GROUP[group]]
    tables = sorted((e.name, e.stat().st_ctime_ns) for e in os.scandir(_SOURCE) if e.name.endswith(".toml"))
    return tables, [tree_stamp(folder) for folder in folders if os.path.isdir(folder)]


@functools.cache
def _compile_checkout_group(group: str) -> dict[str, str]:
    from envdoctor.cache import cached

    def compile_now() -> dict[str, str]:
        from pathlib import Path

        from envdoctor.knowledge.compile.sections import compile_group

        return compile_group(Path(_SOURCE), group)

    return cached(f"matrix {group}", _source_stamp(group), compile_now, code=_HERE)


def _read_checkout_section(name: str) -> Any:
    if name.startswith("index."):  # These are large, and need no compiling.
        with open(os.path.join(_SOURCE, *name.split(".")) + ".txt", encoding="utf-8") as file:
            return file.read()
    return json.loads(_compile_checkout_group(name.partition(".")[0])[name])


def find_checkout_folder() -> str | None:
    return None if os.path.isdir(_COMPILED) else _SOURCE


@functools.cache
def load_matrix() -> Matrix:
    """The wheel's matrix or, in a checkout, the matrix folder as it stands."""
    read = _read_checkout_section if find_checkout_folder() else functools.partial(read_section, _COMPILED)
    return Matrix(functools.cache(read))
