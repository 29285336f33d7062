"""Runs a batch in parts, one after the other, with the result of the whole."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import metrics
from jaxloop._jaxpr import _channels_last, _rewrite
from jaxloop._util import _settings, _tree
from jaxloop.partition import Partitioner
from jaxloop.step._weights import ArrayMean
from jaxloop.types import Batch, MetricType, MetricWithMetadata, Output, PyTree

# `(carry, microbatch, its index, its rows) -> (carry, outputs)`.
Body: TypeAlias = Callable[[PyTree, Batch, jax.Array, int], tuple[PyTree, Output]]


class _Group(NamedTuple):
    """Consecutive microbatches of one size, which share a scan. Rows are counted on one shard."""

    length: int
    rows: int
    first_index: int
    first_row: int


class Microbatches:
    """Cuts a batch so that each microbatch takes as many rows from every device, and none has to move.

    Attributes:
        count: The number of microbatches: as asked, unless a device has fewer rows than that.
        rows: The rows of the whole batch.
    """

    def __init__(self, batch: Batch, count: int, partitioner: Partitioner) -> None:
        batch = jax.tree.map(jnp.asarray, batch)
        named = _tree.named_leaves(batch)
        self._leaves, self._structure = jax.tree.flatten(batch)
        self._axes = [partitioner.row_axis(path, leaf) for path, leaf in named]
        sizes = {leaf.shape[axis] for leaf, axis in zip(self._leaves, self._axes, strict=True) if axis is not None}
        if not named:
            raise ValueError("`microbatches` cuts the rows of a batch, but this one holds no arrays. Drop the option.")
        if len(sizes) != 1:
            found = _tree.some(f"{_tree.under('batch', path)} is {_tree.describe(leaf)}" for path, leaf in named)
            raise ValueError(f"`microbatches` needs arrays with one number of rows, but {found}. Move the others out.")
        rows = self.rows = sizes.pop()
        shards = partitioner.count_data_shards()
        self._shards = 1 if rows % shards else shards
        self._groups = _groups(rows // self._shards, count)
        self.count = sum(group.length for group in self._groups)

    def scan(self, body: Body, carry: PyTree) -> tuple[PyTree, Output]:
        """Returns the last carry, and the outputs over the whole batch."""
        by_group = []
        for group in self._groups:
            run_one = functools.partial(self._run_one, body, group)
            carry, stacked = jax.lax.scan(run_one, carry, np.arange(group.length))
            by_group.append(stacked)
        return carry, {name: self._merged([stacked[name] for stacked in by_group]) for name in by_group[0]}

    def _run_one(self, body: Body, group: _Group, carry: PyTree, place: jax.Array) -> tuple[PyTree, Output]:
        def take_rows(leaf: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return leaf
            before = leaf.shape[:axis]
            after = leaf.shape[axis + 1 :]
            by_shard = leaf.reshape(*before, self._shards, leaf.shape[axis] // self._shards, *after)
            taken = jax.lax.dynamic_slice_in_dim(by_shard, group.first_row + place * group.rows, group.rows, axis + 1)
            return taken.reshape(*before, self._shards * group.rows, *after)

        def run() -> tuple[PyTree, Output]:
            batch = jax.tree.unflatten(self._structure, list(map(take_rows, self._leaves, self._axes)))
            return body(carry, batch, group.first_index + place, self._shards * group.rows)

        if jax.default_backend() == "cpu" and not _settings.jit_is_off():
            # Inside a loop, XLA's convolutions on a CPU are fast only with their channels last.
            return _rewrite.through(_channels_last.channels_last, run)
        return run()

    def _merged(self, stacks: list[PyTree]) -> PyTree:
        """Merges one output, given a stack of it for each group."""
        first = stacks[0]
        if isinstance(first, metrics.Collect):
            return metrics.Collect(self._in_batch_order([stack.values for stack in stacks]))
        if isinstance(first, MetricWithMetadata):
            return _merged_media(stacks)
        if isinstance(first, ArrayMean):
            return ArrayMean.from_fields(
                total=jnp.concatenate([stack.total for stack in stacks]).sum(),
                weight=jnp.concatenate([stack.weight for stack in stacks]).sum(),
                size=sum(stack.size * group.length for stack, group in zip(stacks, self._groups, strict=True)),
            )
        if isinstance(first, metrics.Metric) and first.vectorized:
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks).reduce()
        if metrics.is_metric(first):
            return metrics.merge_all(self._unstacked(stacks))
        rows = np.concatenate([[group.rows] * group.length for group in self._groups])
        mean = metrics.Mean(jnp.concatenate(stacks), rows)
        return mean.total / rows.sum()

    def _unstacked(self, stacks: list[PyTree]) -> list[PyTree]:
        return [
            jax.tree.map(operator.itemgetter(place), stack)
            for stack, group in zip(stacks, self._groups, strict=True)
            for place in range(group.length)
        ]

    def _in_batch_order(self, stacks: list[jax.Array]) -> jax.Array:
        """Joins collected values. If each row has as many of them, they come in the order of the batch's rows."""
        follow_rows = all(
            stack.ndim >= 2 and stack.shape[1] % (self._shards * group.rows) == 0
            for stack, group in zip(stacks, self._groups, strict=True)
        )
        if not follow_rows:
            return jnp.concatenate([stack.reshape(-1, *stack.shape[2:]) for stack in stacks])
        value_shape = stacks[0].shape[2:]
        by_shard = []
        for stack in stacks:
            shard_first = stack.reshape(len(stack), self._shards, -1, *value_shape).swapaxes(0, 1)
            by_shard.append(shard_first.reshape(self._shards, -1, *value_shape))
        return jnp.concatenate(by_shard, 1).reshape(-1, *value_shape)


def _groups(rows: int, count: int) -> list[_Group]:
    """Cuts `rows` into `count` parts that differ by at most one row, the larger first. Empty parts are left out."""
    size, num_larger = divmod(rows, count)
    larger = _Group(num_larger, size + 1, first_index=0, first_row=0)
    smaller = _Group(count - num_larger, size, first_index=num_larger, first_row=num_larger * (size + 1))
    return [group for group in (larger, smaller) if group.length and group.rows]


def _merged_media(stacks: list[MetricWithMetadata]) -> MetricWithMetadata:
    """A histogram covers all microbatches. Any other medium is that of the last."""
    if stacks[0].type is MetricType.HISTOGRAM:
        return jax.tree.map(lambda *leaves: jnp.concatenate([leaf.ravel() for leaf in leaves]), *stacks)
    return jax.tree.map(lambda leaf: leaf[-1], stacks[-1])
