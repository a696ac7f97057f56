import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

import envdoctor as api
from tests.knowledge.test_rule_files import GOOD

HANG = "trl-inprocess-vllm-073"
LISTING = "Package Version\n------- -------\ntrl 0.15.1\nvllm 0.7.3\n"


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_a_hang_is_named_with_its_line_fix_and_source(envdoctor):
    done = envdoctor("check", write("list.txt", LISTING), "--format=json")
    finding = done.json["findings"][0]
    assert (done.status, done.json["schema"], finding["rule"], finding["effect"]) == (1, 1, HANG, "hang")
    assert (finding["subjects"], finding["fix"]) == (["trl", "vllm"], "vllm==0.7.2")
    assert [(place["path"], place["line"]) for place in finding["locations"]] == [
        ("list.txt", 3),
        ("list.txt", 4),
    ]
    assert "https://github.com/huggingface/trl/pull/2952" in finding["sources"]


def test_a_requirements_file_is_judged_by_what_it_would_install(envdoctor):
    done = envdoctor("check", write("requirements.txt", "vllm==0.8.5.post1\n"), "--format=json")
    (finding,) = [finding for finding in done.json["findings"] if finding["severity"] == "error"]
    assert set(finding["subjects"]) == {"vllm", "transformers"}
    write("requirements.txt", "\n".join(["vllm==0.8.5.post1", *finding["pins"]]))
    assert envdoctor("check", "requirements.txt").status == 0


def test_a_guess_at_what_would_be_installed_is_no_error(envdoctor):
    done = envdoctor("check", write("requirements.txt", "vllm==0.8.5.post1\noumi==0.1.12\n"), "--format=json")
    assert (done.status, "oumi" in [gap["what"] for gap in done.json["unchecked"]]) == (0, True)


def test_requirements_that_cannot_be_installed_together(envdoctor):
    done = envdoctor("check", write("requirements.txt", "vllm==0.8.5.post1\ntorch==2.5.1\n"))
    assert "error[unsatisfiable]: vllm==0.8.5.post1 and torch==2.5.1 cannot be installed together" in done.out
    assert "vllm 0.8.5.post1 requires torch==2.6.0" in done.out


def test_a_torch_index_decides_the_build(envdoctor):
    write("default.txt", "torch==2.7.0\n")
    write("cu128.txt", "--extra-index-url https://download.pytorch.org/whl/cu128\ntorch==2.7.0\n")
    assert "no-kernel-image" in envdoctor("check", "default.txt", "--gpu=RTX 5090", "--format=json").rules()
    assert "no-kernel-image" not in envdoctor("check", "cu128.txt", "--gpu=RTX 5090", "--format=json").rules()


def test_fail_on_warning(envdoctor):
    write("requirements.txt", "deepspeed==0.18.2\ntorch==2.8.0\n")
    assert [
        envdoctor("check", "requirements.txt", *flag).status for flag in ([], ["--fail-on", "warning"])
    ] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "absent.txt"], "absent.txt: "),
        (["check", "--colour"], "--colour"),
        (["check", "--gpu", "H100:many"], "must look like H100 or H100:8"),
        (["check", "--gpu", "A100,V100"], "[[targets]]"),
        (["check", "--driver", "latest"], "must look like 535"),
        (["check", "--python", "/no/such/python"], "/no/such/python"),
        (["pin", "trl=="], "invalid requirement"),
        (["pin", "trl", "--offline", "--gpu", "Z9000"], "Z9000"),
        (["explain", "trl-inprocess"], HANG),
        (["matrix", "vlm"], "Did you mean vllm"),
        (["chek"], "chek"),
        ([], "COMMAND"),
    ],
)
def test_bad_usage_gets_one_message_and_exit_2(envdoctor, arguments, cause):
    done = envdoctor(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_each_configured_target_is_checked(envdoctor):
    write(
        "pyproject.toml",
        '[[tool.envdoctor.targets]]\ngpu = "H100"\n[[tool.envdoctor.targets]]\nname = "lab"\ngpu = "V100"\n',
    )
    write("requirements.txt", "torch==2.11.0\n")
    finding = envdoctor("check", "requirements.txt", "--format=json").json["findings"][0]
    assert (finding["rule"], finding["stacks"]) == ("no-kernel-image", ["requirements.txt on lab"])
    assert envdoctor("check", "requirements.txt", "--gpu=A100").status == 0
    assert "torch==2.10.0" in envdoctor("pin", "torch", "--offline").out


def test_ignores(envdoctor):
    pins = "trl==0.15.1\ntransformers==4.49.0\npyarrow==19.0.1\nvllm==0.7.3"
    write("requirements.txt", pins)
    assert envdoctor("check", "requirements.txt", "--format=json").rules() == [HANG]
    write("envdoctor.toml", f'[ignore]\n{HANG} = "we only run SFT"\n')
    done = envdoctor("check", "requirements.txt", "--format=json")
    assert (done.status, [finding["rule"] for finding in done.json["ignored"]]) == (0, [HANG])
    os.remove("envdoctor.toml")
    write("requirements.txt", f"{pins}  # envdoctor: ignore[{HANG}] SFT only")
    assert envdoctor("check", "requirements.txt").status == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpus = 'H100'", "no setting named 'gpus'"),
        ("python-version = 3.10", "must be text in quotes"),
        (f"ignore = {{{HANG} = ''}}", "give a reason"),
        ("rules = 'nowhere'", "does not exist"),
        ("targets = ['H100']", "must be tables"),
        ("gpu = ", "not valid TOML"),
    ],
)
def test_bad_config(envdoctor, text, cause):
    write("envdoctor.toml", text)
    done = envdoctor("check", write("requirements.txt", "trl\n"))
    assert (done.status, done.err.startswith("envdoctor: envdoctor.toml:"), cause in done.err) == (
        2,
        True,
        True,
    )


def test_a_team_s_own_rule_drives_check_pin_and_explain(envdoctor):
    write("envdoctor.toml", "rules = 'faults'")
    write("faults/ours.toml", GOOD)
    assert "ours" in envdoctor("check", write("requirements.txt", "trl==0.20.0\n"), "--format=json").rules()
    assert "[ours]" in envdoctor("pin", "trl==0.20.0", "--offline", "--gpu=A100").err
    assert "A barrier is skipped." in envdoctor("explain", "ours").out


def test_the_hook_is_silent_when_there_is_nothing_to_say(envdoctor):
    assert envdoctor("check", "--hook", write("notes.txt", "Buy milk, then (maybe) eggs.\n")) == (0, "", "")
    done = envdoctor("check", "--hook", write("requirements.txt", "deepspeed==0.18.2\ntorch==2.8.0\n"))
    assert (done.status, done.out.startswith("warning[deepspeed-")) == (0, True)


def test_a_closed_pipe_is_no_traceback(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "envdoctor", "matrix"], stdout=writing, stderr=subprocess.PIPE, cwd=tmp_path
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_api_checks_files(tmp_path):
    (tmp_path / "list.txt").write_text(LISTING)
    report = api.check(tmp_path / "list.txt", gpu="A100:8")
    assert (report.fails(), report.findings[0].rule, report.findings[0].pins) == (
        True,
        HANG,
        ("vllm==0.7.2",),
    )


def test_preflight_stops_a_doomed_script_without_importing_the_stack(tmp_path):
    for name, version in (("trl", "0.15.1"), ("vllm", "0.7.3")):
        (folder := tmp_path / "site" / f"{name}-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (tmp_path / "site" / f"{name}.py").write_text("raise SystemExit('imported')")
    script = [sys.executable, "-c", "import envdoctor; envdoctor.preflight(); print('training')"]
    doomed = subprocess.run(
        script, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True
    )
    assert (doomed.returncode, doomed.stdout, f"error[{HANG}]" in doomed.stderr) == (1, "", True)
    assert subprocess.run(script, capture_output=True, text=True).stdout == "training\n"


@pytest.mark.parametrize(
    "text",
    [
        "torch==2.11.0+cu128\ncuda-bindings==12.9.6",
        "--extra-index-url https://download.pytorch.org/whl/cu128\ntorch==2.11.0\ncuda-bindings==12.9.6\ntorchvision",
        "torch==2.9.1+rocm7.2.0.lw.git7e1940d4\ntorchvision==0.24.0+rocm7.2.0.gitb919bd0c",
    ],
)
def test_another_build_of_torch_is_not_held_to_the_default_wheel_s_requirements(envdoctor, text):
    done = envdoctor("check", write("requirements.txt", text), "--format=json")
    assert done.rules() + done.rules("warning") == []


def test_no_deps_ignores_declared_ranges(envdoctor):
    done = envdoctor(
        "check",
        write("install.sh", "pip install --no-deps sglang==0.5.10.post1 openai==2.33.0\n"),
        "--format=json",
    )
    assert "unsatisfiable" not in done.rules()


@pytest.mark.parametrize(
    "text", ["vllm==0.8.5 torch==2.7.0", "trl==0.20.0 accelerate==1.2.0", "vllm==0.6.0 accelerate==0.32.1"]
)
def test_following_the_fix_leaves_no_error(envdoctor, text):
    pins = envdoctor("check", write("requirements.txt", text.replace(" ", "\n")), "--format=json").json[
        "findings"
    ][0]["pins"]
    write(
        "requirements.txt",
        "\n".join({pin.partition("==")[0]: pin for pin in (*text.split(), *pins)}.values()),
    )
    assert envdoctor("check", "requirements.txt", "--format=json").rules() == []


def test_the_hook_judges_each_project_by_its_own_settings(envdoctor):
    for folder, gpu in (("a", "H100"), ("b", "V100")):
        write(f"{folder}/envdoctor.toml", f"gpu = '{gpu}'")
        write(f"{folder}/requirements.txt", "torch==2.14.0\n")
    assert envdoctor("check", "--hook", "a/requirements.txt", "b/requirements.txt").status == 1


def test_an_ignored_rule_does_not_shape_the_fix(envdoctor):
    write("envdoctor.toml", f"[ignore]\n{HANG} = 'SFT only'\nno-such-rule = 'a slip'")
    report = envdoctor("check", write("requirements.txt", "trl==0.15.1\nvllm==0.7.3\n"), "--format=json").json
    assert "vllm==0.7.2" not in report["findings"][0]["pins"]
    assert "the ignore of no-such-rule" in [gap["what"] for gap in report["unchecked"]]


def test_a_closed_output_is_an_error_and_no_traceback(envdoctor, monkeypatch):
    with monkeypatch.context() as closed:
        closed.setattr(sys, "stdout", None)
        done = envdoctor("matrix")
    assert (done.status, done.err) == (2, "envdoctor: standard output is closed\n")


def test_a_fix_for_a_lock_moves_the_pins_outside_the_matrix_too(envdoctor):
    def checked():
        Path("requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        return envdoctor("check", "requirements.txt", "--python-version=3.11", "--format=json")

    pins = {"ms-swift": "4.6.0", "datasets": "4.1.1", "vllm": "0.36.0", "humming-kernels": "0.1.20"}
    pins |= dict(pin.split("==") for pin in checked().json["findings"][0]["pins"])
    assert (pins["humming-kernels"], checked().rules()) == ("0.1.19", [])


def test_the_api_leaves_the_cycle_collector_as_it_was(tmp_path):
    with pytest.raises(api.InputError):
        api.check(tmp_path / "missing.txt")
    assert gc.isenabled()
