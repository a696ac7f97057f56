"""What `check` says about requests that it cannot follow to the end."""

import pytest

import envdoctor


@pytest.fixture
def check(tmp_path):
    def run(*lines):
        (tmp_path / "requirements.txt").write_text("\n".join(lines))
        findings = envdoctor.check(str(tmp_path / "requirements.txt"), python_version="3.11").findings
        return [each for each in findings if each.severity == "error"]

    return run


def test_packages_with_one_cause_share_a_finding(check):
    [finding] = check("torch", "ufw==0.36.1", "iotop==0.6")
    assert finding.cause.startswith("Each of these comes with Debian")
    assert check("torch", "ufw")[0].cause.startswith("ufw comes with Debian")


def test_the_indexes_that_have_a_release_are_named(check):
    [finding] = check("--index-url https://download.pytorch.org/whl/cu121", "torch==2.10.0")
    assert "cu126 or cu128" in finding.fix


def test_a_release_that_was_not_read_may_hold_others_back(check):
    assert check("mlflow==2.8.1", "datasets==2.20.0", "numpy==1.26.4") == []
    assert [each.rule for each in check("datasets==2.20.0", "numpy==1.26.4")] == ["pyarrow-needs-numpy2"]
