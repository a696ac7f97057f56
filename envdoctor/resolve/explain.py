"""Explains in a few lines why no set of versions meets a request."""

from __future__ import annotations

from collections.abc import Sequence

from envdoctor.knowledge.masks import ABSENT, NO_CHOICE, Choices, Releases, choice_at, releases_of, runs
from envdoctor.knowledge.rule import fill_title
from envdoctor.model.facts import Observation
from envdoctor.resolve.candidates import CandidateSet, pinned_version
from envdoctor.resolve.problem import REQUIRES, UNAVAILABLE, Incompatibility, Reason, Terms
from envdoctor.resolve.solver import find_conflict

_MAX_LINES = 8
_MAX_RUNS = 2


def explain_conflict(
    candidates: CandidateSet, incompatibilities: Sequence[Incompatibility]
) -> tuple[list[Reason], list[str]]:
    """The reasons that conflict, and a line for each that is not itself a request."""
    reasons = find_conflict(candidates.domains, incompatibilities)
    open_choices = dict(candidates.domains)
    for one in incompatibilities:
        if one.reason.requirement and one.reason in reasons:
            open_choices[one.reason.requirement.name] &= ~one.terms[one.reason.requirement.name]
    lines = []
    for reason in sorted(reasons, key=lambda reason: reason.rule != REQUIRES):
        if not reason.requirement:
            involved = [
                {name: mask & open_choices[name] for name, mask in one.terms.items()}
                for one in incompatibilities
                if one.reason == reason and one.is_broken_by(open_choices)
            ]
            lines.append(_describe_reason(candidates, reason, involved))
    return reasons, lines[:_MAX_LINES]


def report_unsatisfiable(
    candidates: CandidateSet, incompatibilities: Sequence[Incompatibility]
) -> Observation:
    reasons, lines = explain_conflict(candidates, incompatibilities)
    asked = [reason.requirement for reason in reasons if reason.requirement]
    blamed = list(dict.fromkeys([one.name for one in asked] + [name for r in reasons for name in r.subjects]))
    held = [candidates.fixed[name] for name in blamed if name in candidates.fixed]
    requests = [one.spelled for one in asked] + [f"{package.name}=={package.version}" for package in held]
    # An installer would also try releases that are older than the oldest in the matrix.
    older_may_fit = any(
        reason.rule == REQUIRES and candidates.domains.get(reason.subjects[0], NO_CHOICE) & choice_at(0)
        for reason in reasons
    ) and not all(map(pinned_version, asked))
    return Observation(
        "unsatisfiable",
        f"{' and '.join(requests)} cannot be installed{' together' * (len(requests) > 1)}",
        tuple(blamed),
        tuple(filter(None, [one.origin for one in asked] + [package.origin for package in held])),
        "; ".join(lines) + "." if lines else "",
        max_severity="warning" if older_may_fit else "error",
    )


def explain_move(
    candidates: CandidateSet,
    incompatibilities: Sequence[Incompatibility],
    chosen: Terms,
    name: str,
    was: Choices,
) -> str:
    """Why a package cannot stay as it was beside the other choices."""
    stayed = {**chosen, name: was}
    broken = [one for one in incompatibilities if name in one.terms and one.is_broken_by(stayed)]
    broken = [one for one in broken if not one.is_broken_by(chosen) and not one.reason.requirement]
    if not broken:
        return ""
    terms, reason = min(
        broken, key=lambda one: min(map(candidates.matrix.depth, one.terms.keys() - {name}), default=0)
    )
    return _describe_reason(candidates, reason, [{each: stayed[each] for each in terms}])


def _describe_choices(candidates: CandidateSet, name: str, choices: Choices) -> str:
    if choices == ABSENT:
        return f"no {name}"
    catalog, releases = candidates.catalogs[name], releases_of(choices)
    if releases == catalog.everything:
        return name
    if len(list(runs(releases))) > _MAX_RUNS:
        span = Releases((1 << releases.bit_length()) - (releases & -releases))
        return f"some of {name} {catalog.describe(span)}"
    return f"{name} {catalog.describe(releases)}"


def _describe_reason(candidates: CandidateSet, reason: Reason, involved: Sequence[Terms]) -> str:
    joined: dict[str, Choices] = {}
    for terms in involved:
        for name, mask in terms.items():
            joined[name] = joined.get(name, NO_CHOICE) | mask
    if reason.rule == REQUIRES:
        return _describe_requirement(candidates, reason.subjects[0], reason.subjects[1], joined)
    described = {name: _describe_choices(candidates, name, mask) for name, mask in joined.items()}
    if reason.rule == UNAVAILABLE:
        return f"{described[reason.subjects[0]]} {reason.text}"
    return f"{' with '.join(described.values())}: {fill_title(reason.text)} [{reason.rule}]"


def _describe_requirement(candidates: CandidateSet, owner: str, name: str, joined: Terms) -> str:
    if owner in candidates.fixed:
        ranges = [need.specifier for need in candidates.fixed[owner].needs or () if need.name == name]
        return f"{owner} {candidates.fixed[owner].version or '(unknown version)'} requires {name}{ranges[0]}"
    releases, platform_bit = releases_of(joined[owner]), 1 << candidates.platform.position
    rows = [row for row in candidates.catalogs[owner].requirements if row.name == name]
    rows = [row for row in rows if row.declared_by & releases and row.platforms & platform_bit]
    through_extra = len(joined) > 2  # a third package asks for one of the owner's extras
    rows = [row for row in rows if bool(row.for_extra) == through_extra] or rows
    rows.sort(key=lambda row: (row.declared_by & releases).bit_length())
    oldest, *later = dict.fromkeys(row.specifier for row in rows)
    newest = f" (the newest, {later[-1]})" if later else ""
    return f"{_describe_choices(candidates, owner, joined[owner])} requires {name}{oldest}{newest}"
