"""Environment markers in lock files and source tables, judged for a Linux GPU machine."""

from __future__ import annotations

import functools
import re

from packaging.markers import Marker

from envdoctor.errors import InputError
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.markers import build_marker_environment

USUAL_PYTHON = "3.12"


def holds_on_linux(
    marker: str, path: str, python: str = USUAL_PYTHON, chosen: frozenset[str] = frozenset()
) -> bool:
    """`chosen` holds the extras and groups that are installed."""
    try:
        return not marker or _holds(marker, python, chosen)
    except (ValueError, KeyError, RecursionError):
        raise InputError(f"invalid marker {marker[:80]!r}", path) from None


_parse = functools.lru_cache(maxsize=4096)(Marker)


@functools.lru_cache(maxsize=4096)
def _holds(marker: str, python: str, chosen: frozenset[str]) -> bool:
    # uv and Poetry test several extras at once, which only the newer `in extras` form can express.
    marker = re.sub(
        r"""\bextra\s*(==|!=)\s*(['"][^'"]*['"])""",
        lambda test: f"{test[2]} {'in' if test[1] == '==' else 'not in'} extras",
        marker,
    )
    environment: dict[str, str | frozenset[str]] = {"extras": chosen, "dependency_groups": chosen}
    environment |= build_marker_environment(Platform(python))
    return _parse(marker).evaluate(environment, context="lock_file")
