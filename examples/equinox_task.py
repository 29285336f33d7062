"""An Equinox model on endless data, for a fixed time, evaluated with an average of its weights.

    python examples/equinox_task.py [--seconds 20] [--workdir DIR]

Run again after SIGTERM or Ctrl-C, it uses the time that is left. The numbers that it prints depend on the machine:

    time_limit at step 25400, with error 0.00000076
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
        x = rng.uniform(-2, 2, size=(64, 2)).astype(np.float32)
        yield x, np.sin(2 * x[:, 0]) * np.cos(x[:, 1])


def loss_fn(model, batch, ctx):
    x, y = batch
    return (jax.vmap(model)(x) - y) ** 2


def main(_):
    key = jax.random.key(0)
    model = eqx.nn.MLP(in_size=2, out_size="scalar", width_size=64, depth=3, activation=jax.nn.gelu, key=key)
    train_step = jl.Step(key, model, optax.adam(1e-3), train=True, loss_fn=loss_fn, ema_decay=0.99)
    eval_step = jl.Step(key, model, loss_fn=loss_fn, use_ema=True)
    valid_batches = list(itertools.islice(waves(seed=1), 10))
    state = train_step.initialize_model(valid_batches[0])

    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    progress = jl.ProgressAction()
    record = jl.RunInfoAction(WORKDIR.value, config=flags.FLAGS)
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, end_actions=[log, progress, record]),
        eval_loops=[jl.EvalLoop(eval_step, end_actions=[log, progress], name="valid")],
        # A signal saves at once. The generator has no state, so a resume runs it up to where it was.
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=600)),
    )
    state, outputs = outer_loop(
        state,
        train_dataset=waves(seed=0),
        train_total_seconds=SECONDS.value,
        eval_specs=[jl.EvalSpec(valid_batches, eval_loop_interval=jl.Every(seconds=2))],
    )
    error = outputs.evals["valid"].summary()["loss"]
    print(f"{outputs.stop_reason} at step {outputs.step}, with error {error:.8f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
