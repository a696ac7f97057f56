"""The files of a repository, without those that are only a part of another or an older form of it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import names_other_accelerator
from envdoctor.inputs.discovery.folders import folders_above, list_script_folders
from envdoctor.inputs.discovery.listed import add_listed_packages
from envdoctor.inputs.discovery.manual import is_readme, read_manual_page
from envdoctor.inputs.discovery.pairing import find_core_requests
from envdoctor.inputs.discovery.sequences import follow_sequences
from envdoctor.inputs.discovery.undocumented import follow_readmes
from envdoctor.inputs.discovery.uv_scripts import add_script_stacks
from envdoctor.inputs.discovery.walk import find_files, may_hold_facts
from envdoctor.inputs.documents import Document, may_set_up, read_document
from envdoctor.inputs.kinds import (
    PACKAGE_LISTS,
    InputKind,
    classify_name,
    is_conda_environment,
    is_requirement_like,
    may_install,
)
from envdoctor.inputs.launch import is_manifest
from envdoctor.inputs.requirements import make_unreadable_install
from envdoctor.inputs.settings import FindSettings
from envdoctor.inputs.text import reread_text
from envdoctor.knowledge.frameworks import list_wrapping_packages
from envdoctor.knowledge.versions import satisfies
from envdoctor.model.facts import Facts, Install, Location, Requirement, Unchecked

_OTHER_INSTALLERS = r"(?<![a-z])(conda|mamba|apt|deb|yum|brew|system|os)(?![a-z])"
_FEW_FILES = 50  # parsing this many costs less than following the README twice
_OTHER_ACCELERATOR = Facts(
    unchecked=(Unchecked("files for other accelerators", "their names say ROCm, Ascend or the like"),)
)


def read_folder(folder: str, find_settings: FindSettings) -> tuple[list[Document], list[str]]:
    """Its inputs, and the paths of its Python files and notebooks."""
    found = list(find_files(folder, find_settings))
    files = [path for path in found if isinstance(path, str)]
    inputs = [path for path in found if isinstance(path, InputError) or may_hold_facts(path)]
    documents = list(read_all(inputs, find_settings))
    for readme in (
        path for path in files if is_readme(path) and os.path.samefile(os.path.dirname(path) or ".", folder)
    ):
        documents = add_listed_packages(documents, readme)
    return select_independent(documents, files, find_settings, folder)


def read_all(
    found: Sequence[str | InputError], find_settings: FindSettings, needed: Container[str] = ()
) -> Iterator[Document]:
    """A broken list of packages is a mistake. Any other file that cannot be read is listed as unchecked.

    Among many files, those that may not matter and are not `needed` stay unread until `select_independent`.
    """
    seen: set[str] = set()
    for path in found:
        if isinstance(path, InputError):
            yield Document("", "text", launch=Facts(unchecked=(Unchecked("a folder", str(path)),)))
            continue
        kind = classify_name(path) or "text"
        if kind in ("dockerfile", "script", "guide") and _is_for_other_accelerator(path):
            yield Document(path, "text", launch=_OTHER_ACCELERATOR)
        elif (identity := _identify(path)) not in seen:
            seen.add(identity)
            if len(found) > _FEW_FILES and path not in needed and _can_wait(path, kind):
                yield Document(path, kind, is_unread=True)
            else:
                yield _read_found(path, find_settings(path).python)


def _can_wait(path: str, kind: InputKind) -> bool:
    """Whether the file has no effect on how any other file is installed."""
    if kind == "script":
        return not may_set_up(reread_text(path))
    if kind == "yaml":
        text = reread_text(path)
        return not (is_conda_environment(text) or is_manifest(text))
    return kind in ("python", "dockerfile")


def _identify(path: str) -> str:
    """The files of one project are read together, so the first stands for all."""
    return os.path.realpath(os.path.dirname(path) if classify_name(path) == "project" else path)


def _read_found(path: str, python: str | None) -> Document:
    try:
        document = read_document(path, python)
        if not (document.mistakes and _is_other_format(document.mistakes[0])):
            return document
        error = document.mistakes[0]
        if error.path != path or document.kind != "requirements":
            return document._replace(mistakes=())  # The stack lists the invalid part as unchecked.
    except InputError as raised:
        error = raised
        if _lists_packages(path) and not _is_other_format(error):
            return Document(path, "text", mistakes=(error,))
    return Document(path, "text", launch=Facts(unchecked=(Unchecked(path, str(error)),)))


def _lists_packages(path: str) -> bool:
    if classify_name(path) != "yaml":
        return classify_name(path) in PACKAGE_LISTS
    text = reread_text(path)  # With `{{`, it is a template for a tool such as Helm.
    return "{{" not in text and (is_conda_environment(text) or (is_manifest(text) and may_install(text)))


def _is_other_format(error: InputError) -> bool:
    """Whether the file is a template, prose or another installer's list, and so was never meant to be valid."""
    path = error.path or ""
    name, lines = os.path.basename(path).lower(), reread_text(path).split("\n")
    if re.search(r"\{[{%]", path + "".join(lines[error.line - 1 : error.line] if error.line else ())):
        return True
    if classify_name(path) != "requirements" or name == "requirements.txt":
        return False
    return bool(re.search(_OTHER_INSTALLERS, name)) or not any(map(is_requirement_like, lines))


def select_independent(
    documents: list[Document],
    files: Sequence[str],
    find_settings: FindSettings,
    root: str = ".",
    changed: Collection[str] = (),
) -> tuple[list[Document], list[str]]:
    """Leaves out files that are part of another, and requests whose lock is up to date. Mistakes stay.

    `files` are all that may be inputs. The Python files and notebooks to read among them are returned too.
    """
    read_page, projects = functools.cache(read_manual_page), _find_projects(documents)
    while True:
        rated, code = follow_readmes(_drop_parts(documents), files, root, set(changed), projects, read_page)
        if not (wanted := {each.path for each in rated if each.is_unread}):
            break
        documents = [
            _read_found(each.path, find_settings(each.path).python) if each.path in wanted else each
            for each in documents
        ]
    rated = add_script_stacks(list(_add_frameworks(rated, projects)), root)
    own = (each.path for each in rated if each.kind == "python" and each.stacks)
    return rated, list(dict.fromkeys([*code, *own]))


def _drop_parts(documents: list[Document]) -> list[Document]:
    documents = [_drop_unrelated_stacks(document) for document in documents]
    parts = {path for each in documents if each.stacks or each.launch.jobs for path in each.uses}
    locks = {source: document for document in documents for source in _list_lock_sources(document)}
    kept = {}
    locked = []
    for document in documents:
        lock = locks.get(document.path if document.kind != "project" else os.path.dirname(document.path))
        if lock and lock.stacks and not document.mistakes and _is_current(lock, document):
            locked.append((lock.path, document.uses | {os.path.realpath(document.path)}))
        elif os.path.realpath(document.path) not in parts or _is_entry_point(document):
            kept[document.path] = document
        elif document.kind == "script" or document.mistakes:
            kept[document.path] = document._replace(stacks=())
    for path, sources in locked:
        if path in kept:
            kept[path] = kept[path]._replace(uses=kept[path].uses | sources)
    return follow_sequences(list(_mark_add_ons(list(kept.values()))))


def _find_projects(documents: list[Document]) -> dict[str, Requirement]:
    """For each folder with a project, the requirement that installs the project itself."""
    return {
        os.path.dirname(os.path.abspath(document.path)): requirement
        for document in documents
        if document.kind == "project" and document.stacks
        for requirement in document.stacks[0].installs[-1].requirements[-1:]
        if requirement.url == "."
    }


def _add_frameworks(kept: Iterable[Document], found: dict[str, Requirement]) -> Iterator[Document]:
    """In a framework's own repository, every stack is there to run that framework."""
    projects = {
        folder: (Install((each,)),) for folder, each in found.items() if each.name in list_wrapping_packages()
    }
    for document in kept:
        own = next(filter(None, map(projects.get, folders_above(document.path))), ()) if projects else ()
        yield document._replace(framework=own)


def _mark_add_ons(documents: list[Document]) -> Iterator[Document]:
    """A short requirements file beside a far longer list is installed after it, so its other packages are unknown."""
    mains: dict[str, Document] = {}
    for document in documents:
        if document.stacks and _is_entry_point(document):
            mains.setdefault(os.path.dirname(os.path.abspath(document.path)), document)
    for document in documents:
        is_side_file = document.kind == "requirements" and document.stacks and not _is_entry_point(document)
        is_one_of_a_set = os.path.basename(os.path.dirname(document.path)) == "requirements"
        folders = (folders_above if is_one_of_a_set else list_script_folders)(document.path)
        main = next(filter(None, map(mains.get, folders)), None) if is_side_file else None
        if main and 0 < 2 * len(find_core_requests(document.stacks[0])) < len(
            find_core_requests(main.stacks[0])
        ):
            earlier = make_unreadable_install(
                f"whatever is installed before {document.path}", Location(document.path)
            )
            [stack] = document.stacks
            document = document._replace(stacks=(stack._replace(installs=(earlier, *stack.installs)),))
        yield document


def _is_for_other_accelerator(path: str) -> bool:
    return names_other_accelerator("/".join(path.split(os.sep)[-2:]))


def _drop_unrelated_stacks(document: Document) -> Document:
    """Leaves out files for other accelerators, and commands such as `pip install ruff` in a lint script."""
    if (document.stacks or document.launch.jobs) and _is_for_other_accelerator(document.path):
        return document._replace(stacks=(), launch=_OTHER_ACCELERATOR)
    if document.kind not in ("script", "makefile", "notebook"):
        return document
    return document._replace(stacks=tuple(stack for stack in document.stacks if find_core_requests(stack)))


def _is_entry_point(document: Document) -> bool:
    """People install these directly, whatever else uses them."""
    name = os.path.basename(document.path)
    return (
        document.kind in ("project", "lock", "pipfile")
        or (name == "requirements.txt" and not re.search(r"(?i)(^|/)docker[^/]*/[^/]+$", document.path))
        or name.startswith("environment.")
    )


def _list_lock_sources(document: Document) -> list[str]:
    """The project folder or the `.in` file that this document may have been resolved from."""
    if document.kind == "lock":
        return [os.path.dirname(document.path)]
    if document.kind == "pipfile" and document.path.endswith(".lock"):
        return [document.path.removesuffix(".lock")]
    is_compiled = document.kind == "requirements" and document.path.endswith(".txt")
    return [document.path.removesuffix(".txt") + ".in"] if is_compiled else []


def _is_current(lock: Document, request: Document) -> bool:
    """Whether the lock still meets the request. If so, people install the lock and do not resolve again."""
    locked: dict[str, set[str]] = {}
    for stack in lock.stacks:
        for name, specifiers in find_core_requests(stack).items():
            locked.setdefault(name, set()).update(each[2:] for each in specifiers if each.startswith("=="))
    return all(
        name in locked
        and any(
            not specifier
            or not locked[name]
            or any(satisfies(version, specifier) for version in locked[name])
            for specifier in specifiers
        )
        for stack in request.stacks
        for name, specifiers in find_core_requests(stack, with_sources=False).items()
    )
