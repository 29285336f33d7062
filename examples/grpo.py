"""GRPO: a small language model learns to write its prompt backwards, from a reward alone.

    python examples/grpo.py [--rollouts N] [--workdir DIR]

For each prompt it samples a group of answers, and makes several clipped updates toward the better ones, while a frozen
reference holds it back. Kill it at any moment and run it again: it goes on as if nothing had happened.
It prints its metrics as it goes, and ends with:

    mean reward on 400 new prompts: 0.995
"""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

WORKDIR = flags.DEFINE_string("workdir", "runs/grpo", "Where the log and the checkpoints go.")
ROLLOUTS = flags.DEFINE_integer("rollouts", 200, "How many to train on.", lower_bound=1)

DIGITS = 10
LENGTH = 4  # Of a prompt, and of an answer.
PROMPTS_PER_ROLLOUT = 16
GROUP_SIZE = 8
UPDATES_PER_ROLLOUT = 3
CLIP = 0.2
KL_WEIGHT = 0.01


class LanguageModel(nn.Module):
    layers: int = 2
    width: int = 64

    @nn.compact
    def __call__(self, tokens):
        positions = jnp.arange(tokens.shape[1])
        mask = nn.make_causal_mask(tokens)
        x = nn.Embed(num_embeddings=DIGITS, features=self.width)(tokens)
        x += nn.Embed(num_embeddings=2 * LENGTH, features=self.width)(positions)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            narrow = nn.Dense(self.width)
            widen = nn.Dense(2 * self.width)
            hidden = nn.gelu(widen(nn.LayerNorm()(x)))
            x += narrow(hidden)
        x = nn.LayerNorm()(x)
        return nn.Dense(DIGITS, kernel_init=nn.initializers.zeros)(x)


def reward_of(tokens):
    """Returns the share of each answer's digits that are right."""
    prompts, answers = np.split(tokens, 2, axis=1)
    return (answers == prompts[:, ::-1]).mean(axis=1)


def log_probs_of(model, tokens):
    """Returns the log-probability of each token of the answers."""
    logits = model(tokens[:, :-1])[:, LENGTH - 1 :]
    return -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, LENGTH:])


def sample(model, prompts, ctx):
    tokens = prompts
    for key in jax.random.split(ctx.key, LENGTH):
        next_tokens = jax.random.categorical(key, model(tokens)[:, -1])
        tokens = jnp.column_stack([tokens, next_tokens])
    return None, {"tokens": jl.metrics.Collect(tokens)}


def score(model, tokens, ctx):
    return None, {"log_probs": jl.metrics.Collect(log_probs_of(model, tokens))}


def grpo_loss(model, rollout, ctx):
    log_probs = log_probs_of(model, rollout["tokens"])
    ratio = jnp.exp(log_probs - rollout["old_log_probs"])
    advantage = rollout["advantage"][:, None]
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    gap = rollout["reference_log_probs"] - log_probs
    kl = jnp.exp(gap) - gap - 1
    loss = KL_WEIGHT * kl - gain
    return loss, {"reward": rollout["reward"], "kl": kl, "clipped": abs(ratio - 1) > CLIP}


def make_rollout(sampler, scorer, state, reference, prompts):
    """Each call of a loop here is over a list of one batch."""
    groups = np.repeat(prompts, GROUP_SIZE, axis=0)
    _, sampled = sampler(state, [groups])
    tokens = sampled.concatenate("tokens")
    _, policy_scores = scorer(state, [tokens])
    _, reference_scores = scorer(reference, [tokens])

    rewards = reward_of(tokens).reshape(-1, GROUP_SIZE)
    group_mean = rewards.mean(axis=1, keepdims=True)
    group_std = rewards.std(axis=1, keepdims=True)
    advantages = (rewards - group_mean) / (group_std + 1e-4)
    return {
        "tokens": tokens,
        "reward": rewards.ravel(),
        "advantage": advantages.ravel(),
        "old_log_probs": policy_scores.concatenate("log_probs"),
        "reference_log_probs": reference_scores.concatenate("log_probs"),
    }


def main(_):
    key = jax.random.key(0)
    all_prompts = np.array(list(itertools.product(range(DIGITS), repeat=LENGTH)))
    train_prompts, test_prompts = jl.data.random_split(key, all_prompts, sizes=[0.96, 0.04])
    loader = jl.data.ArrayLoader(
        train_prompts, batch_size=PROMPTS_PER_ROLLOUT, shuffle=True, repeat=True, drop_remainder=True
    )
    prompts = jl.data.Stream(loader)

    model = LanguageModel()
    partitioner = jl.DataParallelPartitioner()
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(5e-4))
    train_step = jl.Step(key, model, optimizer, partitioner=partitioner, train=True, loss_fn=grpo_loss)
    sample_step = jl.Step(key, model, partitioner=partitioner, loss_fn=sample)
    score_step = jl.Step(key, model, partitioner=partitioner, loss_fn=score)

    writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(WORKDIR.value), jl.writers.ConsoleWriter())
    train_loop = jl.TrainLoop(train_step, end_actions=[jl.SummaryAction(writer, interval=25)])
    sampler = jl.EvalLoop(sample_step, name="sampler")
    scorer = jl.EvalLoop(score_step, name="scorer")

    checkpointer = jl.Checkpointer(jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=10)))
    run = jl.RunContext(
        loops=[train_loop, sampler, scorer],
        data=prompts,
        limits={"steps": ROLLOUTS.value * UPDATES_PER_ROLLOUT},
        monitors=[checkpointer, jl.SignalHandler()],
    )

    # Yours would begin with pretrained weights. The reference keeps the first ones, and is made anew at each launch.
    example = np.zeros((GROUP_SIZE, 2 * LENGTH), np.int32)
    state = train_step.initialize_model(example, init_fn=model.init)
    reference = state
    if snapshot := checkpointer.load(like=state):
        state = run.restore(snapshot)
    with run.running(state):
        while not run.stop_reason:
            rollout = make_rollout(sampler, scorer, state, reference, next(prompts))
            state, _ = train_loop(state, [rollout] * UPDATES_PER_ROLLOUT)
            run.commit(state)

    _, sampled = sampler(state, [test_prompts])
    rewards = reward_of(sampled.concatenate("tokens"))
    print(f"mean reward on {len(test_prompts)} new prompts: {rewards.mean():.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
