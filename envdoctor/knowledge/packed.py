"""The wheel's matrix: one file of compressed sections, and one with the offset and size of each."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Iterable
from typing import Any

from isal import isal_zlib

_SECTIONS, _CONTENTS = "sections.bin", "contents.pickle"
_PROTOCOL = 5  # every supported Python reads it


def write_sections(folder: str, sections: Iterable[tuple[str, Any]]) -> None:
    import zlib  # It makes the smaller file, and isal reads that file twice as fast.

    contents = {}
    with open(os.path.join(folder, _SECTIONS), "wb") as file:
        for name, section in sections:
            contents[name] = file.tell(), file.write(zlib.compress(pickle.dumps(section, _PROTOCOL), 9))
    with open(os.path.join(folder, _CONTENTS), "wb") as file:
        pickle.dump(contents, file, _PROTOCOL)


@functools.cache
def _read_contents(folder: str) -> dict[str, tuple[int, int]]:
    with open(os.path.join(folder, _CONTENTS), "rb") as file:
        return dict(pickle.load(file))


def read_section(folder: str, name: str) -> Any:
    offset, size = _read_contents(folder)[name]
    with open(os.path.join(folder, _SECTIONS), "rb") as file:
        file.seek(offset)
        return pickle.loads(isal_zlib.decompress(file.read(size)))
