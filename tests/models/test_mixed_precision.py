"""`MixedPrecision` around ragged products and `shard_map`."""

import functools

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxloop as jl
from jaxloop.models import MixedPrecision

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 8)).astype(np.float32)


def operand_dtypes(jaxpr, name):
    found = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            found.update(operand.aval.dtype.name for operand in equation.invars[:2])
        for nested in core.jaxprs_in_params(equation.params):
            found |= operand_dtypes(nested, name)
    return found


def check_narrowed(weights, loss_fn, name, dtype="bfloat16", partitioner=None):
    """All products of that name are narrow, forwards and backwards, and the update is close to that in float32."""
    updates = []
    for model in (weights, MixedPrecision(weights, dtype)):
        step = jl.Step(jax.random.key(0), model, optax.sgd(1.0), partitioner, train=True, loss_fn=loss_fn)
        state = step.initialize_model(X)
        updates.append(np.asarray(step(state, X)[0].params) - weights)
    assert 0 < np.linalg.norm(updates[1] - updates[0]) < 0.03 * np.linalg.norm(updates[0])
    assert operand_dtypes(jax.make_jaxpr(step.run)(state, X).jaxpr, name) == {dtype}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_experts_are_narrowed(dtype):
    def loss_fn(experts, x, ctx):
        sizes = jnp.bincount(x[:, :4].argmax(-1), length=4)
        for _ in range(2):
            x = jnp.tanh(jax.lax.ragged_dot(x, experts, sizes))
        return x**2

    check_narrowed(RNG.normal(size=(4, 8, 8)).astype(np.float32) / 3, loss_fn, "ragged_dot_general", dtype)


@pytest.mark.parametrize("numbers", [(((0,), (1,)), ((), ())), (((0,), (1,)), ((1,), (2,)))], ids=["plain", "batched"])
def test_a_product_over_the_first_axis_of_its_left_operand(numbers):
    def loss_fn(weights, x, ctx):
        return jax.lax.dot_general(weights, jnp.stack([x] * 8, -1), numbers) ** 2

    check_narrowed(X[:8] / 3, loss_fn, "dot_general")


BODIES = {
    "tanh": (lambda w, x: jnp.tanh(x @ w), (P(), P("data")), P("data")),
    "softmax": (lambda w, x: jax.nn.softmax(x @ w), (P(), P("data")), P("data")),
    "psum": (lambda w, x: jnp.tanh(jax.lax.psum(x @ w, "data")), (P("data"), P(None, "data")), P()),
    "scan": (
        lambda w, x: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0],
        (P(), P("data")),
        P("data"),
    ),
    "experts": (lambda w, x: jax.lax.ragged_dot(x, w[None], jnp.array([len(x)])) @ w, (P(), P("data")), P("data")),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in BODIES), ("psum", {"check_vma": False}), ("tanh", {"axis_names": {"data"}})],
)
def test_products_within_shard_map_are_narrowed(name, options):
    body, in_specs, out_specs = BODIES[name]
    mesh = jl.partition.make_mesh(data=4, model=2)
    layer = jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    weight = RNG.normal(size=(8, 8)).astype(np.float32) / 3
    partitioner = jl.partition.DataParallelPartitioner(mesh, "data")
    check_narrowed(weight, lambda w, x, ctx: layer(w, x) ** 2, "dot_general", partitioner=partitioner)


def test_nested_shard_maps():
    mesh = jl.partition.make_mesh(data=4, model=2)
    shard_map = functools.partial(jax.shard_map, check_vma=False)  # With it, JAX cannot lower the gradient.
    inner = shard_map(jnp.matmul, in_specs=(P(), P(None, "model")), out_specs=P(None, "model"), axis_names={"model"})
    outer = shard_map(inner, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    weight = RNG.normal(size=(8, 8)).astype(np.float32)
    partitioner = jl.partition.DataParallelPartitioner(mesh, "data")
    check_narrowed(weight, lambda w, x, ctx: outer(x, w) ** 2, "dot_general", partitioner=partitioner)
