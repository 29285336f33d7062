"""Compiles a step for one batch at a time, through its partitioner."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from absl import logging

from jaxloop._state import _batches, _states, _static
from jaxloop._util import _arrays, _settings
from jaxloop.distributed import Coordinator
from jaxloop.partition import Partitioner
from jaxloop.step import _weights
from jaxloop.step._counters import StepCounters
from jaxloop.step._weights import Nested, StepFn
from jaxloop.types import Batch, Output, State

IndexedStepFn: TypeAlias = Callable[[State, Batch, int | jax.Array], tuple[State, Any]]


class CompiledStep:
    """A step's executables for one set of options for `jax.jit`.

    Attributes:
        jit_options: Those options.
        cache: The executables, this object's and those of loops.
    """

    def __init__(
        self, fn: IndexedStepFn, partitioner: Partitioner, counters: StepCounters, jit_options: dict[str, Any]
    ) -> None:
        self.jit_options = jit_options
        self.cache: dict[Hashable, Any] = {}
        self._fn = fn
        self._partitioner = partitioner
        self._counters = counters
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def __call__(
        self, state: State, batch: Batch, index: int, donate: bool, is_global: bool
    ) -> tuple[State, Nested, Output]:
        """Returns the state, the outputs as user code sees them, and the averages and skips with their types."""
        batch = _batches.as_arrays(batch)
        placed = place_batch(self._partitioner, batch, is_global)
        visible = state
        state = _static.hidden(visible)
        has_static_leaves = state is not visible
        state = _states.as_arrays(state)
        if self._partitioner.mesh is None:
            state = _committed_alike(state, placed)
        is_indexed = bool(index) and hasattr(state, "step") and hasattr(state, "replace")
        if is_indexed:
            # A partitioner compiles functions of exactly two arguments, so the index travels with the step.
            state = state.replace(step=_with_index(state.step, index))
        traces = self._counters.traces
        started = time.perf_counter()
        if placed is None and batch is not None:
            compiled = self._for_unsplit_batches(is_indexed, state)
        else:
            compiled = self.partitioned(is_indexed, donate)
            batch = placed
        with _settings.as_asked():
            state, (outputs, typed, token) = compiled(state, batch)
        if self._counters.traces != traces:
            _static.check_nothing_is_tied(visible)
            self._counters.note_compilation(time.perf_counter() - started)
        self._limit_calls_in_flight(token)
        return _static.shown(state) if has_static_leaves else state, outputs, typed

    def partitioned(self, is_indexed: bool, donate: bool) -> StepFn:
        key = (is_indexed, donate)
        if key not in self.cache:
            options = {"donate_argnums": 0} if donate else {}
            self.cache[key] = self._partitioner.partition(self._one_step(is_indexed), **(options | self.jit_options))
        return self.cache[key]

    def _for_unsplit_batches(self, is_indexed: bool, state: State) -> StepFn:
        """Compiles the step for a batch of which every device gets all rows. The state stays laid out as it is."""
        leaves, structure = jax.tree.flatten(state)
        shardings = tuple(leaf.sharding if leaf.committed else None for leaf in leaves)
        key = ("unsplit", is_indexed, structure, shardings)
        if key not in self.cache:
            logging.warning("A batch's rows do not divide among the devices, so each device runs all of them.")
            state_shardings = jax.tree.unflatten(structure, shardings)
            self.cache[key] = jax.jit(self._one_step(is_indexed), out_shardings=(state_shardings, None))
        compiled = self.cache[key]
        mesh = self._partitioner.mesh

        def call(state: State, batch: Batch) -> tuple[State, Any]:
            with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
                return compiled(state, batch)

        return call

    def _one_step(self, is_indexed: bool) -> StepFn:
        def step(state: State, batch: Batch) -> tuple[State, tuple[Nested, Output, jax.Array]]:
            index = 0
            if is_indexed:
                index = state.step[1]
                state = state.replace(step=state.step[0])
            state, outputs = self._fn(state, batch, index)
            token = jnp.zeros(())  # Something to wait on that is never donated.
            return state, (_weights.as_scalars(outputs), _weights.typed_entries(outputs), token)

        return step

    def _limit_calls_in_flight(self, token: object) -> None:
        if isinstance(token, jax.core.Tracer) or not isinstance(token, jax.Array):
            return
        if token.sharding.num_devices > 1:
            self._in_flight.append(token)
            if len(self._in_flight) > _arrays.MOST_CALLS_IN_FLIGHT:
                self._in_flight.popleft().block_until_ready()


def place_batch(partitioner: Partitioner, batch: Batch, is_global: bool) -> Batch | None:
    """Returns None for a batch that the partitioner cannot place, since its rows do not divide."""
    if not is_global or _batches.is_global(batch):
        try:
            return partitioner.shard_batch(batch)
        except ValueError as error:
            if Coordinator().active or not re.search("divisible|evenly divide", str(error)):
                raise
    return partitioner.shard_global_batch(batch)


def _committed_alike(state: State, batch: Batch) -> State:
    leaves, structure = jax.tree.flatten(state)
    others = jax.tree.leaves(batch)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (*leaves, *others)):
        return state
    committed = _arrays.committed_alike(leaves, others)
    return state if committed is leaves else jax.tree.unflatten(structure, committed)


@_arrays.jit
def _with_index(step: jax.Array, index: int) -> jax.Array:
    return jnp.stack([step, jnp.full_like(step, index)])
