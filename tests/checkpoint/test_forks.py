"""Milestones, and runs that start from another run's step."""

import contextlib

import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._cli import main
from jaxloop.distributed import _initialize
from tests import parts
from tests.checkpoint.test_faults import Crash, crash, fit, steps
from tests.checkpoint.test_files import damage, files
from tests.checkpoint.test_resume import at


def train(directory, total, optimizer=None, lazy=False, writer=None, **options):
    """Dropout, shuffling and Adam, in loops of 4 steps that are logged in pairs."""
    step, _, state = parts.build(optimizer=optimizer or optax.adamw(0.03))
    log = jl.SummaryAction(writer or jl.writers.JsonlWriter(directory), 2)
    outer = jl.OuterLoop(jl.TrainLoop(step, end_actions=[log]), [], jl.CheckpointSpec(directory / "ck", **options))
    return outer((lambda: state) if lazy else state, parts.loader(24, shuffle=True, repeat=True), total, 4)[0]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_fork_equals_the_unbroken_run(tmp_path, said, capsys, lazy):
    expected = train(tmp_path / "main", 24, keep=1, keep_every=jl.Every(steps=7))
    assert steps(tmp_path / "main") == [7, 14, 21, 24]
    before = files(tmp_path / "main")
    for total in (16, 24):
        state = train(tmp_path / "fork", total, lazy=lazy, keep=1, start_from=tmp_path / "main/ck/7")
    parts.assert_same(state, expected)
    assert parts.read_log(tmp_path / "fork") == parts.read_log(tmp_path / "main")
    assert files(tmp_path / "main") == before
    assert len(said("Starting from")) == len(said("Resuming from step 16")) == 1
    for name in ("main", "fork"):
        main(["inspect", str(tmp_path / name / "ck")])
    printed = capsys.readouterr().out
    assert printed.count("(milestone)") == 3 and printed.count(f"is a fork of {tmp_path}/main/ck/7.") == 1


@pytest.mark.parametrize(
    "make",
    [
        optax.adamw,
        optax.sgd,
        optax.inject_hyperparams(optax.adam),
        lambda rate: optax.MultiSteps(optax.sgd(rate), 2).gradient_transformation(),
    ],
)
def test_a_fork_can_cool_a_constant_rate_down(tmp_path, make):
    schedule = optax.linear_schedule(1 / 32, 0, 8, transition_begin=8)
    train(tmp_path / "main", 8, make(1 / 32))
    cooled = train(tmp_path / "fork", 24, make(schedule), start_from=tmp_path / "main/ck")
    parts.assert_close(cooled, train(tmp_path / "whole", 24, make(schedule)))
    assert train(tmp_path / "again", 28, make(1 / 32), start_from=tmp_path / "fork/ck").step == 28


def test_a_fork_does_not_log_to_the_other_runs_tracker(tmp_path):
    class Tracker(jl.writers.ConsoleWriter):
        def __init__(self, key):
            super().__init__()
            self.key = key

        def get_state(self):
            return self.key

        def set_state(self, saved):
            self.key = saved

    train(tmp_path / "main", 4, writer=Tracker("main"))
    for total, key in (8, "fork"), (12, "new"):
        train(tmp_path / "fork", total, writer=(tracker := Tracker(key)), start_from=tmp_path / "main/ck")
        assert tracker.key == "fork"


def test_a_fork_passes_over_damage_and_leaves_it(tmp_path, said):
    fit(tmp_path / "main", 3)
    damage(tmp_path / "main/ck/3")
    assert fit(tmp_path / "fork", 5, start_from=tmp_path / "main/ck")["total"] == 10
    assert said("Step 2 is used instead") and steps(tmp_path / "main") == [1, 2, 3]
    assert checkpoint.Checkpoint.find(tmp_path / "fork/ck").manifest.forked_from == str(tmp_path / "main/ck/2")


def test_a_milestone_stays_whatever_comes_later(tmp_path):
    with pytest.raises(Crash):
        fit(tmp_path, 9, at(4, crash), interval=99, keep=1, keep_every=jl.Every(examples=4))
    for total in (4, 7):
        fit(tmp_path, total, keep=1)
    assert checkpoint.reasons_to_keep(tmp_path / "ck") == {4: ["milestone"], 7: ["latest"]}


def test_a_checkpointer_that_is_used_alone_keeps_milestones(tmp_path):
    with jl.Checkpointer(jl.CheckpointSpec(tmp_path, keep=1, keep_every=jl.Every(steps=5))) as saver:
        for step in (2, 4, 6, 8, 10, 12):
            saver.save(jl.run.Snapshot({"w": np.ones(1)}, jl.schedule.Clock(steps=step)))
    assert checkpoint.steps(tmp_path) == [6, 10, 12]


def test_mistakes(tmp_path):
    fit(tmp_path / "main", 3)
    for options, message in [
        ({"keep_every": 100}, r"must be an `Every`"),
        ({"keep_every": jl.Every(steps=2), "interval": None}, "never saves"),
        ({"start_from": tmp_path / "ck/2"}, "Give the fork a new one"),
        ({"start_from": tmp_path / "main/ck/9"}, "has the steps 1, 2, 3"),
        ({"start_from": tmp_path / "main"}, "holds no checkpoint. Did you mean .*main/ck"),
        ({"start_from": tmp_path / "main/ck/3"}, "`start_from` holds step 3, which is past"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            fit(tmp_path, 2, **options)


@pytest.mark.parametrize(("tasks", "warnings"), [(2, 1), (16, 0)])
def test_a_slurm_task_with_one_of_its_nodes_gpus_is_warned(said, tasks, warnings):
    numbers = {"SLURM_GPUS_ON_NODE": 8, "SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": 0}
    _initialize._warn_of_idle_gpus({name: str(number) for name, number in numbers.items()})
    assert len(said("--ntasks-per-node=8")) == warnings


@pytest.mark.parametrize(("error", "outcome"), [(Crash, "failed"), (jl.Preempted, "preempted"), (None, "finished")])
def test_a_writer_is_told_how_the_run_ended(tmp_path, error, outcome):
    class Listener(jl.writers.ConsoleWriter):
        def set_outcome(self, outcome):
            outcomes.append(outcome)

    def end():
        raise error or jl.StopTraining

    outcomes = []
    with jl.writers.BackgroundWriter(Listener()) as writer, contextlib.suppress(Crash, jl.Preempted):
        fit(tmp_path, 3, jl.SummaryAction(writer), at(2, end))
    assert ["finished", *outcomes][-1] == outcome


def test_keep_every_protects_steps_that_were_saved_without_it(tmp_path):
    fit(tmp_path, 4, keep=None)
    fit(tmp_path, 5, keep=1, keep_every=jl.Every(steps=2))
    assert checkpoint.reasons_to_keep(tmp_path / "ck") == {2: ["milestone"], 4: ["milestone"], 5: ["latest"]}


def test_a_fork_may_not_save_into_its_source_and_says_if_that_has_changed(tmp_path, said):
    fit(tmp_path / "main", 3)
    with pytest.raises(ValueError, match="which `start_from` reads"):
        fit(tmp_path, 5, jl.CheckpointAction(tmp_path / "main/ck"), start_from=tmp_path / "main/ck/1")
    for step in (1, 1, 2):
        fit(tmp_path, 5, start_from=tmp_path / f"main/ck/{step}")
    assert steps(tmp_path / "main") == [1, 2, 3] and len(said("`start_from` is ignored")) == 1
