"""Reading files that may well be missing."""

from __future__ import annotations

import os


def read_optional(path: str, limit: int = 1 << 22) -> str:
    """The start of a file, or "" if it cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(limit).removeprefix("\ufeff")  # the utf-8-sig codec takes twice as long
    except OSError:
        return ""


def list_folder(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def read_stamp(path: str) -> tuple[int, int, int] | None:
    """Changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, max(status.st_ctime_ns, status.st_mtime_ns)


def which(program: str, search_path: str) -> str | None:
    """Unlike shutil.which, which is also slow to import, this never looks in the current folder."""
    suffix = ".exe" if os.name == "nt" and not program.endswith(".exe") else ""
    folders = filter(os.path.isabs, search_path.split(os.pathsep))
    places = (os.path.join(folder, program + suffix) for folder in folders)
    return next((path for path in places if os.path.isfile(path) and os.access(path, os.X_OK)), None)
