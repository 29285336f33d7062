"""Lays a step out within the user's own `jit`, `scan` or `vmap`, where arrays cannot be moved, only constrained."""

from typing import Any

import jax

from jaxloop._adapt import _overrides
from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _static
from jaxloop._util import _arrays, _tree
from jaxloop.partition import MeshPartitioner, Partitioner
from jaxloop.step import _tracing
from jaxloop.step._weights import Nested, StepFn
from jaxloop.types import Batch, PyTree, State


def applies_to(partitioner: Partitioner) -> bool:
    """Whether a step with this partitioner is on a mesh, and is being called under a transformation."""
    if not (isinstance(partitioner, MeshPartitioner) and _tracing.is_under_way()):
        return False
    return partitioner.make_placement() is not None


def run(fn: StepFn, partitioner: Partitioner, state: State, batch: Batch) -> tuple[State, Nested]:
    """Calls a step's pure function under the partitioner's mesh, with the layouts of a compiled step."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # The user's `shard_map` has laid everything out.
        return fn(state, batch)
    placement: Any = partitioner.make_placement()
    with placement.context():
        given = _laid_out(partitioner, _arrays.in_device_memory(state))
        # Only within `jit` may rows be split that do not divide.
        after, outputs = fn(given, jax.jit(placement.constrain)(batch))
        if not _tree.same_structure(after, state):  # Which is refused later, or is the user's own business.
            return after, outputs
        return jax.tree.map(_in_memory_of, _laid_out(partitioner, after), state), _explicit.replicated(outputs)


def _laid_out(partitioner: Partitioner, state: State) -> State:
    if _overrides.overrides(partitioner, MeshPartitioner, "shard_init_fn"):
        return state  # That code chose the layout, which a trace does not show.
    hidden = _static.hidden(state)
    shapes = jax.tree.map(shape_of, hidden)
    if _tree.same_structure(shapes, partitioner.sharding):  # It knows which weights were placed by hand.
        shapes = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), shapes, partitioner.sharding)
    placement: Any = partitioner.make_placement()
    return _static.shown(jax.tree.map(_constrained, hidden, placement.state_shardings(shapes)))


def _constrained(leaf: PyTree, sharding: Any) -> jax.Array:
    return _explicit.constrained(leaf, sharding.mesh, sharding.spec)


def _in_memory_of(leaf: PyTree, before: PyTree) -> PyTree:
    """An optimizer's state may live in the host's memory between updates."""
    if isinstance(before, jax.Array) and jax.typeof(before).memory_space is jax.memory.Space.Host:
        return jax.device_put(leaf, jax.memory.Space.Host)
    return leaf
