"""Install commands in a README, and what they change about the other files of a repository."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envdoctor.inputs.installs.guide import read_guide
from envdoctor.inputs.installs.markdown import is_side_task
from envdoctor.inputs.python_version import find_stated_python
from envdoctor.inputs.requirements import RequirementsReader
from envdoctor.inputs.stacks import read_stacks
from tests.inputs.test_installs import _in_empty_folder, read, steps  # noqa: F401

PROJECT = "[project]\nname='app'\ndependencies=['trl']\noptional-dependencies={fast=['vllm'], lint=['ruff']}"


def block(*lines):
    return "\n```sh\n" + "\n".join(lines) + "\n```\n"


def summarise(stacks):
    return [(" | ".join(steps(stack)), stack.text("python"), bool(stack.assumption)) for stack in stacks]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Run `pip install trl`.", [("trl", None, False)]),
        ("First:\n\n    $ pip install trl \\\n      peft>=0.5\n", [("trl peft>=0.5", None, False)]),
        (
            "# App\nNews: `pip install vllm`\n## Install"
            + block("conda create -n a python=3.10", "pip install torch")
            + "### Step 2"
            + block("pip install trl # or you can take another"),
            [("torch | trl", "3.10", False)],
        ),
        (
            block(
                "conda create -n a python=3.10",
                "pip install trl",
                "conda create -n a python=3.11",
                "pip install vllm",
            ),
            [("trl", "3.10", False), ("vllm", "3.11", False)],
        ),
        (
            "# App\n## Setup"
            + block("pip install trl", "# optional", "pip install vllm", "", "pip install peft"),
            [("trl | peft", None, False), ("trl | vllm | peft", None, True)],
        ),
        (
            "# App\n## Setup" + block("pip install trl") + "## Evaluation" + block("pip install vllm"),
            [("trl", None, False), ("trl | vllm", None, True)],
        ),
        (
            "# App\n## Option 1" + block("pip install trl") + "## Option 2" + block("pip install vllm"),
            [("trl", None, False), ("vllm", None, False)],
        ),
        (
            "On macOS:" + block("pip install torch") + "On Linux:" + block("pip install trl"),
            [("trl", None, False)],
        ),
        ("<!--" + block("pip install vllm") + "-->" + block("pip install trl"), [("trl", None, False)]),
        (
            block("git clone https://host.example/me/App.git", "cd App", "pip install -e ."),
            [("trl app@", None, False)],
        ),
        (
            block(
                "git clone https://host.example/x",
                "cd x",
                "git clone https://host.example/app",
                "cd app",
                "pip install .",
            ),
            [("trl app@", None, False)],
        ),
        (block("cd /path/to/repo", "pip install -e '.[fast]'"), [("trl vllm app@", None, False)]),
        (
            block("git clone https://host.example/vllm", "cd vllm", "pip install -e ."),
            [("vllm@", None, False)],
        ),
        (
            block("export V=0.7.3", "pip install vllm==$V peft==<version>"),
            [("vllm==0.7.3 peft@", None, False)],
        ),
    ],
)
def test_sequences(text, expected):
    Path("pyproject.toml").write_text(PROJECT)
    assert summarise(read("README.md", text)) == expected


def test_restructured_text():
    text = "Install\n=======\n\n.. code:: bash\n\n   pip install trl\n   pip install vllm==0.7.3\n"
    [stack] = read("docs/install.rst", text)
    assert [each.origin.line for each in stack.requirements] == [6, 7]


@given(
    st.lists(
        st.sampled_from(
            ["```", "# a", "    ", "pip install trl", "cd ..", "\\", "\n", "`", "'", "uv venv", "==="]
        )
    )
)
def test_any_text_is_read(parts):
    stacks, _ = read_guide("".join(parts), "README.md", RequirementsReader(strict=False))
    assert all(stack.installs for stack in stacks)


def test_a_project_is_judged_as_its_sequence_ends():
    Path("pyproject.toml").write_text(PROJECT)
    Path("old-requirements.txt").write_text("peft\ntorch")
    Path("README.md").write_text(block("pip install -e .", "pip install torch==2.5.1"))
    found = {stack.label: (steps(stack), bool(stack.assumption)) for stack in read_stacks(["."])}
    assert found == {
        "README.md": (["trl app@", "torch==2.5.1"], False),
        "pyproject.toml[fast]": (["trl app@", "torch==2.5.1", "trl vllm app@"], True),
        "old-requirements.txt": (["peft torch"], True),
    }


def test_a_project_with_uv_settings_keeps_its_stack_beside_that_of_pip():
    Path("pyproject.toml").write_text(PROJECT + "\n[tool.uv]\noverride-dependencies=['trl<1']")
    Path("README.md").write_text(block("pip install -e ."))
    overrides = {stack.label: len(stack.installs[0].overrides) for stack in read_stacks(["."])}
    assert (overrides["README.md"], overrides["pyproject.toml"]) == (0, 1)


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        (".python-version", "# pyenv\n3.11.4\n", "3.11"),
        ("README.md", "Python 3.8 is old.\nconda create -y -n a python=3.10", "3.10"),
        ("README.md", "We tested with Python 3.11.", "3.11"),
        ("Readme.md", "conda create -n a python=3.12", "3.12"),
        ("README.md", "Use a clean `python==3.10` environment", "3.10"),
        ("README.md", "Python 3.9+, Python 3.10 or later, Python 3.10-3.12, Python >= 3.8", None),
        ("README.md", "uv venv --python 3.11\nuv venv --python 3.12", None),
    ],
)
def test_stated_python(name, text, version):
    Path(name).write_text(text)
    assert getattr(find_stated_python("requirements"), "value", None) == version


def test_a_wheel_states_its_python():
    [stack] = read(
        "requirements.txt", "./flash_attn-2.7.4-cp310-cp310-linux_x86_64.whl\n./x-1-cp38-abi3-any.whl"
    )
    assert stack.text("python") == "3.10"


def test_a_readme_may_leave_the_steps_to_another_guide():
    Path("README.md").write_text("See docs/install.md.")
    read("docs/install.md", block("pip install trl"))
    read("old/install.sh", "pip install vllm")
    found = {stack.label: bool(stack.assumption) for stack in read_stacks(["."])}
    assert found == {"docs/install.md": False, "old/install.sh": True}


def test_a_readme_may_leave_the_steps_to_that_of_a_subfolder():
    Path("README.md").write_text("See train/README.md. We do not support Docker.")
    read("train/README.md", block("pip install trl"))
    read("vendor/Dockerfile.old", "FROM python:3.11\nRUN pip install vllm")
    found = {stack.label: stack.is_unused for stack in read_stacks(["."])}
    assert found == {"train/README.md": False, "vendor/Dockerfile.old": True}


def test_a_folded_block_for_another_accelerator_is_skipped():
    folded = "<details><summary>For Ascend NPU users</summary>\n\n#### Step 2" + block("pip install vllm")
    text = "## Install" + block("pip install trl") + folded + "</details>" + block("pip install peft")
    assert summarise(read("README.md", text)) == [("trl | peft", None, False)]


def test_a_step_above_the_install_section_runs_before_it():
    text = "## Data" + block("pip install datasets") + "## Install" + block("pip install trl")
    assert [each[0] for each in summarise(read("README.md", text))] == ["trl", "datasets | trl"]


@pytest.mark.parametrize(("title", "is_side"), [("环境部署", False), ("快速部署", False), ("模型部署", True)])
def test_a_chinese_heading_about_setting_up_is_no_side_task(title, is_side):
    assert is_side_task(title) == is_side


def test_a_block_that_was_never_closed_hides_no_step():
    text = "1. Clone\n```bash\ncd app\n\n2. Install\n```bash\npip install trl\n"
    assert summarise(read("README.md", text)) == [("trl", None, False)]


LISTED = "## Requirements\n- Python 3.10\n- PyTorch 2.5+\n* **TRL** 0.15\n- `peft==0.14.0`\n- A GPU\n## News\n- vllm"


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, "torch>=2.5 trl==0.15.* peft==0.14.0"), ({"requirements.txt": "transformers"}, "transformers")],
)
def test_a_readme_may_list_its_packages(files, expected):
    for name, text in {"README.md": LISTED, **files}.items():
        Path(name).write_text(text)
    assert [steps(each) for each in read_stacks(["."])] == [[expected]]
