"""Storage that fails, and runs that are interrupted or go wrong: no good checkpoint may be lost."""

import builtins
import contextlib
import errno
import io
import multiprocessing
import os
import random
import shutil
import signal
import stat
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop as jl
from jaxloop import checkpoint
from jaxloop._cli import main
from jaxloop._engine import Donation
from jaxloop._storage import _paths, _retry
from jaxloop.checkpoint import _orbax, _store
from jaxloop.checkpoint._format import RESCUE
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.checkpoint._writing import StepWriter
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from tests import parts
from tests.checkpoint.test_resume import at, terminate

OPERATIONS = ["read", "write", "stat", "lstat", "listdir", "scandir", "mkdir", "rename", "replace", "unlink", "rmdir"]
STEP = parts.adder()


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(_retry, "SECONDS_FOR_A_DISK", 0.01)


def fit(directory, total, *actions, step=STEP, state=None, **options):
    """The loss rises, so step 1 is the best."""
    loop = jl.TrainLoop(step, end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(directory)), *actions])
    outer = jl.OuterLoop(loop, None, jl.CheckpointSpec(directory / "ck", **options))
    return outer(state or parts.counter(), jl.data.ArrayLoader(np.arange(99.0), 1), total, 1)[0]


def steps(directory):
    return checkpoint.steps(directory / "ck")


def refuse_renames(patch):
    """Makes the disk like a mounted bucket, which gets the protocol that GCS gets."""
    rename, lstat = os.rename, os.lstat  # The real ones: `failing` must not make a directory look like a file.

    def files_only(source, target):
        if stat.S_ISDIR(lstat(source).st_mode):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        rename(source, target)

    patch.setattr(os, "rename", files_only)


@contextlib.contextmanager
def failing(operation, directory, first, last):
    """Fails those calls of an operation, by their numbers. Gives the list of all its calls."""
    calls = []

    def wrap(function):
        def wrapped(path, *arguments, **options):
            is_ours = str(directory) in str(path) or options.get("dir_fd") is not None
            if operation in ("read", "write"):
                is_ours &= ("r" in (arguments[0] if arguments else options.get("mode", "r"))) == (operation == "read")
            if is_ours:
                calls.append(path)
                if first <= len(calls) <= last:
                    raise OSError(errno.ESTALE if first % 2 else errno.EIO, "Injected", str(path))
            return function(path, *arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(builtins, "open"), (io, "open")] if operation in ("read", "write") else [(os, operation)]:
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield calls


@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_fails_once_and_for_good(tmp_path, monkeypatch, request, operation, can_rename):
    """A resume, two saves and their prunes. With `--draws 10000`, it fails every single call."""
    if not can_rename:
        refuse_renames(monkeypatch)
    options = {"keep": 2, "best": "train/loss"}
    fit(tmp_path / "start", 3, **options)
    clean = shutil.copytree(tmp_path / "start", tmp_path / "clean")
    with failing(operation, clean, 0, 0) as calls:
        expected = fit(clean, 5, **options)
    count = min(len(calls), int(request.config.getoption("draws").rpartition(":")[2]) // 8)
    for first in random.Random(0).sample(range(1, len(calls) + 1), count):
        for last in (first, np.inf):
            print(first, last, calls[first - 1])
            directory = shutil.copytree(tmp_path / "start", tmp_path / f"{first}-{last}")
            may_fail = contextlib.suppress(CheckpointError, OSError) if last > first else contextlib.nullcontext()
            has_completed = False
            with may_fail, failing(operation, directory, first, last):
                fit(directory, 5, **options)
                has_completed = True
            assert steps(directory)[-1] == 5 or not has_completed
            assert steps(directory)[0] == 1 and steps(directory)[-1] >= 3
            assert not (directory / "ck/damaged").exists()
            assert main(["inspect", str(directory / "ck"), "--verify"]) == 0
            assert fit(directory, 5, **options) == expected
            # A step that was saved on an error takes no other's place.
            was_rescued = Checkpoint(_paths.resolve("step", directory / "ck/4")).manifest.saved_as == RESCUE
            assert steps(directory) == ([1, 3, 4, 5] if was_rescued else [1, 4, 5])
            assert parts.read_log(directory) == parts.read_log(clean)


@pytest.mark.parametrize("text", ["UNAVAILABLE: gone", "UNKNOWN: Error reading [os_error_code='5']"])
@pytest.mark.parametrize("failures", [1, 10**6])
def test_arrays_that_cannot_be_read_are_not_damaged(tmp_path, monkeypatch, text, failures):
    fit(tmp_path, 2)
    read, left = _orbax.read, iter(range(failures))

    def flaky(*arguments):
        if next(left, None) is not None:
            raise ValueError(text)
        return read(*arguments)

    monkeypatch.setattr(_orbax, "read", flaky)
    if failures == 1:
        assert fit(tmp_path, 3)["total"] == 3
    else:
        with pytest.raises(CheckpointError, match=r"could not be read.*left as it is") as caught:
            fit(tmp_path, 3)
        assert not isinstance(caught.value, DamagedCheckpointError)
    assert steps(tmp_path)[:2] == [1, 2] and not (tmp_path / "ck/damaged").exists()


def test_the_best_step_of_an_earlier_launch_stays(tmp_path, said):
    fit(tmp_path, 3, keep=1, best="train/loss")
    fit(tmp_path, 6, keep=1)
    assert steps(tmp_path) == [1, 6]
    assert len(said("Step 1 is kept, because an earlier launch found it the best by train/loss")) == 1
    fit(tmp_path, 8, keep=1, best="train/loss", best_mode="max")
    assert steps(tmp_path) == [1, 8]


class Crash(Exception):
    pass


def crash():
    raise Crash


def test_saves_on_errors_displace_no_scheduled_one(tmp_path, capsys):
    for step in (13, 14, 15):
        with pytest.raises(Crash):
            fit(tmp_path, 99, at(step, crash), interval=4, keep=3)
    assert steps(tmp_path) == [4, 8, 12, 13, 14, 15]
    main(["inspect", str(tmp_path / "ck")])
    printed = capsys.readouterr().out
    assert [printed.count(reason) for reason in ("(recent)", "(latest)", "(saved on an error)")] == [2, 1, 3]
    fit(tmp_path, 28, interval=4, keep=3)
    assert steps(tmp_path) == [20, 24, 28]


def test_only_what_jaxloop_wrote_and_could_read_is_deleted(tmp_path, said):
    fit(tmp_path, 4, keep=None)
    directory = tmp_path / "ck"
    (directory / "1").rename(tmp_path / "elsewhere")
    (directory / "1").symlink_to(tmp_path / "elsewhere")
    (directory / "2/jaxloop/metadata").write_text("{")
    for name in ("0", "2026"):
        (directory / name).mkdir()
        (directory / name / "notes.txt").write_text("mine")
    fit(tmp_path, 7, keep=1)
    assert sorted(path.name for path in directory.glob("[0-9]*")) == ["0", "1", "2", "2026", "7"]
    checkpoint.Checkpoint(tmp_path / "elsewhere").verify()
    assert len(said("is a symbolic link")) == len(said("Step 2 is left alone")) == 1


def test_a_link_at_the_last_step_is_not_written_through(tmp_path):
    fit(tmp_path, 2)
    (tmp_path / "ck/2").rename(tmp_path / "elsewhere")
    (tmp_path / "ck/2").symlink_to(tmp_path / "elsewhere")
    before = (tmp_path / "elsewhere/jaxloop/metadata").read_bytes()
    fit(tmp_path, 2)
    with checkpoint.Store(tmp_path / "ck") as store:
        store.save(2, {"other": 1})
    assert (tmp_path / "elsewhere/jaxloop/metadata").read_bytes() == before


def test_a_failed_deletion_is_a_warning(tmp_path, said):
    fit(tmp_path, 1)
    with pytest.MonkeyPatch.context() as patch:
        remove = shutil.rmtree
        patch.setattr(shutil, "rmtree", lambda path: crash_if_deleting(path) or remove(path))
        fit(tmp_path, 3, keep=1)
        fit(tmp_path, 4, keep=1)
    assert steps(tmp_path) == [4] and said("could not be deleted")
    fit(tmp_path, 5, keep=1)
    assert [path.name for path in tmp_path.glob("ck/[0-9]*")] == ["5"]


def crash_if_deleting(path):
    if path.name.endswith("deleting"):
        raise PermissionError(errno.EACCES, "Permission denied")


def test_a_log_over_quota_does_not_prevent_the_checkpoint(tmp_path):
    class Full(jl.writers.Writer):
        def write_scalars(self, step, scalars):
            if step == 3:
                self.flush()

        def flush(self):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    for name, interval, expected in (("rescue", 99, [3]), ("scheduled", 2, [2])):
        with pytest.raises(OSError, match="quota"):
            fit(tmp_path / name, 9, jl.SummaryAction(Full()), interval=interval)
        assert steps(tmp_path / name) == expected


@pytest.mark.parametrize("what", [".", "ck"])
@pytest.mark.parametrize("interval", [1, 99])
def test_a_directory_that_is_moved_meanwhile_is_reported(tmp_path, said, what, interval):
    directory = tmp_path / "run"

    def move_between_saves():
        _store._worker.submit(lambda: None).result()
        (directory / what).rename(tmp_path / "moved")

    fit(directory, 4, at(2, move_between_saves), interval=interval)
    assert steps(directory) == ([2, 3, 4] if interval == 1 else [4])
    assert len(said("was moved or deleted during the run. It is made again, without the earlier checkpoints")) == 1


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file or directory"),
        ValueError("No ArrayMetadata found for process_index=0 in the checkpoint directory"),
        ValueError('NOT_FOUND: Error writing "step/0" in OCDBT database'),
    ],
    ids=["python", "orbax", "tensorstore"],
)
def test_a_save_whose_directory_is_moved_is_made_again(tmp_path, monkeypatch, said, error):
    """Which error a move causes depends on how far the save has come."""
    wait = _orbax.Saver.wait

    def move_and_fail(self):
        wait(self)
        monkeypatch.setattr(_orbax.Saver, "wait", wait)
        (tmp_path / "ck").rename(tmp_path / "moved")
        raise error

    monkeypatch.setattr(_orbax.Saver, "wait", move_and_fail)
    fit(tmp_path, 2)
    assert steps(tmp_path) == [1, 2]
    assert main(["inspect", str(tmp_path / "ck"), "--verify"]) == 0
    assert len(said("was moved or deleted during the run. It is made again, without the earlier checkpoints")) == 1


@pytest.mark.parametrize("writer", [jl.writers.JsonlWriter, jl.writers.CsvWriter])
def test_a_log_whose_owner_has_no_name(tmp_path, monkeypatch, writer):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    for total in (20, 40):
        parts.logged_run(tmp_path, writer(tmp_path), total)
    assert jl.report.read_metrics(tmp_path)["train/loss"].steps.tolist() == [10, 20, 30, 40]


def test_local_paths_that_look_remote(tmp_path):
    for name in ("/gs/x", "/s3/x"):
        path = jl.CheckpointSpec(name).checkpoint_dir / "7"
        assert _paths.is_local(path) and os.path.realpath(_paths.resolve("path", path)) == f"{name}/7"
    for directory in (f"/{tmp_path}/as the above", (tmp_path / "a url").as_uri()):
        checkpoint.save(directory, {"w": jnp.ones(2)}, 1)
        assert checkpoint.restore(directory, {"w": jnp.zeros(2)})["w"].all()
    assert checkpoint.steps(tmp_path / "a url") == checkpoint.steps(tmp_path / "as the above") == [1]
    with pytest.raises(ValueError, match=r"cannot use ftp://\. Give a local path"):
        jl.CheckpointSpec("ftp://host/x")


@pytest.mark.parametrize("make", [checkpoint.Store, jl.writers.JsonlWriter, jl.ExportAction, jl.RunInfoAction])
def test_a_directory_that_cannot_be_written_is_refused_at_once(tmp_path, make):
    with failing("write", tmp_path, 1, np.inf), pytest.raises(OSError, match=r"cannot be written.*another directory"):
        make(tmp_path)


def test_the_workers_of_a_pool_can_be_ended(tmp_path):
    def handler_in_a_worker():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(signal.getsignal, [signal.SIGTERM]) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL

    assert fit(tmp_path, 2, at(1, handler_in_a_worker), interval=99)["step"] == 2


class Blocked:
    def __iter__(self):
        terminate()
        time.sleep(600)


@pytest.mark.parametrize("dataset", [Blocked(), Blocked().__iter__])
def test_sigterm_breaks_into_an_eval_dataset_that_is_being_opened(tmp_path, dataset):
    outer = jl.OuterLoop(jl.TrainLoop(STEP), [jl.EvalLoop(parts.reader())], jl.CheckpointSpec(tmp_path))
    with pytest.raises(jl.Preempted):
        outer(parts.counter(), parts.numbers(9), 9, 3, [jl.EvalSpec(dataset)])
    assert checkpoint.steps(tmp_path) == [3]


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("donate", ["auto", True])
def test_ctrl_c_without_checkpoints_hands_over_the_state(alone, donate):
    loop = jl.TrainLoop(parts.adder(end_actions=[at(7, lambda: signal.raise_signal(signal.SIGINT))]), donate=donate)
    with pytest.raises(KeyboardInterrupt) as caught:
        (loop if alone else jl.OuterLoop(loop))(parts.counter(), parts.numbers(20), 20)
    assert caught.value.state == {"step": 7, "total": 21}


@pytest.mark.parametrize(("interval", "message"), [(1, "last checkpoint is of step 2"), (99, "Nothing was saved")])
def test_sigterm_says_what_was_not_saved(tmp_path, said, interval, message):
    def spoil(state, batch):
        return {"step": state["step"] + 1, "params": jnp.where(state["step"] < 2, 0.0, np.nan)}, None

    loop = jl.TrainLoop(jl.FunctionStep(spoil, end_actions=[at(3, terminate)]), on_nonfinite="warn")
    with pytest.raises(jl.Preempted):
        jl.OuterLoop(loop, [], jl.CheckpointSpec(tmp_path, interval=interval))(
            {"step": 0, "params": 0.0}, parts.numbers(9), 9, 2
        )
    assert said(message) and not said("Run the same command")


def test_a_restart_does_not_make_a_rescue_a_scheduled_save(tmp_path):
    for step in (4, 5, 6):
        with pytest.raises(Crash):
            fit(tmp_path, 99, step=parts.adder(end_actions=[at(step, crash)]), keep=1)
    assert steps(tmp_path) == [3, 6]


def test_the_best_step_may_be_saved_again_without_metrics(tmp_path):
    with checkpoint.Store(tmp_path, keep=1, best={"metric": "loss", "mode": "min"}) as store:
        for step, metrics in (2, {"loss": 0.1}), (2, None), (3, {"loss": 0.9}):
            store.save(step, {"w": step}, metrics=metrics)
    assert checkpoint.steps(tmp_path) == [2, 3]


def test_a_failed_save_is_followed_by_a_rescue(tmp_path, monkeypatch):
    start, finish = StepWriter.start, StepWriter.finish
    has_gone_on = threading.Event()

    def start_but_for_step_2(self, step, *arguments):
        if step != 2:
            start(self, step, *arguments)

    def finish_but_for_step_2(self, step):
        if step == 2:
            assert has_gone_on.wait(120)
            raise OSError(errno.ENOSPC, "No space left")
        finish(self, step)

    monkeypatch.setattr(StepWriter, "start", start_but_for_step_2)
    monkeypatch.setattr(StepWriter, "finish", finish_but_for_step_2)
    with pytest.raises(CheckpointError, match=r"Saving step 2.*No space left"):
        fit(tmp_path, 9, at(3, has_gone_on.set))
    assert steps(tmp_path) == [1, 3]


def test_a_function_resumes_from_a_step_that_was_held_back(tmp_path, said):
    fit(tmp_path, 3, keep=1)
    (tmp_path / "ck/3").rename(tmp_path / "ck/3.replaced")
    (tmp_path / "ck/4/mine").mkdir(parents=True)
    assert fit(tmp_path, 5, state=parts.counter, interval=5)["total"] == 10
    assert said("Resuming from step 3") and said("4 is no checkpoint")


def test_ctrl_c_does_not_come_between_a_call_and_its_record(monkeypatch):
    call = Donation.call

    def interrupted(*arguments):
        result = call(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(Donation, "call", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        jl.OuterLoop(jl.TrainLoop(STEP, donate=True, steps_per_call=1))(parts.counter, parts.numbers(9, 5), 9)
    assert caught.value.state == {"step": 1, "total": 5}
