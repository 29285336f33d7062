"""The training data as a loop's own `begin` or `run` sees it."""

import math
from collections.abc import Iterator
from typing import Self

from jaxloop._state import _batches
from jaxloop.data import Position, Stream
from jaxloop.loop._component import Component
from jaxloop.run import RunContext
from jaxloop.schedule import Clock
from jaxloop.step import StepProgram
from jaxloop.types import Batch


class HookData:
    """An iterator that ends where the loop must, since a hook that reads by itself knows of no limit but steps.

    Attributes:
        counts: The examples in each batch that was taken.
        tokens: The tokens in all of them.
    """

    def __init__(self, run: RunContext, stream: Stream, began: Clock, program: StepProgram) -> None:
        self.counts: list[int] = []
        self.tokens = 0
        self._program = program
        self._most_tokens = run.left("tokens")
        self._run = run
        self._stream = stream
        self._end_epoch = min((every.next_after(began) for every in run.loop_ends if every.epochs), default=math.inf)
        self._examples_left = run.left("examples")
        self._count_examples = _batches.Counter(quiet=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._stream.check_reader()
        run = self._run
        run.advance()
        # A feed reads ahead as each process sees fit, and they agree later. A hook that reads must agree now.
        is_read_by_feed = run.timer.purpose == "input"
        if is_read_by_feed:
            is_over = self._is_over()
        else:
            with run.timer.timing("input"):
                is_over = self._is_over()
            is_over = run.synchronize(is_over)
        if is_over:
            raise StopIteration
        if not is_read_by_feed:
            run.monitors.check()  # The hook has the newer state to itself, so a signal saves the loop's start.

        batch = next(self._stream)
        count = 0 if run.coordinator.active and _batches.is_empty(batch) else self._count_examples(batch)
        if not is_read_by_feed:
            count = sum(run.coordinator.gather("counting examples", count))
        self.counts.append(count)
        self._examples_left -= count
        if self._program.count_tokens and not is_read_by_feed:
            prepared = self._program.preprocess(batch) if self._program.preprocess else batch
            self.tokens += sum(run.coordinator.gather("counting tokens", self._program.count_tokens(prepared)))
        return batch

    def _is_over(self) -> bool:
        if self.counts and min(self._examples_left, self._most_tokens - self.tokens, self._run.left("seconds")) <= 0:
            return True
        return not self._stream.has_next() or self._stream.read_position.epochs >= self._end_epoch


def watched(
    iterator: Iterator[Batch], stream: Stream, before: Position, loop: Component, rolls_back: bool
) -> Iterator[Batch]:
    """Yields what was made of `stream`, and warns if a saved position would not be that of these batches."""
    for batch in iterator:
        now = stream.read_position
        if rolls_back and now.serial != before.serial + 1:
            raise ValueError(
                f"A rollback finds a batch by its step, but the loop {loop.name!r} does not take one batch of the "
                "training data for each. Filter, join or cut the batches in the dataset, and not in a hook."
            )
        if now.serial > before.serial + 1:
            loop.warn_once(
                "The loop %r took several batches from the training data to make one. If its hook holds some back, "
                "as a prefetcher does, a resume will skip those. Wrap the dataset itself in `data.prefetch` instead."
            )
        elif not now.serial:
            loop.warn_once(
                "The loop %r trains on batches that do not come from the run's training data, so their position is "
                "not saved, and a resume will not be exact. Make them the run's data."
            )
        elif now.serial == before.serial:
            loop.warn_once(
                "The loop %r made several batches from one of the training data. A checkpoint between them holds only "
                "the data's position, so a resume from it will not be exact. Make them in the dataset instead."
            )
        before = now
        yield batch
