"""Lets a notebook's cell go on after an interrupt, in a run without checkpoints."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from absl import logging

from jaxloop._state import _states
from jaxloop.run import MonitorHooks, Request, RunView, Snapshot
from jaxloop.schedule import Clock
from jaxloop.types import State


class InterruptKeeper:
    """A monitor that keeps the last snapshot of a run that was interrupted, for a call with the same first state."""

    keeps_state = False

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._is_same_start: Callable[[State], bool] = lambda state: False

    def take(self, first_state: State) -> Snapshot | None:
        """Returns the snapshot from which a call with this state goes on, if any."""
        snapshot = self._snapshot if self._is_same_start(first_state) else None
        self._snapshot = None
        self._is_same_start = _states.recognizer(first_state)
        if snapshot is not None:
            logging.warning("Going on from step %d, where the last call was interrupted.", snapshot.clock.steps)
        return snapshot

    @contextlib.contextmanager
    def attach(self, run: RunView) -> Iterator[MonitorHooks]:
        def keep_snapshot(error: BaseException | None) -> None:
            if isinstance(error, KeyboardInterrupt) and vars(error).get("state") is not None:
                self._snapshot = run.snapshot()
                logging.warning("Interrupted at step %d. Make the same call to go on.", self._snapshot.clock.steps)

        yield MonitorHooks(finish=keep_snapshot)

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return {}

    def poll(self, clock: Clock) -> Request:
        return Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        pass
