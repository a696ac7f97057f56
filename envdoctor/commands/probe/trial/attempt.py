"""One run of a job's tiny copy, with some switches left out."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from envdoctor.commands.probe.nodes import NodeGroup, Rank, TaskRun
from envdoctor.commands.probe.outcome import summarise_error
from envdoctor.commands.probe.stages.collective import share_gpu
from envdoctor.commands.probe.trial.faults import SUBJECTS, Fault, Verdict
from envdoctor.commands.probe.trial.plan import TrialPlan
from envdoctor.commands.probe.trial.spec import build_spec
from envdoctor.commands.probe.trial.verdict import judge
from envdoctor.model.facts import Unchecked
from envdoctor.redaction import redact
from envdoctor.wording import format_list

_STEP_SECONDS = 20  # for one micro-batch; time in which a rank moves or compiles is added
_GRACE_SECONDS = 1.0
_OWN_STEPS = ("start", "store", "store handshake", "wait", "recording", "build", "comparison")
_PEER_GONE = re.compile(r"gloo.*(Read error|Connection (closed|reset))")  # follows from another rank's fault
_OTHER_SIZE = re.compile(r"op\.preamble\.length")
_FRAME = re.compile(r'File "[^"]*?([^"/]+/[^"/]+)", line (\d+),? in (\S+)')


def choose_ranks(group: NodeGroup, count: int) -> list[Rank]:
    """From two nodes if there are that many. With only one device, two ranks share it."""
    if len(group.ranks) < count:
        only = group.ranks[0]
        return [only._replace(number=number, shares_gpu=only.device is not None) for number in range(count)]
    first = [rank for rank in group.ranks if rank.node is group.ranks[0].node]
    others = group.ranks[len(first) :][: count // 2]
    return (first[: count - len(others)] + group.ranks[len(first) :])[:count]


class TrialAttempt:
    def __init__(
        self, group: NodeGroup, number: int, plan: TrialPlan, off: Collection[str], resumes: bool
    ) -> None:
        self.group = group
        self.ranks = choose_ranks(group, build_spec(plan, off, False)["ranks"])
        self.nodes = list(dict.fromkeys(rank.node for rank in self.ranks))
        self.spec = build_spec(plan, off, resumes and len(self.nodes) == 1)  # nodes share no folder
        self._request: dict[str, Any] = {
            "job": number,
            "size": plan.ranks,
            "on_gpu": plan.on_gpu,
            "off": list(off),
            "with_resume": self.spec["resumes"],
            "port": group.store_port,
            "prefix": f"{group.info.launcher_store}/trial-{next(group.attempt_numbers)}",
        }

    def _start_ranks(self, resumes: bool) -> list[TaskRun]:
        return [
            rank.node.start(
                "trial-rank",
                f"rank {position}" + (f" on {rank.node.name}" if self.nodes[1:] else ""),
                {**share_gpu(self.group, rank), **self.group.switches},
                **self._request,
                node=rank.node.index,
                rank=position,
                device=rank.device,
                local_ranks=1 if rank.shares_gpu else sum(other.node is rank.node for other in self.ranks),
                resumes=resumes,
            )
            for position, rank in enumerate(self.ranks)
        ]

    async def run(self) -> Verdict:
        helpers = [
            node.start("trial-helper", "the reference", None, **self._request, node=node.index, checks=not at)
            for at, node in enumerate(self.nodes)
        ]
        # The ranks that resume start now, so that their imports cost no extra time.
        ranks, resumed = self._start_ranks(False), self._start_ranks(True) if self.spec["resumes"] else []
        try:
            problem = await self._finish(ranks, helpers, "compared")
            problem = problem or (resumed and await self._finish(resumed, helpers, "resumed")) or None
        finally:
            for run in (*helpers, *ranks, *resumed):
                run.stop()
        self.data = helpers[0].data | ranks[0].data
        results = {name: json.loads(text) for name, text in helpers[0].data.items() if text.startswith("{")}
        verdict = judge(results, self.spec)
        is_in_resume = "compared" in self.data
        subject = SUBJECTS["resumed"] if is_in_resume else "training"
        if isinstance(problem, Fault):
            summary = f"{'A resumed run' if is_in_resume else 'Training'} {problem.summary}"
            is_certain = problem.is_certain or is_in_resume  # the same arguments have just worked
            verdict.faults.append(
                problem._replace(summary=summary, comparison=subject, is_certain=is_certain)
            )
        elif problem:
            verdict.unchecked.append(Unchecked(subject, problem))
        return verdict

    async def _finish(self, ranks: list[TaskRun], helpers: list[TaskRun], result: str) -> Fault | str | None:
        """Waits for a result. Returns the job's fault, or else why the trial itself did not work."""
        runs = [*ranks, *helpers]

        def has_ended() -> bool:
            failures = [run.last_event for run in runs if run.state not in ("running", "done")]
            return (
                result in helpers[0].data or time.monotonic() - min(failures, default=1e18) > _GRACE_SECONDS
            )

        def is_loading() -> bool:
            return any(run.state == "running" and run.step in ("start", "import", "build") for run in runs)

        settings = self.group.settings
        await self.group.wait(
            runs, settings.start_timeout, "the trial", lambda: has_ended() or not is_loading()
        )
        await self.group.wait(runs, settings.timeout or _STEP_SECONDS, "the trial", has_ended)
        if result in helpers[0].data:
            return None
        failed = [run for run in runs if run.state in ("failed", "died", "skipped")]
        failed.sort(key=lambda run: (bool(_PEER_GONE.search(run.text)), run.last_event))
        if failed and (failed[0] in helpers or failed[0].state == "skipped" or failed[0].step in _OWN_STEPS):
            return f"the trial could not run: {summarise_error(failed[0].text.splitlines()[-1])}"
        if failed:
            return _describe_crash(failed[0])
        if any(run.step == "import" for run in ranks) or all(run.step in _OWN_STEPS for run in ranks):
            return f"the trial did not finish its {format_list(run.step for run in runs)} step in time"
        return _describe_hang([run for run in ranks if run.state == "stalled"])


def _describe_frame(frame: Sequence[str]) -> str:
    return f"{frame[2]} ({frame[0]}:{frame[1]})"


def _describe_crash(run: TaskRun) -> Fault:
    during = "crashes" if run.step == "training" else f"crashes during {run.step}"
    if _OTHER_SIZE.search(run.text):
        detail = "Gloo stopped because their sizes differ. NCCL does not compare sizes, so on a GPU the job can hang."
        return Fault(
            "trial-hang", "runs different collectives on different ranks", detail, is_always_wrong=True
        )
    if run.state == "died":
        return Fault("trial-crash", f"{during}: {run.name} {run.text}", is_certain=run.step != "set-up")
    frames = _FRAME.findall(run.text)
    error = summarise_error(re.sub(r"(?m)^(Traceback .*|  File .*)\n", "", run.text))
    where = f" in {_describe_frame(frames[-1])}" if frames else ""
    # In set-up, a framework may only be refusing the trial's arguments. These libraries never see them.
    is_in_library = bool(re.search(r'/(accelerate|deepspeed)/[^"]*"[^\n]*\n(?!  File)', run.text))
    return Fault(
        "trial-crash",
        f"{during}: {error[:160]}",
        f"It was raised on {run.name}{where}.",
        log=redact(run.text),
        is_certain=run.step != "set-up" or is_in_library,
    )


def _describe_hang(stalled: Sequence[TaskRun]) -> Fault:
    places: dict[str, list[str]] = {}
    for run in stalled:
        frames = _FRAME.findall(run.stack)
        callers = _FRAME.findall(re.sub(r".*/torch/.*", "", run.stack))
        place = ", called from ".join(map(_describe_frame, dict.fromkeys(frames[:1] + callers[:1])))
        places.setdefault(place or f"its {run.step} step", []).append(run.name)
    where = "; ".join(f"{format_list(names)} in {place}" for place, names in places.items())
    log = "".join(
        f"[rank{at}]: {line}\n"
        for at, run in enumerate(stalled)
        for line in f"Thread 0x{at + 1:016x} (most recent call first):\n{run.stack}".splitlines()
    )
    return Fault(
        "trial-hang",
        "hangs",
        f"Nothing moved for {stalled[0].text}, with {where}.",
        log=log,
        is_always_wrong=True,
    )
