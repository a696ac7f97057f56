"""Finds the entry points of each stack, the files that they reach, and what those files use."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ahocorasick_rs import AhoCorasick

from envdoctor.analysis.api.compatibility import ApiChecker
from envdoctor.inputs.code.callers import CallFinder, read_enclosing
from envdoctor.inputs.code.files import ImportLine, PythonFile, Repository
from envdoctor.inputs.code.guards import least_certain
from envdoctor.inputs.code.options import list_option_uses
from envdoctor.inputs.code.scanner import Scanner
from envdoctor.inputs.code.trainers import list_unavoidable, select_by_method
from envdoctor.inputs.code.values import OwnParser
from envdoctor.knowledge.api_index import list_indexed_packages, list_rewritten_packages
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.knowledge.imports import list_providers
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import (
    CERTAINTIES,
    Certainty,
    Code,
    CodeFile,
    CodeLaunch,
    CodePatch,
    CodeUse,
    Reach,
    Symbol,
)
from envdoctor.model.facts import Location

_OTHER_PARSERS = ("absl", "click", "fire", "hydra", "typer", "tyro")


class CodeCollector:
    """`started` has every file that some script launches or the user named."""

    def __init__(self, repository: Repository, started: Collection[PythonFile]) -> None:
        self._repository = repository
        self._started = started
        self._checker = ApiChecker.open(load_matrix())
        self._scanner = Scanner(repository, self._checker, self.is_entry)
        self._list_imported = functools.cache(self._find_imported)
        self._list_required = functools.cache(self._find_required)
        self._list_packages = functools.cache(self._find_packages)
        words = AhoCorasick(load_matrix().section("parts")["words"])
        self._list_words = functools.cache(
            lambda file: frozenset(words.find_matches_as_strings(file.text, overlapping=True))
        )
        self._collect_files = functools.cache(self._read_files)
        self._describe = functools.cache(self._describe_file)
        self._list_unavoidable = functools.cache(self._find_unavoidable)
        self._list_file_uses = functools.cache(self._place_uses)
        self.list_reached = functools.cache(lambda entry: self._follow_imports([entry], "guarded"))

    def is_entry(self, file: PythonFile) -> bool:
        return file in self._started or file.is_training_script

    def _find_imported(self, file: PythonFile) -> dict[PythonFile, Certainty]:
        """The user's files that it imports, and how surely it does."""
        found: dict[PythonFile, Certainty] = {}
        for line in file.imports:
            targets = [
                each for each in self._repository.list_loaded(file, line) if found.get(each) != "always"
            ]
            certainty = self._judge_import(file, line.offset) if targets and line.is_nested else "always"
            for target in targets:
                found[target] = min(found.get(target, certainty), certainty, key=CERTAINTIES.index)
        return found

    def _judge_import(self, file: PythonFile, offset: int) -> Certainty:
        if self.is_entry(file):
            return CallFinder(self.is_entry, lambda _: ()).judge_line(file, offset)
        return least_certain(read_enclosing(file.text, offset)[0], "conditional")

    def _find_packages(self, file: PythonFile) -> frozenset[str]:
        roots = {line.module.partition(".")[0] for line in file.imports if not line.is_relative}
        foreign = roots - sys.stdlib_module_names
        return frozenset(root for root in foreign if self._repository.find_root(file, root) is None)

    def _find_required(self, file: PythonFile) -> dict[str, Location]:
        """The packages that its top level imports. A line inside a string is no import."""
        found: dict[str, Location] = {}
        for line in file.imports:
            root = line.module.partition(".")[0]
            is_package = root in self._list_packages(file) or root == "distutils"  # setuptools supplies it
            if is_package and not line.is_relative and (not line.is_nested or self._is_deferred(file, line)):
                before = file.text[: line.offset]
                if not (before.count('"""') % 2 or before.count("'''") % 2):
                    names = (root, line.module, f"{line.module}.{line.name}".rstrip("."))
                    is_indexed = root in list_indexed_packages() and not list_providers(names[2])
                    for name in names[: 2 if is_indexed else None]:
                        found.setdefault(name, Location(file.path, before.count("\n") + 1, f"import {name}"))
        return found

    def _is_deferred(self, file: PythonFile, line: ImportLine) -> bool:
        """A training script often imports a heavy package inside a function that it always runs."""
        if not (
            line.module.partition(".")[0].replace("_", "-") in load_packages() and file.is_training_script
        ):
            return False
        before = file.text[max(file.text.rfind("def ", 0, line.offset), 0) : line.offset]
        certainty = CallFinder(lambda _: False, lambda _: ()).judge_line(file, line.offset)
        return certainty == "always" and not re.search(r"\b(return|exit)\b", before)

    def _follow_imports(self, entries: Iterable[PythonFile], limit: Certainty) -> dict[PythonFile, None]:
        reached = dict.fromkeys(entries)
        pending = list(reached)
        for file in pending:
            new = [
                each
                for each, certainty in self._list_imported(file).items()
                if each not in reached and least_certain(certainty, limit) == limit
            ]
            reached.update(dict.fromkeys(new))
            pending += new
        return reached

    def collect(
        self, entries: Iterable[PythonFile], others: tuple[PythonFile, ...], launches: Sequence[CodeLaunch]
    ) -> Code:
        code = self._collect_files(tuple(sorted(set(entries), key=lambda file: file.path)), others)
        options = tuple(_mark_patched(list(self._list_options(launches)), code.patches, code.files))
        return code._replace(uses=code.uses + options, launches=tuple(launches))

    def _read_files(self, entries: Sequence[PythonFile], others: Sequence[PythonFile]) -> Code:
        reach: dict[PythonFile, Reach] = dict.fromkeys(others, "unreached")
        reach |= dict.fromkeys(self._follow_imports(entries, "guarded"), "optional")
        trainers = [entry for entry in entries if entry.is_training_script] or entries
        needed = [file for entry in trainers for file in self._list_needed(entry)]
        reach |= dict.fromkeys(imported := self._follow_imports([*entries, *needed], "always"), "imported")
        reach |= dict.fromkeys(entries, "entry")
        files = {file.path: self._describe(file, how, file in trainers) for file, how in reach.items()}
        patches = [
            each._replace(reach=how)
            for file, how in reach.items()
            for each in self._scanner.scan(file).patches
        ]
        sure = {use[:4] for entry in trainers for use in self._list_unavoidable(entry)}
        paths = {key[2].path for key in sure}
        uses = [
            use._replace(certainty="always", reach="entry" if use.reach == "entry" else "imported")
            if use.location.path in paths and use[:4] in sure
            else use
            for use in self._list_uses(reach, imported)
        ]
        return Code(files, tuple(_mark_patched(uses, patches, files)), tuple(patches))

    def _find_unavoidable(self, entry: PythonFile) -> list[CodeUse]:
        """None count if it can also train with a loop of its own, or with a class that it picks at run time."""
        files = select_by_method(entry, self.list_reached(entry), self._scanner.scan)
        scans = {file: self._scanner.scan(file) for file in files}
        if any(
            ".backward(" in file.text or scan.dynamic & {"transformers", "trl"}
            for file, scan in scans.items()
        ):
            return []
        return list(list_unavoidable([use for scan in scans.values() for use, _ in scan.uses]))

    def _list_needed(self, entry: PythonFile) -> list[PythonFile]:
        """The file that builds its trainer, if there is only one."""
        paths = {use.location.path for use in self._list_unavoidable(entry)}
        return [] if len(paths) != 1 else [self._repository.open(paths.pop())]

    def _describe_file(self, file: PythonFile, reach: Reach, trains: bool) -> CodeFile:
        reaches = (
            frozenset(each.path for each in self.list_reached(file)) if reach == "entry" else frozenset()
        )
        words = self._list_words(file) if reach != "unreached" else frozenset()
        required: dict[str, Location] = {}
        started = [file, *(self._list_needed(file) if trains else ())] if reach == "entry" else []
        for each in reversed(self._follow_imports([] if file.runs_elsewhere else started, "always")):
            required |= self._list_required(each)
        dynamic = self._scanner.scan(file).dynamic
        return CodeFile(reach, self._list_packages(file), dynamic, words, reaches, tuple(required.items()))

    def _list_uses(
        self, reach: dict[PythonFile, Reach], imported: Collection[PythonFile]
    ) -> Iterator[CodeUse]:
        importers: dict[PythonFile, list[PythonFile]] = {}
        for file in imported:
            for target in self._list_imported(file):
                importers.setdefault(target, []).append(file)

        def list_importers(file: PythonFile) -> Iterable[PythonFile]:
            direct = importers.get(file, ())
            return dict.fromkeys(
                [*direct, *(far for each in direct if each.is_package for far in importers.get(each, ()))]
            )

        # A file that is imported only under a test of versions, such as an adapter for one release, may never load.
        targets = {target for file in reach for target in self._list_imported(file) if target is not file}
        unguarded = self._follow_imports(
            (file for file in reach if file not in targets or reach[file] == "entry"), "conditional"
        )
        folders = {
            os.path.dirname(file.path) + os.sep for file in reach if file.is_package and file not in unguarded
        }
        unguarded = {
            file: None for file in unguarded if file in imported or not file.path.startswith(tuple(folders))
        }
        callers = CallFinder(lambda file: reach.get(file) == "entry", list_importers)
        for file, how in reach.items():
            owners = self._scanner.scan(file).owners if file in imported else ()
            limit: Certainty = "always" if file in unguarded else "guarded"
            yield from self._list_file_uses(
                file, how, limit, tuple(callers.judge(file, owner) for owner in owners)
            )

    def _place_uses(
        self, file: PythonFile, reach: Reach, limit: Certainty, called: tuple[Certainty, ...]
    ) -> list[CodeUse]:
        scan = self._scanner.scan(file)
        of_owner = dict(zip(scan.owners, called, strict=False))
        return [
            use._replace(
                reach=reach, certainty=least_certain(use.certainty, limit, of_owner.get(owner, "always"))
            )
            for use, owner in scan.uses
        ]

    def _list_options(self, launches: Sequence[CodeLaunch]) -> Iterator[CodeUse]:
        for launch in launches:
            if launch.path and (launch.options or launch.recipe_keys):
                file = self._repository.open(launch.path)
                parsers = self._find_parsers(file)
                # Each of several parsers takes a part of the flags.
                if len(parsers) == 1 and not _takes_own_flag(file.text, launch):
                    yield from list_option_uses(parsers[0], launch, self._checker)

    def _find_parsers(self, entry: PythonFile) -> list[OwnParser]:
        """Those of the script or, if it only starts another module's function, of that function."""
        if _edits_arguments(entry.text):
            return []
        if (own := self._scanner.scan(entry).parsers) or not self._list_packages(entry).isdisjoint(
            _OTHER_PARSERS
        ):
            return list(own)
        callers = CallFinder(lambda _: False, lambda _: [entry])
        return [
            parser
            for file, certainty in self._list_imported(entry).items()
            if certainty == "always" and "argparse" not in entry.text and not _edits_arguments(file.text)
            for parser in self._scanner.scan(file).parsers
            if parser.owner
            and f"{parser.owner[0]}(" in entry.text
            and callers.judge(file, parser.owner) == "always"
        ]


def _takes_own_flag(text: str, launch: CodeLaunch) -> bool:
    """Whether the script looks for one of these flags in `sys.argv`, and so may not give them to its parser."""
    lines = [line.replace("'", '"').replace("-", "_") for line in text.split("\n") if "argv" in line]
    return any(f'"__{name}"' in line for name, _ in launch.options for line in lines)


def _edits_arguments(text: str) -> bool:
    return any(
        edit in text
        for edit in ("argv =", "argv.pop", "argv.remove", "argv[1:] =", "argv[:] =", "del sys.argv")
    )


def _mark_patched(
    uses: list[CodeUse], patches: Sequence[CodePatch], files: Mapping[str, CodeFile]
) -> Iterator[CodeUse]:
    by_name: dict[str, list[CodePatch]] = {}
    for patch in patches:
        by_name.setdefault(patch.target.dotted.removesuffix(".__init__").rpartition(".")[2], []).append(patch)
    for importer, roots in list_rewritten_packages().items():
        for path in (path for path, file in files.items() if importer in file.imports):
            for root in roots:
                by_name.setdefault("", []).append(
                    CodePatch(Symbol(root), Location(path, 0), files[path].reach)
                )

    @functools.cache
    def list_patches(target: Symbol) -> list[CodePatch]:
        found = (patch for part in ("", *target.dotted.split(".")) for patch in by_name.get(part, ()))
        return [patch for patch in found if patch.target.root == target.root]

    entries = [file.reaches for file in files.values() if file.reach == "entry"]
    for use in uses:
        relevant = list_patches(use.target) if by_name else ()
        yield (
            use._replace(patched=True)
            if relevant and any(_covers(each, use, entries) for each in relevant)
            else use
        )


def _covers(patch: CodePatch, use: CodeUse, entries: Sequence[frozenset[str]]) -> bool:
    """A patch counts if an entry point reaches it, or if it is in the file of the use and not after its import.

    `entries` has the files that each entry point may import. A package that rewrites another's classes counts only
    where one of them has both files.
    """
    if not patch.location.line and use.kind in ("import", "attribute"):
        return False  # A package that rewrites another's classes changes only their arguments.
    if patch.location.path != use.location.path:
        users = [] if patch.location.line else [files for files in entries if use.location.path in files]
        is_apart = bool(users) and not any(patch.location.path in files for files in users)
        return patch.reach != "unreached" and not is_apart
    return use.kind != "import" or (patch.location.line or 0) <= (use.location.line or 0)
