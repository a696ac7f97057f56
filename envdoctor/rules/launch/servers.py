"""A rollout server and its trainer on one machine."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from envdoctor.model.facts import Job, Observation, Severity
from envdoctor.model.keys import ENV, FLAG, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.launch.jobs import (
    SUBJECTS,
    are_exclusive,
    get_count,
    get_job_framework,
    get_value,
    is_unset,
    locate_command,
    locate_values,
)

_LOCAL = r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0)"
_DEFAULT_PORT = 8000
_DEVICES = ENV("CUDA_VISIBLE_DEVICES")


def check_servers(jobs: Sequence[Job]) -> Iterator[Observation]:
    """A trainer's server is the last one before it in its script, or else the only one in its folder."""
    local = [job for job in jobs if ScriptKey.COMMAND in job.values and ScriptKey.REMOTE not in job.values]
    by_folder: dict[str, list[Job]] = defaultdict(list)
    training = {locate_command(job).path for job in local if get_value(job, Key.LAUNCH_ROLE) == "trainer"}
    for job in local:
        if _is_server(job) and locate_command(job).path not in training:
            by_folder[os.path.dirname(locate_command(job).path)].append(job)
    earlier: dict[str, list[Job]] = defaultdict(list)
    for job in local:
        path = locate_command(job).path
        if _is_server(job):
            earlier[path].append(job)
        elif get_value(job, Key.LAUNCH_VLLM_MODE) == "server" and (port := _get_local_port(job)):
            if servers := [server for server in earlier[path] if not are_exclusive(server, job)]:
                yield from _check_same_script(job, port, servers)
            elif len(servers := by_folder[os.path.dirname(path)]) == 1 and _get_port(servers[0]) == port:
                yield from _check_shared_gpus(servers[0], job, "warning") if _DEVICES in job.values else ()


def add_server_variables(jobs: Sequence[Job], prefix: str) -> Iterator[Job]:
    """A trainer generates in its server's process, so the engine's variables that count are the server's."""
    servers = [job for job in jobs if _is_server(job)]
    for job in jobs:
        if servers and not _is_server(job) and get_value(job, Key.LAUNCH_VLLM_MODE) == "server":
            path = locate_command(job).path
            own = [server for server in servers if locate_command(server).path == path] or servers
            given = {
                key: fact for each in own for key, fact in each.values.items() if key.startswith(ENV(prefix))
            }
            job = job._replace(values={**job.values, **given})
        yield job


def _is_server(job: Job) -> bool:
    return get_value(job, Key.LAUNCH_ROLE) == get_value(job, Key.LAUNCH_VLLM_MODE) == "server"


def _get_port(job: Job, key: str = FLAG("port")) -> int | None:
    return _DEFAULT_PORT if is_unset(job, key) else get_count(job, key)


def _get_local_port(trainer: Job) -> int | None:
    """The port on which it looks for a server on its own machine."""
    if not get_job_framework(trainer).rollout:
        return None
    if FLAG("vllm_server_base_url") in trainer.values:
        url = re.fullmatch(
            rf"https?://{_LOCAL}:(\d{{1,5}})/?", str(get_value(trainer, FLAG("vllm_server_base_url")))
        )
        return int(url[1]) if url else None
    host = FLAG("vllm_server_host")
    is_local = is_unset(trainer, host) or re.fullmatch(_LOCAL, str(get_value(trainer, host)))
    return _get_port(trainer, FLAG("vllm_server_port")) if is_local else None


def _check_same_script(trainer: Job, port: int, servers: list[Job]) -> Iterator[Observation]:
    matching = [server for server in servers if _get_port(server) in (port, None)]
    if not matching:
        summary = (
            f"The trainer looks for its server on port {port}, but it listens on {_get_port(servers[-1])}"
        )
        where = locate_values(servers[-1], FLAG("port")) + locate_values(
            trainer, FLAG("vllm_server_port"), FLAG("vllm_server_base_url")
        )
        yield Observation("launch-server-port-differs", summary, SUBJECTS, where)
        return
    server = matching[-1]
    if not get_value(server, ScriptKey.BACKGROUND) and not get_value(server, Key.HOST_CONTAINER):
        summary = "The rollout server runs in the foreground, so the trainer after it never starts"
        yield Observation("launch-server-in-foreground", summary, SUBJECTS, (server.origin, trainer.origin))
    yield from _check_shared_gpus(server, trainer, "error")


def _list_devices(job: Job, used: int | None) -> list[str] | None:
    """The GPUs that it surely uses. Without a list, a job starts at the first GPU that the script can see."""
    if _DEVICES not in job.values:
        return [str(index) for index in range(min(used or 1, 64))]
    listed = get_value(job, _DEVICES)
    return str(listed).replace(" ", "").split(",")[: used or 1] if listed else None


def _check_shared_gpus(server: Job, trainer: Job, severity: Severity) -> Iterator[Observation]:
    if get_value(server, Key.HOST_CONTAINER) or get_value(trainer, Key.HOST_CONTAINER):
        return
    serving = _list_devices(server, get_count(server, Key.LAUNCH_PROCESSES_PER_NODE))
    training = _list_devices(trainer, get_count(trainer, Key.LAUNCH_PROCESSES_PER_NODE))
    if not serving or not training:
        return
    if (_DEVICES in server.values) != (_DEVICES in trainer.values):
        severity = "warning"  # the caller may export a list for the other
    if shared := [name for name in training if name in serving]:
        where = locate_values(server, _DEVICES) + locate_values(trainer, _DEVICES)
        summary, detail = f"The rollout server and the trainer both use GPU {', '.join(shared)}", ""
        if training[0] not in serving:  # only the first rank joins the server's NCCL group
            severity, detail = "warning", "vllm reserves most of that GPU's memory, and training runs out."
        yield Observation("launch-server-shares-gpu", summary, SUBJECTS, where, detail, max_severity=severity)
