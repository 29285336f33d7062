"""The interface by which a loop runs steps."""

import abc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxloop._jaxpr._cost import Work
from jaxloop._state import _batches
from jaxloop._util import _arrays
from jaxloop.distributed import Coordinator
from jaxloop.loop._chunk import Chunk
from jaxloop.loop._pace import Pace
from jaxloop.step import StepProgram
from jaxloop.types import Batch, Output, State

Carry = Any
"""The state, in the form in which an executor keeps it between calls."""


class Call(NamedTuple):
    """Steps that have been dispatched.

    Attributes:
        carry: The state after them.
        fetch: Waits for them, and returns their stacked outputs.
        result: An array that is ready once they are done, if they have one.
        dispatched: When the call began; None if it compiled, and so tells nothing about speed.
        work: If they were compiled: the work in a step, with the number of such steps.
        has_nans: Which of the arrays that must stay finite are bad after them, if the call looked.
    """

    carry: Carry
    fetch: Callable[[], Output]
    result: jax.Array | None
    dispatched: float | None
    work: Sequence[tuple[Work, int]] = ()
    has_nans: jax.Array | None = None

    def is_done(self) -> bool:
        return self.result is None or _arrays.is_ready(self.result)


class CallInputs(NamedTuple):
    """What a call began with. `carry` is None if it was overwritten."""

    carry: Carry
    chunk: Chunk
    row: int
    steps: int
    steps_before: int


class EarlyCall(NamedTuple):
    """The first call of the next train loop, started before it was asked for."""

    given: Carry
    chunk: Chunk
    row: int
    steps: int
    call: Call


class Executor(abc.ABC):
    """Runs batches of a chunk through a step program. It lives as long as its loop, and keeps what it has learned.

    Attributes:
        compile_seconds: The time spent tracing and compiling so far.
        reads_ahead: Whether batches are read while the device works.
        most_steps: How many steps a call can run.
        most_in_flight: How many calls may be dispatched and not yet done.
        rewritten_bytes: How much of the state on one device a step replaces, as far as is known.
        can_donate: Whether the loop may decide by itself to have a call overwrite the state.
        is_pure: Whether a call can be made again, to the same result and with no other effect.
        checksums: One for each program that it has traced.
        early: The call that was started for the next train loop, if one was.
    """

    reads_ahead = False
    most_steps: float = 1
    most_in_flight = 2
    rewritten_bytes = 0
    can_donate = False
    is_pure = False
    early: EarlyCall | None = None

    def __init__(self, program: StepProgram) -> None:
        self.program = program
        self.preprocess = program.preprocess
        self.count_tokens = program.count_tokens
        self.counts_by_shape = program.counts_by_shape
        self.compile_seconds = 0.0
        self.pace = Pace()
        self.checksums: set[int] = set()
        self._has_peers = Coordinator().active

    def count_examples(self, batch: Batch) -> int:
        if self._has_peers and _batches.is_empty(batch):  # A short batch may leave a process no rows.
            return 0
        return int(self.program.count_examples(batch))

    @abc.abstractmethod
    def enter(self, state: State) -> Carry:
        """Takes the state with which a loop begins."""

    @abc.abstractmethod
    def reenter(self, state: State) -> Carry:
        """Takes back a state that `state` returned within a loop, and that actions may have changed in place."""

    @abc.abstractmethod
    def state(self, carry: Carry) -> State:
        """Returns the state in the user's form."""

    @abc.abstractmethod
    def freeze(self, carry: Carry) -> Callable[[], State]:
        """Returns a function that gives this state later, whatever happens to its containers."""

    @abc.abstractmethod
    def open_chunk(self, batch: Batch, is_global: bool = False) -> Chunk:
        """Returns a new chunk that holds `batch`."""

    @abc.abstractmethod
    def call(self, carry: Carry, chunk: Chunk, row: int, steps: int, index: int = 0, donate: bool = False) -> Call:
        """Dispatches `steps` batches from `row` on, of which the first has the batch index `index`."""

    @abc.abstractmethod
    def rewritten(self, carry: Carry, chunk: Chunk) -> Sequence[int]:
        """Returns the indices of the leaves that a donating call on this chunk may overwrite."""

    def buffers(self, carry: Carry) -> list[jax.Array]:
        """Returns the big arrays of the state in which a step only replaces some rows, as in a replay buffer."""
        return []

    def add_signature(self, chunk: Chunk, batch: Batch) -> bool:
        """Adds a batch of another signature to the chunk, if one call can run both."""
        return False

    def can_run(self, chunk: Chunk) -> bool:
        """Whether a chunk can be run as it is, given that the other processes have one like it."""
        return True

    def place(self, chunk: Chunk) -> None:  # noqa: B027
        """Starts the transfer of a finished chunk."""

    def start_early(self, carry: Carry, chunk: Chunk, steps: int) -> None:  # noqa: B027
        """Makes the call `early`, if dropping its result would leave no trace."""

    def take_early(self, carry: Carry, chunk: Chunk, steps: int) -> Call | None:
        """Returns the early call if it is the one that is wanted now. Otherwise it is dropped."""
        return None

    def _dispatch_time(self, started: float, compiled: bool) -> float | None:
        """Returns `Call.dispatched`, and books the time of a call that compiled."""
        if compiled:
            self.compile_seconds += time.perf_counter() - started
            return None
        return started


def distinct(tree: Any) -> Any:
    """Copies arrays that occur twice, since one buffer cannot be donated twice."""
    seen: set[int] = set()

    def own(leaf: Any) -> Any:
        is_repeated = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if is_repeated and isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, tree)
