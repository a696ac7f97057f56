"""Makefiles: each target that installs, after its prerequisites, is a stack."""

from __future__ import annotations

import re
from typing import NamedTuple

from envdoctor.errors import InputError
from envdoctor.inputs.installs.script import ScriptFacts, ScriptReader
from envdoctor.inputs.requirements import RequirementsReader
from envdoctor.inputs.shell.reader import Branch
from envdoctor.inputs.shell.state import SOME_TEXT
from envdoctor.model.facts import Facts

MAX_EXPANSION = 100_000
_MAX_REFERENCE_DEPTH = 10


class Recipe(NamedTuple):
    text: str
    line: int
    branch: Branch


class Target(NamedTuple):
    prerequisites: list[str]
    recipes: list[Recipe]


def read_makefile(text: str, path: str, reader: RequirementsReader) -> ScriptFacts:
    makefile, script = _Makefile(text, path), ScriptReader.start(path, reader)
    seen: set[Recipe] = set()
    needed = {name for target in makefile.targets.values() for name in target.prerequisites}
    stacks: dict[object, Facts] = {}
    # A prerequisite is one step of a larger install, unless it is the one that people call.
    for name in sorted(makefile.targets, key=lambda name: "install" not in name):
        if name in needed and name != "install":
            continue
        target = script.fork()
        script.jobs.files = target.files
        for recipe in makefile.recipes(name):
            target.files.cwd = "."
            calls = target.walker.walk(makefile.expand(recipe.text), recipe.line, branch=recipe.branch)
            target.add(calls, None if recipe in seen else script.jobs)
            seen.add(recipe)
        for facts in target.installs.list_stacks(Facts(f"{path} (make {name})")):
            stacks.setdefault(facts.installs, facts)
    return ScriptFacts(list(stacks.values()), script.finish_jobs())


def list_recipe_lines(text: str, path: str, goals: list[str]) -> set[int]:
    """The lines that `make` runs for these targets."""
    makefile = _Makefile(text, path)
    return {
        recipe.line + offset
        for goal in goals
        for recipe in makefile.recipes(goal)
        for offset in range(recipe.text.count("\n") + 1)
    }


class _Makefile:
    def __init__(self, text: str, path: str) -> None:
        self.path = path
        self.variables = {"MAKE": "make", "CURDIR": "."}
        self.targets: dict[str, Target] = {}
        current: list[Target] = []
        branch: Branch = ()
        number = 1
        for line in re.split(r"(?<!\\)\n", text):
            statement = line.replace("\\\n", " ").partition("#")[0].strip()
            if line.startswith("\t") and current:
                for target in current:
                    target.recipes.append(Recipe(line.lstrip("\t @-+"), number, branch))
            elif re.match(r"ifn?(eq|def)\b", statement):
                branch = (*branch, (number, 0))
            elif re.match(r"else\b", statement) and branch:
                branch = (*branch[:-1], (branch[-1][0], branch[-1][1] + 1))
            elif statement == "endif":
                branch = branch[:-1]
            elif assignment := re.fullmatch(
                r"(?:export |override )?([\w.]+)\s*(:*|\?|\+|!)=\s*(.*)", statement
            ):
                self.assign(assignment[1], assignment[2], SOME_TEXT if branch else assignment[3])
            elif rule := re.fullmatch(r"([^:=]+)::?([^=]*)", statement):
                names = [
                    name for name in self.expand(rule[1]).split() if not re.fullmatch(r"\.[A-Z_]+", name)
                ]
                current = [self.targets.setdefault(name, Target([], [])) for name in names]
                for target in current:
                    target.prerequisites.extend(self.expand(rule[2]).split())
            number += line.count("\n") + 1

    def assign(self, name: str, operator: str, value: str) -> None:
        if operator == "+":
            self.variables[name] = f"{self.variables.get(name, '')} {value}"
        elif operator != "?" or name not in self.variables:
            self.variables[name] = (
                SOME_TEXT if operator == "!" else self.expand(value) if ":" in operator else value
            )

    def expand(self, text: str) -> str:
        room = MAX_EXPANSION

        def value(reference: re.Match[str]) -> str:
            nonlocal room
            found = self.variables.get(reference[1], SOME_TEXT)
            room -= len(found)
            if room < 0:
                raise InputError(f"a line expands to more than {MAX_EXPANSION:,} characters", self.path)
            return found.replace("$$", "\0")

        text = text.replace("$$", "\0")
        for _ in range(_MAX_REFERENCE_DEPTH):
            text = re.sub(r"\$[({]([^$(){}]*)[)}]", value, text)
        return text.replace("\0", "$")

    def recipes(self, goal: str) -> list[Recipe]:
        """In the order that make runs them."""
        recipes, seen, pending = [], set(), [(goal, False)]
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                recipes += self.targets[name].recipes
            elif name in self.targets and name not in seen:
                seen.add(name)
                pending += [
                    (name, True),
                    *((each, False) for each in reversed(self.targets[name].prerequisites)),
                ]
        return recipes
