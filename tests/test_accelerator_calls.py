"""How steps are cut for an accelerator. They are run on the CPU, and lowered for `cuda`."""

import re

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.partition import Placement
from tests import engine, parts

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)


def loss_fn(model, x, ctx):
    return (model(x + jax.random.normal(ctx.key, x.shape)) - x) ** 2


@pytest.fixture
def launches(monkeypatch):
    """Has the engine take the CPU for a GPU. Each launch of steps adds its function and its arguments' shapes."""
    made = []

    def jit(self, fn, state, **options):
        jitted = jax.jit(fn, **options)

        def launch(*arguments):
            if len(arguments) == 4:
                made.append((jitted, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)))
            return jitted(*arguments)

        return launch

    monkeypatch.setattr(Placement, "platform", lambda self, state: "gpu")
    monkeypatch.setattr(Placement, "jit", jit)
    engine.set_pace(monkeypatch, 1e-4)
    return made


def fit(loop_steps, **options):
    step = jl.Step(KEY, nn.Dense(3), optax.adam(0.01), train=True, loss_fn=loss_fn)
    data = jl.data.ArrayLoader(X, 8, shuffle=True, repeat=True)
    return jl.OuterLoop(jl.TrainLoop(step, **options))(step.initialize_model(X), data, 120, loop_steps)[0]


def trips_of_loops(launches):
    """Returns for each executable the bound of each of its loops, which fails unless that is a constant."""
    trips = []
    for jitted, arguments in dict(launches).items():
        text = jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        conditions = re.findall(r"cond \{(.*?)\} do", text, re.S)
        trips.append([int(re.search(r"constant dense<(\d+)>", condition)[1]) for condition in conditions])
    return sorted(trips)


def test_each_loop_has_a_length_that_is_known_when_it_is_compiled(launches):
    fit(37)
    assert trips_of_loops(launches) == [[], [16]]
    assert len(launches) < 40


def test_slow_steps_take_the_tight_loop(launches, monkeypatch):
    engine.tune(monkeypatch, cheap_step_flops=10)
    fit(37)
    assert (trips_of_loops(launches), len(launches)) == ([[]], 120)


def test_results_do_not_depend_on_the_cuts(launches):
    whole = fit(120)
    parts.assert_same(fit(7), whole)
    parts.assert_same(fit(37, donate=True), whole)
