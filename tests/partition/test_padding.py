"""A model with a `shard_map` needs equally many rows on each device. Other batches are padded and masked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxloop as jl
from tests import parts

ROWS = np.random.default_rng(0).normal(size=(35, 3)).astype(np.float32) + 3
WEIGHTS = {"w": np.linspace(0.1, 1, 9, dtype=np.float32).reshape(3, 3)}


def mapped(fn, out_specs=P("data")):  # noqa: B008
    if jax.sharding.get_abstract_mesh().empty:
        return fn
    return jax.shard_map(fn, in_specs=P("data"), out_specs=out_specs)


def all_kinds(model, x, ctx):
    y = mapped(jnp.log)(x) @ model["w"]  # Rows of zeros would give NaN.
    mask = x[:, 0] > 2.5
    return (y.sum(1) * mask).sum() / mask.sum(), {
        "each": y,
        "mean": y.mean(),
        "centred": ((y - y.mean(0)) ** 2).mean(),
        "masked": jl.metrics.Mean(y[:, 0], mask),
        "rows": jl.metrics.Sum(np.ones(len(x), int)),
        "least": jl.metrics.Min(y),
        "spread": jl.metrics.Std(y),
        "all": jl.metrics.Collect(y),
    }


def make_step(loss_fn, partitioner, **options):
    step = jl.Step(jax.random.key(0), WEIGHTS, optax.sgd(0.1), partitioner, loss_fn=loss_fn, **options)
    return step, step.initialize_model(ROWS[:1])


def evaluate(loss_fn, partitioner, data, **options):
    step, state = make_step(loss_fn, partitioner, **options)
    _, outputs = jl.EvalLoop(step)(state, data)
    return outputs


@pytest.mark.parametrize("explicit", [False, True])
def test_any_number_of_rows_is_evaluated_exactly(explicit):
    data = [ROWS, ROWS[:16], ROWS[:1]]
    found = evaluate(all_kinds, jl.DataParallelPartitioner(explicit=explicit), data)
    expected = evaluate(all_kinds, None, data)
    assert found.summary() == pytest.approx(expected.summary(), rel=1e-5)
    assert found.summary()["rows"] == found.num_examples == 52
    parts.assert_close(found.concatenate("all"), expected.concatenate("all"), 1e-6)


@pytest.mark.parametrize("microbatches", [1, 3])
def test_the_padding_has_no_gradient(microbatches):
    def loss_fn(model, x, ctx):
        loss, metrics = all_kinds(model, x, ctx)
        return loss, {"each": metrics["each"], "least": metrics["least"]}

    results = []
    for partitioner in (jl.DataParallelPartitioner(), None):
        step, state = make_step(loss_fn, partitioner, train=True, microbatches=microbatches)
        state, outputs = jl.TrainLoop(step)(state, [ROWS[:32], ROWS])
        results.append((state, outputs.summary(), step(state, ROWS[:5])[1]["each"]))
    parts.assert_close(*results, 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: mapped(lambda y: jax.lax.pmean(y.mean(), "data"), P())(y),
        lambda y: mapped(lambda y: (y - jax.lax.pmean(y.mean(0), "data")) @ np.ones((3, 3)))(y),
        lambda y: mapped(lambda y: y * jax.lax.ppermute(y, "data", [(i, (i + 1) % 8) for i in range(8)]))(y),
        lambda y: mapped(jnp.tanh)(y) @ y.T,
        lambda y: mapped(jnp.tanh)(y)[::-1] * y,
        lambda y: mapped(jnp.tanh)(y)[jnp.argsort(y[:, 0])],
        lambda y: jnp.concatenate([mapped(jnp.tanh)(y), y]),
        lambda y: mapped(jnp.tanh)(y).sum() / np.sqrt(len(y)),
        lambda y: mapped(lambda y: y / len(y))(y),
        lambda y: jax.checkpoint(lambda y: y / len(y))(mapped(jnp.tanh)(y)),
        lambda y: jax.checkpoint(lambda y: y / (y > 5).sum())(mapped(jnp.tanh)(y)),
        lambda y: jax.lax.while_loop(lambda y: y.mean() > 1, lambda y: y / 2, mapped(jnp.abs)(y)),
        lambda y: jnp.roll(mapped(jnp.sin)(y).argmax(1), 1) * y[:, 0],
        lambda y: (y[:, 0] > mapped(jnp.abs)(y)[:, :1]).sum(1) * y[:, 0],
        lambda y: mapped(jnp.tanh)(y)[::2],
        lambda y: jnp.convolve(mapped(jnp.tanh)(y)[:, 0], jnp.ones(3), "same"),
        lambda y: abs(jnp.fft.fft(mapped(jnp.tanh)(y), axis=0)),
        lambda y: jax.ops.segment_sum(mapped(jnp.tanh)(y), y.argmax(1), len(y)),
        lambda y: mapped(jnp.tanh)(y)[-1],
        lambda y: mapped(jnp.tanh)(y).sum() / (len(y) // 2),
        lambda y: mapped(jnp.tanh)(y).at[jnp.arange(len(y)) + 1].get(mode="fill", fill_value=0),
        lambda y: jax.checkpoint(lambda y: y[jnp.arange(len(y)) - 2])(mapped(jnp.tanh)(y)),
        lambda y: jax.lax.dynamic_update_slice(mapped(jnp.tanh)(y), jnp.zeros((2, 3)), (99, 0)),
    ],
)
def test_a_loss_that_would_see_the_padding_is_refused(loss):
    with pytest.raises(ValueError, match=r"35 rows, but the model needs a multiple of 8.*an output for each row"):
        evaluate(lambda model, x, ctx: loss(x @ model["w"]), jl.DataParallelPartitioner(), [ROWS])


def picked(y):
    return y[jnp.arange(len(y)), y.argmin(1)]


LOSSES = {
    "the first row is the least": lambda y: (y + 9 * (jnp.arange(len(y)) > 0)[:, None]).min(),
    "extremes of any type": lambda y: y.mean() * (y > 0).all() * (-1 - y.astype(int)).max() + (y > 99).any(),
    "cross-entropy": lambda y: optax.softmax_cross_entropy_with_integer_labels(y, y.argmin(1)),
    "indexed": picked,
    "set by index": lambda y: y.at[np.arange(len(y)), y.argmin(1)].set(0),
    "indexed and recomputed": jax.checkpoint(picked),
    "counts by class": lambda y: jax.ops.segment_sum(y, y.argmin(1), 3).mean() + jnp.bincount(y.argmax(1), length=3)[0],
    "first rows": lambda y: y[:4].mean() + y[0].sum(),
    "layers with a counter": lambda y: jax.lax.fori_loop(0, 2, lambda i, y: jnp.sin(y + i), y),
    "attention": lambda y: jax.nn.dot_product_attention(*[y[..., None, None]] * 3),
    "tokens": lambda y: jl.metrics.Mean(y.reshape(-1), y.reshape(-1) > 0.9),
    "rows last": lambda y: jnp.var(y.T, axis=1, ddof=1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_update_of_one_device(name):
    def loss_fn(model, x, ctx):
        return LOSSES[name](mapped(jnp.sin)(x @ model["w"]))

    results = []
    for partitioner in (jl.DataParallelPartitioner(), None):
        step, state = make_step(loss_fn, partitioner, train=True)
        results.append(step(state, ROWS))
    parts.assert_close(*results, 1e-5)


def test_a_router_may_sort_the_rows_of_its_device():
    def routed(y):
        order = jnp.argsort(y.argmax(1))
        sizes = jnp.bincount(y.argmax(1), length=3)
        return jax.lax.ragged_dot(y[order], np.arange(27.0).reshape(3, 3, 3), sizes)[jnp.argsort(order)]

    def loss_fn(model, x, ctx):
        return mapped(routed)(x @ model["w"] - 2 * x)

    found, expected = (evaluate(loss_fn, each, [ROWS]).summary() for each in (jl.DataParallelPartitioner(), None))
    assert found == pytest.approx(expected, rel=1e-5)


@jax.custom_vjp
def with_centred_gradient(y):
    return y


with_centred_gradient.defvjp(lambda y: (y, None), lambda _, gradient: (gradient - gradient.mean(0),))


@pytest.mark.parametrize(
    "layer", [lambda y: with_centred_gradient(mapped(jnp.sin)(y)), lambda y: mapped(with_centred_gradient)(y)]
)
def test_a_custom_gradient_of_the_rows_is_evaluated_but_not_trained(layer):
    def loss_fn(model, x, ctx):
        return layer(x @ model["w"]) ** 2

    found, expected = (evaluate(loss_fn, each, [ROWS]).summary() for each in (jl.DataParallelPartitioner(), None))
    assert found == pytest.approx(expected, rel=1e-5)
    step, state = make_step(loss_fn, jl.DataParallelPartitioner(), train=True)
    with pytest.raises(ValueError, match=r"35 rows.*`custom_vjp`.*drop_remainder"):
        step(state, ROWS)


def test_a_custom_gradient_of_the_weights_is_trained():
    def loss_fn(model, x, ctx):
        return mapped(jnp.sin)(x @ with_centred_gradient(model["w"]))

    steps = [make_step(loss_fn, each, train=True) for each in (jl.DataParallelPartitioner(), None)]
    parts.assert_close(*[step(state, ROWS) for step, state in steps], 1e-5)
