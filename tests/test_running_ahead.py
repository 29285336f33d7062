"""The host reads and dispatches ahead of the loop that is running. None of that may show in a result."""

import concurrent.futures
import dataclasses
import itertools
import os
import signal
import threading
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop._engine import _chunk, _pace
from jaxloop.loop import Timer
from tests import engine, parts


@pytest.fixture
def events(monkeypatch):
    return engine.count_calls(monkeypatch)


@pytest.fixture
def far_ahead(monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)


def calls_before_each_action(events, total, loop=jl.TrainLoop, **options):
    train = loop(parts.adder(), end_actions=[lambda *_: events.append("action")], steps_per_call=10, **options)
    state, _ = jl.OuterLoop(train)(parts.counter(), engine.Fixed(parts.numbers(total)), total, 10)
    sums = itertools.accumulate(0 if event == "action" else event for event in events)
    return state, [steps for steps, event in zip(sums, events, strict=True) if event == "action"]


def test_the_next_loop_starts_before_the_actions_of_the_last(events, far_ahead):
    state, steps = calls_before_each_action(events, 30)
    assert (steps, state["total"]) == ([20, 30, 30], 435)


def test_one_call_is_started_early_and_none_is_run_twice(events, far_ahead):
    state, steps = calls_before_each_action(events, 400)
    assert (steps, state["total"]) == ([*range(20, 401, 10), 400], sum(range(400)))


def test_a_donated_state_is_never_run_ahead(events, far_ahead):
    assert calls_before_each_action(events, 30, donate=True)[1] == [10, 20, 30]


def test_no_more_work_is_wasted_on_a_hook_that_changes_the_state(events, far_ahead):
    class Halving(jl.TrainLoop):
        def end(self, state, outputs):
            return {**state, "total": state["total"] / 2}, outputs

    state, steps = calls_before_each_action(events, 400, Halving)
    assert set(np.diff(steps)) == {10}
    assert state["total"] == pytest.approx(sum(i / 2 ** (40 - i // 10) for i in range(400)))


def story(rng, data, directory, steps_per_call):
    """Makes a run that is stopped and resumed at random, and returns all that its actions saw."""
    units = [jl.Every(steps=int(rng.integers(2, 30))), jl.Every(examples=int(rng.integers(9, 90))), jl.Every(epochs=2)]
    on_step, on_loop = parts.Seen(units[rng.integers(3)]), parts.Seen()
    loop_steps, interval, stop = int(rng.integers(2, 12)), units[rng.integers(3)], int(rng.integers(5, 60))
    limits = [{"train_epochs": 12}, {"train_epochs": 99, "train_total_examples": 333}][rng.integers(2)]

    def leave(state, outputs):
        if outputs.step - outputs.num_steps < stop <= outputs.step:
            os.kill(os.getpid(), signal.SIGTERM)

    def launch(*actions):
        step = parts.adder(end_actions=[on_step])
        loop = jl.TrainLoop(step, end_actions=[on_loop, *actions], steps_per_call=steps_per_call)
        outer = jl.OuterLoop(loop, None, jl.CheckpointSpec(directory, interval=interval, keep=None))
        return outer(parts.counter(), data(), None, loop_steps, **limits)[0]

    with pytest.raises(jl.errors.Preempted):
        launch(leave)
    final = launch()
    saved = sorted(name for name in os.listdir(directory) if name[-1].isdigit())
    return (final, on_step.states, on_loop.states), [outputs["loss"] for outputs in on_loop.outputs], saved


@pytest.mark.parametrize("seed", range(6))
def test_a_run_far_ahead_is_the_run_of_single_steps(seed, tmp_path, far_ahead):
    def data():
        return jl.data.ArrayLoader(np.arange(30.0), 4, shuffle=True)

    states, *rest = story(np.random.default_rng(seed), data, tmp_path / "ahead", 5)
    expected_states, *expected = story(np.random.default_rng(seed), data, tmp_path / "single", 1)
    parts.assert_same(states, expected_states)
    assert rest == expected
    assert rest[1]


class FixedIterator:
    is_fixed = True

    def __init__(self, batches):
        self._batches = iter(batches)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._batches)


def test_a_stop_keeps_the_batches_that_were_read_far_ahead(far_ahead):
    def stop_once(state, outputs):
        if outputs.step == 6:
            raise jl.StopTraining

    outer = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[stop_once], steps_per_call=4))
    data = FixedIterator(parts.numbers(200))
    state, _ = outer(parts.counter(), data, 100, 3)
    assert state["total"] == 15
    assert outer(state, data, 100, 7)[0]["total"] == sum(range(100))
    assert next(data) == 100


def test_a_loaders_error_waits_for_the_loops_before_it(far_ahead):
    def data():
        yield from parts.numbers(25)
        raise OSError("boom")

    seen = parts.Seen()
    with pytest.raises(OSError, match="boom"):
        jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[seen], steps_per_call=4))(
            parts.counter(), FixedIterator(data()), 99, 6
        )
    assert seen.steps == [6, 12, 18, 24]


@pytest.mark.parametrize(("bad", "message"), [(2**40, "int32"), (7, "seven")])
def test_a_bad_batch_fails_only_the_loop_that_gets_to_it(bad, message, tmp_path, far_ahead):
    def fn(state, batch):
        return parts.add(state, eqx.error_if(batch, batch[0] == 7, "seven"))

    def stop(state, outputs):
        if outputs.step == 30:
            raise jl.StopTraining

    def launch(action, spec=None):
        loop = jl.TrainLoop(jl.FunctionStep(fn), end_actions=[action], steps_per_call=10)
        data = [np.array([bad if i == 95 else 1]) for i in range(200)]
        return jl.OuterLoop(loop, None, spec)(parts.counter(), engine.Fixed(data), 200, 10)[0]

    assert launch(stop)["total"] == 30
    with pytest.raises(Exception, match=message):
        launch(seen := parts.Seen(), jl.CheckpointSpec(tmp_path))
    assert seen.steps[-1] == jl.checkpoint.restore(tmp_path, parts.counter())["total"] == 90


def test_ctrl_c_in_a_read_does_not_wait_for_slow_steps(monkeypatch):
    engine.set_pace(monkeypatch, 0.02)
    seen = parts.Seen()

    def data():
        yield from parts.numbers(150)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[seen]))(parts.counter(), FixedIterator(data()), 400, 100)
    assert seen.steps == [100]  # The interrupt came while the second loop was read.


def test_parameters_that_only_the_host_can_name_are_checked_there():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        step: int
        w: float
        params = property(lambda self: {"w": self.w} if self.step > 3 else {})

    loop = jl.TrainLoop(jl.FunctionStep(lambda state, batch: (State(state.step + 1, state.w + batch[0]), {})))
    assert loop(State(0, 0.0), parts.numbers(5))[0].w == 10
    with pytest.raises(jl.NonFiniteError, match="After step 5, there is NaN in w"):
        loop(State(0, np.nan), parts.numbers(5))


def test_a_loader_that_stalls_stays_in_the_callers_thread(monkeypatch):
    threads = set()
    now = [0.0]
    engine.tune(monkeypatch, now=lambda: now[0])

    def data():
        for i, batch in enumerate(parts.loader(repeat=True, drop_remainder=True)):
            threads.add(threading.current_thread())
            now[0] += 0.2 * (i % 17 == 3)
            yield batch

    (train, _, state), seen = parts.build(), parts.Seen()
    trained, _ = jl.OuterLoop(jl.TrainLoop(train, end_actions=[seen]))(state, data, 200, 7)
    expected, outputs = jl.TrainLoop(train)(state, parts.loader(repeat=True, drop_remainder=True), 200)
    parts.assert_same(trained, expected)
    assert [loss for own in seen.outputs for loss in own["loss"]] == outputs["loss"]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("options", [{}, {"donate": True}, {"steps_per_call": 1}])
@pytest.mark.parametrize("partitioner", [lambda: None, jl.DataParallelPartitioner])
def test_nan_parameters_are_found_in_their_own_loop(options, partitioner, far_ahead):
    def loss_fn(model, batch, ctx):
        return jnp.sqrt(model["w"] * batch).mean() + model["v"]

    model, seen, data = {"v": 1.0, "w": 1.0}, parts.Seen(), [np.ones(8, np.float32)] * 40
    data[14] = np.zeros(8, np.float32)
    step = jl.Step(jax.random.key(0), model, optax.sgd(1e-3), partitioner(), True, loss_fn=loss_fn)
    with pytest.raises(jl.NonFiniteError, match=r"After step 15, there is NaN in w\b"):
        jl.OuterLoop(jl.TrainLoop(step, end_actions=[seen], **options))(step.initialize_model(data[0]), data, 40, 5)
    assert [outputs.step for outputs in seen.outputs] == [5, 10]


def test_a_call_is_timed_from_when_the_device_was_free():
    pace = _pace.Pace()
    pace.note(10, None, now=9, has_waited=True)
    assert (pace.seconds, pace.steps_in(1)) == (None, 0)
    pace.note(10, 8, now=10, has_waited=True)
    assert pace.seconds == 0.1
    pace.note(10, 15, now=20, has_waited=True)
    assert (pace.seconds, pace.steps_in(2)) == (0.5, 4)


def test_an_evaluation_that_waits_for_an_early_call_is_not_blamed():
    now = [0.0]
    done = threading.Event()
    timer = Timer(lambda: now[0])
    timer.note_early_call(types.SimpleNamespace(is_ready=lambda: False, block_until_ready=done.wait))
    with timer.timing("eval"):
        now[0] += 3
    done.set()
    assert (timer.read()["eval"], timer.read()["steps"]) == (0, 3)
    assert (timer.take_early_seconds(), timer.take_early_seconds()) == (3, 0)


ROWS = 2**16


def keep(state, batch):
    return {"step": state["step"] + 1, "last": batch}, {"least": batch.min(), "most": batch.max()}


@pytest.mark.parametrize("steps_per_call", [1, 3])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_loops_in_two_threads_see_their_own_batches_and_may_keep_them(steps_per_call, dtype):
    def run(values):
        seen = []
        loop = jl.TrainLoop(
            jl.FunctionStep(keep), [], [lambda *given: seen.append(given)], steps_per_call=steps_per_call
        )
        state = {"step": jnp.int32(0), "last": jnp.zeros(ROWS, jnp.int32)}
        jl.OuterLoop(loop)(state, (np.full(ROWS, value, dtype) for value in values), len(values), 10)
        assert [set(np.asarray(state["last"]).tolist()) for state, _ in seen] == [{x} for x in values[9::10]]
        for name in ("least", "most"):
            assert [x for _, outputs in seen for x in outputs[name]] == list(values)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(run, [range(100), range(1000, 1100)]))


def test_an_early_call_is_dropped_when_the_step_is_compiled_anew(far_ahead):
    factor = [1]
    step = jl.FunctionStep(lambda total, batch: (total + factor[0] * batch.sum(), None))

    def double(state, outputs):
        factor[0] *= 2
        step.compile()

    loop = jl.TrainLoop(step, end_actions=[double])
    total, _ = jl.OuterLoop(loop)(jnp.zeros(()), engine.Fixed([np.ones(1)] * 40), 40, 10)
    assert total == 10 + 20 + 40 + 80


def test_a_stop_before_the_first_step_lets_only_that_step_run(far_ahead):
    class Stopping(jl.TrainLoop):
        def begin(self, state, dataset):
            if state["step"] == 50:
                run.stop("enough")
            return state, dataset

    train, data, state = Stopping(parts.adder()), jl.data.Stream(parts.numbers(200)), parts.counter()
    run = jl.RunContext([train], data)
    with run.running(state):
        while not run.stop_reason:
            state, _ = train(state, data, 50)
    assert state["step"] == 51


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_generator_that_has_failed_is_opened_again_by_a_restore(error, tmp_path, far_ahead):
    failures = [error()]

    def batches():
        for i, batch in enumerate(parts.numbers(50)):
            if i == 37 and failures:
                raise failures.pop()
            yield batch

    train, data = jl.TrainLoop(parts.adder()), jl.data.Stream(batches, epochs=2)
    checkpointer = jl.Checkpointer(jl.CheckpointSpec(tmp_path))
    run = jl.RunContext([train], data, monitors=[checkpointer])

    def attempt():
        snapshot = checkpointer.load(parts.counter())
        state = run.restore(snapshot) if snapshot else parts.counter()
        with run.running(state):
            while not run.stop_reason:
                state, _ = train(state, data, 10)
                run.commit(state)
        return state

    with pytest.raises(error):
        attempt()
    assert attempt()["total"] == 2 * sum(range(50))


def test_a_ctrl_c_while_a_batch_is_copied_loses_and_repeats_no_batch(monkeypatch, far_ahead):
    add = _chunk.Chunk.add

    def interrupted(self, batch):
        block = add(self, batch)
        if batch.sum() == 7:
            monkeypatch.setattr(_chunk.Chunk, "add", add)
            raise KeyboardInterrupt
        return block

    monkeypatch.setattr(_chunk.Chunk, "add", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        jl.OuterLoop(jl.TrainLoop(parts.adder()))(parts.counter(), parts.numbers(20), 20)
    assert (caught.value.state["step"], caught.value.state["total"]) == (7, sum(range(7)))
