"""Kills training at random moments, and checks that it ends exactly as an unbroken run does.

python benchmarks/soak.py [--kills 100] [--seed 0]

Each run is killed up to ten times, with SIGKILL or SIGTERM, and then left to finish. Every third signal waits for
a save to be under way. Dropout, shuffling and early stopping are on.
"""

import collections
import hashlib
import multiprocessing
import os
import pathlib
import random
import signal
import tempfile
import time

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

KILLS_PER_RUN = 10


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(nn.Dense(32)(x))))[:, 0]


class Pace:
    """Slows the run down, so that signals can land anywhere in it, and tells when it has trained."""

    def __init__(self, training):
        self._training = training

    def __call__(self, state, outputs):
        self._training.set()
        time.sleep(0.01)


def train(directory, training):
    logging.set_verbosity(logging.ERROR)
    jax.config.update("jax_compilation_cache_dir", str(directory.parent / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 8)).astype(np.float32)
    data = {"x": x, "y": np.sin(x.sum(1)) + rng.normal(size=500).astype(np.float32)}
    train_data, test_data = jl.data.random_split(jax.random.key(0), data, [300, 200])

    def loss_fn(model, batch, ctx):
        return (model(batch["x"], ctx.train) - batch["y"]) ** 2

    step = jl.Step(jax.random.key(1), Net(), optax.adam(3e-3), train=True, loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    stop = jl.EarlyStoppingAction("loss", patience=120)
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=[log, Pace(training)]),
        [jl.EvalLoop(jl.Step(jax.random.key(1), Net(), loss_fn=loss_fn), end_actions=[log, stop])],
        jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(steps=400), keep=2, best="eval/loss"),
    )
    state, outputs = outer_loop(
        step.initialize_model(test_data),
        jl.data.ArrayLoader(train_data, 32, shuffle=True, repeat=True),
        train_total_steps=100_000,
        train_loop_steps=37,
        eval_specs=[jl.EvalSpec(jl.data.ArrayLoader(test_data, 64))],
    )
    digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state))).hexdigest()
    best = jl.checkpoint.restore(directory / "checkpoints", state, "best").step
    (directory / "result").write_text(f"{outputs.stop_reason} at step {outputs.step}, best {best}, state {digest}")


def start(context, directory):
    process = context.Process(target=train, args=(directory, training := context.Event()))
    process.start()
    return process, training


def finish(context, directory):
    process, _ = start(context, directory)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run in {directory} failed with status {process.exitcode}.")
    return (directory / "result").read_text(), (directory / "metrics.jsonl").read_text()


def is_saving(directory):
    return any((directory / "checkpoints").glob("*.orbax-checkpoint-tmp*"))


def interrupt(context, directory, rng, in_a_save):
    """Returns the signal and whether a save was under way; None if the run finished first."""
    process, training = start(context, directory)
    if in_a_save or rng.random() < 0.8:
        while process.is_alive() and not training.wait(0.05):
            pass
    time.sleep(rng.uniform(0, 0.6))
    while in_a_save and process.is_alive() and not is_saving(directory):
        time.sleep(0.001)
    number, saving = rng.choice([signal.SIGKILL, signal.SIGTERM]), is_saving(directory)
    if process.is_alive():
        os.kill(process.pid, number)
    process.join()
    if process.exitcode not in (0, 143, -number):
        raise RuntimeError(f"After {number.name}, the run in {directory} ended with status {process.exitcode}.")
    return (number.name, saving and training.is_set()) if process.exitcode else None


def main(_):
    rng, kills, landed = random.Random(flags.FLAGS.seed), flags.FLAGS.kills, collections.Counter()
    # Each launch is a new process, forked from one that has done the slow imports and started no backend.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxloop", "orbax.checkpoint"])
    with tempfile.TemporaryDirectory() as root:
        expected = finish(context, pathlib.Path(root, "unbroken"))
        print("unbroken:", expected[0])
        while landed.total() < kills:
            directory = pathlib.Path(tempfile.mkdtemp(dir=root))
            for _ in range(min(KILLS_PER_RUN, kills - landed.total())):
                if (result := interrupt(context, directory, rng, landed.total() % 3 == 0)) is None:
                    break
                landed[result] += 1
            if (found := finish(context, directory)) != expected:
                raise RuntimeError(f"After {landed.total()} interruptions, the state or the log differs: {found[0]}.")
    print(", ".join(f"{n} {name}{' in a save' * saving}" for (name, saving), n in sorted(landed.items())))
    print(f"{landed.total()} of {kills} interruptions left the final state and the log unchanged")


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 100, "How many signals must land.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the signals and their delays.")
    app.run(main)
