"""Runs one loop's steps, keeping the host a bounded number of calls ahead of the device."""

import bisect
import collections
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxloop._state import _states
from jaxloop.data import Position
from jaxloop.errors import NonFiniteError
from jaxloop.loop import _interrupts, _postmortem
from jaxloop.loop._chunk import Chunk
from jaxloop.loop._executor import Call, CallInputs, Executor
from jaxloop.loop._feed import Feed
from jaxloop.loop._guard import NonFiniteGuard, check_step_count, last_countable_step
from jaxloop.loop._in_place import Updater
from jaxloop.loop._lockstep import Lockstep, Proposal
from jaxloop.loop._pace import SECONDS_IN_FLIGHT, SECONDS_PER_CALL, Pace
from jaxloop.run import LoopProgress, Monitor, Request, RunContext, Snapshot
from jaxloop.schedule import Clock
from jaxloop.types import State


class Monitors(NamedTuple):
    """The monitors of a loop, by the point at which they are polled. `Request.END_LOOP` ends the loop.

    Attributes:
        before_read: Before the pipeline waits for a batch. Each process acts for itself.
        before_call: Once there is a batch to run. The processes act together.
        after_call: When a call has been dispatched. Each process acts for itself.
    """

    before_read: list[Monitor]
    before_call: list[Monitor]
    after_call: list[Monitor]


class CancelCall(Exception):
    """Raised, in all processes, by the `handle` of a monitor before a call. The loop ends without that call."""


class _PendingCall(NamedTuple):
    """A call whose outputs have not been recorded yet, with the state, the clock and the position after it."""

    call: Call
    inputs: CallInputs
    counts: list[int]
    state: Callable[[], State]
    clock: Clock
    position: Position | None


class Pipeline:
    """One run of a loop: read a chunk, ask the monitors how far to go, dispatch a call, and retire older calls.

    Attributes:
        steps_done: How many steps have been dispatched.
        tokens_done: The tokens in those.
    """

    def __init__(
        self,
        executor: Executor,
        feed: Feed,
        run: RunContext,
        progress: LoopProgress,
        monitors: Monitors,
        *,
        updater: Updater,
        trains: bool,
        lockstep: Lockstep | None,
        guard: NonFiniteGuard | None,
        peak_flops: float | None,
    ) -> None:
        self.steps_done = 0
        self.tokens_done = 0
        self._executor = executor
        self._feed = feed
        self._run = run
        self._progress = progress
        self._monitors = monitors
        self._all_monitors = [*monitors.before_read, *monitors.before_call, *monitors.after_call]
        self._updater = updater
        self._trains = trains
        self._lockstep = lockstep
        self._guard = guard
        self._peak_flops = peak_flops
        self._stream = run.data if trains else None
        self._pending: collections.deque[_PendingCall] = collections.deque()
        self._retired: collections.deque[CallInputs] = collections.deque()
        self._last_call: Call | None = None
        self._lent_state: Snapshot | None = None
        self._run_is_over = False

    def run(self, state: State, steps: float) -> State:
        """Runs until `steps` are done, the data ends, or a monitor ends the loop."""
        self._carry = self._executor.enter(state)
        self._updater.forget_if_changed(self._carry)
        self._last_step = last_countable_step(state) if self._trains else math.inf
        if self._guard:
            self._guard.begin(state, self._executor.program)
        began = self._run.clock.steps
        try:
            return self._make_calls(steps)
        except NonFiniteError as error:
            if error.finding is None or self._executor.program.fn is None or not self._retired:
                raise
            directory = None if self._guard and self._guard.rolls_back else self._run.actions.save_dir
            explained = _postmortem.explained(error, self._executor, self._updater, self._retired, began, directory)
        raise explained

    def _make_calls(self, steps: float) -> State:
        try:
            while self._advance(steps - self.steps_done):
                pass
            return self._finish(steps)
        except BaseException:
            # The calls in flight are good work, which a checkpoint should hold. The first error is the one to report.
            needs_them = self._trains and (
                self._run.monitors.use_snapshots or self._updater.overwrites(self._executor, self._run)
            )
            with contextlib.suppress(Exception):
                while needs_them and self._pending:
                    self._retire()
            raise

    def _advance(self, most_steps: float) -> bool:
        """Makes one call, with all that is due around it. Returns whether there may be another."""
        request = self._serve(self._monitors.before_read)
        self._run_is_over = Request.STOP in request
        chunk = None
        proposal = Proposal(0)
        if most_steps > 0 and Request.END_LOOP not in request:
            chunk = self._next_chunk()
            proposal = self._propose(chunk, most_steps)
        if self._lockstep:
            with self._booking_compilation():
                chunk, proposal = self._lockstep.agree(chunk, proposal)
        if chunk is None:
            return False

        if proposal.request:
            try:
                for monitor in self._monitors.before_call:
                    self._let_handle(monitor, proposal.request)
            except CancelCall:
                return False
            if Request.END_LOOP in proposal.request:
                return False
        countable_steps = self._last_step - self._run.clock.steps
        if countable_steps <= 0:
            raise OverflowError(
                f"`state.step` overflows after step {self._last_step:,}. To train on, give it a wider integer type; "
                "int64 needs `jax_enable_x64`."
            )
        self._dispatch(chunk, int(min(proposal.steps, countable_steps)))
        self._serve(self._monitors.after_call)
        return True

    def _finish(self, steps: float) -> State:
        state = self._executor.state(self._carry)
        finish_check = None
        if self._guard and self._last_call:
            program = self._executor.program
            # A state without `params` counts as all parameters, but a replay buffer is too big to search in each loop.
            buffers = self._executor.buffers(self._carry) if program.params_of(state) is state else []
            steps_so_far = self._run.clock.steps
            finish_check = self._guard.check_state(state, program, steps_so_far, self._last_call.has_nans, buffers)
        if self._stream is not None and self._last_call and not (self._lockstep or self._run_is_over):
            self._start_next_loop(steps)
        self._drain(state)
        if finish_check:
            finish_check()
        return state

    # Monitors.

    def _serve(self, monitors: Sequence[Monitor]) -> Request:
        """Lets each monitor act on its own request. Returns all the requests."""
        requests = Request.NONE
        for monitor in monitors:
            request = monitor.poll(self._run.clock)
            if request:
                self._let_handle(monitor, request)
                requests |= request
        return requests

    def _let_handle(self, monitor: Monitor, request: Request) -> None:
        try:
            monitor.handle(request, self._snapshot)
        finally:
            lent = self._lent_state
            self._lent_state = None
            if lent is not None:
                self._carry = self._executor.reenter(lent.state)
                self._updater.forget_if_changed(self._carry)

    def _snapshot(self) -> Snapshot:
        """Waits for the device. What a monitor changes in the state, in place, is trained on."""
        if self._lent_state is None:
            state = self._executor.state(self._carry)
            self._drain(state)
            self._lent_state = Snapshot(state, self._run.clock, self._position())
        return self._lent_state

    def _propose(self, chunk: Chunk | None, most_steps: float) -> Proposal:
        if chunk is None:  # In an evaluation, other processes may still have data.
            return Proposal(int(min(most_steps, sys.maxsize)), request=self._poll())
        early = self._executor.early
        wanted = early.steps if early else self._executor.pace.steps_per_call()
        steps, amounts = self._until_deadline(chunk, min(most_steps, wanted))
        # First, so that a signal that comes during the wait is not kept waiting for another call.
        self._make_room(steps)
        return Proposal(steps, request=self._poll(), **amounts)

    def _poll(self) -> Request:
        clock = self._run.clock
        request = Request.NONE
        for monitor in self._monitors.before_call:
            request |= monitor.poll(clock)
        return request

    def _until_deadline(self, chunk: Chunk, most_steps: float) -> tuple[int, dict[str, float]]:
        """Returns how many of the chunk's steps may run in one call, and the examples and tokens that end it."""
        clock = self._run.clock
        steps = min(most_steps, chunk.left, self._executor.most_steps)
        amounts = {"examples": math.inf, "tokens": math.inf}
        for monitor in self._all_monitors:
            for unit, reading in monitor.deadline(clock).items():
                steps = min(steps, _steps_until(unit, reading, clock, chunk, self._executor.pace))
                if unit in amounts:
                    amounts[unit] = min(amounts[unit], reading - getattr(clock, unit))
        return max(1, int(steps)), amounts

    # Reading.

    def _next_chunk(self) -> Chunk | None:
        chunk = self._feed.next_ready
        if chunk is None:
            with self._reading():
                chunk = self._feed.next_chunk()
        seconds_waiting = self._feed.num_waiting * (self._executor.pace.seconds or 0)
        if seconds_waiting > SECONDS_IN_FLIGHT:
            # Ctrl-C in a read waits for the batches before it only if they are quick.
            interruption = self._feed.take_interruption()
            if interruption is not None:
                raise interruption
        return chunk

    def _read_ahead(self) -> None:
        """Reads on while the device works. That is also how the end of an epoch shows."""
        with self._reading():
            if self._executor.reads_ahead:
                self._feed.read_ahead()
            if self._stream is not None and min(map(self._run.left, ("steps", "examples", "tokens"))) > 0:
                self._feed.find_end_of_epoch()
        self._run.advance(epochs=None if self._stream is None else self._stream.position.epochs)

    def _position(self) -> Position | None:
        return None if self._stream is None else self._stream.position

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        in_flight = self._pending[-1].call.result if self._pending else None
        with self._run.timer.timing("input", in_flight), self._booking_compilation():
            yield

    @contextlib.contextmanager
    def _booking_compilation(self) -> Iterator[None]:
        before = self._executor.compile_seconds
        yield
        self._run.timer.rebook(self._executor.compile_seconds - before, "compile")

    # Calls.

    def _dispatch(self, chunk: Chunk, steps: int) -> None:
        executor = self._executor
        overwrites = self._updater.overwrites(executor, self._run)
        self._forget_retired(overwrites)
        # Until the call is noted, nothing leads to the only copy of the state.
        with _interrupts.deferred() if overwrites else contextlib.nullcontext():
            self._start_call(chunk, steps, overwrites)
        self._read_ahead()
        if executor.pace.seconds is None or self._lockstep:
            self._drain(executor.state(self._carry))
        if self._lockstep:
            self._run.synchronize()

    def _start_call(self, chunk: Chunk, steps: int, overwrites: bool) -> None:
        executor = self._executor
        run = self._run
        inputs = CallInputs(self._carry, chunk, chunk.cursor, steps, run.clock.steps)
        call = executor.take_early(self._carry, chunk, steps)
        if call is None:
            with _annotation(run.clock, steps), self._booking_compilation():
                call = self._updater.call(executor, run, inputs, 0 if self._trains else self.steps_done, overwrites)
        if overwrites:
            inputs = inputs._replace(carry=None)
        self._last_call = call
        self._carry = call.carry

        counts = chunk.counts[chunk.cursor : chunk.cursor + steps]
        tokens = sum(chunk.tokens[chunk.cursor : chunk.cursor + steps])
        self.tokens_done += tokens
        chunk.advance(steps)
        self._feed.consume(chunk)
        self.steps_done += steps
        if executor.program.fn is not None:
            executor.program.counters.add_calls(steps)
        if self._trains:
            run.advance(steps, sum(counts), tokens=tokens)
            run.journal.note_programs(executor.checksums)
            for work, count in call.work:
                run.timer.count_work(work, count, self._peak_flops)
        self._pending.append(
            _PendingCall(call, inputs, counts, executor.freeze(call.carry), run.clock, self._position())
        )

    def _forget_retired(self, overwrites: bool) -> None:
        """A bad gradient shows only in a later loss, so some calls before a failure are kept, as memory allows."""
        if overwrites:
            most_retired = 1
        elif self._executor.rewritten_bytes > _states.LARGE_STATE_BYTES:
            most_retired = 0
        else:
            most_retired = self._executor.most_in_flight - 1
        while len(self._retired) > most_retired:
            self._retired.popleft()
        if overwrites:
            calls = [*self._retired, *(pending.inputs for pending in self._pending)]
            self._updater.forget_before(calls[0].steps_before if calls else self._run.clock.steps)

    def _start_next_loop(self, most_steps: float) -> None:
        """Starts the next loop's first call, so that the device works while this loop's actions run."""
        executor = self._executor
        chunk = self._feed.next_ready
        most_steps = min(most_steps, executor.pace.steps_in(SECONDS_PER_CALL))
        if chunk is not None and most_steps and not self._updater.overwrites(executor, self._run):
            steps, _ = self._until_deadline(chunk, most_steps)
            # The loop that gets to this call, if one does, makes it again and meets the same failure.
            with contextlib.suppress(Exception), _annotation(self._run.clock, steps), self._booking_compilation():
                executor.start_early(self._carry, chunk, steps)
        self._run.timer.note_early_call(executor.early and executor.early.call.result)

    def _make_room(self, steps: int) -> None:
        """Bounds the calls in flight, by their time and by the memory of the states that they return."""
        spare_steps = self._executor.pace.steps_in(SECONDS_IN_FLIGHT) - steps
        may_stay = 0
        for pending in itertools.islice(reversed(self._pending), self._executor.most_in_flight - 1):
            spare_steps -= len(pending.counts)
            if spare_steps < 0:
                break
            may_stay += 1
        if may_stay < len(self._pending):
            # Waking once for many calls leaves the cores to the device, where that is the CPU.
            self._wait(len(self._pending) - min(may_stay, 2))

    def _drain(self, state: State) -> None:
        """Waits for all calls. `state` is the one after them."""
        while self._pending:
            self._wait(1)
        if self._stream is not None:
            check_step_count(state, self._run.clock.steps, self.steps_done)
        self._run.advance()

    def _wait(self, count: int) -> None:
        """Waits for that many of the oldest calls, times them, and retires them."""
        oldest = list(itertools.islice(self._pending, count))
        last = oldest[-1].call
        ended = None
        # A call that failed raises in `_retire`, after the good calls before it have been recorded.
        with jax.profiler.TraceAnnotation("jaxloop/wait"), contextlib.suppress(RuntimeError, ValueError):
            if last.result is not None and not last.is_done():
                last.result.block_until_ready()
                ended = time.perf_counter()
        for _ in oldest:
            self._retire()
        steps = sum(len(pending.counts) for pending in oldest)
        self._executor.pace.note(oldest[0].call.dispatched, steps, ended)

    def _retire(self) -> None:
        """Checks and records the outputs of the oldest call."""
        pending = self._pending[0]
        if self._guard:
            self._retired.append(pending.inputs)
        try:
            stacked = pending.call.fetch()
            if self._guard:
                steps_before = pending.inputs.steps_before
                for owner, outputs in self._executor.program.losses_of(stacked, steps_before).items():
                    self._guard.check_losses(outputs, steps_before, owner)
        except Exception as error:
            self._pending.clear()  # The later calls built on this one.
            if isinstance(error, NonFiniteError) and self._guard and self._guard.rolls_back:
                self._progress.accumulator.add(stacked, pending.counts)  # They may show an earlier cause.
            raise
        self._pending.popleft()
        self._progress.accumulator.add(stacked, pending.counts)
        if self._trains:
            self._run.record_steps(pending.state, pending.clock, pending.position, self._progress)


def _steps_until(unit: str, reading: float, clock: Clock, chunk: Chunk, pace: Pace) -> float:
    """Returns after how many of the chunk's remaining steps the clock reaches `reading`."""
    if unit == "steps":
        return reading - clock.steps
    if unit == "seconds":
        return pace.steps_in(max(SECONDS_PER_CALL, reading - clock.seconds))
    if unit == "examples":
        return chunk.steps_to_reach(examples=reading - clock.examples)
    if unit == "tokens":
        return chunk.steps_to_reach(tokens=reading - clock.tokens)
    if unit == "epochs" and chunk.positions:
        row = bisect.bisect_left(chunk.positions, reading, chunk.cursor, key=lambda position: position.epochs)
        return row - chunk.cursor + 1
    return math.inf


def _annotation(clock: Clock, steps: int) -> contextlib.AbstractContextManager[object]:
    return jax.profiler.TraceAnnotation("jaxloop/steps", after_step=clock.steps, steps=steps)
