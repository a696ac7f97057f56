"""Where the README says how to install or to train, the files that it does not lead to may be leftovers."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence

from envdoctor.inputs.discovery.folders import folders_above, list_script_folders
from envdoctor.inputs.discovery.manual import Manual, ReadPage, is_readme
from envdoctor.inputs.discovery.pairing import OUTDATED, find_core_requests
from envdoctor.inputs.documents import Document
from envdoctor.inputs.installs.markdown import is_side_task, is_training
from envdoctor.inputs.kinds import is_code
from envdoctor.inputs.requirements import make_unreadable_install
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.model.facts import Facts, Location, Requirement, Unchecked
from envdoctor.wording import format_count

_NOT_LED_TO = "the README does not lead there for training; name a file to check it"
_NOT_MENTIONED, _NOT_REQUIRED = "the README does not mention", "the README does not require"
_OTHER_WAYS = r"(?i)\b(uv|conda|docker|colab|kaggle|module load)\b|(install|安装).*(torch|flash)"
_TRAINING_SERVICES = r"(?i)sagemaker|vertex ai|azure ?(ml|machine learning)"
_PACKAGE_FILES = ("requirements", "project", "lock", "pipfile", "yaml")


def follow_readmes(
    documents: list[Document],
    files: Sequence[str],
    root: str,
    changed: set[str],
    projects: dict[str, Requirement],
    read_page: ReadPage,
) -> tuple[list[Document], list[str]]:
    """The documents as the README of each repository rates them, and the code that is to be read.

    `changed` has the real paths of files that someone is working on. `projects` has each folder's project.
    An unread document in the result must be read, and the README followed again.
    """
    groups: dict[str, tuple[dict[str, Document], dict[str, str]]] = {}
    roots = {os.path.dirname(path): "" for path in (*files, *(each.path for each in documents))}
    roots = {folder: _find_root(folder, root) for folder in roots}

    def place(path: str) -> tuple[str, str]:
        top = roots[os.path.dirname(path)]
        groups.setdefault(top, ({}, {}))
        return top, os.path.normpath(path).removeprefix(os.path.join(top, ""))

    kept = [each for each in documents if not each.path]
    for document in (each for each in documents if each.path):
        top, name = place(document.path)
        groups[top][0][name] = document
    for path in files:
        top, name = place(path)
        groups[top][1][name] = path
    code = []
    for top, (own, paths) in groups.items():
        project = projects.get(os.path.abspath(top))
        copies = tuple(
            os.path.join(folder, "")
            for folder, each in projects.items()
            if each.name in load_packages() and folder > os.path.abspath(top)
        )
        is_fork = project is not None and project.name in load_packages()
        manual = Manual(top, own, paths, project.name if project else "", read_page)
        rater = _Rater(top, manual, own, changed, copies, is_fork)
        if wanted := rater.list_wanted():
            kept += wanted
            continue
        kept += (*rater.rate_all(), *rater.list_other_training(paths))
        code += [path for name, path in paths.items() if is_code(path) and rater.is_read(name, paths)]
    return kept, code


def _find_root(folder: str, root: str) -> str:
    """The top folder of the innermost repository."""
    root, folder = os.path.normpath(root), os.path.normpath(folder)
    while folder not in (root, ".", os.sep) and not os.path.exists(os.path.join(folder, ".git")):
        folder = os.path.dirname(folder) or "."
    return folder


class _Rater:
    def __init__(
        self,
        root: str,
        manual: Manual,
        documents: dict[str, Document],
        changed: set[str],
        copies: tuple[str, ...],
        is_framework: bool,
    ) -> None:
        self._is_framework = is_framework  # or a fork of one, whose subfolders hold its examples
        self._copies = copies  # the folders that hold a copy of a framework, with its examples
        self._root, self._manual, self._documents, self._changed = root, manual, documents, changed
        self._has_install, self._has_training = manual.has_install, manual.trains_in()
        has_jobs = any(each.launch.jobs or each.is_unread for each in documents.values())
        self._shows_jobs = self._has_training or (self._has_install and has_jobs)
        guides = [each for name, each in documents.items() if each.kind == "guide" and name in manual.named]
        self._has_steps = any(each.stacks for each in guides if os.path.dirname(each.path) in (root, ""))
        # Beside steps that install the repository's own files, a linked guide is another way to do so.
        self._is_complete = any(
            each.stacks and each.uses and is_readme(each.path) and os.path.dirname(each.path) in (root, "")
            for each in guides
        )
        self._used = {path for each in guides for path in each.uses}
        self._recipes = {path for each in manual.commands.values() for path in each.uses if not is_code(path)}
        # The pages may show only the steps for some tool in a subfolder.
        self._has_install &= (
            manual.installs_by_name
            or manual.pulls_image
            or any(each.stacks and self._is_installed(name, each) for name, each in documents.items())
        )

    def is_read(self, name: str, files: Collection[str]) -> bool:
        """The files that an entry point imports are found anyway, if the top of their package is listed."""
        folder, base = os.path.split(name)
        is_top = base == "__init__.py" and os.path.join(os.path.dirname(folder), base) not in files
        return not (self._has_training or self._is_spare(name)) or name in self._manual.named or is_top

    def _is_spare(self, name: str) -> bool:
        """An old attempt, or a notebook with pins of its own beside the repository's list. The README names neither."""
        manual, own, main = self._manual, self._documents.get(name), self._documents.get("requirements.txt")
        if not manual.named or name in manual.named | manual.notebooks:
            return False
        is_apart = name.endswith(".ipynb") and own and own.stacks and main and main.stacks
        return bool(is_apart or re.search(OUTDATED, name))

    def list_wanted(self) -> list[Document]:
        """The unread files that may be checked. The named ones come first, as they may show the training."""
        unread = {name: each for name, each in self._documents.items() if each.is_unread}
        named = [each for name, each in unread.items() if name in self._manual.named]
        if named and not self._has_training:
            return named
        return named + [each for name, each in unread.items() if self._may_be_checked(name, each)]

    def _may_be_checked(self, name: str, document: Document) -> bool:
        if document.kind == "dockerfile":
            is_offered = name in self._manual.side or os.path.basename(name) == "Dockerfile"
            return is_offered or not (self._has_training and os.sep in name)
        return self._may_be_main_job(document) or (document.kind == "script" and self._is_own(name))

    def _may_be_main_job(self, document: Document) -> bool:
        """The README shows no training, and the file is not an example in a copy of a framework."""
        return not (self._has_training or os.path.abspath(document.path).startswith(self._copies))

    def rate_all(self) -> Iterator[Document]:
        yield from self._manual.commands.values()
        skipped = []
        for name, document in self._documents.items():
            is_read = not document.is_unread
            if is_read and (
                document.is_affected(self._changed) or (document.is_empty and not document.launch.code)
            ):
                yield document
            elif is_read and (rated := self._rate(name, document)):
                is_documented = self._shows_jobs or document.kind == "notebook"  # It shows its own steps.
                stacks = (each._replace(is_documented=is_documented) for each in rated.stacks)
                yield rated._replace(stacks=tuple(stacks))
            elif document.kind == "script" and document.is_launch_only and self._is_own(name):
                yield document._replace(is_aside=True)
            elif document.kind != "python" and os.path.realpath(document.path) not in self._recipes:
                skipped.append(document.path)
        if skipped:
            what = skipped[0] + (f" and {format_count(len(skipped) - 1, 'more file')}" if skipped[1:] else "")
            yield Document("", "text", launch=Facts(unchecked=(Unchecked(what, _NOT_LED_TO),)))

    def list_other_training(self, files: dict[str, str]) -> Iterator[Document]:
        """The repository's own training scripts that the README does not lead to."""
        from envdoctor.inputs.code.files import Repository

        repository = Repository(())
        for name, path in files.items():
            is_other = name.endswith(".py") and not self.is_read(name, files) and self._is_own(name)
            if is_other and repository.open(path).is_training_script:
                yield Document(path, "python", is_aside=True)

    def _is_own(self, name: str) -> bool:
        """It is not for a side task, and lies in no copy of a framework and no project that is installed apart."""
        *folders, _ = name.split(os.sep)
        return not (
            (self._is_framework and folders not in ([], ["scripts"]))
            or any(map(is_side_task, name.split(os.sep)))
            or "examples" in folders[1:]  # those of another project
            or name in self._manual.side
            or name.startswith(self._apart)
            or os.path.abspath(os.path.join(self._root, name)).startswith(self._copies)
            or not load_packages().keys().isdisjoint(each.lower().replace("_", "-") for each in folders)
        )

    @functools.cached_property
    def _apart(self) -> tuple[str, ...]:
        """The subfolders with packages of their own that the README's steps do not install."""
        own = {name: each for name, each in self._documents.items() if each.stacks and os.sep in name}
        return tuple(
            os.path.join(os.path.dirname(name), "")
            for name, each in own.items()
            if each.kind in (*_PACKAGE_FILES, "guide") and not self._is_installed(name, each)
        )

    def _rate(self, name: str, document: Document) -> Document | None:
        """None if it is not to be checked."""
        manual = self._manual
        is_stray = document.kind == "guide" and bool(manual.named) and name not in manual.named
        if (listing := document.report) and listing.packages and self._has_install and self._has_training:
            why = f"the packages of {document.path}, which the README does not install"
            return document._replace(report=listing._replace(assumption=why, is_unused=True))
        if self._is_spare(name) and (document.launch.jobs or document.kind == "notebook"):
            return None
        if document.kind == "script" and name not in manual.named and re.search(r"(^|/)\.\w+/", name):
            return None  # A hidden folder holds the project's own tools.
        if self._is_spare(name) and document.kind in _PACKAGE_FILES:
            return _assume(document, _NOT_MENTIONED, True)
        if self._is_second_list(name, document) and not (self._has_training and os.sep in name):
            return _assume(document, _NOT_REQUIRED, False)
        if self._is_for_image(document):
            return _assume(document, _NOT_REQUIRED, True)
        if self._is_for_service(name, document):
            document = _install_after(document, "the image of the training service")
        if not (self._has_install or self._has_training or is_stray) or document.report:
            return document
        if document.launch.jobs or not (document.stacks or document.mistakes):
            is_led_to = name in manual.named and os.path.realpath(document.path) not in self._recipes
            return document if is_led_to or self._may_be_main_job(document) else None
        if document.kind == "project" and os.sep not in name and manual.installs_by_name:
            return self._mark_extras(_install_after(document, "the published form of the project"))
        if self._is_installed(name, document):
            if is_stray and self._is_framework:  # A fork keeps the framework's manual.
                return _assume(document, _NOT_MENTIONED, False)
            return self._mark_extras(_install_with_pip(document) if self._is_only_way(name) else document)
        if self._has_training and os.path.abspath(document.path).startswith(self._copies):
            return None
        if name in manual.side | manual.named or (
            name == "Dockerfile" and "docker" in manual.text.lower() and not manual.pulls_image
        ):
            offered = document._replace(
                stacks=tuple(each._replace(is_offered=True) for each in document.stacks)
            )
            return _assume(offered, _NOT_REQUIRED, self._has_training and self._is_apart(document))
        if self._has_training and os.sep in name:
            return None
        return _assume(document, _NOT_MENTIONED, True)

    def _is_for_image(self, document: Document) -> bool:
        """The README only builds an image that installs this list, with a Python and other steps of its own."""
        image = (
            self._documents.get("Dockerfile") if self._manual.builds_image and not self._has_steps else None
        )
        is_used = image and image.stacks and os.path.realpath(document.path) in image.uses
        return bool(is_used) and document.kind in _PACKAGE_FILES

    def _is_for_service(self, name: str, document: Document) -> bool:
        """A service installs the list that is uploaded with the script, in an image that has torch already."""
        return (
            document.kind == "requirements"
            and os.sep in name
            and re.search(_TRAINING_SERVICES, self._manual.text) is not None
            and all("torch" not in find_core_requests(each) for each in document.stacks)
        )

    def _is_installed(self, name: str, document: Document) -> bool:
        """Whether a reader who wants to train installs from this file."""
        manual = self._manual
        if is_readme(name) and os.sep in name and self._has_training:
            return name in manual.named and manual.trains_in(os.path.dirname(name))
        if os.sep in name and document.kind in _PACKAGE_FILES and self._has_own_readme(os.path.dirname(name)):
            return True
        if self._is_apart(document) or (
            document.kind == "guide" and self._is_complete and not is_readme(name)
        ):
            return False
        if document.kind == "dockerfile" and manual.builds_image:
            return name in manual.named or (os.path.basename(name) == "Dockerfile" and self._serves(name))
        if document.kind == "lock" and re.search(r"\b(uv (sync|run)|poetry )", manual.text):
            return self._serves(name) or os.path.dirname(name) in manual.text
        if name in manual.named:
            is_for_training = not self._has_training or document.kind not in _PACKAGE_FILES
            return is_for_training or os.path.realpath(document.path) in self._used or self._trains_on(name)
        # With no install steps, the reader takes the list of packages that is next to the training code.
        return not self._has_install and any(map(self._serves, self._list_package_files(name, document)))

    def _list_package_files(self, name: str, document: Document) -> list[str]:
        """The file itself, or those that a guide or a script installs and that are judged only as part of it."""
        replaced = [os.path.relpath(path, self._root or ".") for path in document.stands_for]
        is_only_script = document.kind in ("script", "makefile") and self._lists == [name]
        return [name] if document.kind in _PACKAGE_FILES or is_only_script else replaced

    @functools.cached_property
    def _lists(self) -> list[str]:
        """The files that install packages."""
        documents = self._documents.items()
        return [
            name
            for name, each in documents
            if each.stacks or each.mistakes or (each.is_unread and each.kind == "dockerfile")
        ]

    def _is_second_list(self, name: str, document: Document) -> bool:
        """The README names no install, and a reader would rather take another list of packages."""
        if self._has_install or not (self._manual.named and document.stacks):
            return False
        if document.kind not in _PACKAGE_FILES:
            return False
        folder = os.path.dirname(name)
        usual = os.path.join(folder, "requirements.txt")
        is_project = document.kind == "project" and self._has_training
        # Beside requirements.txt, requirements_sglang.txt is for a variant.
        is_variant = (
            document.kind == "requirements" and name != usual and not is_training(os.path.basename(name))
        )
        is_side = not document.launch.jobs and (is_side_task(name) or self._lies_apart_from_training(name))
        is_unrelated = is_side or self._is_other_project(folder)
        if not (is_project or is_variant or is_unrelated):
            return False
        lists = [
            path
            for own, each in self._documents.items()
            if any(map(find_core_requests, each.stacks))
            for path in self._list_package_files(own, each)
        ]
        if (is_project or is_variant) and usual in lists:
            return True
        return is_unrelated and any(
            path != name and not is_side_task(path) and (is_side or os.sep not in path) for path in lists
        )

    def _lies_apart_from_training(self, name: str) -> bool:
        """It serves only a subfolder, and the repository's training scripts are all elsewhere."""
        inside = self._find_served_folder(name)
        scripts = () if inside.startswith(".") else self._manual.training_scripts
        return bool(scripts) and not any(each.startswith(inside + os.sep) for each in scripts)

    def _is_other_project(self, folder: str) -> bool:
        """A subfolder with a README and a licence of its own, which the repository's README does not mention."""
        if not folder or os.path.basename(folder) in self._manual.text:
            return False
        names = [each.lower() for each in os.listdir(os.path.join(self._root, folder))]
        return any(map(is_readme, names)) and any(each.startswith(("license", "licence")) for each in names)

    def _is_only_way(self, name: str) -> bool:
        """The README trains but says nothing of an install, and this is the one list of packages."""
        return (
            self._has_training
            and self._lists == [name] == ["requirements.txt"]
            and not re.search(_OTHER_WAYS, self._manual.text)
        )

    def _is_apart(self, document: Document) -> bool:
        """The README has steps that do not install it. It is offered as another way, or only as a reference."""
        is_used = (
            document.kind in ("guide", "script", "lock", "notebook")
            or os.path.realpath(document.path) in self._used
        )
        return self._has_steps and not is_used

    def _has_own_readme(self, folder: str) -> bool:
        """Whether a README there shows how to train, and leaves the install to the files beside it."""
        pages = [name for name in self._manual.named if is_readme(name) and os.path.dirname(name) == folder]
        has_steps = any(self._documents[name].stacks for name in pages if name in self._documents)
        return bool(pages) and not has_steps and self._manual.trains_in(folder)

    def _find_served_folder(self, name: str) -> str:
        *_, folder = list_script_folders(os.path.join(self._root, name))
        return os.path.relpath(folder, self._root or ".")

    def _trains_on(self, name: str) -> bool:
        inside = self._find_served_folder(name)
        return inside.startswith(".") or self._manual.trains_in(inside)

    def _serves(self, name: str) -> bool:
        *_, folder = list_script_folders(os.path.join(self._root, name))
        return any(folder in folders_above(os.path.join(self._root, each)) for each in self._manual.named)

    def _mark_extras(self, document: Document) -> Document:
        """An extra or a group that the README does not mention. With no steps, one that adds an engine is needed."""
        stacks = list(document.stacks)
        if document.kind == "lock" and not any(self._names_extra(each.label) for each in stacks):
            return document  # Its stacks are alternatives, and the first is no more usual than the others.
        for index, stack in list(enumerate(stacks))[1:]:
            if not stack.label.endswith("]") or self._names_extra(stack.label):
                continue
            added = find_core_requests(stack).keys() - find_core_requests(stacks[0]).keys() - {"torch"}
            if self._has_install or not added:
                stacks[index] = stack._replace(assumption=f"an install of {stack.label}", is_unused=True)
        return document._replace(stacks=tuple(stacks))

    def _names_extra(self, label: str) -> bool:
        extra = re.search(r"\[(.*)\]$", label)
        return bool(
            extra and re.search(rf"(\[|,|--extra |--group ){re.escape(extra[1])}\b", self._manual.text)
        )


def _assume(document: Document, reason: str, is_unused: bool) -> Document:
    why = f"an install from {document.path}, which {reason}"
    stacks = (each for each in document.stacks if not (each.assumption and document.kind == "guide"))
    return document._replace(
        is_unused=is_unused,
        stacks=tuple(
            each._replace(
                assumption=each.assumption or why,
                is_unused=is_unused or each.is_unused or each is not document.stacks[0],
            )
            for each in stacks
        ),
    )


def _install_with_pip(document: Document) -> Document:
    """A list without torch is meant for an environment that has it."""
    [stack] = document.stacks
    installs = tuple(each._replace(installer=each.installer or "pip") for each in stack.installs)
    is_whole = "torch" in find_core_requests(stack)
    return document._replace(stacks=(stack._replace(installs=installs),)) if is_whole else document


def _install_after(document: Document, what: str) -> Document:
    """`what` has unknown packages, so the versions that the document leaves open are unknown too."""
    earlier = make_unreadable_install(what, Location(document.path))
    return document._replace(
        stacks=tuple(each._replace(installs=(earlier, *each.installs)) for each in document.stacks)
    )
