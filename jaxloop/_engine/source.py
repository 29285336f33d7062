"""Reads a training dataset over epochs, and knows its place in it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
from absl import logging

from jaxloop._util._datasets import accessors, opened, snapshot
from jaxloop.data import ArrayLoader
from jaxloop.data._prefetch import unwrapped
from jaxloop.errors import CheckpointError

_NOTHING = object()


def is_endless(dataset: Any) -> bool:
    return _is_loader(dataset) and unwrapped(dataset).repeat


def _is_loader(dataset: Any) -> bool:
    return isinstance(unwrapped(dataset), ArrayLoader)


def check_ends(dataset: Any, num_steps: int | None) -> None:
    if num_steps is None and is_endless(dataset):
        raise ValueError("The dataset repeats without end. Give `num_steps`, or use `repeat=False`.")


@dataclasses.dataclass(slots=True)
class Mark:
    """The place in the data just after a batch.

    Attributes:
        epoch: The batch's epoch, counted from 0.
        taken: How many batches of that epoch were taken, this one included.
        last: Whether the batch ended its epoch. Set once the next one has been asked for.
        holder: "iterator" or "dataset", whichever has a state of its own; None if neither.
        state: That state. It is read at once, as the live one runs ahead with the reading.
    """

    epoch: int = 0
    taken: int = 0
    last: bool = False
    holder: str | None = None
    state: Any = None

    @property
    def epochs(self) -> int:
        return self.epoch + self.last


@dataclasses.dataclass(slots=True)
class ForeignMark(Mark):
    """Process 0's place in a job that had another number of processes."""

    processes: int = 1


class Source:
    """An iterator over all epochs of a dataset, from `start` on.

    Attributes:
        mark: The place after the batch that was handed out last.
        epochs: The number of epochs at which to end, or None for one pass.
    """

    def __init__(
        self, dataset: Any, epochs: int | None, start: Mark, *, with_states: bool = False, fast_forward: bool = True
    ) -> None:
        self.dataset = dataset
        self.epochs = epochs
        if epochs is None and not is_endless(dataset):
            start.last = False  # The data may have been made longer since it ended.
        self.mark = self._read_mark = start
        self.said_ahead = False
        self._first_epoch = start.epoch
        self._with_states, self._fast_forward = with_states, fast_forward
        self._iterator: Any = None
        self._held: Any = _NOTHING
        self._holder: str | None = None
        self._length: int | None = None
        self._get_state: Callable[[], Any] | None = None
        self._is_loader = _is_loader(dataset)

    @property
    def counts_epochs(self) -> bool:
        return self.epochs is not None or self._is_loader

    def __iter__(self) -> "Source":
        return self

    def __next__(self) -> Any:
        if self._held is _NOTHING and not self.has_next():
            raise StopIteration
        batch, self._held, self.mark = self._held, _NOTHING, self._read_mark
        return batch

    def has_next(self) -> bool:
        """Reads one batch ahead, which also shows whether the one before it ended an epoch."""
        while self._held is _NOTHING:
            before, resumed = self._read_mark, False
            if before.last or self._iterator is None:
                if not self._reads(before.epochs):
                    return False
                # Even at an epoch's end, a saved state may hold what shuffles the next one.
                carries_over = before.holder is not None and not isinstance(before, ForeignMark)
                if resumed := bool(self._iterator is None and before.taken and (carries_over or not before.last)):
                    self._resume(before)
                else:
                    self._open(opened(self.dataset, before.epochs))
            epoch, taken = before.epochs, 0 if before.last else before.taken
            self._held = next(self._iterator, _NOTHING)
            if self._held is not _NOTHING:
                last = self._is_loader and self._iterator.ends_epoch()
                last = last or taken + 1 == self._length
                self._read_mark = Mark(epoch, taken + 1, last, self._holder, self._get_state and self._get_state())
            elif taken:
                before.last = True
            elif not (resumed and before.last):
                raise ValueError(_no_batches(epoch - self._first_epoch))
        return True

    def _reads(self, epoch: int) -> bool:
        if self.epochs is not None:
            return epoch < self.epochs
        return epoch == self._first_epoch or is_endless(self.dataset)

    def _open(self, iterable: Any) -> None:
        self._iterator = iter(iterable)
        self._is_loader |= _is_loader(iterable) and self.epochs is not None
        self._length = len(iterable) if type(unwrapped(iterable)) in (list, tuple) else None
        holders = {"iterator": self._iterator, "dataset": iterable} if self._with_states else {}
        self._holder = next((name for name, holder in holders.items() if accessors(holder)), None)
        self._get_state = None
        if self._holder is not None:
            get = accessors(holders[self._holder])[0]
            self._get_state = get if self._is_loader else lambda: snapshot(get())

    def _resume(self, mark: Mark) -> None:
        iterable = opened(self.dataset, mark.epoch)
        kind = type(unwrapped(iterable)).__name__
        # These two count the rows of the whole batch. Any other position is one in a shard that is gone.
        if isinstance(mark, ForeignMark) and kind not in ("ArrayLoader", "ElasticIterator"):
            logging.warning(
                "The checkpoint is of %d process(es), and this job has %d. The position in a %s does not carry over, "
                "so it is read from the start of the epoch, and the run is not exact. An `ArrayLoader` would be.",
                mark.processes,
                jax.process_count(),
                kind,
            )
            mark.taken = 0
            self._open(iterable)
            return
        if restored := mark.holder == "dataset" and bool(accessors(iterable)):
            _set_state(iterable, mark.state)
            opened(iterable, mark.epochs)
        self._open(iterable)
        if mark.holder == "iterator" == self._holder:
            _set_state(self._iterator, mark.state)
            if self._is_loader and self._iterator.ends_epoch():
                self._iterator = iter(())
        elif mark.last and not restored:
            self._iterator = iter(())
        elif not restored:
            self._skip(mark.taken)

    def _skip(self, count: int) -> None:
        if not self._fast_forward:
            logging.warning("The dataset has no saved state, and `fast_forward=False`: it is read from where it is.")
            return
        logging.warning("The dataset has no saved state, so it is fast-forwarded by %d batches.", count)
        if (found := sum(1 for _ in itertools.islice(self._iterator, count))) < count:
            raise ValueError(
                f"The run had taken {count} batches from `train_dataset`, but it now has only {found}. Pass the same "
                "data from its start; or, for data that goes on from there, `CheckpointSpec(fast_forward=False)`."
            )


def _set_state(holder: Any, state: Any) -> None:
    try:
        accessors(holder)[1](state)
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The saved data position, {state!r:.200}, does not fit this {type(unwrapped(holder)).__name__}: "
            f"{error!r}. Pass the same kind of dataset; or, to start on new data, restore the state and train into "
            "another directory."
        ) from error


def _no_batches(epoch: int) -> str:
    if epoch == 0:
        return "`train_dataset` gave no batches: it is empty, or an iterator that is already spent."
    return (
        f"`train_dataset` gave no batches in epoch {epoch + 1}. An iterator can be read only once: pass a list, "
        "a loader, or a function that returns a new iterator."
    )
