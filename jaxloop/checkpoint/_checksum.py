"""A checksum for each array, computed where the array lives.

Each 32-bit word is mixed, multiplied by an odd number that follows from its index, and added up modulo 2^32.
Integer sums do not depend on their order, so sharding has no effect. A change to any one word always shows.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import distributed
from jaxloop._util import _arrays, _tree

_SPREAD = 0x9E3779B2  # Even, so that `index * _SPREAD + 1` is odd.


def start(arrays: list[Any]) -> Callable[[], list[tuple[int, bool]]]:
    """Starts the work. The returned function waits, and gives each array's checksum and whether it has a NaN."""
    groups = collections.defaultdict(list)
    for i, array in enumerate(arrays):
        if isinstance(array, jax.Array):
            groups[frozenset(array.devices())].append(i)
    started = [(group, _on_device([arrays[i] for i in group])) for group in groups.values()]

    def finish() -> list[tuple[int, bool]]:
        rows = {i: row for group, result in started for i, row in zip(group, distributed.to_host(result), strict=True)}
        found = [rows[i] if i in rows else _on_host(np.asarray(array)) for i, array in enumerate(arrays)]
        return [(int(checksum), bool(has_nan)) for checksum, has_nan in found]

    return finish


@_arrays.jit
def _on_device(arrays: list[jax.Array]) -> jax.Array:
    rows = []
    for array in arrays:
        array = jax.random.key_data(array) if _tree.is_key(array) else array
        array = jnp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array
        narrow = array.astype(jnp.int8) if array.dtype == bool or "int4" in array.dtype.name else array
        words = jax.lax.bitcast_convert_type(narrow, f"uint{8 * min(narrow.dtype.itemsize, 4)}").astype(jnp.uint32)
        nans = jnp.broadcast_to((array != array).reshape(array.shape + (1,) * (words.ndim - array.ndim)), words.shape)
        # One reduction for both, so that the array is read once.
        zero = np.uint32(0)
        both = (_terms(jnp, words), nans.astype(jnp.uint32))
        rows.append(jnp.stack(jax.lax.reduce(both, (zero, zero), _add_and_or, tuple(range(words.ndim)))))
    return jnp.stack(rows)


def _add_and_or(left: Any, right: Any) -> tuple[Any, Any]:
    return left[0] + right[0], left[1] | right[1]


def _on_host(array: np.ndarray) -> tuple[Any, Any]:
    narrow = array.astype(np.int8) if "int4" in array.dtype.name else array
    words = np.ascontiguousarray(narrow).reshape(-1).view(f"uint{8 * min(narrow.dtype.itemsize, 4)}")
    return _terms(np, words.astype(np.uint32)).sum(dtype=np.uint32), (array != array).any()


def _terms(xp: Any, words: Any) -> Any:
    factors: Any = np.uint32(1)
    for axis, size in enumerate(words.shape):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) * _SPREAD % 2**32)
        factors = factors + (xp.arange(size, dtype=np.uint32) * stride).reshape(-1, *[1] * (words.ndim - axis - 1))
    return (words ^ (words >> 16)) * factors
