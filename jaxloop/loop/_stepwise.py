"""Runs one step per call: for host hooks, plain callables, simple partitioners and `jax.disable_jit()`."""

import time
from collections.abc import Callable, Sequence

import jax

from jaxloop._state import _batches, _states
from jaxloop._util import _arrays, _settings
from jaxloop.loop._chunk import Block, Chunk
from jaxloop.loop._executor import Call, Executor, distinct
from jaxloop.outputs import stack_outputs
from jaxloop.types import Batch, Output, State


class StepwiseExecutor(Executor):
    """Its carry is the state itself."""

    def enter(self, state: State) -> State:
        arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
        self.rewritten_bytes = sum(map(_arrays.bytes_per_device, arrays))
        self.can_donate = not (self.program.has_host_hooks or self.program.jit_options or _settings.is_debugging())
        if self.program.fn is None:
            return state
        # New containers, so that an action which changes the state in place does not change the caller's.
        return jax.tree.map(lambda leaf: leaf, state)

    def reenter(self, state: State) -> State:
        return state

    def state(self, carry: State) -> State:
        return carry

    def freeze(self, carry: State) -> Callable[[], State]:
        return _states.frozen(carry)

    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        return Chunk(Block(None, 1, batch), is_global or _batches.is_global(batch))

    def rewritten(self, carry: State, chunk: Chunk) -> Sequence[int]:
        return range(len(jax.tree.leaves(carry)))

    def call(self, carry: State, chunk: Chunk, row: int, steps: int, index: int = 0, donate: bool = False) -> Call:
        program = self.program
        batch = chunk.batch(row)
        started = time.perf_counter()
        traces = program.counters.traces
        given = distinct(carry) if donate else carry
        state, outputs = program.call(given, batch, index=index, donate=donate, is_global=chunk.is_global)
        dispatched = self._dispatch_time(started, compiled=program.counters.traces != traces)
        work = None if program.fn is None else program.counters.work_of_last_call(batch)
        outputs = {name: _batches.copied(value) for name, value in outputs.items()}
        result = _first_array(outputs)

        def fetch() -> Output:
            if result is None:
                # Without an output to wait for, the host would run ahead of the device without bound.
                leaf = _first_array(state)
                if leaf is not None and not leaf.is_deleted():
                    leaf.block_until_ready()
            return stack_outputs(outputs)

        return Call(state, fetch, result, dispatched, [(work, 1)] if work else ())


def _first_array(tree: object) -> jax.Array | None:
    return next((leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)), None)
