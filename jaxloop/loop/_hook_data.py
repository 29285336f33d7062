"""The training data as a loop's own `begin` or `run` sees it."""

import math
from collections.abc import Iterator
from typing import Self

import jax

from jaxloop._adapt import _overrides
from jaxloop._engine import Budget, Counts
from jaxloop._state import _batches, _states
from jaxloop.data import Position, Stream
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._supervisor import Start, Supervisor
from jaxloop.partition import MeshPartitioner, Partitioner
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Request, State


class HookData:
    """An iterator that ends where the loop must, since a hook that reads by itself knows of no limit but steps.

    Attributes:
        counts: The examples in each batch that was taken.
        tokens: The tokens in all of them.
    """

    def __init__(self, supervisor: Supervisor, start: Start, stream: Stream, program: StepProgram) -> None:
        self.counts: list[int] = []
        self.tokens = 0
        self._supervisor = supervisor
        self._keeper = supervisor.keeper
        self._stream = stream
        self._program = program
        self._last_second = start.limits.totals.get("seconds", math.inf)
        self._left = Budget.until(start.limits.totals, self._keeper.clock)
        self._start = start
        self._examples = 0
        self._count_examples = _batches.Counter(quiet=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._stream.check_reader()
        self._keeper.advance()
        # A feed reads ahead as each process sees fit, and they agree later. A hook that reads must agree now.
        if self._supervisor.timer.purpose == "input":
            if self._is_over():
                raise StopIteration
            batch = next(self._stream)
            self._note(self._examples_in(batch))
            return batch

        with self._supervisor.timer.timing("input"):
            is_over = self._is_over()
        if self._keeper.synchronize(is_over):
            raise StopIteration
        self._serve_monitors()
        batch = next(self._stream)
        coordinator = self._keeper.coordinator
        self._note(sum(coordinator.gather("counting examples", self._examples_in(batch))))
        if self._program.count_tokens:
            prepared = self._program.preprocess(batch) if self._program.preprocess else batch
            self.tokens += sum(coordinator.gather("counting tokens", self._program.count_tokens(prepared)))
        return batch

    def _is_over(self) -> bool:
        is_spent = self._examples >= self._left.examples or self.tokens >= self._left.tokens
        if self.counts and (is_spent or self._keeper.clock.seconds >= self._last_second):
            return True
        last_epoch = self._start.limits.end_of_loop(self._start.progress.began).get("epochs", math.inf)
        return self._stream.has_reached(last_epoch) or not self._stream.has_next()

    def _serve_monitors(self) -> None:
        """The hook has the newer state to itself, so a signal saves the loop's start."""
        agreed = Request.NONE
        for value in self._keeper.coordinator.gather("the monitors", self._supervisor.poll("other").value):
            agreed |= Request(value)
        if agreed:
            self._supervisor.handle(agreed)

    def _examples_in(self, batch: Batch) -> int:
        program = self._program
        partitioner = program.partitioner
        if partitioner is None or _has_rows_first(partitioner):
            return self._count_examples(batch)
        # It knows a batch only as the step gets it.
        return self._count_examples(program.preprocess(batch) if program.preprocess else batch, partitioner.row_axis)

    def _note(self, examples: int) -> None:
        self.counts.append(examples)
        self._examples += examples


def _has_rows_first(partitioner: Partitioner) -> bool:
    if isinstance(partitioner, MeshPartitioner):
        return not _overrides.overrides(partitioner, MeshPartitioner, "batch_spec", "row_axis")
    return not _overrides.overrides(partitioner, Partitioner, "row_axis")


def catch_up_with(supervisor: Supervisor, stream: Stream | None, state: State, counts: Counts) -> None:
    """Brings the clock and the stream to where a hook that took the steps by itself has got to."""
    epochs = None
    if stream is not None:
        stream.consume(stream.read_position)
        stream.look_for_end_of_epoch(may_read=False)
        epochs = stream.position.epochs
    keeper = supervisor.keeper
    step = _states.step_of(state)
    if step is not None:
        counts = counts._replace(steps=step - keeper.clock.steps)
    keeper.advance(counts, epochs)
    if supervisor.actions.is_alarm_due():
        jax.block_until_ready(state)
        supervisor.actions.ring_alarms()


def watched(
    iterator: Iterator[Batch], stream: Stream, before: Position, loop: LoopState, needs_one_batch_a_step: bool
) -> Iterator[Batch]:
    """Yields what was made of `stream`, and warns if a saved position would not be that of these batches."""
    for batch in iterator:
        now = stream.read_position
        if needs_one_batch_a_step and now.serial != before.serial + 1:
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
