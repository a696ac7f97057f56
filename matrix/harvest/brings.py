"""What packages outside the matrix require, by name alone, and which names the index still lacks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli
from packaging.version import Version

from envdoctor.knowledge.compile.catalog import compile_uninstallable, list_needed_names
from matrix.harvest.declared import add_releases
from matrix.harvest.index import HarvestError
from matrix.harvest.listing import choose, published
from matrix.harvest.store import Store, write_file


def read_brings(path: Path) -> dict[str, set[str]]:
    return {node: set(names.split()) for node, names in tomli.loads(path.read_text(encoding="utf-8")).items()}


def write_brings(path: Path, brings: Mapping[str, set[str]], held: Collection[str]) -> None:
    """Leaves out the `held` packages, because the matrix has the metadata of each of their releases."""
    nodes = (node for node in sorted(brings) if _is_other(node, held))
    rows = "".join(f'"{node}" = "{" ".join(sorted(brings[node]))}"\n' for node in nodes)
    write_file(path, path.read_text(encoding="utf-8").partition("\n\n")[0] + "\n\n" + rows)


def harvest_brings(path: Path, held: Collection[str], pool: Executor) -> list[str]:
    """Adds what the newest releases require, and gives the failures. Nothing is removed: old pins still need it."""
    brings, done = read_brings(path), set[str]()
    with TemporaryDirectory() as folder:
        store = Store(Path(folder))
        while nodes := {one for one in set(brings).union(*brings.values()) - done if _is_other(one, held)}:
            names = sorted({node.partition("[")[0] for node in nodes})
            newest = zip(names, pool.map(_list_newest, names), strict=True)
            add_releases({name: versions for name, versions in newest if versions}, store, pool)
            for node in nodes:
                if releases := list(store.of(name := node.partition("[")[0]).values()):
                    brings.setdefault(name, set())  # an extra also installs the package itself
                    brings.setdefault(node, set()).update(list_needed_names(name, releases).get(node, ()))
            done |= nodes
    write_brings(path, brings, held)
    return store.failures


def list_now_published(path: Path, pool: Executor) -> list[str]:
    """The names that uninstallable.toml calls absent, and that have a release for Linux."""
    names = list(compile_uninstallable(tomli.loads(path.read_text(encoding="utf-8")))["absent"])
    return [name for name, newest in zip(names, pool.map(_list_newest, names), strict=True) if newest]


def _is_other(node: str, held: Collection[str]) -> bool:
    return node.partition("[")[0] not in held


def _list_newest(name: str) -> list[Version]:
    try:
        chosen = [choose(files) for files in published(name).values()]
    except HarvestError:  # the index has no such name
        return []
    offered = [one.file.version for one in chosen if one and not one.file.yanked]
    return sorted(offered, key=lambda version: (not version.is_prerelease, version))[-1:]
