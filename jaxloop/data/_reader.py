"""A thread that reads batches ahead, and keeps copies of them."""

import atexit
import contextlib
import contextvars
import copy
import numbers
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxloop._adapt import _datasets
from jaxloop._state import _batches
from jaxloop._util import _settings
from jaxloop.types import Batch

_MIN_BATCHES = 2
_MAX_BATCHES = 1000
_MAX_BYTES = 64 * 2**20
_OPAQUE_OBJECT_BYTES = 4 * 2**20  # A guess, since what such an object holds cannot be seen.
_JOIN_SECONDS = 1.0
_SCALARS = (str, bytes, numbers.Number, np.generic)
_THREAD_NAME = "jaxloop-prefetch"

Getter = Callable[[], object]
"""A method that reports a dataset's position, such as `get_state`."""


class Failure(NamedTuple):
    """Takes the place of a result if the call in the thread raised."""

    error: BaseException


def value_or_raise(outcome: object) -> object:
    if type(outcome) is Failure:
        raise outcome.error
    return outcome


def capture(getter: Getter, last: object = None) -> object:
    """Returns a copy of what `getter` gives, or a `Failure`, which is raised only if someone asks for the value."""
    try:
        return _datasets.snapshot(getter(), last)
    except BaseException as error:
        return Failure(error)


def is_this_thread() -> bool:
    """Whether the caller runs in a thread of `prefetch`."""
    return threading.current_thread().name == _THREAD_NAME


class Reader:
    """Starts a thread that reads an iterator ahead of `take`.

    Args:
        iterator: What to read.
        getters: Called after each read; their results travel with the batch.
        size: How many batches may wait; None chooses by their size in bytes.
        lock: Held for each read.
        position: Kept up to date with what the getters gave last.
    """

    def __init__(
        self,
        iterator: Iterator[Batch],
        getters: list[Getter],
        size: int | None,
        lock: threading.Lock,
        position: list[object],
    ) -> None:
        self._iterator = iterator
        self._getters = getters
        self._position = position
        self._size = size
        self._lock = lock
        # Unlike a `Queue` or a `Condition`, these stay sound when a signal handler or `__del__` interrupts a call.
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Batch | Failure, list[object]]] = queue.SimpleQueue()
        self._capacity = 0
        self._stopped = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run_with, _settings.of_this_thread()),
            name=_THREAD_NAME,
            daemon=True,
        )
        self._thread.start()
        _live_readers.add(self)

    def take(self) -> tuple[Batch | Failure, list[object]]:
        """Returns the next batch or failure, and what the getters gave after it."""
        self._requests.put(None)
        if self._results.empty() and not self._thread.is_alive():
            raise RuntimeError("The thread of `prefetch` is gone, as after a fork. Call `prefetch` in this process.")
        return self._results.get()

    def stop(self) -> None:
        """Has the thread end after the read that is under way, if there is one. Does not wait."""
        self._stopped = True
        self._requests.put(None)

    def abort(self, error: BaseException) -> None:
        """Stops, frees the batches that wait, and hands `error` to a `take` that waits in another thread."""
        self.stop()
        with contextlib.suppress(queue.Empty):
            while True:
                self._results.get_nowait()
        self._results.put((Failure(error), []))

    def _run_with(self, settings: list[contextlib.AbstractContextManager[object]]) -> None:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting)
            self._run()

    def _run(self) -> None:
        num_ahead = 0
        while True:
            while num_ahead >= self._capacity and not self._stopped:
                self._requests.get()
                num_ahead -= 1
            with self._lock:
                if self._stopped:
                    return
                self._results.put(self._read())
            num_ahead += 1

    def _read(self) -> tuple[Batch | Failure, list[object]]:
        try:
            outcome = _batches.detached(next(self._iterator), _copy_object)
        except BaseException as error:
            outcome = Failure(error)
            self._capacity = 0  # The next read waits until it is asked for.
        else:
            self._capacity = self._size or _default_capacity(_bytes_of(outcome))
        self._position[:] = map(capture, self._getters, self._position)
        return outcome, self._position.copy()


def join(readers: list[Reader]) -> None:
    """Waits for the threads of stopped readers to end, but only briefly: a read may block for ever."""
    deadline = time.monotonic() + _JOIN_SECONDS
    for reader in readers:
        if reader._thread is not threading.current_thread():
            reader._thread.join(max(0.0, deadline - time.monotonic()))


def _default_capacity(batch_bytes: int) -> int:
    num_that_fit = _MAX_BYTES // max(batch_bytes, 1)
    return max(_MIN_BATCHES, min(_MAX_BATCHES, num_that_fit))


def _bytes_of(batch: Batch) -> int:
    """Returns the rough size of a batch."""
    total = 0
    for leaf in _batches.raw_leaves(batch):
        total += sys.getsizeof(leaf) if isinstance(leaf, _SCALARS) else getattr(leaf, "nbytes", _OPAQUE_OBJECT_BYTES)
    return total


def _copy_object(leaf: object) -> object:
    if isinstance(leaf, _SCALARS):
        return leaf
    try:
        return leaf.clone() if hasattr(leaf, "clone") else copy.deepcopy(leaf)
    except TypeError as error:
        raise TypeError(
            f"`prefetch` copies each batch, and cannot copy a {type(leaf).__name__}. Have the dataset give arrays."
        ) from error


_live_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from native code while Python shuts down can abort the process."""
    readers = list(_live_readers)
    for reader in readers:
        reader.stop()
    join(readers)
