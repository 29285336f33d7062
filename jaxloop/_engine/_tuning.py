"""Every size and time by which the engine is tuned."""

import dataclasses
import time
from collections.abc import Callable

_MIB = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """Sizes are those on one device. Times only decide where calls end, so no result depends on them.

    Attributes:
        now: Returns the time in seconds.
        call_seconds: How long a call should take. This keeps progress, time limits and signals prompt.
        slow_call_steps: A CPU maps a compiled loop's temporaries afresh for each call, which can take half as long
            as a step. So a call of slow steps grows until this many share that cost,
        slow_call_seconds: or until it takes this long.
        seconds_in_flight: How much work may be dispatched and not done.
        bytes_in_flight: How much memory that may take, unless it is only two calls.
        chunk_steps: The most batches in a chunk.
        chunk_seconds: A chunk from a slow loader ends after this long.
        chunk_shapes: The most shapes in a chunk. A batch is tried against each in turn.
        spans_worth_a_copy: With this many changes of shape in a call, it pays to compile each shape again, to
            overwrite the states in between.
        cpu_chunk_bytes: A CPU gains nothing from a chunk that has left its cache.
        accelerator_chunk_bytes: An accelerator pays more for each transfer.
        accelerator_lengths: The lengths of an accelerator's compiled loops, longest first. Each is compiled apart.
        cheap_step_flops: About the work that an accelerator does while the host dispatches one step.
        small_state_bytes: Such a state costs next to nothing to copy or to search.
        large_state_bytes: A larger state must not be held twice.
        replay_seconds: A state between those sizes is copied this often, so that later ones can be computed again,
        replay_bytes: or once the batches for that take this much memory.
    """

    now: Callable[[], float] = dataclasses.field(default_factory=lambda: time.perf_counter)
    call_seconds: float = 0.2
    slow_call_steps: int = 16
    slow_call_seconds: float = 1.3
    seconds_in_flight: float = 0.4
    bytes_in_flight: int = 48 * _MIB
    chunk_steps: int = 100
    chunk_seconds: float = 0.1
    chunk_shapes: int = 16
    spans_worth_a_copy: int = 16
    cpu_chunk_bytes: int = 12 * _MIB
    accelerator_chunk_bytes: int = 32 * _MIB
    accelerator_lengths: tuple[int, ...] = (16, 1)
    cheap_step_flops: float = 2e10
    small_state_bytes: int = 4 * _MIB
    large_state_bytes: int = 128 * _MIB
    replay_seconds: float = 3.0
    replay_bytes: int = 64 * _MIB
