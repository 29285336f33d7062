"""Ends a process that has failed, so that the others do not wait for it for ever."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import NoReturn

import jax
from absl import logging

_SECONDS_TO_FAIL = 15
_SECONDS_TO_SAVE = 3600
_INTERRUPTED_STATUS = 130


class FailureState:
    """What this process knows of the error that is under way.

    While it deals with an error, a watchdog runs. If that expires, it ends the process, which breaks the collective
    in which the others wait.
    """

    def __init__(self) -> None:
        self._is_cut_off = False
        self._guard_depth = 0
        self._watchdog: threading.Event | None = None
        self._saves: list[object] = []

    @property
    def is_cut_off(self) -> bool:
        """Whether a collective has broken. No further one can succeed."""
        return self._is_cut_off

    def cut_off(self) -> None:
        self._is_cut_off = True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Marks a guarded block. Once the outermost is left, the error has been dealt with, unless this is cut off."""
        self._guard_depth += 1
        try:
            yield
        finally:
            self._guard_depth -= 1
            if self._guard_depth == 0 and not self._is_cut_off:
                self.cancel_watchdog()

    def start_watchdog(self, error: BaseException) -> None:
        """Starts the watchdog, unless it runs already for an earlier error."""
        if self._watchdog is None:
            self._watchdog = threading.Event()
            threading.Thread(target=self._watch, args=(error, self._watchdog), name="jaxloop-failure").start()

    def cancel_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.set()
            self._watchdog = None

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Stops the watchdog's clock. Any thread may enter it."""
        self._saves.append(None)
        try:
            yield
        finally:
            self._saves.pop()

    def _watch(self, error: BaseException, cancelled: threading.Event) -> None:
        seconds_idle = 0
        for _ in range(_SECONDS_TO_SAVE):
            if cancelled.wait(1):
                return
            seconds_idle = 0 if self._saves and not self._is_cut_off else seconds_idle + 1
            if seconds_idle >= _SECONDS_TO_FAIL:
                break
        _end_job(error)


@functools.cache
def exit_on_uncaught_errors() -> None:
    """Makes an uncaught error end the process at once. JAX would wait for the others, which wait for this one."""
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            previous_hook(kind, error, trace)
        finally:
            time.sleep(1)  # The others abort once process 0 is gone, and may still be printing.
            _exit(_INTERRUPTED_STATUS if kind is KeyboardInterrupt else 1)

    sys.excepthook = hook


def _end_job(error: BaseException) -> None:
    cause = "".join(traceback.format_exception(error))
    logging.error("Process %d is ending the job.\n%s", jax.process_index(), cause)
    _exit(1)


def _exit(status: int) -> NoReturn:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
