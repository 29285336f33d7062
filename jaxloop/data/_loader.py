"""Batches from arrays that fit in memory, and a thread for slow loaders. Anything more is a job for Grain."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop._util import _checks, _datasets, _tree
from jaxloop.data import _prefetch
from jaxloop.types import Batch


class ArrayLoader:
    """Serves a pytree of arrays in batches of rows. Each `iter()` starts the next epoch.

    Its iterators have `get_state` and `set_state`.

    Args:
        arrays: Arrays that all have the same number of rows.
        batch_size: Rows in a batch. In a job of several processes, each gets its share of those.
        shuffle: Use a new order in each epoch, which depends only on `seed` and the epoch.
        seed: An integer.
        repeat: Go on from epoch to epoch without end.
        drop_remainder: Leave out each epoch's short last batch.
    """

    marks_epochs = True
    position_is_global = True

    def __init__(
        self,
        arrays: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        repeat: bool = False,
        drop_remainder: bool = False,
    ) -> None:
        self._columns, self._structure, self._rows = _columns(arrays)
        self._batch_size = _checks.integer("batch_size", batch_size)
        self._shuffle = shuffle
        self._seed = _checks.integer("seed", seed, minimum=0)
        self._repeat = repeat
        self._epoch = 0
        self._fewest_rows = self._batch_size if drop_remainder else 1
        self._identity = f"{self._rows} rows, " + (f"shuffled with seed {self._seed}" if shuffle else "in order")
        self._length = (math.floor if drop_remainder else math.ceil)(self._rows / self._batch_size)
        if not self._length:
            raise ValueError(
                f"{self._rows} rows give no batch of {batch_size} with drop_remainder=True. "
                "Use a smaller batch, or keep the remainder."
            )

    @property
    def repeat(self) -> bool:
        """Whether the loader goes on without end."""
        return self._repeat

    @property
    def is_endless(self) -> bool:
        """Whether a pass never ends, so that a loop needs a number of steps."""
        return self._repeat

    def __len__(self) -> int:
        """The number of batches in one epoch."""
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return _ArrayIterator(self, self._epoch - 1)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` start that epoch, counted from 0."""
        self._epoch = _checks.integer("epoch", epoch, minimum=0)

    def _order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._rows)
        # Unlike `Generator`, `RandomState` promises the same stream in every NumPy release.
        return np.random.RandomState(np.random.PCG64([self._seed, epoch])).permutation(self._rows)


class _ArrayIterator:
    def __init__(self, loader: ArrayLoader, epoch: int) -> None:
        self._loader = loader
        self._processes, self._process = jax.process_count(), jax.process_index()
        self._seek(epoch, 0)

    def _seek(self, epoch: int, row: int) -> None:
        self._epoch, self._row, self._order = epoch, row, self._loader._order(epoch)

    def __iter__(self) -> "_ArrayIterator":
        return self

    def __next__(self) -> Batch:
        loader = self._loader
        if self.ends_epoch():
            if not loader.repeat:
                raise StopIteration
            self._seek(self._epoch + 1, 0)
        rows = self._order[self._row : self._row + loader._batch_size]
        self._row += len(rows)
        if self._processes > 1:
            rows = np.array_split(rows, self._processes)[self._process]
        return loader._structure.unflatten([column.take(rows, 0) for column in loader._columns])

    def ends_epoch(self) -> bool:
        """Whether the last batch was the last of its epoch."""
        return self._loader._rows - self._row < self._loader._fewest_rows

    def get_state(self) -> dict[str, Any]:
        """Returns the position. It counts rows, so it holds for any batch size."""
        return {"epoch": self._epoch, "row": self._row, "order": self._loader._identity}

    def set_state(self, saved: dict[str, Any]) -> None:
        """Goes to a position that `get_state` returned."""
        if saved["order"] != self._loader._identity:
            logging.warning(
                "The ArrayLoader was saved with %s, but now has %s. The rest of this epoch may repeat or miss rows.",
                saved["order"],
                self._loader._identity,
            )
        self._seek(saved["epoch"], saved["row"])


def prefetch(dataset: Any, size: int | None = None) -> Any:
    """Has a thread read a slow dataset ahead. The batches, the errors and the saved position stay the same.

    Args:
        dataset: An iterable, an iterator, or a function that returns one. The result is of the same kind.
        size: How many batches may wait. By default, as many as fit in 64 MiB, from 2 to 1,000.
    """
    _datasets.check("dataset", dataset)
    return _prefetch.prefetched(dataset, _checks.optional_integer("size", size))


def random_split(key: jax.Array, arrays: Any, sizes: Sequence[float]) -> list[Any]:
    """Deals the rows of a pytree of arrays at random into parts that do not overlap.

    `sizes` are counts that add up to the number of rows, or fractions that add up to 1.
    """
    columns, structure, rows = _columns(arrays)
    if isinstance(key, numbers.Integral):
        raise TypeError(f"`key` must be a JAX key; got {key}. Use `jax.random.key({key})`.")
    order = np.asarray(jax.random.permutation(key, rows))
    parts = np.split(order, _split_points(_checks.listed("sizes", sizes), rows))
    return [structure.unflatten([column[part] for column in columns]) for part in parts]


def _split_points(sizes: list[float], rows: int) -> np.ndarray:
    counted = all(isinstance(size, numbers.Integral) for size in sizes)
    if not sizes or min(sizes) < 0 or not (sum(sizes) == rows if counted else math.isclose(sum(sizes), 1)):
        raise ValueError(
            f"`sizes` must be counts that add up to the {rows} rows, or fractions that add up to 1; got {sizes}."
        )
    ends = np.cumsum(sizes) if counted else np.round(np.cumsum(sizes) * rows).astype(int)
    if any(size > 0 and not got for size, got in zip(sizes, np.diff(ends, prepend=0), strict=True)):
        raise ValueError(f"The fractions {sizes} of {rows} rows leave a part empty. Give counts instead.")
    return ends[:-1]


def _columns(arrays: Any) -> tuple[list[np.ndarray], Any, int]:
    """Returns the leaves as NumPy arrays, their structure, and the number of rows that they share."""
    named = [(_tree.under("arrays", path), np.asarray(leaf)) for path, leaf in _tree.named_leaves(arrays)]
    for path, column in named:
        if not column.ndim:
            raise ValueError(f"{path} is a single value, not an array of rows. Wrap lists in `np.asarray`.")
    sizes = {len(column) for _, column in named}
    if len(sizes) != 1 or 0 in sizes:
        found = _tree.some(f"{path} has {len(column)}" for path, column in named) or "there are no arrays"
        raise ValueError(f"All arrays must have the same number of rows, and at least one: {found}.")
    return [column for _, column in named], jax.tree.structure(arrays), sizes.pop()
