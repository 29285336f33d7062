"""The training data as one iterator that knows its place."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

from jaxloop._adapt import _datasets
from jaxloop._state import _batches
from jaxloop._util import _checks, _json, _repr
from jaxloop.data import _content, _reader
from jaxloop.data._epochs import END, EpochReader
from jaxloop.data._prefetch import unwrapped
from jaxloop.types import Batch, Dataset, Finding, Holder, Position


class Buffer(Protocol):
    """Where a loop keeps what it has read ahead."""

    @property
    def has_waiting(self) -> bool: ...


_Buffer = TypeVar("_Buffer", bound=Buffer)


class Stream:
    """An iterator over all epochs of a dataset, whose position can be saved and restored.

    The position is that of the last batch that was used, however far a loop has read ahead. It holds the state of
    the dataset or its iterator, if either has `get_state` and `set_state`, or `state_dict` and `load_state_dict`.

    A dataset may declare further abilities:

    - `set_epoch(n)`, which is called before each epoch. Without it, that of its `sampler`, `batch_sampler` and
      `dataset` is called, as a PyTorch `DataLoader` needs;
    - `is_fixed = True`, if its batches do not depend on the training, so that a loop may read ahead of your code;
    - `is_endless = True`, if it repeats without end;
    - `marks_epochs = True`, if its iterator has `ends_epoch()`, which says whether the last batch ended an epoch;
    - `position_is_global = True`, if its state holds for any number of processes.

    Args:
        dataset: An iterable of batches, or a function that returns one.
        epochs: How often to go through it. By default once, or without end if it repeats.
        fast_forward: Bring a dataset that has no state to its position by skipping batches.
        track_state: Read the dataset's state after each batch. Turn it off if the position is never saved.

    Example:
        >>> import jaxloop as jl
        >>> stream = jl.data.Stream([1, 2, 3], epochs=2)
        >>> next(stream), next(stream)
        (1, 2)
        >>> resumed = jl.data.Stream([1, 2, 3], epochs=2)
        >>> resumed.set_state(stream.get_state())
        >>> list(resumed)
        [3, 1, 2, 3]
    """

    def __init__(
        self, dataset: Dataset, epochs: int | None = None, *, fast_forward: bool = True, track_state: bool = True
    ) -> None:
        _datasets.check("dataset", dataset)
        self._dataset = dataset
        self._fast_forward = fast_forward
        self._track_state = track_state
        self._content = _content.of(dataset) if track_state else None
        self._findings: list[Finding] = []
        self._is_lent = False
        self._is_at_start = True
        self._first_position = Position()
        if isinstance(dataset, Iterator):
            self.remember_start()
        self._gaps: dict[int, int] = {}
        self._show_left_out: Callable[[Batch, Position], None] = lambda batch, position: None
        self._reopen(Position())
        self.limit_epochs(epochs)

    def __repr__(self) -> str:
        return _repr.of(self, dataset=self._dataset, epoch=self._position.epoch, taken=self._position.taken)

    def _reopen(self, position: Position) -> None:
        self._gaps = {serial - position.serial: count for serial, count in self._gaps.items()}
        position = dataclasses.replace(position, serial=0)
        self._reader = EpochReader(
            self._dataset,
            position,
            self._content,
            self._findings,
            track_state=self._track_state,
            fast_forward=self._fast_forward,
        )
        # Three places, each at or after the one before: after the last batch that was used, that was handed out, and
        # that was read (`_reader.newest`, ahead by a batch that was peeked at). Equal places are the same object.
        self._position = position
        self._read_position = position
        self._peeked: Batch = END
        self._buffer_owner: object = None
        self._buffer: Any = None

    @property
    def dataset(self) -> Dataset:
        """The dataset, as it was given."""
        return self._dataset

    @property
    def epochs(self) -> int | None:
        """The number of epochs at which the stream ends."""
        return self._epochs

    @property
    def is_endless(self) -> bool:
        """Whether it is known never to end."""
        return self._epochs is None and _datasets.is_endless(self._dataset)

    @property
    def is_fixed(self) -> bool:
        """Whether the dataset declares that its batches do not depend on the training."""
        return _datasets.is_fixed(self._dataset)

    @property
    def counts_epochs(self) -> bool:
        """Whether it can tell where epochs end."""
        is_declared = getattr(self._dataset, "marks_epochs", False) is True or hasattr(self._dataset, "ends_epoch")
        return self._epochs is not None or is_declared or self._reader.marks_epochs

    @property
    def position(self) -> Position:
        """The place after the last batch that was used."""
        return self._position

    @property
    def first_position(self) -> Position:
        """Internal. The place before the first batch."""
        return self._first_position

    @property
    def is_at_start(self) -> bool:
        """Internal. Whether it has neither been read nor positioned."""
        return self._is_at_start and not self._reader.has_started

    def remember_start(self) -> None:
        """Internal. Puts the state that the dataset has before it is read into `first_position`."""
        accessors = _datasets.accessors(self._dataset)
        if accessors and self._track_state and self._first_position.holder is None and self._is_at_start:
            holder: Holder = "iterator" if isinstance(self._dataset, Iterator) else "dataset"
            self._first_position = Position(holder=holder, state=_datasets.snapshot(accessors[0]()))

    def limit_epochs(self, epochs: int | None) -> None:
        """Internal. Sets `epochs`, a total."""
        epochs = _checks.optional_integer("epochs", epochs, minimum=0)
        dataset = self._dataset
        if epochs is not None and epochs > 1 and isinstance(dataset, Iterator) and not hasattr(dataset, "ends_epoch"):
            raise ValueError(
                f"{epochs} epochs read the data again, but a {type(unwrapped(dataset)).__name__} can be read only "
                "once. Pass a list, a loader, or a function that returns a new iterator."
            )
        self._epochs = epochs

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if not self._is_lent and self._read_position is not self._position:
            self._go_back()
        if self._gaps and self._read_position.serial + 1 in self._gaps:
            self.has_next()
        batch = self._reader.read(self._epochs) if self._peeked is END else self._peeked
        if batch is END:
            raise StopIteration
        self._peeked = END
        self._read_position = self._reader.newest
        if not self._is_lent:
            self._position = self._read_position
        return batch

    def has_next(self) -> bool:
        """Whether there is another batch. This reads it, which also shows whether the one before ended an epoch."""
        if self._peeked is END:
            # Before it is used, an evaluation may have the same loader refill its buffers.
            self._peeked = _batches.detached(self._reader.read(self._epochs))
        if self._gaps:
            self._pass_gap()
        return self._peeked is not END

    def leave_out(self, gaps: Mapping[int, int], show: Callable[[Batch, Position], None]) -> None:
        """Internal. Has batches passed over, as if the dataset lacked them, until the next `seek` or call of this.

        Args:
            gaps: How many to pass over once so many more have been used. `{0: 2}` leaves out the next two, or what
                is left of them by `position.passed`.
            show: Is called with each such batch, and the place after it.
        """
        here = self._position.serial
        self._show_left_out = show
        gaps = {here + distance: count for distance, count in gaps.items() if distance >= 0}
        if gaps == {serial: count for serial, count in self._gaps.items() if serial >= here}:
            return
        self._gaps = gaps
        if self._reader.newest is not self._position:
            self._go_back()
        if self._position.serial in self._gaps:
            self._pass_gap()
            self._position = self._reader.newest
            self._read_position = self._position
            self.has_next()  # This shows whether an epoch has ended with them.

    def check_can_go_back(self) -> None:
        """Internal. Raises a `ValueError` unless it can return to a position that it has been at."""
        if isinstance(self._dataset, Iterator) and self._first_position.holder is None:
            raise ValueError(
                f"A rollback reads the training data again, but a {type(unwrapped(self._dataset)).__name__} can be "
                "read only once. Pass a list, a loader, or a function that returns a new iterator."
            )
        has_state = _datasets.accessors(self._dataset) or _datasets.is_global(self._dataset)
        if not (self._fast_forward or has_state):
            raise ValueError("A rollback reads the training data again, which `fast_forward=False` rules out.")

    def change_since(self, position: Position) -> str | None:
        """Internal. Says how the dataset differs from the one that the position is of, if it is known to."""
        return _content.change_in(self._content, position)

    def take_findings(self) -> Sequence[Finding]:
        """Internal. Returns an empty list, to which it adds what it notices from now on about resuming the data."""
        self._findings.clear()
        return self._findings

    def check_state(self) -> None:
        """Internal. Raises a `TypeError` if a checkpoint could not hold the dataset's state as it was last read."""
        _json.encode(self._reader.newest.state, "the dataset's state")

    def get_state(self) -> dict[str, Any]:
        """Returns `position` as plain data."""
        return self._position.to_dict()

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Goes to a position that `get_state` returned."""
        self.seek(Position.from_dict(saved))

    def seek(self, position: Position) -> None:
        """Goes to a position, forwards or backwards. The dataset is opened there when the next batch is asked for."""
        self._is_at_start = False
        is_there = (position.epoch, position.taken) == (self._position.epoch, self._position.taken)
        stays = position is self._position or (is_there and self._reader.has_started and position.holder is None)
        if stays and not self._must_reopen():
            return
        self._check_can_reach(position)
        self._gaps = {}
        self._reopen(position)

    def bookmark(self) -> Position:
        """Internal. Returns `position` for a stream over a copy of the dataset, or perhaps over other data."""
        return dataclasses.replace(self._position, content=_content.of(self._dataset), allows_change=True)

    def go_on_from(self, bookmark: Position) -> None:
        """Internal. Goes there, unless the data is known to be other. An iterator is read from where it is."""
        if not isinstance(self._dataset, Iterator) and not _content.change_in(_content.of(self._dataset), bookmark):
            self.seek(bookmark)

    # For a loop, which reads batches before it trains on them.

    @property
    def read_position(self) -> Position:
        """Internal. The place after the last batch that was handed out."""
        return self._read_position

    @property
    def num_skipped(self) -> int:
        """Internal. How many batches were read only to get to the last position that was sought."""
        return self._reader.num_skipped

    @property
    def num_ahead(self) -> int:
        """Internal. How many batches were handed out, and not yet used."""
        return self._read_position.serial - self._position.serial

    @property
    def has_waiting(self) -> bool:
        """Internal. Whether a loop holds batches, or a loader's error, that it has yet to get to."""
        return self._buffer is not None and self._buffer.has_waiting

    def may_have_next(self) -> bool:
        """Internal. Whether there is another batch, as far as can be told without reading one."""
        if self._peeked is not END:
            return True
        if self._is_at_declared_end() and self._epochs is None and not self.is_endless:
            return self.has_next()
        self.look_for_end_of_epoch(may_read=False)
        return not self._reader.is_over(self._epochs)

    def look_for_end_of_epoch(self, *, may_read: bool, keeps: bool = True) -> None:
        """Internal. Finds out whether the last batch handed out ended its epoch, without opening the next epoch.

        Args:
            may_read: Whether that may take the next batch from the dataset. Otherwise only its length can tell.
            keeps: Whether that batch must be copied, because it is not used at once.
        """
        place = self._read_position
        if self._epochs is None or place.last or self._peeked is not END or not place.taken:
            return
        if self._reader.knows_ends or not (may_read or self._is_at_declared_end()):
            return
        batch = self._reader.read(place.epoch + 1)
        self._peeked = _batches.detached(batch) if keeps or self._gaps else batch
        if self._gaps:
            self._pass_gap()

    def has_reached(self, epochs: float) -> bool:
        """Internal. Whether the batches so far complete that many epochs. If not, ask for the next one at once."""
        if self._read_position.epoch + 1 >= epochs:
            self.look_for_end_of_epoch(may_read=True, keeps=False)
        return self._read_position.epochs >= epochs

    def restore_dataset(self) -> None:
        """Internal. Gives the dataset its saved state now, for the user's code that runs before the next batch."""
        was_there = self._reader.newest is self._position
        self._reader.restore(self._epochs)
        if was_there:
            self._position = self._read_position = self._reader.newest

    def reread_state(self, *, of_next_batch: bool = False) -> None:
        """Internal. Has a position hold what the user's code has done to the dataset, unless later batches were read.

        Args:
            of_next_batch: That code ran between the reading of a batch and its step. Otherwise it is `position`.
        """
        if of_next_batch and self.num_ahead == 1 and self._peeked is END:
            self._reader.reread_state(in_place=True)
        elif self._reader.newest is self._position:
            self._reader.reread_state(in_place=False)
            self._position = self._read_position = self._reader.newest

    @contextlib.contextmanager
    def lent_to(self, owner: object, make_buffer: Callable[[], _Buffer]) -> Iterator[_Buffer]:
        """Internal. Within a `with` block, a batch counts as used only once `consume` says so.

        Args:
            owner: The reader. If another one has read ahead, the stream first goes back to `position`.
            make_buffer: Makes the place where the owner keeps batches. The stream holds on to that between blocks,
                and drops it when it moves.
        """
        if owner is not self._buffer_owner:
            if self.num_ahead:
                self._go_back()
            self._buffer_owner = owner
            self._buffer = make_buffer()
        self._is_lent = True
        try:
            yield self._buffer
        finally:
            self._is_lent = False

    def check_reader(self) -> None:
        """Internal. Raises if `prefetch` is reading this stream for a loop, which would lose track of the position."""
        if _reader.is_this_thread():
            raise ValueError(
                "`prefetch` in a loop's hook would skip batches. Wrap `train_dataset`, or the dataset that the "
                "`Stream` is given, in it instead."
            )

    def consume(self, position: Position) -> None:
        """Internal. Counts the batches up to a `read_position` as used."""
        self._position = position

    def _must_reopen(self) -> bool:
        """After an error, only an iterator object that was given as the dataset is trusted to go on."""
        is_reusable = isinstance(self._dataset, Iterator) and not isinstance(unwrapped(self._dataset), Generator)
        return self._reader.has_failed and not is_reusable

    def _is_at_declared_end(self) -> bool:
        return self._read_position.taken == _datasets.length_of(self._dataset)

    def _pass_gap(self) -> None:
        """Reads past the batches that are left out after the newest. The place after them stands for that batch's."""
        while (used := self._reader.newest).passed < self._gaps.get(used.serial, 0):
            batch = self._reader.read(self._epochs)
            if batch is END:
                return
            self._reader.newest.follow_on(used)
            self._show_left_out(batch, self._reader.newest)

    def _go_back(self) -> None:
        self._check_can_reach(self._position)
        self._reopen(self._position)

    def _check_can_reach(self, position: Position) -> None:
        is_spent = isinstance(self._dataset, Iterator) and self._reader.has_started and position.holder is None
        if is_spent and self._fast_forward:
            where = "has failed" if self._reader.has_failed else f"is at batch {self._read_position.taken}"
            raise ValueError(
                f"The run is to go on from batch {position.taken} of the training data, but this iterator {where}, and "
                "cannot go back. Pass a new one."
            )
