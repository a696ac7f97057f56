"""The product as users get it: built, installed outside the checkout, and run by the README's own commands."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
ENVIRON = {
    **{
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GIT_", "VIRTUAL_ENV", "PYTHONPATH"))
    },
    **{
        f"GIT_{role}_{field}": "test@example.org"
        for role in ("AUTHOR", "COMMITTER")
        for field in ("NAME", "EMAIL")
    },
}
pytestmark = pytest.mark.xdist_group("installed")


def run(*command, cwd, check=True, **variables):
    done = subprocess.run(command, cwd=cwd, env={**ENVIRON, **variables}, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("bash", "-c", "git init -q && git add -A && git commit -qm all", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(find_uv_bin(), "build", "--wheel", f"--python={sys.executable}", f"--out-dir={folder}", cwd=clone)
    return next(folder.glob("*.whl"))


def test_the_installed_package_is_under_15_mb(wheel):
    with zipfile.ZipFile(wheel) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    assert "envdoctor/knowledge/compiled/sections.bin" in sizes
    bytecode = 2.1 * sum(size for name, size in sizes.items() if name.endswith(".py"))
    assert sum(sizes.values()) + bytecode < 15_000_000


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_s_examples_run_from_an_install(source, wheel, clone, tmp_path):
    run(find_uv_bin(), "venv", f"--python={sys.executable}", "tool", cwd=tmp_path)
    package = wheel if source == "wheel" else f"git+{clone.as_uri()}"
    run(find_uv_bin(), "pip", "install", "--python=tool", package, cwd=tmp_path)
    path = f"{tmp_path}/tool/bin{os.pathsep}{os.environ['PATH']}"
    examples = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", README, re.MULTILINE)
    assert len(examples) >= 2
    for command, shown in examples:
        done = run("bash", "-c", command, cwd=tmp_path, check=False, PATH=path)
        # A line of dots stands for what the README leaves out.
        pattern = ".*".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, done.stdout + done.stderr, re.DOTALL), done.stdout + done.stderr


def test_another_build_of_the_same_version_drops_the_cached_answers(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(tmp_path / wheel.name, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"Pinned by", b"Chosen by"))
    run(find_uv_bin(), "venv", f"--python={sys.executable}", "tool", cwd=tmp_path)
    for package, words in ((wheel, "# Pinned by"), (tmp_path / wheel.name, "# Chosen by")):
        run(find_uv_bin(), "pip", "install", "--python=tool", package, cwd=tmp_path)
        command = ("tool/bin/envdoctor", "pin", "trl", "--offline", "--gpu=H100", "--python-version=3.11")
        assert run(*command, cwd=tmp_path).stdout.startswith(words)


def test_the_readme_s_first_command_sets_up_and_checks(clone, tmp_path):
    command = re.search(r"^python3 -m venv .*envdoctor check.*", README, re.MULTILINE)[0]
    assert "checked " in run("bash", "-c", command, cwd=clone, HOME=str(tmp_path)).stdout


def test_ci_runs_the_readme_s_test_command():
    assert re.search(r"^python3 -m venv .*nox$", README, re.MULTILINE)[0] in (ROOT / ".ci/run").read_text()


def test_pre_commit_blocks_a_known_hang_until_its_fix_is_followed(clone, tmp_path):
    revision = run("git", "rev-parse", "HEAD", cwd=clone).stdout.strip()
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / ".pre-commit-config.yaml").write_text(
        f"repos:\n- repo: {clone}\n  rev: {revision}\n  hooks:\n  - id: envdoctor\n"
    )
    run("git", "init", "-q", cwd=repo)
    run(sys.executable, "-m", "pre_commit", "install", cwd=repo, PRE_COMMIT_HOME=str(tmp_path / "home"))

    def commit():
        command = "git add -A && git commit -m pins"
        return run("bash", "-c", command, cwd=repo, check=False, PRE_COMMIT_HOME=str(tmp_path / "home"))

    (repo / "requirements.txt").write_text("trl==0.15.1\nvllm==0.7.3\n")
    blocked = commit()
    assert (blocked.returncode, "error[trl-inprocess-vllm-073]" in blocked.stderr) == (1, True), (
        blocked.stderr
    )
    fix = re.search(r"run `envdoctor (check .*--fix)`", blocked.stderr)[1]
    run(sys.executable, "-m", "envdoctor", *fix.split(), cwd=repo)
    passed = commit()
    assert passed.returncode == 0, passed.stderr


def test_the_action_s_script_checks_and_writes_its_reports(wheel, tmp_path):
    import yaml

    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][0]
    run(find_uv_bin(), "venv", f"--python={sys.executable}", "envdoctor", cwd=tmp_path)
    run(find_uv_bin(), "pip", "install", "--python=envdoctor", wheel, cwd=tmp_path)
    (tmp_path / "my requirements.txt").write_text("torch==2.11.0\n")
    inputs = dict.fromkeys(step["env"], "") | {
        "PATHS": "my requirements.txt\n",
        "GPU": "Tesla V100",
        "SARIF": "out.sarif",
    }
    runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": "summary.md"}
    done = run("bash", "-eo", "pipefail", "-c", step["run"], cwd=tmp_path, check=False, **inputs, **runner)
    assert done.returncode == 1, done.stderr
    assert all("no-kernel-image" in (tmp_path / name).read_text() for name in ("summary.md", "out.sarif"))
