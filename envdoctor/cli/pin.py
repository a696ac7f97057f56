"""`envdoctor pin`."""

from __future__ import annotations

import argparse
import os
import re
import sys

from envdoctor.api import run_pin
from envdoctor.cli import options
from envdoctor.cli.output import write_output
from envdoctor.commands.pin.types import Pins
from envdoctor.editing.requirements import read_statements
from envdoctor.errors import InputError
from envdoctor.inputs.kinds import classify_name, is_constraints_file
from envdoctor.inputs.text import read_text
from envdoctor.knowledge.catalog import ARCHES
from envdoctor.model.facts import Fact, Facts
from envdoctor.model.keys import Key
from envdoctor.report.escape import printable
from envdoctor.report.pins import (
    render_changes,
    render_diff,
    render_header,
    render_omissions,
    render_requirements,
    render_warnings,
)

_LOCKED = r'(?m)^name = "(.*)"\nversion = "(.*)"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "requirements", nargs="*", metavar="REQUIREMENT", help="default: repair the active environment"
    )
    parser.add_argument(
        "-r", dest="files", action="append", default=[], metavar="PATH", help="start from this file or folder"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="write to FILE; if it is also a -r file, edit only the lines that change",
    )
    parser.add_argument(
        "--offline", action="store_true", help="pin only the matrix's packages, with no network"
    )
    parser.add_argument(
        "--upgrade", action="store_true", help="choose the newest working stack, and not the smallest change"
    )
    parser.add_argument(
        "--format",
        choices=("requirements", "text", "constraints", "pylock", "json"),
        help="default: requirements",
    )
    parser.add_argument("--hashes", action="store_true", help="add each file's hash to the requirements")
    options.add_python_flag(parser)
    options.add_target_flags(parser)
    parser.add_argument("--arch", choices=ARCHES, help="the target's processor")
    parser.add_argument("--glibc", metavar="X.Y", help="the target's glibc")


def _check_arguments(args: argparse.Namespace) -> None:
    """Also fills in what they imply."""
    if not args.format and re.search(r"pylock(\.[^.]+)?\.toml$", args.output or ""):
        args.format = "pylock"
    if args.offline and (args.format == "pylock" or args.hashes):
        raise InputError("hashes and pylock.toml need the index, so you cannot use them with --offline")
    if args.glibc and not re.fullmatch(r"2\.[0-9]{1,3}", args.glibc):
        raise InputError(f"--glibc is {args.glibc!r}, but must look like 2.35")
    paths = [word for word in args.requirements if os.path.exists(word) and _is_input_path(word)]
    args.files = args.files + paths
    args.requirements = [word for word in args.requirements if word not in paths]
    for path in args.files:
        _refuse_if_stdout(path)


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    output = "" if args.output in (None, "-") else args.output
    old = read_text(output) if os.path.isfile(output) else ""
    if old.strip() and not _is_same_kind(output, old, args):
        raise InputError("is not the kind of file that pin writes, so it was not replaced", output)
    config = options.load_settings(args, args.files)
    host = {
        key: Fact(value) for key, value in ((Key.HOST_ARCH, args.arch), (Key.HOST_GLIBC, args.glibc)) if value
    }
    config = config._replace(stated=config.stated.overlaid(Facts(values=host)))
    pins = run_pin(
        args.requirements, args.files, config, python=args.python, offline=args.offline, upgrade=args.upgrade
    )
    read = {each.path for each in pins.request.statements if not each.is_constraint}
    in_place = old and os.path.realpath(output) in map(os.path.realpath, read)
    changes = _edit(pins, args, output) if in_place else _write(pins, args, output, old)
    sys.stderr.write(changes + render_warnings(pins))
    return 0


def _is_input_path(word: str) -> bool:
    """A folder may have the name of a package, so it counts only when it is written as a path."""
    return word in (".", "..") or "/" in word if os.path.isdir(word) else classify_name(word) is not None


def _edit(pins: Pins, args: argparse.Namespace, path: str) -> str:
    """Edits an input file in place, and returns the diff."""
    from envdoctor.commands.pin.edit import PinEditor
    from envdoctor.editing.files import write_files

    if args.format == "constraints":
        pins = pins._replace(wheels={}, build_after=())
    files = PinEditor(path, pins, _fetch_hashes(pins, args)).apply(list(render_header(pins)))
    write_files({name: file.encode() for name, file in files.items()})
    diffs = {
        name: render_diff(file.original, file.text, {**pins.moved, **pins.why})
        for name, file in sorted(files.items())
    }
    is_alone = len(files) == 1 and os.path.samefile(path, *files)
    diff = "".join(diff if is_alone else _add_heading(name, diff) for name, diff in diffs.items())
    return diff or "no pin changed\n"


def _write(pins: Pins, args: argparse.Namespace, path: str, old: str) -> str:
    """Writes a new file, and returns the diffs against the input and against the file's `old` text."""
    if args.format == "json":
        from envdoctor.report.json_format import render_json

        extra: dict[str, object] = {
            "pins": pins.versions,
            "why": pins.why,
            "requirements": render_requirements(pins),
        }
        extra |= {"moved": pins.moved, "fixed": [each.rule for each in pins.fixed], "cautions": pins.cautions}
        text, old = render_json(pins.report, extra), ""
    elif args.format == "pylock":
        from envdoctor.commands.pin.hashes import build_pylock

        text = "".join(f"{line}\n" for line in render_header(pins)) + build_pylock(pins)
    else:
        hashes = _fetch_hashes(pins, args)
        text = render_requirements(pins, constraints=args.format == "constraints", hashes=hashes, output=path)
    write_output(text, path or None)
    changes = render_changes(pins)
    if old and not _is_input(path, args):
        if args.format == "pylock":
            old, text = ("\n".join(map("==".join, re.findall(_LOCKED, lock))) for lock in (old, text))
        changes += _add_heading(path, render_diff(old, text, pins.why))
    return changes + render_omissions(pins, versions_only=args.format in ("constraints", "pylock"))


def _add_heading(path: str, diff: str) -> str:
    return diff and f"In {printable(path)}:\n{diff}"


def _fetch_hashes(pins: Pins, args: argparse.Namespace) -> dict[str, list[str]]:
    hashed = [statement.path for statement in pins.request.statements if statement.hashes]
    if hashed and args.offline:
        raise InputError("it has hashes, which --offline cannot update", hashed[0])
    if not (hashed or args.hashes):
        return {}
    from envdoctor.commands.pin.hashes import fetch_hashes

    return fetch_hashes(pins)


def _is_input(path: str, args: argparse.Namespace) -> bool:
    return any(os.path.isfile(each) and os.path.samefile(each, path) for each in args.files)


def _is_same_kind(path: str, text: str, args: argparse.Namespace) -> bool:
    """Whether an existing file holds what `pin` would write. The name that counts is a link's target."""
    if args.format == "json":
        return text.lstrip().startswith("{") and '"pins"' in text and not _is_input(path, args)
    if args.format == "pylock":
        return bool(re.search(r"(?m)^lock-version *=", text))
    if args.format == "constraints" and _is_input(path, args) and not is_constraints_file(path):
        return False
    kind = classify_name(os.path.realpath(path))
    statements = read_statements(path) if kind in ("requirements", "text", None) else []
    if not all(statement.is_valid for statement in statements):
        # A damaged file of pins, as after a merge, may be written again.
        has_pins = re.search(r"(?m)^[\w.-]+==\d", text) is not None
        return kind == "requirements" and (has_pins or _is_input(path, args))
    requirements = [statement.requirement for statement in statements if statement.requirement]
    if kind == "requirements" or (statements and _is_input(path, args)):
        return True
    # One word on a line is a valid requirement too, so a file of notes can look like this.
    return text.startswith("# Pinned by envdoctor") or any(one.specifier for one in requirements)


def _refuse_if_stdout(path: str) -> None:
    try:
        same = os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):  # stdout is no real file
        return
    if same:
        raise InputError(
            "is both the input and the output, and `>` empties it before envdoctor starts."
            f" Restore it, then run `envdoctor pin -r {path} -o {path}`",
            path,
        )
