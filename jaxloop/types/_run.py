"""What actions are told about the run that they are part of."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from jaxloop.schedule import Clock
from jaxloop.types._history import History
from jaxloop.types._usage import Usage
from jaxloop.types._values import State

Dataset = Any
"""An iterable of batches, or a function that returns one."""
ActionLike = Callable[[State, Any], object]
"""Any callable `(state, outputs)`."""


def _ignore_saves(directory: epath.Path, writes_itself: bool) -> None:
    """The default of `Run.declare_saves`: this run keeps no checkpoints of its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What an action's `on_run_begin` and `on_run_end` are told.

    A run is one call of an `OuterLoop`, one `RunContext.running` block, or one call of a loop that is used alone.

    Attributes:
        state: The state at that moment.
        clock: The clock at that moment.
        limits: The readings of the clock that end the run, by unit, such as `{"steps": 1000}`.
        usage: Returns where the time has gone so far, without waiting for the device.
        call_at: `call_at(step, fn)` has `fn()` called once the device has done that training step and no later one.
        expected_steps: The step at which the run should end, if a limit or the data's length tells.
        checkpoint_dir: The directory that a training run resumes from, if it has a `CheckpointSpec`.
        restored_step: The step of the checkpoint that it was restored from, if any.
        request_save: If the run saves, a function that makes it do so as soon as the actions are done.
        keep_step: If the run saves, `keep_step(reason, step)` keeps that step from being deleted, until another is kept
            for the same reason. The current step is saved for it.
        eval_weights: By a loop's name, the `eval_weights` of its step, if that knows a model.
        find_spoilt: Names what the train steps have made NaN or infinite in a state, which must then not be saved.
        stop_reason: At the end, why the run ended; None if an exception ended it.
        declare_saves: For an action that saves checkpoints: `declare_saves(directory, writes_itself)`. If the run
            keeps its own checkpoints there, it stops saving on its interval. Unless the action `writes_itself`, the
            result is then a function that makes the run save; otherwise it is None.
        train_loop: The name of the loop that trains, if there is one.
        error: At the end, the exception that ended the run, if one did.
        history: Returns the attempts and the rollbacks so far, over all restarts.
        activity: Returns what the run is doing now, as a key of `Usage.seconds`. Any thread may call it.
        batches_skipped: Returns how many batches have been read only to get to a saved position.
        rescue: If the run saves, a function for another thread to call while the run hangs, before it ends the
            process. It saves the last good state, in a job of one process.
    """

    state: State
    clock: Clock
    limits: Mapping[str, float]
    usage: Callable[[], Usage]
    call_at: Callable[[int, Callable[[], None]], None]
    expected_steps: int | None = None
    checkpoint_dir: epath.Path | None = None
    restored_step: int | None = None
    request_save: Callable[[], None] | None = None
    keep_step: Callable[[str, int], None] | None = None
    eval_weights: Mapping[str, Callable[[State], Any]] = dataclasses.field(default_factory=dict)
    find_spoilt: Callable[[State], list[str]] = lambda state: []
    stop_reason: str | None = None
    declare_saves: Callable[[epath.Path, bool], Callable[[], None] | None] = _ignore_saves
    train_loop: str | None = None
    error: BaseException | None = None
    history: Callable[[], History] = History
    activity: Callable[[], str] = lambda: "steps"
    batches_skipped: Callable[[], int] = int
    rescue: Callable[[], None] | None = None
