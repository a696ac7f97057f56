"""Compiled rules. A check builds only the few that its packages and facts can satisfy."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from envdoctor.knowledge.condition_table import Row, make_condition_loader, store_condition
from envdoctor.knowledge.expressions import FactTest, PackageTest
from envdoctor.knowledge.masks import ALL_RELEASES, Releases
from envdoctor.knowledge.rule import CONDITION_FIELDS, Rule

Fields = Mapping[str, Any]


def store_rules(rules: Iterable[Fields]) -> dict[str, Any]:
    """Each rule's fields as JSON text, and an index of the tests without which its `when` cannot hold."""
    conditions: dict[Row, int] = {}
    ids, rows, applied = [], [], []
    packages: dict[str, dict[Releases, list[int]]] = defaultdict(lambda: defaultdict(list))
    facts: dict[str, list[int]] = defaultdict(list)
    for number, fields in enumerate(rules):
        stored = {key: store_condition(fields[key], conditions) for key in CONDITION_FIELDS if key in fields}
        ids.append(fields["id"])
        rows.append(json.dumps({**fields, **stored}, separators=(",", ":")))
        applied += [] if fields.get("derived") or fields.get("ceiling") == "log" else [number]
        for test in fields["when"].parts if "when" in fields else ():
            if isinstance(test, PackageTest):
                packages[test.name][test.releases or ALL_RELEASES].append(number)
            elif isinstance(test, FactTest):
                facts[test.name].append(number)
    ranges = {name: list(numbers.items()) for name, numbers in packages.items()}
    index = {"applied": applied, "packages": ranges, "facts": facts}
    return {"ids": ids, "rows": rows, "conditions": list(conditions), **index}


class RuleTable:
    """What `store_rules` gave. `build` makes a rule from its fields."""

    def __init__(self, stored: Mapping[str, Any], build: Callable[..., Rule]) -> None:
        self._stored, self._build = stored, build
        self._load_condition = make_condition_loader(stored["conditions"])
        self.ids: Sequence[str] = stored["ids"]
        self.load = functools.cache(self._load)

    def _load(self, number: int) -> Rule:
        fields = json.loads(self._stored["rows"][number])
        fields.update((key, self._load_condition(fields[key])) for key in CONDITION_FIELDS if key in fields)
        return self._build(**fields)

    def select(self, releases: Mapping[str, Releases], keys: Container[str]) -> list[Rule]:
        """The rules that apply without a log, apart from those that need another package, release or fact."""
        numbers = set(self._stored["applied"])
        for name, ranges in self._stored["packages"].items():
            possible = releases.get(name, 0)
            numbers.difference_update(*(needing for mask, needing in ranges if not mask & possible))
        numbers.difference_update(
            *(needing for key, needing in self._stored["facts"].items() if key not in keys)
        )
        return list(map(self.load, sorted(numbers)))


class RulesById(Mapping[str, Rule]):
    """The shipped rules and a team's own, which replace any of the same id."""

    def __init__(self, shipped: RuleTable, own: Iterable[Rule]) -> None:
        self._shipped, self._own = shipped, {rule.id: rule for rule in own}
        self._numbers = dict(zip(shipped.ids, range(len(shipped.ids)), strict=True))
        self._ids = self._numbers | self._own

    def __getitem__(self, name: str) -> Rule:
        return self._own.get(name) or self._shipped.load(self._numbers[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def select(self, releases: Mapping[str, Releases], keys: Container[str]) -> list[Rule]:
        rules = {rule.id: rule for rule in self._shipped.select(releases, keys)} | self._own
        return [rule for rule in rules.values() if not rule.derived and rule.ceiling != "log"]
