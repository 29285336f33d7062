"""Runs several steps in one compiled call."""

import collections
import contextlib
import functools
import math
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _batches, _states, _static
from jaxloop._util import _arrays, _tree
from jaxloop.loop._chunk import BatchSignature, Block, Chunk
from jaxloop.loop._executor import Call, EarlyCall, Executor, distinct
from jaxloop.loop._traced import TracedStep, cpu_loop_options
from jaxloop.partition import Placement
from jaxloop.step import StepProgram
from jaxloop.types import Batch, State

_BYTES_IN_FLIGHT = 48 * 2**20
# A batch is tried in each block of its chunk in turn.
_MOST_BLOCKS = 16
# With this many changes of shape in a call, it pays to compile each shape again, to overwrite the states in between.
_SPANS_WORTH_DONATING = 32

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
    most_steps = math.inf
    can_donate = True
    is_pure = True

    def __init__(
        self, program: StepProgram, placement: Placement, steps_per_call: int | None, checks_nans: bool
    ) -> None:
        super().__init__(program)
        self._placement = placement
        self._steps_per_call = steps_per_call
        self._checks_nans = checks_nans
        self._structure: Any = None
        self._has_static_leaves = False
        self._types: list[object] = []
        self._handed_out: list[weakref.ref[jax.Array]] = []
        self._plans: dict[BatchSignature, _Plan | None] = {}
        self._has_run: set[TracedStep] = set()
        self._buffer_indices: set[int] = set()
        self._last_results: collections.deque[jax.Array] = collections.deque(maxlen=_arrays.MOST_CALLS_IN_FLIGHT)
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
        leaves, structure = jax.tree.flatten(_static.hidden(state) if self._has_static_leaves else state)
        if self._handed_out and structure == self._structure:
            handed_out = [reference() for reference in self._handed_out]
            if _identical(handed_out, leaves):
                return leaves
        return None

    def _placed_leaves(self, state: State) -> Leaves:
        _static.check_nothing_is_tied(state)
        compiled_part = _static.hidden(state)
        self._has_static_leaves = compiled_part is not state
        leaves, structure = jax.tree.flatten(_states.as_arrays(compiled_part))
        leaves = self._placement.place_state(structure, leaves)
        types: list[object] = [leaf.aval for leaf in leaves]
        if self._structure is None or structure != self._structure or types != self._types:
            self._structure = structure
            self._types = types
            self._plans = {}
            self._handed_out = []
            self._shapes = tuple(map(shape_of, leaves))
            self._platform = self._placement.platform(leaves)
            self._bytes_per_device = list(map(_arrays.bytes_per_device, leaves))
            self._is_small = sum(self._bytes_per_device) <= _states.SMALL_STATE_BYTES
            self._is_offloaded = any(map(_arrays.is_in_host_memory, leaves))
            self._buffer_indices = set()
            self.rewritten_bytes = 0
        return leaves

    def state(self, carry: Leaves) -> State:
        self._handed_out = [weakref.ref(leaf) for leaf in carry]
        return self.freeze(carry)()

    def freeze(self, carry: Leaves) -> Callable[[], State]:
        unflatten = functools.partial(self._structure.unflatten, carry)
        return (lambda: _static.shown(unflatten())) if self._has_static_leaves else unflatten

    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        signature = BatchSignature.of(batch, is_global or _batches.is_global(batch))
        plan = self._plan(signature, batch)
        return Chunk(Block(signature, plan.capacity if plan else 1, batch), signature.is_global)

    def add_signature(self, chunk: Chunk, batch: Batch) -> bool:
        if self._has_peers or len(chunk.blocks) == _MOST_BLOCKS or chunk.blocks[0].signature is None:
            return False
        signature = BatchSignature.of(batch, is_global=False)
        plan = self._plans.get(signature)
        first = self._plans.get(chunk.blocks[0].signature)
        # A first compilation may fail or take minutes, which must not happen in the middle of a call.
        if plan is None or first is None or plan.traced not in self._has_run:
            return False
        if plan.capacity <= chunk.size or plan.traced.output_types != first.traced.output_types:
            return False
        chunk.add_block(signature, plan.capacity, batch)
        return True

    def can_run(self, chunk: Chunk) -> bool:
        return all(block.signature is not None and self._plan_for(block) is not None for block in chunk.blocks)

    def place(self, chunk: Chunk) -> None:
        if chunk.blocks[0].signature is None:  # It was read under `jax.disable_jit()`.
            chunk.restack(BatchSignature.of(chunk.batch(0), chunk.is_global), capacity=1)
        for block in chunk.blocks:
            plan = self._plan_for(block) if block.placed is None else None
            if plan is not None:
                count = block.size if block.capacity > 1 else None
                placed = self._placement.place_batches(plan.spec, block.columns(plan.paths), count, chunk.is_global)
                block.set_placed(placed)

    def rewritten(self, carry: Leaves, chunk: Chunk) -> Sequence[int]:
        self.place(chunk)
        return sorted({i for block in chunk.blocks for i in self._traced_for(block).changed})

    def buffers(self, carry: Leaves) -> Leaves:
        return [carry[i] for i in self._buffer_indices]

    def call(self, carry: Leaves, chunk: Chunk, row: int, steps: int, index: int = 0, donate: bool = False) -> Call:
        self.place(chunk)
        started = time.perf_counter()
        cache = self.program.cache
        checks_nans = self._checks_nans and self._is_small
        carry = distinct(carry) if donate else list(carry)
        has_compiled = False
        results: list[tuple[Leaves, int, int]] = []
        work = []
        spans = chunk.spans(row, steps)
        written: set[int] = set()
        with self._placement.context():
            for block, start, stop in spans:
                traced = self._traced_for(block)
                changed = [carry[i] for i in traced.changed]
                unchanged = [carry[i] for i in traced.unchanged]
                in_place = donate or (len(spans) >= _SPANS_WORTH_DONATING and written.issuperset(traced.changed))
                key = (traced, block.capacity, in_place, checks_nans)
                if key not in cache:
                    cache[key] = self._jit(traced, block.capacity, changed, in_place, checks_nans)
                    has_compiled = True
                if results:
                    self._wait_for_room()
                span = np.array([start, stop, 0 if self.program.trains else index - start], np.int32)
                changed, (buffers, has_nans) = cache[key](changed, unchanged, block.placed, span)
                for i, leaf in zip(traced.changed, changed, strict=True):
                    carry[i] = leaf
                written.update(traced.changed)
                index += stop - start
                results.append((buffers, start, stop))
                work.append((traced.work, stop - start))
                self._last_results.append(buffers[0])
                self._has_run.add(traced)
        dispatched = self._dispatch_time(started, has_compiled)
        if has_compiled:
            self.program.counters.note_compilation(self.compile_seconds - self._reported_seconds)
            self._reported_seconds = self.compile_seconds

        bytes_per_call = block.capacity * traced.row_bytes + (0 if donate else self.rewritten_bytes)
        self.most_in_flight = max(2, min(_arrays.MOST_CALLS_IN_FLIGHT, _BYTES_IN_FLIGHT // max(1, bytes_per_call)))
        while len(self._last_results) > self.most_in_flight:
            self._last_results.popleft()
        return Call(carry, functools.partial(traced.unpack, results), buffers[0], dispatched, work, has_nans)

    def _wait_for_room(self) -> None:
        """The pipeline bounds its calls. One that runs several blocks must bound its own parts."""
        if len(self._last_results) >= self.most_in_flight:
            with contextlib.suppress(RuntimeError, ValueError):  # Whoever fetches its outputs meets a call's failure.
                self._last_results.popleft().block_until_ready()

    def start_early(self, carry: Leaves, chunk: Chunk, steps: int) -> None:
        if not (self.is_pure and self._early_call_pays) or chunk.capacity == 1:
            return
        # Tracing for a signature that has not been seen may fail, and that is for the loop that gets there.
        if all(block.signature in self._plans and block.placed is not None for block in chunk.blocks):
            self.early = EarlyCall(carry, chunk, chunk.cursor, steps, self.call(carry, chunk, chunk.cursor, steps))

    def take_early(self, carry: Leaves, chunk: Chunk, steps: int) -> Call | None:
        early = self.early
        self.early = None
        if early is None or (early.chunk, early.row, early.steps) != (chunk, chunk.cursor, steps):
            return None
        return early.call if _identical(early.given, carry) else None

    def _jit(
        self, traced: TracedStep, capacity: int, changed: Leaves, donate: bool, checks_nans: bool
    ) -> Callable[..., Any]:
        options: dict[str, Any] = {}
        if donate:
            options["donate_argnums"] = 0
        if capacity > 1 and self._platform == "cpu":
            options["compiler_options"] = cpu_loop_options(changed)
        return self._placement.jit(traced.loop(capacity, self._platform, checks_nans), changed, **options)

    def _plan_for(self, block: Block) -> _Plan | None:
        assert block.signature is not None
        return self._plans.get(block.signature) or self._plan(block.signature, block.batch(0))

    def _traced_for(self, block: Block) -> TracedStep:
        plan = self._plan_for(block)
        assert plan is not None
        return plan.traced

    def _plan(self, signature: BatchSignature, batch: Batch) -> _Plan | None:
        """Returns None for local batches that must first be put together on the host."""
        if signature not in self._plans:
            started = time.perf_counter()
            spec = jax.tree.map(shape_of, _batches.as_arrays(batch))
            if not signature.is_global:
                spec = self._placement.global_spec(spec)
            must_be_joined = spec is None and batch is not None
            self._plans[signature] = None if must_be_joined else self._new_plan(spec, signature.is_global)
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
        self.checksums.add(traced.checksum)
        self.is_pure = self.is_pure and traced.is_pure
        self.rewritten_bytes = max(self.rewritten_bytes, sum(self._bytes_per_device[i] for i in traced.changed))
        self._buffer_indices.update(
            i for i in traced.partly_changed if self._bytes_per_device[i] > _states.SMALL_STATE_BYTES
        )
        capacity = self._steps_per_call
        if capacity is None and self._is_offloaded:
            capacity = 1  # What is in the host's memory would stay on the devices for the whole of a call.
        if capacity is None:
            capacity = traced.steps_per_call(self._platform, self._bytes_per_device, placement.shards)
        return _Plan(traced, spec, [path for path, _ in _tree.named_leaves(spec)], capacity)


def _identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return all(map(operator.is_, these, those))
