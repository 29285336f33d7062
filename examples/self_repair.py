"""A run meets two corrupt batches, goes back, and ends as if the data had never held them.

python examples/self_repair.py [--workdir DIR]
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


def train(name, batches, actions=()):
    directory = f"{WORKDIR.value}/{name}"
    model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)])
    step = jl.Step(jax.random.key(0), model, optax.sgd(0.03, momentum=0.9), train=True, loss_fn=loss_fn)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory), per_step=True)
    loop = jl.TrainLoop(step, end_actions=[*actions, log])
    outer_loop = jl.OuterLoop(loop, checkpoint_spec=jl.CheckpointSpec(f"{directory}/checkpoints", keep=2))
    return outer_loop(step.initialize_model(batches[0]), batches, train_total_steps=800, train_loop_steps=50)


def main(_):
    images, labels = datasets.load_digits(return_X_y=True)
    draws = np.random.default_rng(0).integers(len(labels), size=(810, 64))
    batches = [{"x": images[rows] / 16, "y": labels[rows]} for rows in draws]
    for index in BAD_BATCHES:
        batches[index] = {"x": 60 * batches[index]["x"], "y": batches[index]["y"][::-1]}

    train("unwatched", batches)
    repaired, outputs = train("repaired", batches, [jl.SpikeAction(), jl.WatchdogAction(seconds=600)])
    clean, _ = train("clean", [batch for index, batch in enumerate(batches) if index not in BAD_BATCHES])

    figure = jl.report.plot([f"{WORKDIR.value}/{name}" for name in ("unwatched", "repaired")], "train/loss")
    figure.axes[0].set_yscale("log")
    figure.savefig(f"{WORKDIR.value}/recovery.png")
    print(outputs.history)
    print("bit-equal to the clean run:", jax.tree.all(jax.tree.map(np.array_equal, repaired.params, clean.params)))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
