"""Meshes with Explicit axes, on which a model says how its arrays are split."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
RULES = [("up/kernel", P(None, "model")), ("down/kernel", P("model")), ("embedding", P(None, "model"))]
TOKENS = np.random.default_rng(0).integers(12, size=(43, 5))


def mesh_of(data, model):
    return jax.make_mesh((data, model), ("data", "model"), devices=jax.devices()[: data * model])


class Net(nn.Module):
    is_split: bool

    @nn.compact
    def __call__(self, tokens, train):
        rows = P("data") if self.is_split else None
        x = self.param("embedding", nn.initializers.normal(1), (12, 8)).at[tokens].get(out_sharding=rows)
        x = jnp.tanh(nn.Dense(16, name="up")(x))
        if train:  # `nn.Dropout` does not work on Explicit axes.
            x *= jax.random.bernoulli(self.make_rng("dropout"), 0.8, x.shape)
        return nn.Dense(12, name="down", dot_general=functools.partial(jax.lax.dot_general, out_sharding=rows))(x)


def loss_fn(model, tokens, ctx):
    logits = model(tokens, ctx.train)
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, ::-1], 12))
    return jl.metrics.Mean(losses, tokens > 1), {
        "logits": jl.metrics.Collect(logits),
        "tokens": jl.metrics.Sum(tokens > 1),
    }


def steps(partitioner, wrap=lambda model: model, optimizer=None, **options):
    model = wrap(Net(partitioner is not None))
    train = jl.Step(KEY, model, optimizer or optax.sgd(0.1, 0.5), partitioner, train=True, loss_fn=loss_fn, **options)
    options = {"microbatches": options.get("microbatches", 1), "use_ema": "ema_decay" in options}
    return train, jl.Step(KEY, model, None, partitioner, loss_fn=loss_fn, **options)


def fit(partitioner, directory=None, total=6, **options):
    """The last batch of each pass has 11 rows."""
    train, evaluate = steps(partitioner, **options)
    outer = jl.OuterLoop(jl.TrainLoop(train), [], directory and jl.CheckpointSpec(directory))
    data = jl.data.ArrayLoader(TOKENS, 16, shuffle=True, repeat=True)
    state, _ = outer(train.initialize_model(TOKENS[:1]), data, total, 2)
    _, outputs = jl.EvalLoop(evaluate)(state, jl.data.ArrayLoader(TOKENS, 16))
    return state, outputs.summary(), outputs.concatenate("logits")


def spmd(data=2, model=2):
    return jl.SPMDPartitioner(mesh_of(data, model), rules=RULES, explicit=True)


FEATURES = {
    "plain": {},
    "lora": {"wrap": lambda model: jl.models.LoRA(model, 2, "kernel|embedding")},
    "averages and norms": {"ema_decay": 0.5, "log_norms": True, "skip_nonfinite": True},
    "adafactor": {"optimizer": optax.adafactor(0.01, min_dim_size_to_factor=4)},
    "flatten": {"optimizer": optax.flatten(optax.sgd(0.1, 0.5))},
    "muon": {"optimizer": optax.contrib.muon(0.01, eps=1e-3)},
    "line search": {"optimizer": optax.lbfgs()},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_equals_one_device(feature):
    parts.assert_close(fit(spmd(), **FEATURES[feature]), fit(None, **FEATURES[feature]), 2e-3)


@pytest.mark.parametrize("wrap", [lambda model: model, FEATURES["lora"]["wrap"]], ids=["plain", "lora"])
def test_microbatches(wrap):
    results = []
    for partitioner in (spmd(), None):
        train, evaluate = steps(partitioner, wrap, microbatches=2)
        state, _ = jl.TrainLoop(train)(train.initialize_model(TOKENS[:1]), [TOKENS[:16], TOKENS[16:32]])
        results.append((state, jl.EvalLoop(evaluate)(state, [TOKENS[:16], TOKENS[:6], TOKENS[:3]])[1].summary()))
    parts.assert_close(*results, 1e-4)


def test_a_resume_on_another_mesh(tmp_path):
    fit(spmd(2, 2), tmp_path, total=4)
    state, *results = fit(spmd(4, 2), tmp_path)
    assert jax.typeof(state.params["up"]["kernel"]).sharding.spec == P(None, "model")
    assert state.params["up"]["kernel"].sharding.mesh == mesh_of(4, 2)
    parts.assert_close((state, *results), fit(None), 1e-4)


def test_the_state_serves_outside_the_steps(tmp_path, said):
    partitioner = spmd()
    with jax.set_mesh(partitioner.mesh):
        state, _, logits = fit(partitioner, tmp_path, total=2)
        train, evaluate = steps(partitioner)
        parts.assert_close(evaluate.bind(state)(TOKENS[:4], False), logits[:4], 1e-5)
        stepped, _ = train(state, TOKENS[:8])
        parts.assert_close(jax.jit(train.run)(state, partitioner.shard_batch(TOKENS[:8]))[0], stepped, 1e-6)
    assert train.num_flops > 0
    assert not said()


@pytest.mark.parametrize("shard_params", [True, False])
def test_fsdp_needs_nothing_of_the_model(shard_params):
    results = []
    for partitioner in (jl.FSDPPartitioner(shard_params=shard_params, explicit=True), None):
        train, evaluate, state = parts.build("nnx", optimizer=optax.sgd(0.1, 0.5), partitioner=partitioner)
        state, _ = jl.TrainLoop(train)(state, parts.loader(19))
        results.append((state, jl.EvalLoop(evaluate)(state, parts.loader(21))[1].concatenate("logits")))
    parts.assert_close(*results, 1e-4)


def test_an_nnx_model_keeps_the_layout_that_it_was_made_with():
    mesh = mesh_of(2, 2)
    with jax.set_mesh(mesh):
        model = nnx.Linear(4, 8, kernel_metadata={"out_sharding": (None, "model")}, rngs=nnx.Rngs(0))

    def loss_fn(model, x, ctx):
        y = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=P("data", "model"), out_specs=P("data", "model"))(model(x))
        return jax.reshard(y, P("data")) ** 2

    step = jl.Step(KEY, model, optax.adam(0.1), jl.SPMDPartitioner(mesh, explicit=True), train=True, loss_fn=loss_fn)
    state, outputs = jl.TrainLoop(step)(step.initialize_model((1, 4)), [np.ones((4, 4))] * 3)
    assert outputs["loss"][2] < outputs["loss"][0]
    assert P(None, "model") in [leaf.sharding.spec for leaf in jax.tree.leaves(state.params)]


def test_a_function_step_on_a_mesh_with_both_kinds_of_axis():
    types = (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((4, 2), ("data", "model"), types)

    def add(total, batch):
        assert jax.typeof(batch).sharding.spec == (P("data") if len(batch) == 8 else P(None))
        return total + batch.sum(), {"rows": jl.metrics.Collect(batch)}

    step = jl.FunctionStep(add, jl.DataParallelPartitioner(mesh, explicit=True))
    total, outputs = jl.TrainLoop(step)(0.0, [np.ones(8), np.ones(3)])
    assert total == len(outputs.concatenate("rows")) == 11


def test_without_the_option_the_error_names_it():
    train, _ = steps(jl.SPMDPartitioner(mesh_of(2, 2), rules=RULES))
    with pytest.raises(ValueError, match="Give it `explicit=True`"):
        train.initialize_model(TOKENS[:1])

    mesh = mesh_of(2, 2)
    mapped = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    step = jl.FunctionStep(lambda total, batch: (total + mapped(batch).sum(), {}), jl.DataParallelPartitioner(mesh))
    for call in (lambda: step(0.0, np.ones(4)), lambda: jl.TrainLoop(step)(0.0, [np.ones(4)])):
        with pytest.raises(ValueError, match="Give it `explicit=True`"):
            call()
    with pytest.raises(ValueError, match=r"this one has none. Use `jax.make_mesh`"):
        jl.FSDPPartitioner(jl.partition.make_mesh(), explicit=True)


ROWS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def train_dense(is_split, loss_fn, optimizer, data=(ROWS,), **options):
    partitioner = jl.SPMDPartitioner(mesh_of(2, 2), rules=[("kernel", P(None, "model"))], explicit=True)
    step = jl.Step(KEY, nn.Dense(4), optimizer, partitioner if is_split else None, True, loss_fn=loss_fn, **options)
    state, outputs = jl.TrainLoop(step)(step.initialize_model(ROWS), data)
    return state, outputs.summary()


def test_metrics_whose_weights_are_split_otherwise_than_their_values():
    def loss_fn(model, x, ctx):
        y = model(x)
        return jl.metrics.Mean(y**2, x[:, :1] > 0), {
            "spread": jl.metrics.Std(y, np.arange(4)),
            "most": jl.metrics.Max(y, x > 0),
            "count": jl.metrics.Sum(np.ones(y.shape), y > 0),
            "classes": jl.metrics.Confusion(y, x.argmax(1), weights=np.arange(8)),
        }

    parts.assert_close(*(train_dense(is_split, loss_fn, optax.sgd(0.1)) for is_split in (True, False)), 1e-5)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_gradient_for_each_row(microbatches):
    options = {"loss_fn": lambda model, x, ctx: model(x) ** 2, "optimizer": optax.contrib.dpsgd(0.1, 1.0, 0.1, 0)}
    parts.assert_close(*(train_dense(each, microbatches=microbatches, **options) for each in (True, False)), 1e-5)


def test_a_bad_gradient_of_a_microbatch_is_traced_to_its_operation():
    with pytest.raises(jl.errors.NonFiniteError, match="the gradient went bad first, in `div`"):
        train_dense(True, lambda model, x, ctx: jnp.sqrt(abs(model(x))), optax.sgd(0.1), [0 * ROWS] * 2, microbatches=2)
