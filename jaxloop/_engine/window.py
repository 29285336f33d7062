"""Consecutive batches of one shape, stacked so that they reach the device in one transfer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop._engine.memory import empty
from jaxloop._engine.source import Mark
from jaxloop._util import _arrays, _batches
from jaxloop.types import Batch


class Form(NamedTuple):
    """What the batches in a window have in common.

    Attributes:
        structure: Their pytree structure.
        leaves: Each leaf's shape and dtype as the dataset gives it, and `jax.Array` or `np.ndarray`.
        whole: In a job of several processes, whether these are whole batches, not this process's shares.
    """

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any, type], ...]
    whole: bool

    @classmethod
    def of(cls, batch: Batch, whole: bool) -> "Form":
        leaves, structure = jax.tree.flatten(batch)
        arrays = (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves)
        kinds = tuple((x.shape, x.dtype, jax.Array if isinstance(x, jax.Array) else np.ndarray) for x in arrays)
        return cls(structure, kinds, whole)


class Window:
    """Up to `capacity` batches. With a capacity of one, its columns have no stacking axis.

    Attributes:
        size: How many batches it holds.
        cursor: How many of them have been run.
        counts: Each batch's number of examples.
        marks: The place in the data after each batch, in a run that follows it.
        placed: The columns on the device, once an executor has put them there.
        whole: As for a `Form`.
        origin: This process's own window, if this one stands for those of all processes.
    """

    def __init__(self, form: Form | None, capacity: int) -> None:
        self.form = form
        self.capacity = capacity
        self.size = self.cursor = 0
        self.counts: list[int] = []
        self.marks: list[Mark] = []
        self.placed: Any = None
        self.whole = bool(form and form.whole)
        self.origin: Window | None = None
        self._raw: Batch = None
        self._slots: list[tuple[int, Any, tuple[int, ...], Any, type]] = [
            (i, [None] * capacity if kind is jax.Array else empty((capacity, *shape), dtype), shape, dtype, kind)
            for i, (shape, dtype, kind) in enumerate(form.leaves if form else ())
        ]
        self._columns = [slot[1] for slot in self._slots]

    @classmethod
    def holding(cls, batch: Batch, whole: bool = False) -> "Window":
        """Returns a window of one batch that may hold anything, for steps that are run one by one."""
        window = cls(None, 1)
        window._raw, window.size, window.whole = _batches.copied(batch), 1, whole
        return window

    @property
    def left(self) -> int:
        return self.size - self.cursor

    def advance(self, steps: int) -> None:
        self.cursor += steps
        if self.origin is not None:
            self.origin.advance(steps)

    def compact(self) -> None:
        """Moves the batches that are left to the front."""
        if self.cursor:
            fresh = Window(self.form, self.capacity)
            for row in range(self.cursor, self.size):
                fresh.add(self.batch(row))
            vars(self).update(vars(fresh), counts=self.counts[self.cursor :], marks=self.marks[self.cursor :])

    def add(self, batch: Batch) -> bool:
        """Copies the batch in, if it has this window's form. This runs once for every step."""
        assert self.form is not None
        try:
            leaves = self.form.structure.flatten_up_to(batch)
        except ValueError:
            return False
        row = self.size
        for i, column, shape, dtype, kind in self._slots:
            leaf = leaves[i]
            if type(leaf) is not kind:
                if isinstance(leaf, jax.Array) != (kind is jax.Array) or isinstance(leaf, list | tuple):
                    return False
                leaf = leaf if kind is jax.Array else np.asarray(leaf)
            if leaf.shape != shape or (leaf.dtype is not dtype and leaf.dtype != dtype):  # `is` costs less.
                return False
            column[row] = leaf
        self.size = row + 1
        return True

    def batch(self, row: int) -> Batch:
        if self.form is None:
            return self._raw
        return self.form.structure.unflatten([column[row] for column in self._columns])

    def columns(self, paths: list[str]) -> list[Any]:
        """Returns the leaves in JAX's dtypes. Rows past `size` hold nothing of meaning, and are never run."""
        return [self._column(path, column) for path, column in zip(paths, self._columns, strict=True)]

    def _column(self, path: str, column: Any) -> Any:
        if isinstance(column, list):
            padded = column[: self.size] + column[:1] * (self.capacity - self.size)
            return _stack(padded) if self.capacity > 1 else column[0]
        filled = column[: self.size]
        if (narrow := _batches.narrowed(path, filled)) is not filled:
            column = empty(column.shape, narrow.dtype)
            column[: self.size] = narrow
        return column if self.capacity > 1 else column[0, ...]


@_arrays.jit
def _stack(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack(arrays)
