"""What counts as a dataset, and what one may declare about itself."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sized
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
