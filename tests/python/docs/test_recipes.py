"""The recipes that need only PyTorch. test_distributed_trainer.py runs the others."""

import pytest

from backends import needs_torch
from recipes import assert_ran_on_roundel_as_on_gloo, run_recipes

pytestmark = needs_torch("2.6", "FSDP2")
NAMES = ["ddp", "fsdp2", "pipeline"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_recipes(NAMES, top := tmp_path_factory.mktemp("recipes"), timeout=140)
    return top


@pytest.mark.parametrize("name", NAMES)
def test_the_recipe_gives_gloos_weights(name, folder):
    assert_ran_on_roundel_as_on_gloo(name, folder)
