"""Where a rollback goes back to, what it leaves out, and how a run ends that has had too many."""

import dataclasses
from collections.abc import Callable, Sequence

from absl import logging

from jaxloop import distributed
from jaxloop._adapt import _datasets
from jaxloop._adapt._hooks import Hooks
from jaxloop._state import _states
from jaxloop.data import Stream
from jaxloop.distributed import Coordinator
from jaxloop.errors import NonFiniteError, Rollback
from jaxloop.outputs import Outputs
from jaxloop.recovery._gaps import gaps_of
from jaxloop.recovery._journal import Journal
from jaxloop.schedule import Clock
from jaxloop.types import ActionLike, Position, Repair, Snapshot, State, is_donated


def rollback_for(
    error: NonFiniteError, max_rollbacks: int, actions: Sequence[ActionLike], outputs: Outputs
) -> Rollback:
    """Turns a NaN into a rollback. The actions see the outputs of its loop so far, and may raise an earlier one."""
    rollback = Rollback(error.step, reason=error.reason, max_rollbacks=max_rollbacks)
    if outputs.num_steps:
        for action in actions:
            Hooks.of(action).on_nonfinite(rollback, outputs)
    return rollback


class Recovery:
    """The rollbacks of one run.

    Attributes:
        journal: Holds them, over all restarts.
        is_expected: Whether a loop or an action has declared that it may raise `Rollback`.
        needs_start: Whether `keep_start` has yet to be called.
        has_rolled_back: Whether the attempt that is next, or under way, goes on from one.
    """

    def __init__(self, data: Stream | None, *, is_expected: bool) -> None:
        self.journal = Journal()
        self.is_expected = is_expected
        self.has_rolled_back = False
        self.needs_start = data is not None
        self._data = data
        self._start: Snapshot | None = None
        self._last_words: tuple[int, str] | None = None
        if is_expected and data is not None and data.is_at_start:
            data.remember_start()

    def keep_start(
        self, clock: Clock, position: Position, take_snapshot: Callable[[Clock, Position], Snapshot | None]
    ) -> None:
        """Keeps a snapshot of the run's start without its state, for a rollback that finds no checkpoint."""
        assert self._data is not None
        self.needs_start = False
        if not (position.taken or position.epoch):
            position = self._data.first_position
        if position.holder or not _datasets.accessors(self._data.dataset):
            self._start = take_snapshot(clock, position)

    def check_can_go_back(self) -> None:
        if self._data is None:
            raise ValueError("A rollback takes the data back too. Give the `RunContext` a `Stream`.")
        self._data.check_can_go_back()

    def go_back(
        self,
        rollback: Rollback,
        clock: Clock,
        first_state: State,
        loaders: Sequence[Callable[[State], Snapshot | None]],
        coordinator: Coordinator,
    ) -> Snapshot:
        """Records the rollback, and returns what to restore.

        Args:
            loaders: Each returns the newest checkpoint that the rollbacks in the journal leave valid, if there is one.
        """
        self.check_can_go_back()
        repair = self._agreed_repair(rollback, coordinator)
        self._check_step(repair.step, clock, first_state)
        self.journal.note_rollback(repair)
        saved = next(filter(None, (load(first_state) for load in loaders)), None)
        target = self._target(saved, first_state, repair.step)
        self.has_rolled_back = True
        if not repair.skip_batches:
            used_up = f"`max_rollbacks={rollback.max_rollbacks}` is used up"
            self._last_words = (repair.step - 1, f"at step {repair.step}, {repair.reason}, and {used_up}")
        _announce(repair, target.clock)
        return target

    def leave_out_bad_batches(self, step: int) -> bool:
        """Has the stream pass over them, from this step on. Returns whether it has passed over some right here."""
        if self._data is None:
            return False
        gaps = gaps_of(self.journal.history().rollbacks)
        self._data.leave_out({after - step: count for after, count in gaps.items()}, self.journal.keep_batch)
        return step in gaps

    def last_step(self) -> tuple[int, str] | None:
        """After too many rollbacks, returns the step at which the attempt must stop, and why."""
        return self._last_words

    def end_attempt(self) -> None:
        self.has_rolled_back = False
        self._last_words = None

    def _agreed_repair(self, rollback: Rollback, coordinator: Coordinator) -> Repair:
        """The earliest step that any process names counts."""
        own = [rollback.step, rollback.skip_batches, rollback.max_rollbacks, rollback.reason]
        step, skip_batches, most, reason = min(coordinator.gather("rolling back", own))
        has_had_enough = sum(bool(repair.skip_batches) for repair in self.journal.history().rollbacks) >= most
        return Repair(step=step, skip_batches=0 if has_had_enough else skip_batches, reason=reason)

    def _check_step(self, step: int, clock: Clock, first_state: State) -> None:
        attempts = self.journal.history().attempts
        first_step = attempts[0].first_step if attempts else clock.steps
        if not is_donated(first_state):
            first_step = max(first_step, _states.step_of(first_state) or 0)
        if not first_step < step <= clock.steps + 1:
            raise ValueError(
                f"A `Rollback` names step {step}, but the run has made the steps {first_step + 1} to {clock.steps}. "
                "Give the global step, counted from 1."
            )

    def _target(self, saved: Snapshot | None, first_state: State, bad_step: int) -> Snapshot:
        """Returns a checkpoint with its place in the data, or else the start of the run."""
        if saved is not None and saved.position is not None and saved.clock.steps < bad_step:
            return saved
        # A bare checkpoint, which the run was started from, takes the first state's place.
        state = first_state if saved is None else saved.state
        start = self._start
        if start is None or is_donated(state):
            raise RuntimeError(
                f"There is no checkpoint before step {bad_step}, and the run has not kept its start. Give the action "
                "`rolls_back = True`, so that this is seen to before the first step."
            )
        step = _states.step_of(state)
        if step is None or step == start.clock.steps:
            return dataclasses.replace(start, state=state)
        if start.clock.steps or step >= bad_step:
            raise ValueError(f"The run began at step {start.clock.steps}, but `first_state` is at step {step}.")
        return dataclasses.replace(start, state=state, clock=Clock(steps=step))


def _announce(repair: Repair, clock: Clock) -> None:
    if distributed.is_main():
        plan = f"without {repair.skip_batches} batch(es)" if repair.skip_batches else f"up to step {repair.step - 1}"
        logging.warning(
            "Step %d is bad: %s. The run goes on from step %d, %s.", repair.step, repair.reason, clock.steps, plan
        )
