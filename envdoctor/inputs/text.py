"""The text of users' files."""

from __future__ import annotations

import io
import json
import os
import sys
from typing import BinaryIO

from envdoctor.errors import InputError

STDIN = "-"
MAX_BYTES = 32 * 2**20

_last_stdin = [b""]


def shown_path(path: str) -> str:
    return "<stdin>" if path == STDIN else path


def open_stdin() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("standard input is closed")
    return sys.stdin.buffer


def read_text(path: str, max_bytes: int = MAX_BYTES) -> str:
    """The file's text ("-" is standard input), with every line ending as a newline."""
    try:
        if path == STDIN:
            data = _last_stdin[0] = open_stdin().read(max_bytes + 1)
        else:
            with open(path, "rb") as file:
                # Asking for the limit would allocate all of it. A pipe has no size.
                data = file.read(min(os.fstat(file.fileno()).st_size or max_bytes, max_bytes) + 1)
    except (OSError, ValueError) as error:
        raise InputError(getattr(error, "strerror", None) or str(error), shown_path(path)) from None
    if len(data) > max_bytes:
        raise InputError(f"larger than the limit of {max_bytes // 2**20} MiB", shown_path(path))
    return decode(data)


def reread_text(shown: str) -> str:
    """The text of an input that was read before, standard input included. Empty if it cannot be read."""
    if shown == shown_path(STDIN):
        return decode(_last_stdin[0])
    try:
        return read_text(shown) if os.path.isfile(shown) else ""
    except InputError:
        return ""


def decode(data: bytes) -> str:
    # json's detector knows the same byte order marks as pip.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
