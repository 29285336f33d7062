"""Books every moment of a run to one purpose, and counts the work that was done."""

import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxloop.types._usage import PURPOSES, Usage

_SECONDS_WORTH_WATCHING = 0.002
_watcher = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-meter")


class Meter:
    """Time that is booked to nothing else is the steps'.

    Attributes:
        spent: Seconds by purpose, up to the last change of purpose.
        work: The number of steps for each `_cost.Work`.
        peak_flops: That of all the devices, if known.
        early: A result of the last call that was started early, for a train loop to come.
        early_seconds: How long such calls have run behind other work.
    """

    def __init__(self) -> None:
        self.spent = dict.fromkeys(PURPOSES, 0.0)
        self.work = collections.Counter[Any]()
        self.peak_flops: float | None = None
        self._purpose, self._since = "steps", time.perf_counter()
        self._brief: set[str] = set()
        self.early: Any = None
        self.early_seconds = 0.0
        self._steps_ahead, self._pace = 0, 0.0

    @contextlib.contextmanager
    def timing(self, purpose: str, pending: Any = None) -> Iterator[None]:
        """Books the block to `purpose`, except while the device is at work on `pending`, or on an early call."""
        is_early = pending is None and self._purpose == "steps" != purpose
        pending = self.early if is_early else pending
        is_busy = pending is not None and not pending.is_ready()
        finish = _watcher.submit(_finish_time, pending) if is_busy and purpose not in self._brief else None
        outer, started, booked = self._switch(purpose), self._since, self.spent[purpose]
        try:
            with jax.profiler.TraceAnnotation(f"jaxloop/{purpose}"):
                yield
        finally:
            self._switch(outer)
        seconds = self.spent[purpose] - booked
        if seconds > _SECONDS_WORTH_WATCHING / 100:  # In less, there was nothing to do this time.
            (self._brief.discard if seconds > _SECONDS_WORTH_WATCHING else self._brief.add)(purpose)
        if is_busy and (finish or not pending.is_ready()):
            hidden = min(seconds, max(finish.result() - started, 0)) if finish and finish.done() else seconds
            self.move(-hidden, purpose)
            self.early_seconds += hidden * is_early

    def move(self, seconds: float, purpose: str) -> None:
        """Books time that has just passed to another purpose than the current one."""
        self.spent[self._purpose] -= seconds
        self.spent[purpose] += seconds

    def take_early(self) -> float:
        """Returns the time of early calls that the train loop which now begins counts as its own."""
        seconds, self.early_seconds, self._steps_ahead = self.early_seconds, 0.0, 0
        return seconds

    def note_ahead(self, steps: int, pace: float) -> None:
        """Notes that `steps` of later train loops are done as this one ends, in at most `pace` seconds each."""
        self._steps_ahead, self._pace = steps, pace

    def pass_on(self, seconds: float, steps: int) -> float:
        """Returns how many of a train loop's `seconds` went to the loops after it, and not to its own `steps`."""
        passed = self._steps_ahead * min(self._pace, seconds / (self._steps_ahead + max(steps, 1)))
        self.early_seconds += passed
        return passed

    def read(self) -> dict[str, float]:
        self._switch(self._purpose)
        return {purpose: max(seconds, 0.0) for purpose, seconds in self.spent.items()}

    def usage(self, steps: int, examples: int) -> Usage:
        flops = sum(work.flops * count for work, count in self.work.items())
        return Usage(self.read(), steps, examples, flops, self.peak_flops)

    def _switch(self, purpose: str) -> str:
        now, outer = time.perf_counter(), self._purpose
        self.spent[outer] += now - self._since
        self._purpose, self._since = purpose, now
        return outer


def _finish_time(array: Any) -> float:
    with contextlib.suppress(Exception):  # The loop will meet that failure itself.
        array.block_until_ready()
    return time.perf_counter()
