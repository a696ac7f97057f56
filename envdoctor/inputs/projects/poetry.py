"""Poetry's own way of writing a dependency, as a standard requirement."""

from __future__ import annotations

import re

from envdoctor.inputs.toml_text import Table
from envdoctor.knowledge.versions import public


def convert_requirement(name: str, entry: Table) -> str:
    extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
    url = f"git+{entry['git']}" if "git" in entry else entry.get("url") or entry.get("path")
    version = ",".join(convert_constraint(entry.get("version", "*")))
    markers = [f"({entry['markers']})"] if entry.get("markers") else []
    if entry.get("platform"):
        markers.append(f"sys_platform == '{entry['platform']}'")
    for clause in convert_constraint(entry.get("python", "*")):
        variable = "python_full_version" if clause.count(".") > 1 else "python_version"
        markers.append(re.sub(r"([<>=!~]+)(.*)", rf"{variable} \1 '\2'", clause))
    requirement = f"{name}{extras} @ {url.replace(' ', '%20')}" if url else f"{name}{extras}{version}"
    return f"{requirement} ; {' and '.join(markers)}" if markers else requirement


def convert_constraint(constraint: str) -> list[str]:
    """Of alternatives joined by `||`, the last is taken: it is the newest, which an installer prefers."""
    clauses = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*([^\s,<>=~^]+)", constraint.split("|")[-1]):
        release = re.match(r"\d{1,9}(\.\d{1,9})*", version)
        if operator in ("^", "~") and release:
            parts = [int(part) for part in release[0].split(".")]
            first_nonzero = next((index for index, part in enumerate(parts) if part), len(parts) - 1)
            fixed = first_nonzero if operator == "^" else min(1, len(parts) - 1)
            clauses += [f">={public(version)}", "<" + ".".join(map(str, [*parts[:fixed], parts[fixed] + 1]))]
        elif version != "*":
            clauses.append(("==" if operator in ("", "=") else operator) + version)
    return clauses
