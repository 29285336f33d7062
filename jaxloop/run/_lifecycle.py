"""Calls the optional members of actions, and the functions that they give to `call_at`."""

import bisect
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from etils import epath

from jaxloop.errors import StopTraining
from jaxloop.run._group import hooks_of
from jaxloop.run._loops import LoopProgress
from jaxloop.run._monitor import Monitor, Request
from jaxloop.run._snapshot import Snapshot
from jaxloop.schedule import Clock
from jaxloop.types import ActionLike, Run

if TYPE_CHECKING:
    from jaxloop.run._context import RunContext


class ActionLifecycle:
    """The actions of all loops of a running `RunContext`, each once. It is that run's `actions`.

    Args:
        run: The run.
        describe: Returns a `Run` with the given fields, and with those that the run itself knows.

    Attributes:
        alarms: The monitor that serves `Run.call_at`. A train loop polls it before each call.
        progress_reports: The monitor that calls `on_progress`. Every loop polls it after each call.
    """

    def __init__(self, run: "RunContext", describe: Callable[..., Run]) -> None:
        self._run = run
        self._describe = describe
        self._actions = list({id(action): action for loop in run.loops for action in loop.actions}.values())
        self._alarms = _Alarms(run)
        self._progress_reports = _ProgressReports(run, self._actions)
        self._declared_dir: epath.Path | None = None
        self._times_called = 0
        self._saves_on_progress = any(
            hasattr(action, "on_progress") and hasattr(action, "get_state") for action in self._actions
        )
        self.alarms: Monitor = self._alarms
        self.progress_reports: Monitor = self._progress_reports

    @property
    def version(self) -> int:
        """A number that grows whenever an action's saved state may have changed."""
        if self._saves_on_progress:
            return self._times_called + self._progress_reports.count
        return self._times_called

    @property
    def save_dir(self) -> epath.Path | None:
        """Where the run keeps checkpoints, by a `Checkpointer` or else by an action."""
        return self.describe().checkpoint_dir or self._declared_dir

    def describe(self) -> Run:
        """Returns what actions are told of the run."""
        run = self._describe(call_at=self._alarms.add, declare_saves=self._declare_saves)
        for describe in self._run.monitors.hooks("describe"):
            run = describe(run)
        return run

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Goes around any call of actions. It books their time, and has the next snapshot read their states again."""
        self._times_called += 1
        return self._run.timer.timing("action")

    def flush(self) -> None:
        """Flushes every action, even after one has failed."""
        with self._run.timer.timing("action"), contextlib.ExitStack() as stack:
            for flush in hooks_of(self._actions, "flush"):
                stack.callback(flush)
            progress = self._run.loop_progress
            if progress is not None and progress.accumulator.num_steps:
                self._show_unfinished(progress, stack)

    def _show_unfinished(self, progress: LoopProgress, stack: contextlib.ExitStack) -> None:
        loop = next(loop for loop in self._run.loops if loop.trains)
        step = progress.began.steps + progress.accumulator.num_steps
        for on_unfinished_loop in reversed(hooks_of(loop.actions, "on_unfinished_loop")):
            stack.callback(on_unfinished_loop, functools.partial(progress.accumulator.outputs, loop.name, step))

    @contextlib.contextmanager
    def begun(self) -> Iterator[None]:
        """Calls `on_run_begin`. On every way out, calls `on_run_end` of the actions that began, and flushes all."""
        started: list[ActionLike] = []
        with contextlib.ExitStack() as stack:
            stack.callback(self.flush)
            stack.callback(self._end, started)
            # The other processes hear of an error first, so that they do not wait for a slow writer.
            stack.enter_context(self._run.coordinator.guard())
            for action in self._actions:
                if hasattr(action, "on_run_begin"):
                    self._run.ownership.show_to(action, "on_run_begin", "__call__")
                    with self.calling():
                        action.on_run_begin(self.describe())
                started.append(action)
            yield

    def _end(self, started: list[ActionLike]) -> None:
        self._run.advance()
        endings = hooks_of(started, "on_run_end")
        if endings:
            run = dataclasses.replace(self.describe(), stop_reason=self._run.stop_reason)
            with self.calling(), contextlib.ExitStack() as stack:
                for on_run_end in reversed(endings):
                    stack.callback(on_run_end, run)

    def _declare_saves(self, directory: epath.Path, writes_itself: bool) -> None:
        self._declared_dir = self._declared_dir or directory


class _Alarms:
    """Calls functions once the device has done a given step."""

    def __init__(self, run: "RunContext") -> None:
        self._run = run
        self._waiting: list[tuple[int, Callable[[], None]]] = []

    def add(self, step: int, fn: Callable[[], None]) -> None:
        bisect.insort(self._waiting, (step, fn), key=lambda alarm: alarm[0])

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return {"steps": self._waiting[0][0]} if self._waiting else {}

    def poll(self, clock: Clock) -> Request:
        is_due = self._waiting and self._waiting[0][0] <= clock.steps
        return Request.CALLBACK if is_due else Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        snapshot()  # This waits for the device.
        while self.poll(self._run.clock):
            _, fn = self._waiting.pop(0)
            try:
                with self._run.actions.calling():
                    fn()
            except StopTraining as request:
                self._run.stop(request)


class _ProgressReports:
    """Calls `on_progress` after each compiled call, without waiting for the device."""

    def __init__(self, run: "RunContext", actions: list[ActionLike]) -> None:
        self.count = 0
        self._run = run
        self._listeners = hooks_of(actions, "on_progress")

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        return {}

    def poll(self, clock: Clock) -> Request:
        return Request.CALLBACK if self._listeners else Request.NONE

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot]) -> None:
        started = time.perf_counter()
        self.count += 1
        for listener in self._listeners:
            try:
                listener(self._run.clock)
            except StopTraining as request:
                self._run.stop(request)
        self._run.timer.rebook(time.perf_counter() - started, "action")
