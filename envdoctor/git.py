"""Asks git which files it tracks, without letting the repository run anything."""

from __future__ import annotations

import os

# A repository's own config can name programs: a file monitor, hooks, and commands that fetch objects.
_COMMAND = ("git", "--literal-pathspecs", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
_NO_FETCHING = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
_TIMEOUT_SECONDS = 10


def list_tracked(folder: str, *names: str) -> list[str] | None:
    """The tracked files in `folder`, relative to it. `names` limits them to those files and subfolders.

    None means that git cannot tell: it is not installed, this is no repository, or git refuses to open it.
    """
    listed = _run(folder, "ls-files", "-z", "--", *names)
    return None if listed is None else listed.split("\0")[:-1]


def read_last_commit_date(folder: str, *patterns: str) -> str:
    """As "2025-05-10", or an empty string if git cannot tell. `patterns` limit it to changes of such files."""
    # Unlike `git log`, this never runs the program that checks signatures.
    listed = _run(folder, "--no-literal-pathspecs", "rev-list", "-1", "--format=%cs", "HEAD", "--", *patterns)
    return listed.split()[-1] if listed else ""


def _run(folder: str, *arguments: str) -> str | None:
    import subprocess

    # Inside a git hook, GIT_DIR and GIT_INDEX_FILE may point to another repository than this folder's.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    try:
        done = subprocess.run(
            [*_COMMAND, "-C", folder or ".", *arguments],
            env=environment | _NO_FETCHING,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
