"""Compares a stored leaf with its target, the leaf of the user's state that it is restored into."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _tree
from jaxloop._util._tree import Leaf
from jaxloop.checkpoint._format import WIDER_DTYPES, StoredLeaf


def fits(stored: StoredLeaf, target: Leaf) -> bool:
    """Whether the two have the same shape and dtype. Half precision also fits float32, which holds it exactly."""
    if isinstance(target, str) or stored.kind == "text":
        return isinstance(target, str) and stored.kind == "text"
    if _tree.is_key(target) or stored.is_key:
        return _tree.is_key(target) and _fits_key(stored, target)
    target_is_python = not hasattr(target, "dtype")
    if target_is_python:
        target = np.asarray(target)
    if stored.shape != list(target.shape):
        return False
    dtype = jnp.dtype(stored.dtype)
    if target_is_python or stored.kind == "python":  # A Python number has a kind, but no width.
        return _number_kind(dtype) == _number_kind(target.dtype)
    return dtype in (target.dtype, jax.dtypes.canonicalize_dtype(target.dtype)) or _is_widened(stored, target)


def _is_widened(stored: StoredLeaf, target: Leaf) -> bool:
    """Earlier versions kept trained weights and their moments in the model's dtype under `MixedPrecision` too."""
    return stored.dtype in ("bfloat16", "float16") and getattr(target, "dtype", None) == np.float32


def _fits_key(stored: StoredLeaf, target: Leaf) -> bool:
    if stored.checksum is None and stored.dtype == "uint32":  # Plain Orbax records a key as its bits.
        return stored.shape[:-1] == list(target.shape)
    return stored.dtype == str(target.dtype) and stored.shape == list(target.shape)


def _number_kind(dtype: np.dtype) -> str:
    """NumPy's `kind`, but bfloat16 and the like ("V") count as floats, and unsigned integers as integers."""
    return {"V": "f", "u": "i"}.get(dtype.kind, dtype.kind)


def is_as_described(stored: StoredLeaf, array: Leaf) -> bool:
    """Whether an array that was read has the shape and dtype that the manifest gives. A key may come as its bits."""
    dtype = WIDER_DTYPES.get(stored.dtype, stored.dtype)
    return stored.is_key or (list(array.shape) == stored.shape and str(array.dtype) == dtype)


def read_sharding(stored: StoredLeaf, target: Leaf) -> jax.sharding.Sharding | None:
    """Returns where Orbax should put the leaf; None for one that passes through the host."""
    sharding = getattr(target, "sharding", None)
    if stored.kind == "jax" and sharding is not None and sharding.num_devices > 1:
        return sharding
    return None


def place(stored: StoredLeaf, array: Leaf, target: Leaf) -> Leaf:
    """Gives a value that was read the type and the devices of its target.

    Args:
        stored: The manifest's description of it.
        array: What Orbax read; None if the manifest alone holds the leaf.
        target: The leaf that it replaces; None leaves it as it was read.
    """
    if stored.kind == "text":
        return stored.text if array is None else array
    if array is not None and stored.dtype in WIDER_DTYPES:
        array = array.astype(jnp.dtype(stored.dtype))
    if array is not None and _is_widened(stored, target):
        array = array.astype(np.float32)
    if target is None or isinstance(array, jax.Array):
        return array
    if array is None:  # An empty array.
        if _tree.is_key(target):
            return jnp.zeros(target.shape, target.dtype)
        array = np.zeros(stored.shape, stored.dtype)
    if hasattr(target, "dtype"):
        return _tree.placed_like(array, target)
    # The target is a Python number, such as a step count of 0, so the leaf gets the type that it was saved with.
    if stored.kind == "python":
        return array.item()
    if stored.kind == "jax":
        return jax.device_put(array)
    return array
