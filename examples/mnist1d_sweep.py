"""The table of MNIST-1D (Greydanus and Kobak, 2024): three models, each trained for several seeds at once.

    python examples/mnist1d_sweep.py [--seeds 3] [--workdir DIR]

The dataset is generated, not downloaded. For the linear model, the MLP and the CNN, it prints the median test accuracy
and the range over the seeds, and it draws the curves in runs/mnist1d/accuracy.png. docs/examples.md has the results.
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
            x = nn.Conv(features=25, kernel_size=(width,), strides=2, padding=1, kernel_init=INIT)(x)
            x = nn.relu(x)
        x = x.reshape(len(x), -1)
        return nn.Dense(10, kernel_init=INIT)(x)


def loss_fn(model, batch, ctx):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return loss, {"accuracy": logits.argmax(-1) == batch["y"]}


def sweep(directory, model, train_set, test_set):
    """Returns the test accuracy of each seed."""
    key = jax.random.key(0)
    train_step = jl.Step(key, model, optax.adam(1e-2), train=True, loss_fn=loss_fn)
    test_step = jl.Step(key, model, loss_fn=loss_fn)
    train_all = jl.VmapStep(train_step, size=SEEDS.value)
    test_all = jl.VmapStep(test_step, size=SEEDS.value)
    state = train_all.initialize_model(test_set)

    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_all),
        eval_loops=[jl.EvalLoop(test_all, end_actions=[log], name="test")],
        checkpoint_spec=jl.CheckpointSpec(f"{directory}/checkpoints"),
    )
    _, outputs = outer_loop(
        state,
        train_dataset=jl.data.ArrayLoader(train_set, batch_size=100, repeat=True),
        train_total_steps=STEPS.value,
        train_loop_steps=250,
        eval_specs=[jl.EvalSpec(dataset=[test_set])],  # The whole test set is one batch.
    )
    return outputs.evals["test"].summary()["accuracy"]


def main(_):
    data = make_dataset()
    train_set = {"x": data["x"], "y": data["y"]}
    test_set = {"x": data["x_test"], "y": data["y_test"]}
    models = {"linear": nn.Dense(10, kernel_init=INIT), "mlp": MLP(), "cnn": CNN()}
    directories = {name: f"{WORKDIR.value}/{name}" for name in models}
    for name, model in models.items():
        percent = 100 * sweep(directories[name], model, train_set, test_set)
        print(f"{name}: median {np.median(percent):.1f}%, from {percent.min():.1f} to {percent.max():.1f}")
    figure = jl.report.plot(directories, metrics="test/accuracy")
    figure.savefig(f"{WORKDIR.value}/accuracy.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
