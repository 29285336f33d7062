"""Notices when a dataset that is resumed does not give the batches that it gave before."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._adapt import _datasets
from jaxloop._state import _batches
from jaxloop._util import _tree
from jaxloop.types import Batch

Landmarks = Mapping[str, Any]
"""What a position keeps of the batches. Checkpoints hold these keys.

- "origin" and "first": checksums of the first batch of epoch 0, and of the current epoch;
- "marks": checksums of the batches 2, 4, 8 and so on of the current epoch;
- "moves": whether the dataset's state changed with each batch, and "stalled": for how many it has not since a resume;
- "rows": the size of a batch, or None if that varies;
- "shapes": a description of such a batch, for messages;
- "generator": the state of a `StatefulDataLoader`'s own generator, if it was given one.
"""

BATCHES_TO_WATCH = 8
"""How many batches of a run show whether their size varies."""

_VALUES_PER_LEAF = 1024


class Doubt(NamedTuple):
    """Why a resume is not exact, and what to do about it."""

    reason: str
    advice: str


OTHER_ORDER = Doubt(
    "the dataset does not give the batches that it would have given without the restart",
    "That is fine for fresh random data. To make it exact, make it a class that seeds by the epoch in a "
    "`set_epoch(n)`, or that has `get_state` and `set_state`",
)


def at_first_batch(before: Landmarks | None, batch: Batch, epoch: int) -> Landmarks:
    """Returns the landmarks of an epoch that begins with `batch`."""
    first = checksum(batch)
    if before is None or "first" not in before:
        return {**(before or {}), "origin": None if epoch else first, "first": first, **_size_of(batch)}
    return {**before, "first": first, "marks": []}


def with_mark(before: Landmarks | None, batch: Batch, number: int) -> Landmarks | None:
    """Adds the checksum of a batch whose number in the epoch is a power of two, if those before it are there."""
    marks = (before or {}).get("marks", [])
    if before is None or number != 2 ** (len(marks) + 1):
        return before
    return {**before, "marks": [*marks, checksum(batch)]}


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
        doubt: Called if the size has changed since then.
    """

    def __init__(self, is_resumed: bool, doubt: Callable[[Doubt], None]) -> None:
        self._doubt = doubt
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
        self._doubt(_of_other_size(landmarks, size["shapes"]))
        return {**landmarks, **size}


class StallWatch:
    """Notices a dataset whose state moved with each batch, but no longer does once it has been restored.

    Attributes:
        is_active: Whether it has more to see.
    """

    def __init__(self, is_resumed: bool) -> None:
        self.is_active = True
        self._is_resumed = is_resumed
        self._count = 0

    def see(self, landmarks: Landmarks | None, old_state: Any, state: Any) -> Landmarks | None:
        """Returns the landmarks after a batch."""
        self._count += 1
        landmarks = landmarks or {}
        has_moved = not _datasets.is_same_state(old_state, state)
        if not (self._is_resumed and landmarks.get("moves")):
            # The first batch has nothing to be compared with.
            self.is_active = self._count < 3 and (has_moved or self._count == 1)
            return {**landmarks, "moves": has_moved} if self._count > 1 else landmarks
        if not has_moved:
            return {**landmarks, "stalled": landmarks.get("stalled", 0) + 1}
        self.is_active = self._count == 1  # A restore may have set the state back once.
        return {**landmarks, "stalled": 0}


def stalled_batches(landmarks: Landmarks | None) -> int:
    return (landmarks or {}).get("stalled", 0)


def compared(saved: Landmarks, batch: Batch, number: int) -> tuple[Landmarks, Doubt | None]:
    """Compares a batch that is read again, whose number in the epoch is a power of two. Also returns new landmarks."""
    expected = [saved.get("first"), *saved.get("marks", ())][number.bit_length() - 1 :]
    found = checksum(batch)
    if not expected or expected[0] in (None, found):
        return saved, None
    if number > 1:
        return {**saved, "marks": []}, OTHER_ORDER
    size = _size_of(batch)
    if saved["rows"] not in (None, size["rows"]):
        return {**saved, "first": found, "marks": [], **size}, _of_other_size(saved, size["shapes"])
    return {**saved, "first": found, "marks": []}, OTHER_ORDER


def _of_other_size(saved: Landmarks, shapes: str) -> Doubt:
    return Doubt(
        f"the run was saved with batches of the shape {saved['shapes']}, and now gets {shapes}",
        "If the dataset's position counts batches, the rest of this epoch skips or repeats examples. An `ArrayLoader` "
        "counts rows",
    )
