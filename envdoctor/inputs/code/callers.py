"""How surely a function runs, judged from the lines that call it. This reads indentation, so it needs no parser."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Iterable

from envdoctor.analysis.api.entry_points import MAIN_METHODS
from envdoctor.inputs.code.files import PythonFile
from envdoctor.inputs.code.guards import VERSION_TEST, least_certain
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import CERTAINTIES, Certainty

MAX_CALLS = 8
_ALWAYS_CALLED = MAIN_METHODS | {"__call__", "__post_init__", "forward"}
_GIVES_UP = re.compile(r"\n[ \t]*(raise\b.*(\n.*){0,6}|(\w+\.)?exit\(.*|return [1-9])\Z")
_HEADER = re.compile(
    r"\n([ \t]*)(?:async )?(def|class|if|elif|else|try|except|case|for|while|with)\b *(\w*)(.*)"
)


@functools.lru_cache(maxsize=2**10)
def _list_headers(text: str) -> list[tuple[int, int, str, str, str]]:
    """The offset, indentation, keyword, next word and text of each line that starts a block."""
    return [
        (each.start() - 1, len(each[1]), each[2], each[3], each[0]) for each in _HEADER.finditer(f"\n{text}")
    ]


def read_enclosing(text: str, offset: int) -> tuple[Certainty, tuple[str, ...]]:
    """How surely a line runs within its function, and the outermost function, or class and method, around it."""
    start = text.rfind("\n", 0, offset) + 1
    line = text[start : text.find("\n", offset)]
    depth = len(line) - len(line.lstrip())
    certainty: Certainty = "conditional" if re.search(r"\b(if|else|lambda|and|or)\b", line) else "always"
    owners: list[tuple[str, str]] = []
    seeks_if = False
    headers = _list_headers(text) if depth else []
    for at, indent, keyword, name, code in reversed(headers[: bisect.bisect(headers, (start - 1,))]):
        if indent >= depth + seeks_if:
            continue
        depth, seeks_if = indent, keyword in ("elif", "else")
        if keyword in ("def", "class"):
            owners.insert(0, (keyword, name))
        elif keyword == "try" and not _may_recover(text, at, indent):
            pass
        elif name != "__name__" and keyword not in ("for", "while", "with") and not _is_usual(keyword, code):
            is_guard = keyword in ("try", "except") or VERSION_TEST.search(code)
            certainty = least_certain(certainty, "guarded" if is_guard else "conditional")
        if not (depth or seeks_if):
            break
    return certainty, tuple(name for _, name in owners[: 2 if owners and owners[0][0] == "class" else 1])


def _is_usual(keyword: str, header: str) -> bool:
    return (
        keyword == "if" and re.search(load_matrix().section("parts")["true_by_default"], header) is not None
    )


def _may_recover(text: str, offset: int, indent: int) -> bool:
    """Whether the `try` that starts here has a handler that neither raises nor ends the process with an error."""
    body = rf"(?:[ \t]*(?:#.*)?\n|[ \t]{{{indent + 1}}}.*\n)*"
    found = re.compile(rf"\n?.*\n{body}((?:[ \t]{{{indent}}}except\b.*\n{body})*)").match(
        f"{text}\n", max(offset, 0)
    )
    handlers = re.split(rf"(?m)^[ \t]{{{indent}}}except\b", found[1])[1:] if found else [""]
    return not all(_GIVES_UP.search(each.rstrip()) or "KeyboardInterrupt:" in each for each in handlers)


class CallFinder:
    def __init__(
        self,
        is_entry: Callable[[PythonFile], bool],
        list_importers: Callable[[PythonFile], Iterable[PythonFile]],
    ) -> None:
        self._is_entry = is_entry
        self._list_importers = functools.cache(list_importers)
        self._list_users = functools.cache(self._find_users)
        self._known: dict[tuple[PythonFile, tuple[str, ...]], Certainty] = {}

    def _find_users(self, file: PythonFile, name: str) -> list[PythonFile]:
        return [file, *(each for each in self._list_importers(file) if name in each.text)]

    def judge_line(self, file: PythonFile, offset: int) -> Certainty:
        certainty, owner = read_enclosing(file.text, offset)
        return least_certain(certainty, self.judge(file, owner))

    def judge(self, file: PythonFile, owner: tuple[str, ...]) -> Certainty:
        """All the functions of an entry point count as called, unless it calls them only under conditions."""
        if not owner:
            return "always"
        if (file, owner) not in self._known:
            self._known[file, owner] = "conditional"  # for a function that calls itself
            is_hook = owner[1:] and owner[1] in _ALWAYS_CALLED
            is_hook = is_hook or ".".join(owner) in load_matrix().section("parts")["always_called"]
            own: Certainty = "always" if is_hook else self._judge_calls(file, owner)
            self._known[file, owner] = least_certain(own, self.judge(file, owner[:-1]))
        return self._known[file, owner]

    def _judge_calls(self, file: PythonFile, owner: tuple[str, ...]) -> Certainty:
        found: list[Certainty] = []
        for caller in self._list_users(file, owner[0]):
            for certainty, around in _list_calls(caller.text, owner[-1], len(owner) > 1):
                if (caller, around[: len(owner)]) != (file, owner):
                    found.append(least_certain(certainty, self.judge(caller, around)))
                if "always" in found or len(found) == MAX_CALLS:
                    return min(found, key=CERTAINTIES.index)
        is_started = self._is_entry(file) and (found or not _is_left_over(file, owner))
        return min(found, key=CERTAINTIES.index, default="always" if is_started else "conditional")


def _is_left_over(file: PythonFile, owner: tuple[str, ...]) -> bool:
    """A plain helper whose name stands nowhere else. People do switch between functions that train."""
    text, name = file.text, owner[0]
    if owner[1:] or "__main__" not in text or re.search(r"Fire\(\)|globals\(\)|__name__\]", text):
        return False
    plain = re.search(rf"(?m)^(?!@|\)).*\ndef {name}\(.*((?:\n[ \t)].*|\n)*)", text)
    return plain is not None and ".train(" not in plain[1] and len(re.findall(rf"\b{name}\b", text)) == 1


@functools.lru_cache(maxsize=2**16)
def _list_calls(text: str, name: str, is_method: bool) -> list[tuple[Certainty, tuple[str, ...]]]:
    called, end = f".{name}(" if is_method else f"{name}(", 0
    calls: list[tuple[Certainty, tuple[str, ...]]] = []
    while (found := text.find(called, end)) >= 0 and len(calls) < MAX_CALLS:
        end, before = found + 1, text[text.rfind("\n", 0, found) + 1 : found]
        if "#" not in before and (is_method or not re.search(r"(\w|def |class )$", before[-6:])):
            calls.append(read_enclosing(text, found))
    return calls
