"""The monitors of a run, as one."""

import contextlib
import functools
from collections.abc import Callable, Mapping

from jaxloop._engine import Ownership
from jaxloop.loop import Phase, earliest
from jaxloop.run._monitor import Monitor, MonitorHooks, RunView
from jaxloop.schedule import Clock
from jaxloop.types import Request, Snapshot

_UNITS = Clock().to_dict().keys()


class MonitorGroup:
    """Asks each monitor, and combines the answers.

    Attributes:
        hooks: Those of each monitor.
        phase: Where they were last polled.
    """

    def __init__(self) -> None:
        self.hooks: list[MonitorHooks] = []
        self.phase: Phase = "other"
        self._monitors: list[Monitor] = []

    def __bool__(self) -> bool:
        return bool(self._monitors)

    def add(self, monitor: Monitor, view: RunView, stack: contextlib.ExitStack) -> None:
        """Adds a monitor, and enters its `attach` on `stack`."""
        hooks = None
        if attach := getattr(monitor, "attach", None):
            hooks = stack.enter_context(attach(view))
        self._monitors.append(monitor)
        self.hooks.append(hooks if isinstance(hooks, MonitorHooks) else MonitorHooks())

    def use_snapshots(self) -> bool:
        return any(hooks.uses_snapshots() for hooks in self.hooks)

    def rank_by(self, loop_name: str) -> bool:
        return any((hooks.ranks_by or "").startswith(f"{loop_name}/") for hooks in self.hooks)

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        deadlines = [monitor.deadline(clock) for monitor in self._monitors]
        for monitor, deadline in zip(self._monitors, deadlines, strict=True):
            for unit in deadline.keys() - _UNITS:
                raise ValueError(
                    f"{type(monitor).__name__}.deadline returned the unit {unit!r}; a clock has {', '.join(_UNITS)}."
                )
        return earliest(*deadlines)

    def poll(self, clock: Clock, phase: Phase) -> Request:
        """Returns all the requests in this process."""
        self.phase = phase
        requests = Request.NONE
        for monitor in self._monitors:
            request = monitor.poll(clock)
            if not isinstance(request, Request):
                raise TypeError(f"{type(monitor).__name__}.poll must return a `run.Request`; it returned {request!r}.")
            requests |= request
        return requests

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot], ownership: Ownership) -> None:
        """Lets each monitor act. One that takes the snapshot may keep its state."""

        def snapshot_for(monitor: Monitor) -> Snapshot:
            taken = snapshot()
            ownership.show_to(monitor, "handle")
            return taken

        for monitor in self._monitors:
            monitor.handle(agreed, functools.partial(snapshot_for, monitor))


def checked_monitor(monitor: Monitor) -> Monitor:
    if isinstance(monitor, type) or not isinstance(monitor, Monitor):
        raise TypeError(
            f"A monitor is an object with `deadline`, `poll` and `handle`, such as `SignalHandler()`; got {monitor!r}. "
            "Actions belong on a loop or a step."
        )
    return monitor
