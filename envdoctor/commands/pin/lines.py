"""The lines that a requirements file needs for a set of pins. None of them holds a credential."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from envdoctor.commands.pin.flash_attn import RELEASES
from envdoctor.commands.pin.types import Pins
from envdoctor.editing.requirements import INCLUDE_OPTIONS, RequirementsLine
from envdoctor.model.facts import Requirement
from envdoctor.redaction import redact, redact_url

# Comments that `pin` writes, and so may replace.
OUR_COMMENT = r"\s+# (not \S+|added): .* \[[\w-]+\]$"
BUILD_STEPS = (
    "# No prebuilt flash-attn is known for this torch. With nvcc at hand, run afterwards:",
    "#   pip install ninja psutil wheel && MAX_JOBS=4 pip install --no-build-isolation flash-attn==",
)
_VARIABLE = r"\$\{\w+\}"
_PROJECT_SUFFIXES = (".toml", ".lock", "setup.py", "setup.cfg")


def shareable_url(url: str) -> str:
    """The URL without credentials, but with the variables that stand for them, and with ssh's user."""
    if url.startswith(RELEASES) and "?" not in url:  # a public wheel, whose long name can look like a key
        return url
    user = re.match(rf"[\w+]+://((?:[\w.-]+:)?{_VARIABLE}(?::{_VARIABLE})?|(?<=ssh://)[\w.-]+)@", url)
    base, mark, fragment = redact_url(url).partition("#")
    query = "".join(re.findall(rf"\?(?:[\w-]+={_VARIABLE}&?)+(?=#|$)", url))
    return (base.replace("://", f"://{user[1]}@", 1) if user else base) + query + mark + fragment


def hide_credentials(line: str) -> str:
    """The line without credentials in its URLs and build settings."""
    line = re.sub(r"[\w+]+://[^\s'\"]*[^\s'\";]", lambda url: shareable_url(url[0]), line)
    return re.sub(r"(\s(?:--conf[\w-]*|-C)[= ]?)(\S+)", lambda found: found[1] + redact(found[2]), line)


def format_requirement(requirement: Requirement) -> str:
    marker = f" ; {requirement.marker}" if requirement.marker else ""
    url, name = requirement.url, requirement._replace(specifier="").spelled
    if url is None or url.startswith(tuple("=<>!~")):  # as in vllm==${VERSION}
        return requirement.spelled + (url or "") + marker
    if (
        requirement.origin
        and requirement.origin.path.endswith(_PROJECT_SUFFIXES)
        and not re.match(r"\w+[+:]", url)
    ):
        # A project's paths start at its own folder, and an installer's paths at the current folder.
        url = os.path.normpath(os.path.join(os.path.dirname(requirement.origin.path), url))
        url = url if url.startswith((".", "/")) else f"./{url}"
    if requirement.name and "://" in url and not requirement.editable:
        return f"{name} @ {url}{marker}"
    return "-e " * requirement.editable + url + name.removeprefix(requirement.name) + marker


def format_option(option: str, value: str, folder: str = "") -> str:
    """pip looks for an included file or a folder of links from `folder`, where the written file lies."""
    is_path = option in (*INCLUDE_OPTIONS, "--find-links") and not re.match(r"[/~$]|\w+:", value)
    if is_path and folder:
        value = os.path.relpath(value, folder)
    option = {"--requirement": "-r", "--constraint": "-c"}.get(option, option)
    return f'{option} "{value}"' if " " in value else f"{option} {value}".strip()


def list_file_options(statement: RequirementsLine) -> Iterator[tuple[str, str]]:
    """The options that apply to the whole install, with paths that start at the current folder."""
    for option, value in () if statement.requirement else statement.options:
        if option == "--find-links" and os.path.dirname(statement.path):
            yield option, statement.locate(value) or value
        elif option not in INCLUDE_OPTIONS:
            yield option, value


def list_unpinned(pins: Pins) -> list[Requirement]:
    """What an offline pin leaves to the installer, with the limits on it."""
    request = pins.request
    freed = (
        request.lines.get(name, Requirement(name))._replace(specifier="")
        for name in sorted(pins.freed - {one.name for one in request.wanted})
    )
    lines = [one for one in (*request.wanted, *freed) if one.name not in pins.versions and not pins.complete]
    names = {one.name for one in lines}
    return [*lines, *(limit for limit in request.limits if limit.name in names)]


def list_passed_lines(pins: Pins) -> Iterator[tuple[str, str, str]]:
    """The lines that `pin` does not resolve, each with its package's name and the file that it came from."""
    request, names = pins.request, pins.request.names
    places = {one.origin[:2] for one in request.verbatim if one.origin}
    for statement in request.statements:
        if (one := statement.requirement) and not (statement.is_constraint or request.is_replaced(one)):
            if (statement.path, statement.first) in places or one.name not in names:
                yield statement.text, one.name, statement.path
    written = {(statement.path, statement.first) for statement in request.statements}
    others = (one for one in request.verbatim if not (one.origin and one.origin[:2] in written))
    for one in (*list_unpinned(pins), *others):
        yield format_requirement(one), one.name, one.origin.path if one.origin else ""


def list_includes(pins: Pins, output: str) -> Iterator[tuple[str, str]]:
    """The includes that a new file still needs: those that were not read, and offline the constraints."""
    for statement in pins.request.statements:
        for option, value in () if statement.requirement else statement.options:
            if option not in INCLUDE_OPTIONS:
                continue
            if not (path := statement.locate(value)):
                yield "--constraint" if statement.is_constraint else option, value
            elif option == "--constraint" and not (pins.complete or statement.is_constraint):
                yield from [(option, path)] * (os.path.realpath(path) != os.path.realpath(output))
