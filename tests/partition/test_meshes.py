"""Meshes of simulated devices, in one process."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from jaxloop._util import _tree
from jaxloop.partition import make_mesh
from tests import engine, parts

KEY = jax.random.key(0)


def four(**sizes):
    return make_mesh(devices=jax.devices()[:4], **sizes)


class Columns(jl.MeshPartitioner):
    def param_spec(self, path, leaf):
        return P(None, "model") if leaf.ndim == 2 else P()


PARTITIONERS = {
    "data": lambda: jl.DataParallelPartitioner(four()),
    "fsdp": lambda: jl.FSDPPartitioner(four()),
    "explicit": lambda: jl.SPMDPartitioner(
        jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4]), "data", [("kernel|weight$|^w", P("model"))]
    ),
    "three axes": lambda: Columns(make_mesh(replica=2, data=2, model=2), ("replica", "data")),
}


@functools.cache
def trained(library, name=None):
    """500 steps in one loop, with dropout, BatchNorm and a ragged batch in every seventh."""
    partitioner = name and PARTITIONERS[name]()
    optimizer = optax.sgd(0.01, momentum=0.5)
    train, evaluate, state = parts.build(library, lazy=True, optimizer=optimizer, partitioner=partitioner)
    loop = jl.TrainLoop(train)
    after, outputs = loop(state, parts.loader(55, shuffle=True, repeat=True), 500)
    assert isinstance(loop._runner._executor(same_keys=False), engine.CompiledExecutor)
    assert [x.sharding for x in jax.tree.leaves(after)] == [x.sharding for x in jax.tree.leaves(state)]
    return after, np.array(outputs["loss"]), jl.EvalLoop(evaluate)(after, parts.loader(21))[1].concatenate("logits")


@pytest.mark.parametrize(
    ("library", "name"),
    [*(("linen", name) for name in PARTITIONERS), ("nnx", "fsdp"), ("equinox", "three axes"), ("pytree", "explicit")],
)
def test_training_equals_that_on_one_device(library, name):
    parts.assert_close(trained(library, name), trained(library), 1e-4)


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
def test_padding_does_not_count_as_data(steps_per_call, said):
    def loss_fn(model, x, ctx):
        return model["w"] * x * (x + 1) / (x + 1), {"rows": jl.metrics.Sum(x >= 0), "least": jl.metrics.Min(x)}

    def nan_on_zeros(model, x, ctx):
        loss, metrics = loss_fn(model, x - 1, ctx)
        return loss * x / x, metrics

    data = jl.data.ArrayLoader(np.arange(1.0, 11), 8)
    step = jl.Step(KEY, {"w": 1.0}, optax.sgd(1), PARTITIONERS["data"](), True, loss_fn=nan_on_zeros)
    evaluate = jl.Step(KEY, {"w": 1.0}, None, step.partitioner, loss_fn=nan_on_zeros)
    state = step.initialize_model((1,))
    _, outputs = jl.EvalLoop(evaluate, steps_per_call=steps_per_call)(state, data)
    assert outputs.summary() == pytest.approx({"loss": 4.5, "rows": 10, "least": 0})
    assert jl.TrainLoop(step, steps_per_call=steps_per_call)(state, data)[0].params["w"] == pytest.approx(1 - 3.5 - 8.5)
    assert not said()


def test_batches_that_never_divide_warn_once(said):
    loop = jl.TrainLoop(parts.adder(partitioner=PARTITIONERS["data"]()))
    for _ in range(2):
        assert loop(parts.counter(), [np.ones(6)] * 5)[0]["total"] == 30
    assert len(said()) == len(said("6 rows do not split over the 4 devices")) == 1


def test_two_axes_keep_the_global_batch():
    partitioner = jl.DataParallelPartitioner(make_mesh(data=-1, model=2))
    placed = partitioner.shard_batch({"x": np.ones((16, 3)), "scalar": 2})
    assert (placed["x"].shape, placed["x"].addressable_data(0).shape) == ((16, 3), (4, 3))
    state, outputs = jl.TrainLoop(parts.adder(partitioner=partitioner))(parts.counter(), [np.ones(16)])
    assert state["total"] == outputs.num_examples == 16


def test_a_step_without_a_loop_does_not_deadlock():
    step, state = parts.adder(partitioner=jl.DataParallelPartitioner()), parts.counter()
    for _ in range(300):
        state, _ = step(state, np.ones(8))
    assert state["total"] == 2400


def test_sequence_parallelism():
    class Sequences(jl.MeshPartitioner):
        def batch_spec(self, path, leaf):
            return P("data", "time")

    partitioner = Sequences(make_mesh(data=2, time=4))
    assert partitioner.shard_batch(np.ones((2, 8))).addressable_data(0).shape == (1, 2)
    loop = jl.TrainLoop(parts.adder(partitioner=partitioner))
    assert loop(parts.counter(), [np.ones((2, 8)), np.ones((1, 8))])[0]["total"] == 24
    with pytest.raises(ValueError, match=r"batch/x is float32\[2, 6\], whose dimension 1 .* 'time'"):
        partitioner.shard_batch({"x": np.ones((2, 6))})


def mlp(partitioner, optimizer=None, model=None, width=256):
    model = model or nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(128), nn.Dense(3)])
    step = jl.Step(KEY, model, optimizer or optax.adam(0.1), partitioner, True, loss_fn=lambda m, x, ctx: m(x) ** 2)
    return step, step.initialize_model((1, 64))


def specs(tree):
    return {path: leaf.sharding.spec for path, leaf in _tree.named_leaves(tree)}


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.adafactor(0.1), optax.flatten(optax.adam(0.1))])
def test_fsdp_holds_an_eighth_on_each_device(optimizer):
    step, state = mlp(jl.FSDPPartitioner(), optimizer, nn.Sequential([nn.Dense(256), nn.Dense(128), nn.Dense(8)]))
    for found in (state, jl.TrainLoop(step)(state, [np.ones((8, 64))] * 2)[0]):
        leaves = jax.tree.leaves(found)
        assert sum(x.addressable_data(0).nbytes for x in leaves) <= 1.1 / 8 * sum(x.nbytes for x in leaves)
    assert jax.tree.leaves(step.partitioner.sharding) == [leaf.sharding for leaf in leaves]


def annotated(wrap, *names):
    return nn.Sequential([nn.Dense(256, kernel_init=wrap(nn.initializers.lecun_normal(), names)), nn.Dense(3)])


def annotated_nnx(*names):
    init = nnx.with_partitioning(nn.initializers.lecun_normal(), names)
    return jl.models.Lazy(lambda key: nnx.Linear(64, 256, kernel_init=init, rngs=nnx.Rngs(key)))


@pytest.mark.parametrize(
    "model",
    [
        annotated(nn.with_partitioning, None, "model"),
        annotated(nn.with_logical_partitioning, "embed", "wide"),
        annotated_nnx(None, "model"),
        annotated_nnx("embed", "wide"),
    ],
    ids=["linen", "linen logical", "nnx", "nnx logical"],
)
def test_annotations_count_only_under_spmd(model, said):
    spmd = jl.SPMDPartitioner(make_mesh(data=4, model=2), "data", [("embed", None), ("wide", "model")])
    results = []
    for partitioner in (None, jl.DataParallelPartitioner(), spmd):
        step, state = mlp(partitioner, optax.adafactor(0.01, min_dim_size_to_factor=8), model)
        results.append(jl.TrainLoop(step)(state, [np.random.default_rng(0).normal(size=(8, 64))] * 2)[0])
    parts.assert_close(results[1:], results[:1] * 2, 1e-4)
    split = {path.replace("layers_0/", ""): spec for path, spec in specs(results[2]).items() if spec}
    assert split == {"params/kernel": P(None, "model"), "opt_state/0/v_col/kernel": P("model")}
    assert not said()


def test_a_logical_name_without_a_rule_warns(said):
    mlp(jl.SPMDPartitioner(), model=annotated(nn.with_logical_partitioning, None, "wide"))
    assert len(said("layers_0/kernel has the logical axis 'wide'")) == 1


def test_constraints_embeddings_and_dropout_on_an_explicit_mesh(said):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = jax.lax.with_sharding_constraint(nn.Embed(10, 4)(tokens), P("data"))
            x = jax.shard_map(jnp.tanh, in_specs=P("data"), out_specs=P("data"))(x)
            return nn.Dropout(0.5, deterministic=False)(x).sum((1, 2))

    mesh = jax.make_mesh((8,), ("data",))
    with jax.set_mesh(mesh):
        step = jl.Step(jax.random.key(0), Net(), optax.sgd(1), jl.FSDPPartitioner(mesh), True)
        state = step.initialize_model(((1, 3), "int32"))
        assert int(jl.TrainLoop(step)(state, [np.ones((8, 3), int), jnp.ones((8, 3), int)])[0].step) == 2
        for library in ("nnx", "equinox", "pytree"):
            train, _, state = parts.build(library, partitioner=step.partitioner)
            assert int(jl.TrainLoop(train)(state, parts.loader(16))[0].step) == 2
    assert said("jax.set_mesh(partitioner.mesh)")


def test_a_checkpoint_is_not_tied_to_its_devices(tmp_path):
    def fit(directory, total, devices, donate=False):
        partitioner = jl.FSDPPartitioner(make_mesh(devices=jax.devices()[:devices])) if devices > 1 else None
        train, _, like = parts.build("nnx", optimizer=optax.sgd(0.1, 0.5), partitioner=partitioner)
        layout = [x.sharding for x in jax.tree.leaves(like)]
        outer = jl.OuterLoop(jl.TrainLoop(train, donate=donate), None, jl.CheckpointSpec(tmp_path / directory))
        state = outer(like, parts.loader(48, shuffle=True, repeat=True), total, 2)[0]
        assert [x.sharding for x in jax.tree.leaves(state)] == layout
        return state

    saved = fit("moved", 4, 4, donate=True)
    for devices in (1, 2):
        parts.assert_same(fit("moved", 4, devices), saved)
    parts.assert_close(fit("moved", 9, 2), fit("straight", 9, 1))


def spmd(*rules):
    return jl.SPMDPartitioner(make_mesh(data=2, model=4), "data", rules)


def loops(train, evaluate):
    return jl.OuterLoop(jl.TrainLoop(parts.adder(partitioner=train)), [jl.EvalLoop(parts.reader(partitioner=evaluate))])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_mesh(data=-1, model=3), "data=-1, model=3 does not fit 8"),
        (lambda: make_mesh(data=4), "data=4 does not fit 8"),
        (lambda: make_mesh(data=-1, model=-1), "data and model"),
        (lambda: make_mesh(data=0), "`data` must be 1 or more"),
        (lambda: jl.FSDPPartitioner(make_mesh(rows=8)), "axis 'data', but the mesh has only 'rows'"),
        (lambda: spmd(("kernel", P("modle"))), "rule for 'kernel' names the axis 'modle'"),
        (lambda: spmd(("kernel", P("model", "model"))), "'model' twice"),
        (lambda: spmd(("embed", "modle")), "rule for 'embed' names the axis 'modle'"),
        (lambda: spmd(("*kernel", P())), "not a regular expression"),
        (lambda: mlp(spmd(("kernal", P("model")))), "'kernal' matches no parameter. There are: layers_0/bias"),
        (lambda: mlp(spmd(("kernel", P(None, "model")))), r"layers_3/kernel is float32\[128, 3\].* 4 devices.*'model'"),
        (lambda: mlp(spmd(("layers_0", P(None, "model")))), "layers_0/bias .* too few dimensions"),
        (lambda: mlp(Columns()), "layers_0/kernel names the axis 'model'"),
        (lambda: mlp(spmd(), model=annotated(nn.with_partitioning, None, "modle")), "layers_0/kernel .* 'modle'"),
        (lambda: mlp(spmd(), model=annotated_nnx(None, "modle")), "kernel .* 'modle'"),
        (lambda: loops(spmd(), jl.FSDPPartitioner()), "{'data': 2, 'model': 4}, but 'eval' on {'data': 8}"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_an_eval_step_without_the_partitioner_warns(said):
    outer = loops(jl.DataParallelPartitioner(), None)
    _, outputs = outer(parts.counter(), [np.ones(8)], 1, eval_specs=[jl.EvalSpec([np.ones(8)])])
    assert outputs.evals["eval"].summary() == {"value": 1}
    assert said("its batches are not split")


@pytest.mark.parametrize(
    ("rule", "spec"),
    [
        (("kernel", "data"), P("data")),
        (["kernel", ["data"]], P("data")),
        (["kernel$", [None, "model"]], P(None, "model")),
        (["kernel", [["data", "model"]]], P(("data", "model"))),
        (("batch", "data"), P()),
    ],
)
def test_a_rule_without_a_spec_splits_the_parameters_that_it_names(rule, spec):
    _, state = mlp(spmd(rule), model=nn.Dense(8))
    assert specs(state.params) == {"bias": P(), "kernel": spec}


def test_logical_names_that_are_also_in_paths_stay_logical():
    rules = [("batch", "data"), ("mlp", ["model"]), ("embed", "data"), ("kv", [])]

    def layout(weights):
        step = jl.Step(KEY, weights, None, spmd(*rules), loss_fn=lambda model, x, ctx: x)
        return list(specs(step.initialize_model((2, 8)).params).values())

    assert layout({"mlp": {"kernel": np.ones((3, 8))}, "embedder": np.ones((8, 8))}) == [P(), P()]
    assert layout({"embed": nn.LogicallyPartitioned(np.ones((8, 8)), ("kv", "mlp"))}) == [P(None, "model")]


@pytest.mark.parametrize("explicit", [False, True])
def test_lora_factors_are_split_like_their_experts(explicit):
    def loss_fn(model, x, ctx):
        return jnp.einsum("bi,eio->ebo", x, model["experts"]) ** 2

    weights = {"experts": np.random.default_rng(0).normal(size=(4, 6, 8)).astype(np.float32)}
    mesh = jax.make_mesh((2, 4), ("data", "expert"))
    states = []
    for partitioner in (jl.SPMDPartitioner(mesh, rules=[("experts", P("expert"))], explicit=explicit), None):
        model = jl.models.LoRA(weights, 2, "experts", batch_axes=1)
        step = jl.Step(KEY, model, optax.sgd(0.1, 0.5), partitioner, True, loss_fn=loss_fn)
        states.append(jl.TrainLoop(step)(step.initialize_model((2, 6)), [np.ones((2, 6))] * 3)[0])
    assert set(specs((states[0].params, states[0].opt_state)).values()) == {P("expert")}
    parts.assert_close(*states)
