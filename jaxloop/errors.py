"""The exceptions that jaxloop raises, and the one that actions raise to end a run."""

from typing import Any

__all__ = ["CheckpointError", "DamagedCheckpointError", "NonFiniteError", "PeerError", "Preempted", "StopTraining"]


class NonFiniteError(FloatingPointError):
    """The loss became NaN or infinite, or a parameter became NaN.

    Attributes:
        step: The first bad step, counted from 1. For a bad gradient, it is the update that produced it.
        cause: What went bad first, if known: "batch", "parameters", "forward", "gradient" or "optimizer".
        line: The `file:number` of your code at which it did, if known.
    """

    cause: str | None = None
    line: str | None = None
    _finding: str | None = None

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


class CheckpointError(ValueError):
    """A checkpoint cannot be written, or does not fit the state."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files cannot be read, or do not match their checksums."""


class PeerError(RuntimeError):
    """Another process of the job has failed, or is out of step with this one."""


class Preempted(SystemExit):
    """SIGTERM ended the run, after saving. Left alone, it ends the process with status 143.

    Attributes:
        state: The state that was saved.
    """

    state: Any = None

    def __init__(self, code: int = 143) -> None:
        super().__init__(code)


class StopTraining(Exception):
    """Raised by an action to end the run in good order.

    `OuterLoop` catches it. A loop or step that is used alone runs its remaining actions, sets
    `state` and `outputs` on the exception, and lets it reach the caller.
    """

    state: Any = None
    outputs: Any = None
