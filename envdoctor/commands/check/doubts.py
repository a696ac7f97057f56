"""Lowers the findings that rest on a guess: on the Python version, or on a step that may never be run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from envdoctor.inputs.python_version import is_python_allowed
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Fact, Facts
from envdoctor.model.findings import SEVERITIES, Finding
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.resolve.predict import predict_install
from envdoctor.rules.engine import evaluate

_USUAL_PYTHONS = ("3.10", "3.11", "3.12", "3.13")


def lower_assumed(findings: Sequence[Finding], installed: Facts) -> list[Finding]:
    """The errors of an optional stack become warnings. Its other findings, and all of an unused one, become notes.

    A hang or a wrong result with exact pins counts as one level higher, as nobody who uses them would see its cause.
    """
    # One warning says that a step beside the README's training breaks the environment.
    first = next((each for each in findings if each.effect == "crash"), None)

    def lower(finding: Finding) -> Finding:
        level = 1 + installed.is_unused
        if installed.is_documented and all(ScriptKey.COMMAND not in job.values for job in installed.jobs):
            level = level if finding is first else 2
        elif finding.effect != "crash" and _is_pinned(finding, installed):
            level -= 1
        severity = SEVERITIES[level] if finding.severity == "error" else "note"
        if severity == finding.severity or finding.subjects == ("launch",):
            return finding
        return _add_condition(finding, installed.assumption)._replace(severity=severity)

    return list(map(lower, findings) if installed.assumption else findings)


def lower_aside(
    findings: Sequence[Finding], documented: Sequence[Finding], condition: str, matrix: Matrix
) -> list[Finding]:
    """The faults that only the jobs beside the README's have. Each is one level lower."""
    known = {(each.rule, each.message) for each in documented if each.severity != "note"}
    new = [each for each in findings if each.severity != "note" and (each.rule, each.message) not in known]
    # Code that is written for another release of a package has one cause, however many of its lines fail.
    firsts = {
        each.subjects if matrix.rules[each.rule].area == "code" else each: each
        for each in reversed(new)
        if each.severity == "error"
    }
    # The README's own errors come first, and the versions that they call for may suit these jobs too.
    shown = [] if any(each.severity == "error" for each in documented) else list(firsts.values())
    return [
        _add_condition(each, condition)._replace(severity="warning" if each in shown else "note")
        for each in new
    ]


def lower_unreached(findings: Sequence[Finding], installed: Facts, matrix: Matrix) -> list[Finding]:
    """Lowers the faults that nobody meets, as they lie behind an error and its fix removes them."""

    def is_at_start(finding: Finding) -> bool:
        rule = matrix.rules[finding.rule]
        return rule.stage != "run" or rule.area == "code" or finding.subjects == ("launch",)

    errors = [each for each in findings if (each.severity, each.effect) == ("error", "crash")]
    stops = list(filter(is_at_start, errors))
    has_failed = any(each.rule == "unsatisfiable" for each in stops)

    def is_hidden(finding: Finding) -> bool:
        rule = matrix.rules[finding.rule]
        # A failed install leaves versions open, and its repair moves pins that do not suit each other.
        is_pair = (
            rule.area != "code"
            and finding.effect == "crash"
            and len(installed.packages.keys() & finding.subjects) > 1
        )
        if has_failed and rule.stage != "install" and (is_pair or not _is_pinned(finding, installed)):
            return finding.severity != "note"
        # The findings that one plan fixes all have that plan's pins.
        if finding.severity != "warning" or not any(
            each.pins and each.pins == finding.pins for each in stops
        ):
            return False
        if rule.area == "code":
            return any(set(finding.subjects) <= set(each.subjects) for each in stops)
        return not is_at_start(finding)

    return [
        _add_condition(each, "a job that gets past the errors")._replace(severity="note")
        if is_hidden(each)
        else each
        for each in findings
    ]


def lower_python_guesses(
    findings: Sequence[Finding], facts: Facts, installed: Facts, matrix: Matrix
) -> list[Finding]:
    """An error stays one if the oldest plausible Python gives it too, as that one gets the oldest releases."""
    errors = [each for each in findings if each.severity == "error" and not _is_pinned(each, installed)]
    # An install that fails has been tried on every version already.
    if not (errors and facts.installs and _is_installed(installed)) or facts.text(Key.PYTHON):
        return list(findings)
    pythons = [python for python in _USUAL_PYTHONS if is_python_allowed(facts, python)]
    for oldest, newer in pairwise(pythons):
        outcome = predict_install(facts._replace(values={**facts.values, Key.PYTHON: Fact(oldest)}), matrix)
        if _is_installed(outcome):  # Nobody stays on a version that the stack cannot be installed on.
            absent = _list_absent(errors, installed, outcome, matrix)
            condition = f"Python {newer} or newer, as {oldest} gets other releases"
            return [
                _add_condition(each, condition)._replace(severity="warning") if each in absent else each
                for each in findings
            ]
    return list(findings)


def _list_absent(errors: list[Finding], first: Facts, second: Facts, matrix: Matrix) -> list[Finding]:
    """The errors of the first install that the second does not have."""
    changed = [each for each in errors if not _is_unchanged(each, first, second)]
    others = (
        [each for each in evaluate(second, matrix).findings if each.severity == "error"] if changed else []
    )
    return [each for each in changed if not any(_is_same_fault(each, other) for other in others)]


def _is_pinned(finding: Finding, installed: Facts) -> bool:
    return all(
        installed.packages[name].basis == "stated" for name in finding.subjects if name in installed.packages
    )


def _is_installed(facts: Facts) -> bool:
    return all(observation.rule_id != "unsatisfiable" for observation in facts.observations)


def _is_unchanged(error: Finding, first: Facts, second: Facts) -> bool:
    """A quick test, which saves judging the stack again."""
    pairs = [(first.packages.get(name), second.packages.get(name)) for name in error.subjects]
    return all((one and one.version) == (other and other.version) for one, other in pairs)


def _is_same_fault(error: Finding, other: Finding) -> bool:
    return error.rule == other.rule or (bool(error.subjects) and set(error.subjects) == set(other.subjects))


def _add_condition(finding: Finding, condition: str) -> Finding:
    return finding._replace(trigger=", and ".join(filter(None, (finding.trigger, condition))))
