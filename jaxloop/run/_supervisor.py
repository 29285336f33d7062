"""Supervises the loops of a run, for one `running` block."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from jaxloop._adapt._hooks import Hooks, ignore
from jaxloop._engine import StateHandle
from jaxloop._state import _states
from jaxloop.data import NoData, Stream
from jaxloop.errors import Preempted
from jaxloop.loop import ActionRunner, ClockKeeper, Limits, LoopProgress, LoopState, Phase, Start, Timer
from jaxloop.outputs import STOP_LOOP, Accumulator, Outputs
from jaxloop.recovery import Journal
from jaxloop.run import _limits
from jaxloop.run._group import MonitorGroup
from jaxloop.run._ledger import Ledger
from jaxloop.run._training import Status
from jaxloop.schedule import Clock
from jaxloop.types import Dataset, Position, Request, Snapshot, State

_SECONDS_WITHOUT_A_COMMIT = 600


class RunSupervisor:
    """A `loop.Supervisor` that enforces the limits, serves the monitors, and keeps the ledger up to date.

    Args:
        keeps_state: Whether the script may hold on to the states that the train loop returns.
        changes_data: Whether its code between two train loops may have a say in the training data.

    Attributes:
        state: The state that the script last handed over, or got back.
        has_new_work: Whether the ledger holds any work of this block.
    """

    def __init__(
        self,
        ledger: Ledger,
        limits: Limits,
        data: Stream | None,
        keeper: ClockKeeper,
        timer: Timer,
        journal: Journal,
        *,
        keeps_state: bool,
        changes_data: bool,
    ) -> None:
        self.keeper = keeper
        self.timer = timer
        self.actions = ActionRunner([action for loop in ledger.loops for action in loop.actions], keeper, timer)
        self.monitors = MonitorGroup()
        self.state: State = None
        self.has_new_work = False
        self._ledger = ledger
        self._limits = limits
        self._data = data
        self._journal = journal
        self._keeps_state = keeps_state
        self._rolls_back = any(loop.may_roll_back for loop in ledger.loops)
        has_users_code = changes_data or any(loop.runs_users_code for loop in ledger.loops)
        self._may_read_ahead = data is not None and (data.is_fixed or not has_users_code)
        self._components = list(map(Hooks.of, ledger.components.values()))
        self._captured_version: int | None = None
        self._drain: Callable[[], None] = ignore
        # From the first call on the script's own batches until the next commit: the clock's seconds at that call.
        self._waiting_since: float | None = None

    # What a loop calls.

    def begin(self, loop: LoopState, state: State, dataset: Dataset) -> Start | Outputs:
        if not loop.info.trains:
            return Start(LoopProgress(self.keeper.clock, Accumulator()), is_ranked=self.monitors.rank_by(loop.name))
        training = self._ledger.training
        if training.replay() and loop.last_outputs is not None:
            return loop.last_outputs  # So that the code after the call runs again.
        if training.stop_reason is not None:
            raise RuntimeError(
                f"The train loop was called at step {self.keeper.clock.steps}, but the run is over "
                f"({training.stop_reason}). Leave your loop once `run.stop_reason` is set."
            )
        has_own_batches = self._has_own_batches(loop, dataset)
        if has_own_batches or self._waiting_since is not None:
            self._wait_for_commit(loop, state)
        elif training.status is not Status.COMMITTED or state is not self.state:
            self.commit(state)
        if training.stop_reason is not None:
            return Outputs(name=loop.name, step=self.keeper.clock.steps)
        progress = training.begin(self.keeper.clock)
        self._captured_version = None  # The loop's count is about to grow.
        self._journal.begin(self.keeper.first.steps, self.actions.usage)
        for component in self._components:
            component.on_train_begin()
        for hooks in self.monitors.hooks:
            hooks.on_train_begin()
        return Start(
            progress,
            self._limits,
            None if has_own_batches else self._data,
            self._ledger.state,
            may_read_next_loop=self._may_read_ahead,
            checks_position=self._rolls_back or self.monitors.use_snapshots(),
            needs_one_batch_a_step=self._rolls_back,
            on_steps=[hooks.on_steps for hooks in self.monitors.hooks if hooks.on_steps is not ignore],
        )

    @contextlib.contextmanager
    def driving(self, drain: Callable[[], None]) -> Iterator[None]:
        outer = self._drain
        self._drain = drain
        try:
            yield
        finally:
            self._drain = outer

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return self.monitors.deadline(clock) if self.monitors else {}

    def poll(self, phase: Phase) -> Request:
        self._journal.update()
        request = self.monitors.poll(self.keeper.clock, phase)
        if self._waiting_since is None:
            return request
        # These stay due, and are served at the commit.
        if self._ledger.has_lost_pinned_state():
            request &= ~(Request.TERMINATE | Request.INTERRUPT)
        return request & ~Request.SAVE

    def handle(self, agreed: Request) -> None:
        drain = functools.cache(self._drain)

        def snapshot() -> Snapshot:
            drain()
            self.keeper.advance()
            self._check_uses_snapshots()
            return self._ledger.snapshot()

        self.monitors.handle(agreed, snapshot, self.actions.ownership)
        if Request.STOP in agreed:
            self.keeper.stop("a monitor asked")
        if agreed & (Request.TERMINATE | Request.INTERRUPT):
            drain()
            raise Preempted() if Request.TERMINATE in agreed else KeyboardInterrupt()

    def record(self, state: StateHandle, clock: Clock, position: Position | None) -> None:
        train_loop = self._ledger.train_loop
        assert train_loop is not None
        self.has_new_work = True
        self._journal.note_programs(train_loop.programs)
        if self.monitors and self.actions.version != self._captured_version:
            self._capture([train_loop.name, *self._ledger.components])
            self._captured_version = self.actions.version
        self._ledger.note(state, clock, position, self.keeper.stop_text)

    def end(self, loop: LoopState, state: State, outputs: Outputs, *, was_idle: bool) -> None:
        if not loop.info.trains:
            self._note_outputs(loop, outputs)
            return
        training = self._ledger.training
        assert training.progress is not None
        took_steps = self.keeper.clock.steps > training.progress.began.steps
        reason = self._reason_in_clock()
        if not (took_steps or was_idle or reason):
            reason = self._reason_in_data()
            if reason is None:
                raise ValueError(f"The loop {loop.name!r} ran no step, though there is data left. Check its hooks.")
        training.end(took_steps)
        self.state = state
        if self._keeps_state:
            self.actions.ownership.share()
        for hooks in self._components:
            hooks.on_train_end()
        if took_steps:
            self._note_outputs(loop, outputs)
            self.stage(state)
            reason = self._reason_in_clock()
        training.conclude(reason)  # For a script that leaves `commit` to the next call of the train loop.

    # What a script calls, through the `RunContext`.

    def start(self, state: State) -> None:
        """Takes the first instant, once the monitors and the actions have begun."""
        if self._data is not None and not self._may_read_ahead and self._ledger.train_loop:
            with self.timer.timing("input"):
                self._data.restore_dataset()
        self.stage(state)
        training = self._ledger.training
        if training.status is Status.INTERRUPTED:
            for hooks in self._components:
                hooks.on_train_begin()
        elif not training.has_returned:
            training.conclude(self._reason_in_clock())

    def commit(self, state: State) -> None:
        training = self._ledger.training
        training.commit()
        self.stop_waiting()
        self.stage(state)
        self.keeper.advance()
        self.keeper.synchronize()
        self.serve_monitors("commit")
        if training.status is Status.COMMITTED:
            training.conclude(self._reason_in_clock() or self._reason_in_data())

    def stop_waiting(self) -> None:
        """Notes that the script has come to a point from which a restart can go on."""
        self._waiting_since = None
        self._ledger.unpin()

    def stage(self, state: State, names: Collection[str] | None = None) -> None:
        """Takes this as the instant to save if the run is interrupted. Only the parts of these names have changed."""
        self._ledger.training.check_not_running()
        self.take(state)
        position = None
        if self._data is not None:
            if not self._may_read_ahead:
                self._data.reread_state()
            position = self._data.position
        self._capture(names)
        last = self._ledger.state
        handle = last.followed_by(state) if last else StateHandle.of(state)
        self._ledger.note(handle, self.keeper.clock, position, self.keeper.stop_text)

    def take(self, state: State, *, is_checked: bool = False) -> None:
        """Takes a state from the script, which must be at the run's step."""
        if state is not self.state and self._data is not None and not is_checked:
            step = _states.step_of(state)
            if step is not None and step != self.keeper.clock.steps:
                raise ValueError(
                    f"The state is at step {step}, but the run is at step {self.keeper.clock.steps}. Pass on the state "
                    "that `restore` or the train loop returned, and train only with the loop that the `RunContext` "
                    "was given."
                )
        self.state = state

    def run_final_actions(self, loop: LoopState) -> None:
        with self.actions.calling():
            has_called_any = loop.run_final_actions(self.state, self.keeper.clock)
        if has_called_any:
            self.has_new_work = True
            self.stage(self.state)

    def serve_monitors(self, phase: Phase) -> None:
        """Polls the monitors of all processes, and lets them act. No call may be in flight."""
        if not self.monitors:
            return
        agreed = Request.NONE
        for value in self.keeper.coordinator.gather("the monitors", self.poll(phase).value):
            agreed |= Request(value)
        if agreed:
            self.handle(agreed)

    def snapshot(self) -> Snapshot:
        """Returns the latest instant from which the run could go on."""
        self._check_uses_snapshots()
        return self._ledger.snapshot_to_resume()

    def drain(self) -> None:
        self._drain()

    def flush(self) -> None:
        """Flushes the actions. Those of a train loop that is under way first see its outputs so far."""
        loop = self._ledger.train_loop
        progress = self._ledger.training.progress
        if loop is None or progress is None or not progress.accumulator.num_steps:
            self.actions.flush()
            return
        step = progress.began.steps + progress.accumulator.num_steps
        self.actions.flush(loop.actions, functools.partial(progress.accumulator.outputs, loop.name, step))

    def _check_uses_snapshots(self) -> None:
        if not self.monitors.use_snapshots():
            raise RuntimeError("There is no snapshot: it takes a running `RunContext` with a monitor that uses them.")

    def _has_own_batches(self, loop: LoopState, dataset: Dataset) -> bool:
        """Whether the script has made this call's batches itself, as it does a rollout."""
        data = self._data
        if data is None:
            return not isinstance(dataset, NoData)
        if dataset is data or loop.info.overrides_call:
            return False
        last = self._ledger.position
        has_read_itself = self._waiting_since is not None or (last is not None and last.serial != data.position.serial)
        if isinstance(dataset, Iterator) and not has_read_itself:
            return False  # It may read from the stream, as `map(augment, stream)` does.
        if dataset is data.dataset or not (data.position.taken or data.position.epoch):
            raise ValueError(
                f"The loop {loop.name!r} got a {type(dataset).__name__}, whose position the run cannot save. "
                "Pass it the `Stream` that the `RunContext` was given."
            )
        if self._rolls_back:
            raise ValueError(f"A rollback finds a batch by its step, so the loop {loop.name!r} must get the `Stream`.")
        return True

    def _wait_for_commit(self, loop: LoopState, state: State) -> None:
        """A restart makes such batches anew, so it can go on only from the script's last commit."""
        self.take(state)
        seconds = self.keeper.clock.seconds
        if self._waiting_since is None:
            self._waiting_since = seconds
        if self.monitors.use_snapshots():
            self._ledger.pin()
            if seconds - self._waiting_since > _SECONDS_WITHOUT_A_COMMIT:
                loop.warn_once("The loop %r gets batches of the script's own, so only `run.commit(state)` can save.")

    def _capture(self, names: Collection[str] | None) -> None:
        if self.monitors.use_snapshots():
            self._ledger.capture(names)

    def _note_outputs(self, loop: LoopState, outputs: Outputs) -> None:
        loop.note_outputs(outputs)
        if STOP_LOOP in outputs and np.any(outputs[STOP_LOOP]):
            self.keeper.stop(f"the loop {outputs.name!r} set STOP_LOOP")
        self.keeper.synchronize()
        for hooks in self.monitors.hooks:
            hooks.on_loop_end(outputs)
        self.has_new_work = True

    def _reason_in_clock(self) -> str | None:
        return _limits.reason_in_clock(self._limits, self.keeper.clock, self.keeper.stop_request)

    def _reason_in_data(self) -> str | None:
        data = self._data
        if self._ledger.train_loop is None:
            return "completed"
        if data is None:
            return None
        has_more = data.has_waiting
        if not has_more:
            with self.timer.timing("input"):
                # The script may yet change the data before the next loop. If that finds none, it takes no step.
                has_more = data.has_next() if self._may_read_ahead else data.may_have_next()
        self.keeper.advance(epochs=data.position.epochs if data.counts_epochs else None)
        if not self.keeper.synchronize(not has_more):
            return None
        has_all_epochs = data.epochs is not None and self.keeper.clock.epochs >= data.epochs
        return "completed" if has_all_epochs else "data_exhausted"
