"""Calls a run's actions, their optional members, and the functions that they give to `call_at`."""

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from jaxloop._adapt import _overrides
from jaxloop._adapt._hooks import Hooks, ignore, ignores_state
from jaxloop._engine import Ownership, StateHandle
from jaxloop.actions import ActionList
from jaxloop.checkpoint import Store
from jaxloop.errors import Preempted, Rollback, StopTraining
from jaxloop.loop._clock import ClockKeeper
from jaxloop.loop._limits import Deadline
from jaxloop.loop._timer import Timer
from jaxloop.outputs import Outputs
from jaxloop.types import ActionLike, Run, State, Usage


class ActionRunner:
    """The actions of all loops of one run, each once. It times them, and passes on their requests to stop.

    Attributes:
        ownership: The arrays of the state that no action, and nobody else, may hold.
        version: Grows whenever an action's saved state may have changed.
        save_dir: Where the run keeps checkpoints, by a `Checkpointer` or else by an action.
    """

    def __init__(self, actions: Sequence[ActionLike], keeper: ClockKeeper, timer: Timer) -> None:
        self.ownership = Ownership()
        self.version = 0
        self.save_dir: epath.Path | None = None
        self._keeper = keeper
        self._timer = timer
        self._actions = list({id(action): action for action in actions}.values())
        self._hooks = list(map(Hooks.of, self._actions))
        self._blind = {id(action) for action in self._actions if ignores_state(action)}
        self._listeners = [hooks for hooks in self._hooks if hooks.on_progress is not ignore]
        self._saves_on_progress = any(hooks.get_state is not ignore for hooks in self._listeners)
        self._alarms: list[tuple[int, Callable[[], None]]] = []

    def describe(self, state: State, **fields: Any) -> Run:
        """Returns what actions are told of the run, with further fields of `Run`."""
        keeper = self._keeper
        timer = self._timer
        return Run(
            **{"limits": {}, **fields},
            state=state,
            clock=keeper.clock,
            usage=self.usage,
            call_at=self.call_at,
            declare_saves=self._declare_saves,
            activity=lambda: timer.purpose,
        )

    def usage(self) -> Usage:
        return self._timer.usage(self._keeper.first, self._keeper.clock)

    @contextlib.contextmanager
    def running(self, describe: Callable[[], Run], flush: Callable[[], None] | None = None) -> Iterator[None]:
        """Calls `on_run_begin`. On every way out, calls `on_run_end` of the actions that began, and then `flush`."""
        started: list[Hooks] = []
        with contextlib.ExitStack() as stack:
            stack.callback(flush or self.flush)
            try:
                # The other processes hear of an error first, so that they do not wait for a slow writer.
                with self._keeper.coordinator.guard():
                    self._begin(describe, started)
                    yield
            except StopIteration as error:
                self._end(describe, started, error)
                # With `from`, `contextlib` would take this for its own error, and raise the first one again.
                raise RuntimeError(  # noqa: B904
                    "A hook, an action or a step raised StopIteration, which is not the end of the data. "
                    "To end a run, raise `StopTraining` from an action."
                )
            except BaseException as error:
                self._end(describe, started, error)
                raise
            self._end(describe, started, None)

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Goes around any call of actions. It books their time, and has the next snapshot read their states again."""
        self.version += 1
        return self._timer.timing("action")

    def run_due(self, actions: ActionList, state: State, outputs: Outputs | None, count: int) -> bool:
        """Calls the actions of a list that are due. Returns whether one of them asked to stop."""
        if not actions.actions:
            return False
        clock = self._keeper.clock
        if outputs is not None and Store.is_starting():
            with self._timer.timing("save"):
                Store.wait_until_started()  # An end action may start an Orbax save of its own.
        if self.ownership.owns_any:
            for action in actions.due(count, clock):
                if id(action) not in self._blind:
                    self.ownership.show_to(action, "__call__", "on_run_begin")
        with self.calling():
            stop = actions.run_due(state, outputs, count, clock)
        if stop is not None:
            self._keeper.stop(stop)
        return stop is not None

    def may_keep_state(self, actions: ActionList) -> bool:
        """Whether any action of the list may hold on to the state that it is given."""
        seeing = [action for action in actions.actions if id(action) not in self._blind]
        return any(_overrides.declared(action, "keeps_state", ("__call__",)) is not False for action in seeing)

    def may_change_state(self, actions: ActionList) -> bool:
        return not self._blind.issuperset(map(id, actions.actions))

    def report_progress(self) -> None:
        """Calls `on_progress`. That follows each call of the engine, and does not wait for the device."""
        if not self._listeners:
            return
        self.version += self._saves_on_progress
        started = self._timer.now()
        for hooks in self._listeners:
            self._heeding_stop(hooks.on_progress, self._keeper.clock)
        self._timer.rebook(self._timer.now() - started, "action")

    def flush(self, unfinished: Sequence[ActionLike] = (), outputs: Callable[[], Outputs] = Outputs) -> None:
        """Flushes every action, even after one has failed.

        Args:
            unfinished: The actions of a train loop that is under way, which are first shown its `outputs` so far.
        """
        with self._timer.timing("action"), contextlib.ExitStack() as stack:
            for hooks in self._hooks:
                stack.callback(hooks.flush)
            for action in reversed(unfinished):
                stack.callback(Hooks.of(action).on_unfinished_loop, outputs)

    # Alarms.

    def call_at(self, step: int, fn: Callable[[], None]) -> None:
        bisect.insort(self._alarms, (step, fn), key=lambda alarm: alarm[0])

    def next_alarm(self) -> Deadline:
        return {"steps": self._alarms[0][0]} if self._alarms else {}

    def is_alarm_due(self) -> bool:
        return bool(self._alarms) and self._alarms[0][0] <= self._keeper.clock.steps

    def ring_alarms(self) -> None:
        """Calls the functions whose step has come. The device must have done it."""
        while self.is_alarm_due():
            _, fn = self._alarms.pop(0)
            with self.calling():
                self._heeding_stop(fn)

    def _heeding_stop(self, fn: Callable[..., object], *arguments: object) -> None:
        try:
            fn(*arguments)
        except StopTraining as request:
            self._keeper.stop(request)

    def _begin(self, describe: Callable[[], Run], started: list[Hooks]) -> None:
        for action, hooks in zip(self._actions, self._hooks, strict=True):
            if hooks.on_run_begin is not ignore:
                self.ownership.show_to(action, "on_run_begin", "__call__")
                with self.calling():
                    hooks.on_run_begin(describe())
            started.append(hooks)
        self.save_dir = describe().checkpoint_dir or self.save_dir

    def _end(self, describe: Callable[[], Run], started: list[Hooks], error: BaseException | None) -> None:
        self._keeper.advance()
        endings = [hooks.on_run_end for hooks in started if hooks.on_run_end is not ignore]
        if endings:
            run = dataclasses.replace(describe(), error=error)
            with self.calling(), contextlib.ExitStack() as stack:
                for on_run_end in reversed(endings):
                    stack.callback(on_run_end, run)

    def _declare_saves(self, directory: epath.Path, writes_itself: bool) -> None:
        self.save_dir = self.save_dir or directory


def offer_state(error: BaseException, last_good: StateHandle, default: State) -> State:
    """Returns the last good state of a run that has failed, and gives it to the exception of a signal.

    If a failed step has overwritten that state, it is computed again where possible. Otherwise this returns `default`.
    """
    if isinstance(error, KeyboardInterrupt):
        vars(error).setdefault("state", None)
    try:
        is_valid = not last_good.is_overwritten() if isinstance(error, Rollback) else last_good.recover()
    except Exception as failure:
        error.add_note(f"The last good state could not be computed again: {failure!r:.300}")
        return default
    if not is_valid:
        return default
    state = last_good.peek()
    if isinstance(error, Preempted | KeyboardInterrupt):
        # A subclass of `KeyboardInterrupt` with a method for this would not end the process as Ctrl-C does.
        vars(error).update(state=state)
    return state
