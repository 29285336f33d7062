"""Stands in for a dataset that a thread reads, and reports the position of whoever takes the batches."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from absl import logging

from jaxloop._util import _datasets
from jaxloop.data._reader import Failure, Reader, noted, result
from jaxloop.types import Batch

_READINGS = (*_datasets.STATE_METHODS, "ends_epoch")
_ABILITIES = ("is_endless", "marks_epochs", "position_is_global")
_SECONDS_OF_A_LONG_WAIT = 10.0


def prefetched(dataset: Any, size: int | None) -> Any:
    """Returns a function for a function, an iterator for an iterator, and else an iterable."""
    # The thread of one pass may still be in the dataset when the next pass begins.
    lock = threading.Lock()

    def opened() -> "_StandIn":
        with _holding(lock):
            inner = _datasets.opened(dataset)
        return (_Iterator if _goes_on(inner) else _Iterable)(inner, size, lock)

    return opened if _datasets.is_function(dataset) else opened()


def unwrapped(dataset: Any) -> Any:
    return unwrapped(dataset._inner) if isinstance(dataset, _StandIn) else dataset


def _goes_on(dataset: Any) -> bool:
    """Whether it is an iterator whose `__iter__` only returns it. Some loaders begin a pass there instead."""
    if not isinstance(dataset, Iterator):
        return False
    code = getattr(type(dataset).__iter__, "__code__", None)
    return code is None or not code.co_names


@contextlib.contextmanager
def _holding(lock: threading.Lock) -> Iterator[None]:
    if not lock.acquire(timeout=_SECONDS_OF_A_LONG_WAIT):
        logging.warning(
            "`prefetch` waits for a read of the dataset's last pass, whose batch will be dropped. To go on with a "
            "stream, make `prefetch(iter(dataset))` once, and pass it to every call."
        )
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _StandIn:
    """Has the methods for a position that `inner` has. They answer for the last batch that was handed out."""

    def __init__(self, inner: Any, size: int | None, lock: threading.Lock) -> None:
        self._inner, self._size, self._lock = inner, size, lock
        self._readings: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _ABILITIES:
            return getattr(self._inner, name)
        if name in _READINGS:
            return functools.partial(self._read, name, getattr(self._inner, name))
        if name == "set_epoch" or name in _datasets.STATE_METHODS.values():
            return functools.partial(self._set, name, getattr(self._inner, name))
        raise AttributeError(f"What `prefetch` returns has no attribute {name!r}. Use that of the dataset itself.")

    def _read(self, name: str, method: Callable[[], Any]) -> Any:
        if name in self._readings:
            return _datasets.snapshot(result(self._readings[name]))
        with _holding(self._lock):
            return method()

    def _set(self, name: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._forget(name)
        with _holding(self._lock):
            return method(*arguments, **options)

    def _forget(self, setter: str) -> None:
        self._readings.clear()


class _Iterable(_StandIn):
    _last_pass: "weakref.ref[_Iterator] | None" = None

    def __iter__(self) -> "_Iterator":
        self._readings.clear()
        with _holding(self._lock):
            new = _Iterator(iter(self._inner), self._size, self._lock, self)
            if (last := self._last_pass and self._last_pass()) and last._inner is new._inner:
                last._stop()
        self._last_pass = weakref.ref(new)
        return new

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)


class _Iterator(_StandIn):
    """Its thread starts with the first `next`, and ends with the data or once the iterator is dropped."""

    def __init__(self, inner: Any, size: int | None, lock: threading.Lock, dataset: _Iterable | None = None) -> None:
        super().__init__(inner, size, lock)
        self._dataset = dataset
        self._reader: Reader | None = None
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._trusts_position = False

    def __del__(self) -> None:
        self._stop()

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Batch:
        outcome, position = (self._reader or self._start()).take()
        self._note(position)
        if type(outcome) is Failure and isinstance(outcome.error, StopIteration):
            self._stop()
        return result(outcome)

    def _start(self) -> Reader:
        if self._dataset is None and _history.add(self._inner) and not self._trusts_position:
            logging.warning(
                "This iterator was prefetched before, and the batches that were read ahead then are skipped. Call "
                "`prefetch` once, and pass its result to every call."
            )
        self._trusts_position = True
        holders = [self] if self._dataset is None else [self, self._dataset]
        found = [(holder, name) for holder in holders for name in _READINGS if hasattr(holder, name)]
        getters = [getattr(holder._inner, name) for holder, name in found]
        self._slots = [(holder._readings, name) for holder, name in found]
        with _holding(self._lock):
            self._note(list(map(noted, getters)))  # The wait for the first batch may be interrupted.
        self._reader = Reader(self._inner, getters, self._size, self._lock)
        return self._reader

    def _note(self, position: list[Any]) -> None:
        for (readings, name), reading in zip(self._slots, position, strict=True):
            readings[name] = reading

    def _forget(self, setter: str) -> None:
        self._trusts_position = True
        if setter != "set_epoch":
            self._stop()
            self._readings.clear()

    def _stop(self) -> None:
        if self._reader is not None:
            self._reader.stop()
            self._reader = None


class _History:
    """The iterators that a thread has read. Of those that allow no weak reference, it holds on to the last."""

    def __init__(self) -> None:
        self._weak: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last: Any = None

    def add(self, iterator: Any) -> bool:
        """Returns whether it was there already."""
        known = iterator is self._last or id(iterator) in self._weak
        try:
            self._weak[id(iterator)] = iterator
        except TypeError:
            self._last = iterator
        return known


_history = _History()
