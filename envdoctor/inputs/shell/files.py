"""Finds and reads the files that a script names. A path may lead into the repository, a clone, or neither."""

from __future__ import annotations

import copy
import functools
import os
import posixpath
import re
from collections.abc import Callable

from envdoctor.errors import InputError
from envdoctor.inputs.discovery.folders import list_enclosing_folders
from envdoctor.inputs.shell.state import SOME_TEXT, SOME_WORDS, Word, is_known
from envdoctor.inputs.text import read_text, reread_text
from envdoctor.model.code import CodeLaunch
from envdoctor.model.facts import Unchecked

MAX_BYTES = 2 * 2**20
_AUTHORS_PATH = r"/(home|root|mnt|data\w*|path|scratch|workspace|Users)/(?!.*site-packages/).*\.py"
_MAX_LEVELS_UP = 8
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")


class ScriptFiles:
    def __init__(self, path: str) -> None:
        self.path = path
        self.cwd = self._previous = "."
        self.in_image = False  # an absolute path then says nothing about this machine
        self.copies: list[tuple[str, str]] = []  # a path in the image, and its source in the build context
        self.clones: dict[str, str] = {}  # a folder, and the URL that it was cloned from
        self.edited: set[str] = set()
        self.texts: dict[str, str] = {}  # of every file that was read
        self.unchecked: list[Unchecked] = []
        self.launches: list[CodeLaunch] = []

    def fork(self) -> ScriptFiles:
        """A copy with its own view of the folders. What it reads is still recorded here."""
        twin = copy.copy(self)
        twin.copies, twin.clones, twin.edited = list(self.copies), dict(self.clones), set(self.edited)
        return twin

    def read(self, path: str | None) -> str | None:
        if path is not None and path not in self.texts:
            try:
                self.texts[path] = read_text(path, MAX_BYTES)
            except InputError as error:
                self.unchecked.append(Unchecked(path, str(error)))
        return self.texts.get(path or "")

    def read_named(self, name: str) -> tuple[str, str] | None:
        """The path and text of a job's file. Only the start of its name may be unknown, as in "$ROOT/a.yaml"."""
        path = self.search(name) if is_known(_strip_root(name)) else None
        return (path, text) if path and (text := self.read(path)) is not None else None

    def resolve(self, path: str) -> str:
        # A path that starts from a variable is taken to start from the script's own repository.
        *unknown, known = re.split(f"[{SOME_TEXT}{SOME_WORDS}][^/]*/*", path)
        start = "." if unknown and not self.cwd.startswith("/") else self.cwd
        return posixpath.normpath(posixpath.join(start, known))

    def change_folder(self, path: str) -> None:
        self.cwd, self._previous = self._previous if path == "-" else self.resolve(path), self.cwd

    def clone(self, url: Word, folder: Word | None = None) -> None:
        source = url.shown.rstrip("/")
        name = folder.text if folder else source.rpartition("/")[2].removesuffix(".git")
        self.clones[self.resolve(name)] = f"git+{source}"

    def check_out(self, ref: str, folder: str) -> None:
        if url := self.clones.get(folder):
            start, slash, name = url.rpartition("/")
            self.clones[folder] = f"{start}{slash}{name.partition('@')[0]}@{ref.replace('/', '-')}"

    def clone_of(self, path: str) -> str | None:
        """The URL of what is at this path, if it lies in a clone."""
        full = self.resolve(path)
        for folder, url in sorted(self.clones.items(), reverse=True):  # the innermost first
            if (inside := _below(full, folder)) is not None:
                return f"{url}#subdirectory={inside}" if inside else url
        return None

    def find(self, path: str, exists: Callable[[str], object] = os.path.isfile) -> str | None:
        """The repository's file or folder. Scripts run from their own folder or from one above it."""
        full = self.resolve(path)
        if full in self.edited or self.clone_of(path):
            return None
        sources = [
            posixpath.join(source, inside)
            for target, source in reversed(self.copies)
            if (inside := _below(full, target)) is not None
        ]
        for source in sources if posixpath.isabs(full) else [full]:
            for folder in list_enclosing_folders(os.path.dirname(self.path)):
                if exists(candidate := os.path.normpath(os.path.join(folder, source))):
                    return candidate
        return None

    def find_submodule(self, path: str) -> str | None:
        """The URL of the submodule at this path, whose files a plain clone lacks."""
        entry = rf"(?m)^\s*path *= *{re.escape(self.resolve(path))}\n\s*url *= *(https://\S+)"
        folders = list_enclosing_folders(os.path.dirname(self.path))
        found = re.search(entry, "".join(reread_text(os.path.join(each, ".gitmodules")) for each in folders))
        return found[1] if found else None

    def is_lost(self, path: str) -> bool:
        """Whether a file that was not found is sure to be missing when the command runs."""
        return False

    def search(self, name: str) -> str | None:
        """As `find`, but also tries every folder that the script may be started from, whatever its `cd` did."""
        if self.clone_of(name) or self.resolve(name) in self.edited:
            return None
        rooted = _strip_root(name)
        folders = [] if self.in_image and os.path.isabs(rooted) else self._start_folders
        paths = (os.path.normpath(os.path.join(folder, rooted)) for folder in folders)
        return self.find(name) or next(filter(os.path.isfile, paths), None) or self._search_moved(name)

    def _search_moved(self, name: str) -> str | None:
        """A program at the place where its author keeps the repository."""
        if self.in_image or not re.fullmatch(_AUTHORS_PATH, name):
            return None
        parts = name.split("/")
        paths = (os.path.join(self._start_folders[-1], *parts[at:]) for at in range(2, len(parts)))
        return next(filter(os.path.isfile, map(os.path.normpath, paths)), None)

    @functools.cached_property
    def _start_folders(self) -> list[str]:
        """Up to the project's root or, outside a project, up to the working directory."""
        folders = [os.path.dirname(self.path)]
        while len(folders) <= _MAX_LEVELS_UP:
            if any(os.path.exists(os.path.join(folders[-1], mark)) for mark in _PROJECT_MARKS):
                return folders
            folders.append(os.path.normpath(os.path.join(folders[-1], os.pardir)))
        here = os.path.join(os.getcwd(), "")
        return [folders[0], *(f for f in folders[1:] if f"{os.path.abspath(f)}/".startswith(here))]


def _strip_root(name: str) -> str:
    return re.sub(f"^[{SOME_TEXT}{SOME_WORDS}]/", "", name)


def _below(path: str, folder: str) -> str | None:
    inside = f"{path}/".removeprefix(folder.rstrip("/") + "/")
    return None if inside == f"{path}/" else inside.rstrip("/")
