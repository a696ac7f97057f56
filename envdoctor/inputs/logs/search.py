"""Looks for a thousand signatures in one pass over a text."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, Implementation

from envdoctor.knowledge.rule import GAP

_CALL = re.compile(r"\w+\(\)")


class SignatureSearch:
    def __init__(self, signatures: Iterable[str]) -> None:
        self._by_anchor: dict[str, dict[str, list[str]]] = {}
        for signature in signatures:
            parts = signature.split(GAP)
            self._by_anchor.setdefault(max(parts, key=len), {})[signature] = parts
        self._automaton = AhoCorasick(self._by_anchor, store_patterns=True, implementation=Implementation.DFA)

    def within(self, text: str) -> list[str]:
        """The signatures whose parts all stand in the text, in order."""
        anchors = self._automaton.find_matches_as_strings(text, overlapping=True)
        return anchors and [
            signature
            for anchor in dict.fromkeys(anchors)
            for signature, parts in self._by_anchor[anchor].items()
            if _in_order(parts, text)
        ]


def _in_order(parts: list[str], text: str) -> bool:
    position = 0
    for part in parts:
        position = text.find(part, position)
        # `get_batch()` is not the function that `_own_get_batch()` names.
        while position > 0 and text[position - 1] == "_" and _CALL.match(part):
            position = text.find(part, position + 1)
        if position < 0:
            return False
        position += len(part)
    return True
