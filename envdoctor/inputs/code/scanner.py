"""Reads the files of a repository, parsing only the parts that mention an indexed package.

Parsing is most of the cost, and most functions of a large repository use no such package.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick

from envdoctor.analysis.api.compatibility import ApiChecker, Question
from envdoctor.analysis.api.outline import Function, drop_functions, parse
from envdoctor.errors import InputError
from envdoctor.inputs.code.builders import find_builders
from envdoctor.inputs.code.expressions import FoundUse
from envdoctor.inputs.code.files import ImportLine, PythonFile, Repository
from envdoctor.inputs.code.statements import FileReader, Truths
from envdoctor.inputs.code.values import Meanings, OwnParser
from envdoctor.knowledge.api_index import list_indexed_packages, list_names_only_packages
from envdoctor.model.code import CodePatch, CodeUse, Symbol
from envdoctor.model.facts import Location

_DERIVED = re.compile(r"\n *class (\w+)\(([^)]*)|\n(\w+) = ([\w.]+)(?=\n)")
_IMPORTERS = AhoCorasick(["import_module(", "__import__(", "exec(", "instantiate("])
_HIDES_IMPORTS = re.compile(
    r"""(?:import_module|__import__)\((?!["'][\w.]+["']\))|(?<![\w.])exec\(|\binstantiate\("""
)
_TESTS_VERSION = re.compile(
    rf"""(?:version\(|name = )["']({"|".join(list_indexed_packages().values())})["']"""
)
_BLOCK = re.compile(r"\s*(if|elif|else|try|except|finally|for|while|with)\b")
_INSIDE_NAME = re.compile(r"[\w.]")
_NAMED_IMPORT = re.compile(r"""(?:import_module|__import__)\(["'](\w+)""")
_MODULE_PATCH = re.compile(r"""sys\.modules(?:\[|\.setdefault\()["']([\w.]+)["'](?:\] *=[^=]|,)""")


class FileScan(NamedTuple):
    uses: Sequence[FoundUse] = ()
    patches: Sequence[CodePatch] = ()
    parsers: Sequence[OwnParser] = ()
    dynamic: frozenset[str] = frozenset()
    owners: Sequence[tuple[str, ...]] = ()  # the functions and methods that hold uses


class Scanner:
    def __init__(
        self, repository: Repository, checker: ApiChecker, is_entry: Callable[[PythonFile], bool]
    ) -> None:
        self.repository = repository
        self.checker = checker
        self._is_entry = is_entry
        self._exported: dict[PythonFile, set[str]] = {}
        self._modules: dict[tuple[PythonFile, str], list[PythonFile]] = {}  # by importer and bound name
        self._readers: dict[PythonFile, FileReader] = {}
        self._tests: dict[PythonFile, Callable[[ast.expr, Function | None], Truths]] = {}
        self._reading: set[PythonFile] = set()
        self._can_fail = functools.cache(self._check_can_fail)
        self.scan = functools.cache(self._scan)

    def _scan(self, file: PythonFile) -> FileScan:
        reader, text = self._read(file), file.text
        dynamic = set(reader.dynamic)
        for _, start, _ in _IMPORTERS.find_matches_as_indexes(text):
            dynamic.update("*" * bool(_HIDES_IMPORTS.match(text, start)))
            dynamic.update(named.groups() if (named := _NAMED_IMPORT.match(text, start)) else ())
        patches = [
            CodePatch(Symbol(found[1]), Location(file.path, text.count("\n", 0, found.start()) + 1, found[1]))
            for found in _MODULE_PATCH.finditer(text)
        ]
        dynamic.update("*" * bool(file.error))
        owners = list(dict.fromkeys(owner for _, owner in reader.uses if owner))
        return FileScan(reader.uses, reader.patches + patches, reader.parsers, frozenset(dynamic), owners)

    def _read(self, file: PythonFile) -> FileReader:
        if file not in self._readers:
            reader = self._readers[file] = FileReader(file, self, self._is_entry(file))
            try:
                reader.read_module(self._parse(file, reader))
            except RecursionError:
                file.error = InputError("its code is nested too deeply to follow", file.path)
        return self._readers[file]

    def _parse(self, file: PythonFile, reader: FileReader) -> list[ast.stmt]:
        text, tree = file.text, None
        if not self._is_entry(file):
            words = {*self._list_words(file), *self._skim_names_only(file, reader)}
            words.update(["version"] if "version(" in text and _TESTS_VERSION.search(text) else ())
            if not words:
                return []
            if not any("train" in bases.lower() for _, bases, _, _ in _DERIVED.findall(text)):
                tree = parse(_keep_functions_with(text, words))
        if (tree := tree or parse(text)) is None:
            file.error = InputError("it is not Python that this interpreter can parse", file.path)
        return tree or []

    def _is_installed(self, file: PythonFile, line: ImportLine) -> bool:
        is_indexed = not line.is_relative and line.module.partition(".")[0] in list_indexed_packages()
        return is_indexed and self.repository.find_root(file, line.module) is None

    def _find_names(self, file: PythonFile) -> set[str]:
        """The file's names that lead to an indexed package, through any of the user's imports and subclasses."""
        if file in self._exported:
            return self._exported[file]
        names = self._exported[file] = set()
        for line in file.imports:
            if self._is_installed(file, line):
                names.update(
                    [line.alias] if line.module.partition(".")[0] not in list_names_only_packages() else ()
                )
            else:
                for home in self.repository.list_loaded(file, line)[-1:]:
                    names.update(self._find_imported_names(file, home, line))
        for cls, bases, alias, original in _DERIVED.findall(file.text) if names else ():
            if not names.isdisjoint(re.findall(r"\w+", bases or original)):
                names.add(cls or alias)
        return names

    def _find_imported_names(self, file: PythonFile, home: PythonFile, line: ImportLine) -> Sequence[str]:
        if line.name == "*":
            return list(self._find_names(home))
        if (line.name[:1].isupper() or line.name.startswith("config")) and line.name in self._find_names(
            home
        ):
            return [line.alias]
        if line.name in ("", home.module.rpartition(".")[2]) and self._find_names(home):
            self._modules.setdefault((file, line.alias), []).append(home)
            return [line.alias]
        return []

    def _list_words(self, file: PythonFile) -> Iterator[str]:
        """One of the user's modules matters only where a member of it that leads to a package is named."""
        for name in self._find_names(file):
            homes = self._modules.get((file, name), ())
            members = (f".{each}" for home in homes for each in self._find_names(home))
            yield from (word for word in members if word in file.text) if homes else [name]

    def _skim_names_only(self, file: PythonFile, reader: FileReader) -> Iterator[str]:
        """Records the uses of torch that hold in every release, and gives the words of the others."""
        text, searched = file.text, set()
        for line in file.imports:
            if line.module.partition(".")[0] not in list_names_only_packages() or not self._is_installed(
                file, line
            ):
                continue
            imported = Symbol(line.module, (line.name,) if line.name else ())
            bound = Symbol(line.alias) if line.alias == imported.root else imported
            places = {(imported, ""): line.offset}
            is_module = not line.name[:1].isupper() and (line.alias, bound) not in searched
            searched.add((line.alias, bound))
            for found in _compile_chain(line.alias).finditer(text) if is_module else ():
                if not _INSIDE_NAME.match(text, found.start() - 1):
                    assigned = "" if found[2] and _is_annotation(text, found.start()) else found[2]
                    places.setdefault((bound.child(*found[1].split(".")[1:]), assigned), found.start())
            for (symbol, assigned), offset in places.items():
                if assigned or line.name == "*" or self._can_fail(symbol):
                    yield symbol.last
                else:
                    place = Location(file.path, text.count("\n", 0, offset) + 1, symbol.dotted)
                    reader.uses.append(
                        FoundUse(CodeUse("attribute", symbol, place, certainty="conditional"), ())
                    )

    def _check_can_fail(self, symbol: Symbol) -> bool:
        return bool(self.checker.find_conditions(Question("attribute", (symbol,)), fails=True))

    def read_export(self, file: PythonFile, name: str) -> Meanings:
        return self._read(file).exports.get(name, ()) if name in self._find_names(file) else ()

    def find_dataclass(self, file: PythonFile, name: str) -> Meanings:
        """A class that an argument parser is given. It matters even if it has no base from a package."""
        reader = FileReader(file, self, False)
        reader.follows_every_class = True
        if file not in self._reading and (tree := parse(_keep_functions_with(file.text, set()))):
            self._reading.add(file)
            reader.read_module(tree)
            self._reading.remove(file)
        return reader.exports.get(name, ())

    def list_exports(self, file: PythonFile) -> Sequence[str]:
        return list(self._find_names(file))

    def evaluate_test(self, file: PythonFile, test: ast.expr, function: Function | None) -> Truths:
        if file not in self._tests:
            from envdoctor.inputs.code.version_tests import VersionTests

            self._tests[file] = VersionTests(file, self.repository, self.checker).evaluate_test
        return self._tests[file](test, function)


@functools.cache
def _compile_chain(name: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(name)}((?:\.\w+)+)( = |)")


def _is_annotation(text: str, offset: int) -> bool:
    """As in `mask: torch.Tensor = None`, which does not assign to `torch.Tensor`."""
    before = text[text.rfind("\n", 0, offset) + 1 : offset]
    return before.endswith((": ", "| ")) and not _BLOCK.match(before)


def _list_assigned_calls(text: str) -> Iterator[tuple[str, str]]:
    for found in re.finditer(r" = ([A-Z]\w*|\w+(?=\.[A-Z]))[(.]", text):
        yield re.split(r"\W", text[max(found.start() - 40, 0) : found.start()])[-1], found[1]


def _keep_functions_with(text: str, words: set[str]) -> str:
    """Keeps the line numbers. A variable that is assigned the result of such a name's call counts as one."""
    made = _list_assigned_calls(text)
    searched = [*words, *{f"{variable}." for variable, maker in made if maker in words}]
    searched += [f"def {name}(" for name in find_builders(text)]
    searched += ["super("] if any(f"class {word}(" in text for word in words) else []

    def is_needed(_: str, function: str) -> bool:
        """A name in the first lines only is an annotation, which cannot fail where its import did not."""
        body = function[max(function.find(":\n"), 0) :]
        return any(
            word in body or f"{word}." in function or word[:4] == "def "
            for word in searched
            if word in function
        )

    return drop_functions(text, is_needed, lambda function: "\n" * (function.count("\n") - 1))
