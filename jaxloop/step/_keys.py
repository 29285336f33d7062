"""A step's randomness: a function of the base key and of counters, with no state."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxloop import distributed
from jaxloop._util import _tree

# One key, or a dict of keys by name.
Keys: TypeAlias = Any

# Folded in to set streams apart, and too high to meet an index that `jax.random.split` would use.
_EVAL_STREAM = 2**32 - 1
_MAIN_STREAM = 2**32 - 2
_DROPOUT_STREAM = 2**32 - 3


def checked(base_prng: Keys) -> Keys:
    """Returns the user's keys, free to go to any device."""
    if isinstance(base_prng, Mapping):
        keys = dict(base_prng)
        is_valid = bool(keys) and all(map(_is_one_key, keys.values()))
    else:
        keys = base_prng
        is_valid = _is_one_key(keys)
    if not is_valid:
        raise TypeError(
            f"`base_prng` must be one key, such as `jax.random.key(0)`, or a dict of keys; got {base_prng!r:.80}."
        )
    return jax.tree.map(distributed.uncommitted, keys)


def in_words(keys: Keys) -> list[str]:
    bits = jax.device_get(jax.tree.map(_tree.bits, keys))
    return [f"{path} {array.tolist()}".strip() for path, array in _tree.named_leaves(bits)]


def fold_in(keys: Keys, number: int | jax.Array) -> Keys:
    return jax.tree.map(lambda key: jax.random.fold_in(key, number), keys)


def of_member(keys: Keys, member: jax.Array | None) -> Keys:
    """Returns the base keys of one member of a population, or `keys` outside one."""
    return keys if member is None else fold_in(keys, member)


def for_evaluation(keys: Keys, batch_index: int | jax.Array) -> Keys:
    return fold_in(fold_in(keys, _EVAL_STREAM), batch_index)


def for_context(keys: Keys) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns `key` and `rngs` for a `Context`."""
    keys = jax.tree.map(_as_typed_key, keys)
    if isinstance(keys, dict):
        return fold_in(keys[min(keys)], _MAIN_STREAM), keys
    return keys, {"params": keys, "dropout": fold_in(keys, _DROPOUT_STREAM)}


def _is_one_key(key: Any) -> bool:
    if _tree.is_key(key):
        return bool(key.ndim == 0)
    return _tree.is_array(key) and key.dtype == jnp.uint32 and key.shape in ((2,), (4,))


def _as_typed_key(key: jax.Array) -> jax.Array:
    return key if _tree.is_key(key) else jax.random.wrap_key_data(key)
