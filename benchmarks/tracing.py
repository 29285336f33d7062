"""What the trace costs, and how long a diff of two long runs takes.

python benchmarks/tracing.py [--rounds 11]

A run with checkpoints is timed in turns with the same run whose steps are kept from the tracer. That cannot resolve a
percent or two, so the host's time in the tracer is also given.
"""

import dataclasses
import tempfile
import time
from unittest import mock

import contenders
import jax.numpy as jnp
import numpy as np
import timing
from absl import app, flags, logging
from workloads import TINY, WORKLOADS

import jaxloop as jl
from jaxloop.run import _monitor, _run_tracer

ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each side.", lower_bound=1)


def cost(workload, scratch):
    def checkpoints():
        return [], jl.CheckpointSpec(tempfile.mkdtemp(dir=scratch), interval=jl.Every(seconds=600))

    traced = contenders.with_jaxloop(workload, workload.batches(), extras=checkpoints)

    def untraced():
        with mock.patch.object(_run_tracer.RunTracer, "on_steps", staticmethod(_monitor.ignore)):
            return traced()

    loops = {"traced": traced, "untraced": untraced}
    timing.check_that_they_train(loops)
    times = timing.seconds_in_turns(loops, ROUNDS.value)
    print(f"{workload.title}: {timing.ratio(times['traced'], times['untraced'])} the time without a trace")
    print(f"  the host spends {share_of_tracer(traced):.2%} of the run in the tracer", flush=True)


def share_of_tracer(train):
    seconds = []

    def timed(method):
        def call(*arguments):
            started = time.perf_counter()
            method(*arguments)
            seconds.append(time.perf_counter() - started)

        return call

    tracer = _run_tracer.RunTracer
    with mock.patch.multiple(tracer, on_steps=timed(tracer.on_steps), on_loop_end=timed(tracer.on_loop_end)):
        started = time.perf_counter()
        train()
    return sum(seconds) / (time.perf_counter() - started)


def a_million_steps(directory, changes_at):
    def update(count, x):
        return count + 1, {"loss": jnp.where(count + 1 < changes_at, x.mean(), 0)}

    data = jl.data.ArrayLoader(np.arange(64, dtype=np.float32), 4, repeat=True)
    spec = jl.CheckpointSpec(directory, interval=jl.Every(seconds=600))
    jl.OuterLoop(jl.TrainLoop(jl.FunctionStep(update)), None, spec)(0, data, 10**6, 1000)


def main(_):
    with tempfile.TemporaryDirectory() as scratch:
        cost(dataclasses.replace(TINY, steps=30_000), scratch)
        cost(WORKLOADS["gpt"], scratch)
        a_million_steps(f"{scratch}/a", changes_at=2 * 10**6)
        a_million_steps(f"{scratch}/b", changes_at=987_654)
        started = time.perf_counter()
        step = jl.report.diff(f"{scratch}/a", f"{scratch}/b").step
        print(f"Two runs of a million steps part at step {step:,}, found in {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
