"""What the command line does, as functions. `envdoctor` re-exports the public ones."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from envdoctor.config import Config, ConfigFinder
from envdoctor.errors import InputError
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.versions import public
from envdoctor.model.facts import Facts, Severity
from envdoctor.model.findings import Report
from envdoctor.target import combine_targets, parse_target

if TYPE_CHECKING:
    from envdoctor.commands.check.run import ProjectReport
    from envdoctor.commands.pin.types import Pins
    from envdoctor.inputs.stacks import Inputs

PathLike = str | os.PathLike[str]


def check(
    *paths: PathLike,
    gpu: str | None = None,
    driver: str | None = None,
    python_version: str | None = None,
    model: str | None = None,
    python: str | None = None,
    here: bool = False,
) -> Report:
    """Judges files or, with no paths, the environment of `python` and this machine. Raises InputError."""
    names = [os.fspath(path) for path in paths]
    stated = parse_target(gpu, driver, python_version, model)
    with _pause_collector():
        if not names:
            return check_live(python, load_config([], stated))
        from envdoctor.commands.check.run import join_reports

        return join_reports(check_paths(names, stated, python=python, here=here))


@contextlib.contextmanager
def _pause_collector() -> Iterator[None]:
    """A check makes many objects and little garbage, so the cycle collector would take 40% of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def pin(
    *requirements: str,
    files: Sequence[PathLike] = (),
    gpu: str | None = None,
    driver: str | None = None,
    python_version: str | None = None,
    model: str | None = None,
    python: str | None = None,
    offline: bool = False,
    upgrade: bool = False,
) -> Pins:
    """A stack that works. Raises NoSolutionError, InputError or, for an unreachable index, EnvdoctorError."""
    names = [os.fspath(path) for path in ([files] if isinstance(files, str) else files)]
    config = load_config(names, parse_target(gpu, driver, python_version, model))
    return run_pin(requirements, names, config, python=python, offline=offline, upgrade=upgrade)


def triage(
    *paths: PathLike,
    pid: int | None = None,
    gpu: str | None = None,
    driver: str | None = None,
    python_version: str | None = None,
    model: str | None = None,
    python: str | None = None,
    here: bool = False,
) -> Report:
    """Finds the cause in logs, stack dumps or a running process, with any input of `check`. Raises InputError."""
    from envdoctor.commands.triage.run import run_triage

    names = [os.fspath(path) for path in paths]
    config = load_config(names, parse_target(gpu, driver, python_version, model))
    return run_triage(
        names, config, lambda rest: collect_stacks(rest, config, python=python, here=here), pid=pid, here=here
    )


def preflight(*, model: str | None = None, fail_on: Severity = "error") -> Report:
    """For the top of a training script: checks this interpreter and machine, and stops a job that would fail."""
    import sys

    from envdoctor.report.text import render_text

    report = check(python=sys.executable, model=model)
    failed = report.fails(fail_on)
    if failed or (report.fails("warning") and os.environ.get("LOCAL_RANK", "0") == "0"):
        sys.stderr.write(render_text(report))
    if failed:
        raise SystemExit(1)
    return report


def load_config(paths: Sequence[str], stated: Facts) -> Config:
    """The settings for a command that has one result: those of the first path, or of the current folder."""
    return ConfigFinder(stated).find(paths[0] if paths else ".")


def collect_stacks(
    paths: Sequence[str], config: Config, *, python: str | None = None, here: bool = False
) -> list[Facts]:
    """The stacks in the files, on top of this machine or an environment where those are asked for."""
    stacks = _read_paths(paths, ConfigFinder(config.stated)).list_facts()
    if not (here or python):
        return stacks
    live = collect_live_facts(python)
    return [_put_on_machine(stack, live) for stack in stacks or [Facts()]]


def check_paths(
    paths: Sequence[str],
    stated: Facts,
    *,
    python: str | None = None,
    here: bool = False,
    related: bool = False,
    fail_on: Severity | None = None,
) -> list[ProjectReport]:
    """One report for each project. `related` is for the hook, where finding nothing to check is normal."""
    from envdoctor.commands.check.run import NO_CONTENT, check_inputs

    finder = ConfigFinder(stated)
    inputs = _read_paths(paths, finder, related)
    if not (inputs.stacks or inputs.mistakes or related):
        reasons = [f"{path}: {NO_CONTENT}" for path in inputs.empty_paths]
        reasons += dict.fromkeys(f"{gap.what}: {gap.why}" for gap in inputs.unchecked)
        raise InputError("\n".join(["nothing was checked, because no input was understood", *reasons]))
    if here or python:
        live = collect_live_facts(python)
        stacks = [stack._replace(facts=_put_on_machine(stack.facts, live)) for stack in inputs.stacks]
        inputs = inputs._replace(stacks=stacks)
    return check_inputs(inputs, finder, here=here, fail_on=fail_on)


def _read_paths(paths: Sequence[str], finder: ConfigFinder, related: bool = False) -> Inputs:
    from envdoctor.inputs.stacks import read_inputs

    return read_inputs(paths, functools.cache(finder.find_read_settings), related=related)


def _put_on_machine(stack: Facts, live: Facts) -> Facts:
    """Files that name no packages, such as a launch script, are judged against the environment."""
    if stack.packages or stack.installs:
        return stack.overlaid(live._replace(packages={}, completeness="partial", label=""))
    return live.overlaid(stack)


def collect_live_facts(python: str | None) -> Facts:
    """The environment and this machine, with an analysis of the source of releases that the matrix lacks."""
    from envdoctor.system.code_markers import inspect_markers
    from envdoctor.system.collect import collect_facts

    facts = collect_facts(python)
    analysed = load_matrix().section("analysed")
    unknown = [
        name
        for name, package in facts.packages.items()
        if name in analysed and (package.url or public(package.version or "") not in analysed[name])
    ]
    facts = facts._replace(packages=inspect_markers(facts.packages, load_matrix(), unknown))
    if not unknown:
        return facts
    from envdoctor.system.api_issues import inspect_apis
    from envdoctor.system.environment import list_site_folders

    observations = inspect_apis(facts.packages, list_site_folders(python), unknown)
    return facts.overlaid(Facts(observations=observations))


def check_live(python: str | None, config: Config) -> Report:
    from envdoctor.cache import cached

    facts = collect_live_facts(python)
    config = config.on_machine(facts)

    def judge_now() -> Report:
        from envdoctor.commands.check.run import check_stacks

        return check_stacks([facts], config)

    return cached(f"verdict {facts.label}", (facts, config, config.rules_stamp()), judge_now)


def run_pin(
    requirements: Sequence[str],
    files: Sequence[str],
    config: Config,
    *,
    python: str | None,
    offline: bool,
    upgrade: bool,
) -> Pins:
    from envdoctor.commands.pin.machine import choose_machine
    from envdoctor.commands.pin.request import make_request
    from envdoctor.commands.pin.run import resolve_pins

    stated, matrix = combine_targets(config.targets), config.matrix()
    machine = choose_machine(stated, python)
    request = make_request(requirements, files, machine, stated, matrix, python=python, upgrade=upgrade)
    request = request._replace(ignored=request.ignored.union(config.ignore))
    return resolve_pins(request, matrix, offline=offline)
