import subprocess
from zipfile import ZipFile

import pytest

from envdoctor.knowledge.release_files import Release, write_releases
from matrix.harvest import candidates
from matrix.harvest.markers import verify_markers

REPOSITORY = "https://github.com/huggingface/trl"
RULE = """
title = "It hangs"
effect = "hang"
evidence = "confirmed"
when = ["RANGE"]
cause = "A barrier is skipped."
fix = "Use another release."
sources = ["SOURCE"]

[[markers]]
range = "RANGE"
files = ["trl/a.py"]
within = "step"
has = ["skip()"]

[examples]
error = ["trl==2"]
silent = ["trl==1"]
"""
GOOD, BAD, MOVED = "def step():\n    pass\n", "def step():\n    skip()\n", "def run():\n    skip()\n"


def make_matrix(folder, codes, version_range, source="https://example.org"):
    for path in ("releases", "rules/trl", "sources/trl"):
        (folder / path).mkdir(parents=True, exist_ok=True)
    write_releases(
        folder / "releases", "trl", [Release(str(n), f"2026-01-0{n}") for n in range(1, len(codes) + 1)]
    )
    for version, code in enumerate(codes, 1):
        with ZipFile(folder / f"sources/trl/{version}.zip", "w") as archive:
            archive.writestr("trl/a.py", code)
    rule = folder / "rules/trl/hang.toml"
    rule.write_text(RULE.replace("RANGE", version_range).replace("SOURCE", source))
    return rule


@pytest.mark.parametrize(
    ("codes", "version_range", "problem"),
    [
        ([GOOD, BAD, BAD, GOOD], "trl>=2,<4", None),
        ([GOOD, BAD, BAD, GOOD], "trl>=3,<4", "is true in 2"),
        ([GOOD, BAD, BAD, GOOD], "trl>=2,<5", "is false in 4"),
        ([GOOD, BAD, GOOD, BAD], "trl>=2", "is false in 3"),
        ([GOOD, BAD, BAD, MOVED], "trl>=2", "finds no such file or definition in 4"),
        ([GOOD, GOOD], "trl>=1", "is false in 1, 2"),
    ],
)
def test_a_range_must_agree_with_its_marker(tmp_path, codes, version_range, problem):
    rule = make_matrix(tmp_path, codes, version_range)
    problems = verify_markers(tmp_path, tmp_path / "sources", close_ranges=True)
    assert problems == ([f"{rule}: the marker of {version_range} {problem}"] if problem else [])


def test_an_open_range_ends_at_the_release_that_drops_the_code(tmp_path):
    rule = make_matrix(tmp_path, [GOOD, BAD, GOOD, GOOD], "trl>=2")
    assert verify_markers(tmp_path, tmp_path / "sources") != []
    assert verify_markers(tmp_path, tmp_path / "sources", close_ranges=True) == []
    assert rule.read_text().count('"trl>=2,<3"') == 2
    assert verify_markers(tmp_path, tmp_path / "sources") == []


def test_missing_sources_do_not_pass_as_verified(tmp_path):
    make_matrix(tmp_path, [GOOD, BAD], "trl>=2")
    assert "has no sources" in verify_markers(tmp_path, tmp_path / "elsewhere")[0]


def test_candidates_are_the_likely_fixes_that_no_rule_covers(tmp_path, capsys):
    clone = tmp_path / "clones/trl"
    clone.mkdir(parents=True)

    def git(*arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", "-C", clone, *identity, *arguments], text=True).strip()

    def commit(subject, text):
        (clone / "file.py").write_text(text)
        git("add", ".")
        git("commit", "-qm", subject)
        return git("rev-parse", "HEAD")

    git("init", "-q")
    commit("Start", '__version__ = "1.0"\n')
    bump = commit("Release", '__version__ = "1.1.dev0"\n')
    git("tag", "v1")
    for subject in (
        "Avoid an OOM in the backward pass (#4)",
        "Fix the use of ref_log_prob_size (#5)",
        "Avoid a mismatch of the rollout weights (#6)",
        "Fix a hang in eval (#7)",
        "Fix loss scaling (#8)",
        "Fix a wrong link in the docs",
        "Add a flag",
    ):
        commit(subject, subject)
    git("tag", "v2")
    codes = [
        f"# Old: this can hang.\n{BAD}",
        f"# Old: this can hang.\n{BAD}# Without this, the\n# loss is NaN.\n",
    ]
    make_matrix(tmp_path, codes, "trl>=1", f'{REPOSITORY}/pull/8", "{REPOSITORY}/commit/{bump}')
    folders = ["--matrix", tmp_path, "--sources", tmp_path / "sources", "--clones", tmp_path / "clones"]
    assert candidates.main(["trl", "--offline", "--since", "2026-01-01", *map(str, folders)]) == 0
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("- ")]
    assert len(listed) == 6
    assert "only changes the version number" in listed[0]
    assert listed[1].endswith("`Fix a hang in eval (#7)`")
    assert "(#6)" in listed[2]
    assert "(#5)" in listed[3]
    assert "(#4)" in listed[4]
    assert listed[5] == "- `trl/a.py`: `Without this, the loss is NaN.`"
