"""One known fault, as docs/writing-a-rule.md describes it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from envdoctor.knowledge.expressions import ALWAYS, AllOf, PackageTest, list_tests
from envdoctor.model.facts import UNKNOWN, Effect, Severity
from envdoctor.model.keys import Key

CONDITION_FIELDS = ("when", "assume", "common", "rare")
GAP = " ... "  # in a signature, it matches any text within a line
STAGES = ("install", "import", "run")
_WHEN_UNKNOWN = {Key.GPU_NAME: "this GPU", Key.MODEL: "this model"}


class CodeMarker(NamedTuple):
    """A fact about a package's files that is true in exactly the releases of one range in a rule's conditions."""

    package: str
    specifier: str
    files: Sequence[str]  # installed paths; those that exist are read together
    within: str = ""  # a function or class, such as "Trainer.training_step"
    has: Sequence[str] = ()
    lacks: Sequence[str] = ()

    @property
    def range(self) -> str:
        return self.package + self.specifier


class RuleTrial(NamedTuple):
    """How to run matrix/reproductions/ID.py, which fails in the releases of one range in a rule's conditions."""

    package: str
    specifier: str
    install: Sequence[str] = ()  # further requirements
    new_feature: bool = False  # the release before the range lacks the feature, so the trial cannot run there


class Rule(NamedTuple):
    id: str
    title: str
    effect: Effect
    evidence: Literal["confirmed", "source-read", "reported"]
    when: AllOf = ALWAYS
    assume: AllOf = ALWAYS
    common: AllOf = ALWAYS
    rare: AllOf = ALWAYS
    trigger: str = ""
    part: Sequence[str] = ()  # the fault is in these only; see matrix/parts.toml
    patched_by: Sequence[str] = ()  # code that replaces one of these names avoids the fault
    ceiling: Severity | Literal["log"] = "error"
    stage: Literal["install", "import", "run"] = "run"
    subjects: Sequence[str] = ()
    cause: str = ""
    fix: str = ""
    signatures: Sequence[str] = ()
    weak_signatures: Sequence[str] = ()
    last_line: str = ""  # a pattern for the last line of a log that has stalled
    earlier_line: str = ""  # a pattern for a line shortly before it
    look_at: Sequence[str] = ()
    not_known: str = ""
    supersedes: Sequence[str] = ()
    sources: Sequence[str] = ()
    marker_rows: Sequence[Sequence[Any]] = ()  # few runs read `markers`, so they are not built at start
    trial_row: Sequence[Any] = ()
    derived: bool = False
    mentions: Sequence[str] = ()  # the packages and facts in its conditions
    area: str = ""  # the folder that it is filed in
    examples: Mapping[str, Sequence[str]] = {}  # not shipped

    @property
    def markers(self) -> list[CodeMarker]:
        return [CodeMarker(*row) for row in self.marker_rows]

    @property
    def trial(self) -> RuleTrial | None:
        return RuleTrial(*self.trial_row) if self.trial_row else None


def list_missing_packages(rule: Rule) -> list[str]:
    """The packages whose absence is the fault."""
    return [
        test.name
        for test, positive in list_tests(rule.when)
        if not positive and isinstance(test, PackageTest) and not test.specifier
    ]


def fill_title(title: str, value_of: Callable[[str], object] = lambda key: None) -> str:
    """The title with each {key} replaced by its value, or dropped where there is none."""

    def fill(match: re.Match[str]) -> str:
        value = value_of(match[2])
        if value is None or value == UNKNOWN:
            value = _WHEN_UNKNOWN.get(match[2])
        return "" if value is None else f"{match[1]}{value}"

    title = re.sub(r"( ?)\{([\w.-]+)\}", fill, title)
    return title[0].upper() + title[1:] if title.startswith(tuple(_WHEN_UNKNOWN.values())) else title


def compile_signature(signature: str) -> str:
    return ".*?".join(map(re.escape, signature.split(GAP)))
