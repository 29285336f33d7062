"""Where the train loop of a run stands."""

import enum

from jaxloop.loop import LoopProgress
from jaxloop.outputs import Accumulator
from jaxloop.schedule import Clock


class Status(enum.Enum):
    """What the next call of the train loop will do.

    Attributes:
        IDLE: No loop is under way, and the next one must be preceded by a commit.
        COMMITTED: No loop is under way, and the next one may begin.
        RUNNING: The loop has been called, and has not returned.
        RETURNED: It has returned, and the code after its call has not reached a commit.
        INTERRUPTED: A restart came while it was `RUNNING`. Its next call goes on from there.
        TO_REPLAY: A restart came when it had `RETURNED`. Its next call returns at once, unless a commit comes first.
    """

    IDLE = enum.auto()
    COMMITTED = enum.auto()
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    INTERRUPTED = enum.auto()
    TO_REPLAY = enum.auto()


class Training:
    """The status of the train loop, and the moves between its values.

    Attributes:
        progress: The loop that is `RUNNING` or `INTERRUPTED`.
        stop_reason: Why training is over; None while it is not.
    """

    def __init__(self, progress: LoopProgress | None = None, had_returned: bool = False) -> None:
        self.stop_reason: str | None = None
        self.progress = progress
        self.status = Status.IDLE
        if progress is not None:
            self.status = Status.INTERRUPTED
        elif had_returned:
            self.status = Status.TO_REPLAY

    @property
    def has_returned(self) -> bool:
        return self.status in (Status.RETURNED, Status.TO_REPLAY)

    def check_not_running(self) -> None:
        if self.status is Status.RUNNING:
            raise RuntimeError(
                "The train loop has not returned: it is still running, or it raised an error that was caught. "
                "After an error, leave `running`, and `restore` a snapshot before you go on."
            )

    def conclude(self, stop_reason: str | None) -> None:
        self.stop_reason = stop_reason

    def commit(self) -> None:
        self.check_not_running()
        if self.status is not Status.INTERRUPTED:
            self.status = Status.COMMITTED

    def replay(self) -> bool:
        """Returns whether this call of the loop is to return at once."""
        if self.status is not Status.TO_REPLAY:
            return False
        self.status = Status.RETURNED
        return True

    def begin(self, clock: Clock) -> LoopProgress:
        self.check_not_running()
        self.status = Status.RUNNING
        self.progress = self.progress or LoopProgress(clock, Accumulator())
        return self.progress

    def end(self, took_steps: bool) -> None:
        self.status = Status.RETURNED if took_steps else Status.IDLE
        self.progress = None
