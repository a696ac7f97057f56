"""A job has to build its trainer. So what all the calls that can build it share runs under any conditions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from envdoctor.inputs.code.files import PythonFile
from envdoctor.inputs.code.scanner import FileScan
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import CodeUse

_CLASSES = load_matrix().section("parts")["training_classes"]
_TRAINER, _ARGUMENTS = re.compile(_CLASSES["trainer"]), re.compile(_CLASSES["arguments"])
_METHOD = re.compile(r"(?<![a-z])(sft|dpo|grpo|ppo|kto|orpo|reward)(?![a-z])")


def select_by_method(
    entry: PythonFile, files: Collection[PythonFile], scan: Callable[[PythonFile], FileScan]
) -> Collection[PythonFile]:
    """Of several modules that train, train_sft.py uses the one that is named after SFT too."""
    wanted, *others = _METHOD.findall(os.path.basename(entry.path)) or [""]
    methods = {file: set(_METHOD.findall(os.path.basename(file.path))) for file in files}
    named = (use for file in files if wanted in methods[file] for use, _ in scan(file).uses)
    if others or not any(use.kind == "call" and _TRAINER.fullmatch(use.target.dotted) for use in named):
        return files
    return [file for file in files if wanted in methods[file] or not methods[file]]


def list_unavoidable(uses: Sequence[CodeUse]) -> Iterator[CodeUse]:
    """`uses` are those of all the files that an entry point may import."""
    every_call = [use for use in uses if use.kind == "call"]
    is_parsed = any("Parser" in call.target.last for call in every_call)  # A parser builds arguments too.
    for role in (_TRAINER,) if is_parsed else (_TRAINER, _ARGUMENTS):
        calls = [call for call in every_call if role.fullmatch(call.target.dotted)]
        if any(call.certainty == "guarded" for call in calls):
            continue  # Code that tests versions may have another way that is not in sight.
        is_one_class = len({call.target.last for call in calls}) == 1
        if is_one_class and len({(len(call.arguments), _list_keywords(call)) for call in calls}) == 1:
            yield from calls
        if is_one_class or (calls and role is _ARGUMENTS):
            shared = frozenset.intersection(*map(_list_keywords, calls))
            places = {
                (call.target, call.location.path, each.line, each.name)
                for call in calls
                for each in call.arguments
                if each.name in shared
            }
            yield from (
                use for use in uses if use.name and (use.target, *use.location[:2], use.name) in places
            )


def _list_keywords(call: CodeUse) -> frozenset[str]:
    return frozenset(each.name for each in call.arguments if not each.is_optional)
