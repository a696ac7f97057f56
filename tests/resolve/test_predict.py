"""What an install gets. The expected versions are uv's, or follow from the index's file names."""

import pytest

from envdoctor.commands.check.run import check_stack
from envdoctor.commands.pin.plan import make_plan
from envdoctor.inputs.stacks import read_stacks
from envdoctor.knowledge.catalog import Platform
from envdoctor.knowledge.indexes import PackageSource, find_source
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Build, Install
from envdoctor.resolve.predict import predict_install
from envdoctor.rules.binary import has_code_for
from envdoctor.rules.infer import infer_hardware
from envdoctor.target import apply_target, parse_target
from tests import tiny

PYTORCH = "https://download.pytorch.org/whl"
PROJECT = (
    '[project]\nname = "p"\nversion = "0"\nrequires-python = "==3.11.*"\ndependencies = {}\n[tool.uv]\n{}'
)


@pytest.fixture
def run(tmp_path):
    """The predicted versions, and the severity of each finding that is more than a note."""

    def run(text, name="install.sh", **target):
        (tmp_path / name).write_text(text + "\n")
        facts = apply_target(read_stacks([str(tmp_path / name)])[0], parse_target(**target))
        findings = check_stack(facts, load_matrix()).findings
        packages = predict_install(facts, load_matrix()).packages
        return (
            {name: package.version for name, package in packages.items()},
            {one.rule: one.severity for one in findings if one.severity != "note"},
        )

    return run


@pytest.mark.parametrize(
    ("url", "source"),
    [
        (f"{PYTORCH}/cu128", PackageSource("cu128")),
        (f"{PYTORCH}/nightly/cu128/", PackageSource("cu128", is_known=False, may_hold_more=True)),
        (f"{PYTORCH}/torch_stable.html", PackageSource(is_known=False)),
        ("https://mirror.example/pytorch-wheels/cpu", PackageSource("cpu")),
        ("https://mirror.example/pypi/simple", PackageSource()),
        ("https://abetlen.github.io/llama-cpp-python/whl/cpu", PackageSource(may_hold_more=True)),
        ("https://flashinfer.ai/whl/cu124/torch2.6", PackageSource(may_hold_more=True)),
        ("https://wheels.example/simple", PackageSource(is_known=False, may_hold_more=True)),
    ],
)
def test_what_an_extra_index_means_for_torch(url, source):
    assert find_source("torch", Install(indexes=(url,)), load_matrix().hardware.indexes) == source


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            f"pip install torch torchvision torchaudio --index-url {PYTORCH}/cu121",
            {"torch": "2.5.1+cu121", "torchvision": "0.20.1+cu121", "torchaudio": "2.5.1+cu121"},
        ),
        (f"pip install torch==2.6.0 --extra-index-url {PYTORCH}/cu121", {"torch": "2.6.0"}),
        (f"uv pip install torch --extra-index-url {PYTORCH}/cu124", {"torch": "2.6.0+cu124"}),
        (
            f"pip install torch==2.6.0 --index-url {PYTORCH}/cu118\npip install torch==2.6.0 accelerate",
            {"torch": "2.6.0+cu118", "nvidia-nccl-cu12": None},
        ),
        (
            "uv pip install vllm==0.20.0 --extra-index-url https://wheels.vllm.ai/0.20.0/cu129 --torch-backend=cu129",
            {"vllm": "0.20.0+cu129", "torch": "2.11.0+cu129"},
        ),
        (
            "pip install ./flashinfer_python-0.2.2+cu124torch2.6-cp38-abi3-linux_x86_64.whl\npip install vllm==0.11.2",
            {"flashinfer-python": "0.5.2"},
        ),
        (
            "pip install torch==2.12.0\npip install torch==2.5.1",
            {"nvidia-nccl-cu12": "2.21.5", "nvidia-nccl-cu13": None},
        ),
    ],
)
def test_indexes_and_later_steps(run, script, expected):
    got = run(script, python_version="3.12")[0]
    assert {name: got.get(name) for name in expected} == expected


def test_a_release_that_the_only_index_lacks_is_an_error(run):
    assert run(f"pip install torch==2.6.0 --index-url {PYTORCH}/cu121")[1] == {"unsatisfiable": "error"}


def test_the_automatic_backend_follows_the_driver(run):
    got, found = run("uv pip install torch==2.12.0 --torch-backend=auto", gpu="A100", driver="560.35")
    assert (got["torch"], found) == ("2.12.0+cu126", {})


@pytest.mark.parametrize(
    ("options", "severity"),
    [("", "error"), ("+cu118", "error"), (" -i https://wheels.example/simple", "warning")],
)
def test_an_unknown_index_gives_no_error_about_the_build(run, options, severity):
    assert run(f"pip install torch==2.7.1{options}", gpu="RTX 5090")[1]["no-kernel-image"] == severity


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        ("pyairports==2.1.1", "error"),
        ("av==14.3.0", "error"),
        ("av==14.3.0\n--extra-index-url https://wheels.example/simple", None),
        ("av==99.0", None),
        ("transformers==4.45.0.dev0", "warning"),
        ("transformers==4.10.0", None),
        ("vllm==0.8.4\nray[default]==2.48.0", "error"),
        ("vllm==0.8.4\nray==2.48.0", None),
        ("hydra-core==1.3.2\nlatex2sympy2==1.9.1", "error"),
    ],
)
def test_withdrawn_releases_and_conflicts_around_the_stack(run, lines, severity):
    assert run(f"torch\n{lines}", "requirements.txt")[1].get("unsatisfiable") == severity


def test_an_old_pin_gets_old_companions(run):
    versions, findings = run("torch==1.13.1\nxformers", "requirements.txt", python_version="3.8")
    assert (versions["xformers"], findings) == ("0.0.16", {})


def test_a_later_step_outside_the_matrix_moves_numpy(run):
    got = run('uv pip install torch==2.9.1 "numpy<2"\nuv pip install opencv-python', python_version="3.12")[0]
    assert got["numpy"].startswith("2.")


def test_a_later_framework_of_unknown_requirements_may_replace_transformers(run):
    assert run("pip install vllm==0.8.4")[1]["vllm-old-with-transformers5"] == "error"
    assert run("pip install vllm==0.8.4\npip install oumi")[1]["vllm-old-with-transformers5"] == "warning"
    assert run("pip install vllm==0.8.4\npip install -e ./a")[1]["vllm-old-with-transformers5"] == "warning"


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        ("pip install torch==2.6.0 flash-attn", "error"),
        ("pip install torch==2.6.0\npip install flash-attn", "error"),
        ("pip install numpy\npip install flash-attn --no-build-isolation", "error"),
        ("pip install flash-attn --no-build-isolation", "warning"),
        ("pip install git+https://host.example/a.git\npip install flash-attn --no-build-isolation", None),
        ("pip install torch==2.6.0 flash-attn git+https://host.example/a.git", "error"),
        ("uv pip install torch==2.6.0\nuv pip install flash-attn", "error"),
        ("uv pip install torch==2.6.0\nuv pip install flash-attn --no-build-isolation", None),
        ("pip install pip==24.0 torch==2.6.0\npip install flash-attn", "warning"),
        (
            "pip install torch==2.6.0\npip install flash-attn --no-build-isolation\npip install flash-attn",
            None,
        ),
        ("pip install torch==2.6.0 ./flash_attn-2.7.4.post1-cp311-cp311-linux_x86_64.whl", None),
        ("pip install torch==2.6.0 flash-attn -f https://wheels.example/", None),
    ],
)
def test_flash_attn_needs_torch_while_it_is_built(run, script, severity):
    assert run(script)[1].get("build-without-torch") == severity


@pytest.mark.parametrize(
    ("vllm", "is_refused"), [("vllm==0.8.5", True), ("./vllm-0.8.5-cp38-abi3-linux_x86_64.whl", False)]
)
def test_a_wheel_from_a_file_may_have_other_requirements(run, vllm, is_refused):
    assert ("unsatisfiable" in run(f"pip install torch==2.5.1 {vllm}")[1]) == is_refused


def test_exclude_newer(run):
    got = run(PROJECT.format(["trl==0.17.0"], 'exclude-newer = "2025-05-10T00:00:00Z"'), "pyproject.toml")[0]
    assert (got["transformers"], got["torch"]) == ("4.51.3", "2.7.0")


@pytest.mark.parametrize(
    ("setting", "is_refused"),
    [
        ("", True),
        (
            'dependency-metadata = [{name = "vllm", version = "0.8.5", requires-dist = ["torch==2.6.0"]}]',
            False,
        ),
        (
            'dependency-metadata = [{name = "vllm", version = "0.8.4", requires-dist = ["torch==2.6.0"]}]',
            True,
        ),
        ('override-dependencies = [{package = {name = "vllm"}, dependencies = ["xformers"]}]', False),
    ],
)
def test_replaced_requirements(run, setting, is_refused):
    found = run(PROJECT.format(["vllm==0.8.5", "xformers==0.0.29.post3"], setting), "pyproject.toml")[1]
    assert ("unsatisfiable" in found) == is_refused


@pytest.mark.parametrize(("install", "is_replaced"), [("torch torchvision", False), ("vllm==0.6.3", True)])
def test_the_torch_of_an_nvidia_image(run, install, is_replaced):
    got, found = run(f"FROM nvcr.io/nvidia/pytorch:24.05-py3\nRUN pip install {install}", "Dockerfile")
    assert got["torch"] == ("2.4.0" if is_replaced else "2.4.0a0")
    assert ("image-torch-replaced" in found) == is_replaced


def test_an_image_has_no_companion_that_was_never_released(run):
    got = run("FROM pytorch/pytorch:2.16.0-cuda13.2-cudnn9-devel", "Dockerfile")[0]
    assert got["torch"] == "2.16.0+cu132" and "torchvision" not in got


@pytest.mark.parametrize(
    ("rest", "gpu", "is_too_old"),
    [
        ("", "H100", True),
        ("-cu129", "H100", False),
        ("\nENV VLLM_ENABLE_CUDA_COMPATIBILITY=1", "H100", False),
        ("\nENV VLLM_ENABLE_CUDA_COMPATIBILITY=1", "RTX 4090", True),
    ],
)
def test_a_vllm_image_on_an_older_driver(run, rest, gpu, is_too_old):
    found = run(f"FROM vllm/vllm-openai:v0.20.0{rest}", "Dockerfile", gpu=gpu, driver="535.183")[1]
    assert ("driver-too-old-for-major" in found) == is_too_old


def test_a_conflict_on_every_python_is_not_blamed_on_one(tmp_path):
    (tmp_path / "requirements.txt").write_text("vllm==0.3.0\ntorch==2.1.0\n")
    (seen,) = predict_install(
        read_stacks([str(tmp_path / "requirements.txt")])[0], load_matrix()
    ).observations
    assert "requires torch==2.1.2" in seen.detail and "Python" not in seen.detail


def pin(*names, arch="x86_64", **target):
    request = tiny.request(*names, target=infer_hardware(parse_target(**target), load_matrix()))
    return make_plan(request._replace(platform=Platform("3.12", arch, "2.35")), load_matrix()).versions


def test_pins_for_aarch64_fit_the_driver_and_exist():
    got = pin("trl", "vllm", arch="aarch64", gpu="GH200", driver="550")
    assert (got["vllm"], got["torch"], got["torchvision"]) == ("0.19.1", "2.10.0+cu129", "0.25.0+cu129")


def test_pinned_companions_match_torch():
    got = pin("torch", "torchvision", "torchaudio", gpu="A100", driver="550")
    assert (got["torch"], got["torchvision"], got["torchaudio"]) == ("2.10.0", "0.25.0", "2.10.0")


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("NVIDIA TITAN X (Pascal)", "6.1"),
        ("GeForce GTX TITAN X", "5.2"),
        ("NVIDIA L20X", "9.0"),
        ("NVIDIA L20", "8.9"),
        ("NVIDIA AX800", "8.0"),
        ("GRID A100D-40C", "8.0"),
        ("GRID V100DX-32Q", "7.0"),
        ("GRID T4-16Q", "7.5"),
        ("NVIDIA H100XM-80C", "9.0"),
    ],
)
def test_gpu_names(name, capability):
    assert load_matrix().hardware.model(name)["cc"] == capability


@pytest.mark.parametrize(("cuda", "runs"), [("13.0", False), ("13.2", True)])
def test_an_orin_runs_ampere_code_from_cuda_13_2(cuda, runs):
    assert has_code_for(Build(cuda, ("80", "90")), "8.7") is runs
