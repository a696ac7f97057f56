"""Requirements and constraints files, in pip's format."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.aliases import from_source, normalise_name
from envdoctor.inputs.discovery.folders import is_in_submodule
from envdoctor.inputs.text import read_text, shown_path
from envdoctor.model.facts import Install, Location, Requirement
from envdoctor.redaction import redact, redact_url

MAX_INCLUDE_DEPTH = 32
MAX_REQUIREMENT_LENGTH = 4096

INDEX_OPTIONS = frozenset({"--index-url", "--extra-index-url", "--find-links"})
SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-settings",
}
VALUED_OPTIONS = {
    *SHORT_OPTIONS.values(),
    *("--extra-index-url", "--pypi-url", "--trusted-host", "--use-feature", "--hash"),
    *("--no-binary", "--only-binary", "--all-releases", "--only-final"),
    *("--global-option", "--install-option"),
}
_NO_SETTINGS = Install()[1:]
_SWITCHES = {"--no-index", "--prefer-binary", "--require-hashes", "--no-require-hashes", "--pre"}
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar")
_PLAIN = r"(?a)([A-Za-z0-9]+(?:[-_.][A-Za-z0-9]+)*)((?:[<>=!]=|[<>])\d{1,9}(?:\.\d{1,9})*(?:\.post\d{1,9})?)?"


class LogicalLine(NamedTuple):
    """One statement of a requirements file. It covers the physical lines `first` to `last`, counted from 1."""

    first: int
    last: int
    text: str  # with continuation lines joined, and without its comment


class ParsedLine(NamedTuple):
    requirement: Requirement | None  # None for a line that holds only options
    options: tuple[tuple[str, str], ...]  # each under its full name, such as ("--hash", "sha256:...")


def parse_requirement(text: str, origin: Location | None = None, *, editable: bool = False) -> Requirement:
    """Anything that `pip install` takes: a requirement, a URL or a path.

    A version that depends on an unexpanded variable is kept in `url`, because it cannot be known either.
    """
    text = text.strip()
    try:
        if len(text) > MAX_REQUIREMENT_LENGTH:
            raise ValueError(f"longer than {MAX_REQUIREMENT_LENGTH} characters")
        requirement = _parse(text, editable)
    except (ValueError, RecursionError) as error:
        strange = re.search(r"[^\t -~]", text)
        reason = f"it holds the character {strange[0]!a}" if strange else str(error).partition("\n")[0]
        if not strange and re.match(r"[\w.\[\], -]+=\s*\d", text):
            reason = "an exact version needs ==, not ="
        cause = f"invalid requirement {redact(text)[:80]!r}: {reason}"
        raise InputError(cause, *(origin or ())[:2]) from None
    return requirement._replace(origin=origin and origin._replace(text=origin.text or _describe(requirement)))


def _describe(requirement: Requirement) -> str:
    if requirement.url is None or requirement.specifier:
        return requirement.spelled
    return redact(f"{requirement.spelled} @ {requirement.url}" if requirement.name else requirement.url)


@functools.lru_cache(maxsize=4096)  # many stacks of a repository install the same files
def _parse(text: str, editable: bool) -> Requirement:
    head = text.partition(";")[0].strip()
    is_named = " @ " in head or re.match(r"[\w.-]+\s*(\[[^\]]*\]\s*)?(@|[<>=!~]=|[<>])", head)
    if not is_named and (editable or re.search(r"^[.~$]|[/\\]", head) or head.endswith(_ARCHIVES)):
        return _parse_source(text, editable)
    if "$" in head and "@" not in head and (name := re.match(r"[\w.-]+(?=[\s\[<>=!~])", head)):
        return Requirement(normalise_name(name[0]), url=head[name.end() :].strip())
    if "$" in head and not is_named:
        return Requirement("", url=head)
    if plain := re.fullmatch(_PLAIN, text):  # Most lines need no parser, whose import is slow.
        return Requirement(normalise_name(plain[1]), plain[2] or "", editable=editable)
    from packaging import requirements

    # pip and uv take a marker straight after a URL, though the standard wants a space.
    parsed = requirements.Requirement(text.replace(";", " ;", 1) if "@" in head and "; " in text else text)
    return Requirement(
        name=normalise_name(parsed.name),
        specifier=_parse_wheel_name(parsed.url)[1] if parsed.url else str(parsed.specifier),
        extras=tuple(sorted(map(normalise_name, parsed.extras))),
        marker=str(parsed.marker or ""),
        url=parsed.url,
        editable=editable,
    )


def _parse_source(text: str, editable: bool) -> Requirement:
    """A bare URL or path, which may carry extras, a marker and an `#egg=` name."""
    source, _, marker = text.partition("; " if "://" in text else ";")
    source, extras = source.strip(), ""
    if bracketed := re.search(r"\[[^\[\]$]*\](?=$|&)", source):
        source, extras = source.replace(bracketed[0], ""), bracketed[0]
    name, specifier = _parse_wheel_name(source)
    if egg := re.search(r"[#&]egg=([\w.-]+)", source):
        name = name or normalise_name(egg[1])
    name = name or from_source(source)
    details = _parse(f"x{extras}; {marker}" if marker.strip() else f"x{extras}", editable=False)
    return details._replace(name=name, specifier=specifier, url=source, editable=editable)


def _parse_wheel_name(url: str) -> tuple[str, str]:
    """The name and exact version that a wheel's file name reveals."""
    filename = re.sub("(?i)%2B", "+", re.split(r"[/\\]", re.split("[?#]", url)[0])[-1])
    if not filename.endswith(".whl"):
        return "", ""
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        name, version, _, _ = parse_wheel_filename(filename)
    except InvalidWheelFilename:
        partly_known = re.fullmatch(r"([\w.]+)-.*\.whl", filename)
        return normalise_name(partly_known[1]) if partly_known else "", ""
    return name, f"=={version}"


def is_local_folder(requirement: Requirement) -> bool:
    url = requirement.url or ""
    return bool(url) and "://" not in url and url[0] not in "<>=!~" and not url.endswith(_ARCHIVES)


def combine_installs(installs: Iterable[Install]) -> Install:
    """One installer run that asks for all of these, each line once. A later setting replaces an earlier one."""
    parts = list(installs)
    if len(parts) < 2:
        return parts[0] if parts else Install()
    if all(part[1:] == _NO_SETTINGS for part in parts):  # as for most lines of a file
        return Install(tuple(dict.fromkeys(chain.from_iterable(part.requirements for part in parts))))
    whole = Install._make(
        tuple(dict.fromkeys(chain.from_iterable(values)))
        if isinstance(values[0], tuple)
        else next(filter(None, reversed(values)), values[0])
        for values in zip(*parts, strict=True)
    )
    if main := whole.main_index:
        mains = {part.main_index for part in parts}
        whole = whole._replace(indexes=(*(url for url in whole.indexes if url not in mains), main))
    ranges = dict.fromkeys(filter(None, (part.requires_python for part in parts)))
    return whole._replace(requires_python=",".join(ranges))


class RequirementsReader:
    """Follows includes, and reads each file once. `${NAME}` is left as written.

    A line that the installer would refuse raises InputError. If the reader is not strict, the error is added
    to `mistakes` instead, and the line counts as an unknown requirement.
    """

    def __init__(self, *, strict: bool = True) -> None:
        self.strict = strict
        self.mistakes: list[InputError] = []
        self.used: set[str] = set()  # the real path of every file that was read
        self._files: dict[str, Install] = {}
        self._open: list[str] = []

    def read(self, path: str, text: str | None = None) -> Install:
        real_path = os.path.realpath(path)
        self.used.add(real_path)
        if real_path not in self._files:
            lines = split_logical_lines(read_text(path) if text is None else text)
            self._open.append(real_path)
            try:
                self._files[real_path] = combine_installs(
                    self.read_line(line.text, Location(shown_path(path), line.first)) for line in lines
                )
            finally:
                self._open.pop()
        return self._files[real_path]

    def parse(self, text: str, origin: Location) -> Install:
        """One requirement, without options."""
        try:
            return Install((parse_requirement(text, origin),))
        except InputError as error:
            return self.refuse(error.cause, origin)

    def read_line(self, text: str, origin: Location) -> Install:
        """One logical line, with the files that it includes."""
        try:
            requirement, options = parse_line(text, origin)
        except InputError as error:
            return self.refuse(error.cause, origin)
        if requirement:
            return Install((requirement,))  # pip ignores file-wide options on a requirement's own line.
        return combine_installs(self._read_option(option, value, origin) for option, value in options)

    def _read_option(self, option: str, value: str, origin: Location) -> Install:
        if option in ("--requirement", "--constraint"):
            included = self.include(value, origin)
            return as_constraints(included) if option == "--constraint" else included
        if option in INDEX_OPTIONS:
            url = redact_url(value)
            main = url if option == "--index-url" else ""
            return Install(indexes=(url,), main_index=main, options=((option, value),))
        options = ((option, value),) if option in ("--trusted-host", "--no-index") else ()
        return Install(options=options, prerelease=option == "--pre")

    def include(self, target: str, origin: Location) -> Install:
        """Reads a file that the file at `origin` names."""
        target = target.removeprefix("file://")
        if "://" in target or "${" in target:
            return make_unreadable_install(target, origin)
        path = os.path.normpath(os.path.join(os.path.dirname(origin.path), target))
        if not os.path.isfile(path):
            self.used.add(os.path.abspath(path))
            if is_in_submodule(path):
                return make_unreadable_install(target, origin)
            return self.refuse(f"includes {redact(target)}, which is not a file", origin)
        if os.path.realpath(path) in self._open:
            return self.refuse(f"includes {target}, which makes a cycle", origin)
        if len(self._open) >= MAX_INCLUDE_DEPTH:
            return self.refuse(f"includes nest deeper than {MAX_INCLUDE_DEPTH} files", origin)
        return self.read(path)

    def refuse(self, cause: str, origin: Location) -> Install:
        error = InputError(cause, origin.path, origin.line)
        if self.strict:
            raise error from None
        self.mistakes.append(error)
        return make_unreadable_install(f"the invalid part of {origin.path}", Location(origin.path))


def make_unreadable_install(what: str, origin: Location) -> Install:
    """Requirements that cannot be read from here."""
    return Install((Requirement("", url=what, origin=origin._replace(text=redact(what))),))


def as_constraints(install: Install) -> Install:
    return install._replace(requirements=(), constraints=install.requirements + install.constraints)


def split_logical_lines(text: str) -> Iterator[LogicalLine]:
    """The lines that hold more than a comment. A backslash at the end of a comment continues nothing."""
    pieces: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        code, *comment = re.split(r"(?:^|\s)#", line, maxsplit=1)
        pieces.append(code if comment else code.removesuffix("\\"))
        if comment or not code.endswith("\\"):
            if joined := "".join(pieces).strip():
                last = number if code.strip() else number - 1
                yield LogicalLine(number - len(pieces) + 1, last, joined)
            pieces = []


def parse_line(text: str, origin: Location) -> ParsedLine:
    """Reads one logical line and opens no file. Raises InputError if pip would refuse the line."""
    if " install " in text and re.match(r"[!%]?(python3? -m |uv )?(pip3?|conda) install ", text):
        raise InputError(
            "this is a command: write only the package and its version", origin.path, origin.line
        )
    requirement, *rest = re.split(r"(?:^|\s)(?=-)", text, maxsplit=1)
    options = tuple(_parse_options(rest[0], origin)) if rest else ()
    if requirement:
        return ParsedLine(parse_requirement(requirement, origin), options)
    editable = dict(options).get("--editable")
    return ParsedLine(parse_requirement(editable, origin, editable=True) if editable else None, options)


def _parse_options(text: str, origin: Location) -> Iterator[tuple[str, str]]:
    """Each option under its full name, with its value."""
    if "'" in text or '"' in text:
        import shlex

        try:
            words = iter(shlex.split(text))
        except ValueError:
            raise InputError("a quotation is never closed", origin.path, origin.line) from None
    else:
        words = iter(text.split())
    for word in words:
        if not word.startswith("-"):
            continue
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        name = SHORT_OPTIONS.get(name, name)
        # As in pip, an unambiguous prefix stands for the option.
        known = VALUED_OPTIONS | _SWITCHES
        matches = [name] if name in known else [option for option in known if option.startswith(name)]
        if len(matches) != 1:
            raise InputError(
                f"pip takes no option {redact(name)[:40]!r} in this file", origin.path, origin.line
            )
        if matches[0] in VALUED_OPTIONS and not (value := value or next(words, "")):
            raise InputError(f"{matches[0]} needs a value", origin.path, origin.line)
        yield matches[0], value
