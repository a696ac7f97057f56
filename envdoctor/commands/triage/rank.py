"""Puts the cause first, then what the logs show if no cause covers that, then what else they hold."""

from __future__ import annotations

from collections.abc import Sequence

from envdoctor.commands.triage.evidence import Explanation, Relevance, Status
from envdoctor.commands.triage.root_cause import describe_failure_order
from envdoctor.commands.triage.timeline import Timeline
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Observation
from envdoctor.model.findings import SEVERITIES, Finding, least_severe
from envdoctor.rules.dedupe import count_job_tests
from envdoctor.rules.severity import to_finding

_UNEXPLAINED = ("unexplained-failure", "unexplained-nccl-error", "unexplained-cuda-error")
# An explanation of the same failure replaces these.
_GENERIC = (*_UNEXPLAINED, "error-in-own-code", "peer-timeout", "peer-lost", "died-without-error", "killed")
_OPEN_HANGS = ("peer-timeout", "no-odd-rank", "job-stalled")
_MAX_RELATED, _MAX_RARE = 5, 2


def rank_findings(
    explanations: Sequence[Explanation],
    seen: Sequence[Observation],
    timeline: Timeline,
    known: Sequence[Finding],
    matrix: Matrix,
) -> list[Finding]:
    """`known` are the findings of `check` that the logs do not show."""
    kinds = {one.rule_id for one in seen}
    causes = [one for one in explanations if one.finding.severity == "error"]
    leading = [one for one in causes if one.evidence.relevance == Relevance.FIRST]
    if not leading and not kinds.isdisjoint(_UNEXPLAINED):
        leading = _find_best_match(explanations)
    if leading or "error-in-own-code" in kinds:
        causes = leading
    findings = [
        one.finding._replace(severity="error") if one in causes else _limit_to_warning(one.finding)
        for one in explanations
    ]
    if leading:
        at = explanations.index(leading[0])
        findings[at] = _add_failure_order(findings[at], timeline, is_named=False)
    for one in seen:
        if not (leading and one.rule_id in _GENERIC):
            finding = to_finding(one._replace(summary=one.summary or matrix.rules[one.rule_id].title), matrix)
            if one.rule_id in (*_UNEXPLAINED, "error-in-own-code"):
                finding = _add_failure_order(finding, timeline, is_named=True)
            findings.append(finding if causes else _add_related_rules(finding, explanations, known))
    # What ended the job comes before a wrong result that the log also shows.
    return sorted(findings, key=lambda one: (SEVERITIES.index(one.severity), one.effect == "wrong-result"))


def _find_best_match(explanations: Sequence[Explanation]) -> list[Explanation]:
    """The failure is certain, so its best match is reported for it, with what is still unknown."""
    return [
        one
        for one in explanations
        if one.status != Status.RULED_OUT
        and one.evidence.relevance
        <= (Relevance.STANDALONE if one.finding.effect == "crash" else Relevance.FIRST)
    ][:1]


def rank_check_findings(
    known: Sequence[Finding], findings: Sequence[Finding], matrix: Matrix
) -> list[Finding]:
    """The findings of `check`, those of the kind seen first. After a hang with no cause, rare hangs become warnings."""
    shown = [finding for finding in findings if finding.severity != "note"]
    is_open = bool(shown) and all(
        finding.rule in _OPEN_HANGS or _is_stall(finding, matrix) for finding in shown
    )
    hangs = [one for one in known if is_open and one.effect == "hang" and one.severity == "note"]
    rare = [one for one in hangs if one.trigger or count_job_tests(matrix.rules[one.rule])]
    raised = [one._replace(severity="warning") if one in rare[:_MAX_RARE] else one for one in known]
    return sorted(raised, key=lambda one: all(one.effect != finding.effect for finding in shown))


def _is_stall(finding: Finding, matrix: Matrix) -> bool:
    rule = matrix.rules[finding.rule]
    return bool(rule.last_line) and rule.derived


def _limit_to_warning(finding: Finding) -> Finding:
    return finding._replace(severity=least_severe(finding.severity, "warning"))


def _add_failure_order(finding: Finding, timeline: Timeline, *, is_named: bool) -> Finding:
    if not timeline.first:
        return finding
    return finding._replace(
        cause=f"{describe_failure_order(timeline, is_named=is_named)} {finding.cause}".strip(),
        locations=tuple(dict.fromkeys((timeline.first.place, *finding.locations))),
    )


def _add_related_rules(
    finding: Finding, explanations: Sequence[Explanation], known: Sequence[Finding]
) -> Finding:
    """Once a job has failed, even the rare faults of its versions are worth a look."""
    if finding.rule == "error-in-own-code":
        return finding
    resembled = [
        one.finding.rule
        for one in explanations
        if one.status == Status.RULED_OUT and one.evidence.relevance <= Relevance.STANDALONE
    ]
    alike = dict.fromkeys(
        one.rule
        for one in known
        if one.effect == finding.effect and (one.effect == "hang" or one.severity == "error")
    )
    steps = list(finding.look_at)
    if resembled:
        steps.append(f"It resembles {', '.join(resembled)}, but the known facts rule that out.")
    if alike:
        rules = ", ".join(list(alike)[:_MAX_RELATED])
        steps.append(f"This stack has known faults of this kind, but the log does not show them: {rules}.")
    return finding._replace(look_at=tuple(steps))
