"""Follows a repository's README to the install steps and the training commands that a reader would run."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from envdoctor.inputs.discovery.mentions import Mentions
from envdoctor.inputs.documents import Document
from envdoctor.inputs.installs.markdown import is_side_task, is_training, split_side_tasks
from envdoctor.inputs.kinds import classify_name, is_code
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.model.facts import Fact, Job
from envdoctor.model.keys import Key

_MAX_LINKS_DEEP = 2
_MAKE = r"(?m)(?:^[ $]*|`)make +([\w-]+)"
_LIST_ITEM = r"(?m)^[ \t]*[-*|][ `*\[]*[\w./-]+\.py\b(?![ ]+-{1,2}\w)"
_PULLS = r"docker pull |(?i:in(side)? an? \**(singularity|apptainer))"
_OTHER_PAGE = (
    r"(?i)readme[._-](?!md|rst)|[_-]readme|contribut|change|faq|troubleshoot|license|(agents|claude)\.md"
)


class Page(NamedTuple):
    text: str  # without the sections about side tasks
    side: str
    commands: Document


ReadPage = Callable[[str, str, str], Page]


def read_manual_page(path: str, root: str, project: str) -> Page:
    from envdoctor.inputs.installs.guide import read_launch_commands

    whole = reread_text(path)
    if project not in load_packages():
        whole = _spell_out_commands(whole, root)
    launch, used = read_launch_commands(whole, path)
    return Page(
        *split_side_tasks(whole, path.endswith(".rst")), Document(path, "script", launch=launch, uses=used)
    )


def _spell_out_commands(text: str, root: str) -> str:
    """Writes a command that the project installs as the `python -m` that it stands for."""
    project = reread_text(os.path.join(root, "pyproject.toml"))
    for table in re.findall(r"(?s)\[(?:project|tool\.poetry)\.scripts\](.*?)(?:\n\[|\Z)", project):
        for name, module in re.findall(r"""(?m)^"?([\w-]+)"? *= *["']([\w.]+):""", table):
            command = rf"(?m)^([ $]*)(?:(?:uv|poetry) run +)?{name}(?= +[a-z-]| *\\?$)"
            text = re.sub(command, rf"\1python -m {module}", text)
    return text


class Manual:
    """The README, the pages and scripts that it leads to, and what they name. Paths are relative to `root`."""

    def __init__(
        self,
        root: str,
        documents: dict[str, Document],
        files: Iterable[str],
        project: str,
        read_page: ReadPage,
    ) -> None:
        self._read = read_page
        self._root, self._documents, self._project = root, documents, project
        self._files = {*files, *documents}
        self._readmes: dict[str, list[str]] = {}
        for path in sorted(filter(is_readme, self._files)):
            self._readmes.setdefault(os.path.dirname(path), []).append(path)
        self._mentions = Mentions(root, self._files)
        self.text = ""  # without the sections about side tasks, such as evaluation
        self.named: set[str] = set()
        self.side: set[str] = set()  # named only for a side task, or on a page that the reader does not need
        self.commands: dict[str, Document] = {}  # the launch commands of each page
        self._linked: list[str] = []
        self.notebooks: set[str] = set()  # Beside a training script, these are only demonstrations.
        self._listed: set[str] = set()  # named only in a list of the repository's files
        pages = self._find_readme("")
        for _ in range(_MAX_LINKS_DEEP + 1):
            for page in pages:
                self._read_page(page)
            if lacks_training := not self.trains_in():
                self._add(self._listed)
                lacks_training = not self.trains_in()
            pages = [page for page in self._list_linked_pages() if self._is_needed(page, lacks_training)]
        if not self.trains_in():  # as in "the scripts are in examples/"
            folders = tuple(f"{each}/" for each in self._linked if not is_side_task(each))
            self._add(path for path in self._files if path.startswith(folders) and not self._is_pins(path))
        if not self.trains_in():
            self.named |= self.notebooks
        self.side.update(self._list_linked_pages())
        self.side -= self.named

    @property
    def has_install(self) -> bool:
        return self.installs_by_name or self.pulls_image or any(map(self._is_pins, self.named))

    @property
    def builds_image(self) -> bool:
        return bool(re.search(r"docker[ -](build|compose)", self.text))

    @property
    def pulls_image(self) -> bool:
        """Whether it runs in an image that the reader does not build."""
        return bool(re.search(_PULLS, self.text)) and not self.builds_image

    @property
    def installs_by_name(self) -> bool:
        """Whether it installs the published form of the repository's own project."""
        name = self._project.replace("-", "[-_.]")
        pattern = rf"(pip3? install|uv add).*[ /\"']{name.lower()}(?![\w/-])"
        return bool(name) and re.search(pattern, self.text.lower()) is not None

    @functools.cached_property
    def training_scripts(self) -> list[str]:
        """All the repository's files that train or start a training job, whether the README names them or not."""
        from envdoctor.inputs.code.files import PythonFile

        code = (path for path in self._files if is_code(path))
        return [
            *(path for path, each in self._documents.items() if each.is_unread or each.launch.jobs),
            *(
                path
                for path in code
                if PythonFile(os.path.join(self._root, path), "", "script").is_training_script
            ),
        ]

    def trains_in(self, folder: str = "") -> bool:
        """Whether it shows a training command, or names a training script, in this folder or below."""
        from envdoctor.inputs.code.files import PythonFile

        named = [path for path in self.named if path.startswith(os.path.join(folder, ""))]
        scripts = (each.get(path) for path in named for each in (self._documents, self.commands))
        code = (os.path.join(self._root, path) for path in named if path.endswith(".py"))
        return any(_may_train(job) for each in scripts if each for job in each.launch.jobs) or any(
            PythonFile(path, "", "script").is_training_script for path in code
        )

    def _is_pins(self, path: str) -> bool:
        document = self._documents.get(path)
        return bool(document and document.stacks and not document.launch.jobs and not is_code(path))

    def _find_readme(self, folder: str) -> list[str]:
        return self._readmes.get(folder, [])[:1]

    def _list_linked_pages(self) -> list[str]:
        pages = (page for each in self._linked for page in self._find_readme(each) or [each])
        return [
            page
            for page in dict.fromkeys(pages)
            if page.endswith((".md", ".rst")) and page not in self.named and not re.search(_OTHER_PAGE, page)
        ]

    def _is_needed(self, page: str, lacks_training: bool) -> bool:
        """A reader goes on to another page for the steps that are still missing."""
        if is_side_task(page):
            return False
        if self._is_pins(page) and not self.has_install:
            return True
        return lacks_training or (classify_name(page) == "guide" and not is_readme(page))

    def _read_page(self, page: str) -> None:
        path, folder = os.path.normpath(os.path.join(self._root, page)), os.path.dirname(page)
        text, side, commands = self._read(path, self._root, self._project)
        self.text += text
        self._linked += self._mentions.find_linked(text, folder)
        self.side |= self._mentions.find_files(side, folder)
        self.side.update(
            page for each in self._mentions.find_linked(side, folder) for page in self._find_readme(each)
        )
        if commands.launch.jobs or commands.launch.code:
            self.commands[page] = commands
        makefile = os.path.join(folder, "Makefile")
        targets = re.findall(_MAKE, text) if makefile in self._files else []
        is_made = targets and self._makes_training(makefile, targets)
        listed = self._mentions.find_files("\n".join(re.findall(_LIST_ITEM, text)), folder)
        self._listed |= listed
        named = self._mentions.find_files(re.sub(_LIST_ITEM, "", text), folder)
        self._add({page, *named, *([makefile] if is_made else ())})

    def _makes_training(self, makefile: str, targets: list[str]) -> bool:
        """Whether the name or the commands of one of the targets are about training."""
        from envdoctor.inputs.installs.makefile import list_recipe_lines

        if any(map(is_training, targets)):
            return True
        if not (document := self._documents.get(makefile)):
            return False
        launch = document.launch
        lines = list_recipe_lines(reread_text(document.path), document.path, targets)
        programs = [
            each.program
            for each in (launch.code.launches if launch.code else ())
            if each.origin.line in lines
        ]
        return any(is_training(each) and not is_side_task(each) for each in programs) or any(
            job.origin.line in lines and Key.LAUNCH_METHOD in job.values for job in launch.jobs
        )

    def _add(self, paths: Iterable[str]) -> None:
        """Also adds the files that the scripts among them name."""
        pending = list(paths)
        for path in pending:
            if path not in self.named and is_side_task(path) and not is_readme(path):
                self.side.add(path)
            elif path.endswith(".ipynb"):
                self.notebooks.add(path)
            elif path not in self.named:
                self.named.add(path)
                if classify_name(path) == "script":
                    text = re.sub(r"(?m)^\s*#.*", "", reread_text(os.path.join(self._root, path)))
                    self.text += text
                    pending += self._mentions.find_files(text, os.path.dirname(path))


def is_readme(path: str) -> bool:
    return os.path.basename(path).lower() in ("readme.md", "readme.rst")


def _may_train(job: Job) -> bool:
    return job.values.get(Key.LAUNCH_ROLE, Fact("trainer")).value == "trainer" and job.origin.line is not None
