"""Reduces each step's batch and outputs to a few numbers. Checkpoint directories hold these, so they never change."""

import functools
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from jaxloop import checkpoint
from jaxloop._util import _arrays, _tree
from jaxloop.outputs import PARTS
from jaxloop.types import Output, State

MOST_VALUES = 2**14
"""Of a larger array, about this many evenly spaced values count."""

_ODD = np.uint32(0x9E3779B1)
_NO_WEIGHTS = {"step", "opt_state", "extras"}
_MOST_BYTES_ON_HOST = 2**26

Column = np.ndarray | Sequence[Any]
"""One leaf, with an entry for each step."""


class Fingerprints(NamedTuple):
    """Those of some steps. Each field has an entry for each step.

    Attributes:
        step: The step's number, counted from 1. They rise.
        batch: Of this process's part of the batch.
        loss: Of the outputs that are named "loss".
        others: Of all other outputs.
        names: Of the names of those. Where it differs, `others` cannot be compared.
        processes: How many shared the batch. Where it differs, `batch` cannot be compared.
    """

    step: np.ndarray
    batch: np.ndarray
    loss: np.ndarray
    others: np.ndarray
    names: np.ndarray
    processes: np.ndarray

    @classmethod
    def of(cls, after_step: int, batches: Iterable[tuple[int, Sequence[Column]]], outputs: Output) -> Self:
        """Takes them from a call's batches, as runs of one shape with the length of each, and its stacked outputs."""
        batch = np.concatenate([_of_columns(columns, count) for count, columns in batches])
        count = len(batch)
        losses = sorted(name for name in outputs if name.rpartition("/")[2] == "loss")
        others = sorted(outputs.keys() - {*losses, PARTS})
        return cls(
            np.arange(after_step + 1, after_step + count + 1),
            batch,
            _of_columns(jax.tree.leaves([outputs[name] for name in losses]), count),
            _of_columns(jax.tree.leaves([outputs[name] for name in others]), count),
            np.full(count, zlib.crc32(ascii(others).encode()), np.uint32),
            np.full(count, jax.process_count(), np.uint32),
        )

    @classmethod
    def joined(cls, parts: Sequence["Fingerprints"]) -> Self:
        if not parts:
            return cls(*[np.empty(0, np.int64)] * len(cls._fields))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def between(self, after_step: float, last_step: float = math.inf) -> Self:
        start, stop = np.searchsorted(self.step, [after_step, last_step], side="right")
        return self.at(slice(start, stop))

    def at(self, places: slice | np.ndarray) -> Self:
        return type(self)(*[field[places] for field in self])

    def first_differences(self, other: "Fingerprints") -> dict[Literal["data", "computation"], int]:
        """Returns the first common step with another batch, and the first with other outputs, if there is one."""
        _, own_places, other_places = np.intersect1d(self.step, other.step, assume_unique=True, return_indices=True)
        ours = self.at(own_places)
        theirs = other.at(other_places)
        other_batch = (ours.batch != theirs.batch) & (ours.processes == theirs.processes)
        other_outputs = (ours.loss != theirs.loss) | ((ours.others != theirs.others) & (ours.names == theirs.names))
        found: dict[Literal["data", "computation"], int] = {}
        if other_batch.any():
            found["data"] = int(ours.step[other_batch.argmax()])
        if other_outputs.any():
            found["computation"] = int(ours.step[other_outputs.argmax()])
        return found


def checksums_of_weights(state: State) -> dict[str, int]:
    """Returns a checksum for each of the model's arrays, by its path in the state. All processes must call it."""
    weights = {}
    for path, leaf in _tree.named_leaves(state):
        if _NO_WEIGHTS.isdisjoint(path.split("/")) and _is_at_hand(leaf):
            weights[path] = np.asarray(leaf) if isinstance(leaf, int | float) else _tree.bits(leaf)
    is_local = all(getattr(leaf, "is_fully_addressable", True) for leaf in weights.values())
    if is_local and _arrays.bytes_of(weights) <= _MOST_BYTES_ON_HOST:  # That spares a compilation.
        with jax.transfer_guard("allow"):
            weights = {path: _narrow(array) for path, array in jax.device_get(weights).items()}
    return checkpoint.checksums(weights)


def digest(values: Mapping[str, int] | Sequence[str]) -> int:
    """Returns one number for several."""
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _is_at_hand(leaf: object) -> bool:
    if isinstance(leaf, jax.Array):
        return not leaf.is_deleted()
    return isinstance(leaf, np.ndarray | np.generic | int | float)


def _of_columns(columns: Iterable[Column], count: int) -> np.ndarray:
    total = np.zeros(count, np.uint32)
    for column in columns:
        rows = _sampled(column) if isinstance(column, np.ndarray) else np.stack([_sample_of(each) for each in column])
        if rows.dtype.kind in "OSUMm":
            continue
        rows = np.ascontiguousarray(_narrow(rows))
        words = rows.view(f"uint{8 * min(rows.itemsize, 4)}").astype(np.uint32, copy=False)
        mixed = words >> 16  # Otherwise, changes of sign would cancel in pairs.
        mixed ^= words
        total = total * _ODD + np.einsum("ij,j->i", mixed, _factors(words.shape[1])) + np.uint32(words.shape[1])
    return total


def _sampled(stacked: Any) -> Any:
    size = math.prod(stacked.shape[1:])
    return stacked.reshape(len(stacked), size)[:, :: _stride(size)]


def _sample_of(leaf: Any) -> np.ndarray:
    """For a leaf that is on a device, or may be anything. Only the sample comes to the host."""
    if not isinstance(leaf, jax.Array):
        is_numeric = isinstance(leaf, int | float) or hasattr(leaf, "__array__")
        return _sampled(np.asarray(leaf if is_numeric else ())[None])[0]
    with jax.transfer_guard("allow"), jax.set_mesh(None):
        leaf = _tree.bits(leaf if leaf.is_fully_addressable else leaf.addressable_data(0))
        if leaf.size <= MOST_VALUES or leaf.sharding.num_devices > 1:
            return _sampled(np.asarray(leaf)[None])[0]
        return np.asarray(leaf.ravel()[:: _stride(leaf.size)])


def _stride(size: int) -> int:
    """It is odd, so that it does not fall on the same few columns of every row."""
    return -(-size // MOST_VALUES) | 1


def _narrow(array: np.ndarray) -> np.ndarray:
    """Returns it in the dtype that a step would see."""
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


@functools.lru_cache(64)
def _factors(count: int) -> np.ndarray:
    # Unlike `Generator`, `RandomState` promises the same stream in every NumPy release.
    return np.random.RandomState(0).randint(2**32, size=count, dtype=np.uint32) | np.uint32(1)
