"""The run's clock, and schedules on it."""

import dataclasses
from typing import Any

from jaxloop._util import _checks

__all__ = ["Clock", "Every", "Interval", "check_interval"]

_UNITS = ("steps", "examples", "epochs", "seconds")


@dataclasses.dataclass(frozen=True)
class Clock:
    """How far training has come. All four are totals over restarts; `epochs` counts whole ones."""

    steps: int = 0
    examples: int = 0
    epochs: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Every:
    """Due whenever the clock crosses a multiple of the one amount that is given."""

    steps: int | None = None
    examples: int | None = None
    epochs: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        given = [unit for unit in _UNITS if getattr(self, unit) is not None]
        if len(given) != 1:
            raise ValueError(f"`Every` takes exactly one of {', '.join(_UNITS)}; got {' and '.join(given) or 'none'}.")
        check = _checks.positive if self.seconds is not None else _checks.integer
        object.__setattr__(self, given[0], check(given[0], getattr(self, given[0])))

    def __repr__(self) -> str:
        return f"Every({self.unit}={getattr(self, self.unit)})"

    @property
    def unit(self) -> str:
        """The name of the clock's field that this schedule reads."""
        return next(unit for unit in _UNITS if getattr(self, unit) is not None)

    def next_after(self, clock: Clock) -> float:
        """Returns the reading at which this schedule is next due."""
        unit = self.unit
        amount = getattr(self, unit)
        return (getattr(clock, unit) // amount + 1) * amount

    def is_due(self, before: Clock, now: Clock) -> bool:
        """Whether a multiple lies after `before`, and at or before `now`."""
        return bool(getattr(now, self.unit) >= self.next_after(before))


Interval = int | Every
"""A number of runs of whatever it is attached to, or a schedule on the clock."""


def check_interval(name: str, interval: Any) -> Interval:
    if isinstance(interval, Every):
        return interval
    try:
        return _checks.integer(name, interval)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number or an `Every(...)`; got {interval!r}.") from None


def _is_due(interval: Interval, count: int, before: Clock, now: Clock) -> bool:
    return interval.is_due(before, now) if isinstance(interval, Every) else count % interval == 0
