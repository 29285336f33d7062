"""Where the time of a run goes."""

import collections
import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxloop._jaxpr._cost import Work
from jaxloop._util._arrays import is_ready
from jaxloop.schedule import Clock
from jaxloop.types import Usage

# A block that is shorter than this is not worth a thread that watches the device.
_SECONDS_WORTH_WATCHING = 0.002
_watcher = concurrent.futures.ThreadPoolExecutor(1, "jaxloop-timer")


class Timer:
    """Books every moment of a run to one purpose of `types.Usage`. Time that is booked to nothing else is the steps'.

    Args:
        now: Returns the time in seconds.
    """

    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self.now = now or time.perf_counter
        self._spent = Usage().seconds
        self._purpose = "steps"
        self._since = self.now()
        self._brief_purposes: set[str] = set()
        self._steps_by_work = collections.Counter[Work]()
        self._peak_flops: float | None = None
        self._early_result: jax.Array | None = None
        self._early_seconds = 0.0

    @property
    def purpose(self) -> str:
        """What the time is being booked to now."""
        return self._purpose

    @contextlib.contextmanager
    def timing(self, purpose: str, pending: jax.Array | None = None) -> Iterator[None]:
        """Books a `with` block to `purpose`, except for the time in which the device is still training.

        Args:
            purpose: "steps", "input", "compile", "eval", "action" or "save".
            pending: An array that is ready once the device has nothing left to do.
        """
        covers_early_call = pending is None and self._purpose == "steps" and purpose != "steps"
        if covers_early_call:
            pending = self._early_result
        if pending is not None and is_ready(pending):
            pending = None
        finish = None
        if pending is not None and purpose not in self._brief_purposes:
            finish = _watcher.submit(self._time_when_ready, pending)

        outer_purpose = self._switch(purpose)
        started = self._since
        booked = self._spent[purpose]
        try:
            with jax.profiler.TraceAnnotation(f"jaxloop/{purpose}"):
                yield
        finally:
            self._switch(outer_purpose)
        seconds = self._spent[purpose] - booked
        self._note_length(purpose, seconds)

        if pending is not None and (finish or not is_ready(pending)):
            overlap = seconds
            if finish and finish.done():
                overlap = min(seconds, max(finish.result() - started, 0))
            self.rebook(-overlap, purpose)
            if covers_early_call:
                self._early_seconds += overlap

    def rebook(self, seconds: float, purpose: str) -> None:
        """Books time that has just passed to `purpose` instead of the current one."""
        self._spent[self._purpose] -= seconds
        self._spent[purpose] += seconds

    def add(self, seconds: float, purpose: str) -> None:
        """Books time that passed before the timer started."""
        self._spent[purpose] += seconds

    def count_work(self, work: Sequence[tuple[Work, int]], peak_flops: float | None) -> None:
        """Notes numbers of train steps of known work, and the most FLOP/s of the devices that ran them."""
        for each, steps in work:
            self._steps_by_work[each] += steps
        self._peak_flops = peak_flops or self._peak_flops

    def note_early_call(self, result: jax.Array | None) -> None:
        """Notes a result of the call that was started for the next train loop, if one was."""
        self._early_result = result

    def take_early_seconds(self) -> float:
        """Returns how long that call ran behind other work. The train loop that begins counts it as its own time."""
        seconds = self._early_seconds
        self._early_seconds = 0.0
        return seconds

    def spent(self, purpose: str) -> float:
        """Returns the seconds of the finished blocks of `purpose`. It changes nothing, so a signal handler may ask."""
        return self._spent[purpose]

    def read(self) -> dict[str, float]:
        """Returns the seconds so far, by purpose."""
        self._switch(self._purpose)
        return {purpose: max(seconds, 0.0) for purpose, seconds in self._spent.items()}

    def seconds_at_peak(self) -> float | None:
        """Returns how long the steps so far would take at the devices' peak, without recomputation; or None."""
        peak = self._usable_peak()
        if not peak:
            return None
        needed = sum((work.flops - work.recomputed_flops) * count for work, count in self._steps_by_work.items())
        return needed / peak

    def usage(self, first: Clock, last: Clock) -> Usage:
        """Returns the summary of a run that has trained from one reading of the clock to another."""
        steps = last.steps - first.steps
        examples = last.examples - first.examples
        tokens = last.tokens - first.tokens
        flops = sum(work.flops * count for work, count in self._steps_by_work.items())
        recomputed = sum(work.recomputed_flops * count for work, count in self._steps_by_work.items())
        return Usage(self.read(), steps, examples, flops, self._usable_peak(), tokens, recomputed)

    def _usable_peak(self) -> float | None:
        """A count that lacks some of the work would give an MFU that is too low."""
        return self._peak_flops if self._peak_flops and all(work.is_complete for work in self._steps_by_work) else None

    def _switch(self, purpose: str) -> str:
        now = self.now()
        previous = self._purpose
        self._spent[previous] += now - self._since
        self._purpose = purpose
        self._since = now
        return previous

    def _note_length(self, purpose: str, seconds: float) -> None:
        if seconds > _SECONDS_WORTH_WATCHING:
            self._brief_purposes.discard(purpose)
        elif seconds > _SECONDS_WORTH_WATCHING / 100:  # In less, there was nothing to do this time.
            self._brief_purposes.add(purpose)

    def _time_when_ready(self, array: jax.Array) -> float:
        with contextlib.suppress(RuntimeError, ValueError):  # The loop meets a failed call itself.
            array.block_until_ready()
        return self.now()
