"""Shows how far a run has come."""

import collections
import dataclasses
import datetime
import numbers
import sys
import time
from typing import TYPE_CHECKING, TextIO

from jaxloop import distributed
from jaxloop._util import _text
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock
from jaxloop.types import Run, State

if TYPE_CHECKING:
    from jaxloop.actions._bar import Bar

_SECONDS_PER_FRAME = 0.25
_SECONDS_PER_LINE = 10.0


class ProgressAction(Action):
    """Shows progress, speed, finish time, and the latest metrics of each loop that it is attached to.

    On a terminal that is a bar, which also moves within a loop. Elsewhere it is a plain line after the
    first loop, every ten seconds, and at the end. Last come a few lines on where the time went.

    Args:
        file: Where to print; by default, standard error.
    """

    def __init__(self, file: TextIO | None = None) -> None:
        super().__init__()
        self._file = file
        self._bar: Bar | None = None
        self._latest: dict[str, Outputs] = {}
        self._gauge = _Gauge(Clock(), {})
        self._next_time = 0.0

    def on_run_begin(self, run: Run) -> None:
        """Starts the bar."""
        expected = {} if run.expected_steps is None else {"steps": run.expected_steps}
        self._gauge = _Gauge(run.clock, {**run.limits, **expected})
        self._latest = {}
        self._next_time = time.monotonic() + _SECONDS_PER_LINE
        file = self._file or sys.stderr
        if file.isatty() and distributed.is_main():
            from jaxloop.actions._bar import Bar

            self._bar = Bar.open(file)
        if self._bar:
            self._show()

    def on_progress(self, clock: Clock) -> None:
        """Moves the bar."""
        self._gauge.move(clock)
        if time.monotonic() >= self._next_time:
            self._show()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        if outputs is None:
            return
        first = outputs.name not in self._latest
        self._latest[outputs.name] = outputs
        self._gauge.move(dataclasses.replace(self._gauge.clock, steps=outputs.step))
        if first or time.monotonic() >= self._next_time:
            self._show()

    def on_run_end(self, run: Run) -> None:
        """Leaves the last figures on the screen."""
        self._gauge.move(run.clock)
        try:
            self._show(ending=run.stop_reason or "interrupted")
        finally:
            if self._bar:
                self._bar.close()
            self._bar, self._latest = None, {}
        if distributed.is_main() and (usage := run.usage()).steps:
            print(usage, file=self._file or sys.stderr, flush=True)

    def _show(self, ending: str | None = None) -> None:
        status = self._gauge.status(ending)
        lines = [_metrics(outputs) for outputs in self._latest.values()]
        if self._bar:
            self._bar.draw(1.0 if ending == "completed" else self._gauge.fraction(), status, lines)
        elif distributed.is_main():
            print("  ".join([status, *lines]), file=self._file or sys.stderr, flush=True)
        self._next_time = time.monotonic() + (_SECONDS_PER_FRAME if self._bar else _SECONDS_PER_LINE)


def _metrics(outputs: Outputs) -> str:
    summary = outputs.summary(f"{outputs.name}/")
    return _text.pairs({name: value for name, value in summary.items() if isinstance(value, numbers.Number)})


class _Gauge:
    """Works out speed and time left from the recent past, which soon leaves compilation behind."""

    def __init__(self, clock: Clock, limits: dict[str, float]) -> None:
        self.clock = self._start = clock
        self._limits = limits
        self._recent: collections.deque[Clock] = collections.deque(maxlen=30)

    def move(self, clock: Clock) -> None:
        self.clock = clock
        if not self._recent or clock.seconds - self._recent[-1].seconds >= 1:
            self._recent.append(clock)

    def fraction(self) -> float | None:
        shares = [getattr(self.clock, unit) / limit if limit else 1.0 for unit, limit in self._limits.items()]
        return min(max(shares), 1.0) if shares else None

    def status(self, ending: str | None) -> str:
        total = f"/{self._limits['steps']:,}" if "steps" in self._limits else ""
        parts = [f"step {self.clock.steps:,}{total}"]
        if speed := self._rate("steps", self._start if ending or not self._recent else self._recent[0]):
            parts.append(f"{speed:,.0f} steps/s" if speed >= 100 else f"{speed:.3g} steps/s")
        if ending:
            parts.append(f"{ending.replace('_', ' ')} after {_text.duration(self.clock.seconds)}")
        elif (left := self._seconds_left()) is not None:
            end = datetime.datetime.now() + datetime.timedelta(seconds=left)
            parts.append(f"ends {end:%H:%M:%S}" if left < 12 * 3600 else f"ends {end:%b %d %H:%M}")
            parts.append(f"({_text.duration(left)} left)")
        return "  ".join(parts)

    def _rate(self, unit: str, since: Clock) -> float:
        seconds = self.clock.seconds - since.seconds
        return (getattr(self.clock, unit) - getattr(since, unit)) / seconds if seconds > 0 else 0.0

    def _seconds_left(self) -> float | None:
        estimates = []
        for unit, limit in self._limits.items():
            # Epochs tick too rarely to be timed over the recent past.
            since = self._recent[0] if self._recent and unit != "epochs" else self._start
            if rate := self._rate(unit, since):
                estimates.append(max(limit - getattr(self.clock, unit), 0) / rate)
        century = 100 * 365 * 86400
        return min(estimates) if estimates and min(estimates) < century else None
