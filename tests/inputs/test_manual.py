"""Which jobs `check .` judges when the README shows how to train."""

import json

import pytest

from envdoctor.cli.main import main
from envdoctor.inputs.discovery.mentions import Mentions
from envdoctor.inputs.stacks import read_stacks
from tests.inputs.test_guides import block
from tests.inputs.test_installs import _in_empty_folder, steps  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

INSTALL = "# App\n## Install" + block("pip install torch==2.6.0 transformers==4.51.3 accelerate==1.6.0")
GOOD = "from transformers import Trainer\nTrainer().train()\n"
BAD = "from transformers import AdamW, Trainer\nTrainer().train()\n"
FILES = ["run.sh", "a/run.sh", "a/b/go_7b.sh", "a/b/go_14b.sh", "pkg/cli/train.py", "x/only.py"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bash run.sh", {"run.sh"}),
        ("cd x\npython only.py", {"x/only.py"}),
        ("[run.sh](https://host.example/me/app/blob/main/a/run.sh)", {"a/run.sh"}),
        ("bash $HOME/app/a/b/go_<7b|14b>.sh.", {"a/b/go_7b.sh", "a/b/go_14b.sh"}),
        ("bash a/b/<go_7b|other>.sh", {"a/b/go_7b.sh"}),
        ("python -m pkg.cli.train", {"pkg/cli/train.py"}),
        ("python moved/only.py", {"x/only.py"}),
        ("运行`a/run.sh`即可", {"a/run.sh"}),
        ("Edit each *.sh file, and curl https://host.example/run.sh", set()),
    ],
)
def test_the_files_that_a_text_names(text, expected):
    assert Mentions(".", FILES).find_files(text, "") == expected


@pytest.mark.parametrize(
    ("readme", "severity"),
    [
        ("", "error"),
        ("## Training" + block("python train.py"), "warning"),
        (
            "## Training" + block("python train.py", "torchrun --nproc_per_node=<n> \\\n  other/train.py"),
            "error",
        ),
        ("## Training" + block("bash other/start.sh"), "error"),
        ("See [the guide](docs/training.md).", "error"),
        (
            "## Training" + block("python train.py") + "## Evaluation" + block("bash other/start.sh"),
            "warning",
        ),
    ],
)
def test_only_the_code_that_the_readme_leads_to_gives_errors(check, readme, severity):  # noqa: F811
    write(
        {
            "README.md": INSTALL + readme,
            "train.py": GOOD,
            "other/train.py": BAD,
            "other/start.sh": "torchrun other/train.py",
            "docs/training.md": block("python other/train.py"),
        }
    )
    assert check(".").get("code-missing-name") == severity


@pytest.mark.parametrize(
    ("path", "other", "severity"),
    [
        ("scripts/train_72b.py", "", "warning"),
        ("eval/train.py", "", None),
        ("verl/train.py", "", None),
        ("cold_start/examples/train.py", "", None),
        ("part/train.py", "part/requirements.txt", None),
    ],
)
def test_which_other_scripts_are_judged(check, path, other, severity):  # noqa: F811
    write({"README.md": INSTALL + block("python train.py"), "train.py": GOOD, path: BAD})
    write({other: "transformers==4.40.0"} if other else {})
    assert check(".").get("code-missing-name") == severity


def test_another_launch_script_gives_a_warning_and_no_change_of_versions(capsys):
    write({"README.md": INSTALL + block("python train.py"), "train.py": GOOD})
    write({"big.py": "from transformers import top_k_top_p_filtering\n" + BAD})
    write({"scripts/72b.sh": "torchrun big.py \\ \n  --lr 1\n"})
    assert main(["check", ".", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    warnings = {each["rule"]: each for each in report["findings"] if each["severity"] == "warning"}
    assert [each["severity"] for each in report["findings"]].count("warning") == 2
    assert warnings.keys() == {"code-missing-name", "launch-space-after-backslash"}
    assert all("README does not lead" in each["trigger"] and not each["pins"] for each in warnings.values())


def test_a_failed_install_hides_the_faults_of_versions_that_it_leaves_open(check):  # noqa: F811
    commands = ("pip install vllm==0.7.3", "pip install trl av==14.3.0")
    write({"README.md": block(*commands, "python train.py"), "train.py": GOOD})
    found = check(".")
    assert (found["unsatisfiable"], found["built-for-other-torch"]) == ("error", "note")


def test_a_folder_that_lies_one_level_deeper_is_found():
    write({"README.md": block("cd Lib", "pip install -r a.txt"), "src/Lib/a.txt": "trl==0.15.1"})
    write({"src/Lib/setup.py": ""})
    assert [steps(each) for each in read_stacks(["."])] == [["trl==0.15.1"]]


def test_the_options_of_a_command_in_the_readme_are_checked(check):  # noqa: F811
    code = "from transformers import HfArgumentParser, TrainingArguments\n"
    code += "HfArgumentParser((TrainingArguments,)).parse_args_into_dataclasses()\n"
    command = block("torchrun train.py \\\n  --output_dir <your folder> \\\n  --evaluation_strategy no")
    write({"README.md": INSTALL + command, "train.py": code})
    assert check(".")["code-unknown-option"] == "error"


def test_a_flag_that_the_script_takes_from_argv_itself_is_not_unknown(check):  # noqa: F811
    code = "import sys\nfrom transformers import HfArgumentParser, TrainingArguments\n"
    code += "parser = HfArgumentParser((TrainingArguments,))\nif sys.argv[1] == '--config':\n"
    code += "    parser.parse_yaml_file(sys.argv[2])\nelse:\n    parser.parse_args_into_dataclasses()\n"
    write({"README.md": INSTALL + block("torchrun train.py --config a.yaml"), "train.py": code})
    assert "code-unknown-option" not in check(".")


def test_a_step_in_the_section_about_training_is_part_of_the_install():
    write({"README.md": INSTALL + "## Data\n## Fine-tuning" + block("pip install deepspeed")})
    [stack] = read_stacks(["."])
    assert (steps(stack)[-1], stack.assumption) == ("deepspeed", "")


def test_an_environment_for_evaluation_is_optional():
    write({"README.md": INSTALL + block("conda create -n app_eval python=3.10", "pip install vllm")})
    assert [bool(stack.assumption) for stack in read_stacks(["."])] == [False, True]


def test_a_setting_that_the_readme_does_not_show_gives_a_note(check):  # noqa: F811
    readme = block("pip install torch==2.10.0 deepspeed==0.18.7")
    write({"README.md": readme})
    assert check(".")["deepspeed-zero3-torch210-nan"] == "warning"
    write({"README.md": readme + block("deepspeed train.py"), "train.py": "import deepspeed\nx.backward()"})
    assert check(".")["deepspeed-zero3-torch210-nan"] == "note"


def test_the_steps_after_docker_run_are_on_top_of_the_image(check):  # noqa: F811
    write({"README.md": block("docker run -it me/image", "pip install vllm==0.7.3")})
    assert check(".")["vllm-old-with-transformers5"] == "warning"


def test_an_image_that_is_offered_as_another_way_is_not_under_the_steps(check):  # noqa: F811
    readme = "# App\n## Install\n### Docker" + block("docker run -it me/image") + "### Locally"
    write({"README.md": readme + block("pip install vllm==0.7.3")})
    assert check(".")["vllm-old-with-transformers5"] == "error"


def test_a_wheel_for_windows_is_left_out():
    write({"README.md": INSTALL + "On Windows with CUDA 12:" + block("pip install bitsandbytes==0.39.1")})
    assert [len(stack.installs) for stack in read_stacks(["."])] == [1]


def test_an_optional_step_that_breaks_the_environment_gives_one_warning(capsys):
    pins = "pip install torch==2.1.2 transformers==4.37.2 deepspeed==0.12.2 numpy==1.26.4"
    readme = "# App\n## Install" + block(pins, "python train.py") + "## Serving"
    write({"README.md": readme + block("pip install numpy==2.0.0 transformers==5.1.0"), "train.py": GOOD})
    main(["check", ".", "--format", "json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    optional = [each["severity"] for each in findings if "optional step" in each["trigger"]]
    assert optional.count("warning") == 1 < len(optional)


@pytest.mark.parametrize(
    ("more", "code", "severity"),
    [("", GOOD, "warning"), ("", BAD, "warning"), (" torchvision==0.23.0", GOOD, "note")],
)
def test_a_later_fault_is_a_note_only_if_the_fix_of_an_error_removes_it(check, more, code, severity):  # noqa: F811
    pins = f"torch==2.7.0 transformers==4.51.3 accelerate==1.6.0{more}".replace(" ", "\n")
    readme = block("pip install -r requirements.txt", "torchrun --nproc_per_node 8 train.py")
    write({"README.md": readme, "train.py": code, "requirements.txt": pins})
    assert check(".")["torch-270-nonblocking-hang"] == severity


@pytest.mark.parametrize(
    ("transformers", "line", "severity"),
    [
        ("transformers>=4.51", "from transformers import AdamW", "warning"),
        ("transformers==4.51.3", "from transformers import AdamW", "note"),
        ("'transformers<4.52'", "from transformers import Qwen3VLModel", "note"),
    ],
)
def test_a_line_under_a_condition_fails_only_if_a_later_release_broke_it(check, transformers, line, severity):  # noqa: F811
    readme = block(f"pip install torch {transformers} accelerate", "python train.py")
    write({"README.md": readme, "train.py": f"import os\nif os.getenv('A'):\n    {line}\n{GOOD}"})
    assert check(".")["code-missing-name"] == severity


@pytest.mark.parametrize(
    ("words", "command", "first"),
    [
        ("Next, install PyTorch `v2.2.2` for your CUDA.", "pip install trl", "torch==2.2.2"),
        ("Make sure torch 2.1.2 and cuda 12.1 is installed", "pip install trl", "torch==2.1.2"),
        ("First install [PyTorch](https://host.example).", "pip install trl", "torch"),
        ("First install PyTorch 2.2.2.", "pip install torch==2.6.0", "torch==2.6.0"),
        ("This will also install PyTorch 2.6.0.", "pip install trl", "trl"),
    ],
)
def test_a_step_in_words_installs_torch(words, command, first):
    write({"README.md": f"# App\n## Install\n{words}" + block(command)})
    [stack] = read_stacks(["."])
    assert steps(stack)[0] == first


def test_a_reader_adds_a_missing_flag():
    write({"README.md": block("pip install requirements.txt"), "requirements.txt": "trl==0.15.1"})
    assert [steps(each) for each in read_stacks(["."])] == [["trl==0.15.1"]]


def test_a_list_that_is_named_only_for_reference_gives_notes(check):  # noqa: F811
    readme = INSTALL + "We used requirements.txt." + block("python train.py")
    write({"README.md": readme, "train.py": GOOD, "requirements.txt": "vllm==0.7.3"})
    assert check(".")["vllm-old-with-transformers5"] == "note"


def test_a_second_set_of_steps_starts_where_the_first_did():
    again = ("conda create -n a python=3.10", "cd pkg", "pip install -r requirements.txt", "cd sub")
    write({"README.md": "## Install" + block(*again) + block(*again), "pkg/sub/a.txt": ""})
    write({"pkg/requirements.txt": "trl==0.15.1"})
    assert {tuple(steps(each)) for each in read_stacks(["."])} == {("trl==0.15.1",)}


def test_a_clone_that_has_the_name_of_the_title_is_the_repository_itself():
    commands = ("git clone https://host.example/me/Open-Video.git", "cd Open-Video", "pip install -r a.txt")
    write({"README.md": "# Open Video" + block(*commands), "a.txt": "trl==0.15.1"})
    assert [steps(each) for each in read_stacks(["."])] == [["trl==0.15.1"]]


@pytest.mark.parametrize(
    ("clone", "later", "end"),
    [
        ("", "", "trl.git"),
        ("-b v0.15.1 ", "", "trl.git@v0.15.1"),
        ("", "git checkout 69ad852", "trl.git@69ad852"),
    ],
)
def test_a_clone_is_installed_as_it_is_checked_out(clone, later, end):
    commands = (f"git clone {clone}https://github.com/huggingface/trl.git", "cd trl", later, "pip install .")
    write({"README.md": block(*commands)})
    [stack] = read_stacks(["."])
    assert [each.url.rpartition("/")[2] for each in stack.requirements] == [end]


def test_without_steps_only_an_extra_that_adds_to_the_stack_is_installed():
    extras = "[project.optional-dependencies]\ntorch=['torch==2.1.2']\nfast=['vllm']"
    write({"README.md": block("python train.py"), "train.py": GOOD})
    write({"pyproject.toml": f"[project]\nname='app'\ndependencies=['transformers']\n{extras}"})
    unused = {each.label for each in read_stacks(["."]) if each.is_unused}
    assert unused == {"pyproject.toml[torch]"}


def test_a_tool_with_its_own_environment_is_not_judged_on_the_first(check):  # noqa: F811
    first = block(
        "conda create -n app python=3.10", "pip install torch==2.6.0 transformers==4.51.3 accelerate"
    )
    second = block("conda create -n tool python=3.12", "pip install tool", "python tool/quantize.py")
    readme = f"# App\n## Install{first}{second}## Training" + block("python train.py")
    write({"README.md": readme, "train.py": GOOD, "tool/quantize.py": "from transformers import AdamW"})
    assert check(".")["code-missing-name"] == "note"


def test_the_cd_after_a_clone_does_not_enter_a_package_of_the_same_name():
    commands = ("git clone https://host.example/me/app.git", "cd app", "pip install -r a.txt")
    write({"README.md": "# app" + block(*commands), "a.txt": "trl==0.15.1", "app/__init__.py": ""})
    assert [steps(each) for each in read_stacks(["."])] == [["trl==0.15.1"]]


def test_an_environment_that_installs_none_of_the_files_is_optional():
    own = block("conda create -n app python=3.10", "pip install -r a.txt")
    write({"README.md": own + block("conda create -n judge python=3.10", "pip install vllm"), "a.txt": "trl"})
    assert [bool(stack.assumption) for stack in read_stacks(["."])] == [False, True]


def test_a_program_at_a_path_of_the_authors_machine_is_found():
    write(
        {
            "README.md": INSTALL + block("bash run.sh"),
            "run.sh": "torchrun /home/me/app/a/go.py",
            "a/go.py": GOOD,
        }
    )
    assert [job.files for stack in read_stacks(["."]) for job in stack.jobs] == [{"a/go.py"}]


def test_a_saved_freeze_is_not_the_install_of_the_readme(check):  # noqa: F811
    freeze = "".join(f"a{number:02}==1.0\n" for number in range(20)) + "transformers==5.1.0\nvllm==0.7.3\n"
    write({"README.md": INSTALL + block("python train.py"), "train.py": GOOD, "old/pip_freeze.txt": freeze})
    assert check(".")["vllm-old-with-transformers5"] == "note"
    assert check("old/pip_freeze.txt")["vllm-old-with-transformers5"] == "error"


def test_a_program_that_is_not_in_sight_is_no_use_of_torchaudio(check):  # noqa: F811
    pins = "pip install torch==2.6.0 torchaudio==2.11.0 transformers==4.51.3 accelerate"
    write({"README.md": block(pins, "bash run.sh"), "train.py": GOOD})
    write({"run.sh": "torchrun train.py\ntorchrun /elsewhere/other.py"})
    assert check(".")["companion-of-other-build"] == "note"


def test_the_readme_of_a_copied_framework_is_not_checked():
    readme = INSTALL + "We include [the framework](lib/README.md)." + block("python train.py")
    write({"README.md": readme, "train.py": GOOD, "lib/README.md": block("pip install vllm==0.7.3")})
    write({"lib/pyproject.toml": "[project]\nname='verl'\ndependencies=['torch']"})
    assert {each.label for each in read_stacks(["."])} == {"README.md"}
