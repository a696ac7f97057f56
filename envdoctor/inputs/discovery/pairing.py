"""Decides which pins each launch script runs on."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envdoctor.inputs.aliases import CORE_PACKAGES, from_prose
from envdoctor.inputs.discovery.folders import folders_above, list_script_folders
from envdoctor.inputs.documents import Document
from envdoctor.knowledge.versions import specifier_set
from envdoctor.model.facts import Facts, Job
from envdoctor.model.keys import Key

_SWITCHED_ON = {
    Key.LAUNCH_USE_VLLM: "vllm",
    Key.LAUNCH_DEEPSPEED: "deepspeed",
    Key.LAUNCH_MEGATRON: "megatron-core",
    Key.LAUNCH_LIGER: "liger-kernel",
}
_COMMON_WORDS = frozenset({"txt", "sh", "py", "yaml", "yml", "train", "run"})
_KIND = (Key.LAUNCH_FRAMEWORK, Key.LAUNCH_ROLE, Key.LAUNCH_USE_VLLM, Key.LAUNCH_VLLM_MODE)
_ALWAYS_RUN = {"torch", "transformers", "trl", "accelerate", "peft"}
OUTDATED = r"(?i)(^|[/\\_.-])(legacy|old|deprecated|archived?|obsolete|failed|backup|bak|before)([/\\_.-]|$)"


class Candidate(NamedTuple):
    """A stack that launch scripts may run on."""

    number: int
    requests: dict[str, set[str]]
    words: frozenset[str]  # of its label
    depth: int  # the length of the path of the nearest folder that it serves and that holds the script
    is_usual: bool  # False for an optional or undocumented install
    is_unused: bool


def find_core_requests(stack: Facts, with_sources: bool = True) -> dict[str, set[str]]:
    """The core packages that a stack holds or asks for by name, each with its specifiers."""
    requests = {
        name: {f"=={package.version}" if package.version else ""}
        for name, package in stack.packages.items()
        if name in CORE_PACKAGES
    }
    for install in stack.installs:
        for requirement in () if install.uninstall else install.requirements:
            if requirement.name in CORE_PACKAGES and (with_sources or not requirement.url):
                requests.setdefault(requirement.name, set()).add(requirement.specifier)
    return requests


def assign_jobs(
    stacks: Sequence[tuple[Document, Facts]], scripts: Sequence[Document]
) -> Iterator[tuple[int | None, Document]]:
    """Each script with the number of each stack that it probably runs on, or None if that is unclear.

    `stacks` pairs each stack with the file that it came from.
    """
    serving = _group_by_folder(stacks)
    kinds_given: set[object] = set()
    for script in scripts:
        enclosing = _list_enclosing(script, serving)
        needed = {name for job in script.launch.jobs for name in _list_packages_run(job)}
        best = _select_best(enclosing, script, needed)
        if not best or _disagree(best, needed) or _is_outdated(script, best[0]):
            yield None, script
            continue
        kind = tuple(
            getattr(job.values.get(key), "value", None) for job in script.launch.jobs for key in _KIND
        )
        versions_seen = set()
        # A script with installs of its own makes a new stack, and one of those is enough.
        for candidate in {
            each.number: each for each in best[: 1 if script.launch.installs else None]
        }.values():
            versions = tuple(
                frozenset(candidate.requests.get(name, "-")) for name in sorted(needed | _ALWAYS_RUN)
            )
            # Extras often differ only in tools. One script of each kind is enough to show how those are used.
            if versions not in versions_seen or (candidate.number, kind) not in kinds_given:
                versions_seen.add(versions)
                kinds_given.add((candidate.number, kind))
                yield candidate.number, script


def _list_enclosing(script: Document, serving: dict[str, list[Candidate]]) -> list[Candidate]:
    """The stacks above the script or, if there are none, those that are above every program that it starts."""

    def list_above(path: str) -> list[Candidate]:
        return [each for folder in folders_above(path) for each in serving.get(folder, ())]

    if above := list_above(script.path):
        return above
    launches = script.launch.code.launches if script.launch.code else ()
    first, *others = [list_above(each.path) for each in launches if each.path] or [[]]
    return [each for each in first if all(each in found for found in others)]


def _group_by_folder(stacks: Sequence[tuple[Document, Facts]]) -> dict[str, list[Candidate]]:
    """The stacks that the scripts in each folder may run on."""
    serving: dict[str, list[Candidate]] = {}
    for number, (document, stack) in enumerate(stacks):
        if document.kind != "python" and (requests := find_core_requests(stack)):
            words, paths = _split_words(os.path.basename(stack.label)), (document.path, *document.stands_for)
            for folder in dict.fromkeys(each for path in paths for each in list_script_folders(path)):
                candidate = Candidate(
                    number,
                    requests,
                    words,
                    len(folder),
                    not stack.assumption,
                    stack.is_unused,
                )
                serving.setdefault(folder, []).append(candidate)
    return serving


def _select_best(candidates: list[Candidate], script: Document, needed: set[str]) -> list[Candidate]:
    """Those that name what the script runs; of these the nearest; the usual; then any that it is named after."""
    words = _split_words(os.path.basename(script.path))
    nearest = max((each.depth for each in candidates if not each.is_unused), default=0)
    candidates = [each for each in candidates if not each.is_unused or each.depth > nearest]
    ranks = [
        (
            len(needed & each.requests.keys()),
            each.depth,
            each.is_usual,
            len(words & each.words),
        )
        for each in candidates
    ]
    top = max(ranks, default=None)
    return [candidate for candidate, rank in zip(candidates, ranks, strict=True) if rank == top]


def _is_outdated(script: Document, pins: Candidate) -> bool:
    """Judged by its path from the pins, as the folders above those say nothing of the script."""
    return re.search(OUTDATED, os.path.abspath(script.path)[pins.depth :]) is not None


def _list_packages_run(job: Job) -> Iterator[str]:
    if framework := job.values.get(Key.LAUNCH_FRAMEWORK):
        yield from_prose(str(framework.value))
    for key, name in _SWITCHED_ON.items():
        if key in job.values and job.values[key].value is True:
            yield name


def _disagree(candidates: list[Candidate], needed: set[str]) -> bool:
    """Whether they ask for different versions of what the script runs, so that it may suit only some."""
    return any(
        _have_no_common_version(
            frozenset(frozenset(each.requests.get(name, ())) - {""} for each in candidates)
        )
        for name in needed
    )


@functools.cache
def _have_no_common_version(requests: frozenset[frozenset[str]]) -> bool:
    ranges = [
        functools.reduce(operator.or_, (specifier_set(specifier).to_range() for specifier in specifiers))
        for specifiers in requests
        if specifiers
    ]
    return len(ranges) > 1 and bool(functools.reduce(operator.and_, ranges).is_empty)


def _split_words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", name.lower())) - _COMMON_WORDS
