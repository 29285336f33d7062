"""Memory, growth and start-up. Each figure comes from processes of its own.

python benchmarks/growth.py [--cases memory,steps,leaves,metrics,start,plot]
"""

import dataclasses
import itertools
import json
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import contenders
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from absl import app, flags, logging
from workloads import WORKLOADS, loss_fn

import jaxloop as jl

CHILD = flags.DEFINE_list("child", None, "A function and its arguments, for the processes that this script starts.")
IMPORT = "import jax, flax.linen, optax, time; t = time.perf_counter(); import jaxloop; print(time.perf_counter() - t)"


def child(*arguments):
    command = [sys.executable, __file__, f"--child={','.join(map(str, arguments))}"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def peak_gigabytes():
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return (
        on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    ) / 1e9


def train_a_gigabyte(how):
    """Twenty matrices and their two moments."""
    optimizer, data = contenders.OPTIMIZER, itertools.repeat(np.ones((8, 2040), np.float32))

    def build(key):
        return [jax.random.normal(own, (2040, 2040)) / 45 for own in jax.random.split(key, 20)]

    def loss(weights, x, ctx=None):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (x**2).mean()

    def update(state, x):
        updates, opt_state = optimizer.update(jax.grad(loss)(state[0], x), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    if how == "hand":
        state, step = (
            jax.jit(lambda key: (w := build(key), optimizer.init(w)))(jax.random.key(0)),
            jax.jit(update, donate_argnums=0),
        )
        for x in itertools.islice(data, 12):
            state = step(state, x)
    else:
        step = jl.Step(jax.random.key(0), jl.models.Lazy(build), optimizer, train=True, loss_fn=loss)
        state, _ = jl.OuterLoop(jl.TrainLoop(step, donate=how == "donate"))(
            step.initialize_model(next(data)), data, 12, 4
        )
    jax.block_until_ready(state)
    return peak_gigabytes()


def memory():
    hand, donate, default = (child("train_a_gigabyte", how) for how in ("hand", "donate", "default"))
    print(f"Peak with a 1 GB state: hand {hand:.2f} GB, donate=True {donate:.2f} GB, default {default:.2f} GB")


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


def microseconds(leaves, metrics):
    def loss(weights, x, ctx):
        return sum((w * x).mean() for w in weights) ** 2, {str(i): (x * i).mean() for i in range(int(metrics))}

    step = jl.Step(jax.random.key(0), [np.ones(8, np.float32)] * int(leaves), optax.sgd(1e-6), train=True, loss_fn=loss)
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
    return peak_gigabytes()


def plot():
    with tempfile.TemporaryDirectory() as directory:
        with pathlib.Path(directory, "metrics.jsonl").open("w") as file:
            for step, noise in enumerate(np.random.default_rng(0).random(1_000_000).tolist()):
                loss = 9 if step == 654_321 else 2 / (1 + step / 5e4) + noise / 5
                print(json.dumps({"step": step, "train/loss": loss, "train/accuracy": noise}), file=file)
        started = time.perf_counter()
        gigabytes = child("plot_log", directory)
        print(f"Plotting a million rows, with start-up: {time.perf_counter() - started:.1f} s, {gigabytes:.2f} GB")


CASES = flags.DEFINE_list("cases", ["memory", "steps", "leaves", "metrics", "start", "plot"], "What to measure.")


def main(_):
    if CHILD.value:
        print(json.dumps(globals()[CHILD.value[0]](*CHILD.value[1:])))
    for name in () if CHILD.value else CASES.value:
        globals()[name]()


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
