"""Where a compiled call must end, because the host has something to do there."""

import bisect
import itertools
import math

from jaxloop._engine.session import Session
from jaxloop._engine.window import Window
from jaxloop.actions import ActionList
from jaxloop.schedule import Clock


class Cuts:
    """Follows a step's actions and, in training, the session's schedules and limits."""

    def __init__(self, session: Session, begin_actions: ActionList, end_actions: ActionList, trains: bool) -> None:
        self._session, self._trains = session, trains
        self._periods = [(n, 0) for n in end_actions.periods()] + [(n, 1) for n in begin_actions.periods()]
        self._schedules = begin_actions.schedules() + end_actions.schedules() + session.loop_ends

    def steps(self, window: Window, row: int, clock: Clock, count: int) -> float:
        """Returns how many steps may run from `row` on. `count` is what an action's integer interval counts."""
        bounds = [period - (count + offset) % period for period, offset in self._periods]
        pauses = [_steps_until(unit, reading, clock, window, row) for unit, reading in self._pauses(clock)]
        return min([window.size - row, *bounds, *pauses])

    def examples(self, clock: Clock) -> float:
        """Returns after how many more examples a call must end."""
        return min((at - clock.examples for unit, at in self._pauses(clock) if unit == "examples"), default=math.inf)

    def _pauses(self, clock: Clock) -> list[tuple[str, float]]:
        """Returns the readings of the clock at which a call must end."""
        if not self._trains:
            return []
        session = self._session
        pauses = [(every.unit, every.next_after(clock)) for every in self._schedules]
        pauses += [("steps", step) for step, _ in session.alarms[:1]]
        return [*pauses, *session.limits.items(), *(session.keeper.pauses(clock) if session.keeper else ())]


def _steps_until(unit: str, reading: float, clock: Clock, window: Window, row: int) -> float:
    """Returns after how many steps from `row` on the clock reaches `reading`."""
    if unit == "steps":
        return reading - clock.steps
    if unit == "examples":
        return bisect.bisect_left(list(itertools.accumulate(window.counts[row:])), reading - clock.examples) + 1
    if unit == "epochs" and window.marks:
        return bisect.bisect_left(window.marks, reading, row, key=lambda mark: mark.epochs) - row + 1
    return math.inf
