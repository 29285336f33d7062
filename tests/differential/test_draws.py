import pytest

import jaxloop as jl
from tests.differential import draws, zoo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_a_run_equals_the_plain_loop(draw, tmp_path, said):
    draws.compare(draw, {**zoo.LOADERS, "arrays": lambda size: jl.data.ArrayLoader(zoo.ROWS, size)}, tmp_path, said)
