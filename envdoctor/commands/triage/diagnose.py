"""Combines what the logs show with what is known about the packages that wrote them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from envdoctor.commands.check.run import check_stacks
from envdoctor.commands.triage.api_errors import explain_mismatch
from envdoctor.commands.triage.evidence import find_message_evidence, find_signature_evidence
from envdoctor.commands.triage.load import add_log_facts
from envdoctor.commands.triage.merge import add_pins, merge_check_findings, merge_explanations
from envdoctor.commands.triage.positions import find_positions
from envdoctor.commands.triage.rank import rank_check_findings, rank_findings
from envdoctor.commands.triage.recorded import add_recorded_calls, find_ras_straggler
from envdoctor.commands.triage.release_dates import add_newer_packages
from envdoctor.commands.triage.root_cause import find_root_cause
from envdoctor.commands.triage.signatures import match_signatures
from envdoctor.commands.triage.stacks import StackGroups, describe_stack_groups, group_stacks
from envdoctor.commands.triage.stalls import find_stall
from envdoctor.commands.triage.timeline import Timeline, build_timeline
from envdoctor.config import Config
from envdoctor.inputs.logs.log import Log
from envdoctor.inputs.logs.prefixes import parse_rank
from envdoctor.inputs.logs.search import SignatureSearch
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Observation, Unchecked
from envdoctor.model.findings import Report
from envdoctor.rules.context import Context, build_stack_context, expand_contexts
from envdoctor.rules.engine import fill_job_defaults
from envdoctor.rules.infer import infer_facts
from envdoctor.rules.summary import describe_target
from envdoctor.target import apply_target
from envdoctor.wording import format_count

_JOBS = 20
_LOGS_NAMED = 3
_ABOUT_THE_ODD_RANK = ("odd-rank-out", "no-odd-rank", "peer-timeout", "job-stalled")
_NO_STACKS = (
    "No Python stack could be read. If the job is only slow, run `envdoctor watch` with a longer --stall."
)
_NOTHING = Unchecked("the cause", "the logs hold no failure, stall or signature that envdoctor knows")


def diagnose(logs: Sequence[Log], stacks: Sequence[Facts], config: Config, finder: SignatureSearch) -> Report:
    matrix = config.matrix()
    stacks = [add_log_facts(stack, logs) for stack in stacks or [Facts()]]
    known = check_stacks(stacks, config)
    contexts = [context for stack in stacks for context in _build_contexts(stack, config, matrix)]
    timeline = build_timeline(logs)
    groups, from_stacks = _read_stacks(logs, timeline)

    signatures = find_signature_evidence(logs, timeline, groups, finder)
    mismatches = (
        explain_mismatch(*found, contexts[0], matrix) for found in find_message_evidence(logs, timeline)
    )
    explanations = [*match_signatures(signatures, contexts, matrix), *filter(None, mismatches)]
    ignored = [one.finding for one in explanations if one.finding.rule in config.ignore]
    explanations = [one for one in explanations if one.finding.rule not in config.ignore]
    explanations, others = merge_check_findings(explanations, known.findings)
    facts = contexts[0].facts
    explanations = merge_explanations(add_pins(explanations, facts, matrix), matrix)

    seen = _observe(logs, timeline, from_stacks, config)
    findings = rank_findings(explanations, seen, timeline, others, matrix)
    findings = [
        add_newer_packages(one, contexts[0]) if one.rule == "unexplained-failure" else one for one in findings
    ]
    has_answer = any(finding.severity != "note" for finding in findings)
    findings += rank_check_findings(others, findings, matrix)
    gaps = [gap for gap in known.unchecked if facts.packages or not gap.is_unstated_target]
    checked = known.checked if facts.packages or facts.jobs else [describe_target(facts)]
    return Report(
        tuple(sorted(findings, key=lambda finding: finding.severity == "note")),
        tuple(gaps if has_answer else [_NOTHING, *gaps]),
        (_summarize(logs), *(line.removeprefix(": ") for line in checked if line)),
        (*ignored, *known.ignored),
    )


def _observe(
    logs: Sequence[Log], timeline: Timeline, from_stacks: Observation | None, config: Config
) -> list[Observation]:
    """What the logs and stacks show without any signature."""
    root_cause = find_root_cause(timeline, logs)
    has_stalled = not from_stacks and (not root_cause or root_cause.rule_id == "stopped-from-outside")
    stalls = {one.rule_id: one for log in logs if has_stalled and (one := find_stall(log, config.matrix()))}
    stalled = max(log.stalled_seconds or 0 for log in logs)
    if stalled and not from_stacks:
        from_stacks = Observation("job-stalled", f"The job made no progress for {stalled} s", fix=_NO_STACKS)
    in_order = (from_stacks, root_cause) if stalled else (root_cause, from_stacks)
    seen = [one for one in (*stalls.values(), *in_order, find_ras_straggler(logs)) if one]
    return [one for one in _keep_one_odd_rank(seen, from_stacks) if one.rule_id not in config.ignore]


def _keep_one_odd_rank(seen: list[Observation], from_stacks: Observation | None) -> list[Observation]:
    """One answer to "which rank?" is enough, and a stack gives the best one."""
    odd = next((one for one in (from_stacks, *seen) if one and one.rule_id == "odd-rank-out"), None)
    return [one for one in seen if not odd or one is odd or one.rule_id not in _ABOUT_THE_ODD_RANK]


def _build_contexts(stack: Facts, config: Config, matrix: Matrix) -> Iterator[Context]:
    for target in config.targets:
        facts = apply_target(stack._replace(jobs=stack.jobs[:_JOBS]), target)
        if facts.installs:
            from envdoctor.resolve.predict import predict_install

            facts = predict_install(facts, matrix)
        base = build_stack_context(infer_facts(facts, matrix), matrix)
        yield from expand_contexts(base, fill_job_defaults(base, matrix), matrix)


def _read_stacks(logs: Sequence[Log], timeline: Timeline) -> tuple[StackGroups, Observation | None]:
    """The stacks of a job that still moves point to nothing, and nor do those from before an error."""
    stalled = max(log.stalled_seconds or 0 for log in logs)
    if not stalled and timeline.first and timeline.first.failure.role == "cause":
        logs = [log for log in logs if log.stalled_seconds is None and not log.recording]
    positions, moved = find_positions(dump for log in logs for dump in log.dumps)
    positions = add_recorded_calls(positions, [log.recording for log in logs if log.recording])
    groups = group_stacks(positions)
    seen = describe_stack_groups(groups, moved, stalled) if positions else None
    return (StackGroups([], []) if seen and seen.max_severity == "note" else groups), seen


def _summarize(logs: Sequence[Log]) -> str:
    names = ", ".join(log.path for log in logs) if len(logs) <= _LOGS_NAMED else f"{len(logs)} logs"
    counts = {
        "line": sum(log.lines for log in logs if not log.recording and log.stalled_seconds is None),
        "stack dump": sum(bool(dump.threads) for log in logs for dump in log.dumps),
        "flight recorder dump": sum(log.recording is not None for log in logs),
        "rank": len({name for log in logs for name in log.processes if parse_rank(name) is not None}),
    }
    parts = (format_count(count, what) for what, count in counts.items() if count)
    return f"{names}: {', '.join(parts) or 'empty'}"
