"""Compiles the matrix folder into the sections that ship in the wheel."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli

from envdoctor.errors import InputError
from envdoctor.knowledge.api_issues import compile_api_rules, compile_name_index
from envdoctor.knowledge.catalog import Catalog, select_releases
from envdoctor.knowledge.compile.catalog import compile_catalog, compile_full_catalogs, compile_uninstallable
from envdoctor.knowledge.compile.extras import compile_supported_ranges
from envdoctor.knowledge.expressions import MaskOf, PackageTest, list_tests, parse_package_test
from envdoctor.knowledge.framework_files import compile_frameworks
from envdoctor.knowledge.models import compile_models
from envdoctor.knowledge.packed import write_sections
from envdoctor.knowledge.release_files import read_releases
from envdoctor.knowledge.rule import CONDITION_FIELDS, Rule
from envdoctor.knowledge.rule_files import compile_fields, list_rule_files, read_rules
from envdoctor.knowledge.rule_table import store_rules
from envdoctor.model.facts import NCCL_WHEELS

Sections = dict[str, Any]


def _toml(path: Path) -> dict[str, Any]:
    return tomli.loads(path.read_text(encoding="utf-8"))


def _tables_in(folder: Path) -> dict[str, Any]:
    return {path.stem: _toml(path) for path in sorted(folder.glob("*.toml"))}


@functools.cache
def _releases(source: Path) -> dict[str, Any]:
    return {name: releases for name, releases in read_releases(source / "releases").items() if releases}


@functools.cache
def _mask_of(source: Path) -> MaskOf:
    released = {name: [release.version for release in found] for name, found in _releases(source).items()}
    return functools.cache(
        lambda name, specifier: select_releases(released[name], specifier) if name in released else None
    )


def list_shipped_fields(rule: Rule) -> dict[str, Any]:
    """Those that differ from the default, apart from the examples."""
    fields = rule._replace(examples={})._asdict()
    return {key: value for key, value in fields.items() if value != Rule._field_defaults.get(key)}


def _tables(source: Path) -> Sections:
    tables = {"models": _toml(source / "models.toml"), "policy": _compile_policy(source)}
    tables["cluster"] = _toml(source / "cluster.toml")
    return {"tables": _tables_in(source / "hardware") | tables}


def _compile_policy(source: Path) -> dict[str, Any]:
    """policy.toml, with the frameworks added to its lists."""
    policy, data = _toml(source / "policy.toml"), compile_frameworks(source)
    names = [framework["package"] for framework in data["frameworks"].values()]
    trainers = [each["package"] for each in data["frameworks"].values() if not each.get("engine")]
    covered = [name for name in names if data["frameworks.packages"][name].get("harvest", True)]
    stack = [name for name in covered if name not in policy["stack"]] + policy["stack"]
    top = sorted(covered, key=stack.index)
    neighbours = _toml(source / "neighbours.toml")
    return policy | {
        "withdrawn": neighbours["withdrawn"],
        "hollow": neighbours["hollow"],
        "uninstallable": compile_uninstallable(_toml(source / "uninstallable.toml")),
        "stack": stack,
        "top": top,
        "training_packages": trainers + policy["training_libraries"],
        "main_packages": top + policy["main_libraries"],
        "constraining": policy["constraining"] + [name for name in names if name not in covered],
    }


def _launch(source: Path) -> Sections:
    return {"launch": _tables_in(source / "launch")}


def _catalogs(source: Path) -> Sections:
    releases = _releases(source)
    sections: Sections = {
        "catalogs": {name: max(one.date for one in found) for name, found in releases.items()}
    }
    policy = _toml(source / "policy.toml")["supported_ranges"]
    for name, found in releases.items():
        table = sections[f"catalogs.{name}"] = compile_catalog(found, _mask_of(source))
        ranges = compile_supported_ranges(Catalog(name, table), policy)
        table["instances"] = store_rules(compile_fields(one, _mask_of(source)) for one in ranges)
    named = [
        (row.name, row.specifier) for name in releases for row in sections[f"catalogs.{name}"]["requirements"]
    ]
    named += [("torch", row["torch"]) for row in _toml(source / "hardware/torch-builds.toml")["build"]]
    for name, specifier in named:
        if name in releases:
            sections[f"catalogs.{name}"]["masks"][specifier] = _mask_of(source)(name, specifier)
    return sections


def _full_catalogs(source: Path) -> Sections:
    unread, brings = _toml(source / "unread.toml"), _toml(source / "brings.toml")
    return compile_full_catalogs(_releases(source), read_releases(source / "neighbours"), unread, brings)


def _analysed(source: Path) -> Sections:
    """The releases whose source the harvest reads."""
    covered = compile_frameworks(source)["frameworks.packages"]
    names = [name for name, settings in covered.items() if settings.get("sources")]
    return {"analysed": {name: [release.version for release in _releases(source)[name]] for name in names}}


def _recommended(source: Path) -> Sections:
    def releases(text: str) -> tuple[str, int]:
        test = parse_package_test(text, _mask_of(source))
        return test.name, test.releases or 0

    stacks = _toml(source / "recommended.toml")["stack"]
    return {
        "recommended": [(*releases(stack["for"]), list(map(releases, stack["prefer"]))) for stack in stacks]
    }


def _rules(source: Path) -> Sections:
    frameworks = compile_frameworks(source)["frameworks"]
    rules, mistakes = read_rules(list_rule_files([source / "rules"]), _mask_of(source), frameworks)
    if mistakes:
        raise InputError("\n".join(mistakes))
    conditions = [getattr(rule, field) for rule in rules.values() for field in CONDITION_FIELDS]
    tests = (test for test, _ in list_tests(*conditions) if isinstance(test, PackageTest))
    ranges = sorted({test.specifier for test in tests if test.name == "nccl"})
    markers = defaultdict(list)
    for rule in rules.values():
        for marker in rule.markers:
            markers[marker.package].append((rule.id, marker))
    return {
        "rules": store_rules(map(list_shipped_fields, rules.values())),
        "rules.markers": markers,
        # "nccl" stands for several wheels, so its tests cannot hold a mask as the others do.
        "rules.nccl": {
            wheel: {each: _mask_of(source)(wheel, each) for each in ranges} for wheel in NCCL_WHEELS
        },
    }


def _links(source: Path) -> Sections:
    by_consumer = defaultdict(list)
    for instance in compile_api_rules(source / "api"):
        fields = compile_fields(instance, _mask_of(source))
        by_consumer[fields["when"].parts[0].name].append(fields)
    stored = {f"links.{name}": store_rules(found) for name, found in by_consumer.items()}
    return {"links": sorted(by_consumer), **stored}


def _names(source: Path) -> Sections:
    return {"names": compile_name_index(source / "api")}


def _index(source: Path) -> Sections:
    paths = source.glob("index/*/*.txt")
    return {f"index.{path.parent.name}.{path.stem}": path.read_text(encoding="utf-8") for path in paths}


def _models(source: Path) -> Sections:
    pattern = _toml(source / "models.toml")["without_remote_code"]
    return {"models": compile_models(source / "models", pattern, _mask_of(source))}


def _parts(source: Path) -> Sections:
    table = _toml(source / "parts.toml")
    rows, stored = (*table["settings"].values(), *table["flags_of_calls"].values()), table["stored_flags"]
    words = set(table["words"]).union(
        stored["with"],
        stored["passed_on"],
        *stored["unless"].values(),
        *(row.get("unless", ()) for row in rows),
    )
    return {"parts": table | {"words": sorted(words)}}


GROUPS: dict[str, Callable[[Path], Sections]] = {
    "tables": _tables,
    "launch": _launch,
    "trials": lambda source: {"trials": _tables_in(source / "trials")},
    "frameworks": compile_frameworks,
    "catalogs": _catalogs,
    "full": _full_catalogs,
    "analysed": _analysed,
    "recommended": _recommended,
    "rules": _rules,
    "links": _links,
    "names": _names,
    "index": _index,
    "models": _models,
    "parts": _parts,
    "imports": lambda source: {"imports": _toml(source / "imports.toml")},
}


def compile_group(source: Path, group: str) -> dict[str, str]:
    """The JSON text of each section."""
    return {
        name: json.dumps(section, separators=(",", ":"), default=str)
        for name, section in GROUPS[group](source).items()
    }


def write_compiled(source: Path, target: Path) -> None:
    texts = (pair for group in GROUPS for pair in compile_group(source, group).items())
    write_sections(str(target), ((name, json.loads(text)) for name, text in texts))
