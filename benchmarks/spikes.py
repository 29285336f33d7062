"""Does `SpikeAction`, with its defaults, leave the examples alone, and does it catch a poisoned batch in each?

python benchmarks/spikes.py [--examples digits,gan] [--text FILE]
python benchmarks/spikes.py --cost

Each example runs twice, as it is, with a `SpikeAction` looking on. The second time, one batch is poisoned: its floats
are multiplied by 100, and each of its integer arrays is put in a random order. `--cost` times the watching instead.
"""

import collections
import contextlib
import io
import multiprocessing
import pathlib
import runpy
import sys
import tempfile

import contenders
import jax
import numpy as np
import timing
from absl import app, flags, logging
from workloads import WORKLOADS

import jaxloop as jl

EXAMPLES = pathlib.Path(__file__).resolve().parents[1] / "examples"
# The output that is watched, and the step to poison; None if the example has no data.
CASES = {
    "digits": ("loss", 3000),
    "own_outer_loop": ("loss", 2000),
    "autoencoder": ("loss", 300),
    "equinox_task": ("loss", 1000),
    "function_modules": ("loss", 500),
    "plain_functions": ("loss", 150),
    "custom_partitioner": ("loss", 150),
    "gan": ("critic/loss", 3000),
    "mnist1d_sweep": ("loss", 3000),
    "nanogpt": ("loss", 1000),
    "pinn": ("loss", None),
    "ppo": ("loss", None),
}


def poisoned(batch):
    def poison(leaf):
        leaf = np.asarray(leaf)
        if leaf.dtype.kind == "f":
            return 100 * leaf
        return rng.permutation(leaf.ravel()).reshape(leaf.shape)

    rng = np.random.default_rng(0)
    return jax.tree.map(poison, batch)


def watch(name, bad_step, text):
    """Runs an example in this process. Returns the steps that it made, and those that were called spikes."""
    monitor, _ = CASES[name]
    found, steps, taken = {}, 0, collections.Counter()
    watchers = {}
    end = jl.TrainLoop.end

    def end_and_watch(loop, state, outputs):
        nonlocal steps
        steps += outputs.num_steps
        try:
            watchers.setdefault(loop, jl.SpikeAction(monitor))(state, outputs)
        except jl.Rollback as rollback:
            found[rollback.step] = rollback.reason
            if bad_step and rollback.step >= bad_step:
                sys.exit()
            del watchers[loop]
        return end(loop, state, outputs)

    def preprocess(step, batch):
        taken[step] += step is training
        return poisoned(batch) if step is training and taken[step] == bad_step else batch

    def begin(loop, state, dataset):
        nonlocal training
        training = loop.step
        return state, dataset

    training = None
    jl.TrainLoop.begin, jl.TrainLoop.end = begin, end_and_watch
    if bad_step:
        for kind in (jl.Step, jl.FunctionStep, jl.MultiStep, jl.VmapStep):
            kind.preprocess_batch = preprocess
    sys.argv = [str(EXAMPLES / f"{name}.py"), *(["--text", text] if name == "nanogpt" else [])]
    sys.stdout = sys.stderr = io.StringIO()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), contextlib.suppress(SystemExit):
        runpy.run_path(sys.argv[0], run_name="__main__")
    return steps, found


def time_the_watching():
    def list_of(batches):
        return batches * (deep.steps // len(batches))

    deep = WORKLOADS["deep"]
    plain = contenders.with_jaxloop(deep, deep.batches(), data=list_of)
    watched = contenders.with_jaxloop(
        deep, deep.batches(), data=list_of, extras=lambda: ([jl.SpikeAction(sigmas=1e6), jl.WatchdogAction(600)], None)
    )
    trainers = {"plain": plain, "watched": watched}
    timing.check_that_they_train(trainers)
    times = timing.seconds_in_turns(trainers, 41)
    print(f"{deep.title}: watched, it takes {timing.ratio(times['watched'], times['plain'])} the time")


def main(_):
    if flags.FLAGS.cost:
        time_the_watching()
        return
    text = flags.FLAGS.text and str(pathlib.Path(flags.FLAGS.text).resolve())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in flags.FLAGS.examples:
            if name == "nanogpt" and not text:
                continue
            steps, alarms = pool.apply(watch, (name, None, text))
            line = f"{name}: {len(alarms)} false alarm(s) in {steps:,} steps {alarms or ''}"
            if bad_step := CASES[name][1]:
                _, found = pool.apply(watch, (name, bad_step, text))
                line += f"; the poisoned batch is {'caught' if bad_step in found else f'missed {found}'}"
            print(line, flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("examples", list(CASES), "Which examples to run.")
    flags.DEFINE_string("text", None, "The text for nanogpt, which is left out without one.")
    flags.DEFINE_bool("cost", False, "Time the watching on the MLP of 25 layers.")
    logging.set_verbosity(logging.WARNING)
    app.run(main)
