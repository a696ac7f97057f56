import itertools

from packaging.specifiers import SpecifierSet

from envdoctor.knowledge.versions import satisfies


def test_plain_versions_are_judged_as_packaging_judges_them():
    plain = ["0", "1", "1.0.0", "1.0.1", "1.9", "1.10", "01.10.0", "2"]
    ranges = map("".join, itertools.product(["<", "<=", ">", ">=", "==", "!="], plain))
    for version, clause, more in itertools.product(plain, ranges, ["", ",<2", ",!=1.*"]):
        assert satisfies(version, clause + more) == (version in SpecifierSet(clause + more))
