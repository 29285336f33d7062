"""Looks inside a model: its cost, its activations and their gradients, a patched activation, and the cause of a NaN.

python examples/inspect_model.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxloop as jl
from jaxloop import harvest, stats


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        hidden = harvest.sow(nn.relu(nn.Dense(256)(x)), tag="activations", name="hidden")
        return harvest.sow_grad(x + nn.Dense(64)(hidden), tag="gradients", name="residual"), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
        return layers()(x, None)[0]


def error(params, x):
    return (Model().apply(params, x) ** 2).mean()


def loss_fn(model, batch, ctx):
    return (model(batch["x"]).mean(-1) - jnp.log(batch["price"])) ** 2


def main():
    key = jax.random.key(0)
    x = jax.random.normal(key, (32, 64))
    params = Model().init(key, x)
    print(f"{stats.count_params(params, 'K'):.1f} K parameters")
    for name, fn in [("forward", error), ("gradient", jax.grad(error))]:
        megaflop = stats.flop(fn, "M")(params, x)
        megabytes = stats.peak_memory(fn, "M")(params, x)
        seconds = stats.latency(fn)(params, x)
        print(f"{name}: {megaflop:.1f} MFLOP, {megabytes:.1f} MB, {seconds * 1e6:.0f} us")

    hidden = harvest.reap(error, tag="activations")(params, x)["hidden"]
    gradients = harvest.reap(jax.grad(error), tag="gradients")(params, x)["residual"]
    for layer in range(4):
        patched = harvest.plant(error, tag="activations")({"hidden": hidden.at[layer].set(0)}, params, x)
        print(
            f"layer {layer}: {(hidden[layer] > 0).mean():.0%} active, gradient norm "
            f"{jnp.linalg.norm(gradients[layer]):.3f}, error {error(params, x):.2f}; without it {patched:.2f}"
        )

    batches = [{"x": x, "price": np.full(32, -1.0 if step == 42 else 2.0)} for step in range(1, 101)]
    step = jl.Step(key, Model(), optax.adam(1e-3), train=True, loss_fn=loss_fn)
    try:
        jl.TrainLoop(step)(step.initialize_model(batches[0]), batches)
    except jl.NonFiniteError as failure:
        print(failure)


if __name__ == "__main__":
    main()
