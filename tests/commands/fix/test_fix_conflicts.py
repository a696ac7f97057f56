"""Fixes for pins that conflict, and for packages that an earlier step left behind."""

from pathlib import Path

import pytest


def test_a_faulty_package_that_only_an_earlier_step_needed_gets_a_pin(envdoctor):
    """The first step brings kernels with transformers 5, and the second leaves it installed."""
    Path("setup.sh").write_text("pip install transformers==5.27.1\npip install transformers==4.52.3\n")
    assert "kernels-with-old-hub" in envdoctor("check", "setup.sh", "--python-version=3.11").out
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    last_step = Path("setup.sh").read_text().splitlines()[1]
    assert "transformers==4.52.3" in last_step and "kernels==" in last_step


@pytest.mark.parametrize(
    ("before", "after"),
    [
        # The helper moves, because its own range refuses the torch that the user chose.
        ("torch==2.4.0 autoawq==0.2.6", "torch==2.4.0 autoawq==0.2.7.post1"),
        # mpmath must suit the sympy that torch needs, and not the sympy that is replaced.
        ("torch==2.5.1 sympy==1.12 mpmath==0.0.0", "torch==2.5.1 sympy==1.13.1 mpmath==1.1.0"),
        # No later tensorflow accepts this numpy, and an earlier one would be years older.
        ("numpy==1.23.5 tensorflow==2.18.0 torch==2.5.1", "numpy==1.26.0 tensorflow==2.18.0 torch==2.5.1"),
        # The first conflict hides the second, which is about a package whose releases are not known.
        (
            "torch==2.5.1 sympy==1.12 tensorboard==2.18.0 grpcio==1.30.2",
            "torch==2.5.1 sympy==1.13.1 tensorboard==2.18.0 grpcio>=1.48.2",
        ),
    ],
)
def test_a_conflict_with_a_package_outside_the_matrix_is_fixed(envdoctor, before, after):
    Path("requirements.txt").write_text(before.replace(" ", "\n"))
    assert envdoctor("check", "requirements.txt", "--python-version=3.11", "--fix").status == 0
    assert Path("requirements.txt").read_text().split()[: len(after.split())] == after.split()


def test_a_package_that_one_outside_the_matrix_brings_gets_a_pin(envdoctor):
    Path("requirements.txt").write_text("torch==2.4.0\nautoawq==0.2.7.post1\n")
    assert envdoctor("check", "requirements.txt", "--python-version=3.11").status == 1
    assert envdoctor("check", "requirements.txt", "--python-version=3.11", "--fix").status == 0
    assert (
        Path("requirements.txt").read_text().startswith("torch==2.4.0\nautoawq==0.2.7.post1\ntransformers==")
    )
