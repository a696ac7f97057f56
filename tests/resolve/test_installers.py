"""The order of pip and uv. The versions of real packages are those that the installers chose."""

import itertools
import random

import pytest

from envdoctor.inputs.requirements import parse_requirement
from envdoctor.knowledge.loader import load_matrix
from envdoctor.model.facts import Fact, Facts, Install
from envdoctor.model.keys import Key
from envdoctor.resolve.contents import list_contents
from envdoctor.resolve.installers import Need, Request, UvSearch
from envdoctor.resolve.predict import predict_install


def predict(words, installer="pip", python="3.10", **settings):
    install = Install(tuple(map(parse_requirement, words.split())), installer=installer, **settings)
    return predict_install(Facts(installs=(install,), values={Key.PYTHON: Fact(python)}), load_matrix())


@pytest.mark.parametrize("seed", range(200))
def test_uv_finds_a_solution_whenever_there_is_one(seed):
    pick, names, releases = random.Random(seed), "abcd", (2, 4, 8)
    needs = {
        (name, release): [
            Need(other, "", pick.randrange(2, 16, 2), release)
            for other in pick.sample(names, 2)
            if other != name
        ]
        for name in names
        for release in releases
    }

    def is_valid(chosen):
        return all(
            chosen.get(need.name, 0) & need.admitted for each in chosen.items() for need in needs[each]
        )

    asked = [Need(name, "", 14) for name in "ab"]
    chosen = UvSearch(
        Request(asked, lambda *each: needs[each], dict.fromkeys(names, 14), dict.fromkeys(names, 0), {})
    ).follow()
    everything = (
        dict(zip(names, each, strict=True))
        for each in itertools.product(releases, releases, *[(0, *releases)] * 2)
    )
    is_possible = any(is_valid({name: one for name, one in each.items() if one}) for each in everything)
    assert ({"a", "b"} <= chosen.keys() and is_valid(chosen)) == is_possible


@pytest.mark.parametrize(
    ("installer", "version", "basis"),
    [("pip", "5.0.1", "predicted"), ("uv", "2.14.4", "guessed"), ("", "5.0.1", "guessed")],
)
def test_uv_keeps_the_newest_fsspec_and_goes_back_by_years(installer, version, basis):
    words = (
        "accelerate datasets dill hydra-core numpy ray>=2.38 tensordict transformers<4.48 vllm==0.6.3 peft"
    )
    datasets = predict(words, installer).packages["datasets"]
    assert (datasets.version, datasets.basis) == (version, basis)


@pytest.mark.parametrize(
    ("words", "python", "name", "version"),
    [
        # A release for a newer Python makes uv go back only to where it first met that package.
        ("accelerate numpy transformers vllm<=0.6.3.post1 wandb", "3.11", "vllm", "0.2.5"),
        # uv blames the first line of vllm's metadata that conflicts.
        (
            "accelerate datasets numpy ray tensordict<0.6 transformers<4.48 vllm<=0.6.3",
            "3.12",
            "vllm",
            "0.2.5",
        ),
        ("numpy==1.26.4 trl==0.8.5 wandb deepspeed accelerate vllm", "3.12", "vllm", "0.14.0"),
    ],
)
def test_how_far_uv_goes_back(words, python, name, version):
    assert predict(words, "uv", python).packages[name].version == version


def test_a_yanked_release_is_not_taken_when_it_is_the_last_one_in_a_range():
    request = Request([], lambda *_: [], {"a": 2}, {"a": 0}, {})
    assert [list(request.list_options("a", 4, is_pinned=each)) for each in (False, True)] == [[], [4]]


def test_a_newer_pre_release_makes_a_guess_if_it_is_allowed():
    def find_basis(words, **settings):
        return predict(words, python="3.12", **settings).packages["numpy"].basis

    assert find_basis("numpy<2.5.1,!=2.5.0") == "predicted"
    assert find_basis("numpy<2.5.1,!=2.5.0", prerelease=True) == "guessed"  # 2.5.0rc1
    assert find_basis("numpy<2", prerelease=True) == "predicted"


def list_names(words, installer="pip"):
    facts = predict(words, installer)
    return facts._replace(contents=list_contents(facts.installs, facts.packages, load_matrix())).may_install


def test_the_content_of_an_install():
    plain = list_names("transformers==4.51.3 nltk")
    assert {"tokenizers", "regex", "joblib", "idna"} <= plain
    assert not {"einops", "torch", "sentencepiece"} & plain
    assert "sentencepiece" in list_names("transformers[sentencepiece]==4.51.3")
    assert "pyyaml" in list_names("torch pytorch-cuda", "conda")
    assert list_names("torch some-private-package") is None
    assert list_names("torch nltk[machine-learning]") is None


def test_an_unknown_package_makes_a_guess_only_of_what_it_is_likely_to_limit():
    packages = predict("vllm==0.7.2 datasets git+https://example.com/some/tool.git").packages
    bases = [packages[name].basis for name in ("torch", "numpy", "pyarrow", "transformers", "tokenizers")]
    assert bases == ["predicted", "predicted", "predicted", "guessed", "guessed"]
