"""With microbatches, the devices add up the gradient of replicated weights once for each update."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxloop as jl
from tests import parts

WIDTH = 6


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, unused=None):
        x = x + nn.Dropout(0.2, deterministic=False)(nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x))))
        return x, None


class Net(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "tied embedding":
            embed = nn.Embed(11, WIDTH)
            return embed.attend(jnp.tanh(embed((x[..., 0] * 3).astype(int) % 11)))
        if self.kind == "convolution":
            x = nn.Conv(WIDTH, (2,))(x)
            return nn.Conv(WIDTH, (2,), feature_group_count=WIDTH)(jnp.tanh(x))
        if self.kind == "scanned and recomputed":
            rngs = {"params": True, "dropout": True}
            return nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs=rngs, length=2)()(x, None)[0]
        if self.kind == "recurrent":
            return nn.RNN(nn.GRUCell(WIDTH))(x)
        if self.kind == "attention":
            return Block()(nn.MultiHeadAttention(2)(x))[0]
        if self.kind == "batch norm":
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(WIDTH)(jnp.tile(x, 9)))
        return nn.Dense(3)(jnp.tanh(nn.Dense(WIDTH)(x)))


def loss_fn(model, x, ctx):
    mask = x[..., 0] > -1
    return (((model(x) - 1) ** 2).mean(-1) * mask).sum() / mask.sum()


def batch_of(rows):
    return np.random.default_rng(0).normal(size=(rows, 4, WIDTH)).astype(np.float32)


def sums_in(hlo):
    """Returns the sizes of the float arrays that are all-reduced outside of loops, and of those in the body of one."""
    sizes = {True: [], False: []}
    for computation in hlo.split("\n\n"):
        for results in re.findall(r"= (.*) all-reduce(?:-start)?\(", computation):
            shapes = re.findall(r"b?f\d+\[([\d,]*)\]", results)
            sizes["ENTRY " in computation] += [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
    return sizes[True], sizes[False]


def update(model, partitioner, rows=16, microbatches=4, **options):
    options |= {"train": True, "loss_fn": loss_fn, "microbatches": microbatches}
    step = jl.Step(jax.random.key(0), model, optax.sgd(1.0), partitioner, **options)
    state = step.initialize_model(batch_of(1))
    batch = step.partitioner.shard_batch(batch_of(rows))
    with step.program().context():
        compiled = jax.jit(step.run).lower(state, batch).compile()
        return compiled(state, batch), sums_in(compiled.as_text())


def four(**sizes):
    return jl.partition.make_mesh(devices=jax.devices()[:4], **sizes)


MODELS = {
    **{kind: Net(kind) for kind in ("mlp", "tied embedding", "convolution", "scanned and recomputed", "recurrent")},
    "attention": Net("attention"),
    "lora": jl.models.LoRA(Net("mlp"), 2, "kernel"),
    "penalty": jl.models.L2Regularized(Net("mlp"), 0.1),
    "bfloat16": jl.models.MixedPrecision(Net("mlp"), jnp.bfloat16),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_gradient_is_added_up_within_the_loop(name):
    result, (after_loop, in_loop) = update(MODELS[name], jl.DataParallelPartitioner(four()))
    parts.assert_close(result, update(MODELS[name], None)[0], 1e-2 if name == "bfloat16" else 1e-5)
    assert not in_loop
    assert 0 < sum(after_loop) <= 2 * sum(leaf.size for leaf in jax.tree.leaves(result[0].params))


PARTITIONERS = {
    "explicit": lambda: jl.DataParallelPartitioner(
        jax.make_mesh((4,), ("data",), devices=jax.devices()[:4]), explicit=True
    ),
    "two data axes": lambda: jl.DataParallelPartitioner(four(data=2, more=2), ("data", "more")),
    "split optimizer": lambda: jl.FSDPPartitioner(four(), shard_params=False),
}


@pytest.mark.parametrize("name", PARTITIONERS)
def test_each_partitioner_with_whole_weights(name):
    result, (after_loop, in_loop) = update(Net("mlp"), PARTITIONERS[name](), rows=32)
    parts.assert_close(result, update(Net("mlp"), None, rows=32)[0], 1e-5)
    assert after_loop and not in_loop


def test_batch_norm_still_sees_the_whole_microbatch():
    result, (_, in_loop) = update(Net("batch norm"), jl.DataParallelPartitioner(four()))
    parts.assert_close(result, update(Net("batch norm"), None)[0], 1e-5)
    assert set(in_loop) == {WIDTH}  # BatchNorm's vectors, and no kernel.
    assert len(in_loop) <= 9  # BatchNorm takes 8 with jax 0.10.2, and 9 with 0.12.1.


@pytest.mark.parametrize("explicit", [False, True])
def test_weights_that_another_axis_splits(explicit):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    partitioner = jl.SPMDPartitioner(mesh, rules=[("kernel", P(None, "model"))], explicit=explicit)
    result, (_, in_loop) = update(nn.Dense(WIDTH), partitioner, rows=10, microbatches=3)
    parts.assert_close(result, update(nn.Dense(WIDTH), None, rows=10, microbatches=3)[0], 1e-5)
    result, (_, in_loop) = update(nn.Dense(WIDTH), partitioner)
    assert sum(in_loop) < WIDTH * WIDTH / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda grad: grad.astype(jnp.float8_e4m3fn).astype(grad.dtype),
        lambda grad: (grad / jnp.arange(WIDTH)).clip(-1, 1),
    ],
    ids=["eight bits", "by zero"],
)
def test_what_only_looks_linear_gets_the_whole_sum(change):
    def gradient_fn(objective, params, batch):
        grads, aux = jax.grad(objective, has_aux=True)(params, batch)
        return jax.tree.map(change, grads), aux

    partitioners = (jl.DataParallelPartitioner(four()), None)
    parts.assert_close(*(update(nn.Dense(WIDTH), each, gradient_fn=gradient_fn)[0] for each in partitioners), 1e-5)


def test_an_auto_data_axis_beside_an_explicit_one():
    types = (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices()[:4])
    partitioner = jl.SPMDPartitioner(mesh, rules=[("kernel", P(None, "model"))], explicit=True)
    parts.assert_close(update(nn.Dense(WIDTH), partitioner)[0], update(nn.Dense(WIDTH), None)[0], 1e-5)
