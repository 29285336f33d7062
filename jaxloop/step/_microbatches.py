"""Cuts a batch into parts, runs them one after the other, and merges the metrics that they give."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxloop import metrics
from jaxloop._jaxpr import _channels_last, _rewrite
from jaxloop._util import _tree
from jaxloop.partition import Partitioner
from jaxloop.types import Batch, MetricType, MetricWithMetadata, PyTree

# `(carry, microbatch, its index) -> (carry, results)`.
Body: TypeAlias = Callable[[PyTree, Batch, jax.Array], tuple[PyTree, PyTree]]


class _Group(NamedTuple):
    """Consecutive microbatches of one size, which share a scan."""

    length: int
    rows: int
    first_index: int
    first_row: int


class Microbatches:
    """Cuts a batch into runs of adjacent rows, which are the same on any number of devices.

    Attributes:
        batch: The whole batch.
        axes: For each of its leaves, the axis of the rows, or None.
        rows: The rows of the whole batch.
        sizes: The one or two numbers of rows that a microbatch has.
    """

    def __init__(self, batch: Batch, count: int, partitioner: Partitioner) -> None:
        self.batch = jax.tree.map(jnp.asarray, batch)
        named = _tree.named_leaves(self.batch)
        self._leaves, self._structure = jax.tree.flatten(self.batch)
        self.axes = [partitioner.row_axis(path, leaf) for path, leaf in named]
        sizes = {leaf.shape[axis] for leaf, axis in zip(self._leaves, self.axes, strict=True) if axis is not None}
        if not named:
            raise ValueError("`microbatches` cuts the rows of a batch, but this one holds no arrays. Drop the option.")
        if len(sizes) != 1:
            found = _tree.some(f"{_tree.under('batch', path)} is {_tree.describe(leaf)}" for path, leaf in named)
            raise ValueError(f"`microbatches` needs arrays with one number of rows, but {found}. Move the others out.")
        self.rows = sizes.pop()
        self._partitioner = partitioner
        self._groups = _groups(self.rows, count)
        self.sizes = [group.rows for group in self._groups]

    def rows_of(self, batch: Batch) -> int:
        pairs = zip(jax.tree.leaves(batch), self.axes, strict=True)
        return next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)

    def share_of(self, batch: Batch) -> float:
        return self.rows_of(batch) / self.rows

    def shapes(self, rows: int) -> Batch:
        """Returns the types of a batch with that many rows."""

        def resized(leaf: jax.Array, axis: int | None) -> object:
            shape = tuple(rows if index == axis else size for index, size in enumerate(leaf.shape))
            return jax.typeof(leaf).update(shape=shape)

        return jax.tree.unflatten(self._structure, list(map(resized, self._leaves, self.axes)))

    def scan(self, body: Body, carry: PyTree) -> tuple[PyTree, list[PyTree]]:
        """Returns the last carry, and a stack of the results for each of `sizes`."""
        by_group = []
        for group in self._groups:
            stacks = list(map(functools.partial(self._stacked, group), self._leaves, self.axes))
            indices = group.first_index + np.arange(group.length, dtype=np.int32)
            carry, stacked = jax.lax.scan(functools.partial(self._run_one, body), carry, (stacks, indices))
            by_group.append(stacked)
        return carry, by_group

    def merged(self, stacks: list[PyTree]) -> PyTree:
        """Merges a metric or a medium, given a stack of it for each of `sizes`."""
        first = stacks[0]
        if isinstance(first, metrics.Collect):
            return metrics.Collect(
                jnp.concatenate([each.values.reshape(-1, *each.values.shape[2:]) for each in stacks])
            )
        if isinstance(first, MetricWithMetadata):
            return _merged_media(stacks)
        if isinstance(first, metrics.Metric) and first.vectorized:
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks).reduce()
        flat = map(jax.tree.flatten, stacks)
        parts = [jax.tree.unflatten(form, row) for leaves, form in flat for row in zip(*leaves, strict=True)]
        return metrics.merge_all(parts or [first])

    def _stacked(self, group: _Group, leaf: jax.Array, axis: int | None) -> jax.Array | None:
        """Returns the group's microbatches along a new first axis. Only here do rows move between devices."""
        if axis is None:
            return None
        rows = jax.lax.slice_in_dim(leaf, group.first_row, group.first_row + group.length * group.rows, axis=axis)
        stack = jnp.moveaxis(
            rows.reshape(*leaf.shape[:axis], group.length, group.rows, *leaf.shape[axis + 1 :]), axis, 0
        )
        mesh = self._partitioner.mesh
        if mesh is None or self._partitioner.count_data_shards() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
            return stack
        axes = [self._partitioner.data_axis if i == axis else PartitionSpec.UNCONSTRAINED for i in range(leaf.ndim)]
        return jax.lax.with_sharding_constraint(stack, NamedSharding(mesh, PartitionSpec(None, *axes)))

    def _run_one(self, body: Body, carry: PyTree, inputs: tuple[list[PyTree], jax.Array]) -> tuple[PyTree, PyTree]:
        parts, index = inputs
        leaves = [whole if part is None else part for part, whole in zip(parts, self._leaves, strict=True)]
        run = functools.partial(body, carry, jax.tree.unflatten(self._structure, leaves), index)
        if jax.default_backend() == "cpu":
            # Inside a loop, XLA's convolutions on a CPU are fast only with their channels last.
            return _rewrite.through(_channels_last.channels_last, run)
        return run()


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
