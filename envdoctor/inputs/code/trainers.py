"""A job has to build its trainer. So what all the calls that can build it share runs under any conditions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from envdoctor.model.code import CodeUse

_ARGUMENTS = re.compile(r"transformers\..*TrainingArguments|trl\..*(?<!Model)Config")
_TRAINER = re.compile(r"(transformers|trl)\..*Trainer")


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
