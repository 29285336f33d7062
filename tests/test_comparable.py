"""The same weights get the same score, wherever evaluations are compared."""

import itertools

import jax
import numpy as np
import optax
import pytest

import jaxloop as jl
from tests import parts

KEY = jax.random.key(0)
BATCHES = [np.ones(4, np.float32)] * 3


def noisy(weight, x, ctx):
    return (weight * x + jax.random.normal(ctx.key, x.shape)) ** 2, {"step": ctx.step}


class Hooked(jl.Step):
    def end(self, state, outputs):
        return state, outputs


def frozen_step():
    return jl.Step(KEY, 3.0, optax.sgd(0.0), train=True, loss_fn=noisy)


def scores_of(seen):
    return [outputs.summary()["loss"] for outputs in seen.outputs]


@pytest.mark.parametrize("kind", ["fused", "hooked", "function"])
def test_a_noisy_loss_is_the_same_in_each_evaluation_and_for_a_follower(tmp_path, kind):
    step = (Hooked if kind == "hooked" else jl.Step)(KEY, 3.0, loss_fn=noisy)
    seen = parts.Seen()
    evaluate = jl.EvalLoop((lambda state, x: step(state, x)) if kind == "function" else step, end_actions=[seen])
    train = frozen_step()
    outer_loop = jl.OuterLoop(jl.TrainLoop(train), [evaluate], jl.CheckpointSpec(tmp_path))
    state, _ = outer_loop(train.initialize_model((4,)), BATCHES, 3, 1, [jl.EvalSpec(BATCHES)])
    jl.OuterLoop(None, [evaluate], jl.CheckpointSpec(tmp_path))(
        step.initialize_model((4,)), eval_specs=[jl.EvalSpec(BATCHES)]
    )
    assert [outputs.summary()["step"] for outputs in seen.outputs] == [1, 2, 3] * 2
    assert len(set(scores_of(seen))) == 1
    if kind != "function":
        assert len(set(seen.outputs[0]["loss"])) == 3
    # Called directly, it has the keys of the state's step, as it has with `fresh_keys`.
    direct = evaluate(state, BATCHES)[1].summary()["loss"]
    _, fresh = jl.OuterLoop(None, [evaluate])(state, eval_specs=[jl.EvalSpec(BATCHES, fresh_keys=True)])
    assert direct == fresh.summary()["loss"] != scores_of(seen)[0]


@pytest.mark.parametrize("reader", ["best", "stopper"])
def test_also_in_an_outer_loop_of_your_own(tmp_path, reader):
    seen = parts.Seen()
    stoppers = [jl.EarlyStoppingAction("loss", patience=9)] if reader == "stopper" else []
    train = jl.TrainLoop(frozen_step())
    evaluate = jl.EvalLoop(jl.Step(KEY, 3.0, loss_fn=noisy), end_actions=[seen, *stoppers])
    saver = jl.Checkpointer(jl.CheckpointSpec(tmp_path, best="eval/loss" if reader == "best" else None))
    data = jl.data.Stream(BATCHES)
    run = jl.RunContext([train, evaluate], data, monitors=[saver])
    state = train.step.initialize_model((4,))
    with run.running(state):
        for _ in BATCHES:
            state, _ = train(state, data, 1)
            evaluate(state, BATCHES)
            run.commit(state)
    assert scores_of(seen) == [scores_of(seen)[0]] * 3


@pytest.mark.parametrize("reader", ["best", "stopper", None])
def test_an_iterator_is_refused_only_where_evaluations_are_compared(tmp_path, reader):
    stoppers = [jl.EarlyStoppingAction("value", "min")] if reader == "stopper" else []
    spec = jl.CheckpointSpec(tmp_path, best="eval/value", best_mode="min") if reader == "best" else None
    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), [jl.EvalLoop(parts.reader(), end_actions=stoppers)], spec)
    arguments = parts.counter(), BATCHES, 2, 1, [jl.EvalSpec(map(np.atleast_1d, itertools.count(0.0)), num_steps=2)]
    if reader is None:
        assert outer_loop(*arguments)[1].evals["eval"].summary() == {"value": 2.5}
        return
    with pytest.raises(ValueError, match="other examples"):
        outer_loop(*arguments)


def counting(weight, x, ctx):
    ctx.update(ctx.model_state + 1)
    return weight * x, {"carry": jl.metrics.Max(ctx.model_state)}


@pytest.mark.parametrize("kind", ["fused", "hooked", "sweep", "stream", "microbatches"])
def test_a_carry_lasts_for_one_evaluation(kind):
    step = (Hooked if kind == "hooked" else jl.Step)(
        KEY, 1.0, loss_fn=counting, microbatches=1 + (kind == "microbatches")
    )
    step = jl.VmapStep(step, 2) if kind == "sweep" else step
    state = step.initialize_model((4,), model_state=np.float32(3))
    evaluate = jl.EvalLoop(step)
    for _ in range(2):
        if kind == "stream":
            carries = [outputs["carry"] for _, outputs in evaluate.stream(state, BATCHES)]
        else:
            state, outputs = evaluate(state, BATCHES)
            carries = outputs["carry"]
        assert np.reshape(carries, (3, -1))[:, -1].tolist() == ([5, 7, 9] if kind == "microbatches" else [4, 5, 6])
