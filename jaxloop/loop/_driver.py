"""Takes the steps of one run of a loop: one call of the engine after the other, with all that is due in between."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable

import jax

from jaxloop._engine import Budget, Done, Pipeline, StateHandle
from jaxloop.errors import NonFiniteError
from jaxloop.loop import _interrupts
from jaxloop.loop._guard import NonFiniteGuard, check_step_count, last_countable_step
from jaxloop.loop._horizon import Horizon
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._postmortem import CallInputs
from jaxloop.loop._reading import Reading
from jaxloop.loop._step_actions import StepActions
from jaxloop.loop._supervisor import Start, StepsDone, Supervisor
from jaxloop.outputs import Outputs, losses_in
from jaxloop.schedule import Clock
from jaxloop.types import Request, State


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
        pipeline: Pipeline,
        horizon: Horizon,
        reading: Reading,
        guard: NonFiniteGuard | None,
        peak_flops: float | None,
    ) -> None:
        self.tokens = 0
        self.recent_calls: collections.deque[CallInputs] = collections.deque()
        self._loop = loop
        self._trains = loop.info.trains
        self._supervisor = supervisor
        self._keeper = supervisor.keeper
        self._actions = supervisor.actions
        self._accumulator = start.progress.accumulator
        self._on_steps = start.on_steps
        self._executor = pipeline.executor
        self._pipeline = pipeline
        self._reading = reading
        self._guard = guard
        self._horizon = horizon
        self._peak_flops = peak_flops
        self._last_step = last_countable_step(pipeline.state.peek()) if self._trains else math.inf
        # A process that evaluates by itself, while others take part in the run, cannot agree with them on anything.
        self._polls = pipeline.lockstep is not None or not self._keeper.coordinator.active
        # The clock after each call that is in flight, by the index of its first batch.
        self._clocks: dict[int, Clock] = {}
        # Likewise, what finishes the check of the state after it.
        self._state_checks: dict[int, Callable[[bool], None]] = {}

    def run(self) -> State:
        """Runs until the steps are done, the data ends, or a limit or a monitor ends the loop."""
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

        budget = Budget(steps=0)
        request = Request.NONE
        if self._reading.before_call():
            budget = self._horizon.for_call()
            # First, so that a signal that comes during the wait is not kept waiting for another call.
            self._retire(pipeline.make_room(budget))
            if pipeline.feed.next_ready or pipeline.lockstep:
                request = self._poll()
        compiled = self._executor.compile_seconds
        proposal = pipeline.agree(budget, request)
        self._book_compilation(compiled)
        if proposal is None or (proposal.request and not self._serve(proposal.request)):
            return False

        self._dispatch(proposal.steps)
        self._reading.after_call()
        must_wait = self._keep_together() if pipeline.lockstep else pipeline.must_wait
        if must_wait:
            self._drain()
            self._check_step_count()
        if self._horizon.end_actions.are_due(self._keeper.clock):
            self._run_end_actions()
        self._actions.report_progress()
        return True

    def _keep_together(self) -> bool:
        """Sets the clocks alike while the newest call runs. Returns whether any process must wait for that call.

        Then all do, since a call that is done may raise an error, and all must raise it at the same point.
        """
        self._retire(self._pipeline.wait_for_earlier_calls())
        self._keeper.synchronize()
        has_alarm = self._trains and self._actions.is_alarm_due()
        must_wait = self._pipeline.must_wait or has_alarm or self._horizon.end_actions.are_due(self._keeper.clock)
        return self._keeper.coordinator.any("waiting for the devices", must_wait)

    def _finish(self) -> State:
        pipeline = self._pipeline
        finish_check = self._start_state_check()
        if pipeline.steps_dispatched and self._reading.reads_next_loop():
            budget = self._horizon.for_call(of_next_loop=True)
            self._supervisor.timer.note_early_call(pipeline.start_next_loop(budget))
        self._drain()
        self._check_step_count()
        if finish_check:
            finish_check(True)
        self._executor.leave(pipeline.state)
        return pipeline.state.original()

    def _start_state_check(self) -> Callable[[bool], None] | None:
        if self._guard is None or not self._pipeline.steps_dispatched:
            return None
        state = self._pipeline.state
        steps = self._keeper.clock.steps
        return self._guard.check_state(state, self._executor.program, steps, self._executor.buffers(state))

    # Monitors and actions.

    def _poll(self) -> Request:
        request = Request.NONE
        if self._polls:
            request = self._supervisor.poll("train" if self._trains else "other")
        if self._trains and Request.STOP in request:
            request |= Request.END_LOOP
        elif request and not self._horizon.has_taken_a_step:
            request &= ~Request.END_LOOP
        if self._horizon.begin_actions.are_due(self._keeper.clock):
            request |= Request.CALLBACK
        return request

    def _serve(self, agreed: Request) -> bool:
        """Lets the monitors act, and then the step's begin actions. Returns whether the loop goes on."""
        if self._pipeline.lockstep:
            self._drain()  # In all processes, and not only in those whose monitors ask for it.
        if self._polls:
            self._supervisor.handle(agreed)
        if Request.END_LOOP in agreed:
            return False
        if Request.CALLBACK not in agreed:
            return True
        wants_stop = False
        if self._horizon.begin_actions.are_due(self._keeper.clock):
            self._drain()
            wants_stop = self._run_step_actions(self._horizon.begin_actions, None)
            self._reading.after_users_code(has_read_next_batch=True)
        if self._pipeline.lockstep:
            wants_stop = self._keeper.synchronize(wants_stop)
        return not (wants_stop and self._trains)

    def _run_end_actions(self) -> None:
        """What they change in place in the step's outputs goes into the loop's."""
        self._drain()
        accumulator = self._accumulator
        outputs = accumulator.last_step(self._loop.name, self._keeper.clock.steps)
        self._run_step_actions(self._horizon.end_actions, outputs)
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
            if self._guard:
                self._guard.note_given(after, self._executor.program, known=before.leaves)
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
        if not steps_before and self._trains and (chunk := pipeline.feed.next_ready):
            executor.program.check_start(pipeline.state.peek(), chunk.batch(chunk.cursor))
        steps = int(min(steps, self._last_step - steps_before))
        for _ in range(len(self.recent_calls) - pipeline.most_kept):
            self.recent_calls.popleft()
        compiled = executor.compile_seconds
        index = pipeline.steps_dispatched
        # Until the call is noted, nothing leads to the only copy of a state that is updated in place.
        with _interrupts.deferred() if pipeline.risks_state else contextlib.nullcontext():
            with jax.profiler.TraceAnnotation("jaxloop/steps", after_step=steps_before, steps=steps):
                counts = pipeline.dispatch(steps)
            self._clocks[index] = self._keeper.advance(counts) if self._trains else self._keeper.clock
        self._book_compilation(compiled)
        # An optimizer's overflow shows in no later loss, and its batch can be found only while the call is at hand.
        if self._loop.info.rolls_back and (finish_check := self._start_state_check()):
            self._state_checks[index] = finish_check
        self._horizon.note_steps(steps)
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
            if finish_check := self._start_state_check():  # A long loop must not go on where no save would succeed.
                finish_check(False)
            self._record_now()  # `on_progress` may have changed an action's state since the last call.

    def _retire(self, calls: Iterable[Done]) -> None:
        """Checks the outputs of calls that are done, keeps them, and has the supervisor record the state after each."""
        for done in calls:
            clock = self._clocks.pop(done.steps.batch_index)
            if self._guard:
                self._check(self._guard, done, clock.steps - done.steps.length)
            self._accumulator.add(done.outputs, done.examples)
            if self._trains:
                self._supervisor.record(done.state, clock, done.position)
            for on_steps in self._on_steps:
                on_steps(StepsDone(clock.steps - done.steps.length, done.outputs, done.steps.batches))

    def _check(self, guard: NonFiniteGuard, done: Done, steps_before: int) -> None:
        losses = losses_in(done.outputs, steps_before)
        finish_check = self._state_checks.pop(done.steps.batch_index, None)
        # A bad gradient shows only in a later loss, so the calls before this one are kept too.
        self.recent_calls.append(CallInputs(done.given, done.steps, steps_before, losses if finish_check else None))
        try:
            for owner, outputs in losses.items():
                guard.check_losses(outputs, steps_before, owner)
            if finish_check:
                finish_check(False)
        except NonFiniteError:
            self._pipeline.cancel()
            if self._loop.info.rolls_back:  # An action may find an earlier cause in these outputs.
                self._accumulator.add(done.outputs, done.examples)
            raise

    def _record_after_users_code(self) -> None:
        self._reading.after_users_code()
        if self._pipeline.steps_dispatched:
            self._record_now()

    def _record_now(self) -> None:
        stream = self._reading.stream
        self._supervisor.record(self._pipeline.state, self._keeper.clock, stream.position if stream else None)

    def _check_step_count(self) -> None:
        if self._reading.stream is not None:
            check_step_count(self._pipeline.state.peek(), self._keeper.clock.steps, self._pipeline.steps_dispatched)
