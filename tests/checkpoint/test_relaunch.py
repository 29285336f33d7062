"""Runs that are launched again with other data, a second directory, or hooks of their own."""

import itertools
import time

import numpy as np
import pytest

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop.outer_loop import _outer_loop
from tests import parts
from tests.checkpoint.test_resume import Counting, at, outer, saved, terminate


def endless():
    return (np.array([i], np.float32) for i in itertools.count())


def cut_at(step):
    return parts.adder(end_actions=[at(step, terminate)])


def test_a_new_state_without_a_step_does_not_replace_the_checkpoint(tmp_path):
    run = outer(tmp_path, step=jl.FunctionStep(lambda state, batch: ({"w": state["w"] + 1}, None)))
    data = parts.numbers(20)
    for _ in range(2):
        state, _ = run({"w": 0.0}, data, 10, 5)
        assert state["w"] == checkpoint.restore(tmp_path, state)["w"] == 10
    assert run(state, data, 12, 5)[0]["w"] == 12


def test_a_second_directory_through_a_crash(tmp_path, said):
    def run(*actions):
        archive = jl.CheckpointAction(tmp_path / "archive", interval=3)
        return outer(tmp_path / "ck", actions=[archive, *actions], interval=2)(parts.counter(), endless(), 12, 1)

    run()
    for step in (10, 12):
        (tmp_path / f"ck/{step}").rename(tmp_path / str(step))
    run()
    assert [saved(tmp_path / "archive", step)["step"] for step in checkpoint.steps(tmp_path / "archive")] == [
        3,
        6,
        9,
        12,
    ]
    assert checkpoint.steps(tmp_path / "archive/superseded") == [9, 12]
    assert said("back at step 8")
    same = tmp_path / "same"
    with pytest.raises(ValueError, match="Move `keep=`"):
        outer(same, actions=[jl.CheckpointAction(same, keep=9)])(parts.counter(), endless(), 1)


def test_data_that_had_ended_can_be_made_longer(tmp_path):
    assert outer(tmp_path)(parts.counter(), parts.numbers(5), 9)[1].stop_reason == "data_exhausted"
    assert outer(tmp_path)(parts.counter(), endless(), 9)[0]["total"] == sum(range(9))


class Wrapping:
    """Its position goes back to 0 with the last batch."""

    place = 0

    def __iter__(self):
        for i in range(self.place, 5):
            self.place = (i + 1) % 5
            yield np.array([i], np.float32)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Passes:
    """The state of its iterator holds the number of passes."""

    count = 0

    def __iter__(self):
        self.count, self.place = self.count + 1, 0
        return Pass(self)


class Pass:
    def __init__(self, data):
        self.get_state, self.set_state, self.data = vars(data).copy, vars(data).update, data

    def __next__(self):
        if self.data.place == 5:
            raise StopIteration
        self.data.place += 1
        return np.array([self.data.count], np.float32)


@pytest.mark.parametrize("kind", [Wrapping, Passes, Counting])
@pytest.mark.parametrize("cut", [4, 5, 10])
def test_loaders_with_state_resume_at_the_end_of_an_epoch(kind, cut, tmp_path):
    with pytest.raises(jl.Preempted):
        outer(tmp_path, step=cut_at(cut), interval=99)(parts.counter(), kind(), train_epochs=3)
    state, outputs = outer(tmp_path, interval=99)(parts.counter(), kind(), train_epochs=3)
    expected = jl.OuterLoop(jl.TrainLoop(parts.adder()))(parts.counter(), kind(), train_epochs=3)
    assert (state, outputs["loss"]) == (expected[0], expected[1]["loss"])


def test_a_position_in_another_kind_of_data(tmp_path):
    outer(tmp_path)(parts.counter(), Passes(), 2)
    with pytest.raises(jl.errors.CheckpointError, match="does not fit this"):
        outer(tmp_path)(parts.counter(), jl.data.ArrayLoader(np.ones(9), 1), 4)


def test_a_run_that_is_one_loop_saves_by_time(tmp_path, monkeypatch):
    monkeypatch.setattr(_outer_loop, "_SAVES_WITHIN_ONE_LOOP", jl.Every(steps=4))
    outer(tmp_path)(parts.counter(), endless(), 10)
    assert checkpoint.steps(tmp_path) == [4, 8, 10]


def test_a_loop_that_steps_by_hand_leaves_on_a_signal(tmp_path):
    class Manual(jl.TrainLoop):
        def run(self, state, dataset, num_steps=None):
            for batch in itertools.islice(dataset, num_steps):
                state, _ = self.step(state, batch)
            return state, {}

    with pytest.raises(jl.Preempted):
        outer(tmp_path, step=cut_at(12), loop=Manual)(parts.counter(), endless(), 30, 10)
    assert checkpoint.steps(tmp_path) == [10]
    assert outer(tmp_path, loop=Manual)(parts.counter(), endless(), 30, 10)[0]["total"] == sum(range(30))


def test_a_hook_that_prefetches_warns(tmp_path, said):
    class Prefetching(jl.TrainLoop):
        def begin(self, state, dataset):
            return state, itertools.chain([next(dataset), next(dataset)], dataset)

    outer(tmp_path, loop=Prefetching)(parts.counter(), endless(), 8, 4)
    assert len(said("as a prefetcher does")) == 1


@pytest.mark.parametrize("interval", [3, jl.Every(steps=3)])
def test_step_logs_survive_a_signal_in_the_last_evaluation(interval, tmp_path):
    def run(directory, *actions):
        writer = jl.writers.JsonlWriter(directory)
        train = jl.TrainLoop(parts.adder(end_actions=[jl.SummaryAction(writer, interval)]))
        evaluate = jl.EvalLoop(parts.reader(end_actions=[jl.SummaryAction(writer), *actions]))
        spec = jl.CheckpointSpec(directory / "ck")
        jl.OuterLoop(train, [evaluate], spec)(parts.counter(), endless(), 8, 4, [jl.EvalSpec(parts.numbers(3))])
        return sorted(map(str, parts.read_log(directory)))

    with pytest.raises(jl.Preempted):
        run(tmp_path / "cut", at(8, terminate))
    assert run(tmp_path / "cut") == run(tmp_path / "cut") == run(tmp_path / "straight")


def test_files_in_a_steps_place_are_kept(tmp_path):
    outer(tmp_path, actions=[at(2, (tmp_path / "2").mkdir)])(parts.counter(), endless(), 2)
    assert saved(tmp_path)["step"] == 2
    (tmp_path / "4").mkdir()
    (tmp_path / "4/notes.txt").write_text("mine")
    with pytest.raises(jl.errors.CheckpointError, match=r"4 is in its place\. Move that away"):
        outer(tmp_path)(parts.counter(), endless(), 4)
    assert (tmp_path / "4/notes.txt").read_text() == "mine"


def test_an_interrupt_in_a_blocked_loader_is_raised_once(tmp_path):
    class Blocking:
        taken, blocks = 0, True

        def __iter__(self):
            return self

        def __next__(self):
            if self.taken == 7 and self.blocks:
                self.blocks = False
                terminate()
                time.sleep(60)
            self.taken += 1
            return np.ones(1)

    run, data = outer(tmp_path), Blocking()
    with pytest.raises(jl.Preempted):
        run(parts.counter(), data, 20, 5)
    assert run(parts.counter(), data, 20, 5)[0]["total"] == data.taken == 20


def test_state_that_follows_progress_is_saved_fresh(tmp_path):
    class Follower(parts.Seen):
        seen = 0

        def on_progress(self, clock):
            self.seen = clock.steps
            if clock.steps > 1:
                terminate()

        def get_state(self):
            return self.seen

        def set_state(self, seen):
            self.seen = seen

    with pytest.raises(jl.Preempted):
        outer(tmp_path, actions=[Follower()])(parts.counter(), endless(), 1000)
    outer(tmp_path, actions=[follower := Follower()])(parts.counter(), endless(), checkpoint.steps(tmp_path)[-1])
    assert follower.seen == checkpoint.steps(tmp_path)[-1] > 1
