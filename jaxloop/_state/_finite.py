"""Which arrays of a state must stay finite, and the test of that."""

import enum
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._state import _states
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf, PyTree

# The fields of optax's states. A first moment that goes bad takes the weights with it at once, so it needs no search.
_FIRST_MOMENTS = frozenset(["mu", "trace"])
_SECOND_MOMENTS = frozenset(["nu", "sum_of_squares", "v", "v_row", "v_col", "e_g", "e_x"])

INFINITY = 1
NAN = 2

Test = Callable[[Leaf], Leaf]
"""Says which entries of an array are bad, with NumPy or with JAX."""


class Role(enum.Enum):
    """What an array is to its model. A bad one spoils the state, except for model state, whose use is unknown."""

    PARAMETER = enum.auto()
    STATISTIC = enum.auto()
    SECOND_MOMENT = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    MODEL_STATE = enum.auto()


class Watched(NamedTuple):
    path: str
    leaf: Leaf
    role: Role
    test: Test


def watched(state: PyTree, params_of: Callable[[PyTree], PyTree] = _states.params_of) -> list[Watched]:
    """Returns the floating-point arrays of the models and optimizers in a state, the parameters first."""
    params = params_of(state)
    holders = [("", state, params)]
    if params is state:
        nested = [(path, node) for path, node in _tree.named_leaves(state, _has_params) if _has_params(node)]
        if not nested:
            return _of_bare_state(state)
        holders = [(f"{path}/", node, _states.params_of(node)) for path, node in nested]
    found: list[Watched] = []
    for prefix, _, params in holders:
        found += _arrays_in(prefix and f"{prefix}params", params, Role.PARAMETER, _is_not_finite)
    for prefix, holder, _ in holders:
        for each in _arrays_in(f"{prefix}batch_stats", _states.field(holder, "batch_stats"), Role.STATISTIC):
            # A running minimum starts at infinity.
            found.append(each if each.path.endswith(("mean", "var")) else each._replace(role=Role.MODEL_STATE))
        for path, node in _tree.named_leaves(_states.field(holder, "model_state"), _is_equinox_state):
            role = Role.STATISTIC if _is_equinox_state(node) else Role.MODEL_STATE
            found += _arrays_in(_tree.under(f"{prefix}model_state", path), node, role)
        found += _of_optimizer(f"{prefix}opt_state", _states.field(holder, "opt_state"))
    return found


def excusing(paths: Collection[str], arrays: list[Watched]) -> list[Watched]:
    """Returns what is left to watch if the arrays at these paths are meant not to be finite. No weight may be NaN."""
    if not paths:
        return arrays
    left = []
    for each in arrays:
        if each.path not in paths:
            left.append(each)
        elif each.role is Role.PARAMETER:
            left.append(each._replace(test=is_nan))
    return left


def is_nan(array: Leaf) -> Leaf:
    return array != array


def has_overflowed(array: Leaf) -> Leaf:
    """Returns which entries are NaN or plus infinity. Masks and running maxima hold minus infinity on purpose."""
    return _is_not_finite(array) & ~(array.real < 0)


def _is_not_finite(array: Leaf) -> Leaf:
    return ~(jnp if isinstance(array, jax.Array) else np).isfinite(array)


def _is_no_mask(array: Leaf) -> Leaf:
    """For what may be weights, or else masked logits. Those leave some entry finite."""
    return has_overflowed(array) | _is_not_finite(array).all()


def search(arrays: list[Watched], to_host: Callable[[jax.Array], np.ndarray]) -> Callable[[], np.ndarray]:
    """Starts the search where each array lives. The returned function waits, and gives `NAN`, `INFINITY` or 0 for each.

    Args:
        to_host: Fetches an array, of which other processes may hold a part.
    """
    groups = _arrays.indices_by_devices([each.leaf for each in arrays])
    if on_host := [i for i, each in enumerate(arrays) if not isinstance(each.leaf, jax.Array)]:
        groups.append(on_host)
    pending = [_search(tuple([arrays[i].test for i in group]))([arrays[i].leaf for i in group]) for group in groups]
    count = len(arrays)

    def finish() -> np.ndarray:
        faults = np.zeros(count, np.uint8)
        for group, found in zip(groups, pending, strict=True):
            faults[group] = to_host(found)
        return faults

    return finish


def is_bad_on_host(array: Watched) -> bool:
    """The same test with NumPy, which has nothing to compile."""
    with np.errstate(invalid="ignore"), jax.transfer_guard("allow"):
        return bool(array.test(np.asarray(array.leaf)).any())


@functools.lru_cache(64)
def _search(tests: tuple[Test, ...]) -> Callable[[list[Leaf]], jax.Array]:
    def find_faults(leaves: list[jax.Array]) -> jax.Array:
        found = []
        for test, leaf in zip(tests, _arrays.in_device_memory(leaves), strict=True):
            found.append(jnp.where(is_nan(leaf), np.uint8(NAN), test(leaf).astype(np.uint8)).max(initial=0))
        return jnp.array(found, np.uint8)

    return _arrays.jit(find_faults)


def _arrays_in(root: str, tree: PyTree, role: Role, test: Test = has_overflowed) -> Iterator[Watched]:
    for path, leaf in _tree.named_leaves(tree):
        if _tree.is_inexact(leaf):
            yield Watched(_tree.under(root, path) if root else path or "params", leaf, role, test)


def _of_bare_state(state: PyTree) -> list[Watched]:
    """In a state without `params`, all counts as parameters that is not optax's."""
    params: list[Watched] = []
    others: list[Watched] = []
    for path, node in _tree.named_leaves(state, _is_optax_state):
        if _is_optax_state(node):
            others += _of_optimizer(path, node)
        else:
            params += _arrays_in(path, node, Role.PARAMETER, _is_no_mask)
    return params + others


def _of_optimizer(root: str, opt_state: PyTree) -> Iterator[Watched]:
    """Leaves out the scalars: a best value, or the error of a line search, may well be infinite."""
    keyed = jax.tree.leaves_with_path(opt_state)
    # The scalars of a population have an axis of members.
    scalar_ndim = min([np.ndim(leaf) for _, leaf in keyed], default=0)
    for (keys, leaf), (path, _) in zip(keyed, _tree.named_leaves(opt_state), strict=True):
        fields = {key.name for key in keys if isinstance(key, jax.tree_util.GetAttrKey)}
        if not _tree.is_inexact(leaf) or fields & _FIRST_MOMENTS:
            continue
        if fields & _SECOND_MOMENTS:
            yield Watched(_tree.under(root, path), leaf, Role.SECOND_MOMENT, has_overflowed)
        elif leaf.ndim > scalar_ndim:
            yield Watched(_tree.under(root, path), leaf, Role.OPTIMIZER_STATE, has_overflowed)


def _has_params(node: PyTree) -> bool:
    return _states.field(node, "params") is not None and not _is_optax_state(node)


def _is_optax_state(node: PyTree) -> bool:
    return type(node).__module__.startswith("optax.") and type(node).__name__.endswith("State")


def _is_equinox_state(node: PyTree) -> bool:
    eqx = sys.modules.get("equinox")
    return eqx is not None and isinstance(node, eqx.nn.State)
