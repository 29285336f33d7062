"""Outer loops that users write from the public parts."""

import gc
import itertools
import os
import signal
import weakref

import jax
import numpy as np
import pytest

import jaxloop as jl
from jaxloop.run import Request, Snapshot
from jaxloop.schedule import Clock, Trigger
from tests import parts


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    raise OSError("boom")


def evaluation_first(run, state, train, evaluate):
    while True:
        evaluate(state)
        run.commit(state)
        if run.stop_reason:
            return state
        state = train(state)


def training_first(run, state, train, evaluate):
    while not run.stop_reason:
        state = train(state)
        evaluate(state)
        run.commit(state)
    return state


def without_commits(run, state, train, evaluate):
    while not run.stop_reason:
        state = train(state)
        evaluate(state)
    return state


def mix(state, batch):
    """The order of the batches shows in the total."""
    return {"step": state["step"] + 1, "total": state["total"] / 2 + batch.sum()}, {"loss": batch.mean()}


MIX = jl.FunctionStep(mix)
READ = jl.FunctionStep(lambda state, batch: {"total": state["total"] + batch.sum()}, train=False)


class Plan:
    """Interrupts a run at given places and steps, each once."""

    def __init__(self, *events):
        self.events = list(events)

    def at(self, place, step):
        if self.events and self.events[0][:2] == (place, step):
            self.events.pop(0)[2]()

    def action(self, place):
        return lambda state, outputs: self.at(place, int(state["step"]))

    def __call__(self, state, outputs):
        pass

    def on_run_begin(self, run):
        for place, step, _ in self.events[:1]:
            if place == "step" and step > run.clock.steps:
                run.call_at(step, lambda step=step: self.at("step", step))


def fit(directory, body=training_first, plan=None, total=47, step=None, interval=jl.Every(steps=8)):  # noqa: B008
    plan = plan or Plan()
    writer = jl.writers.JsonlWriter(directory)
    train = jl.TrainLoop(MIX, end_actions=[jl.SummaryAction(writer, interval=2), plan, plan.action("train")])
    evaluate = jl.EvalLoop(READ, [plan.action("before eval")], [jl.SummaryAction(writer), plan.action("after eval")])
    data = jl.data.Stream(jl.data.ArrayLoader(np.arange(10.0), 3, shuffle=True, repeat=True))
    due = Trigger(jl.Every(steps=10))
    saver = jl.Checkpointer(jl.CheckpointSpec(directory / "ck", interval=interval, keep=None))
    monitors = [saver, jl.SignalHandler()]
    run = jl.RunContext([train, evaluate], data, limits={"steps": total}, monitors=monitors, components={"eval": due})

    def evaluate_if_due(state):
        if due.is_due(run.clock):
            evaluate(state, parts.numbers(2))
            due.done(run.clock)

    state = parts.counter()
    if snapshot := saver.load(like=state, step=step):
        state = run.restore(snapshot)
    with run.running(state):
        state = body(run, state, lambda state: train(state, data, 6)[0], evaluate_if_due)
    return state, parts.read_log(directory), run.stop_reason, run.clock.examples, run.clock.epochs


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"))


def test_an_unbroken_run_is_the_plain_loop(unbroken):
    state, log, reason, examples, epochs = unbroken
    expected = parts.counter()
    for batch in itertools.islice(jl.data.ArrayLoader(np.arange(10.0), 3, shuffle=True, repeat=True), 47):
        expected, _ = mix(expected, batch.astype(np.float32))
    assert state == expected
    assert [row["step"] for row in log if "train/loss" in row] == [12, 24, 36, 47]
    assert [row["step"] for row in log if "eval/total" in row] == [12, 24, 30, 42]
    assert (reason, examples, epochs) == ("completed", 119, 11)


@pytest.mark.parametrize("body", [evaluation_first, training_first, without_commits])
def test_interruptions_anywhere_change_nothing(body, unbroken, tmp_path):
    plan = Plan(
        ("step", 1, terminate),
        ("step", 11, terminate),  # The evaluation's multiple has passed, but its loop has not ended.
        ("train", 12, fail),
        ("before eval", 12, terminate),
        ("after eval", 12, fail),
        ("train", 18, terminate),
        ("after eval", 24, terminate),
        ("step", 30, fail),
        ("before eval", 42, fail),
        ("train", 47, terminate),
    )
    while plan.events:
        with pytest.raises((jl.Preempted, OSError)):
            fit(tmp_path, body, plan)
    for _ in range(2):
        assert fit(tmp_path, body) == unbroken


@pytest.mark.parametrize("step", [8, 24, 40])
def test_going_back_to_an_earlier_checkpoint(step, unbroken, tmp_path, said):
    fit(tmp_path)
    assert fit(tmp_path, step=step) == unbroken
    assert jl.checkpoint.steps(tmp_path / "ck/superseded") == [s for s in (16, 24, 32, 40, 47) if s > step]
    with pytest.raises(jl.errors.CheckpointError, match=r"no step 9\. Its steps are \[8, 16"):
        fit(tmp_path, step=9)


def test_an_integer_interval_counts_train_loops(tmp_path):
    fit(tmp_path, interval=3)
    assert jl.checkpoint.steps(tmp_path / "ck") == [18, 36, 47]
    assert (tmp_path / "ck/STOPPED").read_text() == "completed at step 47\n"


class Recording:
    """A monitor of the user's own, which takes a snapshot at a step and may ask for more there."""

    def __init__(self, step, request=Request.CALLBACK):
        self.step = step
        self.request = request
        self.snapshots = []

    def deadline(self, clock):
        return {"steps": self.step} if clock.steps < self.step else {}

    def poll(self, clock):
        return self.request if clock.steps == self.step and not self.snapshots else Request.NONE

    def handle(self, agreed, snapshot):
        self.snapshots.append(snapshot())


def summing(*monitors, data=None, total=20, **options):
    train = jl.TrainLoop(parts.adder())
    data = jl.data.Stream(parts.numbers(30) if data is None else data)
    return jl.RunContext([train], data, limits={"steps": total}, monitors=monitors, **options), train, data


def to_the_end(run, train, data, state, steps=10):
    lengths = []
    with run.running(state):
        while not run.stop_reason:
            state, outputs = train(state, data, steps)
            lengths.append(outputs.num_steps)
            run.commit(state)
    return state, lengths


def test_a_snapshot_in_memory_takes_the_same_objects_back():
    monitor = Recording(13)
    run, train, data = summing(monitor)
    state, _ = to_the_end(run, train, data, parts.counter())
    (snapshot,) = monitor.snapshots
    assert (snapshot.state, snapshot.clock.steps, snapshot.position.taken) == ({"step": 13, "total": 78}, 13, 13)
    assert to_the_end(run, train, data, run.restore(snapshot)) == (state, [10])
    assert train.loop_count == 2


@pytest.mark.parametrize(
    ("asked", "lengths", "reason"), [(Request.END_LOOP, [10, 3, 7], "completed"), (Request.STOP, [10, 3], "stopped")]
)
def test_a_monitor_ends_a_loop_or_the_run(asked, lengths, reason):
    run, train, data = summing(Recording(13, asked))
    state, found = to_the_end(run, train, data, parts.counter())
    assert (found, run.stop_reason, state["total"]) == (lengths, reason, sum(range(sum(lengths))))


def test_a_monitor_asks_for_a_save(tmp_path):
    saver = jl.Checkpointer(jl.CheckpointSpec(tmp_path, interval=99))
    to_the_end(*summing(saver, Recording(13, Request.SAVE)), parts.counter())
    assert jl.checkpoint.steps(tmp_path) == [13, 20]


def test_the_time_comes_from_the_given_function():
    now = [100.0]

    def step(state, batch):
        now[0] += 1
        return parts.add(state, batch)

    train, data = jl.TrainLoop(step), jl.data.Stream(parts.numbers(30))
    run = jl.RunContext([train], data, limits={"seconds": 7}, loop_ends=[jl.Every(seconds=3)], now=lambda: now[0])
    assert to_the_end(run, train, data, parts.counter(), None)[1] == [3, 3, 1]
    assert (run.stop_reason, run.clock.seconds) == ("time_limit", 7)


@pytest.mark.parametrize(("limits", "epochs"), [({"epochs": 3}, None), ({}, 3)])
def test_epochs_as_a_limit_or_on_the_stream(limits, epochs, said):
    train, data = jl.TrainLoop(parts.adder()), jl.data.Stream(parts.numbers(5), epochs)
    run = jl.RunContext([train], data, limits=limits)
    assert to_the_end(run, train, data, parts.counter())[1] == [10, 5]
    assert (run.stop_reason, run.clock.epochs, said()) == ("completed", 3, [])


def test_batches_may_be_mapped_on_their_way_to_the_loop(tmp_path, said):
    def launch(total):
        saver = jl.Checkpointer(jl.CheckpointSpec(tmp_path))
        run, train, data = summing(saver, data=jl.data.ArrayLoader(np.arange(30.0), 1), total=total)
        snapshot = saver.load(like=parts.counter())
        state = run.restore(snapshot) if snapshot else parts.counter()
        return to_the_end(run, train, (2 * batch for batch in data), state)[0]

    launch(13)
    assert launch(25)["total"] == 2 * sum(range(25))
    assert said() == [f"Resuming from step 13 of {tmp_path}."]


def test_reading_the_stream_between_loops_gives_the_next_batch():
    run, train, data = summing(data=jl.data.ArrayLoader(np.arange(30.0), 1))
    with run.running(parts.counter()):
        state, _ = train(parts.counter(), data, 3)
        assert data.num_ahead > 0
        assert next(data) == 3
        assert train(state, data, 2)[1]["loss"] == [4, 5]


def test_the_last_evaluation_is_logged_off_its_interval_after_a_restart(tmp_path):
    def launch(directory, leave=None):
        train = jl.TrainLoop(parts.adder())
        log = jl.SummaryAction(jl.writers.JsonlWriter(directory), interval=2)
        evaluate, data = jl.EvalLoop(READ, end_actions=[log]), jl.data.Stream(parts.numbers(9))
        saver = jl.Checkpointer(jl.CheckpointSpec(directory / "ck"))
        run = jl.RunContext([train, evaluate], data, limits={"steps": 9}, monitors=[saver])
        snapshot = saver.load(like=parts.counter())
        state = run.restore(snapshot) if snapshot else parts.counter()
        with run.running(state):
            training_first(run, state, lambda s: train(s, data, 3)[0], lambda s: evaluate(s, parts.numbers(1)))
            if leave:
                leave()
        return parts.read_log(directory)

    with pytest.raises(OSError, match="boom"):
        launch(tmp_path / "cut", fail)
    expected = [{"step": 6, "eval/total": 15}, {"step": 9, "eval/total": 36}]
    assert launch(tmp_path / "cut") == launch(tmp_path / "straight") == expected


def test_a_finished_run_holds_on_to_nothing():
    class Batches:
        def __iter__(self):
            return itertools.repeat(np.ones(1))

    gc.collect()
    gc.disable()
    try:
        batches = Batches()
        run, train, data = summing(Recording(99), data=batches)
        state, _ = to_the_end(run, train, data, jax.device_put(parts.counter()))
        references = [weakref.ref(batches), weakref.ref(run), weakref.ref(state["total"])]
        del batches, run, data, state
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_checkpointer_alone(tmp_path):
    stream = jl.data.Stream(parts.numbers(9))
    with jl.Checkpointer(jl.CheckpointSpec(tmp_path, keep=1, best="loss")) as saver:
        assert saver.load(like=parts.counter()) is None
        state = parts.counter()
        for loss in (3, 1, 2):
            state, _ = parts.add(state, next(stream))
            saver.save(Snapshot(state, Clock(state["step"]), stream.position, {"best": (loss,)}), {"loss": loss})
    assert jl.checkpoint.steps(tmp_path) == [2, 3]
    snapshot = saver.load(like=parts.counter())
    stream = jl.data.Stream(parts.numbers(9))
    stream.seek(snapshot.position)
    assert (snapshot.state, snapshot.components, next(stream)) == (state, {"best": (2,)}, 3)


def test_a_signal_handler_alone():
    earlier = signal.getsignal(signal.SIGTERM)
    seen = []
    with pytest.raises(jl.Preempted), jl.SignalHandler() as signals:
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.raise_signal(number)
            seen.append(signals.requested)
            signals.handle(Request.SAVE)
    assert seen == [Request.SAVE, Request.TERMINATE]
    assert signal.getsignal(signal.SIGTERM) == earlier
    with signals:
        assert not signals.requested


def test_a_signal_without_a_checkpointer_hands_over_the_state():
    train = jl.TrainLoop(parts.adder(end_actions=[lambda state, outputs: outputs.step == 4 and terminate()]))
    data = jl.data.Stream(parts.numbers(9))
    with pytest.raises(jl.Preempted) as caught:
        to_the_end(jl.RunContext([train], data, monitors=[jl.SignalHandler()]), train, data, parts.counter())
    assert caught.value.state == {"step": 4, "total": 6}


def within(body, *monitors):
    run, train, data = summing(*monitors, total=5)
    with run.running(parts.counter()):
        body(run, train, data, parts.counter())


def after_a_caught_error(run, train, data, state):
    with pytest.raises(TypeError, match="text"):
        train({**state, "text": "a"}, data, 1)
    run.commit(state)


def without_restoring(directory):
    for _ in range(2):
        to_the_end(*summing(jl.Checkpointer(jl.CheckpointSpec(directory))), parts.counter())


class Wrong(Recording):
    def poll(self, clock):
        return True


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: jl.RunContext([], parts.numbers(2)), r"data\.Stream\(dataset\)"),
        (lambda d: jl.RunContext([parts.adder()]), "holds a FunctionStep"),
        (lambda d: jl.RunContext([jl.TrainLoop(MIX), jl.TrainLoop(MIX, name="b")]), "one train loop"),
        (lambda d: jl.RunContext([jl.EvalLoop(READ), jl.EvalLoop(READ)]), "2 loops are named 'eval'"),
        (lambda d: jl.RunContext([], limits={"step": 3}), "unit 'step'"),
        (lambda d: jl.RunContext([], limits=3), "must be a dict"),
        (lambda d: jl.RunContext([], monitors=[jl.SignalHandler]), r"such as `SignalHandler\(\)`"),
        (lambda d: jl.RunContext([], monitors=[jl.ProgressAction()]), "Actions belong on a loop"),
        (lambda d: jl.RunContext([], components={"eval": jl.Every(steps=2)}), "`get_state` and `set_state`"),
        (lambda d: summing(components={"eval": Trigger(jl.Every(epochs=1))}), r"Stream\(epochs="),
        (lambda d: jl.Checkpointer(d), r"CheckpointSpec\(directory\)"),
        (lambda d: jl.Checkpointer(jl.CheckpointSpec(d)).save(parts.counter()), "`checkpoint.save`"),
        (lambda d: summing()[0].restore(None), "if snapshot :="),
        (lambda d: summing()[0].commit(parts.counter()), "with run.running"),
        (without_restoring, r"holds step 20, but the run starts at step 0.*run\.restore"),
        (lambda d: within(lambda run, train, data, state: train(state, parts.numbers(9))), "Pass it the `Stream`"),
        (lambda d: within(lambda run, train, data, state: [train(state, data, 2) for _ in "ab"]), "at step 0, but"),
        (lambda d: within(lambda run, train, data, state: train(train(state, data)[0], data)), "the run is over"),
        (lambda d: within(lambda run, train, data, state: run.restore(Snapshot(state, Clock()))), "Leave that block"),
        (lambda d: within(lambda run, train, data, state: train(state, data), Wrong(1)), "Wrong.poll must return"),
        (lambda d: within(after_a_caught_error), "error that was caught"),
    ],
)
def test_mistakes(mistake, message, tmp_path):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake(tmp_path)


def test_batches_from_elsewhere_are_reported(said):
    within(lambda run, train, data, state: train(state, iter(parts.numbers(9)), 3), Recording(99))
    assert len(said("do not come from the run's training data")) == 1
