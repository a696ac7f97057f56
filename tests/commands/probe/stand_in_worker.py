"""The real supervisor, with tasks that need no torch. SCRIPT, a JSON object, says what goes wrong."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from envdoctor.commands.probe.worker import supervisor
from envdoctor.commands.probe.worker.reporter import SkippedError, TracedError, WrongResultError

SCRIPT = json.loads(os.environ["SCRIPT"])
FOLDER = Path(os.environ["FOLDER"])


def act(how):
    if how == "hang":
        time.sleep(600)
    elif how == "outwait":
        while not (FOLDER / "resumed").exists():
            time.sleep(0.01)
    elif how == "wrong":
        raise WrongResultError("3 of 9 values are wrong")
    elif how == "skip":
        raise SkippedError("it is not made for this GPU")
    elif how == "full":
        raise RuntimeError("CUDA error: out of memory")
    elif how == "fail":
        print("host:1:1 [0] shm.cc:7 NCCL WARN no space left", flush=True)
        raise RuntimeError("broken at https://user:hunter2@example.org/x" + "!" * 9000)
    elif how == "spawn":  # as ninja starts a compiler
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], preexec_fn=os.setpgrp)
        (FOLDER / "hanging").touch()
        time.sleep(600)
    elif isinstance(how, int):
        os.kill(os.getpid(), how)


def switched(name):
    return os.environ.get(name) != SCRIPT.get("env", {}).get(name)


def inventory(reporter):
    reporter.send_data(torch="2.0", gpus=SCRIPT.get("gpus", 0), no_cuda="driver too old")


def device(reporter, device):
    for step in ("kernel", "bf16"):
        reporter.begin(step)
        act(SCRIPT.get(f"{step} {device}"))


def p2p(reporter):
    reporter.begin("the copy from GPU 0 to GPU 1")
    act(SCRIPT.get("p2p"))
    reporter.send_data(pairs=2)


def store(reporter, port, loopback):
    reporter.send_data(port=port or 1)
    act("hang")


def collective(reporter, host, port, prefix, rank, size, device):
    """A group fails if it holds all of `members`, written "node.gpu", unless `cure` is set."""
    reporter.begin("rendezvous")
    group = FOLDER / prefix.strip("/")
    group.mkdir(exist_ok=True)
    me = f"{os.environ['NODE']}.{device}"
    (group / f"{me} {rank}").touch()
    while len(members := [path.name.split()[0] for path in group.iterdir()]) < size:
        time.sleep(0.01)
    reporter.begin("all-reduce")
    faulty = SCRIPT.get("members")
    spared = switched(SCRIPT.get("cure", "none")) or (SCRIPT.get("once") and group.name != "group-0")
    if faulty and set(faulty) <= set(members) and size > 1 and not spared:
        act(SCRIPT.get("how", "hang") if me == faulty[0] else "hang")
    reporter.send_data(bus_bandwidth=2e9)


def trial_fault(spec):
    return SCRIPT["trial"] if SCRIPT["when"] in json.dumps(spec) else None


def trial_helper(reporter, spec, **_):
    (FOLDER / "temporary").write_text(json.dumps(supervisor.make_temporary_folder()))
    reporter.begin("build")
    act("fail" if trial_fault(spec) == "break" else None)
    reporter.begin("wait")
    act("hang" if trial_fault(spec) not in (None, "scale") else None)
    scale = 0.25 if trial_fault(spec) else 1
    update = {"batches": 1, "finite": True, "error": 1 - scale, "norm_ratio": scale, "cosine": 1}
    update |= {
        "factors": [scale] * 2,
        "unexplained": 0,
        "rounding": 0,
        "micro_batch_mean_error": 1,
        "logged_norm_ratio": 0,
        "logged_loss_ratio": 0,
        "worst_error": 1 - scale,
        "is_unchanged": False,
    }
    reporter.send_data(**{"update 1": json.dumps(update)}, compared=1, resumed="{}")


def trial_rank(reporter, spec, rank, **_):
    how = trial_fault(spec)
    reporter.begin("set-up" if how == "refuse" else "training")
    if how == "mismatch" and rank:
        raise TracedError("RuntimeError: [gloo/transport/tcp/pair.cc:538] Read error")
    if how == "mismatch":
        time.sleep(0.2)
        os.write(2, b"  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 96 vs 8\n")
        os.kill(os.getpid(), signal.SIGKILL)
    if how in ("crash", "refuse"):
        frame = '  File "/lib/transformers/trainer.py", line 3, in train'
        raise TracedError(
            f"Traceback (most recent call last):\n{frame}\nValueError: https://me:hunter2@example.org"
        )
    reporter.send("stack", '  File "/lib/accelerate/operations.py", line 7 in gather\n')
    act(how)


def load():
    time.sleep(SCRIPT.get("import seconds", 0))
    act(SCRIPT.get("import"))
    return {
        "inventory": inventory,
        "device": device,
        "p2p": p2p,
        "store": store,
        "trial-helper": trial_helper,
        "trial-rank": trial_rank,
        "collective": collective,
        "attention": lambda reporter, package, device: act(SCRIPT.get(package)),
        "vllm-choice": lambda reporter, device: reporter.send_data(backend="FLASH_ATTN"),
    }


if __name__ == "__main__":
    supervisor.main(load)
