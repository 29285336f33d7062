"""Runs several steps in one compiled call."""

import functools
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._jaxpr._recompile import shape_of
from jaxloop._util import _arrays, _batches, _states, _tree
from jaxloop.loop._chunk import BatchSignature, Chunk
from jaxloop.loop._executor import LARGE_STATE_BYTES, Call, EarlyCall, Executor, distinct
from jaxloop.loop._traced import TracedStep, cpu_loop_options
from jaxloop.partition import Placement
from jaxloop.step import StepProgram
from jaxloop.types import Batch, State

# With jax 0.10, some 40 calls with collectives in flight deadlock on a CPU.
_MOST_IN_FLIGHT = 16
_BYTES_IN_FLIGHT = 48 * 2**20

Leaves = list[jax.Array]


class _Plan(NamedTuple):
    """All that follows from the shapes of the state and of the batch."""

    traced: TracedStep
    spec: Batch
    paths: list[str]
    capacity: int


class FusedExecutor(Executor):
    """Runs rows of a chunk in one compiled loop. Its carry is the list of the state's leaves."""

    reads_ahead = True

    def __init__(
        self, program: StepProgram, placement: Placement, steps_per_call: int | None, donates: bool, checks_nans: bool
    ) -> None:
        super().__init__(program, donates)
        self._placement = placement
        self._steps_per_call = steps_per_call
        self._checks_nans = checks_nans
        self._structure: Any = None
        self._types: list[object] = []
        self._handed_out: list[weakref.ref[jax.Array]] = []
        self._plans: dict[BatchSignature, _Plan | None] = {}
        self._reported_seconds = 0.0
        self._early_call_pays = True

    def enter(self, state: State) -> Leaves:
        leaves = self._unchanged_leaves(state)
        if leaves is not None:
            self._early_call_pays = True
            return leaves
        if self.early is not None:
            # The user changes the state between loops, so each early call would be wasted.
            self._early_call_pays = False
            self.early = None
        return self._placed_leaves(state)

    def reenter(self, state: State) -> Leaves:
        leaves = self._unchanged_leaves(state)
        return self._placed_leaves(state) if leaves is None else leaves

    def _unchanged_leaves(self, state: State) -> Leaves | None:
        """Checking the leaves costs more than a small step, so those that come back as they left are spared."""
        leaves, structure = jax.tree.flatten(state)
        if self._handed_out and structure == self._structure:
            handed_out = [reference() for reference in self._handed_out]
            if _identical(handed_out, leaves):
                return leaves
        return None

    def _placed_leaves(self, state: State) -> Leaves:
        leaves, structure = jax.tree.flatten(_states.as_arrays(state))
        leaves = self._placement.place_state(structure, leaves)
        types: list[object] = [leaf.aval for leaf in leaves]
        if self._structure is None or structure != self._structure or types != self._types:
            self._structure = structure
            self._types = types
            self._plans = {}
            self._handed_out = []
            self._shapes = tuple(map(shape_of, leaves))
            self._state_bytes = _arrays.bytes_of(self._shapes)
            self._platform = self._placement.platform(leaves)
            self._bytes_per_device = list(map(_bytes_per_device, leaves))
            self.state_is_large = sum(self._bytes_per_device) > LARGE_STATE_BYTES
        return distinct(leaves) if self.donates else leaves

    def state(self, carry: Leaves) -> State:
        self._handed_out = [weakref.ref(leaf) for leaf in carry]
        return self._structure.unflatten(carry)

    def freeze(self, carry: Leaves) -> Callable[[], State]:
        return functools.partial(self._structure.unflatten, carry)

    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        signature = BatchSignature.of(batch, is_global or _batches.is_global(batch))
        plan = self._plan(signature, batch)
        chunk = Chunk(signature, plan.capacity if plan else 1)
        chunk.add(batch)
        return chunk

    def can_run(self, chunk: Chunk) -> bool:
        return chunk.signature is not None and self._plan_for(chunk) is not None

    def place(self, chunk: Chunk) -> None:
        if chunk.signature is None:  # It was read under `jax.disable_jit()`.
            chunk.restack(BatchSignature.of(chunk.batch(0), chunk.is_global), capacity=1)
        if chunk.placed is not None:
            return
        plan = self._plan_for(chunk)
        if plan is not None:
            count = chunk.size if chunk.capacity > 1 else None
            columns = chunk.columns(plan.paths)
            chunk.set_placed(self._placement.place_batches(plan.spec, columns, count, chunk.is_global))

    def call(self, carry: Leaves, chunk: Chunk, row: int, steps: int, index: int = 0) -> Call:
        self.place(chunk)
        plan = self._plan_for(chunk)
        assert plan is not None
        traced = plan.traced
        checks_nans = self._checks_nans and not self.state_is_large
        key = (traced, chunk.capacity, self.donates, checks_nans)
        cache = self.program.cache
        is_new = key not in cache
        started = time.perf_counter()
        changed = [carry[i] for i in traced.changed]
        unchanged = [carry[i] for i in traced.unchanged]
        first_index = 0 if self.program.trains else index - row
        span = np.array([row, row + steps, first_index], np.int32)
        with self._placement.context():
            if is_new:
                cache[key] = self._jit(traced, chunk.capacity, changed, checks_nans)
            changed, (buffers, has_nans) = cache[key](changed, unchanged, chunk.placed, span)
        dispatched = self._dispatch_time(started, compiled=is_new)
        if is_new:
            self.program.counters.note_compilation(self.compile_seconds - self._reported_seconds)
            self._reported_seconds = self.compile_seconds

        bytes_per_call = chunk.capacity * traced.row_bytes + (0 if self.donates else self._state_bytes)
        self.most_in_flight = max(2, min(_MOST_IN_FLIGHT, _BYTES_IN_FLIGHT // max(1, bytes_per_call)))
        carry = list(carry)
        for i, leaf in zip(traced.changed, changed, strict=True):
            carry[i] = leaf
        fetch = functools.partial(traced.unpack, buffers, row, row + steps)
        return Call(carry, fetch, buffers[0], dispatched, traced.work, has_nans)

    def start_early(self, carry: Leaves, chunk: Chunk, steps: int) -> None:
        if self.donates or not self._early_call_pays or chunk.capacity == 1 or chunk.signature is None:
            return
        # Tracing for a signature that has not been seen may fail, and that is for the loop that gets there.
        plan = self._plans.get(chunk.signature)
        if plan is not None and plan.traced.is_pure and chunk.placed is not None:
            self.early = EarlyCall(carry, chunk, chunk.cursor, steps, self.call(carry, chunk, chunk.cursor, steps))

    def take_early(self, carry: Leaves, chunk: Chunk, steps: int) -> Call | None:
        early = self.early
        self.early = None
        if early is None or (early.chunk, early.row, early.steps) != (chunk, chunk.cursor, steps):
            return None
        return early.call if _identical(early.given, carry) else None

    def _jit(self, traced: TracedStep, capacity: int, changed: Leaves, checks_nans: bool) -> Callable[..., Any]:
        options: dict[str, Any] = {}
        if self.donates:
            options["donate_argnums"] = 0
        if capacity > 1 and self._platform == "cpu":
            options["compiler_options"] = cpu_loop_options(changed)
        return self._placement.jit(traced.loop(capacity, self._platform, checks_nans), changed, **options)

    def _plan_for(self, chunk: Chunk) -> _Plan | None:
        assert chunk.signature is not None
        return self._plans.get(chunk.signature) or self._plan(chunk.signature, chunk.batch(0))

    def _plan(self, signature: BatchSignature, batch: Batch) -> _Plan | None:
        """Returns None for local batches that must first be put together on the host."""
        if signature not in self._plans:
            started = time.perf_counter()
            spec = jax.tree.map(shape_of, _batches.as_arrays(batch))
            if not signature.is_global:
                spec = self._placement.global_spec(spec)
            self._plans[signature] = None if spec is None else self._new_plan(spec, signature.is_global)
            self.compile_seconds += time.perf_counter() - started
        return self._plans[signature]

    def _new_plan(self, spec: Batch, is_global: bool) -> _Plan:
        placement = self._placement
        cache = self.program.cache
        key = (self._structure, self._shapes, jax.tree.structure(spec), tuple(jax.tree.leaves(spec)), is_global)
        if key not in cache:
            state = self._structure.unflatten(self._shapes)
            with placement.context():
                cache[key] = TracedStep(self.program, state, spec, lambda batch: placement.constrain(batch, is_global))
        traced = cache[key]
        capacity = self._steps_per_call
        if capacity is None:
            capacity = traced.steps_per_call(self._platform, self._bytes_per_device, placement.shards)
        return _Plan(traced, spec, [path for path, _ in _tree.named_leaves(spec)], capacity)


def _bytes_per_device(leaf: jax.Array) -> int:
    return _arrays.bytes_of(jax.ShapeDtypeStruct(leaf.sharding.shard_shape(leaf.shape), leaf.dtype))


def _identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return all(map(operator.is_, these, those))
