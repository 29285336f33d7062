"""A log holds all steps, each once, and nothing that was not measured."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxloop as jl
from jaxloop import metrics, report, writers
from tests import parts


class Perplexity(metrics.Mean):
    def compute(self):
        return np.exp(super().compute())


def measuring(state, x):
    outputs = {
        "loss": x.mean(),
        "tokens": metrics.Sum(jnp.ones(32, int)),
        "max": metrics.Max(x),
        "std": metrics.Std(x),
        "odd": metrics.Mean(x, x % 2),
        "perplexity": Perplexity(x / 50),
    }
    return {"step": state["step"] + 1}, outputs


def logged(directory, batches, loop_steps, interval, actions=(), loop=jl.TrainLoop):
    log = jl.SummaryAction(writers.JsonlWriter(directory), interval)
    train = loop(jl.FunctionStep(measuring, end_actions=actions), end_actions=[log])
    evaluate = jl.EvalLoop(parts.reader())
    outer = jl.OuterLoop(train, [evaluate], jl.CheckpointSpec(directory / "checkpoints"))
    outer(
        {"step": 0},
        batches,
        len(batches),
        loop_steps,
        [jl.EvalSpec(batches[:1], eval_loop_interval=jl.Every(steps=18))],
    )
    return parts.read_log(directory)


def preempt_at(step):
    def action(state, outputs):
        if outputs.step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    return [action]


@pytest.mark.parametrize("cut", [None, 9, 18, 19, 42])
@pytest.mark.parametrize(("loop_steps", "interval"), [(None, jl.Every(steps=20)), (5, 4), (4, jl.Every(steps=20))])
def test_a_row_covers_all_steps_since_the_last(tmp_path, loop_steps, interval, cut):
    rng = np.random.default_rng(0)
    batches = [rng.integers(0, 100, rng.integers(1, 3)).astype(np.float32) for _ in range(47)]
    if cut:
        with pytest.raises(jl.errors.Preempted):
            logged(tmp_path, batches, loop_steps, interval, preempt_at(cut))
    rows = logged(tmp_path, batches, loop_steps, interval)
    assert [row["step"] for row in rows] == [20, 40, 47]
    for row, start in zip(rows, [0, 20, 40], strict=True):
        x = np.concatenate(batches[start : row["step"]])
        expected = {
            "loss": x.mean(),
            "tokens": 32 * (row["step"] - start),
            "max": x.max(),
            "std": x.std(),
            "odd": x[x % 2 == 1].mean(),
            "perplexity": np.exp(x.mean() / 50),
        }
        assert {name: row[f"train/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_what_hooks_changed_is_gathered_too(tmp_path):
    class Editing(jl.TrainLoop):
        def end(self, state, outputs):
            outputs["tokens"] = [2 * tokens for tokens in outputs["tokens"]]
            outputs["doubled"] = [2 * loss for loss in outputs["loss"]]
            outputs["loops"] = self.loop_count
            return state, outputs

    (row,) = logged(tmp_path, parts.numbers(7), 3, 3, loop=Editing)
    assert (row["train/tokens"], row["train/doubled"], row["train/loops"]) == (7 * 64, 6, 3)


def test_a_loop_of_skipped_steps_does_not_spoil_the_row(tmp_path):
    step = jl.Step(jax.random.key(0), 0.0, optax.sgd(0), train=True, loss_fn=lambda w, x, _: w + x, skip_nonfinite=True)
    loop = jl.TrainLoop(step, end_actions=[jl.SummaryAction(writers.JsonlWriter(tmp_path), 3)])
    jl.OuterLoop(loop)(step.initialize_model((1,)), [np.array([x]) for x in (1, np.nan, 3.0)], 3, 1)
    assert parts.read_log(tmp_path) == [{"step": 3, "train/loss": 2, "train/skipped": 1}]


@pytest.mark.parametrize("per_step", [False, True])
def test_an_average_of_nothing_is_absent(tmp_path, per_step):
    def measure(state, x):
        has_weight = state["step"] >= 4
        return {"return": metrics.Mean(x, has_weight), "spread": metrics.Std(x, has_weight), "loss": x.mean()}

    stopper = jl.EarlyStoppingAction("train/return", "max", patience=1)
    log = jl.SummaryAction(writers.JsonlWriter(tmp_path), per_step=per_step)
    step = jl.FunctionStep(lambda state, x: ({"step": state["step"] + 1}, measure(state, x)))
    spec = jl.CheckpointSpec(tmp_path / "checkpoints", best="train/return", best_mode="max")
    _, outputs = jl.OuterLoop(jl.TrainLoop(step, end_actions=[log, stopper]), [], spec)(
        {"step": 0}, parts.numbers(8), 8, 2
    )
    assert (outputs.stop_reason, stopper.best) == ("completed", 6.5)
    for row in parts.read_log(tmp_path):
        assert ("train/return" in row) == ("train/spread" in row) == (row["step"] > 4)


def background(directory):
    return writers.BackgroundWriter(writers.JsonlWriter(directory))


@pytest.mark.parametrize("make", [writers.JsonlWriter, writers.CsvWriter, background])
def test_a_second_launch_does_not_fold_the_curves_back(tmp_path, said, make):
    for _ in range(2):
        with make(tmp_path) as writer:
            loop = jl.TrainLoop(parts.adder(), end_actions=[jl.SummaryAction(writer)])
            jl.OuterLoop(loop)(parts.counter(), parts.numbers(100), 100, 50)
    assert report.read_metrics(tmp_path)["train/loss"].steps.tolist() == [50, 100]
    assert len(said("up to step 100, but this run starts at step 0")) == 1
    assert len(list(tmp_path.glob("metrics.discarded.*"))) == 1


def test_tensorboard_is_rewound_for_a_second_launch(tmp_path, said):
    for start in (0, 0, 4):
        with writers.TensorBoardWriter(tmp_path) as writer:
            loop = jl.TrainLoop(parts.adder(), end_actions=[jl.SummaryAction(writer)])
            loop({"step": start, "total": 0.0}, parts.numbers(4))
    assert len(said("up to step 4, but this run starts at step 0")) == len(said()) == 1


def test_other_loops_may_share_a_log(tmp_path, said):
    def log():
        return [jl.SummaryAction(writers.JsonlWriter(tmp_path))]

    first = jl.TrainLoop(parts.adder(), end_actions=log())
    first(first(parts.counter(), parts.numbers(2))[0], parts.numbers(2))
    jl.TrainLoop(parts.adder(), end_actions=log(), name="tune")(parts.counter(), parts.numbers(3))
    jl.EvalLoop(parts.reader(), end_actions=log())(parts.counter(), parts.numbers(3))
    assert [row["step"] for row in parts.read_log(tmp_path)] == [2, 4, 3, 0] and not said()


@pytest.mark.parametrize(
    ("name", "content", "value"),
    [("metrics.csv", "step,loss\n1,(12.5)\n", -12.5), ("metrics.jsonl", '{"step": 1, "loss": "2.5"}\n', 2.5)],
)
def test_numbers_in_disguise_are_read(tmp_path, name, content, value):
    (tmp_path / name).write_text(content)
    assert report.read_metrics(tmp_path)["loss"].values.tolist() == [value]


@pytest.mark.parametrize("cell", ["$12.5", "12.5%", "($3)", "#DIV/0!", "####"])
def test_other_formats_of_a_spreadsheet_are_reported(tmp_path, cell):
    (tmp_path / "metrics.csv").write_text(f"step,loss\n1,{cell}\n")
    with pytest.raises(ValueError, match=r"line 2: .* in the column 'loss' is not a number"):
        report.read_metrics(tmp_path)


def test_a_resume_over_a_monstrous_line(tmp_path):
    writer = writers.JsonlWriter(tmp_path)
    writer.path.write_text('{"step": 1, "x": ' + "[" * 100_000 + "]" * 100_000 + '}\n{"step": 2, "x": 1}\n')
    writer.rewind(2)
    assert parts.read_log(tmp_path) == [{"step": 2, "x": 1}]
    assert (tmp_path / "metrics.discarded.jsonl").stat().st_size > 200_000
    writer.path.write_text('{"step": 1, "x": "' + "x" * 2**21 + '"}\n')
    with pytest.raises(ValueError, match="line 1 is longer than 1,048,576 bytes"):
        writer.rewind(0)
    assert writer.path.stat().length > 2**21


def test_a_list_that_is_not_of_the_steps_replaces_the_last():
    totals = jl.outputs.Totals()
    for seen in (8, 16):
        _, outputs = jl.TrainLoop(parts.adder())(parts.counter(), parts.numbers(2))
        outputs["seen"] = [seen]
        totals.add(outputs)
    assert totals.summary()["seen"] == 16


def test_a_metric_may_change_its_shape_between_loops():
    class ByPosition(jl.metrics.Metric):
        def __init__(self, total):
            self.total = total

        def merge(self, other):
            return ByPosition(self.total + other.total)

        def compute(self):
            return self.total.mean()

    loop = jl.TrainLoop(jl.FunctionStep(lambda state, x: (state, {"position": ByPosition(x[0])})))
    totals = jl.outputs.Totals()
    for length in (2, 3):
        totals.add(loop({}, [np.full((1, length), length)])[1])
    assert totals.summary() == {"position": 2.5}
