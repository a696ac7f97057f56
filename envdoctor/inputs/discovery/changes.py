"""The part of a repository that some changed files affect. The hook reads no more than this."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from envdoctor.inputs.discovery.folders import list_script_folders
from envdoctor.inputs.discovery.pairing import find_core_requests
from envdoctor.inputs.discovery.repository import read_all, select_independent
from envdoctor.inputs.discovery.walk import find_files, may_hold_facts, read_excludes
from envdoctor.inputs.documents import Document
from envdoctor.inputs.kinds import classify_name, is_code, is_conda_environment, may_install
from envdoctor.inputs.launch import is_manifest
from envdoctor.inputs.settings import FindSettings
from envdoctor.inputs.text import reread_text

_RUNS_COMMANDS = ("script", "makefile", "notebook", "guide", None)
# These hold no facts of their own, but matter if another file names them.
_PARTS = (".yaml", ".yml", ".json", ".txt", ".in", ".pip", ".sh", ".bash")
_BREAKS = b"/\\=:,;\"'`()[]<>|&"
_WORD_BREAKS = bytes.maketrans(_BREAKS, b" " * len(_BREAKS))


def read_changed(
    paths: Sequence[str], find_settings: FindSettings
) -> tuple[list[Document], set[str] | None, list[str]]:
    """Files of the repository at the current folder, and the real paths of the changed ones, and all its code.

    The paths are None when the settings changed, because those affect every stack.
    """
    included = [os.path.normpath(path) for path in paths if not _is_excluded(path, find_settings)]
    inputs = dict.fromkeys(_select_inputs(included))
    changed = [path for path in included if path in inputs or _may_be_part(path)]
    is_reconfigured = any(map(_holds_settings, included))
    if not (changed or is_reconfigured):
        return [], set(), []
    others = [
        found for found in find_files(".", find_settings) if isinstance(found, str) and found not in inputs
    ]
    files = [*inputs, *others]
    if is_reconfigured:
        documents = list(read_all(_select_inputs(files), find_settings))
        documents, code = select_independent(documents, files, find_settings)
        return documents, None, code
    real = set(map(os.path.realpath, changed))
    related = _read_related(list(inputs), changed, others, find_settings)
    documents, code = select_independent(related, files, find_settings, ".", real)
    # Any script may import a changed module, whether the README leads to it or not.
    return documents, real, list(filter(is_code, files)) if any(map(is_code, changed)) else code


def _read_related(
    inputs: list[str], changed: list[str], others: list[str], find_settings: FindSettings
) -> list[Document]:
    """The changed inputs, the files that name a changed file, all pins, and the scripts on changed pins."""
    if "README.md" in (*inputs, *others) and may_hold_facts("README.md"):  # It comes before any other guide.
        others = [path for path in others if path == "README.md" or classify_name(path) != "guide"]
    texts = {path: reread_text(path) for path in others if _may_name_files(path)}
    related = set(_select_inputs(_find_users(changed, texts)))
    if not (inputs or related or any(map(is_code, changed))):
        return []
    needed = {*inputs, *related}
    related.update(path for path in others if _may_give_stacks(path, texts.get(path, "")))
    documents = list(read_all([*inputs, *filter(related.__contains__, others)], find_settings, needed))
    real = set(map(os.path.realpath, changed))
    folders = tuple(_list_affected_folders(document for document in documents if document.is_affected(real)))
    scripts = (path for path in others if path not in related and os.path.abspath(path).startswith(folders))
    return [*documents, *read_all(_select_inputs(scripts), find_settings)] if folders else documents


def _is_excluded(path: str, find_settings: FindSettings) -> bool:
    """The outer project's `exclude` is tested first, so that excluded settings are never opened."""
    return any(read_excludes(find_settings(each)).match(os.path.abspath(path)) for each in (".", path))


def _holds_settings(path: str) -> bool:
    name = os.path.basename(path)
    return name == "envdoctor.toml" or (name == "pyproject.toml" and "[tool.envdoctor" in reread_text(path))


def _select_inputs(paths: Iterable[str]) -> list[str]:
    return list(filter(may_hold_facts, paths))


def _may_be_part(path: str) -> bool:
    return path.endswith(_PARTS) or (is_code(path) and _may_use_stack(reread_text(path)))


def _may_use_stack(text: str) -> bool:
    from envdoctor.knowledge.api_index import list_indexed_packages

    return any(word in text for word in ("os.environ", *list_indexed_packages()))


def _may_name_files(path: str) -> bool:
    kind = classify_name(path)
    return may_hold_facts(path) if kind is None else kind not in ("python", "json", "lock", "pipfile", "text")


def _may_give_stacks(path: str, text: str) -> bool:
    kind = classify_name(path)
    if kind in _RUNS_COMMANDS:
        return may_install(text)
    if kind == "yaml":
        return is_conda_environment(text) or is_manifest(text)
    return kind != "python" and may_hold_facts(path)


def _split_words(text: str) -> list[str]:
    # str.translate is ten times slower on text that is not ASCII.
    return text.encode(errors="replace").translate(_WORD_BREAKS).decode().split()


def _find_users(changed: list[str], texts: dict[str, str]) -> set[str]:
    """The files that seem to name a changed one, directly or through others. `$NAME.json` may be any."""
    users: dict[str, list[str]] = {}
    for path, text in texts.items():
        for word in set(_split_words(text)):
            if "." in word:
                name = word.rstrip("}").lstrip("-")  # as in ${CONFIG:-name.json}
                users.setdefault(f".{name.rpartition('.')[2]}" if "$" in name else name, []).append(path)
    found: set[str] = set()
    pending = list(changed)
    for path in pending:
        name = _split_words(path)[-1]
        new = {*users.pop(name, ()), *users.pop(os.path.splitext(name)[1], ())} - found
        found |= new
        pending += new
    return found


def _list_affected_folders(affected: Iterable[Document]) -> Iterable[str]:
    """The folders of the scripts that run on changed pins, or that start other nodes of a changed job."""
    for document in affected:
        served = list(list_script_folders(document.path))
        if any(map(find_core_requests, document.stacks)):
            yield os.path.join(served[-1], "")
        elif document.has_several_nodes:
            yield os.path.join(served[0], "")
