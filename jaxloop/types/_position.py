"""A place in the training data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

Holder = Literal["iterator", "dataset"]

_OF_THIS_PROCESS = ("landmarks", "content", "seeds")


@dataclasses.dataclass(slots=True)
class Position:
    """The place in a `Stream` just after a batch.

    Attributes:
        epoch: The batch's epoch, counted from 0.
        taken: How many batches of that epoch were taken, this one included.
        last: Whether the batch ended its epoch. For most datasets, that shows only when the next one is asked for.
        holder: Which of the two has a state of its own, if either has.
        state: That state, as it was just after the batch.
        processes: If this is process 0's place in a job with another number of processes, that number.
        serial: How many batches the stream had read since it was last positioned. It is not saved.
        landmarks: What a resume compares the batches with, to notice that they have changed.
        passed: How many batches were left out after the last one that was used. The place is after those.
        content: A summary of the data, if the script holds that in memory.
        seeds: For a PyTorch loader, those with which "this" pass began, and perhaps those for the "next".
        allows_change: Whether other data may take its place. It is not saved.
    """

    epoch: int = 0
    taken: int = 0
    last: bool = False
    holder: Holder | None = None
    state: Any = None
    processes: int | None = None
    serial: int = 0
    landmarks: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    passed: int = 0
    content: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    seeds: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    allows_change: bool = dataclasses.field(default=False, compare=False, repr=False)

    @property
    def epochs(self) -> int:
        """The number of complete epochs."""
        return self.epoch + self.last

    def end_epoch(self) -> None:
        """Internal. Notes that the batch has turned out to be the last of its epoch."""
        self.last = True

    def note_next_seeds(self, seeds: Mapping[str, Any]) -> None:
        """Internal. Notes how the pass after this one begins."""
        self.seeds = {**(self.seeds or {}), "next": seeds}

    def set_state(self, state: Any) -> None:
        """Internal. Notes what the user's code has made of the dataset's state since the batch."""
        self.state = state

    def follow_on(self, used: "Position") -> None:
        """Internal. Notes that the batch is left out, and that `used` is the place before it."""
        self.serial = used.serial
        self.passed = used.passed + 1

    def to_dict(self) -> dict[str, Any]:
        """Returns the position as plain data. Checkpoints hold these keys."""
        saved = {
            "epoch": self.epoch,
            "taken": self.taken,
            "last": self.last,
            "holder": self.holder,
            "state": self.state,
        }
        for name in _OF_THIS_PROCESS:
            if value := getattr(self, name):
                saved[name] = dict(value)
        if self.passed:
            saved["passed"] = self.passed
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], processes: int | None = None) -> Self:
        """Undoes `to_dict`."""
        fields = {name: saved[name] for name in ("epoch", "taken", "last", "holder", "state")}
        if processes is None:
            fields.update({name: saved.get(name) for name in _OF_THIS_PROCESS})
        return cls(**fields, processes=processes, passed=saved.get("passed", 0))
