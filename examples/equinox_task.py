"""An Equinox model on endless data, for a fixed time. Run again after SIGTERM or Ctrl-C, it uses the time that is left.

python examples/equinox_task.py [--seconds 20]
"""

import itertools

import equinox as eqx
import jax
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/equinox_task", "Where the record, the log and the checkpoints go.")
SECONDS = flags.DEFINE_float("seconds", 20, "The time budget, over all launches.")


def waves(seed):
    rng = np.random.default_rng(seed)
    while True:
        x = rng.uniform(-2, 2, (64, 2)).astype(np.float32)
        yield x, np.sin(2 * x[:, 0]) * np.cos(x[:, 1])


def loss_fn(model, batch, ctx):
    x, y = batch
    return (jax.vmap(model)(x) - y) ** 2


def main(_):
    key = jax.random.key(0)
    model = eqx.nn.MLP(2, "scalar", width_size=64, depth=3, activation=jax.nn.gelu, key=key)
    train_step = jl.Step(key, model, optax.adam(1e-3), train=True, loss_fn=loss_fn, ema_decay=0.99)
    eval_step = jl.Step(key, model, loss_fn=loss_fn, use_ema=True)
    valid = list(itertools.islice(waves(seed=1), 10))

    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    progress = jl.ProgressAction()
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(train_step, end_actions=[log, progress, jl.RunInfoAction(WORKDIR.value, flags.FLAGS)]),
        [jl.EvalLoop(eval_step, end_actions=[log, progress], name="valid")],
        # A signal saves at once. The generator has no state, so a resume runs it up to where it was.
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=600)),
    )
    _, outputs = outer_loop(
        train_step.initialize_model(valid[0]),
        waves(seed=0),
        eval_specs=[jl.EvalSpec(valid, eval_loop_interval=jl.Every(seconds=2))],
        train_total_seconds=SECONDS.value,
    )
    error = outputs.evals["valid"].summary()["loss"]
    print(f"{outputs.stop_reason} at step {outputs.step}, with error {error:.8f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
