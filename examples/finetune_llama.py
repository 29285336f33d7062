"""Teaches a Llama to spell: supervised tuning, then DPO with LoRA, then an export that `transformers` loads.

python examples/finetune_llama.py [--model DIR]

It needs the extra `llama`, and downloads 270 MB from huggingface.co.
"""

import functools
import json
import os
import pathlib
import pydoc_data.topics
import re
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from absl import app, flags, logging

import jaxloop as jl

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama on huggingface.co, or a folder.")
WORKDIR = flags.DEFINE_string("workdir", "runs/llama", "Where the adapters' checkpoints and the merged model go.")
STEPS = flags.DEFINE_integer("steps", 30, "How many updates to make in each stage.", lower_bound=1)
LENGTH = 32
KEY = jax.random.key(0)


def load(folder):
    """Returns the config, and the weights in float32 under Hugging Face's names."""
    config = json.loads((folder / "config.json").read_text())
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise SystemExit(f"{folder} is not a Llama with plain rotary embeddings.")
    config["rope_theta"] = rope.get("rope_theta", 10_000)
    return config, jl.checkpoint.import_weights(folder, jl.checkpoint.weight_shapes(folder, jnp.float32), cast=True)


def llama(config, weights, tokens):
    def norm(name, x):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        half = first.shape[-1]
        angles = jnp.arange(tokens.shape[1])[:, None, None] / config["rope_theta"] ** (jnp.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (dense(f"{layer}.self_attn.{name}_proj", y).reshape(*tokens.shape, -1, head_size) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += dense(f"{layer}.self_attn.o_proj", attended.reshape(*tokens.shape, -1))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gated = jax.nn.silu(dense(f"{layer}.mlp.gate_proj", y)) * dense(f"{layer}.mlp.up_proj", y)
        x += dense(f"{layer}.mlp.down_proj", gated)
    return dense("lm_head" if "lm_head.weight" in weights else "model.embed_tokens", norm("model.norm", x))


def token_losses(config, weights, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(llama(config, weights, tokens[:, :-1]), tokens[:, 1:])


def supervised_loss(config, weights, batch, ctx):
    return jl.metrics.Mean(token_losses(config, weights, batch["tokens"][:, 0]), batch["is_answer"][:, 0, 1:])


def dpo_loss(config, weights, batch, ctx):
    def preference(weights):
        """The log-odds of each chosen answer against its rejected one."""
        losses = token_losses(config, weights, batch["tokens"].reshape(-1, LENGTH)).reshape(-1, 2, LENGTH - 1)
        chosen, rejected = (losses * batch["is_answer"][..., 1:]).sum(-1).T
        return rejected - chosen

    odds = preference(weights)
    return -jax.nn.log_sigmoid(0.1 * (odds - preference(ctx.base_model))), {"prefers_capitals": odds > 0}


def make_pairs(folder):
    """Asks how to spell the words of Python's help pages. The chosen answer is in capitals, the rejected one is not."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = sorted(set(re.findall(r"\b[a-z]{4,6}\b", " ".join(pydoc_data.topics.topics.values()))))
    tokens = np.zeros((len(words), 2, LENGTH), np.int32)
    is_answer = np.zeros(tokens.shape, bool)
    for i, word in enumerate(words):
        prompt = tokenizer.encode(f"<|im_start|>user\nSpell {word}.<|im_end|>\n<|im_start|>assistant\n").ids
        for j, letters in enumerate([word.upper(), word]):
            ids = (prompt + tokenizer.encode(" ".join(letters) + "<|im_end|>").ids)[:LENGTH]
            tokens[i, j, : len(ids)] = ids
            is_answer[i, j, len(prompt) : len(ids)] = True
    return {"tokens": tokens, "is_answer": is_answer}


def tune(name, model, rate, loss_fn, train, held_out, spec=None):
    """Prints the held-out metrics before and after, and returns the last state."""
    step = jl.Step(
        KEY, model, optax.adam(rate), train=True, loss_fn=loss_fn, count_tokens=lambda b: b["is_answer"].sum()
    )
    evaluate = jl.EvalLoop(jl.Step(KEY, model, loss_fn=loss_fn))
    state = step.initialize_model(held_out)
    before = evaluate(state, jl.data.ArrayLoader(held_out, 4))[1].summary()
    outer_loop = jl.OuterLoop(jl.TrainLoop(step, end_actions=[jl.ProgressAction()], donate=True), None, spec)
    state, _ = outer_loop(state, jl.data.ArrayLoader(train, 4, shuffle=True, repeat=True), STEPS.value)
    for metric, after in evaluate(state, jl.data.ArrayLoader(held_out, 4))[1].summary().items():
        print(f"{name} {metric}: {before[metric]:.3f} -> {after:.3f}")
    return state


def main(_):
    download = functools.partial(huggingface_hub.snapshot_download, allow_patterns=["*.json", "model*.safetensors"])
    folder = pathlib.Path(MODEL.value if os.path.isdir(MODEL.value) else download(MODEL.value))
    config, weights = load(folder)
    pairs = make_pairs(folder)
    train, held_out = jl.data.random_split(KEY, pairs, [len(pairs["tokens"]) - 32, 32])

    # The supervised stage learns the rejected style, so that DPO has something to change.
    lowercase = jax.tree.map(lambda array: array[:, 1:], (train, held_out))
    weights = tune("supervised", weights, 5e-5, functools.partial(supervised_loss, config), *lowercase).params
    model = jl.models.LoRA(weights, rank=8, where=r"_proj\.weight")
    spec = jl.CheckpointSpec(f"{WORKDIR.value}/adapters", save_frozen=False)
    state = tune("dpo", model, 1e-4, functools.partial(dpo_loss, config), train, held_out, spec)

    merged = pathlib.Path(WORKDIR.value, "merged")
    jl.checkpoint.export_weights(merged, model.merge(state), max_shard_bytes=200 * 10**6)
    (merged / "config.json").write_text(json.dumps({**config, "torch_dtype": "float32", "dtype": "float32"}))
    for file in folder.glob("tokenizer*.json"):
        shutil.copyfile(file, merged / file.name)
    print(f"The merged model is in {merged}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
