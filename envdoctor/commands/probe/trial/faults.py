"""What one attempt found."""

from __future__ import annotations

from typing import NamedTuple

from envdoctor.model.facts import Severity, Unchecked

# By the name of each comparison in worker/trial/compare.py.
SUBJECTS = {
    "precision": "the precision",
    "loaded": "the loaded weights",
    "trained": "the choice of trained weights",
    "ranks": "the agreement of the ranks",
    "samples": "the split of the data",
    "tokenizer": "the tokenizer",
    "template": "the use of the chat template",
    "labels": "the labels",
    "sampling": "the sampling settings",
    "engine": "the log-probabilities of generation",
    "rewards": "the framework's reward functions",
    "groups": "the groups and advantages",
    "update": "the update",
    "schedule": "the learning rates",
    "clipping": "the clipping",
    "decay": "the rate and decay of each part",
    "evaluation": "the evaluation loss",
    "saved": "the saved weights",
    "merged": "the merged adapter",
    "exported": "the exported weights",
    "anchor": "the reference model after a resume",
    "resumed": "save and resume",
}


class Fault(NamedTuple):
    rule_id: str
    summary: str
    detail: str = ""
    severity: Severity = "error"
    log: str = ""  # tracebacks or stacks, for triage
    is_certain: bool = True  # false if the trial's own model, data or reference could be the cause
    is_always_wrong: bool = False  # true if no setting could be meant to have this effect
    comparison: str = ""  # a value of SUBJECTS


class Verdict(NamedTuple):
    faults: list[Fault]
    passed: list[str]
    unchecked: list[Unchecked]
