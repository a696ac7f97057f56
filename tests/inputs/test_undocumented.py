"""What `check .` says about the files that the README does not lead to."""

import json
from pathlib import Path

import pytest

from envdoctor.cli.main import main
from envdoctor.inputs.python_version import find_stated_python
from envdoctor.inputs.stacks import read_stacks
from tests.inputs.test_guides import PROJECT, block
from tests.inputs.test_installs import _in_empty_folder  # noqa: F401

README = block("pip install torch==2.6.0")
BROKEN_SCRIPT = "torchrun --nproc_per_node 2 train.py \\ \n  --lr 1\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def check(capsys):
    def run(*paths):
        main(["check", *paths, "--format", "json"])
        return {each["rule"]: each["severity"] for each in json.loads(capsys.readouterr().out)["findings"]}

    return run


@pytest.mark.parametrize(("remark", "is_unused"), [("", True), ("Or use Docker.", False)])
def test_a_dockerfile_in_the_top_folder(remark, is_unused):
    write({"README.md": README + remark, "Dockerfile": "FROM python:3.11\nRUN pip install vllm"})
    assert {each.label: each.is_unused for each in read_stacks(["."])}["Dockerfile"] == is_unused


@pytest.mark.parametrize(
    ("remark", "severity"), [("Run eval/math/run.py.", "note"), ("See [eval](eval/).", "error")]
)
def test_an_invalid_line_in_the_readme_of_a_subfolder(check, remark, severity):
    write(
        {"README.md": README + remark, "eval/README.md": block("pip install vllm", "pip install trl=0.15.1")}
    )
    assert check(".")["invalid-requirement"] == severity
    assert check("eval/README.md")["invalid-requirement"] == "error"


@pytest.mark.parametrize(
    ("remark", "is_checked"), [("", False), ("Start run.sh.", True), ("See `copy/examples/ppo`.", True)]
)
def test_the_examples_of_a_copied_framework(check, remark, is_checked):
    project = PROJECT.replace("'app'", "'verl'")
    write(
        {
            "README.md": README + remark,
            "copy/pyproject.toml": project,
            "copy/examples/ppo/run.sh": BROKEN_SCRIPT,
        }
    )
    gaps = [gap.what for stack in read_stacks(["."]) for gap in stack.unchecked]
    assert ("launch-space-after-backslash" in check("."), "copy/examples/ppo/run.sh" not in gaps) == (
        is_checked,
        is_checked,
    )
    assert check("copy/examples/ppo/run.sh")["launch-space-after-backslash"] == "error"


@pytest.mark.parametrize(("folder", "name"), [(".", "verl"), ("app", "app")])
def test_a_projects_own_examples_are_checked(check, folder, name):
    project = PROJECT.replace("'app'", f"'{name}'")
    write(
        {"README.md": README, f"{folder}/pyproject.toml": project, f"{folder}/examples/run.sh": BROKEN_SCRIPT}
    )
    assert check(".")["launch-space-after-backslash"] == "error"


def test_a_readme_may_install_its_own_project_by_name():
    write({"README.md": block("pip install app"), "pyproject.toml": PROJECT, "old/requirements.txt": "vllm"})
    found = {each.label: each.is_unused for each in read_stacks(["."])}
    assert not found["pyproject.toml"] and found["pyproject.toml[fast]"] and found["old/requirements.txt"]


def test_a_failing_install_that_nothing_leads_to_is_a_note(check):
    write({"README.md": README, "old/README.md": block("pip install torch==2.6.0 flash-attn==2.5.8")})
    assert check(".")["build-without-torch"] == "note"


def test_the_keywords_of_another_call_are_not_given_to_an_engine(check):
    code = (
        "from vllm import LLM\nfrom transformers import AutoModelForCausalLM\n"
        "AutoModelForCausalLM.from_pretrained('m', attn_implementation='sdpa')\nLLM(model='m')\n"
    )
    write({"requirements.txt": "vllm==0.8.5\ntransformers==4.51.3\n", "run.py": code})
    assert "launch-option-unknown" not in check(".")


TRAINING = "import peft\nfrom transformers import Trainer\nTrainer().train()\n"


@pytest.mark.parametrize("text", ["## Common WSL issues\n", "## Troubleshooting\n"])
def test_a_step_for_a_problem_is_optional(text):
    write({"README.md": f"# Setup guide\n{README}{text}{block('pip install trl==0.15.1')}"})
    assert [bool(each.assumption) for each in read_stacks(["."])] == [False, True]


def test_the_general_list_is_checked_if_only_a_page_that_the_readme_does_not_link_installs_it(check):
    files = {"README.md": block("python train.py"), "train.py": TRAINING}
    write(files | {"docs/setup.md": block("pip install -r requirements.txt")})
    write({"requirements.txt": "torch==2.6.0\ntransformers==4.51.3\naccelerate==1.6.0\n"})
    assert check(".")["code-not-installed"] == "error"


def test_a_project_beside_the_general_list_is_not_assumed_to_be_the_install(check):
    names = ["torch==2.6.0", "transformers==4.51.3", "accelerate==1.6.0"]
    write({"README.md": block("python train.py"), "train.py": TRAINING})
    write({"pyproject.toml": f"[project]\nname='app'\ndependencies={names}"})
    assert "code-not-installed" in check(".")
    write({"requirements.txt": "\n".join([*names, "peft==0.15.2"])})
    assert "code-not-installed" not in check(".")


def test_a_list_for_a_side_task_is_optional_if_the_readme_names_no_install(check):
    write({"README.md": "# A thesis", "requirements-eval.txt": "torch==2.1.2\ntorchvision==0.17.0\n"})
    assert "error" in check(".").values()
    write({"requirements.txt": "torch==2.6.0\n"})
    assert "error" not in check(".").values()


@pytest.mark.parametrize(
    ("title", "is_read"), [("NeuronSpark", True), ("Neuron pruning", True), ("AWS Neuron", False)]
)
def test_a_title_with_the_word_neuron(title, is_read):
    write({"README.md": f"# {title}\n{README}", "requirements.txt": "trl\n"})
    assert ("README.md" in {each.label for each in read_stacks(["."])}) == is_read


@pytest.mark.parametrize(("start", "python"), [("", "3.9"), ("# ", None)])
def test_a_command_that_is_commented_out_states_no_python(start, python):
    write({"README.md": block(f"{start}conda create -n app python=3.9")})
    assert getattr(find_stated_python(""), "value", None) == python


@pytest.mark.parametrize(("folder", "is_read"), [("src", True), ("unsloth_compiled_cache", False)])
def test_the_files_that_unsloth_generates_are_not_the_user_s_code(check, folder, is_read):
    write({"requirements.txt": "trl==0.23.1\n", f"{folder}/old.py": "from trl import NoSuchTrainer\n"})
    assert ("code-missing-name" in check(".")) == is_read


@pytest.mark.parametrize(("beside", "labels"), [("config.json", []), ("run.py", ["models/base/README.md"])])
def test_the_card_of_a_downloaded_model_is_no_guide(beside, labels):
    card = "---\nlicense: mit\n---\n" + block("pip install vllm")
    write({"requirements.txt": "torch", "models/base/README.md": card, f"models/base/{beside}": "{}"})
    assert [each.label for each in read_stacks(["."])] == ["requirements.txt", *labels]


@pytest.mark.parametrize(("others", "severity"), [({}, "error"), ({"requirements.txt": "torch"}, "note")])
def test_the_only_install_script_is_the_one_that_readers_run(check, others, severity):
    write(
        {
            "README.md": block("torchrun train.py"),
            "train.py": "",
            "install.sh": "pip install flash-attn",
            **others,
        }
    )
    assert check(".")["build-without-torch"] == severity


@pytest.mark.parametrize(("place", "is_error"), [("on SageMaker", False), ("on your GPU", True)])
def test_a_training_service_brings_its_own_torch(check, place, is_error):
    script = "import transformers\ntransformers.AutoModel.from_pretrained(name, load_in_4bit=True)\nloss.backward()"
    pins = "bitsandbytes==0.47.0\ntransformers==4.55.2\naccelerate"
    write({"README.md": f"It runs {place}.", "code/train.py": script, "code/requirements.txt": pins})
    assert (check(".")["bitsandbytes-no-binary-for-cuda"] == "error") == is_error


def make_notebook(*cells, **metadata):
    return json.dumps(
        {"cells": [{"cell_type": "code", "source": each} for each in cells], "metadata": metadata}
    )


LORA = "import peft, trl\ntrl.SFTTrainer(m, trl.SFTConfig(), peft_config=peft.LoraConfig()).train()"
OLD_KEYWORD = "import trl\ntrl.DPOTrainer(m, tokenizer=t).train()"


@pytest.mark.parametrize(("metadata", "is_missing"), [({"colab": {}}, False), ({}, True)])
def test_a_notebook_from_colab_has_its_packages(check, metadata, is_missing):
    write({"train.ipynb": make_notebook("!pip install trl", LORA, **metadata)})
    assert ("launch-needs-peft" in check(".")) == is_missing


def test_a_cell_may_start_with_a_space(check):
    write({"train.ipynb": make_notebook("!pip install trl", " x = 1\n y = 2", LORA)})
    assert "launch-needs-peft" in check(".")


def test_a_range_that_a_notebook_overrides_is_a_note(check):
    write({"train.ipynb": make_notebook("!pip install trl==0.15.2", "!pip install transformers==4.45.2")})
    assert check(".")["declared-conflict"] == "note"


@pytest.mark.parametrize(("header", "is_error"), [("Automatically generated by Colab.", False), ("", True)])
def test_the_export_of_a_notebook_is_no_script(check, header, is_error):
    write({"requirements.txt": "trl", "train.py": f'"""{header}"""\n!pip install trl\ntrainer.train()\n'})
    assert ("code-syntax-error" in check(".")) == is_error


def test_a_name_with_other_hyphens_leads_to_its_file(check):
    notebook = make_notebook("!pip install trl", OLD_KEYWORD)
    write({"README.md": "Run `01_SFT.ipynb`.", "requirements.txt": "trl", "nb/01-sft.ipynb": notebook})
    assert check(".")["code-unexpected-keyword"] == "error"


def test_a_list_that_only_the_image_installs_is_not_judged_on_another_python(check):
    image = "FROM python:3.10\nCOPY requirements.txt .\nRUN pip install -r requirements.txt"
    readme = "See requirements.txt." + block("docker build .", "torchrun train.py")
    files = {
        "Dockerfile": image,
        "requirements.txt": "trl\nnumpy==1.26.4",
        "train.py": "import trl\ntrl.SFTTrainer(m)",
    }
    write({"README.md": readme, **files})
    assert check(".").get("pyarrow-needs-numpy2", "note") == "note"


def test_a_wrong_keyword_in_one_of_several_stages_is_a_warning(check):
    script = "import trl\nif dpo:\n    trl.DPOTrainer(m, tokenizer=t).train()\nelse:\n    trl.SFTTrainer(m).train()"
    readme = block("pip install -r requirements.txt", "python train.py")
    write({"README.md": readme, "requirements.txt": "trl==0.29.0", "train.py": script})
    assert check(".")["code-unexpected-keyword"] == "warning"


@pytest.mark.parametrize(("other", "severity"), [("accelerate", "note"), ("datasets", "error")])
def test_a_package_of_another_documented_install_is_not_missing(check, other, severity):
    steps = [
        f"conda create -n {name} python=3.11\npip install torch transformers {extra}"
        for name, extra in (("a", ""), ("b", other))
    ]
    script = "import transformers\ntransformers.Trainer(m).train()"
    write({"README.md": block(*steps, "python train.py"), "train.py": script})
    assert check(".")["trainer-needs-accelerate"] == severity


def test_a_framework_that_is_installed_by_another_page_may_bring_any_package(check):
    steps = "## Setup\n1. Install verl by following the\n   [installation guide](https://verl.example/).\n"
    write(
        {"README.md": steps + block("pip install openai", "python train.py"), "train.py": "import datasets"}
    )
    assert "code-not-installed" not in check(".")


@pytest.mark.parametrize(("helper", "severity"), [("", "warning"), ("qwen-vl-utils", None)])
def test_a_helper_is_missed_without_any_python_file(check, helper, severity):
    write({"run.sh": f"pip install ms-swift==4.6.0 {helper}\nswift sft --model Qwen/Qwen3.5-0.8B"})
    assert check(".").get("swift-needs-qwen-vl-utils") == severity


LOCK = """version = 1
requires-python = "{python}"
[[package]]
name = "app"
source = {{ virtual = "." }}
dependencies = [{{ name = "vllm" }}]
[[package]]
name = "vllm"
version = "0.16.0"
source = {{ {source} }}
dependencies = [{{ name = "torch" }}]
[[package]]
name = "torch"
version = "2.10.0"
source = {{ registry = "https://index.example/simple" }}
"""


@pytest.mark.parametrize(("allowed", "python"), [("==3.13.*", "3.13"), (">=3.12", "3.14")])
def test_a_lock_takes_an_outer_python_only_if_it_allows_it(allowed, python):
    write({".python-version": "3.14", "inner/uv.lock": LOCK.format(python=allowed, source='registry = "x"')})
    assert [each.text("python") for each in read_stacks(["inner/uv.lock"])] == [python]


@pytest.mark.parametrize(("kind", "is_refused"), [("url", False), ("registry", True)])
def test_a_locked_wheel_from_an_address_has_its_own_torch(check, kind, is_refused):
    write({"uv.lock": LOCK.format(python=">=3.12", source=f'{kind} = "https://wheels.example/vllm.whl"')})
    assert ("built-for-other-torch" in check("uv.lock")) == is_refused


@pytest.mark.parametrize(("package", "python"), [("transformers", None), ("pip", "3.8")])
def test_an_environment_with_its_own_stack_states_no_python_for_another_list(package, python):
    write({"environment.yml": f"dependencies:\n  - python=3.8\n  - {package}\n"})
    found = find_stated_python("")
    assert (found and found.value) == python


def test_a_build_backend_that_does_not_exist_is_an_error(check):
    write(
        {"pyproject.toml": f'{PROJECT}\n[build-system]\nbuild-backend = "setuptools.backends.legacy:build"'}
    )
    assert check(".")["invalid-requirement"] == "error"


@pytest.mark.parametrize(
    ("step", "severity"), [("pip install -r requirements-train.txt", "error"), ("", "warning")]
)
def test_a_list_that_no_command_installs_may_add_to_other_packages(check, step, severity):
    script = (
        'import transformers as t\na = {"report_to": "wandb"}\nt.Trainer(t.TrainingArguments(**a)).train()'
    )
    readme = "See requirements-train.txt." + block(step, "python train.py")
    write(
        {
            "README.md": readme,
            "requirements-train.txt": "torch\ntransformers\naccelerate",
            "train.py": script,
        }
    )
    assert check(".")["trainer-needs-wandb"] == severity


def test_a_command_runs_on_the_pins_beside_its_program(check):
    write(
        {
            "README.md": block("python dpo/train.py"),
            "dpo/requirements.txt": "trl",
            "dpo/train.py": OLD_KEYWORD,
        }
    )
    assert check(".")["code-unexpected-keyword"] == "error"


def test_a_notebook_that_the_readme_trains_with_counts_beside_its_steps(check):
    readme = block("pip install -r requirements.txt") + "Open train.ipynb."
    write(
        {
            "README.md": readme,
            "requirements.txt": "trl",
            "train.ipynb": make_notebook("!pip install trl", OLD_KEYWORD),
        }
    )
    assert check(".")["code-unexpected-keyword"] == "error"


@pytest.mark.parametrize(("flag", "has_trl"), [("", True), ("--frozen", False)])
def test_uv_updates_a_lock_that_lacks_a_main_package(flag, has_trl):
    lock = LOCK.format(python=">=3.12", source='registry = "x"')
    write({"pyproject.toml": PROJECT, "uv.lock": lock, "setup.sh": f"uv sync {flag}"})
    [stack] = read_stacks(["setup.sh"])
    assert any(each.name == "trl" for each in stack.requirements) == has_trl
