"""What counts as a batch: its leaves as arrays, and its number of examples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from jaxloop._util import _tree


def as_arrays(batch: Any) -> Any:
    """Returns the batch with JAX's dtypes. Host leaves are copied, so a loader may reuse its buffers."""
    for path, leaf in _tree.named_leaves(batch, is_leaf=lambda node: node is None):
        if not isinstance(leaf, jax.Array) and not _is_numeric(np.asarray(leaf).dtype):
            found = _tree.describe(leaf)
            raise TypeError(
                f"{_tree.under('batch', path)} is {found}, but a batch can hold only numbers and arrays "
                "of numbers. Drop or encode it in the dataset, or in `Step.preprocess_batch`."
            )
    return _tree.map_named(
        lambda path, leaf: leaf if isinstance(leaf, jax.Array) else narrowed(path, np.array(leaf)), batch
    )


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def narrowed(path: str, array: np.ndarray, root: str = "batch") -> np.ndarray:
    """Casts to the dtype that JAX would use, refusing integers that would wrap around."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if array.dtype.kind in "iu" and (wrapped := narrow != array).any():
        raise OverflowError(
            f"{_tree.under(root, path)} holds {array[wrapped].flat[0]}, which does not fit JAX's {dtype}. "
            "Use smaller numbers, or turn on `jax_enable_x64`."
        )
    return narrow


class Counter:
    """Counts a batch's examples: the leading size that its arrays share. Scalars have no say."""

    def __init__(self, quiet: bool = False) -> None:
        self._warned = quiet

    def __call__(self, batch: Any) -> int:
        sizes = {leaf.shape[0] for leaf in jax.tree.leaves(batch) if len(getattr(leaf, "shape", ()))}
        if sizes == {0}:
            raise ValueError("A batch has no rows. Filter empty batches out of the dataset.")
        if len(sizes) == 1:
            return int(sizes.pop())
        if not self._warned:
            named = _tree.named_leaves(batch, lambda node: not sizes and isinstance(node, list))
            self._warned = bool(sizes) or any(isinstance(node, list) for _, node in named)
            if self._warned:
                logging.warning(
                    "The batch has no arrays that share a leading size (%s), so each batch counts as one example. "
                    "To weigh batches exactly, use such arrays, or override `Step.count_examples(batch)`.",
                    _tree.some(f"{_tree.under('batch', path)} is {_tree.describe(leaf)}" for path, leaf in named),
                )
        return 1


def is_empty(batch: Any) -> bool:
    return {leaf.shape[0] for leaf in jax.tree.leaves(batch) if len(getattr(leaf, "shape", ()))} == {0}


def copied(tree: Any) -> Any:
    """Copies the NumPy leaves, which their owner may go on to overwrite."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def from_spec(spec: Any) -> Any:
    """Replaces shapes, `(shape, dtype)` pairs and `ShapeDtypeStruct`s with zeros, and keeps real leaves."""

    def fill(node: Any) -> Any:
        if isinstance(node, jax.ShapeDtypeStruct):
            return (jnp if _tree.is_key(node) else np).zeros(node.shape, node.dtype)
        if _is_shape(node):
            return np.zeros(node, np.float32)
        return np.zeros(*node) if _is_pair(node) else node

    return jax.tree.map(fill, spec, is_leaf=lambda node: _is_shape(node) or _is_pair(node))


def _is_shape(node: Any) -> bool:
    return type(node) in (tuple, list) and all(type(size) is int for size in node)


def _is_pair(node: Any) -> bool:
    is_two = type(node) in (tuple, list) and len(node) == 2
    return is_two and _is_shape(node[0]) and isinstance(node[1], type | np.dtype | str)


def is_global(batch: Any) -> bool:
    """Whether the user has put the batch together already."""
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(batch))
