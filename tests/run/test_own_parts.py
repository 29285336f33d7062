"""A user's actions and steps get what the built-in ones get, in any loop."""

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
