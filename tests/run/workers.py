"""Signals to a job that has PyTorch's loader workers. `make test-loaders` runs this file."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from jaxloop import checkpoint
from tests import parts

JOB = """
import sys
import numpy as np
import torch
import jaxloop as jl
from tests import parts

directory, kind = sys.argv[1:]

def loader(rows):
    data = torch.arange(float(rows))[:, None]
    return torch.utils.data.DataLoader(data, 1, num_workers=2, persistent_workers=kind == "persistent")

class Adder(jl.FunctionStep):
    def preprocess_batch(self, batch):
        return np.asarray(batch)

def announce(state, outputs):
    if outputs.step == 40:
        print("training", flush=True)

data = jl.data.prefetch(loader(10**6)) if kind == "prefetched" else loader(10**6)
train = jl.TrainLoop(Adder(parts.add), end_actions=[announce])
evaluate = jl.EvalLoop(Adder(lambda state, batch: {"value": batch.mean()}, train=False))
spec = jl.CheckpointSpec(directory, interval=10**6)
evaluation = jl.EvalSpec(loader(2), should_eval_fn=lambda context: context.step_num == 20)
jl.OuterLoop(train, [evaluate], spec)(parts.counter(), data, 10**6, 20, [evaluation])
"""


@pytest.fixture(params=["plain", "persistent", "prefetched"])
def job(request, tmp_path):
    """It is training, in a process group of its own."""
    command = [sys.executable, "-c", JOB, str(tmp_path), request.param]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=parts.environment(), start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "training\n", process.stderr.read()
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def assert_saved(directory):
    (step,) = checkpoint.steps(directory)
    state = checkpoint.restore(directory, parts.counter())
    assert step >= 40 and state == {"step": step, "total": sum(range(step))}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_to_the_group_saves(job, tmp_path, number, status):
    os.killpg(job.pid, number)
    _, errors = job.communicate(timeout=300)
    assert job.returncode == status and "Run the same command to resume" in errors, errors
    assert_saved(tmp_path)


def test_the_workers_may_be_signalled_first(job, tmp_path):
    # PyTorch's workers leave quietly if the signal comes from their parent, and die if it comes from anyone else.
    for process in [*psutil.Process(job.pid).children(), job]:
        process.terminate()
    _, errors = job.communicate(timeout=300)
    assert job.returncode == 143, errors
    assert_saved(tmp_path)


def test_a_worker_that_dies_alone_is_an_error(job, tmp_path):
    max(psutil.Process(job.pid).children(), key=psutil.Process.create_time).kill()
    _, errors = job.communicate(timeout=300)
    assert job.returncode == 1, errors
    # If it dies while it hands a batch over, PyTorch raises the broken connection's error instead.
    assert "DataLoader worker" in errors or "rebuild_storage_fd" in errors, errors
