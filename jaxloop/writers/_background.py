"""Writing in another thread."""

import atexit
import concurrent.futures.thread  # noqa: F401  (It registers its exit hook, which must run after ours.)
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._adapt import _writers
from jaxloop._util import _checks, _tree
from jaxloop.writers._base import Outcome
from jaxloop.writers._forwarding import ForwardingWriter
from jaxloop.writers._multi import MultiWriter

# A save waits for the writers to flush, and a preempted job has little time for that.
_SECONDS_TO_FLUSH = 10.0
_SECONDS_TO_CLOSE = 120.0
# Jobs without arrays are small, so this many may wait for a writer that has stalled.
_MOST_SMALL_JOBS = 100_000

Job = Callable[[], object]

# The writers that have a thread, the oldest first: one that wraps another is closed before that.
_open_writers: list["BackgroundWriter"] = []


class BackgroundWriter(ForwardingWriter):
    """Runs a slow writer in a thread, so that training does not wait for it.

    Writes keep their order. Only process 0 writes. One that is still open when the program ends is closed then.

    Args:
        writer: Any writer. All its methods but `get_state` are called from the background thread.
        queue_size: How many writes may be queued. When the queue is full, the caller waits.
        on_error: With "raise", a failed write raises its error from the next call. With "warn", training goes on:
            a write that fails is dropped with a warning. Once the writer has blocked the caller for ten seconds, so
            are the arrays that do not fit into the queue; scalars and text wait until it has caught up.

    Example:
        >>> from jaxloop import writers
        >>> with writers.BackgroundWriter(writers.ConsoleWriter()) as writer:
        ...     writer.write_scalars(10, {"loss": 0.5})
        step 10  loss 0.5
    """

    def __init__(self, writer: object, *, queue_size: int = 256, on_error: str = "raise") -> None:
        _writers.check_writer("BackgroundWriter", writer)
        self._writer = MultiWriter(writer)  # It skips the methods that the writer lacks.
        self._queue_size = _checks.integer("queue_size", queue_size)
        self._only_warns = _checks.one_of("on_error", on_error, ("raise", "warn")) == "warn"
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has all that was written so far behind it, and gets a thread of its own."""
        self.flush()
        return {**vars(self), **dict.fromkeys(("_queue", "_room", "_thread", "_pending_error"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._queue = queue.SimpleQueue[tuple[Job, bool] | None]()  # Each job, and whether it has taken room.
        self._room = threading.Semaphore(self._queue_size)
        self._thread: threading.Thread | None = None
        self._pending_error: BaseException | None = None
        self._is_stalled = False  # After a timeout, nothing waits for the writer until it has caught up.
        self._lost_writes = 0

    def get_state(self) -> Any:
        return self._writer.get_state()

    def set_state(self, saved: Any) -> None:
        self._submit_and_wait(functools.partial(self._writer.set_state, saved), _SECONDS_TO_FLUSH)

    def last_step(self, prefix: str) -> int | None:
        found: list[int | None] = [None]
        self._submit_and_wait(lambda: found.append(self._writer.last_step(prefix)), _SECONDS_TO_FLUSH)
        return found[-1]

    def skip_logged(self, step: int) -> None:
        self._submit(functools.partial(self._writer.skip_logged, step), _SECONDS_TO_FLUSH)

    def rewind(self, step: int) -> None:
        self._submit_and_wait(functools.partial(self._writer.rewind, step), _SECONDS_TO_FLUSH)

    def set_outcome(self, outcome: Outcome) -> None:
        if self._thread:
            self._submit(functools.partial(self._writer.set_outcome, outcome), _SECONDS_TO_FLUSH)

    def flush(self) -> None:
        if self._thread:
            self._submit_and_wait(self._writer.flush, _SECONDS_TO_FLUSH)

    def close(self) -> None:
        self._is_stalled = False  # Even a stalled writer gets a last chance to finish.
        try:
            self._submit_and_wait(self._writer.close, _SECONDS_TO_CLOSE)
        finally:
            if self._thread and not self._is_stalled:
                self._queue.put(None)
                self._thread.join()
                self._thread = None
            _open_writers[:] = [writer for writer in _open_writers if writer is not self]
            if self._lost_writes:
                self._warn_once(self._lost_writes, f"{self._display_name} lost {self._lost_writes} write(s).")

    def _forward(self, method: str, *arguments: Any, **options: Any) -> None:
        self._raise_pending_error()
        *steps, values = arguments  # `write_hparams` has no step.
        host_steps = [int(step) for step in steps]
        host_values = {name: _copy_to_host(value) for name, value in values.items()}
        job = functools.partial(getattr(self._writer, method), *host_steps, host_values, **options)
        self._submit(job, _SECONDS_TO_FLUSH, is_small=method in ("write_scalars", "write_texts", "write_hparams"))

    def _submit(self, job: Job, seconds: float, is_small: bool = True) -> bool:
        """Queues a job, and returns whether that succeeded."""
        if not distributed.is_main():
            return False
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_jobs, name="jaxloop-writer", daemon=True)
            self._thread.start()
            _open_writers.append(self)
        has_room = self._room.acquire(timeout=0 if self._is_stalled else self._timeout(seconds))
        if not has_room:
            self._is_stalled = True
        if has_room or (is_small and self._queue.qsize() < _MOST_SMALL_JOBS):
            self._queue.put((job, has_room))
            return True
        self._lost_writes += 1
        self._warn_once("full", f"{self._display_name} does not keep up, so writes to it are dropped.")
        return False

    def _submit_and_wait(self, job: Job, seconds: float) -> None:
        done = threading.Event()
        is_queued = self._submit(job, seconds) and self._submit(done.set, seconds)
        if is_queued and not self._is_stalled:
            is_done = done.wait(self._timeout(seconds))
            if not is_done:
                self._is_stalled = True
                message = f"{self._display_name} is more than {seconds:g} s behind, and is not waited for."
                self._warn_once("slow", message)
        self._raise_pending_error()

    def _timeout(self, seconds: float) -> float | None:
        """A writer that must not lose anything is waited for without a limit."""
        return seconds if self._only_warns else None

    def _raise_pending_error(self) -> None:
        error = self._pending_error
        if error is not None:
            self._pending_error = None
            raise error

    def _run_jobs(self) -> None:
        """The background thread. None ends it."""
        for job, has_room in iter(self._queue.get, None):
            if has_room:
                self._room.release()
            try:
                job()
            except BaseException as error:
                self._record_failure(error)
            if self._queue.empty():
                self._is_stalled = False

    def _record_failure(self, error: BaseException) -> None:
        if self._only_warns:
            self._lost_writes += 1
            message = f"{self._display_name} failed, and training goes on without that write: {error!r:.500}"
            self._warn_once(type(error), message)
        elif self._pending_error is None:
            self._pending_error = error


def _close_open_writers() -> None:
    while _open_writers:
        writer = _open_writers.pop(0)
        try:
            writer.close()
        except Exception:
            logging.exception("%r could not be closed.", writer)


# Thread pools shut down before the hooks of `atexit` run, and W&B's client in one of those. A writer needs them, so
# it takes the hook that the pools use. The second is for what the program's own hooks have written since.
threading._register_atexit(_close_open_writers)  # type: ignore[attr-defined]
atexit.register(_close_open_writers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_writers.clear)  # A forked worker has none of the threads.


def _copy_to_host(value: object) -> object:
    """Copies an array, since the caller may overwrite or donate it before the thread gets to it."""
    if _tree.is_array(value):
        return np.array(jax.device_get(value))
    return value
