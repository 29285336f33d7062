"""The cases that `speed.py` and `against_release.py` time.

`against_release.py` runs this file on earlier commits too, so it uses only the API of release 0.1.0.
"""

import dataclasses
import functools
import io
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable

import contenders
import jax
import numpy as np
from timing import check_that_they_train
from workloads import TINY, TINY_DEEP, WORKLOADS

import jaxloop as jl


@dataclasses.dataclass(frozen=True)
class Options:
    """How to set a case up.

    Attributes:
        scratch: A directory for logs and checkpoints.
        baselines: Whether to include the loops that are only there for comparison, such as the hand-written one.
        peers: Whether to include Keras and REAX.
    """

    scratch: str
    baselines: bool = True
    peers: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """Loops to be timed in turns. All have been run once, so they are compiled.

    Attributes:
        title: What they do.
        loops: A function for each contender.
        steps: How many steps one call of each function runs.
    """

    title: str
    loops: dict[str, Callable[[], object]]
    steps: dict[str, int]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def _prefetched(batches):
    return jl.data.prefetch(itertools.cycle(batches))


def training(name, options):
    workload = WORKLOADS[name]
    batches = workload.batches()
    with_jaxloop = functools.partial(contenders.with_jaxloop, workload)
    loops = {}
    if options.baselines:
        loops["hand"] = contenders.by_hand(workload, batches)
    loops["jaxloop"] = with_jaxloop(batches)
    # On a CPU, a plain scan slows convolutions down tenfold.
    if options.baselines and name != "large" and (name != "cnn" or jax.default_backend() != "cpu"):
        loops["limit"] = contenders.limit(workload, batches)
    if name in ("mlp", "deep"):
        import libraries

        loops["not fixed"] = with_jaxloop(batches, data=itertools.cycle)
        loops["NNX"] = with_jaxloop(batches, model=libraries.in_nnx(workload))
        loops["Equinox"] = with_jaxloop(batches, model=libraries.in_equinox(workload))
    if name == "mlp":
        arrays = jax.tree.map(lambda *rows: np.concatenate(rows), *batches)
        loader = functools.partial(jl.data.ArrayLoader, arrays, workload.batch_size, repeat=True)
        loops["ArrayLoader"] = with_jaxloop(batches, data=lambda _: loader())
        loops["with prefetch"] = with_jaxloop(batches, data=_prefetched)
        loops["device batches"] = with_jaxloop(jax.device_put(batches))
    steps = dict.fromkeys(loops, workload.steps)
    if options.peers:
        import peers

        loops["Keras"], steps["Keras"] = peers.with_keras(workload, batches)
        loops["REAX"], steps["REAX"] = peers.with_reax(workload, batches)
    check_that_they_train(loops)
    return Case(workload.title, loops, steps)


def _pair(title, workload, loops, options):
    """Makes a case of a hand loop and jaxloop."""
    if not options.baselines:
        del loops["hand"]
    check_that_they_train(loops)
    return Case(title, loops, dict.fromkeys(loops, workload.steps))


def replay_buffer(options):
    workload = dataclasses.replace(WORKLOADS["mlp"], steps=4000, loop_steps=20)
    loops = contenders.with_replay_buffer(workload, workload.batches(), rows=615_000)
    return _pair("The first MLP with a replay buffer of 160 MB, loops of 20", workload, loops, options)


def unfused(workload, options):
    batches = workload.batches()
    loops = {
        "hand": contenders.by_hand(workload, batches),
        "jaxloop": contenders.with_jaxloop(workload, batches, steps_per_call=1),
        "not fixed": contenders.with_jaxloop(workload, batches, steps_per_call=1, data=itertools.cycle),
    }
    return _pair(f"{workload.title}, steps_per_call=1", workload, loops, options)


def step_alone(options):
    loops = contenders.steps_alone(TINY, TINY.batches())
    return _pair(f"{TINY.title}, the step called alone", TINY, loops, options)


def four_shapes(options):
    sizes = np.random.default_rng(0).choice([8, 16, 24, 32], 997)
    batches = TINY.batches(len(sizes))
    batches = [{name: x[:size] for name, x in batch.items()} for batch, size in zip(batches, sizes, strict=True)]
    loops = {
        "hand": contenders.by_hand(TINY, batches),
        "jaxloop": contenders.with_jaxloop(TINY, batches),
        "not fixed": contenders.with_jaxloop(TINY, batches, data=itertools.cycle),
    }
    return _pair("The tiny MLP with batches of four shapes in random order", TINY, loops, options)


def action_on_each_step(options):
    workload = dataclasses.replace(TINY, steps=1500)
    loops = contenders.reading_each_step(workload, workload.batches())
    loops["not fixed"] = contenders.reading_each_step(workload, workload.batches(), itertools.cycle)["jaxloop"]
    return _pair("The tiny MLP with an action that reads each step's loss", workload, loops, options)


def evaluation(options):
    workload = WORKLOADS["mlp"]
    loops = contenders.evaluators(workload, workload.batches())
    if not math.isclose(loops["hand"](), loops["jaxloop"](), rel_tol=1e-3):
        raise RuntimeError("The evaluations disagree.")
    if not options.baselines:
        del loops["hand"]
    return Case(f"Evaluating the {workload.title}", loops, dict.fromkeys(loops, workload.steps))


def everything_on(options):
    """Long enough for a checkpoint on the interval, besides the last."""
    workload = dataclasses.replace(WORKLOADS["deep"], steps=50_000)
    short = dataclasses.replace(workload, steps=5000)
    os.environ["TERM"] = "xterm"

    def extras():
        directory = tempfile.mkdtemp(dir=options.scratch)
        actions = [jl.ProgressAction(Terminal()), jl.SummaryAction(jl.writers.JsonlWriter(directory))]
        return actions, jl.CheckpointSpec(f"{directory}/checkpoints", interval=jl.Every(seconds=5))

    batches = workload.batches()
    loops = {}
    if options.baselines:
        loops["hand"] = contenders.by_hand(short, batches)
    loops["jaxloop"] = contenders.with_jaxloop(workload, batches, extras=extras)
    check_that_they_train(loops)
    return Case("The 25 layers with bar, log and checkpoints", loops, {"hand": short.steps, "jaxloop": workload.steps})


def logs(options):
    workload = dataclasses.replace(WORKLOADS["deep"], steps=5000)

    def extras():
        directory = tempfile.mkdtemp(dir=options.scratch)
        writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(directory), jl.writers.TensorBoardWriter(directory))
        return [jl.SummaryAction(writer)], None

    batches = workload.batches()
    loops = {}
    if options.baselines:
        loops["jaxloop"] = contenders.with_jaxloop(workload, batches)
    loops["with logs"] = contenders.with_jaxloop(workload, batches, extras=extras)
    if options.baselines:

        def each_step():
            return [
                jl.SummaryAction(jl.writers.JsonlWriter(tempfile.mkdtemp(dir=options.scratch)), per_step=True)
            ], None

        loops["each step"] = contenders.with_jaxloop(workload, batches, extras=each_step)
    check_that_they_train(loops)
    return Case("The 25 layers with JSONL and TensorBoard", loops, dict.fromkeys(loops, workload.steps))


def slow_loader(options, *, burst, alone=False):
    """The loader sleeps for as long as `burst` steps take, once in that many batches."""
    workload = dataclasses.replace(WORKLOADS["deep"], steps=5000, batch_size=128)
    batches = workload.batches()
    maker = contenders.with_train_loop if alone else contenders.with_jaxloop
    train = maker(workload, batches)
    seconds_per_step = 0.0

    def fast():
        nonlocal seconds_per_step  # The loader follows the step's time as it drifts.
        started = time.perf_counter()
        losses = train()
        seconds_per_step = (time.perf_counter() - started) / workload.steps
        return losses

    def slow(batches):
        for i, batch in enumerate(itertools.cycle(batches)):
            if i % burst == burst // 2:
                time.sleep(burst * seconds_per_step)
            yield batch

    def declared_fixed(batches):
        dataset = functools.partial(slow, batches)
        dataset.is_fixed = True
        return dataset

    loops = {
        "step alone": fast,
        "jaxloop": maker(workload, batches, data=slow if alone else declared_fixed),
        "with prefetch": maker(workload, batches, data=lambda batches: jl.data.prefetch(slow(batches))),
    }
    # In reverse, so that the loaders do not sleep for the time that `fast` takes to compile.
    check_that_they_train(dict(reversed(loops.items())))
    loops["loader alone"] = lambda: list(itertools.islice(slow(batches), workload.steps))
    title = f"The 25 layers, batch {workload.batch_size}, from a loader that waits once in {burst}"
    if alone:
        title += ", TrainLoop alone"
    return Case(title, loops, dict.fromkeys(loops, workload.steps))


WITH_READY_LOADER = {
    **{name: functools.partial(training, name) for name in WORKLOADS},
    "replay": replay_buffer,
    "unfused": functools.partial(unfused, TINY),
    "unfused_deep": functools.partial(unfused, TINY_DEEP),
    "step_alone": step_alone,
    "shapes": four_shapes,
    "each_step": action_on_each_step,
    "eval": evaluation,
    "everything": everything_on,
    "logs": logs,
}
WITH_SLOW_LOADER = {
    "even": functools.partial(slow_loader, burst=1),
    "bursts": functools.partial(slow_loader, burst=20),
    "alone": functools.partial(slow_loader, burst=1, alone=True),
}
