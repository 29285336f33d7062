"""The monitors that every loop has: its end, its step's actions, and the run's own monitors."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

from jaxloop._state import _states
from jaxloop.actions import ActionList
from jaxloop.loop._component import Component
from jaxloop.loop._pipeline import CancelCall, Monitors
from jaxloop.run import LoopProgress, Request, RunContext, Snapshot
from jaxloop.schedule import Clock, Every
from jaxloop.step import StepProgram
from jaxloop.types import Output


def monitors_for(
    component: Component, program: StepProgram, run: RunContext, progress: LoopProgress, in_lockstep: bool
) -> Monitors:
    monitors = Monitors([], [], [])
    if component.trains:
        monitors.before_read.extend([run.actions.alarms, LoopEnd(run, progress.began)])
    # A process that evaluates by itself, while others take part in the run, cannot agree with them on anything.
    if in_lockstep or not run.coordinator.active:
        monitors.before_call.append(RunMonitors(run, component.trains, progress))
    if program.begin_actions.actions or in_lockstep:
        monitors.before_call.append(StepBeginActions(component, program, run, in_lockstep))
    if program.end_actions.actions:
        monitors.after_call.append(StepEndActions(component, program, run, progress))
    monitors.after_call.append(run.actions.progress_reports)
    return monitors


class LoopEnd:
    """Ends a train loop at the run's limits, at its `loop_ends`, and after a request to stop."""

    def __init__(self, run: RunContext, began: Clock) -> None:
        self._run = run
        self._began = began

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return _earliest(self._run.limits, self._run.loop_ends, clock)

    def poll(self, clock: Clock) -> Request:
        run = self._run
        if clock.steps == self._began.steps:
            return Request.NONE
        if run.stop_request or any(run.left(unit) <= 0 for unit in run.limits):
            return Request.END_LOOP | Request.STOP
        if any(every.is_due(self._began, clock) for every in run.loop_ends):
            return Request.END_LOOP
        return Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        pass


class RunMonitors:
    """The monitors that the run was given, as one."""

    def __init__(self, run: RunContext, trains: bool, progress: LoopProgress) -> None:
        self._run = run
        self._trains = trains
        self._progress = progress
        self._first_step = run.clock.steps

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return self._run.monitors.deadline(clock) if self._trains else {}

    def poll(self, clock: Clock) -> Request:
        request = self._run.monitors.poll(clock, "train" if self._trains else "other")
        if not request:
            return request
        if self._trains and Request.STOP in request:
            return request | Request.END_LOOP
        if not self._trains or clock.steps == self._progress.began.steps:
            return request & ~Request.END_LOOP
        return request

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        @functools.cache
        def drain() -> None:
            now = snapshot()
            if now.clock.steps > self._first_step:
                # Again, since `on_progress` and `call_at` may have changed an action's state after the last call.
                self._run.record_steps(_states.frozen(now.state), now.clock, now.position, self._progress)

        self._run.monitors.handle(agreed, drain)


class _StepActions:
    """What the begin and the end actions of a step share."""

    def __init__(self, component: Component, program: StepProgram, run: RunContext, actions: ActionList) -> None:
        self._component = component
        self._counters = program.counters
        self._run = run
        self._actions = actions
        self._periods = actions.periods()
        self._schedules = actions.schedules() if component.trains else []

    def _count(self) -> int:
        """What an integer interval counts: global steps in training, and batches in evaluation."""
        return self._run.clock.steps if self._component.trains else self._counters.calls

    def _deadline(self, clock: Clock, count: int) -> Mapping[str, float]:
        steps = min((period - count % period for period in self._periods), default=math.inf)
        return _earliest({"steps": clock.steps + steps}, self._schedules, clock)

    def _run_due(self, snapshot: Snapshot, outputs: Output | None, count: int) -> bool:
        component = self._component
        if component.trains:
            return component.run_due(self._actions, snapshot.state, outputs, count)
        is_unchanged = _states.recognizer(snapshot.state)
        wants_stop = component.run_due(self._actions, snapshot.state, outputs, count)
        if not is_unchanged(snapshot.state):
            component.warn_once(
                "An action of the step of the eval loop %r changed the state in place. The rest of that evaluation "
                "sees the change, but training does not: attach the action to a loop, or to the train step."
            )
        return wants_stop


class StepBeginActions(_StepActions):
    """Ends a train loop before the step at which one of them asks to stop."""

    def __init__(self, component: Component, program: StepProgram, run: RunContext, in_lockstep: bool) -> None:
        super().__init__(component, program, run, program.begin_actions)
        self._in_lockstep = in_lockstep

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return self._deadline(clock, self._count() + 1)

    def poll(self, clock: Clock) -> Request:
        return Request.CALLBACK if self._actions.any_due(self._count() + 1, clock) else Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        if Request.CALLBACK not in agreed or Request.END_LOOP in agreed:
            return
        wants_stop = False
        if self.poll(self._run.clock):
            wants_stop = self._run_due(snapshot(), None, self._count() + 1)
        if self._in_lockstep:
            wants_stop = self._run.synchronize(wants_stop)
        if wants_stop and self._component.trains:
            raise CancelCall


class StepEndActions(_StepActions):
    """What they change in place in the step's outputs goes into the loop's."""

    def __init__(self, component: Component, program: StepProgram, run: RunContext, progress: LoopProgress) -> None:
        super().__init__(component, program, run, program.end_actions)
        self._progress = progress

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return self._deadline(clock, self._count())

    def poll(self, clock: Clock) -> Request:
        return Request.CALLBACK if self._actions.any_due(self._count(), clock) else Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        now = snapshot()
        accumulator = self._progress.accumulator
        outputs = accumulator.last_step(self._component.name, now.clock.steps)
        outputs.num_members = self._component.num_members
        self._run_due(now, outputs, self._count())
        changes, removed = accumulator.changes_in(outputs)
        if changes or removed:
            accumulator.amend(changes, removed)
        if self._component.trains:
            self._run.record_steps(_states.frozen(now.state), self._run.clock, now.position, self._progress)


def _earliest(readings: Mapping[str, float], schedules: Iterable[Every], clock: Clock) -> dict[str, float]:
    deadline = dict(readings)
    for every in schedules:
        unit = every.unit
        deadline[unit] = min(every.next_after(clock), deadline.get(unit, math.inf))
    return deadline
