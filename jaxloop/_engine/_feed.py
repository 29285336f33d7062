"""Turns an iterator of batches into chunks, ahead of the device."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxloop._engine._budget import Budget
from jaxloop._engine._chunk import Chunk
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._handle import StateHandle
from jaxloop._engine._tuning import Tuning
from jaxloop.data import Stream
from jaxloop.types import Batch, Position


class EarlyCall(NamedTuple):
    """The first call of the next train loop, started before it was asked for."""

    executor: Executor
    given: StateHandle
    steps: Steps
    call: Call


class Feed:
    """Reads batches within a budget. A loader's error is raised only once the batches before it have been run.

    A run's stream keeps its feed from one loop to the next, with all that was done ahead.
    """

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._ready: collections.deque[Chunk] = collections.deque()
        self._filling: Chunk | None = None
        self._used: Chunk | None = None
        self._error: BaseException | None = None
        self._rejected: list[Batch] = []
        self._iterator: Iterator[Batch] = iter(())
        self._stream: Stream | None = None
        self._executor: Any = None
        self._has_ended = False
        self._early: EarlyCall | None = None

    @contextlib.contextmanager
    def reading(self, iterator: Iterator[Batch], executor: Executor, stream: Stream | None) -> Iterator[None]:
        """Reads from `iterator` within a `with` block. `stream` is the one that it is, or reads from."""
        self._iterator = iterator
        if executor is not self._executor:
            self._used = None
        self._executor = executor
        self._stream = stream
        self._has_ended = False
        try:
            yield
        finally:
            # The stream holds on to this feed, so these would make a cycle that keeps a loader's threads alive.
            self._iterator = iter(())
            self._stream = None

    @property
    def next_ready(self) -> Chunk | None:
        """The chunk that holds the next batch, if that has been read."""
        while self._ready and not self._ready[0].left:
            self._used = self._ready.popleft()
        return self._ready[0] if self._ready else None

    @property
    def num_waiting(self) -> int:
        """How many batches have been read, and not yet run."""
        return sum(chunk.left for chunk in self._ready) + (self._filling.left if self._filling else 0)

    @property
    def has_waiting(self) -> bool:
        return bool(self.next_ready or self._filling or self._error or self._rejected)

    def read(self, budget: Budget) -> None:
        """Reads the next chunk, if those before it are used up. The budget counts from the last batch that was run."""
        if self.next_ready:
            return
        used = self._used
        self._used = None
        if self._filling is None and used is not None and self._executor.can_add(used, budget.steps):
            self._filling = used  # Opening a chunk for a few batches would cost more than their steps.
        self.attempt(lambda: self._fill(budget))
        if not self.next_ready and self._filling is not None:
            self._ready.append(self._filling)
            self._filling = None
        if self.next_ready:
            with contextlib.suppress(Exception):  # The call that needs the chunk tries again, and raises.
                self._executor.place(self._ready[0])

    def attempt(self, read: Callable[[], object]) -> None:
        """Calls a function that reads the data. Its error waits behind the batches that were read before."""
        if self._error is None:
            try:
                read()
            except BaseException as error:
                self._error = error

    def raise_if_due(self) -> None:
        """Raises the error of a read, if no batch is left before it."""
        if self._error is not None and not self.next_ready:
            error = self._error
            self._error = None
            raise error

    def raise_interruption(self) -> None:
        """Raises a Ctrl-C or an exit that came during a read, without waiting for the batches before it."""
        error = self._error
        if error is not None and not isinstance(error, Exception):
            self._error = None
            raise error

    def set_aside(self) -> None:
        """Keeps only what a later run can use: the batches, and a loader's error. No state, and no Ctrl-C."""
        self._early = None
        if not isinstance(self._error, Exception):
            self._error = None

    def consume(self, chunk: Chunk) -> Position | None:
        """Moves the stream's position to the chunk's cursor, and returns it."""
        if self._stream is None:
            return None
        if chunk.positions:
            self._stream.consume(chunk.positions[chunk.cursor - 1])
        return self._stream.position

    def swap_early_call(self, early: EarlyCall | None) -> EarlyCall | None:
        """Keeps a call for the next loop, and returns the one that was kept before."""
        kept = self._early
        self._early = early
        return kept

    def _fill(self, budget: Budget) -> None:
        """Fills a chunk. A batch that does not fit into it makes it ready, and opens the next.

        The body of the loop runs once for every step, so it keeps to local names.
        """
        stream = self._stream
        chunk = self._filling
        executor = self._executor
        program = executor.program
        steps_left, examples_left, tokens_left, _, last_epoch = budget
        if chunk is not None:
            steps_left -= chunk.left
            examples_left -= sum(chunk.counts[chunk.cursor :])
            tokens_left -= sum(chunk.tokens[chunk.cursor :])
        iterator = self._iterator
        if self._rejected:
            iterator = itertools.chain(self._take_rejected(), iterator)
        elif self._has_ended:
            return
        now = self._tuning.now
        deadline = now() + self._tuning.chunk_seconds
        while steps_left > 0 and examples_left > 0 and tokens_left > 0:
            if chunk is not None and chunk.size >= chunk.capacity:
                break
            if last_epoch < math.inf and chunk and chunk.left and stream and stream.has_reached(last_epoch):
                break
            try:
                batch = next(iterator)
            except StopIteration:
                self._has_ended = True
                break
            is_cut = False
            try:
                prepared = program.preprocess(batch) if program.preprocess else batch
                tokens = program.count_tokens(prepared) if program.count_tokens else 0
                if program.counts_by_shape and chunk is not None and (block := chunk.add(prepared)):
                    count = chunk.counts[block.first]
                else:
                    count = program.count_examples(prepared)
                    is_added = chunk is not None and not program.counts_by_shape and chunk.add(prepared)
                    if chunk is None or not (is_added or executor.add_shape(chunk, prepared)):
                        started = now()
                        opened = executor.open_chunk(prepared)
                        deadline += now() - started  # Tracing is not the loader's time.
                        if chunk is not None:
                            is_cut = chunk.left > 0
                            self._ready.append(chunk)
                        chunk = self._filling = opened
                if stream is not None:
                    chunk.positions.append(stream.read_position)
                if program.count_tokens:
                    chunk.tokens.append(tokens)
            except BaseException:
                self._rejected = [batch]  # A later call, with the cause mended, starts with it.
                if chunk is not None:
                    chunk.close()
                raise
            chunk.counts.append(count)
            steps_left -= 1
            examples_left -= count
            tokens_left -= tokens
            if is_cut or now() > deadline:
                break

    def _take_rejected(self) -> Iterator[Batch]:
        while self._rejected:
            yield self._rejected.pop()
