"""Fixes for installs of several steps."""

from pathlib import Path


def test_a_faulty_package_that_only_an_earlier_step_needed_gets_a_pin(envdoctor):
    """The first step brings kernels with transformers 5, and the second leaves it installed."""
    Path("setup.sh").write_text("pip install transformers==5.27.1\npip install transformers==4.52.3\n")
    assert "kernels-with-old-hub" in envdoctor("check", "setup.sh", "--python-version=3.11").out
    assert envdoctor("check", "setup.sh", "--python-version=3.11", "--fix").status == 0
    last_step = Path("setup.sh").read_text().splitlines()[1]
    assert "transformers==4.52.3" in last_step and "kernels==" in last_step
