"""The trials themselves need real releases, so `nox -s trials` runs them. These tests check their bookkeeping."""

from pathlib import Path

from envdoctor.knowledge.rule_files import list_rule_files, read_rules
from envdoctor.report.explanation import describe_proof

MATRIX = Path(__file__).parents[2] / "matrix"


def test_a_rule_is_called_reproduced_exactly_if_it_has_a_script():
    rules, _ = read_rules(list_rule_files([MATRIX / "rules"]), lambda name, specifier: None)
    reproduced = {rule.id for rule in rules.values() if describe_proof(rule).startswith("Reproduced")}
    assert reproduced == {path.stem for path in (MATRIX / "reproductions").glob("*-*.py")}
