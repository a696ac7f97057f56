"""pyproject.toml: the standard tables, and those of setuptools, uv and Poetry."""

from __future__ import annotations

import os
import re
from typing import Any

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.markers import holds_on_linux
from envdoctor.inputs.projects.poetry import convert_constraint, convert_requirement
from envdoctor.inputs.projects.project import DeclaredSource, Project, check_python_range
from envdoctor.inputs.projects.uv_settings import read_uv_settings
from envdoctor.inputs.requirements import RequirementsReader, combine_installs, parse_requirement
from envdoctor.inputs.text import read_text
from envdoctor.inputs.toml_text import LineIndex, Table, parse_toml, report_bad_structure
from envdoctor.model.facts import Install, Location
from envdoctor.redaction import redact_url

MAX_GROUP_DEPTH = 32
_MISSPELT_DEPENDENCIES = re.compile(r"(?i)dep\w+|requirements|install.requires")


def read_pyproject(text: str, path: str, reader: RequirementsReader) -> Project:
    with report_bad_structure(path):
        return _Pyproject(parse_toml(text, path), path, LineIndex(text), reader).read()


class _Pyproject:
    def __init__(self, document: Table, path: str, lines: LineIndex, reader: RequirementsReader) -> None:
        self.path, self.lines, self.reader = path, lines, reader
        tools = document.get("tool", {})
        self.standard: Table = document.get("project", {})
        self.backend: str = document.get("build-system", {}).get("build-backend", "")
        self.uv: Table = tools.get("uv", {})
        self.poetry: Table = tools.get("poetry", {})
        self.dynamic: Table = tools.get("setuptools", {}).get("dynamic", {})
        hooks = tools.get("hatch", {}).get("metadata", {}).get("hooks", {})
        self.hatch: Table = hooks.get("requirements_txt", {})
        self.declared_groups: Table = _normalise_keys(document.get("dependency-groups", {}))
        self.groups: dict[str, Install] = {}

    def read(self) -> Project:
        base = [self.read_list(self.standard, "project", "dependencies")]
        files = self.dynamic.get("dependencies", {}).get("file", self.hatch.get("files", []))
        base.append(self.read_files(files))
        optional = self.standard.get("optional-dependencies", {})
        extras = {name: self.read_list(optional, "project.optional-dependencies", name) for name in optional}
        for name, entry in self.dynamic.get("optional-dependencies", {}).items():
            extras[name] = self.read_files(entry["file"])
        groups = {name: self.read_group(name, ()) for name in self.declared_groups}
        if isinstance(self.uv.get("dev-dependencies"), list):  # pip does not read this table
            groups["dev"] = combine_installs(
                [groups.get("dev", Install()), self.read_list(self.uv, "tool.uv", "dev-dependencies")]
            )
        table, header = self.poetry.get("dependencies", {}), "tool.poetry.dependencies"
        if "dependencies" not in self.standard:
            base.append(self.read_poetry_table(table, header))
            for key in filter(_MISSPELT_DEPENDENCIES.fullmatch, self.standard):
                origin = Location(self.path, self.lines.find("project", key))
                base.append(self.reader.refuse(f"[project] has no key {key!r}; write dependencies", origin))
        if self.backend.startswith("setuptools.backends"):
            origin = Location(self.path, self.lines.find("build-system", "build-backend"))
            base.append(
                self.reader.refuse("setuptools has no such backend; write setuptools.build_meta", origin)
            )
        for name, members in self.poetry.get("extras", {}).items():
            extras[name] = self.read_poetry_table(table, header, set(map(normalise_name, members)))
        for name, group in self.poetry.get("group", {}).items():
            table = group.get("dependencies", {})
            groups[name] = self.read_poetry_table(table, f"tool.poetry.group.{name}.dependencies")
        python = self.standard.get("requires-python") or ",".join(
            convert_constraint(self.poetry.get("dependencies", {}).get("python", ""))
        )
        project = Project(
            path=self.path,
            name=normalise_name(self.standard.get("name") or self.poetry.get("name", "")),
            base=combine_installs([*base, Install(requires_python=check_python_range(python))]),
            extras=_normalise_keys(extras),
            groups=_normalise_keys(groups),
            python=_find_only_minor(python),
        )
        return (
            self.add_poetry_settings(project)
            if self.poetry and not self.uv
            else self.add_uv_settings(project)
        )

    def parse(self, text: str, *within: str) -> Install:
        return self.reader.parse(text, Location(self.path, self.lines.find(*within, text)))

    def read_list(self, table: Table, header: str, key: str) -> Install:
        entries = table.get(key, [])
        if not isinstance(entries, list):
            raise InputError(f"{key} must be a list of requirements", self.path, self.lines.find(header, key))
        return combine_installs(self.parse(text, header, key) for text in entries)

    def read_files(self, names: str | list[str]) -> Install:
        origin = Location(self.path)
        return combine_installs(
            self.reader.include(name, origin) for name in ([names] if isinstance(names, str) else names)
        )

    def read_group(self, name: str, including: tuple[str, ...]) -> Install:
        if name in including or len(including) > MAX_GROUP_DEPTH:
            raise InputError(f"dependency group {name!r} includes itself, or nests too deeply", self.path)
        if name not in self.declared_groups:
            raise InputError(f"there is no dependency group {name!r} to include", self.path)
        if name not in self.groups:
            self.groups[name] = combine_installs(
                self.read_group(normalise_name(entry["include-group"]), (*including, name))
                if isinstance(entry, dict)
                else self.parse(entry, "dependency-groups", name)
                for entry in self.declared_groups[name]
            )
        return self.groups[name]

    def add_uv_settings(self, project: Project) -> Project:
        table, own_file = self.uv, os.path.join(os.path.dirname(self.path), "uv.toml")
        if os.path.isfile(own_file):
            self.reader.used.add(os.path.realpath(own_file))
            table = table | parse_toml(read_text(own_file), own_file)
        if not table:
            return project
        groups = self.uv.get("default-groups")
        sources = _normalise_keys(self.uv.get("sources", {}))
        return project._replace(
            settings=read_uv_settings(table, lambda text, key: self.parse(text, "tool.uv", key)),
            sources={name: self.read_sources(name, entry) for name, entry in sources.items()},
            default_groups=None
            if groups is None
            else tuple(map(normalise_name, project.groups if groups == "all" else groups)),
        )

    def add_poetry_settings(self, project: Project) -> Project:
        """Since Poetry 2, its tables also give the source of a requirement that [project] lists."""
        listed, groups = self.poetry.get("source", []), self.poetry.get("group", {})
        urls = {source["name"]: redact_url(source.get("url", "")) for source in listed}  # PyPI has no URL
        primary = [
            urls[each["name"]] for each in listed if each.get("priority", "primary") in ("primary", "default")
        ]
        sources = {
            normalise_name(name): (DeclaredSource(index_url=urls.get(entry["source"], "")),)
            for table in (self.poetry, *groups.values())
            for name, declared in table.get("dependencies", {}).items()
            for entry in (declared if isinstance(declared, list) else [declared])
            if isinstance(entry, dict) and "source" in entry
            if holds_on_linux(convert_requirement(name, entry).partition(" ; ")[2], self.path)
        }
        main = primary[-1] if primary and all(primary) else ""
        optional = {normalise_name(name) for name, group in groups.items() if group.get("optional")}
        return project._replace(
            settings=Install(installer="poetry", indexes=tuple(filter(None, primary)), main_index=main),
            sources=sources,
            default_groups=tuple(name for name in project.groups if name not in optional),
        )

    def read_sources(self, name: str, entries: Table | list[Table]) -> tuple[DeclaredSource, ...]:
        indexes = {index.get("name"): redact_url(index["url"]) for index in self.uv.get("index", [])}
        origin = Location(self.path, self.lines.find("tool.uv.sources", name))
        sources = []
        for entry in entries if isinstance(entries, list) else [entries]:
            if holds_on_linux(entry.get("marker", ""), self.path):
                url = f"git+{entry['git']}" if "git" in entry else entry.get("url") or entry.get("path")
                url = "." if entry.get("workspace") else url
                replacement = (
                    parse_requirement(f"{name} @ {url.replace(' ', '%20')}", origin) if url else None
                )
                only_for = normalise_name(entry.get("extra") or entry.get("group", ""))
                sources.append(DeclaredSource(replacement, indexes.get(entry.get("index", ""), ""), only_for))
        return tuple(sources)

    def read_poetry_table(self, table: Table, header: str, optional: set[str] | None = None) -> Install:
        """The table's required entries, or else those named in `optional`."""
        parts = []
        for name, declared in table.items():
            origin = Location(self.path, self.lines.find(header, name))
            for choice in declared if isinstance(declared, list) else [declared]:
                entry = {"version": choice} if isinstance(choice, str) else choice
                is_chosen = (
                    not entry.get("optional") if optional is None else normalise_name(name) in optional
                )
                if is_chosen and name != "python":
                    parts.append(self.reader.parse(convert_requirement(name, entry), origin))
        return combine_installs(parts)


def _normalise_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {normalise_name(name): value for name, value in table.items()}


def _find_only_minor(requires_python: str) -> str | None:
    compact = requires_python.replace(" ", "")
    if single := re.fullmatch(r"(?:==|~=)(3\.\d\d?)\.(?:\*|\d+)", compact):
        return single[1]
    bounds = re.fullmatch(r">=3\.(\d\d?)(?:\.\d+)?,<3\.(\d\d?)(?:\.0)?", compact)
    return f"3.{bounds[1]}" if bounds and int(bounds[2]) == int(bounds[1]) + 1 else None
