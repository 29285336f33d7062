import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxloop as jl
from jaxloop.testing import check_partitioner
from tests import parts


class Plain(jl.Partitioner):
    """The three methods, as a user would first write them."""

    mesh = property(lambda self: jl.partition.make_mesh())

    def shard_init_fn(self, init_fn):
        return jax.jit(init_fn, out_shardings=NamedSharding(self.mesh, P()))

    def shard_batch(self, batch):
        return jax.device_put(batch, NamedSharding(self.mesh, P("data")))

    def partition(self, fn, **options):
        whole = NamedSharding(self.mesh, P())
        return jax.jit(fn, in_shardings=(whole, NamedSharding(self.mesh, P("data"))), out_shardings=whole, **options)


class Drops(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: x[: len(x) // 8 * 8], batch))


class Pads(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: np.pad(x, ((0, -len(x) % 8), (0, 0))), batch))


class Reverses(Plain):
    def shard_batch(self, batch):
        return super().shard_batch(jax.tree.map(lambda x: x[::-1], batch))


class ForgetsToAverage(Plain):
    def partition(self, fn, **options):
        return jax.jit(jax.shard_map(fn, mesh=self.mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False))


class Donates(Plain):
    def partition(self, fn, **options):
        return super().partition(fn, donate_argnums=0)


class StaysOnOne(Plain):
    def shard_init_fn(self, init_fn):
        return jax.jit(init_fn)


class Narrows(Plain):
    def shard_init_fn(self, init_fn):
        return super().shard_init_fn(lambda batch: jax.tree.map(lambda x: x.astype("float16"), init_fn(batch)))


def test_sound_partitioners_pass():
    assert check_partitioner(Plain()) is None
    spmd = jl.SPMDPartitioner(jl.partition.make_mesh(data=4, model=2), "data", [("Dense_1/kernel", P("model"))])
    assert check_partitioner(spmd, model=parts.LinenNet(), loss_fn=parts.linen_loss, batch=parts.arrays()) is None


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Drops, "training. outputs/loss is off"),
        (Pads, "training. outputs/loss is off"),
        (Reverses, "evaluating. outputs/errors is off"),
        (ForgetsToAverage, "training. outputs/loss is off"),
        (Donates, "training.* deleted"),
        (StaysOnOne, "initialising. state/step is on 1 of the mesh's 8"),
        (Narrows, r"initialising.* state/step went from int32\[\] to float16"),
    ],
)
def test_broken_partitioners_are_caught(broken, message):
    with pytest.raises(AssertionError, match=message):
        check_partitioner(broken())
