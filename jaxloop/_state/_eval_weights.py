"""The optimizers whose weights for evaluation are not those that they train: schedule-free ones, and lookahead."""

from collections.abc import Collection, Mapping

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


def stored_paths(paths: Collection[str]) -> list[str]:
    """Returns those of a state's paths that `of` reads."""
    prefixes = []
    for path in paths:
        parent, _, name = path.rpartition("/")
        if name == "weight_sum" and f"{parent}/b1" in paths:
            prefixes += [f"{parent}/z/", f"{parent}/b1/"]
        elif path.endswith("opt_state/0/steps_since_sync"):
            prefixes.append(f"{parent[:-1]}1/slow/")
    return [path for path in paths if f"{path}/".startswith(tuple(prefixes))] if prefixes else []
