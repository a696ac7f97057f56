"""Finds the imports, keywords, overrides and options in the user's code that the stack's releases do not support."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from envdoctor.analysis.api.compatibility import ApiChecker, applies_to
from envdoctor.knowledge.api_index import list_indexed_packages
from envdoctor.knowledge.loader import Matrix, load_matrix
from envdoctor.model.code import Code, CodeMismatch, CodeUse, FailingUse
from envdoctor.model.facts import Facts, Observation, Unchecked
from envdoctor.model.findings import SEVERITIES, least_severe
from envdoctor.rules.builds import is_source_build

MAX_REMOTE = 3  # separate warnings for files that the job may never import
_LAUNCH_RULES = ("launch-option-missing", "launch-option-unknown")


def find_failing_uses(facts: Facts, checker: ApiChecker) -> Iterator[FailingUse]:
    installed = checker.locate({name: package.version for name, package in facts.packages.items()})
    judge = checker.open_judge(installed)
    present = {root for root, name in list_indexed_packages().items() if name in facts.packages}
    absent = list_indexed_packages().keys() - present if facts.completeness in ("all", "predicted") else ()

    def may_run(use: CodeUse) -> bool:
        return any(
            all(
                installed.get(root, 1 << len(checker.open_package(root).versions) if root in absent else 0)
                & mask
                for root, mask in condition
            )
            for condition in use.only_with
        )

    for question, uses in checker.group_by_question(facts.code.uses if facts.code else ()).items():
        mismatch = judge.judge(question)
        for use in uses if mismatch else ():
            if mismatch and (ceiling := use.max_severity) and applies_to(mismatch, use) and may_run(use):
                doubt = _explain_ceiling(use) or _find_doubt(use, mismatch, facts)
                if facts.is_documented and not _may_be_reached(use, mismatch, facts, checker):
                    ceiling = "note"
                yield FailingUse(use, mismatch, least_severe(ceiling, "warning" if doubt else "error"), doubt)


def _may_be_reached(use: CodeUse, mismatch: CodeMismatch, facts: Facts, checker: ApiChecker) -> bool:
    """The authors ran the README's job. So a doubtful line fails there only if a later release broke that line."""
    if use.reach in ("unreached", "unpaired") or not mismatch.is_certain:
        return False
    classes = load_matrix().section("parts")["training_classes"].values() if use.kind == "keyword" else ()
    # A repository often has a condition that selects one of its stages, and its authors may not have run them all.
    if use.is_sure or any(re.fullmatch(each, use.target.dotted) for each in classes):
        return True
    name = list_indexed_packages()[mismatch.root]
    is_far = use.reach == "optional" and use.certainty != "always"
    if is_far or use.kind == "refusal" or facts.packages[name].basis == "stated":
        return False
    versions = {name: each.version for name, each in facts.packages.items()}
    supporting = checker.find_supporting(use._replace(only_with=((),)), name, versions)
    return 0 < supporting < checker.locate(versions)[mismatch.root]


def _explain_ceiling(use: CodeUse) -> str:
    if use.patched:
        return "The code, or a package that it imports, patches this."
    if use.reach == "unpaired":
        return "No launch command shows which of the repository's stacks this file runs on."
    if use.certainty == "guarded":
        return "It is under a test of versions, or an exception handler, that could not be evaluated."
    if use.reach == "unreached":
        return "No launch command or training script imports this file."
    if use.kind == "ignored-key":
        return "This parser skips the key without a message, so the setting has no effect."
    if use.reach == "optional":
        return "The job imports this file only under a condition, or inside a function."
    return "The job fails only if it gets to this line." if use.certainty == "conditional" else ""


def _find_doubt(use: CodeUse, mismatch: CodeMismatch, facts: Facts) -> str:
    if not mismatch.is_certain:
        return "The trainer makes this call only with some settings."
    for root in (mismatch.root, use.target.root):
        package = facts.packages[list_indexed_packages()[root]]
        if package.basis == "guessed":
            return f"An installer may pick another release than {package.name} {package.version}."
        if package.url or is_source_build(package):
            return f"This build of {package.name} may differ from release {package.version}."
    return ""


def check_code(facts: Facts, matrix: Matrix, launch_faults: Sequence[Observation] = ()) -> list[Observation]:
    """The findings about the code, together with those of `launch_faults` that they do not replace.

    Both read the keywords of a config class. A launch rule keeps its finding where the two agree.
    """
    checker = ApiChecker.open(matrix)
    failing = list(find_failing_uses(facts, checker))
    severities = {(*each.use.location[:2], each.use.name): each.severity for each in failing}
    kept, reported = [], set()
    for fault in launch_faults:
        places = [(path, line, text.partition("=")[0]) for path, line, text in fault.locations]
        if fault.rule_id in _LAUNCH_RULES and facts.code:
            if all(severities.get(place) == fault.max_severity for place in places):
                reported.update(places)
            elif all(place in severities or _is_guarded(place, facts.code) for place in places):
                continue
        kept.append(fault)
    if failing := [each for each in failing if (*each.use.location[:2], each.use.name) not in reported]:
        groups = list(_group(failing))
        for root in dict.fromkeys(group[0].mismatch.root for group in groups):
            kept += _report([group for group in groups if group[0].mismatch.root == root], facts, checker)
    return kept


def _report(groups: list[list[FailingUse]], facts: Facts, checker: ApiChecker) -> Iterator[Observation]:
    """The findings about one package. Where one finding says it all, the others become notes."""
    from envdoctor.rules.code.messages import describe, summarise

    refusals = [each for each in groups if each[0].use.kind == "refusal" and each[0].severity == "error"]
    remote = [
        each
        for each in groups
        if each[0].severity == "warning" and each[0].use.reach not in ("entry", "imported")
    ]
    minor = (
        [each for each in groups if each not in refusals]
        if refusals
        else remote
        if remote[1 if facts.is_documented else MAX_REMOTE :]
        else []
    )
    if minor and not refusals:
        yield summarise([each[0] for each in minor], facts)
    for group in groups:
        is_minor = any(group is each for each in minor)
        yield describe(
            [group[0]._replace(severity="note"), *group[1:]] if is_minor else group, facts, checker
        )


def _is_guarded(place: tuple[str, int | None, str], code: Code) -> bool:
    return any(
        (*use.location[:2], use.name) == place and (use.only_with != ((),) or use.certainty == "handled")
        for use in code.uses
        if use.name == place[2]
    )


def _group(failing: list[FailingUse]) -> Iterator[list[FailingUse]]:
    """The most severe uses of each missing thing. Once its import fails, later lines of that file add nothing."""
    groups: dict[object, list[FailingUse]] = {}
    for each in failing:
        use = each.use
        called = None if use.kind in ("import", "attribute") else (use.target.last, use.kind == "ignored-key")
        groups.setdefault((each.mismatch, called), []).append(each)
    for group in groups.values():
        severity = min((each.severity for each in group), key=SEVERITIES.index)
        group = [each for each in group if each.severity == severity]
        importers = {each.use.location.path for each in group if each.use.kind == "import"}
        yield [each for each in group if each.use.kind == "import" or each.use.location.path not in importers]


def list_unchecked_code(facts: Facts, matrix: Matrix) -> Iterator[Unchecked]:
    """The packages that the code uses, and whose installed release the index lacks."""
    used = {use.target.root for use in facts.code.uses if use.reach != "unreached"} if facts.code else set()
    versions = {name: package.version for name, package in facts.packages.items()}
    for root in sorted(used - ApiChecker.open(matrix).locate(versions).keys()):
        if (name := list_indexed_packages()[root]) in versions:
            why = (
                f"the API index does not have {name} {versions[name]}"
                if versions[name]
                else "its version is not known"
            )
            yield Unchecked(f"what the code uses from {name}", why)
    if used and not versions:
        yield Unchecked(
            "what the code uses", "no versions are known; also name a requirements file, or use --python"
        )
