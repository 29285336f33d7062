"""A GAN that learns a ring of points. Its step has two optimizers, so it overrides `run`.

python examples/gan.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

STEPS = flags.DEFINE_integer("steps", 6000, "How many updates to make.", lower_bound=1)


def mlp(outputs):
    return nn.Sequential([nn.Dense(64), nn.leaky_relu, nn.Dense(64), nn.leaky_relu, nn.Dense(outputs)])


GENERATOR = mlp(2)
CRITIC = mlp(1)


class GanStep(jl.Step):
    """The state is the generator's. The critic's travels in its `extras`, and so is saved with it."""

    def run(self, state, real):
        critic = state.extras["critic"]
        noise = jax.random.normal(self.prng_key(state.step), (len(real), 8))

        def critic_loss(params):
            fake = GENERATOR.apply({"params": state.params}, noise)
            return (nn.softplus(-CRITIC.apply(params, real)) + nn.softplus(CRITIC.apply(params, fake))).mean()

        def generator_loss(params):
            fake = GENERATOR.apply({"params": params}, noise)
            return nn.softplus(-CRITIC.apply(critic.params, fake)).mean()

        critic_value, grads = jax.value_and_grad(critic_loss)(critic.params)
        critic = critic.apply_gradients(grads=grads)
        loss, grads = jax.value_and_grad(generator_loss)(state.params)
        state = state.apply_gradients(grads=grads, extras={"critic": critic})
        return state, {"loss": loss, "critic": critic_value}


def main(_):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4096)
    ring = 2 * np.stack([np.cos(angles), np.sin(angles)], -1)
    step_key, critic_key, sample_key = jax.random.split(jax.random.key(0), 3)
    learning_rate = optax.cosine_decay_schedule(1e-3, STEPS.value)

    step = GanStep(step_key, GENERATOR, optax.adam(learning_rate, b1=0.5), train=True)
    critic = jl.TrainState.create(params=CRITIC.init(critic_key, ring), tx=optax.adam(2e-3, b1=0.5))
    state = step.initialize_model((1, 8)).replace(extras={"critic": critic})
    loop = jl.TrainLoop(step, end_actions=[jl.ProgressAction()])
    loader = jl.data.ArrayLoader(ring, 128, shuffle=True, repeat=True)
    state, _ = jl.OuterLoop(loop)(state, loader, train_total_steps=STEPS.value, train_loop_steps=1000)

    points = step.bind(state)(jax.random.normal(sample_key, (2000, 8)))
    radii = jnp.linalg.norm(points, axis=-1)
    counts, _ = np.histogram(np.arctan2(*points.T), bins=8, range=(-np.pi, np.pi))
    sectors = counts / len(points)
    print(f"radius {radii.mean():.2f} +- {radii.std():.2f} (truly 2); the emptiest eighth has {sectors.min():.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
