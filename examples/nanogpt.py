"""nanoGPT's recipe for a CPU: a small GPT that learns a text character by character.

python examples/nanogpt.py [--text FILE]

Stop it with SIGTERM or Ctrl-C, and run it again: it goes on as if nothing had happened.
"""

import functools
import pathlib
import pydoc_data.topics

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging

import jaxloop as jl

TEXT = flags.DEFINE_string("text", None, "A text file; by default, the help pages that ship with Python.")
WORKDIR = flags.DEFINE_string("workdir", "runs/nanogpt", "Where the log and the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 2000, "How many updates to make.", lower_bound=1)
LAYERS, HEADS, WIDTH, CONTEXT, BATCH_SIZE = 4, 4, 128, 64, 12


class GPT(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        small = nn.initializers.normal(0.02)
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, use_bias=False)
        dense = functools.partial(nn.Dense, use_bias=False, kernel_init=small)
        to_residual = functools.partial(dense, WIDTH, kernel_init=nn.initializers.normal(0.02 / (2 * LAYERS) ** 0.5))
        embed = nn.Embed(self.vocabulary, WIDTH, embedding_init=small)
        x = embed(tokens) + self.param("positions", small, (CONTEXT, WIDTH))
        for _ in range(LAYERS):
            heads = dense(3 * WIDTH)(norm()(x)).reshape(*tokens.shape, 3, HEADS, -1)
            attended = jax.nn.dot_product_attention(*jax.numpy.unstack(heads, axis=2), is_causal=True)
            x += to_residual()(attended.reshape(x.shape))
            x += to_residual()(nn.gelu(dense(4 * WIDTH)(norm()(x))))
        return embed.attend(norm()(x))


def loss_fn(model, tokens, ctx):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])


def make_optimizer(steps):
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 20, steps, end_value=1e-4)
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim > 1)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.99, weight_decay=0.1, mask=matrices))


class Sample(jl.Action):
    """Logs how the model continues a prompt."""

    keeps_state = False
    run_at_end = True

    def __init__(self, step, alphabet, prompt, writer, interval):
        super().__init__(interval)
        self.alphabet, self.prompt, self.writer = alphabet, prompt, writer
        self.next_logits = jax.jit(lambda state, tokens: step.bind(state)(tokens[None])[0, -1])

    def __call__(self, state, outputs):
        tokens = list(self.prompt)
        for noise in np.random.default_rng(outputs.step).gumbel(size=(200, len(self.alphabet))):
            tokens.append(np.argmax(self.next_logits(state, np.array(tokens[-CONTEXT:])) / 0.8 + noise))
        self.writer.write_texts(outputs.step, {"sample": "".join(self.alphabet[tokens[CONTEXT:]])})


def main(_):
    text = pathlib.Path(TEXT.value).read_text("utf-8-sig") if TEXT.value else "".join(pydoc_data.topics.topics.values())
    if len(text) < 20 * CONTEXT:
        raise SystemExit(f"{TEXT.value} has only {len(text)} characters; at least {20 * CONTEXT} are needed.")
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    splits = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    train, valid = (np.lib.stride_tricks.sliding_window_view(split, CONTEXT + 1) for split in splits)

    key, model, optimizer = jax.random.key(0), GPT(len(alphabet)), make_optimizer(STEPS.value)
    step = jl.Step(key, model, optimizer, train=True, loss_fn=loss_fn, count_tokens=lambda batch: batch[:, 1:].size)
    eval_step = jl.Step(key, model, loss_fn=loss_fn)
    writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(WORKDIR.value), jl.writers.ConsoleWriter())
    log = jl.SummaryAction(writer, stats=True)
    sample = Sample(eval_step, alphabet, valid[0, :-1], writer, jl.Every(steps=500))
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=[log, sample]),
        [jl.EvalLoop(eval_step, end_actions=[log], name="valid")],
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=60)),
    )
    _, outputs = outer_loop(
        lambda: step.initialize_model(train[:1]),
        jl.data.ArrayLoader(train, BATCH_SIZE, shuffle=True, repeat=True, drop_remainder=True),
        train_total_tokens=STEPS.value * BATCH_SIZE * CONTEXT,
        train_loop_steps=100,
        eval_specs=[jl.EvalSpec(jl.data.ArrayLoader(valid[::CONTEXT], 64), eval_loop_interval=5)],
    )
    print(f"validation loss {outputs.evals['valid'].summary()['loss']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
