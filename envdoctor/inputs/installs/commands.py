"""The installs that the commands of pip, uv, Poetry and conda make."""

from __future__ import annotations

import copy
import os
import posixpath
import re
from collections.abc import Sequence

from envdoctor.inputs.conda import parse_conda_specs, read_environment
from envdoctor.inputs.installs.arguments import InstallerArguments, split_arguments
from envdoctor.inputs.installs.requests import Installer, InstallRequest
from envdoctor.inputs.installs.scenarios import ISOLATED, Step, split_scenarios
from envdoctor.inputs.requirements import RequirementsReader, combine_installs, make_unreadable_install
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import Word
from envdoctor.inputs.shell.walk import ShellCall, split_shell_arguments, starts_shell
from envdoctor.inputs.shell.wrappers import Wrapper
from envdoctor.inputs.text import read_text
from envdoctor.knowledge.versions import series
from envdoctor.model.facts import Fact, Facts, Install, Location, Unchecked
from envdoctor.model.keys import Key

MAX_STACKS = 32

_PYTHON_SWITCHES = frozenset({"-u", "-I", "-E", "-s", "-B"})
_PIP_ACTIONS = ("install", "uninstall", "sync", "config")
_NOT_INSTALLED_HERE = {"--target", "--dry-run", "--root", "--help", "-h"}
_COMMAS = r",(?![^[]*\]|\s*[<>=!~])"  # between requirements, and not within one
_CONDA = ("conda", "mamba", "micromamba")


class InstallTracker:
    """Keeps the installs of a script. Give it each call in order."""

    def __init__(self, files: ScriptFiles, reader: RequirementsReader) -> None:
        self.files, self.reader = files, reader
        self.steps: list[Step] = []
        self.pythons: dict[str, Fact] = {}  # by virtual environment
        self.makes_venv = False
        self._venv = ""
        self._makers: dict[str, Fact] = {}  # the tool that made each virtual environment
        self._from_conda = frozenset[str]()  # the packages whose versions are not predicted
        self._pip_config: dict[str, Word] = {}  # as the variables that it stands for

    def fork(self, files: ScriptFiles) -> InstallTracker:
        """A tracker that goes on from here without changing this one."""
        twin = copy.copy(self)
        twin.files, twin.steps = files, list(self.steps)
        twin.pythons, twin._pip_config = dict(self.pythons), dict(self._pip_config)
        return twin

    def add(self, call: ShellCall) -> None:
        if any(wrapper.kind in ("container", "isolated") for wrapper in call.wrappers):
            if "install" in (word.text for word in call.words[1:4]):
                why = "it runs in a container or a temporary environment whose packages are unknown"
                self.files.unchecked.append(Unchecked(f"the install at {call.path}:{call.line}", why))
            return
        conda_runs = [split_arguments(wrapper.words) for wrapper in call.wrappers if wrapper.name in _CONDA]
        outer = self._venv
        if conda_runs:
            self._venv = conda_runs[-1].text("--name", "--python")
        for wrapper in call.wrappers:
            if wrapper.name == "uv":
                self._read_uv_run(call, wrapper)
        self._read_installer(call)
        self._read_other_command(call)
        if conda_runs:
            self._venv = outer

    def list_stacks(self, base: Facts) -> list[Facts]:
        """One stack for each virtual environment and each way through the conditions."""
        stacks: list[Facts] = []
        for suffix, venv, installs in split_scenarios(self.steps):
            if len(stacks) == MAX_STACKS:
                more = Unchecked(f"other branches of {base.label}", f"only the first {MAX_STACKS} are read")
                return [*stacks[:-1], stacks[-1]._replace(unchecked=(more,))]
            python = self.pythons.get(venv) or self.pythons.get("")
            values = {**base.values, Key.PYTHON: python} if python else base.values
            if maker := self._makers.get(venv) or self._makers.get(""):
                values = {**values, Key.PYTHON_ENV: maker}
            stack = base._replace(label=base.label + suffix, installs=base.installs + installs, values=values)
            stacks.append(stack._replace(omitted=self._list_preinstalled(stack) | self._from_conda))
        return stacks

    def _list_preinstalled(self, stack: Facts) -> frozenset[str]:
        """conda's environments come with setuptools, and so did Python's own before 3.12. uv's never do."""
        is_bare = any(install.installer == "uv" for install in stack.installs) or series(
            stack.text(Key.PYTHON) or ""
        ) >= (3, 12)
        return frozenset(["setuptools"] if stack.text(Key.PYTHON_ENV) == "conda" or not is_bare else [])

    def _note_maker(self, tool: str, venv: str, call: ShellCall) -> None:
        self._makers = self._makers | dict.fromkeys(
            (venv, self._venv), Fact(tool, Location(call.path, call.line))
        )

    def _add(self, install: Install, call: ShellCall, venv: str = "") -> None:
        if install.requirements:
            self.steps.append(Step(install, call.branch, venv or self._venv, call.line))

    def _read_python(self, text: str, call: ShellCall, venv: str = "") -> None:
        if version := re.search(r"(?:^|python|pip|cpython-)(3\.\d+(?:\.\d+)?)$", text):
            origin = Location(call.path, call.line, f"python {version[1]}")
            self.pythons[venv or self._venv] = Fact(version[1], origin)

    def _read_installer(self, call: ShellCall) -> None:
        first, *rest = call.words
        program, texts = first.name, [word.text for word in rest]
        if "-m" in texts[:-1] and _PYTHON_SWITCHES.issuperset(texts[: texts.index("-m")]):
            module, *rest = rest[texts.index("-m") + 1 :]
            program = module.text
        action = texts[0] if texts else ""
        is_pip_variable = not first.known and action == "install" and not {"-y", "--yes"} & set(texts)
        if re.fullmatch(r"pip[\d.]*", program) or is_pip_variable:
            self._read_pip("" if is_pip_variable else "pip", call, first, rest)
        elif program == "uv":
            self._read_uv(call, rest)
        elif program in ("venv", "virtualenv"):
            self._make_venv(call, split_arguments(rest), first.text)
        elif program == "poetry" and action in ("install", "sync"):
            self._add(
                self._request("poetry", call, split_arguments(rest[1:])).sync({}, self._version()), call
            )
        elif program in _CONDA and rest:
            self._read_conda(call, rest)
        elif action == "setup.py" and {"install", "develop"} & set(texts):
            self._add(self._request("pip", call, InstallerArguments([], {})).read_project("."), call)

    def _read_other_command(self, call: ShellCall) -> None:
        """The commands that change what a later install means."""
        program, texts = call.words[0].name, [word.text for word in call.words[1:]]
        is_source = program in ("source", ".") and texts
        if program == "git" and texts[:1] == ["clone"]:
            arguments = split_arguments(call.words[2:])
            if operands := arguments.positional:
                known = set(self.files.clones)
                self.files.clone(*operands[:2])
                for folder in self.files.clones.keys() - known if arguments.text("--branch") else ():
                    self.files.check_out(arguments.text("--branch"), folder)
        elif program == "git" and texts[:1] in (["checkout"], ["switch"], ["reset"]):
            if refs := [word.shown for word in call.words[2:] if not word.text.startswith("-")]:
                self.files.check_out(refs[-1].removeprefix("tags/"), self.files.resolve("."))
        elif program == "sed" and any(text.startswith("-i") for text in texts):
            self.files.edited.update(map(self.files.resolve, texts))
        elif is_source and texts[0].endswith("activate"):
            self._activate(_venv_of(texts[0]) if len(texts) == 1 else posixpath.basename(texts[1]))
        elif starts_shell(call.words) or (is_source and not self.files.search(texts[0])):
            # The walk enters every script that it can find, so this one is missing.
            for script in split_shell_arguments(call.words)[1][:1]:
                if re.search(r"(install|setup|deps)[^/]*\.sh$", script.text):
                    self._add(make_unreadable_install(script.shown, Location(call.path, call.line)), call)

    def _version(self, venv: str = "") -> str | None:
        python = self.pythons.get(venv or self._venv) or self.pythons.get("")
        return str(python.value) if python else None

    def _request(
        self, installer: Installer, call: ShellCall, arguments: InstallerArguments
    ) -> InstallRequest:
        return InstallRequest(installer, arguments, Location(call.path, call.line), self.files, self.reader)

    def _create(self, venv: str) -> None:
        """Called when a command makes a virtual environment."""

    def _activate(self, venv: str) -> None:
        self._venv = venv

    def _make_venv(self, call: ShellCall, arguments: InstallerArguments, python: str) -> None:
        self.makes_venv = self.makes_venv or "--system-site-packages" not in arguments.options
        name = (
            posixpath.basename(arguments.positional[0].text.rstrip("/")) if arguments.positional else ".venv"
        )
        self._create(name)
        if {"--system-site-packages", "--seed"}.isdisjoint(arguments.options):
            self._note_maker("uv" if call.words[0].name == "uv" else "venv", name, call)
        self._read_python(python, call, name)
        self._read_python(python, call)

    def _read_pip(self, installer: Installer, call: ShellCall, program: Word, words: Sequence[Word]) -> None:
        arguments = split_arguments(words)
        action = arguments.positional.pop(0).text if arguments.positional else ""
        if action not in _PIP_ACTIONS or _NOT_INSTALLED_HERE & arguments.options.keys():
            return
        python = arguments.text("--python") or program.text
        request, venv = self._request(installer, call, arguments), _venv_of(python)
        if action == "config":
            self._configure(arguments.positional)
        elif action == "uninstall":
            self._add(request.pip_uninstall(), call, venv)
        else:
            self._read_python(python, call, venv)
            variables = {**self._pip_config, **call.environment}
            self._add(request.pip_install(variables, files_only=action == "sync"), call, venv)

    def _configure(self, words: list[Word]) -> None:
        action, key = (*(word.text for word in words), "", "")[:2]
        name = "PIP_" + key.partition(".")[2].upper().replace("-", "_")
        if action == "set" and words[2:]:
            self._pip_config[name] = words[2]
        elif action == "unset":
            self._pip_config.pop(name, None)

    def _read_uv(self, call: ShellCall, words: Sequence[Word]) -> None:
        start = next((index for index, word in enumerate(words) if not word.text.startswith("-")), 0)
        action, rest = words[start].text if words else "", words[start + 1 :]
        arguments = split_arguments(rest)
        python = arguments.text("--python") or call.environment.get("UV_PYTHON", Word("", 0)).text
        if action == "pip":
            self._read_pip("uv", call, words[start], rest)
        elif action == "venv":
            self._make_venv(call, arguments, python)
        elif action == "python" and [word.text for word in arguments.positional[:-1]] in (
            ["pin"],
            ["install"],
        ):
            self._read_python(arguments.positional[-1].text, call)
        elif action == "sync":
            self._read_python(python, call)
            self._add(self._request("uv", call, arguments).sync(call.environment, self._version()), call)
        elif action == "add" and {"--no-sync", "--frozen", "--script"}.isdisjoint(arguments.options):
            self._read_uv_add(call, arguments)

    def _read_uv_add(self, call: ShellCall, arguments: InstallerArguments) -> None:
        """The project's lock is kept as far as the new requirements allow. With none, all resolve together."""
        project = self._request("uv", call, InstallerArguments([], {})).sync(
            call.environment, self._version()
        )
        added = self._request("uv", call, arguments).pip_install(call.environment)
        for install in (project, added) if project.no_deps else (combine_installs([project, added]),):
            self._add(install, call)

    def _read_uv_run(self, call: ShellCall, wrapper: Wrapper) -> None:
        """`--with` adds packages for one command. With `--isolated`, it gets only those and the project's."""
        arguments = split_arguments(wrapper.words, aliases={"--with": "--with", "-w": "--with"})
        added = [
            Word(text, each.line)
            for each in arguments.values("--with")
            for text in re.split(_COMMAS, each.text)
        ]
        files = arguments.values("--with-requirements")
        request = self._request(
            "uv", call, InstallerArguments(added, {**arguments.options, "--requirement": files})
        )
        installs, venv = [request.pip_install(wrapper.environment)] if added or files else [], ""
        if "--isolated" in arguments.options:
            venv = f"{ISOLATED} {' '.join(word.shown for word in added)}".strip()
            self.makes_venv = True
            self._read_python(arguments.text("--python"), call, venv)
            if "--no-project" not in arguments.options and self.files.find("pyproject.toml"):
                installs.insert(0, request.sync(wrapper.environment, self._version(venv)))
        if not (venv and any(step.venv == venv for step in self.steps)):
            for install in installs:
                self._add(install, call, venv)

    def _read_conda(self, call: ShellCall, words: Sequence[Word]) -> None:
        action = words[0].text
        arguments = split_arguments(words[1:])
        venv = posixpath.basename(arguments.text("--name", "--python"))
        if "create" in (word.text for word in words[:2]):
            self.makes_venv = True
            self._create(venv)
            self._note_maker("conda", venv, call)
        if action == "activate" and arguments.positional:
            self._activate(posixpath.basename(arguments.positional[0].text))
        elif action in ("env", "create", "install") and (name := arguments.text("--find-links")):
            self._read_conda_file(call, name, venv)
        elif action in ("create", "install"):
            request = parse_conda_specs(
                (word.text, Location(call.path, word.line)) for word in arguments.positional
            )
            self._add(request.install, call, venv)
            self._from_conda |= request.others
            if request.python:
                self.pythons[venv or self._venv] = self.pythons[self._venv] = request.python

    def _read_conda_file(self, call: ShellCall, name: str, venv: str) -> None:
        path = self.files.find(name)
        if path is None or not path.endswith((".yml", ".yaml")):
            self._add(
                make_unreadable_install(Word(name, 0).shown, Location(call.path, call.line)), call, venv
            )
            return
        self.reader.used.add(os.path.realpath(path))
        facts = read_environment(read_text(path), path, self.reader)
        self._from_conda |= facts.omitted
        for install in facts.installs:
            self._add(install, call, venv)
        if Key.PYTHON in facts.values:
            self.pythons[venv or self._venv] = facts.values[Key.PYTHON]


def _venv_of(path: str) -> str:
    """The environment that a path such as `.venv/bin/pip` lies in."""
    folder = re.fullmatch(r"(?:.*/)?([^/]+)/bin/[^/]+", path)
    return folder[1] if folder and folder[1] not in ("usr", "local") else ""
