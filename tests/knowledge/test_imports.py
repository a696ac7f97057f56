from itertools import chain

import pytest

from envdoctor.inputs.aliases import normalise_name
from envdoctor.knowledge.imports import list_providers
from envdoctor.knowledge.loader import load_matrix


@pytest.mark.parametrize(
    ("module", "first"),
    [
        ("PIL", "pillow"),
        ("tensorboardX", "tensorboardx"),
        ("rouge_score", "rouge-score"),
        ("git", "gitpython"),
    ],
)
def test_a_known_module_has_its_usual_package_first(module, first):
    assert list_providers(module)[0] == first


@pytest.mark.parametrize("module", ["apex", "clip", "utils", "our_private_code"])
def test_a_package_is_never_guessed_from_a_modules_name(module):
    assert list_providers(module) == ()


def test_every_package_name_is_normalised():
    table = load_matrix().section("imports")
    names = [*table["same_name"], *chain(*table["providers"].values())]
    assert names == [normalise_name(name) for name in names]
