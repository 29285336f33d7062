import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from jaxloop import stats
from tests import parts


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def test_a_matrix_product():
    a = shape(10_000, 20_000)
    b = shape(20_000, 500)
    assert stats.flop(jnp.matmul)(a, b) == 2 * 10**11
    assert stats.mac(jnp.matmul, unit="G")(a, b) == 100
    assert stats.memory_access(jnp.matmul, "M")(a, b) == 4 * (200 + 10 + 5)
    assert stats.peak_memory(jnp.matmul, "M")(a, b) == pytest.approx(860, rel=0.1)
    assert stats.flop(lambda x, mode: jnp.tanh(x + 1).sum() if mode == "on" else x)(shape(10), mode="on") == 29


@pytest.mark.parametrize(("stride", "groups", "size"), [(1, 1, 30), (2, 4, 15)])
def test_a_convolution_and_its_gradients(stride, groups, size):
    conv = nn.Conv(16, (3, 3), stride, "VALID", feature_group_count=groups, use_bias=False)
    x = shape(2, 32, 32, 8)
    params = jax.eval_shape(conv.init, jax.random.key(0), x)
    textbook = 2 * size * size * 16 * 9 * 8 // groups
    assert stats.flop(conv.apply)(params, x) == 2 * textbook
    assert stats.mac(jax.value_and_grad(lambda p, x: conv.apply(p, x).sum(), (0, 1)))(params, x) == 3 * textbook


def test_a_scanned_transformer():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
            return x + nn.Dense(512)(nn.gelu(nn.Dense(2048)(nn.LayerNorm()(x)))), None

    model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=12)()
    x = shape(8, 128, 512)
    params = jax.eval_shape(model.init, jax.random.key(0), x, None)
    textbook = 12 * 8 * 128 * (24 * 512**2 + 4 * 128 * 512)
    assert stats.flop(model.apply)(params, x, None) == pytest.approx(textbook, rel=0.02)
    assert stats.mac(model.apply)(params, x, None) == textbook // 2
    assert stats.count_params(params, "M") == pytest.approx(12 * 12 * 512**2 / 1e6, rel=0.01)


def test_control_flow_and_devices(said):
    def times(count, fn):
        return lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=count)[0]

    def square(x):
        return x @ np.ones((8, 8), np.float32)

    mesh = jl.partition.make_mesh(data=8)
    split = jax.device_put(np.ones((8, 8), np.float32), jax.NamedSharding(mesh, jax.P("data")))
    assert stats.mac(times(3, times(5, square)))(split) == 15 * 512
    assert stats.mac(jax.shard_map(square, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")))(split) == 512
    assert stats.mac(lambda x: jax.lax.cond(x[0, 0] > 0, square, times(2, square), x))(split) == 1024
    assert not said()
    assert stats.mac(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, square, x))(split) == 512
    assert said("trip count of a `while_loop` is unknown")


def test_latency_waits_for_each_call():
    calls = []

    def record(x):
        calls.append(x)
        return x

    measure = stats.latency(lambda x: jax.experimental.io_callback(record, x, x), num_iters=5, warmup_iters=2)
    assert measure(shape(3)) > 0
    assert len(calls) == 7


def test_a_step_has_the_same_count(said):
    step, _, state = parts.build("nnx", microbatches=2)
    assert step.num_flops is None
    jl.TrainLoop(step)(state, [parts.arrays(8)], log_num_flops=True)
    assert step.num_flops == stats.flop(step.run)(state, parts.arrays(8)) - 2  # `run` also divides its two means.
    assert said(f"{step.num_flops:,} FLOPs")
    assert stats.count_params(state) == stats.count_params(step.model) == step.num_params == 66
    assert stats.count_params([step.model] * 2) == 132
    assert stats.mac(step.model.__call__)(shape(1, 4)) == stats.mac(step.model)(shape(1, 4)) == 48
    with pytest.raises(ValueError, match="'K', 'M', 'G', 'T'"):
        stats.flop(step.run, "B")
