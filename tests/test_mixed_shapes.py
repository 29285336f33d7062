"""Batches of several shapes share a call."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from tests import engine, parts


def update(state, batch):
    """Its result depends on the order of the batches."""
    value = (state["value"] * 3 + batch.sum().astype(jnp.int32)) % 10_007
    return {"step": state["step"] + 1, "value": value}, {"loss": batch.mean(), "rows": jl.metrics.Sum(len(batch))}


STEP = jl.FunctionStep(update)


def first_state():
    return {"step": jnp.int32(0), "value": jnp.int32(1)}


def batches_of(seed, sizes, count=230):
    rng = np.random.default_rng(seed)
    return [rng.integers(10, size=size).astype(np.float32) for size in rng.choice(sizes, count)]


def expected_value(batches):
    value = 1
    for batch in batches:
        value = (value * 3 + int(batch.sum())) % 10_007
    return value


@pytest.fixture(autouse=True)
def _quick_machine(monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_shapes_gives_what_a_plain_loop_gives(seed, tmp_path):
    batches = batches_of(seed, [1, 2, 3, 4])
    cut, loop_steps = np.random.default_rng(seed).integers(40, 200, 2).tolist()
    seen = parts.Seen()
    first = first_state()
    for total in (cut, len(batches)):
        loop = jl.TrainLoop(STEP, end_actions=[seen])
        state, _ = jl.OuterLoop(loop, None, jl.CheckpointSpec(tmp_path))(first, batches, total, loop_steps)

    assert state["value"] == expected_value(batches)
    for kept in [first, *seen.states]:
        assert kept["value"] == expected_value(batches[: int(kept["step"])])
    losses = [loss for outputs in seen.outputs for loss in outputs["loss"]]
    np.testing.assert_allclose(losses, [batch.mean() for batch in batches], rtol=1e-6)
    assert sum(outputs.num_examples for outputs in seen.outputs) == sum(map(len, batches))


def test_known_shapes_share_a_call(monkeypatch):
    batches = batches_of(0, [1, 2, 3, 4], 100)
    loop = jl.TrainLoop(STEP)
    loop(first_state(), batches)
    calls = engine.count_calls(monkeypatch)
    state, outputs = loop(first_state(), batches)
    assert calls == [100]
    assert (state["value"], outputs.summary()["rows"]) == (expected_value(batches), sum(map(len, batches)))


def test_an_evaluation_keeps_the_order_and_the_weights_of_its_batches():
    batches = batches_of(1, [1, 2, 3], 120)
    step = jl.FunctionStep(lambda state, batch: {"mean": batch.mean()}, train=False)
    outputs = jl.EvalLoop(step)({}, batches)[1]
    np.testing.assert_allclose(outputs["mean"], [batch.mean() for batch in batches], rtol=1e-6)
    assert outputs.summary()["mean"] == pytest.approx(np.concatenate(batches).mean())


def test_outputs_whose_shape_follows_the_batch():
    batches = batches_of(2, [1, 2, 3], 40)
    step = jl.FunctionStep(lambda state, batch: {"x": jl.metrics.Collect(batch)}, train=False)
    np.testing.assert_array_equal(jl.EvalLoop(step)({}, batches)[1].concatenate("x"), np.concatenate(batches))
