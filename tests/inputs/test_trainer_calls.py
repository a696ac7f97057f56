"""The ways in which small projects build their trainer, and what a README leads to."""

import json

import pytest

from envdoctor.inputs.stacks import read_stacks
from tests.inputs.test_guides import block
from tests.inputs.test_installs import _in_empty_folder  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

PINS = "torch==2.13.0 transformers==5.20.2 accelerate==1.15.0 trl==1.14.2 peft==0.21.3"
INSTALL = "# App\n## Install" + block(f"pip install {PINS}")
LAZY = (
    "import sys\ndef main():\n    if sys.argv[1:]:\n        from app.job import run\n        run()\nmain()\n"
)
IMPORT = "from trl import DPOConfig, SFTConfig, SFTTrainer\n"
KEYWORD = "code-unexpected-keyword"


@pytest.fixture
def judge(check):  # noqa: F811
    def run(files, command="python main.py", install=INSTALL):
        write({"README.md": install + "## Training" + block(command), "app/__init__.py": "", **files})
        return {rule: severity for rule, severity in check(".").items() if severity != "note"}

    return run


@pytest.mark.parametrize(
    ("body", "is_error"),
    [
        ("SFTConfig(warmup_ratio=1)", True),
        ("try:\n        SFTConfig(warmup_ratio=1)\n    except Exception:\n        return False", True),
        ("if x:\n        SFTConfig(warmup_ratio=1)\n    else:\n        DPOConfig(warmup_ratio=1)", True),
        ("if x:\n        SFTConfig(warmup_ratio=1)\n    else:\n        DPOConfig()", False),
        ("try:\n        SFTConfig(warmup_ratio=1)\n    except TypeError:\n        SFTConfig()", False),
        ("if x:\n        SFTConfig(warmup_ratio=1)\n    else:\n        loss.backward()", False),
        ("if x:\n        given = {'warmup_ratio': 1}\n        SFTConfig(**given)", True),
        ("given = {}\n    if x:\n        given['warmup_ratio'] = 1\n    SFTConfig(**given)", False),
    ],
)
def test_the_only_way_to_train_runs_under_any_conditions(judge, body, is_error):
    found = judge({"main.py": LAZY, "app/job.py": f"{IMPORT}def run():\n    {body}\n"})
    assert ("error" in found.values()) == is_error


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return {'warmup_ratio': 1}", "error"),
        ("given = dict(warmup_ratio=1)\n    given['seed'] = 1\n    return given", "error"),
        ("given = {'warmup_ratio': 1}\n    given.pop('warmup_ratio')\n    return given", None),
        ("given = {'warmup_ratio': 1}\n    adapt(given)\n    return given", None),
        ("if x:\n        return {}\n    return {'warmup_ratio': 1}", None),
    ],
)
def test_keywords_that_a_function_returns(judge, body, expected):
    code = f"{IMPORT}def build():\n    {body}\ndef run():\n    SFTConfig(**build())\n"
    assert judge({"main.py": LAZY, "app/job.py": code}).get(KEYWORD) == expected


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("finally:\n    pass", "error"),
        ("except Exception:\n    raise", "error"),
        ("except Exception:\n    sys.exit(1)", "error"),
        ("except ImportError:\n    pass", None),
    ],
)
def test_a_call_inside_try(judge, ending, expected):
    files = {
        "main.py": f"from app.job import load\ntry:\n    load()\n{ending}\n",
        "app/job.py": "def load():\n    from transformers import AdamW\n",
    }
    assert judge(files).get("code-missing-name") == expected


@pytest.mark.parametrize(("start", "expected"), [("", "error"), ("if slow:\n        return\n    ", None)])
def test_a_framework_that_is_imported_inside_a_function(judge, start, expected):
    code = f"def main():\n    {start}import unsloth\nmain()\n"
    assert judge({"train.py": code}, "python train.py").get("code-not-installed") == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("try:\nx = 1\n", "error"),
        ("print 'a'\n", "error"),
        ("x = f'{a['b']}'\n", None),
        ("type X = int\n", None),
        ("#!/usr/bin/env bash\nnohup python -m app &\n", None),
    ],
)
def test_a_script_that_no_python_can_parse(judge, code, expected):
    assert judge({"main.py": code}).get("code-syntax-error") == expected


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (
            "uv run app train --fast",
            {"pyproject.toml": "[project]\nname='x'\n[project.scripts]\napp='app.job:run'"},
        ),
        ("make train", {"Makefile": "train:\n\tpython -m app.job\n"}),
    ],
)
def test_commands_that_the_project_defines(judge, command, files):
    files = {**files, "app/job.py": f"{IMPORT}def run():\n    SFTConfig(warmup_ratio=1)\n"}
    assert "error" in judge(files, command).values()


@pytest.mark.parametrize(
    ("loading", "training", "expected"),
    [
        ("attn_implementation='sdpa'", "args=SFTConfig(seed=1)", {}),
        ("use_auth_token=token", "", {"from-pretrained-keyword-removed": "error"}),
        ("", "peft_config=config", {"trl-peft-model-with-peft-config": "error"}),
        ("", "peft_config=None", {}),
    ],
)
def test_arguments_that_only_rules_know(judge, loading, training, expected):
    code = f"""{IMPORT}import peft, transformers
config = peft.LoraConfig()
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name, {loading}), config)
SFTTrainer(model, {training}).train()
"""
    assert judge({"main.py": code}) == expected


@pytest.mark.parametrize(
    "install",
    [
        block("git clone <url>", "cd other-name", "pip install -r requirements.txt"),
        "\npip install -r requirements.txt\n",
    ],
)
def test_steps_that_are_written_loosely(judge, install):
    files = {"requirements.txt": "torch\ntransformers", "main.py": "import einops"}
    assert judge(files, install=f"# App\n## Install{install}") == {"code-not-installed": "error"}


@pytest.mark.parametrize(
    "other",
    [
        "### Manual installation" + block("pip install torch==2.5.0 vllm==0.7.2"),
        "### (Optional) SFT environment" + block("conda create -n b python=3.11", "pip install -r b.txt"),
        "See [the guide](SETUP.md).\n",
    ],
)
def test_another_way_to_install_gives_no_error(judge, other):
    files = {
        "requirements.txt": PINS.replace(" ", "\n"),
        "b.txt": "torch==2.5.0\nvllm==0.7.2",
        "SETUP.md": block("pip install -r b.txt"),
        "main.py": "",
    }
    install = "# App\n## Install" + block("conda create -n a python=3.11", "pip install -r requirements.txt")
    assert "error" not in judge(files, install=install + other).values()


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("", "warning"),
        ("Python 3.10+", "warning"),
        ("Python >= 3.11", "error"),
        ("python-3.11%2B-blue", "error"),
    ],
)
def test_the_oldest_python_that_the_readme_allows(judge, stated, expected):
    install = f"# App\n{stated}\n## Install" + block("pip install transformers datasets==3.6.0 numpy==1.26.4")
    assert judge({"main.py": "import datasets"}, install=install)["pyarrow-needs-numpy2"] == expected


def test_a_lock_holds_the_index_of_its_torch(judge):
    lock = "version = 1\n[[package]]\nname = 'x'\nsource = { virtual = '.' }\ndependencies = [{ name = 'torch' }]\n"
    lock += "[[package]]\nname = 'torch'\nversion = '2.5.1+cu121'\nsource = { registry = 'https://host.example' }\n"
    files = {"pyproject.toml": "[project]\nname='x'\ndependencies=['torch']", "uv.lock": lock, "main.py": ""}
    assert "unsatisfiable" not in judge(files, install=block("uv sync"))


@pytest.mark.parametrize(("pin", "is_broken"), [("", True), ("=78.1.1=py310h06a4308_0", False)])
def test_the_setuptools_of_a_conda_environment(judge, pin, is_broken):
    files = {"environment.yml": f"dependencies:\n- python=3.10\n- setuptools{pin}\n- pytorch\n"}
    found = judge(
        {**files, "main.py": "import pkg_resources"}, install=block("conda env create -f environment.yml")
    )
    assert ("script-needs-pkg-resources" in found) == is_broken


def test_an_image_that_copies_only_the_files_of_the_project(judge):
    files = {
        "pyproject.toml": "[project]\nname='x'\ndependencies=['torch==2.5.0', 'vllm==0.7.2']\n"
        "[tool.uv]\ndev-dependencies={}",
        "Dockerfile": "FROM python:3.11\nWORKDIR /app\nCOPY pyproject.toml ./\nRUN pip install .",
        "main.py": "",
    }
    found = judge(files, install=block("docker build ."))
    assert (found["unsatisfiable"], found.get("invalid-requirement")) == ("error", None)


def test_a_script_that_corrects_the_requirements_before_it_trains(judge):
    files = {
        "requirements.txt": "torch==2.6.0\ntransformers==4.51.3\naccelerate==1.6.0",
        "run.sh": "pip install transformers==4.49.0\ntorchrun train.py",
        "train.py": "from transformers import AdamW, Trainer\nTrainer().train()\n",
    }
    assert judge(files, "bash run.sh", block("pip install -r requirements.txt")) == {}


@pytest.mark.parametrize(("entry", "is_error"), [("run_sft.py", True), ("run_dpo.py", False)])
def test_a_script_trains_with_the_module_that_is_named_like_it(judge, entry, is_error):
    files = {
        entry: "from app import dpo, sft\nSTAGES[name]()",
        "app/sft.py": f"{IMPORT}def run():\n    SFTTrainer(m, args=SFTConfig(warmup_ratio=1))",
        "app/dpo.py": "from trl import DPOConfig, DPOTrainer\ndef run():\n    DPOTrainer(m, args=DPOConfig())",
    }
    assert ("error" in judge(files, f"python {entry}").values()) == is_error


def test_code_that_runs_in_an_image_of_modal(judge):
    code = "import modal\nimage = modal.Image.debian_slim().pip_install('trl==0.9.6')\n"
    code += "def train():\n    from trl import setup_chat_format\n    import vllm\ntrain()\n"
    assert judge({"train.py": code}, "python train.py") == {}


@pytest.mark.parametrize(
    ("install", "expected"),
    [
        (block("!pip install torch transformers"), None),
        ("### On Colab" + block("pip install torch transformers"), None),
        (block("!pip install einops") + block("pip install torch transformers"), "error"),
        (block("cd backend") + "## More\n## Install" + block("pip install -r requirements.txt"), "error"),
    ],
)
def test_where_the_steps_run(judge, install, expected):
    files = {"main.py": "import timm", "backend/requirements.txt": "torch\ntransformers"}
    assert judge(files, install=f"# App\n## Install\n{install}").get("code-not-installed") == expected


@pytest.mark.parametrize(
    ("before", "files", "expected"),
    [
        ("", {}, "error"),
        ("pip freeze > requirements.txt", {}, None),
        ("", {"a/b/requirements.txt": "torch"}, None),
    ],
)
def test_a_list_of_packages_that_the_repository_lacks(judge, before, files, expected):
    install = "# App\n## Install" + block(before, "pip install -r requirements.txt")
    assert (
        judge({".git/HEAD": "", "main.py": "import trl", **files}, install=install).get("invalid-requirement")
        == expected
    )


@pytest.mark.parametrize(("remark", "expected"), [("", "error"), ("Start from our Docker image.", "warning")])
def test_the_one_list_of_a_readme_without_install_steps(judge, remark, expected):
    files = {"requirements.txt": "torch\ntransformers", "train.py": "import timm"}
    assert judge(files, "python train.py", f"# App\n{remark}\n")["code-not-installed"] == expected


def test_dpo_with_plain_arguments(judge):
    code = "import transformers, trl\ntrl.DPOTrainer(model, args=transformers.TrainingArguments()).train()"
    assert judge({"main.py": code}) == {"trl-dpo-needs-own-config": "error"}


@pytest.mark.parametrize(
    ("name", "is_error"), [("'gsm8k'", True), ("NAME", True), ("'openai/gsm8k'", False), ("'data'", False)]
)
def test_a_dataset_name_without_its_owner(judge, name, is_error):
    code = f"import trl\nNAME = 'imdb'\ntrl.SFTTrainer(m, train_dataset=load({name})).train()"
    code = "from datasets import load_dataset as load\n" + code
    assert judge({"main.py": code}) == ({"dataset-name-needs-owner": "error"} if is_error else {})


OLD = {"requirements.txt": PINS.replace(" ", "\n"), "train.py": IMPORT + "SFTConfig(warmup_ratio=1)"}


@pytest.mark.parametrize(
    ("remark", "owner", "is_own"),
    [("", "yourusername", True), ("Clone the repository:", "ann", True), ("Get the tool:", "ann", False)],
)
def test_a_clone_under_another_name(remark, owner, is_own):
    steps = block(
        f"git clone https://github.com/{owner}/old.git", "cd old", "pip install -r requirements.txt"
    )
    write({**OLD, "README.md": f"# App\n## Install\n{remark}{steps}"})
    assert ("README.md" in [each.label for each in read_stacks(["."])]) == is_own


def test_a_script_that_calls_the_setup_script(judge):
    files = {
        "run.sh": "bash tools/pod_setup.sh\npython train.py",
        "tools/pod_setup.sh": f"pip install {PINS}",
    }
    assert "error" in judge({"train.py": OLD["train.py"], **files}, "bash run.sh", "# App\n").values()


@pytest.mark.parametrize("step", ["pip install datasets", "pip install -r ../requirements.txt"])
def test_steps_that_are_only_for_a_tool_in_a_subfolder(judge, step):
    files = {**OLD, "clean/README.md": block(step)}
    assert "error" in judge(files, "python train.py", "# App\nSee [clean](clean/README.md).\n").values()


@pytest.mark.parametrize(("path", "is_checked"), [("new/train.py", True), ("legacy/train.py", False)])
def test_old_attempts_beside_a_readme_without_steps(check, path, is_checked):  # noqa: F811
    write({"README.md": "# App", "requirements.txt": OLD["requirements.txt"], path: OLD["train.py"]})
    assert ("error" in check(".").values()) == is_checked


@pytest.mark.parametrize(("remark", "is_checked"), [("Open try.ipynb.", True), ("", False)])
def test_a_notebook_with_pins_of_its_own_beside_the_list(check, remark, is_checked):  # noqa: F811
    cell = {"cell_type": "code", "source": ["!pip install vllm==0.7.2 torch==2.5.0"]}
    write(
        {
            "README.md": f"# App\n{remark}",
            "requirements.txt": "trl",
            "try.ipynb": json.dumps({"cells": [cell]}),
        }
    )
    assert ("unsatisfiable" in check(".")) == is_checked


@pytest.mark.parametrize(("name", "expected"), [("troubleshooting.py", None), ("train.py", "error")])
def test_a_python_2_tool_that_is_not_about_training(check, name, expected):  # noqa: F811
    write({"requirements.txt": PINS.replace(" ", "\n"), "run.sh": f"python {name}\n"})
    write({name: "print 'a'\n"})
    assert check(".").get("code-syntax-error") == expected


def test_a_dataset_without_an_owner_is_shown_with_its_call(envdoctor):
    write({"README.md": INSTALL + "## Training" + block("python main.py")})
    write(
        {
            "main.py": f"from datasets import load_dataset\nload_dataset('gsm8k')\n{IMPORT}SFTTrainer().train()\n"
        }
    )
    assert "main.py:2  load_dataset('gsm8k')" in envdoctor("check", ".").out


@pytest.mark.parametrize("folder", ["scripts", "unsloth"])
def test_a_folder_that_is_named_after_unsloth_does_not_hide_it(judge, folder):
    code = f"import unsloth\n{IMPORT}SFTTrainer('m', tokenizer=None).train()\n"
    install = "# App\n## Install" + block("pip install unsloth")
    assert KEYWORD not in judge({f"{folder}/train.py": code}, f"python {folder}/train.py", install)


def test_dpo_with_plain_arguments_that_the_script_completes(judge):
    code = """import transformers, trl
args = transformers.TrainingArguments()
args.model_init_kwargs = None
trl.DPOTrainer(model, args=args).train()
"""
    assert judge({"main.py": code}) == {}
    assert judge({"main.py": code.replace("model_init_kwargs", "seed")}) == {
        "trl-dpo-needs-own-config": "error"
    }


@pytest.mark.parametrize(
    ("loading", "is_error"),
    [
        ("AutoModel.from_pretrained(config.model_name_or_path)", False),
        ("AutoModel.from_pretrained(name, quantization_config=trl.get_quantization_config(config))", True),
        ("AutoModel.from_pretrained(name, **options(config.load_in_4bit))", True),
        ("AutoModel.from_pretrained(name, **config.__dict__)", True),
        ("other_package.load(config)", True),
    ],
)
@pytest.mark.parametrize("setting", ["--load_in_4bit", "--config job.yaml"])
def test_a_flag_counts_only_if_the_script_may_apply_it(judge, loading, setting, is_error):
    code = f"""import trl
from transformers import AutoModel
args, config = trl.TrlParser((trl.SFTConfig, trl.ModelConfig)).parse_args_and_config()
trl.SFTTrainer({loading}, args=args).train()
"""
    recipe = "model_name_or_path: Qwen/Qwen3-8B\nlearning_rate: 0.1\nload_in_4bit: true\n"
    files = {"main.py": code, "job.yaml": recipe}
    install = "# App\n## Install" + block(f"python -m venv .venv\npip install {PINS}")
    found = judge(files, f"python main.py {setting}", install)
    assert ("launch-needs-bitsandbytes" in found) == is_error


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("import app.job", "error"),
        ("try:\n    import app.job\nexcept Exception:\n    pass", None),
        ("", None),
    ],
)
def test_an_imported_module_that_no_python_can_parse(judge, start, expected):
    files = {"main.py": f"{start}\n{IMPORT}SFTTrainer(model).train()", "app/job.py": f"{IMPORT}try:\nx = 1\n"}
    assert judge(files).get("code-syntax-error") == expected


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("python $(SCRIPT)", "warning"),
        ("cd . && \\\n\tpython $(SCRIPT)", "warning"),
        ("ruff check $(SCRIPT)", "error"),
        ("python serve.py", "error"),
        ("python support.py", "error"),
    ],
)
def test_a_make_target_that_trains_under_another_name(judge, recipe, expected):
    files = {
        "Makefile": f"SCRIPT = finetune.py\nrun:\n\t{recipe}\n",
        "finetune.py": f"{IMPORT}SFTTrainer(model).train()",
        "train.py": f"{IMPORT}SFTConfig(warmup_ratio=1)",
    }
    assert list(judge(files, "make run").values()) == [expected]


@pytest.mark.parametrize(
    ("remark", "own", "expected"),
    [("", "LICENSE.txt", "warning"), ("", "NOTES.txt", "error"), ("Start with scorer.", "LICENSE", "error")],
)
def test_the_list_of_another_project_in_a_subfolder(check, remark, own, expected):  # noqa: F811
    write({"README.md": f"# App\n{remark}", "requirements.txt": PINS.replace(" ", "\n")})
    write({"scorer/README.md": "# Scorer", f"scorer/{own}": "Text"})
    write({"scorer/requirements.txt": "torch\ndatasets==2.5.2\npyarrow==21.0.0"})
    assert check(".")["datasets-pyarrow-extension-type"] == expected


@pytest.mark.parametrize(
    ("statement", "call"),
    [
        ("import app.compat as compat", "compat.SFTConfig"),
        ("from app import compat", "compat.SFTConfig"),
        ("import app.compat", "app.compat.SFTConfig"),
    ],
)
def test_a_class_that_is_reached_through_one_of_the_users_modules(judge, statement, call):
    files = {
        "main.py": "from app.job import run\nrun()\n",
        "app/compat.py": IMPORT,
        "app/job.py": f"{statement}\ndef run():\n    {call}(warmup_ratio=1)\n",
    }
    assert judge(files, "python main.py")[KEYWORD] == "error"


@pytest.mark.parametrize(
    ("line", "is_patch"),
    [
        ("torch.Tensor = None", True),
        ("if x: torch.Tensor = None", True),
        ("mask: torch.Tensor = None", False),
        ("mask: int | torch.Tensor = None", False),
    ],
)
def test_an_annotation_with_a_default_is_no_patch(line, is_patch):
    module = f"import torch\ndef run():\n    {line}\n"
    write({"requirements.txt": "torch==2.13.0", "train.py": "import helper", "helper.py": module})
    [stack] = read_stacks(["requirements.txt", "train.py"])
    assert bool(stack.code.patches) == is_patch


@pytest.mark.parametrize(
    ("command", "expected"), [("modal run cloud.py::train", None), ("python local.py", "error")]
)
def test_a_module_that_only_modal_runs_needs_nothing_from_the_local_install(judge, command, expected):
    job = "from trl import GRPOConfig, GRPOTrainer\ndef run():\n    args = GRPOConfig(use_vllm=True)\n"
    cloud = "import modal\nimage = modal.Image.debian_slim().pip_install('trl', 'vllm')\n"
    files = {
        "app/job.py": job + "    GRPOTrainer(args=args).train()\n",
        "cloud.py": cloud + "def train():\n    from app.job import run\n    run()\n",
        "local.py": "from app.job import run\nrun()\n",
    }
    install = (
        INSTALL.replace("trl==", "modal trl==") + "The trainer is in `app/job.py`, and `cloud.py` sends it.\n"
    )
    assert judge(files, command, install).get("launch-needs-vllm") == expected


def test_a_local_script_beside_the_readmes_modal_job_gives_no_error(judge):
    job = "from trl import GRPOConfig, GRPOTrainer\ndef build():\n"
    job += "    return GRPOTrainer(args=GRPOConfig(use_vllm=True))\n"
    cloud = "import modal\nimage = modal.Image.debian_slim().pip_install('trl', 'vllm')\n"
    files = {
        "app/job.py": job,
        "cloud.py": cloud
        + "def train():\n    from app.job import build\n    trainer = build()\n    trainer.train()\n",
        "train_local.py": "from app.job import build\ntrainer = build()\ntrainer.train()\n",
    }
    found = judge(files, "modal run cloud.py::train", INSTALL.replace("trl==", "modal trl=="))
    assert "error" not in found.values()


@pytest.mark.parametrize(("value", "is_on"), [("LoraConfig()", True), ("LoraConfig() if x else None", False)])
def test_an_adapter_that_the_trainer_always_gets_turns_on_peft(value, is_on):
    code = f"from peft import LoraConfig\nfrom trl import GRPOTrainer\nlora = {value}\n"
    write(
        {"train.py": code + "GRPOTrainer(peft_config=lora).train()\n", "run.sh": "accelerate launch train.py"}
    )
    [stack] = read_stacks(["run.sh"])
    assert ("launch.peft" in stack.jobs[0].values) == is_on


@pytest.mark.parametrize(("first", "expected"), [("import unsloth\n", None), ("", "error")])
def test_unsloth_rewrites_classes_only_for_the_scripts_that_import_it(judge, first, expected):
    files = {"main.py": f"{first}{IMPORT}SFTConfig(warmup_ratio=1)\n", "other.py": "import unsloth\n"}
    assert judge(files, "python main.py\npython other.py").get("launch-option-missing") == expected


def test_a_script_that_only_calls_the_training_function_of_a_module(check):  # noqa: F811
    script = "from app.job import run_dpo_training\nif __name__ == '__main__':\n    run_dpo_training()\n"
    job = f"{IMPORT}def run_dpo_training():\n    DPOConfig(warmup_ratio=1)\n"
    write(
        {
            "requirements.txt": PINS.replace(" ", "\n"),
            "app/__init__.py": "",
            "app/job.py": job,
            "stage1.py": script,
        }
    )
    assert check(".")["launch-option-missing"] == "error"


@pytest.mark.parametrize(
    ("files", "is_error"), [({}, True), ({"setup.py": ""}, False), ({"lib/setup.py": ""}, False)]
)
def test_a_readme_that_installs_a_project_that_does_not_exist(judge, files, is_error):
    steps = "git clone https://github.com/someone/App\ncd App\npip install -e ."
    found = judge({".git/HEAD": "", "main.py": "", **files}, install=INSTALL + block(steps))
    assert (found.get("invalid-requirement") == "error") == is_error


def test_an_environment_that_the_readme_only_activates_comes_from_the_file_of_that_name(judge):
    pins = "name: work\ndependencies:\n  - python=3.11\n  - pip:\n    - torch==2.6.0\n    - psutil\n    - pandas\n"
    steps = "# App\n## Install" + block(
        "conda activate work\npip install flash-attn==2.7.4.post1 --no-build-isolation"
    )
    found = judge({"environment.yml": pins, "main.py": "import pandas, torch\n"}, install=steps)
    assert found.keys().isdisjoint({"build-without-torch", "code-not-installed"})
