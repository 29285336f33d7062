"""Traces a step once, and builds from that trace the functions that run several steps."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import PartitionSpec

from jaxloop._jaxpr import _channels_last, _explicit, _inspect
from jaxloop._jaxpr._cost import Work
from jaxloop._util import _arrays
from jaxloop.outputs import flatten_outputs
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output, State

Arrays = list[jax.Array]
Executable = Callable[[Arrays, Arrays, Arrays, Any], tuple[Arrays, Arrays]]
"""`(changed, unchanged, batches, where) -> (changed, buffers)`. A buffer has a row of outputs for each step."""

_read_row = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


class TracedStep:
    """A step, traced for the shapes of one state and one batch.

    Attributes:
        changed: The indices of the state's arrays that the step writes. Only those are carried and returned.
        unchanged: The indices of the others.
        partly_changed: Those of `changed` in which it only replaces some entries.
        output_types: Equal for two steps whose outputs can be stacked together.
        batch_bytes: The size of a batch.
        output_bytes: The size of one step's outputs.
        is_pure: Whether running it has no effect but its results: no print, no callback.
        work: The work in one step.
        checksum: Differs once the step has been changed.
    """

    def __init__(self, program: StepProgram, state: State, batch: Batch, constrain: Callable[[Batch], Batch]) -> None:
        def step(state: State, batch: Batch, index: jax.Array) -> tuple[State, Output]:
            assert program.fn is not None
            after, outputs = program.fn(state, constrain(batch), index)
            return _explicit.like(after, state), _explicit.replicated(flatten_outputs(outputs))

        index = jax.ShapeDtypeStruct((), jnp.int32)
        traced, (_, outputs) = jax.make_jaxpr(step, return_shape=True)(state, batch, index)
        self._jaxpr = traced
        self._trains = program.trains
        self._num_leaves = len(jax.tree.leaves(state))
        self._outputs, self._output_structure = jax.tree.flatten(outputs)
        self.output_types = (self._output_structure, [(leaf.shape, leaf.dtype) for leaf in self._outputs])
        self.batch_bytes = _arrays.bytes_of(batch)
        self.output_bytes = _arrays.bytes_of(self._outputs)
        self.work = program.counters.note_work(Work(lambda: traced))
        self.checksum = _inspect.checksum(traced.jaxpr)
        self.is_pure = not traced.jaxpr.effects
        self.changed: list[int] = []
        self.unchanged: list[int] = []
        for i in range(self._num_leaves):
            is_passed_through = traced.jaxpr.outvars[i] is traced.jaxpr.invars[i]
            if is_passed_through:
                self.unchanged.append(i)
            else:
                self.changed.append(i)
        partly_set = _inspect.partly_set_outputs(traced.jaxpr)
        self.partly_changed = [i for i in self.changed if i in partly_set]
        # Every result of a dispatch costs time, so the scalars of one dtype share a buffer.
        groups = collections.defaultdict(list)
        for i, leaf in enumerate(self._outputs):
            groups[i if leaf.shape else str(leaf.dtype)].append(i)
        self._groups = list(groups.values())

    def over_range(self, capacity: int) -> Executable:
        """For a CPU: runs any range of `capacity` stacked batches. `where` is `[start, stop, the index of row 0]`.

        One executable serves every range, so results cannot depend on where the calls were cut.
        """
        jaxpr = _channels_last.channels_last(self._jaxpr)

        def steps(changed: Arrays, unchanged: Arrays, columns: Arrays, where: jax.Array) -> tuple[Arrays, Arrays]:
            def body(row: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
                changed, buffers = carry
                batch = [_read_row(column, row) for column in columns]
                changed, rows = self._step(jaxpr, changed, unchanged, batch, where[2] + row)
                return changed, [_write_row(buffer, new, row) for buffer, new in zip(buffers, rows, strict=True)]

            return jax.lax.fori_loop(where[0], where[1], body, (changed, self._buffers(capacity)))

        return steps

    def of_length(self, length: int, *, is_sealed: bool) -> Executable:
        """Runs `length` stacked batches, or a single one that is not stacked. `where` is the index of the first.

        A GPU's host launches a loop of known length without waiting. With a length that is known only at run time, it
        would wait for the condition on every trip.

        Args:
            is_sealed: Keep the compiler from merging the step with the code around it, so that it computes the same
                in loops of all lengths.
        """
        seal: Callable[[Any], Any] = jax.lax.optimization_barrier if is_sealed else lambda arrays: arrays

        def steps(changed: Arrays, unchanged: Arrays, columns: Arrays, where: jax.Array) -> tuple[Arrays, Arrays]:
            def body(changed: Arrays, given: tuple[Arrays, jax.Array]) -> tuple[Arrays, Arrays]:
                changed, (batch, index) = seal((changed, given))
                return seal(self._step(self._jaxpr, changed, unchanged, batch, index))

            if length > 1:
                return jax.lax.scan(body, changed, (columns, where + jnp.arange(length, dtype=jnp.int32)))
            changed, rows = body(changed, (columns, where))
            return changed, [row[None] for row in rows]

        return steps

    def unpack(self, results: list[tuple[Arrays, int, int]]) -> Output:
        """Waits for dispatches, each given as `(buffers, start, stop)`. Returns those rows' outputs, stacked."""
        leaves: list[Any] = [None] * len(self._outputs)
        count = len(results[0][0])
        fetched = _arrays.fetched([buffer for buffers, _, _ in results for buffer in buffers])
        for place, group in enumerate(self._groups):
            parts = zip(fetched[place::count], results, strict=True)
            rows = np.concatenate([buffer[start:stop] for buffer, (_, start, stop) in parts])
            for column, i in enumerate(group):
                leaves[i] = rows[:, column]
        return jax.tree.unflatten(self._output_structure, leaves)

    def _step(
        self, jaxpr: ClosedJaxpr, changed: Arrays, unchanged: Arrays, batch: Arrays, index: jax.Array
    ) -> tuple[Arrays, Arrays]:
        by_index = dict(zip(self.changed + self.unchanged, changed + unchanged, strict=True))
        state = [by_index[i] for i in range(self._num_leaves)]
        if self._trains:
            index = jnp.zeros((), jnp.int32)
        results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *state, *batch, index)
        outputs = [_typed_as(output, PartitionSpec()) for output in results[self._num_leaves :]]
        rows = [jnp.stack([outputs[i] for i in group]) for group in self._groups]
        changed = [_typed_as(results[i], jax.typeof(state[i]).sharding.spec) for i in self.changed]
        # Without outputs, the host still needs something to wait on that is not donated.
        return changed, rows or [index]

    def _buffers(self, capacity: int) -> Arrays:
        buffers = []
        for group in self._groups:
            first = self._outputs[group[0]]
            buffers.append(jnp.zeros((capacity, len(group), *first.shape), first.dtype))
        return buffers or [jnp.zeros(capacity, jnp.int32)]


def _write_row(buffer: jax.Array, new: jax.Array, row: jax.Array) -> jax.Array:
    mesh = jax.typeof(new).sharding.mesh
    if mesh.explicit_axes and mesh != jax.typeof(buffer).sharding.mesh:  # Only the batches have brought it along.
        buffer = jax.sharding.reshard(buffer, jax.NamedSharding(mesh, PartitionSpec()))
    return jax.lax.dynamic_update_index_in_dim(buffer, new, row, axis=0, allow_negative_indices=False)


def _typed_as(array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """A split over Explicit axes is part of an array's type, which a loop's carry and buffers must keep."""
    sharding = jax.typeof(array).sharding
    if sharding.spec == spec or not (any(sharding.spec) or any(spec)):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def cpu_loop_options(changed: Arrays) -> dict[str, Any]:
    """Returns the compiler's options for a loop that rewrites these arrays."""
    # Without this, XLA copies most weights on every trip.
    wanted: dict[str, Any] = {"xla_cpu_copy_insertion_use_region_analysis": True}
    if len(changed) > 64 and _arrays.bytes_of(changed) < 1024 * len(changed):
        # XLA makes one kernel of a loop over few bytes. With hundreds of arrays, that takes minutes to compile.
        wanted["xla_disable_hlo_passes"] = "small-while-loop-hoisting"
    return {name: value for name, value in wanted.items() if _xla_knows(name, value)}


@functools.cache
def _xla_knows(name: str, value: str | bool) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
