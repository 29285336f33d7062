"""The table of MNIST-1D (Greydanus and Kobak, 2024): three models, each trained for several seeds at once.

python examples/mnist1d_sweep.py [--workdir DIR]

The dataset is generated, not downloaded. The author's notebooks end at 31.5%, 65.1% and 92.3%.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging
from mnist1d.data import make_dataset

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/mnist1d", "Where the logs, the checkpoints and accuracy.png go.")
STEPS = flags.DEFINE_integer("steps", 6000, "How many updates to make.", lower_bound=1)
SEEDS = flags.DEFINE_integer("seeds", 3, "How many runs of each model to make.", lower_bound=1)
# As in PyTorch, which the published figures were made with.
INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(100, kernel_init=INIT)(x))
        x += nn.relu(nn.Dense(100, kernel_init=INIT)(x))
        return nn.Dense(10, kernel_init=INIT)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x[..., None]
        for width in (5, 3, 3):
            x = nn.relu(nn.Conv(25, (width,), strides=2, padding=1, kernel_init=INIT)(x))
        return nn.Dense(10, kernel_init=INIT)(x.reshape(len(x), -1))


def loss_fn(model, batch, ctx):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def sweep(directory, model, train_set, test_set):
    """Returns the test accuracy of each seed."""
    key = jax.random.key(0)
    train = jl.VmapStep(jl.Step(key, model, optax.adam(1e-2), train=True, loss_fn=loss_fn), SEEDS.value)
    evaluate = jl.VmapStep(jl.Step(key, model, loss_fn=loss_fn), SEEDS.value)
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    outer = jl.OuterLoop(
        jl.TrainLoop(train),
        [jl.EvalLoop(evaluate, end_actions=[log], name="test")],
        jl.CheckpointSpec(f"{directory}/checkpoints"),
    )
    loader = jl.data.ArrayLoader(train_set, 100, repeat=True)
    _, outputs = outer(train.initialize_model(test_set), loader, STEPS.value, 250, [jl.EvalSpec([test_set])])
    return outputs.evals["test"].summary()["accuracy"]


def main(_):
    data = make_dataset()
    train_set = {"x": data["x"], "y": data["y"]}
    test_set = {"x": data["x_test"], "y": data["y_test"]}
    models = {"linear": nn.Dense(10, kernel_init=INIT), "mlp": MLP(), "cnn": CNN()}
    for name, model in models.items():
        percent = 100 * sweep(f"{WORKDIR.value}/{name}", model, train_set, test_set)
        print(f"{name}: median {np.median(percent):.1f}%, from {percent.min():.1f} to {percent.max():.1f}")
    figure = jl.report.plot([f"{WORKDIR.value}/{name}" for name in models], "test/accuracy")
    figure.savefig(f"{WORKDIR.value}/accuracy.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
