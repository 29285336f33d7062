"""When a loop reads its data. No batch is read before the user's code that comes before it, unless it is fixed."""

import contextlib
from collections.abc import Iterator

from jaxloop._engine import Budget, Pipeline
from jaxloop.data import Stream
from jaxloop.loop._horizon import Horizon
from jaxloop.loop._supervisor import Start, Supervisor


class Reading:
    """Has the feed read, books the time of that, and tells the clock of the epochs that it finds.

    Args:
        stream: The run's training data, if the batches come from that.
        is_fixed: Whether they may be read ahead of the user's code.
        may_read_next_loop: Whether the next train loop reads on from here, and nothing before it has a say in the data.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        horizon: Horizon,
        supervisor: Supervisor,
        *,
        stream: Stream | None,
        is_fixed: bool,
        may_read_next_loop: bool,
    ) -> None:
        self.stream = stream
        self._pipeline = pipeline
        self._feed = pipeline.feed
        self._executor = pipeline.executor
        self._horizon = horizon
        self._keeper = supervisor.keeper
        self._timer = supervisor.timer
        self._is_fixed = is_fixed
        self._may_read_next_loop = may_read_next_loop

    def before_call(self) -> bool:
        """Reads the batches of the next call, unless that was done. Returns False if the loop is over anyway."""
        if self._horizon.is_over():
            return False
        if self._update_epochs(may_read=True) and self._horizon.is_over():
            return False
        self._read(of_next_loop=False)
        self._feed.raise_if_due()
        if self._pipeline.is_far_behind():
            self._feed.raise_interruption()
        return True

    def after_call(self) -> None:
        """Reads on while the device works, as far as that is allowed."""
        horizon = self._horizon
        may_read = self._executor.reads_ahead and (self._is_fixed or not horizon.is_users_code_due())
        if horizon.is_over():
            may_read = may_read and self.reads_next_loop()
        self._update_epochs(may_read=may_read)
        if not may_read:
            return
        # With several processes, the clock has not heard of an epoch's end yet.
        has_ended_epoch = self.stream is not None and horizon.ends_with_epoch(self.stream.position.epochs)
        if not (horizon.is_over() or has_ended_epoch):
            self._read(of_next_loop=False)
        elif self.reads_next_loop():
            self._read(of_next_loop=True)

    def reads_next_loop(self) -> bool:
        return self._may_read_next_loop and self._horizon.is_followed_by_training()

    def after_users_code(self, *, has_read_next_batch: bool = False) -> None:
        """Has the position that is saved hold what that code has done to the dataset."""
        if self.stream is not None and not self._is_fixed:
            self.stream.reread_state(of_next_batch=has_read_next_batch)

    def _read(self, *, of_next_loop: bool) -> None:
        """A loader's error waits in the feed."""
        if self._feed.next_ready:
            return
        budget = Budget(steps=1)
        if self._executor.reads_ahead:
            budget = self._horizon.for_reading(is_fixed=self._is_fixed, of_next_loop=of_next_loop)
        with self._timed():
            self._feed.read(budget)
        self._update_epochs(may_read=False)

    def _update_epochs(self, *, may_read: bool) -> bool:
        """Finds out whether the last batch that was run ended its epoch. Returns whether the clock has moved."""
        stream = self.stream
        if stream is None:
            return False
        if stream.epochs is not None and stream.read_position is stream.position and not stream.position.last:
            with self._timed():
                self._feed.attempt(lambda: stream.look_for_end_of_epoch(may_read=may_read))
        epochs = stream.position.epochs
        if epochs == self._keeper.clock.epochs:
            return False
        self._keeper.advance(epochs=epochs)
        return True

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        with self._timer.timing("input", self._pipeline.last_result):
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
