import contextlib
import functools
import itertools
import time

import jax
import numpy as np
import pytest

import jaxloop as jl
from tests import engine, parts


def run(data, *limits, interval=None, actions=(), step=None, loop=jl.TrainLoop, **options):
    """Returns the state, the outputs, and the steps at which train loops ended and evaluations ran."""
    trained, evaluated = parts.Seen(), parts.Seen()
    outer = jl.OuterLoop(
        loop(step or parts.adder(), end_actions=[trained, *actions]), [jl.EvalLoop(parts.reader(), (), [evaluated])]
    )
    specs = [jl.EvalSpec([2, 4], eval_loop_interval=interval)]
    state, outputs = outer(parts.counter(), data, *limits, eval_specs=specs, **options)
    return state, outputs, trained.steps, evaluated.steps


@pytest.mark.parametrize(("total", "expected"), [(10, [4, 8, 10]), (8, [4, 8])])
@pytest.mark.parametrize(
    ("loop_steps", "interval"), [(4, None), (2, 2), (1, jl.Every(steps=4)), (None, jl.Every(steps=4))]
)
def test_the_last_step_is_evaluated_once(total, expected, loop_steps, interval):
    data = iter(parts.numbers(20))
    _, outputs, _, evaluated = run(data, total, loop_steps, interval=interval)
    assert evaluated == expected
    assert (outputs.stop_reason, outputs.evals["eval"].summary(), next(data)) == ("completed", {"value": 3}, total)


def test_the_last_step_is_logged_once_off_the_interval(tmp_path):
    run(parts.numbers(10), 10, 2, actions=[jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), interval=2)])
    assert [row["step"] for row in parts.read_log(tmp_path)] == [4, 8, 10]


def test_evaluation_does_not_move_the_clock():
    class Ticking(jl.Step):
        def run(self, state, batch):
            return state.replace(step=state.step + 1), None

    train, _, state = parts.build()
    outer = jl.OuterLoop(jl.TrainLoop(train), [jl.EvalLoop(Ticking(jax.random.key(0), {}))])
    data = iter(parts.loader(48, repeat=True))
    evaluated, _ = outer(state, data, 6, 2, [outer.EvalSpec(parts.numbers(3))])
    parts.assert_same(evaluated, jl.TrainLoop(train)(state, parts.loader(48))[0])


@functools.cache
def straight(batch_size, total):
    train, _, state = parts.build()
    return jl.TrainLoop(train)(state, parts.loader(50, batch_size, shuffle=True, repeat=True), total)


@pytest.mark.parametrize("seed", range(10))
def test_results_do_not_depend_on_loop_lengths_or_actions(seed):
    rng = np.random.default_rng(seed)
    batch_size, total = int(np.random.default_rng(seed // 2).integers(3, 17)), 230
    loop_steps, every, eval_size = (int(n) for n in rng.integers(1, [120, 40, 50]))
    on_step, on_loop = parts.Seen(every), parts.Seen()
    train, evaluate, state = parts.build(end_actions=[on_step], begin_actions=[parts.Seen(jl.Every(examples=99))])
    outer = jl.OuterLoop(jl.TrainLoop(train, end_actions=[on_loop]), [jl.EvalLoop(evaluate)])
    spec = jl.EvalSpec(parts.loader(50, eval_size), eval_loop_interval=int(rng.integers(1, 5)))
    state, outputs = outer(state, parts.loader(50, batch_size, shuffle=True, repeat=True), total, loop_steps, [spec])

    expected_state, expected = straight(batch_size, total)
    parts.assert_same(state, expected_state)
    assert on_step.steps == list(range(every, total + 1, every))
    assert on_loop.steps == [*range(loop_steps, total, loop_steps), total]

    def reference(logits, labels):
        logits = logits.astype(float)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
        return pytest.approx({"loss": losses.mean(), "accuracy": (logits.argmax(1) == labels).mean()}, abs=1e-6)

    labels = (batch["y"] for batch in parts.loader(50, batch_size, shuffle=True, repeat=True))
    for seen in on_loop.outputs:
        assert seen["loss"] == expected["loss"][seen.step - seen.num_steps : seen.step]
        these = np.concatenate(list(itertools.islice(labels, seen.num_steps)))
        assert seen.summary() == reference(seen.concatenate("logits"), these)
    data = parts.arrays(50)
    assert outputs.evals["eval"].summary() == reference(np.asarray(train.bind(state)(data["x"])), data["y"])


class Wrapping(jl.TrainLoop):
    def begin(self, state, dataset):
        return state, (batch for batch in dataset)


class Manual(jl.TrainLoop):
    def run(self, state, dataset, num_steps=None):
        for batch in itertools.islice(dataset, num_steps):
            state, _ = self.step(state, batch)
        return state, {}


DATASETS = {
    "list": parts.numbers(5),
    "function": lambda: iter(parts.numbers(5)),
    "loader": jl.data.ArrayLoader(np.arange(5.0), 1, shuffle=True),
    "endless": jl.data.ArrayLoader(np.arange(5.0), 1, repeat=True),
}


@pytest.mark.parametrize("data", DATASETS.values(), ids=DATASETS)
@pytest.mark.parametrize("loop", [jl.TrainLoop, Wrapping, Manual])
def test_a_loop_is_an_epoch_unless_told_otherwise(data, loop):
    state, outputs, trained, _ = run(data, train_epochs=3, loop=loop)
    assert (state["total"], trained, outputs.stop_reason) == (30, [5, 10, 15], "completed")
    state, outputs, trained, evaluated = run(data, None, 4, train_epochs=3, interval=jl.Every(epochs=1), loop=loop)
    assert (state["total"], trained, evaluated) == (30, [4, 8, 12, 15], [8, 12, 15])


@pytest.mark.parametrize("steps_per_call", [1, 5, 100])
@pytest.mark.parametrize("step", [jl.FunctionStep, type("Hooked", (jl.FunctionStep,), {"end": lambda self, *a: a})])
def test_a_step_action_by_epochs(steps_per_call, step):
    seen, loop = parts.Seen(jl.Every(epochs=1)), functools.partial(jl.TrainLoop, steps_per_call=steps_per_call)
    run(parts.numbers(5), None, 7, train_epochs=3, step=step(parts.add, end_actions=[seen]), loop=loop)
    assert seen.steps == [5, 10, 15]


def test_the_examples_limit_reads_no_further():
    data = iter([np.full(4, float(i)) for i in range(99)])
    state, outputs, trained, _ = run(data, 50, 2, train_total_examples=18)
    assert (state["step"], trained, outputs.stop_reason, next(data)[0]) == (5, [2, 4, 5], "completed", 5)


def test_seconds_limit_and_interval(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(state, batch):
        now[0] += 1.001
        return parts.add(state, batch)

    data = itertools.repeat(np.ones(1))
    _, outputs, _, evaluated = run(data, step=slow, train_total_seconds=10, interval=jl.Every(seconds=4))
    assert (outputs.stop_reason, evaluated) == ("time_limit", [4, 8, 10])


def test_the_time_limit_ends_a_fused_loop_on_endless_data(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) * 0.01)
    state, outputs, trained, evaluated = run(itertools.repeat(np.ones(1)), train_total_seconds=0.5)
    assert outputs.stop_reason == "time_limit"
    assert trained == evaluated == [state["step"]] == [state["total"]]


@pytest.mark.parametrize(("batches", "expected"), [(8, [4, 8]), (9, [4, 8, 9])])
def test_data_that_ends_first(batches, expected, said):
    _, outputs, trained, evaluated = run(parts.numbers(batches), 100, 4, interval=2)
    assert (outputs.stop_reason, trained, evaluated) == ("data_exhausted", expected, expected[1:])
    assert said(f"ended at step {batches}")


def test_stopping_by_an_action_or_an_output():
    class Stopping(jl.TrainLoop):
        def end(self, state, outputs):
            outputs[jl.outer_loop.STOP_LOOP] = outputs.step >= 6
            return state, outputs

    def stop(state, outputs):
        if outputs.step >= 6:
            raise jl.StopTraining("enough")

    for options in ({"loop": Stopping}, {"actions": [stop]}):
        state, outputs, trained, evaluated = run(parts.numbers(20), 20, 3, interval=5, **options)
        assert (state["total"], outputs.stop_reason, trained, evaluated) == (15, "stopped", [3, 6], [6])
        assert outputs.summary() == {"loss": 4}


def test_a_state_changed_by_end_is_the_one_that_trains_on():
    class Resetting(jl.TrainLoop):
        def end(self, state, outputs):
            state["total"] = state["total"] * 0
            return state, outputs

    step = jl.FunctionStep(lambda state, batch: (parts.add(state, batch)[0], {"total": state["total"]}))
    assert run([np.ones(1)] * 9, 9, 3, step=step, loop=Resetting)[1]["total"] == [0, 1, 2]


def test_a_step_with_effects_is_never_run_ahead():
    calls = []

    def fn(state, batch):
        jax.debug.callback(calls.append, state["step"])
        return parts.add(state, batch)

    def stop(state, outputs):
        raise jl.StopTraining

    run(parts.numbers(50), 50, 10, step=jl.FunctionStep(fn), actions=[stop])
    jax.effects_barrier()
    assert len(calls) == 10


def test_several_named_eval_loops_and_a_veto():
    contexts, often, never = [], parts.Seen(), parts.Seen()
    loops = [jl.EvalLoop(parts.reader(), (), [seen], name=name) for name, seen in [("a", often), ("b", never)]]
    specs = [jl.EvalSpec([1, 3, 9], num_steps=2), jl.EvalSpec([5], should_eval_fn=contexts.append)]
    _, outputs = jl.OuterLoop(jl.TrainLoop(parts.adder()), loops)(parts.counter(), parts.numbers(4), 4, 2, specs)
    assert (often.steps, never.steps, list(outputs.evals)) == ([2, 4], [], ["a"])
    assert outputs.evals["a"].summary() == {"value": 2}
    assert contexts == [jl.EvalContext(2, 1), jl.EvalContext(4, 2)]


def test_a_second_call_goes_on_with_the_batches_that_were_read_ahead():
    def stop_once(state, outputs):
        if outputs.step == 3:
            raise jl.StopTraining

    outer, data = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[stop_once])), iter(parts.numbers(50))
    state, _ = outer(parts.counter(), data, 20, 3)
    state, _ = outer(state, data, 10, 3)
    assert (state["step"], state["total"]) == (10, 45)


def collecting(**options):
    seen = []

    def step(state, batch):
        seen.append(int(batch[0]))
        return parts.add(state, batch)

    return seen, jl.OuterLoop(jl.TrainLoop(step, **options))


@pytest.mark.parametrize("make", [list, iter])
def test_a_call_that_failed_loses_no_batch(make):
    failures = [KeyError(), KeyError()]

    def fn(state, batch):
        if failures:
            raise failures.pop()
        return parts.add(state, batch)

    outer, data = jl.OuterLoop(jl.TrainLoop(jl.FunctionStep(fn))), make(parts.numbers(5))
    for _ in range(2):
        with pytest.raises(KeyError):
            outer(parts.counter(), data, 5)
    assert outer(parts.counter(), data, 5)[1]["loss"] == [0, 1, 2, 3, 4]


def test_a_lost_data_position_is_reported(said):
    class Data:
        def batches(self):
            return parts.numbers(9)

    (seen, outer), data = collecting(), Data()
    state, _ = outer(outer(parts.counter(), data.batches, 2)[0], data.batches, 4)
    assert (seen, said()) == ([0, 1, 2, 3], [])
    outer(state, parts.numbers(9), 6)
    assert said("Step 4 comes with no data position")


@pytest.mark.parametrize("data", DATASETS.values(), ids=DATASETS)
@pytest.mark.parametrize("loop", [jl.TrainLoop, Wrapping])
def test_going_on_from_the_end_of_an_epoch(data, loop):
    seen = parts.Seen()
    outer = jl.OuterLoop(loop(parts.adder(), end_actions=[seen]))
    outer(outer(parts.counter(), data, 5, train_epochs=3)[0], data, train_epochs=3)
    assert seen.steps == [5, 10, 15]


def test_each_call_evaluates_its_own_data_on_its_own_schedule():
    seen = parts.Seen()
    outer = jl.OuterLoop(jl.TrainLoop(parts.adder()), [jl.EvalLoop(parts.reader(), (), [seen])])
    for _ in range(2):
        state, _ = outer(parts.counter(), parts.numbers(4), 4, 1, [jl.EvalSpec([1], eval_loop_interval=3)])
    assert seen.steps == [3, 4, 3, 4]
    assert outer(state, parts.numbers(4), 4, 1, [jl.EvalSpec([7])])[1].evals["eval"].summary() == {"value": 7}


def test_a_run_of_ones_own_keeps_the_limits_the_weights_and_the_guard():
    class Own(jl.TrainLoop):
        def run(self, state, dataset, num_steps=None):
            losses = []
            for batch in dataset:
                state, outputs = self.step(state, batch)
                losses.append(outputs["loss"])
            return state, {"loss": losses}

    data = jl.data.ArrayLoader(np.arange(10.0), 4, repeat=True)
    assert run(data, loop=Own, train_total_examples=10)[1].summary() == {"loss": 4.5}
    with pytest.raises(jl.NonFiniteError, match="step 2"):
        run([np.ones(1), np.full(1, np.nan)], loop=Own)


def test_ctrl_c_while_reading_ahead_is_not_lost(monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)

    def data():
        yield from parts.numbers(8)
        raise KeyboardInterrupt

    def stop(state, outputs):
        raise jl.StopTraining

    data.is_fixed = True
    with pytest.raises(KeyboardInterrupt):
        run(data, 99, 5, actions=[stop])


def test_a_stop_before_a_loops_first_step_and_a_log_on_the_step(tmp_path):
    def stop(state, outputs):
        raise jl.StopTraining

    stop.interval, log = 11, jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), interval=4)
    assert run(parts.numbers(30), 30, 5, step=parts.adder(begin_actions=[stop], end_actions=[log]))[2] == [5, 10]
    assert [(row["step"], row["train/loss"]) for row in parts.read_log(tmp_path)] == [(4, 3), (8, 7), (10, 9)]


def test_the_loops_count_for_a_state_without_a_step(said):
    outer = jl.OuterLoop(jl.TrainLoop(jl.FunctionStep(lambda total, batch: (total + batch.sum(), None))))
    total, outputs = outer(0.0, parts.numbers(9), 5, 2)
    assert (total, outputs.step) == (10, 5)
    assert outer(total, parts.numbers(9), 5, 2)[0] == 10
    assert said("nothing to train")


def test_the_life_cycle_of_an_action_on_a_failure():
    events = []

    class Watching(jl.Action):
        def __call__(self, state, outputs):
            events.append(outputs.step)

        def on_run_begin(self, run):
            events.append(("begin", dict(run.limits)))

        def on_run_end(self, run):
            events.append(("end", run.stop_reason))

        def flush(self):
            events.append("flush")

    def failing():
        yield from parts.numbers(5)
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        run(failing(), 9, 2, actions=[Watching()])
    assert events == [("begin", {"steps": 9}), 2, 4, ("end", None), "flush"]


def evaluator(**options):
    return jl.EvalLoop(parts.reader(), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: run(parts.numbers(9), 9, step=jl.FunctionStep(lambda s, b: (s, None))), "from 0 to 0 in 1 step"),
        (lambda: run([], 9), "no batches"),
        (lambda: run(None, 9), "train_dataset"),
        (lambda: run(iter([1]), train_epochs=2), "read only once"),
        (lambda: run([1], 9, 0), "`train_loop_steps` must be 1 or more"),
        (lambda: run([1], 9, interval=0), "`eval_loop_interval` must be 1 or more"),
        (lambda: run([1], 9, interval=jl.Every(epochs=1)), "needs `train_epochs`"),
        (lambda: run([1], train_steps=3), "train_steps"),
        (lambda: jl.Every(steps=-1), "1 or more"),
        (lambda: jl.Every(seconds=0), "more than 0"),
        (lambda: jl.Every(steps=1, seconds=1), "exactly one"),
        (lambda: parts.Seen(0.5), "whole number or an `Every"),
        (lambda: jl.OuterLoop(None, [evaluator()])({}), r"1 eval loop.*0 eval spec"),
        (lambda: jl.OuterLoop(parts.adder()), r"TrainLoop\(step\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_run_compiles_its_train_step_once_resumed_or_not(tmp_path, monkeypatch, said):
    monkeypatch.setenv("JAXLOOP_LOG_COMPILES", "1")
    for total in (20, 45):
        step, _, state = parts.build()
        with caught_compilations() as names:
            jl.OuterLoop(jl.TrainLoop(step), None, jl.CheckpointSpec(tmp_path))(
                state, parts.loader(repeat=True), total, 6
            )
        assert names.count("jit(steps)") == 2  # The second is for the short last batch.
    assert len(said("train step was compiled")) == 4


@contextlib.contextmanager
def caught_compilations():
    names = []

    def listener(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
