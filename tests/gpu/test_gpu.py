"""The promises that a GPU could break, with its own kernels, memory and ways of adding up."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import stats
from jaxloop._jaxpr import _peaks
from tests import parts

KEY = jax.random.key(0)
STEPS = 40


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(256)(x)))
        return nn.Dense(10)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(16, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.Conv(16, (3, 3))(x).mean((1, 2)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(100, 64)(tokens)
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x))
        return nn.Dense(10)(x.mean(1))


def examples(shape, dtype=np.float32, rows=200):
    rng = np.random.default_rng(0)
    x = rng.integers(100, size=(rows, *shape)) if dtype == np.int32 else rng.normal(size=(rows, *shape))
    return {"x": x.astype(dtype), "y": rng.integers(10, size=rows, dtype=np.int32)}


CASES = {
    "mlp": (MLP(), examples((64,))),
    "cnn": (CNN(), examples((16, 16, 3))),
    "transformer": (Transformer(), examples((32,), np.int32)),
}


def loss_fn(model, batch, ctx):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])


@functools.cache
def step_of(name):
    model, _ = CASES[name]
    return jl.Step(KEY, model, optax.adam(1e-3), train=True, loss_fn=loss_fn, deterministic=True)


def loader_of(name):
    _, arrays = CASES[name]
    return jl.data.ArrayLoader(arrays, 32, shuffle=True, repeat=True, drop_remainder=True)


def first_state(name):
    return step_of(name).initialize_model(next(iter(loader_of(name))))


def fit(name, loop_steps, state=None, **options):
    outer_loop = jl.OuterLoop(jl.TrainLoop(step_of(name), **options))
    return outer_loop(state or first_state(name), loader_of(name), STEPS, loop_steps)[0]


def assert_same_weights(state, other):
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.opt_state), (other.params, other.opt_state))


@pytest.mark.parametrize("name", CASES)
def test_results_do_not_depend_on_how_steps_are_cut(name):
    one_by_one = fit(name, STEPS, steps_per_call=1)
    assert_same_weights(fit(name, STEPS), one_by_one)
    assert_same_weights(fit(name, 7), one_by_one)
    assert_same_weights(fit(name, 20, steps_per_call=8), one_by_one)


@pytest.mark.parametrize("donate", ["auto", False, True])
def test_donating_changes_no_result(donate):
    state = first_state("mlp")
    assert_same_weights(fit("mlp", 10, state, donate=donate), fit("mlp", 10))
    if donate is not True:
        assert_same_weights(state, first_state("mlp"))


def test_a_big_state_is_updated_in_place():
    def add_one(state, batch):
        return state + 1, {"loss": state[0]}

    def bytes_in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    seen = []
    before = bytes_in_use()
    loop = jl.TrainLoop(jl.FunctionStep(add_one), end_actions=[lambda *_: seen.append(bytes_in_use())], donate=True)
    state, _ = jl.OuterLoop(loop)(jnp.zeros(2**28), [np.ones(1)] * 20, 20, 5)
    assert state[-1] == 20
    assert max(seen) - before < 1.1 * state.nbytes


def test_a_deterministic_run_resumes_bit_equal_in_a_new_process():
    printed = parts.python("benchmarks/accelerator.py", "--parts=resume", defaults=True).stdout
    (row,) = [row for row in printed.splitlines() if "deterministic=True" in row]
    assert row.split()[-2:] == ["yes", "yes"]


def test_metrics_are_exact():
    def with_logits(model, batch, ctx):
        logits = model(batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        return losses, {
            "accuracy": jl.metrics.Mean(logits.argmax(-1) == batch["y"]),
            "logits": jl.metrics.Collect(logits),
        }

    arrays = examples((64,), rows=32 * 50 + 5)
    loader = jl.data.ArrayLoader(arrays, 32)
    step = jl.Step(KEY, nn.Dense(10), loss_fn=with_logits)
    _, outputs = jl.EvalLoop(step)(step.initialize_model(next(iter(loader))), loader)
    logits = outputs.concatenate("logits").astype(np.float64)
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, arrays["y"][:, None], -1)[:, 0]
    assert outputs.summary()["loss"] == pytest.approx(losses.mean(), rel=1e-6)
    assert outputs.summary()["accuracy"] == pytest.approx(np.mean(logits.argmax(-1) == arrays["y"]), rel=1e-6)


def test_a_nan_is_traced_to_its_step_and_operation():
    def log_loss(weight, x, ctx):
        return jnp.log(weight * x)

    batches = [np.ones(4, np.float32)] * 60
    batches[41] = -batches[41]
    step = jl.Step(KEY, 1.0, optax.sgd(1e-3), train=True, loss_fn=log_loss)
    with pytest.raises(jl.errors.NonFiniteError, match="`log`") as caught:
        jl.OuterLoop(jl.TrainLoop(step))(step.initialize_model(batches[0]), batches, 60, 30)
    assert (caught.value.step, caught.value.cause) == (42, "forward")


def attention_loss(weight, x, ctx=None, implementation="cudnn"):
    heads = (x @ weight).astype(jnp.bfloat16).reshape(*x.shape[:2], 3, 4, 64)
    attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True, implementation=implementation)
    return (attended.astype(jnp.float32) ** 2).mean()


@pytest.fixture
def attention():
    """A weight and a batch for `attention_loss`."""
    if float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("cuDNN's attention needs an Ampere GPU or a later one.")
    rng = np.random.default_rng(0)
    return rng.normal(size=(256, 768)).astype(np.float32) / 16, rng.normal(size=(8, 512, 256)).astype(np.float32)


def test_cudnn_attention_counts_like_the_plain_one(attention):
    projection = 8 * 512 * 256 * 768
    scores_and_values = 2 * 8 * 512 * 512 * 256
    for implementation in ("xla", "cudnn"):
        loss = functools.partial(attention_loss, implementation=implementation)
        assert stats.mac(loss)(*attention) == projection + scores_and_values
        assert stats.mac(jax.grad(loss))(*attention) == 2 * projection + 3 * scores_and_values


@pytest.mark.parametrize("wrap", [lambda model: model, jl.models.MixedPrecision], ids=["plain", "mixed"])
def test_a_run_with_cudnn_attention_logs_its_mfu(tmp_path, attention, wrap):
    weight, x = attention
    step = jl.Step(KEY, wrap(weight), optax.sgd(0.1), train=True, loss_fn=attention_loss)
    log = jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), stats=True)
    jl.OuterLoop(jl.TrainLoop(step, end_actions=[log]))(step.initialize_model(x), [x] * 60, 60, 20)
    first, *_, last = [row for row in parts.read_log(tmp_path) if "train/loss" in row]
    assert last["train/loss"] < first["train/loss"]
    if _peaks.flops_of(jax.devices()[0].device_kind):
        assert 0 < last["train/mfu"] < 1


def test_system_stats_find_the_gpu(tmp_path):
    pytest.importorskip("pynvml")
    writer = jl.writers.JsonlWriter(tmp_path)
    fit("mlp", 20, end_actions=[jl.SystemStatsAction(writer)])
    log = jl.report.read_metrics(tmp_path)
    utilizations = [series.values for name, series in log.items() if name.endswith("utilization_percent")]
    assert len(utilizations) == jax.local_device_count()
    assert all(0 <= value <= 100 for value in np.ravel(utilizations))
    assert log["system/device0/memory_bytes"].values.min() > 0
