"""Leaves of a state that are not arrays, such as an Equinox model's functions. They are hidden from compilation."""

import collections
import dataclasses
import sys

import jax

from jaxloop._util import _tree
from jaxloop._util._tree import Leaf, PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Leaf


def hidden(state: PyTree) -> PyTree:
    """Makes such leaves part of the structure. Returns `state` itself if it has none.

    In a state that needs Equinox's filtering, the Python numbers in its modules are settings too, as they are there.
    """
    leaves = jax.tree.leaves(state)
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        return state
    check_no_refs("state", state)
    if not any(map(_is_function, leaves)) and not _has_settings(state):
        return state

    def hide(node: PyTree) -> PyTree:
        if _is_module(node):
            return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else _Static(leaf), node)
        return _Static(node) if _is_function(node) else node

    return jax.tree.map(hide, state, is_leaf=_is_module)


def shown(state: PyTree) -> PyTree:
    """Undoes `hidden`."""
    if not any(map(_is_static, jax.tree.leaves(state, _is_static))):
        return state
    return jax.tree.map(lambda node: node.value if _is_static(node) else node, state, is_leaf=_is_static)


def check_no_refs(name: str, tree: PyTree) -> None:
    """A step returns a new state and leaves the old one valid, which an array that changes in place rules out."""
    if not any(map(_is_mutable, jax.tree.leaves(tree))):
        return
    path = next(path for path, leaf in _tree.named_leaves(tree) if _is_mutable(leaf))
    raise TypeError(
        f"{_tree.under(name, path)} is a reference, as from `jax.new_ref`, but a step is pure and takes only values. "
        "Pass the array, `ref[...]`. For an NNX model, pass `nnx.with_vars(model, ref=False, hijax=False)`."
    )


def check_nothing_is_tied(state: PyTree) -> None:
    """As a pytree, an NNX module has a leaf for each place of a shared variable, and those would drift apart."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return
    paths = collections.defaultdict(list)
    for path, node in _tree.named_leaves(state, lambda node: isinstance(node, nnx.Param)):
        if isinstance(node, nnx.Param):
            paths[id(node)].append(path)
    for places in paths.values():
        if len(places) > 1:
            raise ValueError(
                f"state/{places[0]} and state/{places[1]} are one NNX parameter, which a step would untie. Train "
                "`nnx.state(model)` and call `nnx.merge` in your function, or give the model to a `Step`."
            )


def _is_mutable(leaf: Leaf) -> bool:
    if isinstance(leaf, jax.Ref):
        return True
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(leaf, nnx.Variable)  # Only one with `hijax=True` is a leaf.


def _is_static(node: PyTree) -> bool:
    return isinstance(node, _Static)


def _is_function(leaf: Leaf) -> bool:
    return callable(leaf) and not hasattr(leaf, "shape")


def _is_module(node: PyTree) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module)


def _has_settings(state: PyTree) -> bool:
    """Whether one of Equinox's own layers has a leaf that is no array, as `Dropout` has."""

    def is_layer(node: PyTree) -> bool:
        return _is_module(node) and type(node).__module__.startswith("equinox.")

    layers = filter(is_layer, jax.tree.leaves(state, is_layer))
    return not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(list(layers)))
