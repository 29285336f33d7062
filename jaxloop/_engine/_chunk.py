"""Consecutive batches, stacked by shape so that they reach the device in few transfers."""

import bisect
import functools
import itertools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxloop._engine import _host_memory
from jaxloop._engine._budget import Budget
from jaxloop._state import _batches
from jaxloop._util import _arrays
from jaxloop.data import Position
from jaxloop.types import Batch

Column = np.ndarray | list[Any]
"""One leaf of all batches of a block: a host array with a row for each, or a list of device arrays or their copies."""


class LeafSignature(NamedTuple):
    """A leaf as the dataset gives it.

    Attributes:
        kind: `jax.Array` or `np.ndarray`.
        sharding: How it lies on several devices, if the step is to get it that way.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    kind: type
    sharding: NamedSharding | None = None


class BatchSignature(NamedTuple):
    """What the batches in a block have in common.

    Attributes:
        is_global: In a job of several processes, whether these are global batches, and not this process's part of them.
        keeps_layouts: Whether a leaf that lies on several devices stays so, since no partitioner lays it out.
    """

    structure: Any
    leaves: tuple[LeafSignature, ...]
    is_global: bool
    keeps_layouts: bool

    @classmethod
    def of(cls, batch: Batch, is_global: bool, keeps_layouts: bool) -> Self:
        leaves, structure = jax.tree.flatten(batch)
        return cls(structure, tuple(_signature_of(leaf, keeps_layouts) for leaf in leaves), is_global, keeps_layouts)


class Block:
    """Up to `capacity` batches of one signature, stacked.

    Attributes:
        signature: None for a block of one batch that may hold anything, for steps with host hooks.
        size: How many batches it holds.
        first: The place of its first batch in the chunk.
        placed: None until an executor has made it ready to run. Then the columns on the device, if it runs those.
    """

    def __init__(self, signature: BatchSignature | None, capacity: int, batch: Batch, first: int = 0) -> None:
        self.signature = signature
        self.capacity = capacity
        self.first = first
        self.size = 0
        self.placed: list[Any] | None = None
        leaves = signature.leaves if signature else ()
        self._columns = [_empty_column(leaf, capacity) for leaf in leaves]
        self._narrow: list[Column] = list(self._columns)
        self._num_narrow = 0
        self._shardings = [leaf.sharding for leaf in leaves]
        # Flat tuples, since `add` unpacks them for every step.
        self._slots = [(i, self._columns[i], *leaf) for i, leaf in enumerate(leaves)]
        if signature is None:
            self._unstacked = _batches.detached(batch)
            self.size = 1
        else:
            self.add(batch)

    @functools.cached_property
    def nbytes(self) -> int:
        leaves = self.signature.leaves if self.signature else ()
        return self.capacity * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)

    def set_placed(self, placed: list[Any]) -> None:
        self.placed = placed

    def add(self, batch: Batch) -> bool:
        """Copies the batch in, if it has this block's signature. This runs once for every step."""
        if self.signature is None:
            return False
        try:
            leaves = self.signature.structure.flatten_up_to(batch)
        except ValueError:
            return False
        row = self.size
        for i, column, shape, dtype, kind, sharding in self._slots:
            leaf = leaves[i]
            if type(leaf) is not kind:
                if isinstance(leaf, list | tuple):
                    return False
                if self.signature.keeps_layouts and _layout_of(leaf) != sharding:
                    return False
                if not isinstance(leaf, jax.Array):
                    leaf = np.array(leaf) if kind is jax.Array else np.asarray(leaf)
                elif kind is not jax.Array:
                    return False
                elif _batches.may_be_a_view(leaf):
                    leaf = np.array(leaf)
            if leaf.shape != shape or (leaf.dtype is not dtype and leaf.dtype != dtype):  # `is` costs less.
                return False
            column[row] = leaf
        self.size = row + 1
        self.placed = None
        return True

    def batch(self, row: int) -> Batch:
        if self.signature is None:
            return self._unstacked
        return self.signature.structure.unflatten(self._laid_out([column[row] for column in self._columns]))

    def given(self, start: int, stop: int) -> list[Column]:
        """Returns the leaves of these batches as the dataset gave them, each with an entry for each batch."""
        if self.signature is None:
            return [[leaf] for leaf in _batches.leaves_in_order(self._unstacked)]
        return [column[start:stop] for column in self._columns]

    def narrow(self, paths: list[str]) -> None:
        """Casts the batches that were added since the last time to JAX's dtypes, for `row` and `stacked`."""
        rows = slice(self._num_narrow, self.size)
        for i, column in enumerate(self._columns):
            if isinstance(column, list) or (self._num_narrow and self._narrow[i] is column):
                continue
            added = column[rows]
            narrow = _batches.narrowed(paths[i], added)
            if narrow is not added:
                if self._narrow[i] is column:
                    self._narrow[i] = _host_memory.empty(column.shape, narrow.dtype)
                self._narrow[i][rows] = narrow
        self._num_narrow = self.size

    def row(self, row: int) -> list[Any]:
        """Returns the leaves of one batch."""
        return self._laid_out([column[row] if type(column) is list else column[row, ...] for column in self._narrow])

    def stacked(self, start: int, stop: int) -> list[Any]:
        """Returns the leaves of these batches, stacked. Rows past `size` hold anything, and are never run."""
        return self._laid_out([self._stacked(column, start, stop) for column in self._narrow], is_stacked=True)

    def _laid_out(self, leaves: list[Any], is_stacked: bool = False) -> list[Any]:
        """Puts the copies and the stacks of sharded leaves where those leaves were."""
        for i, sharding in enumerate(self._shardings):
            if sharding is not None:
                spec = PartitionSpec(None, *sharding.spec) if is_stacked else sharding.spec
                leaves[i] = jax.device_put(leaves[i], sharding.update(spec=spec))
        return leaves

    def _stacked(self, column: Column, start: int, stop: int) -> np.ndarray | jax.Array:
        if not isinstance(column, list):
            return column[start:stop]
        leaves = column[start : min(stop, self.size)]
        if all(type(leaf) is np.ndarray for leaf in leaves):
            stacked = _host_memory.empty((stop - start, *leaves[0].shape), leaves[0].dtype)
            stacked[: len(leaves)] = leaves
            return stacked
        return _stack(leaves + leaves[:1] * (stop - start - len(leaves)))


class Chunk:
    """Consecutive batches, in a block for each of their signatures. Most chunks have one block.

    Attributes:
        blocks: Those blocks.
        capacity: The most batches that it may hold.
        size: How many it holds.
        cursor: How many of them have been run.
        counts: Each batch's number of examples.
        tokens: Each batch's number of tokens, if the step counts them.
        positions: The place in the stream after each batch, if they come from one.
        is_global: In a job of several processes, whether it holds the rows of all.
    """

    def __init__(self, block: Block, is_global: bool) -> None:
        self.is_global = is_global
        self.cursor = 0
        self.counts: list[int] = []
        self.tokens: list[int] = []
        self.positions: list[Position] = []
        self._local: Chunk | None = None
        self._start_with(block)

    def _start_with(self, block: Block) -> None:
        self.blocks = [block]
        self.capacity = block.capacity
        self.size = 1
        # Each batch's block and its row there. It is filled only once there are several blocks.
        self._places: list[tuple[Block, int]] = []

    @property
    def left(self) -> int:
        return self.size - self.cursor

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def advance(self, steps: int) -> None:
        self.cursor += steps
        if self._local is not None:
            self._local.advance(steps)

    def close(self) -> None:
        """Takes no more batches, and drops one that a Ctrl-C has kept from being counted."""
        self.size = self.capacity = len(self.counts)
        del self.tokens[self.size :], self.positions[self.size :]

    def steps_within(self, budget: Budget) -> float:
        """Returns how many of the batches that are left the budget allows, apart from its seconds."""
        steps = min(self.left, budget.steps)
        for counts, amount in (self.counts, budget.examples), (self.tokens, budget.tokens):
            if amount < math.inf and counts:
                totals = list(itertools.accumulate(counts[self.cursor :]))
                steps = min(steps, bisect.bisect_left(totals, amount) + 1)
        if budget.last_epoch < math.inf and self.positions:
            row = bisect.bisect_left(self.positions, budget.last_epoch, self.cursor, key=lambda place: place.epochs)
            steps = min(steps, row - self.cursor + 1)
        return steps

    def stand_for(self, local: "Chunk | None", counts: list[int], tokens: list[int], positions: list[Position]) -> None:
        """Makes this the chunk of all processes, which advances this process's own."""
        self._local = local
        self.counts = counts
        self.tokens = tokens
        self.positions = positions

    def restack(self, signature: BatchSignature | None, capacity: int) -> None:
        """Moves the batches that are left, which must have one signature, to the front of a new block."""
        first, *others = [self.batch(row) for row in range(self.cursor, self.size)]
        self.counts = self.counts[self.cursor :]
        self.tokens = self.tokens[self.cursor :]
        self.positions = self.positions[self.cursor :]
        self.cursor = 0
        self._start_with(Block(signature, capacity, first))
        for batch in others:
            self.add(batch)

    def add(self, batch: Batch) -> Block | None:
        """Copies the batch into the block that has its signature, and returns that; None if there is none."""
        for block in self.blocks:
            if block.add(batch):
                if self._places:
                    self._places.append((block, block.size - 1))
                self.size += 1
                return block
        return None

    def add_block(self, signature: BatchSignature, capacity: int, batch: Batch) -> None:
        """Adds a batch of a new signature."""
        block = Block(signature, capacity, batch, first=self.size)
        self._places = self._places or [(self.blocks[0], row) for row in range(self.size)]
        self.blocks.append(block)
        self._places.append((block, 0))
        self.size += 1
        self.capacity = min(self.capacity, capacity)

    def batch(self, row: int) -> Batch:
        if len(self.blocks) == 1:
            return self.blocks[0].batch(row)
        block, row_in_block = self._places[row]
        return block.batch(row_in_block)

    def spans(self, row: int, steps: int) -> list[tuple[Block, int, int]]:
        """Returns `steps` batches from `row` on as ranges of rows in blocks: `(block, start, stop)`."""
        if len(self.blocks) == 1:
            return [(self.blocks[0], row, row + steps)]
        spans: list[tuple[Block, int, int]] = []
        for block, row_in_block in self._places[row : row + steps]:
            start = spans.pop()[1] if spans and spans[-1][0] is block else row_in_block
            spans.append((block, start, row_in_block + 1))
        return spans


def _layout_of(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 else None


def _signature_of(leaf: Any, keeps_layouts: bool) -> LeafSignature:
    if isinstance(leaf, jax.Array):
        return LeafSignature(leaf.shape, leaf.dtype, jax.Array, _layout_of(leaf) if keeps_layouts else None)
    array = np.asarray(leaf)
    return LeafSignature(array.shape, array.dtype, np.ndarray)


def _empty_column(leaf: LeafSignature, capacity: int) -> Column:
    if leaf.kind is jax.Array:
        return [None] * capacity
    return _host_memory.empty((capacity, *leaf.shape), leaf.dtype)


@_arrays.jit
def _stack(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack(arrays)
