"""Jobs of two real processes, with two devices each. The scenarios are in job.py."""

import contextlib
import signal
import socket
import subprocess
import sys
import types

import jax
import pytest

import jaxloop as jl
from tests import compilation, parts
from tests.distributed import job


def launch(root, *scenarios, check=True, hang_seconds=900, **variables):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # With jax 0.12.1, the processes of a job can hang in a collective if they share a compilation cache.
    environment = compilation.without_cache(parts.environment()) | variables
    with contextlib.ExitStack() as stack:
        processes, files = [], [(root / f"{index}.out", root / f"{index}.err") for index in range(2)]
        for index, pair in enumerate(files):
            command = [sys.executable, job.__file__, *map(str, (port, index, root)), *scenarios]
            out, err = (stack.enter_context(file.open("w")) for file in pair)
            processes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=err))
            stack.callback(processes[-1].kill)
        statuses = [process.wait(hang_seconds) for process in processes]
    outs, errs = ([pair[i].read_text() for pair in files] for i in range(2))
    assert not check or statuses == [0, 0], "\n\n".join(errs)
    return types.SimpleNamespace(statuses=statuses, outs=outs, errs=errs)


def test_data_and_decisions(tmp_path):
    scenarios = "uneven_shards random_shards slow_loader clocks_disagree one_process_has_actions epochs_and_own_loops"
    done = launch(tmp_path, *scenarios.split(), "tokens_of_all_processes", "only_process_0_speaks", "single_devices")
    assert ["train/loss" in out for out in done.outs] == [True, False]
    assert all("a step runs on a single device" in err for err in done.errs)


def test_signals_and_errors_after_jaxs_own_initialize(tmp_path):
    assert launch(tmp_path, "one_is_signalled", "errors_reach_all", PLAIN_JAX="1").statuses == [0, 0]


def test_slow_processes_are_waited_for(tmp_path):
    assert launch(tmp_path, "slow_compiler", "slow_save", "initializing_sends_one_batch").statuses == [0, 0]


def test_the_hosts_agree_without_the_devices(tmp_path):
    scenarios = "exchanges agreeing_while_a_step_is_held a_late_nan_reaches_all rows_on_the_second_axis"
    assert launch(tmp_path, *scenarios.split()).statuses == [0, 0]


def test_a_dead_process_raises_an_error_in_the_other(tmp_path):
    done = launch(tmp_path, "one_dies_between_exchanges", check=False)
    assert done.statuses == [1, -signal.SIGKILL]
    assert "Another process has ended" in done.errs[0]


def test_partitioners(tmp_path):
    assert launch(tmp_path, "partitioners").statuses == [0, 0]


def test_kills_damage_and_other_process_counts(tmp_path, said):
    one = jl.FSDPPartitioner(jl.partition.make_mesh(devices=jax.devices()[:2]))
    alone = job.fit(tmp_path / "alone", 12, partitioner=one)
    job.fit(tmp_path / "from_one_process", 5, partitioner=one)
    first = launch(tmp_path, "straight", "cut", "from_one_process", "damaged", "killed", check=False)
    assert first.statuses[1] == -signal.SIGKILL and first.statuses[0], first.errs[1]
    launch(tmp_path, "killed")

    def final(name):
        return jl.checkpoint.restore(tmp_path / name / "ck", alone, 12)

    for name in ("killed", "damaged"):
        parts.assert_same(final(name), final("straight"))
        assert parts.read_log(tmp_path / name) == parts.read_log(tmp_path / "straight")
    parts.assert_close([final("straight"), final("from_one_process")], [alone, alone], 1e-4)
    parts.assert_close(job.fit(tmp_path / "cut", 12, partitioner=one), alone, 1e-4)
    assert not said("does not carry over")
    (tmp_path / "killed/ck/12").rename(tmp_path / "12")
    assert job.fit(tmp_path / "killed", 11, partitioner=one, data=[parts.arrays(8)] * 3).step == 11
    assert said("of 2 process(es), and this job has 1. The position in a list does not carry over")


@pytest.mark.parametrize(
    ("scenario", "cause"), [("one_is_stuck", "a bad action"), ("one_fails_outside_a_loop", "a bad script")]
)
def test_an_error_in_one_process_ends_all(scenario, cause, tmp_path):
    # Left to JAX, the processes would wait for its shutdown timeout of 600 seconds.
    done = launch(tmp_path, scenario, check=False, hang_seconds=400)
    assert all(done.statuses)
    assert f"ValueError: {cause}" in done.errs[1]
