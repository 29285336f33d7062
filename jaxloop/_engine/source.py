"""Reads a training dataset over epochs, and knows its place in it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from jaxloop.data import ArrayLoader

_NOTHING = object()


def check_dataset(name: str, dataset: Any) -> None:
    iterable = hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__") or callable(dataset)
    if isinstance(dataset, Mapping | str) or not iterable:
        raise TypeError(
            f"`{name}` must be an iterable of batches, or a function that returns one; got "
            f"{'None' if dataset is None else 'a ' + type(dataset).__name__}. "
            "For arrays, use `data.ArrayLoader(arrays, batch_size)`."
        )


def opened(dataset: Any, epoch: int | None = None) -> Any:
    """Returns the iterable itself, set to `epoch` if it knows of epochs."""
    if callable(dataset) and not hasattr(dataset, "__iter__"):
        dataset = dataset()
        check_dataset("dataset()", dataset)
    if epoch is not None and hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return dataset


def is_endless(dataset: Any) -> bool:
    return isinstance(dataset, ArrayLoader) and dataset.repeat


def length_of(dataset: Any) -> int | None:
    """Returns the number of batches in one pass, if the dataset tells."""
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, OverflowError):  # Some loaders have a `__len__` that works only at times.
        return None


@dataclasses.dataclass(slots=True)
class Mark:
    """The place in the data just after a batch.

    Attributes:
        epoch: The batch's epoch, counted from 0.
        taken: How many batches of that epoch were taken, this one included.
        last: Whether the batch ended its epoch. Set once the next one has been asked for.
    """

    epoch: int = 0
    taken: int = 0
    last: bool = False

    @property
    def epochs(self) -> int:
        return self.epoch + self.last


class Source:
    """An iterator over all epochs of a dataset.

    Attributes:
        mark: The place after the batch that was handed out last.
        epochs: The number of epochs at which to end, or None for one pass.
        pause: Raise `StopIteration` at the end of this epoch, if not None.
    """

    def __init__(self, dataset: Any, epochs: int | None, first_epoch: int = 0) -> None:
        self.dataset = dataset
        self.epochs = epochs
        self.pause: int | None = None
        self.mark = self._read_mark = Mark(first_epoch)
        self._first_epoch = first_epoch
        self.handed_out = 0
        self._iterator: Iterator[Any] | None = None
        self._held: Any = _NOTHING
        self._length = len(dataset) if isinstance(dataset, ArrayLoader) else None

    @property
    def counts_epochs(self) -> bool:
        return self.epochs is not None or self._length is not None

    def __iter__(self) -> "Source":
        return self

    def __next__(self) -> Any:
        mark = self._read_mark
        if self._held is _NOTHING and self._iterator is not None and not mark.last:  # Mid-epoch: the hot path.
            batch = next(self._iterator, _NOTHING)
            if batch is not _NOTHING:
                self.mark = self._read_mark = Mark(mark.epoch, mark.taken + 1, mark.taken + 1 == self._length)
                self.handed_out += 1
                return batch
            mark.last = True
        if not self.has_next() or (self.pause is not None and self._read_mark.epoch > self.pause):
            raise StopIteration
        batch, self._held, self.mark = self._held, _NOTHING, self._read_mark
        self.handed_out += 1
        return batch

    def has_next(self) -> bool:
        """Reads one batch ahead, which also shows whether the one before it ended an epoch."""
        while self._held is _NOTHING:
            before = self._read_mark
            epoch, taken = (before.epoch + 1, 0) if before.last else (before.epoch, before.taken)
            if not self._reads(epoch):
                return False
            if before.last or self._iterator is None:
                self._iterator = iter(opened(self.dataset, epoch))
            try:
                self._held = next(self._iterator)
            except StopIteration:
                if not taken:
                    raise ValueError(_no_batches(epoch - self._first_epoch)) from None
                before.last = True
            else:
                self._read_mark = Mark(epoch, taken + 1, taken + 1 == self._length)
        return True

    def _reads(self, epoch: int) -> bool:
        if self.epochs is not None:
            return epoch < self.epochs
        return epoch == self._first_epoch or is_endless(self.dataset)


def _no_batches(epoch: int) -> str:
    if epoch == 0:
        return "`train_dataset` gave no batches: it is empty, or an iterator that is already spent."
    return (
        f"`train_dataset` gave no batches in epoch {epoch + 1}. An iterator can be read only once: pass a list, "
        "a loader, or a function that returns a new iterator."
    )
