"""Proxies for a dataset that a thread reads. They report the position of whoever takes the batches."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from absl import logging

from jaxloop._adapt import _datasets
from jaxloop._adapt._datasets import Dataset
from jaxloop._util import _checks, _repr, _tree
from jaxloop.data import _reader
from jaxloop.data._reader import Failure, Getter, Reader
from jaxloop.types import Batch

_GETTERS = (*_datasets.STATE_METHODS.keys(), "ends_epoch")
_SETTERS = (*_datasets.STATE_METHODS.values(), "set_epoch")
_ABILITIES = ("is_endless", "marks_epochs", "position_is_global")
_LONG_WAIT_SECONDS = 10.0


def prefetch(dataset: Dataset, size: int | None = None) -> Dataset:
    """Reads a slow dataset ahead, in a thread. The batches, the errors and the saved position stay the same.

    The result has a method `close()`, which a `with` block calls at its end. It stops the thread and frees the
    batches that wait; reading afterwards raises `ValueError`. It does not close `dataset`. Without it, the thread
    ends with the data, or when the iterator is garbage collected. What it had read ahead is then gone, so an iterator
    that was prefetched and not read to its end is refused a second time, unless its position has been set.

    The loader must not be tied to the caller's thread, run collectives, share a random generator with the script, or
    depend on what an action does. It sees the caller's default device, precision and kind of random keys, but no mesh.
    A pass must not depend on how far the one before it got, since a new pass drops the batches that wait. To continue
    one stream over several calls of a loop, make `prefetch(iter(dataset))` once, and pass it to each.

    `close()` waits up to a second for a read that is under way. On a function or an iterable, it closes every pass that
    was started from it. Python also calls it when a generator is dropped within `yield from batches`; a `for` loop
    avoids that. An iterator whose `__iter__` does more than `return self` is treated as an iterable.

    Args:
        dataset: An iterable, an iterator, or a function that returns one.
        size: How many batches may wait. By default, as many as fit in 64 MiB, from 2 to 1,000.

    Returns:
        A dataset of the same kind: an iterable, an iterator or a function.

    Example:
        >>> import itertools
        >>> from jaxloop.data import prefetch
        >>> with prefetch(itertools.count(), size=4) as batches:
        ...     next(batches), next(batches)
        (0, 1)
    """
    _datasets.check("dataset", dataset)
    size = _checks.optional_integer("size", size)
    # One lock for all passes, since the thread of one may still be in the dataset when the next begins.
    lock = threading.Lock()
    if _datasets.is_function(dataset):
        return _PrefetchedFunction(dataset, size, lock)
    return _wrap(dataset, size, lock)


def unwrapped(dataset: Dataset) -> Dataset:
    """Returns the dataset that was given to `prefetch`; any other as it is."""
    while isinstance(dataset, _Prefetched):
        dataset = dataset._inner
    return dataset


def _wrap(dataset: Dataset, size: int | None, lock: threading.Lock) -> "_Prefetched":
    if isinstance(dataset, Iterator) and _datasets.iter_only_returns_self(dataset):
        return _PrefetchedIterator(dataset, size, lock)
    return _PrefetchedIterable(dataset, size, lock)


def _closed_error() -> ValueError:
    return ValueError(
        "This result of `prefetch` is closed, and the batches that it had read ahead are gone. Close it only after "
        "its last use, or call `prefetch` again. A `with` block closes it, and so does dropping a generator that is "
        "in a `yield from` over it."
    )


class _Prefetched:
    """What all three kinds share: the dataset's declared abilities, the lock, and closing."""

    is_fixed = True  # Its thread reads ahead of any action.

    def __init__(self, inner: Dataset, size: int | None, lock: threading.Lock) -> None:
        self._inner = inner
        self._size = size
        self._lock = lock
        self._closed = False
        self._children: weakref.WeakSet[_Prefetched] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"prefetch({_repr.short(self._inner)})"

    def __getattr__(self, name: str) -> Any:
        if name in _ABILITIES:
            return getattr(self._inner, name)
        raise AttributeError(f"What `prefetch` returns has no attribute {name!r}. Use that of the dataset itself.")

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the threads of all passes, and frees the batches that wait. Calling it again does nothing.

        A read that is under way cannot be interrupted. This waits up to a second for it; if it takes longer, its
        thread ends when it returns.
        """
        _reader.join(self._abort())

    def _abort(self) -> list[Reader]:
        """Closes this and all that was opened from it, without waiting. Returns the readers that it stopped."""
        self._closed = True
        return [reader for child in list(self._children) for reader in child._abort()]

    def _check_open(self) -> None:
        if self._closed:
            raise _closed_error()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps the threads out of the dataset."""
        if not self._lock.acquire(timeout=_LONG_WAIT_SECONDS):
            logging.warning(
                "`prefetch` waits for a read of the dataset's last pass, whose batch will be dropped. To go on with a "
                "stream, make `prefetch(iter(dataset))` once, and pass it to every call."
            )
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()


class _PrefetchedFunction(_Prefetched):
    def __call__(self) -> _Prefetched:
        self._check_open()
        with self._locked():
            dataset = _datasets.opened(self._inner)
        child = _wrap(dataset, self._size, self._lock)
        self._children.add(child)
        return child


class _Positioned(_Prefetched):
    """Has the dataset's methods for a position. They answer for the last batch handed out, not the last one read."""

    def __init__(self, inner: Dataset, size: int | None, lock: threading.Lock) -> None:
        super().__init__(inner, size, lock)
        # What each getter gave right after that batch, by the getter's name.
        self._position: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        if name in _GETTERS:
            return functools.partial(self._get, name, getattr(self._inner, name))
        if name == "set_epoch" and not hasattr(self._inner, name) and _datasets.epoch_setters(self._inner):
            return functools.partial(self._set, name, functools.partial(_datasets.opened, self._inner))
        if name in _SETTERS:
            return functools.partial(self._set, name, getattr(self._inner, name))
        return super().__getattr__(name)

    def _get(self, name: str, getter: Getter) -> object:
        if name in self._position:
            return _datasets.snapshot(_reader.value_or_raise(self._position[name]))
        with self._locked():
            return getter()

    def _set(self, name: str, setter: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._check_open()
        self._before_setter(name)
        with self._locked():
            return setter(*args, **kwargs)

    def _before_setter(self, name: str) -> None:
        self._position.clear()


class _PrefetchedIterable(_Positioned):
    _last_pass: "weakref.ref[_PrefetchedIterator] | None" = None

    def __iter__(self) -> "_PrefetchedIterator":
        self._check_open()
        self._position.clear()
        previous = None if self._last_pass is None else self._last_pass()
        with self._locked():
            iterator = _PrefetchedIterator(iter(self._inner), self._size, self._lock, self)
            # If the loader is its own iterator, the previous thread would take batches from the new pass.
            if previous is not None and previous._inner is iterator._inner:
                previous._stop_reader()
        self._last_pass = weakref.ref(iterator)
        self._children.add(iterator)
        return iterator

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return bool(self._inner)


class _PrefetchedIterator(_Positioned):
    """Its thread starts with the first `next`, and ends with the data, or once the iterator is closed or dropped."""

    def __init__(
        self, inner: Iterator[Batch], size: int | None, lock: threading.Lock, parent: _PrefetchedIterable | None = None
    ) -> None:
        super().__init__(inner, size, lock)
        self._parent = parent
        self._reader: Reader | None = None
        # For each getter that the thread calls: the position that its result belongs in, and its name.
        self._slots: list[tuple[dict[str, object], str]] = []
        self._knows_position = False

    def __del__(self) -> None:
        self._stop_reader()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        self._check_open()
        reader = self._reader or self._start_reader()
        outcome, position = reader.take()
        if self._closed:  # Another thread closed it meanwhile, so batches before this one may have been dropped.
            self._stop_reader()
            raise _closed_error()
        self._record(position)
        if type(outcome) is Failure:
            if isinstance(outcome.error, StopIteration):
                self._stop_reader()
                _history.forget(self._inner)
            raise outcome.error
        return outcome

    def _start_reader(self) -> Reader:
        # A pass may hand out the same iterator after rewinding it, but nothing rewinds a generator.
        goes_on = self._parent is None or inspect.isgenerator(self._inner)
        trail = _history.trail_of(self._inner) if goes_on and not self._knows_position else None

        # Some loaders keep their position in the iterator, and others in the iterable.
        holders: list[_Positioned] = [self] if self._parent is None else [self, self._parent]
        found = [(holder, name) for holder in holders for name in _GETTERS if hasattr(holder._inner, name)]
        getters = [getattr(holder._inner, name) for holder, name in found]
        self._slots = [(holder._position, name) for holder, name in found]
        if trail is not None:
            trail.check_nothing_is_lost(self._inner, getters)
        self._knows_position = True
        with self._locked():
            # The wait for the first batch may be interrupted, and by then the thread has moved the dataset on.
            position = [_reader.capture(getter) for getter in getters]
            self._record(position)
        if goes_on:
            _history.add(self._inner, _Trail(self._lock, position, self._position))
        reader = Reader(self._inner, getters, self._size, self._lock, position)
        self._reader = reader
        return reader

    def _stop_reader(self) -> None:
        reader = self._reader
        if reader is not None:
            reader.stop()
            self._reader = None

    def _record(self, values: list[object]) -> None:
        for (position, name), value in zip(self._slots, values, strict=True):
            position[name] = value

    def _before_setter(self, name: str) -> None:
        self._knows_position = True
        if name != "set_epoch":
            self._stop_reader()
            self._position.clear()

    def _abort(self) -> list[Reader]:
        self._closed = True
        reader = self._reader
        if reader is None:
            return []
        reader.abort(_closed_error())
        self._reader = None
        return [reader]


class _Trail(NamedTuple):
    """What is left of an earlier `prefetch` of an iterator.

    Attributes:
        lock: Held by its thread for each read.
        read: What the iterator's getters gave after the last batch that was read.
        taken: What they gave after the last one that was handed out, by name.
    """

    lock: threading.Lock
    read: list[object]
    taken: dict[str, object]

    def check_nothing_is_lost(self, iterator: Iterator[Batch], getters: list[Getter]) -> None:
        if getters:
            with self.lock:
                now = [_reader.capture(getter) for getter in getters]
                was_set = not _is_same_position(now, self.read)
            if was_set or _is_same_position(now, list(self.taken.values())):
                return
        raise ValueError(
            f"This {type(iterator).__name__} was prefetched before, so the batches that were read ahead then would be "
            "skipped. Call `prefetch` once, and pass its result to every call; or give it a new iterator."
        )


def _is_same_position(one: list[object], other: list[object]) -> bool:
    return _tree.same_structure(one, other) and all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))


class _History:
    """The iterators that a thread has begun to read, and that have not come to their end."""

    def __init__(self) -> None:
        # By identity: an iterator need not be hashable, and two that are equal are still two.
        self._trails: dict[int, _Trail] = {}
        self._references: dict[int, object] = {}

    def trail_of(self, iterator: Iterator[Batch]) -> _Trail | None:
        return self._trails.get(id(iterator))

    def add(self, iterator: Iterator[Batch], trail: _Trail) -> None:
        for key in list(self._references):
            # An iterator such as a `map` allows no weak reference. It is held until nobody else knows of it.
            is_weak = isinstance(self._references.get(key), weakref.ref)
            if not is_weak and sys.getrefcount(self._references.get(key)) <= 2:
                self._drop(key)
        key = id(iterator)
        self._trails[key] = trail
        try:
            self._references[key] = weakref.ref(iterator, lambda _: self._drop(key))
        except TypeError:
            self._references[key] = iterator

    def forget(self, iterator: Iterator[Batch]) -> None:
        self._drop(id(iterator))

    def _drop(self, key: int) -> None:
        self._trails.pop(key, None)
        self._references.pop(key, None)


_history = _History()
