"""Runs one loop's steps, keeping the host a bounded number of calls ahead of the device."""

import bisect
import collections
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxloop import _record, _states
from jaxloop._engine.executors import Executor, Fetch, is_compiled
from jaxloop._engine.feed import Feed
from jaxloop._engine.guard import NonFiniteGuard, check_step_count
from jaxloop._engine.lockstep import Lockstep, Wish
from jaxloop._engine.postmortem import Start, explained
from jaxloop._engine.session import Moment, Session, Unfinished
from jaxloop._engine.window import Window
from jaxloop.actions._base import ActionList
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock
from jaxloop.types import State

# Calls are kept this short, so that progress and time limits are prompt. Results do not depend on it.
_SECONDS_PER_CALL = 0.2


class _Call(NamedTuple):
    """A dispatched call. `since` and `steps_since` span it and the calls that were ahead of it."""

    fetch: Fetch
    counts: list[int]
    dispatched: float | None
    since: float | None
    steps_since: int
    moment: Moment | None
    start: Start


class Drive:
    """One run of a loop.

    Attributes:
        done: How many steps have been dispatched.
    """

    def __init__(
        self,
        step: Any,
        executor: Executor,
        feed: Feed,
        session: Session,
        loop: Unfinished,
        *,
        name: str,
        trains: bool,
        guard: NonFiniteGuard | None,
    ) -> None:
        self._step, self._executor, self._feed, self._session = step, executor, feed, session
        self._loop, self._name, self._trains, self._guard = loop, name, trains, guard
        self._begin_actions, self._end_actions = step_actions(step)
        self._flight: collections.deque[_Call] = collections.deque()
        self._latest: tuple[dict[str, Any], list[int]] = {}, []
        self._keeper = session.keeper if trains else None
        self._actions_ran = True
        alone = is_compiled(step) and not trains and not step.partitioner._spans_processes()
        self._lockstep: Any = Lockstep(step, executor, trains) if session.shared and not alone else None
        self.done = 0

    def run(self, state: State, steps: float) -> State:
        """Runs until `steps` are done, the data ends, or the session ends the loop."""
        self._carry = self._executor.enter(state)
        self._starts: collections.deque[Start] = collections.deque()
        began = self._session.clock.steps
        try:
            return self._run(state, steps)
        except NonFiniteError as error:
            if error._finding is None or not is_compiled(self._step):
                raise
            found = explained(error, self._step, self._executor, self._starts, began, self._session.directory())
        raise found

    def _run(self, state: State, steps: float) -> State:
        session = self._session
        self._counted = self._trains and session.feed is not None and _states.step_of(state) is not None
        try:
            while self._advance(steps - self.done):
                session.report_progress()
        except BaseException:
            # The steps in flight are good work, which a checkpoint should hold.
            with contextlib.suppress(Exception):
                while self._keeper and self._flight:
                    self._retire()
            raise
        state = self._executor.state(self._carry)
        finish = self._guard.check_params(state, session.clock.steps) if self._guard and self.done else None
        goes_on = self._trains and self.done and not (self._lockstep or session.stop or session.limit_met())
        if goes_on and (window := self._feed.staged):
            ahead = int(min(steps, self._allowed(window)))
            self._compiling(lambda: self._executor.anticipate(self._carry, window, ahead))
            session.meter.early = self._executor.result if self._executor.anticipated() else None
        self._settle()
        if finish:
            finish()
        if self._trains and self.done and self._end_actions.actions:
            session.last_step = self._last_outputs
        return state

    def _advance(self, most: float) -> bool:
        """Makes one call, with all that is due around it. Returns whether there may be another."""
        if self._trains:
            self._session.ring(self._settle)
        goes_on = most > 0 and not self._loop_is_over()
        window = (self._feed.staged or self._reading(self._feed.window)) if goes_on else None
        wish = self._wish(window, most) if window else Wish(int(min(most, sys.maxsize)) if goes_on else 0)
        if self._lockstep:
            window, wish = self._compiling(lambda: self._lockstep.agree(window, wish))
        if window is None:
            return False
        if (self._executor.seconds_per_step or 0) * self._feed.num_waiting > 2 * _SECONDS_PER_CALL:
            self._feed.raise_interruption()
        self._make_room(wish.steps)
        if (keeper := self._session.keeper) and keeper.is_due(self._trains):
            self._settle()
            if self._session.follows_with_state and self.done and (moment := self._moment()):
                keeper.note(moment)
            keeper.act()
        if wish.acts and not self._begin_step():
            return False
        self._dispatch(window, wish.steps)
        self._end_step()
        return True

    def _wish(self, window: Window, most: float) -> Wish:
        clock = self._session.clock
        examples = [reading - clock.examples for unit, reading in self._pauses() if unit == "examples"]
        acts = self._begin_actions.any_due(self._count + 1, clock)
        return Wish(int(min(most, self._allowed(window))), min(examples, default=math.inf), acts)

    def _loop_is_over(self) -> bool:
        session = self._session
        if not (self._trains and session.clock.steps > self._loop.began.steps):
            return False
        if session.stop or session.limit_met():
            return True
        return any(every.is_due(self._loop.began, session.clock) for every in session.loop_ends)

    @property
    def _count(self) -> int:
        """What the integer interval of a step's action counts."""
        return self._session.clock.steps if self._trains else getattr(self._step, "_calls", 0)

    def _begin_step(self) -> bool:
        stopped = self._session.fire(self._begin_actions, self._settle(), None, self._count + 1)
        stopped = self._session.agree(stopped) if self._lockstep else stopped
        self._actions_ran = True
        return not (stopped and self._trains)

    def _end_step(self) -> None:
        if self._end_actions.any_due(self._count, self._session.clock):
            state = self._settle()
            self._session.fire(self._end_actions, state, self._last_outputs(), self._count)
            if self._keeper and (moment := self._moment()):
                self._keeper.note(moment)

    def _last_outputs(self) -> Outputs:
        stacked, counts = self._latest
        return _record.single(_record.last_of(stacked), self._name, self._session.clock.steps, counts[-1])

    def _allowed(self, window: Window) -> float:
        """Returns how many of the window's steps may run before the host has something to do."""
        pace = self._executor.seconds_per_step
        bounds: list[float] = [
            window.left,
            1 if pace is None else max(1, _SECONDS_PER_CALL // max(pace, 1e-9)),
        ]
        bounds.append(self._executor.anticipated() or window.left)
        count, clock = self._count, self._session.clock
        bounds += [period - count % period for period in self._end_actions.periods()]
        bounds += [period - (count + 1) % period for period in self._begin_actions.periods()]
        bounds += [_steps_until(unit, reading, clock, window) for unit, reading in self._pauses()]
        return min(bounds)

    def _pauses(self) -> list[tuple[str, float]]:
        """Returns the readings of the clock at which a call must end."""
        if not self._trains:
            return []
        session = self._session
        schedules = self._begin_actions.schedules() + self._end_actions.schedules() + session.loop_ends
        pauses = [(every.unit, every.next_after(session.clock)) for every in schedules]
        pauses += [("steps", step) for step, _ in session.alarms[:1]]
        return [*pauses, *session.limits.items(), *(self._keeper.pauses() if self._keeper else ())]

    def _moment(self) -> Moment | None:
        if self._keeper is None:
            return None
        return Moment(self._executor.freeze(self._carry), self._session.clock, self._feed.mark, self._loop)

    def _dispatch(self, window: Window, steps: int) -> None:
        executor, session, flight, feed = self._executor, self._session, self._flight, self._feed
        index, before = 0 if self._trains else self.done, session.clock.steps
        # A bad gradient shows only in a later loss, so the calls before a failure are kept too.
        while len(self._starts) > (0 if executor.state_is_large else executor.most_in_flight - 1):
            self._starts.popleft()
        start = Start(None if executor.donates else self._carry, window, window.cursor, steps, before)
        with jax.profiler.TraceAnnotation("jaxloop/steps", after_step=before, steps=steps):
            self._carry, fetch = self._compiling(lambda: executor.call(self._carry, window, steps, index))
        counts = window.counts[window.cursor : window.cursor + steps]
        window.advance(steps)
        self.done += steps
        if is_compiled(self._step):
            self._step._calls += steps
        if self._trains:
            session.tick(steps, sum(counts))
            if executor.work:
                session.meter.work[executor.work] += steps
        feed.mark = window.marks[window.cursor - 1] if window.marks else None
        dispatched, ahead = executor.dispatched, sum(len(call.counts) for call in flight)
        since = dispatched and (flight[0].dispatched if flight else dispatched)
        flight.append(_Call(fetch, counts, dispatched, since, ahead + steps, self._moment(), start))
        self._reading(self._look_ahead)
        session.tick(epochs=feed.mark.epochs if feed.mark else None)
        if executor.seconds_per_step is None or self._lockstep:
            self._settle()
        if self._lockstep:
            session.agree()

    def _make_room(self, steps: int) -> None:
        """Bounds the calls in flight, by their time and by the memory of the states that they return."""
        pace, flight = self._executor.seconds_per_step, self._flight
        fit = 1 if pace is None else int(2 * _SECONDS_PER_CALL / max(pace * steps, 1e-9))
        most = max(1, min(fit, self._executor.most_in_flight))
        if len(flight) >= most:
            # Waking once for many calls leaves the cores to the device, where that is the CPU.
            keep = min(most - 1, 2)
            flight[-keep - 1].fetch()
            while len(flight) > keep:
                self._retire()

    def _look_ahead(self) -> None:
        """Reads on while the device works. That is also how the end of an epoch shows."""
        if self._executor.reads_ahead:
            self._feed.stage()
        if self._feed.mark and min(self._session.left("steps"), self._session.left("examples")) > 0:
            self._feed.peek(self._feed.mark)

    def _reading(self, read: Callable[[], Any]) -> Any:
        return self._session.read(lambda: self._compiling(read), self._executor.result if self._flight else None)

    def _compiling(self, work: Callable[[], Any]) -> Any:
        """Calls something that may compile, and books that time."""
        compiled = self._executor.compile_seconds
        result = work()
        self._session.meter.move(self._executor.compile_seconds - compiled, "compile")
        return result

    def _retire(self) -> None:
        """Waits for the oldest call, and checks and records its outputs."""
        call = self._flight[0]
        if self._guard:
            self._starts.append(call.start)
        try:
            with jax.profiler.TraceAnnotation("jaxloop/wait"):
                stacked = call.fetch()
            if self._guard:
                self._guard.check_losses(stacked, call.start.steps_before)
        except Exception:
            self._flight.clear()  # The later calls built on this one.
            raise
        self._flight.popleft()
        if call.since is not None:
            self._executor.seconds_per_step = (time.perf_counter() - call.since) / call.steps_since
        self._loop.record.add(stacked, call.counts)
        self._latest = stacked, call.counts
        if self._keeper and call.moment:
            self._keeper.note(call.moment, self._actions_ran)
            self._actions_ran = self._session.follows_with_state

    def _settle(self) -> State:
        """Waits for all calls, and returns the state."""
        while self._flight:
            self._retire()
        state = self._executor.state(self._carry)
        if self._counted:
            check_step_count(state, self._session.clock.steps, self.done)
        self._session.tick()
        return state


def step_actions(step: Any) -> tuple[ActionList, ActionList]:
    """Returns the begin and end actions that a loop runs on the step's behalf."""
    if is_compiled(step):
        return step._begin_actions, step._end_actions
    return ActionList("begin_actions", ()), ActionList("end_actions", ())


def _steps_until(unit: str, reading: float, clock: Clock, window: Window) -> float:
    """Returns after how many of the window's steps the clock reaches `reading`."""
    if unit == "steps":
        return reading - clock.steps
    if unit == "examples":
        totals = list(itertools.accumulate(window.counts[window.cursor :]))
        return bisect.bisect_left(totals, reading - clock.examples) + 1
    if unit == "epochs" and window.marks:
        return bisect.bisect_left(window.marks, reading, window.cursor, key=lambda m: m.epochs) - window.cursor + 1
    return window.left
