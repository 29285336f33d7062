"""The FLOPs of products that are no `dot_general`, and what happens to work that cannot be counted."""

import functools

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas

import jaxloop as jl
from jaxloop import stats
from jaxloop._jaxpr import _peaks
from jaxloop._jaxpr._cost import Work

SIZES = np.full(8, 8, np.int32)


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def work_of(fn, *arguments):
    return Work(lambda: jax.make_jaxpr(fn)(*arguments))


def with_gradients(fn, count):
    return jax.value_and_grad(lambda *arguments: fn(*arguments).sum(), range(count))


def test_a_ragged_product_and_its_gradients():
    product = functools.partial(jax.lax.ragged_dot, group_sizes=SIZES)
    operands = shape(64, 32), shape(8, 32, 48)
    assert stats.mac(product)(*operands) == 64 * 32 * 48
    assert stats.mac(with_gradients(product, 2))(*operands) == 3 * 64 * 32 * 48
    assert work_of(with_gradients(product, 2), *operands).is_complete


def test_a_step_with_experts():
    def loss_fn(experts, x, ctx):
        return jax.lax.ragged_dot(x, experts, SIZES).mean()

    x = np.ones((64, 32), np.float32)
    step = jl.Step(jax.random.key(0), jnp.ones((8, 32, 48)), optax.sgd(0.1), train=True, loss_fn=loss_fn)
    step(step.initialize_model(x), x)
    assert step.num_flops == pytest.approx(393_216 + 27_648, rel=0.01)  # Two products, then the mean and the update.


def test_scaled_products():
    left, right = shape(2, 16, 64, dtype=jnp.float8_e4m3fn), shape(2, 8, 64, dtype=jnp.float8_e4m3fn)
    scales = shape(2, 16, 2, dtype=jnp.float8_e8m0fnu), shape(2, 8, 2, dtype=jnp.float8_e8m0fnu)
    assert stats.mac(jax.nn.scaled_matmul)(left, right, *scales) == 2 * 16 * 8 * 64
    assert stats.mac(jax.lax.scaled_dot)(shape(16, 64), shape(64, 8)) == 16 * 8 * 64


@pytest.fixture
def _cudnn_can_be_traced(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *arguments, **options: None)


@pytest.mark.usefixtures("_cudnn_can_be_traced")
@pytest.mark.parametrize("key_heads", [4, 2])
def test_cudnn_attention_counts_like_the_plain_one(key_heads):
    keys = shape(2, 256, key_heads, 64, dtype=jnp.bfloat16)
    operands = shape(2, 128, 4, 64, dtype=jnp.bfloat16), keys, keys
    forward = 2 * 4 * 128 * 256 * 2 * 64
    for implementation in ("xla", "cudnn"):
        attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
        assert stats.mac(attend)(*operands) == forward
        assert stats.mac(with_gradients(attend, 3))(*operands) == 3 * forward
        assert work_of(with_gradients(attend, 3), *operands).is_complete


@pytest.mark.usefixtures("_cudnn_can_be_traced")
def test_cudnn_attention_with_a_window_another_layout_or_vmap():
    operands = [shape(2, 128, 4, 64, dtype=jnp.bfloat16)] * 3
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    for_each_key = 2 * 4 * 128 * 2 * 64
    assert stats.mac(functools.partial(attend, local_window_size=(15, 0)))(*operands) == 16 * for_each_key
    heads_first = functools.partial(cudnn.dot_product_attention, qkv_layout="BNTH")
    assert stats.mac(heads_first)(*[shape(2, 4, 128, 64, dtype=jnp.bfloat16)] * 3) == 128 * for_each_key
    assert stats.mac(jax.vmap(attend))(*[shape(3, 2, 128, 4, 64, dtype=jnp.bfloat16)] * 3) == 3 * 128 * for_each_key


def square(x, cost_estimate=None):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] @ x_ref[...]

    return pallas.pallas_call(kernel, shape(*x.shape), interpret=True, cost_estimate=cost_estimate)(x)


def test_a_pallas_kernel_counts_as_it_says():
    estimate = pallas.CostEstimate(flops=1024, transcendentals=0, bytes_accessed=512)
    kernel = functools.partial(square, cost_estimate=estimate)
    work = work_of(kernel, shape(8, 8))
    assert (work.flops, work.is_complete) == (1024, True)
    assert stats.flop(jax.vmap(kernel))(shape(3, 8, 8)) == 3 * 1024
    assert stats.memory_access(kernel)(shape(8, 8)) == 512


FOREIGN = core.Primitive("fused_experts")
FOREIGN.def_abstract_eval(lambda x: x)

UNCOUNTED = {
    "Pallas": square,
    "ffi_call": lambda x: jax.ffi.ffi_call("attention", shape(8, 8))(x),
    "fused_experts": FOREIGN.bind,
    "while_loop": lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x),
    "fft": jnp.fft.fft,
    "eigh": lambda x: jnp.linalg.eigh(x)[1],
    "cholesky": jnp.linalg.cholesky,
    "schur": lambda x: jax.scipy.linalg.schur(x)[0],
}


@pytest.mark.parametrize("name", UNCOUNTED)
def test_unknown_work_makes_the_count_incomplete(name):
    work = work_of(jax.jit(lambda x: UNCOUNTED[name](x @ x)), shape(8, 8))
    assert not work.is_complete
    assert name in "".join(work.cost.doubts)


def test_ordinary_work_is_complete():
    mesh = jl.partition.make_mesh(data=8)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    def exchange(x):
        gathered = jax.lax.all_gather(x, "data", tiled=True)
        return jax.lax.psum_scatter(gathered, "data", tiled=True) + jax.lax.pmean(x, "data")

    def loss(x, key):
        jax.debug.print("{}", x)
        x = jax.lax.with_sharding_constraint(exchange(x @ x), jax.NamedSharding(mesh, jax.P()))
        x = nn_layers(jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)) + jax.random.gamma(key, 2.0)
        return x + jax.pure_callback(np.sum, shape(), jax.lax.stop_gradient(x))

    def nn_layers(x):
        x = jax.lax.reduce_window(jnp.pad(x, 1), -np.inf, jax.lax.max, (2, 2), (1, 1), "SAME")
        x = jnp.tile(jnp.stack(jnp.split(jnp.sort(x), 2)), 2)[np.array([1, 0])].at[0].set(1)
        return jax.lax.top_k(jax.nn.softmax(jnp.cumsum(jax.nn.gelu(jnp.unstack(x)[1][::-1]))), 2)[0].sum()

    work = work_of(jax.value_and_grad(loss), shape(8, 8), jax.random.key(0))
    assert work.is_complete, work.cost.doubts


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v4 lite", 137),
        ("TPU v4", 275),
        ("TPU7x", 1155),
        ("NVIDIA GH200 480GB", 990),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None),
    ],
)
def test_peaks(kind, teraflops):
    assert _peaks.flops_of(kind) == (teraflops and teraflops * 1e12)
