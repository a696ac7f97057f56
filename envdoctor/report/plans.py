"""The end of a report: what to change, and the command that does it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from envdoctor.model.facts import Location
from envdoctor.model.findings import Finding, FixPlan, Move, Report
from envdoctor.report.phrases import format_location
from envdoctor.wording import format_count, format_list

_SHOWN_ROWS, _SHOWN_ADDED = 10, 4


def list_plan_lines(report: Report, command: str, *, verbose: bool) -> Iterator[str]:
    """`command` is the one that applies the plans which can be applied."""
    groups: dict[str, list[FixPlan]] = {}
    # The command of `--fix` comes last, where the reader's eye stops.
    automatic = [plan for plan in report.plans if plan.can_apply]
    then = dict.fromkeys(each for plan in automatic for each in plan.commands)
    for plan in sorted(report.plans, key=lambda plan: plan.can_apply):
        commands = [command or "envdoctor check --fix", *then] if plan.can_apply else plan.commands
        action = "run " + ", then ".join(f"`{each}`" for each in commands)
        groups.setdefault(action if commands else "make these changes by hand", []).append(plan)
    yield from _list_lines_to_edit(report) if any(plan.moves for plan in report.plans) else ()
    most = 10**6 if verbose else max(_SHOWN_ROWS // max(len(groups), 1), 3)
    for action, plans in groups.items():
        moves = [move for plan in plans for move in plan.moves]
        if not moves:
            yield f"The lock no longer matches its project. To update it, {action}."
            continue
        yield f"To fix {_count_fixed(report, plans)}, {action}:"
        yield from _cap(format_moves(moves), most)
        yield from list_added_lines([finding for plan in plans for finding in plan.adds], verbose=verbose)


def _list_lines_to_edit(report: Report) -> Iterator[str]:
    planned = {key for plan in report.plans for key in plan.fixes}
    left = [
        each
        for each in report.findings
        if each.severity == "error" and (each.rule, each.message) not in planned
    ]
    places = [format_location(each.locations[0]) for each in left if each.rule.startswith("code-")]
    if places:
        yield f"No versions fix these lines, so change them as described above: {format_list(places, most=8)}."


def _count_fixed(report: Report, plans: Sequence[FixPlan]) -> str:
    keys = {key for plan in plans for key in plan.fixes}
    parts = []
    for severity in ("error", "warning"):
        fixed = [(each.rule, each.message) in keys for each in report.findings if each.severity == severity]
        if count := sum(fixed):
            share = f"{count} of " if count < len(fixed) else "all " if count > 1 else ""
            is_both = count == len(fixed) == 2
            parts.append(f"both {severity}s" if is_both else share + format_count(len(fixed), severity))
    return " and ".join(parts) or "part of this"


def format_moves(moves: Sequence[Move]) -> list[str]:
    """A row for each change. Files are named if there are several, and lines if a package has several changes."""
    rows: dict[tuple[str, str], list[Location]] = {}
    for move in moves:
        new = move.specifier.removeprefix("==")
        change = (
            f"{move.old} -> {new}"
            if move.old not in ("", new) and (move.was_pinned or not move.after)
            else f"add {move.specifier}".strip()
        )
        if move.new_name is not None:
            change = f"-> {move.pin}" if move.new_name else "comment out"
        elif not (move.after or move.specifier):
            change = "remove the path"
        rows.setdefault((move.name, change), []).append(move.location or Location(""))
    names = Counter(name for name, _ in rows)
    has_files = len({place.path for places in rows.values() for place in places}) > 1

    def locate(name: str, places: list[Location]) -> str:
        shown = (format_location(each) if names[name] > 1 else each.path * has_files for each in places)
        return format_list(shown, most=3)

    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    return [
        f"  {name:{widths[0]}}  {change:{widths[1]}}  {locate(name, places)}".rstrip()
        for (name, change), places in rows.items()
    ]


def list_added_lines(added: Sequence[Finding], *, verbose: bool) -> Iterator[str]:
    """What the new versions cost: lines of the job that must change, and other findings."""
    if added:
        yield "No versions avoid all problems. With these, the following must be changed or accepted:"
    rows = [
        "  "
        + "  ".join(
            [*map(format_location, each.locations[:1]), f"{each.severity}: {each.message} [{each.rule}]"]
        )
        for each in added
    ]
    yield from _cap(list(dict.fromkeys(rows)), len(rows) if verbose else _SHOWN_ADDED)


def _cap(rows: list[str], most: int) -> list[str]:
    return rows if len(rows) <= most + 1 else [*rows[:most], f"  and {len(rows) - most} more (-v lists them)"]
