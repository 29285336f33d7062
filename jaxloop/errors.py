"""The exceptions that jaxloop raises, and the one that actions raise to end a run."""

from typing import Any

__all__ = ["NonFiniteError", "StopTraining"]


class NonFiniteError(FloatingPointError):
    """The loss became NaN or infinite, or a parameter became NaN.

    Attributes:
        step: The first bad step, counted from 1.
    """

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


class StopTraining(Exception):
    """Raised by an action to end the run in good order.

    `OuterLoop` catches it. A loop or step that is used alone runs its remaining actions, sets
    `state` and `outputs` on the exception, and lets it reach the caller.
    """

    state: Any = None
    outputs: Any = None
