"""Fixes for pins that conflict, and for packages that an earlier step left behind."""

from pathlib import Path

import pytest

from envdoctor.model.facts import Location
from envdoctor.model.findings import Move
from envdoctor.report.plans import format_moves


def test_a_faulty_package_that_only_an_earlier_step_needed_gets_a_pin(envdoctor):
    """The first step brings kernels with transformers 5, and the second leaves it installed."""
    Path("setup.sh").write_text("pip install transformers==5.27.1\npip install transformers==4.52.3\n")
    assert "kernels-with-old-hub" in envdoctor("check", "setup.sh", "--python-version=3.11").out
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    last_step = Path("setup.sh").read_text().splitlines()[1]
    assert "transformers==4.52.3" in last_step and "kernels==" in last_step


@pytest.mark.parametrize(
    ("before", "after"),
    [
        # The helper moves, because its own range refuses the torch that the user chose.
        ("torch==2.4.0 autoawq==0.2.6", "torch==2.4.0 autoawq==0.2.7.post1"),
        # mpmath must suit the sympy that torch needs, and not the sympy that is replaced.
        ("torch==2.5.1 sympy==1.12 mpmath==0.0.0", "torch==2.5.1 sympy==1.13.1 mpmath==1.1.0"),
        # No later tensorflow accepts this numpy, and an earlier one would be years older.
        ("numpy==1.23.5 tensorflow==2.18.0 torch==2.5.1", "numpy==1.26.0 tensorflow==2.18.0 torch==2.5.1"),
        # The first conflict hides the second, which is about a package whose releases are not known.
        (
            "torch==2.5.1 sympy==1.12 tensorboard==2.18.0 grpcio==1.30.2",
            "torch==2.5.1 sympy==1.13.1 tensorboard==2.18.0 grpcio>=1.48.2",
        ),
    ],
)
def test_a_conflict_with_a_package_outside_the_matrix_is_fixed(envdoctor, before, after):
    Path("requirements.txt").write_text(before.replace(" ", "\n"))
    assert envdoctor("check", "requirements.txt", "--python-version=3.11", "--fix").status == 0
    assert Path("requirements.txt").read_text().split()[: len(after.split())] == after.split()


def test_a_package_that_one_outside_the_matrix_brings_gets_a_pin(envdoctor):
    Path("requirements.txt").write_text("torch==2.4.0\nautoawq==0.2.7.post1\n")
    assert envdoctor("check", "requirements.txt", "--python-version=3.11").status == 1
    assert envdoctor("check", "requirements.txt", "--python-version=3.11", "--fix").status == 0
    assert (
        Path("requirements.txt").read_text().startswith("torch==2.4.0\nautoawq==0.2.7.post1\ntransformers==")
    )


def test_torch_stays_with_a_wheel_that_was_built_for_it(envdoctor):
    wheel = "flash_attn-2.7.4.post1+cu12torch2.5cxx11abiFALSE-cp311-cp311-linux_x86_64.whl"
    Path("setup.sh").write_text(f"pip install torch==2.5.1 transformers==5.27.1 {wheel}\n")
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    assert "torch==2.5.1 " in Path("setup.sh").read_text()


def test_ranges_that_a_later_step_breaks_do_not_move_a_pin(envdoctor):
    """sglang and vllm disagree about their helpers, but the only error is a torchao that is too new."""
    steps = 'pip install "sglang[all]==0.4.6.post1"\npip install vllm==0.8.5.post1 torch==2.6.0\n'
    Path("setup.sh").write_text(steps)
    assert envdoctor("check", "setup.sh", "--python-version=3.10", "--fix").status == 0
    words = Path("setup.sh").read_text().split()
    assert set(steps.split()) < set(words) and "torchao==0.16.0" in words


def test_a_pin_that_a_later_step_would_replace_is_written_there_with_what_it_needs(envdoctor):
    Path("setup.sh").write_text(
        "pip install torch==2.1.2 numpy==1.26.3\npip install transformers==4.36.2 datasets pandas\n"
    )
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    last_step = Path("setup.sh").read_text().splitlines()[1]
    assert "numpy==1.26.3" in last_step and "pyarrow==" in last_step


def test_torch_stays_with_the_companions_from_the_chosen_index(envdoctor):
    """The newest accelerate replaces the torch of the cu121 index, which has no torchvision for a newer one."""
    first = "pip install torch torchvision --index-url https://download.pytorch.org/whl/cu121"
    Path("setup.sh").write_text(f"{first}\npip install transformers accelerate\n")
    assert "built-for-other-torch" in envdoctor("check", "setup.sh", "--python-version=3.11").out
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    assert "torch==2.5.1" in Path("setup.sh").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("sklearn==0.24  # metrics", "scikit-learn  # metrics"),
        ("cv2", "opencv-python-headless"),
        ("hydra", "hydra-core"),
        ("os", "# os"),
        ("backports.zoneinfo==0.2.1", "# backports.zoneinfo==0.2.1"),
        ("google-colab", "# google-colab"),
        ("brotli @ file:///croot/brotli-split_1736182456865/work", "brotli"),
        ("torch==2.6.0+cu124\ntorchvision==0.21.0+cu124", "torch==2.6.0\ntorchvision==0.21.0"),
        ("numpy==1.24.0", "numpy==1.26.0"),
    ],
)
def test_a_line_that_no_installer_accepts_is_corrected(envdoctor, before, after):
    Path("requirements.txt").write_text(f"{before}\ntransformers==4.49.0\n")
    Path("setup.sh").write_text("pip install -r requirements.txt\n")
    assert envdoctor("check", "setup.sh", "--python-version=3.12", "--fix").status == 0
    assert Path("requirements.txt").read_text() == f"{after}\ntransformers==4.49.0\n"


@pytest.mark.parametrize(
    "line", ["torch==2.6.0+cu118", "detectron2", "tokenizers==0.10.3\ntransformers==4.12.5"]
)
def test_a_line_stays_if_the_job_may_need_what_it_names(envdoctor, line):
    Path("requirements.txt").write_text(f"{line}\n")
    Path("setup.sh").write_text("pip install -r requirements.txt\n")
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 1
    assert Path("requirements.txt").read_text() == f"{line}\n"


def test_a_companion_does_not_go_back_by_years(envdoctor):
    Path("requirements.txt").write_text("torch==2.1.0\ntorchaudio==0.12.1\n")
    envdoctor("check", "requirements.txt", "--python-version=3.11", "--fix")
    assert "torchaudio==2.1.0\n" in Path("requirements.txt").read_text()


def test_a_missing_helper_is_added_before_any_version_moves(envdoctor):
    pins = "torch==2.4.1\ntransformers==4.40.0\ntrl==0.8.6\naccelerate==0.29.3\n"
    Path("requirements.txt").write_text(pins)
    Path("README.md").write_text(
        "```sh\npython -m venv v\npip install -r requirements.txt\npython train.py\n```\n"
    )
    Path("train.py").write_text("from trl import SFTTrainer\nSFTTrainer(model).train()\n")
    assert "trl-needs-rich" in envdoctor("check", ".", "--python-version=3.10").out
    assert envdoctor("check", ".", "--python-version=3.10", "--fix").status == 0
    assert Path("requirements.txt").read_text().split() == [*pins.split(), "rich"]


def test_a_package_that_is_added_loses_no_feature(envdoctor):
    Path("requirements.txt").write_text("torch\ntransformers\n")
    Path("README.md").write_text("```sh\npip install -r requirements.txt\npython train.py\n```\n")
    Path("train.py").write_text(
        "from trl import PPOTrainer\nPPOTrainer(config, model, optimizer=o).train()\n"
    )
    report = envdoctor("check", ".").out
    assert "add ==0." in report and "lost-feature" not in report


def test_an_entry_for_several_faults_has_no_advice_that_fixes_only_one(envdoctor):
    Path("requirements.txt").write_text("torch\naccelerate\ntransformers\n")
    Path("train.py").write_text(
        "import transformers as t\na = t.TrainingArguments(warmup_ratio=0.1)\nt.Trainer(args=a, tokenizer=x).train()\n"
    )
    report = envdoctor("check", ".").out
    assert "too new for this stack (2 faults" in report and "<=5.14.1" not in report


def test_two_changes_of_one_package_name_their_lines():
    moves = [Move("torchao", f"==0.{n}.0", location=Location("setup.sh", n), after="trl") for n in (17, 18)]
    assert [row.split()[-1] for row in format_moves(moves)] == ["setup.sh:17", "setup.sh:18"]


@pytest.mark.parametrize(
    ("steps", "is_edited"),
    [("- trl==0.15.1\n- vllm 0.7.3", False), ("```sh\npip install trl==0.15.1 \\\n  vllm==0.7.3\n```", True)],
)
def test_only_the_commands_of_a_readme_are_edited(envdoctor, steps, is_edited):
    Path("README.md").write_text(text := f"## Requirements\n{steps}\n")
    assert envdoctor("check", ".", "--fix").status == (0 if is_edited else 1)
    assert (Path("README.md").read_text() != text) == is_edited
