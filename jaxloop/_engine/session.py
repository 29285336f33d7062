"""What the loops of one run share: the clock, the limits, and the actions' life cycle."""

import bisect
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxloop._engine.feed import Feed
from jaxloop._engine.meter import Meter
from jaxloop._engine.source import Mark
from jaxloop.actions import ActionList, CheckpointAction
from jaxloop.checkpoint._store import await_started
from jaxloop.distributed import Coordinator
from jaxloop.errors import StopTraining
from jaxloop.outputs import Accumulator
from jaxloop.schedule import Clock, Every
from jaxloop.types import Run, State, Usage


class Unfinished(NamedTuple):
    """A train loop that is under way: the clock at its start, and its outputs so far."""

    began: Clock
    record: Accumulator


class Moment(NamedTuple):
    """A point from which the run could go on."""

    state: Callable[[], State]
    clock: Clock
    mark: Mark | None
    loop: Unfinished | None = None


class Keeper(Protocol):
    """What a loop needs from whoever saves the run."""

    def note(self, moment: Moment, actions_ran: bool = True) -> None: ...
    def pauses(self, clock: Clock) -> list[tuple[str, float]]: ...
    def is_due(self, training: bool) -> bool: ...
    def act(self) -> None: ...
    def wishes(self) -> Any: ...
    def hear(self, wishes: list[Any]) -> None: ...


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
        meter: Where the time goes.
        alarms: Functions to call once the device has done a step, in order of the steps.
        keeper: Who saves the run, if anyone.
        unfinished: The loop that a restart interrupted, until it is taken up.
        last_step: Returns the outputs of the last train step, if this process ran it.
        reading: Whether the host is waiting for the dataset.
        follows_with_state: Whether an action's saved state may change with every call.
        muted: Whether actions are passed over.
        shared: Whether other processes take part. Seconds and epochs then move only in `agree`.
        facts: Further fields of the `Run` that actions are told.
    """

    def __init__(
        self,
        lists: Sequence[ActionList],
        state: State,
        clock: Clock,
        limits: Mapping[str, float],
        expected_steps: int | None = None,
        shared: bool = False,
        meter: Meter | None = None,
    ) -> None:
        self.shared = shared
        self.state = state
        self.limits = limits
        self.loop_ends: list[Every] = []
        self.feed: Feed | None = None
        self.stop: StopTraining | None = None
        self.stop_reason: str | None = None
        self.meter = meter or Meter()
        self.alarms: list[tuple[int, Callable[[], None]]] = []
        self.actions = list({id(action): action for listed in lists for action in listed.actions}.values())
        self._followers = [action.on_progress for action in self.actions if hasattr(action, "on_progress")]
        self.follows_with_state = any(hasattr(a, "on_progress") and hasattr(a, "get_state") for a in self.actions)
        self.keeper: Keeper | None = None
        self.unfinished: Unfinished | None = None
        self.last_step: Callable[[], Any] | None = None
        self.reading = self.muted = False
        self.facts: dict[str, Any] = {"expected_steps": expected_steps}
        self.set_clock(clock)

    def set_clock(self, clock: Clock) -> None:
        self.clock, self._first, self._own_epochs = clock, clock, clock.epochs
        self._origin = time.monotonic() - clock.seconds

    def tick(self, steps: int = 0, examples: int = 0, epochs: int | None = None) -> Clock:
        """Adds steps and examples to the clock, and reads the time."""
        old = self.clock
        epochs = old.epochs if epochs is None else epochs
        seconds = time.monotonic() - self._origin
        if self.shared:
            self._own_epochs, epochs, seconds = max(self._own_epochs, epochs), old.epochs, old.seconds
        self.clock = Clock(old.steps + steps, old.examples + examples, epochs, seconds)
        return self.clock

    def agree(self, flag: bool = False) -> bool:
        """Takes over process 0's time, and any process's stop, epochs and signals. Returns whether any has `flag`."""
        if not self.shared:
            return flag
        stop, wishes = None if self.stop is None else str(self.stop), self.keeper and self.keeper.wishes()
        mine = [flag, time.monotonic() - self._origin, self._own_epochs, stop, wishes]
        flags, seconds, epochs, stops, wishes = zip(*Coordinator().gather("the clock", mine), strict=True)
        self.clock = dataclasses.replace(self.clock, seconds=seconds[0], epochs=max(epochs))
        if self.stop is None and (reasons := [stop for stop in stops if stop is not None]):
            self.stop = StopTraining(reasons[0])
        if self.keeper:
            self.keeper.hear(list(wishes))
        return any(flags)

    def decide(self, ask: Callable[[], Any]) -> bool:
        """Asks a question of the user's code, in process 0 for all."""
        return Coordinator().broadcast("a decision", lambda: bool(ask())) if self.shared else bool(ask())

    def left(self, unit: str) -> float:
        return self.limits.get(unit, math.inf) - getattr(self.clock, unit)

    def to_loop_end(self, steps: int) -> float:
        """Returns how many steps there are from `steps` after now to the next end of a loop."""
        then = Clock(steps=self.clock.steps + steps)
        return min((every.next_after(then) for every in self.loop_ends if every.steps), default=math.inf) - then.steps

    def limit_met(self) -> str | None:
        """Returns the unit of a limit that has been reached."""
        return next((unit for unit in self.limits if self.left(unit) <= 0), None)

    def fire(self, actions: ActionList, state: State, outputs: Any, count: int) -> bool:
        """Calls the due actions. Returns whether one of them asked to stop."""
        if self.muted or not actions.actions:
            return False
        if outputs is not None:
            with self.meter.timing("save"):
                await_started()
        with self.meter.timing("action"):
            stop = actions.run_due(state, outputs, count, self.clock)
        self.stop = self.stop or stop
        return stop is not None

    def read(self, reader: Callable[[], Any], pending: Any = None) -> Any:
        """Calls something that waits for the dataset, while the device may be at work on the array `pending`."""
        self.reading = True
        try:
            with self.meter.timing("input", pending):
                return reader()
        finally:
            self.reading = False

    def report_progress(self) -> None:
        for follower in self._followers:
            started = time.perf_counter()
            self._heeding(follower, self.clock)
            self.meter.move(time.perf_counter() - started, "action")

    def directory(self) -> Any:
        """Returns where this run keeps checkpoints, if anywhere."""
        own = (action.directory for action in self.actions if isinstance(action, CheckpointAction))
        return self.facts.get("checkpoint_dir") or next(own, None)

    def usage(self) -> Usage:
        return self.meter.usage(self.clock.steps - self._first.steps, self.clock.examples - self._first.examples)

    def ring(self, settle: Callable[[], Any]) -> None:
        """Calls the alarms that are due, once `settle` has waited for the device."""
        while self.alarms and self.alarms[0][0] <= self.clock.steps:
            settle()
            with self.meter.timing("action"):
                self._heeding(self.alarms.pop(0)[1])

    def _heeding(self, fn: Callable[..., None], *arguments: Any) -> None:
        try:
            fn(*arguments)
        except StopTraining as stop:
            self.stop = self.stop or stop

    def _call_at(self, step: int, fn: Callable[[], None]) -> None:
        bisect.insort(self.alarms, (step, fn), key=lambda alarm: alarm[0])

    def flush(self) -> None:
        with self.meter.timing("action"), contextlib.ExitStack() as stack:
            for action in self.actions:
                if hasattr(action, "flush"):
                    stack.callback(action.flush)

    def run(self, body: Callable[[], Any]) -> Any:
        """Calls `body` between the actions' `on_run_begin` and, on every way out, their `on_run_end`."""
        with Coordinator(self.shared).guard(), contextlib.ExitStack() as stack:
            stack.callback(self.flush)
            endings: list[Any] = []
            stack.callback(self._end, endings)
            stack.enter_context(Coordinator(self.shared).guard())  # The others should not wait for a slow writer.
            try:
                for action in self.actions:
                    if hasattr(action, "on_run_begin"):
                        with self.meter.timing("action"):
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
        with self.meter.timing("action"), contextlib.ExitStack() as stack:
            for ending in filter(None, reversed(endings)):
                stack.callback(ending, dataclasses.replace(self._described(), stop_reason=self.stop_reason))

    def _described(self) -> Run:
        return Run(
            state=self.state,
            clock=self.clock,
            limits=self.limits,
            usage=self.usage,
            call_at=self._call_at,
            **self.facts,
        )
