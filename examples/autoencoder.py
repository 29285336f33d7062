"""Trains, validates and tests an autoencoder on handwritten digits, and then predicts their codes.

    python examples/autoencoder.py [--workdir DIR]
    tensorboard --logdir runs/autoencoder

TensorBoard shows digits above their reconstructions. The script prints:

    test error 0.0117; codes of shape (180, 8)
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from absl import app, flags, logging
from sklearn import datasets

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/autoencoder", "Where the events and the checkpoints go.")
EPOCHS = flags.DEFINE_integer("epochs", 100, "Passes over the data.", lower_bound=1)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images):
        pixels = images.reshape(len(images), -1)
        to_codes = nn.Dense(8)
        hidden = nn.relu(nn.Dense(128)(pixels))
        codes = to_codes(hidden)
        to_pixels = nn.Dense(pixels.shape[1])
        hidden = nn.relu(nn.Dense(128)(codes))
        logits = to_pixels(hidden)
        return nn.sigmoid(logits).reshape(images.shape), codes


def loss_fn(model, images, ctx):
    reconstructions, _ = model(images)
    loss = (reconstructions - images) ** 2
    if ctx.train:
        return loss, {}
    pairs = jnp.concatenate([images[:8], reconstructions[:8]], axis=1)
    return loss, {"reconstructions": jl.types.MetricWithMetadata(pairs, type="image")}


def encode(model, images, ctx):
    _, codes = model(images)
    return {"codes": jl.metrics.Collect(codes)}


def main(_):
    key = jax.random.key(0)
    model = Autoencoder()
    images = datasets.load_digits().images[..., None].astype("float32") / 16
    train_set, valid_set, test_set = jl.data.random_split(key, images, sizes=[0.8, 0.1, 0.1])
    train_loader = jl.data.ArrayLoader(train_set, batch_size=64, shuffle=True)
    valid_loader = jl.data.ArrayLoader(valid_set, batch_size=64)
    test_loader = jl.data.ArrayLoader(test_set, batch_size=64)

    train_step = jl.Step(key, model, optax.adam(3e-3), train=True, loss_fn=loss_fn)
    eval_step = jl.Step(key, model, loss_fn=loss_fn)
    state = train_step.initialize_model(next(iter(train_loader)))  # The first batch shapes the model.

    with jl.writers.TensorBoardWriter(WORKDIR.value) as writer:
        log = jl.SummaryAction(writer)
        outer_loop = jl.OuterLoop(
            train_loop=jl.TrainLoop(train_step, end_actions=[log, jl.ProgressAction()]),
            eval_loops=[jl.EvalLoop(eval_step, end_actions=[log], name="valid")],
            checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=50),
        )
        state, _ = outer_loop(
            state,
            train_dataset=train_loader,
            train_epochs=EPOCHS.value,
            eval_specs=[jl.EvalSpec(valid_loader, eval_loop_interval=10)],
        )
        test_loop = jl.EvalLoop(eval_step, end_actions=[log], name="test")
        _, test_outputs = test_loop(state, test_loader)
    test_error = test_outputs.summary()["loss"]

    predict_loop = jl.EvalLoop(jl.Step(key, model, loss_fn=encode))
    _, predictions = predict_loop(state, test_loader)
    codes = predictions.concatenate("codes")
    print(f"test error {test_error:.4f}; codes of shape {codes.shape}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
