"""Turns an iterator of batches into windows, one window ahead of the device."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from jaxloop._engine.source import Mark, Source
from jaxloop._engine.window import Window
from jaxloop.types import Batch

# A slow loader gets small windows, so that the device has work and the loop stays responsive.
_SECONDS_PER_WINDOW = 0.1
# A loader counts as slow for a second after a window took it this long.
_SECONDS_OF_A_SLOW_WINDOW = 0.01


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
        ends_loop: Whether a loop ends after that many more steps. A slow window ends there too, so that the next
            is read while the loop waits for the device.
    """

    def __init__(self, source: Source | None = None) -> None:
        self.source = source
        self.mark = source.mark if source else None
        self.ends_loop: Callable[[int], bool] = lambda steps: False
        self._ready: Window | None = None
        self._open: Window | None = None
        self._error: BaseException | None = None
        self._iterator: Iterator[Any] = iter(())
        self._failed: list[Batch] = []
        self._slow_until = 0.0
        self._steps: float = 0
        self._examples: float = 0

    def attach(self, iterator: Iterator[Any], packer: Packer, steps: float, examples: float = math.inf) -> None:
        """Goes on with `iterator`, until `steps` or `examples` are reached with those that are waiting."""
        self._iterator, self._packer = itertools.chain(self._failed, iterator) if self._failed else iterator, packer
        self._failed = []
        waiting = [count for w in (self._ready, self._open) if w for count in w.counts[w.cursor :]]
        self._steps, self._examples = steps - len(waiting), examples - sum(waiting)

    @property
    def staged(self) -> Window | None:
        """The next window, if it has been read."""
        return self._ready if self._ready and self._ready.left else None

    @property
    def num_waiting(self) -> int:
        """How many batches have been read, and not yet run."""
        return sum(window.left for window in (self._ready, self._open) if window)

    @property
    def has_waiting(self) -> bool:
        return bool(self.staged or self._open or self._error or self._failed)

    def window(self) -> Window | None:
        """Returns the window that holds the next batch, or None at the end."""
        self.stage()
        if self._ready is None and self._error is not None:
            error, self._error = self._error, None
            raise error
        return self._ready

    def raise_interruption(self) -> None:
        """Raises a Ctrl-C that came during a read, without waiting for the batches before it."""
        if self._error is not None and not isinstance(self._error, Exception):
            error, self._error = self._error, None
            raise error

    def stage(self) -> None:
        """Reads the next window, if the current one is used up."""
        if self.staged:
            return
        self._ready = None
        self._deferring_errors(self._fill)
        if self._ready is None:
            self._ready, self._open = self._open, None
        if self._ready is not None:
            self._packer.place(self._ready)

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

    def _fill(self) -> None:
        """Fills the open window. A batch of another form makes that one ready, and opens the next."""
        packer, source, iterator, window = self._packer, self.source, self._iterator, self._open
        preprocess, clock = packer.preprocess, time.perf_counter
        soon, deadline = clock() + _SECONDS_OF_A_SLOW_WINDOW, clock() + _SECONDS_PER_WINDOW
        while self._steps > 0 and self._examples > 0 and (window is None or window.size < window.capacity):
            try:
                batch = next(iterator)
            except StopIteration:
                self._steps = 0
                return
            try:
                prepared = preprocess(batch) if preprocess else batch
                if window is not None and packer.counts_by_shape and window.add(prepared):
                    count = window.counts[0]
                else:
                    count = packer.count(prepared)
                    if window is None or packer.counts_by_shape or not window.add(prepared):
                        before = clock()
                        self._open, self._ready = packer.open(prepared), window
                        window, tracing = self._open, clock() - before  # That is not the loader's time.
                        soon, deadline = soon + tracing, deadline + tracing
            except BaseException:
                self._failed = [batch]  # A later call, with the cause mended, starts with it.
                raise
            window.counts.append(count)
            if source is not None:
                window.marks.append(source.mark)
            self._steps -= 1
            self._examples -= count
            if (now := clock()) > soon:
                self._slow_until = now + 1
            if (
                self._ready is not None
                or now > deadline
                or (now < self._slow_until and self.ends_loop(self.num_waiting))
            ):
                return
