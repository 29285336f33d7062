"""The models and data that the benchmarks train."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

LOOP_STEPS = 100


class MLP(nn.Module):
    widths: tuple[int, ...]
    classes: int = 10

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.classes)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (8, 16):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(x.shape[0], -1))


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64)(x)
        for _ in range(2):
            x = Block(heads=4)(x)
        return nn.Dense(10)(x.mean(1))


class GPT(nn.Module):
    """GPT-2 as nanoGPT trains it: tied embeddings, and no biases or dropout."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        options = {"use_bias": False, "dtype": self.dtype}
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, embedding_init=nn.initializers.normal(0.02))
        x = embed(tokens) + self.param("positions", nn.initializers.normal(0.02), (tokens.shape[1], self.width))
        for _ in range(self.layers):
            attend = nn.MultiHeadAttention(self.heads, **options)
            x += attend(nn.LayerNorm(**options)(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * self.width, **options)(nn.LayerNorm(**options)(x)))
            x += nn.Dense(self.width, **options)(hidden)
        return embed.attend(nn.LayerNorm(**options)(x)).astype(jnp.float32)


def loss_fn(model, batch, ctx=None):
    logits = model(batch["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["y"]).mean()}


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    model: nn.Module
    shape: tuple[int, ...]
    batch_size: int
    steps: int
    loop_steps: int = LOOP_STEPS
    classes: int = 10

    def batches(self, count=50):
        """Returns NumPy batches of noisy classes, which every model here can learn."""
        rng = np.random.default_rng(0)
        centres = rng.normal(size=(self.classes, *self.shape))
        labels = rng.integers(self.classes, size=(count, self.batch_size), dtype=np.int32)
        return [{"x": (centres[y] + rng.normal(size=centres[y].shape)).astype(np.float32), "y": y} for y in labels]

    def params(self):
        return jax.jit(self.model.init)(jax.random.key(0), self.batches(1)[0]["x"][:1])["params"]


class TextWorkload(Workload):
    def batches(self, count=50):
        """Returns random tokens below 64, each with the next larger one as its label."""
        tokens = np.random.default_rng(0).integers(64, size=(count, self.batch_size, *self.shape), dtype=np.int32)
        return [{"x": x, "y": x + 1} for x in tokens]


WORKLOADS = {
    "mlp": Workload("MLP 64-64-10, batch 32", MLP((64,)), (64,), 32, steps=5000),
    "deep": Workload("MLP of 25 layers of width 32", MLP((32,) * 24), (32,), 32, steps=2000),
    "wide": Workload("MLP 784-256-128-10, batch 128", MLP((256, 128)), (784,), 128, steps=300),
    "transformer": Workload("Transformer, 2 x 64, 8 x 32 tokens", Transformer(), (32, 16), 8, steps=200),
    "cnn": Workload("CNN on 28x28, batch 32", CNN(), (28, 28, 1), 32, steps=200),
    "large": Workload("200 MB of state, batch 4, loops of 5", MLP((2048,) * 4), (2048,), 4, steps=30, loop_steps=5),
    "gpt": TextWorkload("nanoGPT's CPU recipe", GPT(65, 128, 4, 4), (64,), 12, steps=40, loop_steps=20),
}
TINY = Workload("MLP 40-48-8, batch 32", MLP((48,), classes=8), (40,), 32, steps=3000, classes=8)
TINY_DEEP = dataclasses.replace(TINY, title="MLP of 25 layers of width 48", model=MLP((48,) * 24, 8), steps=600)
