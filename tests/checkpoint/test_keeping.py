"""Nothing is deleted, overwritten, moved or trained over unless the user's policy for that directory says so."""

import json
import random

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from tests import parts


def fit(directory, total, *actions, loop_steps=1, **options):
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(parts.adder(), end_actions=actions), [], jl.CheckpointSpec(directory, **options)
    )
    return outer_loop(parts.counter(), jl.data.ArrayLoader(np.arange(200.0), 1), total, loop_steps)[0]


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_stored_policy_holds_until_one_is_given(tmp_path):
    fit(tmp_path, 5, keep=None)
    fit(tmp_path, 5)
    fit(tmp_path, 6)
    assert checkpoint.steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    fit(tmp_path, 6, keep=4)
    fit(tmp_path, 7)
    assert checkpoint.steps(tmp_path) == [4, 5, 6, 7]


def test_steps_that_became_milestones_later_stay(tmp_path):
    fit(tmp_path, 3)
    fit(tmp_path, 4, keep_every=jl.Every(steps=2))
    fit(tmp_path, 7)
    assert checkpoint.steps(tmp_path) == [2, 4, 5, 6, 7]


def test_a_save_by_hand_is_never_pruned(tmp_path):
    state = fit(tmp_path, 2, keep=1)
    checkpoint.save(tmp_path, state)  # The run has saved the same state.
    checkpoint.save(tmp_path, {**state, "step": state["step"] + 1})
    fit(tmp_path, 6)
    assert checkpoint.steps(tmp_path) == [2, 3, 6]
    assert checkpoint.reasons_to_keep(tmp_path) == {2: ["saved by hand"], 3: ["saved by hand"], 6: ["latest"]}


def test_an_action_prunes_only_its_own_saves(tmp_path):
    checkpoint.save(tmp_path, parts.counter())
    loop = jl.TrainLoop(parts.adder(end_actions=[jl.CheckpointAction(tmp_path, keep=2)]))
    loop(parts.counter(), parts.numbers(4))
    assert checkpoint.steps(tmp_path) == [0, 3, 4]


@pytest.mark.parametrize("seed", range(2))
def test_random_launches_keep_what_a_plain_model_keeps(tmp_path, seed):
    draw = random.Random(seed)
    step, keep, periodic, by_hand = 0, 3, [], set()
    for _ in range(4):
        given = draw.choice([{}, {}, {"keep": None}, {"keep": 1}, {"keep": 2}])
        keep = given.get("keep", keep)
        periodic += range(step + 1, (step := step + draw.randint(1, 3)) + 1)
        state = fit(tmp_path, step, **given)
        periodic = periodic[-(keep or 0) :]
        assert checkpoint.steps(tmp_path) == sorted({*periodic, *by_hand})
        if draw.random() < 0.4:
            checkpoint.save(tmp_path, state)
            by_hand.add(periodic.pop())


def fit_until_stopped(directory, total=100, **options):
    """The evaluation's loss is lowest at step 50."""
    step = jl.FunctionStep(lambda state, x: {"loss": abs(state["step"] - 50.0)}, train=False)
    evaluate = jl.EvalLoop(step, end_actions=[jl.EarlyStoppingAction("loss", patience=3)])
    outer_loop = jl.OuterLoop(jl.TrainLoop(parts.adder()), [evaluate], jl.CheckpointSpec(directory, **options))
    data = jl.data.ArrayLoader(np.arange(200.0), 1)
    return outer_loop(parts.counter(), data, total, 10, [jl.EvalSpec(parts.numbers(1))])[0]


@pytest.mark.parametrize(
    ("options", "cut", "kept"),
    [({}, None, [50, 60, 70, 80]), ({"interval": jl.Every(seconds=600), "keep": 1}, 60, [50, 80])],
)
def test_the_step_that_an_early_stopper_chose_stays(tmp_path, said, options, cut, kept):
    if cut:
        fit_until_stopped(tmp_path, cut, **options)
    state = fit_until_stopped(tmp_path, **options)
    assert checkpoint.steps(tmp_path) == kept
    assert said("checkpoint.restore(directory, state, step=50)")
    assert checkpoint.restore(tmp_path, state, step="best")["total"] == sum(range(50))
    fit(tmp_path, 84, ignore_stop=True)
    assert checkpoint.reasons_to_keep(tmp_path)[50] == ["early stopping on eval/loss"]


@pytest.mark.parametrize("metric", ["accuracy", "reward", "neg_loss", "lossless_rate"])
def test_a_direction_is_not_guessed(tmp_path, metric):
    with pytest.raises(ValueError, match='best_mode="max"'):
        jl.CheckpointSpec(tmp_path, best=f"eval/{metric}")
    with pytest.raises(ValueError, match='mode="max"'):
        jl.EarlyStoppingAction(metric)
    for plain in ("eval/val_loss", "eval/top1_error", "eval/MSE"):
        assert jl.CheckpointSpec(tmp_path, best=plain).best == plain


@pytest.mark.parametrize(
    ("writer", "name"), [(jl.writers.JsonlWriter, "hparams.json"), (jl.writers.CsvWriter, "hparams.csv")]
)
def test_the_hyperparameters_of_another_run_are_set_aside(tmp_path, writer, name):
    for rate in (0.25, 0.25, 0.5, 0.75):
        last = writer(tmp_path)
        last.write_hparams({"rate": rate})
    last.write_hparams({"width": 8})
    older = files_in(tmp_path / "superseded")
    assert len(older) == 2
    assert b"0.25" in older[tmp_path / "superseded" / name]
    assert all(text in (tmp_path / name).read_text() for text in ("0.75", "width"))


def test_the_exports_of_another_run_are_set_aside(tmp_path):
    for total, scale in ((3, 1), (2, 10), (2, 100)):
        loop = jl.TrainLoop(parts.adder(end_actions=[jl.ExportAction(tmp_path)]))
        loop(parts.counter(), [scale * batch for batch in parts.numbers(total, 1)])

    def totals(directory):
        like = {"total": np.float32(0)}
        return sorted(
            float(checkpoint.import_weights(file, like, where="total")["total"]) for file in directory.glob("*.*")
        )

    assert totals(tmp_path) == [100, 300]
    assert totals(tmp_path / "superseded") == [1, 3, 6, 10, 30]


STATE = {"step": np.array(5, np.int32), "total": np.array(10, np.float32)}


@pytest.mark.parametrize(
    ("options", "item", "path"),
    [
        ({"step_prefix": "checkpoint"}, None, "checkpoint_5"),
        ({"step_format_fixed_length": 8}, None, "00000005"),
        ({}, "state", "5/state"),
    ],
)
def test_another_programs_checkpoints_are_neither_moved_nor_trained_over(tmp_path, options, item, path):
    theirs = tmp_path / "theirs"
    args = ocp.args.StandardSave(STATE)
    with ocp.CheckpointManager(theirs, options=ocp.CheckpointManagerOptions(**options)) as manager:
        manager.save(5, args=ocp.args.Composite(state=args, data=ocp.args.JsonSave({})) if item else args)
    before = files_in(theirs)
    for use in (lambda: fit(theirs, 8), lambda: checkpoint.restore(theirs, STATE)):
        with pytest.raises(CheckpointError, match=f"theirs/{path}.*start_from") as raised:
            use()
        assert not isinstance(raised.value, DamagedCheckpointError)
    assert {file: content for file, content in files_in(theirs).items() if content} == {
        file: content for file, content in before.items() if content
    }
    assert fit(tmp_path / "ours", 6, start_from=theirs / path)["step"] == 6


def test_such_a_step_after_ours_is_not_taken_for_damage(tmp_path):
    fit(tmp_path, 2)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.Composite(state=ocp.args.StandardSave(STATE)))
    with pytest.raises(CheckpointError, match="another program's"):
        fit(tmp_path, 8)
    assert checkpoint.steps(tmp_path) == [1, 2, 5]
    assert json.loads((tmp_path / "history.json").read_text())["attempts"][-1]["last_step"] == 2


def test_an_action_saves_no_weights_that_have_overflowed(tmp_path):
    def grow(state, x):
        return {"step": state["step"] + 1, "params": state["params"] * x[0]}, None

    loop = jl.TrainLoop(jl.FunctionStep(grow, end_actions=[jl.CheckpointAction(tmp_path, keep=1)]))
    with pytest.raises(jl.errors.NonFiniteError):
        loop({"step": 0, "params": np.float32(1)}, [np.full(1, 1e30, np.float32)] * 2)
    assert checkpoint.steps(tmp_path) == [1]
