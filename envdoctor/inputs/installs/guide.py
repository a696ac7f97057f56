"""READMEs and other guides: the install commands that a reader runs in each environment are a stack."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import CORE_PACKAGES
from envdoctor.inputs.discovery.folders import list_enclosing_folders
from envdoctor.inputs.installs.commands import InstallTracker
from envdoctor.inputs.installs.markdown import (
    Snippet,
    find_installs,
    find_launches,
    is_side_task,
    is_training,
)
from envdoctor.inputs.installs.scenarios import Step
from envdoctor.inputs.installs.script import ScriptFacts
from envdoctor.inputs.launch.script import JobFinder
from envdoctor.inputs.projects import PROJECT_FILES
from envdoctor.inputs.requirements import RequirementsReader, make_unreadable_install
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.inputs.shell.state import SOME_TEXT, Word
from envdoctor.inputs.shell.walk import ScriptWalker, ShellCall
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.model.facts import Facts, Location, Unchecked

_PLACEHOLDER = r"<[A-Za-z][\w ./-]*>|(?<!\$)\{[\w -]+\}|(?<=[ =])\[[A-Za-z][\w ./-]*\]"
_MODULE = re.compile(r"\w+(\.\w+)+(?<!\.py)")
_MAKERS = "mkdir|unzip|tar|wget|curl|submodule|download|create|freeze|export|compile|cat"
_ANY_OWNER = r"(?i)(your|my)[-_]?(user|org|name|github).*|user(name)?"
_CLONES_ITSELF = r"(?i)clone (the |this |our )?repo(sitory)?\W*(bash|sh|shell)?\s*git clone +"
_ANY_FOLDER = r"(?i).*(path|your|this|repo|project).*|\.\.|~"

_Placed = tuple[Snippet, Step]


def read_guide(text: str, path: str, reader: RequirementsReader) -> ScriptFacts:
    files = _GuideFiles(path, text)
    tracker = _GuideTracker(files, reader)
    snippets: list[Snippet] = []  # of each step
    for snippet in _run(find_installs(text, path.lower().endswith(".rst")), files, tracker.add):
        snippets += [snippet] * (len(tracker.steps) - len(snippets))
    reader.used.update(map(os.path.realpath, files.texts))
    environments: dict[str, list[_Placed]] = {}
    options = {each.option for each in snippets if not each.text.startswith("docker")}
    for snippet, step in zip(snippets, tracker.steps, strict=True):
        if snippet.option in options:  # An image that is offered alone replaces the other steps.
            environments.setdefault(step.venv, []).append((snippet, step))
    titles = {at for at, line in enumerate(text.split("\n"), 1) if re.match(r"(?i)#.*\boptional\b", line)}
    optional = [
        name for name, placed in environments.items() if all(each.option in titles for each, _ in placed)
    ]
    own = [
        name
        for name, placed in environments.items()
        if name not in optional and _installs_files(placed, path)
    ]
    sides = {
        name
        for name, placed in environments.items()
        if is_side_task(name)
        or all(each.task == "side" for each, _ in placed)
        or name in optional
        or (own and name not in own and not is_training(name) and all(not each.task for each, _ in placed))
    }
    sequences = [
        (steps, line, assumption or f"the environment at line {line}" * (name in sides < environments.keys()))
        for name, placed in environments.items()
        for steps, line, assumption in _list_sequences(placed)
    ]
    stacks = []
    for steps, line, assumption in sequences:
        tracker.steps = steps
        base = Facts(
            f"{path} (line {line})" if sequences[1:] else path,
            assumption=assumption and f"{assumption} of {path}",
        )
        stacks += tracker.list_stacks(base)
    return ScriptFacts(stacks, Facts(unchecked=tuple(files.unchecked)))


def read_launch_commands(text: str, path: str) -> tuple[Facts, frozenset[str]]:
    """The jobs that the guide starts without a script, and the real paths of the files that they name."""
    if not (snippets := find_launches(text, path.lower().endswith(".rst"))):
        return Facts(), frozenset()
    files = _GuideFiles(path, text)
    finder = JobFinder(files)
    list(_run(snippets, files, finder.add))
    launch = finder.finish()
    # A program that the repository lacks stands for the reader's own.
    missing = {
        each.origin[:2] for each in files.launches if not each.path and not _MODULE.fullmatch(each.program)
    }
    jobs = tuple(job for job in launch.jobs if job.origin[:2] not in missing)
    return launch._replace(jobs=jobs), frozenset(map(os.path.realpath, files.texts))


def _run(snippets: list[Snippet], files: ScriptFiles, add: Callable[[ShellCall], None]) -> Iterator[Snippet]:
    """Gives the calls of each snippet to `add`, and then yields the snippet."""
    walker, section, start = ScriptWalker(files), 0, ""
    assignments: list[str] = []
    for snippet in snippets:
        if snippet.section != section:
            section, files.cwd, start, assignments = snippet.section, ".", "", []
        if snippet.starts_at_top:
            files.cwd = "."
        if re.match(r"\w+ create ", snippet.text):  # A second set of steps starts where the first did.
            files.cwd = start = start or files.cwd
        code = re.sub(_PLACEHOLDER, SOME_TEXT, re.sub(r"\n\s*>", "\n", snippet.text).partition(" #")[0])
        code = re.sub(r"(?<!\S)\.\.\.(?!\S)|\\\s*$", '"$@"', code)  # more options follow
        code = re.sub(r"(?<=pip install )(?=\S+\.txt\s*$)", "-r ", code)  # A reader adds the flag.
        code = re.sub("^docker run", "docker pull", code)  # Only the use of an image matters.
        # Users type these into bash or zsh, and add the quotes that the author left out.
        code = re.sub(r"(?<= )([\w.\[\],-]+[<>]=[\w.,<>=!*]+)(?!\S)", r"'\1'", code)
        if re.fullmatch(r"(export +)?\w+=\S*\s*", code):
            assignments = [*assignments[-20:], f"{code}; "]
            continue
        try:
            for call in walker.walk("".join(assignments) + code, snippet.line):
                add(call)
        except InputError as error:
            files.unchecked.append(Unchecked(f"the command at {files.path}:{snippet.line}", str(error)))
        yield snippet


def _list_sequences(placed: list[_Placed]) -> Iterator[tuple[list[Step], int, str]]:
    """The steps that every reader runs; then those with each optional part. Each has its line and assumption."""
    parts: dict[tuple[int, int], list[_Placed]] = {}
    first = next((snippet for snippet, _ in placed if snippet.is_install_section), placed[0][0])
    # The steps of the first section about training are part of the install.
    later = (each for each, _ in placed if each.task == "training" and each.section > first.section)
    training = next((each.section for each in later), None)
    for snippet, step in placed:
        is_main = snippet.section == training and not snippet.option
        parts.setdefault((first.section if is_main else snippet.section, snippet.option), []).append(
            (snippet, step)
        )
    common = parts.pop((first.section, 0), [])
    # Where the section starts with a choice, its first option is the usual one.
    main = sorted(common + parts.pop((first.section, first.option), []), key=lambda each: each[0].line)
    if not CORE_PACKAGES.isdisjoint(_list_names(main)):
        yield [step for _, step in main], main[0][0].line, ""
    for (section, _), part in parts.items():
        # An option takes its place among the steps. A later section adds to the finished environment.
        base = common if section == first.section else main
        is_in_order = base is common or section < first.section
        both = sorted(base + part, key=lambda each: each[0].line) if is_in_order else base + part
        is_added, line = not CORE_PACKAGES.isdisjoint(_list_names(base)), part[0][0].line
        if not (load_packages().keys() if is_added else CORE_PACKAGES).isdisjoint(_list_names(part)):
            yield [step for _, step in both], line, f"the optional step at line {line}" if is_added else ""


def _installs_files(placed: list[_Placed], guide: str) -> bool:
    """Whether the steps install a list of packages or a project, as opposed to packages that the guide names."""
    asked = (each for _, step in placed for each in step.install.requirements)
    return any(each.origin and each.origin.path != guide for each in asked)


def _list_names(placed: list[_Placed]) -> set[str]:
    return {each.name for _, step in placed for each in step.install.requirements}


class _GuideTracker(InstallTracker):
    """Guides often leave out `activate`, and use one name for several environments."""

    def add(self, call: ShellCall) -> None:
        if call.words[0].name == "docker":
            if not self.steps and not self.makes_venv:  # The steps that follow run in this image.
                self._add(
                    make_unreadable_install("the image's packages", Location(call.path, call.line)), call
                )
        else:
            super().add(call)
            if [word.text for word in call.words[:2]] == ["conda", "activate"] and not (
                self.steps or self.makes_venv
            ):
                self._read_own_environment(call)

    def _read_own_environment(self, call: ShellCall) -> None:
        """An environment that the guide never creates is the one that the repository's file of that name describes."""
        for name in ("environment.yml", "environment.yaml"):
            text = reread_text(self.files.find(name) or "")
            if re.search(rf"(?m)^name: *{re.escape(call.words[-1].text)}\s*$", text):
                self._read_conda_file(call, name, self._venv)

    def _create(self, venv: str) -> None:
        self._venv = venv or "environment"
        earlier = f"{self._venv} {len(self.steps)}"
        self.steps = [step._replace(venv=earlier) if step.venv == self._venv else step for step in self.steps]
        if python := self.pythons.pop(self._venv, None):
            self.pythons[earlier] = python

    def _activate(self, venv: str) -> None:
        if venv in self.pythons or any(step.venv == venv for step in self.steps):
            self._venv = venv


class _GuideFiles(ScriptFiles):
    """A guide tells its reader to clone and enter the repository that the guide itself is in."""

    def __init__(self, path: str, text: str) -> None:
        super().__init__(path)
        self._text = text
        *_, root = list_enclosing_folders(os.path.dirname(path))
        self._root, self._entry = root, ""  # `_entry` is the folder that a clone of it has just made
        texts = [
            reread_text(os.path.join(root, name)) for name in (".git/config", "pyproject.toml", "setup.py")
        ]
        names = re.findall(r"""(?:url *= *\S*/|name(?<!\wname) *= *["'])([\w.-]+)""", "\n".join(texts))
        title = re.search(r"(?m)^# (.*)|<h1.*?>\s*(.*)", reread_text(os.path.join(root, "README.md")) or text)
        heading = (title[1] or title[2] or "") if title else ""
        names += [*re.split(r"[\s:]", heading)[:3], heading.partition(":")[0]]
        names.append(re.sub("-(main|master)$", "", os.path.basename(os.path.abspath(root))))
        self._own_names = set(map(_simplify, names)) - {""}
        self._has_cloned = False

    def clone(self, url: Word, folder: Word | None = None) -> None:
        *_, owner, name = re.split("[/:]", "/" + url.text.rstrip("/"))
        is_named = not self._own_names.isdisjoint(map(_simplify, (name, owner + name)))
        # A fork or a renamed repository still has the old address.
        is_said = re.search(_CLONES_ITSELF + re.escape(url.text), self._text)
        is_first, self._has_cloned = not self._has_cloned, True
        is_named = is_named or (is_first and self._runs_own_code(url.text))
        if is_named or is_said or re.fullmatch(_ANY_OWNER, owner) or not url.known:
            self._own_names.add(_simplify(folder.text if folder else name))
            self.cwd, self._entry = ".", (folder.text if folder else name).removesuffix(".git")
        else:
            super().clone(url, folder)

    def _runs_own_code(self, url: str) -> bool:
        """Whether the block that enters the clone goes on to run a file or a module that this repository has."""
        block = re.search(rf"{re.escape(url)}.*\n\s*cd [\w.-]+\s*\n([^`]*)", self._text)
        programs = re.findall(r"python3? (?:-m (\w+)\.|([\w/-]+/[\w-]+\.py))", block[1]) if block else ()
        is_left = block and re.search(r"\bcd ", block[1])
        names = (module or path for module, path in programs)
        return not is_left and any(self._exists(each) or self._exists(f"src/{each}") for each in names)

    def change_folder(self, path: str) -> None:
        first, _, rest = path.removeprefix("./").partition("/")
        # A folder that nothing has made is the repository, under the name that its author gave it.
        is_unknown = self.cwd == "." and re.fullmatch(r"\w[\w.-]*", first) and not self._is_made(first)
        is_entry, self._entry = bool(first) and (first == self._entry or bool(is_unknown)), ""
        super().change_folder(rest or "." if is_entry else path)

    def resolve(self, path: str) -> str:
        """Also corrects a path that starts above the repository, or at its root after a `cd`."""
        full = super().resolve(path)
        if self._exists(full) or any(f"{full}/".startswith(f"{folder}/") for folder in self.clones):
            return full
        parts = full.split("/")
        for end in range(len(parts), 0, -1):
            if _simplify(parts[end - 1]) in self._own_names or (
                end == len(parts) and self._is_any_folder(full, path)
            ):
                return posixpath.join(".", *parts[end:]).removeprefix("./")
        if "/" in path.strip("./") and self._exists(path):
            return posixpath.normpath(path)
        if re.fullmatch(r"requirements[\w.-]*\.txt", full):
            inner = glob.glob(f"*/{full}", root_dir=self._root or ".")
            is_entered = len(inner) == 1 and f"cd {posixpath.dirname(inner[0])}" in self._text
            return inner[0] if is_entered else full
        is_folder = full == path.rstrip("/") and re.fullmatch(r"\w[\w-]*", full)
        inner = glob.glob(f"*/{full}/setup.py", root_dir=self._root or ".") if is_folder else []
        return posixpath.dirname(inner[0]) if len(inner) == 1 else full

    def is_lost(self, path: str) -> bool:
        """The README installs a list or a project that the repository has nowhere, and that no step brings."""
        is_whole = (
            os.path.exists(os.path.join(self._root, ".git")) and os.path.dirname(self.path) == self._root
        )
        names = {"requirements.txt": ["requirement*"], ".": [*PROJECT_FILES, ".gitmodules"]}.get(path)
        # Without its own clone, the guide's text may have led the reader into another project.
        may_exist = not self._has_cloned if path == "." else self._is_made(path)
        if not (names and is_whole) or self.cwd != "." or self.clones or may_exist:
            return False
        patterns = ("*/" * depth + name for depth in range(3) for name in names)
        return not any(glob.glob(each, root_dir=self._root or ".") for each in patterns)

    def _is_made(self, folder: str) -> bool:
        """Whether the repository or a clone has this file or folder, or the guide may make it."""
        makes = rf"(?i)\b({_MAKERS})\b.*{re.escape(folder)}"
        is_known = self._exists(folder) or folder in self.clones or self.resolve(folder) != folder
        return is_known or bool(
            re.search(makes, self._text + reread_text(os.path.join(self._root, ".gitmodules")))
        )

    def _is_any_folder(self, full: str, path: str) -> bool:
        return "." not in full.strip("./") and re.fullmatch(_ANY_FOLDER, path) is not None

    def _exists(self, path: str) -> bool:
        folders = () if path.startswith(("/", "..")) else list_enclosing_folders(os.path.dirname(self.path))
        return any(os.path.exists(os.path.join(folder, path)) for folder in folders)


def _simplify(name: str) -> str:
    return re.sub(r"\.git$|[\W_]", "", name.lower())
