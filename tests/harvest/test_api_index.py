"""The index of small made-up releases, asked through the checker."""

import zipfile
from textwrap import dedent
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envdoctor.analysis.api.compatibility import ApiChecker, make_question
from envdoctor.knowledge.framework_types import PackageInfo
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.release_files import Release, write_releases
from envdoctor.model.code import CodeUse, Symbol
from envdoctor.model.facts import Location
from matrix.harvest import api_index
from matrix.harvest.index_modules import ModuleReader

LAZY = """
    from typing import TYPE_CHECKING
    _import_structure = {"config": ["Config"]}
    if TYPE_CHECKING:
        from .config import Config
    else:
        sys.modules[__name__] = _LazyModule(__name__, _import_structure)
    """
COMMON = {
    "__init__": LAZY,
    "star": "from .config import *",
    "made": "for name in NAMES:\n    globals()[name] = 1",
    "typed": "if TYPE_CHECKING:\n    from .config import Config",
    "cloud": "if is_sagemaker_mp_enabled():\n    only = both = 1\nelse:\n    both = 2",
    "bound": "class Api:\n    def get(self, name): ...\napi = Api()\nget = api.get",
    "calls": """
        from .config import Config
        def renames(function):
            def wrapper(*args, **kwargs):
                kwargs.pop("old", None)
                return function(*args, **kwargs)
            return wrapper
        @renames
        def wrapped(new): ...
        def forwards(own, **kwargs):
            kwargs.pop("taken")
            return Config(**kwargs)
        """,
}
CONFIG = "from dataclasses import dataclass\n"
CONFIG += "@dataclass\nclass Base:\n    %s: int\n@dataclass\nclass Config(Base):\n    own: int\n"
RELEASES = {
    "1.0": COMMON | {"config": CONFIG % "old" + "def helper(): ...", "gone": ""},
    "2.0": COMMON | {"config": CONFIG % "new"},
}


def derive(folder, releases):
    (folder / "releases").mkdir(exist_ok=True)
    (folder / "sources/trl").mkdir(parents=True, exist_ok=True)
    write_releases(folder / "releases", "trl", [Release(version, "2026-01-01") for version in releases])
    for version, modules in releases.items():
        with zipfile.ZipFile(folder / f"sources/trl/{version}.zip", "w") as archive:
            archive.writestr("FILES", "")
            for name, text in modules.items():
                archive.writestr(f"trl/{name}.py", dedent(text))
    api_index.derive(folder / "sources", folder, [PackageInfo("trl", "trl", api_index={})], {"trl"})


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    derive(folder := tmp_path_factory.mktemp("matrix"), RELEASES)
    versions = list(RELEASES)
    return ApiChecker(
        SimpleNamespace(
            section=lambda name: (folder / f"{name.replace('.', '/')}.txt").read_text(),
            catalog=lambda name: SimpleNamespace(versions=versions, position=versions.index),
        )
    )


def use(target, keyword=""):
    module, _, name = target.partition(":")
    return CodeUse(
        "keyword" if keyword else "import", Symbol(module, (name,) * bool(name)), Location("a"), keyword
    )


@pytest.mark.parametrize(
    ("target", "keyword", "releases"),
    [
        ("trl:Config", "", 0b11),
        ("trl:Other", "", 0),
        ("trl.gone", "", 0b01),
        ("trl.star:helper", "", 0b01),
        ("trl.made:anything", "", 0b11),
        ("trl.typed:Config", "", 0),
        ("trl.cloud:only", "", 0),
        ("trl.cloud:both", "", 0b11),
        ("trl.bound:get", "name", 0b11),
        ("trl.bound:get", "other", 0),
        ("trl:Config", "own", 0b11),
        ("trl:Config", "old", 0b01),
        ("trl.star:Config", "new", 0b10),
        ("trl.calls:wrapped", "old", 0b11),
        ("trl.calls:forwards", "taken", 0b11),
        ("trl.calls:forwards", "new", 0b10),
    ],
)
def test_the_releases_that_support_a_use(checker, target, keyword, releases):
    assert checker.find_supporting(use(target, keyword), "trl", {}) == releases


def test_a_new_release_costs_only_its_changed_files(tmp_path, monkeypatch):
    derive(tmp_path, {"1.0": RELEASES["1.0"]})
    read, original = [], ModuleReader.read
    monkeypatch.setattr(ModuleReader, "read", lambda *given: read.append(given[2]) or original(*given))
    derive(tmp_path, RELEASES)
    assert read == ["trl.config"]


@settings(max_examples=15)
@given(
    st.data(), st.sampled_from(["evaluation_strategy", "max_prompt_length", "overwrite_output_dir", "beta"])
)
def test_the_listed_failures_are_exactly_the_stacks_that_fail(data, keyword):
    real, asked = ApiChecker.open(load_matrix()), use("trl:GRPOConfig", keyword)
    versions = {
        name: data.draw(st.sampled_from(real.open_package(name).versions)) for name in ("trl", "transformers")
    }
    installed = real.locate(versions)
    failures = real.list_failures(asked)
    listed = any(all(installed.get(name, 0) & mask for name, mask in each.releases) for each in failures)
    assert listed == bool(ApiChecker(load_matrix()).open_judge(installed).judge(make_question(asked)))
