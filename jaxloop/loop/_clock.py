"""Keeps a run's clock, and the request to stop it."""

import dataclasses
from collections.abc import Callable

from jaxloop._engine import Counts
from jaxloop.distributed import Coordinator
from jaxloop.errors import StopTraining
from jaxloop.schedule import Clock

_NOTHING = Counts()


class ClockKeeper:
    """Advances a clock. With several processes, seconds and epochs move only when all of them `synchronize`.

    Attributes:
        clock: The reading now, counting the steps that the device is still working on.
        is_set: Whether it has been given a reading to go on from.
        first: The reading at the last `start`.
        coordinator: The processes that share the clock.
        stop_request: The first request to stop, if there has been one.
    """

    def __init__(self, now: Callable[[], float], clock: Clock | None = None) -> None:
        self._now = now
        self.stop_request: StopTraining | None = None
        self.start(clock or Clock(), Coordinator(enabled=False))
        self.is_set = clock is not None

    def start(self, clock: Clock, coordinator: Coordinator) -> None:
        """Goes on from this reading."""
        self.is_set = True
        self.clock = clock
        self.first = clock
        self.coordinator = coordinator
        self._is_shared = coordinator.active
        self._origin = self._now() - clock.seconds
        self._local_epochs = clock.epochs

    def restore(self, clock: Clock, stop_reason: str | None) -> None:
        self.start(clock, self.coordinator)
        self.stop_request = None if stop_reason is None else StopTraining(stop_reason)

    def advance(self, counts: Counts = _NOTHING, epochs: int | None = None) -> Clock:
        """Adds the counts, takes `epochs` as the new total, and reads the time."""
        old = self.clock
        if epochs is None:
            epochs = old.epochs
        if self._is_shared:
            self._local_epochs = max(self._local_epochs, epochs)
            epochs = old.epochs
            seconds = old.seconds
        else:
            seconds = self._now() - self._origin
        steps, examples, tokens = counts
        self.clock = Clock(old.steps + steps, old.examples + examples, epochs, seconds, old.tokens + tokens)
        return self.clock

    def stop(self, request: StopTraining | str) -> None:
        if self.stop_request is None:
            self.stop_request = request if isinstance(request, StopTraining) else StopTraining(request)

    @property
    def stop_text(self) -> str | None:
        return None if self.stop_request is None else str(self.stop_request)

    def synchronize(self, flag: bool = False) -> bool:
        """Makes all processes adopt process 0's time and the most epochs, and stop if any was asked to.

        Returns:
            Whether any process passed a true `flag`.
        """
        if not self._is_shared:
            return flag
        own = [flag, self._now() - self._origin, self._local_epochs, self.stop_text]
        flags, seconds, epochs, reasons = zip(*self.coordinator.gather("the clock", own), strict=True)
        self.clock = dataclasses.replace(self.clock, seconds=seconds[0], epochs=max(epochs))
        for reason in reasons:
            if reason is not None:
                self.stop(reason)
        return any(flags)
