"""How the steps for one shape of batch are run. That follows from the program alone, never from a timing."""

from typing import NamedTuple

from jaxloop._engine._traced import TracedStep
from jaxloop._engine._tuning import Tuning


class Layout(NamedTuple):
    """What is known of the devices and of the state on them.

    Attributes:
        shards: Into how many parts a batch's rows are split.
        sizes: The bytes on one device of each of the state's arrays.
        is_offloaded: Whether any of those is kept in the host's memory.
    """

    platform: str
    shards: int
    sizes: list[int]
    is_offloaded: bool


class Cut(NamedTuple):
    """How batches are cut into chunks, and calls into dispatches.

    Attributes:
        capacity: The most batches in a chunk.
        lengths: The numbers of steps that one dispatch can run, longest first; `(1,)` is a tight loop of single
            steps. None is one compiled loop that runs any range of a chunk.
    """

    capacity: int
    lengths: tuple[int, ...] | None


def cut_for(traced: TracedStep, layout: Layout, steps_per_call: int | None, tuning: Tuning) -> Cut:
    """`steps_per_call` is the loop's, with None for "auto"."""
    is_on_cpu = layout.platform == "cpu"
    budget = tuning.cpu_chunk_bytes if is_on_cpu else tuning.accelerator_chunk_bytes
    bytes_per_step = max(1, traced.batch_bytes // layout.shards + traced.output_bytes)
    capacity = max(1, min(tuning.chunk_steps, budget // bytes_per_step))
    if steps_per_call is None:
        fuses = capacity > 1 and _gains_from_fusing(traced, layout, tuning)
    else:
        fuses = steps_per_call > 1
    if not fuses:
        return Cut(capacity, (1,))
    capacity = steps_per_call or capacity
    if is_on_cpu:
        return Cut(capacity, None)
    return Cut(capacity, tuple(length for length in tuning.accelerator_lengths if length <= capacity))


def _gains_from_fusing(traced: TracedStep, layout: Layout, tuning: Tuning) -> bool:
    if layout.is_offloaded:
        return False  # What is in the host's memory would stay on the devices for the whole of a loop.
    if layout.platform == "cpu":
        return True
    # An accelerator gains only if it would otherwise wait for the host.
    written = sum(layout.sizes[i] for i in traced.changed if i not in traced.partly_changed)
    return written <= tuning.large_state_bytes and traced.work.flops <= tuning.cheap_step_flops * layout.shards
