"""How far one run of a loop may go: where it ends, where its next call ends, and how far it may read."""

import math

from jaxloop._engine import Budget
from jaxloop.loop._limits import Deadline, earliest, first_met
from jaxloop.loop._step_actions import StepActions
from jaxloop.loop._supervisor import Start, Supervisor
from jaxloop.step import StepProgram


class Horizon:
    """Answers from the clock and the schedules. It waits for nothing, and calls no action.

    Attributes:
        begin_actions: Those of the step.
        end_actions: Likewise.
    """

    def __init__(
        self, supervisor: Supervisor, start: Start, program: StepProgram, *, trains: bool, num_steps: float
    ) -> None:
        self.begin_actions = StepActions(program, trains=trains, at_begin=True)
        self.end_actions = StepActions(program, trains=trains, at_begin=False)
        self._supervisor = supervisor
        self._keeper = supervisor.keeper
        self._start = start
        self._trains = trains
        self._steps_left = num_steps
        self._end = start.limits.end_of_loop(start.progress.began)

    def note_steps(self, steps: int) -> None:
        self._steps_left -= steps

    @property
    def has_taken_a_step(self) -> bool:
        """Whether it is a train loop that has taken a step, perhaps before a restart. Only then may it be cut short."""
        return self._trains and self._keeper.clock.steps > self._start.progress.began.steps

    def is_over(self) -> bool:
        if self._steps_left <= 0:
            return True
        if not self.has_taken_a_step:
            return False
        return self._keeper.stop_request is not None or first_met(self._end, self._keeper.clock) is not None

    def ends_with_epoch(self, epochs: int) -> bool:
        return epochs >= self._end.get("epochs", math.inf)

    def is_followed_by_training(self) -> bool:
        """Whether, as far as can be told, the run goes on after this loop."""
        return self._keeper.stop_request is None and self._start.limits.first_met(self._keeper.clock) is None

    def is_users_code_due(self) -> bool:
        """Whether an action or an alarm is to be called before the next step."""
        if self._trains and self._supervisor.actions.is_alarm_due():
            return True
        return self.end_actions.are_due(self._keeper.clock)

    def for_call(self, *, of_next_loop: bool = False) -> Budget:
        """Returns how far the next call may go: to the loop's end, or to an action, an alarm or a monitor."""
        clock = self._keeper.clock
        deadlines = [self.begin_actions.deadline(clock), self.end_actions.deadline(clock)]
        if self._trains:
            deadlines += [self._supervisor.actions.next_alarm(), self._supervisor.deadline(clock)]
        return self._budget(deadlines, of_next_loop)

    def for_reading(self, *, is_fixed: bool, of_next_loop: bool = False) -> Budget:
        """Returns how far the data may be read: to the loop's end and, unless it is fixed, to the user's next code."""
        if is_fixed:
            return self._budget([], of_next_loop)
        clock = self._keeper.clock
        if self.begin_actions.are_due(clock):
            return Budget(steps=1)  # A begin action runs once its step's batch has been read, since there may be none.
        deadlines = [actions.deadline(clock, only_users=True) for actions in (self.begin_actions, self.end_actions)]
        if self._trains:
            deadlines.append(self._supervisor.actions.next_alarm())
        return self._budget(deadlines, of_next_loop)

    def _budget(self, deadlines: list[Deadline], of_next_loop: bool) -> Budget:
        clock = self._keeper.clock
        if of_next_loop:
            limits = self._start.limits
            # Without a schedule, the next loop is taken to be as long as this one.
            length = math.inf if limits.loop_ends else clock.steps - self._start.progress.began.steps
            ends = [limits.end_of_loop(clock, length)]
        else:
            ends = [self._end, {"steps": clock.steps + self._steps_left}]
        budget = Budget.until(earliest(*ends, *deadlines), clock)
        is_stopping = self._trains and self._keeper.stop_request is not None
        if budget.steps > 0 and budget.examples > 0 and budget.tokens > 0 and not is_stopping:
            return budget
        return Budget(steps=1)  # A loop that is not over takes a step, even if it is late for that.
