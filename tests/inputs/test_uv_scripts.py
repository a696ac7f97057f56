"""Scripts with a PEP 723 header, and `uv sync` of a package that is built with torch."""

from pathlib import Path

import pytest

from tests.inputs.test_guides import block
from tests.inputs.test_installs import _in_empty_folder  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

CODE = "from trl import SFTConfig, SFTTrainer\nSFTTrainer('m', args=SFTConfig(max_seq_length=8)).train()\n"
OLD, NEW = ("trl==0.19.1", "transformers==4.53.3"), ("trl==0.23.1", "transformers==4.56.2")


def script(pins, start=""):
    listed = "".join(f'#   "{each}",\n' for each in pins)
    return f"{start}# /// script\n# dependencies = [\n{listed}# ]\n# ///\n{CODE}"


def write_repository(command, own, general, start=""):
    readme = "## Install" + block("pip install -r requirements.txt") + "## Training" + block(command)
    write({"README.md": readme, "requirements.txt": "\n".join(general), "train.py": script(own, start)})


@pytest.mark.parametrize(
    ("command", "uses_header"),
    [
        ("uv run train.py", True),
        ("hf jobs uv run --flavor a100-large train.py", True),
        ("python train.py", False),
        ("uv run python train.py", False),
    ],
)
@pytest.mark.parametrize("is_header_right", [True, False])
def test_only_uv_run_installs_the_header(check, command, uses_header, is_header_right):  # noqa: F811
    write_repository(command, *((OLD, NEW) if is_header_right else (NEW, OLD)))
    assert ("error" in check(".").values()) == (uses_header != is_header_right)


def test_a_first_line_that_starts_uv(check):  # noqa: F811
    write_repository("./train.py", OLD, NEW, "#!/usr/bin/env -S uv run --script\n")
    assert "error" not in check(".").values()


def test_the_report_gives_the_line_of_the_header_and_the_hook_sees_it(envdoctor):
    write_repository("uv run train.py", ("trl==0.15.1", "vllm==0.7.3", "peft=0.1"), OLD)
    for arguments in (["."], ["--hook", "train.py"]):
        assert "train.py:5" in envdoctor("check", *arguments).out


def test_a_header_that_is_not_toml_is_reported_and_the_file_is_not_edited(envdoctor):
    write_repository("uv run train.py", ['trl" "peft'], OLD)
    before = Path("train.py").read_text()
    done = envdoctor("check", ".", "--fix")
    assert (done.status, "not valid TOML" in done.out, Path("train.py").read_text()) == (1, True, before)


@pytest.mark.parametrize(
    ("setting", "flags", "fails"),
    [
        ("", "", True),
        ('no-build-isolation-package = ["flash-attn"]', "", False),
        ("", "--no-install-package flash-attn", False),
    ],
)
def test_a_sync_of_a_lock_follows_the_build_settings(check, setting, flags, fails):  # noqa: F811
    pins = {"torch": "2.5.1", "flash-attn": "2.7.4.post1"}
    lock = "version = 1\n[[package]]\nname='app'\nversion='1'\nsource={virtual='.'}\n"
    lock += "dependencies=[{name='torch'}, {name='flash-attn'}]\n"
    lock += "".join(
        f"[[package]]\nname='{name}'\nversion='{version}'\nsource={{registry='index'}}\n"
        for name, version in pins.items()
    )
    project = f"[project]\nname='app'\ndependencies={list(pins)}\n[tool.uv]\n{setting}\n"
    write({"README.md": block(f"uv sync {flags}"), "pyproject.toml": project, "uv.lock": lock})
    assert ("build-without-torch" in check(".")) == fails
