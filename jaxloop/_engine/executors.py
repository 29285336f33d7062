"""The interface by which a loop runs steps, and the way that runs them one by one, through their own hooks."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxloop._engine.early import EarlyCalls
from jaxloop._engine.pace import Pace
from jaxloop._engine.window import Window
from jaxloop._jaxpr._cost import Work
from jaxloop._util import _batches, _states, _tree
from jaxloop._util._arrays import bytes_of
from jaxloop.distributed import Coordinator
from jaxloop.outputs import flatten_outputs, stack_outputs
from jaxloop.step import BaseStep, StepProgram
from jaxloop.types import Batch, State

LARGE_STATE_BYTES = 128 * 2**20


class Call(NamedTuple):
    """Steps that have been dispatched.

    Attributes:
        carry: The state after them.
        fetch: Waits for them, and returns their stacked outputs.
        result: An array that is ready once they are done, if they have one.
        dispatched: When the call began; None if it compiled, and so tells nothing about speed.
        work: The work in each step, if it was compiled.
        has_nans: Whether a parameter is NaN after them, if the call looked.
    """

    carry: Any
    fetch: Callable[[], dict[str, Any]]
    result: Any
    dispatched: float | None
    work: Work | None = None
    has_nans: jax.Array | None = None

    def is_done(self) -> bool:
        return self.result is None or self.result.is_ready()


class Executor:
    """What `Stepwise` and `Fused` share. A carry is the state in the form that the executor keeps between calls.

    Attributes:
        compile_seconds: The time spent tracing and compiling so far.
        pace: The time of a step, which `Drive` keeps.
        early: The calls that `Drive` started for the loops to come.
    """

    reads_ahead = False
    most_in_flight = 2
    state_is_large = False

    def __init__(self, step: Any, donate: bool) -> None:
        self._step = step
        self.donates = donate
        self.compile_seconds = 0.0
        self.pace = Pace()
        self.early = EarlyCalls()
        own = is_compiled(step)
        self.preprocess = step.preprocess_batch if own and step.program().preprocess else None
        self.counts_by_shape = not (isinstance(step, BaseStep) and not step.program().counts_by_shape)
        counter = step.count_examples if isinstance(step, BaseStep) else _batches.Counter()
        may_be_empty = Coordinator().active  # A short batch may leave a process no rows.
        self.count: Callable[[Batch], int] = lambda x: 0 if may_be_empty and _batches.is_empty(x) else int(counter(x))

    def enter(self, state: State) -> Any:
        self.state_is_large = bytes_of([x for x in jax.tree.leaves(state) if _tree.is_array(x)]) > LARGE_STATE_BYTES
        return state

    def state(self, carry: Any) -> State:
        return carry

    def freeze(self, carry: Any) -> Callable[[], State]:
        """Returns a function that gives this state later, whatever happens to its containers."""
        return _states.frozen(carry)

    def open(self, batch: Batch, whole: bool = False) -> Window:
        return Window.holding(batch, whole or _batches.is_global(batch))

    def can_run(self, window: Window) -> bool:
        """Whether a window can be run as it is, given that the other processes have one like it."""
        return True

    def place(self, window: Window) -> None:
        pass

    def call(self, carry: Any, window: Window, row: int, steps: int, index: int) -> Call:
        """Dispatches `steps` batches from `row` on, of which the first has the batch index `index`."""
        raise NotImplementedError

    def can_run_early(self, window: Window) -> bool:
        """Whether a call on this window leaves no trace if its result is dropped."""
        return False

    def _timed(self, started: float, compiled: bool) -> float | None:
        """Books a call that compiled. Returns `Call.dispatched`."""
        if compiled:
            self.compile_seconds += time.perf_counter() - started
        return None if compiled else started


class Stepwise(Executor):
    """One step per call: for host hooks, plain callables, simple partitioners and `jax.disable_jit()`."""

    def call(self, carry: Any, window: Window, row: int, steps: int, index: int) -> Call:
        step, batch, started = self._step, window.batch(row), time.perf_counter()
        if is_compiled(step):
            traces = step._counters.traces
            state = distinct(carry) if self.donates else carry
            state, outputs = step._call_for_loop(state, batch, index=index, donate=self.donates, is_global=window.whole)
            work = step._counters.work_of_last_call(batch)
            dispatched = self._timed(started, compiled=step._counters.traces != traces)
        else:
            state, outputs = StepProgram.of(step).call(carry, batch)
            dispatched, work = started, None
        outputs = {name: _batches.copied(value) for name, value in flatten_outputs(outputs).items()}
        result = next((leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, jax.Array)), None)

        def fetch() -> dict[str, Any]:
            if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(outputs)):
                arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
                jax.block_until_ready([leaf for leaf in arrays[:1] if not leaf.is_deleted()])
            return stack_outputs(outputs)

        return Call(state, fetch, result, dispatched, work)


def is_compiled(step: Any) -> bool:
    """Whether a loop may run the step's parts itself, rather than call it."""
    return isinstance(step, BaseStep) and type(step).__call__ is BaseStep.__call__


def distinct(tree: Any) -> Any:
    """Copies arrays that occur twice, since one buffer cannot be donated twice."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        repeated = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if repeated and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, tree)
