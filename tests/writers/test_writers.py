import csv
import io
import shutil
import sys
import threading
import types

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.util import tensor_util

import jaxloop as jl
from jaxloop import writers
from tests import parts


def test_the_log_stays_valid_json(tmp_path):
    with writers.JsonlWriter(tmp_path / "é a") as writer:
        writer.write_scalars(jnp.int32(1), {"a\n": np.nan, "b": -np.inf, "c": jnp.bfloat16(0.5), "d": 2**40})
    assert parts.read_log(tmp_path / "é a") == [{"step": 1, "a\n": "NaN", "b": "-Infinity", "c": 0.5, "d": 2**40}]


def test_a_torn_line_does_not_swallow_the_next(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "a')
    writers.JsonlWriter(tmp_path).write_scalars(2, {"a": 1})
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == ['{"step": 1, "a', '{"step": 2, "a": 1}']


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match='named "step"'):
        writers.JsonlWriter(tmp_path).write_scalars(1, {"step": 2})
    with pytest.raises(TypeError, match="one real number"):
        writers.JsonlWriter(tmp_path).write_scalars(1, {"a": np.ones(2)})
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        writers.JsonlWriter(tmp_path / "file")


def test_the_console_gets_one_line_of_text(capsys):
    writers.ConsoleWriter().write_scalars(1200, {"a\x1b[2J\n": 0.123456, "n": 5000})
    assert capsys.readouterr().out == "step 1,200  a\\x1b[2J\\n 0.1235  n 5,000\n"


def test_csv_columns_appear_late_and_text_stays_text(tmp_path):
    writer = writers.CsvWriter(tmp_path)
    writer.write_scalars(1, {"a": 2**40})
    writer.write_scalars(2, {"=1+1": -1.5, 'b,"\n': np.nan})
    writer.write_scalars(3, {"a": 1})
    writer.write_hparams({"note": "@x", "opt": {"lr": -1}})
    with (tmp_path / "metrics.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["step", "a", "'=1+1", "'b,\"\n"],
            ["1", str(2**40), "", ""],
            ["2", "", "-1.5", "nan"],
            ["3", "1", "", ""],
        ]
    assert list(jl.report.read_metrics(tmp_path)) == ["a", "=1+1", 'b,"\n']
    assert (tmp_path / "hparams.csv").read_text() == "name,value\nnote,'@x\nopt.lr,-1\n"


def test_csv_goes_on_after_a_spreadsheet_has_saved_it(tmp_path):
    writer = writers.CsvWriter(tmp_path)
    writer.write_scalars(1, {"a": 0.5})
    writer.path.write_text("\ufeffMy run\r\nstep;a\r\n1;0,5\r\n")
    writer.write_scalars(2, {"a": 0.25})
    assert writer.path.read_bytes() == b"step,a\r\n1,0.5\r\n2,0.25\r\n"


def events(directory):
    reader = plugin_event_accumulator.EventAccumulator(str(directory), tensor_size_guidance={"scalars": 0})
    return reader.Reload()


def test_tensorboard_reads_every_kind_after_a_flush(tmp_path):
    writer = writers.TensorBoardWriter(tmp_path)
    writer.write_hparams({"opt": {"lr": 0.5}, "name": "a"})
    writer.write_scalars(1, {"train/é x": jnp.float32(0.5)})
    writer.write_images(1, {"grid": np.full((3, 4, 5, 1), 7.0)})
    writer.write_histograms(1, {"h": np.array([1, 2, np.nan]), "none": np.array([np.nan])}, {"h": 2})
    writer.write_texts(1, {"note": "<b>"})
    writer.write_audios(1, {"sound": np.zeros((1, 80, 1))}, sample_rate=8000)
    writer.flush()
    reader = events(tmp_path)
    values = {
        tag: tensor_util.make_ndarray(reader.Tensors(tag)[0].tensor_proto)
        for tag in reader.Tags()["tensors"]
        if tag[0] != "_"
    }
    assert values["train/é x"] == 0.5
    image = Image.open(io.BytesIO(values["grid"][2]))
    assert (image.size, image.getpixel((0, 0))) == ((15, 4), (255, 255, 255))
    assert values["h"][:, 2].sum() == 2
    assert values["note"].tolist() == [b"<pre>&lt;b&gt;</pre>"]
    assert values["sound"].flat[0].startswith(b"RIFF")
    (content,) = reader.PluginTagToContent("hparams").values()
    hparams = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams
    assert hparams["opt.lr"].number_value == 0.5
    writer.close()


@pytest.mark.parametrize("missing_bytes", [1, 6, 30])
def test_tensorboard_rewinds_a_file_whose_last_record_is_incomplete(tmp_path, missing_bytes):
    with writers.TensorBoardWriter(tmp_path) as writer:
        writer.write_scalars(5, {"complete": 1})
        writer.write_scalars(5, {"cut": 2})
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with writers.TensorBoardWriter(tmp_path) as writer:
        writer.rewind(5)
        writer.write_scalars(5, {"complete": 1, "cut": 2})
    reader = events(tmp_path)
    assert [len(reader.Tensors(name)) for name in ("complete", "cut")] == [1, 1]


@pytest.mark.parametrize(
    ("kind", "package", "stored_name"),
    [
        (writers.CometWriter, "comet_ml", "_Comet"),
        (writers.MlflowWriter, "mlflow", "_Mlflow"),
        (writers.WandbWriter, "wandb", "_Wandb"),
    ],
)
def test_a_tracker_keeps_the_name_under_which_checkpoints_store_its_key(monkeypatch, kind, package, stored_name):
    monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    with kind() as writer:
        writer.set_state({stored_name: {"key": "abc"}})
        assert writer.get_state() == {stored_name: {"key": "abc"}}


def test_a_resumed_run_logs_each_step_once(tmp_path):
    class Own:
        def __init__(self):
            self.launches = 1

        def write_scalars(self, step, scalars):
            pass

        def get_state(self):
            return self.launches

        def set_state(self, saved):
            self.launches = saved + 1

    kinds = (writers.JsonlWriter, writers.CsvWriter, writers.TensorBoardWriter)
    for total in (20, 40, 50):
        own = Own()
        with writers.MultiWriter(*(kind(tmp_path) for kind in kinds), own) as writer:
            parts.logged_run(tmp_path, writer, total)
            writer.write_scalars(total, {"late": 1})
        if total == 40:
            shutil.rmtree(tmp_path / "checkpoints/40")
    assert own.launches == 2
    for name in ("train/loss", "eval/value"):
        for log in ("metrics.jsonl", "metrics.csv"):
            assert jl.report.read_metrics(tmp_path / log)[name].steps.tolist() == [10, 20, 30, 40, 50]
        assert [event.step for event in events(tmp_path).Tensors(name)] == [10, 20, 30, 40, 50]
    for kind in kinds:
        with kind(tmp_path) as writer:
            writer.rewind(50)
            writer.write_scalars(50, {"late": 1, "new": 1})
    assert [event.step for event in events(tmp_path).Tensors("late")] == [20, 50]
    assert jl.report.read_metrics(tmp_path / "metrics.csv")["late"].steps.tolist() == [20, 50]


class Gated:
    """A writer that hangs until its gate is opened."""

    def __init__(self):
        self.gate = threading.Event()
        self.seen = []

    def write_images(self, step, images):
        self.gate.wait()
        self.seen.append(images["a"].item())


def test_the_background_keeps_the_order_and_bounds_its_queue(monkeypatch):
    slow = Gated()
    writer = writers.BackgroundWriter(slow, queue_size=2)
    wait_for_room = writer._room._cond.wait

    def open_the_gate_and_wait(*timeout):
        slow.gate.set()
        return wait_for_room(*timeout)

    # Nothing is written until the caller has to wait, so without a bound the backlog would grow to 9.
    monkeypatch.setattr(writer._room._cond, "wait", open_the_gate_and_wait)
    buffer = np.zeros(1)
    backlogs = []
    for value in range(9):
        buffer[0] = value
        writer.write_images(1, {"a": buffer})
        backlogs.append(value + 1 - len(slow.seen))
    slow.gate.set()
    writer.close()
    assert max(backlogs) <= 3
    assert slow.seen == list(range(9))


def test_a_tracker_that_hangs_or_fails_only_warns(monkeypatch, said, tmp_path):
    class Failing:
        def write_scalars(self, step, scalars):
            raise ConnectionError("no route")

    with writers.BackgroundWriter(Failing(), on_error="warn") as writer:
        assert parts.logged_run(tmp_path, writer, 20).stop_reason == "completed"
    assert len(said("no route")) == len(said("lost 4 write")) == 1
    monkeypatch.setattr(writers._background, "_SECONDS_TO_FLUSH", 0.01)
    hung = Gated()
    with writers.BackgroundWriter(hung, queue_size=1, on_error="warn") as writer:
        for _ in range(5):
            writer.write_images(1, {"a": np.ones(1)})
        writer.flush()
        hung.gate.set()
    assert said("does not keep up")


def test_a_tracker_that_stalls_loses_no_scalars(monkeypatch, said):
    class Slow(Gated):
        def write_scalars(self, step, scalars):
            self.gate.wait()
            self.seen.append(step)

    monkeypatch.setattr(writers._background, "_SECONDS_TO_FLUSH", 0.01)
    slow = Slow()
    with writers.BackgroundWriter(slow, queue_size=2, on_error="warn") as writer:
        for step in range(50):
            writer.write_scalars(step, {"a": 1})
        writer.flush()
        slow.gate.set()
    assert slow.seen == list(range(50)) and not said("lost")


@pytest.mark.parametrize("kind", [writers.JsonlWriter, writers.CsvWriter, writers.TensorBoardWriter])
def test_a_local_log_that_cannot_be_written_raises(kind, tmp_path):
    writer = kind(tmp_path / "log")
    (tmp_path / "log").rmdir()
    (tmp_path / "log").touch()
    with pytest.raises(OSError), writer:
        parts.logged_run(tmp_path, writer, 20)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"\[wandb\]"):
        writers.WandbWriter()


def test_a_new_value_at_the_restored_step_is_kept(tmp_path):
    for value in (1.5, 1.5, 2.5):
        writer = writers.JsonlWriter(tmp_path)
        writer.rewind(20)
        writer.write_scalars(20, {"a": value})
    assert [row["a"] for row in parts.read_log(tmp_path)] == [1.5, 2.5]
