"""Traces a step apart from its compilation, to count its work or to look into it."""

import contextlib

import jax
import jax.extend.core

from jaxloop._jaxpr import _explicit
from jaxloop._state import _static
from jaxloop.outputs import flatten_outputs, has_names
from jaxloop.partition import MeshPartitioner, Partitioner
from jaxloop.step._weights import StepFn
from jaxloop.types import Batch, Output, State


def is_under_way() -> bool:
    """Whether the caller runs under a transformation, such as `jit`, `scan` or `vmap`."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != jax.extend.core.get_opaque_trace_state())


def context_of(partitioner: Partitioner | None) -> contextlib.AbstractContextManager[object]:
    if partitioner is None or jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    placement = partitioner.make_placement()
    return partitioner.mesh_context() if placement is None else placement.context()


def own_mesh_of(partitioner: Partitioner) -> contextlib.AbstractContextManager[object]:
    """Returns the context for the methods of a user's partitioner. A `MeshPartitioner` sets its mesh by itself."""
    if partitioner.mesh is None or isinstance(partitioner, MeshPartitioner):
        return contextlib.nullcontext()
    return partitioner.mesh_context()


def trace(
    fn: StepFn, partitioner: Partitioner | None, state: State, batch: Batch
) -> tuple[jax.extend.core.ClosedJaxpr, tuple[State, Output]]:
    """Returns the step's jaxpr, and the shapes of its state and of its outputs by name."""

    def with_flat_outputs(state: State, batch: Batch) -> tuple[State, Output]:
        placement = partitioner and partitioner.make_placement()
        if placement and _explicit.is_on():  # The model sees how the batch is split.
            batch = placement.constrain(batch)
        state, outputs = fn(state, batch)
        return state, flatten_outputs(outputs) if has_names(outputs) else {"": outputs}

    shapes = jax.tree.map(_explicit.type_of, (_static.hidden(state), batch))
    with context_of(partitioner), jax.disable_jit(False):
        return jax.make_jaxpr(with_flat_outputs, return_shape=True)(*shapes)
