"""The optimizers whose weights for evaluation are not those that they train: schedule-free ones, and lookahead."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxloop._state import _states
from jaxloop._util import _arrays, _tree
from jaxloop._util._tree import Leaf, PyTree

_KINDS = (optax.contrib.ScheduleFreeState, optax.LookaheadParams)


def nodes_in(opt_state: PyTree) -> list[PyTree]:
    """Returns the parts of an optimizer's state that hold other weights."""
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, _KINDS))
    return [node for node in nodes if isinstance(node, _KINDS)]


def of(params: PyTree, opt_state: PyTree, step: Leaf) -> PyTree:
    """Returns the weights to evaluate. Before the first step those are `params`, which may have been loaded."""
    if not nodes_in(opt_state):
        return params
    trained = dict(_tree.named_leaves(params))
    replaced: dict[str, Leaf] = {}
    for node in _arrays.in_device_memory(nodes_in(opt_state)):
        if isinstance(node, optax.LookaheadParams):
            replaced.update(_tree.named_leaves(node.slow))
            continue
        z = dict(_tree.named_leaves(node.z))
        replaced.update(
            optax.contrib.schedule_free_eval_params(node._replace(z=z), {path: trained[path] for path in z})
        )

    def chosen(path: str, leaf: Leaf) -> Leaf:
        return jnp.where(step == 0, leaf, replaced[path].astype(leaf.dtype)) if path in replaced else leaf

    return _tree.map_named(chosen, params)


def of_any_state(state: PyTree) -> PyTree:
    """Returns the model in a state of the user's own, going by the names of its fields."""
    params = of(_states.params_of(state), _states.field(state, "opt_state"), _states.field(state, "step", 1))
    if _states.field(state, "params") is None:
        return params
    return beside(params, {name: _states.field(state, name) for name in ("batch_stats", "model_state")})


def beside(params: PyTree, others: Mapping[str, PyTree]) -> PyTree:
    """Returns `params` alone; or a dict of it and the other collections, if any of those holds an array."""
    filled = {name: tree for name, tree in others.items() if jax.tree.leaves(tree)}
    return {"params": params, **filled} if filled else params


class Stored(NamedTuple):
    """What a checkpoint holds for one parameter's value in evaluation.

    Attributes:
        weight: The path of lookahead's slow weight, or of a schedule-free optimizer's `z`.
        b1: For the latter, the path of its `b1`.
    """

    weight: str
    b1: str | None


def stored_in(paths: Collection[str], prefix: str) -> dict[str, Stored]:
    """Returns what `of` would read, by the parameter's path. The state is at `prefix` among the checkpoint's paths."""
    holders: dict[str, str | None] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        if not path.startswith(f"{prefix}opt_state/"):
            continue
        if name == "weight_sum" and f"{parent}/b1" in paths:
            holders[f"{parent}/z"] = f"{parent}/b1"
        elif path.endswith("opt_state/0/steps_since_sync"):
            holders[f"{parent[:-1]}1/slow"] = None
    found = {}
    for holder, b1 in holders.items():
        for path in paths:
            if f"{path}/".startswith(f"{holder}/"):
                found[f"{prefix}params{path.removeprefix(holder)}"] = Stored(path, b1)
    return found


def from_stored(trained: Leaf, weight: Leaf, b1: Leaf | None) -> Leaf:
    """Returns one parameter for evaluation. In a sweep, `b1` has the members' axis."""
    if b1 is not None:
        b1 = b1.reshape(b1.shape + (1,) * (trained.ndim - b1.ndim))
        node = optax.contrib.ScheduleFreeState(b1, None, None, None, None, weight)
        weight = optax.contrib.schedule_free_eval_params(node, trained)
    return weight.astype(trained.dtype)
