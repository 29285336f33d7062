"""Takes the steps of one run of a loop: one call of the engine after the other, with all that is due in between."""

import collections
import contextlib
import math
from collections.abc import Iterable

import jax

from jaxloop._engine import Budget, Done, Executor, Pipeline, StateHandle
from jaxloop.errors import NonFiniteError
from jaxloop.loop import _interrupts
from jaxloop.loop._guard import NonFiniteGuard, check_step_count, last_countable_step
from jaxloop.loop._limits import Deadline, earliest, first_met
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._postmortem import CallInputs
from jaxloop.loop._reading import Reading
from jaxloop.loop._step_actions import StepActions
from jaxloop.loop._supervisor import Start, Supervisor
from jaxloop.outputs import Outputs, losses_in
from jaxloop.schedule import Clock
from jaxloop.types import Request, State

_NO_STEPS = Budget(steps=0)


class Driver:
    """Start at `_make_call`, which is one turn of the loop.

    Attributes:
        tokens: The tokens in the steps so far.
        recent_calls: The inputs of the last calls that were done, in which to look for the cause of a NaN.
    """

    def __init__(
        self,
        loop: LoopState,
        supervisor: Supervisor,
        start: Start,
        executor: Executor,
        pipeline: Pipeline,
        reading: Reading,
        guard: NonFiniteGuard | None,
        *,
        num_steps: float,
        is_in_lockstep: bool,
        peak_flops: float | None,
    ) -> None:
        self.tokens = 0
        self.recent_calls: collections.deque[CallInputs] = collections.deque()
        self._loop = loop
        self._trains = loop.info.trains
        self._supervisor = supervisor
        self._keeper = supervisor.keeper
        self._actions = supervisor.actions
        self._start = start
        self._executor = executor
        self._pipeline = pipeline
        self._reading = reading
        self._guard = guard
        self._num_steps = num_steps
        self._is_in_lockstep = is_in_lockstep
        self._peak_flops = peak_flops
        self._begin_actions = StepActions(executor.program, trains=self._trains, at_begin=True)
        self._end_actions = StepActions(executor.program, trains=self._trains, at_begin=False)
        self._end = start.limits.end_of_loop(start.progress.began)
        # A process that evaluates by itself, while others take part in the run, cannot agree with them on anything.
        self._polls = is_in_lockstep or not self._keeper.coordinator.active
        # The clock after each call that is in flight.
        self._clocks: collections.deque[Clock] = collections.deque()

    def run(self) -> State:
        """Runs until the steps are done, the data ends, or a limit or a monitor ends the loop."""
        self._last_step = last_countable_step(self._pipeline.state.peek()) if self._trains else math.inf
        with self._supervisor.driving(self._drain_for_monitors):
            try:
                while self._make_call():
                    pass
                return self._finish()
            except BaseException:
                if self._trains:
                    # The calls in flight are good work, which a checkpoint should hold. The first error is reported.
                    with contextlib.suppress(Exception):
                        self._retire(self._pipeline.drain())
                raise

    def _make_call(self) -> bool:
        """Makes one call, with all that is due around it. Returns whether there may be another."""
        pipeline = self._pipeline
        if self._trains and self._actions.is_alarm_due():
            self._drain()
            self._actions.ring_alarms()
            self._record_after_users_code()

        budget = self._read_next_call()
        request = Request.NONE
        if budget.steps > 0:
            # First, so that a signal that comes during the wait is not kept waiting for another call.
            self._retire(pipeline.make_room(budget))
            if self._reading.feed.next_ready or self._is_in_lockstep:
                request = self._poll()
        compiled = self._executor.compile_seconds
        proposal = pipeline.agree(budget, request)
        self._book_compilation(compiled)
        if proposal is None or (proposal.request and not self._serve(proposal.request)):
            return False

        self._dispatch(proposal.steps)
        self._read_ahead()
        if pipeline.must_wait:
            self._drain()
            self._check_step_count()
        if self._is_in_lockstep:
            self._keeper.synchronize()
        if self._end_actions.are_due(self._keeper.clock):
            self._run_end_actions()
        self._actions.report_progress()
        return True

    def _finish(self) -> State:
        pipeline = self._pipeline
        finish_check = None
        if self._guard and pipeline.steps_dispatched:
            steps = self._keeper.clock.steps
            buffers = self._executor.buffers(pipeline.state)
            finish_check = self._guard.check_state(pipeline.state, self._executor.program, steps, buffers)
        if self._may_read_next_loop() and pipeline.steps_dispatched:
            budget = self._budget_until(self._end_of_next_loop(), self._deadline())
            self._supervisor.timer.note_early_call(pipeline.start_next_loop(budget))
        self._drain()
        self._check_step_count()
        if finish_check:
            finish_check(self._start.progress.accumulator.scalar_ndim)
        self._executor.leave(pipeline.state)
        return pipeline.state.original()

    # How far to go.

    def _is_over(self) -> bool:
        if self._pipeline.steps_dispatched >= self._num_steps:
            return True
        clock = self._keeper.clock
        if not self._trains or clock.steps == self._start.progress.began.steps:
            return False
        return self._keeper.stop_request is not None or first_met(self._end, clock) is not None

    def _deadline(self) -> Deadline:
        """Returns where the next call must end for an action, an alarm or a monitor."""
        clock = self._keeper.clock
        deadlines = [self._begin_actions.deadline(clock), self._end_actions.deadline(clock)]
        if self._trains:
            deadlines += [self._actions.next_alarm(), self._supervisor.deadline(clock)]
        return earliest(*deadlines)

    def _end_of_this_loop(self) -> Deadline:
        steps_left = self._num_steps - self._pipeline.steps_dispatched
        return earliest(self._end, {"steps": self._keeper.clock.steps + steps_left})

    def _end_of_next_loop(self) -> Deadline:
        clock = self._keeper.clock
        limits = self._start.limits
        length = math.inf if limits.loop_ends else clock.steps - self._start.progress.began.steps
        return limits.end_of_loop(clock, length)

    def _budget_until(self, *deadlines: Deadline) -> Budget:
        return Budget.until(earliest(*deadlines), self._keeper.clock)

    # Reading. No batch is read before the user's code that comes before it has run, unless the data is fixed.

    def _read_next_call(self) -> Budget:
        """Reads the batches of the next call, unless that was done. Returns how far it may go."""
        reading = self._reading
        if not self._is_over():
            reading.update_epochs(self._pipeline, may_read=True)
        if self._is_over():
            return _NO_STEPS
        if not reading.feed.next_ready:
            reading.read(self._budget_for_reading(), self._pipeline)
            reading.update_epochs(self._pipeline, may_read=False)
        reading.feed.raise_if_due()
        if self._pipeline.is_far_behind():
            reading.feed.raise_interruption()
        return _at_least_one(self._budget_until(self._end_of_this_loop(), self._deadline()))

    def _read_ahead(self) -> None:
        """Reads on while the device works. That is also how the end of an epoch shows."""
        reading = self._reading
        may_read = self._executor.reads_ahead and (reading.is_fixed or not self._is_users_code_due())
        if self._is_over():
            may_read = may_read and self._may_read_next_loop()
        reading.update_epochs(self._pipeline, may_read=may_read)
        if not may_read or reading.feed.next_ready:
            return
        # With several processes, the clock has not heard of an epoch's end yet.
        has_ended_epoch = reading.stream and reading.stream.position.epochs >= self._end.get("epochs", math.inf)
        if not (self._is_over() or has_ended_epoch):
            reading.read(self._budget_for_reading(), self._pipeline)
        elif self._may_read_next_loop():
            reading.read(self._budget_for_reading(self._end_of_next_loop()), self._pipeline)
        reading.update_epochs(self._pipeline, may_read=False)

    def _budget_for_reading(self, end: Deadline | None = None) -> Budget:
        if not self._executor.reads_ahead:
            return Budget(steps=1)
        deadlines = [end or self._end_of_this_loop()]
        if not self._reading.is_fixed:
            clock = self._keeper.clock
            deadlines.append(self._end_actions.deadline(clock, only_users=True))
            # A begin action runs once its step's batch has been read, since there may be none.
            if self._begin_actions.are_due(clock):
                deadlines.append({"steps": clock.steps + 1})
            deadlines.append(self._begin_actions.deadline(clock, only_users=True))
            if self._trains:
                deadlines.append(self._actions.next_alarm())
        return _at_least_one(self._budget_until(*deadlines))

    def _is_users_code_due(self) -> bool:
        return self._end_actions.are_due(self._keeper.clock) or (self._trains and self._actions.is_alarm_due())

    def _may_read_next_loop(self) -> bool:
        if not (self._reading.goes_on and self._start.may_read_next_loop):
            return False
        return self._keeper.stop_request is None and self._start.limits.first_met(self._keeper.clock) is None

    # Monitors and actions.

    def _poll(self) -> Request:
        request = Request.NONE
        if self._polls:
            request = self._supervisor.poll("train" if self._trains else "other")
        if request:
            has_steps = self._keeper.clock.steps > self._start.progress.began.steps
            if self._trains and Request.STOP in request:
                request |= Request.END_LOOP
            elif not (self._trains and has_steps):
                request &= ~Request.END_LOOP
        if self._begin_actions.are_due(self._keeper.clock):
            request |= Request.CALLBACK
        return request

    def _serve(self, agreed: Request) -> bool:
        """Lets the monitors act, and then the step's begin actions. Returns whether the loop goes on."""
        if self._polls:
            self._supervisor.handle(agreed)
        if Request.END_LOOP in agreed:
            return False
        if Request.CALLBACK not in agreed:
            return True
        wants_stop = False
        if self._begin_actions.are_due(self._keeper.clock):
            self._drain()
            wants_stop = self._run_step_actions(self._begin_actions, None)
            self._reading.reread_state(of_next_batch=True)
        if self._is_in_lockstep:
            wants_stop = self._keeper.synchronize(wants_stop)
        return not (wants_stop and self._trains)

    def _run_end_actions(self) -> None:
        """What they change in place in the step's outputs goes into the loop's."""
        self._drain()
        accumulator = self._start.progress.accumulator
        outputs = accumulator.last_step(self._loop.name, self._keeper.clock.steps)
        self._run_step_actions(self._end_actions, outputs)
        changes, removed = accumulator.changes_in(outputs)
        if changes or removed:
            accumulator.amend(changes, removed)
        if self._trains:
            self._record_after_users_code()

    def _run_step_actions(self, actions: StepActions, outputs: Outputs | None) -> bool:
        """What they change in place in the state is trained on. Returns whether one of them asked to stop."""
        if self._loop.is_muted:
            return False
        before = self._pipeline.state
        state = before.original()
        wants_stop = self._actions.run_due(actions.listed, state, outputs, actions.count(self._keeper.clock))
        if not self._actions.may_change_state(actions.listed):
            return wants_stop
        after = StateHandle.of(state)
        if not after.is_same(before):
            self._pipeline.replace_state(after)
            if not self._trains and before.has_other_arrays_than(after):
                self._loop.warn_once(
                    "An action of the step of the eval loop %r changed the state in place. The rest of that evaluation "
                    "sees the change, but training does not: attach the action to a loop, or to the train step."
                )
        return wants_stop

    # Calls.

    def _dispatch(self, steps: int) -> None:
        pipeline = self._pipeline
        executor = self._executor
        steps_before = self._keeper.clock.steps
        if steps_before >= self._last_step:
            raise OverflowError(
                f"`state.step` overflows after step {self._last_step:,}. To train on, give it a wider integer type; "
                "int64 needs `jax_enable_x64`."
            )
        steps = int(min(steps, self._last_step - steps_before))
        for _ in range(len(self.recent_calls) - pipeline.most_kept):
            self.recent_calls.popleft()
        compiled = executor.compile_seconds
        # Until the call is noted, nothing leads to the only copy of a state that is updated in place.
        with _interrupts.deferred() if pipeline.risks_state else contextlib.nullcontext():
            with jax.profiler.TraceAnnotation("jaxloop/steps", after_step=steps_before, steps=steps):
                counts = pipeline.dispatch(steps)
            self._clocks.append(self._keeper.advance(counts) if self._trains else self._keeper.clock)
        self._book_compilation(compiled)
        self.tokens += counts.tokens
        if executor.program.fn is not None:
            executor.program.counters.add_calls(steps)
        if self._trains:
            self._supervisor.timer.count_work(pipeline.work, self._peak_flops)
            self._loop.note_programs(executor.checksums)

    def _book_compilation(self, seconds_before: float) -> None:
        if self._executor.compile_seconds != seconds_before:
            self._supervisor.timer.rebook(self._executor.compile_seconds - seconds_before, "compile")

    def _drain(self) -> None:
        """Waits for all calls."""
        self._retire(self._pipeline.drain())
        self._keeper.advance()

    def _drain_for_monitors(self) -> None:
        self._drain()
        if self._trains and self._pipeline.steps_dispatched:
            self._check_step_count()
            self._record_now()  # `on_progress` may have changed an action's state since the last call.

    def _retire(self, calls: Iterable[Done]) -> None:
        """Checks the outputs of calls that are done, keeps them, and has the supervisor record the state after each."""
        for done in calls:
            clock = self._clocks.popleft()
            if self._guard:
                self._check(self._guard, done, clock.steps - done.steps.length)
            self._start.progress.accumulator.add(done.outputs, done.examples)
            if self._trains:
                self._supervisor.record(done.state, clock, done.position)

    def _check(self, guard: NonFiniteGuard, done: Done, steps_before: int) -> None:
        # A bad gradient shows only in a later loss, so the calls before this one are kept too.
        self.recent_calls.append(CallInputs(done.given, done.steps, steps_before))
        try:
            for owner, outputs in losses_in(done.outputs, steps_before).items():
                guard.check_losses(outputs, steps_before, owner)
        except NonFiniteError:
            self._pipeline.cancel()
            if self._loop.info.rolls_back:  # An action may find an earlier cause in these outputs.
                self._start.progress.accumulator.add(done.outputs, done.examples)
            raise

    def _record_after_users_code(self) -> None:
        self._reading.reread_state()
        if self._pipeline.steps_dispatched:
            self._record_now()

    def _record_now(self) -> None:
        stream = self._reading.stream
        self._supervisor.record(self._pipeline.state, self._keeper.clock, stream.position if stream else None)

    def _check_step_count(self) -> None:
        if self._reading.stream is not None:
            check_step_count(self._pipeline.state.peek(), self._keeper.clock.steps, self._pipeline.steps_dispatched)


def _at_least_one(budget: Budget) -> Budget:
    """A loop that is not over takes a step, even if a deadline has passed."""
    if budget.steps > 0 and budget.examples > 0 and budget.tokens > 0:
        return budget
    return Budget(steps=1)
