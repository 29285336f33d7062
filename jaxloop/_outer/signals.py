"""Turns SIGTERM, Ctrl-C and SIGUSR1 into requests that the loops act on between two calls."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxloop.errors import Preempted

_SECONDS_FOR_A_READ = 1.0


def exception_for(number: int | None) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Preempted()


class Signals:
    """What has been asked for.

    Attributes:
        leave: The signal that asked to save and leave.
        save: Whether SIGUSR1 asked to save and go on.
    """

    def __init__(self, on_signal: Callable[[], None], is_reading: Callable[[], bool]) -> None:
        self.leave: int | None = None
        self.save = False
        self._on_signal, self._is_reading = on_signal, is_reading
        self._since = 0.0
        self._done = threading.Event()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals, and puts the earlier handlers back. Only the main thread can."""
        earlier = {}
        self._watcher = threading.Thread(target=self._nudge, name="jaxloop-signals", daemon=True)
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", None)):
                    # A shell makes background jobs ignore Ctrl-C.
                    if number and not (number == signal.SIGINT and signal.getsignal(number) is signal.SIG_IGN):
                        earlier[number] = signal.signal(number, self._handle)
            yield
        finally:
            self._done.set()
            if self._watcher.is_alive():
                self._watcher.join()
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            # The second Ctrl-C must work even while Python waits in native code, but not kill a notebook.
            interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            signal.signal(number, signal.default_int_handler if interactive else signal.SIG_DFL)
        if number not in (signal.SIGTERM, signal.SIGINT):
            self.save = True
        elif self.leave is None:
            self.leave, self._since = number, time.perf_counter()
            self._on_signal()
            if hasattr(signal, "pthread_kill") and not self._done.is_set():
                self._watcher.start()
        elif self._is_reading() and time.perf_counter() - self._since >= _SECONDS_FOR_A_READ:
            raise exception_for(self.leave)

    def _nudge(self) -> None:
        """Signals again while the loop waits for a loader, so that the handler can break into that wait."""
        while not self._done.wait(_SECONDS_FOR_A_READ / 4):
            if self._is_reading():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
