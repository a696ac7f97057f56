"""A build without isolation gets only what earlier steps installed. Finds the steps that come too early."""

from __future__ import annotations

import re

from envdoctor.knowledge import versions
from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Observation, Requirement
from envdoctor.model.keys import Key
from envdoctor.resolve.predict import predict_install

_FIRST_WITH_PSUTIL = "2.5.5"


def check_build_needs(facts: Facts, installed: Facts, matrix: Matrix) -> Facts:
    """`installed` with the findings about the first such build, where the steps start from an empty environment."""
    python = facts.text(Key.PYTHON)
    if not (facts.code and (Key.PYTHON_ENV in facts.values or facts.is_documented)):
        return installed
    if python and versions.series(python) < (3, 10):  # its pip may still install what setup.py asks for
        return installed
    for number, install in enumerate(facts.installs):
        for one in install.requirements:
            if one.name in matrix.policy["built_with_torch"]:
                if one.url or install.installer != "pip" or not install.no_build_isolation:
                    return installed
                before = predict_install(facts._replace(installs=facts.installs[:number]), matrix).may_install
                return installed if before is None else _add_findings(one, before, installed)
    return installed


def _add_findings(built: Requirement, before: frozenset[str], installed: Facts) -> Facts:
    assert installed.code
    advice, package = installed.code.install_advice, installed.packages.get(built.name)
    if "torch" not in before:
        # The text may ask for it without a command, or expect an environment that has it.
        if Key.PYTHON_ENV not in installed.values or re.search(r"(install|安装).*torch", advice):
            return installed
        return installed._replace(
            observations=tuple(
                each._replace(max_severity="error") if each.rule_id == "build-without-torch" else each
                for each in installed.observations
            )
        )
    version = package and package.version
    if "psutil" in before or "max_jobs" in advice or not version:
        return installed
    if not versions.satisfies(version, f">={_FIRST_WITH_PSUTIL}"):
        return installed
    seen = Observation(
        "build-without-psutil",
        f"pip cannot build {built.name} before psutil is installed",
        (built.name,),
        (built.origin,) if built.origin else (),
    )
    return installed._replace(observations=(*installed.observations, seen))
