"""Tensor parallelism and FSDP in a partitioner of your own, on eight simulated devices.

    python examples/custom_partitioner.py
    jaxloop plan examples/custom_partitioner.py:build --devices 64

The script prints where each array would live, and then trains:

    ...
    Dense_0/bias    float32[256]      (model)             512 B
    Dense_0/kernel  float32[32, 256]  (data, model)      4.1 kB
    Dense_1/bias    float32[32]       replicated          128 B
    Dense_1/kernel  float32[256, 32]  (model, data)      4.1 kB
    ...
    loss 1.368 -> 0.099
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, logging
from jax.sharding import PartitionSpec as P

import jaxloop as jl

BATCH_SIZE = 64
FEATURES = 32


class TensorParallelFSDP(jl.MeshPartitioner):
    """Splits one layer by columns and the next by rows over "model", and their other dimension over "data"."""

    def __init__(self):
        mesh = jl.partition.make_mesh(data=-1, model=2)  # "data" takes the devices that are left.
        super().__init__(mesh, data_axis="data")

    def param_spec(self, path, leaf):
        if path == "Dense_0/kernel":
            return P("data", "model")
        if path == "Dense_0/bias":
            return P("model")
        if path == "Dense_1/kernel":
            return P("model", "data")
        return P()


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(256)(x))
        return nn.Dense(x.shape[-1])(hidden)


def loss_fn(model, x, ctx):
    return (model(x) - abs(x)) ** 2


def build():
    """Returns the step and the shape of a batch, as `jaxloop plan` expects."""
    key = jax.random.key(0)
    step = jl.Step(key, MLP(), optax.adam(3e-3), partitioner=TensorParallelFSDP(), train=True, loss_fn=loss_fn)
    return step, (BATCH_SIZE, FEATURES)


def main(_):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(jl.plan.dry_run(build))

    step, batch_shape = build()
    state = step.initialize_model(batch_shape)
    inputs = np.random.default_rng(0).normal(size=(2048, FEATURES))
    loader = jl.data.ArrayLoader(inputs, batch_size=BATCH_SIZE, shuffle=True, repeat=True)
    train_loop = jl.TrainLoop(step)
    state, outputs = train_loop(state, loader, num_steps=300)
    losses = outputs["loss"]
    print(f"\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
