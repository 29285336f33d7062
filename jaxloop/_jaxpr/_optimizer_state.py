"""Finds the part of an optimizer's first state that was computed from the weights, such as a copy of them."""

from collections.abc import Callable

import jax
import jax.extend.core as core
import jax.numpy as jnp

from jaxloop._jaxpr._types import PyTree
from jaxloop._util import _tree


def restarted(
    init: Callable[[PyTree], PyTree], params: PyTree, opt_state: PyTree, step: jax.typing.ArrayLike
) -> PyTree:
    """Returns the state with that part made anew from `params`, if neither it nor the run has taken a step.

    The weights may have been replaced since `init`, as by a warm start.
    """
    traced, shapes = jax.make_jaxpr(init, return_shape=True)(params)
    stale = _dependent_results(traced.jaxpr)
    if not stale or not _tree.same_structure(shapes, opt_state):
        return opt_state
    leaves, structure = jax.tree.flatten(opt_state)
    fresh = jax.tree.leaves(init(params))
    is_unused = jnp.asarray(step == 0)
    for leaf, first in zip(leaves, fresh, strict=True):
        if jnp.ndim(leaf) == 0 and jnp.issubdtype(jnp.result_type(leaf), jnp.integer):
            is_unused &= leaf == first
    for i in stale:
        leaves[i] = jnp.where(is_unused, fresh[i], leaves[i])
    return jax.tree.unflatten(structure, leaves)


def _dependent_results(jaxpr: core.Jaxpr) -> list[int]:
    dependent = set(jaxpr.invars)

    def depends(variable: core.Var | core.Literal) -> bool:
        return isinstance(variable, core.Var) and variable in dependent

    for equation in jaxpr.eqns:
        if any(map(depends, equation.invars)):
            dependent.update(equation.outvars)
    return [i for i, result in enumerate(jaxpr.outvars) if depends(result)]
