"""The one protocol through which anything takes part in a running loop."""

import enum
from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from jaxloop.run._snapshot import Snapshot
from jaxloop.schedule import Clock


class Request(enum.Flag):
    """What a monitor asks for. Combine several with `|`.

    Attributes:
        NONE: Nothing.
        CALLBACK: Only that `handle` is called.
        SAVE: A checkpoint, if the run has a `Checkpointer`.
        END_LOOP: The end of the train loop that is under way, once it has taken a step.
        STOP: The end of the run in good order, as after `StopTraining`.
        TERMINATE: The end of the run with `errors.Preempted`, as after SIGTERM.
        INTERRUPT: The end of the run with `KeyboardInterrupt`, as after Ctrl-C.
    """

    NONE = 0
    CALLBACK = enum.auto()
    SAVE = enum.auto()
    END_LOOP = enum.auto()
    STOP = enum.auto()
    TERMINATE = enum.auto()
    INTERRUPT = enum.auto()


@runtime_checkable
class Monitor(Protocol):
    """Looks at the clock between compiled calls, and says when the host has something to do.

    A monitor that is given to a `RunContext` may also define:

    - `attach(run)`, a context manager around the whole run, entered before the actions' `on_run_begin`;
    - `finish(error)`, called on every way out before the actions' `on_run_end`, with the exception or None;
    - `on_train_begin()` and `on_train_end()`, called around each train loop, as they are on components;
    - `on_loop_end(outputs)`, called after each train or eval loop;
    - `go_back(like)`, called by `RunContext.roll_back`, which returns a snapshot before the bad step, or None;
    - `describe(run)`, which returns the `types.Run` that actions are told, with what the monitor has to add;
    - `uses_snapshots = False`, which spares the run the work of keeping one at hand;
    - `keeps_state = False`, if it does not hold on to a snapshot's state, which spares a copy of that;
    - `spans_processes = True`, if all processes of a job must take part even where no step spans them.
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
