"""Runs each rule's trial on the first and last release of its range, and on the releases just outside it.

A trial is matrix/reproductions/RULE.py. It must fail an assertion inside the range, and pass outside it.
"""

import argparse
import datetime
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from envdoctor.knowledge.release_files import read_releases
from envdoctor.knowledge.rule_files import list_rule_files, read_rules
from envdoctor.knowledge.versions import is_development, satisfies

ROOT = Path(__file__).parents[1]


def choose_releases(releases, specifier, python):
    """Each release to try on this Python, with its place: "before", "inside" or "after"."""
    usable = [
        one
        for one in releases
        if not (is_development(one.version) or one.yanked or one.uninstallable)
        and satisfies(python, one.python)
    ]
    inside = [number for number, one in enumerate(usable) if satisfies(one.version, specifier)]
    places = {inside[0] - 1: "before", inside[0]: "inside", inside[-1]: "inside", inside[-1] + 1: "after"}
    return [(usable[number], place) for number, place in places.items() if 0 <= number < len(usable)]


def install(trial, release, args):
    """A folder with the release and the packages of its day. torch comes from the interpreter."""
    # datasets cannot hash its tables unless pyarrow lies in a folder of this name.
    folder = args.folder / "+".join([f"{trial.package}=={release.version}", *trial.install]) / "site-packages"
    if not (folder / "done").exists():
        day = datetime.date.fromisoformat(release.date) + datetime.timedelta(days=1)
        # A package that the trial pins may be newer than the release.
        dates = [
            f"--exclude-newer-package={one.partition('==')[0]}=2100-01-01"
            for one in trial.install
            if "==" in one
        ]
        left_out = "".join(
            f"{name}; python_version < '3'\n"
            for name in ("torch", "typing-extensions", "vllm", "torchvision", "flash-attn")
        )
        command = [
            "uv",
            "pip",
            "install",
            "-q",
            "--python",
            args.python,
            "--target",
            folder,
            "--overrides",
            "-",
        ]
        requirements = [f"{trial.package}=={release.version}", *trial.install]
        subprocess.run(
            [*command, f"--exclude-newer={day}", *dates, *requirements], input=left_out, text=True, check=True
        )
        (folder / "done").touch()
    return folder


def run_trial(rule, release, args):
    """The outcome ("passes", "fails" or "cannot run"), and the last exception."""
    try:
        folder = install(rule.trial, release, args)
    except subprocess.CalledProcessError:
        return "cannot be installed", ""
    environment = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        command = [args.python, ROOT / f"matrix/reproductions/{rule.id}.py"]
        result = subprocess.run(
            command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=900
        )
    if not result.returncode:
        return "passes", ""
    exception = r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)"
    *_, last = ["", *re.findall(exception, result.stderr, re.MULTILINE)]
    return "fails" if last.startswith("AssertionError") else "cannot run", last[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="RULE", help="default: all that have a trial")
    parser.add_argument("--python", required=True, help="an interpreter that has torch and nothing else")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / ".harvest/reproductions", help="where releases are installed"
    )
    args = parser.parse_args()
    rules, _ = read_rules(list_rule_files([ROOT / "matrix/rules"]), lambda name, specifier: None)
    releases = read_releases(ROOT / "matrix/releases")
    python = subprocess.check_output([args.python, "--version"], text=True).split()[1]
    wrong = 0
    for rule in rules.values():
        if not rule.trial or (args.ids and rule.id not in args.ids):
            continue
        before = "cannot run" if rule.trial.new_feature else "passes"
        for release, place in choose_releases(releases[rule.trial.package], rule.trial.specifier, python):
            outcome, detail = run_trial(rule, release, args)
            is_right = outcome == {"before": before, "inside": "fails", "after": "passes"}[place]
            wrong += not is_right
            print(
                "ok   " if is_right else "WRONG", rule.id, place, release.version, outcome, detail, flush=True
            )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
