"""Makes the processes of a job run the same steps, on chunks that they have each read for themselves."""

import copy
from typing import Any, NamedTuple

import jax

from jaxloop import distributed
from jaxloop._engine._budget import Budget, Proposal
from jaxloop._engine._chunk import Chunk
from jaxloop._engine._executor import Executor
from jaxloop._state import _batches
from jaxloop._util import _tree
from jaxloop.distributed import Coordinator
from jaxloop.types import Request


class _Offer(NamedTuple):
    """A process's next batch. `layout` is equal in processes whose chunks fit together."""

    layout: list[int]
    is_global: bool
    can_run: bool
    cursor: int
    examples: int
    tokens: int


class Lockstep:
    """Training stops as soon as any process runs out of data. Evaluation goes on until all have."""

    def __init__(self, executor: Executor, coordinator: Coordinator, trains: bool) -> None:
        self._executor = executor
        self._coordinator = coordinator
        self._trains = trains
        program = executor.program
        spans = program.fn is not None and program.partitioner is not None and program.partitioner.spans_processes()
        self._partitioner = program.partitioner if spans else None
        self._structure: Any = None

    def agree(self, chunk: Chunk | None, proposal: Proposal, budget: Budget) -> tuple[Chunk, Proposal] | None:
        """Returns the chunk to run, with the examples of all processes in its counts, and what all will do.

        It is None if the loop ends, which any process asks for by proposing no steps.
        """
        offer = chunk and self._offer(chunk)
        own = [proposal.steps, budget.examples, budget.tokens, proposal.request.value, offer]
        proposals = self._coordinator.gather("the next steps", own)
        all_steps, all_examples, all_tokens, requests, replies = zip(*proposals, strict=True)
        offers = [reply and _Offer(*reply) for reply in replies]
        steps = min(all_steps)
        has_data = all(offers) if self._trains else any(offers)
        if not steps or not has_data:
            return None
        if self._partitioner is not None and self._partitioner.mesh is not None:
            distributed.connect(self._partitioner.mesh)

        fit_together = all(offers) and all(offer.can_run and offer.layout == offers[0].layout for offer in offers)
        if fit_together or self._partitioner is None:
            if chunk is None or not all(offers):
                raise ValueError("The processes have unequal numbers of batches. That needs a step with a partitioner.")
            agreed_chunk = self._in_place(chunk, offers, steps)
        else:
            agreed_chunk = self._joined(chunk, [offer for offer in offers if offer])
            steps = 1
        steps = int(agreed_chunk.steps_within(Budget(steps, min(all_examples), min(all_tokens))))
        request = Request.NONE
        for value in requests:
            request |= Request(value)
        return agreed_chunk, Proposal(steps, request)

    def _offer(self, chunk: Chunk) -> _Offer:
        batch = chunk.batch(chunk.cursor)
        self._structure = jax.tree.structure(batch)
        layout = [_tree.form_of(batch), chunk.capacity, chunk.is_global]
        row = chunk.cursor
        tokens = chunk.tokens[row] if chunk.tokens else 0
        return _Offer(layout, chunk.is_global, self._executor.can_run(chunk), row, chunk.counts[row], tokens)

    def _in_place(self, chunk: Chunk, offers: list[_Offer], steps: int) -> Chunk:
        """Each process keeps its own rows, and the device arrays span them."""
        if chunk.cursor and len({offer.cursor for offer in offers}) > 1:
            chunk.restack(chunk.blocks[0].signature, chunk.capacity)
        self._executor.place(chunk)
        rows = range(chunk.cursor, chunk.cursor + steps)
        if self._executor.program.counts_by_shape:
            counts = [[offer.examples] * steps for offer in offers]
        else:
            counts = self._coordinator.gather("counting examples", chunk.counts[rows.start : rows.stop])
        tokens = [chunk.tokens[rows.start : rows.stop]]
        if chunk.tokens:
            tokens = self._coordinator.gather("counting tokens", tokens[0])
        if not chunk.is_global:
            self._check_unsplit_leaves(chunk, rows)
        agreed = copy.copy(chunk)
        agreed.stand_for(
            chunk,
            chunk.counts[: rows.start] + _totals(counts, chunk.is_global),
            chunk.tokens[: rows.start] + _totals(tokens, chunk.is_global),
            chunk.positions,
        )
        return agreed

    def _check_unsplit_leaves(self, chunk: Chunk, rows: range) -> None:
        """JAX takes it on trust that the copies of an array that is not split are equal."""
        if self._partitioner is None or chunk.blocks[0].signature is None:
            return
        for i, (path, leaf) in enumerate(_tree.named_leaves(chunk.batch(rows.start))):
            if self._partitioner.row_axis(path, leaf) is None:
                distributed.check_replicated(path, [jax.tree.leaves(chunk.batch(row))[i] for row in rows])

    def _joined(self, chunk: Chunk | None, offers: list[_Offer]) -> Chunk:
        """The local batches differ in shape, so one global batch is put together on the host."""
        assert self._partitioner is not None
        if any(offer.is_global for offer in offers):
            raise ValueError("Batches that are global arrays already must come in equal numbers and shapes everywhere.")
        local = chunk and _batches.as_arrays(chunk.batch(chunk.cursor))
        batch = distributed.global_batch(local, self._partitioner.row_axis, self._structure)
        if _batches.is_empty(batch, self._partitioner.row_axis):
            raise ValueError("A batch has no rows in any process. Filter empty batches out of the dataset.")
        positions = chunk.positions[chunk.cursor : chunk.cursor + 1] if chunk else []
        agreed = self._executor.open_chunk(batch, is_global=True)
        examples = sum(offer.examples for offer in offers)
        agreed.stand_for(chunk, [examples], [sum(offer.tokens for offer in offers)], positions)
        return agreed


def _totals(counts: list[list[int]], is_global: bool) -> list[int]:
    """Adds up each step's counts over the processes, unless each has counted the whole batch."""
    return counts[0] if is_global else [sum(of_step) for of_step in zip(*counts, strict=True)]
