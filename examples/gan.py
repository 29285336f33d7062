"""A GAN that learns a ring of points: two steps, each with its own optimizer, in one `MultiStep`.

    python examples/gan.py [--workdir DIR]

It draws its samples in runs/gan/samples.png, and prints how well they cover the ring:

    radius 1.99 +- 0.07 (truly 2); the emptiest eighth has 0.101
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

RADIUS = 2
LATENTS = 8


def mlp(outputs):
    return nn.Sequential([nn.Dense(64), nn.leaky_relu, nn.Dense(64), nn.leaky_relu, nn.Dense(outputs)])


def generate(generator, key, count):
    noise = jax.random.normal(key, shape=(count, LATENTS))
    return generator(noise)


def critic_loss(critic, real, ctx):
    fake = generate(ctx.models["generator"], ctx.key, count=len(real))
    losses = nn.softplus(-critic(real)) + nn.softplus(critic(fake))
    return losses[:, 0]


def generator_loss(generator, real, ctx):
    fake = generate(generator, ctx.key, count=len(real))
    critic = ctx.models["critic"]
    losses = nn.softplus(-critic(fake))
    return losses[:, 0]


def report(points):
    x, y = points.T
    figure, axes = plt.subplots()
    axes.scatter(x, y, s=3)
    axes.set(aspect="equal", title=f"Samples; the data is a ring of radius {RADIUS}")
    figure.savefig(f"{WORKDIR.value}/samples.png")

    radii = np.hypot(x, y)
    counts, _ = np.histogram(np.arctan2(y, x), bins=8, range=(-np.pi, np.pi))
    emptiest = counts.min() / len(points)
    print(f"radius {radii.mean():.2f} +- {radii.std():.2f} (truly {RADIUS}); the emptiest eighth has {emptiest:.3f}")


def main(_):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, size=4096)
    ring = RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    loader = jl.data.ArrayLoader(ring, batch_size=128, shuffle=True, repeat=True)

    generator_key, critic_key, sample_key = jax.random.split(jax.random.key(0), 3)
    critic_optimizer = optax.adam(2e-3, b1=0.5)
    generator_rate = optax.cosine_decay_schedule(init_value=1e-3, decay_steps=STEPS.value)
    generator_optimizer = optax.adam(generator_rate, b1=0.5)
    critic_step = jl.Step(critic_key, mlp(outputs=1), critic_optimizer, train=True, loss_fn=critic_loss)
    generator_step = jl.Step(generator_key, mlp(outputs=2), generator_optimizer, train=True, loss_fn=generator_loss)
    step = jl.MultiStep({"critic": critic_step, "generator": generator_step})
    state = step.initialize_model(ring)

    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(step, end_actions=[log]),
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"),
    )
    state, _ = outer_loop(state, train_dataset=loader, train_total_steps=STEPS.value, train_loop_steps=500)

    models = step.bind(state)
    report(generate(models["generator"], sample_key, count=2000))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
