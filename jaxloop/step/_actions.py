"""Calls the actions of a step that no loop runs."""

import time
from collections.abc import Callable

from jaxloop._state import _states
from jaxloop.actions import ActionList
from jaxloop.outputs import Accumulator, flatten_outputs, stack_outputs
from jaxloop.schedule import Clock
from jaxloop.step import _edits, _weights
from jaxloop.step._counters import StepCounters
from jaxloop.step._weights import Nested, Shown
from jaxloop.types import Batch, State

_Result = tuple[State, Nested, list[Shown]]


class StepActions:
    """A step's actions, with the clock that they go by when the step is called alone.

    Args:
        kind: "train" or "eval".
        begin: The actions before a step.
        end: Those after it.
        counters: The step's.
    """

    def __init__(self, kind: str, begin: ActionList, end: ActionList, counters: StepCounters) -> None:
        self._kind = kind
        self._begin = begin
        self._end = end
        self._counters = counters
        self._examples = 0
        self._tokens = 0
        self._first_call_time: float | None = None

    def around(
        self, call: Callable[[State, Batch], _Result], state: State, batch: Batch, examples: int, tokens: int
    ) -> _Result:
        """Runs one step between the actions that are due. The outputs are as the end actions left them."""
        clock = self._clock(state)
        count = 1 + (clock.steps if self._kind == "train" else self._counters.calls)
        stop = self._begin.run_due(state, None, count, clock)
        if stop:
            raise stop.with_result(state, None)

        state, outputs, shown = call(state, batch)
        self._counters.add_calls(1)
        self._examples += examples
        self._tokens += tokens

        clock = self._clock(state)
        if self._end.any_due(count, clock):
            accumulator = Accumulator()
            accumulator.add(stack_outputs(flatten_outputs(_weights.with_types(outputs, shown))), [examples])
            seen = accumulator.last_step(self._kind, clock.steps)
            stop = self._end.run_due(state, seen, count, clock)
            outputs = _edits.apply(outputs, *accumulator.changes_in(seen))
            if stop:
                raise stop.with_result(state, outputs)
        return state, outputs, shown

    def _clock(self, state: State) -> Clock:
        steps = _states.step_of(state)
        if steps is None:
            steps = self._counters.calls
        if self._first_call_time is None:
            self._first_call_time = time.monotonic()
        return Clock(steps, self._examples, 0, time.monotonic() - self._first_call_time, self._tokens)
