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


GENERATOR, CRITIC = mlp(2), mlp(1)


class GanStep(jl.Step):
    """The state is the generator's. The critic's travels in its `extras`, and so is saved with it."""

    def run(self, state, real):
        critic, noise = state.extras["critic"], jax.random.normal(self.prng_key(state.step), (len(real), 8))

        def critic_loss(params):
            fake = GENERATOR.apply({"params": state.params}, noise)
            return (nn.softplus(-CRITIC.apply(params, real)) + nn.softplus(CRITIC.apply(params, fake))).mean()

        def generator_loss(params):
            return nn.softplus(-CRITIC.apply(critic.params, GENERATOR.apply({"params": params}, noise))).mean()

        critic_value, grads = jax.value_and_grad(critic_loss)(critic.params)
        critic = critic.apply_gradients(grads=grads)
        loss, grads = jax.value_and_grad(generator_loss)(state.params)
        return state.apply_gradients(grads=grads, extras={"critic": critic}), {"loss": loss, "critic": critic_value}


def main(_):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4096)
    ring = 2 * np.stack([np.cos(angles), np.sin(angles)], -1)
    keys, rate = jax.random.split(jax.random.key(0), 3), optax.cosine_decay_schedule(1e-3, STEPS.value)

    step = GanStep(keys[0], GENERATOR, optax.adam(rate, b1=0.5), train=True)
    critic = jl.TrainState.create(params=CRITIC.init(keys[1], ring), tx=optax.adam(2e-3, b1=0.5))
    state = step.initialize_model((1, 8)).replace(extras={"critic": critic})
    loop = jl.TrainLoop(step, end_actions=[jl.ProgressAction()])
    state, _ = jl.OuterLoop(loop)(state, jl.data.ArrayLoader(ring, 128, shuffle=True, repeat=True), STEPS.value, 1000)

    points = step.bind(state)(jax.random.normal(keys[2], (2000, 8)))
    radii = jnp.linalg.norm(points, axis=-1)
    sectors = np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))[0] / len(points)
    print(f"radius {radii.mean():.2f} +- {radii.std():.2f} (truly 2); the emptiest eighth has {sectors.min():.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
