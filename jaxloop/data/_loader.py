"""Batches from arrays that fit in memory."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NotRequired, Self, SupportsInt, TypedDict

import jax
import numpy as np
from absl import logging

from jaxloop._util import _checks, _repr, _tree
from jaxloop.types import Batch, PyTree

# Anchors, positives and negatives are three arrays of one shape. A longer list of such arrays holds examples.
_MOST_LIKE_COLUMNS = 3
_SETTINGS = ("arrays", "batch_size", "shuffle", "seed", "repeat", "drop_remainder")


class ArrayLoader:
    """Serves a pytree of arrays in batches of rows. Each `iter()` starts the next epoch.

    Its iterators have `get_state` and `set_state`, so a run resumes at the exact row. Its settings cannot be changed.

    With a function as `batch_size`, each size is compiled once, so use only a few.

    Args:
        arrays: A pytree of arrays that all have the same number of rows.
        batch_size: The rows in a batch. In a job of several processes this is the global batch, and each process
            gets its part of it. It may be a function from the batch's index, counted from 0 over all epochs, to its
            size; the loader then has no `len`.
        shuffle: Use a new order in each epoch, which depends only on `seed` and the epoch.
        seed: The seed of the shuffle, 0 or more.
        repeat: Go on from epoch to epoch without end.
        drop_remainder: Leave out each epoch's short last batch.

    Attributes:
        is_fixed: True: its batches do not depend on the training, so a loop may read them ahead of your actions.
        marks_epochs: True: its iterators have `ends_epoch()`, so a loop can count epochs even with `repeat`.
        position_is_global: True: its position is the same in all processes, so a run can resume with another
            number of them.

    Example:
        >>> import numpy as np
        >>> from jaxloop.data import ArrayLoader
        >>> loader = ArrayLoader({"x": np.arange(5)}, batch_size=2)
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    is_fixed = True
    marks_epochs = True
    position_is_global = True

    def __init__(
        self,
        arrays: PyTree,
        batch_size: int | Callable[[int], SupportsInt],
        *,
        shuffle: bool = False,
        seed: int = 0,
        repeat: bool = False,
        drop_remainder: bool = False,
    ) -> None:
        self._table = _Table(arrays)
        self._batch_size = batch_size if callable(batch_size) else _checks.integer("batch_size", batch_size)
        self._drop_remainder = drop_remainder
        self._shuffle = shuffle
        self._seed = _checks.integer("seed", seed, minimum=0)
        self._repeat = repeat
        self._next_epoch = 0
        self._first_indices = {0: 0}  # That of the first batch of each epoch, as far as they are known.

        num_rows = self._table.num_rows
        # Checkpoints hold this text, so its wording must not change.
        order = f"shuffled with seed {self._seed}" if shuffle else "in order"
        self._order_name = f"{num_rows} rows, {order}"

        self._size_of(0)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS and type(self) is ArrayLoader:
            advice = "give it a function from the batch's index to the size" if name == "batch_size" else "make another"
            raise AttributeError(
                f"An `ArrayLoader`'s `{name}` cannot be changed, since a resume would not know; {advice}."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        options = {"shuffle": self._shuffle or None, "repeat": self._repeat or None}
        return _repr.of(self, rows=self._table.num_rows, batch_size=self._batch_size, **options)

    @property
    def repeat(self) -> bool:
        """The `repeat` that the loader was made with."""
        return self._repeat

    @property
    def is_endless(self) -> bool:
        """Whether a pass never ends, so that a loop needs a number of steps."""
        return self.repeat

    @property
    def order_name(self) -> str:
        """Internal. What settles the order of the rows, in words."""
        return self._order_name

    @property
    def columns(self) -> list[np.ndarray]:
        """Internal. The leaves of the arrays."""
        return self._table.columns

    def __len__(self) -> int:
        """Returns the number of batches in one epoch."""
        if callable(self._batch_size):
            raise TypeError("An `ArrayLoader` whose batch size follows a schedule has no length.")
        count, remainder = divmod(self._table.num_rows, self._batch_size)
        return count + bool(remainder and not self._drop_remainder)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        epoch = self._next_epoch
        self._next_epoch += 1
        return _ArrayIterator(self, epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that the next `iter()` starts.

        Args:
            epoch: Its number, counted from 0.
        """
        self._next_epoch = _checks.integer("epoch", epoch, minimum=0)

    def _size_of(self, index: int) -> int:
        size = self._batch_size
        if callable(size):
            size = _checks.integer(f"batch_size({index})", np.asarray(size(index)).item())
        if self._drop_remainder and size > self._table.num_rows:
            raise ValueError(
                f"{self._table.num_rows} rows give no batch of {size} with drop_remainder=True. "
                "Use a smaller batch, or keep the remainder."
            )
        return size

    def _ends_epoch(self, row: int, next_size: int) -> bool:
        return self._table.num_rows - row < (next_size if self._drop_remainder else 1)

    def _index_at(self, epoch: int, row: int) -> int:
        """Returns the index of the batch that begins there. Only a schedule needs it."""
        if not callable(self._batch_size):
            return 0
        at_epoch = (
            epoch if epoch in self._first_indices else max(known for known in self._first_indices if known < epoch)
        )
        index = self._first_indices[at_epoch]
        at_row = 0
        while (at_epoch, at_row) < (epoch, row):
            at_row += self._size_of(index)
            index += 1
            if self._ends_epoch(at_row, self._size_of(index)):
                at_epoch += 1
                at_row = 0
        return index

    def _row_order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._table.num_rows)
        # Unlike `Generator`, `RandomState` promises the same stream in every NumPy release.
        rng = np.random.RandomState(np.random.PCG64([self._seed, epoch]))
        return rng.permutation(self._table.num_rows)


class _Position(TypedDict):
    """Checkpoints hold these keys."""

    epoch: int
    row: int
    order: str
    index: NotRequired[int]


class _ArrayIterator:
    is_fixed = True

    def __init__(self, loader: ArrayLoader, epoch: int) -> None:
        self._loader = loader
        self._process_count = jax.process_count()
        self._process_index = jax.process_index()
        self._is_scheduled = callable(loader._batch_size)
        self._seek(epoch, 0, loader._index_at(epoch, 0))

    def _seek(self, epoch: int, row: int, index: int) -> None:
        self._epoch = epoch
        self._order = self._loader._row_order(epoch)
        self._move_to(row, index)

    def _move_to(self, row: int, index: int) -> None:
        loader = self._loader
        self._row = row
        self._index = index
        self._next_size = loader._size_of(index)
        self._is_at_end = loader._ends_epoch(row, self._next_size)
        if self._is_at_end and self._is_scheduled:
            loader._first_indices[self._epoch + 1] = index

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        loader = self._loader
        if self._is_at_end:
            if not loader.repeat:
                raise StopIteration
            self._seek(self._epoch + 1, 0, self._index)
        rows = self._order[self._row : self._row + self._next_size]
        self._move_to(self._row + len(rows), self._index + 1)
        if self._process_count > 1:
            rows = np.array_split(rows, self._process_count)[self._process_index]
        return loader._table.take(rows)

    def ends_epoch(self) -> bool:
        """Returns whether the last batch was the last of its epoch."""
        return self._is_at_end

    def get_state(self) -> _Position:
        """Returns the position. It counts rows, so it holds for any batch size."""
        position: _Position = {"epoch": self._epoch, "row": self._row, "order": self._loader._order_name}
        if self._is_scheduled:
            position["index"] = self._index
        return position

    def set_state(self, saved: _Position) -> None:
        """Goes to a position that `get_state` returned."""
        if saved["order"] != self._loader._order_name:
            logging.warning(
                "The ArrayLoader was saved with %s, but now has %s. The rest of this epoch may repeat or miss rows.",
                saved["order"],
                self._loader._order_name,
            )
        index = saved["index"] if "index" in saved else self._loader._index_at(saved["epoch"], saved["row"])
        self._seek(saved["epoch"], saved["row"], index)


def loader_of(dataset: object) -> ArrayLoader | None:
    """Returns the `ArrayLoader` that it is, or is an iterator of."""
    if isinstance(dataset, _ArrayIterator):
        return dataset._loader
    return dataset if type(dataset) is ArrayLoader else None


def random_split(key: jax.Array, arrays: PyTree, sizes: Sequence[float]) -> list[PyTree]:
    """Splits the rows of a pytree of arrays at random into parts that do not overlap.

    Args:
        key: A JAX random key.
        arrays: A pytree of arrays that all have the same number of rows.
        sizes: Counts that add up to the number of rows, or fractions that add up to 1.

    Returns:
        One pytree of NumPy arrays for each size.

    Example:
        >>> import jax, numpy as np
        >>> from jaxloop.data import random_split
        >>> train, test = random_split(jax.random.key(0), {"x": np.arange(10)}, [0.8, 0.2])
        >>> len(train["x"]), len(test["x"])
        (8, 2)
    """
    table = _Table(arrays)
    if isinstance(key, numbers.Integral):
        raise TypeError(f"`key` must be a JAX key; got {key}. Use `jax.random.key({key})`.")
    order = np.asarray(jax.random.permutation(key, table.num_rows))
    split_points = _split_points(_checks.listed("sizes", sizes), table.num_rows)
    return [table.take(rows) for rows in np.split(order, split_points)]


def _split_points(sizes: list[float], num_rows: int) -> np.ndarray:
    are_counts = all(isinstance(size, numbers.Integral) for size in sizes)
    adds_up = sum(sizes) == num_rows if are_counts else math.isclose(sum(sizes), 1)
    if not sizes or min(sizes) < 0 or not adds_up:
        raise ValueError(
            f"`sizes` must be counts that add up to the {num_rows} rows, or fractions that add up to 1; got {sizes}."
        )
    ends = np.cumsum(sizes)
    if not are_counts:
        ends = np.round(ends * num_rows).astype(int)
    counts = np.diff(ends, prepend=0)
    if any(size > 0 and count == 0 for size, count in zip(sizes, counts, strict=True)):
        raise ValueError(f"The fractions {sizes} of {num_rows} rows leave a part empty. Give counts instead.")
    return ends[:-1]


def _check_no_examples(arrays: PyTree) -> None:
    """Refuses what holds one example in each item. As a pytree, each would be cut along its own first axis."""
    for path, node in _tree.named_leaves(arrays, _looks_like_examples):
        if _looks_like_examples(node):
            raise TypeError(
                f"{_tree.under('arrays', path)} is a {type(node).__name__} of {len(node)} examples, but it must be "
                "arrays with a row for each. Stack them: `jax.tree.map(lambda *rows: np.stack(rows), *examples)`. "
                "If its items are such arrays already, put them in a tuple."
            )


def _looks_like_examples(node: Any) -> bool:
    if type(node) is list and len(node) > _MOST_LIKE_COLUMNS:
        forms = {tuple(map(np.shape, jax.tree.leaves(item))) for item in node[: _MOST_LIKE_COLUMNS + 1]}
        dtypes = {getattr(item, "dtype", None) for item in node[: _MOST_LIKE_COLUMNS + 1]}
        return len(forms) == len(dtypes) == 1 and forms != {((),)}
    is_indexable = isinstance(node, Sized) and hasattr(node, "__getitem__") and not hasattr(node, "__array__")
    if not is_indexable or isinstance(node, Mapping) or not jax.tree_util.all_leaves([node]):
        return False
    return len(node) > 0 and isinstance(node[0], tuple | Mapping)


class _Table:
    """A pytree of arrays, checked to have one number of rows."""

    def __init__(self, arrays: PyTree) -> None:
        _check_no_examples(arrays)
        named = [(_tree.under("arrays", path), np.asarray(leaf)) for path, leaf in _tree.named_leaves(arrays)]
        for path, column in named:
            if not column.ndim:
                raise ValueError(f"{path} is a single value, not an array of rows. Wrap lists in `np.asarray`.")
        lengths = {len(column) for _, column in named}
        if len(lengths) != 1 or 0 in lengths:
            found = _tree.some(f"{path} has {len(column)}" for path, column in named) or "there are no arrays"
            raise ValueError(f"All arrays must have the same number of rows, and at least one: {found}.")
        self.num_rows = lengths.pop()
        self.columns = [column for _, column in named]
        self._structure = jax.tree.structure(arrays)

    def take(self, rows: np.ndarray) -> PyTree:
        return jax.tree_util.tree_unflatten(self._structure, [column.take(rows, 0) for column in self.columns])
