"""A repeated `pin --offline` prints its last answer, and only while that is still the answer."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from envdoctor.cli import replay
from tests.knowledge.test_rule_files import GOOD
from tests.probes.test_gpus import H100, V100, build

ROOT = Path(__file__).parents[2]
PIN = ("pin", "--offline", "-r", "requirements.in")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="answers are replayed on Linux")


@pytest.fixture
def project(envdoctor, monkeypatch, tmp_path):
    Path("requirements.in").write_text("trl==0.20.0  # see https://example.org/why\n")
    venv.create("base", symlinks=True)
    monkeypatch.setenv("PATH", str(tmp_path / "base/bin"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("envdoctor.probes.nvml._DRIVER_SIGNS", ())
    monkeypatch.setattr("envdoctor.pinning.grounds._DRIVER_FOLDER", "kernel-driver")


def is_replayed(*arguments):
    return replay.replay([*arguments])


def test_the_second_answer_is_the_first_and_loads_almost_nothing(project):
    script = (
        "import sys; before = set(sys.modules); from envdoctor.cli.main import main; main();"
        "open('loaded', 'w').write(' '.join(set(sys.modules) - before))"
    )
    command = [sys.executable, "-c", script, "pin", "--offline", "trl==0.24.0", "vllm==0.11.0", "--gpu=V100"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "trl==0.24.0" in first.stdout and "warning[" in first.stderr
    assert (second.stdout, second.stderr) == (first.stdout, first.stderr)
    assert {"re", "typing", "argparse", "envdoctor.api"}.isdisjoint(Path("loaded").read_text().split())


def test_a_replaying_process_writes_all_of_its_answer(project):
    command = [
        sys.executable,
        "-m",
        "envdoctor",
        "pin",
        "--offline",
        "trl==0.24.0",
        "vllm==0.11.0",
        "--gpu=V100",
    ]
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    first, second = (subprocess.run(command, capture_output=True, env=buffered, check=True) for _ in range(2))
    assert first.stdout and first.stderr
    assert (second.stdout, second.stderr) == (first.stdout, first.stderr)


def rewritten_within_a_tick(monkeypatch):
    before = os.stat("requirements.in")
    Path("requirements.in").write_text(Path("requirements.in").read_text().replace("20", "21"))
    fstat = os.fstat
    monkeypatch.setattr(os, "fstat", lambda fd: before if os.path.samestat(fstat(fd), before) else fstat(fd))


@pytest.mark.parametrize(
    "change",
    [
        lambda _: Path("requirements.in").write_text("trl\n"),
        rewritten_within_a_tick,
        lambda _: Path("envdoctor.toml").write_text("gpu = 'V100'"),
        lambda _: Path("pyproject.toml").write_text("tool.envdoctor.gpu = 'V100'"),
        lambda _: Path(".git").rmdir(),
        lambda _: venv.create(".venv", symlinks=True),
        lambda _: Path("base/pyvenv.cfg").write_text("home = /elsewhere"),
        lambda _: Path("base/bin/python").unlink(),
        lambda monkeypatch: monkeypatch.setenv("VIRTUAL_ENV", "other"),
        lambda monkeypatch: monkeypatch.chdir("base"),
        lambda monkeypatch: monkeypatch.setattr(replay, "glibc_version", lambda: "2.17"),
    ],
)
def test_a_change_is_never_answered_from_before(envdoctor, project, monkeypatch, change):
    assert envdoctor(*PIN).status == 0
    assert is_replayed(*PIN)
    change(monkeypatch)
    assert not is_replayed(*PIN)


def test_a_new_rule_takes_effect_at_once(envdoctor, project):
    Path("faults").mkdir()
    Path("envdoctor.toml").write_text("rules = 'faults'")
    assert envdoctor(*PIN).status == 0
    Path("faults/ours.toml").write_text(GOOD)
    assert envdoctor(*PIN).status == 1


@pytest.fixture
def driver(project, monkeypatch, tmp_path):
    """Installs the stand-in NVML, with these cards."""
    (folder := tmp_path / "libraries").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))

    def install(cards):
        with monkeypatch.context() as compiling:
            compiling.setenv("PATH", os.defpath)
            build(folder)
        monkeypatch.setenv("STAND_IN_CARDS", cards)

    return install


def test_a_driver_that_does_not_list_its_cards_in_proc_is_asked_every_time(envdoctor, driver, monkeypatch):
    assert "No GPU was found" in envdoctor(*PIN).out
    driver(V100)
    assert "V100" in envdoctor(*PIN).out.splitlines()[1]
    monkeypatch.setenv("STAND_IN_CARDS", H100)
    assert "H100" in envdoctor(*PIN).out.splitlines()[1]


def test_other_cards_get_another_answer(envdoctor, driver, monkeypatch):
    Path("kernel-driver").mkdir()
    driver("")
    assert "No GPU was found" in envdoctor(*PIN).out
    monkeypatch.setenv("STAND_IN_CARDS", f"{V100};{H100}")
    assert "V100" in envdoctor(*PIN).out.splitlines()[1]
    assert is_replayed(*PIN)
    Path("kernel-driver/mig-instance").touch()
    assert not is_replayed(*PIN)
    envdoctor(*PIN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert not is_replayed(*PIN)


def test_a_fabric_that_is_down_is_no_reason_to_refuse(envdoctor, driver):
    driver(f"{H100}sf;{H100}sf")
    assert envdoctor(*PIN).status == 0


def test_a_wrapper_may_choose_another_python_so_it_is_asked(envdoctor, project):
    Path("shim").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    Path("shim").chmod(0o755)
    assert envdoctor(*PIN, "--python=./shim").status == 0
    assert not is_replayed(*PIN, "--python=./shim")


@pytest.mark.parametrize(
    "line", ["-r more.in", "-c more.in", "./ours", "x @ https://me:hunter2@example.org/x.zip"]
)
def test_a_file_that_leads_elsewhere_is_read_every_time(envdoctor, project, line):
    Path("more.in").write_text("peft\n")
    Path("requirements.in").write_text(f"trl\n{line}\n")
    assert envdoctor(*PIN).status == 0
    assert not is_replayed(*PIN)


def test_an_output_file_is_written_every_time(envdoctor, project):
    for _ in range(2):
        assert envdoctor(*PIN, "-o", "out.txt")[:2] == (0, "")
        Path("out.txt").unlink()


def test_appending_to_the_input_is_still_refused(project):
    command = [sys.executable, "-m", "envdoctor", *PIN, "--gpu=H100"]
    subprocess.run(command, check=True, capture_output=True)
    with open("requirements.in", "a") as appended:
        assert subprocess.run(command, stdout=appended, stderr=subprocess.PIPE).returncode == 2


SPY = """
import json, os, sys
from envdoctor.cli import pin
from envdoctor.cli.main import main
from envdoctor.probes import nvml
from envdoctor.pinning import grounds
nvml._DRIVER_SIGNS, grounds._DRIVER_FOLDER = (), "kernel-driver"
paths, variables, grounds = set(), set(), []
stat, lookup = os.stat, type(os.environ).__getitem__
os.stat = lambda path, **options: paths.add(path) or stat(path, **options)
type(os.environ).__getitem__ = lambda self, name: variables.add(name) or lookup(self, name)
sys.addaudithook(lambda event, args: event in ("open", "os.listdir", "os.scandir") and paths.add(args[0]))
pin.record = lambda arguments, found, out, err: grounds.extend(found.files)
main()
print(json.dumps([[str(path) for path in paths if not isinstance(path, int)], [*variables], grounds]))
"""


def test_nothing_is_read_that_a_replay_does_not_check(envdoctor, project, tmp_path):
    envdoctor(*PIN, "--upgrade")  # asks the Python, which inherits every variable
    command = [sys.executable, "-c", SPY, *PIN]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    paths, variables, grounds = json.loads(printed.splitlines()[-1])
    # The folders that a Python imports from, and the variables that set them, do not change its version.
    searched = ("base/lib", site.getusersitepackages())
    ours = (ROOT, sys.prefix, sys.base_prefix, os.environ["ENVDOCTOR_CACHE_DIR"], *searched)
    read = {os.path.abspath(path) for path in paths if not os.path.isdir(path)}
    unchecked = read - set(map(os.path.abspath, grounds))
    assert [
        path
        for path in unchecked - {str(tmp_path / "kernel-driver")}
        if not path.startswith(tuple(map(os.path.abspath, ours)))
    ] == []
    harmless = (
        "PYTHON",
        "APPDATA",
        "LANG",
        "LC_",
        "TERM",
        "NO_COLOR",
        "ENVDOCTOR_CACHE_DIR",
        "XDG_CACHE_HOME",
    )
    assert [name for name in variables if not name.startswith((*replay.VARIABLES, *harmless))] == []
