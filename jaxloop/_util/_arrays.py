"""Cheap ways to read arrays, and to compile the library's own helpers."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxloop._util import _settings, _tree
from jaxloop._util._tree import Leaf, PyTree

KEY_BYTES = 8
"""The size of a random key of JAX's default kind."""

MOST_CALLS_IN_FLIGHT = 16
"""With jax 0.10, some 40 calls with collectives in flight deadlock on a CPU."""


def fetched(arrays: list[jax.Array]) -> list[np.ndarray]:
    """`jax.device_get` for a list of fully addressable arrays, at a fraction of the cost."""
    with _settings.allowing(jax.transfer_guard_device_to_host):
        if len(arrays) > 1 and jax.default_backend() != "cpu":
            for array in arrays:
                array.copy_to_host_async()
        return list(map(np.asarray, arrays))


def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for the library's own helpers, which work where their arrays are, whatever mesh the user has set."""
    compiled = jax.jit(fn)

    @functools.wraps(fn)
    def call(*arguments: PyTree) -> PyTree:
        if jax.sharding.get_abstract_mesh().empty:
            return compiled(*arguments)
        with jax.set_mesh(None):
            return compiled(*arguments)

    return call


def widen(leaf: ArrayLike) -> np.ndarray:
    """Returns a NumPy array of the widest type of its kind: int64, float64 or complex128."""
    array = np.asarray(leaf)
    if array.dtype.kind in "biu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "c":
        return array.astype(np.complex128, copy=False)
    return array.astype(np.float64, copy=False)


def bytes_of(tree: PyTree) -> int:
    """Returns the total size of a tree of arrays or `ShapeDtypeStruct`s."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        itemsize = KEY_BYTES if _tree.is_key(leaf) else leaf.dtype.itemsize
        total += math.prod(leaf.shape) * itemsize
    return total


def bytes_per_device(leaf: Leaf) -> int:
    """Returns the size of one shard of an array or a `ShapeDtypeStruct`."""
    if leaf.sharding is None:
        return bytes_of(leaf)
    return bytes_of(jax.ShapeDtypeStruct(leaf.sharding.shard_shape(leaf.shape), leaf.dtype))


def is_ready(array: jax.Array) -> bool:
    """Whether the device has finished computing the array. This does not wait."""
    return array.is_ready()  # type: ignore[attr-defined]


def committed_alike(leaves: list[jax.Array], others: Sequence[object] = ()) -> list[jax.Array]:
    """If some of the leaves or of the `others` are committed to a single device, commits all leaves to it.

    A call's results are committed if any input is, so a state that is not wholly so would be compiled for twice.
    """
    if all(leaf.committed for leaf in leaves):
        return leaves
    committed = [leaf for leaf in (*leaves, *others) if isinstance(leaf, jax.Array) and leaf.committed]
    devices = {device for leaf in committed for device in leaf.devices()}
    return jax.device_put(leaves, devices.pop()) if len(devices) == 1 else leaves


def indices_by_devices(leaves: Sequence[Leaf]) -> list[list[int]]:
    """Groups the JAX arrays among the leaves. One compiled call takes only those on the same devices, in one order."""
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            groups[_device_order(leaf.sharding)].append(index)
    return list(groups.values())


@functools.lru_cache(256)
def _device_order(sharding: jax.sharding.Sharding) -> Hashable:
    if isinstance(sharding, jax.NamedSharding):
        return tuple(sharding.mesh.devices.flat)  # type: ignore[union-attr]
    return frozenset(sharding.device_set)


def is_in_host_memory(leaf: Leaf) -> bool:
    """Whether an array, or its shape, has a sharding that keeps it in the memory of its devices' host."""
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host"


def in_device_memory(tree: PyTree) -> PyTree:
    """Fetches the arrays that are in the host's memory, also under a trace. JAX computes on none of those."""

    def fetched(leaf: Leaf) -> Leaf:
        if isinstance(leaf, jax.core.Tracer):
            is_on_host = getattr(jax.typeof(leaf), "memory_space", None) is jax.memory.Space.Host
            return jax.device_put(leaf, jax.memory.Space.Device) if is_on_host else leaf
        return _fetch(leaf) if is_in_host_memory(leaf) else leaf

    return jax.tree.map(fetched, tree)


@jit
def _fetch(array: jax.Array) -> jax.Array:
    """Outside a compiled call, jax 0.12 cannot move what such a call has left in the host's memory."""
    return jax.device_put(array, jax.memory.Space.Device)
