"""Edits a requirement that is one word of a line: in a shell command, or in a conda environment."""

from __future__ import annotations

import re

from envdoctor.editing.files import EditedFile
from envdoctor.inputs.aliases import from_conda, normalise_name
from envdoctor.model.findings import Move

_CLAUSE = r"(?:\\?[<>]|[=!~])=*\s*\d[\w.*+!-]*"
_VARIABLE = r"\$\{?(?P<variable>\w+)\}?"
_WORD = re.compile(
    rf"""(?:^|(?<=[\s\[,]))(?P<open>["']?)(?:[\w./-]+::)?(?P<name>\w[\w.-]*)(?:\[[\w,. -]*\])?(?P<close>["']?)"""
    rf"""(?P<version>\s?{_CLAUSE}(?:\s*,\s*{_CLAUSE})*(?:=[\w.*]+)?"""
    rf"""|==(?P<inner>["']?)(?:{_VARIABLE}|\d[\w.+]*)(?P=inner))?"""
    r"""(?P<rest>(?:\s*;[^"']*(?=["']))?["']?)(?=[\s,;&|)`\]\\]|$)"""
)


def find_word(line: str, name: str) -> re.Match[str] | None:
    """The word that asks for the package, and not an earlier one, as in `uninstall trl && pip install trl`."""
    code = re.sub(r"(?:^|\s)#.*", "", line)
    words: list[re.Match[str]] = []
    for part in re.finditer(r"(?:(?!&&|\|\|).)+", code):
        # The first part of a line may go on with a command from the line above.
        if command := re.search(r"\b(?:install|add|create)\s", part[0]):
            words += _WORD.finditer(code, part.start() + command.end(), part.end())
        elif not part.start() and "uninstall" not in part[0]:
            words += _WORD.finditer(code, 0, part.end())
    named = [word for word in words if name in (normalise_name(word["name"]), from_conda(word["name"]))]
    named = [word for word in named if not re.match(r"\s*@", code[word.end() :])]  # a URL follows
    return max(named, key=lambda word: bool(word["version"]), default=None)


def edit_word(file: EditedFile, number: int, move: Move, *, is_conda_file: bool) -> bool:
    """Returns whether the line has the word."""
    line = file.read(number, number)
    if not (word := find_word(line, move.after or move.name)):
        return False
    old, quote = word["version"] or "", word["open"]
    is_shell_text = not is_conda_file and bool(re.search("[<>]", move.specifier))
    if move.after and is_conda_file:
        return _add_entry(file, number, word, move.pin)
    if move.after:
        quote = quote or '"' * is_shell_text
        edited = f"{line[: word.end()]} {quote}{move.pin}{quote}{line[word.end() :]}"
    elif word["variable"] and _edit_variable(file, word["variable"], move):
        return True
    else:
        # conda's `=1.0` stays in that form, without its build.
        version = (
            move.specifier[1:] if re.match(r"=\d", old) and move.specifier[:2] == "==" else move.specifier
        )
        head = line[word.start() : word.end("close")]
        text = head + version + word["rest"]
        if word["close"] and not word["rest"]:  # the version goes inside the quotes
            text = head[:-1] + version + quote
        elif is_shell_text and not quote:
            text = f'"{text}"'
        edited = line[: word.start()] + text + line[word.end() :]
    file.replace(number, number, edited)
    return True


def _edit_variable(file: EditedFile, variable: str, move: Move) -> bool:
    """Changes the variable's value, if it is set once and used only for this package."""
    lines = re.split(r"\r\n?|\n", file.original)
    assignment = rf"""(\b{variable}=["']?(?:\$\{{{variable}:-)?)\d[\w.+]*"""
    numbers = [number for number, line in enumerate(lines, 1) if re.search(assignment, line)]
    users = re.findall(rf"""([\w.-]*)(?:\[[\w,]*\])?=*\$\{{?{variable}\b(?!:-)""", file.original)
    if len(numbers) != 1 or {*map(normalise_name, users)} != {move.name} or move.specifier[:2] != "==":
        return False
    line = file.read(numbers[0], numbers[0])
    file.replace(
        numbers[0], numbers[0], re.sub(assignment, lambda found: found[1] + move.specifier[2:], line)
    )
    return True


def _add_entry(file: EditedFile, number: int, word: re.Match[str], pin: str) -> bool:
    """Adds to the `pip` list of a conda environment, since conda's own names and versions differ."""
    line, lines = file.read(number, number), re.split(r"\r\n?|\n", file.original)
    if not (entry := re.match(r" *- +(?!pip:)", line)):  # a list in brackets
        file.replace(number, number, f'{line[: word.end()]}, "{pin}"{line[word.end() :]}')
        return bool(re.search(r"\bpip: *\[[^\]]*$", " ".join([*lines[: number - 1], line[: word.start()]])))
    header = next((at for at, each in enumerate(lines, 1) if re.match(r" *- +pip: *(#|$)", each)), 0)
    if not header:
        if not re.search(r"- +pip:", file.text):
            has_pip = re.search(r"- +pip(?![\w-])", file.text)
            line += "".join(file.newline + entry[0] + each for each in ["pip", "pip:"][bool(has_pip) :])
        elif "- pip:" not in line:
            return False
        added = f"{' ' * len(entry[0])}- {pin}"
    elif header < number and line.index("-") > lines[header - 1].index("-"):
        added = entry[0] + pin
    else:
        first = next(filter(None, (re.match(r" *- +", each) for each in lines[header:])), entry)
        number, line, added = header, file.read(header, header), first[0] + pin
    file.replace(number, number, line + file.newline + added)
    return True
