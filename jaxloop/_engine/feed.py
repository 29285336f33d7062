"""Turns an iterator of batches into windows, ahead of the device."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from jaxloop._engine.pace import SECONDS_OF_A_STALL, Stalls
from jaxloop._engine.source import Mark, Source
from jaxloop._engine.window import Window
from jaxloop.schedule import Clock
from jaxloop.types import Batch

# This keeps the loop responsive.
_MOST_SECONDS_PER_WINDOW = 0.1


class Packer(Protocol):
    """What the feed needs from an executor."""

    preprocess: Callable[[Batch], Batch] | None
    count: Callable[[Batch], int]
    counts_by_shape: bool

    def open(self, batch: Batch) -> Window:
        """Returns a new window that holds `batch`."""

    def place(self, window: Window) -> None:
        """Starts the transfer of a finished window."""


class Feed:
    """Reads batches within a budget. An error is raised only once the batches before it have been run.

    Attributes:
        mark: The place in `source` after the last batch that was dispatched.
        to_loop_end: Given a number of steps from now, how many more there are until a loop ends. A slow window
            ends there too, so that the next is read while the loop waits for the device.
        stalls: How slow the loader has been.
    """

    def __init__(self, source: Source | None = None) -> None:
        self.source = source
        self.mark = source.mark if source else None
        self.to_loop_end: Callable[[int], float] = lambda steps: math.inf
        self.stalls = Stalls()
        self._ready: collections.deque[Window] = collections.deque()
        self._open: Window | None = None
        self._error: BaseException | None = None
        self._iterator: Iterator[Any] = iter(())
        self._failed: list[Batch] = []
        self._slow_until = self._seconds_read = 0.0
        self._steps: float = 0
        self._examples: float = 0

    def attach(self, iterator: Iterator[Any], packer: Packer, steps: float, examples: float = math.inf) -> None:
        """Goes on with `iterator`, until `steps` or `examples` are reached with those that are waiting."""
        self._iterator, self._packer = itertools.chain(self._failed, iterator) if self._failed else iterator, packer
        self._failed = []
        self._steps = steps - self.num_waiting
        self._examples = examples - sum(sum(window.counts[window.cursor :]) for window in self._windows())

    @property
    def staged(self) -> Window | None:
        """The next window, if it has been read."""
        ready = self._ready
        while ready and not ready[0].left:
            ready.popleft()
        return ready[0] if ready else None

    @property
    def num_waiting(self) -> int:
        """How many batches have been read, and not yet run."""
        return sum(window.left for window in self._windows())

    @property
    def num_ready(self) -> int:
        """How many of those are in windows that are complete."""
        return sum(window.left for window in self._ready)

    @property
    def has_waiting(self) -> bool:
        return bool(self.staged or self._open or self._error or self._failed)

    def window(self) -> Window | None:
        """Returns the window that holds the next batch, or None at the end."""
        self.stage()
        if not self._ready and self._error is not None:
            error, self._error = self._error, None
            raise error
        return self.staged

    def after(self, steps: int, clock: Clock) -> tuple[Window, int, Clock] | None:
        """Returns the window and row of the batch that follows `steps` others, if it was read, and the clock there."""
        for window in self._ready:
            stop = min(window.cursor + steps, window.size)
            if stop > window.cursor:
                counts, epochs = window.counts[window.cursor : stop], window.marks[stop - 1].epochs
                clock = Clock(clock.steps + len(counts), clock.examples + sum(counts), epochs, clock.seconds)
                steps -= len(counts)
            if stop < window.size:
                return window, stop, clock
        return None

    def raise_interruption(self) -> None:
        """Raises a Ctrl-C that came during a read, without waiting for the batches before it."""
        if self._error is not None and not isinstance(self._error, Exception):
            error, self._error = self._error, None
            raise error

    def stage(self) -> None:
        """Reads the next window, if those before it are used up."""
        if not self.staged:
            self.read()

    def read(self) -> None:
        """Reads one more window, if there is data for it."""
        before = len(self._ready)
        self._deferring_errors(self._fill)
        if len(self._ready) == before and self._open is not None:
            self._ready.append(self._open)
            self._open = None
        if len(self._ready) > before:
            with contextlib.suppress(Exception):  # The call that needs the window tries again, and raises.
                self._packer.place(self._ready[-1])

    def peek(self, mark: Mark) -> None:
        """Finds out whether the batch at `mark` ended its epoch, if that is wanted and not yet known."""
        source = self.source
        if source and source.epochs is not None and source.mark is mark and not mark.last:
            self._deferring_errors(source.has_next)

    def _deferring_errors(self, read: Callable[[], Any]) -> None:
        if self._error is None:
            try:
                read()
            except BaseException as error:
                self._error = error

    def _windows(self) -> list[Window]:
        return [*self._ready, self._open] if self._open else [*self._ready]

    def _fill(self) -> None:
        """Fills the open window. A batch of another form makes that one ready, and opens the next."""
        packer, source, iterator, window = self._packer, self.source, self._iterator, self._open
        preprocess, by_shape, clock = packer.preprocess, packer.counts_by_shape, time.perf_counter
        now = began = clock()
        # A run pays for each window with a call, and for its last by waiting. A square root balances the two.
        patience = min(math.sqrt(self._seconds_read * SECONDS_OF_A_STALL), _MOST_SECONDS_PER_WINDOW)
        patience, is_slow = max(patience, SECONDS_OF_A_STALL), now < self._slow_until
        to_loop_end, is_cut = self.to_loop_end(self.num_waiting), False
        while self._steps > 0 and self._examples > 0 and (window is None or window.size < window.capacity):
            try:
                batch = next(iterator)
            except StopIteration:
                self._steps = 0
                break
            try:
                prepared = preprocess(batch) if preprocess else batch
                if by_shape and window is not None and window.add(prepared):
                    count = window.counts[0]
                else:
                    count = packer.count(prepared)
                    if window is None or by_shape or not window.add(prepared):
                        before = clock()
                        self._open = packer.open(prepared)
                        began += clock() - before  # Tracing is not the loader's time.
                        if is_cut := window is not None:
                            self._ready.append(window)
                        window = self._open
            except BaseException:
                self._failed = [batch]  # A later call, with the cause mended, starts with it.
                raise
            window.counts.append(count)
            if source is not None:
                window.marks.append(source.mark)
            self._steps -= 1
            self._examples -= count
            to_loop_end -= 1
            if (now := clock()) - began > SECONDS_OF_A_STALL:
                is_slow, self._slow_until = True, now + 1
            if is_cut or (is_slow and (now - began > patience or not to_loop_end)):
                break
            if not to_loop_end:
                to_loop_end = self.to_loop_end(self.num_waiting)
        self._seconds_read += now - began
        self.stalls.note(now - began)
