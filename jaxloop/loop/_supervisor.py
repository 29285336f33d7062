"""What a loop asks of whoever supervises it: a run, or a `Standalone` if it is used alone."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jaxloop._engine import StateHandle
from jaxloop.data import Stream
from jaxloop.loop._action_runner import ActionRunner
from jaxloop.loop._clock import ClockKeeper
from jaxloop.loop._limits import Deadline, Limits
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._timer import Timer
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.schedule import Clock
from jaxloop.types import Dataset, Output, Position, Request, State

Phase = Literal["train", "commit", "other"]
"""Where monitors are polled: between the calls of a train loop, in a commit, or anywhere else."""


@dataclasses.dataclass
class LoopProgress:
    """A loop that is under way.

    Attributes:
        began: The clock at its start.
        accumulator: The outputs of its steps so far.
        is_resumed: Whether it began before a restart, so that its begin actions have run already.
    """

    began: Clock
    accumulator: Accumulator
    is_resumed: bool = False

    def begin_after_epoch(self, epochs: int) -> None:
        """Notes that the batch before the loop has turned out to end an epoch."""
        self.began = dataclasses.replace(self.began, epochs=epochs)


class StepsDone(NamedTuple):
    """Consecutive train steps that the device has finished, and that the guard has passed.

    Attributes:
        after_step: The step before the first of them.
        outputs: Their outputs by name, on the host, with a row for each step.
        batches: Returns their preprocessed batches, in runs of one shape. A run is its length, and a list of the
            batch's leaves, each with an entry for each step. They are valid only during the call of the hook.
    """

    after_step: int
    outputs: Output
    batches: Callable[[], list[tuple[int, list[Any]]]]


class Start(NamedTuple):
    """How a loop is to run.

    Attributes:
        progress: The loop, fresh or resumed.
        limits: Those of the run, for a train loop.
        stream: The run's training data, for a train loop.
        last_state: The state that the run last knew of, for a train loop.
        may_read_next_loop: Whether nothing that runs between two train loops has a say in the data.
        checks_position: Whether the run may go back to the stream's position, which must then be that of the batches.
        needs_one_batch_a_step: Whether the run finds a batch by its step.
        is_ranked: Whether the run chooses its best step by this loop.
        on_steps: Called for each call of a train loop that is done.
    """

    progress: LoopProgress
    limits: Limits = Limits()
    stream: Stream | None = None
    last_state: StateHandle | None = None
    may_read_next_loop: bool = False
    checks_position: bool = False
    needs_one_batch_a_step: bool = False
    is_ranked: bool = False
    on_steps: Sequence[Callable[[StepsDone], None]] = ()


class Supervisor(Protocol):
    """The loop makes the calls. The only way back into it is the `drain` that it hands to `driving`.

    Attributes:
        keeper: The clock, which a train loop advances.
        timer: Where the time goes.
        actions: Calls the actions.
    """

    keeper: ClockKeeper
    timer: Timer
    actions: ActionRunner

    def begin(self, loop: LoopState, state: State, dataset: Dataset) -> Start | Outputs:
        """Returns how the loop is to run; or its outputs, if it ran before a restart or if training is over."""

    def driving(self, drain: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
        """Goes around the loop's calls. `drain` waits for those in flight, and has them recorded."""

    def deadline(self, clock: Clock) -> Deadline:
        """Returns where the next call of a train loop must end, for the monitors' sake."""

    def poll(self, phase: Phase) -> Request:
        """Returns what the monitors of this process ask for."""

    def handle(self, agreed: Request) -> None:
        """Acts on the requests of all processes. It may raise, to leave the run."""

    def record(self, state: StateHandle, clock: Clock, position: Position | None) -> None:
        """Notes that the train steps up to `clock` are done and good."""

    def end(self, loop: LoopState, state: State, outputs: Outputs, *, was_idle: bool) -> None:
        """Notes what the loop returns. It `was_idle` if it was asked for no steps."""
