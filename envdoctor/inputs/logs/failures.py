"""Gathers the tracebacks and other fatal messages of interleaved processes."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from envdoctor.inputs.logs.frames import MAX_FRAMES, Frame, parse_traceback_frame
from envdoctor.inputs.logs.lines import MAX_PARSED
from envdoctor.inputs.logs.prefixes import Line

# cause: the error happened here. wait: a timeout while waiting for a peer. peer: a peer disconnected.
# notice: a launcher reports that a process ended.
Role = Literal["cause", "wait", "peer", "notice"]

KEYWORDS = (
    *("Traceback (most", 'File "', "Error:", "Exception:", "error:", "what():", "exitcode", "return code"),
    *("Error\x1b", "File \x1b", "No module named", "cannot import name", "undefined symbol", "symbol lookup"),
    *("Floating point exception", "Bus error", "Illegal instruction", "Aborted", "CANCELLED AT"),
    *("core dumped", "Segmentation fault", "Killed", "oom-kill", "oom_kill", "Signal ", "Watchdog"),
    *("watchdog thread terminated", "watchdog got stuck", "Received a dump signal", "[TC]"),
)
_MESSAGE_LINES = 5  # after the exception's own
_MAX_FAILURES = 20_000
_LINES_WHILE_EXITING = 50

_EXCEPTION = re.compile(
    r"(?:E {3})?(?:[a-z_][\w.]*\.)?(?:[A-Z_]\w*|nccl\w+|cuda\w+)?(?:Error|Exception|Interrupt)(?:\(\w+\))?(?::|$)"
)
_ANY_EXCEPTION = re.compile(r"(?:[a-z_][\w.]*\.)?[A-Z_]\w*(?:\(\w+\))?(?::|$)|[a-z_]\w*(?:\.\w+)+:")
_FATAL_LINE = re.compile(
    r"^\s*(?:what\(\): |Fatal Python error: |No module named '|cannot import name ')"
    r"|^\S{0,300}: (?:symbol lookup error|undefined symbol): "
    r"|(?:^|\d )(?:Segmentation fault|Floating point exception|Bus error|Illegal instruction|Aborted|Killed)"
    r"(?: +\(core dumped\)|$| {3})"
    r"|Watchdog caught collective operation timeout|Detected \d+ oom.kill|Out of memory: Killed process"
    r"|\*\*\* (?:JOB|STEP) .{0,80} CANCELLED AT|failed \(exitcode: -?\d+\)|exits with return code = -?[1-9]"
    r"|^\s*traceback ?: Signal \d+|watchdog (?:thread terminated with exception|got stuck for)"
    r"|Received a dump signal due to a collective timeout"
    r"|^\[TC\].{0,200}?(?:Operation timed out|Aborting process|hit async error)"
)
_ROLES: dict[Role, re.Pattern[str]] = {
    "notice": re.compile(
        r"ChildFailedError|SignalException|KeyboardInterrupt|SystemExit|CalledProcessError|CancelledError"
        r"|exitcode: -?\d|exits with return code|traceback ?: Signal|CANCELLED AT|Aborted(?: +\(core|$)"
        r"|Engine(?:Dead|Generate)Error|See root cause above|See stack trace (?:\(above\) )?for|Engine process failed"
        r"|ActorDiedError|ActorUnavailableError|Process(?:Exited|Raised)Exception|died unexpectedly"
        r"|exited unexpectedly|RuntimeError: cancelled|check the stack trace above|BrokenProcessPool"
        r"|RayTaskError\S* ray::|Caught \w+ in (?:DataLoader|replica|pin memory)|WorkerCrashedError"
        r"|watchdog got stuck for"
    ),
    "wait": re.compile(
        r"collective operation timeout|Timed out waiting|wait timeout after|Socket Timeout|monitoredBarrier"
        r"|Timed out (?:after|initializing)|client socket has timed out|RendezvousTimeoutError|RPC call to .* timed"
        r"|ChannelTimeoutError|Engine iteration timed out|[Ww]atchdog timeout|^TimeoutError:?$"
        r"|asyncio\.[\w.]*TimeoutError|dump signal due to a collective timeout|Operation timed out after \d+ ms"
        r"|Aborting process .{0,20}due to timeout|NCCL operation timed out"
    ),
    "peer": re.compile(
        r"Connection (?:closed|reset) by|Broken ?[Pp]ipe|ncclRemoteError|remote process exit|communicator was aborted"
        r"|[Ff]ailed to recv, got 0 bytes|RemoteDisconnected|Rendezvous(?:Connection|Closed)Error|^EOFError"
        r"|Connection was likely closed|Application timeout caused pair closure"
    ),
}
_STOP = re.compile(
    r"KeyboardInterrupt|SignalException|CancelledError|CANCELLED AT|(?:exitcode: -|Signal )(?:15|2)\b"
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|Original Traceback")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")


@dataclass
class Failure:
    """One exception of one process, or a message that it ended."""

    process: str
    start: Line
    chain: int  # shared by exceptions that were raised from one another
    frames: list[Frame] = field(default_factory=list)  # innermost first, once it has ended
    error: Line | None = None
    message: list[str] = field(default_factory=list)
    is_secondary: bool = False  # another in its chain says more
    is_ignored: bool = False  # by Python, or logged as a warning
    progress_before: int = 0  # lines of progress in the log until it ended
    lines_after: int = 0  # the ordinary lines that its process printed afterwards

    @property
    def line(self) -> Line:
        return self.error or self.start

    @functools.cached_property
    def role(self) -> Role:
        headline = self.line.text[:MAX_PARSED].strip()
        return next((role for role, pattern in _ROLES.items() if pattern.search(headline)), "cause")

    @property
    def is_stop(self) -> bool:
        """Whether someone asked it to end."""
        return _STOP.search(self.line.text) is not None

    @property
    def continued(self) -> bool:
        """Whether its process seems to have carried on. Without prefixes, that may have been another."""
        return self.lines_after > _LINES_WHILE_EXITING and not self.is_uncaught

    @property
    def is_printed(self) -> bool:
        """Whether it is an exception's text without a traceback, as a handler prints it."""
        return not self.frames and (
            _EXCEPTION.match(self.line.text) is not None or " named '" in self.line.text
        )

    @property
    def is_uncaught(self) -> bool:
        return bool(self.frames) and self.frames[-1].function in _ENTRY_POINTS


def _announces_error(failure: Failure | None) -> bool:
    """A lazy import of transformers or trl quotes the real error on the next line of its own message."""
    return bool(failure and failure.message and failure.message[-1].endswith("see its traceback):"))


class FailureReader:
    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self.progress = 0
        self._latest: dict[str, Failure] = {}
        self._chained: dict[str, Failure] = {}
        self._chains = itertools.count()
        self._ignoring: set[str] = set()
        self._ordinary: Counter[str] = Counter()
        self._warned_at: dict[str, int] = {}

    def list_failures(self) -> list[Failure]:
        for failure in self.failures:
            failure.lines_after += self._ordinary[failure.process]
        return [failure for failure in self.failures if failure.error or failure.frames]

    def read(self, line: Line, has_keyword: bool) -> Failure | None:
        """Returns the failure that the line belongs to."""
        failure = self._read(line, has_keyword)
        if failure is None:
            self._ordinary[line.process] += 1
            if line.text.endswith(":") and (line.is_warning or "Warning" in line.text):
                self._warned_at[line.process] = line.number
        return failure

    def _read(self, line: Line, has_keyword: bool) -> Failure | None:
        text, process = line.text[:MAX_PARSED], line.process
        latest = self._latest.get(process)
        unfinished = latest if latest and not latest.error else None
        if _TRACEBACK.search(text):
            return self._begin(line)
        if frame := parse_traceback_frame(text):
            failure = unfinished or self._begin(line)
            failure.frames.insert(0, frame)
            del failure.frames[MAX_FRAMES:-1]
            return failure
        if text.startswith("Exception ignored "):
            self._ignoring.add(process)
            return None
        if latest and text.startswith(("The above exception was the direct", "During handling of the above")):
            latest.is_secondary |= text.startswith("During")
            self._chained[process] = latest
            return None
        ends_traceback = unfinished and unfinished.frames and _ANY_EXCEPTION.match(text)
        is_fatal = has_keyword and _FATAL_LINE.search(text) and not _announces_error(latest)
        if ends_traceback or _EXCEPTION.match(text) or is_fatal:
            failure = unfinished or self._begin(line)
            failure.error, failure.progress_before = line, self.progress
            failure.message.append(text)
            return failure
        if latest and latest.error:
            if not self._continues_message(latest, line):
                return None
            latest.message.append(text)
            return latest
        return unfinished if text.startswith((" ", "\u2502")) else None

    def _continues_message(self, failure: Failure, line: Line) -> bool:
        is_near = line.number <= failure.line.number + 2 * _MESSAGE_LINES and line.time == failure.line.time
        return is_near and len(failure.message) <= _MESSAGE_LINES and self.progress == failure.progress_before

    def _begin(self, line: Line) -> Failure:
        process = line.process
        earlier = self._chained.pop(process, None)
        failure = Failure(
            process, line, earlier.chain if earlier else next(self._chains), progress_before=self.progress
        )
        failure.is_secondary = earlier is not None and not earlier.is_secondary
        failure.is_ignored = (
            process in self._ignoring or line.is_warning or bool(earlier and earlier.is_ignored)
        )
        failure.is_ignored |= self._warned_at.get(process) == line.number - 1
        failure.lines_after = -self._ordinary[process]
        self._ignoring.discard(process)
        self._latest[process] = failure
        if len(self.failures) == _MAX_FAILURES:
            del self.failures[_MAX_FAILURES // 4 : _MAX_FAILURES // 2]
        self.failures.append(failure)
        return failure
