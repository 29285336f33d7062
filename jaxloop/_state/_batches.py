"""What counts as a batch: its leaves as arrays, and its number of examples."""

import collections
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from jaxloop._util import _arrays, _checks, _tree
from jaxloop._util._tree import Leaf, PyTree

RowAxis = Callable[[str, jax.ShapeDtypeStruct], int | None]
"""From a leaf's path and shape to the dimension that holds its rows, as `Partitioner.row_axis`."""

_NEVER_CAST = frozenset(map(np.dtype, ["bool", "uint8", "int8", "uint16", "int16", "int32", "float16", "float32"]))


def as_arrays(batch: PyTree) -> PyTree:
    """Returns the batch with JAX's dtypes. Host leaves are copied, so a loader may reuse its buffers."""
    leaves, structure = as_flat_arrays(batch)
    return structure.unflatten(leaves)


def as_flat_arrays(batch: PyTree) -> tuple[list[Leaf], Any]:
    """Returns the leaves and the structure of `as_arrays(batch)`."""
    leaves, structure = jax.tree_util.tree_flatten(batch)
    try:
        for i, leaf in enumerate(leaves):
            is_usable = type(leaf) is np.ndarray and leaf.dtype in _NEVER_CAST
            leaves[i] = leaf.copy("K") if is_usable else _as_array("", leaf)
        return leaves, structure
    except (TypeError, OverflowError):
        pass  # Paths cost more than the copies do, so only the message gets them.
    return [_as_array(path, leaf) for path, leaf in _tree.named_leaves(batch)], structure


def _as_array(path: str, leaf: Leaf) -> jax.Array | np.ndarray:
    if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
        return leaf
    array = np.array(leaf)
    if not _is_numeric(array.dtype):
        raise TypeError(
            f"{_tree.under('batch', path)} is {_tree.describe(leaf)}, but a batch can hold only numbers and arrays "
            "of numbers. Drop or encode it in the dataset, or in `Step.preprocess_batch`."
        )
    return narrowed(path, array)


def _is_numeric(dtype: np.dtype) -> bool:
    # NumPy files bfloat16 and the like under "V", with its records.
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def narrowed(path: str, array: np.ndarray, root: str = "batch") -> np.ndarray:
    """Casts to the dtype that JAX would use, refusing integers that would wrap around."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    dtype = jax.dtypes.canonicalize_dtype(native)
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if array.dtype.kind in "iu":
        wrapped = narrow != array
        if np.count_nonzero(wrapped):
            raise OverflowError(
                f"{_tree.under(root, path)} holds {array[wrapped].flat[0]}, which does not fit JAX's {dtype}. "
                "Use smaller numbers, or turn on `jax_enable_x64`."
            )
    return narrow


class Counter:
    """Counts a batch's examples: the number of rows that its arrays share. Leaves without rows are ignored.

    Args:
        count: Counts in place of that.
        quiet: Do not warn of a batch that has no such size, and so counts as one example.
    """

    def __init__(self, count: Callable[[PyTree], int] | None = None, quiet: bool = False) -> None:
        self._count = count
        self._warned = quiet

    def __call__(self, batch: PyTree, row_axis: RowAxis | None = None, may_be_empty: bool = False) -> int:
        """In a job of several processes any batch may be empty, since a short one may leave a process no rows."""
        if (may_be_empty or jax.process_count() > 1) and is_empty(batch, row_axis):
            return 0
        if self._count is not None:
            return self._count(batch)
        sizes = row_counts(batch, row_axis)
        if sizes == {0}:
            raise ValueError("A batch has no rows. Filter empty batches out of the dataset.")
        if len(sizes) == 1:
            return int(sizes.pop())
        if not self._warned:
            self._warn_if_ambiguous(batch, has_arrays=bool(sizes))
        return 1

    def _warn_if_ambiguous(self, batch: PyTree, has_arrays: bool) -> None:
        """A batch of scalars is plainly one example, unless they are in a list, which may have been meant as rows."""
        named = _tree.named_leaves(batch, is_leaf=lambda node: not has_arrays and isinstance(node, list))
        has_lists = any(isinstance(node, list) for _, node in named)
        if has_arrays or has_lists:
            self._warned = True
            logging.warning(
                "The batch has no arrays that share a leading size (%s), so each batch counts as one example. "
                "To weigh batches exactly, use such arrays, or override `Step.count_examples(batch)`.",
                _tree.some(f"{_tree.under('batch', path)} is {_tree.describe(leaf)}" for path, leaf in named),
            )


def _leading_sizes(batch: PyTree) -> set[int]:
    return {leaf.shape[0] for leaf in jax.tree.leaves(batch) if len(getattr(leaf, "shape", ()))}


def row_counts(batch: PyTree, row_axis: RowAxis | None) -> set[int]:
    """Returns the numbers of rows in the batch's arrays. If `row_axis` finds none, they are on the first axis."""
    if row_axis is None:
        return _leading_sizes(batch)
    arrays = [(path, leaf) for path, leaf in _tree.named_leaves(batch) if len(getattr(leaf, "shape", ()))]
    try:
        axes = [row_axis(path, jax.ShapeDtypeStruct(leaf.shape, _dtype_of(leaf))) for path, leaf in arrays]
    except Exception:  # A hook may yet reshape the batch. If none does, placing it raises the same error.
        return _leading_sizes(batch)
    sizes = {leaf.shape[axis] for (_, leaf), axis in zip(arrays, axes, strict=True) if axis is not None}
    return sizes or _leading_sizes(batch)


def is_empty(batch: PyTree, row_axis: RowAxis | None) -> bool:
    """Whether the batch has arrays, and none of them has a row."""
    has_empty_array = any(0 in getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(batch))  # This is quicker.
    return has_empty_array and row_counts(batch, row_axis) == {0}


def _dtype_of(leaf: Leaf) -> Any:
    """Returns the dtype that a step would see, also for another library's tensor."""
    return jax.dtypes.canonicalize_dtype((leaf if _tree.is_array(leaf) else np.asarray(leaf[:0])).dtype, True)


def raw_leaves(batch: PyTree) -> list[Leaf]:
    """Returns the leaves of a batch that is not yet preprocessed, and so may hold dicts whose keys cannot be sorted."""
    if isinstance(batch, dict):
        return [leaf for child in batch.values() for leaf in raw_leaves(child)]
    nodes = jax.tree.leaves(batch, lambda node: isinstance(node, dict))
    return [leaf for node in nodes for leaf in (raw_leaves(node) if isinstance(node, dict) else [node])]


def leaves_in_order(batch: PyTree) -> list[Leaf]:
    """Returns those leaves in JAX's order, if the batch has one."""
    try:
        return jax.tree.leaves(batch)
    except (TypeError, ValueError):
        return raw_leaves(batch)


def rows_of(batch: PyTree) -> int | None:
    """Returns the leading size that the arrays share, if they share one."""
    sizes = _leading_sizes(raw_leaves(batch))
    return int(sizes.pop()) if len(sizes) == 1 else None


def without_text(batch: PyTree) -> PyTree:
    """Puts None in place of strings and paths, and of lists and arrays of them."""

    def is_text(node: PyTree) -> bool:
        if isinstance(node, np.ndarray):
            return node.dtype.kind in "USOT"
        if type(node) in (list, tuple):
            return bool(node) and all(isinstance(item, str | bytes | os.PathLike) for item in node)
        return isinstance(node, str | bytes | os.PathLike)

    return jax.tree.map(lambda node: None if is_text(node) else node, batch, is_leaf=is_text)


def copied(tree: PyTree) -> PyTree:
    """Copies the NumPy leaves, which their owner may go on to overwrite."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def detached(batch: PyTree, copy_other: Callable[[Leaf], Leaf] = lambda leaf: leaf) -> PyTree:
    """Returns a batch whose arrays its loader cannot overwrite. Other leaves go through `copy_other`."""
    if type(batch) in (dict, collections.defaultdict):  # JAX would sort the keys.
        batch = batch.copy()
        for key, child in batch.items():
            batch[key] = detached(child, copy_other)
        return batch
    if isinstance(batch, np.ndarray):
        return batch.copy("K")
    if not jax.tree_util.all_leaves([batch]):
        # One level at a time, so that the dicts further down keep their order.
        return jax.tree.map(lambda child: detached(child, copy_other), batch, is_leaf=lambda child: child is not batch)
    if isinstance(batch, jax.Array):
        if not may_be_a_view(batch):
            return batch
        with jax.transfer_guard("allow"):
            return jax.device_put(np.array(batch), batch.sharding if batch.committed else None)
    if hasattr(batch, "clone") and hasattr(batch, "shape"):
        return batch.clone()  # A deep copy of a PyTorch view would hold all of the tensor behind it.
    return copy_other(batch)


def may_be_a_view(array: jax.Array) -> bool:
    """On a CPU, `device_put` of an aligned NumPy array copies nothing. An array that is still computed is no view."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array.dtype, np.dtype):
        return False
    return _is_on_this_cpu(array.sharding) and _arrays.is_ready(array)


@functools.lru_cache(64)
def _is_on_this_cpu(sharding: jax.sharding.Sharding) -> bool:
    devices: set[Any] = sharding.device_set
    return sharding.is_fully_addressable and all(device.platform == "cpu" for device in devices)


def from_spec(spec: PyTree) -> PyTree:
    """Replaces shapes, `(shape, dtype)` pairs and `ShapeDtypeStruct`s with zeros, and keeps real leaves."""

    def is_spec(node: PyTree) -> bool:
        return _is_shape(node) or _is_shape_and_dtype(node)

    def fill(node: PyTree) -> Leaf:
        if isinstance(node, jax.ShapeDtypeStruct):
            zeros = jnp.zeros if _tree.is_key(node) else np.zeros
            return zeros(node.shape, node.dtype)
        if _is_shape(node):
            return np.zeros(node, np.float32)
        if _is_shape_and_dtype(node):
            return np.zeros(*node)
        # A config's own kinds of list and dict are leaves.
        plain = _checks.plain(node)
        if plain is not node and all(map(is_spec, jax.tree.leaves(plain, is_spec))):
            return from_spec(plain)
        return node

    return jax.tree.map(fill, spec, is_leaf=is_spec)


def _is_shape(node: PyTree) -> bool:
    return type(node) in (tuple, list) and all(type(size) is int for size in node)


def _is_shape_and_dtype(node: PyTree) -> bool:
    if type(node) not in (tuple, list) or len(node) != 2:
        return False
    shape, dtype = node
    return _is_shape(shape) and isinstance(dtype, type | np.dtype | str)


def is_global(batch: PyTree) -> bool:
    """Whether the user has already made a global batch, whose arrays span several processes."""
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(batch))
