"""The action interface, and the list in which a step or a loop keeps its actions."""

import abc
from collections.abc import Iterable, Sequence

from jaxloop._adapt import _hooks
from jaxloop._state import _states
from jaxloop._util import _checks, _repr, _tree
from jaxloop.errors import StopTraining
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock, Every, Interval, check_interval
from jaxloop.types import ActionLike, State


class Action(abc.ABC):
    """The base of actions that have a schedule.

    An action need not derive from this: any callable `(state, outputs)` will do, and an `interval` attribute gives it
    a schedule. Any action may also define `on_run_begin(run)`, `on_run_end(run)`, `on_progress(clock)`,
    `on_unfinished_loop(outputs)` and `flush()`; `on_skip(outputs)`, which a loop's end action gets in place of a call
    that is not due; `on_nonfinite(rollback, outputs)`, which one gets before its loop rolls back, and in which it may
    raise an earlier `Rollback`; and `get_state()` with `set_state(saved)`, to have plain data of its own kept in
    checkpoints. A saved state goes only to an action of the same class, loop and `state_subject`, if it has such a
    string, as the name of the metric that it watches.

    An action may keep the state, so a loop that updates a large state in place copies it after each call of one. An
    action that keeps nothing of the state spares that copy with the attribute `keeps_state = False`.

    What an action changes in place, in the state or the outputs, counts. What it returns is not used.

    A state comes back as plain dicts, lists, tuples and sets of numbers, strings, bytes and arrays. Several actions of
    one kind are told apart by their attributes, or else by their order. When the run is a fork, `on_fork(saved)` is
    called in place of `set_state`, if it exists. To wrap an action, forward its `interval` and its optional members as
    well as the call.

    `on_run_end` is also called after an error. `on_progress` is called between compiled calls, without waiting for the
    device. `flush` is called before each save and at the end, after `on_unfinished_loop` if a round of training is
    under way. A subclass that overrides a method which gets the state does not inherit `keeps_state = False`.

    Args:
        interval: An `Every`, or a number of calls of what the action is attached to: rounds on a loop,
            global steps on a train step, batches on an eval step.

    Attributes:
        run_at_end: Whether a run also calls this action after a loop's last round, if it was not due then.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> class PrintTotal(jl.Action):
        ...     def __call__(self, state, outputs):
        ...         print(outputs.step, state)
        >>> step = jl.FunctionStep(lambda total, x: (total + x.sum(), None), end_actions=[PrintTotal(interval=2)])
        >>> state, outputs = jl.TrainLoop(step)(0.0, [np.ones(3)] * 5)
        2 6.0
        4 12.0
    """

    run_at_end = False
    _interval: Interval = 1

    def __init__(self, interval: Interval = 1) -> None:
        self._interval = check_interval("interval", interval)

    def __repr__(self) -> str:
        return _repr.by_arguments(self)

    @property
    def interval(self) -> Interval:
        """When the action is due."""
        return self._interval

    @interval.setter
    def interval(self, interval: Interval) -> None:
        self._interval = check_interval("interval", interval)

    @abc.abstractmethod
    def __call__(self, state: State, outputs: Outputs | None) -> None:
        """Observes. A begin action gets None for `outputs`. Raise `StopTraining` to end the run."""


def needs_outputs(action: ActionLike, outputs: Outputs | None) -> Outputs:
    if outputs is None:
        raise ValueError(f"{type(action).__name__} reads outputs, which a begin action lacks. Use `end_actions`.")
    return outputs if isinstance(outputs, Outputs) else Outputs(outputs)


def step_for_file(state: State, outputs: Outputs | None) -> int:
    step = outputs.step if isinstance(outputs, Outputs) else _states.step_of(state)
    if step is None:
        raise ValueError("The state has no `step` to name its file by. Use this action as a loop's end action.")
    return step


class ActionList:
    """The actions at one place of a step or a loop, and where their schedules stand.

    The list keeps that, and not the actions, so one action can sit in several lists.

    Args:
        name: The argument that held the actions, for error messages.
        actions: The actions, in the order in which to call them.

    Attributes:
        actions: Those actions.
        last: The clock when `run_due` was last called.
        skipped: The actions that were not due then.
    """

    def __init__(self, name: str, actions: Sequence[ActionLike] | None) -> None:
        self.actions: list[ActionLike] = _checks.listed(name, actions)
        self.last = Clock()
        self.skipped: list[ActionLike] = []
        for action in self.actions:
            if isinstance(action, type):
                raise TypeError(f"`{name}` holds the class {action.__name__}. Write `{action.__name__}(...)`.")
            if not callable(action):
                hint = " Wrap a writer in `SummaryAction`." if hasattr(action, "write_scalars") else ""
                raise TypeError(f"`{name}` holds {action!r}, which cannot be called as an action.{hint}")
            check_interval("interval", _hooks.interval_of(action))
            _hooks.check_names(action)

    def schedules(self) -> list[Every]:
        """Returns the intervals that are on the clock."""
        return [interval for interval in map(_hooks.interval_of, self.actions) if isinstance(interval, Every)]

    def has_each_run(self) -> bool:
        """Whether any of the actions is due at every run."""
        return any(_hooks.interval_of(action) == 1 for action in self.actions)

    def due(self, count: int, clock: Clock) -> list[ActionLike]:
        """Returns the actions that `run_due` would call."""
        return [action for action in self.actions if self._is_due(action, count, clock)]

    def any_due(self, count: int, clock: Clock) -> bool:
        """Whether `run_due` would call any action."""
        return any(self._is_due(action, count, clock) for action in self.actions)

    def run_due(self, state: State, outputs: Outputs | None, count: int, clock: Clock) -> StopTraining | None:
        """Calls the actions that are due at this, the `count`th, run. Returns the first request to stop."""
        due: list[ActionLike] = []
        skipped: list[ActionLike] = []
        for action in self.actions:
            if self._is_due(action, count, clock):
                due.append(action)
            else:
                skipped.append(action)
        stop = _call_all(due, state, outputs)
        for action in skipped if outputs is not None else ():
            _hooks.on_skip(action, outputs)
        self.seek(clock, skipped)
        return stop

    def waiting_for_end(self) -> list[ActionLike]:
        """Returns the `run_at_end` actions that did not see the last run."""
        return [action for action in self.skipped if _hooks.runs_at_end(action)]

    def finish(self, state: State, outputs: Outputs) -> None:
        """Calls the actions that are `waiting_for_end`."""
        _call_all(self.waiting_for_end(), state, outputs)
        self.skipped = []

    def seek(self, last: Clock, skipped: Iterable[ActionLike] = ()) -> None:
        """Sets `last` and `skipped`."""
        self.last = last
        self.skipped = list(skipped)

    def _is_due(self, action: ActionLike, count: int, clock: Clock) -> bool:
        interval = _hooks.interval_of(action)
        if isinstance(interval, Every):
            return interval.is_due(self.last, clock)
        return count % interval == 0


def _call_all(actions: list[ActionLike], state: State, outputs: Outputs | None) -> StopTraining | None:
    """Calls every action, even after one has asked to stop: the last step must still be logged."""
    stop = None
    for action in actions:
        try:
            result = action(state, outputs)
        except StopTraining as request:
            stop = stop or request
            continue
        if type(result) is tuple and result and _is_like(result[0], state):
            result = result[0]
        if _is_like(result, state):
            name = getattr(action, "__name__", type(action).__name__)
            raise TypeError(
                f"The action {name} returned a state, but actions only observe. To change the state, "
                "override `end` of the step or of the train loop."
            )
    return stop


def _is_like(result: object, state: State) -> bool:
    return result is not None and type(result) is type(state) and _tree.same_structure(result, state)
