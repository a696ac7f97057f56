"""Counts that must fit each other: processes and GPUs, parallel sizes, batches."""

from __future__ import annotations

import math
from collections.abc import Iterator

from envdoctor.model.facts import Job, Observation, Severity
from envdoctor.model.keys import DEEPSPEED, FLAG, Key
from envdoctor.model.script_keys import ScriptKey
from envdoctor.rules.launch.jobs import (
    SUBJECTS,
    get_count,
    get_job_framework,
    get_value,
    is_unset,
    locate_values,
)

_SHARED_WITH_DEEPSPEED = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
}


def check_sizes(job: Job, gpu_count: int | None) -> Iterator[Observation]:
    yield from _check_gpu_count(job, gpu_count)
    yield from _check_node_rank(job)
    yield from _check_tensor_parallel(job)
    yield from _check_generation_groups(job)
    yield from _check_deepspeed_config(job)


def _check_gpu_count(job: Job, gpu_count: int | None) -> Iterator[Observation]:
    processes, allotted = get_count(job, Key.LAUNCH_PROCESSES_PER_NODE), get_count(job, ScriptKey.GPUS)
    gpus = min(filter(None, (allotted, gpu_count)), default=None)
    if not processes or not gpus:
        return
    where = locate_values(job, Key.LAUNCH_PROCESSES_PER_NODE, *([ScriptKey.GPUS] if gpus == allotted else []))
    subjects = SUBJECTS if gpus == allotted else (*SUBJECTS, "gpu")
    framework = get_job_framework(job)
    has = "1 GPU" if gpus == 1 else f"{gpus} GPUs"
    if processes > gpus:
        # A program that we do not know may not use a GPU in each process.
        # Nor does a job on a running Ray cluster depend on what its driver can see.
        on_ray = framework.launch.ray_gpus and gpus != gpu_count and get_count(job, Key.LAUNCH_NODES) != 1
        severity: Severity = "error" if get_value(job, Key.LAUNCH_FRAMEWORK) and not on_ray else "warning"
        summary = f"{processes} processes are started on a node with {has}"
        yield Observation("launch-more-processes-than-gpus", summary, subjects, where, max_severity=severity)
    elif (
        processes == gpus > 1
        and framework.launch.spare_gpu
        and get_value(job, Key.LAUNCH_VLLM_MODE) == "inprocess"
        and (is_unset(job, FLAG("vllm_device")) or get_value(job, FLAG("vllm_device")) == "auto")
    ):
        detail = f"This {framework.package} runs vllm on one more GPU, after those of the training processes."
        summary, fix = f"Training takes all {has} and leaves none for vllm", f"Start {gpus - 1} processes."
        yield Observation("launch-more-processes-than-gpus", summary, subjects, where, detail, fix)


def _check_node_rank(job: Job) -> Iterator[Observation]:
    rank, nodes = get_count(job, ScriptKey.NODE_RANK), get_count(job, Key.LAUNCH_NODES)
    if rank and nodes and rank >= nodes > 1:
        summary = f"Node rank {rank} does not exist among {nodes} nodes"
        yield Observation(
            "launch-node-rank-wrong",
            summary,
            SUBJECTS,
            locate_values(job, ScriptKey.NODE_RANK, Key.LAUNCH_NODES),
        )


def _choose_severity(job: Job) -> Severity:
    """Options that we cannot see may change the sums, and so may other nodes with other counts."""
    counted_here = get_count(job, Key.LAUNCH_NODES) == 1 or ScriptKey.NODE_RANK not in job.values
    return "error" if counted_here and ScriptKey.PROGRAM in job.values else "warning"


def _check_tensor_parallel(job: Job) -> Iterator[Observation]:
    size, processes = get_count(job, Key.LAUNCH_TENSOR_PARALLEL), get_count(job, Key.LAUNCH_PROCESSES)
    colocated = (
        get_value(job, Key.LAUNCH_VLLM_MODE) == "colocate"
        and not get_job_framework(job).launch.own_engine_processes
    )
    if colocated and size and processes and processes % size:
        summary = f"Tensor parallel size {size} does not divide the {processes} training processes"
        where = locate_values(job, Key.LAUNCH_TENSOR_PARALLEL, Key.LAUNCH_PROCESSES)
        yield Observation(
            "launch-tensor-parallel-misfit", summary, SUBJECTS, where, max_severity=_choose_severity(job)
        )


def _check_generation_groups(job: Job) -> Iterator[Observation]:
    group = get_count(job, ScriptKey.GENERATIONS)
    if not group or get_value(job, Key.LAUNCH_METHOD) != "grpo" or get_value(job, Key.LAUNCH_MEGATRON):
        return
    if FLAG("generation_batch_size") in job.values:
        keys = [FLAG("generation_batch_size")]
    elif ScriptKey.CONFIG_REPLACED in job.values and FLAG("steps_per_generation") not in job.values:
        return  # The batch size becomes the size of a group.
    else:
        keys = [ScriptKey.BATCH_SIZE, Key.LAUNCH_PROCESSES]
        if not get_value(job, ScriptKey.GROUPS_EACH_STEP):
            steps = FLAG("steps_per_generation")
            keys.append(steps if steps in job.values else Key.LAUNCH_GRAD_ACCUM)
    batch = math.prod(get_count(job, key) or 0 for key in keys)
    if batch % group:
        summary = f"GRPO's batch of {batch} completions does not split into groups of {group}"
        factors = " x ".join(str(get_count(job, key)) for key in keys)
        detail = f"The batch ({factors}) must be a multiple of num_generations." if len(keys) > 1 else ""
        where = locate_values(job, ScriptKey.GENERATIONS, *keys)
        severity = _choose_severity(job) if FLAG in job.known_unset else "warning"
        yield Observation("launch-grpo-batch-misfit", summary, SUBJECTS, where, detail, max_severity=severity)


def _check_deepspeed_config(job: Job) -> Iterator[Observation]:
    if not get_job_framework(job).launch.uses_trainer or FLAG("deepspeed") not in job.values:
        return
    for flag, key in _SHARED_WITH_DEEPSPEED.items():
        given, configured = get_count(job, FLAG(flag)), get_count(job, DEEPSPEED(key))
        if given and configured and given != configured:
            summary = f"{flag} is {given}, but the DeepSpeed config says {configured}"
            where = locate_values(job, FLAG(flag), DEEPSPEED(key))
            yield Observation("launch-deepspeed-config-mismatch", summary, SUBJECTS, where)
