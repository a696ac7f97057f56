"""The finding for something that is missing: who uses it, and which releases have it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from envdoctor.commands.triage.attribution import Attribution
from envdoctor.commands.triage.evidence import Evidence, Explanation, Relevance, Status
from envdoctor.commands.triage.missing_symbols import MissingSymbol, parse_missing_symbol
from envdoctor.commands.triage.release_dates import find_release_of_its_day
from envdoctor.inputs.logs.frames import OWN, PYTHON
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.rule_files import compile_fields
from envdoctor.model.facts import Observation, Severity
from envdoctor.redaction import hide_keys
from envdoctor.rules.context import Context
from envdoctor.rules.severity import collect_origins, to_finding

_RULES = {
    "name": "missing-name",
    "module": "missing-module",
    "keyword": "unexpected-keyword",
    "attribute": "missing-attribute",
    "call": "changed-signature",
    "symbol": "undefined-symbol",
    "version": "version-refused",
}
_SEVERITIES: dict[Relevance, Severity] = {Relevance.FIRST: "error", Relevance.SURVIVED: "note"}


def explain_mismatch(
    message: str, evidence: Evidence, context: Context, matrix: Matrix
) -> Explanation | None:
    """None if nothing shows that two releases do not fit together."""
    message = hide_keys(message)
    missing = parse_missing_symbol(message, {*matrix.packages, *context.facts.packages})
    return _Mismatch(missing, message, evidence, context, matrix).explanation() if missing else None


class _Mismatch:
    def __init__(
        self, missing: MissingSymbol, message: str, evidence: Evidence, context: Context, matrix: Matrix
    ) -> None:
        self._missing, self._evidence, self._context, self._matrix = missing, evidence, context, matrix
        self._attribution = Attribution(missing, message, evidence.frames, context, matrix)
        self._provider, self._consumer = self._attribution.provider, self._attribution.consumer
        self._packages = context.facts.packages

    def explanation(self) -> Explanation | None:
        missing, provider, consumer = self._missing, self._provider, self._consumer
        if missing.kind == "module" and "." not in missing.name:
            return self._explain_absent_module()
        if provider in ("", OWN, PYTHON):
            return None
        indexed = self._attribution.fact.provided if self._attribution.fact else ()
        if provided := (missing.name,) if missing.kind == "version" else indexed:
            if any(self._context.in_range(provider, specifier) for specifier in provided):
                return None if missing.kind in ("attribute", "version") else self._explain_other_install()
            return self._explain_out_of_range(provided)
        if consumer == provider:
            return self._explain_other_install() if missing.kind in ("name", "module") else None
        return None if consumer == OWN else self._explain_unknown_range()

    def _with_version(self, name: str) -> str:
        package = self._packages.get(name)
        return f"{name} {package.version}" if package and package.version else name

    def _name_consumer(self) -> str:
        if self._consumer == OWN:
            return "Your code"
        return " or ".join(map(self._with_version, self._attribution.list_suspects())) or "Something"

    def _describe_missing(self) -> str:
        kind, name, owner = self._missing
        return {
            "name": f"{owner}.{name}" if owner else name,
            "keyword": f"the argument {name} of {owner}",
            "attribute": f"{owner}.{name}",
            "call": f"other arguments for {owner or self._provider}.{name}",
            "symbol": f"the symbol {name[:60]}",
            "version": f"{owner}{name}",
        }.get(kind, name)

    def _summarize(self, ending: str) -> str:
        ending = ending.format(self._with_version(self._provider))
        return f"{self._name_consumer()} needs {self._describe_missing()}, {ending}"

    def _explain(self, rule: str, summary: str, detail: str, fix: str, status: Status) -> Explanation:
        subjects = tuple(
            name for name in (*self._attribution.list_suspects(), self._provider) if name not in (OWN, PYTHON)
        )
        places = (
            self._evidence.place,
            *collect_origins(*(self._packages[name] for name in subjects if name in self._packages)),
        )
        severity = _SEVERITIES.get(self._evidence.relevance, "warning")
        if status == Status.OPEN and severity == "error":
            severity = "warning"
        finding = to_finding(Observation(rule, summary, subjects, places, detail, fix), self._matrix)
        return Explanation(
            finding._replace(severity=severity), self._evidence, status, name=self._missing.name
        )

    def _explain_out_of_range(self, provided: Sequence[str]) -> Explanation:
        provider, is_version = self._provider, self._missing.kind == "version"
        summary = self._summarize("and found {}" if is_version else "which {} lacks")
        detail = "" if is_version else f"It is in {provider} {_format_ranges(provided)}."
        users = {
            name: ranges
            for name in self._attribution.list_suspects()
            if (ranges := self._attribution.list_releases_using(name))
        }
        detail += "".join(f" {name} {_format_ranges(ranges)} uses it." for name, ranges in users.items())
        other = (
            "change the call" if self._consumer == OWN else "a release of the caller that does not need it"
        )
        fix = f"Install {provider}{provided[-1]}, or {other}."
        explanation = self._explain(_RULES[self._missing.kind], summary, detail, fix, Status.DERIVED)
        if not is_version:
            explanation = explanation._replace(ranges=f"{summary}. {detail}")
        if provider not in self._packages:
            return explanation
        tests = [provider, *(f"not {provider}{specifier}" for specifier in provided)]
        if users:
            tests.append(" or ".join(f"{name}{one}" for name, ranges in users.items() for one in ranges))
        fields = {"when": tests, "subjects": explanation.finding.subjects}
        rule = self._matrix.rules[explanation.finding.rule]
        return explanation._replace(fault=rule._replace(**compile_fields(fields, self._matrix.mask_of)))

    def _explain_unknown_range(self) -> Explanation:
        summary = self._summarize("which {} lacks")
        detail = f"The matrix does not know which releases of {self._provider} have it."
        if not self._consumer:
            detail += " The log has no traceback that shows who uses it, so it may be your own code."
        status = Status.DERIVED if self._consumer else Status.OPEN
        explanation = self._explain(_RULES[self._missing.kind], summary, detail, "", status)
        steps = tuple(filter(None, map(self._suggest_release, self._attribution.list_suspects())))
        return explanation._replace(finding=explanation.finding._replace(look_at=steps))

    def _suggest_release(self, consumer: str) -> str:
        """Suggests the provider's newest release on the day when the consumer was released."""
        then = find_release_of_its_day(consumer, self._provider, self._context)
        if not then or self._context.in_range(self._provider, f"=={then}"):
            return ""
        return f"Try {self._provider}=={then}, the newest when {self._with_version(consumer)} came out."

    def _explain_other_install(self) -> Explanation:
        summary = f"{self._describe_missing()} is missing, though {self._with_version(self._provider)} should have it"
        return self._explain("not-the-listed-install", summary, "", "", Status.OPEN)

    def _explain_absent_module(self) -> Explanation | None:
        name, provider = self._missing.name, self._provider
        if provider == PYTHON:
            return None
        if provider in self._packages and provider.replace("-", "_") == name:
            return self._explain_other_install()._replace(name=name)
        status = Status.DERIVED if self._consumer else Status.OPEN
        return self._explain(
            "module-not-found",
            f"{self._name_consumer()} imports {name}, which is not installed",
            "",
            "",
            status,
        )


def _format_ranges(specifiers: Sequence[str]) -> str:
    """Such as "0.6.3 to 0.11.2, 0.13.0"."""

    def span(specifier: str) -> str:
        bounds = re.findall(r"([<>=]=)([^,]+)", specifier)
        if len(bounds) == 1:
            return {"<=": "up to ", ">=": "from ", "==": ""}[bounds[0][0]] + str(bounds[0][1])
        return " to ".join(version for _, version in bounds)

    return ", ".join(map(span, specifiers))
