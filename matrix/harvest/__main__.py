"""Brings the derived parts of the matrix up to date. A run can be stopped and resumed."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from envdoctor.errors import EnvdoctorError, InputError
from matrix.harvest import api, api_index, models, options
from matrix.harvest.brings import harvest_brings, list_now_published
from matrix.harvest.contents import harvest_aarch64_builds, harvest_contents
from matrix.harvest.declared import harvest_declared
from matrix.harvest.index import HarvestError
from matrix.harvest.markers import verify_markers
from matrix.harvest.neighbours import harvest_neighbours, read_neighbours
from matrix.harvest.pins import harvest_pins
from matrix.harvest.store import Store, progress, read_covered, read_packages

_MATRIX = Path(__file__).parent.parent
_STEPS = (
    "metadata",
    "pins",
    "neighbours",
    "brings",
    "absent",
    "contents",
    "aarch64",
    "links",
    "index",
    "options",
    "models",
    "markers",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix.harvest", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PACKAGE", help="default: all in packages.toml")
    parser.add_argument("--step", action="append", choices=_STEPS, help="repeatable; default: all")
    parser.add_argument("--jobs", type=int, default=4, help="pip or uv processes at a time (default: 4)")
    parser.add_argument("--matrix", type=Path, default=_MATRIX, help="the folder that holds packages.toml")
    parser.add_argument(
        "--sources",
        type=Path,
        default=_MATRIX.parent / ".harvest/sources",
        help="where Python files are kept",
    )
    try:
        _harvest(parser.parse_args(argv))
    except EnvdoctorError as error:
        progress(f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        progress("stopped; run again to go on")
        return 130
    return 0


def _harvest(args: argparse.Namespace) -> None:
    listed = args.matrix / "packages.toml"
    covered = {package.name: package for package in read_covered(listed)}
    names = dict.fromkeys([*covered, *(package.name for package in read_neighbours(args.matrix))])
    if unknown := sorted(set(args.names) - set(names)):
        raise InputError(f"does not list {', '.join(unknown)}", str(listed))
    packages = [covered[name] for name in args.names or covered if name in covered]
    steps = args.step or _STEPS
    store = Store(args.matrix / "releases")
    pool = ThreadPoolExecutor(max(args.jobs, 1))
    now_published: list[str] = []
    try:
        if "metadata" in steps:
            harvest_declared(packages, store, pool)
        if "pins" in steps:
            harvest_pins(packages, store, pool)
        if "neighbours" in steps:
            harvest_neighbours(args.matrix, args.names or names, store, pool)
        if "brings" in steps and not args.names:
            store.failures += harvest_brings(args.matrix / "brings.toml", names, pool)
        if "absent" in steps and not args.names:
            now_published = list_now_published(args.matrix / "uninstallable.toml", pool)
        if "contents" in steps:
            harvest_contents(packages, args.sources, store, pool)
        if "aarch64" in steps:
            harvest_aarch64_builds(packages, store, pool)
    finally:
        pool.shutdown(cancel_futures=True)
    if store.failures:
        raise HarvestError(f"could not read the {', '.join(store.failures)}; run again to retry")
    _derive(args, steps, [package.name for package in packages])
    if now_published:
        raise HarvestError(f"the index now has {', '.join(now_published)}; correct uninstallable.toml")


def _derive(args: argparse.Namespace, steps: Sequence[str], names: Sequence[str]) -> None:
    """The steps that read only the stored sources."""
    if "links" in steps:
        api.derive(args.sources, args.matrix / "api")
    if "index" in steps:
        indexed = [
            each for each in read_packages(args.matrix / "packages.toml") if each.api_index is not None
        ]
        chosen = [each for each in indexed if each.name in names]
        api_index.derive(args.sources, args.matrix, chosen, {each.import_name for each in indexed})
    if "options" in steps:
        options.derive(args.sources, args.matrix / "launch/options.toml")
    if "models" in steps:
        models.derive(args.sources, args.matrix / "models")
    if "markers" in steps and (problems := verify_markers(args.matrix, args.sources, close_ranges=True)):
        raise HarvestError("\n".join(problems))


if __name__ == "__main__":
    sys.exit(main())
