"""What a loop remembers from one call to the next, which a checkpoint holds."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

from absl import logging

from jaxloop._adapt import _hooks
from jaxloop._state import _batches
from jaxloop.actions import ActionList
from jaxloop.loop import _matching
from jaxloop.loop._guard import NonFiniteGuard
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Every
from jaxloop.step import StepProgram
from jaxloop.types import ActionLike, State

NO_TOKENS = (
    "A limit or an interval in tokens needs a train step that counts them, such as "
    '`Step(..., count_tokens=lambda batch: batch["mask"].sum())`.'
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopInfo:
    """The facts about a loop that a run needs.

    Attributes:
        trains: Whether its steps move the clock.
        donates: Whether its steps overwrite any state that they are given, whoever else holds it.
        rolls_back: Whether it turns a NaN into a `Rollback`.
        has_hooks: Whether a subclass, of the loop or of its step, runs code of its own on the host.
        overrides_call: Whether a subclass sees the dataset first, and may make anything of it.
        program: Its step.
    """

    trains: bool
    donates: bool
    rolls_back: bool
    has_hooks: bool
    overrides_call: bool
    program: StepProgram

    @property
    def counts_tokens(self) -> bool:
        return self.program.count_tokens is not None

    def spans_processes(self, state: State) -> bool:
        """Whether the other processes of a job run it too."""
        partitioner = self.program.partitioner
        return (partitioner is not None and partitioner.spans_processes()) or _batches.is_global(state)

    def frozen_paths(self, state: State) -> Collection[str]:
        return self.program.frozen_paths(state)


class LoopState:
    """A loop's name and count, its actions with their schedules, and its last outputs.

    Attributes:
        count: How often the loop has run.
        programs: A checksum of each compiled step that it has run.
        last_outputs: The outputs of its last run within a `RunContext`.
    """

    def __init__(
        self,
        name: str,
        info: LoopInfo,
        begin_actions: ActionList,
        end_actions: ActionList,
        guard: NonFiniteGuard | None,
    ) -> None:
        self.name = name
        self.info = info
        self.begin_actions = begin_actions
        self.end_actions = end_actions
        self.count = 0
        self.is_muted = False
        self._fresh_keys: bool | None = None
        self.programs: set[int] = set()
        self.last_outputs: Outputs | None = None
        self._guard = guard
        self._counters = info.program.counters
        # Checkpoints name the lists by these keys.
        self._lists = {
            "begin": begin_actions,
            "step_begin": info.program.begin_actions,
            "step_end": info.program.end_actions,
            "end": end_actions,
        }
        self._last_step: Callable[[], Outputs] | None = None
        self._encoded_outputs: dict[str, Any] | None = None
        self._warnings: set[str] = set()
        # They are taken before the actions have run or been restored, which changes their attributes.
        self._identities = [(action, _hooks.identity_of(action)) for action in self.actions]

    @property
    def action_lists(self) -> list[ActionList]:
        return list(self._lists.values())

    @property
    def actions(self) -> list[ActionLike]:
        """Its own actions and those of its step, in the order in which they run."""
        return [action for listed in self._lists.values() for action in listed.actions]

    @property
    def runs_users_code(self) -> bool:
        """Whether a hook or an action of the user's own runs with it."""
        return self.info.has_hooks or not all(map(_hooks.is_built_in, self.actions))

    @property
    def may_roll_back(self) -> bool:
        return self.info.rolls_back or any(_hooks.declares(action, "rolls_back") for action in self.actions)

    @property
    def is_compared(self) -> bool:
        """Whether an action, such as an early stopper, compares one of its results with the earlier ones."""
        return any(_hooks.declares(action, "compares_results") for action in self.end_actions.actions)

    def uses_same_keys(self, is_ranked: bool) -> bool:
        """Whether its steps get the same keys in each evaluation. Unless it is told, they do if anything compares."""
        if self._fresh_keys is not None:
            return not self._fresh_keys
        return not self.info.trains and (is_ranked or self.is_compared)

    @contextlib.contextmanager
    def with_keys(self, *, fresh: bool) -> Iterator[None]:
        """Settles `uses_same_keys` within a `with` block."""
        self._fresh_keys = fresh
        try:
            yield
        finally:
            self._fresh_keys = None

    @property
    def eval_weights(self) -> dict[str, Callable[[State], Any]]:
        """Its entry for `Run.eval_weights`, if it has one."""
        weights = self.info.program.eval_weights
        return {self.name: weights} if weights else {}

    def schedules(self, *, with_step: bool = True) -> list[Every]:
        """Returns the intervals of its actions that are on the clock."""
        lists = self.action_lists if with_step else [self.begin_actions, self.end_actions]
        return [every for listed in lists for every in listed.schedules()]

    def named_actions(self) -> dict[str, ActionLike]:
        """Names each action by its class, with a number from the second of that class on. Checkpoints use those."""
        named = {}
        seen = collections.Counter[str]()
        for listed in reversed(self._lists.values()):
            for action in listed.actions:
                name = type(action).__name__
                seen[name] += 1
                named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = action
        return named

    def resumable_actions(self) -> dict[str, Any]:
        return {name: action for name, action in self.named_actions().items() if _hooks.is_resumable(action)}

    def saved_names(self, saved: dict[str, Any]) -> dict[str, str]:
        """Returns the name that each resumable action has in a checkpoint's entry for this loop, if it is there."""
        if "identities" not in saved:
            return {name: name for name in self.resumable_actions() if name in saved["actions"]}
        return _matching.saved_names(saved["identities"], self._present_identities())

    def _present_identities(self) -> dict[str, _matching.Identity]:
        return {name: self._identity_of(action) for name, action in self.resumable_actions().items()}

    def _identity_of(self, action: ActionLike) -> _matching.Identity:
        for known, identity in self._identities:
            if known is action:
                return identity
        identity = _hooks.identity_of(action)
        self._identities.append((action, identity))
        return identity

    def findings(self, state: State) -> list[str]:
        """Returns what the loop's steps have spoilt in a state that is about to be saved."""
        return self._guard.findings(state, self.info.program) if self._guard else []

    def rename(self, name: str) -> None:
        self.name = name

    def set_count(self, count: int) -> None:
        self.count = count

    def warn_once(self, message: str, *arguments: object) -> None:
        """Logs a message whose first `%r` is the loop's name."""
        if message not in self._warnings:
            self._warnings.add(message)
            logging.warning(message, self.name, *arguments)

    def note_outputs(self, outputs: Outputs | None) -> None:
        self.last_outputs = outputs
        self._encoded_outputs = None

    def note_programs(self, checksums: set[int]) -> None:
        self.programs = checksums

    def note_last_step(self, outputs: Callable[[], Outputs] | None) -> None:
        self._last_step = outputs

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Within a `with` block, no action sees a call of the loop, and no count moves."""
        count = self.count
        calls = self._counters.calls
        self.is_muted = True
        try:
            yield
        finally:
            self.is_muted = False
            self.count = count
            self._set_calls(calls)

    def run_final_actions(self, state: State, clock: Clock) -> bool:
        """Calls the `run_at_end` actions that have not seen the last step. Returns whether there were any."""
        outputs = self.last_outputs
        if outputs is None or outputs.step != clock.steps:
            return False
        step_actions = self._lists["step_end"]
        if self.info.trains and step_actions.last.steps != clock.steps:
            step_actions.seek(clock, skipped=step_actions.actions)
        step_is_unseen = self.info.trains and bool(step_actions.waiting_for_end())
        loop_is_unseen = bool(self.end_actions.waiting_for_end())
        if step_is_unseen:
            step_actions.finish(state, self._last_step() if self._last_step else _last_scalars(outputs))
        self.end_actions.finish(state, outputs)
        return step_is_unseen or loop_is_unseen

    def align_schedules(self, clock: Clock, *, has_jumped: bool) -> None:
        """For a loop that is used alone: makes schedules count from here, unless the state is that of the last call."""
        trains = self.info.trains
        for listed in self._lists.values():
            for every in listed.schedules():
                if every.unit == "epochs" or (every.unit in ("examples", "tokens") and not trains):
                    raise ValueError(
                        f"{every} needs the clock of an `OuterLoop` or a `RunContext`. Here, use an integer interval."
                    )
                if every.unit == "tokens" and not self.info.counts_tokens:
                    raise ValueError(NO_TOKENS)
            if clock.steps < listed.last.steps or (trains and has_jumped):
                listed.seek(clock, listed.skipped)

    def reset(self, clock: Clock) -> None:
        """Forgets earlier runs. Schedules count from `clock`."""
        self.count = 0
        self.note_outputs(None)
        self._set_calls(0)
        for listed in self._lists.values():
            listed.seek(clock)

    def get_state(self) -> dict[str, Any]:
        """Returns its counts and where its schedules stand, as JSON values."""
        actions = self.named_actions()
        saved = {
            "count": self.count,
            "step_calls": 0 if self.info.trains else self._counters.calls,
            "asked": {place: listed.last.to_dict() for place, listed in self._lists.items()},
            "identities": self._present_identities(),
            "skipped": _names_of(self.end_actions.skipped, actions),
            "step_skipped": _names_of(self._lists["step_end"].skipped, actions),
        }
        if not self.info.trains and self.last_outputs is not None and self.end_actions.waiting_for_end():
            self._encoded_outputs = self._encoded_outputs or self.last_outputs.get_state()
            saved["outputs"] = self._encoded_outputs
        if self._guard and self._guard.meant:
            saved["not_finite"] = sorted(self._guard.meant)
        return saved

    def set_state(self, saved: dict[str, Any], last_outputs: Outputs | None) -> None:
        """Undoes `get_state`. `last_outputs` are those of a train loop."""
        self.count = saved["count"]
        self._set_calls(saved["step_calls"])
        if self._guard:
            self._guard.meant.update(saved.get("not_finite", ()))
        self.note_outputs(Outputs.from_state(saved["outputs"]) if "outputs" in saved else last_outputs)
        actions = self.named_actions()
        skipped = {"end": saved["skipped"], "step_end": saved.get("step_skipped", ())}
        for place, listed in self._lists.items():
            known = [actions[name] for name in skipped.get(place, ()) if name in actions]
            listed.seek(Clock.from_dict(saved["asked"][place]), known)

    def _set_calls(self, calls: int) -> None:
        if self.info.program.fn is not None:
            self._counters.set_calls(calls)


def _names_of(some: list[ActionLike], actions: dict[str, ActionLike]) -> list[str]:
    return [name for name, action in actions.items() if any(action is other for other in some)]


def _last_scalars(outputs: Outputs) -> Outputs:
    """After a restart, the loop's scalars are all that is left of its last step."""
    scalars = {name: entries[-1] for name, entries in outputs.items() if isinstance(entries, list) and entries}
    return Outputs(scalars, name=outputs.name, step=outputs.step)
