"""A physics-informed network solves Poisson's equation on the unit square: first by Adam, then by L-BFGS.

    python examples/pinn.py [--workdir DIR]

There is no dataset. Each stage has a directory of its own, so a run that is killed goes on in either.
It draws runs/pinn/solution.png, and prints:

    relative error after adam: 0.005812
    relative error after lbfgs: 0.000124
"""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/pinn", "Where the logs, the checkpoints and solution.png go.")

RESOLUTION = 101  # Of the grid on which the result is measured and drawn.


def grid(size):
    """Returns `size` x `size` points of the unit square."""
    ticks = np.linspace(0, 1, size)
    x, y = np.meshgrid(ticks, ticks)
    return np.column_stack([x.ravel(), y.ravel()])


def solution(point):
    return jnp.sin(jnp.pi * point[0]) * jnp.sin(2 * jnp.pi * point[1])


def laplacian(function, points):
    hessian = jax.jacfwd(jax.jacfwd(function))
    return jax.vmap(lambda point: jnp.trace(hessian(point)))(points)


def make_layers(key):
    """The model is a plain list of weights and biases."""
    shapes = [(2, 24), (24, 24), (24, 1)]
    initialize = jax.nn.initializers.glorot_normal()
    layers = []
    for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True):
        weight = initialize(layer_key, shape)
        bias = jnp.zeros(shape[1])
        layers.append((weight, bias))
    return layers


def predict(layers, point):
    hidden = 2 * point - 1
    for weight, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weight + bias)
    weight, bias = layers[-1]
    envelope = 16 * jnp.prod(point * (1 - point))  # It is zero on the boundary, as the solution must be.
    return envelope * (hidden @ weight + bias)[0]


def squared_residuals(layers, points):
    predicted = laplacian(functools.partial(predict, layers), points)
    return (predicted - laplacian(solution, points)) ** 2


def loss_on_random_points(layers, batch, ctx):
    points = jax.random.uniform(ctx.key, shape=(128, 2))
    return squared_residuals(layers, points)


def loss_on_a_grid(layers, batch, ctx):
    """L-BFGS needs the same function at every step."""
    return squared_residuals(layers, grid(size=20))


def predicted_and_exact(layers):
    points = grid(RESOLUTION)
    predicted = jax.vmap(functools.partial(predict, layers))(points)
    return predicted, jax.vmap(solution)(points)


def train_stage(name, step, state, total_steps):
    directory = f"{WORKDIR.value}/{name}"
    log = jl.SummaryAction(jl.writers.JsonlWriter(directory))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(step, end_actions=[log]),
        checkpoint_spec=jl.CheckpointSpec(f"{directory}/checkpoints"),
    )
    state, _ = outer_loop(state, train_dataset=jl.data.NoData(), train_total_steps=total_steps, train_loop_steps=250)

    predicted, exact = predicted_and_exact(step.bind(state))
    relative_error = jnp.linalg.norm(predicted - exact) / jnp.linalg.norm(exact)
    print(f"relative error after {name}: {relative_error:.6f}")
    return state


def draw(layers):
    predicted, exact = predicted_and_exact(layers)
    fields = {"Solution": predicted, "Error": predicted - exact}
    figure, panels = plt.subplots(ncols=2, figsize=(9, 3.5), layout="constrained")
    for axes, (title, values) in zip(panels, fields.items(), strict=True):
        image = axes.imshow(values.reshape(RESOLUTION, RESOLUTION), cmap="RdBu", origin="lower", extent=(0, 1, 0, 1))
        figure.colorbar(image)
        axes.set_title(title)
    figure.savefig(f"{WORKDIR.value}/solution.png")


def main(_):
    model_key, key = jax.random.split(jax.random.key(0))
    layers = make_layers(model_key)
    adam_step = jl.Step(key, layers, optax.adam(5e-3), train=True, loss_fn=loss_on_random_points)
    lbfgs_step = jl.Step(key, layers, optax.lbfgs(memory_size=30), train=True, loss_fn=loss_on_a_grid)

    state = adam_step.initialize_model(spec=None)  # There is no batch.
    state = train_stage("adam", adam_step, state, total_steps=1000)
    state = lbfgs_step.adopt(state)  # The same weights, with the state of the new optimizer.
    state = train_stage("lbfgs", lbfgs_step, state, total_steps=1500)
    draw(lbfgs_step.bind(state))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
