"""What has happened to a run, over all of its restarts."""

import dataclasses
import json
from typing import NamedTuple, Self

from jaxloop._storage import _files, _paths
from jaxloop._util import _text
from jaxloop.errors import CheckpointError

_FILE = "history.json"
_FORMAT = 1


class Finding(NamedTuple):
    """Internal. What is known of a resume: "verified", "unverified" or "changed", and why."""

    status: str
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attempt:
    """A stretch of training, from a launch or a rollback until the next.

    Attributes:
        first_step: The step that it began after.
        last_step: The last step that it is known to have made.
        started: When it began, in seconds since 1970.
        seconds: Where its time went, as in `Usage`.
        ending: A `stop_reason`, "rolled_back", "preempted", "hung" or "failed". None if it was killed, or is under way.
        setup: A checksum of the command, the script, the devices and the hyperparameters.
        programs: A checksum of each compiled train step.
        resume: For an attempt after a restart: "verified" if steps were made again with the same results, "changed" if
            it is known not to be the same run, or else "unverified".
        resume_reason: Why.
    """

    first_step: int
    last_step: int
    started: float
    seconds: dict[str, float]
    ending: str | None = None
    setup: int = 0
    programs: list[int] = dataclasses.field(default_factory=list)
    resume: str | None = None
    resume_reason: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Repair:
    """One rollback.

    Attributes:
        step: The first bad step.
        skip_batches: How many batches were left out from there; 0 if the run gave up instead.
        reason: What was wrong.
        is_done: Whether the checkpoints from that step on have been moved away.
    """

    step: int
    skip_batches: int
    reason: str
    is_done: bool = False


@dataclasses.dataclass(frozen=True)
class History:
    """The attempts and the rollbacks of a run. Print it for a summary.

    Attributes:
        attempts: In their order.
        rollbacks: Likewise.
    """

    attempts: tuple[Attempt, ...] = ()
    rollbacks: tuple[Repair, ...] = ()

    @classmethod
    def read(cls, checkpoint_dir: _paths.PathLike) -> Self:
        """Returns the history in a run's checkpoint directory; an empty one if there is none.

        Args:
            checkpoint_dir: That directory.
        """
        path = _paths.resolve("checkpoint_dir", checkpoint_dir) / _FILE
        if not _files.exists(path):
            return cls()
        content = _files.read(path)
        try:
            saved = json.loads(content)
            if saved["format"] > _FORMAT:
                raise ValueError("it was written by a later release")
            attempts = tuple(Attempt(**each) for each in saved["attempts"])
            return cls(attempts, tuple(Repair(**each) for each in saved["rollbacks"]))
        except (ValueError, TypeError, KeyError) as error:
            raise CheckpointError(
                f"{path} cannot be read: {error}. To go on without the record of skipped batches, remove it."
            ) from error

    def write(self, checkpoint_dir: _paths.PathLike) -> None:
        """Replaces the history in a directory, atomically.

        Args:
            checkpoint_dir: That directory.
        """
        content = json.dumps({"format": _FORMAT, **dataclasses.asdict(self)})
        _files.write(_paths.resolve("checkpoint_dir", checkpoint_dir) / _FILE, content.encode())

    @property
    def useful_steps(self) -> int:
        """The steps that are part of the result."""
        return max(0, self.attempts[-1].last_step - self.attempts[0].first_step) if self.attempts else 0

    @property
    def repeated_steps(self) -> int:
        """The steps that were lost to a kill or a rollback. Those of the last second before a kill are not known."""
        return max(0, sum(each.last_step - each.first_step for each in self.attempts) - self.useful_steps)

    @property
    def goodput(self) -> float:
        """The share of the attempts' time that went to useful steps."""
        useful = self.useful_steps / max(1, self.useful_steps + self.repeated_steps)
        return useful * self.seconds("steps") / (self.seconds() or 1)

    def seconds(self, purpose: str | None = None) -> float:
        """Returns the time of all attempts.

        Args:
            purpose: Count only this one of `Usage.seconds`, such as "compile".
        """
        return sum(spent for each in self.attempts for name, spent in each.seconds.items() if purpose in (name, None))

    def events(self) -> list[tuple[Attempt, str]]:
        """Returns each attempt with how it ended, in words."""
        events = []
        for attempt in self.attempts:
            unknown = "still going, or killed" if attempt is self.attempts[-1] else "killed"
            events.append((attempt, (attempt.ending or unknown).replace("_", " ")))
        return events

    def __str__(self) -> str:
        if not self.attempts:
            return "No training has been recorded."
        events = [f"{ending} at {attempt.last_step:,}" for attempt, ending in self.events()]
        shown = events if len(events) <= 8 else [f"{len(events) - 7} earlier attempts", *events[-7:]]
        return (
            f"Whole run: {self.useful_steps:,} useful and {self.repeated_steps:,} repeated steps in "
            f"{_text.duration(self.seconds())}; compiling {_text.duration(self.seconds('compile'))}, saving "
            f"{_text.duration(self.seconds('save'))}; goodput {self.goodput:.0%}.\nTime line: {', '.join(shown)}."
        )
