"""The two tasks of a trial: a rank that trains, and a helper that builds the model and checks the result.

They exchange data through the probe's store. `spec` is described in commands/probe/trial/spec.py.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..collective import NEVER, connect_store
from ..devices import select_device
from ..reporter import Reporter, SkippedError, TracedError
from ..supervisor import make_temporary_folder

_SAMPLE_SECONDS = 2
_FRAMES = 12  # so that a traceback fits into one event
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_COMPILING = re.compile(r"/(subprocess|triton|_inductor|_dynamo|cpp_extension|op_builder|flashinfer/jit)\b")


def _enter_folder(spec: dict[str, Any], prefix: str) -> None:
    """From here on, libraries write only into the temporary folder, and use no network service."""
    root = make_temporary_folder()
    folder = os.path.join(root, prefix.rpartition("/")[2])
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))
    for name in list(os.environ):
        if re.fullmatch(spec["removed_env"], name):
            del os.environ[name]
    os.environ.update(spec["env"], HOME=root, TMPDIR=root)
    tempfile.tempdir = root


@contextlib.contextmanager
def _importing(reporter: Reporter) -> Iterator[None]:
    """Modules are never freed, so the cycle collector would only make the imports and the training slower."""
    reporter.begin("import")
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def build_and_check(
    reporter: Reporter, spec: dict[str, Any], host: str, port: int, prefix: str, node: int, checks: bool
) -> None:
    _enter_folder(spec, prefix)
    select_device(None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _watch_stack(reporter)
    store = connect_store(reporter, host, port, prefix)
    with _importing(reporter):
        from . import adapters, compare, data_path, model, samples
    reporter.begin("build")
    reference, tokenizer = model.build_model(reporter, spec)
    texts = samples.write_samples(spec, tokenizer, reference.config)
    if adapter := spec["adapter"]:
        adapter["weights"] = adapters.write_adapter(reference, adapter["folder"], adapter)
    spec["built"] = model.describe(reference)
    store.set(f"built/{node}", json.dumps(spec["built"]))
    if checks:
        compare.compare_all(reporter, spec, store, reference, data_path.DataPath(spec, texts, tokenizer))


def train(
    reporter: Reporter,
    spec: dict[str, Any],
    host: str,
    port: int,
    prefix: str,
    node: int,
    rank: int,
    device: int | None,
    local_ranks: int,
    resumes: bool,
) -> None:
    _enter_folder(spec, prefix)
    place = {"RANK": rank, "WORLD_SIZE": spec["ranks"], "LOCAL_WORLD_SIZE": local_ranks}
    place.update(LOCAL_RANK=rank % local_ranks if device is None else device, MASTER_PORT=port)
    if spec["ranks"] > 1 or spec["distributed"]:
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR=host)
    _watch_stack(reporter)
    store = connect_store(reporter, host, port, prefix)
    try:
        with _importing(reporter):
            select_device(device)
            from . import drivers, recorder

            for module in spec["imports"]:
                importlib.import_module(module)
        # On many CPU ranks, Trainer resumes onto "cpu:0", which torch.load does not know.
        torch.serialization.register_package(
            99, lambda _: None, lambda data, to: data if to == "cpu:0" else None
        )
        vars(torch.cpu).setdefault("max_memory_reserved", lambda *_, **__: 0)  # ms-swift 3 logs it
        reporter.begin("wait")
        spec["built"] = json.loads(store.get(f"built/{node}"))
        if resumes:
            store.wait([f"train/done/{other}" for other in range(spec["ranks"])])
            spec["resume"] = drivers.find_checkpoint(spec["steps"]["saved"])
        reporter.begin("set-up")
        run = "resume" if resumes else "train"
        if "RANK" in os.environ:
            backend, group = "gloo" if device is None else "nccl", dist.PrefixStore(f"{run}/group", store)
            dist.init_process_group(backend, store=group, rank=rank, world_size=spec["ranks"], timeout=NEVER)
        recorder.install(reporter, spec, store, run, rank)
        drivers.DRIVERS[spec["driver"]](reporter, spec)
    except SkippedError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, torch.cuda.OutOfMemoryError):
            raise SkippedError("the GPU has too little free memory") from error
        frames = "".join(_format_frames(traceback.extract_tb(error.__traceback__), ", in"))
        last = f"{type(error).__name__}: {_COLOUR.sub('', str(error)).strip()[:800]}"
        raise TracedError(f"Traceback (most recent call last):\n{frames}{last}") from error
    store.set(f"{run}/done/{rank}", "1")
    reporter.begin("wait")  # a rank that exits early would break the last transfer of the others
    store.wait([f"{run}/done/{other}" for other in range(spec["ranks"])])


def _format_frames(frames: traceback.StackSummary, separator: str) -> list[str]:
    """The innermost frames, without ours and without the calls that only pass on to a module."""
    own = os.path.dirname(os.path.dirname(__file__))
    kept = [each for each in frames if not (each.filename.startswith(own) or each.name.endswith("call_impl"))]
    return [f'  File "{f.filename}", line {f.lineno}{separator} {f.name}\n' for f in kept[-_FRAMES:]]


def _watch_stack(reporter: Reporter) -> None:
    """Reports where the main thread stands. Time in which it moves or compiles does not count as a hang."""
    main = threading.get_ident()

    def watch() -> None:
        before = reported = ""
        while True:
            time.sleep(_SAMPLE_SECONDS)
            stacks = {ident: traceback.extract_stack(top) for ident, top in sys._current_frames().items()}
            now = "".join(reversed(_format_frames(stacks[main], " in")))
            compiling = any(_COMPILING.search(f.filename) for stack in stacks.values() for f in stack[-4:])
            if now != before or compiling:
                reporter.send("delay", seconds=_SAMPLE_SECONDS)
            if now == before and now != reported:
                reporter.send("stack", now)
                reported = now
            before = now

    threading.Thread(target=watch, daemon=True).start()
