"""Estimates a run's speed and the time that it has left, from readings of its clock."""

import collections
from collections.abc import Mapping

from jaxloop.schedule import Clock

_SECONDS_PER_SAMPLE = 1
_MAX_SAMPLES = 30
_SECONDS_PER_CENTURY = 100 * 365 * 86400


class SpeedEstimator:
    """Estimates from the last half minute or so, which soon stops including the compilation.

    Attributes:
        clock: The latest reading.
        limits: The readings at which the run ends, by unit.
    """

    def __init__(self, clock: Clock, limits: Mapping[str, float]) -> None:
        self.clock = clock
        self.limits = limits
        self._start = clock
        self._samples: collections.deque[Clock] = collections.deque(maxlen=_MAX_SAMPLES)

    def update(self, clock: Clock) -> None:
        self.clock = clock
        if not self._samples or clock.seconds - self._samples[-1].seconds >= _SECONDS_PER_SAMPLE:
            self._samples.append(clock)

    def fraction_done(self) -> float | None:
        """Returns the progress towards the nearest limit, from 0 to 1; None if there is no limit."""
        if not self.limits:
            return None
        if not all(self.limits.values()):
            return 1.0  # A limit of 0 is met from the start.
        fractions = [getattr(self.clock, unit) / limit for unit, limit in self.limits.items()]
        return min(max(fractions), 1.0)

    def overall_rate(self, unit: str) -> float:
        """Returns the units per second since the run began."""
        return self._rate_since(self._start, unit)

    def recent_rate(self, unit: str) -> float:
        """Returns the units per second since the oldest sample."""
        if not self._samples or unit == "epochs":  # Epochs end too rarely to be timed over the recent past.
            return self.overall_rate(unit)
        return self._rate_since(self._samples[0], unit)

    def seconds_left(self) -> float | None:
        """Returns the time until the first limit is met; None if there is no useful estimate."""
        estimates = []
        for unit, limit in self.limits.items():
            rate = self.recent_rate(unit)
            if rate:
                remaining = max(limit - getattr(self.clock, unit), 0)
                estimates.append(remaining / rate)
        if estimates and min(estimates) < _SECONDS_PER_CENTURY:
            return min(estimates)
        return None

    def _rate_since(self, earlier: Clock, unit: str) -> float:
        seconds = self.clock.seconds - earlier.seconds
        if seconds <= 0:
            return 0.0
        return (getattr(self.clock, unit) - getattr(earlier, unit)) / seconds
