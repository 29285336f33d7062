"""The options of `Step`, against references that are written out by hand."""

import re

import clu.metrics
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop.metrics import Collect, Max, Mean, Std, Sum
from tests import parts

KEY = jax.random.key(0)
WEIGHTS = {"w": np.array([0.5, -1, 2, 0], np.float32), "b": np.float32(0.1)}


def squared(model, batch, ctx=None):
    return (batch["x"] @ model["w"] + model["b"] - batch["y"]) ** 2


def fitted(batches, optimizer, model=WEIGHTS, loss_fn=squared, partitioner=None, **options):
    step = jl.Step(KEY, model, optimizer, partitioner, True, loss_fn=loss_fn, **options)
    return jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)


def by_hand(batches, optimizer):
    params, opt_state, history = WEIGHTS, optimizer.init(WEIGHTS), []
    for batch in batches:
        grads = jax.grad(lambda params, batch: squared(params, batch).mean())(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        history.append({"params": params, "grads": grads, "updates": updates})
    return history


@pytest.mark.parametrize("masked_rows", [0, 1])
def test_tokens_are_not_a_mean_of_means(masked_rows):
    x = np.array([[4, 9, 9], [0, 0, 0], *[[9, 9, 9]] * masked_rows], np.float32)
    batch = {"x": x, "mask": x != 9}
    state, outputs = fitted(
        [batch], optax.sgd(1), 0.0, lambda w, b, ctx: Mean(w * b["x"], b["mask"]), microbatches=len(x)
    )
    assert (state.params, outputs["loss"]) == (-1, [0])


def test_the_optimizer_ticks_once_for_all_microbatches():
    optimizer, batches = optax.adamw(optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.1), list(parts.loader(24))
    state, _ = fitted(batches, optimizer, microbatches=4)
    parts.assert_close(state.params, by_hand(batches, optimizer)[-1]["params"], 1e-6)
    assert [state.step, state.opt_state[0].count, state.opt_state[2].count] == [3, 3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_any_cut_gives_the_update_and_the_metrics_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    rows, count = [(7, 3), (2, 5), (40, 2), (24, 8), (13, 4)][seed]
    batch = {**parts.arrays(rows, seed), "weight": rng.random(rows) * (rng.random(rows) > 0.3), "scale": 2.0}

    def loss_fn(model, batch, ctx):
        x = squared(model, batch) * batch["scale"]
        kinds = {"std": Std(x), "max": Max(x), "rows": Collect(x), "plain": x.mean()}
        kinds["clu"] = clu.metrics.Average.from_model_output(x)
        return [x, x.mean(), Mean(x, batch["weight"]), Sum(x), Mean(x, batch["weight"])][seed], kinds

    model, sharded = jl.models.L2Regularized(WEIGHTS, 0.3), jl.DataParallelPartitioner() if seed > 1 else None
    whole, expected = fitted([batch], optax.sgd(0.01), model, loss_fn)
    cut, found = fitted([batch], optax.sgd(0.01), model, loss_fn, sharded, microbatches=count)
    evaluate = jl.Step(KEY, WEIGHTS, None, sharded, loss_fn=loss_fn, microbatches=count)
    _, evaluated = jl.EvalLoop(evaluate)(evaluate.initialize_model(batch), [batch])
    parts.assert_close(cut.params, whole.params)
    assert found.summary() == pytest.approx(expected.summary(), rel=1e-5)
    assert {**evaluated.summary(), "penalty": found.summary()["penalty"]} == pytest.approx(found.summary(), rel=1e-5)
    parts.assert_close(found.concatenate("rows"), expected.concatenate("rows"))


def test_model_state_passes_from_one_microbatch_to_the_next_with_new_keys():
    def loss_fn(w, x, ctx):
        ctx.update(ctx.model_state * 10 + x[0])
        return w * x, {"noise": Collect(jax.random.uniform(ctx.key, x.shape))}

    step = jl.Step(KEY, 0.0, optax.sgd(1), train=True, loss_fn=loss_fn, microbatches=3)
    state, outputs = step(step.initialize_model((3,), model_state=0.0), np.array([1.0, 2, 3]))
    assert state.model_state == 123
    assert len(set(outputs["noise"].values.tolist())) == 3


def test_rows_move_between_devices_once_and_not_for_each_microbatch():
    partitioner = jl.DataParallelPartitioner()
    step = jl.Step(KEY, WEIGHTS, optax.sgd(1), partitioner, True, loss_fn=squared, microbatches=4)
    with jax.set_mesh(partitioner.mesh):
        lowered = jax.jit(step.run).lower(
            step.initialize_model(parts.arrays(1)), partitioner.shard_batch(parts.arrays(64))
        )
    in_loops, _, outside = lowered.compile().as_text().partition("\nENTRY")
    assert not re.findall(r"all-reduce|all-gather|all-to-all|collective-permute", in_loops)
    assert len(re.findall(r" all-reduce\(", outside)) == 1
    assert "while(" in in_loops + outside


def test_microbatches_cut_the_temporary_memory():
    def temporaries(count):
        model = nn.Sequential([layer for _ in range(6) for layer in (nn.Dense(32), nn.tanh)])
        step = jl.Step(KEY, model, optax.sgd(1), train=True, loss_fn=lambda m, x, ctx: m(x) ** 2, microbatches=count)
        lowered = jax.jit(step.run).lower(step.initialize_model((1, 32)), np.ones((4096, 32), np.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1) > 4 * temporaries(8)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_skipped_step_moves_nothing(library):
    seen, batches = parts.Seen(), list(parts.loader(40))
    batches[2]["x"][3, 1] = np.nan
    options = {"skip_nonfinite": True, "ema_decay": 0.5, "end_actions": [seen]}
    step, _, state = parts.build(library, optimizer=optax.adamw(0.1, weight_decay=0.1), **options)
    state, outputs = jl.TrainLoop(step)(state, batches)
    parts.assert_same(seen.states[2].replace(step=0), seen.states[1].replace(step=0))
    assert (state.step, state.opt_state[0].count, outputs["skipped"]) == (5, 4, [0, 0, 1, 0, 0])
    assert outputs.summary()["skipped"] == 1
    assert outputs.summary()["loss"] == pytest.approx(np.nanmean(outputs["loss"]))


def test_a_hundred_skips_in_a_row_are_an_error():
    def train(values):
        batches = [np.array([x], np.float32) for x in values]
        return fitted(batches, optax.sgd(0), 1.0, lambda w, x, ctx: jnp.sqrt(w * x), skip_nonfinite=True)

    assert train([0] * 99 + [1] + [0] * 99)[1].summary()["skipped"] == 198  # Only the gradient is bad.
    with pytest.raises(jl.NonFiniteError, match="100 steps in a row, from step 3 on"):
        train([1, 1] + [0] * 100)


def test_the_average_of_the_weights(tmp_path):
    batches, optimizer = list(parts.loader(32)), optax.sgd(0.05)
    state, _ = fitted(batches, optimizer, ema_decay=0.9)
    mean = WEIGHTS
    for found in by_hand(batches, optimizer):
        mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, mean, found["params"])
    step = jl.Step(KEY, WEIGHTS, loss_fn=squared, use_ema=True)
    jl.checkpoint.save(tmp_path, state)
    for given in (state, step.restore_model(step.initialize_model(batches[0]), tmp_path)):
        parts.assert_close(step.bind(given), mean)
        parts.assert_close(step(given, batches[0])[1]["loss"], squared(mean, batches[0]).mean())
    plain = jl.Step(KEY, WEIGHTS, loss_fn=squared)
    parts.assert_same(plain.restore_model(plain.initialize_model(batches[0]), tmp_path).params, state.params)
    with pytest.raises(ValueError, match="train step that has `ema_decay`"):
        step.bind(fitted(batches, optimizer)[0])


def test_norms_and_the_learning_rate():
    optimizer, batches = optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.3, 0, 3)), list(parts.loader(24))
    _, outputs = fitted(batches, optimizer, log_norms=True)
    for name, kind in [("grad_norm", "grads"), ("update_norm", "updates")]:
        norms = [np.linalg.norm(np.append(*jax.tree.leaves(found[kind]))) for found in by_hand(batches, optimizer)]
        assert outputs[name] == pytest.approx(norms, rel=1e-5)
    assert outputs["learning_rate"] == pytest.approx([0.3, 0.2, 0.1])


def test_reduce_on_plateau():
    optimizer = optax.chain(optax.sgd(0), optax.contrib.reduce_on_plateau(factor=0.5, patience=2))
    state, _ = fitted([parts.arrays(8)] * 5, optimizer, microbatches=2)
    assert state.opt_state[1].scale == 0.25


def test_everything_at_once_resumes_bit_equal(tmp_path):
    def fit(directory, dies_at=None):
        def die(state, outputs):
            if state.step == dies_at:
                raise KeyboardInterrupt

        model = jl.models.MixedPrecision(jl.models.LoRA(parts.LinenNet(), 2, "kernel"), jnp.bfloat16)
        options = {"microbatches": 2, "ema_decay": 0.9, "skip_nonfinite": True, "log_norms": True}
        step = jl.Step(KEY, model, optax.adam(0.03), jl.FSDPPartitioner(), True, loss_fn=parts.linen_loss, **options)
        loop = jl.TrainLoop(step, [die], [jl.SummaryAction(jl.writers.JsonlWriter(directory))])
        run = jl.OuterLoop(loop, None, jl.CheckpointSpec(directory / "saved", interval=100))
        return run(step.initialize_model(parts.arrays(1)), parts.loader(96, 32, shuffle=True, repeat=True), 40, 10)[0]

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "cut", dies_at=20)
    assert jl.checkpoint.steps(tmp_path / "cut/saved") == [20]
    parts.assert_same(fit(tmp_path / "cut"), fit(tmp_path / "straight"))
    log = parts.read_log(tmp_path / "cut")
    assert log == parts.read_log(tmp_path / "straight")
    assert log[-1]["train/loss"] < 0.8 * log[0]["train/loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 0}, "1 or more"),
        ({"ema_decay": 1}, "less than 1"),
        ({"use_ema": True}, "needs `ema_decay`"),
        ({"train": False, "log_norms": True}, "for a step with `train=True`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jl.Step(KEY, WEIGHTS, optax.sgd(1), **{"train": True, **options})


def test_an_override_may_not_ignore_an_option():
    class Ignores(jl.Step):
        def run(self, state, batch):
            return state, None

    class Extends(jl.Step):
        def run(self, state, batch):
            return super().run(state, batch)

    step = Ignores(KEY, WEIGHTS, optax.sgd(1), train=True, loss_fn=squared, microbatches=2)
    state = step.initialize_model(parts.arrays(1))
    with pytest.raises(ValueError, match="would ignore `microbatches`"):
        step(state, parts.arrays(2))
    with pytest.raises(ValueError, match="would ignore `microbatches`"):
        jl.TrainLoop(step)(state, [parts.arrays(2)])
    step = Extends(KEY, WEIGHTS, optax.sgd(1), train=True, loss_fn=squared, log_norms=True)
    assert "grad_norm" in step(step.initialize_model(parts.arrays(1)), parts.arrays(2))[1]


def test_an_override_that_passes_outputs_on_keeps_them_exact():
    class Extends(jl.Step):
        def run(self, state, batch):
            state, outputs = super().run(state, batch)
            return state, {**outputs, "twice": 2 * outputs["loss"]}

    step = Extends(KEY, 1.0, optax.sgd(0), train=True, loss_fn=lambda w, x, ctx: w * x, skip_nonfinite=True)
    batches = [np.ones((1, 3)), np.full((1, 1), np.nan), np.full((1, 1), 5.0)]
    assert jl.TrainLoop(step)(step.initialize_model((1, 1)), batches)[1].summary() == {
        "loss": 2,
        "skipped": 1,
        "twice": 6,
    }
