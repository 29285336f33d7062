"""A thread that reads batches ahead, and keeps copies of them."""

import atexit
import collections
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
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloop._util import _datasets, _settings
from jaxloop.types import Batch

_MOST_BATCHES = 1000
_MOST_BYTES = 64 * 2**20
_BYTES_OF_AN_OBJECT = 4 * 2**20  # What one holds cannot be seen.
_SECONDS_AT_EXIT = 1.0
_SCALARS = (str, bytes, numbers.Number, np.generic)
_THREAD_NAME = "jaxloop-prefetch"


class Failure(NamedTuple):
    """Stands for what a call in the thread would have returned."""

    error: BaseException


def result(outcome: Any) -> Any:
    if type(outcome) is Failure:
        raise outcome.error
    return outcome


def is_this_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


class Reader:
    """A thread that reads `iterator`, and calls `getters` after each batch."""

    def __init__(
        self, iterator: Iterator[Batch], getters: list[Callable[[], Any]], size: int | None, lock: threading.Lock
    ) -> None:
        self._iterator, self._getters, self._size, self._lock = iterator, getters, size, lock
        self._asked: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, list[Any]]] = queue.SimpleQueue()
        self._room, self._stopped = 0, False
        arguments = self._run_with, _settings.of_this_thread()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, name=_THREAD_NAME)
        self.thread.daemon = True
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

    def _run_with(self, settings: list[Any]) -> None:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting)
            self._run()

    def _run(self) -> None:
        ahead = 0
        while True:
            while ahead >= self._room and not self._stopped:
                self._asked.get()
                ahead -= 1
            with self._lock:
                if self._stopped:
                    return
                self._results.put((self._read(), list(map(noted, self._getters))))
            ahead += 1

    def _read(self) -> Any:
        sizes: list[int] = []
        try:
            batch = _copied(next(self._iterator), sizes)
        except BaseException as error:
            self._room = 0  # The next read waits until it is asked for.
            return Failure(error)
        self._room = self._size or max(2, min(_MOST_BATCHES, _MOST_BYTES // (sum(sizes) or 1)))
        return batch


def noted(getter: Callable[[], Any]) -> Any:
    try:
        return _datasets.snapshot(getter())
    except BaseException as error:
        return Failure(error)


def _copied(node: Any, sizes: list[int]) -> Any:
    """Returns a batch that its loader cannot overwrite, and adds about how many bytes its leaves take to `sizes`."""
    if type(node) in (dict, collections.defaultdict):  # JAX would sort the keys.
        node = node.copy()
        for key, child in node.items():
            node[key] = _copied(child, sizes)
        return node
    if isinstance(node, np.ndarray):
        sizes.append(node.nbytes)
        return node.copy("K")
    if isinstance(node, _SCALARS):
        sizes.append(sys.getsizeof(node))
        return node
    if not jax.tree_util.all_leaves([node]):
        return jax.tree.map(lambda child: _copied(child, sizes), node, is_leaf=lambda child: child is not node)
    sizes.append(getattr(node, "nbytes", _BYTES_OF_AN_OBJECT))
    if isinstance(node, jax.Array):
        return node
    try:
        # A deep copy of a PyTorch view would hold all of the tensor behind it.
        return node.clone() if hasattr(node, "clone") else copy.deepcopy(node)
    except TypeError as error:
        raise TypeError(
            f"`prefetch` copies each batch, and cannot copy a {type(node).__name__}. Have the dataset give arrays."
        ) from error


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from native code while Python shuts down can abort the process."""
    readers, deadline = list(_readers), time.monotonic() + _SECONDS_AT_EXIT
    for reader in readers:
        reader.stop()
    for reader in readers:
        reader.thread.join(max(0.0, deadline - time.monotonic()))
