"""Auxiliary losses, the base model, and norms by group."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloop as jl
from jaxloop.metrics import Mean, Sum
from jaxloop.models import Frozen, LoRA, MixedPrecision
from tests import parts

KEY = jax.random.key(0)
X = parts.arrays(14)["x"]
WEIGHTS = {"a": jnp.linspace(-1, 1, 12).reshape(4, 3), "b": jnp.ones(3)}


def loss_fn(weights, x, ctx):
    y = x @ weights["a"] + weights["b"]
    ctx.add_loss("z", 0.1 * jax.nn.logsumexp(y, -1) ** 2)
    ctx.add_loss("masked", Mean(y[:, 0] ** 2, x[:, 1] > 1))
    ctx.add_loss("total", Sum(0.01 * y))
    for layer in range(2):
        ctx.add_loss("router", jnp.sin(y[:, layer]).mean())
    return Mean((y - 1) ** 2, x[:, :1] > 0.5)


def by_hand(weights):
    y = X @ weights["a"] + weights["b"]
    losses = {
        "loss": ((y - 1) ** 2).mean(where=X[:, :1] > 0.5),
        "z": 0.1 * (jax.nn.logsumexp(y, -1) ** 2).mean(),
        "masked": (y[:, 0] ** 2).mean(where=X[:, 1] > 1),
        "total": 0.01 * y.sum(),
        "router": jnp.sin(y[:, :2]).mean(0).sum(),
    }
    return sum(losses.values()), losses


@pytest.mark.parametrize("microbatches", [1, 2, 4])
@pytest.mark.parametrize(("wrap", "tolerance"), [(lambda w: w, 1e-5), (lambda w: MixedPrecision(w), 3e-2)])
def test_added_losses_are_exact(microbatches, wrap, tolerance):
    grads, losses = jax.grad(by_hand, has_aux=True)(WEIGHTS)
    step = jl.Step(KEY, wrap(WEIGHTS), optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=microbatches)
    first = step.initialize_model(X)
    state, outputs = jl.TrainLoop(step)(first, [X])
    parts.assert_close(state.params, jax.tree.map(jnp.subtract, WEIGHTS, grads), tolerance)
    evaluate = jl.EvalLoop(jl.Step(KEY, wrap(WEIGHTS), loss_fn=loss_fn, microbatches=microbatches))
    for found in (outputs, evaluate(first, [X[:5], X[5:]])[1]):
        assert found.summary() == pytest.approx(jax.tree.map(float, losses), rel=tolerance)


@pytest.mark.parametrize(
    ("name", "value", "message"), [("loss", 1.0, "other than"), ("z", 1, "must be a float"), ("mine", 1.0, "Rename")]
)
def test_mistakes(name, value, message):
    def wrong(weights, x, ctx):
        ctx.add_loss(name, value)
        return weights["b"], {"mine": 0.0}

    step = jl.Step(KEY, WEIGHTS, optax.sgd(1), train=True, loss_fn=wrong)
    with pytest.raises((TypeError, ValueError), match=message):
        step(step.initialize_model(X), X)


MODELS = {
    "linen": (lambda: nn.Dense(3), lambda model, x: model(x)),
    "nnx": (lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)), lambda model, x: model(x)),
    "equinox": (lambda: eqx.nn.Linear(4, 3, key=KEY), lambda model, x: jax.vmap(model)(x)),
    "pytree": (lambda: {"kernel": WEIGHTS["a"]}, lambda model, x: x @ model["kernel"]),
}


@pytest.mark.parametrize("library", MODELS)
@pytest.mark.parametrize("wrap", [lambda model: model, MixedPrecision])
def test_the_base_model_is_the_model_before_tuning(library, wrap):
    make, call = MODELS[library]

    def tuned_and_base(model, x, ctx):
        return call(model, x) ** 2, {"base": call(ctx.base_model, x) ** 2}

    step = jl.Step(KEY, wrap(LoRA(make(), 2, "kernel|weight")), optax.adam(0.05), train=True, loss_fn=tuned_and_base)
    _, outputs = jl.TrainLoop(step)(step.initialize_model(X), [X] * 5)
    assert outputs["base"] == pytest.approx([outputs["loss"][0]] * 5)
    assert outputs["loss"][-1] < 0.9 * outputs["loss"][0]


@pytest.mark.parametrize(("model", "message"), [(WEIGHTS, "only if"), (LoRA(WEIGHTS, 1, "a", also_train="b"), "Drop")])
def test_a_base_model_that_does_not_exist_is_refused(model, message):
    step = jl.Step(KEY, model, loss_fn=lambda model, x, ctx: ctx.base_model["b"])
    with pytest.raises(ValueError, match=message):
        step(step.initialize_model(X), X)


def test_norms_by_group():
    weights = {
        "body": {"a": jnp.full(4, 1.0), "b": jnp.full(5, 1.0)},
        "head": jnp.full(1, 3.0),
        "other": 1.0,
        "ice": 1.0,
    }

    def squares(weights, x, ctx):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights))

    def group_of(path):
        return None if path == "other" else path.split("/")[0]

    step = jl.Step(KEY, Frozen(weights, "ice"), optax.sgd(0.25), train=True, loss_fn=squares, log_norms=group_of)
    found = jl.TrainLoop(step)(step.initialize_model(X), [X])[1].summary()
    expected = {"loss": 20, "grad_norm": 2 * np.sqrt(19), "update_norm": np.sqrt(19) / 2}
    for group in ("body", "head"):
        expected |= {f"grad_norm/{group}": 6, f"update_norm/{group}": 1.5, f"weight_norm/{group}": 1.5}
    assert found == pytest.approx(expected)
