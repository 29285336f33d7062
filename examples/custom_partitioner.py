"""Tensor parallelism and FSDP in a partitioner of your own, on eight simulated devices.

python examples/custom_partitioner.py
jaxloop plan examples/custom_partitioner.py:build --devices 64
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, logging
from jax.sharding import PartitionSpec as P

import jaxloop as jl


class TensorParallelFSDP(jl.MeshPartitioner):
    """Splits one layer by columns and the next by rows over "model", and their other dimension over "data"."""

    def __init__(self):
        super().__init__(jl.partition.make_mesh(data=-1, model=2), data_axis="data")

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
    step = jl.Step(jax.random.key(0), MLP(), optax.adam(3e-3), TensorParallelFSDP(), train=True, loss_fn=loss_fn)
    return step, (64, 32)


def main(_):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jl.testing.check_partitioner(TensorParallelFSDP())
    print(jl.plan.dry_run(build))

    step, spec = build()
    state = step.initialize_model(spec)
    inputs = np.random.default_rng(0).normal(size=(2048, 32))
    loader = jl.data.ArrayLoader(inputs, 64, shuffle=True, repeat=True)
    state, outputs = jl.TrainLoop(step)(state, loader, 300)
    print(f"\nloss {outputs['loss'][0]:.3f} -> {outputs['loss'][-1]:.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
