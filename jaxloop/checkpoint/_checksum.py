"""A checksum for each array, computed where the array lives.

Each 32-bit word is mixed, multiplied by an odd number that follows from its index, and added up modulo 2^32.
Integer sums do not depend on their order, so sharding has no effect. A change to any one word always shows.
"""

import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf

_SPREAD = 0x9E3779B2  # Even, so that `index * _SPREAD + 1` is odd.
_ARRAYS_PER_CALL = 32
_NARROW_BITS = {"int2": 2, "float4_e2m1fn": 4}

NAN = 1
PLUS_INFINITY = 2

_Pair = tuple[jax.Array, jax.Array]


def start(arrays: list[Leaf]) -> Callable[[], list[tuple[int, int]]]:
    """Starts the work. The returned function waits, and gives each array's checksum, and the bad values in it.

    Those are the flags `NAN` and `PLUS_INFINITY`.
    """
    pending: list[tuple[list[int], jax.Array]] = []
    for indices in _arrays.indices_by_devices(arrays):
        # Compiling takes longer than in proportion to the arrays. Sorted, many groups share an executable.
        indices.sort(key=lambda index: (str(arrays[index].dtype), arrays[index].shape))
        for start in range(0, len(indices), _ARRAYS_PER_CALL):
            group = indices[start : start + _ARRAYS_PER_CALL]
            if len(pending) >= _arrays.MOST_CALLS_IN_FLIGHT:
                pending[-_arrays.MOST_CALLS_IN_FLIGHT][1].block_until_ready()
            pending.append((group, _on_device(_arrays.in_device_memory([arrays[index] for index in group]))))

    def finish() -> list[tuple[int, int]]:
        from_devices: dict[int, np.ndarray] = {}
        for indices, rows in pending:
            from_devices.update(zip(indices, distributed.to_host(rows), strict=True))
        results = []
        for index, array in enumerate(arrays):
            checksum, faults = from_devices[index] if index in from_devices else _on_host(np.asarray(array))
            results.append((int(checksum), int(faults)))
        return results

    return finish


@_arrays.jit
def _on_device(arrays: list[jax.Array]) -> jax.Array:
    """Returns a row of `[checksum, faults]` for each array."""
    return jnp.stack([_device_row(array) for array in arrays])


def _device_row(array: jax.Array) -> jax.Array:
    array = _tree.bits(array)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    faults = _faults(jnp, array)
    if array.dtype == bool or "int4" in array.dtype.name:
        array = array.astype(jnp.int8)
    elif bits := _NARROW_BITS.get(array.dtype.name):
        array = jax.lax.bitcast_convert_type(array, f"uint{bits}").astype(jnp.uint8)
    words = jax.lax.bitcast_convert_type(array, _word_dtype(array.dtype)).astype(jnp.uint32)
    # A 64-bit element has become two words, on a new last axis.
    faults = faults.reshape(array.shape + (1,) * (words.ndim - array.ndim))
    faults = jnp.broadcast_to(faults, words.shape).astype(jnp.uint32)
    # One reduction for both, so that the array is read once.
    zero = np.uint32(0)
    all_axes = tuple(range(words.ndim))
    return jnp.stack(jax.lax.reduce((_terms(jnp, words), faults), (zero, zero), _add_and_or, all_axes))


def _add_and_or(left: _Pair, right: _Pair) -> _Pair:
    return left[0] + right[0], left[1] | right[1]


def _on_host(array: np.ndarray) -> tuple[int, int]:
    faults = np.bitwise_or.reduce(_faults(np, array), axis=None)
    if "int4" in array.dtype.name:
        array = array.astype(np.int8)
    elif bits := _NARROW_BITS.get(array.dtype.name):
        array = array.view(np.uint8) & np.uint8(2**bits - 1)
    words = np.ascontiguousarray(array).reshape(-1).view(_word_dtype(array.dtype)).astype(np.uint32)
    return _terms(np, words).sum(dtype=np.uint32), faults


def _faults(xp: ModuleType, array: Leaf) -> Leaf:
    if not _tree.is_inexact(array):
        return xp.zeros(array.shape, np.uint8)
    is_infinite = xp.isinf(array) & (array.real > 0)
    return (array != array) * np.uint8(NAN) | is_infinite * np.uint8(PLUS_INFINITY)


def _word_dtype(dtype: np.dtype) -> str:
    return f"uint{8 * min(dtype.itemsize, 4)}"


def _terms(xp: ModuleType, words: Leaf) -> Leaf:
    """Returns the term of each word in the sum. `xp` is `numpy` or `jax.numpy`."""
    # The flat index is built axis by axis, since flattening a sharded array would move it between devices.
    factors: Leaf = np.uint32(1)
    for axis, size in enumerate(words.shape):
        later_sizes = words.shape[axis + 1 :]
        stride = np.uint32(math.prod(later_sizes) * _SPREAD % 2**32)
        offsets = xp.arange(size, dtype=np.uint32) * stride
        factors = factors + offsets.reshape(-1, *[1] * len(later_sizes))
    mixed = words ^ (words >> 16)
    return mixed * factors
