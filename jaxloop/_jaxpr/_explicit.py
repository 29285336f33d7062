"""Lets the library's own arithmetic run on a mesh with Explicit axes, where an array's layout is part of its type.

The user's code sees those types. Ours leaves the layouts in between to the compiler. Without Explicit axes, the
functions here change nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxloop._jaxpr._recompile import shape_of
from jaxloop._jaxpr._types import PyTree


def is_on() -> bool:
    """Whether the mesh that is set has Explicit axes."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def spec_of(leaf: Any) -> PartitionSpec:
    """Returns the layout in the type of an array, or of what stands for one."""
    sharding = getattr(jax.typeof(leaf) if isinstance(leaf, jax.Array) else leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return PartitionSpec()
    return _over(sharding.mesh.explicit_axes, sharding.spec)


def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """Returns what to trace with in place of an array: its shape and dtype, and a layout if that is in its type."""
    sharding = getattr(jax.typeof(leaf) if isinstance(leaf, jax.Array) else leaf, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes):
        return shape_of(leaf)
    return shape_of(leaf).update(sharding=NamedSharding(sharding.mesh.abstract_mesh, spec_of(leaf)))


def like(tree: PyTree, model: PyTree) -> PyTree:
    """Returns the tree with the layouts of another. One of another form is left for the caller to refuse."""
    if not is_on() or _shapes(tree) != _shapes(model):
        return tree
    return jax.tree.map(lambda leaf, other: _resharded(leaf, spec_of(other)), tree, model)


def replicated(tree: PyTree) -> PyTree:
    """Returns the tree with no array split over an Explicit axis."""
    if not is_on():
        return tree
    return jax.tree.map(lambda leaf: _resharded(leaf, PartitionSpec()), tree)


def constrained(leaf: jax.Array, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """Lays a traced array out over axes of either type. No Explicit axis splits a size that it does not divide."""
    if not mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))
    leaf = jax.reshard(leaf, NamedSharding(mesh, typed(leaf.shape, spec, mesh)))
    if not mesh.auto_axes:
        return leaf
    return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, _over(mesh.auto_axes, spec)))


def typed(shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """Returns the part of a spec that can be in an array's type: the Explicit axes, where they divide the size."""
    if mesh is None:
        mesh = jax.sharding.get_abstract_mesh()
    entries = []
    for size, entry in zip(shape, _over(mesh.explicit_axes, spec), strict=False):
        shards = math.prod(mesh.shape[axis] for axis in _axes(entry))
        entries.append(None if size % shards else entry)
    return PartitionSpec(*entries)


def automatically(fn: Callable[..., PyTree], *arguments: PyTree, specs: PyTree = None) -> PyTree:
    """Returns `fn(*arguments)`, computed as under Auto axes. `fn` must not close over traced arrays.

    Args:
        specs: The layouts of the results, as a tree or a prefix of one. They may name only Explicit axes. By default
            the results are replicated.
    """
    if not is_on():
        return fn(*arguments)
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    out_sharding = PartitionSpec() if specs is None else specs
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=out_sharding)(*arguments)


def _resharded(leaf: Any, spec: PartitionSpec) -> Any:
    """An array that has the layout already stays the same object, so that a loop need not carry it."""
    if not isinstance(leaf, jax.Array) or _trimmed(spec_of(leaf)) == _trimmed(spec):
        return leaf
    return jax.reshard(leaf, spec)


def _shapes(tree: PyTree) -> tuple[object, list[object]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(leaf, "shape", None) for leaf in leaves]


def _trimmed(spec: PartitionSpec) -> dict[int, tuple[str, ...]]:
    return {dimension: _axes(entry) for dimension, entry in enumerate(spec) if entry}


def _axes(entry: Any) -> tuple[str, ...]:
    if isinstance(entry, str):
        return (entry,)
    return entry if isinstance(entry, tuple) else ()


def _over(axes: tuple[str, ...], spec: PartitionSpec) -> PartitionSpec:
    """Returns what the spec says about these axes."""
    return PartitionSpec(*(tuple(axis for axis in _axes(entry) if axis in axes) or None for entry in spec))
