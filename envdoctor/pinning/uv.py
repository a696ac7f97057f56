"""Runs `uv pip compile`."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence

from uv import find_uv_bin

from envdoctor.errors import EnvdoctorError
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.versions import series
from envdoctor.pinning.indexes import uv_variables

_GLIBC_MINORS = (17, 28, *range(31, 41))  # the ones that uv can target
_QUICK_FAILURE = {"UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "5", "UV_HTTP_TIMEOUT": "20"}
_INDEXES_DIFFER = r"no wheels with a matching|no publish time|not found in the|there (is|are) no versions? of"
_TOO_NEW = r"`([\w.-]+)` was filtered by `exclude-newer`.* published at"
_MESSAGE_LINES = 12
_REQUEST = "request.in"
# Only uv's log tells what its cache lacked. Tests hold these words to the installed uv.
_LOGGED = "uv_client=debug,uv_resolver::resolver=debug"
_LOG_IS_ON = "Using request connect timeout"
_CACHE_MISS = "DEBUG Sending "
_NO_VERSION = r"No compatible version found for: ([\w.-]+)"

Files = Mapping[str, Sequence[str]]  # the lines of the file that each flag names


class UvConflictError(Exception):
    """uv found no solution."""

    def __init__(self, message: str = "", too_new: Collection[str] = ()) -> None:
        super().__init__(message)
        self.too_new = too_new  # the packages that it would have found but for the date


class Uv:
    def __init__(
        self, platform: Platform, options: Sequence[tuple[str, str]], own_names: Collection[str]
    ) -> None:
        """`own_names` are the packages that may be private, and so belong to an extra index."""
        minor = max(
            (known for known in _GLIBC_MINORS if known <= series(platform.glibc or "")[1]), default=17
        )
        environ = {**_QUICK_FAILURE, **os.environ, **uv_variables(options, os.environ)}
        no_index = environ.pop("UV_NO_INDEX", "")
        self._environs = [environ]
        if "UV_INDEX_STRATEGY" in environ and (extra := environ.get("UV_EXTRA_INDEX_URL", "").split()):
            # pip pools a release's files from all indexes. uv stops at the first that has any, even if they
            # are undated or for another Python, so the main index alone is tried too.
            main_only = {name: value for name, value in environ.items() if name != "UV_EXTRA_INDEX_URL"}
            folders = [url.removeprefix("file://") for url in extra]
            mere_copies = all(map(os.path.isdir, folders)) and not any(
                os.path.exists(os.path.join(folder, name)) for folder in folders for name in own_names
            )
            self._environs = [main_only, environ] if mere_copies else [environ, main_only]
        self._command = [
            *(find_uv_bin(), "pip", "compile"),
            *("--quiet", "--no-header", "--no-annotate", "--color=never"),
            *(f"--python={sys.executable}", "--no-python-downloads", f"--python-version={platform.python}"),
            f"--python-platform={platform.arch}-manylinux_2_{minor}",
            *(["--no-index"] if no_index else []),
        ]
        self._refreshed: set[str] = set()  # the packages whose pages came from the index in this run

    def resolve(self, requirements: Sequence[str], flags: Sequence[str], files: Files) -> dict[str, str]:
        """What `compile` would pin, with fewer requests where uv's cache is warm. Raises UvConflictError.

        Online, uv learns of each layer of dependencies only after fetching the one above. A draft from its cache
        names them all, so their pages can be refreshed at once. A published file's metadata never changes.
        """
        while draft := self._from_cache(requirements, flags, files):
            stale = [f"{name}==={version}" for name, version in draft.items() if name not in self._refreshed]
            if not stale:
                return draft
            try:
                self.compile(stale, [*flags, "--no-deps"])
            except UvConflictError:
                break
            self._refreshed.update(draft)
        found = pins_in(self.compile(requirements, flags, files))
        self._refreshed.update(found)
        return found

    def _from_cache(self, requirements: Sequence[str], flags: Sequence[str], files: Files) -> dict[str, str]:
        """Empty unless the cache held all that uv looked for, as it would quietly take older releases instead."""
        with (
            self._prepared([*flags, "--offline"], {**files, _REQUEST: requirements}) as (command, output),
            subprocess.Popen(
                command,
                env={**self._environs[0], "RUST_LOG": _LOGGED},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            log = []
            for line in process.stderr or ():
                if _CACHE_MISS in line:
                    process.kill()
                    return {}
                log.append(line)
            if process.wait():
                return {}
            found, text = pins_in(_text_of(output)), "".join(log)
        # A stale page may be why a package was given up, and only those of the draft get refreshed.
        given_up = set(re.findall(_NO_VERSION, text)) - {"Python", *found}
        return found if _LOG_IS_ON in text and not given_up else {}

    @contextlib.contextmanager
    def _prepared(self, flags: Sequence[str], files: Files) -> Iterator[tuple[list[str], str]]:
        """The command, and the path of its output."""
        with tempfile.TemporaryDirectory(prefix="envdoctor-") as folder:
            command = [*self._command, *flags]
            output = os.path.join(folder, "pylock.toml" if "--format=pylock.toml" in flags else "output-file")
            for flag, lines in files.items():
                path = os.path.join(folder, flag)
                with open(path, "w", encoding="utf-8") as file:
                    file.write("".join(f"{line}\n" for line in lines))
                command += [] if path == output else [path if flag == _REQUEST else f"--{flag}={path}"]
            yield [*command, f"--output-file={output}"], output

    def compile(
        self, requirements: Sequence[str], flags: Sequence[str] = (), files: Mapping[str, Sequence[str]] = {}
    ) -> str:
        """Raises UvConflictError."""
        with self._prepared([*flags, "-"], files) as (command, output):
            done = _run(command, requirements, self._environs[0])
            if (
                done.returncode
                and self._environs[1:]
                and re.search(_INDEXES_DIFFER, " ".join(done.stderr.split()))
            ):
                if (other := _run(command, requirements, self._environs[1])).returncode == 0:
                    done, self._environs = other, self._environs[::-1]
            if done.returncode == 0:
                return _text_of(output)
        message = "\n".join(f"  {line.strip()}" for line in done.stderr.strip().splitlines()[:_MESSAGE_LINES])
        if re.search(
            r"Failed to fetch|error sending request|could not be queried|network was disabled", done.stderr
        ):
            raise EnvdoctorError(
                f"cannot reach the package index. `--offline` pins the matrix's packages without it.\n{message}"
            )
        raise UvConflictError(message, re.findall(_TOO_NEW, done.stderr))


def _run(
    command: list[str], lines: Sequence[str], environ: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    text = "\n".join(lines)
    return subprocess.run(
        command, input=text, env=environ, capture_output=True, encoding="utf-8", errors="replace"
    )


def _text_of(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()


def pins_in(compiled: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==(\S+)", compiled, re.MULTILINE))
