"""Runs in child processes, with real signals."""

import contextlib
import signal
import subprocess
import sys

import pytest

import jaxloop as jl
from jaxloop import checkpoint
from tests import parts
from tests.checkpoint import trainer

HANG_SECONDS = 600


@contextlib.contextmanager
def child(directory, total, fault, when):
    command = [sys.executable, trainer.__file__, *map(str, (directory, total, fault, when))]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=parts.environment(), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_ends_like_an_unbroken_run(directory, total):
    parts.assert_same(trainer.train(directory, total, scramble=True), trainer.train(directory / "straight", total))
    assert parts.read_log(directory) == parts.read_log(directory / "straight")


def test_every_cut_resumes_bit_equal_in_a_new_process(tmp_path):
    script = "from tests.checkpoint.trainer import *\nfor k in range(8): train(f'{sys.argv[1]}/{k}', k)"
    parts.python("-c", script, tmp_path)
    expected = trainer.train(tmp_path / "straight", 8)
    for k in range(8):
        parts.assert_same(trainer.train(tmp_path / str(k), 8, scramble=True), expected)


def test_sigkill_during_a_save(tmp_path):
    with child(tmp_path, 8, "kill_in_the_next_save", 3) as process:
        assert process.wait(HANG_SECONDS) == -signal.SIGKILL
    assert checkpoint.steps(tmp_path / "ck") == [2]
    assert list(tmp_path.glob("ck/4.orbax*"))
    assert_ends_like_an_unbroken_run(tmp_path, 8)
    assert checkpoint.steps(tmp_path / "ck") == [4, 6, 8]


def test_a_failed_last_write_raises(tmp_path):
    with child(tmp_path, 4, "fill_the_disk", 3) as process:
        out, err = process.communicate(timeout=HANG_SECONDS)
    assert (process.returncode, out) == (1, "")
    assert "Saving step 4" in err
    assert checkpoint.steps(tmp_path / "ck") == [2]
    assert_ends_like_an_unbroken_run(tmp_path, 4)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_at_step_37_and_a_second_trainer(number, status, tmp_path):
    with child(tmp_path, 40, "wait", 37) as process:
        assert process.stdout.readline() == "waiting\n"
        with pytest.raises(jl.errors.CheckpointError, match="Another run"):
            trainer.train(tmp_path, 40)
        process.send_signal(number)
        out, err = process.communicate("\n", timeout=HANG_SECONDS)
    assert (process.returncode, out, checkpoint.steps(tmp_path / "ck")[-1]) == (status, "", 37)
    assert "Interrupted at step 37" in err
    assert_ends_like_an_unbroken_run(tmp_path, 40)


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    with child(tmp_path, 8, "wait_in_the_next_save", 5) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(HANG_SECONDS) == -signal.SIGINT
    assert_ends_like_an_unbroken_run(tmp_path, 8)


def test_following_another_process(tmp_path):
    _, evaluate, like = parts.build(seed=1)
    seen = parts.Seen()
    with child(tmp_path, 6, "wait", 3) as process:

        def release(state, outputs):
            if outputs.step == 2:
                print(file=process.stdin, flush=True)

        def gave_up():
            return process.poll() not in (None, 0)

        spec = jl.CheckpointSpec(tmp_path / "ck", iterate_interval_secs=0.05, iterate_stop_fn=gave_up)
        follower = jl.OuterLoop(None, [jl.EvalLoop(evaluate, end_actions=[seen, release])], spec)
        follower(like, eval_specs=[jl.EvalSpec(parts.loader(8))])
    logged = [row["eval/loss"] for row in parts.read_log(tmp_path) if "eval/loss" in row]
    assert (seen.steps, [outputs.summary()["loss"] for outputs in seen.outputs]) == ([2, 4, 6], logged)
