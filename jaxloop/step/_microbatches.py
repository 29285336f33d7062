"""Cuts a batch into parts, runs them one after the other, and merges the metrics that they give."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxloop import metrics
from jaxloop._jaxpr import _channels_last, _explicit, _late_sums, _rewrite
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

    Args:
        multiple_of: A number that divides the rows of the batch, and is to divide those of each microbatch.

    Attributes:
        batch: The whole batch.
        axes: For each of its leaves, the axis of the rows, or None.
        rows: The rows of the whole batch.
        sizes: The one or two numbers of rows that a microbatch has.
    """

    def __init__(self, batch: Batch, count: int, partitioner: Partitioner, multiple_of: int = 1) -> None:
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
        is_split = partitioner.count_data_shards() > 1 and not jax.sharding.get_abstract_mesh().manual_axes
        self._mesh = partitioner.mesh if is_split else None
        self._data_axis = partitioner.data_axis
        self._groups = _groups(self.rows, count, multiple_of)
        self.sizes = [group.rows for group in self._groups]

    def rows_of(self, batch: Batch) -> int:
        pairs = zip(jax.tree.leaves(batch), self.axes, strict=True)
        return next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)

    def share_of(self, batch: Batch) -> float:
        return self.rows_of(batch) / self.rows

    def shapes(self, rows: int) -> Batch:
        """Returns the types of a batch with that many rows."""

        def resized(leaf: jax.Array, axis: int | None) -> object:
            shape = _with_size(leaf.shape, axis, rows)
            kind = jax.typeof(leaf)
            if not _explicit.is_on():
                return kind.update(shape=shape)
            return kind.update(shape=shape, sharding=kind.sharding.update(spec=self._typed_spec(leaf, axis, rows)))

        return jax.tree.unflatten(self._structure, list(map(resized, self._leaves, self.axes)))

    def padded(self, rows: int) -> Batch:
        """Returns the batch with that many rows. The last is repeated, so the padding holds nothing but valid data."""

        def padded(leaf: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return leaf
            longer = jnp.take(leaf, np.minimum(np.arange(rows), self.rows - 1), axis=axis)
            return self._split(longer, self._typed_spec(leaf, axis, rows), axis)

        return jax.tree.unflatten(self._structure, list(map(padded, self._leaves, self.axes)))

    def scan(self, body: Body, carry: PyTree, *, adds_up_last: bool = False) -> tuple[PyTree, list[PyTree]]:
        """Returns the last carry, and a stack of the results for each of `sizes`.

        Args:
            adds_up_last: Each device keeps its part of the sums over the rows, until the last microbatch is done.
        """

        def scan_all(stacks: list[list[jax.Array | None]]) -> tuple[PyTree, list[PyTree]]:
            last = carry
            by_group = []
            for group, parts in zip(self._groups, stacks, strict=True):
                indices = group.first_index + np.arange(group.length, dtype=np.int32)
                last, stacked = jax.lax.scan(functools.partial(self._run_one, body), last, (parts, indices))
                by_group.append(stacked)
            return last, by_group

        def stack_of_wholes(group: _Group) -> list[jax.Array | None]:
            pairs = zip(self._leaves, self.axes, strict=True)
            return [
                None if axis is None else jnp.broadcast_to(leaf, (group.length, *leaf.shape)) for leaf, axis in pairs
            ]

        stacks = [list(map(functools.partial(self._stacked, group), self._leaves, self.axes)) for group in self._groups]
        if not adds_up_last or self._mesh is None or jax.sharding.get_abstract_mesh().empty:
            return scan_all(stacks)
        resized = jax.eval_shape(lambda: list(map(stack_of_wholes, self._groups)))
        return _late_sums.run(scan_all, stacks, resized, self._data_axis)

    def merged(self, stacks: list[PyTree]) -> PyTree:
        """Merges a metric or a medium, given a stack of it for each of `sizes`."""
        stacks = _explicit.replicated(stacks)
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

        def cut(leaf: jax.Array) -> jax.Array:
            rows = jax.lax.slice_in_dim(leaf, group.first_row, group.first_row + group.length * group.rows, axis=axis)
            stack = rows.reshape(*leaf.shape[:axis], group.length, group.rows, *leaf.shape[axis + 1 :])
            return jnp.moveaxis(stack, axis, 0)

        spec = PartitionSpec(None, *self._typed_spec(leaf, axis, group.rows))
        return self._split(_explicit.automatically(cut, leaf, specs=spec), spec, axis + 1)

    def _typed_spec(self, leaf: jax.Array, axis: int | None, rows: int) -> PartitionSpec:
        """Returns the layout over Explicit axes of a leaf with that many rows."""
        entries = [*_explicit.spec_of(leaf), *[None] * leaf.ndim][: leaf.ndim]
        if axis is not None and self._mesh is not None:
            entries[axis] = self._data_axis
        return _explicit.typed(_with_size(leaf.shape, axis, rows), PartitionSpec(*entries))

    def _split(self, leaf: jax.Array, typed_spec: PartitionSpec, axis: int) -> jax.Array:
        """Splits the rows over the data axes."""
        if self._mesh is None:
            return leaf
        if _explicit.is_on():
            return jax.reshard(leaf, typed_spec)
        entries = [self._data_axis if i == axis else PartitionSpec.UNCONSTRAINED for i in range(leaf.ndim)]
        return jax.lax.with_sharding_constraint(leaf, jax.NamedSharding(self._mesh, PartitionSpec(*entries)))

    def _run_one(self, body: Body, carry: PyTree, inputs: tuple[list[PyTree], jax.Array]) -> tuple[PyTree, PyTree]:
        parts, index = inputs
        leaves = [whole if part is None else part for part, whole in zip(parts, self._leaves, strict=True)]
        run = functools.partial(body, carry, jax.tree.unflatten(self._structure, leaves), index)
        if jax.default_backend() == "cpu":
            # Inside a loop, XLA's convolutions on a CPU are fast only with their channels last.
            return _rewrite.through(_channels_last.channels_last, run)
        return run()


def _with_size(shape: tuple[int, ...], axis: int | None, size: int) -> tuple[int, ...]:
    return tuple(size if index == axis else old for index, old in enumerate(shape))


def _groups(rows: int, count: int, unit: int) -> list[_Group]:
    """Cuts `rows` into `count` parts that differ by at most one `unit`, the larger first. Empty parts are left out."""
    units, num_larger = divmod(rows // unit, count)
    larger = _Group(num_larger, (units + 1) * unit, first_index=0, first_row=0)
    smaller = _Group(count - num_larger, units * unit, first_index=num_larger, first_row=num_larger * larger.rows)
    return [group for group in (larger, smaller) if group.length and group.rows]


def _merged_media(stacks: list[MetricWithMetadata]) -> MetricWithMetadata:
    """A histogram covers all microbatches. Any other medium is that of the last."""
    if stacks[0].type is MetricType.HISTOGRAM:
        return jax.tree.map(lambda *leaves: jnp.concatenate([leaf.ravel() for leaf in leaves]), *stacks)
    return jax.tree.map(lambda leaf: leaf[-1], stacks[-1])
