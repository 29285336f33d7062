"""Traces a step apart from its compilation, to count its work or to look into it."""

import contextlib
from typing import Any

import jax
from absl import logging

from jaxloop._jaxpr._cost import Work
from jaxloop._jaxpr._recompile import shape_of
from jaxloop.outputs import _accumulator, flatten_outputs
from jaxloop.types import Batch, State


def context_of(step: Any) -> contextlib.AbstractContextManager[Any]:
    layout = step.partitioner.make_placement()
    return layout.context() if layout else jax.set_mesh(step.partitioner.mesh)


def retrace(step: Any, state: State, batch: Batch) -> tuple[Any, Any]:
    """Returns the step's jaxpr, and the shapes of its state and its named outputs."""

    def run_named(state: State, batch: Batch) -> Any:
        state, outputs = step._run_exactly(state, batch)
        return state, flatten_outputs(outputs) if _accumulator._parts(outputs) is not None else {"": outputs}

    with context_of(step), jax.disable_jit(False):
        return jax.make_jaxpr(run_named, return_shape=True)(*jax.tree.map(shape_of, (state, batch)))


class FlopCounter:
    """The work of a step, for each form of batch that it was traced for."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self.first: Work | None = None
        self._last: Work | None = None
        self._by_shapes: dict[Any, Work | None] = {}
        self._said = False

    def note(self, work: Work) -> Work:
        self.first, self._last = self.first or work, work
        return work

    def note_shapes(self, state: State, batch: Batch) -> None:
        shapes = jax.tree.map(shape_of, (state, batch))
        self.note(Work(lambda: retrace(self._step, *shapes)[0]))

    def of_last_call(self, batch: Batch) -> Work | None:
        shapes = tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(batch))
        return self._by_shapes.setdefault(shapes, self._last)

    def log(self) -> None:
        if self.first and not self._said:
            self._said = True
            doubts = "".join(f"; {doubt}" for doubt in sorted(self.first.cost.doubts))
            logging.warning("A step takes %s FLOPs%s.", f"{self.first.flops:,}", doubts)
