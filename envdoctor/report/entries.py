"""Joins the findings that have one cause into one entry of a report."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from envdoctor.knowledge.versions import numbers
from envdoctor.model.findings import Finding, Move, Report
from envdoctor.wording import format_count

_SEPARATE_WARNINGS = 3


class ReportEntry(NamedTuple):
    """`finding` is the most important one, with the places and rules of the others added."""

    finding: Finding
    is_planned: bool = False  # a plan of the report fixes it


def list_entries(report: Report, *, verbose: bool) -> list[ReportEntry]:
    """With `verbose`, every finding is an entry of its own. Otherwise notes are left out."""
    planned = {key for plan in report.plans for key in plan.fixes}
    if verbose:
        return [ReportEntry(each) for each in report.findings]
    problems = [finding for finding in report.findings if finding.severity != "note"]
    culprits = _find_too_new([each for each in problems if (each.rule, each.message) in planned], report)
    alike = Counter((finding.rule, finding.severity) for finding in problems)
    groups: dict[object, list[Finding]] = {}
    for finding in problems:
        key = culprits.get(finding) or _identify_cause(finding, alike[finding.rule, finding.severity])
        groups.setdefault(key, []).append(finding)
    return [
        ReportEntry(
            _join(group, key if isinstance(key, Move) else None),
            all((each.rule, each.message) in planned for each in group),
        )
        for key, group in groups.items()
    ]


def _find_too_new(findings: list[Finding], report: Report) -> dict[Finding, Move]:
    """For the findings that share one: the unpinned package that the plan takes back."""
    moves = (move for plan in report.plans for move in plan.moves)
    too_new = {move.name: move for move in moves if not move.was_pinned and _goes_back(move)}
    counts = Counter(name for finding in findings for name in finding.subjects if name in too_new)
    blamed = {each: max(reversed(each.subjects), key=counts.__getitem__, default="") for each in findings}
    return {finding: too_new[name] for finding, name in blamed.items() if counts[name] > 1}


def _identify_cause(finding: Finding, alike: int) -> object:
    """Each line that the user must change is a cause of its own, unless there are many that only may fail."""
    is_in_a_line = finding.rule.startswith(("code-", "launch-")) or not finding.subjects
    if is_in_a_line and (finding.severity == "error" or alike <= _SEPARATE_WARNINGS):
        return (
            finding.rule,
            finding.locations[:1] or finding.message,
            finding.rule.startswith("code-") or finding.message,
        )
    # Only a finding of `triage` or `probe` has steps to look at, and each of those stands alone.
    return finding if finding.look_at else (finding.rule, finding.subjects, is_in_a_line and finding.severity)


def _goes_back(move: Move) -> bool:
    return move.specifier.startswith("==") and numbers(move.specifier[2:]) < numbers(move.old or "0")


def _join(group: list[Finding], too_new: Move | None) -> Finding:
    first = group[0]
    if not group[1:]:
        return first
    rules = dict.fromkeys(rule for finding in group for rule in (finding.rule, *finding.also))
    joined = first._replace(
        locations=tuple(dict.fromkeys(place for finding in group for place in finding.locations)),
        stacks=tuple(dict.fromkeys(stack for finding in group for stack in finding.stacks)),
        also=tuple(rules)[1:],
        pins=first.pins if all(finding.pins == first.pins for finding in group) else (),
    )
    if not too_new or not (joined.also or any(each.cause != first.cause for each in group)):
        return joined._replace(message=f"{first.message} (and {len(group) - 1} more like it)")
    cause = f"A fresh install gets {too_new.name} {too_new.old}, which is too new for this stack"
    message = f"{cause} ({format_count(len(group), 'fault')}, -v lists them)"
    # Advice for the first fault alone would name a release that leaves the others.
    fix = first.fix if all(each.fix == first.fix for each in group) else ""
    return joined._replace(message=message, cause=f"{first.message}.", fix=fix, trigger="")
