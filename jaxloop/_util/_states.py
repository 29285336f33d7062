"""Reading the few things that the loops need from a state of any type."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._util import _arrays, _batches, _tree


def field(state: Any, name: str, default: Any = None) -> Any:
    """Returns `state.name` or `state["name"]`."""
    return state.get(name, default) if isinstance(state, Mapping) else getattr(state, name, default)


def step_of(state: Any) -> int | None:
    """Returns the state's step count, or None if it keeps none. Waits for the device."""
    if not counts_steps(state):
        return None
    step = field(state, "step")
    return int((_arrays.fetched([step])[0] if isinstance(step, jax.Array) else np.asarray(step)).item())


def counts_steps(state: Any) -> bool:
    step = field(state, "step")
    return isinstance(step, int) or (_tree.is_array(step) and step.size == 1)


def frozen(state: Any) -> Callable[[], Any]:
    """Returns a function that gives the state as it is now, even if a hook changes it in place."""
    leaves, structure = jax.tree.flatten(state)
    return functools.partial(jax.tree.unflatten, structure, [x.copy() if type(x) is np.ndarray else x for x in leaves])


def recognizer(state: Any) -> Callable[[Any], bool]:
    """Returns a test for having the very leaves of `state`. It keeps no array alive."""
    known = [weakref.ref(x) if isinstance(x, jax.Array | np.ndarray) else x for x in jax.tree.leaves(state)]

    def recognizes(other: Any) -> bool:
        leaves = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in known]
        return list(map(id, leaves)) == list(map(id, jax.tree.leaves(other)))

    return recognizes


def params_of(state: Any) -> Any:
    return field(state, "params", state)


def as_array(path: str, leaf: Any) -> jax.Array:
    """Returns a state's leaf as a JAX array of fixed type; a weak type would cost a second compilation."""
    if isinstance(leaf, jax.Array):
        return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
    if _tree.is_array(leaf) or isinstance(leaf, int | float | complex):
        return jax.device_put(_batches.narrowed(path, np.array(leaf), "state"))
    raise TypeError(
        f"{_tree.under('state', path)} is {_tree.describe(leaf)}, but a compiled step's state can hold only "
        "arrays and numbers. Keep it outside the state, or make it a static field."
    )


def nan_flags(leaves: list[jax.Array]) -> jax.Array:
    """Returns one flag for each array."""
    return jnp.array([jnp.isnan(leaf).any() for leaf in leaves], bool)


has_nans = _arrays.jit(nan_flags)


def inexact_params(state: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(params_of(state)) if _tree.is_inexact(leaf)]


def as_arrays(state: Any) -> Any:
    """Applies `as_array` to every leaf that needs it."""
    if all(isinstance(x, jax.Array) and not getattr(x, "weak_type", False) for x in jax.tree.leaves(state)):
        return state
    return _tree.map_named(as_array, state)
