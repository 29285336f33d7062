"""A GAN that learns a ring of points: two steps, each with its own optimizer, in one `MultiStep`.

python examples/gan.py [--workdir DIR]
"""

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/gan", "Where the log, the checkpoints and samples.png go.")
STEPS = flags.DEFINE_integer("steps", 6000, "How many updates to make.", lower_bound=1)


def mlp(outputs):
    return nn.Sequential([nn.Dense(64), nn.leaky_relu, nn.Dense(64), nn.leaky_relu, nn.Dense(outputs)])


def critic_loss(critic, real, ctx):
    fake = ctx.models["generator"](jax.random.normal(ctx.key, (len(real), 8)))
    return (nn.softplus(-critic(real)) + nn.softplus(critic(fake)))[:, 0]


def generator_loss(generator, real, ctx):
    fake = generator(jax.random.normal(ctx.key, (len(real), 8)))
    return nn.softplus(-ctx.models["critic"](fake))[:, 0]


def main(_):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4096)
    ring = 2 * np.stack([np.cos(angles), np.sin(angles)], -1)
    generator_key, critic_key, sample_key = jax.random.split(jax.random.key(0), 3)
    decaying = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS.value), b1=0.5)
    critic = jl.Step(critic_key, mlp(1), optax.adam(2e-3, b1=0.5), train=True, loss_fn=critic_loss)
    generator = jl.Step(generator_key, mlp(2), decaying, train=True, loss_fn=generator_loss)
    step = jl.MultiStep({"critic": critic, "generator": generator})

    loop = jl.TrainLoop(step, end_actions=[jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))])
    outer = jl.OuterLoop(loop, checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"))
    loader = jl.data.ArrayLoader(ring, 128, shuffle=True, repeat=True)
    state, _ = outer(step.initialize_model(ring), loader, STEPS.value, train_loop_steps=500)

    points = np.array(step.bind(state)["generator"](jax.random.normal(sample_key, (2000, 8))))
    _, axes = plt.subplots(subplot_kw={"aspect": 1, "title": "Samples; the data is a ring of radius 2"})
    axes.scatter(*points.T, s=3)
    plt.savefig(f"{WORKDIR.value}/samples.png")
    radii = np.linalg.norm(points, axis=-1)
    sectors = np.histogram(np.arctan2(*points.T), bins=8, range=(-np.pi, np.pi))[0] / len(points)
    print(f"radius {radii.mean():.2f} +- {radii.std():.2f} (truly 2); the emptiest eighth has {sectors.min():.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
