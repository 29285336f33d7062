"""Shows how far a run has come."""

import dataclasses
import datetime
import numbers
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from jaxloop import distributed
from jaxloop._util import _copies, _settings, _text
from jaxloop.actions._base import Action
from jaxloop.actions._speed import SpeedEstimator
from jaxloop.errors import Rollback
from jaxloop.outputs import Outputs, by_member
from jaxloop.schedule import Clock
from jaxloop.types import Run, State, Usage

if TYPE_CHECKING:
    from jaxloop.actions._bar import Bar
    from jaxloop.actions._notebook_bar import NotebookBar

_SECONDS_PER_FRAME = 0.25
_SECONDS_PER_LINE = 10.0


class ProgressAction(Action):
    """Shows progress, speed, finish time, and the latest metrics of each loop that it is attached to.

    On a terminal and in a notebook it draws a bar, which also moves within a loop. Elsewhere it prints a plain line
    after the first round, every ten seconds, and at the end. When the run ends, it prints where the time went and,
    after a restart or a rollback, the goodput.

    Args:
        file: Where to print; by default, standard error, or a notebook's output.

    Example:
        >>> import sys
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda state, x: ({"step": state["step"] + 1}, {"loss": x.mean()}))
        >>> loop = jl.TrainLoop(step, end_actions=[jl.ProgressAction(sys.stdout)])
        >>> state, outputs = loop({"step": 0}, [np.ones(4)] * 3)  # doctest: +ELLIPSIS
        step ... completed after ... train/loss 1
        3 steps and 12 examples in ...
    """

    keeps_state = False

    def __init__(self, file: TextIO | None = None) -> None:
        super().__init__()
        self._file = file
        self._bar: Bar | NotebookBar | None = None
        self._outputs_by_loop: dict[str, Outputs] = {}
        self._speed = SpeedEstimator(Clock(), limits={})
        self._next_display_time = 0.0
        self._read_usage: Callable[[], Usage] | None = None

    __getstate__ = _copies.resetting(_bar=None, _read_usage=None)
    __deepcopy__ = _copies.sharing_handles

    def on_run_begin(self, run: Run) -> None:
        """Starts the bar, if there is a terminal or a notebook."""
        limits = dict(run.limits)
        if run.expected_steps is not None:
            limits["steps"] = run.expected_steps
        self._speed = SpeedEstimator(run.clock, limits)
        self._read_usage = run.usage
        self._outputs_by_loop = {}
        self._next_display_time = time.monotonic() + _SECONDS_PER_LINE
        if self._file is None and _settings.is_in_notebook():
            from jaxloop.actions._notebook_bar import NotebookBar

            self._bar = NotebookBar()
        elif self._stream.isatty() and distributed.is_main():
            from jaxloop.actions._bar import Bar

            self._bar = Bar.open(self._stream)
        if self._bar:
            self._display()

    def on_progress(self, clock: Clock) -> None:
        """Moves the bar, or prints a line if one is due."""
        self._speed.update(clock)
        if self._is_display_due():
            self._display()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        if outputs is None:
            return
        is_first_result = outputs.name not in self._outputs_by_loop
        self._outputs_by_loop[outputs.name] = outputs
        self._speed.update(dataclasses.replace(self._speed.clock, steps=outputs.step))
        if is_first_result or self._is_display_due():
            self._display()

    def on_run_end(self, run: Run) -> None:
        """Shows the final figures, and where the time went."""
        self._speed.update(run.clock)
        is_rollback = isinstance(run.error, Rollback)
        try:
            self._display(stop_reason="rolled_back" if is_rollback else run.stop_reason or "interrupted")
        finally:
            if self._bar:
                self._bar.close()
            self._bar = None
            self._read_usage = None
            self._outputs_by_loop = {}
        if distributed.is_main() and not is_rollback:
            usage = run.usage()
            if usage.steps:
                print(usage, file=self._stream, flush=True)
                if len((history := run.history()).attempts) > 1:
                    print(history, file=self._stream, flush=True)

    @property
    def _stream(self) -> TextIO:
        # Looked up at each use, since a notebook or a test may replace `sys.stderr`.
        return self._file or (sys.stdout if _settings.is_in_notebook() else sys.stderr)

    def _is_display_due(self) -> bool:
        return time.monotonic() >= self._next_display_time

    def _mfu_of_a_step_a_second(self) -> float | None:
        usage = self._read_usage() if self._read_usage else None
        if usage is None or not (usage.peak_flops and usage.steps):
            return None
        return (usage.flops - usage.recomputed_flops) / usage.steps / usage.peak_flops

    def _display(self, stop_reason: str | None = None) -> None:
        status = _format_status(self._speed, stop_reason, self._mfu_of_a_step_a_second())
        metrics = [_format_metrics(outputs) for outputs in self._outputs_by_loop.values()]
        if self._bar:
            fraction = 1.0 if stop_reason == "completed" else self._speed.fraction_done()
            self._bar.draw(fraction, status, metrics)
            self._next_display_time = time.monotonic() + _SECONDS_PER_FRAME
            return
        if distributed.is_main():
            print("  ".join([status, *metrics]), file=self._stream, flush=True)
        self._next_display_time = time.monotonic() + _SECONDS_PER_LINE


def _format_metrics(outputs: Outputs) -> str:
    summary = outputs.summary(f"{outputs.name}/")
    medians = by_member(summary, outputs.num_members)
    scalars = {name: medians[name] for name in summary if isinstance(medians[name], numbers.Number)}
    return _text.pairs(scalars)


def _format_status(speed: SpeedEstimator, stop_reason: str | None, mfu_per_step: float | None) -> str:
    position = f"step {speed.clock.steps:,}"
    if "steps" in speed.limits:
        position += f"/{speed.limits['steps']:,}"
    if stop_reason:
        outlook = f"{stop_reason.replace('_', ' ')} after {_text.duration(speed.clock.seconds)}"
    else:
        outlook = _format_finish_time(speed.seconds_left())
    rate_of = speed.overall_rate if stop_reason else speed.recent_rate
    parts = [position, _format_rate(rate_of("steps"))]
    if rate_of("tokens"):
        parts.append(f"{rate_of('tokens'):,.0f} tokens/s")
    if mfu_per_step and rate_of("steps"):
        parts.append(f"MFU {mfu_per_step * rate_of('steps'):.1%}")
    return "  ".join(part for part in (*parts, outlook) if part)


def _format_rate(steps_per_second: float) -> str:
    if not steps_per_second:
        return ""
    if steps_per_second >= 100:
        return f"{steps_per_second:,.0f} steps/s"
    return f"{steps_per_second:.3g} steps/s"


def _format_finish_time(seconds_left: float | None) -> str:
    if seconds_left is None:
        return ""
    finish = datetime.datetime.now() + datetime.timedelta(seconds=seconds_left)
    time_format = "%H:%M:%S" if seconds_left < 12 * 3600 else "%b %d %H:%M"
    return f"ends {finish:{time_format}}  ({_text.duration(seconds_left)} left)"
