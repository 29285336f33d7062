"""A CNN with BatchNorm on Fashion-MNIST: data parallel, with early stopping, and tested at its best checkpoint.

python examples/fashion_mnist.py [--data DIR]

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


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = images[..., None] / 255
        for features in (16, 32):
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
            x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, features).max((2, 4))  # 2x2 max pooling.
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x))


def loss_fn(model, batch, ctx):
    logits = model(batch["images"], ctx.train)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return loss, {"accuracy": logits.argmax(-1) == batch["labels"]}


def read_idx(name):
    paths = [path for path in pathlib.Path(DATA.value).expanduser().glob(f"{name}[-.]idx*") if path.is_file()]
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
    train_and_valid = read_split("train")
    test = read_split("t10k")
    key = jax.random.key(0)
    train, valid = jl.data.random_split(key, train_and_valid, [0.92, 0.08])
    loader = jl.data.ArrayLoader(train, 128, shuffle=True, drop_remainder=True)

    partitioner = jl.DataParallelPartitioner()
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, EPOCHS.value * len(loader)))
    train_step = jl.Step(key, CNN(), optimizer, partitioner, train=True, loss_fn=loss_fn)
    eval_step = jl.Step(key, CNN(), None, partitioner, loss_fn=loss_fn)

    checkpoints = f"{WORKDIR.value}/checkpoints"
    actions = [jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value)), jl.ProgressAction()]
    stop = jl.EarlyStoppingAction("accuracy", mode="max", patience=2)
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(train_step, end_actions=actions),
        [jl.EvalLoop(eval_step, end_actions=[*actions, stop], name="valid")],
        jl.CheckpointSpec(checkpoints, keep=1, best="valid/accuracy", best_mode="max"),
    )
    specs = [jl.EvalSpec(jl.data.ArrayLoader(valid, 400))]
    state = train_step.initialize_model(next(iter(loader)))
    state, _ = outer_loop(state, loader, eval_specs=specs, train_epochs=EPOCHS.value)

    best = eval_step.restore_model(state, checkpoints, "best")
    _, outputs = jl.EvalLoop(eval_step)(best, jl.data.ArrayLoader(test, 400))
    print(f"test accuracy {outputs.summary()['accuracy']:.4f} at step {best.step}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
