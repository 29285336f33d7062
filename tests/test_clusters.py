"""The manual's Slurm script, with stand-ins for Slurm's commands; and a loader that dies of the run's signal."""

import os
import signal
import subprocess

import pytest

import jaxloop as jl
from tests import parts

SCRIPT = (parts.ROOT / "docs/devices.md").read_text().split("### Slurm")[1].split("```sh\n")[1].split("```")[0]


@pytest.mark.parametrize(
    ("srun", "job_state", "status", "is_requeued"),
    [
        pytest.param("exit 143", "RUNNING", 143, True, id="time limit"),
        pytest.param("kill $PPID; exit 143", "RUNNING", 143, True, id="preempted with grace"),
        pytest.param("kill $PPID; exit 143", "COMPLETING", 143, False, id="scancel"),
        pytest.param("kill $PPID; exit 143", "", 143, False, id="gone from the queue"),
        pytest.param("exit 1", "RUNNING", 1, False, id="failed"),
        pytest.param("exit 0", "RUNNING", 0, False, id="completed"),
    ],
)
def test_the_slurm_job_is_requeued_only_to_go_on(tmp_path, srun, job_state, status, is_requeued):
    for name, body in {"srun": srun, "squeue": f"echo {job_state}", "scontrol": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    assert subprocess.run(["bash", "-c", SCRIPT], cwd=tmp_path, env=variables).returncode == status
    started, *later = (tmp_path / "calls").read_text().splitlines()
    assert started.startswith("srun --cpus-per-task=8 python")
    assert (later == ["squeue -h -j 7 -o %T", "scontrol requeue 7"]) == is_requeued
    assert any("scontrol" in call for call in later) == is_requeued


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, jl.Preempted), (signal.SIGINT, KeyboardInterrupt), (0, BrokenPipeError)]
)
def test_a_loader_that_fails_after_a_signal_does_not_hide_it(tmp_path, number, ending):
    def batches():
        yield from parts.numbers(2)
        if number:
            signal.raise_signal(number)
        raise BrokenPipeError

    with pytest.raises(ending):
        jl.OuterLoop(jl.TrainLoop(parts.adder()), [], jl.CheckpointSpec(tmp_path))(parts.counter(), batches(), 9, 2)
    assert jl.checkpoint.steps(tmp_path) == [2]


@pytest.mark.parametrize("is_signalled", [False, True])
def test_a_handler_of_dead_children_raises_only_without_a_signal(is_signalled):
    def complain(number, frame):
        raise ChildProcessError

    earlier = signal.signal(signal.SIGCHLD, complain)
    try:
        with pytest.raises(jl.Preempted if is_signalled else ChildProcessError), jl.SignalHandler():
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGCHLD)
        assert is_signalled or signal.getsignal(signal.SIGCHLD) is complain
    finally:
        signal.signal(signal.SIGCHLD, earlier)
