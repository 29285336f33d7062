"""A partitioner that is written with public names only gets all that a built-in one gets."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from tests import parts


class RowPlacement(jl.partition.Placement):
    """Splits rows, and records what it is asked to do."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.shards = mesh.size
        self.replicated = NamedSharding(mesh, P())
        self.compilations = 0
        self.stack_sizes = []

    def context(self):
        return jax.set_mesh(self.mesh)

    def place_state(self, structure, leaves):
        return jax.device_put(leaves, self.replicated)

    def place_batches(self, spec, columns, count, is_global):
        self.stack_sizes.append(1 if count is None else len(columns[0]))
        split = NamedSharding(self.mesh, P("data") if count is None else P(None, "data"))
        shardings = []
        for leaf in jax.tree.leaves(spec):
            divides = leaf.ndim > 0 and leaf.shape[0] % self.shards == 0
            shardings.append(split if divides else self.replicated)
        return jax.device_put(columns, shardings)

    def jit(self, fn, state, **options):
        self.compilations += 1
        return jax.jit(fn, out_shardings=self.replicated, **options)


class Unfused(jl.Partitioner):
    """Has only the three abstract methods, and counts the batches that it places."""

    def __init__(self):
        self.devices = jl.partition.make_mesh(devices=jax.devices()[:4])
        self.batches = 0

    def shard_init_fn(self, init_fn):
        return jax.jit(init_fn, out_shardings=NamedSharding(self.devices, P()))

    def shard_batch(self, batch):
        self.batches += 1
        return jax.device_put(batch, NamedSharding(self.devices, P("data")))

    def partition(self, fn, **jit_options):
        return jax.jit(fn, out_shardings=NamedSharding(self.devices, P()), **jit_options)


class Fused(Unfused):
    data_axis = "data"

    def __init__(self):
        super().__init__()
        self.placement = RowPlacement(self.devices)

    @property
    def mesh(self):
        return self.devices

    def make_placement(self):
        return self.placement


def build(partitioner):
    def loss_fn(model, x, ctx):
        return (model(x) - 1) ** 2

    step = jl.Step(jax.random.key(0), nn.Dense(2), optax.sgd(0.1), partitioner, train=True, loss_fn=loss_fn)
    return step, (8, 3)


def train(partitioner):
    """Runs forty full batches and a ragged one."""
    step, spec = build(partitioner)
    data = jl.data.ArrayLoader(np.random.default_rng(0).normal(size=(40 * 8 + 3, 3)), 8)
    state, outputs = jl.TrainLoop(step)(step.initialize_model(spec), data)
    assert (int(state.step), outputs.num_examples) == (41, 323)
    return state.params, np.array(outputs["loss"])


def test_a_placement_gives_fused_steps_and_ragged_batches(said):
    partitioner = Fused()
    params, losses = train(partitioner)
    parts.assert_close((params, losses), train(None), 1e-5)
    assert params["kernel"].sharding.num_devices == 4
    # How many steps a call takes depends on the machine's speed. Its program has room for a whole stack regardless.
    assert min(partitioner.placement.stack_sizes) > 1
    assert partitioner.placement.compilations == 2
    assert partitioner.batches == 0
    assert not said()


def test_the_three_abstract_methods_run_one_step_per_call():
    partitioner = Unfused()
    parts.assert_close(train(partitioner), train(None), 1e-5)
    assert partitioner.batches == 41


@pytest.mark.parametrize("base", [jl.SingleDevicePartitioner, jl.DataParallelPartitioner])
def test_fusing_does_not_bypass_an_override_of_a_built_in(base):
    class Doubles(base):
        def shard_batch(self, batch):
            return super().shard_batch(2 * batch)

    class Negates(base):
        def partition(self, fn, **jit_options):
            return super().partition(lambda state, batch: fn(state, -batch), **jit_options)

    for kind, total in [(base, 24), (Doubles, 48), (Negates, -24)]:
        state, _ = jl.TrainLoop(parts.adder(partitioner=kind()))(parts.counter(), [np.ones(8)] * 3)
        assert state["total"] == total


def test_a_placement_is_planned_like_a_built_in():
    plan = jl.plan.dry_run(lambda: build(Fused()))
    assert plan.bytes_per_device["batch"] == 8 * 3 * 4 // 4
    assert "all-reduce" in plan.collectives
    assert plan == jl.plan.dry_run(lambda: build(jl.DataParallelPartitioner(Fused().mesh)))


def test_a_placement_passes_the_check():
    partitioner = Fused()
    jl.testing.check_partitioner(partitioner)
    assert partitioner.placement.compilations > 0


def test_data_shards_are_counted_over_all_data_axes():
    mesh = jl.partition.make_mesh(replica=2, data=2, model=2)
    partitioners = [jl.SingleDevicePartitioner(), Fused(), jl.FSDPPartitioner(mesh, ("replica", "data"))]
    assert [partitioner.count_data_shards() for partitioner in partitioners] == [1, 4, 4]


class Rows(Unfused):
    data_axis = "data"

    @property
    def mesh(self):
        return self.devices


class TimeFirst(jl.MeshPartitioner):
    def batch_spec(self, path, leaf):
        return P(None, "data")


@pytest.mark.parametrize(
    "make", [Rows, TimeFirst, lambda: jl.FSDPPartitioner(explicit=True)], ids=["unfused", "rows second", "explicit"]
)
def test_the_check_passes(make):
    jl.testing.check_partitioner(make())


def test_a_model_is_traced_under_the_mesh():
    def loss_fn(model, x, ctx):
        return jax.lax.with_sharding_constraint(model(x), P("data")) ** 2

    step = jl.Step(jax.random.key(0), nn.Dense(2), optax.sgd(0.1), Rows(), train=True, loss_fn=loss_fn)
    state, outputs = jl.TrainLoop(step)(step.initialize_model((8, 3)), [np.ones((8, 3))] * 2 + [np.ones((3, 3))])
    assert step(state, np.ones((8, 3)))[1]["loss"] < outputs["loss"][2] < outputs["loss"][0]
