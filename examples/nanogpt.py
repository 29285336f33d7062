"""nanoGPT in two sizes: its recipe for a CPU, and GPT-2 124M for an accelerator.

    python examples/nanogpt.py [--text FILE]
    python examples/nanogpt.py --size gpt2 --tokens train.bin --steps 20000 --workdir runs/gpt2

It learns a text character by character, or a file of GPT-2's tokens as uint16, as nanoGPT's `prepare.py` writes it. The
last tenth is held out, up to 10 million tokens. It prints its metrics every 100 steps, a sample of a text every 500,
and at last the validation loss. docs/examples.md has the result. Stop it with SIGTERM or Ctrl-C, and run it again: it
goes on as if nothing had happened.

A step of GPT-2 takes 32 rows of 1,024 tokens. For larger batches, give the train step `microbatches=`. That size uses:

- bfloat16 products with float32 weights: half precision is fastest, and small updates are not rounded away.
- cuDNN's attention where there is one, which never holds the 1,024 x 1,024 scores.
- A cross-entropy of one row at a time: a batch's logits take 3.3 GB in bfloat16, and a float32 copy twice that.
"""

import dataclasses
import functools
import pathlib
import pydoc_data.topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from numpy.lib.stride_tricks import sliding_window_view

import jaxloop as jl


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    learning_rate: float
    b2: float
    dtype: type = jnp.float32  # Of the matrix products. The weights are always float32.
    fused_attention: bool = False


SIZES = {
    "cpu": Size(layers=4, heads=4, width=128, context=64, batch_size=12, learning_rate=1e-3, b2=0.99),
    "gpt2": Size(
        layers=12,
        heads=12,
        width=768,
        context=1024,
        batch_size=32,
        learning_rate=6e-4,
        b2=0.95,
        dtype=jnp.bfloat16,
        fused_attention=True,
    ),
}
GPT2_VOCABULARY = 50_304  # 50,257, padded to a multiple of 128 for faster matrix products.
MAX_HELD_OUT = 10_000_000
SAMPLE_LENGTH = 200
TEMPERATURE = 0.8

SIZE = flags.DEFINE_enum("size", "cpu", list(SIZES), "The model and its recipe.")
TOKENS = flags.DEFINE_string("tokens", None, "A file of GPT-2's tokens as uint16, in place of a text.")
TEXT = flags.DEFINE_string("text", None, "A text file; by default, the help pages that ship with Python.")
WORKDIR = flags.DEFINE_string("workdir", "runs/nanogpt", "Where the log and the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 2000, "How many updates to make.", lower_bound=1)


def attend(heads, fused):
    """Causal attention. From Ampere on, NVIDIA's GPUs have a kernel for it that never holds the scores."""
    device = jax.devices()[0]
    if fused and device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8:
        query, key, value = jnp.unstack(heads.astype(jnp.bfloat16), axis=2)
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    query, key, value = jnp.unstack(heads, axis=2)
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


class GPT(nn.Module):
    vocabulary: int
    size: Size

    @nn.compact
    def __call__(self, tokens):
        size = self.size
        small = nn.initializers.normal(0.02)
        smaller = nn.initializers.normal(0.02 / (2 * size.layers) ** 0.5)
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, use_bias=False)
        dense = functools.partial(nn.Dense, use_bias=False, kernel_init=small, dtype=size.dtype)
        to_residual = functools.partial(dense, size.width, kernel_init=smaller)
        embed = nn.Embed(self.vocabulary, size.width, embedding_init=small)
        positions = self.param("positions", small, (size.context, size.width))

        x = embed(tokens) + positions
        for _ in range(size.layers):
            to_heads = dense(3 * size.width)
            from_heads = to_residual()
            heads = to_heads(norm()(x)).reshape(*tokens.shape, 3, size.heads, -1)
            attended = attend(heads, fused=size.fused_attention)
            x += from_heads(attended.reshape(x.shape))

            narrow = to_residual()
            widen = dense(4 * size.width)
            hidden = nn.gelu(widen(norm()(x)))
            x += narrow(hidden)
        x = norm()(x).astype(size.dtype)
        return x @ embed.embedding.astype(size.dtype).T


def cross_entropy(logits, labels):
    """Widens one row's logits at a time to float32, and keeps only the narrow ones for the backward pass."""

    @jax.checkpoint
    def of_row(row):
        logits, labels = row
        logits = logits.astype(jnp.float32)
        is_label = labels[:, None] == jnp.arange(logits.shape[-1])  # An index would have a scatter as its gradient.
        return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)

    return jax.lax.map(of_row, (logits, labels))


def loss_fn(model, tokens, ctx):
    logits = model(tokens[:, :-1])
    return cross_entropy(logits, labels=tokens[:, 1:])


def count_tokens(batch):
    return batch[:, 1:].size


def make_schedule(size, steps):
    return optax.warmup_cosine_decay_schedule(
        init_value=0,
        peak_value=size.learning_rate,
        warmup_steps=steps // 20,
        decay_steps=steps,
        end_value=size.learning_rate / 10,
    )


def is_matrix(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def make_optimizer(size, steps):
    adamw = optax.adamw(make_schedule(size, steps), b2=size.b2, weight_decay=0.1, mask=is_matrix)
    return optax.chain(optax.clip_by_global_norm(1), adamw)


class Sample(jl.Action):
    """Logs how the model continues a prompt."""

    keeps_state = False
    run_at_end = True

    def __init__(self, step, alphabet, prompt, writer, interval):
        super().__init__(interval)
        self.alphabet = alphabet
        self.prompt = prompt
        self.writer = writer

        @jax.jit
        def next_logits(state, tokens):
            model = step.bind(state)
            return model(tokens[None])[0, -1]

        self.next_logits = next_logits

    def __call__(self, state, outputs):
        rng = np.random.default_rng(outputs.step)
        tokens = list(self.prompt)
        context = len(tokens)
        for _ in range(SAMPLE_LENGTH):
            logits = self.next_logits(state, np.array(tokens[-context:]))
            noise = rng.gumbel(size=len(self.alphabet))  # With it, the argmax is a draw from the softmax.
            tokens.append(np.argmax(logits / TEMPERATURE + noise))
        text = "".join(self.alphabet[tokens[context:]])
        self.writer.write_texts(outputs.step, {"sample": text})


def read_tokens():
    """Returns the tokens, and for a text the character that each stands for."""
    if TOKENS.value:
        return np.memmap(TOKENS.value, dtype=np.uint16, mode="r"), None
    if TEXT.value:
        text = pathlib.Path(TEXT.value).read_text(encoding="utf-8-sig")
    else:
        text = "".join(pydoc_data.topics.topics.values())
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    return tokens.astype(np.int32), alphabet


def split_into_windows(tokens, size):
    """Returns the rows for training and for validation. Each is a view of `context + 1` tokens."""
    # Billions of overlapping windows are too many to shuffle, so those of a file of tokens do not overlap.
    train_stride = size.context if TOKENS.value else 1
    least = max(20 * size.context, 2 * size.batch_size * train_stride)
    if len(tokens) < least:
        raise SystemExit(f"{TOKENS.value or TEXT.value} has only {len(tokens)} tokens; at least {least} are needed.")
    boundary = max(len(tokens) * 9 // 10, len(tokens) - MAX_HELD_OUT)
    train_windows = sliding_window_view(tokens[:boundary], size.context + 1)
    valid_windows = sliding_window_view(tokens[boundary:], size.context + 1)
    return train_windows[::train_stride], valid_windows[:: size.context]


def main(_):
    size = SIZES[SIZE.value]
    tokens, alphabet = read_tokens()
    train_set, valid_set = split_into_windows(tokens, size)
    train_loader = jl.data.ArrayLoader(
        train_set, batch_size=size.batch_size, shuffle=True, repeat=True, drop_remainder=True
    )
    valid_loader = jl.data.ArrayLoader(valid_set, batch_size=64)

    key = jax.random.key(0)
    vocabulary = GPT2_VOCABULARY if TOKENS.value else len(alphabet)
    model = GPT(vocabulary, size)
    optimizer = make_optimizer(size, STEPS.value)
    train_step = jl.Step(key, model, optimizer, train=True, loss_fn=loss_fn, count_tokens=count_tokens)
    eval_step = jl.Step(key, model, loss_fn=loss_fn)

    writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(WORKDIR.value), jl.writers.ConsoleWriter())
    log = jl.SummaryAction(writer, stats=True)
    train_actions = [log]
    if alphabet is not None:
        prompt = valid_set[0, :-1]
        train_actions.append(Sample(eval_step, alphabet, prompt, writer, interval=jl.Every(steps=500)))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, end_actions=train_actions),
        eval_loops=[jl.EvalLoop(eval_step, end_actions=[log], name="valid")],
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=60)),
    )
    _, outputs = outer_loop(
        state=lambda: train_step.initialize_model(train_set[:1]),  # With a function, there is only one copy.
        train_dataset=train_loader,
        train_total_tokens=STEPS.value * size.batch_size * size.context,
        train_loop_steps=100,
        eval_specs=[jl.EvalSpec(valid_loader, eval_loop_interval=5)],
    )
    loss = outputs.evals["valid"].summary()["loss"]
    print(f"validation loss {loss:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
