"""Checks partition specs, and carries those of parameters over to the rest of a state.

An entry is what a spec says about one dimension: no mesh axis, one, or several.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxloop._util import _checks, _tree

Entry = str | tuple[str, ...] | None
Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct


class Layout(NamedTuple):
    """The shape of an array, and the entry of each of its dimensions."""

    shape: tuple[int, ...]
    entries: list[Entry]


def axes_of(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the mesh axes that an entry names."""
    if entry is None:
        return ()
    return tuple(entry) if _checks.is_sequence(entry) else (entry,)  # type: ignore[return-value]


def as_entry(entry: str | Sequence[str] | None) -> Entry:
    """Returns an entry that may have come from a config file as one that JAX takes."""
    return axes_of(entry) if _checks.is_sequence(entry) else entry  # type: ignore[return-value]


def count_shards(mesh: Mesh, entry: Entry) -> int:
    """Returns into how many parts an entry splits its dimension."""
    return math.prod(mesh.shape[axis] for axis in axes_of(entry))


def check_axes(mesh: Mesh, subject: str, entries: Sequence[Entry]) -> None:
    """Refuses axes that the mesh lacks, or that occur twice. `subject` begins the message."""
    axes = [axis for entry in entries for axis in axes_of(entry)]
    for axis in axes:
        if axis not in mesh.shape:
            known = ", ".join(map(repr, mesh.shape))
            raise ValueError(f"{subject} names the axis {axis!r}, but the mesh has only {known}.")
        if axes.count(axis) > 1:
            raise ValueError(f"{subject} names the axis {axis!r} twice. An axis can split only one dimension.")


def entries_of(mesh: Mesh, path: str, leaf: Shaped, spec: PartitionSpec | None) -> list[Entry]:
    """Checks `spec`, and returns one entry of it for each dimension of `leaf`."""
    if not isinstance(spec, PartitionSpec | None):
        raise TypeError(f"The spec of {path} must be a `PartitionSpec`; got {spec!r}.")
    entries = list(spec or ())
    check_axes(mesh, f"The spec {spec} of {path}", entries)
    rank = len(leaf.shape)
    if any(entries[rank:]):
        raise ValueError(f"{path} is {_tree.describe(leaf)}, which has too few dimensions for its spec {spec}.")
    padded = entries + [None] * rank
    return padded[:rank]


def check_divisible(mesh: Mesh, path: str, leaf: Shaped, entries: list[Entry]) -> None:
    """Refuses a dimension whose size is not a multiple of its number of shards."""
    for dimension, (size, entry) in enumerate(zip(leaf.shape, entries, strict=True)):
        shards = count_shards(mesh, entry)
        if size % shards:
            raise ValueError(
                f"{path} is {_tree.describe(leaf)}, whose dimension {dimension} does not split over the "
                f"{shards} devices of the axis {entry!r}. Use a multiple of that, or another spec."
            )


def spec_of(entries: Sequence[Entry]) -> PartitionSpec:
    """Drops trailing Nones, as JAX does in its results: a spec that only looks new would cost a compilation."""
    while entries and entries[-1] is None:
        entries = entries[:-1]
    return PartitionSpec(*entries)


def only_at(dimension: int | None, entry: Entry, rank: int) -> list[Entry]:
    """Returns entries that split one dimension, or none."""
    entries: list[Entry] = [None] * rank
    if dimension is not None:
        entries[dimension] = entry
    return entries


def inherited_entries(path: str, shape: tuple[int, ...], params: Mapping[str, Layout]) -> list[Entry] | None:
    """Returns the entries of the parameter whose path ends `path`, or None if there is none of a fitting shape."""
    parts = path.split("/")
    for start in range(len(parts) + 1):
        param = params.get("/".join(parts[start:]))
        if param is None:
            continue
        if param.shape == shape:
            return param.entries
        # Adafactor keeps one vector for the rows and one for the columns.
        for reduced in reversed(range(len(param.shape))):
            if param.shape[:reduced] + param.shape[reduced + 1 :] == shape:
                return param.entries[:reduced] + param.entries[reduced + 1 :]
    return None


def alike(shape: tuple[int, ...], weight: Layout) -> list[Entry]:
    """Returns the entries of a value below a weight, such as a LoRA factor, by the sizes that they share."""
    comparable = len(shape) if len(shape) == len(weight.shape) else len(shape) - 2
    entries: list[Entry] = [None] * len(shape)
    for dimension, size in enumerate(weight.shape[: max(comparable, 0)]):
        if shape[dimension] == size:
            entries[dimension] = weight.entries[dimension]
    return entries
