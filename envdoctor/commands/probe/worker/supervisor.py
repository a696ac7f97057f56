"""Imports torch once, forks a process for each task, and makes sure that none outlives the probe.

All processes share one session. The guard runs no library code. It only waits for a pipe that closes when
the probe ends, for any reason. The supervisor imports torch and reads commands. Its children run the tasks.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, Any, NoReturn

from .reporter import Reporter

IMPORT_RUN = 0  # the run under which the import of torch reports
_TICK = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_FOLDER_NAME = f"envdoctor-{secrets.token_hex(6)}"


def make_temporary_folder() -> str:
    """One folder for all tasks. The guard deletes it, also after the probe was killed."""
    folder = os.path.join(tempfile.gettempdir(), _FOLDER_NAME)
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def main(load_tasks: Callable[[], Mapping[str, Callable[..., None]]]) -> NoReturn:
    exit_pipe, events = int(sys.argv[1]), os.dup(1)
    os.dup2(2, 1)  # whatever libraries print must not reach the event pipe
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a container's pid 1 may not reap
    supervisor = os.fork()
    if supervisor:
        _guard(supervisor, exit_pipe, Reporter(events, IMPORT_RUN))
    try:
        os.setpgid(0, 0)
        _supervise(load_tasks, events)
    finally:
        _kill_session(os.getpgrp())  # the guard does this too, unless it was killed first
        os._exit(1)


def _guard(supervisor: int, exit_pipe: int, reporter: Reporter) -> NoReturn:
    def watch() -> None:
        os.read(exit_pipe, 1)
        os.kill(supervisor, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    status = os.waitpid(supervisor, 0)[1]
    with contextlib.suppress(OSError):
        reporter.send("died", _describe(status))
    with contextlib.suppress(ChildProcessError):
        while True:
            _kill_session(supervisor)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(_TICK / 5)
    with contextlib.suppress(OSError):
        shutil.rmtree(make_temporary_folder(), ignore_errors=True)
    os._exit(0)


def _kill_session(group: int) -> None:
    """Kills everything below the guard, also compilers that ninja moved to groups of their own."""
    session = os.getsid(0)
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        with contextlib.suppress(ValueError, OSError):
            if os.getsid(int(name)) == session and int(name) not in (session, os.getpid()):
                os.kill(int(name), signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)


def _describe(status: int) -> str:
    if os.WIFEXITED(status):
        return f"exited with status {os.WEXITSTATUS(status)}"
    stopped = os.WIFSTOPPED(status)
    number = os.WSTOPSIG(status) if stopped else os.WTERMSIG(status)
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"was {'stopped' if stopped else 'killed'} by {name}"


def _supervise(load_tasks: Callable[[], Mapping[str, Callable[..., None]]], events: int) -> None:
    importing = Reporter(events, IMPORT_RUN)
    try:
        tasks = load_tasks()
    except Exception as error:
        importing.send_error(error)
        return
    importing.send("done")
    running: dict[int, _Task] = {}
    pending = b""
    while True:
        if select.select([0], [], [], _TICK)[0]:
            chunk = os.read(0, 1 << 16)
            if not chunk:
                return
            *lines, pending = (pending + chunk).split(b"\n")
            for command in map(json.loads, lines):
                run = command["run"]
                if command["kind"] == "start":
                    running[run] = _Task(tasks[command["task"]], command, Reporter(events, run))
                elif run in running:
                    os.kill(running[run].pid, signal.SIGKILL)
        running = {run: task for run, task in running.items() if task.poll()}


class _Task:
    def __init__(self, work: Callable[..., None], command: dict[str, Any], reporter: Reporter) -> None:
        self.reporter = reporter
        self.polled = time.monotonic()
        self.on_disk = self.reported_delay = 0.0
        self.log = tempfile.TemporaryFile()  # noqa: SIM115  (it must outlive the task)
        self.pid = os.fork()
        if not self.pid:
            try:
                self._perform(work, command)
            finally:
                os._exit(0)  # without teardown, where NCCL can hang

    def _perform(self, work: Callable[..., None], command: dict[str, Any]) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update(command["env"])
        os.dup2(self.log.fileno(), 1)
        os.dup2(self.log.fileno(), 2)
        try:
            work(self.reporter, **command["args"])
            self.reporter.send("done")
        except Exception as error:  # NCCL's exceptions say only "unhandled system error"; its log says which
            self.reporter.send_error(error, _find_in_log(self.log, b"NCCL WARN"))

    def poll(self) -> bool:
        """Whether it still runs. Its end is always announced; the probe ignores that after a result."""
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        if pid:
            why = _find_in_log(self.log, b"what():").removeprefix("what():").strip()  # of a C++ exception
            self.reporter.send("died", _describe(status) + (f" after {why[:300]}" if why else ""))
            return os.WIFSTOPPED(status)
        with contextlib.suppress(OSError):
            self._report_delay()
        return True

    def _report_delay(self) -> None:
        """Time spent queueing for a core or for storage is a busy host, and must not count as a hang."""
        before, self.polled = self.polled, time.monotonic()
        with open(f"/proc/{self.pid}/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[0] == b"D":
                self.on_disk += self.polled - before
        queued = 0.0
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/schedstat", "rb") as schedstat:
            queued = int(schedstat.read().split()[1]) / 1e9
        if self.on_disk + queued - self.reported_delay > 2 * _TICK:
            self.reporter.send("delay", seconds=self.on_disk + queued - self.reported_delay)
            self.reported_delay = self.on_disk + queued


def _find_in_log(log: IO[bytes], start: bytes) -> str:
    """The first line that holds `start`, from there on."""
    log.seek(0)
    found = next((line for line in log if start in line), b"")
    return found[found.find(start) :].decode(errors="replace")
