import pytest

import jaxloop as jl
from tests.differential import draws, zoo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


LOADERS = {**zoo.LOADERS, "arrays": lambda size: jl.data.ArrayLoader(zoo.ROWS, size)}


def test_a_run_equals_the_plain_loop(draw, tmp_path, said):
    draws.compare(draw, LOADERS, tmp_path, said)


@pytest.mark.parametrize("seed", [77, 844], ids=["a complex learning rate", "a transposed product in bfloat16"])
def test_rare_combinations(seed, tmp_path, said):
    draws.compare(seed, LOADERS, tmp_path, said)
