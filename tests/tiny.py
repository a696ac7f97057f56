"""Small made-up matrices, compiled by the real compiler."""

import datetime
import itertools

from hypothesis import strategies as st

from envdoctor.commands.pin.types import PinRequest
from envdoctor.inputs.requirements import parse_requirement
from envdoctor.knowledge.catalog import Platform, select_releases
from envdoctor.knowledge.compile.catalog import compile_catalog, compile_full_catalogs
from envdoctor.knowledge.compile.sections import list_shipped_fields
from envdoctor.knowledge.loader import Matrix, load_matrix
from envdoctor.knowledge.release_files import Release
from envdoctor.knowledge.rule import Rule
from envdoctor.knowledge.rule_files import compile_fields
from envdoctor.knowledge.rule_table import store_rules
from envdoctor.model.facts import Fact, Facts, Package
from envdoctor.rules.engine import evaluate

PLATFORM = Platform("3.11", "x86_64", "2.35")
TARGET = Facts(values={"python": Fact("3.11"), "host.arch": Fact("x86_64")})
NAMES = ("a", "b", "c", "d")
VERSIONS = ("1.0", "2.0", "3.0")


def release(version, *requires, day=None, **fields):
    """Version N.M comes out N months and M days into 2025."""
    major, minor = map(int, version.split(".")[:2])
    date = datetime.date(2025, 1, 1) + datetime.timedelta(30 * major + minor if day is None else day)
    return Release(version, date.isoformat(), requires=requires, **{"wheels": ("py3-none-any",), **fields})


def tiny_matrix(releases, rules={}, recommended=(), stack=None):  # noqa: B006
    real = load_matrix()

    def mask_of(name, specifier):
        return (
            select_releases([one.version for one in releases[name]], specifier) if name in releases else None
        )

    def compiled(name, table):
        table = {"title": name, "effect": "crash", "evidence": "confirmed", **table}
        return Rule(name, **compile_fields(table, mask_of))

    stack = list(releases) if stack is None else stack
    sections = {
        "catalogs": {name: max(one.date for one in found) for name, found in releases.items()},
        **{
            f"catalogs.{n}": {**compile_catalog(found, mask_of), "instances": store_rules([])}
            for n, found in releases.items()
        },
        "rules": store_rules(
            map(
                list_shipped_fields,
                [*(r for r in real.rules.values() if r.derived), *itertools.starmap(compiled, rules.items())],
            )
        ),
        "tables": {
            **real.section("tables"),
            "policy": {**real.policy, "stack": stack, "main_packages": stack},
        },
        **compile_full_catalogs(releases, {}, {}, {}),
        "links": [],
        "imports": real.section("imports"),
        "parts": real.section("parts"),
        "launch": real.section("launch"),
        "recommended": [(name, mask_of(name, own), [(o, mask_of(o, s))]) for name, own, o, s in recommended],
    }
    return Matrix(sections.__getitem__)


def request(*requirements, existing={}, target=TARGET, **fields):  # noqa: B006
    had = {name: Package(name, version) for name, version in existing.items()}
    return PinRequest(target, PLATFORM, tuple(map(parse_requirement, requirements)), existing=had, **fields)


def installed(versions, **fields):
    return Facts(packages={name: Package(name, version) for name, version in versions.items()}, **fields)


def broken(versions, matrix):
    """What `check` holds against an install: errors, and ranges that an installer would refuse."""
    findings = evaluate(TARGET.overlaid(installed(versions, completeness="all")), matrix).findings
    return [f.rule for f in findings if f.severity == "error" or f.rule == "declared-conflict"]


def every_install():
    for picked in itertools.product((None, *VERSIONS), repeat=len(NAMES)):
        yield {name: version for name, version in zip(NAMES, picked, strict=True) if version}


specifiers = st.just("") | st.builds(
    "{}{}".format, st.sampled_from(["==", "!=", ">=", "<="]), st.sampled_from(VERSIONS)
)


def ranges(names=NAMES):
    return st.builds("{}{}".format, st.sampled_from(names), specifiers)


conditions = st.recursive(
    ranges() | st.sampled_from(["python >= 3.10", "python < 3.10", "launch.packing"]),
    lambda inner: (
        st.builds("not ({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)


@st.composite
def matrices(draw):
    releases = {
        name: [
            release(version, *draw(st.lists(ranges([n for n in NAMES if n != name]), max_size=2)))
            for version in VERSIONS
        ]
        for name in NAMES
    }
    tables = st.fixed_dictionaries(
        {"when": st.tuples(ranges(), conditions).map(list)},
        optional={
            field: st.lists(conditions, min_size=1, max_size=1) for field in ("assume", "common", "rare")
        },
    )
    return tiny_matrix(
        releases, {f"rule-{n}": table for n, table in enumerate(draw(st.lists(tables, max_size=4)))}
    )
