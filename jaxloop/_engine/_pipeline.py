"""Keeps the host a bounded number of calls ahead of the device."""

import collections
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from jaxloop._engine._budget import Budget, Counts, Proposal
from jaxloop._engine._chunk import Chunk
from jaxloop._engine._donation import Donation
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._feed import EarlyCall, Feed
from jaxloop._engine._handle import StateHandle
from jaxloop._engine._lockstep import Lockstep
from jaxloop._engine._tuning import Tuning
from jaxloop._jaxpr._cost import Work
from jaxloop._util import _arrays
from jaxloop.types import Output, Position, Request


class Done(NamedTuple):
    """A call that the device has finished.

    Attributes:
        outputs: Those of its steps, stacked, on the host.
        examples: The examples in each step.
        state: The state after it.
        position: The place in the stream after it, if the batches come from one.
        given: The state before it, unless that is too large to keep.
        steps: Its batches.
    """

    outputs: Output
    examples: list[int]
    state: StateHandle
    position: Position | None
    given: StateHandle | None
    steps: Steps


class _InFlight(NamedTuple):
    call: Call
    examples: list[int]
    position: Position | None
    given: StateHandle | None
    steps: Steps


class Pipeline:
    """The calls of one run of a loop. For each, its caller has it `agree` and `dispatch`, and takes what is done.

    A call is all the steps between two looks at the monitors, whether they run in one compiled loop or not.

    Attributes:
        executor: Runs the steps.
        feed: Holds the batches that have been read.
        lockstep: Keeps the processes together, if several take part.
        state: The state after the last call that was dispatched.
        steps_dispatched: How many steps have been.
        work: The work in the steps of the last call, if it is known.
    """

    def __init__(
        self,
        executor: Executor,
        feed: Feed,
        state: StateHandle,
        donation: Donation,
        lockstep: Lockstep | None,
        tuning: Tuning,
    ) -> None:
        self.state = executor.enter(state)
        self.steps_dispatched = 0
        self.work: Sequence[tuple[Work, int]] = ()
        self.executor = executor
        self.feed = feed
        self._donation = donation
        self.lockstep = lockstep
        self._tuning = tuning
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._agreed: Chunk | None = None
        early = feed.swap_early_call(None)
        self._early = early if early and early.executor is executor and early.given.is_same(self.state) else None
        # If the user changes the state between loops, each early call would be wasted.
        self._early_calls_pay = not executor.was_changed

    @property
    def last_result(self) -> jax.Array | None:
        """An array that is ready once the device has nothing left to do."""
        return self._in_flight[-1].call.result if self._in_flight else None

    @property
    def risks_state(self) -> bool:
        """Whether the next call overwrites the only copy of the state."""
        return self._donation.risks_state

    @property
    def must_wait(self) -> bool:
        """Whether a call must be done before the next is planned, so as to time it."""
        return self.executor.pace.seconds is None

    @property
    def most_kept(self) -> int:
        """How many calls that are done the caller may hold on to, with their states, as memory allows."""
        if self._donation.is_in_place:
            return 1
        return 0 if self._donation.is_large else self._most_in_flight() - 1

    def is_far_behind(self) -> bool:
        """Whether the batches that have been read would take longer than a signal should wait."""
        return self.feed.num_waiting * (self.executor.pace.seconds or 0) > self._tuning.seconds_in_flight

    def replace_state(self, state: StateHandle) -> None:
        """Goes on from a state that the user's code has changed. No call may be in flight."""
        self.state = self.executor.enter(state)
        self._early = None

    def make_room(self, budget: Budget) -> Iterator[Done]:
        """Waits until the next call may be queued. The calls in flight are bounded by their time and their memory."""
        if not self._in_flight or self.lockstep:  # Processes keep to `wait_for_earlier_calls`.
            return iter(())
        spare_steps = self.executor.pace.steps_in(self._tuning.seconds_in_flight)
        spare_steps -= self._steps_for(self.feed.next_ready, budget)
        may_stay = 0
        for queued in itertools.islice(reversed(self._in_flight), self._most_in_flight() - 1):
            spare_steps -= queued.steps.length
            if spare_steps < 0:
                break
            may_stay += 1
        if may_stay == len(self._in_flight):
            return iter(())
        # Waking once for many calls leaves the cores to the device, where that is the CPU.
        return self._wait_for(len(self._in_flight) - min(may_stay, 2))

    def wait_for_earlier_calls(self) -> Iterator[Done]:
        """Waits for all calls but the newest. That depends on no timing, so all processes see the same ones end."""
        while len(self._in_flight) > 1:
            yield from self._wait_for(1)

    def agree(self, budget: Budget, request: Request) -> Proposal | None:
        """Settles the next call, with the other processes if there are any. None is the end of the loop.

        Args:
            budget: The most that the call may run. With no steps, this process asks to end the loop.
            request: What this process's monitors ask for.
        """
        chunk = self.feed.next_ready if budget.steps > 0 else None
        proposal = Proposal(self._steps_for(chunk, budget), request)
        self._agreed = chunk
        if self.lockstep is None:
            return None if chunk is None else proposal
        agreement = self.lockstep.agree(chunk, proposal, budget)
        if agreement is None:
            return None
        self._agreed, proposal = agreement
        return proposal

    def dispatch(self, length: int) -> Counts:
        """Starts up to as many steps as were agreed, and does not wait for them."""
        chunk = self._agreed
        assert chunk is not None
        steps = Steps(chunk, chunk.cursor, length, self.steps_dispatched)
        early = self._early
        self._early = None
        is_started = early is not None and early.steps == steps
        call = early.call if early and is_started else self._donation.call(self.state, steps)
        rows = slice(chunk.cursor, chunk.cursor + length)
        examples = chunk.counts[rows]
        chunk.advance(length)
        given = None if self._donation.is_large and self._donation.is_in_place else self.state
        self._in_flight.append(_InFlight(call, examples, self.feed.consume(chunk), given, steps))
        self.state = call.state
        self.work = call.work
        self.steps_dispatched += length
        return Counts(length, sum(examples), sum(chunk.tokens[rows]))

    def drain(self) -> Iterator[Done]:
        """Waits for each call in flight, the oldest first."""
        while self._in_flight:
            yield from self._wait_for(1)

    def cancel(self) -> None:
        """Drops the calls in flight, because they build on one that was bad."""
        self._in_flight.clear()

    def start_next_loop(self, budget: Budget) -> jax.Array | None:
        """Starts the next loop's first call, so that the device works while this loop's actions run.

        That is left out unless dropping the call would leave no trace. Returns its result, if it was started.
        """
        executor = self.executor
        chunk = self.feed.next_ready
        if chunk is None or self.lockstep or self._donation.is_in_place or self._donation.is_large:
            return None
        if not (self._early_calls_pay and executor.is_pure and executor.is_warm_for(chunk)):
            return None
        quick_steps = executor.pace.steps_in(self._tuning.call_seconds)
        if not quick_steps:
            return None
        steps = Steps(chunk, chunk.cursor, int(min(quick_steps, self._steps_for(chunk, budget))))
        try:
            call = executor.call(self.state, steps)
        except Exception:  # The loop that gets to this call, if one does, makes it again and meets the same failure.
            return None
        self.feed.swap_early_call(EarlyCall(executor, self.state, steps, call))
        return call.result

    def _steps_for(self, chunk: Chunk | None, budget: Budget) -> int:
        """Returns the length of the next call."""
        if chunk is None:  # In an evaluation, other processes may still have data.
            return int(max(0, min(budget.steps, sys.maxsize)))
        steps = chunk.steps_within(budget)
        if steps <= 1:
            return 1
        if self._early is not None and self._early.steps.chunk is chunk:
            return int(min(steps, self._early.steps.length))
        pace = self.executor.pace
        tuning = self._tuning
        wanted = pace.steps_in(tuning.call_seconds)
        if self.executor.gains_from_long_calls:
            wanted = max(wanted, min(tuning.slow_call_steps, pace.steps_in(tuning.slow_call_seconds)))
        if budget.seconds < math.inf:
            wanted = min(wanted, pace.steps_in(max(tuning.call_seconds, budget.seconds)))
        return int(max(1, min(steps, wanted)))

    def _most_in_flight(self) -> int:
        bytes_per_call = self.executor.chunk_bytes
        if not self._donation.is_in_place:
            bytes_per_call += self.executor.rewritten_bytes
        return max(2, min(_arrays.MOST_CALLS_IN_FLIGHT, self._tuning.bytes_in_flight // max(1, bytes_per_call)))

    def _wait_for(self, count: int) -> Iterator[Done]:
        """Waits for that many of the oldest calls, and times them."""
        oldest = list(itertools.islice(self._in_flight, count))
        last = oldest[-1].call
        has_waited = not last.is_done()
        if has_waited and last.result is not None:
            # A call that failed raises when it is fetched, after the good calls before it.
            with jax.profiler.TraceAnnotation("jaxloop/wait"), contextlib.suppress(RuntimeError, ValueError):
                last.result.block_until_ready()
        steps = sum(queued.steps.length for queued in oldest)
        self.executor.pace.note(steps, oldest[0].call.dispatched, self._tuning.now(), has_waited)
        for call, examples, position, given, steps_of_call in oldest:
            try:
                outputs = call.fetch()
            except Exception:
                self.cancel()
                raise
            self._in_flight.popleft()
            yield Done(outputs, examples, call.state, position, given, steps_of_call)
