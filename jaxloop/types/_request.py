"""What a monitor asks of a run."""

import enum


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
