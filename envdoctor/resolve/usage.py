"""What a job uses, restated as combinations of releases with which the job would fail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from envdoctor.knowledge.masks import ABSENT, NO_RELEASES, Releases, choices_of, release_at, union
from envdoctor.knowledge.versions import series
from envdoctor.model.code import Code, CodeUse, Symbol
from envdoctor.model.facts import Facts, Job, Location, Severity
from envdoctor.model.script_keys import ScriptKey
from envdoctor.resolve.candidates import CandidateSet
from envdoctor.resolve.problem import CODE, Incompatibility, Reason, Terms, list_broken
from envdoctor.rules.builds import read_wheel_torch

FEATURE = "lost-feature"  # the rule of a Reason, which no finding of `check` has


def combine_jobs(stacks: Sequence[Facts]) -> Facts:
    """The launch commands and the code of all these stacks."""
    jobs = tuple({id(job): job for stack in stacks for job in stack.jobs}.values())
    if jobs and not all(stack.jobs for stack in stacks):
        jobs = (Job(Location(""), {}), *jobs)  # nothing is known about how that stack is used
    codes = list({id(stack.code): stack.code for stack in stacks if stack.code}.values())
    if not codes[1:]:
        return Facts(jobs=jobs, code=next(iter(codes), None))
    # A file that is an entry point on one stack counts as one.
    files = sorted(
        (pair for code in codes for pair in code.files.items()), key=lambda pair: pair[1].reach == "entry"
    )
    uses, patches, launches = (
        tuple(dict.fromkeys(chain(*parts))) for parts in zip(*(code[1:4] for code in codes), strict=True)
    )
    return Facts(
        jobs=jobs, code=codes[0]._replace(files=dict(files), uses=uses, patches=patches, launches=launches)
    )


def compile_usage(candidates: CandidateSet, target: Facts) -> Iterator[Incompatibility]:
    """The job's model is not among these, because rules describe which releases load it."""
    code = target.code or Code()
    for severity in ("error", "warning"):
        uses = [use for use in code.uses if _weigh(use) == severity]
        yield from _compile_uses(candidates, uses, Reason(CODE, severity=severity)) if uses else ()
    for job in target.jobs:
        yield from _compile_options(candidates, job)
    yield from _compile_wheels(candidates)


def _compile_wheels(candidates: CandidateSet) -> Iterator[Incompatibility]:
    """A wheel that the user chose by its address loads only with the torch that its name gives."""
    for name, package in candidates.fixed.items() if "torch" in candidates.domains else ():
        if "+" in (package.version or "") and (torch := read_wheel_torch(package)):
            fitting = candidates.catalogs["torch"].matching("=={}.{}.*".format(*series(torch)))
            text = f"the {name} wheel needs torch {torch}"
            reason = Reason("built-for-other-torch", text, subjects=(name, "torch"))
            yield Incompatibility({"torch": ~choices_of(fitting) & ~ABSENT}, reason)


def _weigh(use: CodeUse) -> Severity | None:
    """Code that refuses a version says what the whole repository needs, whichever file it is in."""
    return (
        "error"
        if use.kind == "refusal" and use.max_severity == "warning" and use.reach != "unreached"
        else use.max_severity
    )


def _compile_uses(
    candidates: CandidateSet, uses: Sequence[CodeUse], reason: Reason
) -> Iterator[Incompatibility]:
    from envdoctor.analysis.api.compatibility import ApiChecker, group_uses
    from envdoctor.knowledge.api_index import list_indexed_packages

    checker, known = ApiChecker.open(candidates.matrix), {*candidates.domains, *candidates.fixed}
    for use in group_uses(use for use in uses if list_indexed_packages()[use.target.root] in known):
        what = use.target.dotted + f"({use.name})" * bool(use.name)
        place = f"{use.location.path}:{use.location.line} needs " if use.location.line else "the stack loses "
        what = f"another release of {what}" if use.kind == "refusal" else what
        about = reason._replace(text=place + what, subjects=(list_indexed_packages()[use.target.root],))
        about = about._replace(path="" if use.kind == "refusal" else use.location.path)
        for releases, without, _ in checker.list_failures(use):
            if candidates.fixed.keys().isdisjoint(without):
                absent = dict.fromkeys(candidates.domains.keys() & without, ABSENT)
                for terms, _ in _restate(candidates, dict(releases), about):
                    yield Incompatibility({**terms, **absent}, about)


def compile_features(
    candidates: CandidateSet, code: Code | None, present: Terms
) -> Iterator[Incompatibility]:
    """With no code in sight, the job may use any trainer that the present frameworks have."""
    frameworks = [name for name in candidates.matrix.policy["top"] if present.get(name, ABSENT) > ABSENT]
    has_entry = code and any(file.reach == "entry" for file in code.files.values())
    if not frameworks or (code and has_entry and all(launch.path for launch in code.launches)):
        return
    from envdoctor.knowledge.api_index import list_indexed_packages
    from envdoctor.knowledge.frameworks import load_packages

    labels = (row["label"].split() for name in frameworks for row in load_packages()[name].entry_points)
    symbols = (Symbol(words[1], (words[3],)) for words in labels if words[0] == "from")
    uses = [CodeUse("import", each, Location("")) for each in symbols if each.root in list_indexed_packages()]
    lost = list(_compile_uses(candidates, uses, Reason(FEATURE))) if uses else []
    lacking = {one.reason for one in list_broken(lost, present)}
    yield from (one for one in lost if one.reason not in lacking)


def _restate(
    candidates: CandidateSet, failing: dict[str, Releases], reason: Reason
) -> Iterator[Incompatibility]:
    """Nothing, if a package that is not ours to choose already avoids the failure."""
    for name in failing.keys() - candidates.domains.keys():
        catalog, package = candidates.matrix.catalog(name), candidates.fixed.get(name)
        position = catalog.position(package.version) if catalog and package else None
        if position is None or not failing[name] & release_at(position):
            return
    if terms := {name: choices_of(mask) for name, mask in failing.items() if name in candidates.domains}:
        yield Incompatibility(terms, reason)


def _compile_options(candidates: CandidateSet, job: Job) -> Iterator[Incompatibility]:
    """The releases that lack the job's program, or an option that the job gives to it."""
    from envdoctor.rules.launch.jobs import get_job_framework, get_value
    from envdoctor.rules.launch.options import _list_given_options

    matrix, program = candidates.matrix, str(get_value(job, ScriptKey.PROGRAM))
    programs, waivers = (
        matrix.section("launch")["options"],
        matrix.section("launch")["checks"]["option_waivers"],
    )
    if program not in programs or not job.values.keys().isdisjoint(waivers):
        return
    tables = [programs[name] for name in (program, programs[program].get("inherits")) if name]

    def select_lacking(table: dict[str, str], ranges: list[str]) -> Releases:
        masks = [matrix.mask_of(table["package"], one) or NO_RELEASES for one in (table["read"], *ranges)]
        return masks[0] & ~union(masks[1:])

    reason = Reason(
        "launch-option-missing", f"the job runs {program}", subjects=(tables[0]["package"], "launch")
    )
    absent = select_lacking(tables[0], tables[0]["exists"].split("|"))
    yield from _restate(candidates, {tables[0]["package"]: absent}, reason)
    for _, name in _list_given_options(job, nested=not get_job_framework(job).launch.dotted_options):
        ranges = [
            [
                one
                for key, names in table["options"].items()
                if name in names.split()
                for one in key.split("|")
            ]
            for table in tables
        ]
        failing = {
            table["package"]: select_lacking(table, own) for table, own in zip(tables, ranges, strict=True)
        }
        if any(ranges) and all(failing.values()):
            owner = next(table["package"] for table, own in zip(tables, ranges, strict=True) if own)
            about = reason._replace(text=f"the job gives {name} to {program}", subjects=(owner, "launch"))
            yield from _restate(candidates, failing, about)
