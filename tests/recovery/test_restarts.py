"""Hangs, rollbacks in two processes, and resumes that check themselves."""

import concurrent.futures
import socket

import pytest

import jaxloop as jl
from tests import parts


def launch(directory, fault, processes=1):
    command = ["-m", "tests.recovery.job", directory, fault]
    if processes == 1:
        return [parts.python(*command, check=False)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda index: parts.python(*command, index, port, check=False, defaults=True), range(2)))


def result(directory, fault, processes=1):
    done = launch(directory, fault, processes)
    assert [each.returncode for each in done] == [0] * processes, [each.stderr for each in done]
    return done[0].stdout.splitlines()[-1], parts.read_log(directory)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return result(tmp_path_factory.mktemp("twin"), "none")


@pytest.mark.parametrize(
    ("place", "waited_for", "saved"),
    [("loader", "the next batch", 20), ("action", "an action", 30), ("save", "a save", 20)],
)
def test_a_hang_ends_the_process_and_the_run_goes_on_exactly(tmp_path, twin, place, waited_for, saved):
    (hung,) = launch(tmp_path / "run", place)
    assert hung.returncode == 124
    assert f"while waiting for {waited_for}" in hung.stderr and "in hang_in" in hung.stderr
    assert place == "loader" or jl.checkpoint.steps(tmp_path / "run/checkpoints")[-1] == saved
    assert result(tmp_path / "run", "none") == twin
    assert [each.ending for each in jl.types.History.read(tmp_path / "run/checkpoints").attempts] == [
        "hung",
        "completed",
    ]


def test_a_process_that_waits_for_a_stuck_one_ends_too(tmp_path):
    done = launch(tmp_path / "run", "action", 2)
    assert all(each.returncode for each in done) and 124 in [each.returncode for each in done]
    assert result(tmp_path / "run", "none", 2) == result(tmp_path / "twin", "none", 2)


def test_two_processes_roll_back_together_even_if_one_asks(tmp_path):
    assert result(tmp_path / "run", "rollback", 2) == result(tmp_path / "twin", "twin", 2)
    assert len(list((tmp_path / "run/checkpoints/skipped").iterdir())) == 6


def test_the_watchdog_allows_for_compiling():
    script = """
import threading, jaxloop as jl
from tests.recovery.clock import PATIENCE, Clock
clock = Clock()
def slow_to_trace(total, x):
    clock.advance(5)
    return total + x, None
for compile_seconds in (600, 2):
    watchdog = jl.WatchdogAction(PATIENCE, compile_seconds=compile_seconds)
    jl.TrainLoop(jl.FunctionStep(lambda *given: slow_to_trace(*given)), end_actions=[watchdog])(0.0, [1.0] * 3)
    for thread in threading.enumerate():
        if thread.name == "jaxloop-watchdog":
            thread.join()
    print("passed with", compile_seconds, flush=True)
"""
    done = parts.python("-c", script, check=False)
    assert (done.returncode, done.stdout) == (124, "passed with 600\n"), done.stderr
    assert "waiting for the compiler" in done.stderr


def test_the_watchdog_allows_for_reading_up_to_a_position(tmp_path):
    script = """
import sys, jaxloop as jl
from tests.recovery.clock import PATIENCE, Clock
clock = Clock()
def slow_batches():
    for _ in range(8):
        clock.advance(0.4 * PATIENCE)
        yield 1.0
    yield 1.0
loop = jl.TrainLoop(jl.FunctionStep(lambda total, x: (total + x, None)))
jl.OuterLoop(loop, [], jl.CheckpointSpec(sys.argv[1]))(0.0, iter([1.0] * 9), 8)
loop = jl.TrainLoop(loop.step, end_actions=[jl.WatchdogAction(PATIENCE)])
print(jl.OuterLoop(loop, [], jl.CheckpointSpec(sys.argv[1]))(0.0, slow_batches, 9)[0])
"""
    assert parts.python("-c", script, tmp_path).stdout == "9.0\n"
