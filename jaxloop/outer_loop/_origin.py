"""Where a call of an `OuterLoop` begins: with the state that it is given, or with a snapshot."""

import dataclasses
from collections.abc import Callable, Mapping

from jaxloop._adapt import _overrides
from jaxloop._state import _states
from jaxloop.errors import CheckpointError, Rollback
from jaxloop.loop import Loop
from jaxloop.outer_loop import _first_state
from jaxloop.outer_loop._evaluation import Evaluation
from jaxloop.outer_loop._interrupted import InterruptKeeper
from jaxloop.run import Checkpointer, RunContext, Snapshot
from jaxloop.schedule import Clock, Every
from jaxloop.step import Step, StepProgram
from jaxloop.types import State


@dataclasses.dataclass
class Origin:
    """The beginning of one call.

    Attributes:
        state: The caller's state. It is still a function if the snapshot makes it needless.
        make_first_state: Returns that state again, for a rollback.
        is_ours: Whether its arrays are made for this run alone.
        last_clock: The last call's clock, if `state` is where that ended.
        snapshot: What to restore, if anything.
        continues: Whether the caller's state stands, with what was changed in it since the last call.
    """

    state: State
    make_first_state: Callable[[], State]
    is_ours: bool
    last_clock: Clock | None
    snapshot: Snapshot | None
    continues: bool

    def __post_init__(self) -> None:
        steps = 0 if _first_state.is_function(self.state) else _states.step_of(self.state)
        self.first_clock = self.last_clock or Clock(steps=steps or 0)

    def restored_into(
        self, run: RunContext, train: Loop, evaluations: list[Evaluation], loop_ends: list[Every]
    ) -> tuple[State, bool]:
        """Returns the state to start from, and whether the run may overwrite it. It holds on to neither state."""
        state = self.state
        snapshot = self.snapshot
        self.state = None
        self.snapshot = None
        if snapshot is None:
            return state, self.is_ours
        # Other data in a later call of the same script is meant.
        restored = run.restore(snapshot.allowing_other_data() if self.continues else snapshot)
        for evaluation in evaluations:
            if evaluation.loop.name not in snapshot.components:
                evaluation.start_at(snapshot.clock)
        if snapshot.progress is None and len(loop_ends) == 1 and loop_ends[0].steps:
            train.loop_state.set_count(snapshot.clock.steps // loop_ends[0].steps)
        if self.continues:
            return state, self.is_ours
        return restored, True

    def rolled_back(self, run: RunContext, rollback: Rollback) -> State:
        state = run.roll_back(rollback, self.make_first_state())
        if self.continues and run.clock.steps == self.first_clock.steps:
            return self.make_first_state()  # With what the caller has changed in it since it was saved.
        return state


def find(
    train: Loop,
    state: State,
    last_clock: Clock | None,
    saver: Checkpointer | None,
    keeper: InterruptKeeper | None,
    limits: Mapping[str, float],
) -> Origin:
    is_ours = _first_state.is_function(state)
    make_first_state = state if is_ours else _states.frozen(state)
    snapshot = None
    if saver:
        snapshot = _load(saver, train, state, last_clock, limits)
    elif keeper:
        snapshot = keeper.take(state)
    continues = last_clock is not None and (snapshot is None or last_clock.steps == snapshot.clock.steps)
    if snapshot is None or (continues and snapshot.progress is None):  # A bare state holds less than we know.
        snapshot = None
        state = state() if is_ours else state
    if saver and not continues and _has_own_restore(train):
        if snapshot is None:
            state = train.step.restore_model(state, saver.directory)
            return Origin(state, _states.frozen(state), False, last_clock, None, continues)
        snapshot = dataclasses.replace(snapshot, state=train.step.restore_model(snapshot.state, saver.directory))
    return Origin(state, make_first_state, is_ours, last_clock, snapshot, continues)


def _has_own_restore(train: Loop) -> bool:
    return isinstance(train.step, Step) and _overrides.overrides(train.step, Step, "restore_model")


def _load(
    saver: Checkpointer, train: Loop, state: State, clock: Clock | None, limits: Mapping[str, float]
) -> Snapshot | None:
    is_ours = _first_state.is_function(state)
    if is_ours:
        if not saver.can_load():
            return None
        state = state() if saver.needs_frozen else _shapes_to_load(saver, StepProgram.of(train.step), state)
    # A call that goes on from the last one may be ahead of every checkpoint.
    min_step = clock.steps if clock else 0
    donate = (is_ours and saver.needs_frozen) or (train.loop_state.info.donates and clock is None)
    snapshot = saver.load(like=state, min_step=min_step, donate=donate)
    if snapshot and snapshot.clock.steps > limits.get("steps", snapshot.clock.steps):
        source = "`start_from`" if snapshot.is_fork else saver.directory
        raise CheckpointError(
            f"{source} holds step {snapshot.clock.steps}, which is past "
            f"`train_total_steps={limits['steps']}`. Raise the total; or, to go back to an earlier step, restore it "
            "and train into another directory."
        )
    return snapshot


def _shapes_to_load(saver: Checkpointer, program: StepProgram, make_state: Callable[[], State]) -> State:
    """Frozen weights are made too, to be compared, but are let go before the checkpoint is read."""
    shapes = _first_state.shapes_of(make_state, program)
    if program.frozen_paths(shapes):
        saver.note_given(make_state())
    return shapes
