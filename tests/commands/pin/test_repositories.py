"""`pin` on the files of real training repositories: wrong names, freezes, and imports that no file lists."""

import json
import os
import re
import subprocess
from itertools import count
from pathlib import Path

import pytest

from envdoctor.commands.pin import uv
from envdoctor.commands.pin.imports import list_additions
from envdoctor.commands.pin.request import make_request
from envdoctor.commands.pin.run import _check, resolve_pins
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Facts
from tests import tiny
from tests.commands.pin.index import pages_of, serving_pages, wheel
from tests.commands.pin.test_command import COVERED, OUTSIDE, TARGET, index, lines, marking_sdist, use_rules  # noqa: F401
from tests.tiny import release

KNOWN = {name: [release("1.0"), release("9.0")] for name in ("wandb", "pillow", "opencv-python", "private")}
LINUX_WHEEL = "py3-none-manylinux_2_17_x86_64.whl"


def page(name, *filenames):
    files = [
        {
            "filename": each,
            "url": f"/files/{each}",
            "hashes": {},
            "upload-time": f"2025-0{month}-01T00:00:00Z",
        }
        for month, each in zip((1, 6, 9), filenames, strict=False)
    ]
    return json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": files}).encode()


@pytest.fixture
def pin(envdoctor, index, monkeypatch):  # noqa: F811
    pages = pages_of(COVERED | OUTSIDE | KNOWN | {"peft": [release("1.0")]})
    pages |= pages_of({"limiting": [release("1.0", "small<1.1"), release("20.0")]})
    pages |= pages_of({"bounding": [release("1.0", "engine<1.1"), release("20.0", "engine<1.1")]})
    pages |= pages_of({"faiss-cpu": [release("1.0")], "serving": [release("1.0", "engine")]})
    pages |= pages_of({"wrapping": [release("1.0", "native")], "choosy": [release("1.0", "helper>1")]})
    pages["/simple/native/"] = page(
        "native", "native-1.0.tar.gz", f"native-2.0-{LINUX_WHEEL}", f"native-3.0-{LINUX_WHEEL}"
    )
    pages |= {
        f"/files/native-{each}-{LINUX_WHEEL}": wheel("native", release(each)) for each in ("2.0", "3.0")
    }
    pages["/simple/kernel/"] = page("kernel", "kernel-1.0.tar.gz")
    pages |= {f"/files/{name}-1.0.tar.gz": marking_sdist(name) for name in ("native", "kernel")}

    def run(requirements, code="", *flags):
        Path("requirements.txt").write_text(f"trainer==1.0\npeft\n{requirements}\n")
        if code:
            Path("train.py").write_text(f"{code}\n")
        return envdoctor("pin", "-r", "requirements.txt", *TARGET, *flags)

    with serving_pages(pages) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple")
        yield run


def test_an_imported_package_is_added_and_shown_but_a_name_is_never_guessed(pin):
    done = pin(
        "opencv-python", "import wandb, cv2, private\ntry:\n    import PIL\nexcept ImportError:\n    pass"
    )
    assert {line.partition("==")[0] for line in lines(done.out)} & {*KNOWN, "opencv-python-headless"} == {
        "wandb",
        "opencv-python",
    }
    assert "added wandb: train.py:1 imports wandb" in done.err
    assert "imports private (train.py:1), which no pinned package" in done.err


@pytest.mark.parametrize("source", [(".",), ("-r", "requirements.txt")])
def test_a_repository_that_lists_nothing_gets_what_its_training_code_imports(envdoctor, source):
    if "-r" in source:
        Path("requirements.txt").write_text("# to do\n")
    assert "holds no requirements" in envdoctor("pin", *source, *TARGET, "--offline").err
    Path("train.py").write_text(
        "import peft, wandb, private\nfrom transformers import Trainer\nTrainer().train()\n"
    )
    done = envdoctor("pin", *source, *TARGET, "--offline")
    names = {line.partition("==")[0] for line in lines(done.out)}
    assert names & {"peft", "transformers", "wandb", "private"} == {"peft", "transformers", "wandb"}
    assert "added wandb: train.py:1 imports wandb" in done.err


def test_a_folder_is_pinned_from_its_training_list_and_not_from_that_of_its_server(envdoctor):
    Path("README.md").write_text("```sh\npip install -r requirements.txt\n```\n")
    Path("requirements.txt").write_text("fastapi\npydantic\n")
    Path("requirements-train.txt").write_text("trl==0.19.1\n")
    assert "trl==0.19.1" in lines(envdoctor("pin", ".", *TARGET, "--offline").out)


def test_an_import_that_fits_no_stack_does_not_keep_the_others_out(pin):
    done = pin("", "import wandb, einops")
    assert (done.status, "wandb==1.0" in lines(done.out), "imports einops" in done.err) == (0, True, True)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (
            "transformers.Trainer(args=transformers.TrainingArguments('o', report_to='wandb')).train()",
            "wandb",
        ),
        ("from accelerate.utils import DummyOptim", "deepspeed"),
    ],
)
def test_a_package_that_the_job_needs_without_importing_it_is_added(code, name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("requirements.txt").write_text("transformers==4.51.3\naccelerate==1.6.0\ntorch==2.6.0\n")
    Path("train.py").write_text(f"import transformers\n{code}\n")
    matrix = load_matrix()
    request = make_request([], ["requirements.txt"], tiny.TARGET, Facts(), matrix)
    pins = resolve_pins(request, matrix, offline=True)
    pins = pins._replace(report=_check(request, pins.versions, matrix, complete=True))
    assert [one.new.name for one in list_additions(pins, matrix)] == [name]


def test_flash_attn_is_added_for_a_job_that_needs_it_though_it_must_be_built(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("requirements.txt").write_text("transformers==5.10.1\naccelerate==1.13.0\ntorch==2.12.0\n")
    Path("train.py").write_text(
        "from transformers import AutoModelForCausalLM, Trainer\n"
        "model = AutoModelForCausalLM.from_pretrained('m', attn_implementation='flash_attention_2')\n"
        "Trainer(model=model).train()\n"
    )
    matrix = load_matrix()
    request = make_request([], ["requirements.txt"], tiny.TARGET, Facts(), matrix)
    versions = request.existing_versions
    pins = resolve_pins(request, matrix, offline=True)
    pins = pins._replace(versions=versions, report=_check(request, versions, matrix, complete=True))
    assert [one.new.name for one in list_additions(pins, matrix)] == ["flash-attn"]


def test_an_edit_in_place_keeps_wrong_lines_as_comments(pin, envdoctor):
    wrong = ["PIL  # images", "json", "python-apt==2.4.0+ubuntu4", "gone==1.0"]
    conda = "helper @ file:///croot/helper_1666125593642/work"
    done = pin("\n".join([*wrong, conda]), "import os", "-o", "requirements.txt")
    text = Path("requirements.txt").read_text()
    assert {*(f"# {line}" for line in wrong), "pillow==1.0", "helper==1.0"} <= set(text.splitlines())
    for words in ("changed pil to pillow", "left out json", "left out python-apt", "left out gone==1.0"):
        assert words in done.err
    assert (
        envdoctor("pin", "-r", "requirements.txt", "-o", "requirements.txt", *TARGET).err
        == "no pin changed\n"
    )


@pytest.mark.parametrize("code", ["", "import gone"])
def test_a_name_that_the_index_lacks_is_refused_if_the_job_may_need_it(pin, code):
    done = pin("gone==1.0", code)
    assert (done.status, "gone" in done.err) == (1, True)


@pytest.mark.parametrize(("line", "is_built"), [("native==1.0", False), ("native", True)])
def test_a_release_that_must_be_compiled_gives_way_to_the_first_with_a_wheel(pin, line, is_built):
    assert "native==2.0" in lines(pin(line).out)
    assert Path("MARK").exists() == is_built


def test_a_package_that_cannot_be_built_is_left_for_afterwards(pin):
    done = pin("kernel==1.0")
    assert (done.status, "kernel" in done.out) == (0, False)
    assert "left out kernel==1.0: it cannot be built" in done.err


def commit(files, date):
    for name, text in files.items():
        Path(name).write_text(text)
    environ = os.environ | {"GIT_COMMITTER_DATE": f"{date}T12:00:00Z"}
    for command in (["init", "-q"], ["add", *files], ["commit", "-qm", "a"]):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        subprocess.run(["git", *identity, *command], check=True, env=environ)


def test_an_old_project_s_pins_are_repaired_and_its_own_line_is_left_for_afterwards(
    pin, envdoctor, monkeypatch
):
    project = '[project]\nname = "ours"\ndependencies = ["trainer==1.0", "engine==1.2"]\n'
    commit({"pyproject.toml": project}, "2025-03-01")
    assert envdoctor("pin", "-r", "pyproject.toml", *TARGET).status == 1
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    done = envdoctor("pin", "-r", "pyproject.toml", *TARGET)
    assert ("engine==1.1" in lines(done.out), "-e ." in lines(done.out)) == (True, False)
    assert "pip install --no-deps -e ." in done.err


@pytest.mark.parametrize(
    ("line", "name", "version"),
    [
        ("torch==2.1.2+cu118", "torch", "2.1.2"),
        ("-f https://download.pytorch.org/whl/cu118/torch/\ntorch==2.1.2+cu118", "torch", "2.1.2+cu118"),
        ("torch==2.1.2+cpu", "torch", "2.1.2+cpu"),
        ("torch @ file:///gone/torch-2.1.2%2Bcu118-cp310-cp310-linux_x86_64.whl", "torch", "2.1.2"),
        ("pytorch==2.1.2", "torch", "2.1.2"),
        ("transformers==4.38.0.dev0", "transformers", "4.38.0"),
        ("git+https://github.com/huggingface/peft.git", "peft", "0.8.0"),
        ("git+https://github.com/huggingface/peft.git@1234abc", "peft", None),
        ("git+https://github.com/someone/peft.git", "peft", None),
    ],
)
def test_a_line_becomes_the_release_that_it_meant_when_the_code_last_changed(
    line, name, version, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    commit({"requirements.txt": f"{line}\naccelerate\n", "train.py": "import accelerate\n"}, "2024-01-10")
    commit({"README.md": "Our paper was accepted.\n"}, "2026-12-01")
    request = make_request([], ["requirements.txt"], tiny.TARGET, Facts(), load_matrix())
    assert (request.last_change, request.existing[name].version) == ("2024-01-10", version)


def test_an_old_repository_s_range_gives_way_only_if_nothing_meets_it(pin, monkeypatch):
    commit({"train.py": "import os\n"}, "2025-03-01")
    assert pin("engine>=1.2,<2\nsmall<1.1\ntrainer<2").status == 1
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    done = pin("engine>=1.2,<2\nsmall<1.1\ntrainer<2")
    assert {"trainer==1.0", "engine==1.1", "small==1.0"} <= set(lines(done.out))
    assert "changed engine<2,>=1.2 to engine: no working stack" in done.err


def test_a_private_package_s_missing_file_is_not_looked_for_on_the_index(pin, monkeypatch):
    commit({"train.py": "import os\n"}, "2025-03-01")
    line = "private @ file:///gone/private-1.0-py3-none-any.whl"
    assert line in lines(pin(line).out)
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    done = pin(line)
    assert ("private" in done.out, "left out private: the path is not" in done.err) == (False, True)


def test_only_the_range_that_conflicts_gives_way(pin, monkeypatch):
    commit({"train.py": "import os\n"}, "2025-03-01")
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    done = pin("helper<2\nwandb>=10")
    assert {"helper==1.0", "wandb==1.0"} <= set(lines(done.out))
    assert "changed wandb>=10 to wandb: no working stack" in done.err


def test_an_open_helper_gives_way_before_the_date_does(pin):
    assert {"limiting==1.0", "small==1.0", "helper==1.0"} <= set(lines(pin("limiting\nsmall").out))


def test_the_code_beside_a_named_file_is_read_though_the_readme_leads_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    os.makedirs("sft/training")
    os.mkdir("tutorial")
    files = {
        "README.md": "See [the tutorial](tutorial/README.md) and [SFT](sft/README.md).\n",
        "tutorial/README.md": "# Train\n```\npip install torch\npython train.py\n```\n",
        "tutorial/train.py": "import torch\n",
        "sft/README.md": "# Install\n```\npip install -r requirements.txt\n```\n",
        "sft/requirements.txt": "trl==0.17.0\n",
        "sft/training/run.py": "from trl import SFTTrainer, clone_chat_template\nSFTTrainer('m').train()\n",
    }
    commit(files, "2025-09-16")
    request = make_request([], ["sft/requirements.txt"], tiny.TARGET, Facts(), load_matrix())
    assert resolve_pins(request, load_matrix(), offline=True).versions["trl"].startswith("0.19.")


def test_a_command_whose_meaning_is_not_clear_is_named_as_one(pin):
    done = pin("pip install small --index-url http://localhost/simple")
    assert (done.status, "requirements.txt:3: this is a command" in done.err) == (2, True)


@pytest.mark.parametrize("line", ["!pip install -U 'small==1.0' wandb", "small=1.0", "small 1.0"])
def test_a_mistyped_line_is_read_as_it_was_meant(pin, line):
    done = pin(line)
    assert "small==1.0" in lines(done.out)
    assert re.search(rf"changed `?{re.escape(line)}`? to small==1.0", done.err)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wandb, pillow", "changed `wandb, pillow` to wandb and pillow: pip does"),
        (
            "wandb,pillow\nsmall=1.0",
            "changed `wandb,pillow` to wandb and pillow; small=1.0 to small==1.0: pip",
        ),
        ("Data, and tools\n```", "left out `Data, and tools`, ```: this is not"),
    ],
)
def test_a_corrected_line_is_named_once_and_set_apart(pin, text, message):
    assert message in pin(text).err


@pytest.mark.parametrize("header", ["", "# This file may be used to create an environment using:\n"])
def test_an_export_of_conda_keeps_the_packages_of_the_index(monkeypatch, tmp_path, header):
    monkeypatch.chdir(tmp_path)
    Path("requirements.txt").write_text(
        header
        + "_libgcc_mutex=0.1=main\nyaml=0.2.5=h7b6447c_0\n"
        + "pytorch=2.2.0=py3.10_cuda12.1_cudnn8.9.2_0\ntrl=0.8.6=pypi_0\n"
    )
    Path("train.py").write_text("import trl\n")
    request = make_request([], ["requirements.txt"], tiny.TARGET, Facts(), load_matrix())
    assert request.existing_versions == {"torch": "2.2.0", "trl": "0.8.6"}
    assert (request.unchecked[0][0], list(request.job.code.files)) == ("_libgcc_mutex and yaml", ["train.py"])


@pytest.mark.parametrize("install", ["-r requirements.txt", "torch transformers"])
def test_every_training_script_must_import_whatever_the_readme_says(install, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    script = "import transformers, {}\ntransformers.Trainer().train()\n"
    files = {"train.py": script.format("wandb"), "train_dpo.py": script.format("einops")}
    files["README.md"] = f"# Train\n```\npip install {install}\npython train.py\n```\n"
    commit({**files, "requirements.txt": "transformers==4.51.3\naccelerate\n"}, "2025-05-01")
    request = make_request([], ["requirements.txt"], tiny.TARGET, Facts(), load_matrix())
    additions = list_additions(resolve_pins(request, load_matrix(), offline=True), load_matrix())
    assert {one.new.name for one in additions} == {"wandb", "einops"}


@pytest.mark.parametrize("line", ["native", "native>=0.5,<3"])
def test_an_old_repository_s_open_package_gets_a_wheel_and_nothing_is_built(pin, line, monkeypatch):
    commit({"train.py": "import os\n"}, "2025-03-01")
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    assert "native==2.0" in lines(pin(line).out)
    assert not Path("MARK").exists()


def test_the_date_stays_when_a_package_outside_the_matrix_limits_the_stack(pin, monkeypatch):
    commit({"train.py": "import os\n"}, "2025-03-01")
    monkeypatch.setattr("envdoctor.commands.pin.request._INACTIVE_DAYS", 1)
    assert {"bounding==1.0", "helper==1.0"} <= set(lines(pin("bounding\nengine").out))


@pytest.mark.parametrize(
    "text",
    [
        "```txt\nsmall==1.0\nwandb\n```",
        "cat > requirements.txt << 'newcomer'\nsmall==1.0\nwandb\nnewcomer",
        '@"\nsmall==1.0\nwandb\n"@ | Out-File requirements.txt',
        "Core libraries:\n- small==1.0\n* wandb (for logs)",
        '"small==1.0",\n"wandb",',
        "small==1.0, wandb",
        "small==1.0#why\nwandb==latest",
        "// Libraries\nsmall==1.0 wandb=>1.0",
    ],
)
def test_a_list_is_read_without_the_text_around_it(pin, text):
    assert lines(pin(text).out) == lines(pin("small==1.0\nwandb").out) != []


@pytest.mark.parametrize("flags", [(), ("--offline",)])
def test_a_file_that_pip_refuses_is_repaired_in_place(pin, envdoctor, flags):
    wrong = ["cat > requirements.txt << EOF", "Core libraries:", "small=1.0  # ours", "wandb, pillow", "EOF"]
    done = pin("\n".join(["# Ask first.", *wrong]), "", "-o", "requirements.txt", *flags)
    text = Path("requirements.txt").read_text()
    assert text.splitlines()[2:8] == ["# Ask first.", *(f"# {line}" for line in wrong)]
    assert (done.status, "small==1.0" in lines(text)) == (0, True)
    assert {"wandb", "pillow"} <= {line.partition("==")[0] for line in lines(text)}
    again = envdoctor("pin", "-r", "requirements.txt", "-o", "requirements.txt", *TARGET, *flags)
    assert (again.status, Path("requirements.txt").read_text()) == (0, text)


def test_a_corrected_name_that_gets_no_pin_offline_stays_in_the_file(pin):
    pin("sklearn", "", "-o", "requirements.txt", "--offline")
    assert {"# sklearn", "scikit-learn"} <= set(Path("requirements.txt").read_text().splitlines())


def test_a_folder_with_a_mistyped_line_names_the_way_to_read_it(pin, envdoctor):
    pin("small=1.0", "", "--offline")
    assert "requirements.txt:3" in (error := envdoctor("pin", ".", *TARGET).err) and "with -r" in error


def test_a_file_that_pip_refuses_keeps_its_comments_in_a_new_file(pin):
    assert "wandb==1.0  # for logs" in pin("small=1.0\nwandb  # for logs").out


@pytest.mark.parametrize("line", ["wandb is optional", "wandb private", "Needs CUDA 12", "-bsmall==1.0"])
def test_a_line_that_may_hold_a_requirement_is_never_dropped(pin, line):
    done = pin(line)
    assert (done.status, "requirements.txt:3" in done.err) == (2, True)


def test_an_unused_source_release_in_conda_s_export_is_not_built(pin):
    done = pin("kernel=1.0=pypi_0", "import os")
    assert "left out kernel==1.0: the file lists a whole system" in done.err
    assert not Path("MARK").exists()


def test_a_system_s_old_tool_gets_a_wheel_if_another_package_needs_it(pin):
    done = pin("native=1.0=pypi_0\nwrapping=1.0=pypi_0", "import os")
    assert ("native==2.0" in lines(done.out), Path("MARK").exists()) == (True, False)


def test_a_system_s_package_is_not_replaced_by_other_software_of_its_name(pin):
    done = pin("private=5.0=pypi_0\npillow=5.0=pypi_0", "import os")
    assert ("private" in done.out, "pillow==9.0" in lines(done.out)) == (False, True)


def test_the_index_is_not_asked_again_for_what_it_has_answered(pin, monkeypatch):
    calls, compile_once = [], uv.Uv.compile

    def record(self, requirements, flags=(), files={}):  # noqa: B006
        calls.append((requirements, flags))
        return compile_once(self, requirements, flags, files)

    monkeypatch.setattr(uv.Uv, "compile", record)
    done = pin("choosy==1.0\nhelper==1.0", "import wandb")
    assert {"choosy==1.0", "helper==9.0", "wandb==1.0"} <= set(lines(done.out))
    with_old_helper = [flags for requirements, flags in calls if "helper==1.0" in requirements]
    assert sum("--no-deps" in flags for flags in with_old_helper) == with_old_helper.count([]) == 1


def test_a_module_s_name_that_the_index_lacks_gives_way_to_its_package(pin):
    done = pin("faiss", "import faiss")
    assert ("faiss-cpu==1.0" in lines(done.out), "left out faiss: this is a module" in done.err) == (
        True,
        True,
    )


def test_a_long_list_keeps_each_pin_that_the_index_has(pin, monkeypatch):
    monkeypatch.setattr("envdoctor.commands.pin.wheels._NAMES_PER_RUN", 2)
    done = pin("gone==1.0\nhelper==9.0\nlost==1.0\npillow==9.0\nwandb==9.0", "import os")
    assert {"helper==9.0", "pillow==9.0", "wandb==9.0"} <= set(lines(done.out))
    assert "left out gone==1.0, lost==1.0" in done.err


@pytest.mark.parametrize(
    ("line", "fault", "expected"),
    [
        ("wandb==1.0", "wandb<9.0", "wandb==9.0"),
        ("wandb", "wandb<9.0", "wandb==9.0"),
        ("wandb==9.0", "wandb>=2", "wandb==1.0"),
        ("wandb==1.0", "wandb<=1.0", "wandb==9.0"),
        ("wandb==1.0", "wandb==1.0", "wandb==9.0"),
        ("wandb==9.0", "wandb>1.0", "wandb==1.0"),
        ("wandb<2", "wandb<9.0", None),
    ],
)
def test_a_package_outside_the_matrix_leaves_the_range_of_an_error(pin, monkeypatch, line, fault, expected):
    use_rules(monkeypatch, {"it-fails": {"title": "It fails", "when": [fault], "effect": "crash"}})
    done = pin(line)
    assert expected in lines(done.out) if expected else done.status == 1


def test_a_package_of_the_matrix_that_only_an_outside_one_needs_is_repaired(pin, envdoctor, monkeypatch):
    use_rules(monkeypatch, {"it-fails": {"title": "It fails", "when": ["engine>=1.1"], "effect": "crash"}})
    Path("requirements.txt").write_text("serving\n")
    assert "engine==1.0" in lines(envdoctor("pin", "-r", "requirements.txt", *TARGET).out)


def test_one_lost_request_does_not_end_the_run(pin, monkeypatch):
    calls, run = count(), uv._run
    lost = "error: Failed to fetch: error sending request"
    monkeypatch.setattr(uv, "_run", lambda *args: lost if next(calls) == 1 else run(*args))
    assert "wandb==1.0" in lines(pin("wandb").out)
