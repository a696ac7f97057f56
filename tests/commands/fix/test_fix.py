"""`check --fix` and `--diff`, on the shipped matrix."""

import os
import subprocess
from pathlib import Path

import pytest

TARGET = ("--python-version=3.11", "--gpu=A100")
REST = "transformers==4.49.0 accelerate==1.4.0 datasets==3.3.2 pyarrow==19.0.1 setuptools==76.0.0".split()  # noqa: SIM905
WORDS, LINES, ITEMS = " ".join(REST), "\n".join(REST), ", ".join(f'"{pin}"' for pin in REST)
CONDA = "".join(f"    - {pin}\n" for pin in REST)
FILES = {
    "requirements.txt": f"# ours\r\ntrl==0.15.1\r\nvllm == 0.7.3  # rollouts\r\n{LINES}",
    "pyproject.toml": f"[project]\ndependencies = [\n  'trl==0.15.1', {ITEMS},\n  'vllm==0.7.3',  # keep\n]\n",
    "environment.yml": f"dependencies:\n  - pip:\n    - trl==0.15.1\n    - vllm==0.7.3 # keep\n{CONDA}",
    "Dockerfile": f'FROM python:3.11\nRUN pip install trl==0.15.1 \\\n  "vllm==0.7.3" {WORDS} && echo vllm\n',
    "vars.Dockerfile": f"FROM python:3.11\nARG V=0.7.3\nRUN pip install trl==0.15.1 vllm==${{V}} {WORDS}\n",
    "setup.py": f"setup(author='Zoë', install_requires=['trl==0.15.1', 'vllm==0.7.3', {ITEMS}])\r\n",
    "setup.sh": f"#!/bin/sh\nuv pip install trl==0.15.1 vllm==0.7.3 {WORDS}; true\n",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode())


@pytest.mark.parametrize("name", FILES)
def test_only_the_version_changes_and_a_second_run_changes_nothing(envdoctor, name):
    write({name: FILES[name]})
    assert envdoctor("check", name, *TARGET, "--fix").status == 0
    assert Path(name).read_bytes() == FILES[name].replace("0.7.3", "0.7.2").encode()
    assert "Changed" not in envdoctor("check", name, *TARGET, "--fix").out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "trl==0.15.1\nvllm==0.7.2"),
        (
            "pyproject.toml",
            '[project]\r\nname = "a"\r\ndependencies = [\r\n  "trl==0.15.1",\r\n  "vllm==0.7.2",\r\n]\r\n',
        ),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntrl = "0.15.1"\nvllm = { version = "0.7.3" }\n'),
        ("setup.py", "setup(install_requires=['trl==0.15.1', 'vllm==0.7.3'])"),
        (
            "setup.py",
            'NEEDS = [\r\n    "trl==0.15.1",  # ours\r\n    "vllm==0.7.2"\r\n]\r\nsetup(install_requires=NEEDS)',
        ),
        ("environment.yml", "dependencies:\n- pip:\n  - trl==0.15.1\n  - vllm==0.7.2\nname: a\n"),
        ("Dockerfile", "FROM python:3.11\nRUN pip install 'trl==0.15.1' vllm==0.7.2 'transformers>=4'\n"),
    ],
)
def test_a_package_that_is_too_new_gets_a_pin(envdoctor, name, text):
    write({name: text})
    report = envdoctor("check", name, *TARGET)
    assert (
        report.status == 1
        and report.out.count("--fix`") == 1
        and "  fix: " not in report.out.split("warning[")[0]
    )
    assert envdoctor("check", name, *TARGET, "--fix").status == 0
    fixed = Path(name).read_bytes()
    assert b"transformers" in fixed and fixed.count(b"\r") == fixed.count(b"\n") * ("\r" in text)
    envdoctor("check", name, *TARGET, "--fix")
    assert Path(name).read_bytes() == fixed


def test_the_diff_is_a_patch_that_gives_the_same_files_and_shows_no_secret(envdoctor):
    text = "--extra-index-url https://me:hunter2@example.org/simple\ntrl==0.15.1\nvllm==0.7.3\n" + LINES
    write({"requirements.txt": text})
    done = envdoctor("check", ".", *TARGET, "--diff")
    assert (done.status, Path("requirements.txt").read_text()) == (1, text) and "hunter2" not in done.out
    subprocess.run(["git", "apply", "--unidiff-zero"], input=done.out, text=True, check=True)
    assert Path("requirements.txt").read_text() == text.replace("0.7.3", "0.7.2")


def test_a_constraint_is_edited_where_it_stands_and_the_hook_fixes_too(envdoctor):
    write(
        {
            "requirements.txt": f"-c constraints.txt\ntrl==0.15.1\nvllm\n{LINES}",
            "constraints.txt": "vllm==0.7.3\n",
        }
    )
    assert envdoctor("check", "--hook", "constraints.txt", *TARGET, "--fix").status == 0
    assert Path("constraints.txt").read_text() == "vllm==0.7.2\n"


def test_no_file_changes_if_one_cannot_be_written(envdoctor, monkeypatch):
    files = {"a/requirements.txt": FILES["requirements.txt"], "b/Dockerfile": FILES["Dockerfile"]}
    write(files)
    monkeypatch.setattr(os, "access", lambda path, _: "Dockerfile" not in str(path))
    assert envdoctor("check", *files, *TARGET, "--fix").status == 2
    assert {name: Path(name).read_bytes().decode() for name in files} == files


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        (
            "setup.py",
            f"V = 'vllm==0.7.3'\nsetup(install_requires=['trl==0.15.1', V, {ITEMS}])",
            "by hand",
        ),
        (
            "requirements.txt",
            f"trl==0.15.1\nvllm==0.7.3 --hash=sha256:{'0' * 64}\n{LINES}",
            "envdoctor pin -r",
        ),
        ("freeze.txt", "trl==0.15.1\nvllm==0.7.3\n", "pip install vllm==0.7.2`"),
    ],
)
def test_code_hashes_and_environments_are_not_edited(envdoctor, name, text, advice):
    write({name: text})
    done = envdoctor("check", name, *TARGET, "--fix")
    assert (done.status, Path(name).read_text()) == (1, text) and advice in done.out


def test_a_lock_is_fixed_in_its_project(envdoctor):
    pins = [pin.split("==") for pin in ("trl==0.15.1", "vllm==0.7.3", "torch==2.5.1", *REST)]
    entry = '[[package]]\nname = "{}"\nversion = "{}"\nsource = {{ registry = "https://example.org" }}\n'
    needs = ", ".join(f'{{ name = "{name}" }}' for name, _ in pins)
    root = f'[[package]]\nname = "a"\nsource = {{ virtual = "." }}\ndependencies = [{needs}]\n'
    lock = "version = 1\n" + root + "".join(entry.format(*pin) for pin in pins)
    project = '[project]\nname = "a"\ndependencies = ["trl==0.15.1", "vllm>=0.7,<0.8"]\n'
    project += '[tool.envdoctor.ignore]\nmissing-dependency = "This lock is cut short."\n'
    write({"uv.lock": lock, "pyproject.toml": project})
    texts = set()
    for _ in range(2):
        assert "`uv lock`" in envdoctor("check", "uv.lock", *TARGET, "--fix").out
        texts.add(Path("pyproject.toml").read_text())
    assert len(texts) == 1 and '["trl==0.15.1", "vllm==0.7.2"' in texts.pop()
    assert Path("uv.lock").read_text() == lock


def test_a_pinned_version_moves_for_a_warning_only_when_warnings_fail(envdoctor):
    code = (
        "from trl import GRPOConfig, GRPOTrainer\nGRPOTrainer('gpt2', print, args=GRPOConfig('o')).train()\n"
    )
    write({"requirements.txt": f"trl==0.14.0\n{LINES}", "train.py": code})
    envdoctor("check", ".", *TARGET, "--fix")
    assert "trl==0.14.0\n" in Path("requirements.txt").read_text()
    envdoctor("check", ".", *TARGET, "--fix", "--fail-on=warning")
    assert "trl==0.16." in Path("requirements.txt").read_text()


def test_among_many_installs_only_errors_get_a_plan_unless_warnings_fail(envdoctor):
    write({f"{n}/requirements.txt": f"trl==0.15.0\nvllm==0.7.{n}\n{LINES}" for n in range(4)})

    def list_planned(*flags):
        plans = envdoctor("check", ".", *TARGET, "--format=json", *flags).json["plans"]
        return {move["path"][0] for plan in plans for move in plan["moves"]}

    assert (list_planned(), list_planned("--fail-on=warning")) == ({"3"}, {"0", "1", "2", "3"})


def test_with_no_code_a_fix_keeps_the_trainers(envdoctor):
    rule = 'title = "Bad"\neffect = "crash"\nevidence = "confirmed"\nwhen = ["trl>=0.14.0,<0.16.0"]\n'
    rule += 'cause = "Bad."\nfix = "Move."\nsources = ["https://example.org"]\n'
    rule += '[examples]\nerror = ["trl==0.14.0"]\nsilent = ["trl==0.16.0"]\n'
    write(
        {
            "requirements.txt": f"trl==0.14.0\n{LINES}",
            "ours/bad.toml": rule,
            "envdoctor.toml": 'rules = "ours"',
        }
    )
    assert envdoctor("check", ".", *TARGET, "--fix").status == 0
    assert "trl==0.16." in Path("requirements.txt").read_text()


def test_an_upgrade_goes_forward_and_lists_the_lines_that_break(envdoctor):
    code = "import transformers as t\nt.Trainer(args=t.TrainingArguments('o', evaluation_strategy='no')).train()\n"
    code += "from trl import GRPOConfig, GRPOTrainer\nGRPOConfig('o', use_vllm=True)\n"
    write({"requirements.txt": f"trl==0.15.1\nvllm==0.7.2\n{LINES}", "train.py": code})
    done = envdoctor("pin", "-r", "requirements.txt", "vllm==0.19.1", "--offline", *TARGET)
    assert "\ntrl==1." in done.out and "change train.py:2" in done.err
    assert "# trl 1." in done.err


def test_pin_takes_a_folder_and_writes_only_lines_that_pip_accepts(envdoctor):
    write({"Dockerfile": "FROM vllm/vllm-openai:v0.10.0\nRUN pip install trl deepspeed\n"})
    done = envdoctor("pin", ".", "--offline", *TARGET)
    assert "vllm==0.10.0" in done.out and "the base image" in done.err
    assert all("==" in line for line in done.out.splitlines() if not line.startswith(("#", "--find-links ")))


def test_a_withdrawn_pin_moves_to_its_neighbour(envdoctor):
    write({"requirements.txt": "torch==2.8.0\ntransformers==4.56.1\nav==14.3.0\n"})
    assert envdoctor("check", ".", *TARGET, "--fix").status == 0
    assert "\nav==14.2.0\n" in Path("requirements.txt").read_text()


def test_pin_avoids_a_hollow_package_or_says_that_it_needs_one(envdoctor):
    write({"requirements.txt": "vllm==0.6.3\n"})
    assert "vllm==0.6.3\n" not in envdoctor("pin", "-r", "requirements.txt", "--offline", *TARGET).out
    assert "pyairports 0.0.1" in envdoctor("pin", "vllm==0.6.3", "--offline", *TARGET).err


def test_a_hollow_package_that_a_range_forces_changes_nothing_on_a_second_run(envdoctor):
    write({"requirements.txt": "vllm>=0.6.2,<=0.6.3\n"})
    command = ("pin", "-r", "requirements.txt", "-o", "requirements.txt", "--offline", *TARGET)
    envdoctor(*command)
    first = Path("requirements.txt").read_text()
    assert {"vllm==0.6.3", "pyairports==0.0.1"} <= set(first.splitlines())
    assert "pyairports 0.0.1" in envdoctor(*command).err
    assert Path("requirements.txt").read_text() == first


def test_a_hollow_package_is_no_reason_to_go_back(envdoctor):
    write({"requirements.txt": "-c constraints.txt\nvllm==0.6.3\n", "constraints.txt": "vllm<0.6.4\n"})
    out = envdoctor("pin", "-r", "requirements.txt", "--offline", *TARGET).out
    assert "vllm==0.6.3" in out


def test_a_library_of_another_build_of_torch_is_left_to_the_installer(envdoctor):
    done = envdoctor("pin", "torch==2.6.0+cu126", "nvidia-cublas-cu12", "--offline", *TARGET)
    assert ("nvidia-cublas-cu12" in done.out.splitlines(), "declared-conflict" in done.err) == (True, False)


def test_only_a_package_that_pin_added_is_called_added(envdoctor):
    write({"requirements.txt": "torch==2.5.1\nvllm==0.7.2\n", "own.txt": "vllm==0.7.2\nsetuptools\n"})
    first = envdoctor("pin", "-r", "requirements.txt", "--offline", *TARGET).out
    write({"requirements.txt": first})
    assert "# added: " in first
    assert envdoctor("pin", "-r", "requirements.txt", "--offline", *TARGET).out == first
    done = envdoctor("pin", "-r", "own.txt", "--offline", *TARGET)
    assert ("setuptools==" in done.out, "added" in done.out + done.err) == (True, False)


def test_a_package_that_must_move_does_not_stop_where_grpo_still_fails(envdoctor):
    write({"freeze.txt": "trl==0.15.1\nvllm==0.7.2\ntorch==2.5.1\ntransformers==5.27.1\n"})
    (plan,) = envdoctor("check", "freeze.txt", *TARGET, "--format=json").json["plans"]
    assert [move["new"] < "==4.52" for move in plan["moves"] if move["name"] == "transformers"] == [True]


@pytest.mark.parametrize(
    ("line", "fixed"), [("openai", "openai<1"), ("openai==1.3.0", "openai<1"), ("openai==0.28.1",) * 2]
)
def test_a_helper_package_gets_the_range_that_has_the_imported_name(envdoctor, line, fixed):
    write({"requirements.txt": f"{line}\n{LINES}\n", "train.py": "from openai.error import Timeout\n"})
    assert envdoctor("check", ".", *TARGET, "--fix").status == 0
    assert Path("requirements.txt").read_text().split()[0] == fixed


def test_a_new_pin_in_setup_py_goes_to_the_list_that_is_installed(envdoctor):
    table = (
        """_deps = ["trl==0.15.1", "vllm==0.7.3"]\ndeps = {each.split("==")[0]: each for each in _deps}\n"""
    )
    write({"setup.py": table + 'setup(install_requires=[\n    deps["trl"],  # ours\n    deps["vllm"],\n])\n'})
    assert envdoctor("check", "setup.py", *TARGET, "--fix").status == 0
    text = Path("setup.py").read_text()
    assert text.startswith(table.replace("0.7.3", "0.7.2"))
    assert '\n    "transformers==4.' in text


def test_a_new_pin_does_not_join_a_command_that_asks_only_pytorch_s_index(envdoctor):
    torch = "pip install torch==2.2.0 --index-url https://download.pytorch.org/whl/cu121"
    files = {
        "README.md": f"# Install\n```\n{torch}\npip install -r requirements.txt\npython train.py\n```\n",
        "requirements.txt": "tqdm\n",
        "train.py": "import torch, einops\n",
    }
    write(files)
    assert envdoctor("check", ".", *TARGET, "--fix").status == 0
    assert Path("README.md").read_text() == files["README.md"]
    assert "einops" in Path("requirements.txt").read_text().split()
