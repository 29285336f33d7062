"""Checks partition specs, and carries those of parameters over to the rest of a state."""

import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from jaxloop._util import _tree


def axes_of(entry: Any) -> tuple[str, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def shards(mesh: Mesh, entry: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in axes_of(entry))


def check_axes(mesh: Mesh, who: str, axes: list[str]) -> None:
    for axis in axes:
        if axis not in mesh.shape:
            raise ValueError(
                f"{who} names the axis {axis!r}, but the mesh has only {', '.join(map(repr, mesh.shape))}."
            )
        if axes.count(axis) > 1:
            raise ValueError(f"{who} names the axis {axis!r} twice. An axis can split only one dimension.")


def entries(mesh: Mesh, path: str, leaf: Any, spec: Any) -> list[Any]:
    """Returns one entry of `spec` for each dimension of `leaf`."""
    if not isinstance(spec, PartitionSpec | None):
        raise TypeError(f"The spec of {path} must be a `PartitionSpec`; got {spec!r}.")
    found = list(spec or ())
    check_axes(mesh, f"The spec {spec} of {path}", [axis for entry in found for axis in axes_of(entry)])
    if any(found[len(leaf.shape) :]):
        raise ValueError(f"{path} is {_tree.describe(leaf)}, which has too few dimensions for its spec {spec}.")
    return (found + [None] * len(leaf.shape))[: len(leaf.shape)]


def check_sizes(mesh: Mesh, path: str, leaf: Any, found: list[Any]) -> None:
    for dimension, (size, entry) in enumerate(zip(leaf.shape, found, strict=True)):
        if size % shards(mesh, entry):
            raise ValueError(
                f"{path} is {_tree.describe(leaf)}, whose dimension {dimension} does not split over the "
                f"{shards(mesh, entry)} devices of the axis {entry!r}. Use a multiple of that, or another spec."
            )


def spec_of(found: list[Any]) -> PartitionSpec:
    """Drops trailing Nones, as JAX does in its results: a spec that only looks new would be compiled for."""
    while found and found[-1] is None:
        found = found[:-1]
    return PartitionSpec(*found)


def followed(path: str, shape: tuple[int, ...], params: Mapping[str, tuple[Any, list[Any]]]) -> list[Any] | None:
    """Returns the entries of the parameter whose path ends `path`, or None if there is none of a fitting shape."""
    parts = path.split("/")
    for start in range(len(parts) + 1):
        if (param := params.get("/".join(parts[start:]))) is None:
            continue
        whole, found = param
        if whole == shape:
            return found
        # Adafactor keeps a vector for the rows and one for the columns.
        for gone in reversed(range(len(whole))):
            if whole[:gone] + whole[gone + 1 :] == shape:
                return found[:gone] + found[gone + 1 :]
    return None
