"""PPO on CartPole, for 8 seeds at once. The environment is part of the compiled step, so there is no dataset.

python examples/ppo.py [--workdir DIR]

The cart follows Barto, Sutton and Anderson (1983), with the constants of CartPole-v1. An episode is worth at most 500.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/ppo", "Where the log, the checkpoints and return.png go.")
STEPS = flags.DEFINE_integer("steps", 50, "How many rollouts to learn from.", lower_bound=1)
SEEDS, CARTS, HORIZON, EPOCHS, MINIBATCHES = 8, 16, 128, 4, 4
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2


def new_carts(key):
    return jax.random.uniform(key, (CARTS, 4), minval=-0.05, maxval=0.05)


def push(carts, actions):
    """Returns the carts 20 ms later, and whether each has left the track or dropped its pole."""
    _, speed, angle, spin = carts.T
    force = (20.0 * actions - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - force * jnp.cos(angle)) / (0.5 * (4 / 3 - 0.1 * jnp.cos(angle) ** 2 / 1.1))
    carts += 0.02 * jnp.stack([speed, force - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], -1)
    return carts, (abs(carts[:, 0]) > 2.4) | (abs(carts[:, 2]) > np.radians(12))


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, carts):
        def mlp(outputs):
            last = nn.Dense(outputs, kernel_init=nn.initializers.zeros)
            return last(nn.tanh(nn.Dense(32)(nn.tanh(nn.Dense(32)(carts)))))

        return mlp(2), 10 * mlp(1)[..., 0]


def surprise(logits, actions):
    return optax.softmax_cross_entropy_with_integer_labels(logits, actions)


def rollout(agent, carts, key):
    """Returns the carts after `HORIZON` moves, and a row for each move to learn from."""

    def move(carts, key):
        action_key, reset_key = jax.random.split(key)
        logits, values = agent(carts)
        actions = jax.random.categorical(action_key, logits)
        pushed, has_failed = push(carts, actions)
        seen = (carts, actions, surprise(logits, actions), values, has_failed)
        return jnp.where(has_failed[:, None], new_carts(reset_key), pushed), seen

    def look_back(later, now):
        (advantage, next_value), (value, has_failed) = later, now
        advantage = 1 + DISCOUNT * ~has_failed * (next_value + GAE_LAMBDA * advantage) - value
        return (advantage, value), advantage

    carts, (*moves, values, has_failed) = jax.lax.scan(move, carts, jax.random.split(key, HORIZON))
    _, advantages = jax.lax.scan(look_back, (jnp.zeros(CARTS), agent(carts)[1]), (values, has_failed), reverse=True)
    return carts, [column.reshape(-1, *column.shape[2:]) for column in (*moves, advantages, advantages + values)]


class PpoStep(jl.Step):
    def run(self, state, batch):
        def loss_fn(params, carts, actions, old_surprise, advantages, returns):
            logits, values = self.model.apply({"params": params}, carts)
            ratio = jnp.exp(old_surprise - surprise(logits, actions))
            advantages = jax.nn.standardize(advantages)
            gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
            return (((values - returns) / 10) ** 2 - gain).mean()

        def update(state, rows):
            loss, grads = jax.value_and_grad(loss_fn)(state.params, *[column[rows] for column in columns])
            return state.apply_gradients(grads=grads), loss

        rollout_key, order_key = jax.random.split(self.prng_key(state.step))
        carts, columns = rollout(self.bind(state), state.extras["carts"], rollout_key)
        order = jax.random.permutation(order_key, CARTS * HORIZON).reshape(MINIBATCHES, -1)
        updated, losses = jax.lax.scan(update, state, jnp.tile(order, (EPOCHS, 1)))
        return updated.replace(step=state.step + 1, extras={"carts": carts}), {"loss": losses.mean()}


def play(agent, batch, ctx):
    """Plays one episode with each cart."""

    def move(game, key):
        carts, is_alive = game
        carts, has_failed = push(carts, jax.random.categorical(key, agent(carts)[0]))
        return (carts, is_alive & ~has_failed), is_alive

    keys = jax.random.split(ctx.key, 501)
    _, rewards = jax.lax.scan(move, (new_carts(keys[0]), jnp.ones(CARTS, bool)), keys[1:])
    return None, {"return": rewards.sum(0).mean()}


def main(_):
    key = jax.random.key(0)
    rate = optax.linear_schedule(3e-3, 0, STEPS.value * EPOCHS * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))
    step = PpoStep(key, ActorCritic(), optimizer, train=True, count_examples=lambda _: CARTS * HORIZON)
    train = jl.VmapStep(step, SEEDS)
    evaluate = jl.VmapStep(jl.Step(key, ActorCritic(), loss_fn=play), SEEDS)
    state = train.initialize_model(None, init_fn=lambda key, _: ActorCritic().init(key, new_carts(key)))
    state = state.replace(extras={**state.extras, "carts": jax.vmap(new_carts)(jax.random.split(key, SEEDS))})

    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    outer = jl.OuterLoop(
        jl.TrainLoop(train, end_actions=[log]),
        [jl.EvalLoop(evaluate, end_actions=[log])],
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"),
    )
    _, outputs = outer(state, jl.data.NoData(), STEPS.value, 5, [jl.EvalSpec([None])])
    jl.report.plot(WORKDIR.value, "eval/return").savefig(f"{WORKDIR.value}/return.png")
    returns = outputs.evals["eval"].summary()["return"]
    print(f"median return {np.median(returns):.1f}; the worst seed has {returns.min():.1f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
