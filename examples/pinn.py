"""A physics-informed network solves Poisson's equation on the unit square: first by Adam, then by L-BFGS.

python examples/pinn.py [--workdir DIR]

There is no dataset. Each stage has a directory of its own, so a run that is killed goes on in either.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/pinn", "Where the logs, the checkpoints and solution.png go.")


def grid(size):
    return np.stack(np.meshgrid(*[np.linspace(0, 1, size)] * 2), -1).reshape(-1, 2)


def solution(point):
    return jnp.sin(jnp.pi * point[0]) * jnp.sin(2 * jnp.pi * point[1])


def laplacian(function, points):
    return jax.vmap(lambda point: jnp.trace(jax.jacfwd(jax.jacfwd(function))(point)))(points)


def make_layers(key):
    shapes = [(2, 24), (24, 24), (24, 1)]
    pairs = zip(jax.random.split(key, 3), shapes, strict=True)
    return [(nn.initializers.glorot_normal()(key, shape), jnp.zeros(shape[1])) for key, shape in pairs]


def predict(layers, point):
    hidden = 2 * point - 1
    for weight, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weight + bias)
    weight, bias = layers[-1]
    return 16 * jnp.prod(point * (1 - point)) * (hidden @ weight + bias)[0]  # This is zero on the boundary.


def residual(layers, points):
    return (laplacian(lambda point: predict(layers, point), points) - laplacian(solution, points)) ** 2


def stage(name, step, state, total_steps):
    log = jl.SummaryAction(jl.writers.JsonlWriter(f"{WORKDIR.value}/{name}"))
    spec = jl.CheckpointSpec(f"{WORKDIR.value}/{name}/checkpoints")
    state, _ = jl.OuterLoop(jl.TrainLoop(step, end_actions=[log]), [], spec)(state, jl.data.NoData(), total_steps, 250)
    predicted = jax.vmap(predict, (None, 0))(step.bind(state), grid(101))
    exact = jax.vmap(solution)(grid(101))
    print(f"relative error after {name}: {jnp.linalg.norm(predicted - exact) / jnp.linalg.norm(exact):.6f}")
    return state, predicted, exact


def main(_):
    def on_random_points(layers, batch, ctx):
        return residual(layers, jax.random.uniform(ctx.key, (128, 2)))

    def on_a_grid(layers, batch, ctx):  # L-BFGS needs the same function at every step.
        return residual(layers, grid(20))

    model_key, key = jax.random.split(jax.random.key(0))
    layers = make_layers(model_key)
    adam = jl.Step(key, layers, optax.adam(5e-3), train=True, loss_fn=on_random_points)
    lbfgs = jl.Step(key, layers, optax.lbfgs(memory_size=30), train=True, loss_fn=on_a_grid)
    state, _, _ = stage("adam", adam, adam.initialize_model(None), 1000)
    _, predicted, exact = stage("lbfgs", lbfgs, lbfgs.adopt(state), 1500)

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for axes, title, values in zip(panels, ["Solution", "Error"], [predicted, predicted - exact], strict=True):
        figure.colorbar(axes.imshow(values.reshape(101, 101), "RdBu", origin="lower", extent=(0, 1, 0, 1)))
        axes.set_title(title)
    figure.savefig(f"{WORKDIR.value}/solution.png")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
