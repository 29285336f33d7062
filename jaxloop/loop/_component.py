"""What a loop keeps between its calls, and what a run sees of it."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from absl import logging

from jaxloop._state import _batches
from jaxloop.actions import ActionList
from jaxloop.checkpoint import Store
from jaxloop.errors import Rollback
from jaxloop.loop._feed import Feed
from jaxloop.loop._in_place import Donate, Updater
from jaxloop.outputs import Outputs
from jaxloop.run import RunContext
from jaxloop.schedule import Clock, Every
from jaxloop.step import StepProgram
from jaxloop.types import ActionLike, State


class Component:
    """A `run.LoopComponent`: the loop's count, its actions and their schedules, and the run that it is part of.

    Attributes:
        run: The run, while the loop is attached to one.
        updater: Makes the loop's calls.
    """

    def __init__(
        self,
        name: str,
        program: StepProgram,
        begin_actions: ActionList,
        end_actions: ActionList,
        *,
        trains: bool,
        donate: Donate,
        rolls_back: bool = False,
    ) -> None:
        self.name = name
        self.may_be_renamed = False
        self.trains = trains
        self.rolls_back = rolls_back
        self.counts_tokens = program.count_tokens is not None
        self.num_members = program.num_members
        self.donates = donate is True
        self.updater = Updater(name, donate if trains else donate is True)
        self.begin_actions = begin_actions
        self.end_actions = end_actions
        self.count = 0
        self.last_outputs: Outputs | None = None
        self.run: RunContext | None = None
        self._program = program
        # Checkpoints name the lists by these keys.
        self._lists = {
            "begin": begin_actions,
            "step_begin": program.begin_actions,
            "step_end": program.end_actions,
            "end": end_actions,
        }
        self._feed: Feed | None = None
        self._last_step: Callable[[], Outputs] | None = None
        self._encoded_outputs: dict[str, Any] | None = None
        self._is_muted = False
        self._warnings: set[str] = set()

    @property
    def action_lists(self) -> list[ActionList]:
        return list(self._lists.values())

    @property
    def actions(self) -> list[ActionLike]:
        return [action for listed in self._lists.values() for action in listed.actions]

    def schedules(self, *, with_step: bool = True) -> list[Every]:
        lists = self.action_lists if with_step else [self.begin_actions, self.end_actions]
        return [every for listed in lists for every in listed.schedules()]

    def named_actions(self) -> dict[str, ActionLike]:
        """Names each action by its class, with a number from the second of that class on."""
        named = {}
        seen = collections.Counter[str]()
        for listed in reversed(self._lists.values()):
            for action in listed.actions:
                name = type(action).__name__
                seen[name] += 1
                named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = action
        return named

    def spans_processes(self, state: State) -> bool:
        partitioner = self._program.partitioner
        return (partitioner is not None and partitioner.spans_processes()) or _batches.is_global(state)

    def frozen_paths(self, state: State) -> Collection[str]:
        return self._program.frozen_paths(state)

    def allow_renaming(self, is_allowed: bool) -> None:
        self.may_be_renamed = is_allowed

    def avoid_names(self, taken: Collection[str]) -> None:
        if self.may_be_renamed and self.name in taken:
            self.name = next(name for count in itertools.count(2) if (name := f"{self.name}_{count}") not in taken)
            self.may_be_renamed = False

    def set_count(self, count: int) -> None:
        self.count = count

    def warn_once(self, message: str, *arguments: object) -> None:
        """Logs a message whose first `%r` is the loop's name."""
        if message not in self._warnings:
            self._warnings.add(message)
            logging.warning(message, self.name, *arguments)

    # Within a run.

    @contextlib.contextmanager
    def attach(self, run: RunContext) -> Iterator[None]:
        outer_run = self.run
        self.run = run
        try:
            yield
        finally:
            # A Ctrl-C that came while reading ahead belongs to this run, and must not end the next one.
            interruption = self._feed and self._feed.take_interruption()
            self.run = outer_run
            self._feed = None
            self._last_step = None
            self.updater.forget()
        if interruption:
            raise interruption

    def note_feed(self, feed: Feed) -> None:
        """Notes the feed that holds what the loop reads ahead."""
        self._feed = feed

    def note_last_step(self, outputs: Callable[[], Outputs]) -> None:
        self._last_step = outputs

    def note_outputs(self, outputs: Outputs | None) -> None:
        self.last_outputs = outputs
        self._encoded_outputs = None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Hides the outputs of an earlier run from a lone call, which has no last loop to `finish`."""
        outputs = self.last_outputs
        self.last_outputs = None
        try:
            yield
        finally:
            self.last_outputs = outputs

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        count = self.count
        calls = self._program.counters.calls
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False
            self.count = count
            self._set_calls(calls)

    def run_due(self, actions: ActionList, state: State, outputs: Any, count: int) -> bool:
        """Calls the actions that are due. Returns whether one of them asked to stop."""
        run = self.run
        assert run is not None
        if self._is_muted or not actions.actions:
            return False
        if outputs is not None:
            with run.timer.timing("save"):
                Store.wait_until_started()  # An end action may start an Orbax save of its own.
        for action in actions.due(count, run.clock) if run.ownership else ():
            run.ownership.show_to(action, "__call__", "on_run_begin")
        with run.actions.calling():
            stop = actions.run_due(state, outputs, count, run.clock)
        if stop is not None:
            run.stop(stop)
        return stop is not None

    def review(self, rollback: Rollback) -> None:
        """Shows the end actions the steps of a loop that they will not see end."""
        progress = self.run and self.run.loop_progress
        for action in self.end_actions.actions:
            if progress and progress.accumulator.num_steps and hasattr(action, "on_nonfinite"):
                outputs = progress.accumulator.outputs(self.name, progress.began.steps + progress.accumulator.num_steps)
                outputs.num_members = self.num_members
                action.on_nonfinite(rollback, outputs)

    def finish(self, state: State) -> bool:
        assert self.run is not None
        clock = self.run.clock
        outputs = self.last_outputs
        if outputs is None or outputs.step != clock.steps:
            return False
        step_actions = self._lists["step_end"]
        if self.trains and step_actions.last.steps != clock.steps:
            step_actions.seek(clock, skipped=step_actions.actions)
        step_is_unseen = self.trains and bool(step_actions.waiting_for_end())
        loop_is_unseen = bool(self.end_actions.waiting_for_end())
        with self.run.actions.calling():
            if step_is_unseen:
                step_actions.finish(state, self._last_step() if self._last_step else _last_scalars(outputs))
            self.end_actions.finish(state, outputs)
        return step_is_unseen or loop_is_unseen

    # Saving and restoring.

    def recompute_state(self, step: int) -> State | None:
        return self.updater.state_at(step)

    def reset(self, clock: Clock) -> None:
        self.count = 0
        self.note_outputs(None)
        self._set_calls(0)
        for listed in self._lists.values():
            listed.seek(clock)

    def get_state(self) -> dict[str, Any]:
        actions = self.named_actions()
        saved = {
            "count": self.count,
            "step_calls": 0 if self.trains else self._program.counters.calls,
            "asked": {place: listed.last.to_dict() for place, listed in self._lists.items()},
            "skipped": _names_of(self.end_actions.skipped, actions),
            "step_skipped": _names_of(self._lists["step_end"].skipped, actions),
        }
        if not self.trains and self.last_outputs is not None and self.end_actions.waiting_for_end():
            self._encoded_outputs = self._encoded_outputs or self.last_outputs.get_state()
            saved["outputs"] = self._encoded_outputs
        return saved

    def set_state(self, saved: dict[str, Any], last_outputs: Outputs | None) -> None:
        self.count = saved["count"]
        self._set_calls(saved["step_calls"])
        self.note_outputs(Outputs.from_state(saved["outputs"]) if "outputs" in saved else last_outputs)
        actions = self.named_actions()
        skipped = {"end": saved["skipped"], "step_end": saved.get("step_skipped", ())}
        for place, listed in self._lists.items():
            known = [actions[name] for name in skipped.get(place, ()) if name in actions]
            listed.seek(Clock.from_dict(saved["asked"][place]), known)

    def _set_calls(self, calls: int) -> None:
        if self._program.fn is not None:
            self._program.counters.set_calls(calls)


def _names_of(some: list[ActionLike], actions: dict[str, ActionLike]) -> list[str]:
    return [name for name, action in actions.items() if any(action is other for other in some)]


def _last_scalars(outputs: Outputs) -> Outputs:
    """After a restart, the loop's scalars are all that is left of its last step."""
    scalars = {name: entries[-1] for name, entries in outputs.items() if isinstance(entries, list) and entries}
    return Outputs(scalars, name=outputs.name, step=outputs.step)
