"""Follows the statements of one file: its imports, branches, functions and classes."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from envdoctor.analysis.api.compatibility import ApiChecker, make_question
from envdoctor.analysis.api.entry_points import MAIN_METHODS
from envdoctor.analysis.api.outline import Function, is_type_checking, own_names
from envdoctor.analysis.api.syntax import (
    calls_base,
    last_name,
    parameters,
    read_signature,
    resolve_relative,
    words,
)
from envdoctor.analysis.api.version_sets import ALWAYS, VersionSet, intersect
from envdoctor.inputs.code.builders import find_builders
from envdoctor.inputs.code.expressions import MAX_MEANINGS, ExpressionReader, get_literal, get_only
from envdoctor.inputs.code.files import PythonFile, Repository
from envdoctor.inputs.code.guards import (
    CONDITIONAL,
    GUARDED,
    NEVER,
    TOP,
    VERSION_TEST,
    Branch,
    Guard,
    combine,
    join,
)
from envdoctor.inputs.code.values import Instance, Keywords, Meanings, OwnClass, OwnModule, VersionFlag
from envdoctor.knowledge.api_index import list_argument_parsers, list_indexed_packages
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.code import Argument, CodeUse, Symbol
from envdoctor.model.facts import Location

Truths = list[tuple[VersionSet, bool | None]]
_PLAIN_BASES = ("object", "ABC")
_PLAIN_DECORATOR = re.compile("override|no_grad|profil")
_ENDS_PROCESS = ("exit", "_exit", "quit")


class Surroundings(Protocol):
    repository: Repository
    checker: ApiChecker

    def read_export(self, file: PythonFile, name: str) -> Meanings: ...

    def find_dataclass(self, file: PythonFile, name: str) -> Meanings: ...

    def list_exports(self, file: PythonFile) -> Sequence[str]: ...

    def evaluate_test(self, file: PythonFile, test: ast.expr, function: Function | None) -> Truths: ...


class FileReader(ExpressionReader):
    def __init__(self, file: PythonFile, surroundings: Surroundings, is_entry: bool) -> None:
        super().__init__(file)
        self._surroundings = surroundings
        self._is_entry = is_entry
        self._pending: list[Callable[[], None]] = []
        self._reads_annotations = "import annotations" not in file.text
        self.exports: dict[str, Meanings] = {}
        self.follows_every_class = any(f"{name}(" in file.text for name in list_argument_parsers())

    def read_module(self, body: Sequence[ast.stmt]) -> None:
        self._read_block(body, TOP)
        self.exports = self.names
        self._read_functions()

    def _read_functions(self) -> None:
        """A function runs later than its `def`, so it sees what its scope holds at the end."""
        pending, self._pending, names = self._pending, [], self.names
        for read_function in pending:
            self.names = names
            read_function()

    def _read_block(self, block: Sequence[ast.stmt], branch: Branch) -> Branch | None:
        """Returns the branch that goes on after the block, or None if the block always leaves."""
        for statement in block:
            if (after := self._read_statement(statement, branch)) is None:
                return None
            branch = after
        return branch

    def _read_statement(self, node: ast.stmt, branch: Branch) -> Branch | None:
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value:
                self._read_assignment(node, node.value, branch)
            case ast.Expr():
                self.read(node.value, branch)
                return None if _ends_process(node) else branch
            case ast.Import() | ast.ImportFrom():
                return self._read_import(node, branch)
            case ast.If():
                return self._read_if(node, branch)
            case ast.Try():
                return self._read_try(node, branch)
            case ast.With() | ast.AsyncWith():
                return self._read_with(node, branch)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define_function(node, branch, self.cls if self.function else None, False)
            case ast.ClassDef():
                self._define_class(node, branch)
            case ast.Assert():
                self.read(node.test, branch)
                if _MAY_REFUSE.search(self._read_source(node.test)):
                    self._record_refusal(node.lineno, branch, self.decide(node.test, branch)[1])
                return self._continue_after(node.test, branch, 0, is_return=False)
            case ast.Return() | ast.Continue() | ast.Break() | ast.Raise():
                self.read_children(node, branch)
                return None
            case _:
                self._read_other(node, branch)
        return branch

    def _read_other(self, node: ast.AST, branch: Branch) -> None:
        """Loops, `match` and the rest."""
        self.names.update(dict.fromkeys(own_names(node), ()))
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.match_case | ast.ExceptHandler):
                self._read_block(child.body, branch.narrow(lambda: CONDITIONAL))
            elif isinstance(child, ast.expr) and not isinstance(node, ast.AnnAssign):
                self.read(child, branch)
        self._read_block(
            getattr(node, "body", ()), branch.narrow(lambda: GUARDED) if hasattr(node, "handlers") else branch
        )

    def _read_import(self, node: ast.Import | ast.ImportFrom, branch: Branch) -> Branch:
        level = getattr(node, "level", 0)
        for name, alias in zip(own_names(node), node.names, strict=True):
            module, attributes = alias.name, tuple[str, ...]()
            if isinstance(node, ast.ImportFrom):
                module = resolve_relative(self.file.module, self.file.is_package, level, node.module or "")
                attributes = (alias.name,)
            bound = module if attributes or alias.asname else name
            if (root := self._surroundings.repository.find_root(self.file, module, bool(level))) is not None:
                self._bind_own(name, OwnModule(root, bound), attributes, branch)
            elif module.partition(".")[0] in list_indexed_packages():
                for each in dict.fromkeys([()] * bool(branch.caught) + [attributes if name != "*" else ()]):
                    branch = self._import_symbol(Symbol(module, each), alias.lineno, branch)
                self.names[name] = [(Symbol(bound, attributes), branch)]
                self.dynamic.update([module.partition(".")[0]] if name == "*" else ())
            else:
                self.names[name] = ()
        return branch

    def _import_symbol(self, symbol: Symbol, line: int, branch: Branch) -> Branch:
        tried = len(self.tried)
        self.record(use := self.make_use("import", symbol, line), branch)
        return branch.narrow(lambda: self._find_success(use)) if len(self.tried) > tried else branch

    def _find_success(self, use: CodeUse) -> Guard:
        checker = self._surroundings.checker
        installed = ((use.target.root, checker.open_package(use.target.root).read),)
        return Guard(intersect([installed], checker.find_conditions(make_question(use), fails=False)))

    def _bind_own(self, name: str, module: OwnModule, attributes: tuple[str, ...], branch: Branch) -> None:
        if name == "*":
            file = self._surroundings.repository.find_file(*module)
            for each in self._surroundings.list_exports(file) if file else ():
                self._bind_own(each, module, (each,), branch)
            return
        meanings = self.read_own_attribute(module, attributes[0]) if attributes else [(module, TOP)]
        self.names[name] = [(value, branch.within(at)) for value, at in meanings]

    def read_own_attribute(self, module: OwnModule, name: str) -> Meanings:
        repository = self._surroundings.repository
        file, child = (
            repository.find_file(*module),
            OwnModule(module.root, f"{module.name}.{name}".lstrip(".")),
        )
        found = self._surroundings.read_export(file, name) if file and file is not self.file else ()
        if file and not found and self.follows_every_class and re.search("(Arg|Config|Param|Opt)", name):
            found = self._surroundings.find_dataclass(file, name)
        if found or (file and not repository.find_file(*child)):
            return found or ([(VersionFlag(False), TOP)] if name.isupper() else ())
        return [(child, TOP)]

    def _read_assignment(self, node: ast.Assign | ast.AnnAssign, value: ast.expr, branch: Branch) -> None:
        meanings = [(each, branch.within(at)) for each, at in self.read(value, branch)]
        is_flag = isinstance(value, ast.Constant) and branch is not TOP and isinstance(value.value, bool)
        if is_flag and not self.function:
            meanings = [(VersionFlag(False), TOP)]
        elif not meanings or isinstance(value, ast.Call):
            source = self._read_source(value)
            if _MAY_PROBE.search(source.lower()) and not any(
                isinstance(each, Instance) for each, _ in meanings
            ):
                meanings = [(VersionFlag(bool(VERSION_TEST.search(source))), TOP)]
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._assign(target, meanings, branch)

    def _read_source(self, node: ast.expr) -> str:
        """Its first line, which is enough to tell a test of versions."""
        return self._lines[node.lineno - 1][node.col_offset :] if node.lineno <= len(self._lines) else ""

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.file.text.split("\n")

    def _assign(self, target: ast.expr, meanings: Meanings, branch: Branch) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = meanings
        elif isinstance(target, ast.Attribute):
            for owner, _ in self.record_patch(target.value, target.attr, branch):
                if isinstance(owner, Instance) and isinstance(owner.cls, OwnClass):
                    known = [*owner.cls.attributes.get(target.attr, ()), *meanings]
                    owner.cls.attributes[target.attr] = _keep_instances(known)
        elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            key = get_literal(self.read(target.slice, branch))
            for owner, _ in self.names.get(target.value.id, ()):
                if isinstance(owner, Keywords):
                    owner.items.append(
                        (Argument(key if isinstance(key, str) else "*", target.lineno), branch)
                    )
        elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
            flags = [each for each in meanings if isinstance(each[0], VersionFlag)]
            for inner in getattr(target, "elts", None) or [getattr(target, "value", None)]:
                self._assign(inner, flags, branch) if inner else None

    def _list_truths(self, test: ast.expr) -> Callable[[], tuple[Truths, Guard]]:
        """A function that gives the test's truth for each set of releases, and the guard for an unknown truth."""
        names, function = self.names, self.function
        known: list[tuple[Truths, Guard]] = []

        def evaluate() -> tuple[Truths, Guard]:
            if is_type_checking(test) or isinstance(test, ast.Constant):
                return [
                    (ALWAYS, bool(getattr(test, "value", None)) and isinstance(test, ast.Constant))
                ], NEVER
            mentioned = words(test)
            if mentioned == ["__name__"]:
                return [(ALWAYS, self._is_entry or None)], CONDITIONAL
            flags = [
                each for word in mentioned for each, _ in names.get(word, ()) if isinstance(each, VersionFlag)
            ]
            is_about_versions = VERSION_TEST.search(" ".join(mentioned)) or any(each[0] for each in flags)
            probes = set(_MAY_PROBE.findall(" ".join(mentioned).lower()))
            if not (flags or is_about_versions or probes):
                return [(ALWAYS, None)], CONDITIONAL
            names_package = any(
                isinstance(each, Symbol) for word in mentioned for each, _ in names.get(word, ())
            )
            if not (flags or names_package) and probes == {"hasattr"}:
                return [
                    (ALWAYS, None)
                ], GUARDED  # The evaluator knows nothing of objects, and is slow to start.
            truths = self._surroundings.evaluate_test(self.file, test, function)
            return truths, GUARDED if is_about_versions else CONDITIONAL

        def evaluate_once() -> tuple[Truths, Guard]:  # functools.cache takes longer to set up than most tests
            if not known:
                known.append(evaluate())
            return known[0]

        return evaluate_once

    def decide(self, test: ast.expr, branch: Branch) -> tuple[Branch, Branch]:
        """The branches in which the test is true and false."""
        evaluate = self._list_truths(test)
        return branch.narrow(lambda: _select(*evaluate(), True)), branch.narrow(
            lambda: _select(*evaluate(), False)
        )

    def _continue_after(self, test: ast.expr, branch: Branch, arm: int, is_return: bool) -> Branch:
        """The branch after an `if` of which one arm leaves. Where that arm raises, the job fails either way."""
        evaluate = self._list_truths(test)

        def find_guard() -> Guard:
            truths, unknown = evaluate()
            return _select(truths, unknown if is_return else Guard(), not arm)

        return branch.narrow(find_guard)

    def _read_if(self, node: ast.If, branch: Branch) -> Branch | None:
        self.read(node.test, branch)
        arms = self.decide(node.test, branch)
        for block, taken in zip((node.body, node.orelse), arms, strict=True):
            if block and _ends_process(block[-1]) and _MAY_REFUSE.search(self._read_source(node.test)):
                self._record_refusal(block[-1].lineno, branch, taken)
        ends = self._read_arms(list(zip((node.body, node.orelse), arms, strict=True)))
        if None not in ends:
            return branch if ends == list(arms) else _join_ends(branch, arms, ends)
        if not any(ends):
            return None
        arm = int(ends[0] is None)
        is_return = not isinstance((node.orelse, node.body)[arm][-1], ast.Raise)
        after = self._continue_after(node.test, branch, arm, is_return)
        return (
            after if ends[arm] is arms[arm] else _join_ends(after, arms[arm : arm + 1], ends[arm : arm + 1])
        )

    def _record_refusal(self, line: int, branch: Branch, refusing: Branch) -> None:
        """Records the releases for which the code itself raises an error."""
        if branch.caught or refusing.guard.certainty != "always" or refusing.guard == branch.guard:
            return
        for condition in refusing.guard.conditions:
            read = {root: self._surroundings.checker.open_package(root).read for root, _ in condition}
            if root := next((root for root, mask in condition if 0 < mask & read[root] < read[root]), None):
                use = CodeUse("refusal", Symbol(root), Location(self.file.path, line))
                self.record(use, Branch(functools.partial(Guard, [condition])))

    def check_version(self, requirement: str, line: int, branch: Branch) -> None:
        name, specifier = re.split(r"(?=[<>=!])|$", requirement.replace(" ", ""), maxsplit=1)
        if refused := self._surroundings.checker.find_outside(name.replace("_", "-").lower(), specifier):
            self._record_refusal(line, branch, branch.narrow(lambda: Guard([refused])))

    def _read_arms(self, arms: Sequence[tuple[Sequence[ast.stmt], Branch]]) -> list[Branch | None]:
        """Reads blocks of which one runs. A name that they bind differently then has several meanings."""
        before, ends, scopes = self.names, [], []
        for block, arm in arms:
            self.names = dict(before) if block else before
            ends.append(self._read_block(block, arm))
            scopes += [(self.names, arm)] if ends[-1] else []
        self.names = _merge_scopes(scopes) if scopes else before
        return ends

    def _read_try(self, node: ast.Try, branch: Branch) -> Branch | None:
        handlers = [each for each in node.handlers if not _ends_process(each.body[-1])]
        before, start = dict(self.names), len(self.tried)
        inside = branch.catching((*branch.caught, *(each.type for each in handlers))) if handlers else branch
        end = self._read_block(node.body, inside)
        tried = self.tried[start:]
        if not handlers:
            end = end and self._read_block(node.orelse, end)
        else:
            success = (end or inside).catching(branch.caught)
            end = end and self._read_block(node.orelse, success)
            failure = branch.narrow(lambda: self._find_failure(tried))
            scopes = [(self.names, success)] if end else []
            self.names = before
            ends = self._read_arms([(each.body, failure) for each in handlers])
            self.names = _merge_scopes(scopes + [(self.names, failure)] * any(ends) or [(before, branch)])
            end = branch if end and any(ends) else end or next(filter(None, ends), None)
        self._read_block(node.finalbody, branch)
        return end

    def _find_failure(self, tried: list[tuple[CodeUse, Branch]]) -> Guard:
        """When a handler runs: if one of the tried uses fails, or else for reasons that we cannot see."""
        checker = self._surroundings.checker
        failures = [
            combine(branch.guard, Guard(checker.find_conditions(make_question(use), fails=True)))
            for use, branch in tried
        ]
        found = join(failures)
        return found if found.conditions else GUARDED if tried else CONDITIONAL

    def _read_with(self, node: ast.With | ast.AsyncWith, branch: Branch) -> Branch | None:
        caught: list[ast.expr | None] = []
        for item in node.items:
            self.read(item.context_expr, branch)
            if last_name(item.context_expr) in ("suppress", "raises", "assertRaises"):
                caught += getattr(item.context_expr, "args", ())
            if item.optional_vars:
                self._assign(item.optional_vars, (), branch)
        end = self._read_block(node.body, branch.catching((*branch.caught, *caught)) if caught else branch)
        return branch if caught else end

    def _define_function(self, node: Function, branch: Branch, cls: OwnClass | None, is_method: bool) -> None:
        given = node.args
        self.read_all([*node.decorator_list, *given.defaults, *filter(None, given.kw_defaults)], branch)
        if self._reads_annotations:
            annotations = [node.returns, *(each.annotation for each in (*given.args, *given.kwonlyargs))]
            self.read_all([each for each in annotations if each], branch)
        owner = self.owner if self.function else (*self.owner, node.name)
        self.names[node.name] = ()
        if node.name in find_builders(self.file.text):
            self.builders[node.name] = node

        def read_body() -> None:
            names = parameters(node)
            self.names = self.names | dict.fromkeys(names, ())
            if cls and is_method and names[:1] == ["self"]:
                self.names["self"] = [(Instance(cls), TOP)]
            self.owner, self.cls, self.function = owner, cls, node
            self._read_block(node.body, branch.catching(()) if branch.caught else branch)
            self._read_functions()

        self._pending.append(read_body)

    def _define_class(self, node: ast.ClassDef, branch: Branch) -> None:
        self.read_all([*node.decorator_list, *node.keywords], branch)
        bases = [self.read(base, branch) for base in node.bases if last_name(base) not in _PLAIN_BASES]
        cls = OwnClass(node, [get_only(each) for each in bases])
        for each in bases:
            branch = branch.within(each[0][1]) if len(each) == 1 else branch
        outer, owner = self.names, self.owner
        self.names, self.owner = dict(outer), owner or (node.name,)
        for statement in node.body:
            if isinstance(statement, Function):
                self._define_function(statement, branch, cls, True)
            else:
                self._read_statement(statement, branch)
        self._record_overrides(cls, branch)
        self.names, self.owner = outer, owner
        self.names[node.name] = [(cls, branch)]

    def _record_overrides(self, cls: OwnClass, branch: Branch) -> None:
        if not (base := cls.base) or "train" not in base.last.lower():
            return
        methods = {name: node for each in reversed(cls.own_ancestors) for name, node in each.methods.items()}
        replaced = frozenset(
            name
            for name, node in methods.items()
            if not any(calls_base(inner, name) for inner in ast.walk(node))
        )
        old = load_matrix().section("parts")["old_signatures"]
        for name, node in cls.methods.items():
            if not name.startswith("__") and old.get(name) not in parameters(node):
                use = self.make_use("override", base, node.lineno, name)
                use = use._replace(signature=read_signature(node, bound=True), replaced=replaced)
                is_plain = all(_PLAIN_DECORATOR.search(last_name(each)) for each in node.decorator_list)
                self.record(
                    use, branch if name in MAIN_METHODS and is_plain else branch.narrow(lambda: CONDITIONAL)
                )


_MAY_PROBE = re.compile(r"version|hasattr|signature|argspec|_(?<!\bis_)available|installed|find_spec|fields")
_MAY_REFUSE = re.compile(r"(?i:vers|hasattr)|[\"']\d+\.\d|^(not )?[A-Z_]{4}")


def _ends_process(node: ast.stmt) -> bool:
    return isinstance(node, ast.Raise) or (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and last_name(node.value) in _ENDS_PROCESS
    )


def _select(truths: Truths, unknown: Guard, wanted: bool) -> Guard:
    sure = [when for when, truth in truths if truth is wanted]
    unsure = [when for when, truth in truths if truth is None]
    if unknown.certainty == "always":
        return Guard(sure + unsure)
    return Guard(sure) if sure else unknown._replace(conditions=unsure)


def _join_ends(branch: Branch, arms: Sequence[Branch], ends: Sequence[Branch | None]) -> Branch:
    """The branch after arms that hold early exits. Only an exit that depends on versions narrows it."""

    def find_guard() -> Guard:
        pairs = [(arm.guard, end.guard) for arm, end in zip(arms, ends, strict=True) if end]
        if any(end.certainty == "guarded" != arm.certainty for arm, end in pairs):
            return GUARDED
        return join([Guard(end.conditions) for _, end in pairs])

    return branch.narrow(find_guard)


def _merge_scopes(scopes: list[tuple[dict[str, Meanings], Branch]]) -> dict[str, Meanings]:
    (first, _), *others = scopes
    merged = dict(first)
    for name in {name for names, _ in others if names != first for name in _list_changed(first, names)}:
        held = [(names[name], arm) for names, arm in scopes if name in names]
        meanings = [(value, arm.within(at)) for known, arm in held for value, at in known or [(None, TOP)]]
        merged[name] = meanings if len(meanings) <= MAX_MEANINGS and any(known for known, _ in held) else ()
    return merged


def _list_changed(first: dict[str, Meanings], second: dict[str, Meanings]) -> list[str]:
    return [
        *(name for name in second if second[name] is not first.get(name)),
        *(first.keys() - second.keys()),
    ]


def _keep_instances(meanings: Meanings) -> Meanings:
    return [each for each in meanings if isinstance(each[0], Instance)][:MAX_MEANINGS]
