"""When the actions of a step are due within a loop."""

import math

from jaxloop._adapt import _hooks
from jaxloop.actions import ActionList
from jaxloop.loop._limits import Deadline, earliest
from jaxloop.schedule import Clock, Every
from jaxloop.step import StepProgram


class StepActions:
    """The begin or the end actions of a step, as a loop schedules them.

    Attributes:
        listed: Those actions.
    """

    def __init__(self, program: StepProgram, *, trains: bool, at_begin: bool) -> None:
        self.listed: ActionList = program.begin_actions if at_begin else program.end_actions
        self._counters = program.counters
        self._trains = trains
        self._at_begin = at_begin

    def count(self, clock: Clock) -> int:
        """Returns the number of their step, for an integer interval: global steps, or the batches of evaluations."""
        steps_done = clock.steps if self._trains else self._counters.calls
        return steps_done + 1 if self._at_begin else steps_done

    def are_due(self, clock: Clock) -> bool:
        return bool(self.listed.actions) and self.listed.any_due(self.count(clock), clock)

    def deadline(self, clock: Clock, *, only_users: bool = False) -> Deadline:
        """Returns where a call must end for the next of them, or for the next that is not built in."""
        if not self.listed.actions:
            return {}
        count = self.count(clock)
        steps = math.inf
        schedules = []
        for action in self.listed.actions:
            interval = _hooks.interval_of(action)
            if only_users and _hooks.is_built_in(action):
                continue
            if not isinstance(interval, Every):
                steps = min(steps, interval - count % interval)
            elif self._trains:
                schedules.append(interval.deadline(clock))
        deadline = {"steps": clock.steps + steps}
        return earliest(deadline, *schedules) if schedules else deadline
