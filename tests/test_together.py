"""Parts from different pages of the manual, in one run."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath

import jaxloop as jl
from tests import parts
from tests.checkpoint.test_resume import at, terminate

KEY = jax.random.key(0)


def assert_same_run(state, directory, twin_state, twin_directory):
    parts.assert_same(state, twin_state)
    log, twin_log = jl.report.read_metrics(directory), jl.report.read_metrics(twin_directory)
    assert log.keys() == twin_log.keys()
    for name in log:
        np.testing.assert_array_equal(log[name].steps, twin_log[name].steps, name)
        np.testing.assert_array_equal(log[name].values, twin_log[name].values, name)


def sweep(directory, batches, *actions):
    def loss_fn(model, x, ctx):
        return (model(x)[:, 0] - jnp.sin(x).sum(1)) ** 2

    sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=0.0)
    single = jl.Step(KEY, nn.Dense(1), sgd, train=True, loss_fn=loss_fn)
    step = jl.VmapStep(single, 3, hyperparams={"learning_rate": [0.003, 0.01, 0.03]})
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=[log, jl.SpikeAction(), *actions], on_nonfinite="rollback"),
        [jl.EvalLoop(jl.VmapStep(jl.Step(KEY, nn.Dense(1), loss_fn=loss_fn), 3), end_actions=[log])],
        jl.CheckpointSpec(directory / "checkpoints", best="eval/loss"),
    )
    return outer_loop(step.initialize_model(batches[0]), batches, 250, 50, [jl.EvalSpec(batches[:2])])[0]


def test_a_sweep_with_rollback_on_a_bucket(bucket, tmp_path, said):
    batches = list(np.random.default_rng(0).normal(size=(260, 16, 4)).astype("float32"))
    spoilt = [*batches[:120], 30 * batches[0], *batches[120:210], np.nan * batches[0], *batches[210:]]
    directory = epath.Path(bucket)
    with pytest.raises(jl.Preempted):
        sweep(directory, spoilt, at(200, terminate))
    assert_same_run(sweep(directory, spoilt), directory, sweep(tmp_path, batches), tmp_path)
    assert len(said("is bad")) == 2 and not said("left behind")


def distil(directory, *actions):
    def imitate(student, tokens, ctx):
        target = jax.nn.softmax(ctx.models["teacher"](tokens))
        ctx.add_loss("drift", 0.01 * (student(tokens) - ctx.base_model(tokens)) ** 2)
        return jl.metrics.Mean(optax.softmax_cross_entropy(student(tokens), target), tokens != 0)

    model = nn.Sequential([nn.Embed(32, 8), nn.Dense(32)])
    student = jl.Step(
        KEY,
        jl.models.LoRA(model, 2, "kernel"),
        optax.adam(0.03),
        train=True,
        loss_fn=imitate,
        count_tokens=np.count_nonzero,
    )
    step = jl.MultiStep({"student": student, "teacher": jl.Step(jax.random.key(1), model)})
    data = jl.data.ArrayLoader(np.random.default_rng(0).integers(32, size=(64, 16)), 8, shuffle=True, repeat=True)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    spec = jl.CheckpointSpec(directory / "checkpoints", save_frozen=False)
    outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=[log, *actions]), checkpoint_spec=spec)
    return outer_loop(step.initialize_model(next(iter(data))), data, train_loop_steps=10, train_total_tokens=5000)


def test_two_models_with_lora_and_a_token_budget(tmp_path):
    with pytest.raises(jl.Preempted):
        distil(tmp_path / "run", at(20, terminate))
    state, outputs = distil(tmp_path / "run")
    twin_state, twin_outputs = distil(tmp_path / "twin")
    assert_same_run(state, tmp_path / "run", twin_state, tmp_path / "twin")
    assert 5000 <= outputs.clock.tokens == twin_outputs.clock.tokens < 5000 + 8 * 16
    losses = jl.report.read_metrics(tmp_path / "run")["train/student/loss"].values
    assert losses[-1] < losses[0]
