"""Cheap ways to read arrays, and to compile the library's own helpers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxloop._util import _tree


def fetched(arrays: list[jax.Array]) -> list[np.ndarray]:
    """`jax.device_get` for a list of arrays that this process holds whole, at a fraction of the cost."""
    with jax.transfer_guard_device_to_host("allow"):
        for array in arrays[1:]:
            array.copy_to_host_async()
        return [np.asarray(array) for array in arrays]


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for the library's own helpers, which work where their arrays are, whatever mesh the user has set."""
    compiled = jax.jit(fn)

    @functools.wraps(fn)
    def call(*arguments: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            return compiled(*arguments)
        with jax.set_mesh(None):
            return compiled(*arguments)

    return call


def widen(leaf: Any) -> np.ndarray:
    leaf = np.asarray(leaf)
    if leaf.dtype.kind in "biu":
        return leaf.astype(np.int64, copy=False)
    return leaf.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64, copy=False)


def bytes_of(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.shape) * (8 if _tree.is_key(leaf) else leaf.dtype.itemsize) for leaf in leaves)
