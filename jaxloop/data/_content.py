"""Tells whether data that the script holds in memory is the data that a run was saved with.

Floats are compared with a tolerance, since another machine may round them otherwise when it prepares them.
"""

import collections
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._state import _batches
from jaxloop._util import _tree
from jaxloop.data._loader import loader_of
from jaxloop.data._prefetch import unwrapped
from jaxloop.types import Batch, Dataset, Position

Content = Mapping[str, Any]
"""Checkpoints hold these keys, of which each is optional.

- "order": what settles the order of an epoch, in words;
- "parts": for the arrays of an `ArrayLoader`, or for the batches 1, 2, 3 to 4, 5 to 8 and so on of a list: the number
  of batches, and a summary of each leaf.
"""

_MOST_VALUES = 2**20
_MOST_BATCHES = 1024
_LEAST_TOLERANCE = 1e-5


def of(dataset: Dataset) -> Content | None:
    """Returns None for data that may be new each time, such as that of a function."""
    dataset = unwrapped(dataset)
    if loader := loader_of(dataset):
        return {"order": loader.order_name, "parts": [[0, list(map(_summary_of_rows, loader.columns))]]}
    if type(dataset) in (list, tuple):
        return {"parts": _parts_of(dataset)}
    batch_size = getattr(dataset, "batch_size", None)
    is_torchs = any(kind.__module__.startswith("torch.") for kind in type(dataset).__mro__)
    return {"order": f"batches of {batch_size}"} if is_torchs and batch_size else None


def change_in(content: Content | None, position: Position) -> str | None:
    """Says how the data differs from that of the position, if it is known to."""
    if content is None or not position.taken:
        return None
    saved = position.content or {}
    if "parts" in saved and "parts" in content and not _are_alike(saved["parts"], content["parts"]):
        return "its values are not those that the run was saved with"
    if not position.last and "order" in content and saved_order(position) not in (None, content["order"]):
        return f"the run was saved in mid-epoch with {saved_order(position)}, but now has {content['order']}"
    return None


def saved_order(position: Position) -> str | None:
    if position.content:
        return position.content.get("order")
    is_array_loaders = isinstance(position.state, dict) and position.state.keys() == {"epoch", "row", "order"}
    return position.state["order"] if is_array_loaders else None


def _parts_of(batches: Sequence[Batch]) -> list[Any]:
    """The parts double in length, so that a list which was only made longer has the same ones."""
    parts = []
    start = 0
    values = 0
    while start < min(len(batches), _MOST_BATCHES) and values < 4 * _MOST_VALUES:
        group = batches[start : max(1, 2 * start)]
        columns = collections.defaultdict(list)
        for batch in group:
            for index, array in enumerate(_arrays_in(batch)):
                columns[index].append(array.ravel())
                values += array.size
        parts.append([len(group), [_summary(np.concatenate(column)) for column in columns.values()]])
        start += len(group)
    return parts


def _arrays_in(batch: Batch) -> Iterable[np.ndarray]:
    """The order of a dict's keys may differ between launches."""
    if isinstance(batch, dict):
        for key in sorted(batch, key=str):
            yield from _arrays_in(batch[key])
        return
    for leaf in _batches.raw_leaves(batch):
        is_readable = isinstance(leaf, jax.Array) and leaf.is_fully_addressable and not _tree.is_key(leaf)
        if is_readable or isinstance(leaf, np.ndarray | np.generic | int | float):
            array = np.asarray(jax.device_get(leaf))
            if array.dtype.kind not in "OSUMm":
                yield array.flat[:: math.ceil(array.size / _MOST_VALUES) or 1]


def _summary_of_rows(column: np.ndarray) -> list[Any]:
    rows = column[:: math.ceil(column.size / _MOST_VALUES) or 1]
    return _summary(rows.flat[:_MOST_VALUES] if column.dtype.kind not in "OSUMm" else np.empty(0), column.shape)


def _summary(values: np.ndarray, shape: tuple[int, ...] | None = None) -> list[Any]:
    """Returns a checksum of the shape and of any integers; then a weighted sum of any floats, and its tolerance."""
    checksum = zlib.crc32(repr(shape or values.shape).encode())
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return [zlib.crc32(values.astype(np.int64).tobytes(), checksum), 0.0, 0.0]
    share = max(_LEAST_TOLERANCE, float(jnp.finfo(values.dtype).eps))
    wide = np.nan_to_num(values.real.astype(np.float64), nan=0.5, posinf=0.25, neginf=-0.25).clip(-1e100, 1e100)
    weights = np.random.RandomState(0).uniform(-1, 1, len(wide))
    return [checksum, float(wide @ weights), share * float(np.linalg.norm(wide))]


def _are_alike(saved: list[Any], parts: list[Any]) -> bool:
    for (old_count, old_leaves), (count, leaves) in zip(saved, parts, strict=False):
        if old_count != count:
            return bool(old_count and count)  # A list may have grown, but not into an `ArrayLoader`.
        if len(old_leaves) != len(leaves):
            return False
        for (old_checksum, old_sum, old_tolerance), (checksum, total, tolerance) in zip(
            old_leaves, leaves, strict=True
        ):
            if old_checksum != checksum or abs(old_sum - total) > max(old_tolerance, tolerance):
                return False
    return True
