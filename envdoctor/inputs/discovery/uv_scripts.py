"""A script that `uv run` starts gets the packages of its own header, and not those of the repository."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from envdoctor.errors import InputError
from envdoctor.inputs.documents import Document
from envdoctor.inputs.requirements import RequirementsReader
from envdoctor.inputs.text import reread_text

# These ignore the header. People also copy scripts with a header, and start them in their usual environment.
_RUNS_SCRIPT = r"\buv run(?! +(--\S+ +)*(python|accelerate|torchrun|deepspeed))"


def add_script_stacks(documents: list[Document], root: str) -> list[Document]:
    callers = [each.path for each in documents if each.kind in ("script", "makefile", "guide")]
    documents = list(documents)
    for number, document in enumerate(documents):
        if document.kind == "python" and "# /// script" in reread_text(document.path):
            texts = map(reread_text, (os.path.join(root, "README.md"), *callers))
            if _is_run_by_uv(document.path, texts):
                documents[number] = _add_stack(document)
                _move_jobs(documents, number)
    return documents


def _move_jobs(documents: list[Document], number: int) -> None:
    """The commands that start the script run on its stack too."""
    script, moved = documents[number], []
    for at, caller in enumerate(documents if script.stacks else ()):
        launches = caller.launch.code.launches if caller.launch.code and at != number else ()
        lines = {
            each.origin[:2]
            for each in launches
            if os.path.relpath(each.path or ".") == os.path.relpath(script.path)
        }
        jobs = caller.launch.jobs if lines else ()
        if own := [job for job in jobs if job.origin[:2] in lines or job.origin.path == script.path]:
            others = tuple(job for job in caller.launch.jobs if job not in own)
            documents[at] = caller._replace(launch=caller.launch._replace(jobs=others))
            moved += own
    if moved:
        documents[number] = script._replace(launch=script.launch._replace(jobs=tuple(moved)))


def _is_run_by_uv(path: str, others: Iterator[str]) -> bool:
    own, name = reread_text(path), os.path.basename(path)
    if re.match(rf"#!.*{_RUNS_SCRIPT}", own):
        return True
    return any(name in text and re.search(_RUNS_SCRIPT, text) for text in (own, *others))


def _add_stack(document: Document) -> Document:
    from envdoctor.inputs.projects.inline_script import read_inline_script

    reader = RequirementsReader(strict=False)
    try:
        stack = read_inline_script(reread_text(document.path), document.path, reader)
    except InputError as error:
        return document._replace(mistakes=(error,))
    if stack is None:
        return document
    stack = stack._replace(assumption="a script that the README does not lead to" * document.is_aside)
    return document._replace(stacks=(stack,), mistakes=tuple(reader.mistakes), is_aside=False)
