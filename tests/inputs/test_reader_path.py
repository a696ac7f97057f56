"""Which install and which code a reader of the README really runs, and what is only lying beside them."""

from pathlib import Path

import pytest

import envdoctor
from envdoctor.inputs.code.files import PythonFile
from envdoctor.inputs.lockfiles import read_lock
from envdoctor.inputs.projects.poetry import convert_constraint
from envdoctor.inputs.python_version import find_stated_python
from envdoctor.inputs.stacks import read_stacks
from tests.inputs.test_guides import block
from tests.inputs.test_installs import _in_empty_folder, steps  # noqa: F401
from tests.inputs.test_trainer_calls import IMPORT, INSTALL, PINS, judge  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

GOOD, BAD = f"{IMPORT}SFTTrainer(model).train()", f"{IMPORT}SFTConfig(warmup_ratio=1)"
CONFLICT = "torch==2.6.0\nvllm==0.7.2\n"


@pytest.mark.parametrize(("command", "expected"), [("python main.py", "warning"), ("ls", "error")])
def test_a_list_of_files_leads_to_a_script_only_without_commands(judge, command, expected):  # noqa: F811
    listing = INSTALL + "## Files\n- `train_old_way.py`: unused\n- `finetune.py`: another way\n"
    assert list(judge({"main.py": GOOD, "finetune.py": BAD}, command, listing).values()) == [expected]


@pytest.mark.parametrize(
    ("start", "expected"), [("main()", None), ("unused()", "error"), ("Fire()", "error")]
)
def test_a_function_that_nothing_calls(judge, start, expected):  # noqa: F811
    body = "def unused():\n    AutoTokenizer.from_pretrained(1).x\n    from transformers import AdamW\n"
    code = (
        f"{IMPORT}\n{body}\ndef main():\n    SFTTrainer(m).train()\nif __name__ == '__main__':\n    {start}\n"
    )
    found = judge({"main.py": code}).get("code-missing-name")
    assert (found if found == "error" else None) == expected


@pytest.mark.parametrize(("test", "is_error"), [('c.actor.strategy == "fsdp"', True), ("c.other", False)])
def test_the_default_worker_of_a_copy_of_verl_always_runs(judge, test, is_error):  # noqa: F811
    worker = (
        "class ActorRolloutRefWorker:\n    def init_model(self):\n        from transformers import AdamW\n"
    )
    main = f"def run(c):\n    if {test}:\n        from app.workers import ActorRolloutRefWorker\nrun(1)\n"
    assert (
        judge({"main.py": main, "app/workers.py": worker}).get("code-missing-name") == "error"
    ) == is_error


def test_a_function_that_trains_counts_without_a_call(judge):  # noqa: F811
    other = "def other():\n    SFTTrainer(m, tokenizer=t).train()\n"
    code = f"{IMPORT}\n{other}\nif __name__ == '__main__':\n    SFTTrainer(m).train()\n"
    assert judge({"main.py": code}) == {"code-unexpected-keyword": "error"}


def test_a_branch_for_another_accelerator_is_a_note(judge):  # noqa: F811
    assert judge({"main.py": f"if is_npu_available:\n    from transformers import AdamW\n{GOOD}"}) == {}


@pytest.mark.parametrize(
    ("name", "expected"), [("requirements_before.txt", "note"), ("requirements_sglang.txt", "warning")]
)
def test_a_second_list_beside_requirements_txt(check, name, expected):  # noqa: F811
    write({"README.md": "# App", "requirements.txt": PINS.replace(" ", "\n"), name: CONFLICT})
    assert check(".")["unsatisfiable"] == expected


@pytest.mark.parametrize(("command", "expected"), [("docker pull a/b", "note"), ("docker build .", "error")])
def test_nobody_builds_the_dockerfile_beside_a_published_image(check, command, expected):  # noqa: F811
    dockerfile = "FROM python:3.11\nRUN pip install torch==2.6.0 vllm==0.7.2"
    write({"README.md": block(command, "python main.py"), "main.py": GOOD, "Dockerfile": dockerfile})
    assert check(".")["unsatisfiable"] == expected


def test_a_script_in_a_hidden_folder_is_no_install(check):  # noqa: F811
    write(
        {"README.md": "# App", "requirements.txt": "trl", ".ci/go.sh": "pip install torch==2.6.0 vllm==0.7.2"}
    )
    assert "unsatisfiable" not in check(".")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "## Install\n### Step 1: conda"
            + block("pip install torch")
            + "### Step 2: via pip"
            + block("pip install trl"),
            "torch | trl",
        ),
        (
            "## Install"
            + block("pip install vllm")
            + "If torch is not installed via vllm:"
            + block("pip install torch"),
            "vllm",
        ),
        (
            "## Install"
            + block("cd sub", "pip install torch")
            + "In the root directory:"
            + block("pip install -r a.txt"),
            "torch | peft",
        ),
        (
            "## Install"
            + block(
                "git clone https://github.com/a/old-name",
                "cd old-name",
                "pip install -r a.txt",
                "python sub/x.py",
            ),
            "peft",
        ),
    ],
)
def test_the_steps_that_every_reader_runs(text, expected):
    write({"README.md": f"# App\n{text}", "a.txt": "peft", "sub/a.txt": "vllm", "sub/x.py": ""})
    assert " | ".join(steps(read_stacks(["README.md"])[0])) == expected


@pytest.mark.parametrize(
    ("lead", "is_error"), [("Follow [this](base) to install the base.", False), ("Run:", True)]
)
def test_steps_on_another_page_may_bring_any_package(judge, lead, is_error):  # noqa: F811
    install = f"# App\n## Install\n{lead}" + block(f"pip install {PINS}")
    assert (
        judge({"main.py": f"import einops\n{GOOD}"}, install=install).get("code-not-installed") == "error"
    ) == is_error


def test_a_submodule_is_a_build_of_unknown_version(judge):  # noqa: F811
    files = {
        "main.py": BAD,
        ".gitmodules": "[submodule]\n\tpath = trl\n\turl = https://github.com/huggingface/trl.git\n",
    }
    assert (
        "error"
        not in judge(files, install="## Install" + block("pip install -e trl", "pip install trl")).values()
    )


@pytest.mark.parametrize(
    "text", ["If you're using python 3.7, read on.", "[Python 3.8](https://a.example) or later"]
)
def test_a_sentence_that_states_no_python(text):
    write({"README.md": text})
    assert find_stated_python(".") is None


def test_a_package_that_is_pinned_twice_has_no_version(check):  # noqa: F811
    write({"requirements.txt": "transformers==4.55.0\nhuggingface-hub==0.34.3\nhuggingface_hub==0.29.1"})
    assert [rule for rule, level in check("requirements.txt").items() if level != "note"] == ["unsatisfiable"]


def test_an_old_image_of_pytorch_keeps_its_numpy(check):  # noqa: F811
    write(
        {
            "Dockerfile": "FROM pytorch/pytorch:2.1.0-cuda12.1-cudnn8-devel\nRUN pip install transformers==4.36.0"
        }
    )
    assert "numpy2-old-torch" not in check("Dockerfile")


def test_poetry_1_marks_only_the_requirement():
    entry = '[[package]]\nname = "{}"\nversion = "1"\n'
    edge = "[package.dependencies]\npywin32 = {version = '*', markers = 'sys_platform == \"win32\"'}\n"
    [stack] = read_lock(f"{entry.format('a')}{edge}{entry.format('pywin32')}[metadata]\n", "poetry.lock")
    assert list(stack.packages) == ["a"]


def test_an_empty_lock_is_valid():
    assert [each.packages for each in read_lock('version = 1\nrequires-python = ">=3.12"', "uv.lock")] == [{}]


def test_a_caret_range_drops_the_build():
    assert convert_constraint("^2.5.1+cu121") == [">=2.5.1", "<3"]


def test_a_device_map_needs_accelerate(judge):  # noqa: F811
    code = (
        "from transformers import AutoModel\nAutoModel.from_pretrained(x, device_map='auto')(y).backward()\n"
    )
    install = "## Install" + block("python -m venv v", "pip install torch==2.13.0 transformers==5.20.2")
    assert judge({"train.py": code}, "python train.py", install) == {"device-map-needs-accelerate": "error"}


def test_among_many_scripts_only_those_that_matter_are_parsed(judge, monkeypatch):  # noqa: F811
    from envdoctor.inputs.discovery import repository

    read, real = [], repository.read_document
    monkeypatch.setattr(
        repository, "read_document", lambda path, python: read.append(path) or real(path, python)
    )
    files = {f"eval/{number}.sh": "python main.py" for number in range(60)}
    found = judge({**files, "go.sh": "python main.py", "main.py": BAD}, "bash go.sh")
    assert "error" in found.values() and {Path(each).parent.name for each in read} == {""}


@pytest.mark.parametrize(("tool", "expected"), [("print(1)", "warning"), (GOOD, "error")])
def test_the_list_of_a_subfolder_that_does_not_train(check, tool, expected):  # noqa: F811
    write({"README.md": "# App", "fit/requirements.txt": PINS.replace(" ", "\n"), "fit/train.py": GOOD})
    write({"tool/requirements.txt": CONFLICT, "tool/main.py": tool})
    assert check(".")["unsatisfiable"] == expected


@pytest.mark.parametrize(("second", "is_found"), [("value=False", False), ("other", True)])
def test_an_override_that_transformers_still_calls_in_the_old_way(second, is_found):
    model = f"class M(PreTrainedModel):\n    def _set_gradient_checkpointing(self, module, {second}): ...\n"
    write(
        {
            "requirements.txt": PINS.replace(" ", "\n"),
            "m.py": f"from transformers import PreTrainedModel\n{model}",
        }
    )
    assert (
        any(
            each.rule == "code-changed-signature"
            for each in envdoctor.check("m.py", "requirements.txt").findings
        )
        == is_found
    )


@pytest.mark.parametrize(
    ("last", "expected"), [("t.Trainer(args=a).train()", "error"), ("loss.backward()", None)]
)
def test_only_a_trainer_needs_accelerate(judge, last, expected):  # noqa: F811
    install = "## Install" + block("python -m venv v", "pip install torch==2.13.0 transformers==5.20.2")
    found = judge({"train.py": f"import transformers as t\n{last}"}, "python lost.py", install)
    assert found.get("trainer-needs-accelerate") == expected


@pytest.mark.parametrize(("target", "expected"), [("-r requirements.txt", "note"), ("-e .", "error")])
def test_an_invalid_project_matters_if_the_readme_installs_it(check, target, expected):  # noqa: F811
    write(
        {"README.md": block(f"pip install {target}"), "requirements.txt": "trl", "pyproject.toml": "[project"}
    )
    assert check(".")["invalid-requirement"] == expected


@pytest.mark.parametrize(("package", "trains"), [("sklearn", False), ("keras", True)])
def test_fit_trains_only_with_a_network(package, trains):
    write({"a.py": f"import {package}\nmodel.fit(x)\n"})
    assert PythonFile("a.py", "", "a").is_training_script == trains


@pytest.mark.parametrize(("version", "is_refused"), [("0.7.1", True), ("0.7.2", False)])
def test_flashinfer_refuses_other_kernels_until_0_7_2(check, version, is_refused):  # noqa: F811
    write({"list.txt": f"Package Version\n--- ---\nflashinfer-python {version}\nflashinfer-cubin 0.6.13\n"})
    assert ("companion-of-other-build" in check("list.txt")) == is_refused
