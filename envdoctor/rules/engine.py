"""Judges one stack by every rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import ALL_RELEASES
from envdoctor.knowledge.rule import Rule
from envdoctor.model.facts import Facts, Job, Location, Observation, Unchecked
from envdoctor.model.findings import Finding, Report
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.binary import check_binaries, check_companions
from envdoctor.rules.code_markers import apply_markers
from envdoctor.rules.context import Context, build_stack_context, collect_keys, expand_contexts
from envdoctor.rules.declared import check_requirements, check_wheel_torch
from envdoctor.rules.dedupe import merge_by_cause, merge_repeats, sort_findings
from envdoctor.rules.import_ranges import check_import_ranges
from envdoctor.rules.imports import check_imports
from envdoctor.rules.infer import infer_facts
from envdoctor.rules.severity import apply_rule, limit_to_use, to_finding
from envdoctor.rules.unchecked import list_unchecked


def evaluate(facts: Facts, matrix: Matrix) -> Report:
    facts = infer_facts(facts, matrix)
    base = build_stack_context(facts, matrix)
    jobs = fill_job_defaults(base, matrix)
    contexts = list(expand_contexts(base, jobs, matrix))
    observations = [
        *(observation for observation in facts.observations if observation.rule_id in matrix.rules),
        *check_requirements(facts, matrix),
        *check_wheel_torch(facts),
        *check_binaries(facts, matrix),
        *check_companions(facts, matrix),
    ]
    launch_faults = _check_launches(jobs, base, matrix)
    if facts.code:
        from envdoctor.rules.code.check import check_code, list_unchecked_code

        observations += (*check_imports(facts), *check_import_ranges(facts))
        launch_faults = check_code(facts, matrix, launch_faults)
        facts = facts._replace(unchecked=(*facts.unchecked, *list_unchecked_code(facts, matrix)))
    observations += (*launch_faults, *_check_model_fit(contexts, matrix))
    findings = [limit_to_use(to_finding(observation, matrix), contexts) for observation in observations]
    findings += _apply_rules(base, contexts, matrix)
    return Report(
        tuple(sort_findings(merge_by_cause(merge_repeats(findings), matrix), matrix)),
        tuple(
            dict.fromkeys((*facts.unchecked, *list_unchecked(facts, matrix), *_list_unknown_models(contexts)))
        ),
    )


def _check_model_fit(contexts: list[Context], matrix: Matrix) -> Iterator[Observation]:
    for context in contexts:
        if Key.MODEL_HEADS in context.values or Key.MODEL_PARAMETERS in context.values:
            from envdoctor.rules.launch.model_fit import check_model_fit

            model = context.values.get(Key.MODEL)
            job = Job((model and model.origin) or Location(""), context.values, context.known_unset)
            yield from check_model_fit(job, matrix.section("tables")["gpu-memory"])


def _list_unknown_models(contexts: list[Context]) -> Iterable[Unchecked]:
    if not (models := [each.values for each in contexts if Key.MODEL in each.values and each.facts.packages]):
        return ()
    from envdoctor.rules.models import list_unknown_models

    return list_unknown_models(models)


def _apply_rules(base: Context, contexts: list[Context], matrix: Matrix) -> Iterator[Finding]:
    releases, keys = base.list_releases(), collect_keys(contexts)
    # What a package's own files show outranks its version.
    marked = [name for name, one in base.facts.packages.items() if one.markers_true or one.markers_false]
    rules = matrix.rules.select(releases | dict.fromkeys(marked, ALL_RELEASES), keys)
    rules = apply_markers(rules, base.facts.packages.values()) + matrix.select_instances(releases, keys)
    if len(contexts) == 1:
        yield from filter(None, (apply_rule(rule, contexts[0], matrix) for rule in rules))
    else:
        yield from _apply_in_many_contexts(rules, base, contexts, matrix)


def _apply_in_many_contexts(
    rules: list[Rule], base: Context, contexts: list[Context], matrix: Matrix
) -> Iterator[Finding]:
    # A repository has hundreds of launch commands. Its versions alone rule out most rules,
    # and commands that agree on all that a rule reads get the same verdict from it.
    versions_only = base._replace(values={}, known_unset=frozenset())
    look_up_in_all = functools.cache(lambda key: [context.look_up(key) for context in contexts])
    for rule in rules:
        if versions_only.truth(rule.when) is False:
            continue
        keys = [key for key in rule.mentions if "." in key or key == Key.MODEL]
        columns: list[Iterable[object]] = list(map(look_up_in_all, keys))
        columns += [[context.usage for context in contexts]] if rule.part or rule.patched_by else []
        alike = list(zip(*columns, strict=True)) or [()]
        one_of_each = dict(zip(alike, contexts, strict=False))
        if firing := {kind for kind, context in one_of_each.items() if apply_rule(rule, context, matrix)}:
            chosen = (context for kind, context in zip(alike, contexts, strict=False) if kind in firing)
            yield from filter(None, (apply_rule(rule, context, matrix) for context in chosen))


def collect_tested_keys(rules: Iterable[Rule]) -> frozenset[str]:
    return frozenset(key for rule in rules for key in rule.mentions)


def fill_job_defaults(base: Context, matrix: Matrix) -> tuple[Job, ...]:
    if not base.facts.jobs:
        return ()
    from envdoctor.rules.launch.defaults import fill_defaults
    from envdoctor.rules.launch.servers import add_server_variables

    tables = matrix.section("launch")
    jobs = [fill_defaults(job, _in_range(base), tables) for job in base.facts.jobs]
    return tuple(add_server_variables(jobs, tables["checks"]["read_by_server"]))


def _in_range(base: Context) -> Callable[[str, str], bool | None]:
    return lambda name, specifier: base.in_range(name, specifier) if name in base.facts.packages else None


def _check_launches(jobs: tuple[Job, ...], base: Context, matrix: Matrix) -> list[Observation]:
    if not jobs:
        return []
    from envdoctor.rules.launch.faults import check_launches

    jobs = tuple(job for job in jobs if ScriptKey.IMPLIED not in job.values)
    count = base.facts.text(Key.GPU_COUNT)
    return check_launches(jobs, int(count) if count else None, _in_range(base), matrix.section("launch"))
