"""What counts as a dataset, and what one may declare about itself."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from jaxloop._util._tree import PyTree

Dataset = Any
"""An iterable of batches, an iterator, or a function that returns one. Its other abilities are all optional."""

STATE_METHODS = {"get_state": "set_state", "state_dict": "load_state_dict"}
"""The getter and the setter of a position, as Grain and as PyTorch name them."""

_PLAIN = (int, str, float, bool)
# A longer list in a position is taken for data, and compared as a whole.
_MOST_FIELDS = 32


def check(name: str, dataset: object) -> None:
    """Raises unless the argument `name` is a dataset. A dict is refused: it is most likely one batch."""
    is_readable = hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__") or callable(dataset)
    if isinstance(dataset, Mapping | str) or not is_readable:
        found = "None" if dataset is None else f"a {type(dataset).__name__}"
        raise TypeError(
            f"`{name}` must be an iterable of batches, or a function that returns one; got {found}. "
            "For arrays, use `data.ArrayLoader(arrays, batch_size)`; for no data at all, `data.NoData()`."
        )


def is_function(dataset: Dataset) -> bool:
    """Whether the dataset must be called to get an iterable."""
    return callable(dataset) and not hasattr(dataset, "__iter__")


def is_fixed(dataset: Dataset) -> bool:
    """Whether it declares that its batches do not depend on the training, so that they may be read at any time."""
    return getattr(dataset, "is_fixed", False) is True


def is_global(dataset: Dataset) -> bool:
    """Whether it declares that its position holds for any number of processes."""
    return getattr(dataset, "position_is_global", False) is True


def is_endless(dataset: Dataset) -> bool:
    return getattr(dataset, "is_endless", False) is True


def opened(dataset: Dataset, epoch: int | None = None) -> Dataset:
    """Returns the iterable, calling `dataset` if it is a function. It is set to `epoch`, if it can be."""
    if is_function(dataset):
        dataset = dataset()
        check("dataset()", dataset)
    if epoch is not None:
        for set_epoch in epoch_setters(dataset):
            set_epoch(epoch)
    return dataset


def epoch_setters(dataset: Dataset, depth: int = 4) -> list[Callable[[int], object]]:
    """Returns the dataset's `set_epoch`; or else those of the parts that it holds, under PyTorch's names for them."""
    if hasattr(dataset, "set_epoch"):
        return [dataset.set_epoch]
    parts = [getattr(dataset, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    if isinstance(getattr(dataset, "datasets", None), list):
        parts += dataset.datasets
    setters = []
    for part in parts if depth else ():
        if part is not None:
            setters += [setter for setter in epoch_setters(part, depth - 1) if setter not in setters]
    return setters


def length_of(dataset: Dataset) -> int | None:
    """Returns the number of batches in one pass, or None if the dataset does not say."""
    if not isinstance(dataset, Sized):
        return None
    try:
        return len(dataset)
    except (TypeError, OverflowError):  # Some loaders have a `__len__` that works only at times.
        return None


def accessors(holder: object) -> list[Callable[..., Any]]:
    """Returns the getter and the setter of an iterator's or a dataset's position; an empty list if it has none."""
    for getter, setter in STATE_METHODS.items():
        if hasattr(holder, getter) and hasattr(holder, setter):
            return [getattr(holder, getter), getattr(holder, setter)]
    return []


def snapshot(state: PyTree, last: PyTree = None) -> PyTree:
    """Returns a deep copy of a position, which its dataset may go on to change.

    A position is copied for every batch, and may hold the order of a whole epoch. So the parts that have not changed
    are shared with `last`, an earlier result.
    """
    if type(state) is dict:
        if all(type(value) in _PLAIN for value in state.values()):
            return state.copy()  # The usual case, and far quicker.
        last = last if type(last) is dict else {}
        return {key: snapshot(value, last.get(key)) for key, value in state.items()}
    if type(state) in (list, tuple) and type(last) is type(state) and len(last) == len(state) <= _MOST_FIELDS:
        return type(state)(map(snapshot, state, last))
    return last if _is_unchanged(state, last) else copy.deepcopy(state)


def is_same_state(old: PyTree, new: PyTree) -> bool:
    """Compares two results of `snapshot`."""
    if type(old) is type(new) is dict:
        return old.keys() == new.keys() and all(is_same_state(old[key], new[key]) for key in old)
    if type(old) in _PLAIN:
        return bool(type(old) is type(new) and old == new)
    return old is new or _is_unchanged(old, new)


def _is_unchanged(value: Any, last: Any) -> bool:
    if type(value) is not type(last):
        return False
    if hasattr(value, "__array__") and hasattr(value, "dtype"):
        with contextlib.suppress(TypeError):  # A random key, or a tensor on a GPU.
            return value.dtype == last.dtype and np.array_equal(value, last)
    elif type(value) in (list, tuple, bytes, str):
        with contextlib.suppress(ValueError, RuntimeError):  # It holds arrays, whose comparison is no truth value.
            return value == last
    return False


def iter_only_returns_self(iterator: object) -> bool:
    """Whether `iter(iterator)` continues where it is. Some loaders are their own iterator, but restart in `__iter__`.

    Both kinds return `self`, and a trial call would restart the loader, so only the method's code tells them apart:
    a plain `return self` uses no attribute and no global.
    """
    method = getattr(type(iterator), "__iter__", None)
    code = getattr(method, "__code__", None)
    return code is None or not code.co_names


def goes_on_where_it_was(dataset: Dataset) -> bool:
    """Whether a second pass over it begins where the first has stopped."""
    return isinstance(dataset, Iterator) and iter_only_returns_self(dataset)


def has_global_position(dataset: object, state: object) -> bool:
    """Whether it is Grain's `ElasticIterator`, which cannot declare that it counts the rows of all processes.

    It does so over a `MapDataset`. Over an `IterDataset`, its state is that of this process's shards.
    """
    return type(dataset).__name__ == "ElasticIterator" and isinstance(state, dict) and "global_next_index" in state


def unsaved_generator(dataset: object) -> object:
    """Returns the `generator` of torchdata's loader. Its state misses a draw from that, which alters later epochs."""
    return getattr(dataset, "generator", None) if type(dataset).__module__.startswith("torchdata.") else None
