"""Keeps a run's clock."""

import dataclasses
from collections.abc import Callable

from jaxloop.schedule import Clock


class ClockKeeper:
    """Advances a clock. In a run of several processes, seconds and epochs move only when all of them `adopt` values.

    Attributes:
        clock: The reading now.
        first: The reading at the start.
    """

    def __init__(self, clock: Clock, now: Callable[[], float], is_shared: bool = False) -> None:
        self.clock = clock
        self.first = clock
        self._now = now
        self._is_shared = is_shared
        self._origin = now() - clock.seconds
        self._local_epochs = clock.epochs

    def advance(self, steps: int = 0, examples: int = 0, epochs: int | None = None, tokens: int = 0) -> Clock:
        """Adds steps, examples and tokens, takes `epochs` as the new total, and reads the time."""
        old = self.clock
        if epochs is None:
            epochs = old.epochs
        if self._is_shared:
            self._local_epochs = max(self._local_epochs, epochs)
            epochs = old.epochs
            seconds = old.seconds
        else:
            seconds = self._now() - self._origin
        self.clock = Clock(old.steps + steps, old.examples + examples, epochs, seconds, old.tokens + tokens)
        return self.clock

    def local_reading(self) -> tuple[float, int]:
        """Returns the seconds and the epochs as this process sees them."""
        return self._now() - self._origin, self._local_epochs

    def adopt(self, seconds: float, epochs: int) -> None:
        """Takes the values on which the processes have agreed."""
        self.clock = dataclasses.replace(self.clock, seconds=seconds, epochs=epochs)
