"""Books every moment of a run to one purpose, and counts the work that was done."""

import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxloop._usage import PURPOSES, Usage

_SECONDS_WORTH_WATCHING = 0.005
_watcher = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-meter")


class Meter:
    """Time that is booked to nothing else is the steps'.

    Attributes:
        spent: Seconds by purpose, up to the last change of purpose.
        work: The number of steps for each `_cost.Work`.
        peak_flops: That of all the devices, if known.
    """

    def __init__(self) -> None:
        self.spent = dict.fromkeys(PURPOSES, 0.0)
        self.work = collections.Counter[Any]()
        self.peak_flops: float | None = None
        self._purpose, self._since = "steps", time.perf_counter()
        self._reads_are_long = True

    @contextlib.contextmanager
    def timing(self, purpose: str) -> Iterator[None]:
        outer = self._switch(purpose)
        try:
            with jax.profiler.TraceAnnotation(f"jaxloop/{purpose}"):
                yield
        finally:
            self._switch(outer)

    def move(self, seconds: float, purpose: str) -> None:
        """Books time that has just passed to another purpose than the current one."""
        self.spent[self._purpose] -= seconds
        self.spent[purpose] += seconds

    @contextlib.contextmanager
    def reading(self, pending: Any) -> Iterator[None]:
        """Times a read. It is no wait for input while the device is still at work on `pending`."""
        is_busy = pending is not None and not pending.is_ready()
        finish = _watcher.submit(_finish_time, pending) if is_busy and self._reads_are_long else None
        started, booked = time.perf_counter(), self.spent["input"]
        with self.timing("input"):
            yield
        seconds = self.spent["input"] - booked
        if seconds > _SECONDS_WORTH_WATCHING / 100:  # Less was no read, but a look at one that was ready.
            self._reads_are_long = seconds > _SECONDS_WORTH_WATCHING
        if is_busy:
            if finish and finish.done():
                self.move(-min(seconds, finish.result() - started), "input")
            elif finish or not pending.is_ready():
                self.move(-seconds, "input")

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
