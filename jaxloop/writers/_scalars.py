"""Checks and conversions of the scalars that writers are given."""

from collections.abc import Mapping

import numpy as np
from jax.typing import ArrayLike

from jaxloop.writers._base import Scalars

_INTEGER_KINDS = "biu"
_FLOAT_KINDS = "fV"  # NumPy gives bfloat16 the kind "V".


def check_names(values: Mapping[str, object]) -> None:
    if "step" in values:
        raise ValueError('A metric cannot be named "step", which holds the step in the log. Rename it.')


def to_numbers(scalars: Scalars) -> dict[str, int | float]:
    """Converts scalars of any kind to Python numbers."""
    return {str(name): _to_number(name, value) for name, value in scalars.items()}


def _to_number(name: str, value: ArrayLike) -> int | float:
    if type(value) is int or type(value) is float:
        return value
    array = np.asarray(value)
    if array.size == 1 and array.dtype.kind in _INTEGER_KINDS:
        return int(array.item())
    if array.size == 1 and array.dtype.kind in _FLOAT_KINDS:
        return float(array.item())
    raise TypeError(f"The scalar {name!r} must be one real number; got {array.dtype}{list(array.shape)}.")
