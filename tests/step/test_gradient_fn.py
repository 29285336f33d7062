"""A gradient of the user's own, one for each example, and an average that follows a schedule."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
PARAMS = {"w": np.full((4, 2), 0.5, np.float32), "b": np.zeros(2, np.float32)}
BATCHES = [parts.arrays(8, seed) for seed in range(3)]


def loss_fn(model, batch, ctx=None):
    return ((batch["x"] @ model["w"] + model["b"])[:, 0] - batch["y"]) ** 2


def clipped(objective, params, batch):
    grads, aux = jax.grad(objective, has_aux=True)(params, batch)
    return jax.tree.map(lambda grad: grad.clip(-4, 4), grads), aux


def by_hand(optimizer, gradient_of, batches=BATCHES, decay=lambda updates: 0.5):
    """Returns the weights and their average."""
    params = average = PARAMS
    opt_state = optimizer.init(params)
    for count, batch in enumerate(batches):
        updates, opt_state = optimizer.update(gradient_of(params, batch), opt_state, params)
        params = optax.apply_updates(params, updates)
        average = optax.incremental_update(params, average, 1 - decay(count))
    return params, average


def gradient(params, batch):
    return jax.grad(lambda params: loss_fn(params, batch).mean())(params)


def trained(optimizer, batches=BATCHES, model=PARAMS, **options):
    step = jl.Step(KEY, model, optimizer, train=True, **{"loss_fn": loss_fn, "ema_decay": 0.5, **options})
    state, outputs = jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)
    return (state.params, state.extras["ema"]), outputs


@pytest.mark.parametrize("kind", ["plain", "sharded", "float16"])
def test_it_replaces_the_gradient_and_keeps_the_rest(kind):
    bad = {**BATCHES[0], "x": BATCHES[0]["x"] * np.nan}
    model = jl.models.MixedPrecision(PARAMS, "float16") if kind == "float16" else PARAMS
    small = [{**batch, "x": batch["x"] / 4} for batch in BATCHES]

    def gentle(objective, params, batch):
        grads, aux = clipped(objective, params, batch)
        return jax.tree.map(lambda grad: grad.clip(-0.05, 0.05), grads), aux

    partitioner = jl.DataParallelPartitioner() if kind == "sharded" else None
    options = {"gradient_fn": gentle, "skip_nonfinite": True, "log_norms": True, "partitioner": partitioner}
    found, outputs = trained(optax.sgd(0.1), [bad, *small], model, **options)
    expected = by_hand(optax.chain(optax.clip(0.05), optax.sgd(0.1)), gradient, small)
    parts.assert_close(found, expected, 1e-3 if kind == "float16" else 1e-6)
    assert outputs.summary()["skipped"] == 1
    assert outputs["grad_norm"][1] == pytest.approx(
        float(optax.tree.norm(jax.tree.map(lambda g: g.clip(-0.05, 0.05), gradient(PARAMS, small[0])))), rel=1e-2
    )


def test_with_microbatches_it_is_called_for_each():
    def of_halves(params, batch):
        halves = [jax.tree.map(lambda leaf, rows=rows: leaf[rows], batch) for rows in (slice(4), slice(4, 8))]
        return jax.tree.map(
            lambda *grads: sum(grad.clip(-4, 4) for grad in grads) / 2, *[gradient(params, half) for half in halves]
        )

    parts.assert_close(
        trained(optax.sgd(0.1), gradient_fn=clipped, microbatches=2)[0], by_hand(optax.sgd(0.1), of_halves)
    )


@pytest.mark.parametrize(
    ("gradient_fn", "message"),
    [
        (lambda objective, *given: jax.grad(objective, has_aux=True)(*given)[0], r"\(grads, aux\)"),
        (lambda objective, *given: (jax.grad(objective, has_aux=True)(*given)[0], None), "the `aux`"),
        (lambda objective, *given: ({"w": 0.0}, objective(*given)[1]), "like the parameters"),
        ("adam", "must be a function"),
    ],
)
def test_mistakes(gradient_fn, message):
    with pytest.raises(TypeError, match=message):
        trained(optax.sgd(0.1), gradient_fn=gradient_fn)


def each_gradient(params, batch):
    if not len(batch["x"]):
        return jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape)), params)
    return jax.vmap(lambda row: gradient(params, jax.tree.map(lambda leaf: leaf[None], row)))(batch)


def dpsgd():
    return optax.contrib.dpsgd(0.1, 2.0, 0.5, jax.random.key(1), momentum=0.9)


@pytest.mark.parametrize("options", [{}, {"microbatches": 3}, {"partitioner": "data", "microbatches": 2}])
def test_dpsgd_equals_the_hand_loop_also_with_an_empty_batch(options):
    if "partitioner" in options:
        options = {**options, "partitioner": jl.DataParallelPartitioner()}
    batches = [*BATCHES[:2], jax.tree.map(lambda leaf: leaf[:0], BATCHES[0]), BATCHES[2]]
    found, outputs = trained(dpsgd(), batches, **options)
    parts.assert_close(found, by_hand(dpsgd(), each_gradient, batches))
    assert (outputs.num_examples, np.isfinite(outputs.summary()["loss"])) == (24, True)


def test_a_private_sweep_takes_an_empty_batch():
    batches = [BATCHES[0], jax.tree.map(lambda leaf: leaf[:0], BATCHES[0]), BATCHES[1]]
    optimizer = optax.chain(dpsgd(), optax.inject_hyperparams(optax.scale)(1.0))
    step = jl.Step(KEY, PARAMS, optimizer, train=True, loss_fn=loss_fn)
    sweep = jl.VmapStep(step, 2, hyperparams={"step_size": [0.5, 1.0]})
    state, outputs = jl.TrainLoop(sweep)(sweep.initialize_model(batches[0]), batches)
    parts.assert_close(sweep.member(state, 1).params, by_hand(dpsgd(), each_gradient, batches)[0])
    assert outputs.num_examples == 16
    assert np.isfinite(outputs.summary()["loss"]).all()


@pytest.mark.parametrize(
    ("mean", "sizes"),
    [(jl.metrics.Mean, (5, 0, 8)), (lambda losses, mask: (losses * mask).sum() / mask.sum(), (5, 1, 8))],
    ids=["Mean", "ratio"],
)
def test_padded_rows_have_no_gradient(mean, sizes):
    def masked(model, batch, ctx):
        return mean(loss_fn(model, batch), batch["mask"])

    batches = [{**batch, "mask": np.arange(8) < size} for batch, size in zip(BATCHES, sizes, strict=True)]

    def each_masked(params, batch):
        return jax.tree.map(lambda grads: (grads.T * batch["mask"]).T, each_gradient(params, batch))

    parts.assert_close(trained(dpsgd(), batches, loss_fn=masked)[0], by_hand(dpsgd(), each_masked, batches))


def test_a_loss_that_no_row_has_alone_is_not_taken_for_a_mask():
    def standardised(model, batch, ctx):
        return loss_fn(model, batch) * (batch["y"] - batch["y"].mean()) / batch["y"].std()

    with pytest.raises(jl.errors.NonFiniteError):
        trained(dpsgd(), loss_fn=standardised)


def test_a_step_is_skipped_if_only_the_gradient_of_a_row_overflows():
    model = jl.models.MixedPrecision({"w": np.ones((1, 1), np.float32)}, "float16")
    x = np.float32(
        [[4], [0], [0], [0], [0], [0], [0], [0]]
    )  # Scaled by 2**15 or 2**14, 4 overflows. Its mean does not.
    private = optax.contrib.dpsgd(1.0, 10.0, 0.0, KEY)
    (params, _), outputs = trained(private, [x] * 3, model, loss_fn=lambda model, x, ctx: x @ model["w"])
    assert (outputs.summary()["skipped"], params["w"].item()) == (2, 0.5)


def test_dpsgd_refuses_batch_norm():
    def normalised(model, batch, ctx):
        y, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(batch["x"], ctx.model_state)
        ctx.update(state)
        return y**2

    in_equinox = jl.models.L2Regularized(eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "rows", mode="batch"), 0.1)
    with pytest.raises(ValueError, match="BatchNorm mixes the examples"):
        trained(dpsgd(), model=in_equinox, loss_fn=normalised)
    with pytest.raises(ValueError, match="BatchNorm mixes the examples"):
        trained(dpsgd(), model=parts.LinenNet(), loss_fn=parts.linen_loss)


def test_private_gradients_cannot_be_accumulated():
    with pytest.raises(ValueError, match="Use `microbatches` instead"):
        trained(optax.MultiSteps(dpsgd(), 2))


def test_outputs_that_were_mapped_over_the_rows_are_refused():
    def by_row(objective, params, batch):
        grads, aux = jax.vmap(jax.grad(objective, has_aux=True), (None, 0))(
            params, jax.tree.map(lambda x: x[:, None], batch)
        )
        return jax.tree.map(lambda leaf: leaf.mean(0), grads), aux

    with pytest.raises(TypeError, match="from one more call, on the whole batch"):
        trained(optax.sgd(0.1), gradient_fn=by_row)


def test_the_average_follows_a_schedule_of_the_updates():
    decay = optax.linear_schedule(0.1, 0.9, 3)
    expected = by_hand(optax.sgd(0.1), gradient, decay=decay)
    bad = {**BATCHES[0], "x": BATCHES[0]["x"] * np.nan}
    parts.assert_close(trained(optax.sgd(0.1), [bad, *BATCHES], ema_decay=decay, skip_nonfinite=True)[0], expected)
    twice = [batch for batch in BATCHES for _ in range(2)]
    parts.assert_close(trained(optax.MultiSteps(optax.sgd(0.1), 2), twice, ema_decay=decay)[0], expected)
    for wrong, message in [
        (lambda updates: updates / 10, "from 0 to 1"),
        (lambda updates: min(0.9, updates), "traced"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            trained(optax.sgd(0.1), ema_decay=wrong)


def test_the_manuals_contrastive_loss_has_the_whole_gradient_in_less_memory():
    manual = {"jax": jax, "jnp": jnp, "optax": optax}
    exec(re.search(r"(?s)def encode.*?(?=```)", (parts.ROOT / "docs/recipes.md").read_text())[0], manual)

    def whole(model, batch, ctx):
        logits = manual["encode"](model, batch["query"]) @ manual["encode"](model, batch["answer"]).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))

    rng = np.random.default_rng(0)
    model = {"hidden": rng.normal(size=(2, 4096)).astype("f4"), "out": rng.normal(size=(4096, 4)).astype("f4") / 64}
    batch = {name: rng.normal(size=(256, 2)).astype("f4") for name in ("query", "answer")}
    results = []
    for loss in (manual["contrastive"], whole):
        step = jl.Step(KEY, model, optax.sgd(1.0), train=True, loss_fn=loss)
        state = step.initialize_model(batch)
        compiled = jax.jit(step.run).lower(state, batch).compile()
        results.append((compiled(state, batch)[0].params, compiled.memory_analysis().temp_size_in_bytes))
    (params, memory), (whole_params, whole_memory) = results
    parts.assert_close(params, whole_params, 1e-4)
    assert memory < whole_memory / 4
