"""Kills training at random moments, and checks that it ends exactly as an unbroken run does.

python benchmarks/soak.py [--kills 100] [--seed 0] [--loops outer,own,rollouts] [--root DIRECTORY]

Each run is killed up to ten times, with SIGKILL or SIGTERM, and then left to finish. Every third signal waits for
a save to be under way. "outer" is an `OuterLoop` with dropout, shuffling and early stopping; "own" is
examples/own_outer_loop.py, as it is; "rollouts" makes its batches from the weights, and trains on each several times.
The runs go into new directories below `--root`, which may be on S3.
"""

import collections
import contextlib
import hashlib
import io
import multiprocessing
import os
import pathlib
import random
import runpy
import signal
import sys
import tempfile
import time
import uuid

import flax.linen as nn
import fsspec
import jax
import numpy as np
import optax
from absl import app, flags, logging
from etils import epath

import jaxloop as jl

KILLS_PER_RUN = 10
EXAMPLE = pathlib.Path(__file__).resolve().parents[1] / "examples" / "own_outer_loop.py"


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(nn.Dense(32)(x))))[:, 0]


def slow_down(state, outputs):
    """Lets signals land anywhere in the run."""
    time.sleep(0.01)


def train_with_outer_loop(directory):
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
        jl.TrainLoop(step, end_actions=[log, slow_down]),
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
    return f"{outputs.stop_reason} at step {outputs.step}, best {best}, state {digest}"


def train_with_own_loop(directory):
    """Returns the example's last line, and the checksums of the state that it saved."""
    sys.argv = [str(EXAMPLE), "--workdir", str(directory)]
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    leaves = jl.checkpoint.Checkpoint.find(directory / "checkpoints").leaves
    digest = hashlib.sha256(repr([leaf.checksum for leaf in leaves.values()]).encode()).hexdigest()
    return f"{printed.getvalue().splitlines()[-1]}, state {digest}"


def train_on_rollouts(directory):
    """Each rollout's targets lie near the model's own predictions. It is trained on in two calls of four steps."""

    def loss_fn(model, batch, ctx):
        return (model(batch["x"], ctx.train) - batch["y"]) ** 2

    def sample(model, x, ctx):
        y = 0.9 * model(x, ctx.train) + 0.1 * jax.random.normal(ctx.key, x.shape[:1])
        return None, {"y": jl.metrics.Collect(y + 0.1 * x[:, 0])}

    x = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
    step = jl.Step(jax.random.key(1), Net(), optax.adam(3e-3), train=True, loss_fn=loss_fn)
    sampler = jl.EvalLoop(jl.Step(jax.random.key(2), Net(), loss_fn=sample), name="sampler")
    train = jl.TrainLoop(step, end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(directory)), slow_down])
    prompts = jl.data.Stream(jl.data.ArrayLoader(x, 20, shuffle=True, repeat=True))
    saver = jl.Checkpointer(jl.CheckpointSpec(directory / "checkpoints", interval=jl.Every(seconds=0.15), keep=2))
    run = jl.RunContext([train, sampler], prompts, limits={"steps": 1200}, monitors=[saver, jl.SignalHandler()])
    state = step.initialize_model({"x": x, "y": x[:, 0]})
    if snapshot := saver.load(like=state):
        state = run.restore(snapshot)
    with run.running(state):
        while not run.stop_reason:
            batch = next(prompts)
            _, sampled = sampler(state, [batch])
            rollout = {"x": batch, "y": sampled.concatenate("y")}
            for _ in range(2):
                state, _ = train(state, [rollout] * 4)
            run.commit(state)
    digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state))).hexdigest()
    return f"{run.stop_reason} at step {run.clock.steps}, state {digest}"


TRAINERS = {"outer": train_with_outer_loop, "own": train_with_own_loop, "rollouts": train_on_rollouts}


def launch(trainer, directory, cache):
    logging.get_absl_handler().setLevel("ERROR")
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    (directory / "result").write_text(TRAINERS[trainer](directory))


def finish(start, directory):
    process = start(directory)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run in {directory} failed with status {process.exitcode}.")
    log = {name: np.stack(series).tolist() for name, series in jl.report.read_metrics(directory).items()}
    return (directory / "result").read_text(), log


def listing(directory):
    """Returns the size of each entry, by name."""
    files, path = fsspec.url_to_fs(str(directory), use_listings_cache=False)
    try:
        return {entry["name"]: entry["size"] for entry in files.ls(path, detail=True)}
    except FileNotFoundError:
        return {}


def is_saving(directory):
    return any(name.endswith((".orbax-checkpoint-tmp", ".unfinished")) for name in listing(directory / "checkpoints"))


def log_sizes(directory):
    entries = {**listing(directory), **listing(directory / "metrics.jsonl.parts")}
    return {name: size for name, size in entries.items() if "/metrics.jsonl" in name}


def interrupt(start, directory, rng, in_a_save):
    """Returns the signal and whether a save was under way; None if the run finished first."""
    logged = log_sizes(directory)
    process = start(directory)
    if in_a_save or rng.random() < 0.8:
        while process.is_alive() and log_sizes(directory) == logged:
            time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.6))
    while in_a_save and process.is_alive() and not is_saving(directory):
        time.sleep(0.001)
    number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    # Until the run has begun, what looks like a save is left over from the last kill.
    saving = is_saving(directory) and log_sizes(directory) != logged
    if process.is_alive():
        os.kill(process.pid, number)
    process.join()
    if process.exitcode not in (0, 143, -number):
        raise RuntimeError(f"After {number.name}, the run in {directory} ended with status {process.exitcode}.")
    return (number.name, saving) if process.exitcode else None


def soak(context, trainer, kills, rng, root):
    landed = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:

        def start(directory):
            process = context.Process(target=launch, args=(trainer, directory, f"{scratch}/cache"))
            process.start()
            return process

        def new_directory():
            return epath.Path(root or scratch) / uuid.uuid4().hex

        expected = finish(start, new_directory())
        print(f"{trainer}, unbroken: {expected[0]}")
        while landed.total() < kills:
            directory = new_directory()
            for _ in range(min(KILLS_PER_RUN, kills - landed.total())):
                result = interrupt(start, directory, rng, in_a_save=landed.total() % 3 == 0)
                if result is None:
                    break
                landed[result] += 1
            found = finish(start, directory)
            if found != expected:
                raise RuntimeError(f"After {landed.total()} interruptions, the state or the log differs: {found[0]}.")
    print(", ".join(f"{n} {name}{' in a save' * saving}" for (name, saving), n in sorted(landed.items())))
    print(f"{trainer}: {landed.total()} of {kills} interruptions left the final state and the log unchanged")


def main(_):
    # Each launch is a new process, forked from one that has done the slow imports and started no backend.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxloop", "orbax.checkpoint", "sklearn.datasets"])
    for trainer in flags.FLAGS.loops:
        soak(context, trainer, flags.FLAGS.kills, random.Random(flags.FLAGS.seed), flags.FLAGS.root)


if __name__ == "__main__":
    flags.DEFINE_list("loops", list(TRAINERS), "Which runs to interrupt.")
    flags.DEFINE_integer("kills", 100, "How many signals must land on each.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the signals and their delays.")
    flags.DEFINE_string("root", None, "Where the runs go; by default, a temporary directory.")
    app.run(main)
