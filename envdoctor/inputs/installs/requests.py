"""What one installer command asks for, with the files and projects that it names read in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Literal

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import CORE_PACKAGES, normalise_name
from envdoctor.inputs.installs.arguments import InstallerArguments
from envdoctor.inputs.installs.settings import add_variables, read_flags, read_uv_pip_config
from envdoctor.inputs.projects import PROJECT_FILES, expand_local_projects, list_project_files, read_project
from envdoctor.inputs.projects.project import Project
from envdoctor.inputs.requirements import (
    RequirementsReader,
    as_constraints,
    combine_installs,
    is_local_folder,
    make_unreadable_install,
    parse_requirement,
)
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import Word
from envdoctor.inputs.text import read_text
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.model.facts import Install, Location, Package, Requirement
from envdoctor.redaction import redact

Installer = Literal["", "pip", "uv", "poetry"]  # empty for a command such as `$PIP install`


class InstallRequest:
    def __init__(
        self,
        installer: Installer,
        arguments: InstallerArguments,
        origin: Location,
        files: ScriptFiles,
        reader: RequirementsReader,
    ) -> None:
        self.installer, self.arguments, self.origin = installer, arguments, origin
        self.files, self.reader = files, reader

    def pip_install(self, environment: Mapping[str, Word], files_only: bool = False) -> Install:
        """`files_only` is for `uv pip sync`, whose operands are requirements files."""
        arguments = add_variables(self.arguments, environment, self.installer)
        operand: Callable[[Word], Install] = self.read_file if files_only else self.read_target

        def read_files(option: str) -> Install:
            return combine_installs(self.read_file(word) for word in arguments.values(option) if word.text)

        asked = combine_installs(
            [
                *map(operand, arguments.positional),
                *(self.read_target(word, editable=True) for word in arguments.values("--editable")),
                read_files("--requirement"),
                as_constraints(read_files("--constraint")),
                Install(
                    overrides=read_files("--override").requirements,
                    excluded=tuple(each.name for each in read_files("--excludes").requirements),
                ),
                self.read_project(".") if "--group" in arguments.options else Install(),
            ]
        )
        options, is_uv = arguments.options, self.installer == "uv"
        if is_uv:
            install = _add_flags(
                combine_installs([asked, read_uv_pip_config(arguments, self.files, self.reader)]), arguments
            )
        else:  # pip lets a requirements file replace the index of its command line
            install = combine_installs([read_flags(arguments), asked])
        is_forced = not {"--force-reinstall", "--ignore-installed", "--reinstall"}.isdisjoint(options)
        is_eager = "--upgrade" in options and (is_uv or arguments.text("--upgrade-strategy") == "eager")
        return install._replace(
            installer=self.installer,
            upgrade=is_forced or "--upgrade" in options,
            reinstall=is_eager or (is_forced and not is_uv),
            no_deps="--no-deps" in options,
        )

    def pip_uninstall(self) -> Install:
        names = (word for word in self.arguments.positional if word.known)
        requirements = (self.parse_word(word) for word in names)
        return Install(tuple(each for each in requirements if each.name), uninstall=True)

    def _read_lock(
        self, lock: str, asked: Install, chosen: list[str], python: str | None
    ) -> list[Package] | None:
        """None if uv would first update the lock, because it lacks one of the project's main packages."""
        from envdoctor.inputs.lockfiles import read_locked_packages

        packages = read_locked_packages(read_text(lock), lock, frozenset(chosen), python)
        needed = CORE_PACKAGES.intersection(each.name for each in asked.requirements if not each.marker)
        may_update = self.installer == "uv" and self.arguments.options.keys().isdisjoint(
            ("--frozen", "--locked")
        )
        if may_update and needed.difference(asked.excluded, (each.name for each in packages)):
            return None
        self.reader.used.add(os.path.realpath(lock))
        return packages

    def sync(self, environment: Mapping[str, Word], python: str | None) -> Install:
        """`uv sync` or `poetry install`."""
        folder = self.arguments.text("--project", "--directory") or "."
        found = self.find_project(folder)
        lock = self.files.find(f"{folder}/{self.installer}.lock")
        if found is None and lock is None:
            return self.read_project(folder)
        project = read_project(found, self.reader) if found else Project(folder)
        extras, groups = self.list_extras(project), self.list_synced_groups(project)
        own = project.settings.installer in ("", self.installer)
        install = project.install(extras, groups, "" if own else self.installer)
        if lock is None or (packages := self._read_lock(lock, install, extras + groups, python)) is None:
            install = combine_installs([install, project.itself(self.origin, found or ".")])
            if self.installer == "uv":
                flags = add_variables(self.arguments, environment, "uv")
                install = _add_flags(
                    install._replace(first_index=install.first_index or not install.installer), flags
                )
            return install._replace(
                installer=self.installer, torch_backend=""
            )  # only `uv pip` has that option
        requirements = tuple(
            Requirement(
                package.name,
                "" if package.url else f"=={package.version}",
                url=package.url,
                origin=package.origin,
            )
            for package in packages
            if (package.url or package.version)
            and package.name not in self.list_chosen("--no-install-package")
        )
        # A sync takes the lock as it stands, whatever its packages declare.
        locked = Install(requirements, overrides=requirements, no_deps=True, installer=self.installer)
        return locked._replace(
            requires_python=project.base.requires_python,
            no_build_isolation=project.settings.no_build_isolation
            or read_flags(self.arguments).no_build_isolation,
        )

    def list_extras(self, project: Project) -> list[str]:
        named = project.extras if "--all-extras" in self.arguments.options else self.list_chosen("--extra")
        return [name for name in named if name not in self.list_chosen("--no-extra")]

    def list_synced_groups(self, project: Project) -> list[str]:
        options = self.arguments.options
        if only := self.list_chosen("--only-group") + self.list_chosen("--only"):
            return only
        usual = ("dev",) if project.default_groups is None else project.default_groups
        usual = (
            tuple(project.groups)
            if "--all-groups" in options
            else ()
            if "--no-default-groups" in options
            else usual
        )
        left_out = (
            self.list_chosen("--no-group") + self.list_chosen("--without") + ["dev"] * ("--no-dev" in options)
        )
        return [name for name in (*usual, *self.list_chosen("--group")) if name not in left_out]

    def list_chosen(self, option: str) -> list[str]:
        names = (name for word in self.arguments.values(option) for name in re.findall(r"[\w.-]+", word.text))
        return list(map(normalise_name, names))

    def locate(self, word: Word) -> Location:
        return self.origin._replace(line=word.line)

    def parse_word(self, word: Word, editable: bool = False) -> Requirement:
        try:
            return parse_requirement(word.shown, self.locate(word), editable=editable)
        except InputError:
            # The command may be one that we split wrongly, so this is not held against the file.
            return make_unreadable_install(redact(word.shown)[:80], self.locate(word)).requirements[0]

    def read_target(self, word: Word, editable: bool = False) -> Install:
        if not word.text.strip():
            return Install()
        named = re.match(r"([\w.-]+)(\[.*\])? *[=<>~!]", word.text)
        if named and word.known and normalise_name(named[1]) in load_packages():
            return self.reader.parse(word.text, self.locate(word))  # surely meant as a requirement
        requirement = self.parse_word(word, editable)
        if is_local_folder(requirement) and (word.known or "/" in word.text):
            return self.read_project(word.text.partition("[")[0], requirement)
        return Install((requirement,))

    def find_project(self, folder: str) -> str | None:
        """An image often gets only the project's own files, and not their folder."""
        files = filter(None, (self.files.find(f"{folder}/{name}") for name in PROJECT_FILES))
        folders = (os.path.dirname(path) or "." for path in files)
        return self.files.find(folder, list_project_files) or next(folders, None)

    def read_project(self, folder: str, named: Requirement | None = None) -> Install:
        origin = named.origin if named and named.origin else self.origin
        if clone := self.files.clone_of(folder):
            return Install((parse_requirement(clone, origin._replace(text="")),))
        found = self.find_project(folder)
        if found is None and (url := self.files.find_submodule(folder)):
            return Install((parse_requirement(f"git+{url}@submodule", origin._replace(text="")),))
        if found is None and named and self.files.is_lost(folder):
            return self.reader.refuse("the repository has no setup.py or pyproject.toml", origin)
        if found is None:
            return (
                Install((named,)) if named else make_unreadable_install("the project's requirements", origin)
            )
        project = read_project(found, self.reader)
        if "--no-deps" in self.arguments.options:
            return project.itself(origin, found)
        extras = [*(named.extras if named else ()), *self.list_extras(project)]
        installer = "pip" if "--no-sources" in self.arguments.options else self.installer
        asked = project.install(extras, self.list_chosen("--group"), installer)
        return combine_installs([asked, project.itself(origin, found)])

    def read_file(self, word: Word) -> Install:
        if word.text.endswith(PROJECT_FILES):
            return self.read_project(os.path.dirname(word.text) or ".")
        found = self.files.find(word.text)
        if not found and self.files.is_lost(word.text):
            return self.reader.refuse(f"the repository has no {word.text}", self.locate(word))
        return (
            expand_local_projects(self.reader.read(found), self.reader, self.installer)
            if found
            else make_unreadable_install(word.shown, self.locate(word))
        )


def _add_flags(install: Install, arguments: InstallerArguments) -> Install:
    """uv searches the indexes of its command line first."""
    flags, strategy = read_flags(arguments), arguments.text("--index-strategy")
    return combine_installs([Install(indexes=flags.indexes), install, flags])._replace(
        first_index=strategy != "unsafe-best-match" if strategy else install.first_index
    )
