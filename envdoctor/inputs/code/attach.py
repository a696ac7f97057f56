"""Decides which Python files run on which stack."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from envdoctor.inputs.code.collect import CodeCollector
from envdoctor.inputs.code.files import PythonFile, Repository
from envdoctor.inputs.code.guards import least_certain
from envdoctor.inputs.code.imports import add_import_facts, read_build_settings, read_install_advice
from envdoctor.inputs.discovery.folders import folders_above, list_script_folders
from envdoctor.inputs.discovery.pairing import find_core_requests
from envdoctor.inputs.documents import Document
from envdoctor.inputs.launch.code_jobs import complete_jobs
from envdoctor.inputs.shell.state import is_known
from envdoctor.knowledge.api_index import list_indexed_packages
from envdoctor.model.code import Code, CodeLaunch, CodeUse
from envdoctor.model.facts import Facts, Unchecked

Placed = tuple[str, Facts]  # a stack, with the file that it came from


class CodeInputs(NamedTuple):
    listed: Sequence[str]  # the Python files and notebooks in the given folders
    named: Sequence[str]
    documents: Sequence[Document]
    changed: set[str] | None  # for the hook: the real paths of the changed files


def _unpair(use: CodeUse) -> CodeUse:
    is_remote = use.reach in ("optional", "unreached")
    return use._replace(
        reach="unpaired", certainty=least_certain(use.certainty, "guarded" if is_remote else "always")
    )


def _unpair_files(code: Code, paths: set[str], roots: Container[str]) -> Code:
    uses = (
        _unpair(use) if use.location.path in paths and use.target.root in roots else use for use in code.uses
    )
    return code._replace(uses=tuple(uses))


class CodeAssigner:
    def __init__(self, inputs: CodeInputs, sources: Sequence[Placed]) -> None:
        self._changed = inputs.changed
        self._changed_names = set(map(os.path.basename, inputs.changed or ()))
        self._is_changed = functools.cache(self._compare_path)
        self._repository = repository = Repository(inputs.listed)
        self._named = [repository.open(path) for path in inputs.named]
        self._scripts = [
            (each, list(self._locate_launches(each))) for each in inputs.documents if each.launch.code
        ]
        self._launched = {
            repository.open(each.path) for _, found in self._scripts for each in found if each.path
        }
        self._collector = CodeCollector(repository, {*self._named, *self._launched})
        self._sources = [(path, facts) for path, facts in sources if find_core_requests(facts)]
        # The project's own requirements count even if the README's way to them was not understood.
        used = [
            facts
            for _, facts in sources
            if facts.is_offered or not facts.is_unused or facts.label in ("setup.py", "pyproject.toml")
        ]
        self._requested = frozenset(
            name
            for facts in used
            for name in (
                *facts.packages,
                *(one.name for one in facts.requirements if one.name or "git+" in (one.url or "")),
            )
        )
        self._source_paths = {path for path, _ in self._sources}
        self._self_contained = {
            each.path
            for each in inputs.documents
            if each.kind in ("notebook", "python") and each.path in self._source_paths
        }
        self._usual = {path for path, facts in self._sources if not facts.assumption}
        self._serving: dict[str, set[str]] = {}
        self._folders: dict[str, list[str]] = {}
        for each in inputs.documents:
            if each.path in self._source_paths and each.kind not in ("notebook", "python"):
                paths = (each.path, *each.stands_for)
                self._folders[each.path] = [folder for path in paths for folder in list_script_folders(path)]
                for folder in self._folders[each.path]:
                    self._serving.setdefault(folder, set()).add(each.path)
        self._affected = {each.path for each in inputs.documents if each.is_affected(inputs.changed)}
        self._collect = functools.cache(self._collect_code)
        self._list_disputed = functools.cache(self._find_disputed)
        self._list_served = functools.cache(self._find_served)
        self._find_pins = functools.cache(self._search_pins)

    def _locate_launches(self, script: Document) -> Iterator[CodeLaunch]:
        for launch in script.launch.code.launches if script.launch.code else ():
            if not launch.path and is_known(launch.program) and "/" not in launch.program:
                file = self._repository.find_program(script.path, launch.program)
                launch = launch._replace(path=file.path if file else "")
            yield launch._replace(path=self._repository.open(launch.path).path) if launch.path else launch

    def _search_pins(self, folder: str) -> frozenset[str]:
        """The nearest files of pins that serve the folder."""
        for above in folders_above(os.path.join(folder, "any")):
            if above in self._serving:
                return frozenset(self._serving[above] & self._usual or self._serving[above])
        return frozenset()

    def _is_served(self, path: str, pins: str) -> bool:
        if path in self._self_contained:
            return path == pins
        return pins in self._find_pins(os.path.dirname(path)) if self._sources else not pins

    def _find_served(self, pins: str) -> tuple[tuple[PythonFile, ...], tuple[PythonFile, ...]]:
        """The training scripts that nothing launches, and the files that no entry point reaches."""
        collector, files = self._collector, self._repository.listed
        if self._changed is not None and pins not in self._affected:
            changed = [file for file in files if self._is_changed(file)]
            # Only a changed module makes it worth finding out who imports it.
            users = [] if all(map(collector.is_entry, changed)) else list(filter(self._reaches_change, files))
            files = list(dict.fromkeys(changed + users))
        served = [file for file in files if file not in self._launched and self._is_served(file.path, pins)]
        scripts = [file for file in served if collector.is_entry(file)]
        reached = {each for entry in (*self._launched, *scripts) for each in collector.list_reached(entry)}
        return tuple(scripts), tuple(file for file in served if file not in reached)

    def _reaches_change(self, file: PythonFile) -> bool:
        reached = self._collector.list_reached(file) if self._collector.is_entry(file) else ()
        return any(map(self._is_changed, reached))

    def _compare_path(self, file: PythonFile) -> bool:
        """Resolving a path is slow, and only a link has another name than the file that it stands for."""
        may_be = os.path.basename(file.path) in self._changed_names or os.path.islink(file.path)
        return may_be and os.path.realpath(file.path) in (self._changed or ())

    def _list_launches(self, pins: str, facts: Facts) -> Iterator[CodeLaunch]:
        jobs = set(map(id, facts.jobs))
        for script, launches in self._scripts:
            if script.launch.jobs:
                runs_here = script.path == pins or id(script.launch.jobs[0]) in jobs
            else:
                runs_here = self._is_served(script.path, pins) and not self._affected.isdisjoint(
                    (script.path, pins)
                )
            for launch in launches:
                if launch.path == pins if launch.path in self._self_contained else runs_here:
                    yield launch

    def _find_disputed(self, pins: str) -> frozenset[str]:
        """The packages that other pins for the same folders want in other versions."""
        rivals = {path for folder in self._folders.get(pins, ()) for path in self._serving[folder]}
        requests = [
            find_core_requests(facts)
            for path, facts in self._sources
            if path in rivals and not facts.assumption
        ]
        return frozenset(
            root
            for root, name in list_indexed_packages().items()
            if len({frozenset(each[name]) for each in requests if name in each}) > 1
        )

    def _list_paths(self, entries: Iterable[PythonFile]) -> set[str]:
        return {file.path for entry in entries for file in self._collector.list_reached(entry)}

    @functools.cached_property
    def _remote(self) -> set[str]:
        """The files that run only in an image of Modal's, which has packages of its own."""
        files = dict.fromkeys((*self._named, *self._launched, *self._repository.listed))
        if not (remote := self._list_paths(file for file in files if file.runs_elsewhere)):
            return remote
        started = {*self._named, *self._launched}
        scripts = (file for file in files if file.path not in remote and self._collector.is_entry(file))
        return remote - self._list_paths(file for file in (*started, *scripts) if not file.runs_elsewhere)

    def _drop_remote_jobs(self, facts: Facts) -> Facts:
        remote = set(map(os.path.normpath, self._remote))
        paths = sorted(remote.intersection(os.path.normpath(job.origin.path) for job in facts.jobs))
        gaps = (Unchecked(f"the job in {path}", "it runs in an image of Modal's") for path in paths)
        jobs = tuple(job for job in facts.jobs if os.path.normpath(job.origin.path) not in remote)
        return facts._replace(jobs=jobs, unchecked=(*facts.unchecked, *gaps))

    def _collect_code(self, pins: str, launches: tuple[CodeLaunch, ...]) -> Code:
        scripts, unreached = self._list_served(pins)
        started = [*self._named, *(self._repository.open(each.path) for each in launches if each.path)]
        code = self._collector.collect([*started, *scripts], unreached, launches)
        if disputed := self._list_disputed(pins):
            # A file that nothing launches may be meant for one of the other stacks.
            others = self._list_paths(scripts).union(file.path for file in unreached)
            code = _unpair_files(code, others - self._list_paths(started), disputed)
        if self._remote:
            code = _unpair_files(code, self._remote, list_indexed_packages())
        return code._replace(
            is_partial=self._changed is not None and pins not in self._affected,
            requested=self._requested,
            install_advice=read_install_advice([pins, *(file.path for file in (*started, *scripts))]),
        )

    def attach(self, pins: str, facts: Facts) -> Facts:
        source = next((path for path, each in self._sources if facts.label.startswith(each.label)), pins)
        source = pins if pins in self._source_paths else source if self._sources else ""
        code = self._collect(source, tuple(self._list_launches(source, facts)))
        if settings := read_build_settings(facts):
            code = code._replace(install_advice=code.install_advice + settings)
        errors = (
            self._repository.open(path).error
            for path, file in code.files.items()
            if file.reach != "unreached"
        )
        gaps = tuple(Unchecked(f"the Python in {error.path}", error.cause) for error in errors if error)
        facts = add_import_facts(facts, code)
        for path, file in code.files.items() if gaps else ():
            is_loaded = file.reach in ("entry", "imported") and path.endswith(".py")
            if is_loaded and self._repository.open(path).error:
                from envdoctor.inputs.code.syntax_errors import check_syntax

                found = check_syntax(self._repository.open(path))
                facts = facts._replace(observations=(*facts.observations, *found))
        facts = complete_jobs(
            facts._replace(code=code if code.files else None, unchecked=facts.unchecked + gaps)
        )
        return self._drop_remote_jobs(facts) if self._remote else facts

    def _list_new_stacks(self, stacks: Sequence[Placed]) -> Iterator[Placed]:
        """The stacks that only their code brings in: those of changed files, or one without versions."""
        labels = {facts.label for _, facts in stacks}
        others = [each for each in self._sources if self._changed and each[1].label not in labels]
        if not stacks and not self._sources:
            files = self._named or self._repository.listed
            others = [("", Facts(label=files[0].path if len(files) == 1 else "Python files"))]
        for path, facts in others:
            if (attached := self.attach(path, facts)).code and attached.code.uses:
                yield path, attached

    def attach_all(self, stacks: Sequence[Placed]) -> list[Placed]:
        launched = [(path, self.attach(path, facts)) if facts.jobs else None for path, facts in stacks]
        # Pins are also judged alone in case the training is not in sight, but the code may show that it is.
        trained = {
            each[1].label for each in launched if each and any(job.is_training for job in each[1].jobs)
        }
        return [
            *(
                each or (path, self.attach(path, facts))
                for each, (path, facts) in zip(launched, stacks, strict=True)
                if each or facts.label not in trained
            ),
            *self._list_new_stacks(stacks),
        ]
