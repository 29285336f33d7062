"""Writing in another thread."""

import atexit
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxloop import distributed
from jaxloop._util import _checks, _tree
from jaxloop.writers._base import Forwarding, check_writer
from jaxloop.writers._multi import MultiWriter

# A save waits for the writers, and a preempted job has little time for it.
_SECONDS_TO_FLUSH, _SECONDS_TO_CLOSE = 10.0, 120.0


class BackgroundWriter(Forwarding):
    """Runs a slow writer in a thread, in order, and only in process 0.

    Args:
        writer: Any writer. Only its `get_state` is called from the caller's thread.
        queue_size: How many writes may wait. Beyond that, the caller waits.
        on_error: "raise" hands a failure to the next call. With "warn", a writer that fails, or that holds the
            caller up for ten seconds, loses writes with a warning, and training goes on.
    """

    def __init__(self, writer: Any, *, queue_size: int = 256, on_error: str = "raise") -> None:
        check_writer("BackgroundWriter", writer)
        self._writer = MultiWriter(writer)
        self._queue = queue.Queue[Callable[[], Any] | None](_checks.integer("queue_size", queue_size))
        self._warns = _checks.one_of("on_error", on_error, ("raise", "warn")) == "warn"
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._is_stalled = False
        self._lost = 0

    def get_state(self) -> Any:
        return self._writer.get_state()

    def set_state(self, saved: Any) -> None:
        self._wait_for(functools.partial(self._writer.set_state, saved), _SECONDS_TO_FLUSH)

    def rewind(self, step: int) -> None:
        self._wait_for(functools.partial(self._writer.rewind, step), _SECONDS_TO_FLUSH)

    def flush(self) -> None:
        if self._thread:
            self._wait_for(self._writer.flush, _SECONDS_TO_FLUSH)

    def close(self) -> None:
        self._is_stalled = False
        try:
            self._wait_for(self._writer.close, _SECONDS_TO_CLOSE)
        finally:
            if self._thread and not self._is_stalled:
                self._queue.put(None)
                self._thread.join()
                self._thread = None
            atexit.unregister(self.close)
            if self._lost:
                self._say_once(self._lost, f"{type(self).__name__} lost {self._lost} write(s).")

    def _forward(self, method: str, *arguments: Any, **options: Any) -> None:
        self._raise()
        *step, values = arguments
        own = {name: np.array(jax.device_get(x)) if _tree.is_array(x) else x for name, x in values.items()}
        self._put(functools.partial(getattr(self._writer, method), *map(int, step), own, **options), _SECONDS_TO_FLUSH)

    def _put(self, job: Callable[[], Any], patience: float) -> bool:
        if not distributed.is_main():
            return False
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="jaxloop-writer", daemon=True)
            self._thread.start()
            atexit.register(self.close)
        try:
            self._queue.put(job, not self._is_stalled, patience if self._warns else None)
        except queue.Full:
            self._is_stalled, self._lost = True, self._lost + 1
            self._say_once("full", f"{type(self).__name__} does not keep up, so writes to it are dropped.")
            return False
        return True

    def _wait_for(self, job: Callable[[], Any], patience: float) -> None:
        done = threading.Event()
        is_queued = self._put(job, patience) and self._put(done.set, patience)
        if is_queued and not self._is_stalled and not done.wait(patience if self._warns else None):
            self._is_stalled = True
            self._say_once("slow", f"{type(self).__name__} is more than {patience:g} s behind, and is not waited for.")
        self._raise()

    def _raise(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _work(self) -> None:
        while job := self._queue.get():
            try:
                job()
            except BaseException as error:
                if self._warns:
                    self._lost += 1
                    message = f"{type(self).__name__} failed, and training goes on without that write: {error!r:.500}"
                    self._say_once(type(error), message)
                else:
                    self._error = self._error or error
            self._is_stalled &= not self._queue.empty()
