"""The node that stands for a reparametrised weight in a parameter tree."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxloop._util import _tree
from jaxloop.models._params import Params
from jaxloop.types import PyTree

_StaticPart = tuple[tuple[str, ...], int, str | None]


@jax.tree_util.register_pytree_with_keys_class
class Derived:
    """Takes a weight's place. `base` keeps the weight's path, and the transform's own weights come below that.

    Those are read by attribute, so the other attributes have an underscore, which a weight's name cannot.

    Args:
        base: The original weight.
        own: The transform's weights.
        depth: 1 for the innermost reparametrisation, 2 for the one around that, and so on.
        note: A setting that changes what the weights compute, for a checkpoint to compare.
    """

    def __init__(self, base: PyTree, own: Params, depth: int, note: str | None) -> None:
        self.base = base
        self._own = own
        self._depth = depth
        self._note = note

    def __getattr__(self, name: str) -> PyTree:
        # `copy` and `pickle` look attributes up before there is an `_own`.
        return getattr(vars(self).get("_own"), name)

    def __getitem__(self, name: str) -> PyTree:
        return getattr(self, name)

    def __repr__(self) -> str:
        return repr(Params({"base": self.base, **self._own._entries}))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], _StaticPart]:
        own, names = self._own.tree_flatten_with_keys()
        base_key = jax.tree_util.DictKey(_tree.Unnamed.with_note("_base", self._note))
        return [(base_key, self.base), *own], (names, self._depth, self._note)

    @classmethod
    def tree_unflatten(cls, static: _StaticPart, children: Sequence[PyTree]) -> "Derived":
        names, depth, note = static
        base, *own = children
        return cls(base, Params.tree_unflatten(names, own), depth, note)


def max_depth(params: PyTree) -> int:
    """Counts the reparametrisations that have been applied. The last one is the outermost wrapper's."""
    depth = 0
    for node in jax.tree.leaves(params, lambda node: isinstance(node, Derived)):
        if isinstance(node, Derived):
            depth = max(depth, node._depth, max_depth([node.base, node._own]))
    return depth


def map_outermost(fn: Callable[..., PyTree], params: PyTree, *others: PyTree) -> PyTree:
    """Replaces the outermost wrapper's nodes with `fn(node, *others)`. Other leaves come from the last tree."""
    depth = max_depth(params)

    def is_outermost(node: PyTree) -> bool:
        return isinstance(node, Derived) and node._depth == depth

    def replace(*nodes: PyTree) -> PyTree:
        return fn(*nodes) if is_outermost(nodes[0]) else nodes[-1]

    return jax.tree.map(replace, params, *others, is_leaf=is_outermost)


def mask_of(node: Derived, base_mask: PyTree) -> Derived:
    """Returns the mask of a reparametrised weight, in which the transform's own weights are trained."""
    own_mask = jax.tree.map(lambda _: True, node._own)
    return Derived(base_mask, own_mask, node._depth, node._note)
