"""Traces a step once, and builds from that trace the function that runs a chunk of steps."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._jaxpr import _channels_last, _inspect
from jaxloop._jaxpr._cost import Work
from jaxloop._state import _finite, _states
from jaxloop._util import _arrays
from jaxloop.outputs import flatten_outputs
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output, State

_MOST_STEPS = 100
# A CPU gains nothing from a chunk that has left its cache. An accelerator pays more for each transfer.
_CPU_CHUNK_BYTES = 12 * 2**20
_ACCELERATOR_CHUNK_BYTES = 32 * 2**20
# About the work that an accelerator does while the host dispatches one call.
_CHEAP_STEP_FLOPS = 2 * 10**10

Leaves = list[jax.Array]

_read_row = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_write_row = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class TracedStep:
    """A step, traced for the shapes of one state and one batch.

    Attributes:
        changed: The indices of the state's leaves that the step writes. Only those are carried and returned.
        unchanged: The indices of the others.
        partly_changed: Those of `changed` in which it only replaces some entries.
        output_types: Equal for two steps whose outputs can be stacked together.
        row_bytes: The size of one step's batch and outputs.
        is_pure: Whether running it has no effect but its results: no print, no callback.
        work: The work in one step.
        checksum: Differs once the step has been changed.
    """

    def __init__(self, program: StepProgram, state: State, batch: Batch, constrain: Callable[[Batch], Batch]) -> None:
        def step(state: State, batch: Batch, index: jax.Array) -> tuple[State, Output]:
            assert program.fn is not None
            state, outputs = program.fn(state, constrain(batch), index)
            return state, flatten_outputs(outputs)

        index = jax.ShapeDtypeStruct((), jnp.int32)
        traced, (_, outputs) = jax.make_jaxpr(step, return_shape=True)(state, batch, index)
        self._jaxpr = traced
        self._params_of = program.params_of
        self._structure: Any = jax.tree.structure(state)
        self._num_leaves = len(jax.tree.leaves(state))
        self._outputs, self._output_structure = jax.tree.flatten(outputs)
        self.output_types = (self._output_structure, [(leaf.shape, leaf.dtype) for leaf in self._outputs])
        self._batch_bytes = _arrays.bytes_of(batch)
        self.row_bytes = self._batch_bytes + _arrays.bytes_of(self._outputs)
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
        # Every result of a call costs time, so the scalars of one dtype share a buffer.
        groups = collections.defaultdict(list)
        for i, leaf in enumerate(self._outputs):
            groups[i if leaf.shape else str(leaf.dtype)].append(i)
        self._groups = list(groups.values())

    def steps_per_call(self, platform: str, bytes_per_device: list[int], shards: int) -> int:
        """The "auto" rule. It reads only the program and its placement, so every run and process decides alike."""
        if platform != "cpu" and not self._is_cheap(bytes_per_device, shards):
            return 1  # The host may have to wait for each trip of a loop there, and could not read ahead.
        budget = _CPU_CHUNK_BYTES if platform == "cpu" else _ACCELERATOR_CHUNK_BYTES
        bytes_per_step = self._batch_bytes // shards + _arrays.bytes_of(self._outputs)
        return max(1, min(_MOST_STEPS, budget // max(1, bytes_per_step)))

    def _is_cheap(self, bytes_per_device: list[int], shards: int) -> bool:
        written = sum(bytes_per_device[i] for i in self.changed if i not in self.partly_changed)
        return written <= _states.LARGE_STATE_BYTES and self.work.flops <= _CHEAP_STEP_FLOPS * shards

    def loop(self, capacity: int, platform: str, checks_nans: bool) -> Callable[..., Any]:
        """Returns `(changed, unchanged, columns, span) -> (changed, (buffers, has_nans))`.

        `span` holds the first row, the end, and the batch index of row 0. As those are not part of the
        program, one executable serves every length, and results do not depend on where a loop was cut.
        """
        jaxpr = self._jaxpr
        if capacity > 1 and platform == "cpu":
            jaxpr = _channels_last.channels_last(jaxpr)

        def step(changed: Leaves, unchanged: Leaves, batch: Leaves, index: jax.Array) -> tuple[Leaves, Leaves]:
            results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *self._joined(changed, unchanged), *batch, index)
            outputs = results[self._num_leaves :]
            rows = [jnp.stack([outputs[i] for i in group]) for group in self._groups]
            # Without outputs, the host still needs something to wait on that is not donated.
            return [results[i] for i in self.changed], rows or [index]

        def steps(changed: Leaves, unchanged: Leaves, columns: Leaves, span: jax.Array) -> Any:
            if capacity == 1:
                changed, rows = step(changed, unchanged, columns, span[2])
                return changed, ([row[None] for row in rows], None)

            def body(row: jax.Array, carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
                changed, buffers = carry
                batch = [_read_row(column, row) for column in columns]
                changed, rows = step(changed, unchanged, batch, span[2] + row)
                return changed, [_write_row(buffer, new, row) for buffer, new in zip(buffers, rows, strict=True)]

            changed, buffers = jax.lax.fori_loop(span[0], span[1], body, (changed, self._buffers(capacity)))
            has_nans = self._nan_flags(changed, unchanged) if checks_nans else None
            return changed, (buffers, has_nans)

        return steps

    def unpack(self, results: list[tuple[Leaves, int, int]]) -> Output:
        """Waits for calls, each given as `(buffers, start, stop)`. Returns those rows' outputs by name, stacked."""
        leaves: list[Any] = [None] * len(self._outputs)
        count = len(results[0][0])
        fetched = _arrays.fetched([buffer for buffers, _, _ in results for buffer in buffers])
        for place, group in enumerate(self._groups):
            parts = zip(fetched[place::count], results, strict=True)
            rows = np.concatenate([buffer[start:stop] for buffer, (_, start, stop) in parts])
            for column, i in enumerate(group):
                leaves[i] = rows[:, column]
        return jax.tree.unflatten(self._output_structure, leaves)

    def _buffers(self, capacity: int) -> Leaves:
        buffers = []
        for group in self._groups:
            first = self._outputs[group[0]]
            buffers.append(jnp.zeros((capacity, len(group), *first.shape), first.dtype))
        return buffers or [jnp.zeros(capacity, jnp.int32)]

    def _nan_flags(self, changed: Leaves, unchanged: Leaves) -> jax.Array | None:
        try:
            watched = _finite.watched(self._structure.unflatten(self._joined(changed, unchanged)), self._params_of)
        except Exception:  # `params` may be a property that needs values. The guard then reads it on the host.
            return None
        return _finite.traced_bad_flags(watched)

    def _joined(self, changed: Leaves, unchanged: Leaves) -> Leaves:
        by_index = dict(zip(self.changed + self.unchanged, changed + unchanged, strict=True))
        return [by_index[i] for i in sorted(by_index)]


def cpu_loop_options(changed: Leaves) -> dict[str, Any]:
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
