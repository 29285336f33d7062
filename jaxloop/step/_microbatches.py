"""Runs a batch in parts, one after the other, with the result of the whole."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import metrics
from jaxloop._jaxpr import _channels_last, _rewrite
from jaxloop._util import _settings, _tree
from jaxloop.partition import Partitioner, _specs
from jaxloop.step._weights import ArrayMean
from jaxloop.types import Batch, MetricType, MetricWithMetadata, Output

Body = Callable[[Any, Batch, Any, int], tuple[Any, Output]]
"""`(carry, microbatch, its index, its rows) -> (carry, outputs)`."""


class Microbatches:
    """Cuts a batch so that each part takes as many rows from every device, and none has to move.

    Attributes:
        count: The number of parts: as asked, unless a device has fewer rows than that.
    """

    def __init__(self, batch: Batch, count: int, partitioner: Partitioner) -> None:
        named = _tree.named_leaves(batch := jax.tree.map(jnp.asarray, batch))
        self._leaves, self._structure = jax.tree.flatten(batch)
        self._axes = [partitioner.row_axis(path, leaf) for path, leaf in named]
        sizes = {leaf.shape[axis] for leaf, axis in zip(self._leaves, self._axes, strict=True) if axis is not None}
        if len(sizes) != 1:
            found = _tree.some(f"{_tree.under('batch', path)} is {_tree.describe(leaf)}" for path, leaf in named)
            raise ValueError(f"`microbatches` needs arrays with one number of rows, but {found}. Move the others out.")
        rows, mesh = sizes.pop(), partitioner.mesh
        shards = 1 if mesh is None else _specs.shards(mesh, partitioner.data_axis)
        self._shards = 1 if rows % shards else shards
        size, larger = divmod(rows // self._shards, count)
        self._groups = [(n, size) for n, size in ((larger, size + 1), (count - larger, size)) if n and size]
        self.count = sum(n for n, _ in self._groups)

    def scan(self, body: Body, carry: Any) -> tuple[Any, Output]:
        """Returns the last carry, and the outputs over the whole batch."""
        stacks, first, row = [], 0, 0
        for n, size in self._groups:
            step = functools.partial(self._step, body, first, row, size)
            carry, outputs = jax.lax.scan(step, carry, np.arange(n))
            stacks.append(outputs)
            first, row = first + n, row + n * size
        return carry, {name: self._merged([outputs[name] for outputs in stacks]) for name in stacks[0]}

    def _step(self, body: Body, first: int, row: int, size: int, carry: Any, i: Any) -> tuple[Any, Output]:
        def part(leaf: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return leaf
            before, after = leaf.shape[:axis], leaf.shape[axis + 1 :]
            blocks = leaf.reshape(*before, self._shards, leaf.shape[axis] // self._shards, *after)
            taken = jax.lax.dynamic_slice_in_dim(blocks, row + i * size, size, axis + 1)
            return taken.reshape(*before, self._shards * size, *after)

        def run() -> Any:
            batch = jax.tree.unflatten(self._structure, list(map(part, self._leaves, self._axes)))
            return body(carry, batch, first + i, self._shards * size)

        needs_rewriting = jax.default_backend() == "cpu" and not _settings.jit_is_off()
        return _rewrite.through(_channels_last.channels_last, run) if needs_rewriting else run()

    def _merged(self, stacks: list[Any]) -> Any:
        """Merges one output, given a stack of it for each group of parts."""
        first = stacks[0]
        if isinstance(first, metrics.Collect):
            return metrics.Collect(self._in_order([stack.values for stack in stacks]))
        if isinstance(first, MetricWithMetadata) and first.type is MetricType.HISTOGRAM:
            return jax.tree.map(lambda *leaves: jnp.concatenate([leaf.ravel() for leaf in leaves]), *stacks)
        if isinstance(first, MetricWithMetadata):
            return jax.tree.map(lambda leaf: leaf[-1], stacks[-1])
        if isinstance(first, ArrayMean):
            size = sum(stack.size * n for stack, (n, _) in zip(stacks, self._groups, strict=True))
            return ArrayMean.from_fields(
                total=jnp.concatenate([stack.total for stack in stacks]).sum(0),
                weight=jnp.concatenate([stack.weight for stack in stacks]).sum(0),
                size=size,
            )
        if isinstance(first, metrics.Metric) and first.vectorized:
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks).reduce()
        if metrics.is_metric(first):
            pairs = zip(stacks, self._groups, strict=True)
            return metrics.merge_all([jax.tree.map(itemgetter(i), stack) for stack, (n, _) in pairs for i in range(n)])
        weights = np.concatenate([[size] * n for n, size in self._groups])
        return (metrics._floating(jnp.concatenate(stacks)) * weights).sum() / weights.sum()

    def _in_order(self, stacks: list[jax.Array]) -> jax.Array:
        if any(
            x.ndim < 2 or x.shape[1] % (self._shards * size) for x, (_, size) in zip(stacks, self._groups, strict=True)
        ):
            return jnp.concatenate([stack.reshape(-1, *stack.shape[2:]) for stack in stacks])
        rest = stacks[0].shape[2:]
        blocks = [
            x.reshape(len(x), self._shards, -1, *rest).swapaxes(0, 1).reshape(self._shards, -1, *rest) for x in stacks
        ]
        return jnp.concatenate(blocks, 1).reshape(-1, *rest)
