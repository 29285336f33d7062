"""Runs whose step changes on the way, steps without data, and streamed predictions."""

import itertools
import pathlib
import tracemalloc

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)


def step_of(model, optimizer, partitioner=None, **options):
    return jl.Step(KEY, model, optimizer, partitioner, True, loss_fn=parts.linen_loss, **options)


def trained(step):
    return jl.TrainLoop(step)(step.initialize_model(parts.arrays(8)), parts.loader(24))[0]


def test_unfreezing_starts_adam_again_so_that_no_step_is_too_large():
    old = trained(step_of(jl.models.Frozen(parts.LinenNet(), "Dense_0"), optax.adam(0.01)))
    step = step_of(parts.LinenNet(), optax.adam(0.01), ema_decay=0.9)
    new = step.adopt(old)
    parts.assert_same((new.step, new.params, new.batch_stats), (old.step, old.params, old.batch_stats))
    parts.assert_same(new.opt_state, optax.adam(0.01).init(old.params))
    frozen_again = step_of(jl.models.Frozen(parts.LinenNet(), "Dense_0|Norm"), optax.adam(0.01)).adopt(old)
    parts.assert_same(frozen_again.opt_state[0].mu["Dense_1"], old.opt_state[0].mu["Dense_1"])
    parts.assert_close(
        step_of(parts.LinenNet(), optax.adam(0.01), ema_decay=0.9, use_ema=True).eval_params(new), old.params
    )
    later, _ = jl.TrainLoop(step)(new, parts.loader(24))
    assert (later.params["Dense_0"]["kernel"] != old.params["Dense_0"]["kernel"]).all()


def test_another_optimizer_starts_afresh_and_may_be_sharded():
    old = trained(step_of(parts.LinenNet(), optax.adam(0.01)))
    new = step_of(parts.LinenNet(), optax.lbfgs()).adopt(old)
    parts.assert_same(new.opt_state, jax.jit(optax.lbfgs().init)(old.params))
    sharded = step_of(parts.LinenNet(), optax.adam(0.01), jl.FSDPPartitioner()).adopt(old)
    parts.assert_same(sharded, old)
    assert not sharded.params["Dense_0"]["kernel"].is_fully_replicated


def test_lora_needs_a_spec_and_is_left_by_merging():
    plain = step_of(parts.LinenNet(), optax.adam(0.01))
    old = trained(plain)
    model = jl.models.LoRA(parts.LinenNet(), 2, "kernel")
    step = step_of(model, optax.adam(0.01))
    with pytest.raises(ValueError, match="Pass `spec`"):
        step.adopt(old)
    new = step.adopt(old, parts.arrays(8))
    parts.assert_close(model.merge(new), old.params)
    with pytest.raises(ValueError, match="merge"):
        plain.adopt(new)
    parts.assert_close(plain.adopt(new.replace(params=model.merge(new))).params, old.params)


def test_another_models_state_is_refused():
    old = trained(step_of(parts.LinenNet(), optax.adam(0.01)))
    other = jl.Step(KEY, nn.Dense(2), optax.sgd(0.1), train=True, loss_fn=parts.nnx_loss)
    with pytest.raises(ValueError, match="no place for"):
        other.adopt(old, parts.arrays(8))


@pytest.mark.parametrize("cut", [4, 8, 12])
def test_a_run_of_two_stages_resumes_in_either(tmp_path, cut):
    def fit(directory, cut=None):
        def interrupt(state, outputs):
            if outputs.step == cut:
                raise KeyboardInterrupt

        def stage(name, step, state, total):
            outer = jl.OuterLoop(jl.TrainLoop(step, end_actions=[interrupt]), [], jl.CheckpointSpec(directory / name))
            return outer(state, parts.loader(48, shuffle=True, repeat=True), total, 2)[0]

        first = step_of(jl.models.Frozen(parts.LinenNet(), "Dense_0"), optax.adam(0.01))
        second = step_of(parts.LinenNet(), optax.lbfgs())
        state = stage("first", first, first.initialize_model(parts.arrays(8)), 8)
        return stage("second", second, second.adopt(state), 16)

    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "cut", cut)
    parts.assert_same(fit(tmp_path / "cut"), fit(tmp_path / "straight"))


# No data.


def drawn_loss(weight, batch, ctx):
    return (weight - 3 - jax.random.normal(ctx.key, (16,))) ** 2


@pytest.mark.parametrize("partitioner", [None, jl.DataParallelPartitioner])
def test_steps_without_data_are_fused_counted_and_resumed(tmp_path, partitioner, said):
    def fit(name, total):
        options = {"loss_fn": drawn_loss, "count_examples": lambda batch: 16}
        step = jl.Step(KEY, 0.0, optax.sgd(0.1), partitioner and partitioner(), True, **options)
        calls = parts.Seen()
        calls.on_progress = calls.states.append
        outer = jl.OuterLoop(jl.TrainLoop(step, [calls], steps_per_call=50), [], jl.CheckpointSpec(tmp_path / name))
        return *outer(step.initialize_model(None), jl.data.NoData(), total, 100), len(calls.states)

    bare = jl.Step(KEY, 0.0, optax.sgd(0.1), partitioner and partitioner(), True, loss_fn=drawn_loss)
    assert bare(bare.initialize_model(None), None)[0].step == 1
    state, outputs, calls = fit("straight", 200)
    assert (abs(state.params - 3) < 0.3, outputs.clock.examples, calls < 12) == (True, 3200, True)
    fit("cut", 100)
    parts.assert_same(fit("cut", 200)[0], state)
    assert said() == said("Resuming")


def test_none_is_a_batch_and_a_leaf_of_one():
    def add(total, batch):
        return total + (1 if batch is None else batch["x"].sum() * (1 if batch["w"] is None else batch["w"][0])), None

    ones = np.ones(2)
    batches = [None] * 3 + [{"x": ones, "w": None}] * 3 + [{"x": ones, "w": 2 * ones}, None]
    state, outputs = jl.TrainLoop(jl.FunctionStep(add))(0.0, batches)
    assert (state, outputs.num_steps, outputs.num_examples) == (14, 8, 12)
    assert jl.TrainLoop(jl.FunctionStep(add))(0.0, itertools.repeat(None), 7)[0] == 7
    assert jl.TrainLoop(jl.FunctionStep(add))(0.0, jl.data.prefetch([None] * 3))[0] == 3


# Streaming.


@pytest.mark.parametrize("partitioner", [None, jl.DataParallelPartitioner])
def test_a_stream_gives_what_an_evaluation_collects(partitioner):
    _, step, state = parts.build(partitioner=partitioner and partitioner())

    def named():
        for index, batch in enumerate(parts.loader(21)):
            names = [f"{index}.{row}" for row in range(len(batch["y"]))]
            yield {**batch, "id": names, "file": np.array(names), "source": pathlib.Path("a")}

    pairs = list(jl.EvalLoop(step).stream(state, named))
    _, expected = jl.EvalLoop(step)(state, parts.loader(21))
    parts.assert_close(np.concatenate([outputs["logits"] for _, outputs in pairs]), expected.concatenate("logits"))
    assert pairs[-1][0]["id"] == ["2.0", "2.1", "2.2", "2.3", "2.4"]


def test_a_stream_keeps_nothing_and_loses_nothing():
    def batches():
        yield from ({"id": str(index), "x": np.full(25_000, index, np.float32)} for index in range(300))
        raise OSError("The disk is gone.")

    loop = jl.EvalLoop(jl.FunctionStep(lambda _, batch: {"y": jl.metrics.Collect(2 * batch["x"])}, train=False))
    seen = []
    with pytest.raises(OSError, match="gone"):
        for batch, outputs in loop.stream({}, batches()):
            seen.append((batch["id"], outputs["y"][0]))
            if len(seen) == 5:
                tracemalloc.start()
                arrays = len(jax.live_arrays())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == [(str(index), 2 * index) for index in range(300)]
    assert peak < 3e6 and len(jax.live_arrays()) < arrays + 10


# What a second stage takes over.


@pytest.mark.parametrize("make", [optax.sgd, optax.adamw, optax.inject_hyperparams(optax.adam)])
def test_a_schedule_begins_again(make):
    old = trained(step_of(parts.LinenNet(), make(optax.linear_schedule(0.1, 0, 2))))
    step = step_of(parts.LinenNet(), make(optax.linear_schedule(0.1, 0, 2)))
    new, _ = step(step.adopt(old), parts.arrays(8))
    assert (new.params["Dense_1"]["kernel"] != old.params["Dense_1"]["kernel"]).any()


def test_merging_and_adopting_take_the_weights_that_were_evaluated():
    model = jl.models.Frozen(parts.LinenNet(), "Dense_0")
    step = step_of(model, optax.lookahead(optax.sgd(0.1), 10, 0.5))
    old = trained(step)
    parts.assert_same(model.merge(old), step.eval_params(old))
    parts.assert_same(step_of(model, optax.sgd(0.1)).adopt(old).params, step.eval_params(old))
