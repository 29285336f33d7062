"""Batches whose rows are not on the first axis, batches that come sharded, and states on several sets of devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from tests import parts


class TimeMajor(jl.DataParallelPartitioner):
    def batch_spec(self, path, leaf):
        return P() if path == "table" else P(None, "data")


def time_major():
    return [np.zeros((5, 24), np.float32), np.ones((5, 8), np.float32)]


class OwnRun(jl.TrainLoop):
    def run(self, state, dataset, num_steps=None):
        losses = []
        for batch in dataset:
            state, outputs = self.step(state, batch)
            losses.append(float(outputs["loss"]))
        return state, {"loss": losses}


class Transposes(jl.FunctionStep):
    def preprocess_batch(self, batch):
        return batch.T


@pytest.mark.parametrize("kind", [jl.TrainLoop, OwnRun])
@pytest.mark.parametrize("transposes", [False, True])
def test_the_clock_and_the_weights_follow_the_row_axis(kind, transposes, said):
    step = (Transposes if transposes else jl.FunctionStep)(parts.add, TimeMajor())
    batches = [batch.T if transposes else batch for batch in time_major()]
    _, outputs = jl.OuterLoop(kind(step))(parts.counter(), batches * 2, train_total_examples=32)
    assert (outputs.summary()["loss"], outputs.num_examples, outputs.clock.examples) == (0.25, 32, 32)
    assert not said("compiled again")


def test_an_evaluation_with_arrays_for_each_row_and_a_leaf_without_rows(said):
    def loss_fn(model, batch, ctx):
        x = batch["x"]
        return x.mean(), {"last": x[-1], "rows": jl.metrics.Collect(x.T)}

    step = jl.Step(jax.random.key(0), {"w": np.ones(())}, None, TimeMajor(), loss_fn=loss_fn)
    batches = [{"x": x, "table": np.ones(3)} for x in time_major()]
    state = step.initialize_model(batches[0])
    _, outputs = jl.EvalLoop(step)(state, batches)
    assert (outputs.summary(), outputs.num_examples) == ({"loss": 0.25, "last": 0.25}, 32)
    assert outputs.concatenate("rows").shape == (32, 5)
    assert [each.num_examples for _, each in jl.EvalLoop(step).stream(state, batches)] == [24, 8]
    assert not said()


def test_lone_calls_count_rows():
    seen = parts.Seen(jl.Every(examples=32))
    step, state = parts.adder(partitioner=TimeMajor(), end_actions=[seen]), parts.counter()
    for batch in time_major() * 2:
        state, _ = step(state, batch)
    assert (seen.steps, seen.outputs[0].num_examples) == ([2, 4], 8)
    with pytest.raises(ValueError, match="no rows"):
        step(state, np.ones((5, 0)))


def test_a_sweep_counts_its_members_rows():
    def init(key, batch):
        return {"step": 0, "total": jax.random.normal(key)}

    step = jl.VmapStep(parts.adder(partitioner=TimeMajor(), init_fn=init), 8)
    _, outputs = jl.TrainLoop(step)(step.initialize_model((5, 8)), time_major())
    assert (outputs.summary()["loss"].tolist(), outputs.num_examples) == ([0.25] * 8, 32)


def test_a_hook_may_give_a_batch_the_shape_that_the_partitioner_expects():
    step = parts.adder(partitioner=TimeMajor())
    step.begin = lambda state, batch: (state, batch[None])
    assert jl.TrainLoop(step)(parts.counter(), [np.ones(8)])[1].num_examples == 8


def sharded(batch, axis_type=AxisType.Auto):
    mesh = jax.make_mesh((8,), ("data",), (axis_type,))
    return jax.block_until_ready(jax.device_put(batch, jax.NamedSharding(mesh, P("data"))))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("steps_per_call", ["auto", 1])
@pytest.mark.parametrize("trains", [True, False])
def test_sharded_batches_stay_so_without_a_partitioner(trains, steps_per_call, axis_type):
    def fn(state, x):
        jax.debug.inspect_array_sharding(x, callback=lambda sharding: shards.append(sharding.shard_shape(x.shape)))
        state, outputs = parts.add(state, x)
        outputs["rows"] = jl.metrics.Collect(x[:, 0])
        return (state, outputs) if trains else outputs

    shards, whole = [], np.arange(3 * 16 * 2, dtype=np.float32).reshape(3, 16, 2)
    loop = (jl.TrainLoop if trains else jl.EvalLoop)(jl.FunctionStep(fn, train=trains), steps_per_call=steps_per_call)
    state = parts.counter()
    for _ in range(2):
        state, outputs = loop(state, [sharded(batch, axis_type) for batch in whole])
    assert set(shards) == {(2, 2)}
    assert (outputs.concatenate("rows") == whole[..., 0].ravel()).all()
    assert state["total"] == trains * 2 * whole.sum()


def test_a_state_may_keep_the_rows_of_an_explicit_batch():
    loop, state = jl.TrainLoop(jl.FunctionStep(lambda total, x: (total + x, None))), np.zeros(8)
    for _ in range(2):
        state, _ = loop(state, [sharded(np.arange(8.0), AxisType.Explicit)] * 3)
    assert (np.asarray(state) == 6 * np.arange(8)).all()


def test_a_plain_function_gets_each_batch_as_it_was_laid_out():
    def fn(state, x):
        shards.append(x.sharding.shard_shape(x.shape))
        return state, {}

    shards, x = [], jnp.ones(16)
    jl.TrainLoop(fn)({}, [sharded(x), sharded(x), x, sharded(x)])
    assert shards == [(2,), (2,), (16,), (2,)]


def test_sharded_and_unsharded_batches_in_turns():
    batches = [sharded(x) if i % 3 else x for i, x in enumerate(np.arange(7 * 8.0).reshape(7, 8))]
    loop, state = jl.TrainLoop(parts.adder()), parts.counter()
    for _ in range(2):
        state, outputs = loop(state, batches)
    assert (state["total"], outputs.num_examples) == (2 * sum(range(56)), 56)


def test_a_run_on_sharded_batches_resumes_exactly(tmp_path):
    def fit(directory, total):
        train, _, state = parts.build("linen")
        batches = [sharded(parts.arrays(16, seed)) for seed in range(6)]
        return jl.OuterLoop(jl.TrainLoop(train), None, jl.CheckpointSpec(directory))(state, batches, total, 2)[0]

    fit(tmp_path / "cut", 3)
    parts.assert_same(fit(tmp_path / "cut", 6), fit(tmp_path / "whole", 6))


class Stages(jl.Partitioner):
    """Keeps each layer, with its optimizer's state, on devices of its own. A step moves the activations."""

    def __init__(self, width):
        meshes = [jl.partition.make_mesh(devices=jax.devices()[i : i + width]) for i in (0, width)]
        self.first, self.second = (jax.NamedSharding(mesh, P()) for mesh in meshes)

    def _home(self, path):
        return self.second if "second" in jax.tree_util.keystr(path) else self.first

    def shard_init_fn(self, init_fn):
        return lambda batch: jax.tree.map_with_path(lambda path, x: jax.device_put(x, self._home(path)), init_fn(batch))

    def shard_batch(self, batch):
        return jax.device_put(batch, self.first)

    def partition(self, fn, **jit_options):
        return fn


def staged(partitioner, rate=0.1):
    optimizer = optax.adam(rate)

    def init(key, x):
        params = {"first": jax.random.normal(key, (4, 4)), "second": jnp.ones(4)}
        return {"step": 0, "params": params, "opt_state": {name: optimizer.init(w) for name, w in params.items()}}

    def loss_fn(params, x):
        hidden = jnp.tanh(x @ params["first"])
        hidden = jax.device_put(hidden, partitioner.second) if partitioner else hidden
        return ((hidden @ params["second"] - 1) ** 2).mean()

    def update(state, x):
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], x)
        new = {"step": state["step"] + 1, "params": {}, "opt_state": {}}
        for name, weights in state["params"].items():
            change, new["opt_state"][name] = optimizer.update(grads[name], state["opt_state"][name])
            new["params"][name] = weights + change
        return new, {"loss": loss}

    step = jl.FunctionStep(update, partitioner, init_fn=init)
    return jl.TrainLoop(step, steps_per_call=1), step.initialize_model((8, 4))


@pytest.mark.parametrize("width", [1, 2])
def test_stages_on_different_devices_train_and_resume(width, tmp_path):
    def fit(name, total, partitioner):
        loop, state = staged(partitioner)
        data = jl.data.ArrayLoader(parts.arrays()["x"], 10, shuffle=True, repeat=True)
        return jl.OuterLoop(loop, None, jl.CheckpointSpec(tmp_path / name, keep=None))(state, data, total, 2)[0]

    stages = Stages(width)
    whole = fit("whole", 6, stages)
    parts.assert_close(whole, fit("alone", 6, None))
    fit("cut", 4, stages)
    (tmp_path / "cut/4").rename(tmp_path / "4")  # The steps after 2 are run again, and compared with the trace.
    resumed = fit("cut", 6, stages)
    parts.assert_same(resumed, whole)
    assert [resumed["params"][name].sharding for name in ("first", "second")] == [stages.first, stages.second]
    assert jl.types.History.read(tmp_path / "cut").attempts[-1].resume == "verified"


def test_the_guard_names_the_stage_that_went_bad():
    loop, state = staged(Stages(2))
    adam, rest = state["opt_state"]["second"]
    state["opt_state"]["second"] = adam._replace(mu=adam.mu + np.nan), rest
    with pytest.raises(jl.NonFiniteError, match="NaN in second"):
        loop(state, [parts.arrays(8)["x"]])
