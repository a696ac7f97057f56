"""Runs `uv pip compile`, in such a way that no code of the user's repository runs."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from envdoctor.commands.pin.indexes import read_index_settings
from envdoctor.errors import EnvdoctorError, InputError
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.versions import series
from envdoctor.redaction import redact

_GLIBC_MINORS = (17, 28, *range(31, 41))  # the ones that uv can target
_QUICK_FAILURE = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "5", "UV_HTTP_TIMEOUT": "20"}
_TIMEOUTS_PER_RUN = 6  # uv's own timeout starts again with each byte that arrives
_MESSAGE_LINES = 12
# uv would build a path or a source URL, so it is given only names and the URLs of wheels.
_SAFE_LINE = r"\w[\w.-]*(\[[\w,.-]*\])?([<>=!~][\w<>=!~.,*+ -]*| @ https?://[^\s?#]+\.whl([?#]\S*)?)?"
_INDEXES_DIFFER = r"no wheels with a matching|no publish time|not found in the|there (is|are) no versions? of"
_INDEX_FAILED = r"Failed to fetch|error sending request|could not be queried|network was disabled|40[13] [UF]"
_REQUEST_LOST = r"error sending request|Request failed after"
_BUILD_FAILED = r"Failed to (?:download and )?build `([\w.-]+)==([^`]+)`"
# These describe some other install, and would change the versions without our knowledge.
_FOREIGN_VARIABLES = r"UV_(OVERRIDE|CONSTRAINT|EXCLUDE(_NEWER\w*)?|RESOLUTION|PRERELEASE|TORCH_BACKEND)"
_TOO_NEW = r"`([\w.-]+)` was filtered by `exclude-newer`.* published at"


class UvConflictError(Exception):
    """uv found no solution."""

    def __init__(self, message: str = "", output: str = "") -> None:
        super().__init__(message)
        self._output = " ".join(output.split())
        self.names = set(re.findall(r"[\w.-]*\w", self._output))
        self.too_new = re.findall(
            _TOO_NEW, output
        )  # the packages that have releases only after the cutoff date
        self.required = set(re.findall(r"you require ([\w.-]*\w)", self._output))

    def count_ranges(self, name: str) -> int:
        """How often uv says that something depends on the package."""
        return len(re.findall(rf"depends? on {re.escape(name)}(?![\w-])", self._output))


class UvBuildError(Exception):
    """A source release failed to build while uv was reading its dependencies."""

    def __init__(self, message: str, name: str, version: str) -> None:
        super().__init__(message)
        self.name, self.version = name, version


class Offer(NamedTuple):
    """A release that the target can install."""

    version: str
    date: str  # of its newest file; empty if the index gives none
    has_wheel: bool
    is_compiled: bool  # it has a wheel that is made for one platform


class Uv:
    """It remembers what the index has answered, because one request may be locked several times."""

    def __init__(
        self,
        platform: Platform,
        options: Sequence[tuple[str, str]],
        own_names: Collection[str],
        project: str = "",
    ) -> None:
        """`own_names` are the packages that may be private, and so belong to an extra index."""
        minor = max(
            (known for known in _GLIBC_MINORS if known <= series(platform.glibc or "")[1]), default=17
        )
        self._settings = settings = read_index_settings(options, os.environ, project)
        own = {
            name: value for name, value in os.environ.items() if not re.fullmatch(_FOREIGN_VARIABLES, name)
        }
        environ = {**_QUICK_FAILURE, **own, **settings.variables}
        self._environs, self._has_answered = [environ], False
        self._conflicts: dict[object, dict[frozenset[str], UvConflictError]] = {}
        self.offers: dict[tuple[str, Sequence[str]], Offer | None] = {}  # by requirement and flags
        if "UV_INDEX_STRATEGY" in environ and (extra := environ.get("UV_EXTRA_INDEX_URL", "").split()):
            # pip pools a release's files from all indexes. uv stops at the first that has any, even if they
            # are undated or for another Python, so the main index alone is tried too.
            main_only = {name: value for name, value in environ.items() if name != "UV_EXTRA_INDEX_URL"}
            folders = [url.removeprefix("file://") for url in extra]
            only_copies = all(map(os.path.isdir, folders)) and not any(
                os.path.exists(os.path.join(folder, name)) for folder in folders for name in own_names
            )
            self._environs = [main_only, environ] if only_copies else [environ, main_only]
        self._command = [
            *(find_uv_bin(), "pip", "compile"),
            *("--quiet", "--no-header", "--no-annotate", "--color=never"),
            *(f"--python={sys.executable}", "--no-python-downloads", f"--python-version={platform.python}"),
            f"--python-platform={platform.arch}-manylinux_2_{minor}",
            *settings.flags,
        ]

    def resolve(
        self, requirements: Sequence[str], flags: Sequence[str], files: Mapping[str, Sequence[str]]
    ) -> dict[str, str]:
        """The version of each package. Raises UvConflictError."""
        # More requirements or other preferences never end a conflict, so uv need not find it again.
        limits = tuple(flags), *(tuple(lines) for flag, lines in files.items() if flag != "output-file")
        known = self._conflicts.setdefault(limits, {})
        for earlier, conflict in known.items():
            if earlier.issubset(requirements):
                raise conflict
        try:
            return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", self.compile(requirements, flags, files)))
        except UvConflictError as conflict:
            known[frozenset(requirements)] = conflict
            raise

    def compile(
        self, requirements: Sequence[str], flags: Sequence[str] = (), files: Mapping[str, Sequence[str]] = {}
    ) -> str:
        """uv's output. `files` has the lines of the file that each flag names. Raises UvConflictError."""
        if local := self._settings.local_packages:
            # A build runs the packages that it needs, so an empty range keeps the repository's out of it.
            files = {**files, "build-constraints": [f"{name}<0,>1" for name in local]}
        with tempfile.TemporaryDirectory(prefix="envdoctor-") as folder:
            # With --project, uv reads this file in place of the current folder's settings.
            Path(folder, "uv.toml").write_text(self._settings.config, encoding="utf-8")
            output = os.path.join(folder, "pylock.toml" if "--format=pylock.toml" in flags else "output-file")
            command = [*self._command, f"--project={folder}", _write(folder, "request.in", requirements)]
            for flag, lines in files.items():
                if (path := _write(folder, flag, lines)) != output:
                    command.append(f"--{flag}={path}")
            command += [*flags, f"--output-file={output}"]
            error = self._run_patiently(command, self._environs[0])
            can_retry = self._environs[1:] and re.search(_INDEXES_DIFFER, " ".join((error or "").split()))
            if can_retry and _run(command, self._environs[1]) is None:
                error, self._environs = None, self._environs[::-1]
            if error is None:
                return Path(output).read_text(encoding="utf-8")
        message = _shorten(error)
        if re.search(_INDEX_FAILED, " ".join(error.split())):  # a 403 has the exit status of a conflict
            raise _make_index_error(message)
        if (failed := re.search(_BUILD_FAILED, error)) and failed[1] not in local:
            raise UvBuildError(message, *failed.groups())
        if any(name in error for name in local):
            message += "\n  `pin` builds no package from a local folder or index. Put a wheel of it there."
        raise UvConflictError(message, error)

    def _run_patiently(self, command: list[str], environ: Mapping[str, str]) -> str | None:
        """An index that has answered is there, so one lost request does not end a long series of runs."""
        try:
            error = _run(command, environ)
        except EnvdoctorError as failure:
            if not (self._has_answered and re.search(_REQUEST_LOST, str(failure))):
                raise
            return _run(command, environ)
        if self._has_answered and re.search(_REQUEST_LOST, error or ""):
            return _run(command, environ)
        self._has_answered = True
        return error


def _make_index_error(cause: str) -> EnvdoctorError:
    advice = "`--offline` pins the matrix's packages without it."
    return EnvdoctorError(f"cannot use the package index. {advice}\n{cause}")


def _write(folder: str, name: str, lines: Sequence[str]) -> str:
    for line in filter(None, lines):
        if not re.fullmatch(_SAFE_LINE, line):
            raise InputError(f"{redact(line)[:80]!r} is not a package name with a version")
    path = Path(folder, name)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def _run(command: list[str], environ: Mapping[str, str]) -> str | None:
    """uv's message if it finds no solution. Raises EnvdoctorError for any other failure."""
    timeout = environ["UV_HTTP_TIMEOUT"]
    seconds = _TIMEOUTS_PER_RUN * int(timeout if timeout.isdecimal() else _QUICK_FAILURE["UV_HTTP_TIMEOUT"])
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, env=environ, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        cause = (
            f"  uv did not finish in {seconds} seconds. To wait longer, set UV_HTTP_TIMEOUT above {timeout}."
        )
        raise _make_index_error(cause) from None
    error = done.stderr.decode(errors="replace").strip()
    if done.returncode not in (0, 1) and not re.search(_BUILD_FAILED, error):
        raise _make_index_error(_shorten(error))
    return error if done.returncode else None


def _shorten(error: str) -> str:
    return "\n".join(f"  {redact(line.strip())}" for line in error.splitlines()[:_MESSAGE_LINES])
