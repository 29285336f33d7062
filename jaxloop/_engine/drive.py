"""Runs one loop's steps, keeping the host a bounded number of calls ahead of the device."""

import collections
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxloop._engine.cuts import Cuts
from jaxloop._engine.executors import Call, Executor, is_compiled
from jaxloop._engine.feed import Feed
from jaxloop._engine.guard import NonFiniteGuard, check_step_count
from jaxloop._engine.lockstep import Lockstep, Wish
from jaxloop._engine.pace import SECONDS_PER_CALL
from jaxloop._engine.postmortem import Start, explained
from jaxloop._engine.session import Moment, Session, Unfinished
from jaxloop._engine.window import Window
from jaxloop._util import _states
from jaxloop.actions import ActionList
from jaxloop.errors import NonFiniteError
from jaxloop.outputs import Outputs
from jaxloop.types import State


class _Flying(NamedTuple):
    """A call whose outputs have not been recorded yet."""

    call: Call
    counts: list[int]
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
        self._cuts = Cuts(session, self._begin_actions, self._end_actions, trains)
        self._flight: collections.deque[_Flying] = collections.deque()
        self._last: Call | None = None
        self._latest: tuple[dict[str, Any], list[int]] = {}, []
        self._keeper = session.keeper if trains else None
        self._actions_ran = True
        alone = is_compiled(step) and not trains and not step.partitioner.spans_processes()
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
        self._counted = self._trains and session.feed is not None and _states.counts_steps(state)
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
        finish = None
        if self._guard and self._last:
            finish = self._guard.check_params(state, session.clock.steps, self._last.has_nans)
        if self._trains and self._last and not (self._lockstep or session.stop or session.limit_met()):
            self._start_early(self._last, steps)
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
        seconds_waiting = (self._executor.pace.seconds or 0) * self._feed.num_waiting
        if seconds_waiting > 2 * SECONDS_PER_CALL or len(self._executor.early) > 1:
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

    def _start_early(self, last: Call, most: float) -> None:
        """Starts the next loop's first call, so that the device works while actions run.

        Rather than wait for `last`, it then reads on from a slow loader, until the device has work for its next stall.
        """
        early, meter = self._executor.early, self._session.meter
        with contextlib.suppress(Exception):  # A failure is for the loop that gets there, if one does.
            while early.pays and (not early or (self._needs_cover() and not last.is_done())):
                if not self._call_early((early.last or last).carry, most):
                    break
        meter.early = early.last.result if early else None
        meter.note_ahead(early.steps_done, self._executor.pace.seconds or 0)

    def _call_early(self, carry: Any, most: float) -> bool:
        """Adds a call to the early ones. Returns whether it could."""
        early, feed, clock = self._executor.early, self._feed, self._session.clock
        if early and early.steps == feed.num_ready:
            self._reading(feed.read)
        place = feed.after(early.steps, clock)
        if place is None or not self._executor.can_run_early(place[0]):
            return False
        window, row, clock = place
        steps = int(min(most, self._steps_in_a_call(), self._cuts.steps(window, row, clock, clock.steps)))
        if steps > 0:
            early.add(carry, window, row, steps, self._call(carry, window, row, steps))
        return steps > 0

    def _needs_cover(self) -> bool:
        executor, stalls, early = self._executor, self._feed.stalls, self._executor.early
        if not stalls.seconds or len(early) + len(self._flight) >= executor.most_in_flight:
            return False
        pace = executor.pace.seconds or math.inf
        own = sum(len(flying.counts) for flying in self._flight if not flying.call.is_done())
        if early.steps * pace >= stalls.cover or (own + early.steps) * pace >= stalls.queue:
            return False
        return not (self._keeper and self._keeper.is_due(training=False))

    def _wish(self, window: Window, most: float) -> Wish:
        clock, count = self._session.clock, self._count
        steps = self._executor.early.first_steps or self._steps_in_a_call()
        steps = min(most, steps, self._cuts.steps(window, window.cursor, clock, count))
        examples = self._cuts.examples(clock) if self._lockstep else math.inf
        return Wish(int(steps), examples, self._begin_actions.any_due(count + 1, clock))

    def _steps_in_a_call(self) -> float:
        if (pace := self._executor.pace.seconds) is None:
            return 1
        return max(1, max(SECONDS_PER_CALL, self._feed.stalls.queue / self._executor.most_in_flight) // max(pace, 1e-9))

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
        return self._loop.record.last_step(self._name, self._session.clock.steps)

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
        call = executor.early.take(self._carry, window, steps)
        self._last = call = call or self._call(self._carry, window, window.cursor, steps, index)
        self._carry = call.carry
        counts = window.counts[window.cursor : window.cursor + steps]
        window.advance(steps)
        self.done += steps
        if is_compiled(self._step):
            self._step._counters.add_calls(steps)
        if self._trains:
            session.tick(steps, sum(counts))
            if call.work:
                session.meter.work[call.work] += steps
        feed.mark = window.marks[window.cursor - 1] if window.marks else None
        flight.append(_Flying(call, counts, self._moment(), start))
        self._reading(self._look_ahead)
        session.tick(epochs=feed.mark.epochs if feed.mark else None)
        if executor.pace.seconds is None or self._lockstep:
            self._settle()
        if self._lockstep:
            session.agree()

    def _call(self, carry: Any, window: Window, row: int, steps: int, index: int = 0) -> Call:
        after = self._session.clock.steps + self._executor.early.steps
        with jax.profiler.TraceAnnotation("jaxloop/steps", after_step=after, steps=steps):
            return self._compiling(lambda: self._executor.call(carry, window, row, steps, index))

    def _make_room(self, steps: int) -> None:
        """Bounds the calls in flight, by their time and by the memory of the states that they return."""
        executor, stalls, flight = self._executor, self._feed.stalls, self._flight
        spare, stay = stalls.queue / max(executor.pace.seconds or math.inf, 1e-9) - steps, 0
        for flying in itertools.islice(reversed(flight), executor.most_in_flight - 1):
            if (spare := spare - len(flying.counts)) < 0:
                break
            stay += 1
        if stay < len(flight):
            # Waking once for many calls leaves the cores to the device, where that is the CPU.
            self._wait(len(flight) - (stay if stalls.seconds else min(stay, 2)))

    def _look_ahead(self) -> None:
        """Reads on while the device works. That is also how the end of an epoch shows."""
        if self._executor.reads_ahead:
            self._feed.stage()
        if self._feed.mark and min(self._session.left("steps"), self._session.left("examples")) > 0:
            self._feed.peek(self._feed.mark)

    def _reading(self, read: Callable[[], Any]) -> Any:
        last = self._executor.early.last or (self._last if self._flight else None)
        return self._session.read(lambda: self._compiling(read), last and last.result)

    def _compiling(self, work: Callable[[], Any]) -> Any:
        """Calls something that may compile, and books that time."""
        compiled = self._executor.compile_seconds
        result = work()
        self._session.meter.move(self._executor.compile_seconds - compiled, "compile")
        return result

    def _wait(self, count: int) -> None:
        """Waits for that many of the oldest calls, times them, and retires them."""
        calls = list(itertools.islice(self._flight, count))
        last, ended = calls[-1].call, None
        with jax.profiler.TraceAnnotation("jaxloop/wait"), contextlib.suppress(Exception):
            if not last.is_done():
                last.result.block_until_ready()  # A failure shows in `_retire`.
                ended = time.perf_counter()
        for _ in calls:
            self._retire()
        steps = sum(len(flying.counts) for flying in calls)
        self._executor.pace.note(calls[0].call.dispatched, steps, ended, trust=not self._feed.stalls.seconds)

    def _retire(self) -> None:
        """Checks and records the outputs of the oldest call."""
        call, counts, moment, start = self._flight[0]
        if self._guard:
            self._starts.append(start)
        try:
            stacked = call.fetch()
            if self._guard:
                self._guard.check_losses(stacked, start.steps_before)
        except Exception:
            self._flight.clear()  # The later calls built on this one.
            raise
        self._flight.popleft()
        self._loop.record.add(stacked, counts)
        self._latest = stacked, counts
        if self._keeper and moment:
            self._keeper.note(moment, self._actions_ran)
            self._actions_ran = self._session.follows_with_state

    def _settle(self) -> State:
        """Waits for all calls, and returns the state."""
        while self._flight:
            self._wait(1)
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
