"""All that an `OuterLoop` needs besides the state in order to go on, as plain data."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from jaxloop._engine.drive import step_actions
from jaxloop._engine.executors import is_compiled
from jaxloop._outer.evaluation import Evaluation
from jaxloop._util import _json
from jaxloop.loop import Loop
from jaxloop.schedule import Clock

_PLACES = ("begin", "step_begin", "step_end", "end")


def capture(loops: Sequence[Loop], evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """Returns the counts, schedules and actions' states of the loops, encoded."""
    turns = {evaluation.loop.name: evaluation.turn for evaluation in evaluations}
    captured = {}
    for loop in loops:
        actions = dict(_keyed_actions(loop))
        entry: dict[str, Any] = {
            "count": loop.loop_count,
            "step_calls": loop.step._counters._calls if is_compiled(loop.step) and loop.name in turns else 0,
            "asked": {place: vars(listed.last) for place, listed in zip(_PLACES, loop._action_lists(), strict=True)},
            "skipped": _keys_of(loop._end_actions.skipped, actions),
            "step_skipped": _keys_of(step_actions(loop.step)[1].skipped, actions),
            "actions": {
                key: _json.encode(action.get_state(), f"{type(action).__name__}.get_state()")
                for key, action in actions.items()
                if _has_state(action)
            },
        }
        if turn := turns.get(loop.name):
            entry["turn"] = {"asked": vars(turn.asked), "owed": turn.owed, "step": turn.step, "ran": turn.ran}
        captured[loop.name] = entry
    return captured


def apply(saved: dict[str, Any], loops: Sequence[Loop], evaluations: Sequence[Evaluation]) -> None:
    """Undoes `capture`. A loop or an action that is new keeps its own state."""
    restored = set()
    for loop in loops:
        if (entry := saved.get(loop.name)) is None:
            continue
        actions = dict(_keyed_actions(loop))
        loop.loop_count = entry["count"]
        if is_compiled(loop.step):
            loop.step._counters._calls = entry["step_calls"]
        for place, listed in zip(_PLACES, loop._action_lists(), strict=True):
            listed.last = Clock(**entry["asked"][place])
        loop._end_actions.skipped = [actions[key] for key in entry["skipped"] if key in actions]
        step_actions(loop.step)[1].skipped = [actions[key] for key in entry.get("step_skipped", ()) if key in actions]
        for key, action in actions.items():
            if key in entry["actions"] and _has_state(action) and id(action) not in restored:
                restored.add(id(action))
                action.set_state(_json.decode(entry["actions"][key]))
    for evaluation in evaluations:
        if turn := saved.get(evaluation.loop.name, {}).get("turn"):
            vars(evaluation.turn).update(turn, asked=Clock(**turn["asked"]))


def _keys_of(some: list[Any], actions: dict[str, Any]) -> list[str]:
    return [key for key, action in actions.items() if any(action is other for other in some)]


def _has_state(action: Any) -> bool:
    if hasattr(action, "get_state") != hasattr(action, "set_state"):
        raise TypeError(f"{type(action).__name__} needs both `get_state` and `set_state`, or neither.")
    return hasattr(action, "get_state")


def _keyed_actions(loop: Loop) -> Iterator[tuple[str, Any]]:
    """Names each action by its class, with a number from the second of that class on."""
    seen: collections.Counter[str] = collections.Counter()
    for listed in reversed(loop._action_lists()):
        for action in listed.actions:
            name = type(action).__name__
            seen[name] += 1
            yield (name if seen[name] == 1 else f"{name}#{seen[name]}"), action
