"""S3, on a server of our own; and the protocol of GCS, on a local directory that cannot rename folders."""

import contextlib
import json
import random
import signal
import sys
import tempfile
import types

import fsspec
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._cli import main
from jaxloop._storage import _files, _log_file
from jaxloop.checkpoint import _store
from tests import parts
from tests.checkpoint.test_faults import fit, refuse_renames, steps
from tests.checkpoint.test_resume import at
from tests.fixtures import released_tuning
from tests.test_release import assert_matches


@pytest.fixture(params=["s3", "in place"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return epath.Path(request.getfixturevalue("bucket")) / "a run"
    refuse_renames(monkeypatch)
    return epath.Path(tmp_path)


def losses(directory):
    series = jl.report.read_metrics(directory)["train/loss"]
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True)), len(series.steps)


def assert_finishes(directory, total, **options):
    assert fit(directory, total, **options)["total"] == sum(range(total))
    assert losses(directory) == ({step + 1: step for step in range(total)}, total)
    assert [name for name in _files.names(directory / "ck") if "." in name[1:]] == ["history.json", "trace.jsonl"]


def test_a_whole_run(directory, tmp_path, capsys):
    options = {"keep": 2, "best": "train/loss"}
    for total in (3, 5):
        fit(directory, total, jl.RunInfoAction(directory, {"a": 1}), jl.ExportAction(directory / "out", 9), **options)
    assert_finishes(directory, 5, **options)
    assert steps(directory) == [1, 4, 5]
    assert checkpoint.import_weights(directory / "out/5.safetensors", {"total": jnp.zeros(()), "step": jnp.int32(0)})
    assert main(["inspect", str(directory / "ck"), "--verify"]) == 0
    assert main(["report", str(directory), "--out", str(directory / "report.html")]) == 0
    assert b"its checkpoint is kept" in _files.read(directory / "report.html")
    assert "completed at step 5" in capsys.readouterr().out
    assert fit(tmp_path / "fork", 6, start_from=directory / "ck/4")["total"] == 15
    with pytest.raises(FileNotFoundError, match="There is no"):
        jl.report.read_metrics(directory / "mistyped")


def test_a_damaged_step_is_set_aside(directory, said):
    fit(directory, 3)
    _files.write(directory / "ck/3/default/manifest.ocdbt", b"junk")
    assert_finishes(directory, 4)
    assert said("Step 2 is used instead") and _files.read(directory / "ck/damaged/3/default/manifest.ocdbt") == b"junk"


def test_a_follower_sees_new_steps(directory):
    totals = iter([1, 2])

    def train_on():
        fit(directory, next(totals))
        if steps(directory) == [1]:
            _files.remove(directory / "ck/STOPPED")
        return False

    spec = jl.CheckpointSpec(directory / "ck", iterate_interval_secs=0.001, iterate_stop_fn=train_on)
    assert [restored.step for restored in checkpoint.follow(spec, parts.counter())] == [1, 2]


KILLER = """
import os, signal, sys, pytest
from etils import epath
from tests.checkpoint import test_faults
test_faults.refuse_renames(pytest.MonkeyPatch())

def kill_before_the_marker(event, arguments):
    is_marker = event == "open" and str(arguments[0]).endswith("/3/commit_success.txt")
    if is_marker and ("w" in arguments[1]) != sys.argv[1].startswith("s3:"):  # To be uploaded, it is read.
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_the_marker)
test_faults.fit(epath.Path(sys.argv[1]), 3)
"""


@pytest.mark.parametrize("by_the_release", [False, True])
def test_a_save_that_was_killed_before_its_marker_is_written_again(directory, tmp_path, monkeypatch, by_the_release):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert parts.python("-c", KILLER, directory, check=False).returncode == -signal.SIGKILL
    assert _files.exists(directory / "ck/3/default") and steps(directory) == [1, 2]
    if by_the_release:
        _files.remove(directory / "ck/3.unfinished")
    assert_finishes(directory, 3)
    assert checkpoint.restore(directory / "ck", parts.counter())["step"] == 3
    assert not list(tmp_path.glob("tmp/jaxloop-staging*"))


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(number):
    """Lets that many changes reach the storage, and no more."""
    changes = []

    def wrap(operation):
        def wrapped(*arguments):
            changes.append(operation)
            if len(changes) > number:
                raise Killed
            return operation(*arguments)

        return wrapped

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("write_pieces", "create", "copy", "remove", "remove_tree"):
            patch.setattr(_files, name, wrap(getattr(_files, name)))
        yield changes


def test_a_kill_while_a_step_is_replaced_leaves_the_old_one_or_the_new(directory, request):
    def replace(path, number):
        with checkpoint.Store(path) as store:
            store.save(7, {"w": 1})
        with checkpoint.Store(path) as store, killed_at(number) as changes:
            store.save(7, {"w": 2})
            store.wait()
        checkpoint.Store(path).close()
        found = checkpoint.restore(path, {"w": 0}, 7)["w"]
        checkpoint.save(path, {"w": 3}, 8)
        assert [name for name in _files.names(path) if name != ".lock"] == ["7", "8"]
        return len(changes), found

    total, _ = replace(directory / "whole", np.inf)
    count = min(total, int(request.config.getoption("draws").rpartition(":")[2]) // 4)
    found = [replace(directory / f"at {n}", n)[1] for n in np.linspace(0, total - 1, count, dtype=int)]
    assert found == sorted(found) and set(found) == {1, 2}


@pytest.mark.parametrize("seed", range(3))
def test_a_log_in_a_bucket_holds_what_was_written_whenever_it_is_killed(bucket, monkeypatch, seed):
    monkeypatch.setattr(_log_file, "_LEAST_PARTS_TO_MERGE", 3)
    rng, path, known = random.Random(seed), epath.Path(bucket) / "log", b"0\n"
    writers = [_log_file.LogFile(path), _log_file.LogFile(path)]
    writers[0].append(known)
    for i in range(25):
        line, writer = f"{i}\n".encode(), rng.choice(writers)
        is_cut = rng.random() < 0.15
        wanted = known[:2] + line if is_cut else known + line
        before = known
        with killed_at(rng.choice([1, 2, 3, 4, np.inf, np.inf, np.inf])):
            writer.replace(lambda: [wanted]) if is_cut else writer.append(line)  # noqa: B023
            before = wanted
        with _log_file.opened(path) as log:
            known = log.read()
        assert known in (before, wanted)
        if is_cut:
            writers = [_log_file.LogFile(path), _log_file.LogFile(path)]


@pytest.mark.parametrize("kind", [jl.writers.JsonlWriter, jl.writers.CsvWriter, jl.writers.TensorBoardWriter])
def test_a_log_in_a_bucket_is_cut_back_and_continued(bucket, tmp_path, kind):
    for first, last in (0, 20), (10, 30):
        with kind(bucket) as writer:
            writer.rewind(first)
            for step in range(first + 1, last + 1):
                writer.write_scalars(step, {"loss": step + first})
    for name in _files.names(epath.Path(bucket)):
        _files.copy(epath.Path(bucket) / name, epath.Path(tmp_path) / name)
    if kind is jl.writers.TensorBoardWriter:
        events = EventAccumulator(str(tmp_path)).Reload().Tensors("loss")
        values = [event.tensor_proto.float_val[0] for event in events]
    else:
        values = jl.report.read_metrics(tmp_path)["loss"].values.tolist()
    assert values == [*range(1, 11), *range(21, 41)]


@pytest.mark.parametrize("kind", [jl.writers.JsonlWriter, jl.writers.CsvWriter])
def test_the_traffic_of_a_log_is_linear(bucket, s3_server, monkeypatch, kind):
    monkeypatch.setattr(_log_file, "_LEAST_PARTS_TO_MERGE", 1)
    row = {f"metric {i}": 1 / 3 for i in range(1000)}
    writer = kind(bucket)
    before = s3_server.bytes_relayed
    for step in range(64):
        writer.write_scalars(step, row)
    writer.close()
    # Rewriting the file for each row would upload it 32 times.
    assert s3_server.bytes_relayed - before < 16 * _files.entry(writer.path).size


def test_a_server_that_is_away_for_a_few_seconds(bucket, s3_server, monkeypatch, said):
    monkeypatch.setitem(sys.modules["fsspec"].config.conf["s3"], "config_kwargs", {"retries": {"max_attempts": 0}})
    directory = epath.Path(bucket)
    fit(directory, 3, at(2, lambda: s3_server.go_away(3)))
    s3_server.go_away(1)
    assert_finishes(directory, 4)
    assert steps(directory) == [2, 3, 4] and not said("damaged")


def test_what_cannot_work_is_refused_before_the_first_step(bucket, monkeypatch):
    seen = parts.Seen()
    with pytest.raises(FileNotFoundError, match=r"cannot be written.*the bucket's name"):
        outer = jl.OuterLoop(jl.TrainLoop(parts.adder(), end_actions=[seen]), [], jl.CheckpointSpec(f"{bucket}-no/x"))
        outer(parts.counter(), parts.numbers(2), 2, 1)
    assert not seen.steps
    with pytest.raises(ValueError, match="profiler cannot write"):
        jl.ProfileAction(bucket, 1, 1)
    monkeypatch.setattr(_store, "Coordinator", lambda: types.SimpleNamespace(active=True))
    with pytest.raises(jl.errors.CheckpointError, match="Use a disk that all processes share, or gs://"):
        checkpoint.Store(bucket)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match=r"\[s3\]"):
        jl.CheckpointSpec(bucket)


def test_a_directory_of_the_release_goes_on_in_a_bucket(bucket):
    source = epath.Path(parts.ROOT / "tests/fixtures/release_0.1.0/tuning/checkpoints")
    for name in _files.files(source):
        _files.copy(source / name, epath.Path(bucket) / name)
    weights = released_tuning.run(bucket, released_tuning.TOTAL_STEPS)
    assert_matches(weights, json.loads((source.parent / "unbroken.json").read_text()))
    assert checkpoint.steps(bucket) == [4, 9]


@pytest.mark.parametrize("intruder", ["load", "remove"])
def test_an_upload_outlasts_what_others_do_meanwhile(bucket, monkeypatch, intruder):
    directory, files, pending = epath.Path(bucket), _files.files, [intruder]
    checkpoint.save(directory, {"w": 1}, 1)

    def files_after_an_intruder(path):
        if path == directory / "2" and pending:
            if pending.pop() == "load":
                jl.Checkpointer(jl.CheckpointSpec(directory)).load({"w": 0})
            else:
                _files.remove_tree(path)
        return files(path)

    monkeypatch.setattr(_files, "files", files_after_an_intruder)
    with checkpoint.Store(directory, keep=1) as store:
        store.save(2, {"w": 2})
    assert not pending and checkpoint.restore(directory, {"w": 0}) == {"w": 2}


def test_two_writers_in_threads_share_a_log(bucket, monkeypatch):
    monkeypatch.setattr(_log_file, "_LEAST_PARTS_TO_MERGE", 2)
    first, second = (jl.writers.BackgroundWriter(jl.writers.JsonlWriter(bucket)) for _ in range(2))
    with first, second:
        for step in range(25):
            first.write_scalars(step, {"a": step})
            second.write_scalars(step, {"b": step})
    assert [series.steps.tolist() for series in jl.report.read_metrics(bucket).values()] == [list(range(25))] * 2


def test_the_markers_of_folders_go_with_their_step(bucket):
    directory = epath.Path(bucket) / "run [1]"
    fit(directory, 2, keep=1)
    client = fsspec.filesystem("s3", use_listings_cache=False)
    for folder in ("2/", "2/default/", "3/", "3/jaxloop/"):
        client.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=f"run [1]/ck/{folder}")
    assert_finishes(directory, 4, keep=1)
    assert [name for name in _files.names(directory / "ck") if name.isdigit()] == ["4"]


def test_orbax_is_shown_no_stale_listing(bucket):
    directory = epath.Path(bucket) / "run"
    _files.write(directory / "a", b"")
    assert len(list(directory.iterdir())) == 1
    _files.write(directory / "b", b"")
    assert len(list(directory.iterdir())) == 1
    _files.forget_listings(directory)
    assert len(list(directory.iterdir())) == 2


UNCLOSED = """
import multiprocessing, sys
from jaxloop import writers
logs = writers.MultiWriter(writers.JsonlWriter(sys.argv[1]), writers.TensorBoardWriter(sys.argv[1]))
writer = writers.BackgroundWriter(logs)
for step in range(3):
    writer.write_scalars(step, {"a": step})
worker = multiprocessing.get_context("fork").Process(target=int)  # It runs the exit hooks too.
worker.start()
worker.join()
"""


def test_a_writer_that_is_left_open_is_merged_at_exit(bucket):
    assert "Traceback" not in parts.python("-c", UNCLOSED, bucket).stderr
    events, log = _files.files(epath.Path(bucket))
    assert "tfevents" in events and _files.read(epath.Path(bucket) / log).count(b"\n") == 3


def test_a_resume_downloads_only_the_events_of_its_step(bucket, tmp_path, monkeypatch):
    with jl.writers.TensorBoardWriter(bucket) as writer:
        for step in range(1, 21):
            writer.write_scalars(step, {"loss": step})
            writer.flush()
    downloads, opened = [], _files.opened
    monkeypatch.setattr(_files, "opened", lambda file: downloads.append(file) or opened(file))
    # The values that are logged again at the step count once, unless a rewind has hidden them.
    for step, written in (15, [15, 16]), (10, [10]), (10, [10, 11]), (11, [11]), (15, [15]):
        downloads.clear()
        with jl.writers.TensorBoardWriter(bucket) as writer:
            writer.rewind(step)
            for each in written:
                writer.write_scalars(each, {"loss": each})
        assert len(downloads) <= 2
        with jl.writers.TensorBoardWriter(bucket) as writer:
            assert writer.last_step("loss") == written[-1]
    for name in _files.names(epath.Path(bucket)):
        _files.copy(epath.Path(bucket) / name, epath.Path(tmp_path) / name)
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Tensors("loss")] == [*range(1, 12), 15]
