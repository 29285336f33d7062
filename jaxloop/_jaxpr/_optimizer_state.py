"""Finds the part of an optimizer's first state that was computed from the weights, such as a copy of them."""

from collections.abc import Callable

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._types import PyTree
from jaxloop._util import _tree


def restarted(
    init: Callable[[PyTree], PyTree],
    params: PyTree,
    opt_state: PyTree,
    step: jax.typing.ArrayLike,
    only_optax: bool = False,
) -> PyTree:
    """Returns the state with that part made anew from `params`, if neither it nor the run has taken a step.

    The weights may have been replaced since `init`, as by a warm start. With `only_optax`, the state of a
    user's own transformation stays, since that may have been set on purpose.
    """
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(params)
    stale = _dependent_results(traced.jaxpr)
    if only_optax:
        is_optaxs = _belongs_to_optax(shapes)
        stale = [i for i in stale if is_optaxs[i]]
    if not stale or not _tree.same_structure(shapes, opt_state):
        return opt_state
    leaves, structure = jax.tree.flatten(opt_state)
    fresh = jax.tree.leaves(_explicit.like(init(params), opt_state))
    is_unused = jnp.asarray(step == 0)
    for leaf, first in zip(leaves, fresh, strict=True):
        if jnp.ndim(leaf) == 0 and jnp.issubdtype(jnp.result_type(leaf), jnp.integer):  # A count of updates.
            is_unused &= leaf == first
    for i in stale:
        leaves[i] = jnp.where(is_unused, fresh[i], leaves[i])
    return jax.tree.unflatten(structure, leaves)


def _belongs_to_optax(node: PyTree, is_inside: bool = False) -> list[bool]:
    """Returns for each leaf whether it is in a field of one of optax's states, other than that of a wrapped state."""
    if isinstance(node, dict):
        children = jax.tree.leaves(node, lambda each: each is not node)
        return [flag for child in children for flag in _belongs_to_optax(child, is_inside)]
    if not isinstance(node, tuple):
        return [is_inside] * len(jax.tree.leaves(node))
    flags = []
    is_optaxs = type(node).__module__.startswith("optax.")
    for name, child in zip(getattr(node, "_fields", [""] * len(node)), node, strict=True):
        flags += _belongs_to_optax(child, not name.startswith("inner") if is_optaxs else is_inside)
    return flags


def _dependent_results(jaxpr: core.Jaxpr) -> list[int]:
    dependent = set(jaxpr.invars)

    def depends(variable: core.Var | core.Literal) -> bool:
        return isinstance(variable, core.Var) and variable in dependent

    for equation in jaxpr.eqns:
        if any(map(depends, equation.invars)):
            dependent.update(equation.outvars)
    return [i for i, result in enumerate(jaxpr.outvars) if depends(result)]
