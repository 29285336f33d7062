"""Small runs with checkpoints, and a way to leave one as a kill would."""

import shutil

import jax
import numpy as np
import optax

import jaxloop as jl
from jaxloop.trace import TraceFile
from tests import parts

RATE = 0.05


def loss_fn(model, batch, ctx):
    x = batch["x"] * jax.random.bernoulli(ctx.key, 0.9, batch["x"].shape)
    return ((x @ model["w"])[:, 0] - batch["y"]) ** 2, {"size": abs(x).mean(1)}


def make_step(key=0, first=0.5, optimizer=None, wrap=None, kind=jl.Step, loss=loss_fn, **options):
    model = {"w": np.full((4, 2), first, np.float32)}
    model = wrap(model) if wrap else model
    return kind(jax.random.key(key), model, optimizer or optax.adam(RATE), train=True, loss_fn=loss, **options)


def fit(directory, total=30, loop_steps=5, *, step=None, data=None, actions=(), spec=None, **options):
    step = step or make_step()
    spec = jl.CheckpointSpec(directory, **{"interval": jl.Every(steps=10), "keep": None, **(spec or {})})
    outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=actions, **options), [], spec)
    data = parts.loader(64, shuffle=True, repeat=True) if data is None else data
    return outer_loop(lambda: step.initialize_model(parts.arrays(1)), data, total, loop_steps)


def killed(directory, **options):
    """Leaves a checkpoint of step 10, and a trace up to step 19."""
    fit(directory, 19, **options)
    shutil.rmtree(directory / "19")
    history = jl.types.History.read(directory)
    (directory / "history.json").write_text((directory / "history.json").read_text().replace('"completed"', "null"))
    assert len(history.attempts) == 1


def verdict(outputs):
    attempt = outputs.history.attempts[-1]
    return attempt.resume, attempt.resume_reason


def traced_steps(directory):
    return TraceFile(directory).read().steps.step.tolist()
