"""The run's clock, and schedules on it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

from jaxloop._util import _checks, _repr

__all__ = ["Clock", "Every", "Interval", "Trigger"]

# Checkpoints hold a clock under these names.
_UNITS = ("steps", "examples", "epochs", "seconds", "tokens")


@dataclasses.dataclass(frozen=True)
class Clock:
    """How far training has come. All are totals over restarts.

    Attributes:
        steps: Training steps.
        examples: The examples in those steps, over all processes.
        epochs: Complete passes through the training data.
        seconds: Wall time within runs.
        tokens: The tokens in those steps, over all processes, if the step has a `count_tokens`.
    """

    steps: int = 0
    examples: int = 0
    epochs: int = 0
    seconds: float = 0.0
    tokens: int = 0

    def to_dict(self) -> dict[str, float]:
        """Internal. Returns the readings by unit."""
        return dict(vars(self))

    @classmethod
    def from_dict(cls, readings: Mapping[str, Any]) -> Self:
        """Internal. Undoes `to_dict`."""
        return cls(**{unit: readings[unit] for unit in _UNITS if unit in readings})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Every:
    """A schedule that is due whenever the clock crosses a multiple of an amount. Give exactly one amount.

    Attributes:
        steps: A number of training steps.
        examples: A number of training examples.
        epochs: A number of epochs.
        seconds: A length of time.
        tokens: A number of training tokens.
    """

    steps: int | None = None
    examples: int | None = None
    epochs: int | None = None
    seconds: float | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        given = [unit for unit in _UNITS if getattr(self, unit) is not None]
        if len(given) != 1:
            raise ValueError(f"`Every` takes exactly one of {', '.join(_UNITS)}; got {' and '.join(given) or 'none'}.")
        (unit,) = given
        check = _checks.positive if unit == "seconds" else _checks.integer
        object.__setattr__(self, unit, check(unit, getattr(self, unit)))

    def __repr__(self) -> str:
        return f"Every({self.unit}={getattr(self, self.unit)})"

    @functools.cached_property
    def unit(self) -> str:
        """The name of the clock's field that this schedule reads."""
        return next(unit for unit in _UNITS if getattr(self, unit) is not None)

    def next_after(self, clock: Clock) -> float:
        """Returns the reading at which this schedule is next due."""
        unit = self.unit
        amount = getattr(self, unit)
        return (getattr(clock, unit) // amount + 1) * amount

    def deadline(self, clock: Clock) -> dict[str, float]:
        """Returns `next_after` with its unit, as a `run.Monitor` gives it."""
        return {self.unit: self.next_after(clock)}

    def is_due(self, before: Clock, now: Clock) -> bool:
        """Whether a multiple lies after `before`, and at or before `now`."""
        return bool(getattr(now, self.unit) >= self.next_after(before))


Interval = int | Every
"""A number of runs of whatever it is attached to, or a schedule on the clock."""


def check_interval(name: str, interval: object) -> Interval:
    """Returns `interval` if it is an `Every` or a positive integer. The error names the argument `name`."""
    if isinstance(interval, Every):
        return interval
    try:
        return _checks.integer(name, interval)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number or an `Every(...)`; got {interval!r}.") from None


class Trigger:
    """Says when a piece of work is due, and stays due until you say that it is done, also across a restart.

    Give it to a `RunContext` as a component. It is then saved with the run, and is never due in the middle of a train
    loop that a restart interrupted, so a resumed run does the work at the same steps as an unbroken one.

    Args:
        interval: An `Every`; or `n`, for every `n`th time that it is asked after further training.
        start: The clock from which the schedule counts.

    Example:
        >>> from jaxloop.schedule import Clock, Every, Trigger
        >>> trigger = Trigger(Every(steps=100))
        >>> [trigger.is_due(Clock(steps=steps)) for steps in (60, 120, 130)]
        [False, True, True]
        >>> trigger.done(Clock(steps=130))
        >>> trigger.is_due(Clock(steps=180))
        False
    """

    def __init__(self, interval: Interval = 1, *, start: Clock | None = None) -> None:
        self._interval = check_interval("interval", interval)
        self._last_asked = start or Clock()
        self._times_asked = 0
        self._is_pending = False
        self._done_step: int | None = None
        self._is_held = False

    def __repr__(self) -> str:
        return _repr.by_arguments(self)

    @property
    def interval(self) -> Interval:
        """The schedule."""
        return self._interval

    @property
    def done_step(self) -> int | None:
        """The step at which the work was last done."""
        return self._done_step

    def is_due(self, clock: Clock, count: int | None = None) -> bool:
        """Whether the work is due. Asking twice at one step changes nothing.

        Args:
            clock: The clock now.
            count: What an integer interval counts, if that is not the number of times that this was asked.
        """
        if not isinstance(clock, Clock):
            raise TypeError(f"`clock` must be a `Clock`, such as `run.clock` or `Clock(steps=...)`; got {clock!r}.")
        if self._is_held:
            return False
        interval = self._interval
        if isinstance(interval, Every):
            self._is_pending |= interval.is_due(self._last_asked, clock)
        elif clock.steps != self._last_asked.steps:
            self._times_asked += 1
            self._is_pending |= (self._times_asked if count is None else count) % interval == 0
        self._last_asked = clock
        return self._is_pending

    def done(self, clock: Clock) -> None:
        """Notes that the work has been done at this reading of the clock."""
        self._is_pending = False
        self._done_step = clock.steps

    def on_train_begin(self) -> None:
        """Internal. Called by a `RunContext` while a train loop is under way. Nothing is due until it has ended."""
        self._is_held = True

    def on_train_end(self) -> None:
        """Internal. Called by a `RunContext` when the train loop has ended."""
        self._is_held = False

    def get_state(self) -> dict[str, Any]:
        """Returns where the schedule stands, as plain data."""
        return {
            "asked": self._last_asked.to_dict(),
            "count": self._times_asked,
            "owed": self._is_pending,
            "step": self._done_step,
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Undoes `get_state`."""
        self._last_asked = Clock.from_dict(saved["asked"])
        self._times_asked = saved.get("count", 0)
        self._is_pending = saved["owed"]
        self._done_step = saved["step"]
        self._is_held = False
