"""Names and descriptions of pytree leaves."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import meta

PyTree = Any
"""Any nest of containers that JAX can flatten. The same as `types.PyTree`, which this layer cannot import."""

Leaf = Any
"""A leaf of a pytree: most often an array, a `ShapeDtypeStruct` or a number, but it can be any object."""


class Unnamed(str):
    """A key that is left out of paths, so that a weight keeps its path when others are put beside it.

    Attributes:
        note: A setting, in words, on which the meaning of that weight's neighbours depends.
    """

    note: str | None = None

    @classmethod
    def with_note(cls, text: str, note: str | None) -> "Unnamed":
        key = cls(text)
        key.note = note
        return key


def is_box(node: object) -> bool:
    """Whether `node` is one of the boxes in which Flax keeps a sharding annotation."""
    return isinstance(node, meta.AxisMetadata)


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a JAX array, or a NumPy array or scalar."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: object) -> bool:
    """Whether `leaf` has a floating or complex dtype."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: object) -> bool:
    """Whether `leaf` has the dtype of a typed random key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def bits(leaf: Leaf) -> Leaf:
    """Returns a key as its integers, and anything else as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def named_leaves(tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None) -> list[tuple[str, Leaf]]:
    """Returns the leaves in `jax.tree.leaves` order, with paths such as `"Dense_0/kernel"`.

    A Flax box adds nothing to the path of the leaf in it.
    """

    def ends_path(node: PyTree) -> bool:
        return is_box(node) or (is_leaf is not None and bool(is_leaf(node)))

    named = []
    for keys, node in jax.tree.leaves_with_path(tree, ends_path):
        path = _path(keys)
        if is_box(node):
            named += [(path, leaf) for leaf in jax.tree.leaves(node)]
        else:
            named.append((path, node))
    return named


def nodes_of(kind: type, tree: PyTree) -> list[Any]:
    """Returns the outermost nodes of that type, which may be the tree itself."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def notes_of(tree: PyTree) -> dict[str, str]:
    """Returns the notes of the `Unnamed` keys, by the path of the leaf below each."""
    notes: dict[str, str] = {}
    for keys, _ in jax.tree.leaves_with_path(tree, is_box):
        for key in keys:
            name = getattr(key, "key", None)
            if isinstance(name, Unnamed) and name.note:
                notes.setdefault(_path(keys), name.note)
    return notes


def _path(keys: jax.tree_util.KeyPath) -> str:
    shown = tuple(key for key in keys if not isinstance(getattr(key, "key", None), Unnamed))
    return jax.tree_util.keystr(shown, simple=True, separator="/")


def has_unnamed_keys(tree: PyTree) -> bool:
    """Whether some leaf has others below its path, as a weight with an adapter does."""
    keys = [key for path, _ in jax.tree.leaves_with_path(tree) for key in path]
    return any(isinstance(getattr(key, "key", None), Unnamed) for key in keys)


def boxes(tree: PyTree) -> list[Any]:
    """Returns, for each leaf, the Flax box that it is in, or None."""
    found = []
    for node in jax.tree.leaves(tree, is_box):
        box = node if is_box(node) else None
        found += [box] * len(jax.tree.leaves(node))
    return found


def unboxed(tree: PyTree) -> PyTree:
    """Takes sharding annotations off. Flax would apply them, whatever the partitioner and its mesh."""

    def value(node: PyTree) -> PyTree:
        return node.value if isinstance(node, meta.Partitioned) else node

    return jax.tree.map(value, tree, is_leaf=is_box)


def map_named(fn: Callable[[str, Leaf], Leaf], tree: PyTree) -> PyTree:
    """Like `jax.tree.map`, but `fn` gets each leaf's path first."""
    leaves = [fn(path, leaf) for path, leaf in named_leaves(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def same_structure(one: PyTree, other: PyTree) -> bool:
    """Whether two trees have the same containers and static fields."""
    structure: object = jax.tree.structure(one)
    return structure == jax.tree.structure(other)


def placed_like(array: Leaf, like: Leaf) -> Leaf:
    """Returns a host array, or the bits of a key, as the same kind of leaf as `like`, and on the same devices."""
    if isinstance(like, np.generic):
        return array[()]
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return array
    dtype: Any = like.dtype
    value = jax.random.wrap_key_data(array, dtype=dtype) if is_key(like) else array.astype(dtype, copy=False)
    # An uncommitted array may follow its computation to any device, and so should the one that replaces it.
    sharding = like.sharding if getattr(like, "committed", True) else None
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(value, sharding)
    return placed_on(value, sharding)


def placed_on(array: Leaf, sharding: jax.sharding.Sharding) -> jax.Array:
    """Shards an array of which every process has a full copy. Unlike `device_put`, it sends nothing between them."""
    if is_key(array):
        placed_bits = placed_on(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(placed_bits, dtype=array.dtype)
    host = np.asarray(jax.device_get(array))
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def under(root: str, path: str) -> str:
    """Returns a leaf's path with the tree's name before it. A tree that is a single leaf has an empty path."""
    return f"{root}/{path}" if path else root


def describe(leaf: Leaf) -> str:
    """Returns, say, `float32[32, 64]`, or `a str`."""
    if leaf is None:
        return "None"
    if not hasattr(leaf, "shape"):
        if not isinstance(leaf, int | float | complex):
            return f"a {type(leaf).__name__}"
        leaf = jax.typeof(leaf)
    return f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]"


def changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Says how two dicts from paths to descriptions differ."""
    gone = [f"{path} is gone" for path in before if path not in after]
    new = [f"{path} is new" for path in after if path not in before]
    changed = [
        f"{path} went from {before[path]} to {after[path]}"
        for path in before
        if path in after and after[path] != before[path]
    ]
    return gone + new + changed


def differences(root: str, old: PyTree, new: PyTree) -> list[str]:
    """Says, leaf by leaf, how two trees differ in structure, shape or dtype. `root` is their name."""

    def descriptions(tree: PyTree) -> dict[str, str]:
        return {under(root, path): describe(leaf) for path, leaf in named_leaves(tree)}

    found = changes(descriptions(old), descriptions(new))
    if found or same_structure(old, new):
        return found
    if type(old) is not type(new):
        return [f"{root} went from a {type(old).__name__} to a {type(new).__name__}"]
    return [f"a container or a static field of {root} changed, such as its optimizer"]


def some(items: Iterable[str], most: int = 5, separator: str = "; ") -> str:
    """Joins the first `most` items, and counts the rest."""
    items = list(items)
    shown = items[:most]
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return separator.join(shown)


def fingerprint(tree: PyTree) -> int:
    """Returns a checksum of the values of the leaves."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(jax.device_get(bits(leaf)))
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc


def form_of(batch: PyTree) -> int:
    """Returns a checksum of a batch's signature: its paths, shapes and dtypes."""
    signature = [(path, describe(leaf)) for path, leaf in named_leaves(batch)]
    return zlib.crc32(repr(signature).encode())
