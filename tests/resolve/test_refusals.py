"""Installs that stop before any conflict. The build failures were seen with uv on the stated Python."""

import pytest

from envdoctor.inputs.stacks import read_stacks
from envdoctor.knowledge.loader import load_matrix
from envdoctor.resolve.predict import predict_install
from envdoctor.target import apply_target, parse_target

PYTORCH = "https://download.pytorch.org/whl"
FROZEN = "file:///home/conda/feedstock_root/build_artifacts/{}_1733203243479/work"


@pytest.fixture
def refusals(tmp_path):
    def run(text, name="install.sh", python=None):
        (tmp_path / name).write_text(text + "\n")
        facts = apply_target(read_stacks([str(tmp_path / name)])[0], parse_target(python_version=python))
        return [
            one
            for one in predict_install(facts, load_matrix()).observations
            if one.rule_id == "unsatisfiable"
        ]

    return run


@pytest.mark.parametrize(
    ("words", "python", "fix"),
    [
        ("json", None, "Remove it."),
        ("pywin32==306", None, "Remove it, or add a marker"),
        ("PIL", None, "Ask for pillow instead."),
        ("sklearn", None, "Ask for scikit-learn instead."),
        ("flashinfer", None, "Ask for flashinfer-python instead."),
        ("python-apt==2.4.0+ubuntu3", None, "Remove it: "),
        ("conda==23.7.4", None, "Remove it, or install it with conda."),
        ("distro-info===0.23ubuntu1", None, "Pin a published release"),
        ("vllm==0.20.0+cu129", None, "Pin a published release"),
        ("torch==1.13.1+cu116", None, f"Add --extra-index-url {PYTORCH}/cu116"),
        (
            f"torch==2.5.1+cu118 --extra-index-url {PYTORCH}/cu121",
            None,
            f"Add --extra-index-url {PYTORCH}/cu118",
        ),
        ("einops==0.6.1 einops==0.8.0", None, "Remove one of the lines."),
        ("numpy==1.24.4", "3.12", "Use Python 3.11, or numpy 1.26.0 or later."),
        ("transformers==4.31.0", "3.12", "Use Python 3.11, or a later release of the package"),
    ],
)
def test_a_refused_line_gets_an_error_and_its_fix(refusals, words, python, fix):
    (found,) = refusals(f"pip install accelerate {words}", python=python)
    assert found.max_severity == "error"
    assert found.fix.startswith(fix)


@pytest.mark.parametrize(
    ("script", "python"),
    [
        ("pip install torch argparse sklearn==0.0 einops==0.8.0 'einops>=0.6'", None),
        ("pip install torch flashinfer -i https://flashinfer.ai/whl/cu121/torch2.4", None),
        (f"pip install torch==1.13.1+cu116 --extra-index-url {PYTORCH}/cu116", None),
        (f"pip install torch==2.1.0+cu118 -f {PYTORCH}/torch_stable.html", None),
        (f"pip install torch==2.1.0 --index-url {PYTORCH}/cu118\npip install torch==2.1.0+cu118", None),
        ("uv pip install torch==2.6.0+cu124 --torch-backend=cu124", None),
        ("conda install pytorch cudatoolkit=11.8", None),
        ("pip install torch numpy==1.24.4", "3.11"),
        ("pip install torch numpy==1.24.4", None),
        ("pip install transformers==4.31.0", None),
    ],
)
def test_installs_that_look_alike_and_work(refusals, script, python):
    assert refusals(script, python=python) == []


def test_the_build_that_an_image_holds_needs_no_index(refusals):
    assert refusals("FROM vllm/vllm-openai:v0.20.0-cu129", "Dockerfile") == []


def test_the_lines_of_a_conda_freeze_are_one_error(refusals):
    lines = [f"{name} @ {FROZEN.format(name)}" for name in ("six", "packaging")]
    (found,) = refusals("\n".join(["torch", *lines, "mine @ file:///work/mine"]), "requirements.txt")
    assert (found.subjects, found.max_severity) == (("six", "packaging"), "error")


def test_a_file_alone_may_be_installed_with_an_index_that_it_does_not_name(refusals):
    (found,) = refusals("torch==2.5.1+cu121\ntorchvision==0.20.1+cu121", "requirements.txt")
    assert (found.subjects, found.max_severity) == (("torch", "torchvision"), "note")


def test_a_failing_build_does_not_count_where_there_is_a_wheel(refusals):
    assert refusals("pip install torch pyyaml==6.0 pandas==2.0.3 pyarrow==14.0.1", python="3.11") == []
    (found,) = refusals("pip install torch pyyaml==6.0", python="3.12")
    assert found.subjects == ("pyyaml",)
