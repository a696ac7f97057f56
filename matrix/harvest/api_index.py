"""Derives matrix/index: the modules, names and signatures of every release of the indexed packages."""

from __future__ import annotations

import functools
import gc
import hashlib
import pickle
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from envdoctor.analysis.api.sources import Source
from envdoctor.knowledge.api_index import choose_shard
from envdoctor.knowledge.framework_types import PackageInfo
from envdoctor.knowledge.masks import runs
from envdoctor.knowledge.release_files import read_releases
from envdoctor.knowledge.versions import is_development
from matrix.harvest.api_sources import Archive
from matrix.harvest.index_definitions import Detail
from matrix.harvest.index_lazy import add_legacy_names
from matrix.harvest.index_modules import ModuleReader, ModuleSummary
from matrix.harvest.store import progress, write_file

Fact = tuple[str, tuple[str, ...]]  # a key with its tokens
ModuleFacts = tuple[str, int, dict[tuple[str, str], int]]
_SHARD_BYTES, _MAX_SHARDS = 200_000, 64

# Decorators from outside the package that pass the arguments on unchanged.
_PLAIN_DECORATORS = re.compile(
    r"(staticmethod|classmethod|abc\.\w+|contextlib\.\w+|functools\.(lru_cache|cache|total_ordering)"
    r"|typing(_extensions)?\.\w+|torch\.(no_grad|inference_mode|compile)|dataclasses\.dataclass)$"
)
# This decorator removes only the keywords that its own module takes out of `kwargs`.
_POPPING_DECORATOR, _POPPING_MODULE = "validate_hf_hub_args", "huggingface_hub.utils._validators"
_OPEN, _EMPTY = ModuleSummary(is_open=True), ModuleSummary()


def derive(sources: Path, matrix: Path, packages: Sequence[PackageInfo], indexed: Collection[str]) -> None:
    """Writes one folder for each package. `indexed` has the import names of all the packages in the index."""
    published = read_releases(matrix / "releases")
    gc.disable()  # The summaries are millions of small tuples without cycles.
    try:
        for package in packages:
            started = time.process_time()
            versions = [release.version for release in published.get(package.name, ())]
            releases = _read_summaries(package, versions, sources)
            if releases:
                paragraphs = dict(_format(_collect_facts(releases, indexed), versions, sum(releases)))
                _write_shards(matrix / "index" / package.name, paragraphs, _spell(versions, sum(releases)))
                progress(f"index: {package.name} ({time.process_time() - started:.0f} s)")
    finally:
        gc.enable()


def _read_summaries(
    package: PackageInfo, versions: list[str], sources: Path
) -> dict[int, dict[str, ModuleSummary]]:
    """The modules of each release, by its bit. Files that an earlier run read are not read again."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("index_*.py")))
    stamp, kept = hashlib.sha256(code).digest(), sources.parent / "index" / f"{package.name}.pickle"
    stored = pickle.loads(kept.read_bytes()) if kept.exists() else {}
    known: dict[Hashable, ModuleSummary] = stored.get(stamp, {})
    count, reader = len(known), ModuleReader()
    releases: dict[int, dict[str, ModuleSummary]] = {}
    for position, version in enumerate(versions):
        if not (path := sources / package.name / f"{version}.zip").exists() or is_development(version):
            continue
        source = Source(package.import_name, version, archive := Archive(path))
        modules = releases[1 << position] = {}
        for module, file in source.layout.items():
            if not all(map(str.isidentifier, module.split("."))):
                continue
            if not file.endswith(".py"):
                modules[module] = _OPEN if file else _EMPTY
                continue
            detail = _choose_detail(package, module)
            if (key := (file, archive.identity(file), detail)) not in known:
                known[key] = reader.read(
                    source.read_text(file), module, file.endswith("/__init__.py"), detail
                )
            modules[module] = known[key]
        if "transformers" in modules:
            add_legacy_names(modules, source)
    if len(known) > count:
        write_file(kept, pickle.dumps({stamp: known}))
    return {bit: modules for bit, modules in releases.items() if package.import_name in modules}


def _choose_detail(package: PackageInfo, module: str) -> Detail:
    patterns = package.api_index or {}
    details: tuple[Detail, ...] = ("names", "constructors", "members")
    matching = (detail for detail in details if re.match(patterns.get(detail, "$"), module))
    return next(matching, "names" if patterns.get("compiled") else "methods")


class _Release:
    """What the modules of one release get from each other."""

    def __init__(self, modules: Mapping[str, ModuleSummary]) -> None:
        self._modules = modules
        self._starred: dict[str, dict[str, str]] = {}
        self._added: dict[str, list[str]] = defaultdict(list)
        for symbol in (symbol for each in modules.values() for symbol in each.additions):
            self._added[symbol.dotted.rpartition(".")[0]].append(symbol.last)
        self._popped = modules.get(_POPPING_MODULE, _EMPTY).popped

    def list_extra_facts(self, module: str) -> tuple[Fact, ...]:
        added = (
            ("~", (name,)) for name in self._added.get(module, ()) if name not in self._modules[module].names
        )
        decorators = self._modules[module].decorators if self._popped else ()
        popped = ((key, self._popped) for key, name in decorators if name.endswith(_POPPING_DECORATOR))
        return (*self._list_gathered_facts(module), *added, *popped)

    def _list_gathered_facts(self, module: str) -> tuple[Fact, ...]:
        summary = self._modules[module]
        if not (summary.stars or summary.is_open or summary.is_lazy):
            return ()
        homes = self._gather(module) if summary.gathers else self._expand_stars(module)
        facts: list[Fact] = [
            (f"<{home}", (name,)) for name, home in homes.items() if name not in summary.names
        ]
        facts = [fact for fact in facts if fact[1] != ("*",)]
        if summary.is_open or "*" in homes:
            facts.append(("~", ("*",)))
        return tuple(facts)

    def _gather(self, package: str) -> dict[str, str]:
        below = (item for item in self._modules.items() if item[0].startswith(f"{package}."))
        return {
            name: module.rpartition(".")[0] if module.count(".") > package.count(".") + 2 else module
            for module, summary in below
            if ".modular_" not in module
            for name in summary.exports or ()
        }

    def _expand_stars(self, module: str) -> dict[str, str]:
        """The module that each name comes from. The name "*" means that some are unknown."""
        if module not in self._starred:
            homes = self._starred[module] = {}
            for home in self._modules[module].stars:
                homes |= dict.fromkeys(self._list_exported(home), home)
        return self._starred[module]

    def _list_exported(self, module: str) -> Collection[str]:
        summary = self._modules.get(module, _OPEN)
        if summary.exports is not None:
            return summary.exports
        if summary.is_open:
            return {"*", *summary.names}
        names = {*summary.names, *(self._gather(module) if summary.gathers else self._expand_stars(module))}
        children = (name.rpartition(".") for name in self._modules)
        names.update(leaf for parent, _, leaf in children if parent == module)
        return names if "__all__" in names else {name for name in names if name[0] != "_"}


def _collect_facts(
    releases: Mapping[int, Mapping[str, ModuleSummary]], indexed: Collection[str]
) -> Iterator[ModuleFacts]:
    """Each module, with the releases that have it and the releases that have each key and token."""
    variants: dict[str, dict[tuple[int, tuple[Fact, ...]], int]] = defaultdict(lambda: defaultdict(int))
    summaries: dict[int, ModuleSummary] = {}
    for bit, modules in releases.items():
        release = _Release(modules)
        for module, summary in modules.items():
            summaries[id(summary)] = summary
            variants[module][id(summary), release.list_extra_facts(module)] |= bit
    wrappers = {pair for summary in summaries.values() for pair in summary.wrappers}
    plain = {name for name, _ in wrappers} - {name for name, changes in wrappers if changes}
    plain |= {_POPPING_DECORATOR, "auto_docstring"}  # The second reads `__init__` only to document it.
    for module in sorted(variants):
        holders: dict[tuple[str, str], int] = defaultdict(int)
        for (identity, extra), mask in variants[module].items():
            summary = summaries[identity]
            for key, tokens in (*summary.facts, *extra, *_list_decorator_facts(summary, module, plain)):
                if key[0] == "<" and (summary.is_brief or key[1:].partition(".")[0] not in indexed):
                    key, tokens = "~", (tokens[0].partition("=")[0],)
                for token in tokens:
                    holders[key, token] |= mask
        # A data attribute matters only where it replaces a method or a property of other releases.
        for key, token in [pair for pair in holders if pair[0] == "+stored"]:
            mask = holders.pop((key, token))
            if ("+members", token) in holders:
                holders["+members", token] |= mask
        yield module, sum(variants[module].values()), holders


def _list_decorator_facts(summary: ModuleSummary, module: str, plain: Collection[str]) -> Iterator[Fact]:
    for key, decorator in summary.decorators:
        is_own = decorator.partition(".")[0] == module.partition(".")[0]
        if decorator == "dataclasses.dataclass":
            yield key, ("@dataclass",)
        elif not (decorator.rpartition(".")[2] in plain if is_own else _PLAIN_DECORATORS.match(decorator)):
            yield key, ("@custom",)


def _spell(versions: list[str], mask: int, newest: int = -1) -> str:
    """A run that reaches the position `newest` is left open, so that a new release changes few lines."""
    return " ".join(
        versions[first] + (".." if last == newest else "" if first == last else f"..{versions[last]}")
        for first, last in runs(mask)
    )


def _format(modules: Iterator[ModuleFacts], versions: list[str], read: int) -> Iterator[tuple[str, str]]:
    spell = functools.cache(lambda mask: _spell(versions, mask, read.bit_length() - 1))
    for module, exists, holders in modules:
        grouped: dict[tuple[str, int], list[str]] = defaultdict(list)
        for (key, token), mask in sorted(holders.items()):
            grouped[key, mask].append(token)
        lines = (
            f"{key}\t{'' if mask == exists else spell(mask)}\t{' '.join(tokens)}\n"
            for (key, mask), tokens in grouped.items()
        )
        yield module, f"{module}\t{spell(exists)}\n{''.join(lines)}\n"


def _write_shards(folder: Path, paragraphs: Mapping[str, str], read: str) -> None:
    count = min(1 << (sum(map(len, paragraphs.values())) // _SHARD_BYTES).bit_length(), _MAX_SHARDS)
    shards = {f"{number:02}": ["\n\n"] for number in range(count)}
    for module, text in paragraphs.items():
        shards[choose_shard(module, count)].append(text)
    shutil.rmtree(folder, ignore_errors=True)
    for name, texts in shards.items():
        write_file(folder / f"{name}.txt", "".join(texts))
    write_file(folder / "releases.txt", f"{count}\n{read}\n")
