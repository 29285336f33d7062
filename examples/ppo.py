"""PPO on CartPole, for 8 seeds at once. The environment is part of the compiled step, so there is no dataset.

    python examples/ppo.py [--workdir DIR]

The cart follows Barto, Sutton and Anderson (1983), with the constants of CartPole-v1. An episode is worth at most 500.
It draws runs/ppo/return.png, and prints:

    median return 500.0; the worst seed has 500.0
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/ppo", "Where the log, the checkpoints and return.png go.")
STEPS = flags.DEFINE_integer("steps", 50, "How many rollouts to learn from.", lower_bound=1)

SEEDS = 8
CARTS = 16  # For each seed.
HORIZON = 128  # The moves of each cart in one rollout.
EPOCHS = 4
MINIBATCHES = 4
DISCOUNT = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
VALUE_SCALE = 10
EPISODE_LENGTH = 500

GRAVITY = 9.8
POLE_MASS = 0.1
TOTAL_MASS = 1.1
HALF_LENGTH = 0.5  # Of the pole.
FORCE = 10.0
TIME_STEP = 0.02


def new_carts(key):
    """A cart is its position and speed, and the angle and spin of its pole."""
    return jax.random.uniform(key, shape=(CARTS, 4), minval=-0.05, maxval=0.05)


def push(carts, actions):
    """Returns the carts one time step later, and whether each has left the track or dropped its pole."""
    _, speed, angle, spin = carts.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force = 2 * FORCE * actions - FORCE  # Action 0 pushes left, and 1 right.
    thrust = (force + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sin - thrust * cos) / inertia
    acceleration = thrust - POLE_MASS * HALF_LENGTH * angular_acceleration * cos / TOTAL_MASS
    carts += TIME_STEP * jnp.stack([speed, acceleration, spin, angular_acceleration], axis=-1)

    has_left = abs(carts[:, 0]) > 2.4
    has_dropped = abs(carts[:, 2]) > np.radians(12)
    return carts, has_left | has_dropped


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, carts):
        def mlp(outputs):
            last = nn.Dense(outputs, kernel_init=nn.initializers.zeros)
            second = nn.Dense(32)
            first = nn.Dense(32)
            hidden = nn.tanh(first(carts))
            hidden = nn.tanh(second(hidden))
            return last(hidden)

        logits = mlp(outputs=2)
        values = VALUE_SCALE * mlp(outputs=1)[..., 0]
        return logits, values


class Moves(NamedTuple):
    """A row for each move to learn from."""

    carts: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    advantages: jax.Array
    returns: jax.Array


def log_probs_of(logits, actions):
    return -optax.softmax_cross_entropy_with_integer_labels(logits, actions)


def estimate_advantages(values, has_failed, last_values):
    """Generalized advantage estimation, for a reward of 1 at each move."""

    def look_back(later, now):
        next_advantage, next_value = later
        value, has_failed = now
        advantage = 1 + DISCOUNT * ~has_failed * (next_value + GAE_LAMBDA * next_advantage) - value
        return (advantage, value), advantage

    _, advantages = jax.lax.scan(look_back, init=(jnp.zeros(CARTS), last_values), xs=(values, has_failed), reverse=True)
    return advantages


def rollout(agent, carts, key):
    """Returns the carts after `HORIZON` moves, and those moves."""

    def move(carts, key):
        action_key, reset_key = jax.random.split(key)
        logits, values = agent(carts)
        actions = jax.random.categorical(action_key, logits)
        pushed, has_failed = push(carts, actions)
        next_carts = jnp.where(has_failed[:, None], new_carts(reset_key), pushed)
        return next_carts, (carts, actions, log_probs_of(logits, actions), values, has_failed)

    last_carts, history = jax.lax.scan(move, init=carts, xs=jax.random.split(key, HORIZON))
    carts, actions, log_probs, values, has_failed = history
    _, last_values = agent(last_carts)
    advantages = estimate_advantages(values, has_failed, last_values)
    moves = Moves(carts, actions, log_probs, advantages, returns=advantages + values)
    return last_carts, jax.tree.map(lambda column: column.reshape(HORIZON * CARTS, *column.shape[2:]), moves)


class PpoStep(jl.Step):
    """One step is a rollout, and all the updates that are made from it."""

    def clipped_loss(self, params, moves):
        logits, values = self.model.apply({"params": params}, moves.carts)
        ratio = jnp.exp(log_probs_of(logits, moves.actions) - moves.log_probs)
        advantages = jax.nn.standardize(moves.advantages)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        value_loss = ((values - moves.returns) / VALUE_SCALE) ** 2
        return (value_loss - gain).mean()

    def run(self, state, batch):
        rollout_key, order_key = jax.random.split(self.prng_key(state.step))
        carts, moves = rollout(self.bind(state), state.extras["carts"], rollout_key)

        def update(state, rows):
            minibatch = jax.tree.map(lambda column: column[rows], moves)
            loss, grads = jax.value_and_grad(self.clipped_loss)(state.params, minibatch)
            return state.apply_gradients(grads=grads), loss

        order = jax.random.permutation(order_key, CARTS * HORIZON).reshape(MINIBATCHES, -1)
        updated, losses = jax.lax.scan(update, init=state, xs=jnp.tile(order, (EPOCHS, 1)))
        next_state = updated.replace(step=state.step + 1, extras={"carts": carts})
        return next_state, {"loss": losses.mean()}


def play(agent, batch, ctx):
    """Plays one episode with each cart."""

    def move(game, key):
        carts, is_alive = game
        logits, _ = agent(carts)
        carts, has_failed = push(carts, actions=jax.random.categorical(key, logits))
        return (carts, is_alive & ~has_failed), is_alive

    keys = jax.random.split(ctx.key, 1 + EPISODE_LENGTH)
    game = (new_carts(keys[0]), jnp.ones(CARTS, bool))
    _, rewards = jax.lax.scan(move, init=game, xs=keys[1:])
    return None, {"return": rewards.sum(axis=0).mean()}


def main(_):
    key = jax.random.key(0)
    model = ActorCritic()
    total_updates = STEPS.value * EPOCHS * MINIBATCHES
    learning_rate = optax.linear_schedule(init_value=3e-3, end_value=0, transition_steps=total_updates)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate))
    train_step = PpoStep(key, model, optimizer, train=True, count_examples=lambda batch: CARTS * HORIZON)
    eval_step = jl.Step(key, model, loss_fn=play)
    train_all = jl.VmapStep(train_step, size=SEEDS)
    eval_all = jl.VmapStep(eval_step, size=SEEDS)

    # The carts are part of the state, so they are saved with it.
    state = train_all.initialize_model(spec=None, init_fn=lambda key, batch: model.init(key, new_carts(key)))
    carts = jax.vmap(new_carts)(jax.random.split(key, SEEDS))
    state = state.replace(extras={**state.extras, "carts": carts})

    log = jl.SummaryAction(jl.writers.JsonlWriter(WORKDIR.value))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_all, end_actions=[log]),
        eval_loops=[jl.EvalLoop(eval_all, end_actions=[log])],
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints"),
    )
    state, outputs = outer_loop(
        state,
        train_dataset=jl.data.NoData(),
        train_total_steps=STEPS.value,
        train_loop_steps=5,
        eval_specs=[jl.EvalSpec(dataset=[None])],  # One step, without a batch.
    )

    figure = jl.report.plot(WORKDIR.value, metrics="eval/return")
    figure.savefig(f"{WORKDIR.value}/return.png")
    returns = outputs.evals["eval"].summary()["return"]
    print(f"median return {np.median(returns):.1f}; the worst seed has {returns.min():.1f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
