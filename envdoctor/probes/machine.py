"""This machine: its host settings, variables and toolkit."""

from __future__ import annotations

from collections.abc import Mapping

from envdoctor.facts import Fact, Facts, Location
from envdoctor.probes.host import host_values
from envdoctor.probes.toolkit import probe_nvcc
from envdoctor.probes.variables import variable_values


def probe_host(environ: Mapping[str, str]) -> Facts:
    origin = Location("<host>")
    host = {key: Fact(value, origin) for key, value in host_values(environ).items()}
    facts = Facts(values={**host, **variable_values(environ)}, closed=frozenset({"env"}))
    return facts.overlaid(probe_nvcc(environ))
