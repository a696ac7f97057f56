"""Lock files: uv.lock, poetry.lock and pylock.toml. Each fork of a lock is a stack of its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.markers import USUAL_PYTHON, holds_on_linux
from envdoctor.inputs.projects.poetry import convert_constraint
from envdoctor.inputs.python_version import find_python_version
from envdoctor.inputs.toml_text import Table, parse_toml, report_bad_structure
from envdoctor.model.facts import Fact, Facts, Location, Package, Unchecked
from envdoctor.model.keys import Key
from envdoctor.redaction import redact_url

_PYTHONS = (USUAL_PYTHON, "3.11", "3.10", "3.13", "3.14", "3.9", "3.8", "3.15")
# A lock leaves out what a fresh virtual environment may bring.
_PREINSTALLED = frozenset({"pip", "setuptools", "wheel"})
_OTHER_SYSTEM = r'(?i)== "(win32|windows|darwin|nt)"'


def read_lock(text: str, path: str, python: str | None = None) -> list[Facts]:
    """The lock's stacks on the target's Python; without a target, on the usual one among those it allows."""
    with report_bad_structure(path):
        lock = _Lock(text, path, python)
        stacks: dict[tuple[Package, ...], Facts] = {}
        for name, chosen in lock.list_alternatives():
            packages = lock.list_packages(chosen)
            stacks.setdefault(
                tuple(packages), lock.build_facts(f"{path}[{name}]" if name else path, packages)
            )
        return list(stacks.values())


@functools.lru_cache(maxsize=8)
def read_locked_packages(text: str, path: str, chosen: frozenset[str], python: str | None) -> list[Package]:
    """What syncing the lock with these extras and groups installs."""
    with report_bad_structure(path):
        lock = _Lock(text, path, python)
        packages = lock.list_packages(frozenset(map(normalise_name, chosen)))
        return list(lock.build_facts(path, packages).packages.values())


class _Lock:
    def __init__(self, text: str, path: str, python: str | None) -> None:
        document = parse_toml(text, path)
        if not {"package", "packages", "lock-version", "requires-python"} & document.keys():
            raise InputError("not a lock file: it lists no packages", path)
        self.document, self.path = document, path
        self.entries: list[Table] = document.get("package") or document.get("packages", [])
        self.is_graph = "version" in document  # uv's; the others put a marker on each package
        lines = enumerate(text.split("\n"), 2)  # An entry's name is on the line after its header.
        self.lines = [number for number, line in lines if line.startswith(("[[package]]", "[[packages]]"))]
        allowed = document.get("requires-python") or document.get("metadata", {}).get("python-versions", "")
        self.python = python or _choose_python(allowed, find_python_version(path))
        manifest = document.get("manifest", {})
        overrides, excludes = manifest.get("overrides", []), manifest.get("excludes", [])
        scoped = [
            entry for entry in (*overrides, *excludes) if isinstance(entry, dict) and "package" in entry
        ]
        self.overridden = {entry["name"] for entry in overrides if entry not in scoped}
        redeclared = (*manifest.get("dependency-metadata", []), *(entry["package"] for entry in scoped))
        self.redeclared = {entry["name"] for entry in redeclared}
        # An override with a marker that never holds is the older way to exclude a package.
        self.excluded = self.overridden.union(name for name in excludes if isinstance(name, str))

    @functools.cached_property
    def roots(self) -> list[Table]:
        members = self.document.get("manifest", {}).get("members", [])
        return [entry for entry in self.entries if entry["name"] in members or _is_top(entry)]

    def qualify_option(self, member: str, name: str) -> str:
        """A member's extra that shares its name with one of the top project's is another extra."""
        is_taken = any(
            _is_top(root) and root["name"] != member and name in _get_options(root) for root in self.roots
        )
        return f"{member}/{name}" if member and is_taken else name

    def list_alternatives(self) -> Iterator[tuple[str, frozenset[str]]]:
        """All the extras and groups at once; or, for each that has conflicts, as many as can go with it."""
        every, conflicts = self.read_declared_options() if self.is_graph else self.infer_options()
        conflicting = sorted({name for conflict in conflicts for name in conflict})
        shared = frozenset(every.difference(conflicting)).union(self.document.get("default-groups", ()))
        for first in conflicting or [""]:
            taken = {first}
            for other in conflicting:
                if not any(other in conflict and not taken.isdisjoint(conflict) for conflict in conflicts):
                    taken.add(other)
            yield ",".join(sorted(taken)), shared | taken

    def read_declared_options(self) -> tuple[set[str], list[set[str]]]:
        conflicts = [
            {
                self.qualify_option(
                    item.get("package", ""), item.get("extra") or item.get("group") or item["package"]
                )
                for item in conflict
            }
            for conflict in self.document.get("conflicts", [])
        ]
        return {
            self.qualify_option(root["name"], name) for root in self.roots for name in _get_options(root)
        }, conflicts

    def infer_options(self) -> tuple[set[str], list[set[str]]]:
        """These locks declare no conflicts; they show as packages that cannot all be installed together."""
        names = (*self.document.get("extras", ()), *self.document.get("dependency-groups", ()))
        every: set[str] = set(map(normalise_name, names))
        everything = self.list_packages(frozenset(every))
        singly = (package for name in every for package in self.list_packages(frozenset({name})))
        has_duplicates = len({package.name for package in everything}) < len(everything)
        return every, [every] if has_duplicates or not set(everything).issuperset(singly) else []

    def list_packages(self, chosen: frozenset[str]) -> list[Package]:
        indexes = self.find_reachable(chosen) if self.is_graph else self.select_by_marker(chosen)
        return [self.read_package(index) for index in sorted(indexes)]

    def select_by_marker(self, chosen: frozenset[str]) -> Iterator[int]:
        for index, entry in enumerate(self.entries):
            markers = (
                entry.get("marker")
                or entry.get("markers")
                or self.edge_markers.get(normalise_name(entry["name"]), "")
            )
            by_group = markers.values() if isinstance(markers, dict) else [markers]
            if any(holds_on_linux(marker, self.path, self.python, chosen) for marker in by_group):
                yield index

    @functools.cached_property
    def edge_markers(self) -> dict[str, str]:
        """Poetry 1 marks only the requirement. These are the packages that nothing needs outside Windows or macOS."""
        asked: dict[str, list[str]] = {}
        for entry in self.entries if "metadata" in self.document else ():
            for name, edge in entry.get("dependencies", {}).items():
                for each in edge if isinstance(edge, list) else [edge]:
                    marker = each.get("markers", "") if isinstance(each, dict) else ""
                    asked.setdefault(normalise_name(name), []).append(marker)
        return {
            name: " or ".join(f"({each})" for each in markers)
            for name, markers in asked.items()
            if all(re.search(_OTHER_SYSTEM, each) and "extra" not in each for each in markers)
        }

    def find_reachable(self, chosen: frozenset[str]) -> set[int]:
        by_name: dict[str, list[int]] = {}
        for index, entry in enumerate(self.entries):
            by_name.setdefault(entry["name"], []).append(index)
        extras = {
            root["name"]: [
                name for name in _get_options(root) if self.qualify_option(root["name"], name) in chosen
            ]
            for root in self.roots
        }
        # uv's markers spell a conflicting extra as "extra-<length of package name>-<package>-<extra>".
        spelled = frozenset(
            f"{kind}-{len(root)}-{root}-{name}"
            for root, names in extras.items()
            for kind in ("extra", "group")
            for name in names
        )
        pending: list[Table] = [{"name": root, "extra": names} for root, names in extras.items()]
        pending += [] if self.roots else self.document.get("manifest", {}).get("requirements", [])
        seen: set[tuple[int, str]] = set()
        while pending:
            edge = pending.pop()
            if not holds_on_linux(edge.get("marker", ""), self.path, self.python, spelled):
                continue
            for index in by_name.get(edge["name"], []):
                entry = self.entries[index]
                if all(edge.get(key, entry.get(key)) == entry.get(key) for key in ("version", "source")):
                    lists = {"": entry.get("dependencies", []), **_get_options(entry)}
                    for extra in ("", *edge.get("extra", ())):
                        if (index, extra) not in seen:
                            seen.add((index, extra))
                            pending += lists.get(extra, [])
        return {index for index, _ in seen if "virtual" not in self.entries[index]["source"]}

    def read_package(self, index: int) -> Package:
        entry = self.entries[index]
        name = normalise_name(entry["name"])
        line = self.lines[index] if len(self.lines) == len(self.entries) else None
        try:
            version = str(Version(entry["version"])) if "version" in entry else None
        except ValueError:
            raise InputError(f"{name} has an invalid version", self.path, line) from None
        # An override replaces declared ranges on purpose, so breaking them is not an error.
        edges = entry.get("dependencies", []) if self.is_graph else []
        overrides = name in self.redeclared or any(edge["name"] in self.overridden for edge in edges)
        # uv got the requirements of a source release by building it, and those may differ by machine.
        overrides |= self.is_graph and "sdist" in entry and "wheels" not in entry
        # A wheel from an address may have other requirements than the release that it is named after.
        overrides |= self.is_graph and "url" in entry["source"]
        url = _find_source_url(entry)
        origin = Location(self.path, line, f"{name}=={version}" if version else name)
        return Package(name, version, origin, url=url and redact_url(url), needs=() if overrides else None)

    def build_facts(self, label: str, packages: list[Package]) -> Facts:
        by_name: dict[str, Package] = {}
        unchecked = []
        for package in packages:
            if package.name in by_name:
                unchecked.append(
                    Unchecked(package.name, f"{self.path} does not say which of its versions applies")
                )
            by_name[package.name] = package._replace(version=None) if package.name in by_name else package
        return Facts(
            label=label,
            packages=by_name,
            completeness="all",
            omitted=_PREINSTALLED.union(self.excluded).difference(by_name),
            values={Key.PYTHON: Fact(self.python, Location(self.path, None, f"python {self.python}"))},
            unchecked=tuple(unchecked),
        )


def _is_top(entry: Table) -> bool:
    return "." in (entry["source"].get("editable"), entry["source"].get("virtual"))


def _get_options(entry: Table) -> dict[str, list[Table]]:
    extras, groups = entry.get("optional-dependencies", {}), entry.get("dev-dependencies", {})
    return {name: extras.get(name, []) + groups.get(name, []) for name in (*extras, *groups)}


def _find_source_url(entry: Table) -> str | None:
    """Where a package comes from, if that is neither an index nor a wheel."""
    source = entry.get("source") or entry.get("vcs") or entry.get("directory") or entry.get("archive") or {}
    url = next(
        (source[key] for key in ("git", "url", "path", "editable", "directory") if key in source), None
    )
    return None if url is None or source.get("type") == "legacy" or ".whl" in url else str(url)


def _choose_python(requires_python: str, stated: str | None) -> str:
    """`stated` may belong to an outer project, so it counts only if the lock allows it."""
    if exact := re.fullmatch(r"==\s*(3\.\d\d?\.\d\d?)", requires_python):
        return exact[1]
    try:
        allowed = SpecifierSet(",".join(convert_constraint(requires_python)))
    except InvalidSpecifier:
        return stated or USUAL_PYTHON
    pythons = (stated, *_PYTHONS) if stated else _PYTHONS
    fitting = (python for python in pythons if f"{python}.0" in allowed or f"{python}.99" in allowed)
    return next(fitting, USUAL_PYTHON)
