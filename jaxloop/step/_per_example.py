"""A gradient for each example, for the optimizers of private training."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxloop._jaxpr import _explicit
from jaxloop.step._gradients import Gradients
from jaxloop.step._microbatches import Microbatches
from jaxloop.types import Batch, PyTree


def gradients_of_rows(
    gradient_of: Callable[[Batch, jax.Array], Gradients], params: PyTree, microbatches: Microbatches, value: jax.Array
) -> PyTree:
    """Returns the gradients along a new first axis. Only one microbatch's activations are held at a time.

    Args:
        gradient_of: Returns the gradient for a batch of one row, given that row's index.
        params: The weights that are trained.
        microbatches: The batch.
        value: The whole batch's loss.
    """
    if not microbatches.rows:  # The noise must be added all the same, and optax divides it by the rows.
        return jax.tree.map(lambda leaf: jnp.zeros_like(leaf)[None], params)
    leaves, structure = jax.tree.flatten(microbatches.batch)
    pairs = list(zip(leaves, microbatches.axes, strict=True))

    def of_row(given: tuple[list[Any], jax.Array]) -> tuple[jax.Array, PyTree]:
        parts, index = given
        row = [
            whole if axis is None else jnp.expand_dims(part, axis)
            for part, (whole, axis) in zip(parts, pairs, strict=True)
        ]
        found = gradient_of(jax.tree.unflatten(structure, row), index)
        return found.value, found.grads

    by_row = [None if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    indices = jnp.arange(microbatches.rows)
    size = max(microbatches.sizes)
    if size == microbatches.rows:
        if _explicit.is_on():
            indices = jax.reshard(indices, PartitionSpec(*_explicit.spec_of(jax.tree.leaves(by_row)[0])[:1]))
        values, grads = jax.vmap(of_row)((by_row, indices))
    else:  # A loop cannot run over an Explicit axis.
        values, grads = jax.lax.map(of_row, (_explicit.replicated(by_row), indices), batch_size=size)
    # Alone, a masked row makes a masked mean 0 / 0. If no row has a loss of its own, the NaN must be seen.
    is_masked = jnp.isnan(values) & ~jnp.isnan(values).all() & jnp.isfinite(value)
    return jax.tree.map(lambda leaf: jax.vmap(jnp.where, (0, None, 0))(is_masked, 0, leaf), grads)


def given_instead(
    optimizer: optax.GradientTransformationExtraArgs, grads: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer that updates by these gradients, in place of the batch's."""

    def update(unused: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, PyTree]:
        return optimizer.update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
