"""What counts as a dataset, and what one may tell of itself."""

import copy
from collections.abc import Callable, Mapping, Sized
from typing import Any

STATE_METHODS = {"get_state": "set_state", "state_dict": "load_state_dict"}


def check(name: str, dataset: Any) -> None:
    iterable = hasattr(dataset, "__iter__") or hasattr(dataset, "__getitem__") or callable(dataset)
    if isinstance(dataset, Mapping | str) or not iterable:
        raise TypeError(
            f"`{name}` must be an iterable of batches, or a function that returns one; got "
            f"{'None' if dataset is None else 'a ' + type(dataset).__name__}. "
            "For arrays, use `data.ArrayLoader(arrays, batch_size)`."
        )


def is_function(dataset: Any) -> bool:
    return callable(dataset) and not hasattr(dataset, "__iter__")


def opened(dataset: Any, epoch: int | None = None) -> Any:
    """Returns the iterable itself, set to `epoch` if it knows of epochs."""
    if is_function(dataset):
        dataset = dataset()
        check("dataset()", dataset)
    if epoch is not None and hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return dataset


def length_of(dataset: Any) -> int | None:
    """Returns the number of batches in one pass, if the dataset tells."""
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, OverflowError):  # Some loaders have a `__len__` that works only at times.
        return None


def accessors(holder: Any) -> list[Callable[..., Any]]:
    """Returns the methods that get and set the state of an iterator or a dataset; none if it has none."""
    for names in STATE_METHODS.items():
        if all(hasattr(holder, name) for name in names):
            return [getattr(holder, name) for name in names]
    return []


def snapshot(state: Any) -> Any:
    if type(state) is dict and all(type(value) in (int, str, float, bool) for value in state.values()):
        return dict(state)  # The usual case, and far quicker.
    return copy.deepcopy(state)
