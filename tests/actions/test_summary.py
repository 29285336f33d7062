import contextlib
import shutil
import time

import numpy as np
import pytest

import jaxloop as jl
from jaxloop.types import MetricType, MetricWithMetadata
from tests import parts


def media(state, x):
    return {
        "mean": MetricWithMetadata(x.mean(), MetricType.SCALAR),
        "image": MetricWithMetadata(x.reshape(1, 1, 1)),
        "sound": MetricWithMetadata(x, MetricType.AUDIO, {"sample_rate": 8}),
        "note": MetricWithMetadata("hello", MetricType.TEXT),
    }


def evaluate(writer):
    loop = jl.EvalLoop(jl.FunctionStep(media, train=False), end_actions=[jl.SummaryAction(writer)])
    loop({"step": 3}, parts.numbers(3))


def test_each_kind_goes_to_its_method():
    calls = {}

    class Recording:
        def __getattr__(self, method):
            return lambda *arguments, **options: calls.update({method: (*arguments, options)})

    evaluate(Recording())
    assert calls == {
        "write_scalars": (3, {"eval/mean": 1}, {}),
        "write_images": (3, {"eval/image": [[[2]]]}, {}),
        "write_audios": (3, {"eval/sound": [2]}, {"sample_rate": 8}),
        "write_texts": (3, {"eval/note": "hello"}, {}),
        "flush": ({},),
    }


def test_what_a_writer_cannot_show_is_reported_once(tmp_path, said):
    writer = jl.writers.JsonlWriter(tmp_path)
    evaluate(writer)
    evaluate(writer)
    assert len(said("cannot show images")) == 1
    assert parts.read_log(tmp_path)[:2] == [{"step": 3, "eval/mean": 1}, {"step": 3, "eval/note": "hello"}]


def test_mistakes():
    with pytest.raises(TypeError, match="JsonlWriter"):
        jl.SummaryAction("runs/a")
    with pytest.raises(ValueError, match="end_actions"):
        jl.TrainLoop(parts.adder(), [jl.SummaryAction(jl.writers.ConsoleWriter())])(parts.counter(), [1])


def log_each_step(directory, writer, total, *actions):
    log = jl.SummaryAction(writer(directory), per_step=True)
    loops = jl.TrainLoop(parts.adder(), end_actions=[log, *actions]), [jl.EvalLoop(parts.reader(), end_actions=[log])]
    spec = jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(steps=7))
    data = jl.data.ArrayLoader(np.arange(100.0), 1)
    jl.OuterLoop(*loops, spec)(parts.counter(), data, total, 10, [jl.EvalSpec(parts.numbers(2))])


def test_per_step_writes_each_train_step_and_the_summary_of_an_evaluation(tmp_path):
    log_each_step(tmp_path, jl.writers.JsonlWriter, 25)
    rows = parts.read_log(tmp_path)
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [(i + 1, i) for i in range(25)]
    assert [(row["step"], row["eval/value"]) for row in rows if "eval/value" in row] == [
        (10, 0.5),
        (20, 0.5),
        (25, 0.5),
    ]


@pytest.mark.parametrize(("writer", "name"), [(jl.writers.JsonlWriter, "jsonl"), (jl.writers.CsvWriter, "csv")])
def test_per_step_after_a_resume_from_the_middle_of_a_loop_that_was_logged(writer, name, tmp_path):
    log_each_step(tmp_path / "whole", writer, 30)
    copy = tmp_path / "killed"

    def copy_the_run(state, outputs):
        if outputs.step == 20:
            while jl.checkpoint.steps(tmp_path / "first/checkpoints")[-1:] != [14]:
                time.sleep(0.01)
            shutil.copytree(tmp_path / "first/checkpoints/14", copy / "checkpoints/14")
            shutil.copy(tmp_path / f"first/metrics.{name}", copy)

    log_each_step(tmp_path / "first", writer, 30, copy_the_run)
    log_each_step(copy, writer, 30)
    assert (copy / f"metrics.{name}").read_text() == (tmp_path / f"whole/metrics.{name}").read_text()


def test_per_step_leaves_the_other_rows_of_a_log_whole(tmp_path):
    for failing_step in (17, None):
        writer = jl.writers.JsonlWriter(tmp_path)

        def note(state, outputs, writer=writer, failing_step=failing_step):
            writer.write_scalars(outputs.step, {"note": 1})
            if outputs.step == failing_step:
                raise OSError

        train = jl.TrainLoop(parts.adder(end_actions=[note]), end_actions=[jl.SummaryAction(writer, per_step=True)])
        evaluate = jl.EvalLoop(parts.reader(), end_actions=[jl.SummaryAction(writer, per_step=True)])
        outer_loop = jl.OuterLoop(train, [evaluate], jl.CheckpointSpec(tmp_path / "checkpoints"))
        with contextlib.suppress(OSError):
            outer_loop(parts.counter(), parts.numbers(20), 20, 5, [jl.EvalSpec(parts.numbers(1), eval_loop_interval=2)])
    for name in ("note", "train/loss"):
        assert [row["step"] for row in parts.read_log(tmp_path) if name in row] == list(range(1, 21))


def test_per_step_refuses_an_interval(tmp_path):
    with pytest.raises(ValueError, match="would leave out whole loops"):
        jl.SummaryAction(jl.writers.JsonlWriter(tmp_path), interval=2, per_step=True)
