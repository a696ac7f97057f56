"""Turns the paths that a user gives into the stacks that they describe."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import CORE_PACKAGES
from envdoctor.inputs.documents import Document, read_document
from envdoctor.inputs.kinds import is_constraints_file
from envdoctor.inputs.python_version import add_stated_python, find_stated_python
from envdoctor.inputs.requirements import as_constraints, combine_installs
from envdoctor.inputs.settings import FindSettings, ReadSettings
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Facts, Install, Unchecked

_ON_OWN_PYTHON = ("requirements", "project", "script", "makefile", "guide")


class Stack(NamedTuple):
    path: str  # the file whose project's settings apply to it
    facts: Facts


class Inputs(NamedTuple):
    stacks: list[Stack]
    mistakes: list[InputError]  # lines and files that the installer would refuse
    unchecked: list[Unchecked]
    empty_paths: list[str]  # given paths that hold no packages and no launch command
    unused_mistakes: frozenset[str] = frozenset()  # the texts of those that the README does not lead to

    def list_facts(self) -> list[Facts]:
        """The stacks. The first one also lists everything that could not be read."""
        stacks = [stack.facts for stack in self.stacks]
        if gaps := (*self.unchecked, *(Unchecked(each.path or "", str(each)) for each in self.mistakes)):
            first, *others = stacks or [Facts()]
            return [first._replace(unchecked=first.unchecked + gaps), *others]
        return stacks


def read_stacks(paths: Sequence[str], *, python: str | None = None) -> list[Facts]:
    """One `Facts` for each separate stack. Raises InputError for a line that the installer would refuse."""
    inputs = read_inputs(paths, lambda path: ReadSettings(python=python, reads_nearby_python=False))
    if inputs.mistakes:
        raise inputs.mistakes[0]
    return inputs.list_facts()


def read_inputs(paths: Sequence[str], find_settings: FindSettings, *, related: bool = False) -> Inputs:
    """Reads files and folders.

    With `related`, the paths are the changed files of the repository at the current folder, and the result
    holds the stacks that they affect.
    """
    if related:
        from envdoctor.inputs.discovery.changes import read_changed

        found, changed, code = read_changed(paths, find_settings)
        return _join([], found, changed, find_settings, code)
    named, found, empty, code = [], [], [], []
    for path in dict.fromkeys(paths):
        if os.path.isdir(path):
            from envdoctor.inputs.discovery.repository import read_folder

            documents, listed = read_folder(path, find_settings)
            found += documents
            code += listed
        else:
            named += (documents := [read_document(path, find_settings(path).python)])
        if all(document.is_empty for document in documents):
            empty.append(path)
    used = {path for document in named + found for path in document.uses}
    own = [
        document.path
        for document in named
        if document.kind in ("python", "notebook") and os.path.isfile(document.path)
    ]
    inputs = _join(*_drop_repeats(named, found), None, find_settings, code, own)
    used.update(os.path.realpath(path) for path in own if any(stack.facts.code for stack in inputs.stacks))
    return inputs._replace(empty_paths=[path for path in empty if os.path.realpath(path) not in used])


def _drop_repeats(named: list[Document], found: list[Document]) -> tuple[list[Document], list[Document]]:
    """Leaves out recipes that a named script already uses, and found files that were also named."""
    used = (path for document in named if document.launch.jobs for path in document.uses)
    # A script's own mistakes show only when it is read alone.
    recipes = {path for path in used if not path.endswith(".sh")}
    paths = recipes | {os.path.realpath(document.path) for document in named}
    return (
        [document for document in named if document.stacks or os.path.realpath(document.path) not in recipes],
        [document for document in found if os.path.realpath(document.path) not in paths],
    )


def _join(
    named: list[Document],
    found: list[Document],
    changed: set[str] | None,
    find_settings: FindSettings,
    code: Sequence[str],
    named_code: Sequence[str] = (),
) -> Inputs:
    aside, found = [each for each in found if each.is_aside], [each for each in found if not each.is_aside]
    documents = list(_add_nearby_python(_apply_constraints(named + found), find_settings))
    sources, machines = _split_sources(documents)
    stacks = list(_pair_with_scripts(sources, named, found, changed, find_settings))
    if code or named_code or any(document.launch.code for document in documents):
        from envdoctor.inputs.code.attach import CodeAssigner, CodeInputs

        pins = [(document.path, facts) for document, facts in sources]
        assigner = CodeAssigner(CodeInputs(code, named_code, documents, changed), pins)
        stacks = [Stack(*each) for each in assigner.attach_all(stacks)]
    if aside:
        stacks += _join_aside(aside, documents, changed, find_settings, code)
    affected = [document for document in documents if document.is_affected(changed)]
    return Inputs(
        list(_put_on_machines(stacks, machines)) or stacks,
        list({str(each): each for document in affected for each in document.mistakes}.values()),
        [gap for document in affected for gap in document.launch.unchecked],
        [],
        _list_unused_mistakes(affected),
    )


def _join_aside(
    aside: list[Document],
    documents: list[Document],
    changed: set[str] | None,
    find_settings: FindSettings,
    code: Sequence[str],
) -> Iterator[Stack]:
    """The jobs that the README does not lead to, on the install that it describes."""
    pins = [
        each._replace(launch=Facts(), stacks=usual)
        for each in documents
        if (usual := tuple(one._replace(jobs=()) for one in each.stacks if not one.assumption))
    ]
    scripts = [each._replace(is_aside=False) for each in aside if each.kind != "python"]
    files = [each.path for each in aside if each.kind == "python"]
    files += (path for path in code if os.path.basename(path) == "__init__.py")
    for path, facts in _join([], pins + scripts, changed, find_settings, files).stacks:
        if facts.jobs or (facts.code and facts.code.uses):
            why = "a script that the README does not lead to"
            yield Stack(path, facts._replace(assumption=why, is_aside=True, is_documented=True, unchecked=()))


def _add_nearby_python(documents: list[Document], find_settings: FindSettings) -> Iterator[Document]:
    find_python = functools.cache(find_stated_python)
    for document in documents:
        # An image has its own Python, and a notebook that of its host.
        if document.kind in _ON_OWN_PYTHON and find_settings(document.path).reads_nearby_python:
            find = functools.partial(find_python, os.path.dirname(document.path))
            document = document._replace(
                stacks=tuple(add_stated_python(each, find) for each in document.stacks)
            )
        yield document


def _split_sources(documents: list[Document]) -> tuple[list[tuple[Document, Facts]], list[Stack]]:
    """The stacks that have packages, each with its file, and the reports that describe only a machine."""
    sources = {stack.label: (document, stack) for document in documents for stack in document.stacks}
    paths = {document.report.label: document.path for document in documents if document.report}
    machines = []
    for report in _merge_reports(documents):
        path = paths.get(report.label) or paths.get(report.label.partition(" + ")[0], "")
        if report.packages:
            sources[report.label] = Document(path, "text"), report
        else:
            machines.append(Stack(path, report))
    return list(sources.values()), machines


def _list_unused_mistakes(documents: list[Document]) -> frozenset[str]:
    used: set[str] = set()
    unused: set[str] = set()
    for document in documents:
        is_unused = (
            all(stack.is_unused for stack in document.stacks) if document.stacks else document.is_unused
        )
        (unused if is_unused else used).update(map(str, document.mistakes))
    return frozenset(unused - used)


def _merge_reports(documents: list[Document]) -> list[Facts]:
    reports = [document.report for document in documents if document.report]
    if len(reports) < 2:
        return reports
    from envdoctor.inputs.reports.merging import merge_reports

    return merge_reports(reports)


def _pair_with_scripts(
    sources: list[tuple[Document, Facts]],
    named: list[Document],
    found: list[Document],
    changed: set[str] | None,
    find_settings: FindSettings,
) -> Iterator[Stack]:
    """Named scripts run on every stack. Scripts found in a folder run on the stacks that they seem meant for."""
    everywhere = [document for document in named if document.is_launch_only]
    scripts = [list(everywhere) for _ in sources]
    unpaired = [] if sources else everywhere
    if others := [document for document in found if document.is_launch_only]:
        from envdoctor.inputs.discovery.pairing import assign_jobs

        for number, script in assign_jobs(sources, others):
            (unpaired if number is None else scripts[number]).append(script)
    for (document, facts), its_scripts in zip(sources, scripts, strict=True):
        base = Stack(document.path, facts._replace(jobs=facts.jobs + document.launch.jobs))
        if document.is_affected(changed):
            stacks = _add_scripts(base, its_scripts, find_settings)
            stacks += _list_other_uses(base, stacks, document, bool(everywhere))
        else:
            stacks = _add_scripts(base, _select_changed(its_scripts, changed), find_settings)
        yield from (Stack(path, _add_framework(facts, document.framework)) for path, facts in stacks)
    for path, facts in _add_scripts(Stack("", Facts()), _select_changed(unpaired, changed), find_settings):
        why = "it is not clear which pins it runs on; name both files to check them together"
        gaps = (Unchecked(f"versions for {facts.label}", why),) if sources else ()
        yield Stack(path, facts._replace(unchecked=gaps))


def _list_other_uses(base: Stack, launched: list[Stack], document: Document, is_named: bool) -> list[Stack]:
    """A serving script in a repository does not show that nobody trains on the same pins, if they are fit for it."""
    is_settled = launched and (is_named or any(map(_is_training, launched)) or not _can_train(base.facts))
    others = [] if is_settled else [base]
    if base.facts.jobs and document.kind != "script" and not any(map(_is_training, launched + others)):
        others.append(Stack(base.path, base.facts._replace(jobs=())))
    return others


def _can_train(stack: Facts) -> bool:
    names = {*stack.packages, *(each.name for each in stack.requirements)}
    return "" in names or not names.isdisjoint(load_matrix().policy["training_packages"])


def _add_framework(stack: Facts, framework: tuple[Install, ...]) -> Facts:
    """It is installed last, so that it makes no predicted version uncertain."""
    present = {
        each.name: not install.uninstall for install in stack.installs for each in install.requirements
    }
    if not framework or stack.packages or CORE_PACKAGES.isdisjoint(present):
        return stack
    is_present = present.get(framework[0].requirements[0].name)
    return stack if is_present else stack._replace(installs=stack.installs + framework)


def _is_training(stack: Stack) -> bool:
    return any(job.is_training for job in stack.facts.jobs)


def _select_changed(scripts: list[Document], changed: set[str] | None) -> list[Document]:
    """The changed scripts. One that starts a node of a cluster is still compared with those in its folder."""
    affected = {script.path for script in scripts if script.is_affected(changed)}
    nodes = {script.path for script in scripts if script.has_several_nodes}
    folders = {os.path.dirname(path) for path in affected & nodes}
    affected.update(path for path in nodes if os.path.dirname(path) in folders)
    return [script for script in scripts if script.path in affected]


def _apply_constraints(documents: list[Document]) -> list[Document]:
    """A constraints file asks for nothing; it limits the requirements files beside it."""
    by_folder: dict[str, tuple[list[int], list[int]]] = {}
    for index, document in enumerate(documents):
        if document.kind == "requirements" and document.stacks:
            limited, limits = by_folder.setdefault(os.path.dirname(document.path), ([], []))
            (limits if is_constraints_file(document.path) else limited).append(index)
    for limited, limits in filter(all, by_folder.values()):
        for index in limited:
            document, stack = documents[index], documents[index].stacks[0]
            stacks = tuple(
                stack._replace(
                    label=f"{stack.label} with {limit.label}",
                    installs=(combine_installs([*stack.installs, *map(as_constraints, limit.installs)]),),
                )
                for limit in (documents[each].stacks[0] for each in limits)
            )
            uses = document.uses.union(os.path.realpath(documents[each].path) for each in limits)
            documents[index] = document._replace(stacks=stacks, uses=uses)
        for index in limits:
            documents[index] = documents[index]._replace(stacks=())
    return documents


def _put_on_machines(stacks: list[Stack], machines: list[Stack]) -> Iterator[Stack]:
    for machine_path, machine in machines:
        from envdoctor.inputs.reports.merging import prefer_listed_gpus

        for path, facts in stacks or [Stack(machine_path, Facts())]:
            label = f"{facts.label} on {machine.label}" if machines[1:] and facts.label else facts.label
            both = prefer_listed_gpus(machine.overlaid(facts), machine)
            yield Stack(path, both._replace(label=label or machine.label))


def _add_scripts(base: Stack, scripts: list[Document], find_settings: FindSettings) -> list[Stack]:
    """Scripts make a separate stack if they install more, or belong to a project inside that of the pins."""
    facts, project = base.facts, find_settings(base.path).folder if base.path and scripts else ""
    groups: dict[tuple[str, object], list[Document]] = {}
    for script in scripts:
        added = (each for install in script.launch.installs for each in install.requirements)
        own = find_settings(script.path).folder
        key = own if own.startswith(project) else project, tuple(each._replace(origin=None) for each in added)
        groups.setdefault(key, []).append(script)
    stacks = []
    for (folder, _), group in groups.items():
        first = group[0]
        label = " + ".join(filter(None, (facts.label, first.path if first.launch.installs else "")))
        launched = facts._replace(
            label=label if facts.label else f"{len(group)} launch scripts" if group[1:] else first.path,
            installs=facts.installs + first.launch.installs,
            jobs=facts.jobs + tuple(job for script in group for job in script.launch.jobs),
            observations=sum((script.launch.observations for script in group), facts.observations),
        )
        stacks.append(Stack(base.path if base.path and folder == project else first.path, launched))
    return stacks
