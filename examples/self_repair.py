"""A run meets two corrupt batches, goes back, and ends as if the data had never held them.

    python examples/self_repair.py [--workdir DIR]

It draws the loss with and without a `SpikeAction` in runs/self_repair/recovery.png, and prints the history of the
repaired run. The times depend on the machine.

    Whole run: 800 useful and 100 repeated steps in 7.2 s; compiling 2.4 s, saving 3.7 s; goodput 11%.
    Time line: rolled back at 350, rolled back at 550, completed at 800.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging
from sklearn import datasets

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/self_repair", "Where the runs and recovery.png go.")
BAD_BATCHES = (300, 550)


def loss_fn(model, batch, ctx):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])


def make_batches():
    images, labels = datasets.load_digits(return_X_y=True)
    draws = np.random.default_rng(0).integers(len(labels), size=(810, 64))
    batches = [{"x": images[rows] / 16, "y": labels[rows]} for rows in draws]
    for index in BAD_BATCHES:  # Far too bright, and with the labels of other images.
        batch = batches[index]
        batches[index] = {"x": 60 * batch["x"], "y": batch["y"][::-1]}
    return batches


def train(directory, batches, guards):
    """Returns the history of the run."""
    model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
    optimizer = optax.sgd(0.03, momentum=0.9)
    step = jl.Step(jax.random.key(0), model, optimizer, train=True, loss_fn=loss_fn)
    state = step.initialize_model(batches[0])

    log = jl.SummaryAction(jl.writers.JsonlWriter(directory), per_step=True)
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(step, end_actions=[*guards, log]),
        checkpoint_spec=jl.CheckpointSpec(f"{directory}/checkpoints", keep=2),
    )
    _, outputs = outer_loop(state, train_dataset=batches, train_total_steps=800, train_loop_steps=50)
    return outputs.history


def main(_):
    batches = make_batches()
    unwatched = f"{WORKDIR.value}/unwatched"
    repaired = f"{WORKDIR.value}/repaired"
    train(unwatched, batches, guards=[])
    history = train(repaired, batches, guards=[jl.SpikeAction(), jl.WatchdogAction(seconds=600)])
    print(history)

    figure = jl.report.plot([unwatched, repaired], metrics="train/loss", log=True)
    figure.savefig(f"{WORKDIR.value}/recovery.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
