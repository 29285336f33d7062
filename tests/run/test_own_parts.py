"""A user's actions and steps get what the built-in ones get, in any loop."""

import contextlib
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from tests import parts


class Forwarding:
    def __init__(self, inner):
        self.interval = inner.interval
        self.run_at_end = inner.run_at_end
        self.on_run_begin = inner.on_run_begin
        self.on_run_end = inner.on_run_end
        self.flush = inner.flush
        self._inner = inner

    def __call__(self, state, outputs):
        self._inner(state, outputs)


@pytest.mark.parametrize("interval", [1, None])
@pytest.mark.parametrize("wrap", [lambda action: action, Forwarding], ids=["itself", "forwarded"])
def test_an_action_that_forwards_to_a_checkpoint_action(wrap, interval, tmp_path):
    for total in (5, 7):
        train = jl.TrainLoop(parts.adder(), end_actions=[wrap(jl.CheckpointAction(tmp_path, 2))])
        outer = jl.OuterLoop(train, None, jl.CheckpointSpec(tmp_path, interval=interval, keep=None))
        state, _ = outer(parts.counter(), parts.numbers(9), total, 1)
    assert (jl.checkpoint.steps(tmp_path), state["total"]) == ([2, 4, 5, 6, 7], 21)


class Called(jl.FunctionStep):
    def __call__(self, state, batch):
        return super().__call__(state, batch)


class Hooked(jl.FunctionStep):
    def end(self, state, outputs):
        return state, outputs


@pytest.mark.parametrize(("kind", "reason"), [(Called, "`__call__` is overridden"), (Hooked, "`end` is overridden")])
def test_a_loop_says_once_why_its_steps_are_not_fused(kind, reason, said):
    for options in ({"steps_per_call": 1}, {}):
        assert not said()
        loop = jl.TrainLoop(kind(parts.add), **options)
        for _ in range(2):
            assert loop(parts.counter(), parts.numbers(4))[0]["total"] == 6
    (message,) = said()
    assert "not fused" in message
    assert reason in message


def test_fused_steps_and_plain_functions_get_no_such_warning(said):
    for step in (parts.adder(), parts.add):
        assert jl.TrainLoop(step)(parts.counter(), parts.numbers(4))[0]["total"] == 6
    assert not said()


def halve(state, outputs):
    state["total"] = state["total"] / 2


@pytest.mark.parametrize("kind", [jl.FunctionStep, Hooked, Called])
@pytest.mark.parametrize(("place", "expected"), [("begin_actions", 4.25), ("end_actions", 2.125)])
def test_a_change_to_the_state_counts_on_a_loop_and_on_a_step(kind, place, expected):
    on_loop = jl.OuterLoop(jl.TrainLoop(kind(parts.add), **{place: [halve]}))
    on_step = jl.TrainLoop(kind(parts.add, **{place: [halve]}))
    assert on_loop(parts.counter(), parts.numbers(4), 4, 1)[0]["total"] == expected
    assert on_step(parts.counter(), parts.numbers(4))[0]["total"] == expected


def test_a_change_to_the_state_by_a_step_action_is_saved(tmp_path):
    def leave(state, outputs):
        if outputs.step == 2 and not jl.checkpoint.steps(tmp_path):
            raise jl.StopTraining

    for _ in range(2):
        train = jl.TrainLoop(parts.adder(end_actions=[halve, leave]))
        outer = jl.OuterLoop(train, None, jl.CheckpointSpec(tmp_path, ignore_stop=True))
        state, _ = outer(parts.counter(), parts.numbers(4), 4)
    assert state["total"] == 2.125


def test_a_change_to_the_outputs_counts_on_a_loop_and_on_a_step():
    def fn(state, batch):
        return state, {"loss": batch.mean(), "row": jnp.stack([batch[0], batch[0]])}

    def on_step(state, outputs):
        outputs["loss"] *= 10
        outputs["row"][0] = 0

    def on_loop(state, outputs):
        for i in range(outputs.num_steps):
            outputs["loss"][i] *= 10
            outputs["row"][i][0] = 0

    for loop in (
        jl.TrainLoop(jl.FunctionStep(fn, end_actions=[on_step])),
        jl.TrainLoop(jl.FunctionStep(fn), end_actions=[on_loop]),
    ):
        _, outputs = loop({}, parts.numbers(3))
        assert (outputs["loss"], outputs.summary()) == ([0, 10, 20], {"loss": 10, "row": 0.5})
        assert np.array_equal(outputs["row"], [[0, 0], [0, 1], [0, 2]])


def test_a_change_by_an_eval_steps_action_is_not_lost_in_silence(said):
    state = {"step": 0, "total": 8.0}
    step = jl.FunctionStep(lambda state, batch: {"total": state["total"]}, train=False, end_actions=[halve])
    returned, outputs = jl.EvalLoop(step)(state, parts.numbers(3))
    assert (returned["total"], outputs["total"]) == (8, [8, 4, 2])
    assert len(said("training does not")) == 1


def test_a_misspelt_hook_is_named(said):
    with pytest.raises(TypeError, match=r"`on_run_start`, which is no hook.*`on_run_begin`"):
        jl.TrainLoop(parts.adder(), end_actions=[type("Own", (parts.Seen,), {"on_run_start": print})()])
    jl.TrainLoop(parts.adder(), end_actions=[type("Own", (parts.Seen,), {"on_epoch_end": print})()])
    assert said("`on_epoch_end`, which is no hook")


@pytest.mark.parametrize("forwards_attach", [True, False])
def test_a_monitor_that_forwards_to_a_checkpointer(forwards_attach, tmp_path):
    saver = jl.Checkpointer(jl.CheckpointSpec(tmp_path, interval=jl.Every(steps=2), keep=None))
    names = ["deadline", "poll", "handle", *["attach"] * forwards_attach]
    monitor = types.SimpleNamespace(**{name: getattr(saver, name) for name in names})
    train = jl.TrainLoop(parts.adder())
    data = jl.data.Stream(parts.numbers(5))
    refusal = contextlib.nullcontext() if forwards_attach else pytest.raises(RuntimeError, match="forward `attach`")
    with refusal, jl.RunContext([train], data, monitors=[monitor]).running(parts.counter()):
        train(parts.counter(), data)
    assert jl.checkpoint.steps(tmp_path) == ([2, 4, 5] if forwards_attach else [])


def test_a_lone_loop_builds_no_run():
    modules = set()
    loop = jl.TrainLoop(parts.adder())
    sys.setprofile(lambda frame, event, argument: modules.add(frame.f_globals.get("__name__", "")))
    try:
        loop(parts.counter(), parts.numbers(3))
    finally:
        sys.setprofile(None)
    assert "jaxloop.loop._standalone" in modules
    assert not [name for name in modules if name.startswith(("jaxloop.run", "jaxloop.recovery"))]


def test_a_finished_run_that_is_launched_again_has_its_clock(tmp_path):
    for _ in range(2):
        outer = jl.OuterLoop(jl.TrainLoop(parts.adder()), None, jl.CheckpointSpec(tmp_path))
        clock = outer(parts.counter(), parts.numbers(9), 6, 3)[1].clock
        assert (clock.steps, clock.examples) == (6, 6)


def test_the_work_for_snapshots_grows_with_the_eval_loops_and_no_faster(tmp_path):
    def states_read(count):
        reads = []
        step = parts.reader()

        def counting():
            action = parts.Seen()
            action.get_state = lambda: reads.append(1)
            action.set_state = print
            return action

        loops = [jl.EvalLoop(step, end_actions=[counting()]) for _ in range(count)]
        outer = jl.OuterLoop(jl.TrainLoop(parts.adder()), loops, jl.CheckpointSpec(tmp_path / str(count)))
        outer(parts.counter(), parts.numbers(4), 4, 2, [jl.EvalSpec(parts.numbers(1))] * count)
        return len(reads)

    assert states_read(20) <= 10 * states_read(2)


def test_a_rollback_gives_the_whole_reason():
    def update(state, x):
        return {"step": state["step"] + 1}, {"loss": jnp.log(1. - x).sum()}  # fmt: skip

    loop = jl.TrainLoop(jl.FunctionStep(update), on_nonfinite="rollback")
    batches = [np.zeros(1, np.float32), np.full(1, 2, np.float32), np.zeros(1, np.float32)]
    (repair,) = jl.OuterLoop(loop)({"step": 0}, batches, 2)[1].history.rollbacks
    assert "jnp.log(1. - x).sum()" in repair.reason
