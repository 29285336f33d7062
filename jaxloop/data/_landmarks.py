"""Notices when a dataset that is resumed does not give the batches that it gave before."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop._state import _batches
from jaxloop._util import _tree
from jaxloop.types import Batch

Landmarks = Mapping[str, Any]
"""What a position keeps of the batches. Checkpoints hold these keys.

- "origin" and "first": checksums of the first batch of epoch 0, and of the current epoch;
- "rows": the size of a batch, or None if that varies;
- "shapes": a description of such a batch, for messages;
- "generator": the state of a `StatefulDataLoader`'s own generator, if it was given one.
"""

BATCHES_TO_WATCH = 8
"""How many batches of a run show whether their size varies."""

_VALUES_PER_LEAF = 1024


def at_first_batch(before: Landmarks | None, batch: Batch, epoch: int) -> Landmarks:
    """Returns the landmarks of an epoch that begins with `batch`."""
    first = checksum(batch)
    if before is None or "first" not in before:
        return {"origin": None if epoch else first, "first": first, **_size_of(batch)}
    return {**before, "first": first}


def checksum(batch: Batch) -> int:
    """Covers the shapes, and a sample of the numbers."""
    total = 0  # A sum, since the order of a dict's keys may differ between launches.
    for leaf in _batches.raw_leaves(batch):
        is_readable = getattr(leaf, "is_fully_addressable", True) and not getattr(leaf, "requires_grad", False)
        if isinstance(leaf, int | float | str | bytes):
            total += zlib.crc32(repr(leaf).encode())
        elif hasattr(leaf, "__array__") and is_readable:
            total += zlib.crc32(_sample_of(leaf))
    return total


def _sample_of(leaf: Any) -> bytes:
    try:
        array = np.asarray(jax.device_get(leaf))
    except TypeError:  # A random key, or a tensor that NumPy cannot read.
        return b""
    values = b"" if array.dtype.hasobject else array.flat[:: max(1, array.size // _VALUES_PER_LEAF)].tobytes()
    return repr(array.shape).encode() + values


def _size_of(batch: Batch) -> dict[str, Any]:
    shapes = [str(tuple(leaf.shape)) for leaf in _batches.raw_leaves(batch) if hasattr(leaf, "shape")]
    return {"rows": _batches.rows_of(batch), "shapes": _tree.some(shapes, separator=", ")}


class SizeWatch:
    """Compares the first batches that are read with the size in the landmarks.

    Args:
        is_resumed: Whether the landmarks are of an earlier run, whose position the dataset has been set to.
    """

    def __init__(self, is_resumed: bool) -> None:
        self._is_resumed = is_resumed
        self._previous: dict[str, Any] | None = None

    def see(self, landmarks: Landmarks, batch: Batch, starts_epoch: bool) -> Landmarks:
        """Returns the landmarks after this batch. An epoch's last batch may be short, so a small one proves nothing."""
        size = _size_of(batch)
        previous = self._previous
        self._previous = size
        rows = landmarks["rows"]
        if rows is None or size["rows"] is None:
            return landmarks
        if size["rows"] <= rows:
            if starts_epoch or previous is None:
                return landmarks
            if self._is_resumed and size["rows"] == rows:
                return landmarks  # The batch before was short, and ended an epoch that the dataset does not mark.
            size = previous  # It did not end an epoch, so its size counts.
        is_resumed = self._is_resumed
        self._is_resumed = False
        if size["rows"] == rows:
            return landmarks
        if not is_resumed:
            return {**landmarks, "rows": None}
        warn_of_other_size(landmarks, size["shapes"])
        return {**landmarks, **size}


def check_first_batch(saved: Landmarks, batch: Batch) -> Landmarks:
    """Warns unless the epoch that is fast-forwarded begins as it did. Returns its landmarks now."""
    size = _size_of(batch)
    first = checksum(batch)
    if first == saved["first"]:
        return saved
    if saved["rows"] not in (None, size["rows"]):
        warn_of_other_size(saved, size["shapes"])
        return {**saved, "first": first, **size}
    warn_of_other_order()
    return {**saved, "first": first}


def warn_of_other_size(saved: Landmarks, shapes: str) -> None:
    logging.warning(
        "The run was saved with batches of the shape %s, and now gets %s. If the dataset's position counts batches, "
        "the rest of this epoch skips or repeats examples. An `ArrayLoader` counts rows.",
        saved["shapes"],
        shapes,
    )


def warn_of_other_order() -> None:
    logging.warning(
        "The dataset does not give the batches that it would have given without the restart, so this run is not "
        "exact. If it shuffles anew on each pass, give it a `set_epoch(n)` that seeds the order, or `get_state` and "
        "`set_state`."
    )
