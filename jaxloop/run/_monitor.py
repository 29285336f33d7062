"""The one protocol through which anything takes part in a running loop."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from jaxloop._adapt._hooks import ignore
from jaxloop.data import Stream
from jaxloop.distributed import Coordinator
from jaxloop.loop import LoopState, Phase, StepsDone, Timer
from jaxloop.outputs import Outputs
from jaxloop.recovery import Recovery
from jaxloop.schedule import Clock
from jaxloop.types import Request, Run, Snapshot, State


@runtime_checkable
class Monitor(Protocol):
    """Looks at the clock between compiled calls, and says when the host has something to do.

    A monitor that is given to a `RunContext` may also have:

    - `attach(view)`, a context manager around the whole run, which is entered before the actions' `on_run_begin`. It
      gets a `RunView`, and may yield `MonitorHooks`;
    - `keeps_state = False`, if it does not hold on to a snapshot's state, which spares a copy of that;
    - `spans_processes = True`, if all processes of a job must take part even where no step spans them.

    A monitor that wraps a `Checkpointer` must forward `attach` too.
    """

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        """Returns the readings of the clock at which a compiled call must end, such as `{"steps": 500}`."""
        ...

    def poll(self, clock: Clock) -> Request:
        """Returns what this monitor wants now. It is called often, and must not wait for the device."""
        ...

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        """Acts. It is called in every process whenever any monitor of any process has asked for something.

        Args:
            agreed: All those requests together.
            snapshot: Waits for the device, and returns the latest instant from which the run could go on.
        """
        ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorHooks:
    """What a monitor's `attach` may yield, to hear of more than calls.

    Attributes:
        on_train_begin: Called before each train loop.
        on_steps: Called with the batches and the outputs of the train steps, a few at a time, once they are done.
        on_loop_end: Called with the outputs of each train or eval loop.
        finish: Called on every way out of the run, before the actions' `on_run_end`, with the exception or None.
        describe: Returns the `types.Run` that actions are told, with what the monitor has to add.
        uses_snapshots: Returns False to spare the run the work of keeping a snapshot at hand.
        go_back: For a rollback: gets a state like the run's, and returns a snapshot before the bad step, or None.
        ranks_by: The metric, as `"<loop name>/<metric>"`, by which it compares steps. That loop then keeps its keys.
    """

    on_train_begin: Callable[[], None] = ignore
    on_steps: Callable[[StepsDone], None] = ignore
    on_loop_end: Callable[[Outputs], None] = ignore
    finish: Callable[[BaseException | None], None] = ignore
    describe: Callable[[Run], Run] = lambda run: run
    uses_snapshots: Callable[[], bool] = lambda: True
    go_back: Callable[[State], Snapshot | None] = ignore
    ranks_by: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunView:
    """What a monitor's `attach` is told of a run. It cannot steer the run: for that, `poll` returns requests.

    Attributes:
        first: What actions are told at the run's start, without the state.
        state: Returns the state that the script last handed over, or got back.
        clock: Returns the clock now.
        phase: Returns where the monitors are being polled: "train", "commit" or "other".
        stop_reason: Returns why training is over, or None.
        has_new_work: Returns whether the latest snapshot holds any work of this `running` block.
        snapshot: Returns the latest instant from which the run could go on. The next step may overwrite its state.
        is_in_place: Returns whether the steps overwrite the state.
        drain: Waits for the steps in flight. Another thread may call it while the run waits for its data.
        flush: Flushes the actions.
        loops: The names, the counts and the actions of the loops.
        data: The training data.
        coordinator: The processes that take part.
        timer: Where the time goes.
        recovery: The run's history and rollbacks.
    """

    first: Run
    state: Callable[[], State]
    clock: Callable[[], Clock]
    phase: Callable[[], Phase]
    stop_reason: Callable[[], str | None]
    has_new_work: Callable[[], bool]
    snapshot: Callable[[], Snapshot]
    is_in_place: Callable[[], bool]
    drain: Callable[[], None]
    flush: Callable[[], None]
    loops: Sequence[LoopState]
    data: Stream | None
    coordinator: Coordinator
    timer: Timer
    recovery: Recovery
