from pathlib import Path

import pytest

from envdoctor import NoSolutionError, pin
from envdoctor.commands.pin.plan import make_plan
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.versions import numbers
from envdoctor.model.facts import Package
from envdoctor.rules.builds import infer_build
from tests.tiny import release, request, tiny_matrix


@pytest.fixture(autouse=True)
def outside_a_repository(monkeypatch, tmp_path):
    """`pin` reads the code of the repository that it runs in."""
    monkeypatch.chdir(tmp_path)


def pins(*requirements, gpu="H100", python_version="3.11", **flags):
    return pin(*requirements, offline=True, gpu=gpu, python_version=python_version, **flags)


def builds(versions):
    names = [name for name in versions if name in ("torch", "vllm") or "nccl" in name]
    return {name: infer_build(Package(name, versions[name]), "x86_64", load_matrix()) for name in names}


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_ms_swift_does_not_fall_back_by_years(python):
    assert (
        pins("vllm", "trl", "deepspeed", "ms-swift", python_version=python)
        .versions["ms-swift"]
        .startswith("4.")
    )


def test_a_v100_gets_code_for_it_and_no_flash_attn():
    versions = pins("vllm", "trl", "deepspeed", "ms-swift", gpu="V100").versions
    assert "flash-attn" not in versions
    assert [name for name, build in builds(versions).items() if "70" not in build.sass] == []
    with pytest.raises(NoSolutionError, match=r"flash-attn-pre-ampere(.|\n)*works: trl$"):
        pins("trl", "flash-attn", gpu="V100")


def test_an_old_driver_gets_no_cuda_13():
    assert {
        build.cuda[:2] for build in builds(pins("vllm", "trl", driver="535.104.05").versions).values()
    } == {"12"}


def test_blackwell_gets_its_code_in_torch_and_nccl():
    found = builds(pins("vllm", "trl", gpu="RTX 5090").versions)
    assert len(found) == 3
    assert all("120" in build.sass for build in found.values())


def test_another_build_of_torch_is_chosen_where_the_default_will_not_do():
    chosen = pins("torch==2.11.0", "torchvision", gpu="V100")
    assert chosen.versions["torch"] == "2.11.0+cu126"
    assert chosen.versions["torchvision"].endswith("+cu126")
    assert ("--find-links", "https://download.pytorch.org/whl/cu126/torch/") in chosen.options


def test_flash_attn_comes_prebuilt_where_a_wheel_is_known():
    assert (
        pins("torch==2.6.0", "flash-attn")
        .wheels["flash-attn"]
        .endswith("flash_attn-2.7.4.post1%2Bcu12torch2.6cxx11abiFALSE-cp311-cp311-linux_x86_64.whl")
    )
    assert pins("torch==2.14.0", "flash-attn").build_after == ("flash-attn",)


def test_a_refusal_names_the_rule_and_the_nearest_request():
    with pytest.raises(NoSolutionError) as refusal:
        pins("trl==0.15.1", "vllm==0.7.3")
    first, reason, nearest = str(refusal.value).splitlines()
    assert first == "no working stack has trl==0.15.1 and vllm==0.7.3"
    assert reason.endswith("[trl-inprocess-vllm-073]")
    assert nearest == "nearest request that works: trl==0.15.1 vllm==0.7.2"


def test_a_pin_that_a_rule_moved_says_why():
    chosen = pins("trl==0.15.1", "vllm")
    assert chosen.versions["vllm"] == "0.7.2"
    assert chosen.why["vllm"].startswith("not 0.7.3: GRPO hangs")
    assert chosen.versions["transformers"] == "4.50.0"


def test_the_rest_comes_from_the_pin_s_era_unless_upgrading():
    matrix = tiny_matrix(
        {"a": [release("1.0"), release("3.0")], "b": [release(v) for v in ("1.0", "2.0", "9.0")]}
    )
    assert make_plan(request("a==1.0", "b"), matrix).versions["b"] == "2.0"
    assert make_plan(request("a==1.0", "b", upgrade=True), matrix).versions["b"] == "9.0"


def test_a_warning_is_avoided_but_never_refused():
    releases = {"a": [release("1.0"), release("2.0")]}
    matrix = tiny_matrix(releases, {"fault": {"when": ["a==2.0"], "evidence": "reported"}})
    assert make_plan(request("a"), matrix).versions == {"a": "1.0"}
    assert make_plan(request("a==2.0"), matrix).versions == {"a": "2.0"}


def test_the_makers_recommendation_is_preferred_unless_it_can_hang():
    releases = {"a": [release("3.0", "b")], "b": [release(v) for v in ("1.0", "2.0", "3.0")]}
    recommended = [("a", "", "b", "==2.0")]
    assert make_plan(request("a"), tiny_matrix(releases, {}, recommended)).versions["b"] == "2.0"
    rules = {"fault": {"when": ["b==2.0"], "rare": ["launch.packing"], "effect": "hang"}}
    assert make_plan(request("a"), tiny_matrix(releases, rules, recommended)).versions["b"] == "3.0"


def test_releases_that_cannot_be_installed_are_passed_over():
    unfit = [
        release("2.0", yanked=True),
        release("3.0", python=">=3.12"),
        release("4.0", wheels=("cp311-cp311-manylinux_2_39_x86_64", "cp311-cp311-manylinux_2_28_aarch64")),
        release("5.0", uninstallable="its pin is gone"),
    ]
    matrix = tiny_matrix({"a": [release("1.0", wheels=("cp38-abi3-manylinux1_x86_64",)), *unfit]})
    assert make_plan(request("a"), matrix).versions == {"a": "1.0"}
    with pytest.raises(NoSolutionError, match=r"a 5\.0 cannot be installed: its pin is gone"):
        make_plan(request("a==5.0"), matrix)


def test_the_nearest_request_is_near():
    with pytest.raises(NoSolutionError, match=r"xgrammar(.|\n)*works: vllm==0\.8\.3$"):
        pins("vllm==0.8.2")


def test_a_card_that_no_vllm_serves_is_refused():
    with pytest.raises(NoSolutionError, match="no-kernel-image"):
        pins("vllm", gpu="P100")


def test_the_model_decides_which_way_to_leave_a_fault():
    assert pins("vllm>=0.16,<0.27", model="Qwen/Qwen3.5-9B").versions["vllm"] == "0.26.0"


def test_a_release_that_the_matrix_lacks_is_passed_on_as_unchecked():
    assert "vllm 99.0" in [gap.what for gap in pins("vllm==99.0").report.unchecked]


def test_a_small_package_s_version_does_not_hold_back_a_repair():
    matrix = tiny_matrix(
        {"a": [release("1.0", "small==1"), release("2.0", "small==2")]}, {"fault": {"when": ["a==2.0"]}}
    )
    assert make_plan(request(existing={"a": "2.0", "small": "2"}), matrix).versions == {"a": "1.0"}


@pytest.mark.parametrize("torch", ["2.6.0", "2.14.0", "2.6.0+cu126"])
def test_flash_attn_survives_pinning_again(envdoctor, torch):
    target = ("--offline", "--gpu=A100", "--python-version=3.11")
    envdoctor("pin", f"torch=={torch}", "flash-attn", "trl", *target, "-o", "requirements.txt")
    before = Path("requirements.txt").read_text()
    assert "flash-attn" in before
    assert envdoctor("pin", "-r", "requirements.txt", *target).out == before


def test_a_file_s_own_machine_and_python_are_the_target(envdoctor):
    Path("report.txt").write_text(
        "- Python version: 3.10.12\n- PyTorch version: 2.11.0\n- CUDA device(s): Tesla V100-SXM2-32GB\n"
    )
    out = envdoctor("pin", "--offline", "-r", "report.txt").out
    assert ("Python 3.10" in out, "V100" in out, "torch==2.10.0" in out) == (True, True, True)


def test_a_git_requirement_brings_its_package_s_usual_needs():
    assert {"datasets", "accelerate"} <= pins("trl @ git+https://example.org/trl").versions.keys()


def test_offline_pins_never_contradict_the_file_s_other_pins(envdoctor):
    def pinned(*lines):
        Path("requirements.txt").write_text("\n".join(lines))
        return envdoctor(
            "pin", "--offline", "--gpu=A100", "--python-version=3.11", "-r", "requirements.txt"
        ).out

    suited = pinned("sympy==1.13.1", "transformers==4.51.2", "accelerate==1.6.0")
    assert ("torch==2.6.0" in suited, "sympy==1.13.1" in suited) == (True, True)
    assert pinned("sympy==1.13.1", "torch==2.8.0").endswith("\nsympy\n")


def test_an_extra_that_one_package_asks_of_another_binds():
    releases = {
        "trainer": [release("1.0", "hub[data]")],
        "hub": [release("1.0", "data<2; extra == 'data'", "tool==1.0; extra == 'other'")],
        "data": [release("1.0"), release("2.0")],
        "tool": [release("1.0")],
    }
    matrix = tiny_matrix(releases)
    assert make_plan(request("trainer"), matrix).versions == {"trainer": "1.0", "hub": "1.0", "data": "1.0"}
    assert make_plan(request("hub", "data"), matrix).versions == {"hub": "1.0", "data": "2.0"}
    with pytest.raises(NoSolutionError, match="hub requires data<2"):
        make_plan(request("trainer", "data==2.0"), matrix)


def test_a_helper_does_not_go_back_to_before_its_cap():
    releases = {
        "engine": [release("3.0", "hub", "data"), release("3.1", "hub>=3", "data")],
        "data": [release("1.0", "hub"), release("2.0", "hub<3")],
        "hub": [release("1.0"), release("3.0")],
    }
    matrix = tiny_matrix(releases, stack=["engine"])
    assert make_plan(request("engine"), matrix).versions == {"engine": "3.0", "data": "2.0", "hub": "1.0"}
    assert make_plan(request("engine==3.1"), matrix).versions == {
        "engine": "3.1",
        "data": "1.0",
        "hub": "3.0",
    }


def test_the_newest_ms_swift_gets_a_datasets_that_it_can_use():
    assert numbers(pins("vllm", "trl", "deepspeed", "ms-swift").versions["datasets"]) >= (4, 7)


def test_deepspeed_gets_distutils_where_python_lacks_it():
    assert "setuptools" in pins("torch==2.3.1", "deepspeed", python_version="3.12").versions
