"""The rules that `check` applies, restated as combinations of releases to avoid."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from envdoctor.knowledge.expressions import AllOf, AnyOf, Condition, FactTest, Not, PackageTest
from envdoctor.knowledge.indexes import TORCH_COMPANIONS
from envdoctor.knowledge.masks import (
    ABSENT,
    ALL_RELEASES,
    Choices,
    Releases,
    choices_of,
    release_at,
    releases_of,
    split,
    union,
)
from envdoctor.knowledge.rule import Rule, list_missing_packages
from envdoctor.model.facts import NCCL_WHEELS, Build, Facts, Package, Severity
from envdoctor.model.keys import BUILD_KEYS, SUPPORT_KEYS, Key, namespace_of
from envdoctor.resolve.candidates import CandidateSet
from envdoctor.resolve.problem import Incompatibility, Reason, Terms, rule_out
from envdoctor.rules.binary import check_binaries, have_other_cuda
from envdoctor.rules.builds import GPU_PACKAGES, infer_build
from envdoctor.rules.context import Context, build_stack_context, collect_keys, compare, expand_contexts
from envdoctor.rules.models import find_supporting_releases
from envdoctor.rules.severity import fit_to_use, max_severity_of


def compile_rules(candidates: CandidateSet, target: Facts, about: str | None = None) -> list[Incompatibility]:
    """The errors, warnings and most costly notes on a target that has been through `infer_hardware`.

    `about` keeps only the written rules that blame that subject.
    """
    matrix, compiler = candidates.matrix, _RuleCompiler(candidates)
    target = target._replace(packages=candidates.fixed)
    contexts = list(expand_contexts(build_stack_context(target, matrix), target.jobs, matrix))
    keys = collect_keys(contexts).union(BUILD_KEYS, SUPPORT_KEYS)
    if about:
        rules = [
            rule for rule in matrix.rules.select(_list_releases(candidates), keys) if about in rule.subjects
        ]
    else:
        rules = _list_rules(candidates, keys)
    found = [one for rule in rules for one in compiler.compile_for_all(rule, contexts)]
    if target.gpus or Key.DRIVER_CUDA in target.values:
        found += compiler.compile_builds(target)
    return found if about else [*found, *compiler.compile_companions()]


def admit_undeclared(candidates: CandidateSet, target: Facts) -> None:
    """Lets the solver add the packages that some rule reports as missing."""
    for rule in _list_rules(candidates, set(target.values).union(*(job.values for job in target.jobs))):
        for name in list_missing_packages(rule):
            candidates.admit(name)
    candidates.explore()


def _list_releases(candidates: CandidateSet) -> dict[str, Releases]:
    """The releases that each package may get."""
    releases = dict.fromkeys(("nccl", *candidates.fixed), ALL_RELEASES)
    for name, package in candidates.fixed.items():
        if (catalog := candidates.matrix.catalog(name)) and (
            position := catalog.position(package.version)
        ) is not None:
            releases[name] = release_at(position)
    return releases | {name: releases_of(domain) for name, domain in candidates.domains.items()}


def _list_rules(candidates: CandidateSet, keys: set[str]) -> list[Rule]:
    matrix, releases = candidates.matrix, _list_releases(candidates)
    rules = matrix.rules.select(releases, keys) + matrix.select_instances(releases, keys)
    open_keys = {*candidates.domains, *(["nccl"] if candidates.domains.keys() & NCCL_WHEELS else [])}
    open_keys.update([key for key in BUILD_KEYS if namespace_of(key) in open_keys])
    return [rule for rule in rules if rule.ceiling != "note" and not open_keys.isdisjoint(rule.mentions)]


class _RuleCompiler:
    def __init__(self, candidates: CandidateSet) -> None:
        self._candidates, self._domains = candidates, candidates.domains
        self._builds: dict[str, dict[Build | None, Choices]] = {}
        self._nccl_wheels = [
            name for name in NCCL_WHEELS if name in self._domains and "nccl" not in candidates.fixed
        ]

    def compile_for_all(self, rule: Rule, contexts: Sequence[Context]) -> Iterator[Incompatibility]:
        """Contexts that agree on all that the rule reads give the same result, so only the first is compiled."""
        keys = [key for key in rule.mentions if "." in key or key == Key.MODEL] if contexts[1:] else ()
        is_about_model = any(namespace_of(key) == Key.MODEL for key in keys)
        holding: dict[object, list[Terms]] = {}
        compiled = set()
        for number, context in enumerate(contexts):
            kind = number if is_about_model else tuple(map(context.look_up, keys))
            if kind not in holding:
                holding[kind] = self._filter(rule.when, context, False, [{}])
                # Only for a fault on import can the job's code remove an assumption.
                if rule.stage != "import" and not self._filter(rule.assume, context, True, holding[kind]):
                    holding[kind] = []
            if holding[kind]:
                fitted = fit_to_use(rule, context)
                if (
                    state := (
                        kind,
                        fitted.ceiling,
                        -1 if fitted.assume is rule.assume and fitted.common is rule.common else number,
                    )
                ) not in compiled:
                    compiled.add(state)
                    yield from self._compile_rule(fitted, context, holding[kind])

    def _compile_rule(self, rule: Rule, context: Context, holding: list[Terms]) -> Iterator[Incompatibility]:
        """The combinations for which `check` would report the rule, with the severity that it would give."""
        if not (assumed := self._filter(rule.assume, context, True, holding)):
            return
        can_be_error = max_severity_of(rule) == "error"
        levels: dict[Severity, list[Terms]] = {}
        if rule.effect in ("hang", "wrong-result") and can_be_error and rule.rare.parts:
            levels["note"] = self._filter(rule.rare, context, True, assumed)
        if rule.ceiling != "note" and (shown := self._filter(rule.rare, context, False, assumed)):
            levels["error"] = self._filter(rule.common, context, False, shown) if can_be_error else []
            if (warnings := self._filter(rule.common, context, True, shown)) != levels["error"]:
                levels["warning"] = warnings
        for severity, combinations in levels.items():
            if combinations:
                reason = Reason(rule.id, rule.title, severity, rule.effect, tuple(rule.subjects))
                yield from (Incompatibility(terms, reason) for terms in combinations if terms)

    def _filter(
        self, condition: Condition, context: Context, unknown: bool, within: list[Terms]
    ) -> list[Terms]:
        """The parts of `within` where the condition holds. A test that cannot be decided counts as `unknown`."""
        if isinstance(condition, AllOf):
            for part in condition.parts:
                within = within and self._filter(part, context, unknown, within)
            return within
        if isinstance(condition, AnyOf):
            return [
                terms for part in condition.parts for terms in self._filter(part, context, unknown, within)
            ]
        test = condition.test if isinstance(condition, Not) else condition
        is_negated = test is not condition
        if not (passing := self._find_passing(test, unknown != is_negated, context)):
            truth = context.truth(condition)
            return within if (unknown if truth is None else truth) else []
        if not is_negated:
            return [terms for name, mask in passing.items() for terms in self._narrow(within, name, mask)]
        for name, mask in passing.items():
            within = self._narrow(within, name, ~mask)
        return within

    def _narrow(self, within: list[Terms], name: str, mask: Choices) -> list[Terms]:
        domain = self._domains[name]
        return [{**terms, name: both} for terms in within if (both := terms.get(name, domain) & mask)]

    def _find_passing(self, test: PackageTest | FactTest, unknown: bool, context: Context) -> Terms:
        """The choices that pass the test; one of them is enough. Empty if the test depends on no choice."""
        if isinstance(test, PackageTest):
            if test.name in self._domains and test.releases is not None:
                return {test.name: choices_of(test.releases)}
            catalogs = self._candidates.catalogs
            return {
                name: choices_of(catalogs[name].matching(test.specifier)) for name in self._expand(test.name)
            }
        if (package := SUPPORT_KEYS.get(test.name, "")) in self._domains:
            if (releases := find_supporting_releases(test.name, context.values, context.matrix)) is None:
                return {}
            return {package: choices_of(releases) if compare(test, True) else ~choices_of(releases)}
        if test.name not in BUILD_KEYS:
            return {}
        owner, _, field = test.name.partition(".")

        def passes(build: Build | None) -> bool:
            value = getattr(build, field, None)
            truth = None if value is None else compare(test, value)
            return unknown if truth is None else truth

        return {name: self._select_builds(name, passes) for name in self._expand(owner)}

    def _expand(self, name: str) -> list[str]:
        """The candidates that a rule means by this name."""
        return self._nccl_wheels if name == "nccl" else [name] if name in self._domains else []

    def _group_by_build(self, name: str) -> dict[Build | None, Choices]:
        if name not in self._builds:
            candidates = self._candidates
            builds = self._builds[name] = defaultdict(Choices)
            for choice in split(self._domains[name] & ~ABSENT):
                package = Package(name, candidates.version(name, choice))
                builds[infer_build(package, candidates.platform.arch, candidates.matrix)] |= choice
        return self._builds[name]

    def _select_builds(self, name: str, test: Callable[[Build | None], object]) -> Choices:
        return union(choices for build, choices in self._group_by_build(name).items() if test(build))

    def compile_builds(self, target: Facts) -> Iterator[Incompatibility]:
        """The builds that the target's GPUs or driver cannot run."""
        matrix, torch_build = self._candidates.matrix, self._candidates.torch_build
        for name in GPU_PACKAGES:
            for build, choices in self._group_by_build(name).items() if name in self._domains else ():
                alone = {"nccl" if name in NCCL_WHEELS else name: Package(name, build=build)}
                for fault in check_binaries(target._replace(packages=alone), matrix):
                    rule = matrix.rules[fault.rule_id]
                    reason = Reason(rule.id, rule.title, fault.max_severity, rule.effect, fault.subjects)
                    yield Incompatibility({name: choices}, reason)
        if target.gpus and "vllm" in self._domains:
            if unread := self._select_builds("vllm", lambda build: not (build and build.sass)):
                yield rule_out("vllm", unread, "has no wheel whose GPU code is known")
        if torch_build.startswith("cu") and {"torch", "vllm"} <= self._domains.keys():
            major = torch_build[2:4]
            other = self._select_builds(
                "vllm", lambda build: build and build.cuda and build.cuda[:2] != major
            )
            yield rule_out("vllm", other, f"has no CUDA {major} wheel")

    def compile_companions(self) -> Iterator[Incompatibility]:
        """A recent torchvision or torchaudio no longer pins torch, but must still have its CUDA."""
        candidates, rule = self._candidates, self._candidates.matrix.rules["companion-of-other-build"]
        for name in (name for name in TORCH_COMPANIONS if {name, "torch"} <= self._domains.keys()):
            if held := candidates.matrix.hardware.indexes["torch"].get(candidates.torch_build):
                missing = ~candidates.select_built_with(name, held) & ~ABSENT
                yield rule_out(name, missing, f"is not on PyTorch's {candidates.torch_build} index")
            reason = Reason(rule.id, rule.title, "warning", rule.effect, (name, "torch"))
            for build, choices in self._group_by_build(name).items():
                if other := self._select_builds("torch", functools.partial(have_other_cuda, build)):
                    yield Incompatibility({name: choices, "torch": other}, reason)
