"""Pins as a new requirements or constraints file, and what changed."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from envdoctor.commands.pin.lines import (
    BUILD_STEPS,
    format_option,
    format_requirement,
    hide_credentials,
    list_includes,
    list_passed_lines,
)
from envdoctor.commands.pin.types import ASSUMED_GPU, Pins
from envdoctor.editing.requirements import format_hashes, remove_hashes
from envdoctor.inputs.aliases import normalise_name
from envdoctor.inputs.requirements import split_logical_lines
from envdoctor.knowledge import versions
from envdoctor.knowledge.catalog import normalise_version
from envdoctor.model.facts import Requirement
from envdoctor.model.findings import Finding
from envdoctor.model.keys import Key
from envdoctor.redaction import redact
from envdoctor.report.escape import printable
from envdoctor.report.phrases import format_location
from envdoctor.resolve.candidates import pinned_version
from envdoctor.wording import format_list


def _format_comment(text: str) -> str:
    return "# " + printable(text).rstrip("\\")


def render_header(pins: Pins) -> Iterator[str]:
    target, (python, arch, glibc) = pins.request.target, pins.request.platform
    python = "{}.{}".format(*versions.series(python))
    yield _format_comment(f"Pinned by envdoctor for Python {python}, Linux {arch}, glibc {glibc}.")
    gpus = " and ".join(dict.fromkeys(gpu.name for gpu in target.gpus or ()))
    driver = target.text(Key.DRIVER)
    yield _format_comment(
        (f"GPU: {gpus}." if gpus else f"No GPU was found or stated: assumed an {ASSUMED_GPU}.")
        + (f" Driver: {driver}." if driver else " Assumed a current driver.")
    )
    if not pins.complete:
        yield _format_comment("Made offline: the installer will choose what is not listed here.")
    if pins.request.last_change:
        yield _format_comment(f"Dated to the last change to the training code, {pins.request.last_change}.")
    yield from (_format_comment(f"warning: {text}") for text in pins.cautions)
    for finding in _list_problems(pins):
        condition = f" (only with {finding.trigger})" if finding.trigger else ""
        yield _format_comment(
            f"{finding.severity}[{finding.rule}]: {finding.message}{condition}. {finding.fix}"
        )


def _list_problems(pins: Pins) -> list[Finding]:
    return [finding for finding in pins.report.findings if finding.severity != "note"]


def _list_remaining(pins: Pins) -> Iterator[str]:
    """An error is left only in the job itself, so it comes with the lines that must change."""
    for finding in _list_problems(pins):
        yield f"{finding.severity}[{finding.rule}]: {finding.message}"
        if finding.severity == "error" or finding.rule.startswith(("code-", "launch-")):
            places = (place for place in finding.locations if place.line)
            yield from (f"  change {format_location(place)}  {place.text}".rstrip() for place in places)


def render_requirements(
    pins: Pins, *, constraints: bool = False, hashes: Mapping[str, Sequence[str]] = {}, output: str = ""
) -> str:
    """`output` is the path that the text is for, from which relative paths start."""
    request = pins.request

    def finish(line: str, name: str = "") -> str:
        digests = () if "--hash" in line else hashes.get(name, ())
        comments = (name in request.comments and redact(request.comments[name]), pins.why.get(name))
        line = printable(hide_credentials(line)) + format_hashes([*map(printable, digests)])
        return "  ".join([line, *(_format_comment(comment) for comment in comments if comment)])

    options = dict.fromkeys([*pins.options, *(() if constraints else list_includes(pins, output))])
    lines = [
        *render_header(pins),
        *(finish(format_option(option, value, os.path.dirname(output))) for option, value in options),
    ]
    settings = {
        statement.requirement.name: "".join(
            f" {format_option(option, value)}" for option, value in statement.options if option != "--hash"
        )
        for statement in request.statements
        if statement.requirement and not (statement.is_constraint or statement.requirement.url or constraints)
    }
    for name, version in pins.versions.items():
        pin = request.lines.get(name, Requirement(name))._replace(specifier=f"=={version}")
        if pins.complete or constraints:
            pin = pin._replace(extras=())  # the packages that they bring are listed
        if name in pins.build_after and not constraints:
            lines += [BUILD_STEPS[0], BUILD_STEPS[1] + printable(version)]
        else:
            pin = pin._replace(url=None if constraints else pins.wheels.get(name))
            lines.append(finish(format_requirement(pin) + settings.get(name, ""), name))
    for line, name, _ in () if constraints else list_passed_lines(pins):
        # A line for another platform must not get the hashes and comments of this platform's pin.
        line += "" if " -" in line else settings.get(name, "")
        lines.append(finish(line, "" if name in pins.versions else name))
    return "\n".join(dict.fromkeys(lines)) + "\n"


def _list_corrections(pins: Pins) -> Iterator[str]:
    """One line for each reason. A line of the user's is named once, however many requirements it became."""
    groups: dict[tuple[str, str], dict[str, dict[str, None]]] = {}
    for old, new, why, _ in pins.request.corrections:
        verb = "changed" if old and new else "added" if new else "left out"
        first, *results = dict.fromkeys(_quote(one) for one in (old, new) if one)
        groups.setdefault((verb, why), {}).setdefault(first, {}).update(dict.fromkeys(results))
    for (verb, why), lines in groups.items():
        parts = [f"{old} to {format_list(new, most=len(new))}" if new else old for old, new in lines.items()]
        yield f"{verb} {('; ' if any(lines.values()) else ', ').join(parts)}: {why}"


def _quote(one: Requirement) -> str:
    text = hide_credentials(one.name if one.url and one.name else format_requirement(one))
    return f"`{text}`" if re.search(r"[\s;]|,(?![<>=!~])", text) else text


def render_warnings(pins: Pins) -> str:
    gaps: dict[str, list[str]] = {}
    for gap in (gap for gap in pins.report.unchecked if not gap.is_unstated_target):
        gaps.setdefault(gap.why, []).append(gap.what)
    lines = [
        *_list_corrections(pins),
        *(f"fixed {each.rule}: {each.message}" for each in pins.fixed),
        *_list_remaining(pins),
        *(f"warning: {text}" for text in pins.cautions),
        *(f"unchecked: {'; '.join(what)} ({why})" for why, what in gaps.items()),
        *(
            f"unchecked: {hide_credentials(value)} (this file was not read, so its pins may conflict)"
            for _, value in list_includes(pins._replace(complete=True), "")
        ),
    ]
    if pins.complete and not pins.cutoff:
        lines.append("No dated solution was found on this index: packages outside the matrix are today's.")
    return _join(lines)


def render_omissions(pins: Pins, *, versions_only: bool) -> str:
    """What a new file lacks. A constraints or lock file holds `versions_only`."""
    passed = [line for line, _, _ in list_passed_lines(pins)]
    options = [format_option(*each) for each in (*pins.options, *list_includes(pins, ""))]
    lines = [
        f"{hide_credentials(line)} was written without its user, token or query: put ${{VARIABLE}} for a secret"
        for line in (*options, *(() if versions_only else passed))
        if hide_credentials(line) != line
    ]
    if versions_only:
        lines += [f"not in this format: {hide_credentials(remove_hashes(line))}" for line in passed]
    return _join(lines)


def render_changes(pins: Pins) -> str:
    """A diff against the versions in the environment or file that the request started from."""
    before = {name: package.version for name, package in pins.request.existing.items() if not package.url}
    before |= {
        one.name: pinned_version(one)
        for one in pins.request.wanted
        if one.name in pins.moved.keys() - before.keys()
    }
    if not before:
        return ""
    old = {name: f"{name}=={version}" if version else name for name, version in before.items()}
    new = {name: line for line, name, _ in list_passed_lines(pins) if name in before} | {
        name: old[name] if _is_same(before.get(name), version) else f"{name}=={version}"
        for name, version in pins.versions.items()
    }
    return (
        render_diff("\n".join(old.values()), "\n".join(new.values()), {**pins.moved, **pins.why})
        or "no pin changed\n"
    )


def render_diff(old_text: str, new_text: str, why: Mapping[str, str]) -> str:
    """The statements that only one of two requirements files has, in the order of their names."""
    old, new = (
        {remove_hashes(line.text) for line in split_logical_lines(text)} for text in (old_text, new_text)
    )
    changes = sorted((normalise_name(re.split(r"[^\w.-]", line)[0]), line in new, line) for line in old ^ new)
    return _join(
        [
            f"{'-+'[is_new]} {hide_credentials(line)}"
            + (f"  # {why[name]}" if is_new and name in why else "")
            for name, is_new, line in changes
        ]
    )


def _is_same(old: str | None, new: str) -> bool:
    """An installed default torch has a version with +cuXYZ, and its pin does not."""
    builds = versions.local(old or ""), versions.local(new)
    return normalise_version(old or "") == normalise_version(new) and (
        builds[0] == builds[1] or (builds[0][:2], builds[1]) == ("cu", "")
    )


def _join(lines: Collection[str]) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)
