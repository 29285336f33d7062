"""Update functions as the examples of Flax and Equinox write them, through a `FunctionStep`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
ADAM = optax.adam(0.01)


def entropy(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


class Classifier(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    groups: int = 2
    mode: str = "sum"

    def __call__(self, x, key):
        return getattr(self.mlp(self.dropout(x, key=key)).reshape(self.groups, -1), self.mode)(0)


def with_equinox():
    @eqx.filter_jit
    def update(state, batch):
        model, opt_state, key = state
        key, dropout_key = jax.random.split(key)
        loss_fn = eqx.filter_value_and_grad(
            lambda model: entropy(jax.vmap(model, (0, None))(batch["x"], dropout_key), batch)
        )
        loss, grads = loss_fn(model)
        updates, opt_state = ADAM.update(grads, opt_state)
        return (eqx.apply_updates(model, updates), opt_state, key), loss

    model = Classifier(eqx.nn.MLP(4, 4, 8, 1, key=KEY), eqx.nn.Dropout(0.1))
    return update, (model, ADAM.init(eqx.filter(model, eqx.is_array)), KEY)


def with_nnx():
    @nnx.jit
    def update(state, batch):
        model, optimizer, metrics = state
        loss, grads = nnx.value_and_grad(lambda model: entropy(model(batch["x"]), batch))(model)
        metrics.update(loss=loss)
        optimizer.update(model, grads)
        return state, {"loss": loss}

    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)]
    model = nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs))
    return update, (model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), nnx.MultiMetric(loss=nnx.metrics.Average("loss")))


class OwnState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def with_linen():
    @jax.jit
    def update(state, batch):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
            logits, updated = state.apply_fn(variables, batch["x"], True, rngs=rngs, mutable=["batch_stats"])
            return entropy(logits, batch), updated["batch_stats"]

        (loss, batch_stats), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss

    variables = parts.LinenNet().init(KEY, parts.arrays(2)["x"], False)
    fields = {name: variables[name] for name in ("params", "batch_stats")}
    return update, OwnState.create(apply_fn=parts.LinenNet().apply, tx=ADAM, key=KEY, **fields)


def arrays(state):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]


@pytest.mark.parametrize("make", [with_equinox, with_nnx, with_linen])
@pytest.mark.parametrize("partitioner", [None, jl.DataParallelPartitioner])
def test_it_is_fused_saved_and_resumed(make, partitioner, tmp_path, said):
    def fit(name, total):
        update, state = make()
        calls = parts.Seen()
        calls.on_progress = calls.states.append
        step = jl.FunctionStep(update, partitioner and partitioner())
        loop = jl.TrainLoop(step, end_actions=[calls, jl.RunInfoAction(tmp_path / name)])
        evaluate = jl.EvalLoop(jl.FunctionStep(lambda state, batch: batch["x"].mean(), step.partitioner, train=False))
        outer = jl.OuterLoop(loop, [evaluate], jl.CheckpointSpec(tmp_path / name / "checkpoints"))
        state, outputs = outer(lambda: state, parts.loader(48, repeat=True), total, 30, [jl.EvalSpec(parts.loader(8))])
        assert len(calls.states) < 20 and "loss" in outputs
        return state

    straight = fit("straight", 60)
    fit("cut", 25)
    parts.assert_same(arrays(fit("cut", 60)), arrays(straight))
    assert not said("not fused")

    update, state = make()
    step = jl.FunctionStep(update, partitioner and partitioner())
    fused, _ = jl.TrainLoop(step)(make()[1], parts.loader(16))
    alone = make()[1]
    for batch in parts.loader(16):
        state, _ = update(state, batch)
        alone, _ = step(alone, batch)
    assert list(map(type, jax.tree.leaves(fused)))[1:] == list(map(type, jax.tree.leaves(state)))[1:]
    for result in (fused, alone):  # Adam magnifies the rounding errors in the bias before a BatchNorm.
        parts.assert_close(arrays(result), arrays(state), 1e-4 if make is with_equinox else 5e-2)


def test_a_nan_in_an_equinox_model_is_explained():
    update, state = with_equinox()
    batch = parts.arrays(8)
    with pytest.raises(jl.NonFiniteError, match="Step 2 is the first bad one: its batch has NaN"):
        jl.TrainLoop(jl.FunctionStep(update))(state, [batch, {**batch, "x": np.nan * batch["x"]}])


def test_tied_nnx_weights_are_not_untied():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
    model.layers[1].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="are one NNX parameter"):
        jl.TrainLoop(jl.FunctionStep(lambda model, batch: (model, None)))(model, [1.0])


def test_code_for_pmap_is_told_what_to_change():
    def update(weight, x):
        grads = jax.lax.pmean(x.mean(), axis_name="batch")
        return weight - grads, None

    with pytest.raises(
        NameError, match=r"test_existing_updates.py:\d+ \(`grads = jax.lax.pmean.*DataParallelPartitioner"
    ):
        jl.TrainLoop(jl.FunctionStep(update))(0.0, [np.ones(8)])
    with pytest.raises((ValueError, IndexError), match="Pass the function itself"):
        jl.TrainLoop(jl.FunctionStep(jax.pmap(update, "batch")))(0.0, [np.ones(8)])
    norm = nn.BatchNorm(use_running_average=False, axis_name="batch")
    step = jl.Step(KEY, norm, ADAM, train=True, loss_fn=lambda model, x, ctx: model(x))
    with pytest.raises(NameError, match="that layer's `axis_name`"):
        step(step.initialize_model((8, 2)), jnp.ones((8, 2)))
