"""Data that depends on the training: no batch is read before the user's code that comes before it has run."""

import itertools

import numpy as np
import pytest

import jaxloop as jl
from tests import engine, parts

STEP = parts.adder()


class Board:
    """The user's code posts the step, and each batch holds the step that was posted last."""

    def __init__(self):
        self.step = 0

    def post(self, state, outputs=None):
        self.step = int(state["step"])

    def batches(self, count=None):
        for _ in itertools.islice(itertools.count(), count):
            yield np.array([self.step], np.float32)


def losses_of(seen):
    return [loss for outputs in seen.outputs for loss in outputs["loss"]]


def posted_every(period, total):
    return [step - step % period for step in range(total)]


@pytest.mark.parametrize("steps_per_call", ["auto", 1])
@pytest.mark.parametrize("place", ["begin action", "end action", "end hook", "eval action", "step action"])
def test_each_batch_sees_the_code_before_it(place, steps_per_call):
    board = Board()
    losses = []

    class Hooked(jl.TrainLoop):
        def end(self, state, outputs):
            board.post(state)
            return state, outputs

    def on_step(state, outputs):
        board.post(state)

    on_step.interval = 4
    step = parts.adder(end_actions=[on_step]) if place == "step action" else STEP
    loop = (Hooked if place == "end hook" else jl.TrainLoop)(
        step,
        begin_actions=[board.post] * (place == "begin action"),
        end_actions=[board.post] * (place == "end action"),
        steps_per_call=steps_per_call,
    )
    evaluate = jl.EvalLoop(parts.reader(), end_actions=[board.post] * (place == "eval action"))

    def noted():
        for batch in board.batches():
            losses.append(batch[0])
            yield batch

    loop_steps = 12 if place == "step action" else 4
    state, _ = jl.OuterLoop(loop, [evaluate])(parts.counter(), noted(), 24, loop_steps, [jl.EvalSpec(parts.numbers(1))])
    assert (losses, state["total"]) == (posted_every(4, 24), sum(posted_every(4, 24)))


@pytest.mark.parametrize("when", ["before commit", "after commit"])
def test_each_batch_sees_the_code_of_ones_own_outer_loop(when):
    board = Board()
    train = jl.TrainLoop(STEP)
    data = jl.data.Stream(board.batches())
    run = jl.RunContext([train], data, limits={"steps": 24})
    state = parts.counter()
    losses = []
    with run.running(state):
        while not run.stop_reason:
            state, outputs = train(state, data, 4)
            losses += outputs["loss"]
            if when == "before commit":
                board.post(state)
            run.commit(state)
            board.post(state)
    assert losses == posted_every(4, 24)


def test_the_next_epoch_is_not_opened_before_the_actions_of_the_last():
    board = Board()
    seen = parts.Seen()
    loop = jl.TrainLoop(STEP, end_actions=[board.post, seen])
    _, outputs = jl.OuterLoop(loop)(parts.counter(), lambda: iter(list(board.batches(3))), train_epochs=4)
    assert (losses_of(seen), seen.steps, outputs.stop_reason) == (posted_every(3, 12), [3, 6, 9, 12], "completed")


@pytest.mark.parametrize("epochs", [None, 2])
def test_data_of_unknown_length_that_ends_with_a_loop(epochs):
    seen = parts.Seen()
    loop = jl.TrainLoop(STEP, end_actions=[seen])
    _, outputs = jl.OuterLoop(loop)(parts.counter(), lambda: iter(parts.numbers(8)), None, 4, train_epochs=epochs)
    assert seen.steps == ([4, 8, 12, 16] if epochs else [4, 8])
    assert (outputs["loss"], loop.loop_count) == ([4, 5, 6, 7], len(seen.steps))
    assert outputs.stop_reason == ("completed" if epochs else "data_exhausted")


def test_ones_own_loop_over_a_list_gets_no_empty_outputs():
    train = jl.TrainLoop(STEP)
    data = jl.data.Stream(parts.numbers(8))
    run = jl.RunContext([train], data)
    state = parts.counter()
    lengths = []
    with run.running(state):
        while not run.stop_reason:
            state, outputs = train(state, data, 4)
            lengths.append(outputs.num_steps)
            run.commit(state)
    assert (lengths, run.stop_reason) == ([4, 4], "data_exhausted")


class Mix:
    """Its batches depend on a weight, which is part of its state."""

    def __init__(self):
        self.weight = 0.0
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield np.array([self.weight * self.count], np.float32)

    def get_state(self):
        return {"weight": self.weight, "count": self.count}

    def set_state(self, saved):
        self.weight, self.count = saved["weight"], saved["count"]


@pytest.mark.parametrize("place", ["loop", "step end", "step begin"])
@pytest.mark.parametrize("cut", [10, 11, 15, 20])
def test_what_an_action_does_to_the_datasets_state_is_saved(place, cut, tmp_path):
    def fit(total, spec):
        data = Mix()

        def reweight(state, outputs):
            data.weight += 1

        def reweight_on_tens(state, outputs):
            if outputs.step % 10 == 0:
                reweight(state, outputs)

        reweight.interval = 10
        on_step = {"step end": {"end_actions": [reweight]}, "step begin": {"begin_actions": [reweight]}}
        loop = jl.TrainLoop(parts.adder(**on_step.get(place, {})), end_actions=[reweight_on_tens] * (place == "loop"))
        return jl.OuterLoop(loop, None, spec)(parts.counter(), data, total, 10)[0]["total"]

    fit(cut, jl.CheckpointSpec(tmp_path))
    assert fit(30, jl.CheckpointSpec(tmp_path)) == fit(30, None) == sum(i // 10 * (i + 1) for i in range(30))


def test_an_action_that_is_repeated_after_a_restart_finds_the_saved_dataset(tmp_path):
    def fit(fails):
        data = Mix()

        def reweight(state, outputs):
            if fails and outputs.step == 20:
                raise OSError
            data.weight += 1

        loop = jl.TrainLoop(STEP, end_actions=[reweight])
        return jl.OuterLoop(loop, None, jl.CheckpointSpec(tmp_path))(parts.counter(), data, 30, 10)[0]["total"]

    with pytest.raises(OSError):
        fit(fails=True)
    assert fit(fails=False) == sum(i // 10 * (i + 1) for i in range(30))


@pytest.mark.parametrize("is_fixed", [True, False])
def test_fixed_data_and_built_in_actions_allow_reading_one_loop_ahead(is_fixed, monkeypatch):
    engine.set_pace(monkeypatch, 1e-4)
    read = []
    ahead = []

    def data():
        for batch in parts.numbers(50):
            read.append(batch)
            yield batch

    class Writer:
        def write_scalars(self, step, scalars):
            ahead.append(len(read) - step)

    data.is_fixed = is_fixed
    actions = [jl.SummaryAction(Writer()), *[parts.Seen()] * is_fixed]
    jl.OuterLoop(jl.TrainLoop(STEP, end_actions=actions))(parts.counter(), data, 40, 10)
    assert ahead == [10, 10, 10, 0]


def test_a_hang_in_the_loader_loses_no_loop_before_it(tmp_path, monkeypatch):
    """The loader calls what a watchdog would."""
    engine.set_pace(monkeypatch, 1e-4)
    watchdog = parts.Seen(interval=1000)
    runs = []
    watchdog.on_run_begin = runs.append
    saved = []

    def data():
        yield from parts.numbers(25)
        runs[0].rescue()
        saved.extend(jl.checkpoint.steps(tmp_path))

    data.is_fixed = True
    spec = jl.CheckpointSpec(tmp_path, interval=jl.Every(seconds=1e6))
    jl.OuterLoop(jl.TrainLoop(STEP, end_actions=[watchdog]), None, spec)(parts.counter(), data, 100, 10)
    assert saved == [20]
