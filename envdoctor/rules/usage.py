"""Decides whether a job uses the part that a fault is in. matrix/parts.toml says what uses what."""

from __future__ import annotations

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from envdoctor.analysis.api.packages import import_name
from envdoctor.knowledge.api_index import list_indexed_packages
from envdoctor.knowledge.expressions import AllOf, Condition, Not, PackageTest, list_tests
from envdoctor.knowledge.frameworks import get_framework, load_packages
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule import Rule
from envdoctor.model.code import CodeUse
from envdoctor.model.facts import UNKNOWN, Facts, Job
from envdoctor.model.findings import least_severe
from envdoctor.model.keys import Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.wording import format_list

State = Literal["used", "possible", "unused"]


@functools.cache
def _get_root(name: str) -> str:
    return name.partition(" ")[0].partition(".")[0]


@functools.cache
def _compile_part(part: str) -> re.Pattern[str]:
    """Matches a line with a name that is the part, or lies inside it, by whichever path it is imported."""
    words = (re.escape(word).replace(r"\*", r"[\w-]*") for word in part.split("."))
    return re.compile("(?m)^" + r"\.(?:\w+\.)*".join(words) + r"(?![\w-])")


@functools.lru_cache(maxsize=2**14)  # many rules have the same parts, and many jobs the same names
def _holds_part(names: str, part: str) -> bool:
    """The tests of substrings spare most parts the cost of a regular expression."""
    is_likely = _get_root(part) in names and part.rpartition(".")[2].strip("*") in names
    return is_likely and _compile_part(part).search(names) is not None


def _holds(names: str, parts: Iterable[str]) -> bool:
    return any(map(functools.partial(_holds_part, names), parts))


@functools.cache
def _list_users(
    section: Callable[[str], Any], absent: frozenset[str], part: str, *relations: str
) -> frozenset[str]:
    """The part, and all that use it or anything inside it, however indirectly, but not through an `absent` package."""
    tables, found = section("parts"), [part]
    rows = [row for relation in relations for row in tables[relation].items()]
    for each in found:
        for used, users in rows if _get_root(each) not in absent else ():
            if used[:3] == each[:3] and _holds_part(used, each):
                found += {name for user in users for name in tables.get(user, [user])}.difference(found)
    return frozenset(found)


class _Name(NamedTuple):
    dotted: str
    is_sure: bool
    is_member_import: bool


class UsageFinder:
    """Gives the usage of each job of a stack whose code is in sight."""

    def __init__(self, facts: Facts, matrix: Matrix) -> None:
        assert facts.code
        self.code = facts.code
        self.tables: Mapping[str, Any] = matrix.section("parts")
        self.uses: dict[str, list[CodeUse]] = defaultdict(list)
        for use in facts.code.uses:
            self.uses[use.location.path].append(use)
        self.indexed = list_indexed_packages().keys()
        self.installed = {import_name(name) for name in facts.packages}
        # We cannot see into a package that the matrix lacks, but its source or requirements may say enough.
        self.hidden_by = {
            import_name(name): ["*"] if one.url else [import_name(need.name) for need in one.needs or ()]
            for name, one in facts.packages.items()
            if name not in load_packages()
        }
        absent = matrix.packages.keys() - facts.may_install if facts.may_install else ()
        self._build = functools.cache(functools.partial(PartUsage, self))
        self.list_users = functools.partial(_list_users, matrix.section, frozenset(map(import_name, absent)))
        self.list_names = functools.cache(self._find_names)
        self._list_file_names = functools.cache(self._find_file_names)

    def find(self, job: Job | None) -> PartUsage | None:
        if job is None or (job.files is None and ScriptKey.IMPLIED in job.values):
            return self._build(frozenset(self.code.files), frozenset(), None)
        return (
            None
            if job.files is None
            else self._build(job.files, job.other_files, tuple(self._list_started(job)))
        )

    def _list_started(self, job: Job) -> Iterator[str]:
        """The parts that the job's command and settings use."""
        values = {key: fact.value for key, fact in job.values.items() if fact.value != UNKNOWN}
        framework = get_framework(values.get(Key.LAUNCH_FRAMEWORK))
        if ScriptKey.PROGRAM in values and ScriptKey.CALL not in values:
            yield from (str(values[ScriptKey.PROGRAM]), import_name(framework.package))
        if job.origin.line is None:
            yield "*"  # a recipe does not say which code reads it
        yield from (part for key, part in self.tables["used_with"].items() if values.get(key))

    def list_named(self, names: set[str]) -> list[CodeUse]:
        """The overrides of these methods, and the uses of these attributes."""
        return [use for name in names for use in self._by_name.get(name, ())]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[CodeUse]]:
        found = defaultdict(list)
        for use in self.code.uses:
            for name in (use.name,) if use.kind == "override" else use.target.attributes:
                found[name].append(use)
        return found

    def _find_names(self, paths: frozenset[str]) -> set[_Name]:
        return set[_Name]().union(*map(self._list_file_names, paths))

    def _find_file_names(self, path: str) -> set[_Name]:
        uses = (use for use in self.uses.get(path, ()) if not use.target.module.startswith("torch"))
        return {_Name(use.target.dotted, use.is_sure, _is_member_import(use)) for use in uses}


_last: dict[object, UsageFinder] = {}


def open_finder(facts: Facts, matrix: Matrix) -> UsageFinder:
    """A fix is found by judging the same code many times, with other versions of the same packages."""
    key = id(facts.code), facts.may_install, tuple((name, one.url) for name, one in facts.packages.items())
    if key not in _last:
        _last.clear()  # the finder keeps its code alive, so no other object gets that id
        _last[key] = UsageFinder(facts, matrix)
    return _last[key]


class PartUsage:
    """What some files and commands use. `started` is None if no job is known, so that only the code can tell."""

    def __init__(
        self, finder: UsageFinder, own: frozenset[str], others: frozenset[str], started: Sequence[str] | None
    ) -> None:
        self._finder, self._own, self._paths, self._started = finder, own, own | others, started
        self._others = others
        self._locate_patch = functools.cache(self._find_patch)
        self._list_names = functools.cache(self._collect_names)
        self._get_state = functools.cache(self._decide)

    def _collect(self, field: str) -> set[str]:
        files = self._finder.code.files
        return {name for path in self._paths if path in files for name in getattr(files[path], field)}

    @functools.cached_property
    def _imports(self) -> set[str]:
        return self._collect("imports")

    @functools.cached_property
    def _hidden(self) -> set[str]:
        """The packages whose use the code may hide. "*" stands for any."""
        by_others = (self._finder.hidden_by.get(name, ()) for name in self._imports)
        return self._collect("dynamic").union({"*"}.intersection(self._started or ()), *by_others)

    def _collect_names(self, at_import: bool, surely: bool) -> str:
        """A line for each name. A fault at run time needs more than the import of a class or a function."""
        every = self._finder.list_names(self._own) | self._finder.list_names(self._others)
        chosen = [name for name in every if name.is_sure or not surely]
        if not at_import:
            roots = {_get_root(name.dotted) for name in chosen}
            chosen = [name for name in every if _get_root(name.dotted) in roots and not name.is_member_import]
        # Only some packages' uses are read. For the others, an import must stand for any use.
        names = {name.dotted for name in chosen} | (self._imports - self._finder.indexed)
        return sys.intern(
            "\n".join(sorted(names.union(self._started or (), () if surely else self._imports)))
        )

    def _select_names(self, part: str, at_import: bool, surely: bool) -> str:
        """Without the classes that have a loop of their own in place of this part."""
        names = self._list_names(at_import, surely)
        for method, replaced in () if at_import else self._finder.tables["own_loop"].items():
            if _holds_part(part, replaced) and _holds_part(names, method):
                names = _compile_part(method.rpartition(".")[0]).sub("", names)
        return names

    def _decide(self, part: str, at_import: bool) -> State:
        finder, root = self._finder, _get_root(part)
        if root not in finder.indexed:
            part = root
        sure = ("used_by", "imported_by") if at_import else ("used_by",)
        if _holds(self._select_names(part, at_import, True), finder.list_users(part, *sure)):
            return "used"
        users = finder.list_users(part, *sure, "may_be_used_by")
        roots = set(map(_get_root, users))
        if self._started is None and (
            root not in self._imports or (roots & finder.installed) - self._imports - {root}
        ):
            return "used"  # the job is not in sight, so the obvious use is assumed
        is_hidden = not self._hidden.isdisjoint({"*", *roots})
        may_be_started = not finder.installed.isdisjoint(users.intersection(finder.tables["frameworks"]))
        is_named = _holds(self._select_names(part, at_import, False), users)
        return "possible" if is_hidden or may_be_started or is_named else "unused"

    def _find_patch(self, names: Sequence[str]) -> str | None:
        """Where the code replaces one of the names, or calls one that ends in "()"."""
        calls = [name.removesuffix("()") for name in names if name.endswith("()")]
        replaced = [name for name in names if not name.endswith("()")]
        methods, called = ({name.rpartition(".")[2] for name in each} for each in (replaced, calls))
        patches = (each for each in self._finder.code.patches if each.location.path in self._paths)
        places = [each.location for each in patches if _holds(each.target.dotted, replaced)]
        for use in self._finder.list_named(methods | called):
            if use.location.path not in self._paths:
                continue
            is_call = use.kind != "import" and not called.isdisjoint(use.target.attributes)
            if (use.name in methods and _replaces_method(use)) or (
                is_call and _holds(use.target.dotted, calls)
            ):
                places.append(use.location)
        if places:
            return f"{min(places).path}:{min(places).line}"
        return "the code" if self._collect("words").intersection(names) else None

    def widen(self, rule: Rule) -> Rule:
        """Where the job's own code imports the failing part, guesses about who would import it do not matter."""
        if (
            rule.stage != "import"
            or rule.ceiling == "note"
            or not _holds(self._own_imports, _select_named(rule))
        ):
            return rule
        ceiling = "error" if rule.derived else rule.ceiling
        assume, common = (
            AllOf([c for c in each.parts if not self._is_guess(c)]) for each in (rule.assume, rule.common)
        )
        return rule._replace(ceiling=ceiling, assume=assume, common=common)

    @functools.cached_property
    def _own_imports(self) -> str:
        own = (use for path in self._own for use in self._finder.uses.get(path, ()) if use.kind == "import")
        return "\n".join({use.target.dotted for use in own if use.max_severity == "error"})

    def _is_guess(self, condition: Condition) -> bool:
        match condition:
            case Not(PackageTest(name, "")) if import_name(name) in self._finder.tables["frameworks"]:
                return import_name(name) not in self._imports
        return any(test.name == Key.LAUNCH_METHOD for test, _ in list_tests(condition))

    def limit(self, rule: Rule) -> tuple[Rule, str]:
        """The rule with a lower ceiling if the job may not meet the fault, and what it would need to meet it."""
        if rule.ceiling == "note":
            return rule, ""
        if rule.patched_by and (place := self._locate_patch(tuple(rule.patched_by))):
            return rule._replace(ceiling="note"), f"a patch in {place} that does not cover it"
        parts = [self._translate(part, rule) for part in rule.part]
        states = (self._get_state(part, rule.stage != "run") for part in parts)
        if not parts or rule.ceiling == "log" or "used" in (seen := set(states)):
            return rule, ""
        named = format_list(parts[:1] if rule.derived else parts, most=3).replace(" and ", " or ")
        if "possible" in seen:
            return rule._replace(ceiling=least_severe(rule.ceiling, "warning")), f"a job that uses {named}"
        return rule._replace(ceiling="note"), f"{named}, which the job does not use"

    def _translate(self, part: str, rule: Rule) -> str:
        """A framework's command stands for the whole framework."""
        is_unlisted_command = " " in part and part not in self._finder.tables["used_by"]
        return import_name(rule.subjects[0]) if is_unlisted_command else part


def _select_named(rule: Rule) -> list[str]:
    """The parts whose import fails by itself. A package that loads its modules lazily is none."""
    return [part for part in rule.part if "." in part or (rule.derived and " " not in part)]


def _is_member_import(use: CodeUse) -> bool:
    return use.kind == "import" and bool(use.target.attributes)


def _replaces_method(use: CodeUse) -> bool:
    """An override of a private method counts even if it calls the base's, as that is how arguments are adapted."""
    return use.kind == "override" and (use.name in use.replaced or use.name.startswith("_"))
