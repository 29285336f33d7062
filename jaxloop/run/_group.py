"""The monitors of a run, as one."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from jaxloop.errors import Preempted
from jaxloop.run._monitor import Monitor, Request
from jaxloop.run._snapshot import Snapshot
from jaxloop.schedule import Clock

if TYPE_CHECKING:
    from jaxloop.run._context import RunContext

Phase = Literal["train", "commit", "other"]


class MonitorGroup:
    """The monitors of a running `RunContext`, as loops call them. It is that run's `monitors`.

    Args:
        run: The run.
        stack: Leaves the monitors' `attach` blocks when the run ends.
    """

    def __init__(self, run: "RunContext", stack: contextlib.ExitStack) -> None:
        self._run = run
        self._stack = stack
        self._monitors: list[Monitor] = []
        self._phase: Phase = "other"

    @property
    def phase(self) -> Phase:
        """Where they are being polled: between the calls of a "train" loop, in a "commit", or in an "other" place."""
        return self._phase

    @property
    def use_snapshots(self) -> bool:
        """Whether any of them does."""
        return any(getattr(monitor, "uses_snapshots", True) for monitor in self._monitors)

    def add(self, monitor: Monitor) -> None:
        """Adds a monitor, and enters its `attach`."""
        self._monitors.append(monitor)
        if hasattr(monitor, "attach"):
            self._stack.enter_context(monitor.attach(self._run))

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """Returns an optional method of each monitor that has it."""
        return hooks_of(self._monitors, name)

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        """Returns the earliest deadline in each unit."""
        earliest: dict[str, float] = {}
        for monitor in self._monitors:
            for unit, reading in monitor.deadline(clock).items():
                if unit not in clock.to_dict():
                    raise ValueError(
                        f"{type(monitor).__name__}.deadline returned the unit {unit!r}; a clock has "
                        f"{', '.join(clock.to_dict())}."
                    )
                earliest[unit] = min(reading, earliest.get(unit, reading))
        return earliest

    def poll(self, clock: Clock, phase: Phase = "other") -> Request:
        """Returns all the requests in this process."""
        self._phase = phase
        requests = Request.NONE
        for monitor in self._monitors:
            request = monitor.poll(clock)
            if not isinstance(request, Request):
                raise TypeError(f"{type(monitor).__name__}.poll must return a `run.Request`; it returned {request!r}.")
            requests |= request
        return requests

    def handle(self, agreed: Request, drain: Callable[[], object]) -> None:
        """Lets each monitor act, and then stops or leaves the run if that was asked for.

        Args:
            agreed: The requests of all processes.
            drain: Waits for the calls that are in flight.
        """

        def snapshot_for(monitor: Monitor) -> Snapshot:
            drain()
            self._run.ownership.show_to(monitor, "handle")
            return self._run.snapshot(keep=False)

        for monitor in self._monitors:
            monitor.handle(agreed, functools.partial(snapshot_for, monitor))
        if Request.STOP in agreed:
            self._run.stop("a monitor asked")
        if agreed & (Request.TERMINATE | Request.INTERRUPT):
            drain()
            raise Preempted() if Request.TERMINATE in agreed else KeyboardInterrupt()

    def check(self, phase: Phase = "other") -> None:
        """Polls the monitors of all processes, and lets them act. No call may be in flight."""
        if not self._monitors:
            return
        own = self.poll(self._run.clock, phase)
        agreed = Request.NONE
        for value in self._run.coordinator.gather("the monitors", own.value):
            agreed |= Request(value)
        if agreed:
            self.handle(agreed, lambda: None)


def hooks_of(parts: Sequence[object], name: str) -> list[Callable[..., Any]]:
    return [getattr(part, name) for part in parts if hasattr(part, name)]


def checked_monitor(monitor: Monitor) -> Monitor:
    if isinstance(monitor, type) or not isinstance(monitor, Monitor):
        raise TypeError(
            f"A monitor is an object with `deadline`, `poll` and `handle`, such as `SignalHandler()`; got {monitor!r}. "
            "Actions belong on a loop or a step."
        )
    return monitor
