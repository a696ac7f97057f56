"""Mistakes in how jobs are launched. Each has a derived rule in matrix/rules/launch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from envdoctor.model.facts import Job, Observation
from envdoctor.model.script_keys import UNEXPORTED, ScriptKey
from envdoctor.rules.launch.arithmetic import check_arithmetic
from envdoctor.rules.launch.jobs import SUBJECTS, InRange, Tables, get_value, locate_command, locate_values
from envdoctor.rules.launch.nodes import check_nodes, correct_world_size, find_lost_settings, group_nodes
from envdoctor.rules.launch.options import check_options
from envdoctor.rules.launch.servers import check_servers
from envdoctor.rules.launch.settings import check_settings
from envdoctor.rules.launch.sizes import check_sizes
from envdoctor.wording import format_list

_BREAKS = {
    "missing": ("has no backslash at its end", "Add ` \\` to the end of that line."),
    "space": ("has a space after its backslash", "Delete everything after the backslash."),
    "comment": ("is a comment inside a continued command", "Move the comment above the command."),
    "blank": ("is a blank line inside a continued command", "Delete the blank line."),
}


def check_launches(
    jobs: Sequence[Job], gpu_count: int | None, in_range: InRange, tables: Tables
) -> list[Observation]:
    """`jobs` have their defaults filled in."""
    groups, same = group_nodes(jobs), tables["checks"]["same_on_every_node"]
    peers = {id(job): group for group in groups for job in group}
    faults = [fault for group in groups for fault in check_nodes(group, same)]
    commands = Counter(locate_command(job).path for job in jobs)
    for job in jobs:
        if ScriptKey.BREAK in job.values:
            faults.append(_describe_break(job, find_lost_settings(job, peers.get(id(job), []), same)))
        else:
            faults += check_sizes(correct_world_size(job, peers.get(id(job), [])), gpu_count)
            faults += check_arithmetic(job, in_range)
            faults += check_settings(job, commands[locate_command(job).path] == 1)
        faults += _check_exports(job)
    faults += check_options(jobs, in_range, tables)
    faults += check_servers([job for job in jobs if ScriptKey.BREAK not in job.values])
    return list(dict.fromkeys(faults))


def _describe_break(job: Job, differing: list[str]) -> Observation:
    why, lost = str(get_value(job, ScriptKey.BREAK)), str(get_value(job, ScriptKey.LOST)).split()
    (cause, fix), where = _BREAKS[why], locate_values(job, ScriptKey.BREAK)
    line = f"Line {where[0].line} {cause}"
    dropped = (
        format_list(lost, most=3 if sum(map(len, lost[:3])) < 60 else 2)
        if lost
        else "the rest of the command"
    )
    if why == "space":
        loses = f" and loses {dropped}" if lost else ""
        detail = f"{line}, so the command ends there with a stray argument{loses}."
        return Observation(
            "launch-space-after-backslash", "A space follows a backslash", SUBJECTS, where, detail, fix
        )
    detail = f"{line}, so the job runs without {dropped}."
    if differing:
        summary = f"A lost line continuation makes the nodes disagree on {differing[0]}"
        detail += " The other nodes then wait in a collective that this one never enters."
        return Observation("launch-lost-continuation-nodes", summary, SUBJECTS, where, detail, fix)
    return Observation(
        "launch-lost-continuation", f"A lost line continuation drops {dropped}", SUBJECTS, where, detail, fix
    )


def _check_exports(job: Job) -> Iterator[Observation]:
    if keys := [key for key in job.values if UNEXPORTED.holds(key)]:
        names = [key.partition(".")[2] for key in keys]
        summary = f"{format_list(names)} {'is' if len(names) == 1 else 'are'} set but never exported"
        found = Observation("launch-variable-not-exported", summary, SUBJECTS, locate_values(job, *keys))
        only_logs = all(re.search(r"DEBUG|LOG", name) for name in names)
        yield found._replace(max_severity="note") if only_logs else found
