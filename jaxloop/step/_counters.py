"""What a step counts over its life: calls, traces and FLOPs."""

from collections.abc import Callable

import jax
import jax.extend.core
from absl import logging

from jaxloop._jaxpr._cost import Work
from jaxloop._jaxpr._recompile import RecompileNotice
from jaxloop._state._batches import RowAxis
from jaxloop.types import Batch, State


class StepCounters:
    """The counts that a step shares with the loops that run it. Get them as `step.program().counters`.

    Args:
        name: What messages call the step, such as "The train step".
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls = 0
        self._traces = 0
        self._recompiles = RecompileNotice(name)
        self._first_work: Work | None = None
        self._last_work: Work | None = None
        self._work_by_shapes: dict[tuple[object, ...], Work | None] = {}
        self._has_logged_flops = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a step is traced anew, so only its calls carry over."""
        return StepCounters, (self._name,), {"_calls": self._calls}

    @property
    def calls(self) -> int:
        """The steps that have been counted for the schedules of the step's own actions."""
        return self._calls

    @property
    def traces(self) -> int:
        """How often the step has been traced for compilation."""
        return self._traces

    def add_calls(self, count: int) -> None:
        """Adds to `calls`.

        Args:
            count: The steps that were run.
        """
        self._calls += count

    def set_calls(self, count: int) -> None:
        """Sets `calls`, as after a restart.

        Args:
            count: The new value.
        """
        self._calls = count

    def note_work(self, work: Work) -> Work:
        """Records the work of a new trace, and returns it. The first gives the step's `num_flops`.

        Args:
            work: The lazy FLOP count of that trace.
        """
        if self._first_work is None:
            self._first_work = work
        self._last_work = work
        return work

    def work_of_last_call(self, batch: Batch) -> Work | None:
        """Returns the work of the `StepProgram.call` that has just run, or None if it was not compiled.

        Args:
            batch: The batch of that call.
        """
        shapes = tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(batch))
        return self._work_by_shapes.setdefault(shapes, self._last_work)

    def note_compilation(self, seconds: float) -> None:
        """Logs a compilation, if `JAXLOOP_LOG_COMPILES` is set.

        Args:
            seconds: How long it took.
        """
        self._recompiles.compiled(seconds)

    def log_flops(self) -> None:
        """Logs the FLOPs of the first trace, once."""
        if self._first_work is None or self._has_logged_flops:
            return
        self._has_logged_flops = True
        doubts = "".join(f"; {doubt}" for doubt in sorted(self._first_work.cost.doubts))
        logging.warning("A step takes %s FLOPs%s.", f"{self._first_work.flops:,}", doubts)

    def _note_trace(self, state: State, batch: Batch, row_axis: RowAxis) -> None:
        self._recompiles.see(state, batch, row_axis)
        self._traces += 1

    def _note_jaxpr(self, trace: Callable[[], jax.extend.core.ClosedJaxpr]) -> None:
        self.note_work(Work(trace))

    def _first_flops(self) -> int | None:
        return None if self._first_work is None else self._first_work.flops

    def _first_shapes(self) -> tuple[State, Batch] | None:
        return self._recompiles.first
