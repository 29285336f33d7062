"""A CNN with BatchNorm on Fashion-MNIST: data parallel, with early stopping, and tested at its best checkpoint.

    python examples/fashion_mnist.py [--data DIR] [--workdir DIR]

It prints the test accuracy, and the step of the checkpoint that was best on the validation set.
The default directory is that of Debian's package dataset-fashion-mnist. The data is by Zalando Research.
"""

import gzip
import pathlib

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

DATA = flags.DEFINE_string("data", "/usr/share/datasets/fashion-mnist", "A directory of IDX files, gzipped or not.")
WORKDIR = flags.DEFINE_string("workdir", "runs/fashion_mnist", "Where the log and the checkpoints go.")
EPOCHS = flags.DEFINE_integer("epochs", 8, "The most passes over the data.", lower_bound=1)


def max_pool(x):
    """Takes the maximum of each 2 x 2 block."""
    rows, height, width, features = x.shape
    blocks = x.reshape(rows, height // 2, 2, width // 2, 2, features)
    return blocks.max(axis=(2, 4))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = images[..., None] / 255
        for features in (16, 32):
            x = nn.Conv(features, kernel_size=(3, 3), use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = max_pool(nn.relu(x))
        x = x.reshape(len(x), -1)
        x = nn.relu(nn.Dense(128)(x))
        x = nn.Dropout(0.2, deterministic=not train)(x)
        return nn.Dense(10)(x)


def loss_fn(model, batch, ctx):
    logits = model(batch["images"], train=ctx.train)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return loss, {"accuracy": logits.argmax(-1) == batch["labels"]}


def read_idx(name):
    """Reads an array from the format of MNIST: a header with the shape, and then bytes."""
    directory = pathlib.Path(DATA.value).expanduser()
    paths = [path for path in directory.glob(f"{name}[-.]idx*") if path.is_file()]
    if not paths:
        raise SystemExit(f"{DATA.value} has no file {name}-idx*. Install dataset-fashion-mnist, or give --data.")
    content = paths[0].read_bytes()
    if paths[0].suffix == ".gz":
        content = gzip.decompress(content)
    ndim = content[3]
    shape = np.frombuffer(content, ">u4", count=ndim, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * ndim).reshape(shape)


def read_split(name):
    return {"images": read_idx(f"{name}-images"), "labels": read_idx(f"{name}-labels")}


def main(_):
    key = jax.random.key(0)
    train_set, valid_set = jl.data.random_split(key, read_split("train"), sizes=[0.92, 0.08])
    train_loader = jl.data.ArrayLoader(train_set, batch_size=128, shuffle=True, drop_remainder=True)
    valid_loader = jl.data.ArrayLoader(valid_set, batch_size=400)
    test_loader = jl.data.ArrayLoader(read_split("t10k"), batch_size=400)

    model = CNN()
    partitioner = jl.DataParallelPartitioner()
    learning_rate = optax.cosine_decay_schedule(init_value=2e-3, decay_steps=EPOCHS.value * len(train_loader))
    train_step = jl.Step(key, model, optax.adam(learning_rate), partitioner=partitioner, train=True, loss_fn=loss_fn)
    eval_step = jl.Step(key, model, partitioner=partitioner, loss_fn=loss_fn)
    state = train_step.initialize_model(next(iter(train_loader)))

    checkpoint_dir = f"{WORKDIR.value}/checkpoints"
    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    progress = jl.ProgressAction()
    early_stopping = jl.EarlyStoppingAction(monitor="accuracy", mode="max", patience=2)
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, end_actions=[log, progress]),
        eval_loops=[jl.EvalLoop(eval_step, end_actions=[log, progress, early_stopping], name="valid")],
        checkpoint_spec=jl.CheckpointSpec(checkpoint_dir, keep=1, best="valid/accuracy", best_mode="max"),
    )
    state, _ = outer_loop(
        state,
        train_dataset=train_loader,
        train_epochs=EPOCHS.value,
        eval_specs=[jl.EvalSpec(valid_loader)],
    )

    best_state = eval_step.restore_model(state, checkpoint_dir, step="best")
    test_loop = jl.EvalLoop(eval_step)
    _, outputs = test_loop(best_state, test_loader)
    accuracy = outputs.summary()["accuracy"]
    print(f"test accuracy {accuracy:.4f} at step {best_state.step}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
