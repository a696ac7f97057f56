"""Finds the packages that are newer than the framework that calls them."""

from __future__ import annotations

from envdoctor.knowledge import versions
from envdoctor.model.findings import Finding
from envdoctor.rules.context import Context

_MAX_NEWER = 3


def find_release_of_its_day(caller: str, provider: str, context: Context) -> str | None:
    """The provider's newest release on the day when the installed caller was released."""
    own, other = context.matrix.catalog(caller), context.matrix.catalog(provider)
    package = context.facts.packages.get(caller)
    if not (own and other and package and package.version):
        return None
    if versions.public(package.version) not in own.versions:
        return None
    available = other.until(own.dates[own.nearest(package.version)]) & ~other.prereleases & ~other.yanked
    return other.versions[available.bit_length() - 1] if available else None


def add_newer_packages(finding: Finding, context: Context) -> Finding:
    """A framework cannot have been tested with what came out after it, so these are suspects for an unknown error."""
    policy, packages = context.matrix.policy, context.facts.packages
    frameworks = [name for name in policy["often_outdated"] if name in packages]
    in_traceback = [name for name in frameworks if name in finding.subjects]
    caller = next(iter(in_traceback or frameworks), None)
    if caller is None:
        return finding
    newer = {}
    for name in policy["often_outdated"][caller]:
        version = packages[name].version if name in packages else None
        then = find_release_of_its_day(caller, name, context)
        if version and then and _minor(version) > _minor(then):
            newer[name] = then
    # Those in the traceback are the most likely.
    names = sorted(newer, key=lambda name: name not in finding.subjects)[:_MAX_NEWER]
    if not names:
        # Without a traceback, the framework is the only lead.
        return finding._replace(subjects=finding.subjects or (caller,))
    pins = ", ".join(f"{name}=={newer[name]}" for name in names)
    step = (
        f"{caller} {packages[caller].version} is older than the installed {', '.join(names)}. "
        f"Try a later {caller}, or the newest releases of its day: {pins}."
    )
    return finding._replace(
        subjects=tuple(dict.fromkeys((*finding.subjects, caller, *names))), look_at=(*finding.look_at, step)
    )


def _minor(version: str) -> tuple[int, ...]:
    return (*versions.numbers(version), 0, 0)[:2]
