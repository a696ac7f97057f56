"""Decides whether a condition is true, false or unknown (None)."""

import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from envdoctor.knowledge import versions
from envdoctor.knowledge.expressions import AllOf, AnyOf, Condition, FactTest, Not, PackageTest
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.masks import ALL_RELEASES, Releases, release_at
from envdoctor.model.facts import UNKNOWN, Fact, Facts, Gpu, Job, Package, Value
from envdoctor.model.keys import BUILD_KEYS, MODEL, VERSION_KEYS, Key, namespace_of
from envdoctor.rules.infer import list_gpu_facts

if TYPE_CHECKING:
    from envdoctor.rules.usage import PartUsage

Truth = bool | None
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OFF = ("", "0", "false", "no", "off", "none", "null")
_ON = ("1", "true", "yes", "on")


class Context(NamedTuple):
    """What a rule is tested against: one stack, on one kind of GPU, with one launch command."""

    facts: Facts
    values: Mapping[str, Fact]
    known_unset: frozenset[str]
    positions: Mapping[str, int]  # of the packages whose release the matrix holds
    matrix: Matrix
    has_development_build: bool
    development_side: int | None = None  # treat development builds as before (0) or at (1) their release
    usage: "PartUsage | None" = None  # None if the job's code is not in sight

    def truth(self, condition: Condition) -> Truth:
        if type(condition) is PackageTest:
            return self.in_range(condition.name, condition.specifier, condition.releases)
        if type(condition) is FactTest:
            found = self.look_up(condition.name)
            return compare(condition, found[0]) if isinstance(found, tuple) else found
        if type(condition) is Not:
            inner = self.truth(condition.test)
            return None if inner is None else not inner
        assert isinstance(condition, (AllOf, AnyOf))
        decisive = type(condition) is AnyOf  # one part with this value settles the whole
        result: Truth = not decisive
        for part in condition.parts:
            truth = self.truth(part)
            if truth is decisive:
                return decisive
            if truth is None:
                result = None
        return result

    def in_range(self, name: str, specifier: str, mask: Releases | None = None) -> Truth:
        package = self.facts.packages.get(name)
        if package is None:
            return False if self.is_absent(name) else None
        if not specifier:
            return True
        if mask is not None and name in self.positions:
            return bool(mask >> self.positions[name] & 1)
        if package.version is None:
            return None
        if not versions.is_development(package.version):
            return self.matrix.admits(package.name, versions.public(package.version), specifier)
        build = f"{package.name}=={versions.public(package.version)}"
        around = versions.neighbours(self.matrix.policy["next_release"].get(build, package.version))
        sides = [versions.satisfies(version, specifier) for version in around]
        if self.development_side is not None:
            return sides[self.development_side]
        return sides[0] if sides[0] == sides[1] else None

    def list_releases(self) -> dict[str, Releases]:
        """The releases that each package of the stack may be."""
        known = {name: release_at(position) for name, position in self.positions.items()}
        return dict.fromkeys(self.facts.packages, ALL_RELEASES) | known

    def is_absent(self, name: str) -> bool:
        if self.facts.completeness == "predicted":
            is_known = self.facts.may_install is not None and name not in self.facts.may_install
            return (
                is_known or name in self.matrix.packages or name == "nccl"
            ) and name not in self.facts.omitted
        return self.facts.completeness == "all" and name not in self.facts.omitted

    def look_up(self, key: str) -> tuple[Value] | bool | None:
        """A fact's value in a tuple, False if it is known to be unset, or None."""
        if fact := self.values.get(key):
            return (fact.value,)
        space = namespace_of(key)
        if key in BUILD_KEYS and space not in self.facts.packages:
            return False if self.is_absent(space) else None
        return False if space in self.known_unset or key in self.known_unset else None


@functools.lru_cache(maxsize=2**14, typed=True)
def compare(test: FactTest, value: Value) -> Truth:
    key, comparison, operand, _ = test
    if comparison == "is":
        return True
    if value == UNKNOWN:
        return None
    text = str(value).lower()
    if comparison == "on":
        return text not in _OFF
    if comparison == "~":
        return re.search(operand, text, re.IGNORECASE) is not None
    if comparison in _ORDERINGS:
        if not text:
            return False
        left, right = _make_comparable(key, text, operand)
        return None if left is None or right is None else bool(_ORDERINGS[comparison](left, right))
    choices = operand.split(",") if comparison == "in" else [operand]
    return any(_equal(key, text, choice.lower()) for choice in choices) != (comparison == "!=")


def _equal(key: str, text: str, operand: str) -> bool:
    if {text, operand} & {"true", "false"}:
        return (text in _ON and operand in _ON) or (text in _OFF and operand in _OFF)
    left, right = _make_comparable(key, text, operand)
    return text == operand or (left is not None and left == right)


def _make_comparable(key: str, text: str, operand: str) -> tuple[Any, Any]:
    if key in VERSION_KEYS:
        # Compared as finely as both are written, so that Python 3.10.12 equals 3.10 and driver 550 may be 550.54.
        depth = min(text.count("."), operand.count(".")) + 1
        left, right = ((*versions.numbers(side), 0, 0, 0)[:depth] for side in (text, operand))
        return (left if text[:1].isdigit() else None), right
    try:
        return float(text), float(operand)
    except ValueError:
        return None, None


def _list_build_facts(name: str, package: Package) -> Iterator[tuple[str, Fact]]:
    for key in BUILD_KEYS:
        owner, _, field = key.partition(".")
        if owner == name and (value := getattr(package.build, field, None)) is not None:
            yield key, Fact(value, package.origin)


def build_stack_context(facts: Facts, matrix: Matrix) -> Context:
    """What holds whatever the GPU and the launch command."""
    values = dict(facts.values)
    positions = {}
    for name, package in facts.packages.items():
        if package.build:
            values.update(_list_build_facts(name, package))
        catalog = matrix.catalog(name)
        if catalog and (position := catalog.position(package.version)) is not None:
            if not catalog.prereleases >> position & 1:
                positions[name] = position
    unlisted = (package.version or "" for name, package in facts.packages.items() if name not in positions)
    has_development_build = any(map(versions.is_development, unlisted))
    return Context(facts, values, facts.known_unset, positions, matrix, has_development_build)


def collect_keys(contexts: Iterable[Context]) -> set[str]:
    """The facts that any of them has."""
    return set[str]().union(*(context.values for context in contexts))


def list_distinct_gpus(facts: Facts) -> list[Gpu]:
    return list({gpu._replace(origin=None): gpu for gpu in facts.gpus or ()}.values())


def expand_contexts(base: Context, jobs: tuple[Job, ...], matrix: Matrix) -> Iterator[Context]:
    """One context for each kind of GPU and each launch command."""
    models = _list_model_facts(base, jobs, matrix)
    usages = _list_usages(base.facts, jobs, matrix)
    for on_gpu in [list_gpu_facts(gpu) for gpu in list_distinct_gpus(base.facts)] or [{}]:
        for job, model, usage in zip(jobs or [None], models, usages, strict=True):
            own = job.values if job else {}
            if Key.MODEL in base.values:  # the stated model replaces a script's
                own = {key: fact for key, fact in own.items() if not MODEL.holds(key)}
            known_unset = base.known_unset.union(job.known_unset if job else ())
            values = {**on_gpu, **base.values, **own, **model}
            yield base._replace(values=values, known_unset=known_unset, usage=usage)


def _list_usages(facts: Facts, jobs: tuple[Job, ...], matrix: Matrix) -> "list[PartUsage | None]":
    if not (facts.code and facts.code.files):
        return [None] * max(len(jobs), 1)
    from envdoctor.rules.usage import open_finder

    return list(map(open_finder(facts, matrix).find, jobs or [None]))


def _list_model_facts(base: Context, jobs: tuple[Job, ...], matrix: Matrix) -> list[dict[str, Fact]]:
    """For each job. Many jobs share a few models."""

    @functools.cache
    def infer(*given: tuple[str, Value]) -> dict[str, Value]:
        from envdoctor.rules.models import infer_model

        return infer_model(dict(given), base.in_range, matrix)

    def complete(values: Mapping[str, Fact]) -> dict[str, Fact]:
        if Key.MODEL not in values:
            return {}
        found = infer(*((key, fact.value) for key, fact in values.items() if key.startswith(MODEL)))
        return {key: Fact(value, values[Key.MODEL].origin) for key, value in found.items()}

    if Key.MODEL in base.values or not jobs:
        return [complete(base.values)] * max(len(jobs), 1)
    return [complete(job.values) for job in jobs]
