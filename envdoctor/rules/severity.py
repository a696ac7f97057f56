"""Applies one rule to one context, and decides the severity of the finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from envdoctor.knowledge.expressions import FactTest, PackageTest, list_tests
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import Rule, fill_title, list_missing_packages
from envdoctor.model.facts import Fact, Location, Observation, Package, Severity
from envdoctor.model.findings import SEVERITIES, Finding, least_severe
from envdoctor.model.keys import BUILD_KEYS, DRIVER, GPU, SUPPORT_KEYS, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.advice import advise
from envdoctor.rules.builds import is_source_build
from envdoctor.rules.context import Context
from envdoctor.rules.imports import is_left_out, is_whole, may_keep_old_setuptools


def max_severity_of(rule: Rule) -> Severity:
    ceiling = "error" if rule.ceiling == "log" else rule.ceiling
    return least_severe(ceiling, "warning" if rule.evidence == "reported" else "error")


def fit_to_use(rule: Rule, context: Context) -> Rule:
    """The rule with the ceiling and the assumptions that follow from what the job uses."""
    return context.usage.limit(context.usage.widen(rule))[0] if context.usage else rule


def limit_to_use(finding: Finding, contexts: Sequence[Context]) -> Finding:
    """Lowers a finding about the compiled files of a package that only some jobs use, or about a range alone."""
    usages, matrix = {context.usage for context in contexts}, contexts[0].matrix
    rule, part = matrix.rules[finding.rule], finding.subjects[:1]
    if contexts[0].facts.is_documented and _is_often_harmless(rule, matrix):
        return finding._replace(severity="note")
    may_crash = (finding.severity, finding.effect) == ("warning", "crash")
    if contexts[0].facts.is_documented and part == ("launch",) and may_crash:
        return finding._replace(severity="note")  # The command's authors would have seen it.
    tables = matrix.section("parts")
    # These come along with torch, so a program that is not in sight is no sign of their use.
    if contexts[0].facts.is_documented and any(usages) and tables["always_imported_by"].keys() & part:
        usages.discard(None)
    if None in usages or rule.stage == "install" or rule.area in ("code", "launch"):
        return finding
    importers = (tables["always_imported_by"].get(name) for name in part)
    if set(part).isdisjoint(tables["optional_packages"]) or any(
        contexts[0].in_range(*each) is not False for each in importers if each
    ):
        return finding
    rule = rule._replace(part=part, stage="import", ceiling=finding.severity)
    limits = (usage.limit(rule) for usage in usages if usage)
    rule, needed_use = min(limits, key=lambda limit: SEVERITIES.index(limit[0].ceiling))
    is_unlikely = needed_use and contexts[0].facts.is_documented
    return finding._replace(severity="note" if is_unlikely else max_severity_of(rule), trigger=needed_use)


def apply_rule(rule: Rule, context: Context, matrix: Matrix) -> Finding | None:
    holds = context.truth(rule.when)
    if holds is False or (holds is None and not _may_hold_for_development_build(rule, context)):
        return None
    rule = context.usage.widen(rule) if context.usage else rule
    if context.truth(rule.assume) is False:
        return None
    common, rare = context.truth(rule.common), context.truth(rule.rare)
    if common is False or rare is False:
        return None
    rule, needed_use = context.usage.limit(rule) if context.usage else (rule, "")
    doubt = (
        _describe_doubt(rule, context, matrix)
        if holds
        else "a development build on the faulty side of the change"
    )
    is_unlikely = rare is None or (common is None and (needed_use or _is_left_off(rule, context)))
    if context.facts.is_documented:
        is_unlikely = is_unlikely or _is_beside_training(rule, context)
        is_unlikely = (
            is_unlikely
            or needed_use
            or _is_often_harmless(rule, matrix)
            or _needs_unseen_setting(rule, context)
            or (doubt and _is_in_another_stack(rule, context))
        )
    severity = least_severe(
        max_severity_of(rule), "note" if is_unlikely else "warning" if doubt or common is None else "error"
    )
    triggers = [rule.trigger.rstrip(".") if None in (common, rare) else "", doubt, needed_use]
    return build_finding(rule, context)._replace(
        severity=severity, trigger=", and ".join(filter(None, triggers))
    )


def build_finding(rule: Rule, context: Context) -> Finding:
    """The rule's text and locations for this context, whether or not its conditions hold."""
    packages = context.facts.packages
    return Finding(
        rule.id,
        max_severity_of(rule),
        rule.effect,
        tuple(packages[name].name if name in packages else name for name in rule.subjects),
        fill_title(rule.title, lambda key: _value_of(key, context)),
        rule.cause,
        advise(rule, context),
        tuple(rule.sources),
        tuple(dict.fromkeys(_list_locations(rule, context))),
        look_at=tuple(rule.look_at),
    )


def to_finding(observation: Observation, matrix: Matrix) -> Finding:
    rule = matrix.rules[observation.rule_id]
    return Finding(
        rule.id,
        least_severe(max_severity_of(rule), observation.max_severity),
        rule.effect,
        observation.subjects or tuple(rule.subjects),
        observation.summary,
        observation.detail or rule.cause,
        observation.fix or rule.fix,
        tuple(rule.sources),
        observation.locations,
        look_at=tuple(rule.look_at),
    )


def collect_origins(*packages: Package) -> tuple[Location, ...]:
    """Where each came from, those that the user wrote first."""
    ordered = sorted(packages, key=lambda package: package.basis != "stated")
    return tuple(dict.fromkeys(package.origin for package in ordered if package.origin))


def _may_hold_for_development_build(rule: Rule, context: Context) -> bool:
    return context.has_development_build and any(
        context._replace(development_side=side).truth(rule.when) for side in (0, 1)
    )


def _describe_doubt(rule: Rule, context: Context, matrix: Matrix) -> str:
    """Why conditions that hold for these facts may not hold for the real install."""
    for test, positive in list_tests(rule.when):
        if context.truth(test) is not positive:
            continue
        if test.name in SUPPORT_KEYS and _value_of(Key.MODEL_KNOWN_BY, context) == "guess":
            return f"a model of the architecture that its name suggests ({_value_of(Key.MODEL_ARCHITECTURE, context)})"
        if isinstance(test, PackageTest):
            name, has_range = test.name, bool(test.specifier)
        elif test.name in BUILD_KEYS and _is_guessed(name := test.name.partition(".")[0], context):
            has_range = True  # The build follows from the release.
        elif test.name in SUPPORT_KEYS:
            name, has_range = SUPPORT_KEYS[test.name], True
        else:
            continue
        package = context.facts.packages.get(name)
        if package is None:
            if context.facts.completeness == "predicted" and not _is_surely_missing(name, rule, context):
                return f"no {name} from elsewhere"
        elif name == "setuptools" and package.basis == "predicted" and may_keep_old_setuptools(context.facts):
            return "an environment that does not start with an older setuptools"
        elif package.basis == "guessed" and has_range:
            return f"an installer that picks {name} {package.version}"
        elif is_source_build(package) and has_range:
            return f"this source build of {name} behaving as release {package.version}"
        elif (catalog := matrix.catalog(name)) and has_range and catalog.is_newer(package.version or ""):
            return f"the fault still in {name} {package.version}, which is newer than the matrix"
    return ""


def _is_guessed(name: str, context: Context) -> bool:
    return name in context.facts.packages and context.facts.packages[name].basis == "guessed"


def _is_left_off(rule: Rule, context: Context) -> bool:
    """Its trigger needs a setting that the job's code supports, and that nothing in its command asks for."""
    names = context.values.get(ScriptKey.LEFT_OFF)
    off = dict.fromkeys(str(names.value).split(), Fact(False)) if names else {}
    return bool(off) and context._replace(values={**context.values, **off}).truth(rule.common) is False


def _is_beside_training(rule: Rule, context: Context) -> bool:
    """It may strike only a command that serves or generates, or a rare import that no job is seen to make."""
    if rule.ceiling != "warning":
        return False
    if rule.derived:
        return rule.stage == "import" and not (context.usage and ScriptKey.COMMAND in context.values)
    return rule.stage == "run" and _value_of(Key.LAUNCH_ROLE, context) in ("server", "infer")


def _is_in_another_stack(rule: Rule, context: Context) -> bool:
    """The job most likely runs on the repository's other install, which has the missing package."""
    code = context.facts.code
    return bool(
        code and code.requested.intersection(list_missing_packages(rule)) - context.facts.packages.keys()
    )


def _is_often_harmless(rule: Rule, matrix: Matrix) -> bool:
    return rule.id in matrix.section("parts")["often_harmless"]


def _needs_unseen_setting(rule: Rule, context: Context) -> bool:
    """Its trigger needs more than a kind of machine, and nothing in the README's jobs points to it."""
    unknown = (test.name for test, _ in list_tests(rule.common) if context.truth(test) is None)
    return context.truth(rule.common) is None and not all(
        GPU.holds(name) or DRIVER.holds(name) for name in unknown
    )


def _is_surely_missing(name: str, rule: Rule, context: Context) -> bool:
    """No base image has the package, and it is not merely an extra that some example scripts need."""
    starts_empty = Key.PYTHON_ENV in context.values or (
        context.facts.is_documented and name != "setuptools" and is_whole(context.facts)
    )
    if starts_empty and is_left_out(name, context.facts):
        return True
    if not context.facts.jobs or name not in context.matrix.section("launch")["checks"]["never_preinstalled"]:
        return False
    keys = [test.name for test, _ in list_tests(rule.when) if isinstance(test, FactTest)]
    jobs = (job for job in context.facts.jobs if job.is_training and ScriptKey.IMPLIED not in job.values)
    return all(key in job.values for job in jobs for key in keys)


def _value_of(key: str, context: Context) -> object:
    package, fact = context.facts.packages.get(key), context.values.get(key)
    return package.version if package else fact.value if fact else None


def _list_locations(rule: Rule, context: Context) -> Iterator[Location]:
    packages = context.facts.packages
    yield from collect_origins(*(packages[name] for name in rule.subjects if name in packages))
    for test, positive in list_tests(rule.when, rule.common, rule.rare):
        fact = context.values.get(test.name) if isinstance(test, FactTest) else None
        if fact and fact.origin and context.truth(test) is positive:
            yield fact.origin
