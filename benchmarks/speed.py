"""Times jaxloop and its alternatives in turns, in one process, with compilation left out.

python benchmarks/speed.py [--cases mlp,cnn] [--rounds 11] [--peers]
"""

import dataclasses
import functools
import io
import itertools
import math
import os
import statistics
import tempfile
import time

import contenders
import jax
import numpy as np
from absl import app, flags, logging
from timing import check_that_they_train, ratio, seconds_in_turns
from workloads import WORKLOADS

import jaxloop as jl


class Terminal(io.StringIO):
    def isatty(self):
        return True


def _prefetched(batches):
    return jl.data.prefetch(itertools.cycle(batches))


def training(name, scratch):
    workload = WORKLOADS[name]
    batches, steps = workload.batches(), {}
    trainers = {"hand": contenders.by_hand(workload, batches), "jaxloop": contenders.with_jaxloop(workload, batches)}
    if name != "cnn" or jax.default_backend() != "cpu":  # On a CPU, a plain scan slows convolutions down tenfold.
        trainers["limit"] = contenders.limit(workload, batches)
    if name in ("mlp", "deep"):
        import libraries

        trainers["NNX"] = contenders.with_jaxloop(workload, batches, model=libraries.in_nnx(workload))
        trainers["Equinox"] = contenders.with_jaxloop(workload, batches, model=libraries.in_equinox(workload))
    if name == "mlp":
        arrays = jax.tree.map(lambda *rows: np.concatenate(rows), *batches)
        loader = functools.partial(jl.data.ArrayLoader, arrays, workload.batch_size, repeat=True)
        trainers["ArrayLoader"] = contenders.with_jaxloop(workload, batches, data=lambda _: loader())
        trainers["with prefetch"] = contenders.with_jaxloop(workload, batches, data=_prefetched)
        trainers["device batches"] = contenders.with_jaxloop(workload, jax.device_put(batches))
    if PEERS.value:
        import peers

        trainers["Keras"], steps["Keras"] = peers.with_keras(workload, batches)
        trainers["REAX"], steps["REAX"] = peers.with_reax(workload, batches)
    check_that_they_train(trainers)
    return workload.title, trainers, {**dict.fromkeys(trainers, workload.steps), **steps}


def evaluation(scratch):
    workload = WORKLOADS["mlp"]
    evaluators = contenders.evaluators(workload, workload.batches())
    if not math.isclose(evaluators["hand"](), evaluators["jaxloop"](), rel_tol=1e-3):
        raise RuntimeError("The evaluations disagree.")
    return f"Evaluating the {workload.title}", evaluators, dict.fromkeys(evaluators, workload.steps)


def slow_loader(name, burst, scratch, *, steps, alone=False, **changes):
    """The loader sleeps for as long as `burst` steps take, once in that many batches."""
    workload = dataclasses.replace(WORKLOADS[name], steps=steps, **changes)
    maker = contenders.with_train_loop if alone else contenders.with_jaxloop
    train, pace = maker(workload, batches := workload.batches()), 0.0

    def fast():
        nonlocal pace  # The loader follows the step's time as it drifts.
        started, losses = time.perf_counter(), train()
        pace = (time.perf_counter() - started) / steps
        return losses

    def slow(batches):
        for i, batch in enumerate(itertools.cycle(batches)):
            if i % burst == burst // 2:
                time.sleep(burst * pace)
            yield batch

    trainers = {
        "step alone": fast,
        "jaxloop": maker(workload, batches, data=slow),
        "with prefetch": maker(workload, batches, data=lambda batches: jl.data.prefetch(slow(batches))),
    }
    check_that_they_train(dict(reversed(trainers.items())))
    trainers["loader alone"] = lambda: list(itertools.islice(slow(batches), steps))
    title = f"A loader that waits once in {burst}: {name}, batch {workload.batch_size}{', TrainLoop alone' * alone}"
    return title, trainers, dict.fromkeys(trainers, steps)


def everything_on(scratch):
    """Long enough for a checkpoint on the interval, besides the last."""
    workload = dataclasses.replace(WORKLOADS["deep"], steps=50_000)
    short = dataclasses.replace(workload, steps=5000)
    os.environ["TERM"] = "xterm"

    def extras():
        directory = tempfile.mkdtemp(dir=scratch)
        actions = [jl.ProgressAction(Terminal()), jl.SummaryAction(jl.writers.JsonlWriter(directory))]
        return actions, jl.CheckpointSpec(f"{directory}/checkpoints", interval=jl.Every(seconds=5))

    batches = workload.batches()
    trainers = {
        "hand": contenders.by_hand(short, batches),
        "jaxloop": contenders.with_jaxloop(workload, batches, extras=extras),
    }
    check_that_they_train(trainers)
    return "The 25 layers with bar, log and checkpoints", trainers, {"hand": short.steps, "jaxloop": workload.steps}


def logs(scratch):
    workload = dataclasses.replace(WORKLOADS["deep"], steps=5000)

    def extras():
        directory = tempfile.mkdtemp(dir=scratch)
        writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(directory), jl.writers.TensorBoardWriter(directory))
        return [jl.SummaryAction(writer)], None

    batches = workload.batches()
    trainers = {
        "jaxloop": contenders.with_jaxloop(workload, batches),
        "with logs": contenders.with_jaxloop(workload, batches, extras=extras),
    }
    check_that_they_train(trainers)
    return "The 25 layers with JSONL and TensorBoard", trainers, dict.fromkeys(trainers, workload.steps)


CASES = {
    **{name: functools.partial(training, name) for name in WORKLOADS},
    "eval": evaluation,
    "even": functools.partial(slow_loader, "deep", 1, steps=5000, batch_size=128),
    "bursts": functools.partial(slow_loader, "deep", 20, steps=5000, batch_size=128),
    "long-bursts": functools.partial(slow_loader, "deep", 250, steps=10_000, batch_size=128),
    "cnn-even": functools.partial(slow_loader, "cnn", 1, steps=1500),
    "cnn-bursts": functools.partial(slow_loader, "cnn", 20, steps=1500),
    "mlp-bursts": functools.partial(slow_loader, "mlp", 20, steps=50_000),
    "alone": functools.partial(slow_loader, "deep", 1, steps=5000, batch_size=128, alone=True),
    "everything": everything_on,
    "logs": logs,
}
NAMES = flags.DEFINE_list("cases", list(CASES), "What to time.")
ROUNDS = flags.DEFINE_integer("rounds", 11, "Timed turns for each loop.", lower_bound=1)
PEERS = flags.DEFINE_bool("peers", False, "Time Keras and REAX too.")


def main(_):
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; medians of {ROUNDS.value} rounds, with the range")
    for name in NAMES.value:
        with tempfile.TemporaryDirectory() as scratch:
            title, trainers, steps = CASES[name](scratch)
            times = seconds_in_turns(trainers, ROUNDS.value)
        times = {who: [seconds / steps[who] for seconds in own] for who, own in times.items()}
        print(title)
        for who, own in times.items():
            compared = "" if who == "jaxloop" else f"  {ratio(own, times['jaxloop'])} jaxloop's time"
            print(f"  {who:<15}{statistics.median(own) * 1e6:>9,.1f} us a step{compared}", flush=True)
        if "loader alone" in times:
            slower = list(map(max, times["step alone"], times["loader alone"]))
            for who in ("jaxloop", "with prefetch"):
                print(f"  {who} takes {ratio(times[who], slower)} the time of the slower", flush=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
