"""The interface by which the pipeline runs steps."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxloop._engine._chunk import Chunk, Column
from jaxloop._engine._handle import Leaves, Replay, StateHandle
from jaxloop._engine._pace import Pace
from jaxloop._engine._tuning import Tuning
from jaxloop._jaxpr._cost import Work
from jaxloop._util import _arrays
from jaxloop.distributed import Coordinator
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output


class Steps(NamedTuple):
    """Consecutive batches of a chunk. `batch_index` is the place of the first in an evaluation."""

    chunk: Chunk
    row: int
    length: int
    batch_index: int = 0

    def batches(self) -> list[tuple[int, list[Column]]]:
        """Returns them in runs of one shape: the length of each, and its leaves with an entry for each batch."""
        spans = self.chunk.spans(self.row, self.length)
        return [(stop - start, block.given(start, stop)) for block, start, stop in spans]


class Call(NamedTuple):
    """Steps that have been dispatched.

    Attributes:
        state: The state after them.
        fetch: Waits for them, and returns their stacked outputs.
        result: An array that is ready once they are done, if they have one.
        dispatched: When the call began; None if it compiled, and so tells nothing about speed.
        work: If they were compiled: the work in a step, with the number of such steps.
    """

    state: StateHandle
    fetch: Callable[[], Output]
    result: jax.Array | None
    dispatched: float | None
    work: Sequence[tuple[Work, int]] = ()

    def is_done(self) -> bool:
        return self.result is None or _arrays.is_ready(self.result)


class Executor(abc.ABC):
    """Runs batches of a chunk through a step program. It lives as long as its loop, and keeps what it has learned.

    Attributes:
        compile_seconds: The time spent tracing and compiling so far.
        pace: How long a step takes.
        checksums: One for each program that it has traced.
        reads_ahead: Whether batches may be read before the steps ahead of them have run.
        gains_from_long_calls: Whether a call has a cost on the device that its steps share.
        rewritten_bytes: How much of the state on one device a step replaces, as far as is known.
        chunk_bytes: The memory that the batches and the outputs of one call may take.
        can_donate: Whether the loop may decide by itself to have a call overwrite the state.
        was_changed: Whether the state that it last entered had been changed since it left.
        is_pure: Whether a call can be made again, to the same result and with no other effect.
    """

    reads_ahead = True
    gains_from_long_calls = False
    rewritten_bytes = 0
    chunk_bytes = 0
    can_donate = True
    was_changed = False
    is_pure = False

    def __init__(self, program: StepProgram, tuning: Tuning) -> None:
        self.program = program
        self.compile_seconds = 0.0
        self.pace = Pace()
        self.checksums: set[int] = set()
        self._tuning = tuning
        self._has_peers = Coordinator().active
        self._keeps_layouts = program.partitioner is None or program.partitioner.mesh is None

    @abc.abstractmethod
    def enter(self, state: StateHandle) -> StateHandle:
        """Takes a state from the user's code, and puts it where the steps expect it."""

    @abc.abstractmethod
    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        """Returns a new chunk that holds `batch`."""

    @abc.abstractmethod
    def call(self, state: StateHandle, steps: Steps) -> Call:
        """Dispatches the steps. `state` stays valid."""

    @abc.abstractmethod
    def call_in_place(self, state: StateHandle, steps: Steps, replay: Replay | None = None) -> Call:
        """Dispatches the steps, which overwrite `state`. The state after them gets `replay`."""

    @abc.abstractmethod
    def rewritten(self, state: StateHandle, chunk: Chunk) -> list[int]:
        """Returns the indices of the leaves that `call_in_place` overwrites."""

    @abc.abstractmethod
    def copied(self, leaves: Leaves, indices: list[int]) -> Leaves:
        """Returns the leaves, with copies of the arrays at these indices."""

    def leave(self, state: StateHandle) -> None:  # noqa: B027
        """Notes the state with which a loop ends, which `enter` need not check again."""

    def buffers(self, state: StateHandle) -> Leaves:
        """Returns the big arrays of the state in which a step only replaces some rows, as in a replay buffer."""
        return []

    def working_bytes(self) -> dict[str, int]:
        """Returns what a call needs on one device besides the state, as far as that is known. It may compile."""
        return {}

    def can_add(self, chunk: Chunk, steps: float) -> bool:
        """Whether a chunk that has been run can take that many further batches."""
        return not self._has_peers and chunk.size + steps <= chunk.capacity

    def add_shape(self, chunk: Chunk, batch: Batch) -> bool:
        """Adds a batch of a new shape to the chunk, if one call can run both."""
        return False

    def can_run(self, chunk: Chunk) -> bool:
        """Whether a chunk can be run as it is, given that the other processes have one like it."""
        return True

    def place(self, chunk: Chunk) -> None:  # noqa: B027
        """Makes a finished chunk ready to run."""

    def is_warm_for(self, chunk: Chunk) -> bool:
        """Whether a call on this chunk is fused, and compiled already."""
        return False

    def _dispatch_time(self, started: float, has_compiled: bool) -> float | None:
        """Returns `Call.dispatched`, and books the time of a call that compiled."""
        if has_compiled:
            self.compile_seconds += self._tuning.now() - started
            return None
        return started
