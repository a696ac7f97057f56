"""Revises a request for the errors that its plan cannot avoid, because they are in packages that uv chooses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from envdoctor.commands.pin.plan import Plan
from envdoctor.commands.pin.types import PinRequest
from envdoctor.knowledge.expressions import PackageTest, list_tests
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.versions import satisfies, specifier_set
from envdoctor.model.facts import Package, Requirement
from envdoctor.model.findings import Finding
from envdoctor.resolve.corrections import Correction

# From a bound of a faulty range to the versions just outside it. Later releases come first.
_WAYS_OUT = {"<": "==", "<=": ">", "==": "!=", ">=": "<", ">": "<="}


def revise_request(
    request: PinRequest, plan: Plan, versions: Mapping[str, str], errors: Sequence[Finding], matrix: Matrix
) -> PinRequest | None:
    """None if nothing is left to try. No package is revised twice, and none that has a range of the user's."""
    blamed = {name for finding in errors for name in finding.subjects} & versions.keys()
    # Only a package outside the matrix needs these, so the plan has not seen them yet.
    if unplanned := (blamed & matrix.packages.keys()) - plan.versions.keys() - request.names:
        return request._replace(wanted=(*request.wanted, *map(Requirement, sorted(unplanned))))
    settled = {one.name for one in (*request.wanted, *request.limits) if one.specifier}
    settled |= {one.old.name for one in request.corrections if one.old}
    for finding in errors:
        for new in _list_ways_out(finding, versions, matrix):
            if new.name in blamed - settled - matrix.packages.keys():
                old = request.lines.get(new.name) or Requirement(new.name)
                return _apply(request, Correction(old, new, finding.message), new)
    return None


def _list_ways_out(finding: Finding, versions: Mapping[str, str], matrix: Matrix) -> Iterator[Requirement]:
    """For each faulty range of the rule: the release that ends it, and then those before it."""
    for test, is_positive in list_tests(matrix.rules[finding.rule].when):
        if not (is_positive and isinstance(test, PackageTest) and test.name in versions):
            continue
        if satisfies(versions[test.name], test.specifier):
            bounds = {clause.operator: clause.version for clause in specifier_set(test.specifier)}
            for bound in filter(bounds.__contains__, _WAYS_OUT):
                yield Requirement(test.name, _WAYS_OUT[bound] + bounds[bound])


def _apply(request: PinRequest, correction: Correction, new: Requirement) -> PinRequest:
    request = request._replace(corrections=(*request.corrections, correction))
    existing = {name: one for name, one in request.existing.items() if name != new.name}
    if new.specifier.startswith("=="):
        return request._replace(existing={**existing, new.name: Package(new.name, new.specifier[2:])})
    return request._replace(existing=existing, wanted=(*request.wanted, new))
