"""One plan for stacks that may share files. Each change is kept only if checking again shows that it helps."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from envdoctor.commands.fix.moves import (
    MoveKey,
    Moves,
    apply_moves,
    is_in_lock,
    make_key,
    place_moves,
    select_moves,
)
from envdoctor.editing.moves import can_edit
from envdoctor.inputs.kinds import classify_name
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Location
from envdoctor.model.findings import Finding, FixPlan, Move, Report
from envdoctor.resolve.repair import TORCH_INDEX, Fixer, Repair, list_absent_helpers
from envdoctor.resolve.usage import combine_jobs

if TYPE_CHECKING:
    from envdoctor.commands.fix.locks import LockSource

Verdict = tuple[Facts, Report]  # a stack as it would be installed, and its findings
_ROUNDS = 5
_FEW_INSTALLS = 2
_ABOUT_THE_JOB = ("code-", "launch-option-")  # the rules whose findings an edit of the user's job can fix


def is_about_the_job(finding: Finding) -> bool:
    return finding.rule.startswith(_ABOUT_THE_JOB)


def _identify(finding: Finding) -> object:
    """Equal for the same fault at other versions."""
    return finding.rule, frozenset(finding.subjects), is_about_the_job(finding) and finding.locations[0][:2]


def _list_problems(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity != "note"]


def list_added(before: Report, after: Report) -> list[Finding]:
    """The errors and warnings that are new, or more severe than they were."""
    known = {(_identify(finding), finding.severity) for finding in _list_problems(before)}
    return [
        finding
        for finding in _list_problems(after)
        if known.isdisjoint({(_identify(finding), "error"), (_identify(finding), finding.severity)})
    ]


def list_fixed(before: Report, after: Report) -> list[Finding]:
    left = set(map(_identify, _list_problems(after)))
    return [finding for finding in _list_problems(before) if _identify(finding) not in left]


def _rank(finding: Finding) -> int:
    if finding.severity != "error" and finding.rule != "code-refused-version":
        return 3
    return 0 if finding.rule == "unsatisfiable" else 1 + is_about_the_job(finding)


def _count_problems(reports: Iterable[Report]) -> list[int]:
    """Failed installs, errors that only versions can fix, errors in the job, and warnings."""
    ranks = [_rank(each) for report in reports for each in _list_problems(report)]
    return [ranks.count(rank) for rank in range(4)]


def _is_better(pairs: Sequence[tuple[Report, Report]], added: Sequence[Finding]) -> bool:
    """`pairs` are each stack's reports before and after a change."""
    old, new = (_count_problems(pair[side] for pair in pairs) for side in (0, 1))
    if any(after.fails() and not before.fails() for before, after in pairs):
        return False
    if new[0] != old[0]:  # a failed install hides the other findings
        return new[0] < old[0]
    # Only an error is a reason to add a finding, and the only errors that it may add are in the job.
    is_allowed = all(each.severity != "error" or is_about_the_job(each) for each in added)
    return new < old and (not added or (is_allowed and new[:3] < old[:3]))


class _Trial(NamedTuple):
    moves: Moves
    added: list[Finding]
    is_better: bool


def _open_lock(path: str) -> LockSource:
    from envdoctor.commands.fix.locks import LockSource

    return LockSource(path)


class Planner:
    """`verdicts` are what `judge` gave for the `stacks`. With `strict`, stated versions also move for warnings."""

    def __init__(
        self,
        stacks: Sequence[Facts],
        verdicts: Sequence[Verdict],
        judge: Callable[[Facts], Verdict],
        matrix: Matrix,
        ignored: Collection[str],
        strict: bool,
    ) -> None:
        self._stacks, self._judge, self._matrix = stacks, judge, matrix
        self._ignored, self._strict = ignored, strict
        self._verdicts: dict[object, Verdict] = {(number, ()): each for number, each in enumerate(verdicts)}
        self._moves: Moves = {}
        self._single_moves: dict[object, tuple[str, ...]] = {}
        self._hopeless: set[object] = set()  # the problems for which no repair was found
        self._lost: dict[object, Sequence[Finding]] = {}
        self._open_lock = functools.cache(_open_lock)
        # Among many alternative installs the user takes only one, so an edit for a warning is rarely wanted.
        installs = {
            self._list_versions(installed) for installed, report in verdicts if report.fails("warning")
        }
        self._fixes_warnings = strict or len(installs) <= _FEW_INSTALLS

    def run(self) -> tuple[list[Report], list[FixPlan]]:
        """Each stack's report with the pins of its findings, and a plan for each group of stacks that share lines."""
        numbers = [number for number, stack in enumerate(self._stacks) if stack.packages or stack.installs]
        stale = {
            number: lock
            for number in numbers
            if (lock := self._find_lock(number)) and lock.is_newer_than(self._stacks[number])
        }

        def size(number: int) -> tuple[bool, bool, int, int]:
            stack, has_error = self._stacks[number], self._check(number, {})[1].fails()
            return bool(stack.packages), has_error, len(stack.requirements), len(stack.jobs)

        # A repair of the largest stack usually repairs the stacks that are part of it too.
        order = sorted(set(numbers) - stale.keys(), key=size, reverse=True)
        tried: set[object] = set()
        for number in order * _ROUNDS:
            if (state := self._make_state(number, self._moves)) not in tried:
                tried.add(state)
                self._improve(number)
        commands = {
            lock.command for number, lock in stale.items() if self._check(number, {})[1].fails("warning")
        }
        plans = [
            *map(self._make_plan, self._group_stacks()),
            *(FixPlan(commands=(each,)) for each in commands),
        ]
        return [self._add_pins(number) for number in range(len(self._stacks))], plans

    def _make_state(self, number: int, moves: Moves) -> object:
        return number, tuple(select_moves(self._stacks[number], moves).values())

    def _check(self, number: int, moves: Moves) -> Verdict:
        if (state := self._make_state(number, moves)) not in self._verdicts:
            stack = self._stacks[number]
            self._verdicts[state] = self._judge(apply_moves(stack, select_moves(stack, moves)))
        return self._verdicts[state]

    def _find_lock(self, number: int) -> LockSource | None:
        origin = next((package.origin for package in self._stacks[number].packages.values()), None)
        return self._open_lock(origin.path) if origin and is_in_lock(origin) else None

    def _make_fixer(self, number: int, findings: Sequence[Finding], installed: Facts) -> Fixer:
        ignored = {*self._ignored, *(finding.rule for finding in self._check(number, {})[1].ignored)}
        return Fixer(findings, installed, self._matrix, ignored)

    def _improve(self, number: int) -> None:
        """Adding a missing package comes first, as a release that does not need it may be far older."""
        before, (installed, report) = self._moves, self._check(number, self._moves)
        if not installed.assumption and any(
            each.rule == "code-needs-release" or list_absent_helpers(each, self._matrix)
            for each in _list_problems(report)
        ):
            # A new line asks for the newest release, so it is judged only after its version has been repaired.
            fixer = self._make_fixer(number, report.findings, installed)
            self._moves = self._try_repair(number, fixer.repair_imports()).moves
            self._repair_versions(number)
            if self._compare(before, self._moves).is_better:
                return
            self._moves = before
        self._repair_versions(number)

    def _repair_versions(self, number: int) -> None:
        installed, report = self._check(number, self._moves)
        # The warnings of a stack that may never be installed are not worth an edit.
        with_warnings = self._fixes_warnings and not installed.assumption
        if not (installed.packages and report.fails("warning" if with_warnings else "error")):
            return
        if installed.code and installed.code.is_partial:  # a repair for some of the code could break the rest
            return
        problem = self._list_versions(installed), frozenset(map(_identify, _list_problems(report)))
        if problem in self._hopeless:
            return
        lock = self._find_lock(number)
        facts = lock.free_dependencies(installed) if lock else installed
        # Stacks with the same install differ in their jobs, and one set of versions must suit them all.
        stack = self._stacks[number]
        peers = (
            each
            for each in self._stacks
            if (each.installs, each.packages) == (stack.installs, stack.packages)
        )
        job = combine_jobs([stack, *peers])
        facts = facts._replace(jobs=job.jobs, code=job.code)
        fixer = self._make_fixer(number, report.findings, facts)
        for repair in (
            fixer.repair_lines,
            fixer.repair_neighbours,
            lambda: fixer.repair(strict=self._strict),
        ):
            if (first := self._try_repair(number, repair())).is_better:
                break
        if first.moves is self._moves:
            self._hopeless.add(problem)
        trials = [first]
        # The repair may not have looked at the jobs that it breaks, or at their defaults in the new versions.
        if first.added and fixer.include_jobs(first.added, self._check(number, first.moves)[0].packages):
            trials.append(self._try_repair(number, fixer.repair(strict=self._strict)))
        if best := min(
            (each for each in trials if each.is_better), key=lambda each: len(each.added), default=None
        ):
            self._moves = best.moves

    def _try_repair(self, number: int, repair: Repair) -> _Trial:
        stack, trial = self._stacks[number], _Trial(self._moves, [], False)
        current = apply_moves(stack, select_moves(stack, self._moves))
        installed = self._check(number, self._moves)[0]
        for placed in place_moves(repair, current, installed, self._matrix) if repair.pins else ():
            placed = {key: self._continue(key, move) for key, move in placed.items()}
            moves = {**self._moves, **placed}
            if (trial := self._compare(self._moves, moves)).is_better:
                self._lost[self._make_state(number, moves)] = repair.lost
                break
        return trial

    def _compare(self, before: Moves, after: Moves) -> _Trial:
        new = {key: move for key, move in after.items() if move != before.get(key)}
        changed = [at for at, each in enumerate(self._stacks) if select_moves(each, new)]
        pairs = [(self._check(at, before)[1], self._check(at, after)[1]) for at in changed]
        added = [finding for pair in pairs for finding in list_added(*pair)]
        return _Trial(after, added, _is_better(pairs, added))

    def _continue(self, key: MoveKey, move: Move) -> Move:
        """A second change to a line starts from what the user wrote."""
        first = self._moves.get(key)
        return (
            first._replace(specifier=move.specifier, is_implied=first.is_implied and move.is_implied)
            if first
            else move
        )

    def _list_moves(self, number: int) -> dict[MoveKey, Move]:
        moves = select_moves(self._stacks[number], self._moves)
        return {key: move for key, move in moves.items() if not move.is_implied}

    def _add_pins(self, number: int) -> Report:
        installed, report = self._check(number, {})
        if moves := self._list_moves(number).values():
            pins = tuple(dict.fromkeys(move.pin for move in moves if move.new_name != ""))
            fixed = list_fixed(report, self._check(number, self._moves)[1])
            findings = (each._replace(pins=pins) if each in fixed else each for each in report.findings)
        elif (
            self._fixes_warnings
            and installed.packages
            and any(finding.severity == "warning" for finding in report.findings)
        ):
            fixer = functools.cache(lambda: self._make_fixer(number, report.findings, installed))
            findings = (
                each._replace(pins=self._find_single_move(each, installed, fixer)) for each in report.findings
            )
        else:
            return report
        return report._replace(findings=tuple(findings))

    def _find_single_move(
        self, finding: Finding, installed: Facts, fixer: Callable[[], Fixer]
    ) -> tuple[str, ...]:
        """A finding about the code already names the releases that work."""
        if finding.severity != "warning" or finding.rule.startswith("code-"):
            return ()
        if (key := (finding.rule, finding.message, self._list_versions(installed))) not in self._single_moves:
            self._single_moves[key] = fixer().find_single_move(finding)
        return self._single_moves[key]

    def _list_versions(self, installed: Facts) -> object:
        """Equal for stacks that differ only outside the matrix, such as a project with and without its test tools."""
        packages = (one for one in installed.packages.values() if one.name in self._matrix.packages)
        return frozenset((one.name, one.version, one.basis) for one in packages), installed.gpus

    def _group_stacks(self) -> list[list[int]]:
        """The stacks that change. Those that share a change are in one group."""
        groups: list[tuple[set[MoveKey], list[int]]] = []
        for number in range(len(self._stacks)):
            if keys := set(self._list_moves(number)):
                joined = [group for group in groups if group[0] & keys]
                groups = [group for group in groups if group not in joined]
                members = [*(member for group in joined for member in group[1]), number]
                groups.append((keys.union(*(group[0] for group in joined)), members))
        return [members for _, members in groups]

    def _make_plan(self, numbers: list[int]) -> FixPlan:
        fixes: dict[tuple[str, str], None] = {}
        adds: dict[object, Finding] = {}
        moves: dict[MoveKey, Move] = {}
        for number in numbers:
            pair = self._check(number, {})[1], self._check(number, self._moves)[1]
            fixes |= {(finding.rule, finding.message): None for finding in list_fixed(*pair)}
            adds |= {_identify(finding): finding for finding in list_added(*pair)}
            lost = self._lost.get(self._make_state(number, self._moves), ())
            had = self._check(number, {})[0].packages
            adds |= {finding: finding for finding in lost if finding.subjects[0] in had}
            moves |= self._list_moves(number)
        plan, stack = FixPlan(fixes=tuple(fixes), adds=tuple(adds.values())), self._stacks[numbers[0]]
        if stack.installs or self._find_lock(numbers[0]):
            return self._add_edits(plan, moves.values())
        unplaced = tuple(move._replace(location=None, after="") for move in moves.values())
        return plan._replace(moves=unplaced, commands=(_make_install_command(unplaced, stack),))

    def _add_edits(self, plan: FixPlan, moves: Iterable[Move]) -> FixPlan:
        edits: dict[MoveKey, Move] = {}
        commands = []
        for move in moves:
            lock = (
                self._open_lock(move.location.path) if move.location and is_in_lock(move.location) else None
            )
            edits |= {
                make_key(each.location, each.name): each
                for each in (lock.translate(move) if lock else [move])
            }
            commands += [lock.command] if lock else []
        places = ((move.location or Location(""), move.after or move.name) for move in edits.values())
        refused = [place.path for place, name in places if not can_edit(place, name)]
        commands += _list_repin_commands(refused)
        return plan._replace(
            moves=tuple(edits.values()), can_apply=not refused, commands=tuple(dict.fromkeys(commands))
        )


def _list_repin_commands(paths: Iterable[str]) -> Iterator[str]:
    """For files with hashes, which only `pin` can fetch."""
    for path in paths:
        if classify_name(path) == "requirements" and os.path.isfile(path):
            yield shlex.join(["envdoctor", "pin", "-r", path, "-o", path])


def _make_install_command(moves: Sequence[Move], facts: Facts) -> str:
    origins = [package.origin.path for package in facts.packages.values() if package.origin]
    if origins and classify_name(origins[0]) == "pipfile":
        return shlex.join(["pipenv", "install", *(move.pin for move in moves)])
    installer = (
        "uv pip" if facts.completeness == "all" and "pip" not in {*facts.packages, *facts.omitted} else "pip"
    )
    pages = [
        f"--find-links={TORCH_INDEX}/{move.pin.partition('+')[2]}/{move.name}/"
        for move in moves
        if "+" in move.pin
    ]
    return f"{installer} install {shlex.join([*(move.pin for move in moves), *pages])}"
