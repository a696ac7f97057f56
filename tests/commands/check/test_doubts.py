"""No error rests on a guess."""

from pathlib import Path

import pytest

RULE = "pyarrow-needs-numpy2"  # the pyarrow that has this fault needs Python 3.11
REQUEST = "torch==2.6.0\nnumpy<2\ndatasets\n"


def find(done, rule=RULE):
    return next((each for each in done.json["findings"] if each["rule"] == rule), None)


def test_a_fault_of_some_pythons_is_a_warning_that_names_them(envdoctor):
    Path("requirements.txt").write_text(REQUEST)
    finding = find(envdoctor("check", "requirements.txt", "--format=json"))
    assert finding["severity"] == "warning"
    assert finding["trigger"].startswith("Python 3.11 or newer")


@pytest.mark.parametrize(("python", "severity"), [("3.10", None), ("3.12", "error")])
@pytest.mark.parametrize("path", [".", "requirements.txt"])
def test_a_stated_python_settles_it(envdoctor, python, severity, path):
    Path("requirements.txt").write_text(REQUEST)
    Path(".python-version").write_text(python)
    assert (find(envdoctor("check", path, "--format=json")) or {}).get("severity") == severity


def test_a_fault_of_every_allowed_python_is_an_error(envdoctor):
    Path("pyproject.toml").write_text(f"[project]\nrequires-python='>=3.11'\ndependencies={REQUEST.split()}")
    assert find(envdoctor("check", ".", "--format=json"))["severity"] == "error"


def test_a_file_that_the_readme_does_not_install(envdoctor):
    Path("README.md").write_text("Run `pip install torch==2.6.0`.")
    Path("requirements.txt").write_text("trl==0.15.1\nvllm==0.7.3\n")
    done = envdoctor("check", ".", "--format=json")
    assert find(done, "trl-inprocess-vllm-073")["severity"] == "warning"
    assert find(done, "vllm-old-with-transformers5")["severity"] == "note"


def test_the_hook_follows_the_readme(envdoctor):
    Path("README.md").write_text("```\npip install -r requirements.txt\npip install vllm==0.7.3\n```")
    Path("requirements.txt").write_text("trl==0.15.1\n")
    for changed in ("README.md", "requirements.txt"):
        assert "trl-inprocess-vllm-073" in envdoctor("check", "--hook", changed, "--format=json").rules()


def test_a_changed_file_is_in_use_whatever_the_readme_says(envdoctor):
    Path("README.md").write_text("Run `pip install torch==2.6.0`.")
    Path("requirements.txt").write_text("vllm==0.7.3\n")
    assert (
        "vllm-old-with-transformers5"
        in envdoctor("check", "--hook", "requirements.txt", "--format=json").rules()
    )


@pytest.mark.parametrize(
    ("start", "is_missing"),
    [("conda create -n a python=3.12\n", False), ("python3.11 -m ", False), ("uv venv -p 3.11\nuv ", True)],
)
def test_setuptools_is_missing_only_where_the_environment_lacks_it(envdoctor, start, is_missing):
    Path("install.sh").write_text(f"{start}pip install torch==2.5.1 liger-kernel==0.5.2")
    done = envdoctor("check", "install.sh", "--format=json")
    assert ("needs setuptools" in done.out or "setuptools is not installed" in done.out) == is_missing


def test_a_leftover_in_a_subfolder(envdoctor):
    Path("README.md").write_text("Run `pip install torch==2.6.0`.")
    Path("vendor").mkdir()
    Path("vendor/requirements.txt").write_text("trl==0.15.1\nvllm==0.7.3\n")
    done = envdoctor("check", ".", "--format=json")
    assert find(done, "trl-inprocess-vllm-073")["severity"] == "warning"
    assert find(done, "vllm-old-with-transformers5")["severity"] == "note"
