"""What `pin` is asked and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from envdoctor.editing.requirements import RequirementsLine
from envdoctor.knowledge.catalog import Platform
from envdoctor.model.facts import Facts, Install, Package, Requirement, Unchecked
from envdoctor.model.findings import Finding, Report
from envdoctor.resolve.corrections import Correction

ASSUMED_GPU = "H100"


class PinRequest(NamedTuple):
    target: Facts
    platform: Platform
    wanted: tuple[Requirement, ...] = ()  # must be met
    limits: tuple[Requirement, ...] = ()  # must be met, but only if something else asks for the package
    existing: Mapping[str, Package] = {}  # kept as far as possible
    verbatim: tuple[Requirement, ...] = ()  # URLs, paths and other platforms' lines, passed through
    options: tuple[tuple[str, str], ...] = ()  # the files' options for the whole install
    upgrade: bool = False
    ignored: frozenset[str] = frozenset()  # rules
    comments: Mapping[str, str] = {}  # the user's comment on a package's line
    statements: tuple[RequirementsLine, ...] = ()  # of the requirements files, with their includes
    lines: Mapping[str, Requirement] = {}  # as written, for their markers and extras
    job: Facts = Facts()  # the repository's launch commands and code
    settings: Install = Install()  # the installer's: overrides, dates and indexes
    project: str = ""  # the folder whose uv settings apply; empty if the request has no file
    last_change: str = ""  # the date of the last commit to the training code, if that is long ago
    listed_on: str = ""  # with `last_change`, the date of the last commit to the files that name the packages
    corrections: tuple[Correction, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    has_conda_export: bool = False

    @property
    def lists_system(self) -> bool:
        """Whether a file lists all the packages of a machine, and not those of one project."""
        return self.has_conda_export or any(one.is_system for one in self.corrections)

    @property
    def names(self) -> set[str]:
        return {*self.existing, *(one.name for one in self.wanted)}

    def is_replaced(self, line: Requirement | None) -> bool:
        """Whether a correction leaves nothing of the line, not even its name and form."""
        return any(
            old and line and old[:5] == line[:5] and not (new and new.name == old.name and not old.url)
            for old, new, *_ in self.corrections
        )

    @property
    def existing_versions(self) -> dict[str, str]:
        return {name: package.version for name, package in self.existing.items() if package.version}


class Pins(NamedTuple):
    versions: Mapping[str, str]  # by name, in order
    why: Mapping[str, str]  # the rule that bounds a package
    wheels: Mapping[str, str]  # URLs that stand in for a release on the index
    build_after: tuple[str, ...]  # packages to compile once the rest are installed
    options: tuple[tuple[str, str], ...]  # for the installer, such as --find-links
    request: PinRequest
    report: Report  # the check of the finished set
    complete: bool = True  # False for the matrix's packages alone
    freed: frozenset[str] = frozenset()  # offline, existing packages whose version is left to the installer
    cutoff: str | None = None  # the date of the packages outside the matrix
    moved: Mapping[str, str] = {}  # why an existing package could not stay
    fixed: tuple[Finding, ...] = ()  # the findings of the existing versions that these do not have
    cautions: tuple[str, ...] = ()  # what the user must know before installing, and no rule reports
