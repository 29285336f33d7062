"""Joins the calls of several loops into one run."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import jax

from jaxloop._adapt import _hooks
from jaxloop._state import _states
from jaxloop._util import _checks, _repr
from jaxloop.data import Position, Stream
from jaxloop.distributed import Coordinator
from jaxloop.errors import Rollback, StopTraining
from jaxloop.loop import ClockKeeper, Loop, Timer
from jaxloop.recovery import Recovery
from jaxloop.run import _limits
from jaxloop.run._attempt import Attempt
from jaxloop.run._group import checked_monitor
from jaxloop.run._ledger import Ledger, Resumable
from jaxloop.run._monitor import Monitor, MonitorHooks
from jaxloop.run._supervisor import RunSupervisor
from jaxloop.schedule import Clock, Every
from jaxloop.types import History, Snapshot, State, Usage, is_donated


class RunContext:
    """Makes calls of several loops into one run, with one clock, that can be saved and resumed exactly.

    It runs no loop and decides nothing. You call the loops within `running`, and `commit` between them.

    Args:
        loops: Every loop that you will call: at most one that trains, and any that evaluate.
        data: The training data. Pass this same stream to the train loop; or read it yourself, and pass the loop
            batches that you have made, such as a rollout. The run is then saved only as it was at a `commit`.
        limits: The readings of the clock that end the run, by unit, such as `{"steps": 1000}`. They are totals.
        monitors: Such as a `Checkpointer` and a `SignalHandler`.
        components: Anything else with `get_state` and `set_state` that belongs in a snapshot, such as a
            `schedule.Trigger`, by name.
        loop_ends: A round of training also ends whenever one of these is due.
        clock: Go on from this clock, with the loops' counts as they are. By default the run starts at the state's step.
        expected_steps: The step at which the run should end, if the limits and the data do not tell.
        shared: Whether the other processes of a job take part. By default they do if a loop or a monitor spans them.
        now: Returns the time in seconds.
        keeps_state: False promises that you use no state again once you have passed it back to the train loop. That
            spares a copy of the state in each round.
        changes_data: False promises that your code between two rounds has no say in the training data, so that
            the next round's batches may be read ahead of it.

    Attributes:
        data: As given.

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
        loops: Sequence[Loop],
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
        changes_data: bool = True,
    ) -> None:
        if not isinstance(data, Stream | None):
            raise TypeError(f"`data` must be a `data.Stream(dataset)`; got a {type(data).__name__}.")
        self.data = data
        self._loops = _checked_loops(loops)
        self._ledger = Ledger([loop.loop_state for loop in self._loops], components)
        self._limits = _limits.checked(limits, loop_ends)
        self._monitors = [checked_monitor(monitor) for monitor in _checks.listed("monitors", monitors)]
        _limits.apply(self._limits, data, self._ledger, self._monitors)
        self._expected_steps = expected_steps or _limits.expected_steps(self._limits.totals, data)
        self._shared = shared
        self._keeps_state = keeps_state
        self._changes_data = changes_data
        self._keeper = ClockKeeper(now or time.monotonic, clock)
        self._timer = Timer()
        self._recovery = Recovery(data, is_expected=any(loop.may_roll_back for loop in self._ledger.loops))
        self._restored_step: int | None = None
        self._monitor_hooks: list[MonitorHooks] = []
        self._attempt: Attempt | None = None

    def __repr__(self) -> str:
        names = [loop.name for loop in self._loops]
        return _repr.of(self, loops=names, step=self.clock.steps, limits=dict(self._limits.totals))

    @property
    def clock(self) -> Clock:
        """How far training has come, counting the steps that the device is still working on."""
        return self._keeper.clock

    @property
    def stop_reason(self) -> str | None:
        """Why training is over: "completed", "time_limit", "data_exhausted" or "stopped". None while it is not."""
        return self._ledger.training.stop_reason

    @property
    def is_stopping(self) -> bool:
        """Whether an action, a monitor or `stop` has asked the run to end."""
        return self._keeper.stop_request is not None

    @property
    def loop_count(self) -> int:
        """How often the train loop has run, over all restarts."""
        return self._ledger.train_loop.count if self._ledger.train_loop else 0

    @property
    def coordinator(self) -> Coordinator:
        """While running: the processes that take part."""
        return self._keeper.coordinator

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
        if self._attempt is not None:
            raise RuntimeError("`restore` cannot be called within `running`. Leave that block, restore, and enter it.")
        if self._recovery.needs_start:
            self._ledger.reset(Clock())
            self._recovery.keep_start(Clock(), Position(), self._ledger.snapshot_of_start)
        with self._coordinator_for(snapshot.state).guard():
            self._ledger.restore(snapshot)
            if self.data is not None and snapshot.position is not None:
                self.data.seek(snapshot.position)
        self._keeper.restore(snapshot.clock, snapshot.progress["stop"] if snapshot.progress else None)
        self._restored_step = snapshot.clock.steps
        return snapshot.state

    def roll_back(self, rollback: Rollback, first_state: State) -> State:
        """Goes back to before a bad step, and returns the state with which to enter `running` again.

        That is the newest checkpoint before the step, or else the start. From then on, the run leaves out the bad
        batches. If it has had too many rollbacks, it stops before that step instead.

        Args:
            rollback: The exception that ended `running`.
            first_state: The state that the run was first launched with.
        """
        if self._attempt is not None or self.data is None:
            raise RuntimeError("`roll_back` takes a run with a `Stream`, and is called after leaving `running`.")
        loaders = [hooks.go_back for hooks in self._monitor_hooks]
        with self.coordinator.guard():
            return self.restore(self._recovery.go_back(rollback, self.clock, first_state, loaders, self.coordinator))

    @contextlib.contextmanager
    def running(self, state: State, *, donate: bool = False) -> Iterator[Self]:
        """The block in which to call the loops. On every way out, monitors save, and actions are ended and flushed.

        Args:
            state: The state to start from: what `restore` returned, if you called it.
            donate: You give up that state, so the train loop need not copy it first.
        """
        if self._attempt is not None:
            raise RuntimeError("This `RunContext` is running already.")
        self._ledger.training.check_not_running()
        coordinator = self._coordinator_for(state)
        with coordinator.guard():
            attempt = self._new_attempt(state, coordinator)
            if donate:
                attempt.supervisor.actions.ownership.claim(_arrays_of(state))
            del state  # This frame lasts as long as the run.
            self._attempt = attempt
            self._monitor_hooks = attempt.supervisor.monitors.hooks
            try:
                with attempt.running(self._loops, self._monitors):
                    yield self
            finally:
                self._attempt = None
                self._restored_step = None

    def commit(self, state: State) -> None:
        """Says that all work up to here is done, so that a restart need not repeat it.

        Monitors then act: a checkpoint that is due is saved, and a signal ends the run. `stop_reason` is brought up
        to date. Call it after a round of training and the evaluations that it made due, and after changing the state.

        A changed state must keep its `step`.
        """
        self._supervisor.commit(state)

    def stage(self, state: State, *, only: str | None = None) -> None:
        """Takes this as the instant to save if the run is interrupted, without letting monitors act.

        Args:
            state: The state now.
            only: The name of the one eval loop or component that has changed, which spares a look at the others.
        """
        train_loop = self._ledger.train_loop
        self._supervisor.stop_waiting()
        self._supervisor.stage(state, only and [only, train_loop.name if train_loop else only])

    def stop(self, request: StopTraining | str = "") -> None:
        """Asks the run to end in good order, as an action does by raising `StopTraining`. The first request counts."""
        self._keeper.stop(request)

    def add_monitor(self, monitor: Monitor) -> None:
        """Adds a monitor for the rest of the `running` block."""
        self._running_attempt().add_monitor(checked_monitor(monitor))

    def move_to(self, snapshot: Snapshot) -> None:
        """Takes only the state and the clock of a snapshot, in a run that evaluates what another one trains."""
        if self._ledger.train_loop is not None:
            raise RuntimeError("`move_to` is for a run without a train loop. Use `restore`.")
        self._keeper.start(snapshot.clock, self.coordinator)
        self._supervisor.take(snapshot.state, is_checked=True)

    def run_final_actions(self, loop: Loop, state: State) -> None:
        """Calls a loop's `run_at_end` actions now, as before a last evaluation. Leaving `running` does it otherwise."""
        self._supervisor.take(state)
        self._supervisor.run_final_actions(loop.loop_state)

    def flush(self) -> None:
        """Flushes the actions, as before each save and at the end."""
        self._supervisor.flush()

    def loop_length(self) -> int | None:
        """Returns the most steps of the train loop that is next or under way, by the limits and `loop_ends`."""
        progress = self._ledger.training.progress
        return self._limits.loop_length(progress.began if progress else self.clock)

    def timing(self, purpose: str) -> contextlib.AbstractContextManager[None]:
        """Books a `with` block to a purpose of `usage()`, such as "input"."""
        return self._timer.timing(purpose)

    def usage(self) -> Usage:
        """Returns where the time has gone since `running` was entered."""
        return self._timer.usage(self._keeper.first, self.clock) if self._keeper.is_set else Usage()

    def history(self) -> History:
        """Returns the attempts and the rollbacks so far, over all restarts."""
        return self._recovery.journal.history()

    def snapshot(self, *, keep: bool = True) -> Snapshot:
        """Returns the latest instant from which the run could go on. It takes a monitor that uses snapshots.

        Args:
            keep: Its state stays valid. With False, the next train step may overwrite it.
        """
        snapshot = self._supervisor.snapshot()
        if keep and is_donated(snapshot.state):
            raise RuntimeError(
                "The steps in flight have overwritten the latest state. Within a train loop, call the `snapshot` that "
                "a monitor's `handle` is given, which waits for them."
            )
        if keep:
            self._supervisor.actions.ownership.share()
        return snapshot

    @property
    def _supervisor(self) -> RunSupervisor:
        return self._running_attempt().supervisor

    def _running_attempt(self) -> Attempt:
        if self._attempt is None:
            raise RuntimeError("This `RunContext` is not running. Call it within `with run.running(state):`.")
        return self._attempt

    def _coordinator_for(self, state: State) -> Coordinator:
        if self._shared is not None or not Coordinator().active:
            return Coordinator(enabled=bool(self._shared))
        by_monitor = any(_hooks.declares(monitor, "spans_processes") for monitor in self._monitors)
        return Coordinator(enabled=by_monitor or any(loop.info.spans_processes(state) for loop in self._ledger.loops))

    def _new_attempt(self, state: State, coordinator: Coordinator) -> Attempt:
        clock = self.clock
        if not self._keeper.is_set:
            clock = Clock(steps=_states.step_of(state) or 0)
            self._ledger.reset(clock)
        self._keeper.start(clock, coordinator)
        self._timer = Timer()
        supervisor = RunSupervisor(
            self._ledger,
            self._limits,
            self.data,
            self._keeper,
            self._timer,
            self._recovery.journal,
            keeps_state=self._keeps_state,
            changes_data=self._changes_data,
        )
        supervisor.take(state)
        return Attempt(
            supervisor,
            self._ledger,
            self._limits,
            self.data,
            self._recovery,
            expected_steps=self._expected_steps,
            restored_step=self._restored_step,
        )


def _checked_loops(loops: Sequence[Loop]) -> list[Loop]:
    listed = _checks.listed("loops", loops)
    for loop in listed:
        if not isinstance(loop, Loop):
            raise TypeError(f"`loops` must hold `TrainLoop`s and `EvalLoop`s; it holds a {type(loop).__name__}.")
    return listed


def _arrays_of(state: State) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
