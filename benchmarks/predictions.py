"""Compares what `check` predicts with what uv resolves, on the dependency files of some checkouts.

Both get the same list of names and ranges. Paths, URLs, indexes and local versions are taken out of it, so uv never
sees a repository's code. uv builds nothing: the requirements of an sdist are read from its files.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import CORE_PACKAGES
from envdoctor.inputs.requirements import parse_requirement
from envdoctor.inputs.stacks import read_stacks
from envdoctor.knowledge.catalog import Platform, normalise_version
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Fact, Facts, Install, Location
from envdoctor.model.keys import Key
from envdoctor.resolve.contents import list_contents
from envdoctor.resolve.predict import predict_install
from envdoctor.resolve.refusals import fails_to_build
from matrix.harvest.brings import read_brings, write_brings

PYTHONS = ("3.10", "3.11", "3.12")
MOST_PER_CHECKOUT = 6
MOST_SDISTS = 60


class Case(NamedTuple):
    path: str
    python: str
    lines: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.python} {zlib.crc32(' '.join(self.lines).encode()):08x}"


def list_cases(checkout: Path) -> Iterator[Case]:
    """Each file that names a training package, the shallowest first, on a Python that its content selects."""
    patterns = ("*requirements*.txt", "requirements/*.txt", "pyproject.toml", "setup.py")
    paths = {path for pattern in patterns for path in checkout.rglob(pattern)}
    for path in sorted(paths, key=lambda path: (len(path.parts), path)):
        try:
            stacks = read_stacks([str(path)])
        except InputError:
            continue
        asked = [one for stack in stacks[:1] for one in stack.requirements if one.name and not one.url]
        if any(one.name in CORE_PACKAGES - {"numpy"} for one in asked):
            lines = (
                re.sub(r"\+[\w.]+", "", one.spelled) + (one.marker and f"; {one.marker}") for one in asked
            )
            unique = tuple(dict.fromkeys(lines))
            yield Case(str(path), PYTHONS[zlib.crc32(" ".join(unique).encode()) % len(PYTHONS)], unique)


class Resolver:
    """Runs uv in an environment that has no build backend, and keeps its answers in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "answers").mkdir(parents=True, exist_ok=True)
        (folder / "sdists").mkdir(exist_ok=True)
        if not (folder / "empty").exists():
            subprocess.run(
                [find_uv_bin(), "venv", "-q", f"--python={sys.executable}", folder / "empty"], check=True
            )

    def resolve(self, case: Case) -> str:
        """uv's output, or its error message."""
        saved = self._folder / "answers" / f"{case.key}.txt"
        if not saved.exists():
            for _ in range(MOST_SDISTS):
                answer = self._compile(case)
                unbuilt = re.search(r"Failed to build `([\w.-]+)==(\S+)`", answer)
                if not (unbuilt and self._read_sdist(*unbuilt.groups())):
                    break
            saved.write_text(answer)
        return saved.read_text()

    def _compile(self, case: Case) -> str:
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
            config.writelines(path.read_text() for path in (self._folder / "sdists").iterdir())
            config.flush()
            command = [
                find_uv_bin(),
                "pip",
                "compile",
                "-",
                "--annotation-style=line",
                "--no-build-isolation",
            ]
            command += [f"--python={self._folder / 'empty'}", f"--python-version={case.python}.50"]
            command += ["--python-platform=x86_64-manylinux_2_39", f"--config-file={config.name}"]
            command += [f"--cache-dir={self._folder / 'cache'}"]
            try:
                done = subprocess.run(
                    command, input="\n".join(case.lines), capture_output=True, text=True, timeout=600
                )
            except subprocess.TimeoutExpired:
                return "uv did not finish"
        return done.stderr if done.returncode else done.stdout

    def _read_sdist(self, name: str, version: str) -> bool:
        for tree in self._folder.glob(f"cache/sdists-*/pypi/{name}/{version}/*/src"):
            places = [tree, *tree.glob("*.egg-info"), *tree.glob("*/*.egg-info")]
            requires = next(filter(None, (PathDistribution(place).requires for place in places)), [])
            fields = {"name": name, "version": version, "requires-dist": requires}
            text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())
            (self._folder / "sdists" / f"{name}-{version}").write_text(f"[[dependency-metadata]]\n{text}")
            return True
        return False


def read_pins(answer: str) -> list[tuple[str, str, str]]:
    """Each package that uv chose, its version, and the packages that need it."""
    return re.findall(r"(?m)^([\w.-]+)==(\S+)(?: +# via (.*))?", answer) if answer.startswith("#") else []


def add_brings(path: Path, answers: Iterable[tuple[Case, str]]) -> None:
    """Adds what uv installed for each package whose releases the matrix does not hold."""
    brings = defaultdict(set, read_brings(path))
    for case, answer in answers:
        for name, _, users in read_pins(answer):
            brings[name] |= set()
            for user in filter(None, users.split(", ")):
                brings[user].add(name)
        for one in map(parse_requirement, case.lines if read_pins(answer) else ()):
            for extra in one.extras if one.name in brings else ():
                brings[f"{one.name}[{extra}]"] |= set()
    write_brings(path, brings, load_matrix().section("full"))


def predict(case: Case) -> Facts:
    requirements = tuple(parse_requirement(line, Location(case.path)) for line in case.lines)
    install = Install(requirements, installer="uv")
    return predict_install(Facts(installs=(install,), values={Key.PYTHON: Fact(case.python)}), load_matrix())


def score(case: Case, answer: str, counts: Counter[str]) -> Iterator[str]:
    """Adds one case to the counts, and describes each difference."""
    facts = predict(case)
    refusals = [one for one in facts.observations if one.rule_id == "unsatisfiable"]
    pins = {name: version for name, version, _ in read_pins(answer)}
    if not pins:
        if "No solution found" not in answer or "403 Forbidden" in answer:
            counts["inputs that uv left undecided"] += 1
            return
        counts["inputs that uv refuses"] += 1
        counts[f"  flagged as {refusals[0].max_severity}" if refusals else "  missed"] += 1
        if not refusals:
            yield "missed: " + " ".join(answer.partition("dependencies")[2].split())[:400]
        return
    counts["inputs that uv resolves"] += 1
    platform = Platform(case.python)
    if unbuilt := [name for name in pins if fails_to_build(name, pins[name], platform, load_matrix())]:
        counts["  with a release whose build fails"] += 1  # uv was not asked to build it
        counts["  with a release whose build fails, and flagged"] += bool(refusals)
    if refusals := [one for one in refusals if not set(one.subjects) & set(unbuilt)]:
        counts[f"  wrongly flagged as {refusals[0].max_severity}"] += 1
        yield f"wrongly refused: {refusals[0].summary}: {refusals[0].detail}"
    differences = []
    for name in load_matrix().packages:
        package, real = facts.packages.get(name), pins.get(name)
        if package and package.version:
            is_equal = normalise_version(package.version) == normalise_version(real or "")
            counts[f"versions {package.basis}"] += 1
            counts[f"versions {package.basis} and equal"] += is_equal
            differences += [] if is_equal else [f"{name} {package.version} ({package.basis}), uv has {real}"]
        elif real:
            counts["versions that uv installs and we leave open"] += 1
            differences.append(f"{name} is left open")
    facts = facts._replace(contents=list_contents(facts.installs, facts.packages, load_matrix()))
    if (contents := facts.may_install) is not None:
        counts["  whose whole content is taken as known"] += 1
        counts["  whose whole content is taken as known, but is not"] += bool(pins.keys() - contents)
        yield from (f"{name} is not foreseen" for name in sorted(pins.keys() - contents))
    counts["  with no difference"] += not differences
    yield from differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--keep", type=Path, default=Path(".harvest/predictions"), help="for uv's answers")
    parser.add_argument("--seen", nargs="+", type=Path, default=[], help="checkouts whose files are left out")
    parser.add_argument("--brings", type=Path, help="matrix/brings.toml, to add what uv installed to it")
    args = parser.parse_args()
    seen = {case.key for checkout in args.seen for case in list_cases(checkout)}
    cases: dict[str, Case] = {}
    for checkout in args.checkouts:
        new = {case.key: case for case in list_cases(checkout) if case.key not in cases.keys() | seen}
        cases.update(list(new.items())[:MOST_PER_CHECKOUT])
    counts: Counter[str] = Counter(inputs=len(cases))
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(Resolver(args.keep.absolute()).resolve, cases.values())
        answered = list(zip(cases.values(), answers, strict=True))
    for case, answer in answered:
        if differences := list(score(case, answer, counts)):
            print(f"{case.path} on {case.python}: {'; '.join(differences)}")
    if args.brings:
        add_brings(args.brings, answered)
    print(
        "".join(
            f"\n{count:6} {what}" for what, count in sorted(counts.items(), key=lambda item: item[0].strip())
        )
    )


if __name__ == "__main__":
    main()
