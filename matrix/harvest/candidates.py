"""Lists, for each new release, the changes that look like fixes to a hang or wrong result and that no rule covers."""

from __future__ import annotations

import argparse
import datetime
import itertools
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import tomli

from envdoctor.errors import EnvdoctorError, InputError
from envdoctor.knowledge.release_files import read_releases
from envdoctor.knowledge.rule import Rule
from envdoctor.knowledge.rule_files import list_rule_files, read_rules
from envdoctor.knowledge.versions import is_development, satisfies

_MATRIX = Path(__file__).parent.parent
_SYMPTOM = re.compile(
    r"\b(hangs?|hanging|deadlock\w*|stuck|stalls?|race|silent(ly)?|incorrect\w*|wrong\w*|corrupt\w*|garb\w+|gibberish"
    r"|stale|nan|diverg\w+|desync\w*|double.count\w*|twice|off.by.one)\b",
    re.IGNORECASE,
)
# These are common in comments that explain ordinary code, so only commit subjects are searched for them.
_SUBJECT_SYMPTOM = re.compile(
    r"\b(mismatch\w*|misalign\w*|leak\w*|timeout|ignored|precision|oom|out.of.memory|roll.?back)\b",
    re.IGNORECASE,
)
_TRAINING_FIX = re.compile(
    r"(fix|correct).*(\b|_)(loss|grad\w*|advantages?|rewards?|logp\w*|log_prob\w*|kl|labels?|mask\w*|position\w*"
    r"|scal\w+|normali\w+|sync\w*|seed|resum\w+|packing|eos|padding.free|shuffle|entropy|temperature|sampler|lr"
    r"|truncat\w+|sequence.parallel)(\b|_)",
    re.IGNORECASE,
)
_NOT_PRODUCT = re.compile(
    r"\b(docs?|docstrings?|readme|typos?|tests?|ci|examples?|npu|xpu|hpu|rocm|ascend)\b", re.IGNORECASE
)
_VERSION_LINE = re.compile(
    r"""\W*(\w*(version|release_date)\w*\s*[=:]\W*)?v?\d[\w.:\- ]*\W*(#.*)?$""", re.IGNORECASE
)


class Candidate(NamedTuple):
    where: str  # a commit's address, or an installed path
    text: str  # the commit's subject, or the comment that the release added


def find_in_wheels(old: Path, new: Path, paths: str) -> Iterator[Candidate]:
    """The comments that the new release adds and that name a symptom. Fixes usually explain themselves in one."""
    with ZipFile(old) as before, ZipFile(new) as after:
        checksums = [
            {entry.filename: entry.CRC for entry in archive.infolist() if entry.filename.endswith(".py")}
            for archive in (before, after)
        ]
        changed = sorted({path for path, _ in checksums[0].items() ^ checksums[1].items()})
        changed = [path for path in changed if re.search(paths, path)]
        # A comment that only moved to another file is not new.
        seen = {text for path in changed if path in checksums[0] for text in _read_comments(before, path)}
        for path in filter(checksums[1].__contains__, changed):
            for text in _read_comments(after, path):
                if path in checksums[0] and text not in seen and _SYMPTOM.search(text):
                    seen.add(text)
                    yield Candidate(path, text)


def _read_comments(archive: ZipFile, path: str) -> Iterator[str]:
    for block in re.findall(r"(?:^[ \t]*#.*\n)+", archive.read(path).decode(errors="replace"), re.MULTILINE):
        yield " ".join(word for word in block.split() if word != "#")


def find_in_history(clone: Path, repository: str, old: str, new: str) -> Iterator[Candidate]:
    """The commits between two releases' tags. These projects' release notes are lists of the same subjects."""
    log = _run_git(
        "-C",
        clone,
        "log",
        "--no-merges",
        "--cherry-pick",
        "--right-only",
        "--format=%H %s",
        f"v{old}...v{new}",
    )
    if log.returncode:
        print(f"{repository} has no tag for {old} or {new}; only the wheels were compared", file=sys.stderr)
    for line in log.stdout.splitlines():
        commit, _, subject = line.partition(" ")
        is_fix = any(words.search(subject) for words in (_SYMPTOM, _SUBJECT_SYMPTOM, _TRAINING_FIX))
        if is_fix and not _NOT_PRODUCT.search(subject):
            yield Candidate(f"{repository}/commit/{commit}", subject)


def _run_git(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["git", *map(str, arguments)], capture_output=True, text=True, errors="replace")


def is_covered(candidate: Candidate, name: str, old: str, new: str, rules: Collection[Rule]) -> bool:
    """Whether a rule cites the commit or its pull request, or has a marker in that file that the release changes."""
    repository, _, commit = candidate.where.partition("/commit/")
    addresses = {f"{repository}/pull/{number}" for number in re.findall(r"#(\d+)", candidate.text)}
    if commit:
        return any(
            source in addresses or ("/commit/" in source and candidate.where.startswith(source))
            for rule in rules
            for source in rule.sources
        )
    return any(
        marker.package == name
        and candidate.where in marker.files
        and satisfies(old, marker.specifier) != satisfies(new, marker.specifier)
        for rule in rules
        for marker in rule.markers
    )


def find_version_bumps(clone: Path, repository: str, rules: Collection[Rule]) -> Iterator[str]:
    """The rules that cite a commit which only changes the version number, and so shows nothing about the fault."""
    for rule in rules:
        for source in rule.sources:
            if match := re.fullmatch(rf"{re.escape(repository)}/commit/([0-9a-f]+)", source):
                diff = _run_git("-C", clone, "show", "--format=", "--unified=0", match[1]).stdout
                lines = re.findall(r"^[+-](?![+-]{2})(.+)", diff, re.MULTILINE)
                if lines and all(map(_VERSION_LINE.match, lines)):
                    yield f"- `{rule.id}` cites `{source}`, which only changes the version number"


def _update_clone(repository: str, clone: Path) -> None:
    if clone.exists():
        result = _run_git("-C", clone, "fetch", "--tags", "--force", repository)
    else:
        result = _run_git("clone", "--bare", "--filter=blob:none", repository, clone)
    if result.returncode:
        print(f"could not fetch {repository}: {result.stderr.strip()}", file=sys.stderr)


def _render_package(
    name: str, settings: dict[str, str], args: argparse.Namespace, rules: Collection[Rule]
) -> Iterator[str]:
    clone = args.clones / name
    if not args.offline:
        _update_clone(settings["repository"], clone)
    if clone.exists() and (bumps := list(find_version_bumps(clone, settings["repository"], rules))):
        yield from (f"\n## Sources to replace in {name}\n", *bumps)
    releases = read_releases(args.matrix / "releases").get(name, ())
    pairs = itertools.pairwise(release for release in releases if not is_development(release.version))
    for old, new in reversed(
        [(old.version, new.version) for old, new in pairs if new.date >= str(args.since)]
    ):
        archives = [args.sources / name / f"{version}.zip" for version in (old, new)]
        if missing := [archive for archive in archives if not archive.exists()]:
            raise InputError("is missing; run the harvest first", str(missing[0]))
        found = [
            *(find_in_history(clone, settings["repository"], old, new) if clone.exists() else ()),
            *find_in_wheels(archives[0], archives[1], settings["paths"]),
        ]
        if found := [candidate for candidate in found if not is_covered(candidate, name, old, new, rules)]:
            yield f"\n## {name} {new}\n"
            # Code spans keep upstream's text from mentioning people or linking issues in our pull request.
            yield from (f"- `{where}`: `{text[:400].replace('`', '')}`" for where, text in found)


def main(argv: Sequence[str] | None = None) -> int:
    packages = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(prog="python -m matrix.harvest.candidates", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PACKAGE", help="default: all in candidates.toml")
    parser.add_argument(
        "--since",
        type=datetime.date.fromisoformat,
        default=datetime.date.today() - datetime.timedelta(days=14),
        help="the first release date, such as 2026-07-01 (default: 14 days ago)",
    )
    parser.add_argument("--offline", action="store_true", help="use the clones as they are")
    parser.add_argument("--matrix", type=Path, default=_MATRIX)
    parser.add_argument("--sources", type=Path, default=_MATRIX.parent / ".harvest/sources")
    parser.add_argument("--clones", type=Path, default=_MATRIX.parent / ".harvest/clones")
    args = parser.parse_args(argv)
    if unknown := sorted(set(args.names) - set(packages)):
        parser.error(f"candidates.toml does not list {', '.join(unknown)}")
    rules, _ = read_rules(list_rule_files([args.matrix / "rules"]), lambda name, specifier: None)
    print(f"# Possible fixes without a rule, in releases since {args.since}")
    try:
        for name in args.names or packages:
            for line in _render_package(name, packages[name], args, rules.values()):
                print(line)
    except EnvdoctorError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
