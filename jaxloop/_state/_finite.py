"""Which arrays of a state must stay finite, and the test of that."""

import enum
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxloop._state import _states
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf, PyTree


class Role(enum.Enum):
    """What an array is to its model. A bad parameter or statistic spoils the state; the others may be meant so."""

    PARAMETER = enum.auto()
    STATISTIC = enum.auto()
    MODEL_STATE = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class Watched(NamedTuple):
    path: str
    leaf: Leaf
    role: Role


def watched(state: PyTree, params_of: Callable[[PyTree], PyTree] = _states.params_of) -> list[Watched]:
    """Returns the floating-point arrays of the models and optimizers in a state, the parameters first."""
    params = params_of(state)
    holders = [("", state, params)]
    if params is state:
        nested = [(path, node) for path, node in _tree.named_leaves(state, _has_params) if _has_params(node)]
        if not nested:
            return list(_arrays_in("", state, Role.PARAMETER))
        holders = [(f"{path}/", node, _states.params_of(node)) for path, node in nested]
    found: list[Watched] = []
    for prefix, _, params in holders:
        found += _arrays_in(prefix and f"{prefix}params", params, Role.PARAMETER)
    for prefix, holder, _ in holders:
        for each in _arrays_in(f"{prefix}batch_stats", _states.field(holder, "batch_stats"), Role.STATISTIC):
            # A running minimum starts at infinity.
            found.append(each if each.path.endswith(("mean", "var")) else each._replace(role=Role.MODEL_STATE))
        for path, node in _tree.named_leaves(_states.field(holder, "model_state"), _is_equinox_state):
            role = Role.STATISTIC if _is_equinox_state(node) else Role.MODEL_STATE
            found += _arrays_in(_tree.under(f"{prefix}model_state", path), node, role)
        found += _arrays_in(f"{prefix}opt_state", _states.field(holder, "opt_state"), Role.OPTIMIZER_STATE)
    return found


def has_overflowed(array: jax.Array) -> jax.Array:
    """Returns which entries are NaN or plus infinity. Masks and running maxima hold minus infinity on purpose."""
    return ~jnp.isfinite(array) & ~(array.real < 0)


def bad_flags(arrays: list[Watched]) -> jax.Array:
    """Returns a flag for each: whether a parameter holds a NaN, or another array has overflowed."""
    return _compiled_flags(*_by_test(arrays))


def traced_bad_flags(arrays: list[Watched]) -> jax.Array:
    """`bad_flags` as part of a traced program."""
    return _flags(*_by_test(arrays))


def _by_test(arrays: list[Watched]) -> tuple[list[Leaf], list[Leaf]]:
    params = [array.leaf for array in arrays if array.role is Role.PARAMETER]
    return params, [array.leaf for array in arrays[len(params) :]]


def _flags(params: list[jax.Array], others: list[jax.Array]) -> jax.Array:
    params, others = _arrays.in_device_memory((params, others))
    flags = [jnp.isnan(leaf).any() for leaf in params] + [has_overflowed(leaf).any() for leaf in others]
    return jnp.array(flags, bool)


_compiled_flags = _arrays.jit(_flags)


def _arrays_in(root: str, tree: PyTree, role: Role) -> Iterator[Watched]:
    for path, leaf in _tree.named_leaves(tree):
        if _tree.is_inexact(leaf):
            yield Watched(_tree.under(root, path) if root else path or "params", leaf, role)


def _has_params(node: PyTree) -> bool:
    return _states.field(node, "params") is not None


def _is_equinox_state(node: PyTree) -> bool:
    eqx = sys.modules.get("equinox")
    return eqx is not None and isinstance(node, eqx.nn.State)
