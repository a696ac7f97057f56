"""What a check reports."""

from typing import NamedTuple

from envdoctor.model.facts import Effect, Location, Severity, Unchecked

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
EFFECTS: tuple[Effect, ...] = ("hang", "wrong-result", "crash", "slowdown")  # the most costly first


def least_severe(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITIES.index)


class Finding(NamedTuple):
    rule: str
    severity: Severity
    effect: Effect
    subjects: tuple[str, ...]
    message: str
    cause: str = ""
    fix: str = ""
    sources: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()
    trigger: str = ""  # the workload that the facts neither show nor rule out
    pins: tuple[str, ...] = ()  # version changes, checked by the resolver, that clear it
    look_at: tuple[str, ...] = ()  # next steps where the cause is not established
    also: tuple[str, ...] = ()  # other rules that the same packages break, with the same fix
    stacks: tuple[str, ...] = ()  # the stacks it holds for, when several were checked


class Move(NamedTuple):
    """One package gets a new version."""

    name: str
    specifier: str  # "==1.0", or a range for a package outside the matrix
    old: str = ""  # the version that the stack has now
    was_pinned: bool = True
    location: Location | None = None  # the line to edit; None in an environment
    after: str = ""  # for a new requirement: the package on that line, after which it is added
    is_implied: bool = False  # the installer makes it without being asked
    new_name: str | None = None  # where the name is wrong: the right one, or "" if the line must go

    @property
    def pin(self) -> str:
        return (self.new_name or self.name) + self.specifier


class FixPlan(NamedTuple):
    """Version changes that belong together. The stacks were checked again with them."""

    moves: tuple[Move, ...] = ()
    can_apply: bool = False  # `check --fix` can make every edit
    commands: tuple[str, ...] = ()  # to run after the edits, or instead of them
    fixes: tuple[tuple[str, str], ...] = ()  # the rule and message of each finding that goes away
    adds: tuple[Finding, ...] = ()  # what no versions avoid, such as lines of code that must change


class StackSummary(NamedTuple):
    label: str
    packages: tuple[str, ...]
    machine: tuple[str, ...]


class Report(NamedTuple):
    findings: tuple[Finding, ...] = ()  # most important first
    unchecked: tuple[Unchecked, ...] = ()
    checked: tuple[str, ...] = ()  # what was looked at, a line each
    ignored: tuple[Finding, ...] = ()  # by the config or an inline comment
    plans: tuple[FixPlan, ...] = ()
    stacks: tuple[StackSummary, ...] = ()

    def fails(self, fail_on: Severity = "error") -> bool:
        return any(least_severe(finding.severity, fail_on) == fail_on for finding in self.findings)
