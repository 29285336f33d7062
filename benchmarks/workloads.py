"""The models and data that the benchmarks train."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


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

    def batches(self, count=50):
        """Returns NumPy batches of ten noisy classes, which every model here can learn."""
        rng = np.random.default_rng(0)
        centres = rng.normal(size=(10, *self.shape))
        labels = rng.integers(10, size=(count, self.batch_size), dtype=np.int32)
        return [{"x": (centres[y] + rng.normal(size=centres[y].shape)).astype(np.float32), "y": y} for y in labels]

    def params(self):
        return self.model.init(jax.random.key(0), np.zeros((1, *self.shape), np.float32))["params"]


WORKLOADS = {
    "mlp": Workload("MLP 64-64-10, batch 32", MLP((64,)), (64,), 32, steps=5000),
    "deep": Workload("MLP of 25 layers of width 32", MLP((32,) * 24), (32,), 32, steps=2000),
    "wide": Workload("MLP 784-256-128-10, batch 128", MLP((256, 128)), (784,), 128, steps=300),
    "transformer": Workload("Transformer, 2 x 64, 8 x 32 tokens", Transformer(), (32, 16), 8, steps=200),
    "cnn": Workload("CNN on 28x28, batch 32", CNN(), (28, 28, 1), 32, steps=200),
}
