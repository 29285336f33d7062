"""The supervisor of a loop that is used alone."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxloop._engine import StateHandle
from jaxloop.distributed import Coordinator
from jaxloop.loop._action_runner import ActionRunner, offer_state
from jaxloop.loop._clock import ClockKeeper
from jaxloop.loop._limits import Deadline
from jaxloop.loop._loop_state import LoopState
from jaxloop.loop._supervisor import LoopProgress, Phase, Start
from jaxloop.loop._timer import Timer
from jaxloop.outputs import Accumulator, Outputs
from jaxloop.schedule import Clock
from jaxloop.types import ActionLike, Dataset, Position, Request, Run, State


class Standalone:
    """Serves one call of one loop. It has no limits, no monitors and no snapshots."""

    def __init__(self, actions: Sequence[ActionLike], state: State, clock: Clock, coordinator: Coordinator) -> None:
        self.keeper = ClockKeeper(time.monotonic)
        self.keeper.start(clock, coordinator)
        self.timer = Timer()
        self.actions = ActionRunner(actions, self.keeper, self.timer)
        self._state = state
        self._last_good = StateHandle.of(state)
        self._stop_reason: str | None = None

    @contextlib.contextmanager
    def running(self, **facts: Any) -> Iterator[None]:
        """The block in which the loop runs. `facts` are fields of the `Run` that actions are told of."""

        def describe() -> Run:
            return self.actions.describe(self._state, stop_reason=self._stop_reason, **facts)

        with self.keeper.coordinator.guard(), self.actions.running(describe):
            try:
                yield
            except BaseException as error:
                self._state = offer_state(error, self._last_good, default=self._state)
                raise
            self._stop_reason = "stopped" if self.keeper.stop_request else "completed"

    def begin(self, loop: LoopState, state: State, dataset: Dataset) -> Start:
        return Start(LoopProgress(self.keeper.clock, Accumulator()))

    def driving(self, drain: Callable[[], None]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def deadline(self, clock: Clock) -> Deadline:
        return {}

    def poll(self, phase: Phase) -> Request:
        return Request.NONE

    def handle(self, agreed: Request) -> None:
        pass

    def record(self, state: StateHandle, clock: Clock, position: Position | None) -> None:
        self._last_good = state

    def end(self, loop: LoopState, state: State, outputs: Outputs, *, was_idle: bool) -> None:
        self._state = state
