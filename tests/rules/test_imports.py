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
