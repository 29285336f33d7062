"""When a run is saved."""

from collections.abc import Mapping

from jaxloop.checkpoint import CheckpointSpec
from jaxloop.loop import earliest
from jaxloop.schedule import Clock, Every


class SaveSchedule:
    """Says when a save is due. It touches no disk.

    Attributes:
        interval: When to save unasked; None if never.
        saves: Whether the run saves at all.
    """

    def __init__(self, spec: CheckpointSpec, start: Clock) -> None:
        self.interval = spec.interval
        self.saves = spec.interval is not None
        self._keep_every = spec.keep_every
        self._last_save = start
        self._is_requested = False

    def hand_over(self, *, saves: bool) -> None:
        """Leaves it to an action to say when. Unless the run `saves`, that action also writes."""
        self.interval = None
        self.saves = saves

    def request(self) -> None:
        self._is_requested = True

    def note_save(self, clock: Clock) -> None:
        self._last_save = clock
        self._is_requested = False

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return earliest(*[every.deadline(clock) for every in self._schedules()])

    def is_due(self, clock: Clock) -> bool:
        return self._is_requested or any(every.is_due(self._last_save, clock) for every in self._schedules())

    def is_due_after_loop(self, loop_count: int) -> bool:
        if self.interval is None or isinstance(self.interval, Every):
            return False
        return loop_count % self.interval == 0

    def is_milestone(self, clock: Clock) -> bool:
        return self._keep_every is not None and self._keep_every.is_due(self._last_save, clock)

    def _schedules(self) -> list[Every]:
        return [every for every in (self.interval, self._keep_every) if isinstance(every, Every)]
