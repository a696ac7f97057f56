"""Finds the files and folders of a repository that a page or a script names."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator

_URL = r"https?://[^\s/]+/(?:(?:github/)?[^\s/]+/[^\s/]+/(?:blob|tree)/[^\s/]+|[^\s)\"'>`]*)"
_HTML_TAG = r"</?(?:a|b|code|div|li|p|td|strong)>"
_PLACEHOLDER = r"<[\w|-]+>|\$?\{[\w,.-]+\}|\$\w+"
_CHOICE = r"(?<![\w./-])([\w./-]*)[<{]([\w.-]+(?:[|,][\w.-]+)+)[>}]([\w./-]*)"
_FILE = re.compile(r"\w*\*sh|.*\.(sh|bash|slurm|sbatch|py|ya?ml|ipynb|txt|toml)|Dockerfile.*")
_FOLDER = r"""(?:\]\(|`|href=["']|\bcd +)([\w./-]+)(?=[)`"'#;]|\s*(?:$|&&|#))"""


def _spell_out(choice: re.Match[str]) -> str:
    return " ".join(choice[1] + each + choice[3] for each in re.split("[|,]", choice[2]))


def _simplify(name: str) -> str:
    return name.lower().replace("-", "_")


class Mentions:
    """`files` are the repository's inputs. All paths are relative to its top folder."""

    def __init__(self, root: str, files: Iterable[str]) -> None:
        self._root = root
        self._by_name: dict[str, list[str]] = {}
        for path in files:
            self._by_name.setdefault(os.path.basename(path), []).append(path)
        # Authors rename a file, or a service does, and the page keeps the old hyphens and capitals.
        self._by_simple_name = {_simplify(name): name for name in sorted(self._by_name)}

    def find_files(self, text: str, folder: str) -> set[str]:
        """`folder` holds the text. A name may have a placeholder, or may be a module after `-m`."""
        text = re.sub(_CHOICE, _spell_out, text) if re.search(r"[<{][\w.-]+[|,]", text) else text
        text = re.sub(_PLACEHOLDER, "*", re.sub(_HTML_TAG, " ", re.sub(_URL, " ", text)))
        words = {word.rstrip(".") for word in re.findall(r"[\w./*-]+", text, re.ASCII)}
        names = {word for word in words if _FILE.fullmatch(word.rpartition("/")[2])}
        names.update(
            name.replace(".", "/") + ".py" for name in re.findall(r"\s(?:-m|--module) +([\w.]+)", text)
        )
        names.update(name + ".sh" for name in re.findall(r"\b(?:ba)?sh +([\w./-]+)", text))
        names -= {os.path.basename(name) for name in names if "/" in name.strip("./")}  # as in a link's text
        starts = {folder, *(os.path.join(folder, name) for name in re.findall(r"\bcd +([\w./-]+)", text))}
        return {path for name in names for path in self._match(os.path.normpath(name), starts, folder)}

    def _match(self, name: str, starts: set[str], folder: str) -> list[str]:
        """Readers correct a path that is slightly wrong, so the files whose paths end most like it are taken."""
        *parents, base = name.split("/")
        if not re.search(r"\w", "".join(parents) + base.rpartition(".")[0] if "." in base else base):
            return []  # `*.sh` names no particular file
        base = base if base in self._by_name else self._by_simple_name.get(_simplify(base), base)
        bases = fnmatch.filter(self._by_name, base) if "*" in base else [base]
        ranks = {}
        for path in (path for each in bases for path in self._by_name.get(each, ())):
            own = path.split("/")[:-1]
            alike = [*map(fnmatch.fnmatchcase, reversed(own), reversed(parents)), False].index(False)
            start = "/" + "/".join(own[: len(own) - alike])
            is_entered = any(os.path.normpath(f"/{each}").endswith(start) for each in starts)
            if alike or not (parents and own) or ("*" not in base and len(self._by_name[base]) == 1):
                ranks[path] = alike, path.startswith(folder), is_entered, start == f"/{folder}", -len(own)
        best = max(ranks.values(), default=None)
        return [path for path, rank in ranks.items() if rank == best]

    def find_linked(self, text: str, folder: str) -> Iterator[str]:
        """The pages and folders that the text links to, quotes or enters."""
        text = re.sub(_URL, "", text)
        pages = re.findall(r"[\w./-]+\.(?:md|rst)\b", text, re.ASCII)
        for name in dict.fromkeys(pages + re.findall(_FOLDER, text, re.MULTILINE | re.ASCII)):
            options = (os.path.join(folder, name), name, name.strip("./").partition("/")[2])
            for path in (os.path.normpath(each).lstrip("/") for each in options):
                full = os.path.join(self._root, path)
                if path[:1] not in (".", "") and (os.path.isfile if name in pages else os.path.isdir)(full):
                    yield path
                    break
