"""Turns an iterator of batches into chunks, ahead of the device."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

from jaxloop.data import Stream
from jaxloop.loop._chunk import Chunk
from jaxloop.loop._executor import Executor
from jaxloop.types import Batch

# A chunk from a slow loader ends early, which keeps the loop responsive.
_MOST_SECONDS_PER_CHUNK = 0.1


class Feed:
    """Reads batches within a budget. A loader's error is raised only once the batches before it have been run."""

    def __init__(self) -> None:
        self._ready: collections.deque[Chunk] = collections.deque()
        self._filling: Chunk | None = None
        self._error: BaseException | None = None
        self._rejected: list[Batch] = []
        self._iterator: Iterator[Batch] = iter(())
        self._stream: Stream | None = None
        self._steps_left: float = 0
        self._examples_left: float = 0
        self._tokens_left: float = 0

    @contextlib.contextmanager
    def reading(
        self,
        iterator: Iterator[Batch],
        executor: Executor,
        *,
        steps: float,
        examples: float = math.inf,
        tokens: float = math.inf,
        stream: Stream | None = None,
    ) -> Iterator[None]:
        """Reads from `iterator` within a `with` block. What was read and not run stays for the next block.

        Args:
            steps: The most batches to have read, those that are waiting included.
            examples: The same, in examples.
            tokens: The same, in tokens.
            stream: The stream that `iterator` is, or reads from.
        """
        self._iterator = iterator
        self._executor = executor
        self._stream = stream
        self._steps_left = steps - self.num_waiting
        self._examples_left = examples - sum(sum(chunk.counts[chunk.cursor :]) for chunk in self._chunks())
        self._tokens_left = tokens - sum(sum(chunk.tokens[chunk.cursor :]) for chunk in self._chunks())
        try:
            yield
        finally:
            # The stream holds on to this feed, so these would make a cycle that keeps a loader's threads alive.
            self._iterator = iter(())
            self._stream = None

    @property
    def next_ready(self) -> Chunk | None:
        """The next chunk, if it has been read."""
        while self._ready and not self._ready[0].left:
            self._ready.popleft()
        return self._ready[0] if self._ready else None

    @property
    def num_waiting(self) -> int:
        """How many batches have been read, and not yet run."""
        return sum(chunk.left for chunk in self._chunks())

    @property
    def has_waiting(self) -> bool:
        return bool(self.next_ready or self._filling or self._error or self._rejected)

    def next_chunk(self) -> Chunk | None:
        """Returns the chunk that holds the next batch, or None at the end."""
        self.read_ahead()
        if not self._ready and self._error is not None:
            error = self._error
            self._error = None
            raise error
        return self.next_ready

    def read_ahead(self) -> None:
        """Reads the next chunk, and starts its transfer, if those before it are used up."""
        if self.next_ready:
            return
        self._defer_errors(self._fill)
        if not self._ready and self._filling is not None:
            self._ready.append(self._filling)
            self._filling = None
        if self._ready:
            with contextlib.suppress(Exception):  # The call that needs the chunk tries again, and raises.
                self._executor.place(self._ready[0])

    def consume(self, chunk: Chunk) -> None:
        """Moves the stream's position to the chunk's cursor."""
        if self._stream is not None and chunk.positions:
            self._stream.consume(chunk.positions[chunk.cursor - 1])

    def find_end_of_epoch(self) -> None:
        """Finds out whether the last batch that was run ended its epoch, if that matters and is not yet known."""
        stream = self._stream
        if stream is None or stream.epochs is None:
            return
        if stream.read_position is stream.position and not stream.position.last:
            self._defer_errors(stream.has_next)

    def take_interruption(self) -> BaseException | None:
        """Returns a Ctrl-C or an exit that came during a read, which then no longer waits behind the batches."""
        error = self._error
        if error is None or isinstance(error, Exception):
            return None
        self._error = None
        return error

    def _defer_errors(self, read: Callable[[], object]) -> None:
        if self._error is None:
            try:
                read()
            except BaseException as error:
                self._error = error

    def _chunks(self) -> list[Chunk]:
        return [*self._ready, self._filling] if self._filling else [*self._ready]

    def _fill(self) -> None:
        """Fills a chunk. A batch that does not fit into it makes it ready, and opens the next.

        The body of the loop runs once for every step, so it keeps to local names.
        """
        if self._tokens_left <= 0:
            return
        stream = self._stream
        chunk = self._filling
        count_tokens = self._executor.count_tokens
        preprocess = self._executor.preprocess
        counts_by_shape = self._executor.counts_by_shape
        iterator = self._iterator
        if self._rejected:
            iterator = itertools.chain(self._take_rejected(), iterator)
        now = time.perf_counter
        deadline = now() + _MOST_SECONDS_PER_CHUNK
        while self._steps_left > 0 and self._examples_left > 0 and (chunk is None or chunk.size < chunk.capacity):
            try:
                batch = next(iterator)
            except StopIteration:
                self._steps_left = 0
                break
            is_cut = False
            try:
                prepared = preprocess(batch) if preprocess else batch
                tokens = count_tokens(prepared) if count_tokens else 0
                if counts_by_shape and chunk is not None and (block := chunk.add(prepared)):
                    count = chunk.counts[block.first]
                else:
                    count = self._executor.count_examples(prepared)
                    is_added = chunk is not None and not counts_by_shape and chunk.add(prepared)
                    if chunk is None or not (is_added or self._executor.add_signature(chunk, prepared)):
                        started = now()
                        self._filling = self._executor.open_chunk(prepared)
                        deadline += now() - started  # Tracing is not the loader's time.
                        if chunk is not None:
                            self._ready.append(chunk)
                            is_cut = True
                        chunk = self._filling
            except BaseException:
                self._rejected = [batch]  # A later call, with the cause mended, starts with it.
                raise
            chunk.counts.append(count)
            if stream is not None:
                chunk.positions.append(stream.read_position)
            self._steps_left -= 1
            self._examples_left -= count
            if count_tokens:
                chunk.tokens.append(tokens)
                self._tokens_left -= tokens
                is_cut |= self._tokens_left <= 0
            if is_cut or now() > deadline:
                break

    def _take_rejected(self) -> Iterator[Batch]:
        while self._rejected:
            yield self._rejected.pop()
