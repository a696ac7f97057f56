"""Describes a use that fails: the releases that support it, and what replaces it."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

from envdoctor.analysis.api.compatibility import ApiChecker, UseJudge, make_question, parse_call
from envdoctor.analysis.api.lookup import IndexEntry
from envdoctor.knowledge.api_index import PackageIndex, list_indexed_packages
from envdoctor.knowledge.masks import runs
from envdoctor.model.code import CodeMismatch, CodeUse, FailingUse, Symbol
from envdoctor.model.facts import Facts, Observation
from envdoctor.wording import format_count, format_list

_RULES = {
    "module": "code-missing-module",
    "name": "code-missing-name",
    "platform": "code-missing-name",
    "override": "code-changed-signature",
    "refused": "code-refused-version",
}
_OPTIONS = ("option", "recipe-key", "ignored-key")


def describe(group: Sequence[FailingUse], facts: Facts, checker: ApiChecker) -> Observation:
    use, mismatch, severity, doubt = group[0]
    package = checker.open_package(mismatch.root)
    versions = {name: each.version for name, each in facts.packages.items()}
    unguarded = use if use.kind == "refusal" else use._replace(only_with=((),))
    supporting = checker.find_supporting(unguarded, package.name, versions)
    ranges = _spell_ranges(package, supporting)
    installed = checker.locate(versions)
    finder = _Replacements(checker, installed, package, supporting)
    advice = "" if severity == "note" else finder.advise(use, mismatch)
    install = f"install {ranges}" if ranges else ""
    where = (
        f"This works with {ranges}."
        if ranges
        else f"No release of {package.name} in the matrix supports this."
    )
    fix = ", or ".join(
        filter(None, ("change the code" if advice else _advise_plainly(use, mismatch), install))
    )
    # A verified change of versions replaces the fix, so the cause names the replacement too.
    hint = f"With this release, {advice}." if advice else ""
    return Observation(
        "code-unknown-option"
        if use.kind in _OPTIONS
        else _RULES.get(mismatch.kind, "code-unexpected-keyword"),
        _write_title(use, mismatch, f"{package.name} {versions[package.name]}"),
        (package.name,),
        tuple(dict.fromkeys(each.use.location for each in group)),
        " ".join(filter(None, (where, hint, doubt))),
        f"{fix[0].upper()}{fix[1:]}.",
        severity,
    )


def summarise(failing: Sequence[FailingUse], facts: Facts) -> Observation:
    package = facts.packages[list_indexed_packages()[failing[0].mismatch.root]]
    names = format_list(each.mismatch.name or each.mismatch.owner for each in failing)
    return Observation(
        "code-missing-name",
        f"Files that the job may not import do not work with {package.name} {package.version}",
        (package.name,),
        tuple(dict.fromkeys(each.use.location for each in failing)),
        f"They use {names}. No launch command or training script is sure to run them on this stack.",
        "List each fault with -v, or name a file to check it as an entry point.",
        "warning",
    )


def _write_title(use: CodeUse, mismatch: CodeMismatch, release: str) -> str:
    callee = ".".join(
        use.target.attributes[-2:]
        if use.on_instance or "." in mismatch.owner.removesuffix(".__init__")
        else use.target.attributes[-1:]
    )
    match mismatch.kind:
        case "module":
            return f"{release} has no module {mismatch.owner}"
        case "name":
            return f"{release} has no {mismatch.name} in {mismatch.owner}"
        case "platform":
            return f"{release} has {mismatch.name} in {mismatch.owner} only on another platform"
        case "override":
            call = parse_call(mismatch.owner)
            unexpected = use.signature.unexpected(call) if use.signature else []
            passed = (
                f"{unexpected[0]}="
                if unexpected
                else format_count(call.positional + len(call.keywords), "argument")
            )
            return f"{release} calls {mismatch.name} with {passed}, which this override does not accept"
        case "refused":
            return f"The code refuses to run with {release}"
        case "too-many":
            return f"{callee} takes fewer positional arguments in {release}"
        case "required":
            return f"{callee} needs the argument {mismatch.name} in {release}"
    if use.kind in _OPTIONS:
        classes = format_list(each.last for each in (use.target, *use.others))
        return f"{classes} {'have' if use.others else 'has'} no option {use.name} with {release}"
    return f"{callee} does not accept {use.name}= with {release}"


def _advise_plainly(use: CodeUse, mismatch: CodeMismatch) -> str:
    if mismatch.kind == "platform":
        return (
            f"import {mismatch.name} under the same test as {mismatch.owner} does, such as one for SageMaker"
        )
    if mismatch.kind == "override":
        return f"give {mismatch.name} the parameters of the base class's method"
    return f"remove {use.name}" if mismatch.kind == "keyword" else "change the code"


def _spell_ranges(package: PackageIndex, mask: int) -> str:
    """Such as "trl>=0.7.10,<=0.25.1". Releases that were not read do not split a range."""
    unread = ((1 << len(package.versions)) - 1) & ~package.read
    spelled = []
    for first, last in runs(mask | unread):
        if inside := mask & ((2 << last) - (1 << first)):
            low, high = (package.versions[bit.bit_length() - 1] for bit in (inside & -inside, inside))
            bounds = [f">={low}"] * bool(first) + [f"<={high}"] * (last < len(package.versions) - 1)
            spelled.append(package.name + (f"=={low}" if low == high and bounds[1:] else ",".join(bounds)))
    return " or ".join(spelled[-3:])


class _Replacements:
    """Suggests only what works with the installed releases."""

    def __init__(
        self, checker: ApiChecker, installed: dict[str, int], package: PackageIndex, supporting: int
    ) -> None:
        self._package = package
        self._judge = checker.open_judge(installed)
        # The deprecation notice is in the last release before this one that still supports the use.
        older = supporting & (installed[package.root] - 1) or supporting
        self._former = checker.open_judge({**installed, package.root: 1 << older.bit_length() >> 1})

    def advise(self, use: CodeUse, mismatch: CodeMismatch) -> str:
        if mismatch.kind == "keyword":
            question = make_question(use)
            renamed = self._list_renames(use.name, [use.target, *use.others])
            accepted = [each for each in renamed if not self._judge.judge(question._replace(name=each))]
            # Several notices may point to one keyword, and not every one of them is a change of name.
            closest = difflib.get_close_matches(use.name, accepted, n=1, cutoff=0)
            new = closest[0] if closest else self._find_similar(use, mismatch)
            return f"write {new} in place of {use.name}" if new else ""
        if mismatch.kind not in ("name", "module") or not mismatch.owner.startswith(self._package.root):
            return ""
        name = mismatch.name or "".join(use.target.attributes[:1])
        if name and (home := self._find_home(name)):
            return f"import {name} from {home}"
        for new in self._list_renames(name, [Symbol(mismatch.owner, (name,))]) if name else ():
            if home := self._find_home(new):
                return f"use {new} from {home} in its place"
        return ""

    def _list_renames(self, name: str, symbols: Sequence[Symbol]) -> Iterator[str]:
        """Deprecation notices read both ways, because the code may also be newer than the release."""
        for judge in (self._former, self._judge):
            for entry in _list_related(judge, symbols):
                for token in entry.module.read_tokens("+renamed"):
                    old, _, new = token.partition(">")
                    yield from [new] if old == name else [old] if new == name else []

    def _find_similar(self, use: CodeUse, mismatch: CodeMismatch) -> str | None:
        entries = list(_list_related(self._judge, [use.target, *use.others]))
        entries += [IndexEntry(each.module, f"{each.key}.__init__") for each in entries]
        if any(use.name in each.tokens for each in entries):
            return None  # It is spelled correctly, and belongs to other releases.
        names = [token for each in entries for token in self._judge.select(each, str.isidentifier)]
        return next(iter(difflib.get_close_matches(use.name, names, n=1, cutoff=0.85)), None)

    def _find_home(self, name: str) -> str | None:
        """The shortest path to the one definition of this name."""
        judge, root = self._judge, self._package.root
        top = self._package.find_module(root)
        exported = (
            [mask for mask, meaning in top.list_bindings(name) if isinstance(meaning, Symbol)] if top else []
        )
        if any(judge.holds(self._package, mask) for mask in exported):
            return root
        homes = [
            module.name
            for module in self._package.search(name)
            if judge.holds(
                self._package, module.find_defining_releases(name) | module.read_tokens("=").get(name, 0)
            )
        ]
        if len(homes) != 1:
            return None
        parts = homes[0].split(".")
        found = judge.resolve(Symbol(homes[0], (name,)))
        parents = (".".join(parts[:length]) for length in range(2, len(parts)))
        return next(
            (each for each in parents if found and judge.resolve(Symbol(each, (name,))) == found), homes[0]
        )


def _list_related(judge: UseJudge, symbols: Sequence[Symbol]) -> Iterator[IndexEntry]:
    for entry in filter(None, map(judge.resolve_entry, symbols)):
        yield from filter(None, judge.list_ancestors(entry))
