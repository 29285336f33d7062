"""Compiles a step for flat lists of arrays, and runs many steps in each call."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._engine import _planning
from jaxloop._engine._chunk import BatchSignature, Block, Chunk
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._handle import Leaves, Replay, StateHandle
from jaxloop._engine._traced import Arrays, Executable, TracedStep, cpu_loop_options
from jaxloop._engine._tuning import Tuning
from jaxloop._jaxpr import _explicit
from jaxloop._jaxpr._recompile import shape_of
from jaxloop._state import _batches, _states, _static
from jaxloop._util import _arrays, _tree
from jaxloop.partition import Placement
from jaxloop.step import StepProgram
from jaxloop.types import Batch

_UNUSED_INDEX = np.zeros((), np.int32)


class Plan(NamedTuple):
    """All that follows from the shapes of the state and of a batch.

    Attributes:
        spec: The shapes of the global batch.
        paths: The paths of its leaves.
        changed: Where `traced.changed` stand among the state's leaves, which may include functions and settings.
        unchanged: Likewise.
        executables: Its executables so far: by the batches that they take, and by whether they overwrite the state.
    """

    traced: TracedStep
    cut: _planning.Cut
    spec: Batch
    paths: list[str]
    changed: list[int]
    unchanged: list[int]
    executables: dict[tuple[int, bool], Executable]


class CompiledExecutor(Executor):
    """Runs a call as a few compiled loops, or as a tight loop of single steps.

    A call that must leave its state valid copies it once, and overwrites the copy with each dispatch. If it is only a
    few compiled loops on a CPU, each of those returns new arrays instead, which spares a dispatch.
    """

    is_pure = True

    def __init__(self, program: StepProgram, tuning: Tuning, placement: Placement, steps_per_call: int | None) -> None:
        super().__init__(program, tuning)
        self._placement = placement
        self._steps_per_call = steps_per_call
        self._form: tuple[Any, list[Any]] | None = None
        self._left_structure: Any = None
        self._plans: dict[BatchSignature, Plan | None] = {}
        self._buffer_places: set[int] = set()
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._reported_seconds = 0.0
        self._newest: tuple[Any, tuple[Any, ...]] | None = None

    # The state.

    def enter(self, state: StateHandle) -> StateHandle:
        # Checking the leaves costs more than a small step, so those that come back as they left are spared.
        has_left = self._left_structure is not None
        self.was_changed = has_left and not (
            state.structure == self._left_structure and self._has_same_leaves(state.leaves)
        )
        if has_left and not self.was_changed:
            return state
        visible = state.peek()
        _static.check_nothing_is_tied(state.original())
        arrays, structure = jax.tree.flatten(_states.as_arrays(_static.hidden(visible)))
        arrays = self._placement.place_state(structure, arrays)
        leaves, visible_structure = jax.tree.flatten(_static.shown(jax.tree.unflatten(structure, arrays)))
        form = (structure, [array.aval for array in arrays])
        if form != self._form:
            self._learn_form(form, arrays, leaves)
        entered = StateHandle(leaves, visible_structure)
        return state if entered.is_same(state) else entered

    def leave(self, state: StateHandle) -> None:
        self._has_same_leaves = _states.recognizer(state.leaves)
        self._left_structure = state.structure

    def _learn_form(self, form: tuple[Any, list[Any]], arrays: Arrays, leaves: Leaves) -> None:
        self._form = form
        self._shapes = tuple(map(_explicit.type_of, arrays))
        self._places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        self._layout = _planning.Layout(
            self._placement.platform(arrays),
            self._placement.shards,
            list(map(_arrays.bytes_per_device, arrays)),
            any(map(_arrays.is_in_host_memory, arrays)),
        )
        self._plans = {}
        self._copiers = self.program.cache.setdefault(("copies", form[0], self._shapes), {})
        self._has_collectives = self._placement.shards > 1 or any(array.sharding.num_devices > 1 for array in arrays)
        self._buffer_places = set()
        self._left_structure = None
        self.rewritten_bytes = 0

    def rewritten(self, state: StateHandle, chunk: Chunk) -> list[int]:
        return self._plan_of(chunk.blocks[0]).changed

    def buffers(self, state: StateHandle) -> Leaves:
        return [state.leaves[i] for i in self._buffer_places]

    def copied(self, leaves: Leaves, indices: list[int]) -> Leaves:
        with self._placement.context():
            return _with_replaced(leaves, indices, self._copies([leaves[i] for i in indices], indices))

    def _copies(self, arrays: Arrays, indices: list[int]) -> Arrays:
        if not arrays:
            return arrays
        key = tuple(indices)
        if key not in self._copiers:
            self._copiers[key] = self._placement.jit(_copy, arrays)
        return self._copiers[key](arrays)[0]

    # Chunks.

    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        is_global = is_global or (self._has_peers and _batches.is_global(batch))
        return Chunk(Block(*self._stacking_of(batch, is_global), batch), is_global)

    def _stacking_of(self, batch: Batch, is_global: bool) -> tuple[BatchSignature, int]:
        """Returns the signature and the capacity of a block for such batches."""
        signature = BatchSignature.of(batch, is_global, self._keeps_layouts)
        plan = self._plan(signature, batch)
        return signature, plan.cut.capacity if plan else 1

    def add_shape(self, chunk: Chunk, batch: Batch) -> bool:
        if self._has_peers or len(chunk.blocks) == self._tuning.chunk_shapes or chunk.blocks[0].signature is None:
            return False
        signature = BatchSignature.of(batch, is_global=False, keeps_layouts=self._keeps_layouts)
        plan = self._plans.get(signature)
        first = self._plans.get(chunk.blocks[0].signature)
        # A first compilation may fail or take minutes, which must not happen in the middle of a call.
        if plan is None or first is None or not plan.executables or plan.cut.capacity <= chunk.size:
            return False
        if (plan.cut.lengths is None) != (first.cut.lengths is None):
            return False
        if plan.changed != first.changed or plan.traced.output_types != first.traced.output_types:
            return False
        chunk.add_block(signature, plan.cut.capacity, batch)
        return True

    def can_run(self, chunk: Chunk) -> bool:
        return all(block.signature and self._plan(block.signature, block.batch(0)) for block in chunk.blocks)

    def is_warm_for(self, chunk: Chunk) -> bool:
        signature = chunk.blocks[0].signature
        plan = self._plans.get(signature) if signature else None
        return plan is not None and plan.cut.lengths is None and bool(plan.executables)

    def place(self, chunk: Chunk) -> None:
        if chunk.blocks[0].signature is None:  # It was read under `jax.disable_jit()`.
            chunk.restack(*self._stacking_of(chunk.batch(0), chunk.is_global))
        for block in chunk.blocks:
            assert block.signature is not None
            if block.placed is not None:
                continue
            plan = self._plans.get(block.signature) or self._plan(block.signature, block.batch(0))
            if plan is None:
                continue
            block.narrow(plan.paths)
            placed = []
            if plan.cut.lengths is None:
                columns = block.stacked(0, block.capacity)
                placed = self._placement.place_batches(plan.spec, columns, block.size, chunk.is_global)
            block.set_placed(placed)

    # Calls.

    def call(self, state: StateHandle, steps: Steps) -> Call:
        return self._call(state, steps, None, copies=True)

    def call_in_place(self, state: StateHandle, steps: Steps, replay: Replay | None = None) -> Call:
        return self._call(state, steps, replay, copies=False)

    def _call(self, state: StateHandle, steps: Steps, replay: Replay | None, copies: bool) -> Call:
        """The body of its loops runs once for every dispatch, which may be once for every step."""
        chunk = steps.chunk
        self.place(chunk)
        started = self._tuning.now()
        plans = {block: self._plan_of(block) for block in chunk.blocks}
        first = plans[chunk.blocks[0]]
        changed = [state.leaves[i] for i in first.changed]
        unchanged = [state.leaves[i] for i in first.unchanged]
        has_compiled = False
        results = []
        work = []
        index = steps.batch_index
        spans = chunk.spans(steps.row, steps.length)
        donates = not copies or first.cut.lengths is not None or len(spans) >= self._tuning.spans_worth_a_copy
        with self._placement.context():
            if copies and donates:
                changed = self._copies(changed, first.changed)
            for block, start, stop in spans:
                plan = plans[block]
                for length, batches, where, begin, end in self._dispatches(plan, block, start, stop, index - start):
                    if (length, donates) not in plan.executables:
                        has_compiled |= self._add_executable(plan, length, donates, changed)
                        arguments = jax.tree.map(_placed_shape, (changed, unchanged, batches, where))
                        self._newest = (plan.executables[length, donates], arguments)
                    changed, buffers = plan.executables[length, donates](changed, unchanged, batches, where)
                    results.append((buffers, begin, end))
                    if self._has_collectives:
                        self._limit_in_flight(buffers[0])
                index += stop - start
                work.append((plan.traced.work, stop - start))
        dispatched = self._dispatch_time(started, has_compiled)
        if has_compiled:
            self.program.counters.note_compilation(self.compile_seconds - self._reported_seconds)
            self._reported_seconds = self.compile_seconds
        after = StateHandle(_with_replaced(state.leaves, first.changed, changed), state.structure, replay)
        return Call(after, functools.partial(first.traced.unpack, results), buffers[0], dispatched, work)

    def _dispatches(
        self, plan: Plan, block: Block, start: int, stop: int, first_index: int
    ) -> Iterator[tuple[int, Leaves, np.ndarray, int, int]]:
        """Yields for each dispatch how many batches it is given, those, `where`, and its range of output rows."""
        if plan.cut.lengths is None:
            assert block.placed is not None
            yield block.capacity, block.placed, np.array([start, stop, first_index], np.int32), start, stop
            return
        assert block.signature is not None
        place = self._placement.place_batches
        is_global = block.signature.is_global
        row = start
        for length in plan.cut.lengths:
            while row + length <= stop:
                where = _UNUSED_INDEX if self.program.trains else np.array(first_index + row, np.int32)
                if length == 1:
                    yield 1, place(plan.spec, block.row(row), None, is_global), where, 0, 1
                else:
                    columns = block.stacked(row, row + length)
                    yield length, place(plan.spec, columns, length, is_global), where, 0, length
                row += length

    def _limit_in_flight(self, result: jax.Array) -> None:
        self._in_flight.append(result)
        if len(self._in_flight) > _arrays.MOST_CALLS_IN_FLIGHT:
            with contextlib.suppress(RuntimeError, ValueError):  # Whoever fetches the outputs meets the failure.
                self._in_flight.popleft().block_until_ready()

    def _add_executable(self, plan: Plan, length: int, donates: bool, changed: Arrays) -> bool:
        """Returns whether it has yet to be compiled. Loops over the same step share their executables."""
        key = (plan.traced, plan.cut, length, donates)
        is_new = key not in self.program.cache
        if is_new:
            options = dict(self.program.compiler_options)
            if plan.cut.lengths is None:
                fn = plan.traced.over_range(length)
                options |= cpu_loop_options(changed)
            else:
                fn = plan.traced.of_length(length, is_sealed=len(plan.cut.lengths) > 1)
            donated = (0,) if donates else ()
            self.program.cache[key] = self._placement.jit(fn, changed, donate_argnums=donated, compiler_options=options)
        plan.executables[length, donates] = self.program.cache[key]
        return is_new

    def working_bytes(self) -> dict[str, int]:
        if self._newest is None:
            return {}
        executable, arguments = self._newest
        sizes = {"batch": sum(map(_arrays.bytes_per_device, arguments[2]))}
        with contextlib.suppress(jax.errors.JaxRuntimeError), self._placement.context():  # Compiling needs memory too.
            sizes["temporaries"] = executable.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        return sizes

    # Plans.

    def _plan_of(self, block: Block) -> Plan:
        assert block.signature is not None
        plan = self._plans.get(block.signature) or self._plan(block.signature, block.batch(0))
        assert plan is not None
        return plan

    def _plan(self, signature: BatchSignature, batch: Batch) -> Plan | None:
        """Returns None for local batches that must first be put together on the host."""
        if signature not in self._plans:
            started = self._tuning.now()
            spec = jax.tree.map(shape_of, _batches.as_arrays(batch))
            if any(leaf.sharding for leaf in signature.leaves):
                self._has_collectives = True
                shardings = signature.structure.unflatten([leaf.sharding for leaf in signature.leaves])
                spec = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), spec, shardings)
            if not signature.is_global:
                spec = self._placement.global_spec(spec)
            must_be_joined = spec is None and batch is not None
            self._plans[signature] = None if must_be_joined else self._new_plan(spec, signature.is_global)
            self.compile_seconds += self._tuning.now() - started
        return self._plans[signature]

    def _new_plan(self, spec: Batch, is_global: bool) -> Plan:
        traced = self._traced(spec, is_global)
        sizes = self._layout.sizes
        cut = _planning.cut_for(traced, self._layout, self._steps_per_call, self._tuning)
        self.checksums.add(traced.checksum)
        self.is_pure = self.is_pure and traced.is_pure
        self.gains_from_long_calls = cut.lengths is None
        self.rewritten_bytes = max(self.rewritten_bytes, sum(sizes[i] for i in traced.changed))
        self.chunk_bytes = max(self.chunk_bytes, cut.capacity * (traced.batch_bytes + traced.output_bytes))
        buffers = [i for i in traced.partly_changed if sizes[i] > self._tuning.small_state_bytes]
        self._buffer_places.update(self._places[i] for i in buffers)
        paths = [path for path, _ in _tree.named_leaves(spec)]
        changed = [self._places[i] for i in traced.changed]
        unchanged = [self._places[i] for i in traced.unchanged]
        return Plan(traced, cut, spec, paths, changed, unchanged, executables={})

    def _traced(self, spec: Batch, is_global: bool) -> TracedStep:
        assert self._form is not None
        structure = self._form[0]
        key = (structure, self._shapes, jax.tree.structure(spec), tuple(jax.tree.leaves(spec)), is_global)
        if key not in self.program.cache:
            placement = self._placement
            state = structure.unflatten(self._shapes)
            with placement.context():
                traced = TracedStep(self.program, state, spec, lambda batch: placement.constrain(batch, is_global))
            self.program.cache[key] = traced
        return self.program.cache[key]


def _placed_shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return shape_of(leaf).update(sharding=leaf.sharding if getattr(leaf, "committed", False) else None)


def _copy(arrays: Arrays) -> tuple[Arrays, tuple[()]]:
    return [array.copy() for array in arrays], ()


def _with_replaced(leaves: Leaves, indices: list[int], new: Arrays) -> Leaves:
    if len(indices) == len(leaves):
        return new
    leaves = list(leaves)
    for i, array in zip(indices, new, strict=True):
        leaves[i] = array
    return leaves
