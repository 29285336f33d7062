"""What the loops of one run share: the clock, the limits, and the actions' life cycle."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxloop._engine.feed import Feed
from jaxloop.actions._base import ActionList
from jaxloop.errors import StopTraining
from jaxloop.schedule import Clock, Every
from jaxloop.types import Run, State


class Session:
    """One run.

    Attributes:
        state: The latest state that is known to be good.
        clock: The training steps that have been dispatched.
        limits: The readings of the clock that end the run, by unit.
        loop_ends: Schedules at which a train loop ends before its number of steps.
        feed: The training batches, where they outlive one loop.
        stop: An action's request to stop.
        stop_reason: Why the run ended, once it has.
        spent: Seconds by purpose.
    """

    def __init__(
        self,
        lists: Sequence[ActionList],
        state: State,
        clock: Clock,
        limits: Mapping[str, float],
        expected_steps: int | None = None,
    ) -> None:
        self.state = state
        self.limits = limits
        self.loop_ends: list[Every] = []
        self.feed: Feed | None = None
        self.stop: StopTraining | None = None
        self.stop_reason: str | None = None
        self.spent = dict.fromkeys(("input", "compile", "action", "save"), 0.0)
        self.actions = list({id(action): action for listed in lists for action in listed.actions}.values())
        self._followers = [action.on_progress for action in self.actions if hasattr(action, "on_progress")]
        self._expected_steps = expected_steps
        self.set_clock(clock)

    def set_clock(self, clock: Clock) -> None:
        self.clock = clock
        self._origin = time.monotonic() - clock.seconds

    def tick(self, steps: int = 0, examples: int = 0, epochs: int | None = None) -> Clock:
        """Adds steps and examples to the clock, and reads the time."""
        old = self.clock
        epochs = old.epochs if epochs is None else epochs
        self.clock = Clock(old.steps + steps, old.examples + examples, epochs, time.monotonic() - self._origin)
        return self.clock

    def left(self, unit: str) -> float:
        return self.limits.get(unit, math.inf) - getattr(self.clock, unit)

    def limit_met(self) -> str | None:
        """Returns the unit of a limit that has been reached."""
        return next((unit for unit in self.limits if self.left(unit) <= 0), None)

    def fire(self, actions: ActionList, state: State, outputs: Any, count: int) -> bool:
        """Calls the due actions. Returns whether one of them asked to stop."""
        if not actions.actions:
            return False
        with self.timing("action"):
            stop = actions.fire(state, outputs, count, self.clock)
        self.stop = self.stop or stop
        return stop is not None

    def report_progress(self) -> None:
        for follower in self._followers:
            try:
                follower(self.clock)
            except StopTraining as stop:
                self.stop = self.stop or stop

    @contextlib.contextmanager
    def timing(self, purpose: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.spent[purpose] += time.perf_counter() - started

    def flush(self) -> None:
        with contextlib.ExitStack() as stack:
            for action in self.actions:
                if hasattr(action, "flush"):
                    stack.callback(action.flush)

    def run(self, body: Callable[[], Any]) -> Any:
        """Calls `body` between the actions' `on_run_begin` and, on every way out, their `on_run_end`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.flush)
            endings: list[Any] = []
            stack.callback(self._end, endings)
            try:
                for action in self.actions:
                    if hasattr(action, "on_run_begin"):
                        action.on_run_begin(self._described())
                    endings.append(getattr(action, "on_run_end", None))
                return body()
            except StopIteration as error:
                raise RuntimeError(
                    "A hook, an action or a step raised StopIteration, which is not the end of the data. "
                    "To end a run, raise `StopTraining` from an action."
                ) from error

    def _end(self, endings: list[Any]) -> None:
        self.tick()
        with contextlib.ExitStack() as stack:
            for ending in filter(None, reversed(endings)):
                stack.callback(ending, dataclasses.replace(self._described(), stop_reason=self.stop_reason))

    def _described(self) -> Run:
        return Run(state=self.state, clock=self.clock, limits=self.limits, expected_steps=self._expected_steps)
