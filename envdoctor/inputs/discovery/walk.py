"""Finds the inputs in a repository, leaving out untracked files that git ignores."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.discovery.gitignore import (
    Patterns,
    TrackedFiles,
    is_ignored,
    read_ignore_file,
    read_parent_ignores,
)
from envdoctor.inputs.kinds import (
    PACKAGE_LISTS,
    classify_content,
    classify_name,
    is_conda_environment,
    is_unit_test,
    may_install,
)
from envdoctor.inputs.launch import is_manifest, may_launch
from envdoctor.inputs.settings import SETTINGS_FILES, FindSettings, ReadSettings
from envdoctor.inputs.snapshot import is_snapshot
from envdoctor.inputs.text import MAX_BYTES, decode

_SKIPPED_FOLDERS = frozenset(
    {
        *(".git", ".hg", "__pycache__", "node_modules", "site-packages", ".ipynb_checkpoints", "wandb"),
        "unsloth_compiled_cache",  # written again for the installed versions at each start
        *(".venv", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
    }
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_HEADER_BYTES = 256  # enough to recognise a snapshot or a `#!` line


class _Folder(NamedTuple):
    path: str
    excludes: list[Patterns]  # from envdoctor's settings
    ignores: list[Patterns]  # from git
    is_ignored: bool = False


def find_files(root: str, find_settings: FindSettings) -> Iterator[str | InputError]:
    """The files whose names suit an input, in a fixed order, and an error for each folder that cannot be listed."""
    root = os.path.normpath(root)
    tracked = TrackedFiles(root)
    pending = [_Folder(root, [], read_parent_ignores(root))]
    while pending:
        folder = pending.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(folder.path)}
        except OSError as error:
            yield InputError(error.strerror or "cannot be listed", folder.path)
            continue
        is_submodule = ".git" in entries and entries[".git"].is_file()
        if folder.path != root and (is_submodule or any(map(entries.get, _ENVIRONMENT_MARKS))):
            continue
        if folder.path == root or any(map(entries.get, SETTINGS_FILES)):
            folder = folder._replace(excludes=[*folder.excludes, read_excludes(find_settings(folder.path))])
        if ".gitignore" in entries:
            folder = folder._replace(ignores=read_ignore_file(folder.path, ".gitignore") + folder.ignores)
        children = list(_select_entries(folder, entries, tracked))
        yield from (child for child in children if isinstance(child, str))
        pending += (child for child in reversed(children) if isinstance(child, _Folder))


def _select_entries(
    folder: _Folder, entries: dict[str, os.DirEntry[str]], tracked: TrackedFiles
) -> Iterator[str | _Folder]:
    for name, entry in sorted(entries.items()):
        path = name if folder.path == "." else entry.path
        ending = "/" if entry.is_dir(follow_symlinks=False) else ""
        if name not in _SKIPPED_FOLDERS if ending else _suits_an_input(path):
            ignored = folder.is_ignored or is_ignored(path, ending, folder.excludes + folder.ignores)
            if not ignored or (not is_ignored(path, ending, folder.excludes) and tracked.holds(path, ending)):
                yield folder._replace(path=path, is_ignored=ignored) if ending else path


def read_excludes(settings: ReadSettings) -> Patterns:
    return Patterns(settings.folder, settings.exclude)


def _suits_an_input(path: str) -> bool:
    return classify_name(path) is not None or "." not in os.path.basename(path)


def _read_start(path: str, size: int) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(min(size, os.fstat(file.fileno()).st_size))
    except OSError:
        return None


def may_hold_facts(path: str) -> bool:
    """A quick test, so that most files need no parser."""
    kind = classify_name(path)
    if not (_suits_an_input(path) and os.path.isfile(path)):
        return False
    if kind in ("python", "script") and is_unit_test(path):
        return False  # Unit tests launch nothing, and some pass wrong settings on purpose.
    if kind in (*PACKAGE_LISTS, "dockerfile", "text"):
        return True
    data = _read_start(path, _HEADER_BYTES if kind in ("json", None) else MAX_BYTES + 1)
    if data is None or len(data) > MAX_BYTES:
        return kind in ("script", "makefile", "notebook")  # so that it is listed as unchecked
    text = decode(data)
    if kind == "python":
        return may_launch(text, "python")
    if kind == "guide":
        has_steps = may_install(text) and re.search(
            r"pip3? install|uv sync|conda |mamba |poetry |\.sh\b", text
        )
        return bool(has_steps) and not _is_model_card(path, text)
    if kind == "json":
        return is_snapshot(text)
    if kind is None:
        return classify_content(text) == "script"
    if kind == "yaml":
        return is_conda_environment(text) or may_launch(text, "recipe") or is_manifest(text)
    return may_install(text) or may_launch(text)


def _is_model_card(path: str, text: str) -> bool:
    """It came with a downloaded or saved model, and its steps are for someone else's use of that model."""
    folder = os.path.dirname(path)
    configs = (os.path.join(folder, name) for name in ("config.json", "adapter_config.json"))
    is_top = not folder or os.path.exists(os.path.join(folder, ".git"))
    return text.startswith("---") and not is_top and any(map(os.path.exists, configs))
