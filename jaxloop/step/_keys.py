"""A step's randomness: a function of the base key and of counters, with no state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop import distributed
from jaxloop._util import _tree

# Folded in to set streams apart, and too high to meet an index that `jax.random.split` would use.
_EVAL, _MAIN, _DROPOUT = 2**32 - 1, 2**32 - 2, 2**32 - 3


def checked(base_prng: Any) -> Any:
    keys = list(base_prng.values()) if isinstance(base_prng, Mapping) else [base_prng]
    if not keys or not all(map(_is_one_key, keys)):
        raise TypeError(
            f"`base_prng` must be one key, such as `jax.random.key(0)`, or a dict of keys; got {base_prng!r:.80}."
        )
    return jax.tree.map(distributed.uncommitted, dict(base_prng) if isinstance(base_prng, Mapping) else base_prng)


def _is_one_key(key: Any) -> bool:
    if _tree.is_key(key):
        return bool(key.ndim == 0)
    return _tree.is_array(key) and key.dtype == jnp.uint32 and key.shape in ((2,), (4,))


def fold(keys: Any, number: Any) -> Any:
    return jax.tree.map(lambda key: jax.random.fold_in(key, number), keys)


def for_evaluation(keys: Any, index: Any) -> Any:
    return fold(fold(keys, _EVAL), index)


def streams(keys: Any) -> dict[str, Any]:
    """Returns `key` and `rngs` for a `Context`."""
    keys = jax.tree.map(lambda key: key if _tree.is_key(key) else jax.random.wrap_key_data(key), keys)
    if isinstance(keys, dict):
        return {"key": fold(keys[min(keys)], _MAIN), "rngs": keys}
    return {"key": keys, "rngs": {"params": keys, "dropout": fold(keys, _DROPOUT)}}
