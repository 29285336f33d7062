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
