"""Reads a dataset through its epochs, from a given position on."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from absl import logging

from jaxloop._adapt import _datasets
from jaxloop.data import _content, _landmarks, _torch
from jaxloop.data._prefetch import unwrapped
from jaxloop.errors import CheckpointError
from jaxloop.types import Batch, Dataset, Finding, Holder, Position

END: Any = object()


class _OtherData(CheckpointError):
    """The dataset is not the one that the position belongs to."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The training data has changed: {reason}. Pass the same data; or, to go on with this from the start of an "
            'epoch, pass `CheckpointSpec(allow_changes=["data"])`.'
        )
        self.reason = reason


class EpochReader:
    """Opens the dataset for each epoch, and notes the position after each batch.

    Args:
        content: A summary of the dataset as the script gave it, if it has one.
        findings: Where to put what shows that a resume is not exact.

    Attributes:
        newest: The position after the last batch that was read.
        num_skipped: How many batches were read to get to the first position.
        has_failed: Whether the last read raised. A generator is then dead, and would seem to end its epoch.
    """

    def __init__(
        self,
        dataset: Dataset,
        start: Position,
        content: _content.Content | None,
        findings: list[Finding],
        *,
        track_state: bool,
        fast_forward: bool,
    ) -> None:
        self.newest = start
        self.num_skipped = 0
        self.has_failed = False
        self._dataset = dataset
        self._content = content
        self._findings = findings
        self._doubt = functools.partial(_report, findings)
        self._seeds = start.seeds
        self._seeded_pass: _torch.SeededPass | None = None
        self._stall_watch = _landmarks.StallWatch(is_resumed=False)
        self._first_epoch = start.epoch
        self._track_state = track_state
        self._fast_forward = fast_forward
        self._iterator: Any = None
        self._holder: Holder | None = None
        self._get_state: Callable[[], Any] | None = None
        self._ends_epoch: Callable[[], bool] | None = None
        self._length: int | None = None
        self._is_exhausted = False
        self._may_be_spent = False
        self._landmarks = start.landmarks
        self._size_watch = _landmarks.SizeWatch(is_resumed=False, doubt=self._doubt)
        self._has_exact_position = False
        self._generator: Any = None
        self._first_of_list: Batch = END

    @property
    def has_started(self) -> bool:
        return self._iterator is not None

    @property
    def marks_epochs(self) -> bool:
        return self._ends_epoch is not None

    @property
    def knows_ends(self) -> bool:
        """Whether a batch's position says at once if it ended its epoch."""
        return self._ends_epoch is not None or self._length is not None

    def is_over(self, epochs: int | None) -> bool:
        """Whether it has turned out that there is no further batch."""
        return self.has_started and self.newest.last and not self._wants_epoch(self.newest.epochs, epochs)

    def restore(self, epochs: int | None) -> None:
        """Gives a dataset the state of the first position now, rather than when its first batch is asked for."""
        position = self.newest
        if self.has_started or position.holder is None or position.processes is not None or not position.taken:
            return
        if self._wants_first_epoch(epochs):
            self._may_be_spent = self._start(epochs)

    def reread_state(self, *, in_place: bool) -> None:
        """Brings the dataset's state in `newest` up to date. An iterator that has ended no longer has a say."""
        if self._get_state is None or (self._is_exhausted and self._holder == "iterator"):
            return
        if not in_place:
            self.newest = dataclasses.replace(self.newest)
        self.newest.set_state(_datasets.snapshot(self._get_state(), self.newest.state))

    def read(self, epochs: int | None) -> Batch:
        """Returns the next batch, or `END` after that many epochs. None stands for one pass."""
        while True:
            before = self.newest
            may_be_spent = self._may_be_spent
            self._may_be_spent = False
            if self._iterator is None:
                if not self._wants_first_epoch(epochs):
                    return END
                may_be_spent = self._start(epochs)
                before = self.newest
            elif before.last:
                if not self._wants_epoch(before.epochs, epochs):
                    return END
                may_be_spent = may_be_spent or self._spans_epochs(epochs)
                if not may_be_spent:
                    self._open(_datasets.opened(self._dataset, before.epochs), before)

            self.has_failed = True
            batch = next(self._iterator, END)
            self.has_failed = False
            taken = 0 if before.last else before.taken
            if batch is not END:
                is_last = taken + 1 == self._length or (self._ends_epoch is not None and bool(self._ends_epoch()))
                state = self._get_state and _datasets.snapshot(self._get_state(), before.state)
                serial = before.serial + 1
                if self._track_state and (not taken or serial <= _landmarks.BATCHES_TO_WATCH):
                    self._note_landmarks(batch, before, starts_epoch=not taken)
                if self._holder is None:
                    if taken and not taken & (taken + 1) and self._track_state and self._length is None:
                        self._landmarks = _landmarks.with_mark(self._landmarks, batch, taken + 1)
                elif self._stall_watch.is_active and not self._has_exact_position:
                    self._landmarks = self._stall_watch.see(self._landmarks, before.state, state)
                if self._generator is not None:
                    self._landmarks = {**(self._landmarks or {}), "generator": self._generator.get_state()}
                self.newest = Position(
                    before.epochs,
                    taken + 1,
                    is_last,
                    self._holder,
                    state,
                    None,
                    serial,
                    self._landmarks,
                    0,
                    self._content,
                    self._seeds,
                )
                return batch
            self._is_exhausted = True
            if taken:
                before.end_epoch()
                if self._seeded_pass is not None:
                    before.note_next_seeds(self._seeded_pass.seeds())
            elif not (may_be_spent and before.last):
                raise ValueError(_no_batches(before.epochs - self._first_epoch))

    def _note_landmarks(self, batch: Batch, before: Position, starts_epoch: bool) -> None:
        if self._has_exact_position:
            return
        if starts_epoch and batch is not self._first_of_list:
            # With a list of one batch, each step begins an epoch.
            self._first_of_list = END if self._length is None else batch
            self._landmarks = _landmarks.at_first_batch(self._landmarks, batch, before.epochs)
        if self._landmarks and "rows" in self._landmarks and before.serial < _landmarks.BATCHES_TO_WATCH:
            self._landmarks = self._size_watch.see(self._landmarks, batch, starts_epoch)

    def _wants_first_epoch(self, epochs: int | None) -> bool:
        if self.newest.last and epochs is None and not _datasets.is_endless(self._dataset):
            self.newest = dataclasses.replace(self.newest, last=False)  # The data may have been made longer.
        return self._wants_epoch(self.newest.epochs, epochs)

    def _wants_epoch(self, epoch: int, epochs: int | None) -> bool:
        if epochs is not None:
            return epoch < epochs
        return epoch == self._first_epoch or _datasets.is_endless(self._dataset) or self._spans_epochs(epochs)

    def _spans_epochs(self, epochs: int | None) -> bool:
        """Whether the open iterator marks its epochs and is to be read on past them, rather than made anew."""
        if self._ends_epoch is None or self._is_exhausted:
            return False
        return isinstance(self._dataset, Iterator) or (epochs is None and not _datasets.is_endless(self._dataset))

    def _opened(self, epoch: int, epochs: int | None) -> Iterable[Batch]:
        """A script that passes a loader for one pass at a time sets the epoch of its sampler itself."""
        iterable = _datasets.opened(self._dataset)
        is_scripts_job = epochs is None and not epoch and not hasattr(iterable, "set_epoch")
        return iterable if is_scripts_job else _datasets.opened(iterable, epoch)

    def _open(self, iterable: Iterable[Batch], position: Position, *, repeats_pass: bool = False) -> None:
        """Begins the pass that follows the position, or the one that it lies in."""
        if self._track_state and self._fast_forward and _torch.is_loader(iterable):
            seeds = (position.seeds or {}).get("this" if repeats_pass else "next")
            self._iterator = self._seeded_pass = _torch.SeededPass(iterable, seeds, is_first=self._iterator is None)
            self._seeds = {"this": self._seeded_pass.first_seeds}
        else:
            self._iterator = iter(iterable)
            self._seeds = None
        self._is_exhausted = False
        self._ends_epoch = getattr(self._iterator, "ends_epoch", None)
        inner = unwrapped(iterable)
        self._length = len(inner) if type(inner) in (list, tuple) else None
        self._has_exact_position = _datasets.is_global(iterable)
        self._holder = None
        self._get_state = None
        if self._track_state:
            holders: dict[Holder, object] = {"iterator": self._iterator, "dataset": iterable}
            for name, holder in holders.items():
                if accessors := _datasets.accessors(holder):
                    self._holder = name
                    self._get_state = accessors[0]
                    self._generator = _datasets.unsaved_generator(inner)
                    break

    def _start(self, epochs: int | None) -> bool:
        """Opens the dataset at `newest`, unless it has changed. Returns whether that lies within a pass."""
        position = self.newest
        try:
            if change := _content.change_in(self._content, position):
                raise _OtherData(change)
            return self._start_at(position, epochs)
        except _OtherData as error:
            self._iterator = None
            if not position.allows_change:
                raise
            reason = f"the training data has changed: {error.reason}"
        self._findings.append(Finding("changed", reason))
        content = self._content or {}
        if "order" in content and position.holder == "iterator" and _content.saved_order(position) == content["order"]:
            logging.warning("It is allowed that %s. The epoch goes on at the same row.", reason)
            return self._start_at(position, epochs)
        logging.warning("It is allowed that %s. It is read from the start of an epoch.", reason)
        self.newest = Position(position.epochs, serial=position.serial)
        self._landmarks = None
        return self._start_at(self.newest, epochs)

    def _start_at(self, position: Position, epochs: int | None) -> bool:
        # Even at an epoch's end, a saved state may hold what shuffles the next one.
        has_own_state = position.holder is not None and position.processes is None
        is_within_a_pass = has_own_state or not position.last or isinstance(self._dataset, Iterator)
        if position.taken and is_within_a_pass:
            self._resume(position, epochs)
            return True
        if not position.taken and position.holder == "dataset":
            _set_state(self._dataset, position.state)
        iterable = self._opened(position.epochs, epochs)
        self._open(iterable, position)
        if not position.taken and position.holder == "iterator" and isinstance(self._dataset, Iterator):
            _set_state(self._iterator, position.state)
        can_be_told = (
            type(self._dataset) in (list, tuple) or self._holder or position.seeds or _datasets.epoch_setters(iterable)
        )
        if position.taken and position.landmarks and not can_be_told:
            self._check_next_epoch(position, position.landmarks)
        elif position.landmarks and not position.serial:
            self._landmarks = None  # The size of the batches may change between epochs, and nothing is lost.
        return False

    def _check_next_epoch(self, position: Position, saved: _landmarks.Landmarks) -> None:
        """Warns if the dataset shuffles anew on each pass, and has begun again with the order of epoch 0."""
        if self._first_checksum() != saved["origin"]:
            return
        first = saved["first"]
        if position.epoch == 0:  # Only a second pass shows whether the order changes.
            self._open(_datasets.opened(self._dataset, position.epochs), position)
            first = self._first_checksum()
        if first != saved["origin"]:
            self._doubt(_landmarks.OTHER_ORDER)

    def _first_checksum(self) -> int | None:
        """Looks at the next batch, and puts it back."""
        head = list(itertools.islice(self._iterator, 1))
        self._iterator = itertools.chain(head, self._iterator)
        return _landmarks.checksum(head[0]) if head else None

    def _resume(self, position: Position, epochs: int | None) -> None:
        if not position.last and (stalled := _landmarks.stalled_batches(position.landmarks)):
            raise _OtherData(
                f"since the last resume, its saved position has not moved for {stalled} batch(es), which would be "
                "repeated. That is a fault of the loader, which a newer release may have mended"
            )
        iterable = self._opened(position.epoch, epochs)
        is_global = position.processes is None or _has_global_position(iterable, position)
        is_restored = is_global and position.holder == "dataset" and bool(_datasets.accessors(iterable))
        if is_restored:
            _set_state(iterable, position.state)
            _datasets.opened(iterable, position.epochs)
        self._open(iterable, position, repeats_pass=True)
        self._stall_watch = _landmarks.StallWatch(is_resumed=True)
        self._size_watch = _landmarks.SizeWatch(
            is_resumed=position.holder is not None and not position.last, doubt=self._doubt
        )
        if not (is_global or _has_global_position(self._iterator, position)):
            self._doubt(_of_other_processes(position, iterable))
            self.newest = dataclasses.replace(position, taken=0)
        elif position.holder == "iterator" == self._holder:
            _set_state(self._iterator, position.state)
            if self._generator is not None and position.landmarks and "generator" in position.landmarks:
                self._generator.set_state(position.landmarks["generator"])
            if self._ends_epoch is not None and self._ends_epoch():
                position.end_epoch()
                if not self._spans_epochs(epochs):
                    self._iterator = iter(())
        elif is_restored:
            pass
        elif self._spans_epochs(epochs) and not _datasets.epoch_setters(iterable):
            self._skip(position.taken, after_epochs=position.epoch)
        elif position.last:
            self._iterator = iter(())
        else:
            self._skip(position.taken)

    def _skip(self, count: int, after_epochs: int = 0) -> None:
        if not self._fast_forward:
            logging.warning("The dataset has no saved state, and `fast_forward=False`: it is read from where it is.")
            return
        amount = f"{after_epochs} epochs and {count}" if after_epochs else count
        logging.warning("The dataset has no saved state, so it is fast-forwarded by %s batches.", amount)
        while after_epochs and self._ends_epoch and next(self._iterator, END) is not END:
            self.num_skipped += 1
            after_epochs -= self._ends_epoch()
        found = 0
        is_alike = True
        for found, batch in enumerate(itertools.islice(self._iterator, count), 1):
            self.num_skipped += 1
            if is_alike and self._landmarks and not found & (found - 1):
                is_alike = self._compare(self._landmarks, batch, found)
        if found < count:
            raise ValueError(
                f"The run had taken {count} batches from the training data, but it now has only {found}. Pass the "
                "same data from its start; or, for data that goes on from there, set `fast_forward=False`."
            )
        if self._ends_epoch is not None and self._ends_epoch():
            self.newest.end_epoch()

    def _compare(self, saved: _landmarks.Landmarks, batch: Batch, number: int) -> bool:
        """Returns whether a batch that is skipped is what it was. Fixed data that gives it twice has changed."""
        self._landmarks, doubt = _landmarks.compared(saved, batch, number)
        if doubt is None:
            return True
        dataset = unwrapped(self._dataset)
        if _datasets.is_fixed(dataset) and not isinstance(dataset, Iterator):
            again = itertools.islice(_datasets.opened(dataset, self.newest.epoch), number - 1, number)
            if list(map(_landmarks.checksum, again)) == [_landmarks.checksum(batch)]:
                raise _OtherData(f"batch {number} of the epoch is not what it was")
        self._doubt(doubt)
        return False


def _report(findings: list[Finding], doubt: _landmarks.Doubt) -> None:
    logging.warning("This resume is not exact: %s. %s.", doubt.reason, doubt.advice)
    findings.append(Finding("unverified", doubt.reason))


def _has_global_position(holder: object, position: Position) -> bool:
    return _datasets.is_global(holder) or _datasets.has_global_position(unwrapped(holder), position.state)


def _of_other_processes(position: Position, iterable: object) -> _landmarks.Doubt:
    return _landmarks.Doubt(
        f"the checkpoint is of {position.processes} process(es), and this job has {jax.process_count()}",
        f"The position in a {type(unwrapped(iterable)).__name__} does not carry over, so it is read from the start of "
        "the epoch. An `ArrayLoader` would be exact",
    )


def _set_state(holder: object, state: Any) -> None:
    _, set_state = _datasets.accessors(holder)
    try:
        # A copy, since the holder may go on to change what it is given, and the position may be saved again.
        set_state(_datasets.snapshot(state))
    except (LookupError, TypeError, ValueError) as error:
        kind = type(unwrapped(holder)).__name__
        raise _OtherData(f"the saved position, {state!r:.200}, does not fit this {kind}: {error!r}") from error


def _no_batches(epoch: int) -> str:
    if epoch == 0:
        return "The training data gave no batches: it is empty, or an iterator that is already spent."
    return (
        f"The training data gave no batches in epoch {epoch + 1}. An iterator can be read only once: pass a list, "
        "a loader, or a function that returns a new iterator."
    )
