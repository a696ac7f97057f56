"""Reports each cause once, and sorts findings by importance."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from envdoctor.knowledge.expressions import list_tests
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import STAGES, Rule
from envdoctor.model.findings import EFFECTS, SEVERITIES, Finding, least_severe
from envdoctor.model.keys import DEEPSPEED, FLAG, LAUNCH, Key, namespace_of

_MAX_LOCATIONS = 50
_OF_MOST_JOBS = (
    Key.LAUNCH_FRAMEWORK,
    Key.LAUNCH_ROLE,
    Key.LAUNCH_METHOD,
    Key.LAUNCH_NODES,
    Key.LAUNCH_PROCESSES,
)


def merge_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Joins the same finding from several GPUs, launch commands or stacks, and keeps the most severe."""
    kept: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = finding.rule, finding.message
        first = kept.setdefault(key, finding)
        if first.severity != finding.severity:
            if least_severe(first.severity, finding.severity) == first.severity:
                kept[key] = finding
        elif first is not finding:
            kept[key] = first._replace(
                locations=tuple(dict.fromkeys(first.locations + finding.locations))[:_MAX_LOCATIONS],
                stacks=tuple(dict.fromkeys(first.stacks + finding.stacks)),
                pins=first.pins if first.pins == finding.pins else (),
            )
    return list(kept.values())


def merge_by_cause(findings: list[Finding], matrix: Matrix) -> list[Finding]:
    """Drops each finding whose cause a more exact rule also reports."""
    superseded = {
        (other, severity)
        for finding in findings
        for other in matrix.rules[finding.rule].supersedes
        for severity in SEVERITIES[SEVERITIES.index(finding.severity) :]
    }
    kept = []
    explained: set[tuple[frozenset[str], str]] = set()
    for finding in sorted(findings, key=lambda f: (SEVERITIES.index(f.severity), _generality(f, matrix))):
        if (finding.rule, finding.severity) in superseded:
            continue
        derived = matrix.rules[finding.rule].derived
        cause = frozenset(finding.subjects), finding.effect
        between_packages = len(cause[0]) > 1 and all(name in matrix.packages for name in cause[0])
        if derived and between_packages and cause in explained:
            continue
        if derived or finding.severity == "error":
            explained.add(cause)
        kept.append(finding)
    return kept


def merge_crashes(findings: Sequence[Finding], matrix: Matrix) -> list[Finding]:
    """Joins crashes of the same packages that have the same fix. The others are named in `also`."""

    def covers(first: Finding, other: Finding) -> bool:
        blamed = {name for name in other.subjects if name in matrix.packages}
        alike = (first.severity, first.effect, first.pins) == (other.severity, "crash", other.pins)
        if not (alike and other.effect == "crash" and other.pins):
            return False
        rule = matrix.rules[other.rule]
        if rule.stage == "install" != matrix.rules[first.rule].stage:
            return False  # The user meets it first.
        if "code" in (matrix.rules[first.rule].area, rule.area) or (rule.derived and rule.area == "launch"):
            return False  # Each shows its own line of the user's files.
        if rule.derived:
            return blamed <= set(first.subjects)
        return other.severity == "error" and set(other.subjects) == set(first.subjects) and len(blamed) > 1

    merged: dict[Finding, list[str]] = {}
    for finding in sorted(findings, key=lambda finding: _generality(finding, matrix)):
        if first := next((first for first in merged if covers(first, finding)), None):
            merged[first] += {finding.rule} - {first.rule, *merged[first]}
        else:
            merged[finding] = []
    return [finding._replace(also=tuple(merged[finding])) for finding in findings if finding in merged]


def _generality(finding: Finding, matrix: Matrix) -> int:
    """A curated rule says more than a missing name, and that more than an unmet range."""
    rule = matrix.rules[finding.rule]
    return 0 if not rule.derived else 2 if rule.area == "declared" else 1


def count_job_tests(rule: Rule) -> int:
    """How many of the job's own choices a fault needs. The more it needs, the more it says about this job."""
    keys = {test.name for test, _ in list_tests(rule.when, rule.common, rule.rare)}.difference(_OF_MOST_JOBS)
    return sum(namespace_of(key) in (LAUNCH, FLAG, DEEPSPEED, Key.MODEL) for key in keys)


def sort_findings(findings: Iterable[Finding], matrix: Matrix) -> list[Finding]:
    def importance(finding: Finding) -> tuple[int, ...]:
        rule = matrix.rules[finding.rule]
        # Imports fail from the bottom of the stack up, and the first failure hides the rest.
        depth = max(map(matrix.depth, finding.subjects), default=0)
        return (
            SEVERITIES.index(finding.severity),
            bool(finding.trigger),
            EFFECTS.index(finding.effect),
            STAGES.index(rule.stage),
            -depth if rule.stage == "import" else 0,
            0 if finding.trigger else -count_job_tests(rule),
        )

    return sorted(findings, key=importance)
