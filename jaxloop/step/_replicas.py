"""The copies of a step that the user's `shard_map`, `pmap` or `vmap` runs side by side, and what passes between them.

With `check_vma`, the type of a value says along which axes of a `shard_map` it may vary. JAX then sums the gradient of
a weight that does not vary, and lets a result be called replicated only if its type says so.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop._util import _tree
from jaxloop.types import PyTree


class Replicas:
    """The named axes of a transformation that is under way.

    Attributes:
        names: The axes.
        count: The number of replicas.
        index: This one's place. The first axis is the major one, as in a `PartitionSpec`.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.count = math.prod(map(_size_of, names))
        self.index = jnp.asarray(jax.lax.axis_index(names), jnp.int32)

    def varying(self, tree: PyTree) -> PyTree:
        """Returns the same values, typed as each replica's own."""
        return jax.tree.map(lambda leaf: varying_along(varying_axes(self.index), leaf), tree)

    def sum(self, tree: PyTree) -> PyTree:
        return jax.lax.psum(self.varying(tree), self.names)

    def max(self, tree: PyTree) -> PyTree:
        return jax.lax.pmax(self.varying(tree), self.names)

    def first(self, tree: PyTree) -> PyTree:
        """Returns the first replica's values, typed as the same in all."""

        def of_first(leaf: jax.Array) -> jax.Array:
            if _tree.is_key(leaf):
                return jax.random.wrap_key_data(of_first(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            return self.sum(jnp.where(self.index == 0, leaf, jnp.zeros_like(leaf))).astype(leaf.dtype)

        return jax.tree.map(lambda leaf: of_first(jnp.asarray(leaf)), tree)

    def joined(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """Concatenates the arrays of all replicas."""
        array = self.varying(array)
        for name in reversed(self.names):
            array = jax.lax.all_gather(array, name, axis=axis, tiled=True)
        return array


def checked_names(axis_name: object) -> tuple[str, ...]:
    """Returns the names in a step's `axis_name`."""
    if axis_name is None:
        return ()
    names: tuple[Any, ...] = (axis_name,)
    if isinstance(axis_name, Sequence) and not isinstance(axis_name, str):
        names = tuple(axis_name)
    if not (names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)):
        raise TypeError(f'`axis_name` must be a name, such as "data", or a tuple of different ones; got {axis_name!r}.')
    return names


def varying_axes(tree: PyTree) -> frozenset[Hashable]:
    """Returns the axes along which some leaf is typed as varying. Without `check_vma`, there are none."""
    return frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))


def varying_along(axes: frozenset[Hashable], array: jax.Array) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def check_gradient_is_not_summed(weights: PyTree, losses: PyTree) -> None:
    """Refuses a loss that varies along an axis of a `shard_map` along which a weight does not."""
    of_losses = varying_axes(losses)
    if not of_losses:
        return
    for path, weight in _tree.named_leaves(weights):
        if axes := sorted(of_losses - varying_axes(weight), key=str):
            name = axes[0] if len(axes) == 1 else tuple(axes)
            raise ValueError(
                f"Within this `shard_map`, the loss varies along {name!r} but {_tree.under('params', path)} is "
                "replicated, so JAX would add up the gradients of all shards. For the update of the whole batch, "
                f"include that axis in the step's `axis_name=`. For weights of each replica's own, pass "
                f'`jax.lax.pcast(state, {name!r}, to="varying")`.'
            )


def _size_of(name: str) -> int:
    try:
        return jax.lax.axis_size(name)
    except NameError:
        raise ValueError(
            f"The step has `axis_name={name!r}`, but it runs in no `shard_map`, `pmap` or `vmap` with that axis. Call "
            "`step.run` inside one. To call it directly or in a loop, drop `axis_name`, and give it a partitioner."
        ) from None
