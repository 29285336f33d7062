"""How far a loop may read its data."""

import contextlib
from collections.abc import Iterator

from jaxloop._engine import Budget, Executor, Feed, Pipeline
from jaxloop.data import Stream
from jaxloop.loop._clock import ClockKeeper
from jaxloop.loop._supervisor import Start, Supervisor
from jaxloop.loop._timer import Timer


class Reading:
    """Has the feed read, books the time of that, and tells the clock of the epochs that it finds.

    Attributes:
        feed: Holds the batches that were read.
        stream: The run's training data, if the batches come from that.
        is_fixed: Whether they may be read ahead of the user's code.
        goes_on: Whether the next train loop will read the same iterator.
    """

    def __init__(
        self,
        feed: Feed,
        executor: Executor,
        keeper: ClockKeeper,
        timer: Timer,
        *,
        stream: Stream | None,
        is_fixed: bool,
        goes_on: bool,
    ) -> None:
        self.feed = feed
        self.stream = stream
        self.is_fixed = is_fixed
        self.goes_on = goes_on
        self._executor = executor
        self._keeper = keeper
        self._timer = timer
        self._counts_epochs = stream is not None and stream.epochs is not None

    def read(self, budget: Budget, pipeline: Pipeline) -> None:
        """Reads the next chunk, unless one is at hand. A loader's error waits in the feed."""
        if not self.feed.next_ready:
            with self._timed(pipeline):
                self.feed.read(budget)

    def update_epochs(self, pipeline: Pipeline, *, may_read: bool) -> None:
        """Finds out whether the last batch that was run ended its epoch. For most datasets, that takes a read."""
        stream = self.stream
        if stream is None:
            return
        if self._counts_epochs and stream.read_position is stream.position and not stream.position.last:
            with self._timed(pipeline):
                self.feed.attempt(lambda: stream.look_for_end_of_epoch(may_read=may_read))
        if stream.position.epochs != self._keeper.clock.epochs:
            self._keeper.advance(epochs=stream.position.epochs)

    def reread_state(self, *, of_next_batch: bool = False) -> None:
        """Has the position that is saved hold what the user's code has just done to the dataset."""
        if self.stream is not None and not self.is_fixed:
            self.stream.reread_state(of_next_batch=of_next_batch)

    @contextlib.contextmanager
    def _timed(self, pipeline: Pipeline) -> Iterator[None]:
        with self._timer.timing("input", pipeline.last_result):
            compiled = self._executor.compile_seconds
            yield
            self._timer.rebook(self._executor.compile_seconds - compiled, "compile")


def settle_first_epoch(supervisor: Supervisor, start: Start) -> None:
    """Before a loop that lasts for an epoch, finds out whether the last one has ended. That may take a read."""
    stream = start.stream
    if stream is None or not any(every.epochs for every in start.limits.loop_ends):
        return
    if not stream.has_waiting:
        with supervisor.timer.timing("input"):
            stream.look_for_end_of_epoch(may_read=True)
    supervisor.keeper.advance(epochs=stream.position.epochs)
    supervisor.keeper.synchronize()
    start.progress.begin_after_epoch(supervisor.keeper.clock.epochs)
