"""One `Step` and no jaxloop loop: in a plain `for`, in `lax.scan`, in `shard_map`, under `vmap`, and inside Keras.

python examples/embed_step.py

The last needs the extra `keras`.
"""

import os

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec

import jaxloop as jl


def loss_fn(model, batch, ctx):
    x, y = batch
    return (model(x) - y) ** 2


def fit_with_keras(step, state, x, y):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    leaves, structure = jax.tree.flatten(state)

    class Embedded(keras.Model):
        """Keras carries the state's leaves as weights that it does not train itself."""

        def __init__(self):
            super().__init__()
            self.leaves = [keras.Variable(np.array(leaf), dtype=leaf.dtype.name, trainable=False) for leaf in leaves]
            self.built = True

        def call(self, x):
            return step.bind(structure.unflatten([leaf.value for leaf in self.leaves]))(x)

        def train_step(self, variables, batch):
            trainable, state_leaves, *rest = variables
            state, outputs = step.run(structure.unflatten(state_leaves), batch)
            return {"error": outputs["loss"]}, (trainable, jax.tree.leaves(state), *rest)

    model = Embedded()
    model.compile()
    return model.fit(x, y, batch_size=32, shuffle=False, verbose=0).history["error"][-1]


def make_step(axis_name=None):
    return jl.Step(
        base_prng=jax.random.key(0),
        model=nn.Dense(features=1),
        optimizer=optax.adam(learning_rate=0.02),
        train=True,
        loss_fn=loss_fn,
        axis_name=axis_name,
    )


def fit_in_shard_map(state, x, y):
    """Each device gets some rows of every batch. With `axis_name`, all make the update of the whole batch."""
    step = make_step(axis_name="data")
    replicated = PartitionSpec()
    split_rows = PartitionSpec("data")
    sharded_run = jax.shard_map(
        step.run, mesh=jl.partition.make_mesh(data=-1), in_specs=(replicated, split_rows), out_specs=replicated
    )
    _, outputs = jax.lax.scan(sharded_run, state, (x, y))
    return outputs["loss"][-1]


def main():
    jax.config.update("jax_num_cpu_devices", 4)  # Without an accelerator, simulate several devices.
    x = np.random.default_rng(0).normal(size=(200, 32, 4)).astype(np.float32)
    y = x.sum(-1, keepdims=True)
    step = make_step()
    initial_state = step.initialize_model((x[0], y[0]))

    state = initial_state
    for batch in zip(x, y, strict=True):
        state, outputs = step(state, batch)
    print(f"for:       {outputs['loss']:.6f}")

    def train(state):
        _, outputs = jax.lax.scan(step.run, state, (x, y))
        return outputs["loss"][-1]

    print(f"scan:      {train(initial_state):.6f}")
    print(f"shard_map: {fit_in_shard_map(initial_state, x, y):.6f}")
    print(f"keras:     {fit_with_keras(step, initial_state, x.reshape(-1, 4), y.reshape(-1, 1)):.6f}")

    def train_from(key):
        params = step.model.init(key, x[0])["params"]
        return train(initial_state.replace(params=params))

    losses = jax.vmap(train_from)(jax.random.split(jax.random.key(1), 3))
    print("vmap:     ", *(f"{loss:.6f}" for loss in losses))


if __name__ == "__main__":
    main()
