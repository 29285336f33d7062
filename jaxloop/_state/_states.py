"""Reading the few things that the loops need from a state of any type."""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxloop._state import _batches
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf, PyTree

_is_weak = operator.attrgetter("aval.weak_type")
_is_committed = operator.attrgetter("committed")


def field(state: PyTree, name: str, default: PyTree = None) -> PyTree:
    """Returns `state.name` or `state["name"]`, or else `default`."""
    if isinstance(state, Mapping):
        return state.get(name, default)
    return getattr(state, name, default)


def step_of(state: PyTree) -> int | None:
    """Returns the state's step count, or None if it keeps none. Waits for the device."""
    if not counts_steps(state):
        return None
    step = field(state, "step")
    if isinstance(step, jax.Array):
        if step.is_deleted():
            raise RuntimeError(
                "This state has been deleted: a loop overwrote it, because of `donate=True` or `keeps_state = False`, "
                "or because it came from the function that `OuterLoop` was given. Use the state that the loop returned."
            )
        [step] = _arrays.fetched([step])
    return int(np.asarray(step).item())


def counts_steps(state: PyTree) -> bool:
    """Whether the state has a `step` that is a single number."""
    step = field(state, "step")
    return isinstance(step, int) or (_tree.is_array(step) and step.size == 1)


def frozen(state: PyTree) -> Callable[[], PyTree]:
    """Returns a function that gives the state as it is now, even if a hook changes it in place."""
    leaves, structure = jax.tree.flatten(state)
    leaves = [leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in leaves]
    return functools.partial(jax.tree.unflatten, structure, leaves)


def recognizer(state: PyTree) -> Callable[[PyTree], bool]:
    """Returns a test of whether a state has the very same leaf objects as `state`. It keeps no array alive."""
    held = [weakref.ref(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in jax.tree.leaves(state)]

    def recognizes(other: PyTree) -> bool:
        leaves = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in held]
        other_leaves = jax.tree.leaves(other)
        return len(leaves) == len(other_leaves) and all(map(operator.is_, leaves, other_leaves))

    return recognizes


def params_of(state: PyTree) -> PyTree:
    """Returns the state's `params`. A state without that field counts as all parameters."""
    return field(state, "params", state)


def as_array(path: str, leaf: Leaf) -> jax.Array:
    """Returns a state's leaf as a JAX array of fixed type; a weak type would cost a second compilation."""
    if isinstance(leaf, jax.Array):
        return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
    if _tree.is_array(leaf) or isinstance(leaf, int | float | complex):
        return jax.device_put(_batches.narrowed(path, np.array(leaf), "state"))
    raise TypeError(
        f"{_tree.under('state', path)} is {_tree.describe(leaf)}, but a compiled step's state can hold only "
        "arrays and numbers. Keep it outside the state, or make it a static field."
    )


def is_settled(leaves: list[Leaf], others: list[Leaf]) -> bool:
    """Whether a state's leaves are as a compiled step returns them, so that none has to be converted or moved.

    They are concrete arrays of fixed types. All are committed to their devices, or else none is, nor any of `others`.
    """
    if not all(map(_is_concrete, set(map(type, leaves)))):
        return False
    if any(map(_is_weak, leaves)):
        return False
    num_committed = sum(map(_is_committed, leaves))
    if num_committed:
        return num_committed == len(leaves)
    return not any(leaf.committed for leaf in others if _is_concrete(leaf.__class__))


@functools.lru_cache(64)
def _is_concrete(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def as_arrays(state: PyTree) -> PyTree:
    """Applies `as_array` to every leaf. Returns `state` itself if none needs it."""
    leaves = jax.tree.leaves(state)
    if all(isinstance(leaf, jax.Array) and not getattr(leaf, "weak_type", False) for leaf in leaves):
        return state
    return _tree.map_named(as_array, state)
