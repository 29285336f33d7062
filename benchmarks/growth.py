"""Growth and start-up. Each figure comes from processes of its own.

python benchmarks/growth.py [--cases steps,loop,loader,save,rewind,leaves,metrics,start,plot]
"""

import dataclasses
import itertools
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import contenders
import jax
import numpy as np
import optax
import processes
import psutil
from absl import app, flags, logging
from workloads import WORKLOADS, loss_fn

import jaxloop as jl

IMPORT = "import jax, flax.linen, optax, time; t = time.perf_counter(); import jaxloop; print(time.perf_counter() - t)"


def child(function, *arguments):
    return processes.call(f"growth.{function}", *arguments)


def train_a_million():
    workload, seen = dataclasses.replace(WORKLOADS["mlp"], steps=1_000_000), {}

    def note(state, outputs):
        if outputs.step % 100_000 == 0:
            seen[outputs.step] = time.perf_counter(), psutil.Process().memory_info().rss / 1e6

    contenders.with_jaxloop(workload, workload.batches(), extras=lambda: ([note], None))()
    return list(seen.values())


def steps():
    times, megabytes = zip(*child("train_a_million"), strict=True)
    print(f"After 100,000 steps {megabytes[0]:.0f} MB, after 1,000,000 {megabytes[-1]:.0f} MB")
    print("Seconds for each further 100,000:", " ".join(f"{seconds:.1f}" for seconds in np.diff(times)))


def one_loop(steps):
    def update(state, x):
        return {"step": state["step"] + 1}, {str(i): (x * i).mean() for i in range(10)}

    loop = jl.TrainLoop(jl.FunctionStep(update))
    data = jl.data.ArrayLoader(np.ones((64, 8), np.float32), 4, repeat=True)
    with tempfile.TemporaryDirectory() as directory:
        spec = jl.CheckpointSpec(directory, interval=jl.Every(steps=20_000))
        started = time.perf_counter()
        jl.OuterLoop(loop, None, spec)({"step": 0}, data, steps)
        return time.perf_counter() - started


def loop():
    seconds = [f"{child('one_loop', steps):.1f} s" for steps in (100_000, 200_000, 400_000)]
    print("One loop of 100,000, 200,000 and 400,000 steps, with 10 metrics and a save every 20,000:", *seconds)


class Shuffler:
    """A loader whose state holds its whole order."""

    def __init__(self, size):
        self.set_state({"order": np.random.default_rng(0).permutation(size), "next": 0})

    def __iter__(self):
        return self

    def __next__(self):
        self.next += 1
        return self.order[self.next % len(self.order), None].astype(np.float32)

    def get_state(self):
        return {"order": self.order, "next": self.next}

    def set_state(self, saved):
        self.order = saved["order"]
        self.next = saved["next"]


def shuffled(size):
    loop = jl.TrainLoop(jl.FunctionStep(lambda total, x: (total + x.sum(), None)))
    with tempfile.TemporaryDirectory() as directory:
        jl.OuterLoop(loop, None, jl.CheckpointSpec(directory))(0.0, Shuffler(size), 1000)
    return processes.peak_bytes() / 1e6


def loader():
    megabytes = child("shuffled", 1_280_000) - child("shuffled", 10)
    print(f"A loader whose state holds 1.28 million indices, or 10 MB: {megabytes:.0f} MB more")


def first_save(leaves):
    state = jax.device_put([np.full((8, 8 + i % 12), i, np.float32) for i in range(leaves)])
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        jl.checkpoint.save(directory, state, step=1)
        return time.perf_counter() - started


def save():
    print("The first save of 300 and 3,000 leaves:", *(f"{child('first_save', count):.1f} s" for count in (300, 3000)))


def rewind_log(writer, directory):
    before = processes.peak_bytes()
    writer = getattr(jl.writers, writer)(directory)
    writer.rewind(999_000)
    writer.write_scalars(999_001, {"train/loss": 0.5})
    return (processes.peak_bytes() - before) / 1e6


def rewind():
    with tempfile.TemporaryDirectory() as directory:
        write_a_million_rows(directory)
        with pathlib.Path(directory, "metrics.csv").open("w") as file:
            print("step,train/loss", file=file)
            file.writelines(f"{step},{1 / (1 + step)}\n" for step in range(1_000_000))
        megabytes = [f"{child('rewind_log', name, directory):.0f} MB more" for name in ("JsonlWriter", "CsvWriter")]
    print("A resume over a million rows of JSONL and of CSV:", *megabytes)


def microseconds(leaves, metrics):
    def loss(weights, x, ctx):
        return sum((w * x).mean() for w in weights) ** 2, {str(i): (x * i).mean() for i in range(metrics)}

    step = jl.Step(jax.random.key(0), [np.ones(8, np.float32)] * leaves, optax.sgd(1e-6), train=True, loss_fn=loss)
    state, data, times = step.initialize_model((4, 8)), itertools.repeat(np.ones((4, 8), np.float32)), []
    for _ in range(6):
        started = time.perf_counter()
        jl.OuterLoop(jl.TrainLoop(step, end_actions=[lambda _, outputs: outputs.summary()]))(state, data, 3000, 100)
        times.append((time.perf_counter() - started) / 3000 * 1e6)
    return statistics.median(times[1:])


def leaves():
    print("A step with 100 and 1,000 leaves:", *(f"{child('microseconds', count, 1):.0f} us" for count in (100, 1000)))


def metrics():
    print("A step with 10 and 100 metrics:", *(f"{child('microseconds', 1, count):.1f} us" for count in (10, 100)))


def first_step(name, how, cache=None):
    """From making the state to having the first loss, in a process that has compiled nothing."""
    workload = WORKLOADS[name]
    (batch,), _ = workload.batches(1), jax.devices()
    if cache:
        jl.debug.use_compilation_cache(cache)
    started = time.perf_counter()
    if how == "hand":
        state = jax.jit(lambda: (params := workload.params(), contenders.OPTIMIZER.init(params)))()
        step = jax.jit(lambda state, batch: contenders.update(workload.model, *state, batch), donate_argnums=0)
        np.asarray(step(state, batch)[2])
    else:
        step = jl.Step(jax.random.key(0), workload.model, contenders.OPTIMIZER, train=True, loss_fn=loss_fn)
        jl.OuterLoop(jl.TrainLoop(step))(step.initialize_model(batch), [batch], 1)
    return time.perf_counter() - started


def start():
    for name in ("mlp", "deep", "cnn"):
        hand, ours = np.median([[child("first_step", name, how) for how in ("hand", "jaxloop")] for _ in range(3)], 0)
        with tempfile.TemporaryDirectory() as cache:
            cached = [child("first_step", name, "jaxloop", cache) for _ in range(2)][1]
        print(
            f"First step of {name}: hand {hand:.2f} s, jaxloop {ours:.2f} s ({ours / hand:.2f}x), cached {cached:.2f} s"
        )
    seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import jaxloop adds {statistics.median(seconds):.2f} s")


def plot_log(directory):
    jl.report.plot(directory).savefig(f"{directory}/plot.png")
    return processes.peak_bytes() / 1e9


def write_a_million_rows(directory):
    with pathlib.Path(directory, "metrics.jsonl").open("w") as file:
        for step, noise in enumerate(np.random.default_rng(0).random(1_000_000).tolist()):
            loss = 9 if step == 654_321 else 2 / (1 + step / 5e4) + noise / 5
            print(json.dumps({"step": step, "train/loss": loss, "train/accuracy": noise}), file=file)


def plot():
    with tempfile.TemporaryDirectory() as directory:
        write_a_million_rows(directory)
        started = time.perf_counter()
        gigabytes = child("plot_log", directory)
        print(f"Plotting a million rows, with start-up: {time.perf_counter() - started:.1f} s, {gigabytes:.2f} GB")


CASES = {case.__name__: case for case in (steps, loop, loader, save, rewind, leaves, metrics, start, plot)}
NAMES = flags.DEFINE_list("cases", list(CASES), "What to measure.")


def main(_):
    for name in NAMES.value:
        CASES[name]()


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
