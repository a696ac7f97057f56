"""Runs a command, and turns each way of failing into a message and an exit status."""

from __future__ import annotations

import gc
import io
import os
import sys

from envdoctor.cli.parser import parse_arguments
from envdoctor.errors import EnvdoctorError


def main(argv: list[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if sys.stdout is None:
        _complain("standard output is closed")
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse_arguments(arguments)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except EnvdoctorError as error:
        from envdoctor.redaction import redact

        _complain(*redact(str(error)).split("\n"))
        return error.exit_status
    except BrokenPipeError:
        _silence_stdout()
        return 141
    except OSError as error:
        _complain(": ".join(map(str, filter(None, (error.filename, error.strerror or error)))))
        _silence_stdout()
        return 2
    except KeyboardInterrupt:
        return 130


def _complain(*lines: str) -> None:
    from envdoctor.report.escape import printable

    print("envdoctor:", "\n".join(map(printable, lines)), file=sys.stderr)


def _silence_stdout() -> None:
    """Python flushes it again as it exits, and would fail again."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def console() -> int:
    """`main` as a process of its own. Most commands end before their few cycles are worth collecting."""
    gc.set_threshold(0 if sys.argv[1:2] in (["check"], ["pin"]) else 200_000)
    status = main()
    gc.freeze()
    return status
