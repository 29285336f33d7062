"""The readings of the clock at which a train loop, and the whole run, must end."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jaxloop.schedule import Clock, Every

Deadline = Mapping[str, float]
"""Readings of the clock by unit, such as `{"steps": 500}`. It is met when any one of them is."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """A run's limits. A loop that is used alone has none.

    Attributes:
        totals: The deadline of the whole run.
        loop_ends: A train loop also ends whenever one of these is due.
    """

    totals: Deadline = dataclasses.field(default_factory=dict)
    loop_ends: Sequence[Every] = ()

    def __bool__(self) -> bool:
        return bool(self.totals or self.loop_ends)

    def first_met(self, clock: Clock) -> str | None:
        """Returns the unit of a total that the clock has reached."""
        return first_met(self.totals, clock)

    def end_of_loop(self, began: Clock, num_steps: float = math.inf) -> Deadline:
        """Returns the deadline of a train loop that begins at this reading."""
        schedules = [every.deadline(began) for every in self.loop_ends]
        return earliest({"steps": began.steps + num_steps}, self.totals, *schedules)

    def loop_length(self, began: Clock, num_steps: int | None = None) -> int | None:
        """Returns the most steps of such a loop, if anything bounds them."""
        end = self.end_of_loop(began, math.inf if num_steps is None else num_steps)["steps"]
        return None if end == math.inf else max(0, int(end) - began.steps)


def earliest(*deadlines: Deadline) -> Deadline:
    """Returns the deadline that is met as soon as any of these is."""
    result: dict[str, float] = {}
    for deadline in deadlines:
        for unit, reading in deadline.items():
            result[unit] = min(reading, result.get(unit, reading))
    return result


def first_met(deadline: Deadline, clock: Clock) -> str | None:
    for unit, reading in deadline.items():
        if getattr(clock, unit) >= reading:
            return unit
    return None
