"""Names and descriptions of pytree leaves."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import meta


class Unnamed(str):
    """A key that is left out of paths, so that a weight keeps its path when others are put beside it."""


def is_box(node: Any) -> bool:
    """Whether `node` is one of the boxes in which Flax keeps a sharding annotation."""
    return isinstance(node, meta.AxisMetadata)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def bits(leaf: Any) -> Any:
    """Returns a key as its integers, and anything else as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    """Returns the leaves in `jax.tree.leaves` order, with paths such as `"Dense_0/kernel"`."""
    nodes, _ = jax.tree.flatten_with_path(tree, lambda node: is_box(node) or bool(is_leaf and is_leaf(node)))
    return [(_path(path), leaf) for path, node in nodes for leaf in (jax.tree.leaves(node) if is_box(node) else [node])]


def _path(keys: Any) -> str:
    shown = tuple(key for key in keys if not isinstance(getattr(key, "key", None), Unnamed))
    return jax.tree_util.keystr(shown, simple=True, separator="/")


def boxes(tree: Any) -> list[Any]:
    """Returns, for each leaf, the box that it is in, or None."""
    nodes = jax.tree.leaves(tree, is_box)
    return [node if is_box(node) else None for node in nodes for _ in jax.tree.leaves(node)]


def unboxed(tree: Any) -> Any:
    """Takes sharding annotations off. Flax would apply them, whatever the partitioner and its mesh."""

    def value(node: Any) -> Any:
        return node.value if isinstance(node, meta.Partitioned) else node

    return jax.tree.map(value, tree, is_leaf=is_box)


def map_named(fn: Callable[[str, Any], Any], tree: Any) -> Any:
    """Like `jax.tree.map`, but `fn` gets each leaf's path first."""
    return jax.tree.unflatten(jax.tree.structure(tree), [fn(*named) for named in named_leaves(tree)])


def same_structure(one: Any, other: Any) -> bool:
    structure: Any = jax.tree.structure(one)
    return bool(structure == jax.tree.structure(other))


def placed_like(array: Any, like: Any) -> Any:
    """Returns a host array, or the bits of a key, as the kind of leaf that `like` is, where that lives."""
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return array[()] if isinstance(like, np.generic) else array
    dtype: Any = like.dtype
    value = jax.random.wrap_key_data(array, dtype=dtype) if is_key(like) else array.astype(dtype, copy=False)
    sharding = like.sharding if getattr(like, "committed", True) else None
    return (
        jax.device_put(value, sharding)
        if sharding is None or sharding.is_fully_addressable
        else placed_on(value, sharding)
    )


def placed_on(array: Any, sharding: Any) -> jax.Array:
    """Lays out an array that every process has whole. Unlike `device_put`, it sends nothing between them."""
    if is_key(array):
        return jax.random.wrap_key_data(placed_on(jax.random.key_data(array), sharding), dtype=array.dtype)
    host = np.asarray(jax.device_get(array))
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def under(root: str, path: str) -> str:
    return f"{root}/{path}" if path else root


def describe(leaf: Any) -> str:
    """Returns, say, `float32[32, 64]`."""
    if not hasattr(leaf, "shape"):
        if not isinstance(leaf, int | float | complex):
            return "None" if leaf is None else f"a {type(leaf).__name__}"
        leaf = jax.typeof(leaf)
    return f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]"


def changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Says how descriptions by path differ."""
    found = [f"{path} is gone" for path in before if path not in after]
    found += [f"{path} is new" for path in after if path not in before]
    return found + [f"{p} went from {was} to {after[p]}" for p, was in before.items() if after.get(p, was) != was]


def differences(root: str, old: Any, new: Any) -> list[str]:
    """Says, leaf by leaf, how two trees differ in structure, shape or dtype."""
    found = changes(*({under(root, p): describe(x) for p, x in named_leaves(tree)} for tree in (old, new)))
    if not found and not same_structure(old, new):
        if type(old) is not type(new):
            return [f"{root} went from a {type(old).__name__} to a {type(new).__name__}"]
        return [f"a container or a static field of {root} changed, such as its optimizer"]
    return found


def some(items: Iterable[str], most: int = 5, separator: str = "; ") -> str:
    """Joins the first few items, and counts the rest."""
    items = list(items)
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join(items[:most] + rest)


def fingerprint(tree: Any) -> int:
    """Returns a number that tells unlike values apart."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(jax.device_get(bits(leaf)))
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc


def form_of(batch: Any) -> int:
    """Returns a number that tells batches of unlike paths, shapes or dtypes apart."""
    return zlib.crc32(repr([(path, describe(x)) for path, x in named_leaves(batch)]).encode())
