"""Traces a step once, and builds from that trace the function that runs a window of steps."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp

from jaxloop._engine.executors import LARGE_STATE_BYTES
from jaxloop._jaxpr import _channels_last
from jaxloop._jaxpr._cost import Work
from jaxloop._util import _arrays, _states
from jaxloop._util._arrays import bytes_of
from jaxloop.outputs import flatten_outputs
from jaxloop.step import BaseStep

_MOST_STEPS = 100
# A CPU gains nothing from a window that has left its cache. An accelerator pays more for each transfer.
_WINDOW_BYTES = {"cpu": 12 * 2**20}
_ACCELERATOR_WINDOW_BYTES = 32 * 2**20

_read = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_write = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class Program:
    """A step, traced for one form of state and batch.

    Attributes:
        changed: The indices of the state's leaves that the step writes. Only those are carried and returned.
        row_bytes: The size of one step's batch and outputs.
        is_pure: Whether running it has no effect but its results: no print, no callback.
        work: The work in one step.
    """

    def __init__(self, step: BaseStep, state: Any, batch: Any, constrain: Callable[[Any], Any]) -> None:
        """Traces `step` for the shapes in `state` and `batch`."""

        def one(state: Any, batch: Any, index: Any) -> tuple[Any, Any]:
            state, outputs = step._run_checked(state, constrain(batch), index)
            return state, flatten_outputs(outputs)

        index = jax.ShapeDtypeStruct((), jnp.int32)
        self._traced, (_, outputs) = jax.make_jaxpr(one, return_shape=True)(state, batch, index)
        jaxpr = self._traced.jaxpr
        self.work = step._counters.note_work(Work(lambda: self._traced))
        self._state = jax.tree.leaves(state)
        self._structure: Any = jax.tree.structure(state)
        self._batch_bytes = bytes_of(batch)
        self._outputs, self._output_structure = jax.tree.flatten(outputs)
        self.row_bytes = self._batch_bytes + bytes_of(self._outputs)
        self.changed = [i for i in range(len(self._state)) if jaxpr.outvars[i] is not jaxpr.invars[i]]
        self.is_pure = not jaxpr.effects
        self.unchanged = sorted(set(range(len(self._state))).difference(self.changed))
        # Every result of a call costs time, so the scalars of one dtype share a buffer.
        groups = collections.defaultdict(list)
        for i, leaf in enumerate(self._outputs):
            groups[i if leaf.shape else str(leaf.dtype)].append(i)
        self._groups = list(groups.values())

    def steps_per_call(self, platform: str, bytes_a_device: list[int], shards: int) -> int:
        """The "auto" rule. It reads only the program and its layout, so that every run and process decides alike."""
        if sum(bytes_a_device[i] for i in self.changed) > LARGE_STATE_BYTES:
            return 1  # Such a step takes far longer than its dispatch, and a loop would copy the state.
        budget = _WINDOW_BYTES.get(platform, _ACCELERATOR_WINDOW_BYTES)
        return max(1, min(_MOST_STEPS, budget // max(1, self._batch_bytes // shards + bytes_of(self._outputs))))

    def function(self, capacity: int, platform: str, looks_for_nans: bool) -> Callable[..., Any]:
        """Returns `(changed, unchanged, columns, span) -> (changed, (buffers, has_nans))`.

        `span` holds the first row, the end, and the batch index of row 0. As those are not part of the
        program, one executable serves every length, and results do not depend on where a loop was cut.
        """

        traced = _channels_last.channels_last(self._traced) if capacity > 1 and platform == "cpu" else self._traced
        step = functools.partial(self._step, jax.extend.core.jaxpr_as_fun(traced))

        def steps(changed: list[Any], unchanged: list[Any], columns: list[Any], span: Any) -> Any:
            def body(row: Any, carry: Any) -> Any:
                batch = [_read(column, row) for column in columns]
                changed, rows = step(carry[0], unchanged, batch, span[2] + row)
                return changed, [_write(buffer, new, row) for buffer, new in zip(carry[1], rows, strict=True)]

            if capacity == 1:
                changed, rows = step(changed, unchanged, columns, span[2])
                return changed, ([row[None] for row in rows], None)
            buffers = [jnp.zeros((capacity, *shape), dtype) for shape, dtype in self._row_types()]
            changed, buffers = jax.lax.fori_loop(span[0], span[1], body, (changed, buffers))
            return changed, (buffers, self._nan_flags(changed, unchanged) if looks_for_nans else None)

        return steps

    def _nan_flags(self, changed: list[Any], unchanged: list[Any]) -> jax.Array | None:
        try:
            params = _states.inexact_params(self._structure.unflatten(self._whole(changed, unchanged)))
        except Exception:  # `params` may be a property that needs values. The guard then reads it on the host.
            return None
        return _states.nan_flags(params)

    def unpack(self, buffers: list[jax.Array], start: int, stop: int) -> dict[str, Any]:
        """Waits for a call. Returns the outputs of rows `start` to `stop` by name, stacked."""
        leaves: list[Any] = [None] * len(self._outputs)
        for group, buffer in zip(self._groups, _arrays.fetched(buffers), strict=False):
            rows = buffer[start:stop].copy()
            for column, i in enumerate(group):
                leaves[i] = rows[:, column]
        return jax.tree.unflatten(self._output_structure, leaves)

    def _row_types(self) -> list[tuple[tuple[int, ...], Any]]:
        firsts = [(len(group), self._outputs[group[0]]) for group in self._groups]
        return [((size, *leaf.shape), leaf.dtype) for size, leaf in firsts] or [((), jnp.int32)]

    def _whole(self, changed: list[Any], unchanged: list[Any]) -> list[Any]:
        state = dict(zip(self.changed + self.unchanged, changed + unchanged, strict=True))
        return [state[i] for i in sorted(state)]

    def _step(self, run: Any, changed: list[Any], unchanged: list[Any], batch: list[Any], index: Any) -> Any:
        results = run(*self._whole(changed, unchanged), *batch, index)
        outputs = results[len(self._state) :]
        rows = [jnp.stack([outputs[i] for i in group]) for group in self._groups]
        # Without outputs, the host still needs something to wait on that is not donated.
        return [results[i] for i in self.changed], rows or [index]
