"""An NNX transformer that learns a text byte by byte, with Grain, FSDP, microbatches and bfloat16.

python examples/language_model.py [--text FILE]

Stop it with SIGTERM or Ctrl-C, and run it again: it goes on as if nothing had happened.
"""

import math
import pathlib
import pydoc_data.topics
import re

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

import jaxloop as jl

TEXT = flags.DEFINE_string("text", None, "A text file; by default, the help pages that ship with Python.")
WORKDIR = flags.DEFINE_string("workdir", "runs/language_model", "Where the log and the checkpoints go.")
STEPS = flags.DEFINE_integer("steps", 1000, "How many updates to make.", lower_bound=1)
LENGTH = 64
WIDTH = 96
PADDING = 0


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.tokens = nnx.Embed(256, WIDTH, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs), nnx.LayerNorm(WIDTH, rngs=rngs))

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.places(jnp.arange(LENGTH))
        return self.tokens.attend(self.blocks(x))


def loss_fn(model, tokens, ctx):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
    return jl.metrics.Mean(losses, weights=tokens[:, 1:] != PADDING)


def padded(line):
    return np.frombuffer((b"\n" + line).ljust(LENGTH + 1, bytes([PADDING])), np.uint8).astype(np.int32)


class Sample(jl.Action):
    """Logs a line of text that the model generates."""

    run_at_end = True

    def __init__(self, step, writer, interval):
        super().__init__(interval)
        self.writer = writer
        self.logits = jax.jit(lambda state, tokens: step.bind(state)(tokens[None, :-1])[0])

    def __call__(self, state, outputs):
        line = b""
        rng = np.random.default_rng(outputs.step)
        while len(line) < LENGTH and not line.endswith(b"\n"):
            logits = np.asarray(self.logits(state, padded(line)))[len(line)]
            line += bytes([np.argmax(logits / 0.7 + rng.gumbel(size=256))])
        self.writer.write_texts(outputs.step, {"sample": line.decode(errors="replace").strip()})


def read_lines():
    if TEXT.value:
        text = pathlib.Path(TEXT.value).read_text("utf-8-sig")
    else:
        text = "\n".join(pydoc_data.topics.topics.values())
    lines = re.findall(rb".{1,%d}\n?" % (LENGTH - 1), text.encode())
    if len(lines) < 20:
        raise SystemExit(f"{TEXT.value} has only {len(lines)} lines of text; at least 20 are needed.")
    return lines


def local_dataset(lines):
    """Returns this process's part of the lines, as tokens."""
    return grain.MapDataset.source(lines[jax.process_index() :: jax.process_count()]).map(padded)


def main(_):
    lines = read_lines()
    num_valid = math.ceil(len(lines) / 20)
    train = local_dataset(lines[:-num_valid])
    train = train.shuffle(seed=0).repeat().batch(16).to_iter_dataset(grain.ReadOptions(num_threads=0))
    valid = local_dataset(lines[-num_valid:])

    key = jax.random.key(0)
    partitioner = jl.FSDPPartitioner()
    model = jl.models.MixedPrecision(jl.models.Lazy(Transformer), jnp.bfloat16)
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 4e-3, STEPS.value // 10, STEPS.value))
    train_step = jl.Step(key, model, optimizer, partitioner, train=True, loss_fn=loss_fn, microbatches=2)
    eval_step = jl.Step(key, model, None, partitioner, loss_fn=loss_fn)

    writer = jl.writers.MultiWriter(jl.writers.JsonlWriter(WORKDIR.value), jl.writers.ConsoleWriter())
    log = jl.SummaryAction(writer)
    sample = Sample(eval_step, writer, jl.Every(steps=200))
    outer_loop = jl.OuterLoop(
        jl.TrainLoop(train_step, end_actions=[log, sample]),
        [jl.EvalLoop(eval_step, end_actions=[log])],
        jl.CheckpointSpec(f"{WORKDIR.value}/checkpoints", interval=jl.Every(seconds=60)),
    )
    state = train_step.initialize_model(((1, LENGTH + 1), "int32"))
    _, outputs = outer_loop(state, train, STEPS.value, 100, [jl.EvalSpec(valid.batch(64), eval_loop_interval=2)])
    print(f"{outputs.evals['eval'].summary()['loss'] / np.log(2):.3f} bits per byte")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
