"""nanoGPT in two sizes: its recipe for a CPU, and GPT-2 124M for an accelerator.

python examples/nanogpt.py [--text FILE]
python examples/nanogpt.py --size gpt2 --tokens train.bin --steps 20000 --workdir runs/gpt2

It learns a text character by character, or a file of GPT-2's tokens as nanoGPT's `prepare.py` writes it.
Stop it with SIGTERM or Ctrl-C, and run it again: it goes on as if nothing had happened.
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
    "cpu": Size(4, 4, 128, context=64, batch_size=12, learning_rate=1e-3, b2=0.99),
    "gpt2": Size(12, 12, 768, 1024, 32, learning_rate=6e-4, b2=0.95, dtype=jnp.bfloat16, fused_attention=True),
}
GPT2_VOCABULARY = 50_304  # 50,257, padded to a multiple of 128 for faster matrix products.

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
    return jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)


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
        x = embed(tokens) + self.param("positions", small, (size.context, size.width))
        for _ in range(size.layers):
            heads = dense(3 * size.width)(norm()(x)).reshape(*tokens.shape, 3, size.heads, -1)
            x += to_residual()(attend(heads, size.fused_attention).reshape(x.shape))
            x += to_residual()(nn.gelu(dense(4 * size.width)(norm()(x))))
        return norm()(x).astype(size.dtype) @ embed.embedding.astype(size.dtype).T


def cross_entropy(logits, labels):
    """Widens one row's logits at a time to float32, and keeps only the narrow ones for the backward pass."""

    @jax.checkpoint
    def of_row(row):
        logits, labels = row
        logits = logits.astype(jnp.float32)
        is_label = labels[:, None] == jnp.arange(logits.shape[-1])  # An index would have a scatter as its gradient.
        return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)

    return jax.lax.map(of_row, (logits, labels))


def loss_fn(model, tokens, ctx):
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def make_schedule(size, steps):
    return optax.warmup_cosine_decay_schedule(0, size.learning_rate, steps // 20, steps, size.learning_rate / 10)


def make_optimizer(size, steps):
    rate = make_schedule(size, steps)
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim > 1)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=size.b2, weight_decay=0.1, mask=matrices))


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
        context = len(tokens)
        for noise in np.random.default_rng(outputs.step).gumbel(size=(200, len(self.alphabet))):
            tokens.append(np.argmax(self.next_logits(state, np.array(tokens[-context:])) / 0.8 + noise))
        self.writer.write_texts(outputs.step, {"sample": "".join(self.alphabet[tokens[context:]])})


def read_tokens():
    """Returns the tokens, and for a text the character that each stands for."""
    if TOKENS.value:
        return np.memmap(TOKENS.value, np.uint16, "r"), None
    text = pathlib.Path(TEXT.value).read_text("utf-8-sig") if TEXT.value else "".join(pydoc_data.topics.topics.values())
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    return tokens.astype(np.int32), alphabet


def main(_):
    size = SIZES[SIZE.value]
    tokens, alphabet = read_tokens()
    least = max(20, 2 * size.batch_size if TOKENS.value else 0) * size.context
    if len(tokens) < least:
        raise SystemExit(f"{TOKENS.value or TEXT.value} has only {len(tokens)} tokens; at least {least} are needed.")
    splits = np.split(tokens, [max(len(tokens) * 9 // 10, len(tokens) - 10_000_000)])
    train, valid = (np.lib.stride_tricks.sliding_window_view(split, size.context + 1) for split in splits)
    if TOKENS.value:
        train = train[:: size.context]  # Billions of overlapping windows are too many to shuffle.

    key = jax.random.key(0)
    model = GPT(GPT2_VOCABULARY if TOKENS.value else len(alphabet), size)
    optimizer = make_optimizer(size, STEPS.value)
    step = jl.Step(key, model, optimizer, train=True, loss_fn=loss_fn, count_tokens=lambda batch: batch[:, 1:].size)
    eval_step = jl.Step(key, model, loss_fn=loss_fn)
    writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(WORKDIR.value), jl.writers.ConsoleWriter())
    log = jl.SummaryAction(writer, stats=True)
    actions = [log]
    if alphabet is not None:
        actions.append(Sample(eval_step, alphabet, valid[0, :-1], writer, jl.Every(steps=500)))
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(step, end_actions=actions),
        [jl.EvalLoop(eval_step, end_actions=[log], name="valid")],
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=60)),
    )
    _, outputs = outer_loop(
        lambda: step.initialize_model(train[:1]),
        jl.data.ArrayLoader(train, size.batch_size, shuffle=True, repeat=True, drop_remainder=True),
        train_total_tokens=STEPS.value * size.batch_size * size.context,
        train_loop_steps=100,
        eval_specs=[jl.EvalSpec(jl.data.ArrayLoader(valid[:: size.context], 64), eval_loop_interval=5)],
    )
    print(f"validation loss {outputs.evals['valid'].summary()['loss']:.4f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
