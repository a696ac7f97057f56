"""Trains a tiny copy of each job. After a fault, it leaves settings out to find the one that triggers it."""

from __future__ import annotations

import asyncio
import os
import re
import tempfile
from collections.abc import Collection, Sequence

from envdoctor.commands.check.run import check_stacks
from envdoctor.commands.probe.nodes import NodeGroup
from envdoctor.commands.probe.trial import plan as plans
from envdoctor.commands.probe.trial.attempt import TrialAttempt
from envdoctor.commands.probe.trial.faults import SUBJECTS, Fault, Verdict
from envdoctor.commands.probe.trial.plan import Switch, TrialPlan
from envdoctor.commands.triage.run import run_triage
from envdoctor.config import Config
from envdoctor.knowledge.frameworks import get_framework
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.findings import Finding, least_severe
from envdoctor.model.keys import ARGUMENT, FLAG, Key
from envdoctor.wording import format_count, format_list

_MAX_SIDE_BY_SIDE = 4
_GPU_WORDS = re.compile(r"(?i)\b(cuda|gpus?|nvidia|triton|torch\.cpu)\b")
_DATA_SWITCHES = (plans.MASKS, plans.MIXED_IMAGES, plans.SHORT_WINDOW, plans.CONVERSATIONS, plans.IDLE_EXPERT)


async def try_jobs(group: NodeGroup) -> bool:
    tried = []
    for number, job in enumerate(group.settings.jobs):
        plan = plans.make_plan(job, group.nodes[0].facts, len(group.ranks), group.ranks[0].device is not None)
        if (copy := (plan.entry, plan.settings, plan.model, plan.ranks)) not in tried:
            tried.append(copy)
            await _JobTrial(group, number, plan).run()
    return True


class _JobTrial:
    def __init__(self, group: NodeGroup, number: int, plan: TrialPlan) -> None:
        self.group, self.number, self.plan, self.outcome = group, number, plan, group.outcome
        self.facts = group.nodes[0].facts._replace(jobs=(plan.job,), observations=())
        self.off: list[str] = []  # the settings that every further attempt leaves out

    async def run(self) -> None:
        plan = self.plan
        needed = [get_framework(plan.framework).package or plan.framework, "accelerate"]
        needed += [name for key, name in plans.PACKAGE_OF_SETTING.items() if key in plan.settings]
        if missing := [name for name in needed if self.facts.packages and name not in self.facts.packages]:
            self.outcome.add_unchecked(
                f"the trial of {plan.name}", f"this Python has no {format_list(missing)}"
            )
            return
        self.outcome.show_progress(f"training a tiny copy of {plan.name}")
        resumes = "resume" not in self.group.settings.skip
        attempt = TrialAttempt(self.group, self.number, plan, (), resumes)
        verdict = await attempt.run()
        self.outcome.unchecked += plan.unchecked
        self._report_gaps(attempt)
        verdict = await self._leave_out_unknown(attempt, verdict, resumes)
        while True:
            left_out = len(self.off)
            await self._report_all(verdict, attempt)
            if len(self.off) == left_out:
                break
            # A fault that needs the trial's unusual data may have hidden others.
            attempt = TrialAttempt(self.group, self.number, plan, self.off, resumes)
            verdict = await self._leave_out_unknown(attempt, await attempt.run(), resumes)

    async def _report_all(self, verdict: Verdict, attempt: TrialAttempt) -> None:
        plan = self.plan
        self.outcome.unchecked += [
            each for each in dict.fromkeys(verdict.unchecked) if each not in self.outcome.unchecked
        ]
        if verdict.passed:
            where = f"{format_count(plan.ranks, 'rank')} on the {'GPU' if plan.on_gpu else 'CPU'}"
            copy = (
                f"{plan.framework} {plan.entry['variant']}, a tiny {attempt.data.get('model_type')}, {where}"
            )
            self.outcome.add_passed(f"{plan.name} ({copy}): {'; '.join(verdict.passed)}", first=True)
        for fault in verdict.faults:
            if fault.severity == "note":
                await self._report(fault, ())
        faults = [each for level in ("error", "warning") for each in verdict.faults if each.severity == level]
        for at, fault in enumerate(faults):
            if await self._report(fault, faults[at + 1 :]):  # the later ones usually follow from this one
                break

    async def _leave_out_unknown(self, attempt: TrialAttempt, verdict: Verdict, resumes: bool) -> Verdict:
        """A setting that the reference does not know may be meant to change the result."""
        left_out = self._list_refused(attempt) + self.off
        unknown = [key for key in plans.list_unknown(self.plan) if key not in left_out]
        names = ", ".join(key.partition(".")[2] for key in unknown)
        if not unknown:
            return verdict
        if all(each.is_always_wrong for each in verdict.faults):
            self.outcome.add_unchecked(f"the effect of {names}", "the reference does not know these settings")
            return verdict
        first = verdict.faults[0]
        sure = [each for each in verdict.faults if each.is_always_wrong and each.severity == "error"]
        if kept := sure or ([first] if first.log and self._find_known_fault(first) else []):
            if others := "; ".join(each.summary for each in verdict.faults if each not in kept):
                self.outcome.add_unchecked(
                    names, f"the reference does not know these settings. With them: {others}"
                )
            return verdict._replace(faults=kept)
        self.off += unknown
        self.outcome.show_progress(f"trying again without {names}")
        second = await TrialAttempt(self.group, self.number, self.plan, self.off, resumes).run()
        remaining = [each.rule_id for each in second.faults]
        gone = [each for each in verdict.faults if each.rule_id not in remaining]
        second.faults.extend(each for each in gone if each.is_always_wrong)
        changes = "; ".join(each.summary for each in gone if not each.is_always_wrong)
        why = "the reference does not know these settings, so the results are from a trial without them"
        self.outcome.add_unchecked(names, f"{why}. With them: {changes}" if changes else why)
        return second

    def _list_refused(self, attempt: TrialAttempt) -> list[str]:
        """The settings for which the installed config classes have no field."""
        names = attempt.data.get("unknown_arguments", "").split()
        own = [key for key in self.plan.settings if FLAG.holds(key) or ARGUMENT.holds(key)]
        return [key for key in own if key.split(".")[1] in names]

    def _report_gaps(self, attempt: TrialAttempt) -> None:
        if error := attempt.data.get("model_error"):
            what = f"the {self.plan.model['model_type']} architecture"
            self.outcome.add_unchecked(what, f"a tiny copy of it could not be built ({error})")
        if error := attempt.data.get("tokenizer_error"):
            self.outcome.add_unchecked(
                "your special tokens and chat template", f"they could not be copied ({error})"
            )
        if names := [key.partition(".")[2] for key in self._list_refused(attempt)]:
            self.outcome.add_unchecked(", ".join(names), "the installed config classes have no such setting")
        if attempt.nodes[1:]:
            self.outcome.add_unchecked("save and resume", "the nodes share no temporary folder")

    async def _report(self, fault: Fault, others: Sequence[Fault]) -> bool:
        """False if it is only listed as unchecked."""
        self.outcome.show_progress(fault.summary)
        known = self._find_known_fault(fault) if fault.severity != "note" else None
        searches = fault.severity == "error" and "bisect" not in self.group.settings.skip
        always, trigger = await self._find_trigger(fault) if searches else (False, None)
        if why := self._doubt(fault, trigger, known, always):
            self.outcome.add_unchecked(
                f"training with {self.plan.name}", f"{why}: {fault.summary}. {fault.detail}".strip()
            )
            return False
        severity, details, fixes = fault.severity, [fault.detail], []
        if others:
            details.append(f"Also: {'; '.join(other.summary for other in others)}.")
        if trigger:
            details.append(f"It happens only with {trigger.trigger}.")
            if not (fault.is_certain or fault.log or plans.is_neutral(self.plan, trigger.key)):
                severity = least_severe(severity, "warning")  # a release may define this loss in its own way
            if trigger.key in _DATA_SWITCHES:
                severity = least_severe(severity, "warning")
                self.off += [trigger.key] if fault.comparison == "training" else []
                fixes.append(
                    f"Make sure that your data never gives {trigger.trigger}: without it, this did not happen."
                )
            elif trigger.workaround:
                fixes.append(f"{trigger.workaround}: with that change, the trial passed.")
        elif always:
            details.append("It also happens with default settings, so the installed packages cause it.")
        if known:
            details.append(f"This may be the known fault {known.rule}: {known.message}.")
            fixes.append(known.fix)
        origins = dict.fromkeys(filter(None, (trigger and trigger.origin, self.plan.job.origin)))
        detail, fix = " ".join(filter(None, details)), " ".join(fixes)
        self.outcome.add_finding(fault.rule_id, fault.summary, detail, fix, (), severity, tuple(origins))
        return True

    def _doubt(self, fault: Fault, trigger: Switch | None, known: Finding | None, always: bool) -> str:
        """Why the trial itself may be the cause."""
        is_gpu_code = self.plan.entry.get("only_gpu") or _GPU_WORDS.search(fault.summary)
        if fault.rule_id == "trial-crash" and not self.plan.on_gpu and is_gpu_code:
            return "this code may need a GPU"
        if known and fault.rule_id == "trial-crash":
            return ""
        if trigger and trigger.key == plans.ARCHITECTURE and (fault.log or not fault.is_certain):
            return "only the tiny copy of this architecture fails, which shrinking may have caused"
        if trigger and trigger.key == plans.TOKENIZER and (fault.log or not fault.is_certain):
            return "only the tiny copy of this tokenizer fails, which shrinking may have caused"
        if plans.list_splits(self.plan.settings) and (fault.rule_id == "trial-crash" or not fault.is_certain):
            return "the trial's own model, data or reference may not suit this kind of parallelism"
        if fault.rule_id == "trial-crash" and not always:
            key, uses_deepspeed = trigger and trigger.key, Key.LAUNCH_DEEPSPEED in self.plan.settings
            if (
                uses_deepspeed
                and not self.plan.on_gpu
                and key in (None, Key.LAUNCH_DEEPSPEED, plans.ZERO_STAGE)
            ):
                return "DeepSpeed fails on the CPU, which does not show how it works on a GPU"
            if key in (Key.LAUNCH_USE_VLLM, Key.LAUNCH_GRAD_ACCUM, plans.RANKS) and not fault.is_certain:
                return "the framework may be refusing the trial's own sizes"
        return (
            "" if fault.is_certain or trigger else "the trial's own model, data or reference may be the cause"
        )

    async def _find_trigger(self, fault: Fault) -> tuple[bool, Switch | None]:
        """Whether it happens with every switch left out, and the first switch without which it does not."""
        switches = [each for each in plans.list_switches(self.plan) if each.key not in self.off]
        # The first attempt leaves out every setting. If that fails too, no setting is the trigger.
        candidates = [
            [each.key for each in switches if each.key != plans.RANKS],
            *([each.key] for each in switches),
        ]
        width = max(min((os.cpu_count() or 1) // (self.plan.ranks + 1), _MAX_SIDE_BY_SIDE), 1)
        for first in range(0, len(candidates) if switches else 0, width):
            numbers = range(first, min(first + width, len(candidates)))
            names = [switches[at - 1].trigger if at else "any setting" for at in numbers]
            self.outcome.show_progress(f"trying again without {'; without '.join(names)}")
            verdicts = await asyncio.gather(*(self._attempt(candidates[at], fault) for at in numbers))
            for at, verdict in zip(numbers, verdicts, strict=True):
                is_cured = (
                    at
                    and fault.comparison == "training"
                    and switches[at - 1].key in _DATA_SWITCHES
                    and _ends(verdict)
                )
                if is_cured or (at and _passes(verdict, fault)):
                    return False, switches[at - 1]
            errors = [other.rule_id for other in verdicts[0].faults if other.severity == "error"]
            if not first and fault.rule_id in errors:
                return True, None
        return not switches, None

    async def _attempt(self, off: Collection[str], fault: Fault) -> Verdict:
        resumes = fault.comparison in (SUBJECTS["resumed"], SUBJECTS["anchor"])
        return await TrialAttempt(self.group, self.number, self.plan, [*self.off, *off], resumes).run()

    def _find_known_fault(self, fault: Fault) -> Finding | None:
        """A curated rule that this job's log matches, or else one that predicts this effect."""
        rules = load_matrix().rules
        if fault.log:
            with tempfile.NamedTemporaryFile("w", suffix=".log", encoding="utf-8") as log:
                print(fault.log, file=log, flush=True)
                report = run_triage([log.name], Config(), lambda _: [self.facts], pid=None, here=False)
        else:
            report = check_stacks([self.facts])
        matching = (each for each in report.findings if each.effect == rules[fault.rule_id].effect)
        return next(
            (each for each in matching if each.severity == "error" and not rules[each.rule].derived), None
        )


def _ends(verdict: Verdict) -> bool:
    return bool(verdict.passed) and all(each.comparison != "training" for each in verdict.faults)


def _passes(verdict: Verdict, fault: Fault) -> bool:
    """An attempt that could not make the failing comparison is no evidence for a workaround."""
    is_measured = fault.comparison not in [gap.what for gap in verdict.unchecked]
    return bool(verdict.passed) and is_measured and all(each.severity != "error" for each in verdict.faults)
