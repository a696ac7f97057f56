"""Prints a command's last answer again while all that it rested on is unchanged.

It runs before the arguments are parsed: loading argparse, re and typing would take as long as starting Python.
"""

from __future__ import annotations

import marshal
import os
import sys

from envdoctor.cache import Entry, digest, tree_stamp
from envdoctor.probes.libc import glibc_version

# What chooses the Python and the cards. A test fails if `pin --offline` comes to read another.
VARIABLES = (
    *("PATH", "HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"),
)
_BYTES_COMPARED = 1 << 16  # as some cluster file systems keep times to the second


class Grounds:
    """The files, present or not, and the whole folders that an answer rests on, as they are now."""

    def __init__(self, files: list[str], folders: list[str]) -> None:
        self.files, self.folders = files, folders
        try:
            self.state: bytes | None = digest(([*map(_file_state, files)], [*map(tree_stamp, folders)]))
        except OSError:
            self.state = None


def _file_state(path: str) -> object:
    if not os.path.isfile(path):
        return os.path.exists(path)
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        is_output = os.path.samestat(status, os.fstat(1))
        # A file in /proc has no size, and times that mean nothing.
        stamp = status.st_size and (status.st_ino, status.st_size, status.st_ctime_ns)
        return stamp, is_output, file.read(_BYTES_COMPARED)


def may_replay(arguments: list[str]) -> bool:
    return sys.platform == "linux" and arguments[:1] == ["pin"] and "--offline" in arguments


def _entry(arguments: list[str]) -> Entry:
    machine = os.uname().machine, glibc_version()
    return Entry(arguments, (os.getcwd(), [*map(os.environ.get, VARIABLES)], machine))


def replay(arguments: list[str]) -> bool:
    """Whether it had an answer to print."""
    if not (may_replay(arguments) and (stored := _entry(arguments).read())):
        return False
    files, folders, state, out, err = marshal.loads(stored)
    if Grounds(files, folders).state != state:
        return False
    sys.stdout.write(out)
    sys.stderr.write(err)
    return True


def record(arguments: list[str], grounds: Grounds, out: str, err: str) -> None:
    if grounds.state:
        _entry(arguments).write(marshal.dumps((grounds.files, grounds.folders, grounds.state, out, err)))
