"""Microbatches give the loss, the gradient and the metrics of the whole batch, or are refused."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import jaxloop as jl
from jaxloop.metrics import Collect, Mean, Sum
from jaxloop.models import LoRA, MixedPrecision
from tests import parts

KEY = jax.random.key(0)
# The batch has as many rows as a sequence has tokens, a token has features, and the vocabulary has words.
N = 8
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=(N, N)).astype(np.float32) / 3 for name in ("embed", "query", "key", "out")}
WEIGHTS["experts"] = RNG.normal(size=(4, N, N)).astype(np.float32) / 3


def batch_of(rows):
    rng = np.random.default_rng(rows)
    lengths = np.array([0, 0, 1, 8, 3, 7, 2, 5])[np.arange(rows) % 8]
    return {
        "x": rng.normal(size=(rows, N)).astype(np.float32),
        "y": rng.normal(size=rows).astype(np.float32),
        "label": rng.integers(N, size=rows, dtype=np.int32),
        "tokens": rng.integers(N, size=(rows, N), dtype=np.int32),
        "mask": (np.arange(N) < lengths[:, None]).astype(np.float32),
    }


def features(w, x):
    return jnp.tanh(x @ w["embed"]) @ w["out"]


def errors(w, batch):
    return (features(w, batch["x"])[:, 0] - batch["y"]) ** 2


def logits_of(w, tokens):
    x = jnp.asarray(w["embed"])[tokens]
    heads = [(x @ w[name])[:, :, None] for name in ("query", "key")]
    return (x + jax.nn.dot_product_attention(*heads, x[:, :, None], is_causal=True)[:, :, 0]) @ w["out"]


def token_losses(w, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits_of(w, batch["tokens"]), batch["tokens"][:, ::-1])


def classification(w, batch):
    logits = features(w, batch["x"])
    loss = -jax.nn.log_softmax(logits)[jnp.arange(len(logits)), batch["label"]].mean()
    hits = logits.argmax(-1) == batch["label"]
    return loss, {
        "accuracy": hits.mean(),
        "hits": hits.sum(),
        "rate": 1e-3,
        "top": abs(logits).max(),
        "rows": len(hits),
    }


def language_model(w, batch):
    logits, mask = logits_of(w, batch["tokens"]), batch["mask"]
    entropy = (token_losses(w, batch) * mask).sum() / mask.sum()
    z_loss = (jax.nn.logsumexp(logits, -1) ** 2).mean()
    accuracy = ((logits.argmax(-1) == batch["tokens"]) * mask).sum() / mask.sum()
    loss = entropy + 1e-2 * z_loss + 1e-2 * optax.tree.norm(w, squared=True)
    return loss, {"perplexity": jnp.exp(entropy), "accuracy": accuracy, "tokens": mask.sum(), "any": mask.any()}


def autoencoder(w, batch):
    mean, log_variance = jnp.split(batch["x"] @ w["embed"], 2, -1)
    z = mean + jnp.exp(log_variance / 2) * batch["mask"][:, :4]
    error = ((z @ w["out"][:4] - batch["x"]) ** 2).sum() / len(z)
    divergence = -0.5 * jnp.sum(1 + log_variance - mean**2 - jnp.exp(log_variance))
    return error + 0.1 * divergence, {"divergence": divergence}


def critic(w, batch):
    real, fake = jnp.split(features(w, jnp.concatenate([batch["x"], batch["mask"] @ w["key"]]))[:, 0], 2)
    slopes = jax.grad(lambda x: features(w, x)[:, 0].sum())(batch["x"])
    penalty = ((jnp.linalg.norm(slopes, axis=1) - 1) ** 2).mean()
    return jax.nn.softplus(-real).mean() + jax.nn.softplus(fake).mean() + penalty, {"gap": real.mean() - fake.mean()}


def ppo(w, batch):
    log_policy = jax.nn.log_softmax(features(w, batch["x"]))
    ratio = jnp.exp(jnp.take_along_axis(log_policy, batch["label"][:, None], 1)[:, 0] + 2)
    advantage = (batch["y"] - batch["y"].mean()) / (batch["y"].std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
    entropy = -(jnp.exp(log_policy) * log_policy).sum(-1).mean()
    return -gain + 0.5 * errors(w, batch).mean() - 0.01 * entropy, {"clipped": (abs(ratio - 1) > 0.2).mean()}


def dpo(w, batch):
    rows = len(batch["y"])
    both = {"tokens": jnp.concatenate([batch["tokens"], (batch["tokens"] + 1) % N])}
    odds = (token_losses(WEIGHTS, both) / 2 - token_losses(w, both)).sum(-1)
    return -jax.nn.log_sigmoid(0.1 * (odds[:rows] - odds[rows:])).mean()


def experts(w, batch):
    x = jnp.asarray(w["embed"])[batch["tokens"]].reshape(-1, N)
    gates = jax.nn.softmax(x @ w["key"][:, :4])
    choice = gates.argmax(-1)
    order = jnp.argsort(choice)
    y = jax.lax.ragged_dot(x[order], w["experts"], jnp.bincount(choice, length=4))[jnp.argsort(order)]
    load = jax.nn.one_hot(choice, 4).mean(0)
    balance = 4 * (load * gates.mean(0)).sum()
    return ((y * gates.max(-1, keepdims=True) - x) ** 2).mean() + balance, {"load": load, "most": load.max()}


def dice(w, batch):
    found = jax.nn.sigmoid(features(w, batch["x"]))
    return 1 - 2 * (found * batch["mask"]).sum() / (found.sum() + batch["mask"].sum())


def in_chunks(w, batch):
    def add(total, columns):
        return total + jnp.sum(jnp.square(batch["x"] @ columns[0]) * columns[1]), None

    return jax.lax.scan(jax.checkpoint(add), 0.0, (w["out"].T, batch["mask"].T))[0] / batch["mask"].sum()


def row_by_row(w, batch):
    total, _ = jax.lax.scan(lambda total, x: (total + features(w, x)[0] ** 2, None), 0.0, batch["x"])
    return total + jax.lax.map(lambda x: features(w, x)[1], batch["x"]).mean()


def layers(w, batch):
    def layer(carry, kernel):
        x = jnp.tanh(carry[0] @ kernel)
        return (x, carry[1] + (x**2).mean()), abs(x).sum()

    (x, auxiliary), sizes = jax.lax.scan(layer, (batch["x"], 0.0), w["experts"])
    return x.mean() + auxiliary, {"size": sizes.mean()}


def masked(reduce):
    return lambda w, batch: reduce(features(w, batch["x"]) ** 2, batch["mask"])


LOSSES = {
    "language model": language_model,
    "classification": classification,
    "squares": lambda w, batch: errors(w, batch).mean(),
    "sum": lambda w, batch: errors(w, batch).sum(),
    "root": lambda w, batch: jnp.sqrt(errors(w, batch).mean()),
    "worst": lambda w, batch: errors(w, batch).max(),
    "autoencoder": autoencoder,
    "critic": critic,
    "ppo": ppo,
    "dpo": dpo,
    "experts": experts,
    "dice": dice,
    "in chunks": in_chunks,
    "row by row": row_by_row,
    "layers": layers,
    "maximum": masked(lambda x, mask: (x * mask).sum() / jnp.maximum(mask.sum(), 1)),
    "epsilon": masked(lambda x, mask: (x * mask).sum() / (mask.sum() + 1e-8)),
    "where": masked(lambda x, mask: jnp.mean(x, where=mask > 0)),
    "average": masked(lambda x, mask: jnp.average(x, weights=mask)),
    "guarded": masked(lambda x, mask: jnp.where(mask.sum() > 0, jnp.vdot(x, mask) / mask.sum(), 0)),
    "two means": masked(lambda x, mask: (x * mask).mean() / mask.mean()),
    "weights first": masked(lambda x, mask: (x * (mask / mask.sum())).sum()),
    "size first": masked(lambda x, mask: (x / len(x)).sum()),
    "learnt weights": masked(lambda x, mask: (x * jnp.exp(-x)).sum() / jnp.exp(-x).sum()),
    "by class": lambda w, batch: (jax.ops.segment_sum(errors(w, batch), batch["label"], N) ** 2).mean(),
    "uncertainty": lambda w, batch: jnp.exp(w["key"][0, 0]) * (errors(w, batch) @ batch["y"]) / batch["mask"].sum(),
    "recomputed": jax.checkpoint(lambda w, batch: errors(w, batch).mean() + 0.1 * (w["out"] ** 2).sum()),
    "recomputed ratio": jax.checkpoint(masked(lambda x, mask: (x * mask).sum() / mask.sum())),
    "balanced": lambda w, batch: (errors(w, batch) / jnp.bincount(batch["label"], length=N)[batch["label"]]).sum(),
    "added to each row": lambda w, batch: (2 * (errors(w, batch) + 0.1 * features(w, batch["x"]).mean())).sum(),
    "branches": lambda w, batch: jax.lax.cond(w["key"][0, 0] > 0, jnp.sum, lambda x: 2 * x.sum(), errors(w, batch)),
}


def step_of(loss, model=WEIGHTS, partitioner=None, **options):
    return jl.Step(KEY, model, optax.sgd(1), partitioner, True, loss_fn=lambda w, batch, ctx: loss(w, batch), **options)


def once(step, batch):
    return step(step.initialize_model(batch), batch)


@functools.cache
def by_hand(name, rows):
    def with_metrics(w):
        result = LOSSES[name](w, jax.tree.map(jnp.asarray, batch_of(rows)))
        return result if isinstance(result, tuple) else (result, {})

    (loss, others), grads = jax.jit(jax.value_and_grad(with_metrics, has_aux=True))(WEIGHTS)
    return jax.tree.map(jnp.subtract, WEIGHTS, grads), {"loss": loss, **jax.tree.map(jnp.mean, others)}


def assert_outputs(found, expected, tolerance=1e-4):
    assert jax.tree.map(float, dict(found)) == pytest.approx(jax.tree.map(float, expected), rel=tolerance, abs=1e-6)


@pytest.mark.parametrize("count", [3, N], ids=["uneven", "single rows"])
@pytest.mark.parametrize("name", LOSSES)
def test_common_losses_are_those_of_the_whole_batch(name, count):
    state, outputs = once(step_of(LOSSES[name], microbatches=count), batch_of(N))
    weights, expected = by_hand(name, N)
    parts.assert_close(state.params, weights, 1e-4)
    assert_outputs(outputs, expected)


@pytest.mark.parametrize(
    ("loss_fn", "expected"),
    [
        (lambda w, x, ctx: ((w - x) ** 2).sum(), 0.56),
        (lambda w, x, ctx: ((w - x) ** 2).mean(), 0.07),
        (lambda w, x, ctx: ((w - x) ** 2 * (x > 4)).sum() / (x > 4).sum(), 0.12),
        (lambda w, x, ctx: Mean((w - x) ** 2, x > 4), 0.12),
        (lambda w, x, ctx: Sum((w - x) ** 2), 0.56),
        (lambda w, x, ctx: Mean(-x, 1 + w * x), 0.01 * np.arange(8).var()),
        (lambda w, x, ctx: jnp.sqrt(((w - x) ** 2).mean()), 0.01 * 3.5 / 17.5**0.5),
        (
            lambda w, x, ctx: Mean(jnp.sqrt(((w - x) ** 2).mean())),
            0.01 * np.mean([m / np.hypot(m, 0.5) for m in np.arange(0.5, 8, 2)]),
        ),
    ],
)
def test_one_weight(loss_fn, expected):
    step = jl.Step(KEY, 0.0, optax.sgd(0.01), train=True, loss_fn=loss_fn, microbatches=4)
    assert once(step, np.arange(8.0))[0].params == pytest.approx(expected, rel=1e-5)


# What is refused.


def info_nce(w, batch):
    scores = features(w, batch["x"]) @ features(w, batch["mask"]).T
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))


def discounted(w, batch):
    return jax.lax.scan(lambda later, now: (0.9 * later + now,) * 2, 0.0, errors(w, batch))[1]


REFUSED = {
    "info nce": (lambda w, batch: info_nce(w, batch).mean(), "rows by rows"),
    "info nce by row": (info_nce, "rows by rows"),
    "info nce as a metric": (lambda w, batch: Mean(info_nce(w, batch)), "rows by rows"),
    "variance": (lambda w, batch: errors(w, batch).var(), "statistic of all rows"),
    "masked offset": (lambda w, b: Mean(errors(w, b) + errors(w, b).mean(), b["mask"][:, 0]), "statistic of all"),
    "softmax": (lambda w, batch: jax.nn.log_softmax(errors(w, batch)) * batch["y"], "statistic of all rows"),
    "median": (lambda w, batch: jnp.median(errors(w, batch)), "order of the rows"),
    "hardest": (lambda w, batch: jax.lax.top_k(errors(w, batch), 2)[0].mean(), "other means"),
    "halves": (lambda w, batch: jnp.subtract(*jnp.split(errors(w, batch), 2)), "by their place"),
    "neighbours": (lambda w, batch: jnp.diff(errors(w, batch)) ** 2, "by their place"),
    "negatives": (lambda w, batch: features(w, w["key"][jnp.roll(batch["label"], 1)]), "by their place"),
    "padding": (lambda w, batch: errors(w, batch) * (jnp.arange(len(batch["y"])) < 5), "order of the rows"),
    "discounted": (discounted, "from row to row"),
    "python": (lambda w, batch: sum(errors(w, batch)), "Python loops"),
    "groups": (lambda w, batch: errors(w, batch).reshape(-1, 8).var(1), "does not work for 4"),
    "metric": (lambda w, batch: (errors(w, batch), {"spread": errors(w, batch).std()}), "metric 'spread'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_parts_cannot_give_is_refused(name):
    loss, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        once(step_of(loss, microbatches=4), batch_of(16))


def test_a_refusal_names_the_line_and_its_fix_works():
    batch = batch_of(16)
    with pytest.raises(ValueError, match=r"test_microbatches.py:\d+.*info_nce.*wrap that scalar in `metrics.Mean`"):
        once(step_of(info_nce, microbatches=2), batch)
    _, outputs = once(step_of(lambda w, batch: Mean(info_nce(w, batch).mean()), microbatches=2), batch)
    halves = [info_nce(WEIGHTS, jax.tree.map(lambda x, at=at: x[at : at + 8], batch)) for at in (0, 8)]
    assert float(outputs["loss"]) == pytest.approx(np.mean(halves))


def test_one_row_is_too_few_for_pairs():
    with pytest.raises(ValueError, match="does not work for 1"):
        once(step_of(lambda w, b: (errors(w, b)[::2] - errors(w, b)[1::2]).sum(), microbatches=N), batch_of(N))


@pytest.mark.parametrize(("rows", "count"), [(8, 4), (2, 4), (8, 8)])
def test_a_carry_for_each_row_is_refused(rows, count):
    def loss_fn(w, x, ctx):
        ctx.update(jnp.tanh(ctx.model_state + w * x))
        return ctx.model_state**2

    step = jl.Step(KEY, 1.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=count)
    with pytest.raises(ValueError, match="cannot hold a carry for each row"):
        step(step.initialize_model((8, 3), model_state=np.zeros((rows, 3))), np.ones((8, 3)))


# What is defined on a batch sees its microbatch.


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4)(nn.BatchNorm(False)(x))
        x = nn.Dense(4)((x - x.mean(0)) / x.std(0))
        return nn.BatchNorm(False, use_bias=False)(x)


def test_batch_norm_sees_its_microbatch():
    def loss(model, batch):
        return ((model(batch["x"])[:, 0] - batch["y"]) ** 2 * batch["mask"][:, 1]).sum()

    batch = batch_of(16)
    step = step_of(lambda model, batch: loss(model, batch) / batch["mask"][:, 1].sum(), Normed(), microbatches=2)
    first = step.initialize_model(batch)

    def halves(params):
        total, stats = 0, {"batch_stats": first.batch_stats}
        for half in (jax.tree.map(lambda x, at=at: x[at : at + 8], batch) for at in (0, 8)):
            value, stats = nn.apply(loss, Normed(), mutable="batch_stats")({"params": params, **stats}, half)
            total += value
        return total / batch["mask"][:, 1].sum(), stats["batch_stats"]

    grads, stats = jax.jit(jax.grad(halves, has_aux=True))(first.params)
    state, _ = step(first, batch)
    parts.assert_close(
        (state.params, state.batch_stats), (jax.tree.map(jnp.subtract, first.params, grads), stats), 1e-4
    )


def test_a_running_statistic_of_the_inputs_is_that_of_each_microbatch():
    def loss_fn(w, x, ctx):
        ctx.update(ctx.model_state + x.var())
        return w * x / ctx.model_state

    step = jl.Step(KEY, 1.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=2)
    state, outputs = step(step.initialize_model((8,), model_state=0.0), np.arange(8.0))
    assert [state.model_state, outputs["loss"]] == pytest.approx([2.5, (1.5 / 1.25 + 5.5 / 2.5) / 2])


def test_a_count_that_the_model_keeps_is_no_such_statistic():
    def loss_fn(w, x, ctx):
        count = (x > 4).sum()
        ctx.update(ctx.model_state + count)
        return (w * x * (x > 4) / jnp.maximum(count, 1)).sum()

    step = jl.Step(KEY, 1.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=4)
    state, outputs = step(step.initialize_model((8,), model_state=0), np.arange(8.0))
    assert [state.model_state, outputs["loss"]] == pytest.approx([3, 6])


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_each_librarys_batch_norm_and_dropout_train(library):
    step, _, state = parts.build(library, microbatches=3)
    _, outputs = jl.TrainLoop(step)(state, [parts.arrays(24)] * 30)
    assert outputs["loss"][-1] < 0.8 * outputs["loss"][0]


def test_each_microbatch_draws_for_itself():
    def loss_fn(w, x, ctx):
        keep, mix = jax.random.bernoulli(ctx.key, 0.6, x.shape), jax.random.uniform(ctx.rngs["dropout"])
        loss = (w * x * keep).sum() / keep.sum() + mix * (w * x).mean()
        return loss, {"keep": Collect(keep), "mix": Collect(jnp.full(len(x), mix))}

    x = np.arange(16.0)
    state, outputs = once(jl.Step(KEY, 1.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=4), x)
    keep, mix = (np.asarray(outputs[name].values) for name in ("keep", "mix"))
    assert len(set(mix)) == 4
    assert [1 - state.params, outputs["loss"]] == pytest.approx([x[keep].mean() + (mix * x).mean()] * 2)


def test_an_added_loss_is_exact_if_it_adds_up_and_else_that_of_each_microbatch():
    def loss_fn(w, x, ctx):
        ctx.add_loss("sum", (w * x).sum())
        ctx.add_loss("masked", (w * x).mean(where=x > 4))
        ctx.add_loss("product", (w * x).mean() ** 2)
        ctx.add_loss("variance", (w * x).var())
        return 0 * w

    state, outputs = once(jl.Step(KEY, 1.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=2), np.arange(8.0))
    assert_outputs(outputs, {"loss": 0, "sum": 28, "masked": 6, "product": 16.25, "variance": 1.25})
    assert state.params == pytest.approx(1 - 28 - 6 - 2 * 16.25 - 2 * 1.25)


def test_python_may_loop_over_rows_if_the_loss_is_an_array():
    state, _ = once(step_of(lambda w, batch: jnp.stack(list(errors(w, batch))), microbatches=3), batch_of(N))
    parts.assert_close(state.params, by_hand("squares", N)[0])


# Costs.


@pytest.mark.parametrize(("name", "passes"), [("squares", 1), ("maximum", 1), ("language model", 1), ("root", 2)])
def test_only_a_loss_that_is_not_linear_needs_a_second_pass(name, passes):
    step = step_of(LOSSES[name], microbatches=4)
    jaxpr = jax.make_jaxpr(step.run)(step.initialize_model(batch_of(16)), batch_of(16))
    assert [equation.primitive.name for equation in jaxpr.eqns].count("scan") == passes
    assert not any(equation.primitive.name == "dot_general" for equation in jaxpr.eqns)


def test_a_callback_runs_once_for_each_microbatch():
    seen = []

    def loss(w, batch):
        jax.debug.callback(seen.append, batch["y"])
        return LOSSES["root"](w, batch)

    once(step_of(loss, microbatches=4), batch_of(N))
    jax.effects_barrier()
    assert np.concatenate(seen).tolist() == batch_of(N)["y"].tolist()


@pytest.mark.parametrize(("count", "traces"), [(4, 2), (3, 3)])
def test_the_loss_is_traced_once_for_each_size(count, traces):
    sizes = []

    def loss(w, batch):
        sizes.append(len(batch["y"]))
        return LOSSES["root"](w, batch)

    step = step_of(loss, microbatches=count)
    jax.eval_shape(step.run, step.initialize_model(batch_of(16)), batch_of(16))
    assert len(sizes) == traces


# With other features.


@pytest.mark.parametrize("devices", [1, 4, 8])
def test_a_microbatchs_rows_do_not_depend_on_the_devices(devices):
    partitioner = jl.DataParallelPartitioner(jax.sharding.Mesh(jax.devices()[:devices], ("data",)))
    step = step_of(lambda w, x: (w * x).reshape(-1, 4).var(1).mean(), 1.0, partitioner, microbatches=4)
    assert once(step, np.arange(32.0))[1]["loss"] == 1.25
    step = step_of(lambda w, x: Mean((w * x).var()), 1.0, partitioner, microbatches=4)
    assert float(once(step, np.arange(32.0))[1]["loss"]) == 5.25


@pytest.mark.parametrize("partitioner", [jl.DataParallelPartitioner, jl.FSDPPartitioner])
@pytest.mark.parametrize(("rows", "count"), [(32, 2), (16, 3)])
def test_on_several_devices(partitioner, rows, count):
    state, outputs = once(step_of(language_model, WEIGHTS, partitioner(), microbatches=count), batch_of(rows))
    parts.assert_close(state.params, by_hand("language model", rows)[0], 1e-4)
    assert_outputs(outputs, by_hand("language model", rows)[1])


def test_a_mean_within_shard_map():
    def loss(w, batch):
        mean = jax.shard_map(
            lambda w, batch: jax.lax.pmean(errors(w, batch).mean(), "data"), in_specs=(P(), P("data")), out_specs=P()
        )
        return mean(w, batch)

    state, _ = once(step_of(loss, WEIGHTS, jl.DataParallelPartitioner(), microbatches=2), batch_of(32))
    parts.assert_close(state.params, by_hand("squares", 32)[0])


WRAPPERS = {
    "bfloat16": (MixedPrecision, 2e-2),
    "float16": (lambda w: MixedPrecision(w, "float16"), 2e-2),
    "lora": (lambda w: LoRA(w, 6, "query|out"), 1e-4),
    "both": (lambda w: LoRA(MixedPrecision(w), 2, "query|out", also_train="embed"), 2e-2),
}


@pytest.mark.parametrize("count", [3, N])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_under_wrappers(wrapper, count):
    wrap, tolerance = WRAPPERS[wrapper]
    whole, cut = (once(step_of(language_model, wrap(WEIGHTS), microbatches=n), batch_of(N)) for n in (1, count))
    parts.assert_close(cut[0].params, whole[0].params, tolerance)
    assert_outputs(cut[1], dict(whole[1]), tolerance)
    assert not cut[1].get("skipped")


def test_in_loops_with_a_bad_batch_and_short_ones():
    batches = [batch_of(rows) for rows in (N, N, 3, 1)]
    batches[1]["x"][5] = np.nan
    results = []
    for count in (1, 4):
        step = step_of(classification, microbatches=count, skip_nonfinite=True)
        state, outputs = jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)
        evaluate = jl.Step(KEY, WEIGHTS, loss_fn=lambda w, batch, ctx: language_model(w, batch), microbatches=count)
        results.append((state.params, outputs.summary(), jl.EvalLoop(evaluate)(state, batches[1:3])[1].summary()))
    parts.assert_close(results[1], results[0], 1e-4)
    assert results[1][1]["skipped"] == 1


def test_in_a_sweep_and_beside_another_model():
    def swept(count):
        optimizer = optax.inject_hyperparams(optax.sgd)(1.0)
        step = jl.Step(KEY, WEIGHTS, optimizer, train=True, loss_fn=lambda w, b, _: dice(w, b), microbatches=count)
        return jl.VmapStep(step, 2, hyperparams={"learning_rate": [0.1, 1.0]})

    def paired(count):
        def loss_fn(w, batch, ctx):
            gaps = (features(w, batch["x"]) - features(ctx.models["teacher"], batch["x"])) ** 2
            return (gaps * batch["mask"]).sum() / batch["mask"].sum()

        student = jl.Step(KEY, WEIGHTS, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=count)
        return jl.MultiStep({"teacher": step_of(ppo, microbatches=count), "student": student})

    for make in (swept, paired):
        parts.assert_close(once(make(3), batch_of(N))[0], once(make(1), batch_of(N))[0], 1e-4)


MODELS = {
    "linen": (lambda: nn.Sequential([nn.Conv(4, (3,)), nn.LayerNorm(), nn.remat(nn.MultiHeadAttention)(2)]), None),
    "nnx": (lambda: nnx.MultiHeadAttention(2, 1, 4, decode=False, rngs=nnx.Rngs(0)), None),
    "recurrent": (lambda: nn.RNN(nn.GRUCell(4)), None),
    "equinox": (lambda: eqx.nn.Conv1d(N, N, 1, key=KEY), jax.vmap),
}


@pytest.mark.parametrize("count", [2, N])
@pytest.mark.parametrize("library", MODELS)
def test_the_layers_of_each_library(library, count):
    make, over_rows = MODELS[library]

    def loss(model, batch):
        y = (over_rows(model) if over_rows else model)(batch["x"][..., None])
        return (jnp.sin(y[..., 0]) * batch["mask"]).sum() / batch["mask"].sum()

    whole, cut = (once(step_of(loss, make(), microbatches=n), batch_of(N)) for n in (1, count))
    parts.assert_close((cut[0].params, cut[1]["loss"]), (whole[0].params, whole[1]["loss"]), 1e-4)
