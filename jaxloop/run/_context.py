"""What the loops of one run share: the clock, the limits, the monitors and the actions' life cycle."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._adapt import _datasets
from jaxloop._state import _states
from jaxloop._util import _checks, _repr
from jaxloop.data import Position, Stream
from jaxloop.distributed import Coordinator
from jaxloop.errors import Preempted, Rollback, StopTraining
from jaxloop.outputs import STOP_LOOP, Outputs
from jaxloop.run import _limits, _rollback
from jaxloop.run._clock import ClockKeeper
from jaxloop.run._group import MonitorGroup, checked_monitor, hooks_of
from jaxloop.run._journal import Journal
from jaxloop.run._lifecycle import ActionLifecycle
from jaxloop.run._loops import LoopProgress, RunnableLoop, components_of
from jaxloop.run._monitor import Monitor
from jaxloop.run._ownership import Ownership
from jaxloop.run._recorder import Instant, Recorder, Resumable, checked_components
from jaxloop.run._snapshot import Snapshot, is_donated
from jaxloop.run._timer import Timer
from jaxloop.run._training import Status, Training
from jaxloop.schedule import Clock, Every
from jaxloop.types import Run, State, Usage


class RunContext:
    """Makes calls of several loops into one run, with one clock, that can be saved and resumed exactly.

    It runs no loop and decides nothing. You call the loops within `running`, and `commit` between them. A script
    needs the members up to `snapshot`; those after it are for loops and monitors.

    Args:
        loops: Every loop that you will call: at most one that trains, and any that evaluate.
        data: The training data. Pass this same stream to the train loop.
        limits: The readings of the clock that end the run, by unit, such as `{"steps": 1000}`. They are totals.
        monitors: Such as a `Checkpointer` and a `SignalHandler`.
        components: Anything else with `get_state` and `set_state` that belongs in a snapshot, such as a
            `schedule.Trigger`, by name.
        loop_ends: A train loop also ends whenever one of these is due.
        clock: Go on from this clock, with the loops' counts as they are. By default the run starts at the state's step.
        expected_steps: The step at which the run should end, if the limits and the data do not tell.
        shared: Whether the other processes of a job take part. By default they do if a loop or a monitor spans them.
        now: Returns the time in seconds.
        keeps_state: False promises that you use no state again once you have passed it back to the train loop. That
            spares a copy of the state in each loop.

    Attributes:
        loops: The loops, as components.
        data: As given.
        limits: As given.
        loop_ends: As given.
        keeps_state: As given.
        ownership: While running: the arrays that may be updated in place.
        coordinator: While running: the processes that take part.
        timer: While running: where the time goes.
        monitors: While running: the monitors, as one.
        actions: While running: the actions of all the loops.
        journal: Keeps the history of attempts and rollbacks.
        rolls_back: Whether a loop or an action has declared that it may raise `errors.Rollback`.
        has_rolled_back: Whether the run goes on from a `roll_back`.
        restored_step: The step of the snapshot that the run was restored from, if any.
        has_new_work: Whether the latest snapshot holds any work since `running` was entered.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> train = jl.TrainLoop(jl.FunctionStep(lambda total, x: (total + x.sum(), None)))
        >>> data = jl.data.Stream(jl.data.ArrayLoader(np.ones(8), 2, repeat=True))
        >>> saver = jl.Checkpointer(jl.CheckpointSpec("checkpoints"))
        >>> run = jl.RunContext([train], data, limits={"steps": 25}, monitors=[saver, jl.SignalHandler()])
        >>> state = 0.0
        >>> if snapshot := saver.load(like=state):
        ...     state = run.restore(snapshot)
        >>> with run.running(state):
        ...     while not run.stop_reason:
        ...         state, outputs = train(state, data, 10)
        ...         run.commit(state)
        >>> float(state), jl.checkpoint.steps("checkpoints")
        (50.0, [10, 20, 25])
    """

    def __init__(
        self,
        loops: Sequence[RunnableLoop],
        data: Stream | None = None,
        *,
        limits: Mapping[str, float] | None = None,
        monitors: Sequence[Monitor] = (),
        components: Mapping[str, Resumable] | None = None,
        loop_ends: Sequence[Every] = (),
        clock: Clock | None = None,
        expected_steps: int | None = None,
        shared: bool | None = None,
        now: Callable[[], float] | None = None,
        keeps_state: bool = True,
    ) -> None:
        if not isinstance(data, Stream | None):
            raise TypeError(f"`data` must be a `data.Stream(dataset)`; got a {type(data).__name__}.")
        self.loops = components_of(_checks.listed("loops", loops))
        self.data = data
        self.limits = _limits.checked(limits)
        self.loop_ends = _limits.checked_schedules(loop_ends)
        self.keeps_state = keeps_state
        self.ownership = Ownership()
        self.coordinator = Coordinator(enabled=False)
        self.timer = Timer()
        self.restored_step: int | None = None
        self.has_new_work = False
        self._train_loop = next((loop for loop in self.loops if loop.trains), None)
        self._given_monitors = [checked_monitor(monitor) for monitor in _checks.listed("monitors", monitors)]
        self._components = checked_components(components)
        if data is not None and "epochs" in self.limits:
            data.limit_epochs(int(self.limits["epochs"]))
        self._check_units_are_counted()
        self._expected_steps = expected_steps or _limits.expected_steps(self.limits, data)
        self._shared = shared
        self._now = now or time.monotonic
        self._clock = None if clock is None else ClockKeeper(clock, self._now)
        self._recorder = Recorder(self.loops, self._components)
        self._training = Training()
        self._state: State = None
        self._stop: StopTraining | None = None
        self._stop_reason: str | None = None
        self._error: BaseException | None = None
        self._is_running = False
        self.journal = Journal()
        parts = [part for loop in self.loops for part in (loop, *loop.actions)]
        self.rolls_back = any(getattr(part, "rolls_back", False) is True for part in parts)
        if self.rolls_back and data is not None and data.is_at_start:
            data.remember_start()
        self.has_rolled_back = False
        self._origin: Snapshot | None = None
        self._has_begun = False
        self._give_up: Monitor | None = None

    def __repr__(self) -> str:
        return _repr.of(self, loops=[loop.name for loop in self.loops], step=self.clock.steps, limits=dict(self.limits))

    # For scripts.

    @property
    def clock(self) -> Clock:
        """How far training has come, counting the steps that the device is still working on."""
        return Clock() if self._clock is None else self._clock.clock

    @property
    def stop_reason(self) -> str | None:
        """Why training is over: "completed", "time_limit", "data_exhausted" or "stopped". None while it is not."""
        return self._stop_reason

    @property
    def loop_count(self) -> int:
        """How often the train loop has run, over all restarts."""
        return self._train_loop.count if self._train_loop else 0

    def restore(self, snapshot: Snapshot) -> State:
        """Sets the clock, the data, the loops, the actions and the components to a snapshot, and returns its state.

        Call it before `running`. The snapshot may be an earlier one than the run has reached: logs are then cut
        back, and later checkpoints are moved to `superseded/`.
        """
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"`snapshot` must be a `run.Snapshot`; got {snapshot!r:.60}. `Checkpointer.load` returns None while "
                "there is no checkpoint, so write `if snapshot := checkpointer.load(like=state):`."
            )
        if self._is_running:
            raise RuntimeError("`restore` cannot be called within `running`. Leave that block, restore, and enter it.")
        if not self._has_begun and self.data is not None:
            for loop in self.loops:
                loop.reset(Clock())
            self._note_origin(Clock(), self.data, Position())
        with self._coordinator_for(snapshot.state).guard():
            self._training = self._recorder.restore(snapshot)
            if self.data is not None and snapshot.position is not None:
                self.data.seek(snapshot.position)
        reason = snapshot.progress["stop"] if snapshot.progress else None
        self._stop = None if reason is None else StopTraining(reason)
        self._clock = ClockKeeper(snapshot.clock, self._now)
        self.restored_step = snapshot.clock.steps
        return snapshot.state

    def roll_back(self, rollback: Rollback, first_state: State) -> State:
        """Goes back to before a bad step, and returns the state with which to enter `running` again.

        That is the newest checkpoint before the step, or else the start. From then on, the run leaves out the bad
        batches. If it has had too many rollbacks, it stops before that step instead.

        Args:
            rollback: The exception that ended `running`.
            first_state: The state that the run was first launched with.
        """
        if self._is_running or self.data is None:
            raise RuntimeError("`roll_back` takes a run with a `Stream`, and is called after leaving `running`.")
        with self.coordinator.guard():
            self.data.check_can_go_back()
            earlier = self.journal.history()
            repair = _rollback.agreed_repair(rollback, earlier.rollbacks, self.coordinator)
            _rollback.check_step(repair.step, earlier, self.clock, first_state)
            self.journal.note_rollback(repair)
            snapshots = (go_back(first_state) for go_back in hooks_of(self._given_monitors, "go_back"))
            snapshot = next(filter(None, snapshots), None)
            state = self.restore(_rollback.target(snapshot, self._origin, first_state, repair.step))
        self.has_rolled_back = True
        if not repair.skip_batches:
            self._give_up = _rollback.GiveUp(repair, rollback.max_rollbacks, self.stop)
        _rollback.announce(repair, self.clock)
        return state

    @contextlib.contextmanager
    def running(self, state: State, *, donate: bool = False) -> Iterator[Self]:
        """The block in which to call the loops. On every way out, monitors save, and actions are ended and flushed.

        Args:
            state: The state to start from: what `restore` returned, if you called it.
            donate: You give up that state, so the train loop need not copy it first.
        """
        if self._is_running:
            raise RuntimeError("This `RunContext` is running already.")
        self._training.check_not_running()
        self.coordinator = self._coordinator_for(state)
        with self.coordinator.guard(), contextlib.ExitStack() as stack:
            self._start(state, donate)
            self.monitors = MonitorGroup(self, stack)
            self.actions = ActionLifecycle(self, self._describe)
            self._is_running = True
            stack.callback(self._release)
            for monitor in self._given_monitors:
                self.monitors.add(monitor)
            if self._give_up is not None:
                self.monitors.add(self._give_up)
            with self.actions.begun(), self._finishing():
                yield self

    def commit(self, state: State) -> None:
        """Says that all work up to here is done, so that a restart need not repeat it.

        Monitors then act: a checkpoint that is due is saved, and a signal ends the run. `stop_reason` is brought up
        to date. Call it after a train loop and the evaluations that it made due, and after changing the state.
        """
        self._check_running()
        self._training.commit()
        self.stage(state)
        self.advance()
        self.synchronize()
        self.monitors.check("commit")
        if self._training.status is Status.COMMITTED:
            self._stop_reason = self._reason_in_clock() or self._reason_in_data()

    def stage(self, state: State) -> None:
        """Takes this as the instant to save if the run is interrupted, without letting monitors act."""
        self._check_running()
        self._training.check_not_running()
        if state is not self._state:
            self._check_step(state)
            self._state = state
        position = None if self.data is None else self.data.position
        self._record(_states.frozen(state), self.clock, position, self._training.progress, version=None)

    def stop(self, request: StopTraining | str = "") -> None:
        """Asks the run to end in good order, as an action does by raising `StopTraining`. The first request counts."""
        if self._stop is None:
            self._stop = request if isinstance(request, StopTraining) else StopTraining(request)

    def add_monitor(self, monitor: Monitor) -> None:
        """Adds a monitor for the rest of the `running` block."""
        self._check_running()
        self.monitors.add(checked_monitor(monitor))
        self.stage(self._state)

    def move_to(self, snapshot: Snapshot) -> None:
        """Takes only the state and the clock of a snapshot, in a run that evaluates what another one trains."""
        if self._train_loop is not None:
            raise RuntimeError("`move_to` is for a run without a train loop. Use `restore`.")
        self._state = snapshot.state
        self._clock = ClockKeeper(snapshot.clock, self._now, self.coordinator.active)

    def usage(self) -> Usage:
        """Returns where the time has gone since `running` was entered."""
        if self._clock is None:
            return Usage()
        first = self._clock.first
        clock = self.clock
        return self.timer.usage(clock.steps - first.steps, clock.examples - first.examples, clock.tokens - first.tokens)

    def snapshot(self, *, keep: bool = True) -> Snapshot:
        """Returns the latest instant from which the run could go on. It takes a monitor that uses snapshots.

        Args:
            keep: Its state stays valid. With False, the next train step may overwrite it.
        """
        if not (self._is_running and self.monitors.use_snapshots):
            raise RuntimeError("There is no snapshot: it takes a running `RunContext` with a monitor that uses them.")
        snapshot = self._recorder.snapshot()
        if keep and is_donated(snapshot.state):
            raise RuntimeError(
                "The steps in flight have overwritten the latest state. Within a train loop, call the `snapshot` that "
                "a monitor's `handle` is given, which waits for them."
            )
        if keep:
            self.ownership.release()
        return snapshot

    # For loops and monitors.

    @property
    def stop_request(self) -> StopTraining | None:
        """The first request to stop."""
        return self._stop

    @property
    def loop_progress(self) -> LoopProgress | None:
        """The train loop that is under way, or that a restart interrupted."""
        return self._training.progress

    def left(self, unit: str) -> float:
        """Returns how far the clock is from the limit in `unit`; infinity if there is none."""
        return self.limits.get(unit, math.inf) - getattr(self.clock, unit)

    def loop_length(self) -> int | None:
        """Returns the most steps of the train loop that is next or under way, by the limits and `loop_ends`."""
        progress = self._training.progress
        began = progress.began if progress else self.clock
        ends = [every.next_after(began) for every in self.loop_ends if every.steps]
        end = min([self.limits.get("steps", math.inf), *ends])
        return None if end == math.inf else max(0, int(end) - began.steps)

    def advance(self, steps: int = 0, examples: int = 0, epochs: int | None = None, *, tokens: int = 0) -> Clock:
        """Adds the counts to the clock, takes `epochs` as the new total, reads the time, and returns the clock."""
        assert self._clock is not None
        return self._clock.advance(steps, examples, epochs, tokens)

    def synchronize(self, flag: bool = False) -> bool:
        """Makes all processes adopt process 0's time and the most epochs, and stop if any was asked to.

        Returns:
            Whether any process passed a true `flag`.
        """
        if self._clock is None or not self.coordinator.active:
            return flag
        replies = self.coordinator.gather("the clock", [flag, *self._clock.local_reading(), self._stop_text()])
        flags, seconds, epochs, reasons = zip(*replies, strict=True)
        self._clock.adopt(seconds[0], max(epochs))
        for reason in reasons:
            if reason is not None:
                self.stop(reason)
        return any(flags)

    def replayed_outputs(self) -> Outputs | None:
        """Returns, once, the outputs of a train loop that had returned before a restart, but was not committed.

        The train loop returns them in place of training, so that the code after its call runs again.
        """
        return self._train_loop.last_outputs if self._train_loop and self._training.replay() else None

    def begin_train_loop(self, state: State) -> LoopProgress | None:
        """Returns the loop to run: the one that a restart interrupted, or a new one. None if training is over."""
        if self._stop_reason is not None:
            raise RuntimeError(
                f"The train loop was called at step {self.clock.steps}, but the run is over ({self._stop_reason}). "
                "Leave your loop once `run.stop_reason` is set."
            )
        if self._training.status is not Status.COMMITTED or state is not self._state:
            self.commit(state)
        if self._stop_reason is not None:
            return None
        progress = self._training.begin(self.clock)
        self.journal.begin(self.clock.steps - self.usage().steps, self.usage)
        self._notify("on_train_begin")
        return progress

    def record_steps(
        self, state: Callable[[], State], clock: Clock, position: Position | None, progress: LoopProgress
    ) -> None:
        """Notes that the train steps up to `clock` are done and good. `state` returns the state after them."""
        self.has_new_work = True
        self._record(state, clock, position, progress, self.actions.version)

    def end_train_loop(self, state: State, outputs: Outputs | None) -> None:
        """Notes the end of the train loop. `outputs` is None if it was stopped before its first step."""
        self._training.end(took_steps=outputs is not None)
        self._state = state
        self._notify("on_train_end")
        if outputs is not None:
            self.end_loop(outputs)
            self.stage(state)
        # For a script that leaves `commit` to the next call of the train loop.
        self._stop_reason = self._reason_in_clock()

    def end_loop(self, outputs: Outputs) -> None:
        """Notes the outputs of a loop that has ended, and heeds `STOP_LOOP` among them."""
        if STOP_LOOP in outputs and np.any(outputs[STOP_LOOP]):
            self.stop(f"the loop {outputs.name!r} set STOP_LOOP")
        self.synchronize()
        for on_loop_end in self.monitors.hooks("on_loop_end"):
            on_loop_end(outputs)
        self.has_new_work = True

    # Starting.

    def _check_units_are_counted(self) -> None:
        if self._train_loop is None:
            return
        intervals = [getattr(part, "interval", None) for part in (*self._given_monitors, *self._components.values())]
        intervals += [every for loop in self.loops for every in loop.schedules()]
        intervals += self.loop_ends
        intervals += [Every(**{unit: 1}) for unit in self.limits]
        _limits.check_units_are_counted(intervals, self.data, self.loops)

    def _coordinator_for(self, state: State) -> Coordinator:
        if self._shared is not None or not Coordinator().active:
            return Coordinator(enabled=bool(self._shared))
        by_monitor = any(getattr(monitor, "spans_processes", False) for monitor in self._given_monitors)
        return Coordinator(enabled=by_monitor or any(loop.spans_processes(state) for loop in self.loops))

    def _start(self, state: State, donate: bool) -> None:
        clock = self.clock
        if self._clock is None:
            clock = Clock(steps=_states.step_of(state) or 0)
            for loop in self.loops:
                loop.reset(clock)
        self._clock = ClockKeeper(clock, self._now, self.coordinator.active)
        self._check_step(state)
        self._state = state
        self._stop_reason = None
        self.timer = Timer()
        self.has_new_work = False
        self.ownership = Ownership()
        if donate:
            leaves = jax.tree.leaves(state)
            self.ownership.claim(leaves, range(len(leaves)))
        if self._train_loop is not None:
            _limits.check_position(self.data, clock, is_restored=self.restored_step is not None)
            _limits.check_tokens(self.limits, clock)
            if self.data is not None and self.data.is_at_start:
                self.data.seek(Position(epoch=clock.epochs))
        if self.rolls_back:
            if self.data is None:
                raise ValueError(
                    "A rollback takes the data back too, which a loop that is used alone cannot. Put the loop into "
                    "an `OuterLoop`, or into a `RunContext` with a `Stream`."
                )
            self.data.check_can_go_back()
        if not self._has_begun and self.data is not None:
            self._note_origin(clock, self.data, self.data.position)

    def _note_origin(self, clock: Clock, data: Stream, position: Position) -> None:
        self._has_begun = True
        if not (position.taken or position.epoch):
            position = data.first_position
        if position.holder or not _datasets.accessors(data.dataset):
            self._origin = self._recorder.origin(clock, position)

    def _leave_out_bad_batches(self) -> None:
        if self.data is None:
            return
        gaps = _rollback.gaps_of(self.journal.history().rollbacks)
        steps = self.clock.steps
        self.data.leave_out({step - steps: count for step, count in gaps.items()}, self.journal.keep_batch)
        if steps in gaps:
            self.advance(epochs=self.data.position.epochs if self.data.counts_epochs else None)
            self.synchronize()

    def _describe(self, **fields: Any) -> Run:
        return Run(
            state=self._state,
            clock=self.clock,
            limits=self.limits,
            usage=self.usage,
            expected_steps=self._expected_steps,
            restored_step=self.restored_step,
            train_loop=self._train_loop.name if self._train_loop else None,
            error=self._error,
            history=self.journal.history,
            batches_skipped=functools.partial(getattr, self.data, "num_skipped", 0),
            activity=functools.partial(getattr, self.timer, "purpose"),
            **fields,
        )

    # Ending.

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        """Attaches the loops, and has the monitors finish on every way out."""
        self._leave_out_bad_batches()
        self.stage(self._state)
        if self._training.status is Status.INTERRUPTED:
            for on_train_begin in hooks_of(list(self._components.values()), "on_train_begin"):
                on_train_begin()
        elif not self._training.has_returned:
            self._stop_reason = self._reason_in_clock()
        try:
            with contextlib.ExitStack() as stack:
                for loop in self.loops:
                    stack.enter_context(loop.attach(self))
                with self._recovering_state():
                    yield
                self._finish_loops()
            for finish in self.monitors.hooks("finish"):
                finish(None)
            self.monitors.check()
        except BaseException as error:
            try:
                self._fail(error)
            finally:
                self.journal.end(error)
            if isinstance(error, StopIteration):
                # With `from`, `contextlib` would take this for its own error, and raise the first one again.
                raise RuntimeError(  # noqa: B904
                    "A hook, an action or a step raised StopIteration, which is not the end of the data. "
                    "To end a run, raise `StopTraining` from an action."
                )
            raise
        if self._stop_reason is None:
            self._stop_reason = "stopped" if self._stop else "completed"
        self.journal.end(self._stop_reason)

    @contextlib.contextmanager
    def _recovering_state(self) -> Iterator[None]:
        """If a step fails after it has overwritten the last good state, has the train loop compute that again."""
        try:
            yield
        except Rollback:
            raise
        except BaseException as error:
            instant = self._recorder.instant
            if self._train_loop and instant and is_donated(instant.state()):
                try:
                    state = self._train_loop.recompute_state(instant.clock.steps)
                except Exception as failure:
                    error.add_note(f"The last good state could not be computed again: {failure!r:.300}")
                else:
                    if state is not None:
                        self._recorder.replace_state(state)
            raise

    def _finish_loops(self) -> None:
        if self._training.progress is not None:
            return
        self._training.commit()
        for loop in self.loops:
            if loop.finish(self._state):
                self.has_new_work = True
                self.stage(self._state)
        self.stage(self._state)
        if distributed.is_main() or not self.coordinator.active:
            self._explain()

    def _explain(self) -> None:
        if self._stop_reason == "data_exhausted":
            _limits.warn_of_exhausted_data(self.clock.steps, self.coordinator.active)
        elif self._stop_reason == "stopped":
            reason = self._stop_text() or "an action asked"
            logging.warning("Training was stopped at step %d: %s.", self.clock.steps, reason)
        elif self._train_loop and self._clock and self._clock.first.steps == self.clock.steps > 0:
            _limits.warn_of_met_limit(self.limits, self.clock)

    def _fail(self, error: BaseException) -> None:
        self._stop_reason = None
        self._error = error
        if isinstance(error, KeyboardInterrupt):
            vars(error).setdefault("state", None)
        if not self.coordinator.announce(error):
            return
        instant = self._recorder.instant
        if instant is not None and not is_donated(instant.state()):
            self._state = instant.state()
            if isinstance(error, Preempted):
                error.set_state(self._state)
            elif isinstance(error, KeyboardInterrupt):
                # A subclass with a method for this would not end the process as Ctrl-C does.
                vars(error).update(state=self._state)
        for finish in self.monitors.hooks("finish"):
            finish(error)

    def _release(self) -> None:
        """The monitors and the actions refer back to the run, which would keep it alive until a garbage collection."""
        self._is_running = False
        self._state = None
        self._error = None
        self._recorder.forget()
        self.restored_step = None
        self.has_rolled_back = False
        self._give_up = None
        del self.monitors, self.actions

    def _reason_in_clock(self) -> str | None:
        return _limits.reason_in_clock(self.limits, self.clock, self._stop)

    def _reason_in_data(self) -> str | None:
        data = self.data
        if self._train_loop is None:
            return "completed"
        if data is None:
            return None
        has_more = data.has_waiting
        if not has_more:
            with self.timer.timing("input"):
                has_more = data.has_next()
        self.advance(epochs=data.position.epochs if data.counts_epochs else None)
        if not self.synchronize(not has_more):
            return None
        has_all_epochs = data.epochs is not None and self.clock.epochs >= data.epochs
        return "completed" if has_all_epochs else "data_exhausted"

    # Shared by the above.

    def _record(
        self,
        state: Callable[[], State],
        clock: Clock,
        position: Position | None,
        progress: LoopProgress | None,
        version: int | None,
    ) -> None:
        instant = Instant(state, clock, position, self._stop_text(), progress, self._training.has_returned)
        if self.monitors.use_snapshots:
            self._recorder.record(instant, version)
        else:
            self._recorder.note(instant)

    def _stop_text(self) -> str | None:
        return None if self._stop is None else str(self._stop)

    def _notify(self, name: str) -> None:
        for hook in (*hooks_of(list(self._components.values()), name), *self.monitors.hooks(name)):
            hook()

    def _check_step(self, state: State) -> None:
        step = None if self.data is None else _states.step_of(state)
        if step is not None and step != self.clock.steps:
            raise ValueError(
                f"The state is at step {step}, but the run is at step {self.clock.steps}. Pass on the state that "
                "`restore` or the train loop returned, and train only with the loop that the `RunContext` was given."
            )

    def _check_running(self) -> None:
        if not self._is_running:
            raise RuntimeError("This `RunContext` is not running. Call it within `with run.running(state):`.")
