"""What `pin` learns from a repository: which of its stacks to start from, and the jobs that run on that stack."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from envdoctor.errors import InputError
from envdoctor.inputs.code.imports import add_import_facts
from envdoctor.inputs.discovery.folders import folders_above
from envdoctor.inputs.settings import ReadSettings
from envdoctor.inputs.stacks import read_inputs, read_stacks
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Unchecked
from envdoctor.resolve.usage import combine_jobs
from envdoctor.wording import format_list


def read_stack(path: str, python: str | None, matrix: Matrix) -> Facts:
    """A file's first stack, or the one in a folder that has the most of a training stack."""
    if not os.path.isdir(path):
        return next(iter(read_stacks([path], python=python)), Facts())
    stacks = [each for each in read_stacks([path], python=python) if each.packages or each.installs]
    if not stacks:
        return Facts()

    def rank(stack: Facts) -> tuple[bool, bool, bool, int, int]:
        """The README may install only a server or a demo, so a list with training packages comes first."""
        names = {*stack.packages, *(one.name for one in stack.requirements)}
        count = len(names & {*matrix.policy["main_packages"]})
        return count > 0, not stack.assumption, bool(stack.jobs), count, -len(stack.label)

    best = max(stacks, key=rank)
    others = [each.label for each in stacks if each.label != best.label]
    gap = Unchecked(
        format_list(others), f"these pins are for {best.label}: name another file to pin that one"
    )
    return best._replace(unchecked=(gap,) if others else ())


def find_folder(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path) or "."


def find_root(path: str) -> str:
    """The top of the git repository that holds a path, or an empty string."""
    folders = folders_above(os.path.join(find_folder(path), "any"))
    return next((os.path.relpath(each) for each in folders if os.path.exists(os.path.join(each, ".git"))), "")


def read_job(files: Sequence[str], python: str | None) -> Facts:
    """The launch commands and code that run on the first file's stack or, with no file, in this repository."""
    path = files[0] if files else "."
    if not (root := find_root(path) or (find_folder(path) if files and os.path.exists(path) else "")):
        return Facts()
    stacks = _read_stacks_under(root, python)
    job = _combine(stacks) if os.path.isdir(path) else _find_job_of_file(path, root, stacks, python)
    return add_import_facts(job, job.code) if job.code else job


def _find_job_of_file(path: str, root: str, stacks: Sequence[Facts], python: str | None) -> Facts:
    nearby = stacks
    # The top README may lead to another part of the repository, but the user has named this one.
    if os.path.realpath(find_folder(path)) != os.path.realpath(root):
        nearby = _read_stacks_under(find_folder(path), python)
        stacks = [*nearby, *stacks]
    job = _combine([each for each in stacks if os.path.realpath(path) in _list_files(each)])
    if job.code or os.path.basename(path) != "requirements.txt":
        return job
    # A folder's general list of training packages is for its code, also if the README installs in another way.
    text = reread_text(path)
    is_empty = not re.search(r"(?m)^\s*[^#\s]", text)
    is_for_training = is_empty or re.search(r"(?mi)^((py)?torch|transformers|trl)\b", text)
    return whole if is_for_training and (whole := _combine(nearby)).code else job


def _read_stacks_under(folder: str, python: str | None) -> list[Facts]:
    try:
        return [each.facts for each in read_inputs([folder], lambda _: ReadSettings(python=python)).stacks]
    except InputError:  # another file of the repository is no reason to refuse this one
        return []


def _combine(stacks: Sequence[Facts]) -> Facts:
    """The jobs that the README leads to decide the versions. The other training scripts must still import."""
    job = combine_jobs([each for each in stacks if not each.is_aside])
    whole = combine_jobs(stacks)
    if not (job.code and whole.code):
        return job if job.jobs and not whole.code else whole
    return job._replace(code=job.code._replace(files=whole.code.files))


def _list_files(stack: Facts) -> set[str]:
    origins = [*(one.origin for one in stack.requirements), *(one.origin for one in stack.packages.values())]
    return {os.path.realpath(path) for path in {stack.label, *(origin.path for origin in origins if origin)}}
