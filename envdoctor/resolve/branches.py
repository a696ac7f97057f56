"""The default branch of a library is at least as new as its last release, so that release stands for it."""

from __future__ import annotations

import re

from envdoctor.knowledge.loader import Matrix
from envdoctor.model.facts import Facts, Install, Requirement, Unchecked

_DEFAULT_BRANCH = r"git\+https://github\.com/([\w-]+)/[\w-]+(\.git|/)?(@main|@master)?(#egg=.*)?"


def replace_branches(facts: Facts, matrix: Matrix) -> Facts:
    """The facts with each such branch replaced by a request for the last release."""
    gaps: dict[Unchecked, None] = {}

    def replace(one: Requirement, install: Install) -> Requirement:
        catalog = matrix.catalog(one.name) if _has_released_branch(one, matrix) else None
        if not catalog or install.cutoff_of(one.name):
            return one
        last = catalog.versions[
            (catalog.everything & ~(catalog.prereleases | catalog.yanked)).bit_length() - 1
        ]
        gaps[Unchecked(f"changes to {one.name} since {last}", "that release stands for its main branch")] = (
            None
        )
        return one._replace(url=None, editable=False, specifier=f">={last}")

    installs = tuple(
        each._replace(requirements=tuple(replace(one, each) for one in each.requirements))
        if any(one.url for one in each.requirements)
        else each
        for each in facts.installs
    )
    return facts._replace(installs=installs, unchecked=(*facts.unchecked, *gaps)) if gaps else facts


def _has_released_branch(one: Requirement, matrix: Matrix) -> bool:
    # The URL must be written as such: the URL of a clone, or of a table of sources, leaves out the chosen commit.
    is_written = one.origin is not None and "git+" in one.origin.text
    return is_written and one.name in matrix.policy["released_from_main"] and is_upstream_branch(one, matrix)


def is_upstream_branch(one: Requirement, matrix: Matrix) -> bool:
    """Whether the URL is the default branch of a library's own repository, and not of a fork."""
    branch = re.fullmatch(_DEFAULT_BRANCH, one.url or "")
    return branch is not None and branch[1].lower() in matrix.policy["upstream_owners"]
