"""Programs, options and variables that the stack's version does not have."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from envdoctor.model.facts import Job, Observation, Severity
from envdoctor.model.keys import ENV, FLAG, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.launch.jobs import InRange, Tables, get_job_framework, get_value, locate_values
from envdoctor.wording import format_list


class AcceptedOptions:
    """One program's options, as far as the stack's version of its package is known."""

    def __init__(self, table: dict[str, Any], in_range: InRange) -> None:
        self.package: str = table["package"]
        self.is_read = bool(in_range(self.package, table["read"]))
        self.ranges: dict[str, str] = {}
        self.possible: set[str] = set()
        self.exists = self._may_hold(table["exists"], in_range)
        for ranges, names in table["options"].items():
            self.ranges.update(dict.fromkeys(names.split(), ranges))
            if self._may_hold(ranges, in_range):
                self.possible.update(names.split())
        self._patterns = [name for name in self.possible if "*" in name]
        self._spaced = " ".join(["", *self.possible])

    def _may_hold(self, ranges: str, in_range: InRange) -> bool:
        return not self.is_read or any(in_range(self.package, one) is not False for one in ranges.split("|"))

    def takes(self, name: str, abbreviated: bool) -> bool:
        if name in self.possible or any(fnmatchcase(name, pattern) for pattern in self._patterns):
            return True
        # argparse accepts any unique start of an option, and no_ before a switch.
        return abbreviated and (name.removeprefix("no_") in self.possible or f" {name}" in self._spaced)

    def describe_range(self, name: str) -> str:
        return f"{name} is in {self.package}{self.ranges[name].replace('|', ' or ')}"


def check_options(jobs: Sequence[Job], in_range: InRange, tables: Tables) -> Iterator[Observation]:
    programs, waivers = tables["options"], tables["checks"]["option_waivers"]
    accepted = functools.cache(lambda name: AcceptedOptions(programs[name], in_range))
    for job in jobs:
        name = str(get_value(job, ScriptKey.PROGRAM))
        is_listed = (
            name in programs and get_job_framework(job).package
        )  # the code check reads TrainingArguments
        if is_listed and accepted(name).is_read and job.values.keys().isdisjoint(waivers):
            inherited = [accepted(programs[name]["inherits"])] if "inherits" in programs[name] else []
            if accepted(name).exists:
                yield from _check_option_names(job, name, [accepted(name), *inherited])
            else:
                package, ranges = accepted(name).package, programs[name]["exists"].replace("|", " or ")
                summary, detail = f"This {package} has no {name}", f"It is in {package}{ranges}."
                yield Observation(
                    "launch-option-missing", summary, (package, "launch"), (job.origin,), detail
                )
        if get_value(job, Key.LAUNCH_USE_VLLM) and Key.HOST_CONTAINER not in job.values:
            yield from _check_variables(job, accepted("vllm variables"), tables["checks"]["now_always"])


def _list_given_options(job: Job, nested: bool) -> Iterator[tuple[str, str]]:
    """Each option's key and name. A dot leads into an option's value, unless the program's names have dots."""
    from_code = str(get_value(job, ScriptKey.FROM_CODE)).split()
    for key in job.values:
        # Those for FSDP may be accelerate's.
        if FLAG.holds(key) and not (key.startswith(FLAG("fsdp_")) or key in from_code):
            name = key[5:].partition(".")[0] if nested else key[5:]
            if FLAG(f"no_{name}") not in job.values:
                yield key, name


def _check_option_names(job: Job, program: str, lists: list[AcceptedOptions]) -> Iterator[Observation]:
    is_call = ScriptKey.CALL in job.values
    missing: dict[str, str] = {}
    for key, name in _list_given_options(job, nested=not get_job_framework(job).launch.dotted_options):
        if not any(each.takes(name, abbreviated=not is_call) for each in lists):
            missing.setdefault(name, key)
    # A lenient job may skip the option, or may not make this call with this version.
    severity: Severity = "warning" if ScriptKey.LENIENT in job.values else "error"
    for each in lists:
        if names := [name for name in missing if name in each.ranges]:
            summary = f"{program} does not take {format_list(names)} with this {each.package}"
            detail = "; ".join(each.describe_range(name) for name in names[:3]) + "."
            where = locate_values(job, *(missing.pop(name) for name in names))
            subjects = (each.package, "launch")
            yield Observation(
                "launch-option-missing", summary, subjects, where, detail, max_severity=severity
            )
    # A lone recipe may be meant for another parser.
    if missing and (ScriptKey.COMMAND in job.values or is_call):
        yield from _suggest_spellings(job, program, missing, lists)


def _suggest_spellings(
    job: Job, program: str, missing: dict[str, str], lists: list[AcceptedOptions]
) -> Iterator[Observation]:
    import difflib

    # A command that starts accelerate also takes its options.
    passes_on = ScriptKey.CALL not in job.values and ScriptKey.LENIENT in job.values
    options = [option for each in lists for option in each.possible]
    for name, key in list(missing.items())[:3]:
        similar = difflib.get_close_matches(name, options, n=1, cutoff=0.85)
        if similar or not passes_on:
            summary, fix = f"{program} has no option {name}", f"Write {similar[0]}." if similar else ""
            yield Observation("launch-option-unknown", summary, ("launch",), locate_values(job, key), fix=fix)


def _check_variables(job: Job, variables: AcceptedOptions, now_always: Tables) -> Iterator[Observation]:
    for key in job.values:
        name = key.removeprefix(ENV(""))
        if name in variables.ranges and name not in variables.possible:
            # A variable that only later releases read is usually set on purpose.
            harmless = "<" not in variables.ranges[name] or get_value(job, key) == now_always.get(name, ())
            summary, detail = f"This vllm ignores {name}", f"{variables.describe_range(name)}."
            severity: Severity = "note" if harmless else "warning"
            yield Observation(
                "launch-variable-ignored",
                summary,
                ("vllm", "launch"),
                locate_values(job, key),
                detail,
                max_severity=severity,
            )
