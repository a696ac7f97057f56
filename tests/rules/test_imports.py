import pytest

PINS = "torch==2.6.0\ntransformers==4.51.3\n"
TRAIN = "import torch\n{}\ntorch.ones(1).backward()\n"
CONDA = "conda create -n job python={}\nconda activate job"


@pytest.fixture
def check(envdoctor, tmp_path):
    def run(code, pins=PINS, create=CONDA.format("3.10"), advice="", **others):  # noqa: B008
        steps = f"# Install\n{advice}\n```\n{create}\npip install -r requirements.txt\n```\n"
        files = {"README.md": f"{steps}# Train\n```\npython train.py\n```\n", "requirements.txt": pins}
        files |= {f"{name}.py": text for name, text in others.items()} | {"train.py": TRAIN.format(code)}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return {each["rule"]: each for each in envdoctor("check", ".", "--format", "json").json["findings"]}

    return run


@pytest.mark.parametrize(
    ("create", "is_broken"),
    [
        (CONDA.format("3.10"), True),
        (CONDA.format("3.9"), False),
        ("python3.10 -m venv .venv\nsource .venv/bin/activate", False),
        ("python3.12 -m venv .venv\nsource .venv/bin/activate", True),
    ],
)
def test_pkg_resources_depends_on_what_made_the_environment(check, create, is_broken):
    found = check("import pkg_resources", create=create).get("script-needs-pkg-resources")
    assert (found and found["severity"]) == ("error" if is_broken else None)


def test_an_environment_that_is_not_shown_may_have_pkg_resources(check):
    assert check("import pkg_resources", create="")["script-needs-pkg-resources"]["severity"] == "warning"


def test_the_fix_for_pkg_resources_holds_setuptools_back(check, envdoctor, tmp_path):
    check("import pkg_resources")
    envdoctor("check", ".", "--fix")
    assert "setuptools" in (tmp_path / "requirements.txt").read_text()
    assert envdoctor("check", ".", "--format", "json").rules() == []


@pytest.mark.parametrize(("code", "expected"), [("import matplotlib.pyplot as plt", "error"), ("", None)])
def test_a_library_that_cannot_load_matters_only_if_it_is_imported(check, code, expected):
    found = check(code, PINS + "matplotlib==3.7.1").get("numpy2-old-matplotlib")
    assert (found and found["severity"]) == expected


@pytest.mark.parametrize(
    ("code", "pins", "advice", "expected"),
    [
        ("import einops", "", "", "error"),
        ("import einops", "einops", "", None),
        ("import yaml", "", "", None),  # transformers brings it
        ("import einops", "", "You also need to install einops.", None),
        ("try:\n    import einops\nexcept ImportError:\n    pass", "", "", None),
        ("import einops", "some-unknown-package", "", None),
        ("import peft", "some-unknown-package", "", "warning"),
        ("import datasets", "some-unknown-package\nevaluate", "", None),
        ("import a_module_of_no_known_package", "", "", None),
    ],
)
def test_an_import_that_nothing_installs(check, code, pins, advice, expected):
    found = check(code, PINS + pins, advice=advice).get("code-not-installed")
    assert (found and found["severity"]) == expected


def test_an_unknown_package_may_bring_the_whole_stack(check):
    assert "code-not-installed" not in check("import peft, torch", "some-unknown-package")


def test_a_package_that_only_a_side_script_needs_is_a_warning(check):
    found = check(
        "from transformers import Trainer\nTrainer().train()",
        PINS + "accelerate==1.6.0",
        advice="```\npython prepare.py\n```",
        prepare="import einops",
    )
    assert found["code-not-installed"]["severity"] == "warning"


def test_the_imports_of_own_modules_count(check):
    found = check("import helpers", helpers="import cv2")["code-not-installed"]
    assert (found["subjects"], found["locations"][0]["path"]) == (["opencv-python-headless"], "helpers.py")


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ("openai==1.50.0", "error"),
        ("openai==0.28.1", None),
        ("openai", "error"),
        ("openai\nsome-unknown-package", "warning"),
    ],
)
def test_a_name_that_a_helper_package_removed(check, pin, expected):
    found = check("from openai import openai_object", PINS + pin).get("code-needs-release")
    assert (found and found["severity"]) == expected


FLASH = "pip install flash-attn --no-build-isolation"


@pytest.mark.parametrize(
    ("steps", "python", "expected"),
    [
        (f"pip install torch==2.6.0\n{FLASH}", "3.10", ["build-without-psutil"]),
        (f"pip install torch==2.6.0\n{FLASH}", "3.9", []),
        (f"pip install torch==2.6.0 psutil\n{FLASH}", "3.10", []),
        (f"pip install torch==2.6.0 accelerate==1.6.0\n{FLASH}", "3.10", []),
        (f"pip install torch==2.6.0\nMAX_JOBS=4 {FLASH}", "3.10", []),
        (FLASH, "3.10", ["build-without-torch"]),
        (f"pip install torch==2.1.2 psutil\n{FLASH}", "3.10", ["torch-extensions-need-pkg-resources"]),
    ],
)
def test_a_build_without_isolation_has_only_the_earlier_steps(check, steps, python, expected):
    found = check("", "numpy<2", create=f"{CONDA.format(python)}\n{steps}")
    assert [rule for rule, each in found.items() if each["severity"] == "error"] == expected


@pytest.mark.parametrize(
    ("url", "python", "expected"),
    [
        ("huggingface/transformers.git", "3.12", "code-missing-name"),
        ("huggingface/transformers@main", "3.12", "code-missing-name"),
        ("huggingface/transformers.git", "3.9", "unsatisfiable"),
        ("huggingface/transformers.git@336dc69d63d5", "3.12", None),
        ("someone/transformers.git", "3.12", None),
    ],
)
def test_the_main_branch_is_at_least_the_last_release(check, url, python, expected):
    pins = f"torch\ngit+https://github.com/{url}\n"
    found = check("from transformers import AdamW", pins, create=CONDA.format(python))
    assert next((rule for rule, each in found.items() if each["severity"] == "error"), None) == expected


@pytest.mark.parametrize(
    ("packages", "code"),
    [
        ("einops", "import einops"),
        ("conda-forge::matplotlib-base=3.9", "import PIL"),
        ("opencv", "import cv2"),
    ],
)
def test_what_conda_installs_is_not_missing(check, packages, code):
    assert "code-not-installed" in check(code)
    assert "code-not-installed" not in check(code, create=f"{CONDA.format('3.10')}\nconda install {packages}")


def test_conda_may_install_psutil_for_a_build(check):
    steps = f"{CONDA.format('3.10')}\nconda install psutil\npip install torch==2.6.0\n{FLASH}"
    assert "build-without-psutil" not in check("", create=steps)


MAIN = "git+https://github.com/huggingface/transformers.git"


@pytest.mark.parametrize("line", [MAIN, f"-e {MAIN}#egg=transformers", f"transformers @ {MAIN}@main"])
def test_the_fix_replaces_a_main_branch_with_a_release(check, envdoctor, tmp_path, line):
    check("from transformers import AdamW", f"torch==2.6.0\n{line}\n", create=CONDA.format("3.11"))
    envdoctor("check", ".", "--fix")
    assert (tmp_path / "requirements.txt").read_text().split("\n")[1] == "transformers==4.49.0"


@pytest.mark.parametrize("word", [MAIN, f'"transformers @ {MAIN}"'])
def test_the_fix_leaves_a_url_in_a_command_whole(check, envdoctor, tmp_path, word):
    check(
        "from transformers import AdamW", "torch==2.6.0", create=f"{CONDA.format('3.11')}\npip install {word}"
    )
    envdoctor("check", ".", "--fix")
    assert f"pip install {word}" in (tmp_path / "README.md").read_text()
