"""The exceptions that jaxloop raises, and those that actions raise to end a run or to take it back."""

from typing import Any, Self

from jaxloop._util import _checks

__all__ = [
    "CheckpointError",
    "DamagedCheckpointError",
    "NonFiniteError",
    "PeerError",
    "Preempted",
    "Rollback",
    "StopTraining",
]


class NonFiniteError(FloatingPointError):
    """The loss, a parameter, a running statistic or the optimizer's state became NaN or infinite.

    Attributes:
        step: The first bad step, counted from 1. For a bad gradient, it is the update that produced it.
        cause: What went bad first, if known: "batch", "parameters", "forward", "gradient" or "optimizer".
        line: The `file:number` of your code at which it did, if known.
        reason: What was wrong, as a clause without advice.
        finding: The sentence that says which value was seen to be bad, and when.
    """

    def __init__(
        self,
        message: str,
        step: int,
        *,
        cause: str | None = None,
        line: str | None = None,
        reason: str = "",
        finding: str | None = None,
    ) -> None:
        super().__init__(message, step)
        self.step = step
        self.cause = cause
        self.line = line
        self.reason = reason
        self.finding = finding

    def __str__(self) -> str:
        return str(self.args[0])


class CheckpointError(ValueError):
    """A checkpoint cannot be written or read, or does not fit the state."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, malformed, or unlike their checksums."""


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

    def set_state(self, state: Any) -> None:
        """Internal. Sets `state`."""
        self.state = state


class Rollback(Exception):
    """Raised by an action to have the run go back to before a bad step, and go on without that step's batch.

    An `OuterLoop` deals with it. In a loop of your own, catch it outside `running`, and call `RunContext.roll_back`.
    An action that may raise it should have the attribute `rolls_back = True`. The run then checks at its start that
    it could go back, and keeps a checkpoint from before the loop that is under way.

    Args:
        step: The first bad step, counted from 1.
        skip_batches: How many batches to leave out, from that step's on.
        reason: What was wrong, for the log.
        max_rollbacks: If the run has had that many, it stops with the state before `step` instead.
    """

    def __init__(self, step: int, skip_batches: int = 1, *, reason: str = "", max_rollbacks: int = 5) -> None:
        self.step = _checks.integer("step", step)
        self.skip_batches = _checks.integer("skip_batches", skip_batches)
        self.reason = reason or "an action asked"
        self.max_rollbacks = _checks.integer("max_rollbacks", max_rollbacks, minimum=0)
        super().__init__(self.step, self.skip_batches)

    def __str__(self) -> str:
        return f"Step {self.step} is bad: {self.reason}. An `OuterLoop` would go back; so does `RunContext.roll_back`."


class StopTraining(Exception):
    """Raised by an action to end the run in good order.

    Within an `OuterLoop` or a `RunContext`, it becomes the run's `stop_reason`. A loop or step that is used alone runs
    its remaining actions, and then lets the exception reach the caller.

    Attributes:
        state: The state that the lone loop or step would have returned.
        outputs: The outputs that it would have returned.
    """

    state: Any = None
    outputs: Any = None

    def with_result(self, state: Any, outputs: Any) -> Self:
        """Internal. Sets `state` and `outputs`, and returns this exception."""
        self.state = state
        self.outputs = outputs
        return self
