"""Applies pins to an existing requirements file, and to the files that it includes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from envdoctor.commands.pin.lines import (
    BUILD_STEPS,
    OUR_COMMENT,
    format_option,
    format_requirement,
    hide_credentials,
    list_file_options,
    list_passed_lines,
)
from envdoctor.commands.pin.types import Pins
from envdoctor.editing.files import EditedFile
from envdoctor.editing.requirements import (
    RequirementsLine,
    comment_out,
    edit_requirement,
    format_hashes,
    read_statements,
)
from envdoctor.inputs.documents import read_document
from envdoctor.knowledge.catalog import normalise_version
from envdoctor.knowledge.markers import applies
from envdoctor.knowledge.versions import local
from envdoctor.model.facts import Requirement
from envdoctor.resolve.candidates import pinned_version

_OUR_HEADER = (
    r"# Pinned by envdoctor .*(\n# (GPU: |No GPU was found|Made offline: |Dated to |warning[\[:]|error\[).*)*"
)


class PinEditor:
    """Makes the edits in memory. `hashes` is empty unless the file must have them."""

    def __init__(self, path: str, pins: Pins, hashes: Mapping[str, Sequence[str]]) -> None:
        self._path, self._pins, self._hashes = path, pins, hashes
        self._statements = read_statements(path)
        self._real_paths = {each: os.path.realpath(each) for each in {s.path for s in self._statements}}
        self._files = {real: EditedFile(each) for each, real in self._real_paths.items()}
        self._top = self._files.setdefault(os.path.realpath(path), EditedFile(path))
        own = {*read_document(path).uses, *self._files}
        valid = (each.requirement for each in self._statements if not each.is_constraint)
        staying = {"", *(one.name for one in valid if one and not pins.request.is_replaced(one))}
        self._new = [
            (line, name, origin)
            for line, name, origin in list_passed_lines(pins)
            # A line that becomes a comment may stand for a package that gets no pin.
            if (real := os.path.realpath(origin)) not in own or (real in self._files and name not in staying)
        ]
        self._names = pins.request.names
        self._settled: set[str] = set()  # the packages that need no new line

    def apply(self, header: Sequence[str]) -> dict[str, EditedFile]:
        """The files that changed, by path. A file that has our header gets the new one."""
        for statement in self._statements:
            file, requirement = self._files[self._real_paths[statement.path]], statement.requirement
            if not statement.is_valid:  # What it meant is in the pins, which go at the end.
                comment_out(file, statement)
            elif requirement is None:
                # Only the index of another build of torch is ever left out of the options.
                if (options := {*list_file_options(statement)}) and options.isdisjoint(self._pins.options):
                    _remove(file, statement)
            elif applies(requirement.marker, self._pins.request.platform):
                self._edit(file, statement, requirement)
        self._update_build_steps()
        self._top.append([hide_credentials(line) for line in self._list_new_lines()])
        changed = {
            os.path.relpath(path): file for path, file in self._files.items() if file.text != file.original
        }
        if changed and (old := re.match(_OUR_HEADER, re.sub(r"\r\n?", "\n", self._top.original))):
            self._top.replace(1, old[0].count("\n") + 1, self._top.newline.join(header))
            changed[os.path.relpath(os.path.realpath(self._path))] = self._top
        return changed

    def _edit(self, file: EditedFile, statement: RequirementsLine, requirement: Requirement) -> None:
        pins, name = self._pins, requirement.name
        package = pins.request.existing.get(name)
        if statement.is_constraint:  # a constraint is a hard limit, so it already fits
            if pinned_version(requirement) and not (self._hashes or name in pins.why or name in self._names):
                self._settled.add(name)
        elif pins.request.is_replaced(requirement):
            comment_out(file, statement)
        elif name in pins.build_after:
            _remove(file, statement)
        elif name in pins.versions:
            self._pin(file, statement, requirement)
        elif package and package.url:
            # The command line may name another source.
            if any(other == name and line != statement.text for line, other, _ in self._new):
                _remove(file, statement)
        elif name in pins.freed:
            edit_requirement(
                file, statement, version="" if pinned_version(requirement) or requirement.url else None
            )
            self._settled.add(name)
        elif package and pinned_version(requirement):
            _remove(file, statement)

    def _pin(self, file: EditedFile, statement: RequirementsLine, requirement: Requirement) -> None:
        pins, name, old = self._pins, requirement.name, pinned_version(requirement)
        new, wheel = pins.versions[name], pins.wheels.get(name)
        if file is not self._top and not old:
            return  # Other files may include this range too, so the pin is added to the top file.
        self._settled.add(name)
        if requirement.url:
            is_same = requirement.url == wheel
        else:
            is_same = not wheel and (normalise_version(old or ""), local(old or "")) == (
                normalise_version(new),
                local(new),
            )
        hashes = self._hashes.get(name) if not (is_same and statement.hashes) else None
        if is_same:
            if hashes:
                edit_requirement(file, statement, hashes=hashes)
            return
        comment = re.sub(OUR_COMMENT, "", statement.comment) + self._explain(name)
        version = f" @ {wheel}" if wheel else f"=={new}"
        edit_requirement(file, statement, version=version, hashes=hashes, comment=comment)

    def _explain(self, name: str) -> str:
        return "  # " + " ".join(self._pins.why[name].split()) if name in self._pins.why else ""

    def _update_build_steps(self) -> None:
        """flash-attn without a wheel is two comment lines, which a later run reads as a pin."""
        name = "flash-attn"
        steps = [BUILD_STEPS[0], BUILD_STEPS[1] + self._pins.versions.get(name, "")]
        for number, line in enumerate(re.split(r"\r\n?|\n", self._top.original), 1):
            if line.startswith(BUILD_STEPS):
                new = steps[line.startswith(BUILD_STEPS[1])] if name in self._pins.build_after else ""
                self._top.replace(number, number, new)
        if name in self._pins.build_after:
            self._settled.add(name)
            self._top.append([] if steps[1] in self._top.text else steps)

    def _list_new_lines(self) -> Iterator[str]:
        pins = self._pins
        present = {option for statement in self._statements for option in list_file_options(statement)}
        yield from (
            format_option(*each, folder=os.path.dirname(self._path))
            for each in pins.options
            if each not in present
        )
        for name, version in pins.versions.items():
            if name not in self._settled:
                extras = () if pins.complete else pins.request.lines.get(name, Requirement(name)).extras
                line = format_requirement(
                    Requirement(name, f"=={version}", extras, url=pins.wheels.get(name))
                )
                yield line + format_hashes(self._hashes.get(name, ())) + self._explain(name)
        written = {statement.text for statement in self._statements if not statement.is_constraint}
        new = (line for line, name, _ in self._new if line not in written and name not in self._settled)
        yield from dict.fromkeys(new)


def _remove(file: EditedFile, statement: RequirementsLine) -> None:
    """The user's comment on the line stays."""
    file.replace(statement.first, statement.last, re.sub(OUR_COMMENT, "", statement.comment).strip())
