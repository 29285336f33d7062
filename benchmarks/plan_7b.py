"""A transformer of seven billion parameters, to time a dry run.

/usr/bin/time -v jaxloop plan benchmarks/plan_7b.py:build --devices 256
"""

import flax.linen as nn
import jax
import optax
from workloads import Block

import jaxloop as jl


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(32_000, 4096)(tokens[:, :-1])
        for _ in range(34):
            x = nn.remat(Block)(heads=32)(x)
        return optax.softmax_cross_entropy_with_integer_labels(nn.Dense(32_000)(x), tokens[:, 1:]).mean()


def build():
    step = jl.Step(jax.random.key(0), Transformer(), optax.adamw(1e-4), jl.FSDPPartitioner(), train=True)
    return step, ((256, 2049), "int32")
