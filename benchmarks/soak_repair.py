"""Meets runs with random trouble, under a supervisor that only restarts the command, and compares each with its twin.

python benchmarks/soak_repair.py [--events 200] [--seed 0] [--processes 1,2]

The events are SIGKILL and SIGTERM at random moments, batches with a huge or a NaN target, hangs in the loader, an
action or a save, and storage operations that fail twice. The twin has none of them, and lacks the bad batches.
"""

import collections
import contextlib
import errno
import hashlib
import multiprocessing
import os
import pathlib
import random
import signal
import socket
import tempfile
import threading
import time

import jax
import numpy as np
import optax
from absl import app, flags

import jaxloop as jl

STEPS = 1000
EVENTS_PER_RUN = 20
POISONS = {"spike": 100.0, "NaN": np.nan}
HANGS = ["hang in the loader", "hang in an action", "hang in a save"]
KINDS = [*POISONS, *HANGS, *["SIGKILL", "SIGTERM", "storage error"] * 2]


class Batches:
    """Each process has its own rows. `bad` holds the factor of each bad batch."""

    def __init__(self, bad, is_twin, meet):
        self._indices = [index for index in range(2 * STEPS) if not (is_twin and index in bad)]
        self._bad = bad
        self._meet = meet
        self._next = 0

    def __iter__(self):
        return self

    def __next__(self):
        index = self._indices[self._next]
        self._next += 1
        self._meet("hang in the loader", index)
        rng = np.random.default_rng([index, jax.process_index()])
        x = rng.normal(size=(32, 4)).astype(np.float32)
        return {"x": x, "y": np.float32(self._bad.get(index, 1)) * (x.sum(1) + rng.normal(size=32).astype(np.float32))}

    def get_state(self):
        return self._next

    def set_state(self, saved):
        self._next = saved


def loss_fn(weights, batch, ctx):
    return (batch["x"] @ (weights + 0.01 * jax.random.normal(ctx.key, (4,))) - batch["y"]) ** 2


def train(directory, plan, is_twin, index, processes, port):
    """One process of one launch. `plan` holds the kind of trouble at each step; a file notes that it has been met."""
    with open(directory / f"output_{index}", "a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, processes, index, **options)
    progress = 0
    failures_left = 0

    def take(kind, step):
        due = [at for at, (planned, victim) in plan.items() if (planned, victim) == (kind, index) and at <= step]
        for at in [] if is_twin else due:
            with contextlib.suppress(FileExistsError):
                (directory / f"met_{at}").touch(exist_ok=False)
                return True
        return False

    def meet(kind, step):
        if take(kind, step):
            threading.Event().wait()

    def trouble(state, outputs):
        nonlocal progress
        progress = outputs.step
        meet("hang in an action", progress)
        for number in (signal.SIGKILL, signal.SIGTERM):
            if take(number.name, progress):
                threading.Timer(random.uniform(0, 0.15), os.kill, (os.getpid(), number)).start()
        time.sleep(0.02)

    def replace(source, target, replace=os.replace):
        nonlocal failures_left
        if not failures_left and take("storage error", progress):
            failures_left = 2
        if failures_left:
            failures_left -= 1
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    def save(store, *arguments, save=jl.checkpoint.Store.save, **options):
        meet("hang in a save", progress)
        save(store, *arguments, **options)

    os.replace = replace
    jl.checkpoint.Store.save = save
    partitioner = jl.DataParallelPartitioner() if processes > 1 else None
    step = jl.Step(jax.random.key(0), np.ones(4, np.float32), optax.adam(0.01), partitioner, True, loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    actions = [log, trouble, jl.SpikeAction(max_rollbacks=100), jl.WatchdogAction(4)]
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=actions, on_nonfinite="rollback", max_rollbacks=100),
        checkpoint_spec=jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(steps=45), keep=2),
    )
    data = Batches({at: POISONS[kind] for at, (kind, _) in plan.items() if kind in POISONS}, is_twin, meet)
    state, _ = outer_loop(lambda: step.initialize_model({"x": (2, 4), "y": (2,)}), data, STEPS, 20)
    leaves = jax.tree.leaves(jl.distributed.to_host(state))
    (directory / f"result_{index}").write_text(hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest())


def supervise(context, directory, plan, processes, is_twin=False):
    """Starts the job again until it ends well. As a scheduler does, it ends all processes soon after one has failed."""
    directory.mkdir()
    for _ in range(2 * EVENTS_PER_RUN):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        arguments = [(directory, plan, is_twin, index, processes, port) for index in range(processes)]
        job = [context.Process(target=train, args=each) for each in arguments]
        for process in job:
            process.start()
        while any(process.is_alive() for process in job) and not any(process.exitcode for process in job):
            time.sleep(0.05)
        for process in job:
            process.join(1)
            process.kill()
            process.join()
        if not any(process.exitcode for process in job):
            log = {name: np.stack(series).tolist() for name, series in jl.report.read_metrics(directory).items()}
            return (directory / "result_0").read_text(), log
    raise RuntimeError(f"The run never ended. Its plan was {plan}.\n{(directory / 'output_0').read_text()[-3000:]}")


def soak(context, root, events, rng, processes):
    """Returns the events that one run has met."""
    plan = {}
    for step in rng.sample(range(100, STEPS - 100), events):
        kind = rng.choice(KINDS)
        plan[step] = (kind, 0 if kind == "storage error" else rng.randrange(processes))
    if supervise(context, root / "run", plan, processes) != supervise(context, root / "twin", plan, processes, True):
        raise RuntimeError(f"The state or the log differs from the twin's. The plan was {plan}.")
    if "not exact" in (root / "run" / "output_0").read_text():
        raise RuntimeError(f"An exact resume was reported as not exact. The plan was {plan}.")
    return [kind for step, (kind, _) in plan.items() if kind in POISONS or (root / "run" / f"met_{step}").exists()]


def main(_):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxloop", "orbax.checkpoint"])
    rng = random.Random(flags.FLAGS.seed)
    met = collections.Counter()
    runs = collections.Counter()
    while met.total() < flags.FLAGS.events:
        processes = int(flags.FLAGS.processes[runs.total() % len(flags.FLAGS.processes)])
        with tempfile.TemporaryDirectory() as root:
            events = min(EVENTS_PER_RUN, flags.FLAGS.events - met.total())
            met.update(soak(context, pathlib.Path(root), events, rng, processes))
        runs[processes] += 1
        print(f"{met.total()} events so far", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(met.items())))
    print(f"{met.total()} events; all {runs.total()} runs ({runs[2]} with two processes) ended equal to their twins")


if __name__ == "__main__":
    flags.DEFINE_integer("events", 200, "How many events the runs must meet.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the events.")
    flags.DEFINE_list("processes", ["1", "2"], "The sizes of the jobs, in turns.")
    app.run(main)
