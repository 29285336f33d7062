"""The action interface, and the list in which a step or a loop keeps its actions."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

from jaxloop import schedule
from jaxloop._util import _checks, _tree
from jaxloop.errors import StopTraining
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Every, Interval
from jaxloop.types import State

ActionLike = Callable[[State, Any], Any]


class Action(abc.ABC):
    """The base of actions that have a schedule.

    Any action may also define `on_run_begin(run)`, `on_run_end(run)`, `on_progress(clock)` and `flush()`;
    and `get_state()` with `set_state(saved)`, to have plain data of its own kept in checkpoints.

    Args:
        interval: An `Every`, or a number of runs of what the action is attached to: loops on a loop,
            global steps on a train step, batches on an eval step.

    Attributes:
        run_at_end: Whether `OuterLoop` also calls this action after a loop's last run, if it was not due.
    """

    run_at_end = False
    _interval: Interval = 1

    def __init__(self, interval: Interval = 1) -> None:
        self._interval = schedule.check_interval("interval", interval)

    @property
    def interval(self) -> Interval:
        """When the action is due."""
        return self._interval

    @interval.setter
    def interval(self, interval: Interval) -> None:
        self._interval = schedule.check_interval("interval", interval)

    @abc.abstractmethod
    def __call__(self, state: State, outputs: Outputs | None) -> None:
        """Observes. A begin action gets None for `outputs`. Raise `StopTraining` to end the run."""


def needs_outputs(action: Any, outputs: Outputs | None) -> Outputs:
    if outputs is None:
        raise ValueError(f"{type(action).__name__} reads outputs, which a begin action lacks. Use `end_actions`.")
    return outputs if isinstance(outputs, Outputs) else Outputs(outputs)


def interval_of(action: ActionLike) -> Interval:
    return getattr(action, "interval", 1)


class ActionList:
    """Actions, and the clock at which they were last asked. So one action can sit in several lists.

    Attributes:
        last: The clock when `fire` was last called.
        skipped: The actions that were not due then.
    """

    def __init__(self, name: str, actions: Iterable[ActionLike] | None) -> None:
        self.actions: list[ActionLike] = _checks.listed(name, actions)
        self.last = Clock()
        self.skipped: list[ActionLike] = []
        for action in self.actions:
            if isinstance(action, type):
                raise TypeError(f"`{name}` holds the class {action.__name__}. Write `{action.__name__}(...)`.")
            if not callable(action):
                hint = " Wrap a writer in `SummaryAction`." if hasattr(action, "write_scalars") else ""
                raise TypeError(f"`{name}` holds {action!r}, which cannot be called as an action.{hint}")
            schedule.check_interval("interval", interval_of(action))

    def schedules(self) -> list[Every]:
        return [interval for interval in map(interval_of, self.actions) if isinstance(interval, Every)]

    def periods(self) -> list[int]:
        return [interval for interval in map(interval_of, self.actions) if not isinstance(interval, Every)]

    def any_due(self, count: int, clock: Clock) -> bool:
        return any(self._is_due(action, count, clock) for action in self.actions)

    def run_due(self, state: State, outputs: Outputs | None, count: int, clock: Clock) -> StopTraining | None:
        """Calls the actions that are due at this, the `count`th, run."""
        due = [self._is_due(action, count, clock) for action in self.actions]
        stop = _call([a for a, is_due in zip(self.actions, due, strict=True) if is_due], state, outputs)
        self.skipped = [a for a, is_due in zip(self.actions, due, strict=True) if not is_due]
        self.last = clock
        return stop

    def finish(self, state: State, outputs: Outputs) -> None:
        """Calls the actions that must see the last run, and did not."""
        _call([action for action in self.skipped if getattr(action, "run_at_end", False)], state, outputs)
        self.skipped = []

    def _is_due(self, action: ActionLike, count: int, clock: Clock) -> bool:
        return schedule._is_due(interval_of(action), count, self.last, clock)


def _call(actions: list[ActionLike], state: State, outputs: Outputs | None) -> StopTraining | None:
    """Calls every action, even after one has asked to stop: the last step must still be logged."""
    stop = None
    for action in actions:
        try:
            result = action(state, outputs)
        except StopTraining as request:
            stop = stop or request
            continue
        if _is_like(result, state) or (type(result) is tuple and result and _is_like(result[0], state)):
            name = getattr(action, "__name__", type(action).__name__)
            raise TypeError(
                f"The action {name} returned a state, but actions only observe. To change the state, "
                "override `end` of the step or of the train loop."
            )
    return stop


def _is_like(result: Any, state: State) -> bool:
    return result is not None and type(result) is type(state) and _tree.same_structure(result, state)
