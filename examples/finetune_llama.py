"""Teaches a Llama to spell: supervised tuning, then DPO with LoRA, then an export that `transformers` loads.

    python examples/finetune_llama.py [--model DIR] [--workdir DIR]

It needs the extra `llama`, and downloads 270 MB from huggingface.co. For each stage it prints the held-out metrics
before and after, and at last where the merged model is. docs/examples.md has the results.
"""

import functools
import json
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

LENGTH = 32  # Of a prompt with its answer, in tokens.
BATCH_SIZE = 4
HELD_OUT = 32
DPO_BETA = 0.1
KEY = jax.random.key(0)


def find_model():
    folder = pathlib.Path(MODEL.value)
    if folder.is_dir():
        return folder
    downloaded = huggingface_hub.snapshot_download(MODEL.value, allow_patterns=["*.json", "model*.safetensors"])
    return pathlib.Path(downloaded)


def load(folder):
    """Returns the config, and the weights in float32 under Hugging Face's names."""
    config = json.loads((folder / "config.json").read_text())
    # Versions of `transformers` keep these settings in different places.
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if config["model_type"] != "llama" or rope_type != "default":
        raise SystemExit(f"{folder} is not a Llama with plain rotary embeddings.")
    config["rope_theta"] = rope.get("rope_theta", 10_000)

    shapes = jl.checkpoint.weight_shapes(folder, dtype=jnp.float32)
    weights = jl.checkpoint.import_weights(folder, like=shapes, cast=True)
    return config, weights


def llama(config, weights, tokens):
    """Returns the logits. The model is this function and a dict of arrays."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def norm(name, x):
        mean_square = (x**2).mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        first, second = jnp.split(x, 2, axis=-1)
        half = head_size // 2
        positions = jnp.arange(tokens.shape[1])[:, None, None]
        angles = positions / config["rope_theta"] ** (jnp.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def attention(name, x):
        heads_shape = (*tokens.shape, -1, head_size)
        query = dense(f"{name}.q_proj", x).reshape(heads_shape)
        key = dense(f"{name}.k_proj", x).reshape(heads_shape)
        value = dense(f"{name}.v_proj", x).reshape(heads_shape)
        attended = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        return dense(f"{name}.o_proj", attended.reshape(*tokens.shape, -1))

    def mlp(name, x):
        gate = jax.nn.silu(dense(f"{name}.gate_proj", x))
        hidden = gate * dense(f"{name}.up_proj", x)
        return dense(f"{name}.down_proj", hidden)

    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        x += attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
        x += mlp(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return dense(head, norm("model.norm", x))


def token_losses(config, weights, tokens):
    logits = llama(config, weights, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def supervised_loss(config, weights, batch, ctx):
    losses = token_losses(config, weights, batch["tokens"])
    return jl.metrics.Mean(losses, weights=batch["is_answer"][:, 1:])


def preference(config, weights, pairs):
    """Returns the log-odds of each chosen answer against its rejected one."""
    rows = pairs["tokens"].reshape(-1, LENGTH)
    losses = token_losses(config, weights, rows).reshape(-1, 2, LENGTH - 1)
    answer_losses = (losses * pairs["is_answer"][..., 1:]).sum(axis=-1)
    chosen_loss, rejected_loss = answer_losses.T
    return rejected_loss - chosen_loss


def dpo_loss(config, weights, pairs, ctx):
    odds = preference(config, weights, pairs)
    reference_odds = preference(config, ctx.base_model, pairs)  # The model without its adapters.
    loss = -jax.nn.log_sigmoid(DPO_BETA * (odds - reference_odds))
    return loss, {"prefers_capitals": odds > 0}


def make_pairs(folder):
    """Asks how to spell the words of Python's help pages. The chosen answer is in capitals, the rejected one is not."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = " ".join(pydoc_data.topics.topics.values())
    words = sorted(set(re.findall(r"\b[a-z]{4,6}\b", text)))
    tokens = np.zeros((len(words), 2, LENGTH), np.int32)
    is_answer = np.zeros(tokens.shape, bool)
    for row, word in enumerate(words):
        prompt = tokenizer.encode(f"<|im_start|>user\nSpell {word}.<|im_end|>\n<|im_start|>assistant\n").ids
        for side, letters in enumerate([word.upper(), word]):
            answer = tokenizer.encode(" ".join(letters) + "<|im_end|>").ids
            ids = (prompt + answer)[:LENGTH]
            tokens[row, side, : len(ids)] = ids
            is_answer[row, side, len(prompt) : len(ids)] = True
    return {"tokens": tokens, "is_answer": is_answer}


def rejected_answers(pairs):
    return {name: array[:, 1] for name, array in pairs.items()}


def count_tokens(batch):
    return batch["is_answer"].sum()


def tune(name, model, loss_fn, learning_rate, train_set, held_out, checkpoint_spec=None):
    """Prints the held-out metrics before and after, and returns the last state."""
    train_loader = jl.data.ArrayLoader(train_set, batch_size=BATCH_SIZE, shuffle=True, repeat=True)
    held_out_loader = jl.data.ArrayLoader(held_out, batch_size=BATCH_SIZE)
    train_step = jl.Step(KEY, model, optax.adam(learning_rate), train=True, loss_fn=loss_fn, count_tokens=count_tokens)
    eval_loop = jl.EvalLoop(jl.Step(KEY, model, loss_fn=loss_fn))
    outer_loop = jl.OuterLoop(
        train_loop=jl.TrainLoop(train_step, end_actions=[jl.ProgressAction()], donate=True),
        checkpoint_spec=checkpoint_spec,
    )

    state = train_step.initialize_model(held_out)
    _, before = eval_loop(state, held_out_loader)
    state, _ = outer_loop(state, train_dataset=train_loader, train_total_steps=STEPS.value)
    _, after = eval_loop(state, held_out_loader)
    for metric, value in after.summary().items():
        print(f"{name} {metric}: {before.summary()[metric]:.3f} -> {value:.3f}")
    return state


def export(folder, config, weights, tokenizer_folder):
    jl.checkpoint.export_weights(folder, weights, max_shard_bytes=200_000_000)
    config = config | {"torch_dtype": "float32", "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    for file in tokenizer_folder.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


def main(_):
    folder = find_model()
    config, weights = load(folder)
    pairs = make_pairs(folder)
    train_size = len(pairs["tokens"]) - HELD_OUT
    train_set, held_out = jl.data.random_split(KEY, pairs, sizes=[train_size, HELD_OUT])

    # The supervised stage learns the rejected style, so that DPO has something to change.
    state = tune(
        name="supervised",
        model=weights,
        loss_fn=functools.partial(supervised_loss, config),
        learning_rate=5e-5,
        train_set=rejected_answers(train_set),
        held_out=rejected_answers(held_out),
    )
    weights = state.params
    del state  # Its optimizer state takes twice the memory of the weights.

    model = jl.models.LoRA(weights, rank=8, where=r"_proj\.weight")
    state = tune(
        name="dpo",
        model=model,
        loss_fn=functools.partial(dpo_loss, config),
        learning_rate=1e-4,
        train_set=train_set,
        held_out=held_out,
        checkpoint_spec=jl.CheckpointSpec(f"{WORKDIR.value}/adapters", save_frozen=False),
    )

    merged = pathlib.Path(WORKDIR.value, "merged")
    export(merged, config, weights=model.merge(state), tokenizer_folder=folder)
    print(f"The merged model is in {merged}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
