"""The user's Python files and the imports between them, found without parsing."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from envdoctor.analysis.api.outline import parse
from envdoctor.analysis.api.syntax import resolve_relative
from envdoctor.errors import InputError
from envdoctor.inputs.discovery.folders import list_enclosing_folders
from envdoctor.inputs.kinds import is_unit_test
from envdoctor.inputs.text import read_text
from envdoctor.knowledge.api_index import list_indexed_packages, list_rewritten_packages

MAX_CODE_BYTES = 2 * 2**20
_IMPORT = re.compile(r"[ \t]*(?:from +(\.*)([\w.]*) +)?import\b *(\([^)]*\)|(?:[^\n#;\\]|\\\n)*)")
_ALIAS = re.compile(r"#.*|([\w.]+|\*)(?:[\s\\]+as[\s\\]+(\w+))?")
_TRAINS = re.compile(
    r"\.train\((?!\)\.|True|mode)|Trainer\(|\.backward\(|(sft|rlhf|pretrain)_main\(|run_\w*(training|finetune)\("
)
_MODAL_IMAGE = re.compile(r"Image\.(debian_slim|from_|micromamba)")
_FITS_NETWORK = r"(?i)torch|lightning|keras|tensorflow|transformers|trainer"
_RUNS = re.compile(
    r"\n(?:if __name__|for |with |(?:\w[\w, ]*= *)?(?!class |def )\w.*(?:\.train|\.fit|main)\()"
)
_TRAINING_NAME = re.compile(r"(run_)?(train(_\w+)?|finetune|fine_tune|pretrain|sft|dpo|grpo|ppo)\.py")


class ImportLine(NamedTuple):
    """One imported name."""

    module: str  # absolute
    name: str  # empty in `import module`
    alias: str  # the name that it binds
    offset: int
    is_nested: bool
    is_relative: bool


class PythonFile:
    def __init__(self, path: str, root: str, module: str) -> None:
        self.path = path
        self.folder = os.path.dirname(path)
        self.root = root  # the folder from which it is imported as `module`
        self.module = module
        self.is_package = os.path.basename(path) == "__init__.py"
        self.error: InputError | None = None

    @functools.cached_property
    def text(self) -> str:
        try:
            if not self.path.endswith(".ipynb"):
                return read_text(self.path, MAX_CODE_BYTES)
            from envdoctor.inputs.installs.notebook import extract_python

            return extract_python(read_text(self.path), self.path, lambda cell: parse(cell) is not None)
        except InputError as error:
            self.error = error
            return ""

    @functools.cached_property
    def imports(self) -> list[ImportLine]:
        """It may include lines of docstrings, which only makes more files count as reached."""
        found: list[ImportLine] = []
        text, end = self.text, 0
        while (at := text.find("import", end)) >= 0:
            line = text.rfind("\n", 0, at) + 1
            start = max(line, text.rfind(";", line, at) + 1, text.rfind(":", line, at) + 1)
            match = None if "#" in text[line:at] else _IMPORT.match(text, start)
            end = max(match.end() if match else 0, at + 1)
            if match:
                found += self._read_import(match, text[line] in " \t" or ":" in text[line:at])
        return found

    def _read_import(self, match: re.Match[str], is_nested: bool) -> Iterator[ImportLine]:
        dots, module, names = match.groups()
        home = dots is not None and resolve_relative(self.module, self.is_package, len(dots), module)
        for name, alias in _ALIAS.findall(names):
            if name and home is not False:
                yield ImportLine(str(home), name, alias or name, match.start(), is_nested, bool(dots))
            elif name:
                yield ImportLine(name, "", alias or name.partition(".")[0], match.start(), is_nested, False)

    @functools.cached_property
    def runs_elsewhere(self) -> bool:
        """Whether it sends its functions to Modal, in an image that has its own packages."""
        return bool(_MODAL_IMAGE.search(self.text)) and any(
            line.module.partition(".")[0] == "modal" for line in self.imports
        )

    @functools.cached_property
    def is_training_script(self) -> bool:
        """Whether people start it to train, as opposed to a module that only defines things."""
        if (
            is_unit_test(self.path)
            or self.is_package
            or f"{os.sep}tests{os.sep}" in os.sep + os.path.relpath(self.path)
        ):
            return False
        is_named_so = _TRAINING_NAME.fullmatch(os.path.basename(self.path))
        if is_named_so and (self.module.count(".") == 0 or "__main__" in self.text):
            return True
        if self.runs_elsewhere and _TRAINS.search(self.text):
            return True  # `modal run` starts its functions
        runs = "__main__" in self.text or "." not in self.module
        fits = ".fit(" in self.text and re.search(_FITS_NETWORK, self.text)  # scikit-learn has `fit` too
        return runs and bool((fits or _TRAINS.search(self.text)) and _RUNS.search(f"\n{self.text}"))


class Repository:
    """Finds the file that an import means. A copy of a framework in the repository is the user's own code."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._list_folder = functools.cache(_list_folder)
        self._find_root = functools.cache(self._search_root)
        self._locate_folder = functools.cache(self._search_package)
        self._find_file = functools.cache(self._search_file)
        self._list_files = functools.cache(self._search_files)
        self._list_roots = functools.cache(self._search_roots)
        self._files: dict[str, PythonFile] = {}
        self.listed = [self.open(path) for path in paths]
        self._packages: dict[str, str] = {}
        for file in self.listed:
            if file.is_package and "." not in file.module and self._may_be_installed(file):
                self._packages.setdefault(file.module, file.root)

    def open(self, path: str) -> PythonFile:
        if (key := os.path.abspath(path)) not in self._files:
            folder, name = os.path.split(os.path.normpath(path))
            root, package = self._locate_folder(folder)
            stem = () if name == "__init__.py" else (name.rpartition(".")[0] or name,)
            self._files[key] = PythonFile(path, root, ".".join((*package, *stem)))
        return self._files[key]

    def _search_package(self, folder: str) -> tuple[str, tuple[str, ...]]:
        """The folder above the package that `folder` is in, and the path from there."""
        name = os.path.basename(os.path.abspath(folder))
        if "__init__.py" not in self._list_folder(folder) or not name.isidentifier():
            return folder, ()
        root, package = self._locate_folder(_get_parent(folder))
        return root, (*package, name)

    def _may_be_installed(self, package: PythonFile) -> bool:
        """A far folder named `datasets` hides the real package only if it is a project that can be installed."""
        if package.module not in list_indexed_packages():
            return True
        files = self._list_folder(package.root) | self._list_folder(_get_parent(package.root))
        return not files.isdisjoint(("setup.py", "pyproject.toml"))

    def _search_roots(self, folder: str) -> list[tuple[str, frozenset[str]]]:
        """The folders from which a file in this one may import, each with its entries."""
        above = (*list_enclosing_folders(folder), self._locate_folder(folder)[0])
        return [
            (root, self._list_folder(root)) for each in above for root in (each, os.path.join(each, "src"))
        ]

    def _search_root(self, folder: str, name: str) -> str | None:
        is_framework = name in list_indexed_packages() or name in list_rewritten_packages()
        for root, entries in self._list_roots(folder):
            # An installed framework comes before a folder of its name that has no __init__.py.
            if is_framework:
                found = "__init__.py" not in entries and self._find_file(root, name) is not None
            else:
                found = f"{name}.py" in entries or (name in entries and self._holds_python(root, name))
            if found:
                return root
        return self._packages.get(name)

    def _holds_python(self, root: str, name: str) -> bool:
        return any(
            entry.endswith(".py") or "." not in entry for entry in self._list_folder(os.path.join(root, name))
        )

    def _search_file(self, root: str, module: str) -> PythonFile | None:
        *parents, leaf = module.split(".")
        folder = os.path.join(root, *parents)
        entries = self._list_folder(folder)
        if leaf in entries and "__init__.py" in self._list_folder(os.path.join(folder, leaf)):
            return self.open(os.path.normpath(os.path.join(folder, leaf, "__init__.py")))
        return (
            self.open(os.path.normpath(os.path.join(folder, f"{leaf}.py")))
            if f"{leaf}.py" in entries
            else None
        )

    def find_root(self, importer: PythonFile, module: str, is_relative: bool = False) -> str | None:
        """The folder that holds the module, or None if it comes from an installed package."""
        if is_relative:
            return importer.root
        return self._find_root(importer.folder, module.partition(".")[0])

    def find_file(self, root: str, module: str) -> PythonFile | None:
        return self._find_file(root, module) if module else None

    def find_program(self, script: str, program: str) -> PythonFile | None:
        """The file that `python -m program` starts."""
        root = self._find_root(os.path.dirname(script), program.partition(".")[0])
        if root is None:
            return None
        return self.find_file(root, f"{program}.__main__") or self.find_file(root, program)

    def list_loaded(self, importer: PythonFile, line: ImportLine) -> Sequence[PythonFile]:
        """The user's files that the import runs."""
        root = self.find_root(importer, line.module, line.is_relative)
        return () if root is None else self._list_files(root, f"{line.module}.{line.name}".strip("."))

    def _search_files(self, root: str, module: str) -> Sequence[PythonFile]:
        """The module's file, after those of the packages above it."""
        above, file = module.rpartition(".")[0], self.find_file(root, module)
        return (*(self._list_files(root, above) if above else ()), *([file] if file else ()))


def _get_parent(folder: str) -> str:
    is_plain = os.path.basename(folder) not in ("", ".", "..")
    return os.path.dirname(folder) if is_plain else os.path.normpath(os.path.join(folder, ".."))


def _list_folder(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder or "."))
    except (OSError, ValueError):
        return frozenset()
