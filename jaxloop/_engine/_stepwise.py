"""Runs steps that the engine cannot compile: for host hooks, plain functions, simple partitioners and debugging."""

import jax
import numpy as np

from jaxloop._engine._chunk import BatchSignature, Block, Chunk
from jaxloop._engine._executor import Call, Executor, Steps
from jaxloop._engine._handle import Leaves, Replay, StateHandle
from jaxloop._engine._tuning import Tuning
from jaxloop._state import _batches
from jaxloop._util import _arrays, _settings
from jaxloop.outputs import stack_outputs
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output


class StepwiseExecutor(Executor):
    """Calls `program.call` for each batch. Where the user's code runs between two steps, a call is one step."""

    def __init__(self, program: StepProgram, tuning: Tuning, is_debugging: bool) -> None:
        super().__init__(program, tuning)
        self.reads_ahead = not (program.has_host_hooks or is_debugging)

    def enter(self, state: StateHandle) -> StateHandle:
        arrays = [leaf for leaf in state.leaves if isinstance(leaf, jax.Array)]
        self.rewritten_bytes = sum(map(_arrays.bytes_per_device, arrays))
        self.can_donate = not (self.program.has_host_hooks or self.program.jit_options or _settings.is_debugging())
        if self.program.fn is None:
            return state
        # New containers, so that an action which changes the state in place does not change the caller's.
        return StateHandle(state.leaves, state.structure)

    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        is_global = is_global or _batches.is_global(batch)
        if not self.reads_ahead or self._has_peers:
            return Chunk(Block(None, 1, batch), is_global)
        batch_bytes = max(1, _arrays.bytes_of(_batches.as_arrays(batch)))
        capacity = max(1, min(self._tuning.chunk_steps, self._tuning.cpu_chunk_bytes // batch_bytes))
        self.chunk_bytes = capacity * batch_bytes
        return Chunk(Block(BatchSignature.of(batch, is_global, self._keeps_layouts), capacity, batch), is_global)

    def rewritten(self, state: StateHandle, chunk: Chunk) -> list[int]:
        return [i for i, leaf in enumerate(state.leaves) if isinstance(leaf, jax.Array)]

    def copied(self, leaves: Leaves, indices: list[int]) -> Leaves:
        leaves = list(leaves)
        for i in indices:
            leaves[i] = _copy(leaves[i])
        return leaves

    def call(self, state: StateHandle, steps: Steps) -> Call:
        return self._call(state, steps, donate=False)

    def call_in_place(self, state: StateHandle, steps: Steps, replay: Replay | None = None) -> Call:
        return self._call(state, steps, donate=True)

    def _call(self, given: StateHandle, steps: Steps, donate: bool) -> Call:
        program = self.program
        chunk = steps.chunk
        started = self._tuning.now()
        traces = program.counters.traces
        state = given.original()
        by_step = []
        for offset in range(steps.length):
            batch = chunk.batch(steps.row + offset)
            index = 0 if program.trains else steps.batch_index + offset
            state, outputs = program.call(state, batch, index=index, donate=donate, is_global=chunk.is_global)
            by_step.append(outputs)
        if program.has_host_hooks:
            by_step = _batches.copied(by_step)
        dispatched = self._dispatch_time(started, has_compiled=program.counters.traces != traces)
        work = None if program.fn is None else program.counters.work_of_last_call(batch)
        result = _first_array(outputs)
        after = StateHandle.of(state)

        def fetch() -> Output:
            if result is None:
                # Without an output to wait for, the host would run ahead of the device without bound.
                leaf = _first_array(after.leaves)
                if leaf is not None and not leaf.is_deleted():
                    leaf.block_until_ready()
            return _stacked(by_step)

        return Call(after, fetch, result, dispatched, [(work, steps.length)] if work else ())


def _stacked(by_step: list[Output]) -> Output:
    if len(by_step) == 1:
        return stack_outputs(by_step[0])
    leaves = jax.tree.leaves(by_step)
    structure = jax.tree.structure(by_step[0])
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        leaves = _arrays.fetched(leaves)
    count = len(leaves) // len(by_step)
    return jax.tree.unflatten(structure, [np.array(leaves[i::count]) for i in range(count)])


def _first_array(tree: object) -> jax.Array | None:
    return next((leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)), None)


def _copy(array: jax.Array) -> jax.Array:
    if _arrays.is_in_host_memory(array):
        return jax.device_put(_arrays.in_device_memory(array), array.sharding, may_alias=False)
    return _compiled_copy(array)


@_arrays.jit
def _compiled_copy(array: jax.Array) -> jax.Array:
    return array.copy()
