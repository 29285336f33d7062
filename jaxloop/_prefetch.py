"""Reads a dataset in a thread, and reports the position of whoever takes the batches."""

import atexit
import contextvars
import copy
import functools
import numbers
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop import _datasets
from jaxloop.types import Batch

_MOST_BATCHES = 1000
_MOST_BYTES = 64 * 2**20
_BYTES_OF_AN_OBJECT = 4 * 2**20  # What one holds cannot be seen.
_SECONDS_AT_EXIT = 1.0
_READINGS = (*_datasets.STATE_METHODS, "ends_epoch")
_SCALARS = (str, bytes, numbers.Number, np.generic)


def prefetched(dataset: Any, size: int | None) -> Any:
    """Returns a function for a function, an iterator for an iterator, and else an iterable."""
    # The thread of one pass may still be in the dataset when the next pass begins.
    lock = threading.Lock()

    def opened() -> "_StandIn":
        with lock:
            inner = _datasets.opened(dataset)
        return (_Iterator if isinstance(inner, Iterator) else _Iterable)(inner, size, lock)

    return opened if _datasets.is_function(dataset) else opened()


def unwrapped(dataset: Any) -> Any:
    return unwrapped(dataset._inner) if isinstance(dataset, _StandIn) else dataset


class _Failure(NamedTuple):
    """Stands for what a call in the thread would have returned."""

    error: BaseException


def _result(outcome: Any) -> Any:
    if type(outcome) is _Failure:
        raise outcome.error
    return outcome


class _StandIn:
    """Has the methods for a position that `inner` has. They answer for the last batch that was handed out."""

    def __init__(self, inner: Any, size: int | None, lock: threading.Lock) -> None:
        self._inner, self._size, self._lock = inner, size, lock
        self._readings: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _READINGS:
            return functools.partial(self._read, name, getattr(self._inner, name))
        if name == "set_epoch" or name in _datasets.STATE_METHODS.values():
            return functools.partial(self._set, name, getattr(self._inner, name))
        raise AttributeError(f"What `prefetch` returns has no attribute {name!r}. Use that of the dataset itself.")

    def _read(self, name: str, method: Callable[[], Any]) -> Any:
        if name in self._readings:
            return _result(self._readings[name])
        with self._lock:
            return method()

    def _set(self, name: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._forget(name)
        with self._lock:
            return method(*arguments, **options)

    def _forget(self, setter: str) -> None:
        self._readings.clear()


class _Iterable(_StandIn):
    def __iter__(self) -> "_Iterator":
        self._readings.clear()
        with self._lock:
            return _Iterator(iter(self._inner), self._size, self._lock, self)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)


class _Iterator(_StandIn):
    """Its thread starts with the first `next`, and ends with the data or once the iterator is dropped."""

    def __init__(self, inner: Any, size: int | None, lock: threading.Lock, dataset: _Iterable | None = None) -> None:
        super().__init__(inner, size, lock)
        self._dataset = dataset
        self._reader: _Reader | None = None
        self._slots: list[tuple[dict[str, Any], str]] = []

    def __del__(self) -> None:
        self._stop()

    def __iter__(self) -> "_Iterator":
        if self._reader is None:
            with self._lock:
                iter(self._inner)  # Some loaders are their own iterator, and begin a pass here.
        return self

    def __next__(self) -> Batch:
        outcome, position = (self._reader or self._start()).take()
        self._note(position)
        if type(outcome) is _Failure and isinstance(outcome.error, StopIteration):
            self._stop()
        return _result(outcome)

    def _start(self) -> "_Reader":
        holders = [self] if self._dataset is None else [self, self._dataset]
        found = [(holder, name) for holder in holders for name in _READINGS if hasattr(holder, name)]
        getters = [getattr(holder._inner, name) for holder, name in found]
        self._slots = [(holder._readings, name) for holder, name in found]
        with self._lock:
            self._note(list(map(_noted, getters)))  # The wait for the first batch may be interrupted.
        self._reader = _Reader(self._inner, getters, self._size, self._lock)
        return self._reader

    def _note(self, position: list[Any]) -> None:
        for (readings, name), reading in zip(self._slots, position, strict=True):
            readings[name] = reading

    def _forget(self, setter: str) -> None:
        if setter != "set_epoch":
            self._stop()
            self._readings.clear()

    def _stop(self) -> None:
        if self._reader is not None:
            self._reader.stop()
            self._reader = None


class _Reader:
    """A thread that reads `iterator`, and calls `getters` after each batch."""

    def __init__(
        self, iterator: Iterator[Batch], getters: list[Callable[[], Any]], size: int | None, lock: threading.Lock
    ) -> None:
        self._iterator, self._getters, self._size, self._lock = iterator, getters, size, lock
        self._asked: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, list[Any]]] = queue.SimpleQueue()
        self._room, self._stopped = 0, False
        run = functools.partial(contextvars.copy_context().run, self._run)
        self.thread = threading.Thread(target=run, name="jaxloop-prefetch", daemon=True)
        self.thread.start()
        _readers.add(self)

    def take(self) -> tuple[Any, list[Any]]:
        """Returns the next batch or failure, and what the getters gave after it."""
        self._asked.put(None)
        if self._results.empty() and not self.thread.is_alive():
            raise RuntimeError("The thread of `prefetch` is gone, as after a fork. Call `prefetch` in this process.")
        return self._results.get()

    def stop(self) -> None:
        self._stopped = True
        self._asked.put(None)

    def _run(self) -> None:
        ahead = 0
        while True:
            while ahead >= self._room and not self._stopped:
                self._asked.get()
                ahead -= 1
            with self._lock:
                if self._stopped:
                    return
                self._results.put((self._read(), list(map(_noted, self._getters))))
            ahead += 1

    def _read(self) -> Any:
        sizes: list[int] = []
        try:
            batch = _copied(next(self._iterator), sizes)
        except BaseException as error:
            self._room = 0  # The next read waits until it is asked for.
            return _Failure(error)
        self._room = self._size or max(2, min(_MOST_BATCHES, _MOST_BYTES // (sum(sizes) or 1)))
        return batch


def _noted(getter: Callable[[], Any]) -> Any:
    try:
        return _datasets.snapshot(getter())
    except BaseException as error:
        return _Failure(error)


def _copied(node: Any, sizes: list[int]) -> Any:
    """Returns a batch that its loader cannot overwrite, and adds about how many bytes its leaves take to `sizes`."""
    if type(node) is dict:  # JAX would sort the keys.
        return {key: _copied(child, sizes) for key, child in node.items()}
    if isinstance(node, np.ndarray):
        sizes.append(node.nbytes)
        return node.copy()
    if isinstance(node, _SCALARS):
        sizes.append(sys.getsizeof(node))
        return node
    if not jax.tree_util.all_leaves([node]):
        return jax.tree.map(lambda child: _copied(child, sizes), node, is_leaf=lambda child: child is not node)
    sizes.append(getattr(node, "nbytes", _BYTES_OF_AN_OBJECT))
    if isinstance(node, jax.Array):
        return node
    # A deep copy of a PyTorch view would hold all of the tensor behind it.
    return node.clone() if hasattr(node, "clone") else copy.deepcopy(node)


_readers: weakref.WeakSet[_Reader] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from native code while Python shuts down can abort the process."""
    readers, deadline = list(_readers), time.monotonic() + _SECONDS_AT_EXIT
    for reader in readers:
        reader.stop()
    for reader in readers:
        reader.thread.join(max(0.0, deadline - time.monotonic()))
