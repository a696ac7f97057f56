"""Everything the harvest asks of the package index, through pip and uv and so with their settings."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import tomli
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from envdoctor.errors import EnvdoctorError

# In order of preference, for releases with one wheel per Python.
PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9", "3.8")

_UV = find_uv_bin()  # once, as it is not thread-safe
_LINK = re.compile(
    r"(?:Found link|Skipping link:(?P<why>.*?)) (?P<url>https?://\S+/(?P<file>[^/\s#]+))\S* \(from \S+\)"
    r"(?: \(requires-python:(?P<python>[^)]*)\))?"
)


class HarvestError(EnvdoctorError):
    exit_status = 1


class File(NamedTuple):
    """A wheel, or with no tags an sdist."""

    name: str
    version: Version
    url: str
    tags: frozenset[Tag]
    python: str
    yanked: bool


class Choice(NamedTuple):
    """The file that stands for a release, and a Python that can install it."""

    file: File
    python: str


def list_files(name: str) -> list[File]:
    """All files of a package. Only pip's debug log names the yanked ones and those for other platforms."""
    done = _pip("index", "versions", "--pre", "-vv", name, check=False)
    files: dict[str, File] = {}
    for link in _LINK.finditer(done.stdout):
        filename, tags = unquote(link["file"]), frozenset[Tag]()
        try:
            if filename.endswith(".whl"):
                owner, version, _, tags = parse_wheel_filename(filename)
            else:
                owner, version = parse_sdist_filename(filename)
        except ValueError:  # eggs, installers and versions from before PEP 440
            continue
        if owner != canonicalize_name(name):  # dpath-1.2-70.tar.gz is not release 70
            continue
        yanked = "yanked" in (link["why"] or "")
        files.setdefault(filename, File(name, version, link["url"], tags, link["python"] or "", yanked))
    if not files:
        raise HarvestError(f"pip found no files of {name}: {done.stderr.strip()}")
    return list(files.values())


def current_on(name: str, date: str) -> Version | None:
    """The release that an installer would have picked on that date, if there was one."""
    locked = _lock([name], "3.10", "--exclude-newer", f"{date}T00:00:00Z")
    return Version(locked[0]["version"]) if locked else None


def has_files(requirements: Sequence[str], python: str) -> bool:
    """Whether each can be had for Linux x86-64. Their own requirements are not looked at."""
    return bool(_lock(requirements, python))


def upload_dates(files: Sequence[File], python: str) -> dict[str, str]:
    """By package, so `files` holds at most one of each."""
    locked = _lock([f"{file.name}==={file.version}" for file in files], python)
    if not locked:
        raise HarvestError("uv cannot use a file that pip lists")
    return {
        package["name"]: min(
            file["upload-time"].date().isoformat()
            for file in [*package.get("wheels", []), package.get("sdist")]
            if file
        )
        for package in locked
    }


def wheel_metadata(files: Sequence[File], python: str) -> dict[str, Mapping[str, Any]]:
    """By package, read with range requests and so without downloading the wheels."""
    done = _pip(
        *("install", "--dry-run", "--ignore-installed", "--use-feature=fast-deps", "--quiet", "--report=-"),
        *_exactly(files, python),
    )
    by_url = {item["download_info"]["url"]: item["metadata"] for item in json.loads(done.stdout)["install"]}
    return {file.name: by_url[file.url] for file in files}


def download_wheels(files: Sequence[File], python: str, folder: Path) -> dict[str, Path]:
    _pip("download", "--quiet", "--dest", str(folder), *_exactly(files, python))
    return {file.name: folder / unquote(file.url.rpartition("/")[2]) for file in files}


def unpack_sdist(file: File, folder: Path) -> Path:
    """The unpacked tree. uv is asked to build it where no build backend is installed, so nothing is built."""
    empty, cache = str(folder / "empty"), folder / "cache"
    _checked(_run(_UV, "venv", "--quiet", "--python", sys.executable, empty))
    done = _run(
        *(_UV, "pip", "install", "--no-deps", "--no-build-isolation", "--python", empty),
        *("--cache-dir", str(cache), f"{file.name} @ {file.url}"),
    )
    found = min(cache.rglob("PKG-INFO"), key=lambda path: len(path.parts), default=None)
    if found is None:
        raise HarvestError(done.stderr.strip())
    return found.parent


def _exactly(files: Iterable[File], python: str) -> list[str]:
    platforms = sorted({f"--platform={tag.platform}" for file in files for tag in file.tags})
    options = ["--no-deps", "--no-cache-dir", "--ignore-requires-python", f"--python-version={python}"]
    return [*options, *platforms, *(file.url for file in files)]


def _lock(requirements: Sequence[str], python: str, *options: str) -> list[dict[str, Any]]:
    """Empty if the index answers that they cannot be had. An index that does not answer is an error."""
    done = _run(
        *(_UV, "pip", "compile", "-", "--no-deps", "--format=pylock.toml", "--python", sys.executable),
        *("--python-version", python, "--python-platform=x86_64-manylinux_2_40", *options),
        stdin="\n".join(requirements),
    )
    return [] if "No solution found" in done.stderr else tomli.loads(_checked(done).stdout)["packages"]


def _pip(*arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    done = _run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)
    return _checked(done) if check else done


def _run(*command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", errors="replace")


def _checked(done: subprocess.CompletedProcess[str]) -> subprocess.CompletedProcess[str]:
    if done.returncode:
        raise HarvestError(done.stderr.strip()[-600:])
    return done
