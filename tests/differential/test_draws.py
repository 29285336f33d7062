import itertools

import jax
import pytest

import jaxloop as jl
from tests.differential import checks, draws, zoo
from tests.differential.draws import Draw

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LOADERS = {**zoo.LOADERS, "arrays": lambda size: jl.data.ArrayLoader(zoo.ROWS, size)}
RARE = {
    "a complex learning rate": Draw(
        model="pytree complex",
        optimizer="injected",
        loader="refilling",
        ema="constant",
        microbatches=2,
        steps=14,
        loop_steps=3,
        log_interval=3,
        donate=True,
        interruption="error",
        cut=3,
    ),
    "a transposed product in bfloat16": Draw(
        model="equinox vmap",
        optimizer="sgd",
        loader="arrays",
        partitioner="model",
        frozen=True,
        l2=True,
        precision="bfloat16",
        ema="constant",
        prefetch=True,
        steps=11,
        loop_steps=4,
        log_interval=2,
        steps_per_call=1,
        donate=False,
        interruption="signal",
        cut=3,
    ),
}


def test_a_run_equals_the_plain_loop(draw, tmp_path, said):
    if draw % 100 == 99:  # JAX would keep the programs of all draws.
        jax.clear_caches()
    checks.compare(Draw.of(draw, LOADERS), LOADERS, tmp_path, said)


@pytest.mark.parametrize("name", RARE)
def test_rare_combinations(name, tmp_path, said):
    checks.compare(RARE[name], LOADERS, tmp_path, said)


def test_the_first_seeds_hold_every_pair_of_features():
    """A pair counts only in a run that compares numbers, unless it is itself the reason for a refusal."""
    found = set()
    for seed in range(2000):
        draw = Draw.of(seed, LOADERS)
        pairs = set(map(frozenset, itertools.combinations(draw.features(), 2)))
        refused = pairs & set(map(frozenset, draws.REFUSED))
        if len(refused) <= 1:
            found |= refused or pairs
    values = {(name, value) for name, choices in draws.FEATURES.items() for value in choices}
    expected = {frozenset([one, other]) for one, other in itertools.combinations(values, 2) if one[0] != other[0]}
    assert expected - found == set()
