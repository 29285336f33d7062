import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
CASES = [(name, False) for name in parts.LIBRARIES] + [("nnx", True), ("equinox", True)]


@pytest.mark.parametrize(("library", "lazy"), CASES)
def test_trains_with_dropout_and_statistics_and_binds(library, lazy, said):
    train, evaluate, first = parts.build(library, lazy=lazy)
    batch = parts.arrays(48)
    _, outputs = train(first, batch)
    _, repeated = train(first, batch)
    _, one_step_later = train(first.replace(step=first.step + 1), batch)
    assert outputs["loss"] == repeated["loss"] != one_step_later["loss"]

    state, _ = jl.TrainLoop(train)(first, parts.loader(48, 16, repeat=True), 150)
    old_stats = parts.host((first.batch_stats, first.model_state))
    new_stats = parts.host((state.batch_stats, state.model_state))
    assert any((old != new).any() for old, new in zip(old_stats, new_stats, strict=True))
    _, outputs = jl.EvalLoop(evaluate)(state, parts.loader(48, 7))
    assert outputs.summary()["accuracy"] > 0.9

    bound = train.bind(state)
    if library == "equinox":
        logits = parts.equinox_forward(*bound, batch["x"], KEY)[0]
    elif library == "pytree":
        logits = (batch["x"] - state.model_state["mean"]) @ bound["w"] + bound["b"]
    else:
        logits = bound(batch["x"])
    parts.assert_close(logits, outputs.concatenate("logits"), 1e-4)
    assert not said()


@pytest.mark.parametrize("library", ["nnx", "equinox", "pytree"])
def test_the_users_model_is_left_alone_even_by_donation(library):
    train, _, state = parts.build(library)
    before = [leaf.copy() for leaf in parts.host(train.model)]
    state, _ = jl.TrainLoop(train, donate=True)(state, parts.loader(16))
    train.bind(state)
    for old, new in zip(before, parts.host(train.model), strict=True):
        assert np.array_equal(old, new)


def test_linen_starts_from_the_weights_of_its_own_init():
    parts.assert_close(parts.build()[2].params, parts.LinenNet().init(KEY, np.ones((1, 4)))["params"], 1e-6)


def test_linen_variables_serve_a_plain_apply():
    module = parts.LinenNet(rate=0)

    def loss_fn(model, batch, ctx):
        forward = jax.checkpoint(lambda variables, x: module.apply(variables, x, True, mutable=["batch_stats"]))
        logits, written = forward(ctx.variables, batch["x"])
        ctx.update(written)
        return parts.scored(logits, batch)

    step = jl.Step(KEY, module, optax.sgd(0.1), train=True, loss_fn=loss_fn)
    batch = parts.arrays()
    with pytest.raises(ValueError, match="init_fn"):
        step.initialize_model(batch)
    state = step.initialize_model(batch, init_fn=lambda key, batch: module.init(key, batch["x"]))
    bound = jl.Step(KEY, module, optax.sgd(0.1), train=True, loss_fn=parts.linen_loss)
    parts.assert_close(step(state, batch)[0], bound(state, batch)[0])


def test_linen_carries_its_own_collections_and_not_what_is_sown():
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x):
            calls = self.variable("counters", "calls", jnp.zeros, ())
            calls.value += not self.is_initializing()
            self.sow("losses", "extra", x.mean())
            return nn.Dense(1)(x).mean()

    def loss_fn(model, batch, ctx):
        return model(batch), {"extra": model.get_variable("losses", "extra")[0]}

    step = jl.Step(KEY, Counting(), optax.sgd(0.1), train=True, loss_fn=loss_fn)
    state, outputs = jl.TrainLoop(step)(step.initialize_model((2, 1)), [np.full((2, 1), v) for v in (1.0, 2.0, 3.0)])
    assert state.model_state == {"counters": {"calls": 3}}
    assert outputs["extra"] == [1, 2, 3]


def test_several_nnx_modules_make_one_model():
    def loss_fn(models, batch, ctx):
        return parts.scored(models["a"](batch["x"]) + models["b"](batch["x"]), batch)

    step = jl.Step(KEY, {"a": parts.NnxNet(0), "b": parts.NnxNet(1)}, optax.sgd(0.1), train=True, loss_fn=loss_fn)
    bound = step.bind(step(step.initialize_model(parts.arrays()), parts.arrays())[0])
    assert all(isinstance(module, nnx.Module) and module.dropout.deterministic for module in bound.values())


def test_integer_arrays_are_carried_and_not_trained():
    def loss_fn(model, batch, ctx):
        return (model["w"] * batch[model["order"]])[0]

    step = jl.Step(KEY, {"w": 1.0, "order": np.array([1, 0])}, optax.sgd(1), train=True, loss_fn=loss_fn)
    bound = step.bind(step(step.initialize_model((2,)), np.array([2.0, 3.0]))[0])
    assert (bound["w"], bound["order"].tolist()) == (-2, [1, 0])


def test_a_forgotten_equinox_state_is_an_error():
    def loss_fn(model, batch, ctx):
        return parts.equinox_forward(model, ctx.model_state, batch["x"], ctx.key)[0].mean()

    step = jl.Step(KEY, parts.LIBRARIES["equinox"][0](KEY), optax.sgd(1), train=True, loss_fn=loss_fn)
    with pytest.raises(ValueError, match=r"ctx\.update"):
        step(step.initialize_model(parts.arrays()), parts.arrays())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: parts.NnxNet, "not an instance"),
        (lambda: lambda x: x, "holds no arrays"),
        (lambda: [parts.LinenNet()], "submodules"),
        (lambda: parts.EquinoxNet(KEY), "make_with_state"),
    ],
)
def test_what_is_not_a_model(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.Step(KEY, make())
