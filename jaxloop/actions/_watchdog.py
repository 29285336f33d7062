"""Ends a process that has stopped making progress."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import jax
from absl import logging

from jaxloop._util import _checks, _copies
from jaxloop.actions._base import Action
from jaxloop.outputs import Outputs
from jaxloop.schedule import Clock
from jaxloop.types import Run, State

_STATUS = 124
_LEAST_SECONDS_TO_SAVE = 10.0
# JAX reports the start of tracing, lowering and compiling as a scalar, and the end as a duration.
_COMPILING = "/jax/core/compile/"
_WAITING_FOR = {
    "steps": "a step, another process, or code between the loops",
    "input": "the next batch",
    "compile": "the compiler",
    "eval": "an evaluation",
    "action": "an action",
    "save": "a save",
}


class WatchdogAction(Action):
    """Ends the process with status 124 when a run hangs, so that a scheduler can start it again.

    It first logs what was waited for and every thread's stack, and saves the last good state if it can. In a job of
    several processes it cannot, and each needs a watchdog. Attach it to any loop: it watches the whole run.

    Native code that hangs while it holds Python's global lock stops the watchdog too.

    Args:
        seconds: How long a run may go without finishing a compiled call or a loop. Allow for the longest save.
        compile_seconds: How long one compilation may take; by default an hour, or `seconds` if that is more.
    """

    keeps_state = False

    def __init__(self, seconds: float, *, compile_seconds: float | None = None) -> None:
        super().__init__()
        self._seconds = _checks.positive("seconds", seconds)
        self._compile_seconds = max(3600.0, self._seconds)
        if compile_seconds is not None:
            self._compile_seconds = _checks.positive("compile_seconds", compile_seconds)
        self._last_progress = 0.0
        self._compile_depth = 0
        self._runs = 0
        self._thread_id = 0
        self._has_fired = False
        self._ended: threading.Event | None = None

    __getstate__ = _copies.resetting(_ended=None, _runs=0)

    def on_run_begin(self, run: Run) -> None:
        """Starts to watch."""
        self._runs += 1
        self._note_progress()
        if self._runs > 1:  # An action has called a loop that has this watchdog too.
            return
        self._compile_depth = 0
        self._thread_id = threading.get_ident()
        self._ended = threading.Event()
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)
        watched = (dataclasses.replace(run, state=None), self._ended)
        threading.Thread(target=self._watch, args=watched, name="jaxloop-watchdog", daemon=True).start()

    def on_progress(self, clock: Clock) -> None:
        """Counts as progress."""
        self._note_progress()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        self._note_progress()

    def on_run_end(self, run: Run) -> None:
        """Stops watching."""
        self._note_progress()
        self._runs -= 1
        if self._ended and not self._runs:
            self._ended.set()
            jax.monitoring.unregister_scalar_listener(self._on_start)
            jax.monitoring.unregister_event_duration_listener(self._on_end)

    def _note_progress(self) -> None:
        while self._has_fired:  # A run that wakes up must not get in the way of its last save.
            time.sleep(1)
        self._last_progress = time.monotonic()

    def _on_start(self, event: str, value: float, **details: str | int) -> None:
        self._note_compilation(event, 1)

    def _on_end(self, event: str, duration_secs: float, **details: str | int) -> None:
        self._note_compilation(event, -1)

    def _note_compilation(self, event: str, change: int) -> None:
        if event.startswith(_COMPILING) and threading.get_ident() == self._thread_id:
            self._last_progress = time.monotonic()
            self._compile_depth = max(0, self._compile_depth + change)

    def _watch(self, run: Run, ended: threading.Event) -> None:
        skipped = 0
        while not ended.wait(min(1.0, self._seconds / 10)):
            if run.batches_skipped() != skipped:
                skipped = run.batches_skipped()
                self._last_progress = time.monotonic()
            is_compiling = self._compile_depth > 0
            seconds = time.monotonic() - self._last_progress
            if seconds > (self._compile_seconds if is_compiling else self._seconds):
                self._has_fired = True
                waiting_for = _WAITING_FOR["compile" if is_compiling else run.activity()]
                logging.error("No progress for %.0f s, while waiting for %s.\n%s", seconds, waiting_for, _stacks())
                self._exit(run.rescue)

    def _exit(self, rescue: Callable[[], None] | None) -> NoReturn:
        try:
            if rescue is not None:
                # The storage may be what hangs.
                saving = threading.Thread(target=rescue, name="jaxloop-rescue", daemon=True)
                saving.start()
                saving.join(max(self._seconds, _LEAST_SECONDS_TO_SAVE))
            logging.error("The watchdog ends the process. Run the same command to resume.")
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
        finally:
            os._exit(_STATUS)


def _stacks() -> str:
    """Returns the stack of each other thread, with the main thread's last, where a log's reader looks first."""
    frames = sys._current_frames()
    threads = sorted(threading.enumerate(), key=lambda thread: thread is threading.main_thread())
    return "\n".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threads
        if thread.ident in frames and thread is not threading.current_thread()
    )
