"""The norms that `log_norms` reports."""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxloop._util import _tree
from jaxloop.types import Output, PyTree

GroupOf = Callable[[str], str | None]
"""From a parameter's path to the name of its group, or to None to leave it out."""


def outputs_of(group_of: GroupOf | None, grads: PyTree, updates: PyTree, weights: PyTree) -> Output:
    """The trees hold the trained parameters alone."""
    outputs = {"grad_norm": _norm(grads), "update_norm": _norm(updates)}
    if group_of is None:
        return outputs
    members = collections.defaultdict(list)
    for index, (path, _) in enumerate(_tree.named_leaves(weights)):
        group = group_of(path)
        if not isinstance(group, str | None):
            raise TypeError(f"`log_norms` must return the name of a group, or None; for {path} it returned {group!r}.")
        if group is not None:
            members[group].append(index)
    for name, tree in {"grad_norm": grads, "update_norm": updates, "weight_norm": weights}.items():
        leaves = jax.tree.leaves(tree)
        for group, indices in members.items():
            outputs[f"{name}/{group}"] = _norm([leaves[index] for index in indices])
    return outputs


def _norm(tree: PyTree) -> jax.Array:
    return optax.tree.norm(jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, "float32")), tree))
