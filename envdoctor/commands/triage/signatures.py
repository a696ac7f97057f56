"""Confirms a signature, rules it out, or says what would settle it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from envdoctor.commands.triage.evidence import Evidence, Explanation, Relevance, Status
from envdoctor.inputs.logs.frames import OWN, PYTHON, locate_file, packages_in
from envdoctor.knowledge.expressions import AllOf, PackageTest, format_condition, list_tests
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import Rule
from envdoctor.model.facts import Severity
from envdoctor.model.findings import least_severe
from envdoctor.model.keys import DEEPSPEED, ENV, FLAG, GPU, HOST, LAUNCH, Key, namespace_of
from envdoctor.rules.context import Context, Truth
from envdoctor.rules.severity import build_finding, max_severity_of

_TRUTHS = (False, None, True)  # the weakest first
_WORKLOAD = (LAUNCH, FLAG, DEEPSPEED)
_SETTLED_BY: dict[str, str] = {
    GPU: "--gpu",
    Key.DRIVER: "--driver",
    Key.PYTHON: "--python-version",
    Key.MODEL: "--model",
    HOST: "an `envdoctor snapshot` of the machine",
    **dict.fromkeys((*_WORKLOAD, ENV), "the launch script"),
}


def index_signatures(matrix: Matrix) -> dict[str, list[Rule]]:
    rules: dict[str, list[Rule]] = {}
    for rule in matrix.rules.values():
        for signature in (*rule.signatures, *rule.weak_signatures):
            rules.setdefault(signature, []).append(rule)
    # Each trainer prints a symptom in its own way. A rule that names one spelling is found by all of them.
    for symptom in filter(_is_symptom, matrix.rules.values()):
        alike = {rule.id: rule for signature in symptom.signatures for rule in rules[signature]}
        rules |= {signature: list(alike.values()) for signature in symptom.signatures}
    return rules


def _is_symptom(rule: Rule) -> bool:
    """Whether the rule only says that training looks wrong, which a healthy job can do too."""
    return rule.area == "triage" and rule.effect == "wrong-result" and rule.evidence == "reported"


def match_signatures(
    found: Iterable[tuple[str, Evidence]], contexts: Sequence[Context], matrix: Matrix
) -> Iterator[Explanation]:
    """One for each rule whose signature shows, from its best evidence."""
    rules = index_signatures(matrix)
    best: dict[str, tuple[tuple[Relevance, bool, int], Evidence]] = {}
    for signature, evidence in found:
        for rule in rules.get(signature, ()):
            is_weak = signature not in rule.signatures or evidence.relevance == Relevance.WAITING
            # An exception passes through the frame where a hang would stand, and proves no hang.
            if evidence.is_frame and rule.effect == "hang" and not evidence.is_stalled:
                continue
            if is_weak and _is_own(evidence) and not evidence.is_stalled:
                continue
            priority = evidence.relevance, is_weak, -len(signature)  # a longer signature says more
            if rule.id not in best or priority < best[rule.id][0]:
                best[rule.id] = priority, evidence
    for name, ((_, is_weak, _), evidence) in sorted(best.items(), key=lambda item: item[1][0]):
        rule = matrix.rules[name]
        truth, context = max(
            ((_holds(rule, one, is_weak), one) for one in contexts), key=lambda pair: _TRUTHS.index(pair[0])
        )
        if truth and (_has_conditions(rule) or not is_weak):
            yield _confirm(rule, evidence, context, is_weak)
        elif not is_weak:
            yield (
                _leave_open(rule, evidence, context) if truth is None else _rule_out(rule, evidence, context)
            )


def _is_own(evidence: Evidence) -> bool:
    return next((frame.owner for frame in evidence.frames if frame.owner != PYTHON), "") == OWN


def _has_conditions(rule: Rule) -> bool:
    return bool(rule.when.parts)


def _holds(rule: Rule, context: Context, is_weak: bool) -> Truth:
    """A strong signature shows that the faulty path was run, whatever the launch command seems to say."""
    if is_weak:
        return context.truth(AllOf([rule.assume, rule.common, rule.rare])) is not False and context.truth(
            rule.when
        )
    hardware = {key: fact for key, fact in context.values.items() if namespace_of(key) not in _WORKLOAD}
    if (
        context._replace(values=hardware, known_unset=frozenset()).truth(AllOf([rule.common, rule.rare]))
        is False
    ):
        return False
    return context.truth(rule.when)


def _choose_severity(rule: Rule, evidence: Evidence) -> Severity:
    if evidence.relevance == Relevance.SURVIVED or _is_symptom(rule):
        return "warning" if rule.effect in ("wrong-result", "slowdown") else "note"
    return "error" if evidence.relevance <= Relevance.STANDALONE else "warning"


def _confirm(rule: Rule, evidence: Evidence, context: Context, is_weak: bool) -> Explanation:
    finding = build_finding(rule, context)
    severity = _choose_severity(rule, evidence)
    is_certain = not is_weak or (
        max_severity_of(rule) == "error" and context.truth(AllOf([rule.common, rule.rare]))
    )
    finding = finding._replace(
        severity=severity if is_certain else least_severe(severity, "warning"),
        locations=tuple(dict.fromkeys((evidence.place, *finding.locations))),
    )
    if _has_conditions(rule):
        return Explanation(finding, evidence, Status.CONFIRMED if is_certain else Status.LIKELY, rule)
    # A general rule cannot know whose code met the fault.
    involved = (
        []
        if rule.area == "triage"
        else [*packages_in(evidence.frames)[:1], *_list_library_users(evidence.place.text, context)]
    )
    return Explanation(
        finding._replace(subjects=tuple(dict.fromkeys((*finding.subjects, *involved)))),
        evidence,
        Status.GENERAL,
    )


def _list_library_users(text: str, context: Context) -> list[str]:
    """The distributions of the compiled files that a message names, or that were built for its CUDA runtime."""
    if runtime := re.search(r"libcudart\.so\.(\d+)", text):
        builds = {
            name: package.build.cuda for name, package in context.facts.packages.items() if package.build
        }
        return [name for name, cuda in builds.items() if cuda and cuda.partition(".")[0] == runtime[1]]
    files = re.findall(r"(?<![\w./-])[\w./-]+\.so\b", text)
    named = (locate_file(f"site-packages/{file}")[1] for file in files if not file.startswith(("/", "lib")))
    return [owner for owner in named if owner not in (OWN, PYTHON)]


def _leave_open(rule: Rule, evidence: Evidence, context: Context) -> Explanation:
    unknown = [part for part in rule.when.parts if context.truth(part) is None]
    keys = (
        "the output of `pip list`"
        if isinstance(test, PackageTest)
        else _SETTLED_BY.get(namespace_of(test.name))
        for part in unknown
        for test, _ in list_tests(part)
        if context.truth(test) is None
        and not (isinstance(test, PackageTest) and test.name in context.facts.packages)
    )
    inputs = " and ".join(filter(None, dict.fromkeys(keys)))
    finding = build_finding(rule, context)
    finding = finding._replace(
        severity=least_severe(_choose_severity(rule, evidence), "warning"),
        locations=tuple(dict.fromkeys((evidence.place, *finding.locations))),
        trigger=format_condition(AllOf(unknown)),
        look_at=(*[f"To confirm it or rule it out, give triage {inputs}."] * bool(inputs), *finding.look_at),
    )
    return Explanation(finding, evidence, Status.OPEN)


def _rule_out(rule: Rule, evidence: Evidence, context: Context) -> Explanation:
    parts = (part for condition in (rule.when, rule.common, rule.rare) for part in condition.parts)
    unmet = next(part for part in parts if context.truth(part) is False)
    finding = build_finding(rule, context)
    finding = finding._replace(
        severity="note",
        message=f"Ruled out: {finding.message}",
        cause=f"The log looks like this fault, but it needs {format_condition(unmet)}, which does not hold here.",
        fix="",
        look_at=(),
        locations=tuple(dict.fromkeys((evidence.place, *finding.locations))),
    )
    return Explanation(finding, evidence, Status.RULED_OUT)
