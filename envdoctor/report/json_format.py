"""The report for scripts."""

from __future__ import annotations

from collections.abc import Mapping

from envdoctor.model.findings import Finding, FixPlan, Report
from envdoctor.report import phrases
from envdoctor.report.escape import json_text

SCHEMA = 1


def _finding(finding: Finding) -> dict[str, object]:
    locations = [location._asdict() for location in finding.locations]
    return {
        **finding._asdict(),
        "fix": phrases.format_fix(finding),
        "advice": finding.fix,
        "locations": locations,
    }


def _plan(plan: FixPlan) -> dict[str, object]:
    moves = [
        {"name": move.name, "old": move.old or None, "new": move.specifier, "added": bool(move.after)}
        | {"path": move.location and move.location.path, "line": move.location and move.location.line}
        | ({} if move.new_name is None else {"new_name": move.new_name})
        for move in plan.moves
    ]
    fixes = [{"rule": rule, "message": message} for rule, message in plan.fixes]
    return {**plan._asdict(), "moves": moves, "fixes": fixes, "adds": list(map(_finding, plan.adds))}


def render_json(report: Report, extra: Mapping[str, object] = {}) -> str:
    document = {
        "schema": SCHEMA,
        "findings": list(map(_finding, report.findings)),
        "unchecked": [gap._asdict() for gap in report.unchecked],
        "checked": report.checked,
        "ignored": list(map(_finding, report.ignored)),
        "plans": list(map(_plan, report.plans)),
        **extra,
    }
    return json_text(document)
