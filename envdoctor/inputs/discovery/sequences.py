"""A file that a guide or a script installs is judged as that sequence ends, and not alone."""

from __future__ import annotations

import os
from collections.abc import Iterator

from envdoctor.inputs.discovery.manual import is_readme
from envdoctor.inputs.documents import Document
from envdoctor.inputs.installs.markdown import is_training
from envdoctor.knowledge.frameworks import load_packages
from envdoctor.model.facts import Facts, Install, Requirement

_FILES = ("requirements", "project", "yaml")


def follow_sequences(documents: list[Document]) -> list[Document]:
    sequences = [
        (document, stack, set(stack.requirements))
        for document in documents
        if document.kind in ("guide", "script")
        for stack in document.stacks
        if not stack.assumption
    ]
    kept = {document.path: document for document in documents}
    for document in documents:
        if document.kind in _FILES and document.stacks and not document.launch.jobs:
            path = os.path.realpath(document.path)
            users = [each for each in sequences if path in each[0].uses or document.uses & each[0].uses]
            users = [each for each in users if _covers(each[1], each[2], document.stacks[0])]
            users = [each for each in users if not _only_borrows(each[0].path, path)]
            if users:
                stacks = _add_extras(document, users[0][1], set().union(*(each[2] for each in users)))
                kept[document.path] = document._replace(stacks=tuple(stacks))
            for user in {each[0].path for each in users}:
                kept[user] = kept[user]._replace(stands_for=(*kept[user].stands_for, document.path))
    return list(kept.values())


def _only_borrows(user: str, path: str) -> bool:
    """The README of a tool in a subfolder does not say how the whole repository is installed."""
    folder = os.path.realpath(os.path.dirname(user))
    is_for_all = is_training(os.path.basename(folder)) or path.startswith(folder + os.sep)
    return is_readme(user) and not is_for_all and os.path.basename(folder) not in ("docs", "doc")


def _list_asked(stack: Facts) -> list[Requirement]:
    return [each for each in stack.requirements if not (each.editable and each.url == ".")]


def _covers(sequence: Facts, installed: set[Requirement], stack: Facts) -> bool:
    """With settings that only uv sees, a project still has a stack of its own beside pip's."""
    settings = {_select_settings(install) for install in stack.installs} - {_select_settings(Install())}
    asked = _list_asked(stack)
    is_locked = any(install.no_deps and install.overrides for install in sequence.installs)
    return (
        bool(asked)
        and not is_locked
        and installed.issuperset(asked)
        and settings <= set(map(_select_settings, sequence.installs))
    )


def _select_settings(install: Install) -> object:
    return install.overrides, install.exclude_newer, install.redeclared, install.package_indexes


def _add_extras(document: Document, sequence: Facts, installed: set[Requirement]) -> Iterator[Facts]:
    """An extra that no sequence installs is added to the environment that one has made."""
    for stack in document.stacks[1:]:
        if any(each.name in load_packages() and each not in installed for each in _list_asked(stack)):
            installs = sequence.installs + stack.installs
            yield stack._replace(
                installs=installs,
                values=sequence.values,
                assumption=f"an install of {stack.label}",
                is_unused=True,
            )
