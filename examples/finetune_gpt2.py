"""Fine-tunes DistilGPT-2 with LoRA on Python's help pages, and exports the merged weights under their own names.

python examples/finetune_gpt2.py [--model DIR]

It needs the extra `gpt2`, and downloads 350 MB from huggingface.co.
"""

import functools
import json
import math
import os
import pathlib
import pydoc_data.topics

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers
from absl import app, flags, logging

import jaxloop as jl

MODEL = flags.DEFINE_string("model", "distilbert/distilgpt2", "A GPT-2 on huggingface.co, or a directory with one.")
WORKDIR = flags.DEFINE_string("workdir", "runs/gpt2", "Where the merged weights go.")
STEPS = flags.DEFINE_integer("steps", 40, "How many updates to make.", lower_bound=1)
LENGTH = 128


def fetch(name):
    if os.path.isdir(MODEL.value):
        return f"{MODEL.value}/{name}"
    return huggingface_hub.hf_hub_download(MODEL.value, name)


def tokenize_help_pages():
    """Returns rows of `LENGTH + 1` tokens. A line that several pages share is used once."""
    lines = dict.fromkeys(line for page in pydoc_data.topics.topics.values() for line in page.splitlines())
    words = " ".join(lines).split()
    tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json")).compile()
    ids = tokenizer.encode(" ".join(words)).ids
    num_rows = len(ids) // (LENGTH + 1)
    return np.reshape(ids[: num_rows * (LENGTH + 1)], (num_rows, LENGTH + 1))


def gpt2(config, weights, tokens):
    weights = {name.removeprefix("transformer."): weight for name, weight in weights.items()}

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in range(config["n_layer"]):
        block = f"h.{layer}"
        projected = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        query, key, value = jnp.unstack(projected.reshape(*tokens.shape, 3, config["n_head"], -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ weights["wte.weight"].T


def loss_fn(config, weights, tokens, ctx):
    logits = gpt2(config, weights, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def main(_):
    config = json.loads(pathlib.Path(fetch("config.json")).read_text())
    loss = functools.partial(loss_fn, config)
    weights = safetensors.numpy.load_file(fetch("model.safetensors"))
    rows = tokenize_help_pages()
    key = jax.random.key(0)
    train, held_out = jl.data.random_split(key, rows, [len(rows) - 16, 16])

    def perplexity(weights):
        step = jl.Step(key, weights, loss_fn=loss)
        _, outputs = jl.EvalLoop(step)(step.initialize_model(held_out), jl.data.ArrayLoader(held_out, 4))
        return math.exp(outputs.summary()["loss"])

    print(f"perplexity before: {perplexity(weights):.1f}")
    model = jl.models.LoRA(weights, rank=8, where=r"c_(attn|proj)\.weight")
    step = jl.Step(key, model, optax.adam(2e-3), train=True, loss_fn=loss)
    loop = jl.TrainLoop(step, end_actions=[jl.ProgressAction()])
    loader = jl.data.ArrayLoader(train, 4, shuffle=True, repeat=True)
    state, _ = loop(step.initialize_model(held_out), loader, STEPS.value)

    path = f"{WORKDIR.value}/model.safetensors"
    jl.checkpoint.export_weights(path, model.merge(state))
    merged = jl.checkpoint.import_weights(path, weights)
    print(f"perplexity after: {perplexity(merged):.1f}, from {path}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
