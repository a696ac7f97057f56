"""Judges any number of stacks, and makes one report of the findings."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from envdoctor.config import Config, ConfigFinder
from envdoctor.inputs.ignores import read_inline_ignores
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Location, Observation, Severity, Unchecked
from envdoctor.model.findings import SEVERITIES, Finding, FixPlan, Report
from envdoctor.model.keys import ENV, Key
from envdoctor.redaction import redact
from envdoctor.rules.dedupe import merge_crashes, merge_repeats, sort_findings
from envdoctor.rules.engine import collect_tested_keys, evaluate
from envdoctor.rules.severity import to_finding
from envdoctor.rules.summary import describe, summarize
from envdoctor.target import apply_target

if TYPE_CHECKING:
    from envdoctor.inputs.stacks import Inputs

NO_CONTENT = "no packages or launch commands were found in it"
_MAX_MISTAKES_PER_FILE = 5
_NO_CONFIG = Config()


class ProjectReport(NamedTuple):
    """One project's report, with its own `fail-on` setting."""

    report: Report
    fail_on: Severity


def check_inputs(
    inputs: Inputs, finder: ConfigFinder, *, here: bool, fail_on: Severity | None = None
) -> list[ProjectReport]:
    """Judges each stack and each mistake under the settings of its own project."""
    projects: dict[object, tuple[Config, list[Facts], list[Observation]]] = {}

    def find_project(path: str) -> tuple[Config, list[Facts], list[Observation]]:
        config = finder.find(path)
        config = config._replace(fail_on=fail_on or config.fail_on)
        return projects.setdefault((config.path, *config.ignore), (config, [], []))

    for stack in inputs.stacks:
        find_project(stack.path)[1].append(stack.facts)
    for mistake in _describe_mistakes(inputs):
        find_project(mistake.locations[0].path)[2].append(mistake)
    reports = [
        ProjectReport(
            check_stacks(stacks, config.on_machine(stacks[0]) if here and stacks else config, mistakes),
            config.fail_on,
        )
        for config, stacks, mistakes in projects.values()
    ]
    gaps = (*inputs.unchecked, *(Unchecked(path, NO_CONTENT) for path in inputs.empty_paths))
    return [ProjectReport(Report(unchecked=gaps), "error"), *reports]


def join_reports(projects: Sequence[ProjectReport]) -> Report:
    """Equal findings of two projects stay apart, because each has its own fix."""
    reports = [project.report for project in projects]
    findings = (finding for report in reports for finding in report.findings)
    return Report(
        tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))),
        tuple(dict.fromkeys(gap for report in reports for gap in report.unchecked)),
        tuple(line for report in reports for line in report.checked),
        tuple(finding for report in reports for finding in report.ignored),
        tuple(plan for report in reports for plan in report.plans),
        tuple(stack for report in reports for stack in report.stacks),
    )


def _describe_mistakes(inputs: Inputs) -> Iterator[Observation]:
    """After a file's first few mistakes, the rest share one message, so that they become one finding."""
    counts: Counter[str | None] = Counter()
    for mistake in inputs.mistakes:
        counts[mistake.path] += 1
        cause = mistake.cause if counts[mistake.path] <= _MAX_MISTAKES_PER_FILE else "more lines are invalid"
        yield Observation(
            "invalid-requirement",
            redact(cause),
            (),
            (Location(mistake.path or "", mistake.line),),
            max_severity="note" if str(mistake) in inputs.unused_mistakes else "error",
        )


def check_stacks(
    stacks: Sequence[Facts], config: Config = _NO_CONFIG, mistakes: Sequence[Observation] = ()
) -> Report:
    """Judges each stack on each target, and the nodes of a cluster against each other."""
    matrix = config.matrix()
    findings, ignored = _apply_ignores([to_finding(mistake, matrix) for mistake in mistakes], config)
    unchecked = [
        Unchecked(f"the ignore of {rule}", "no rule has that id")
        for rule in config.ignore
        if rule not in matrix.rules
    ]
    checked = []
    cases = list(_list_cases([each for each in stacks if not each.is_aside], config, matrix))
    verdicts = [judge_stack(facts, matrix, config) for _, facts in cases]
    reports, plans = _add_plans([facts for _, facts in cases], verdicts, matrix, config)
    for (names, facts), (installed, _), report in zip(cases, verdicts, reports, strict=True):
        if facts.is_documented and report.fails():
            from envdoctor.commands.check.doubts import lower_unreached

            report = report._replace(findings=tuple(lower_unreached(report.findings, installed, matrix)))
        labels = tuple(names) if len(cases) > 1 else ()
        for finding in merge_crashes(report.findings, matrix):
            # A mistake in a script is the same whichever stack it runs on.
            findings.append(finding if finding.subjects == ("launch",) else finding._replace(stacks=labels))
        ignored += report.ignored
        unchecked += report.unchecked
        checked += [f"{names[0]}{f' and {len(names) - 1} like it' if names[1:] else ''}: {report.checked[0]}"]
    for _, facts in _list_cases([each for each in stacks if each.is_aside], config, matrix):
        from envdoctor.commands.check.doubts import lower_aside

        documented = [each for report in reports for each in report.findings]
        _, report = judge_stack(facts._replace(assumption=""), matrix, config)
        findings += lower_aside(report.findings, documented, facts.assumption, matrix)
        ignored += report.ignored
    nodes = [stack for stack in stacks if Key.HOST_NODE in stack.values]
    if nodes[1:]:
        from envdoctor.rules.cluster import compare_nodes

        kept, silenced = _apply_ignores([to_finding(seen, matrix) for seen in compare_nodes(nodes)], config)
        findings += kept
        ignored += silenced
    return Report(
        tuple(sort_findings(merge_repeats(_drop_milder(findings)), matrix)),
        tuple(dict.fromkeys(unchecked)),
        tuple(checked),
        tuple(merge_repeats(ignored)),
        tuple(plans),
        tuple(summarize(case[0][0], verdict[0]) for case, verdict in zip(cases, verdicts, strict=True)),
    )


def _drop_milder(findings: list[Finding]) -> list[Finding]:
    """Leaves out a warning about a keyword that gives an error on another stack."""
    errors = {place[:2] for each in findings if each.severity == "error" for place in each.locations}
    return [
        each
        for each in findings
        if (each.rule, each.severity) != ("code-unexpected-keyword", "warning")
        or not errors.issuperset(place[:2] for place in each.locations)
    ]


def check_stack(facts: Facts, matrix: Matrix, config: Config = _NO_CONFIG) -> Report:
    (report,), plans = _add_plans([facts], [judge_stack(facts, matrix, config)], matrix, config)
    return report._replace(plans=tuple(plans))


def _add_plans(
    stacks: Sequence[Facts], verdicts: Sequence[tuple[Facts, Report]], matrix: Matrix, config: Config
) -> tuple[list[Report], list[FixPlan]]:
    if not any(installed.packages and report.fails("warning") for installed, report in verdicts):
        return [report for _, report in verdicts], []
    from envdoctor.commands.fix.plan import Planner

    judge = functools.partial(judge_stack, matrix=matrix, config=config)
    return Planner(stacks, verdicts, judge, matrix, config.ignore, strict=config.fail_on == "warning").run()


def judge_stack(facts: Facts, matrix: Matrix, config: Config = _NO_CONFIG) -> tuple[Facts, Report]:
    """The stack as it would be installed, and its findings without their fixes."""
    installed = facts
    if facts.installs:
        from envdoctor.resolve.predict import predict_install

        installed = predict_install(facts, matrix)
        if any(install.no_build_isolation for install in facts.installs):
            from envdoctor.resolve.build_needs import check_build_needs

            installed = check_build_needs(facts, installed, matrix)
    report = evaluate(installed, matrix)
    kept, ignored = _apply_ignores(report.findings, config)
    if facts.assumption or (facts.installs and report.fails() and not facts.text(Key.PYTHON)):
        from envdoctor.commands.check.doubts import lower_assumed, lower_python_guesses

        kept = lower_python_guesses(lower_assumed(kept, installed), facts, installed, matrix)
    return installed, Report(tuple(kept), report.unchecked, (describe(installed, matrix),), tuple(ignored))


def _list_cases(stacks: Sequence[Facts], config: Config, matrix: Matrix) -> Iterator[tuple[list[str], Facts]]:
    """Each different pair of stack and target, with the names of all that are like it."""
    alike: dict[object, tuple[list[str], Facts]] = {}
    has_nodes = stacks[1:] and any(Key.HOST_NODE in stack.values for stack in stacks)
    tested = collect_tested_keys(matrix.rules.values()) if has_nodes else frozenset()
    for number, stack in enumerate(stacks):
        for target in config.targets:
            facts = apply_target(stack, target)
            label = " on ".join(filter(None, (stack.label, target.label)))
            key = _make_node_key(facts, tested) if Key.HOST_NODE in stack.values else (number, repr(target))
            alike.setdefault(key, ([], facts))[0].append(label)
    return ((list(dict.fromkeys(names)), facts) for names, facts in alike.values())


def _make_node_key(facts: Facts, tested: frozenset[str]) -> object:
    """Equal for nodes that differ only in their names, and in variables that no rule reads."""
    return (
        tuple((p.name, p.version, p.url, p.build, p.needs) for p in facts.packages.values()),
        tuple(gpu._replace(origin=None) for gpu in facts.gpus or ()),
        tuple(
            (key, fact.value)
            for key, fact in facts.values.items()
            if key in tested or not (ENV.holds(key) or key.startswith(Key.HOST_NODE))
        ),
        tuple((observation.rule_id, observation.summary) for observation in facts.observations),
        facts.unchecked,
    )


def _apply_ignores(findings: Sequence[Finding], config: Config) -> tuple[list[Finding], list[Finding]]:
    ignores_in = functools.cache(read_inline_ignores)
    kept: list[Finding] = []
    ignored: list[Finding] = []
    for finding in findings:
        silenced = finding.rule in config.ignore or any(
            finding.rule in ignores_in(place.path).get(place.line, ())
            for place in finding.locations
            if place.line
        )
        (ignored if silenced else kept).append(finding)
    return kept, ignored
