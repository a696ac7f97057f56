"""The machine to pin for."""

from __future__ import annotations

import os
import sys

from envdoctor.facts import Fact, Facts
from envdoctor.target import aimed_at

_LASTING = ("gpu.", "driver", "host.arch", "host.glibc", "python")


def lasting(facts: Facts) -> Facts:
    """The facts about a machine that choose a build, without the settings of the moment."""
    values = {key: fact for key, fact in facts.values.items() if key.startswith(_LASTING)}
    # The fabric comes up after each boot, and no version mends it. Until then the links seem absent.
    if values.pop("gpu.fabric", Fact("ready")).value != "ready":
        values = {key: fact for key, fact in values.items() if key not in ("gpu.nvlink", "gpu.p2p")}
    return Facts(gpus=facts.gpus or None, values=values)


def _this_machine() -> Facts:
    from envdoctor.probes.gpus import gpu_facts
    from envdoctor.probes.libc import glibc_version
    from envdoctor.probes.nvml import asking_nvml

    host = {"host.arch": os.uname().machine, "host.glibc": glibc_version()}
    with asking_nvml(os.environ) as answer:
        gpus = gpu_facts(answer(), os.environ)
    return gpus.overlaid(Facts(values={key: Fact(value) for key, value in host.items() if value}))


def machine_to_pin_for(stated: Facts, python: str | None) -> Facts:
    """The stated target, on this machine unless it names a GPU of its own."""
    seen = Facts()
    if stated.gpus is None and sys.platform == "linux":
        seen = lasting(_this_machine())
    if "python" not in stated.values:
        from envdoctor.probes.interpreter import describe, find_python

        seen = seen.overlaid(Facts(values={"python": Fact(describe(find_python(python)).version)}))
    return aimed_at(seen, stated)
