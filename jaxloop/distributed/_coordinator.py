"""How the processes of a job agree, and how they fail together. In one process, all of it does nothing.

A process that fails takes part in the others' next exchange with its error, so that they raise as well. If they
do not get there in time, it ends itself, which breaks the collective in which they wait.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from absl import logging

from jaxloop.distributed import _collectives
from jaxloop.errors import PeerError, Preempted

_T = TypeVar("_T")
_SECONDS_TO_FAIL = 15
_FAILED = "failed"


class _Failure:
    """What this process knows of the error that is under way."""

    depth = 0
    watchdog: threading.Timer | None = None
    is_cut_off = False


class Coordinator:
    """Lets the processes of a job agree, and fail together. All of them must make the same calls, in order.

    Args:
        enabled: False makes this process act alone, as it does anyway in a job of one process.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled

    @property
    def active(self) -> bool:
        """Whether other processes take part."""
        return self._enabled and exists()

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Returns the JSON value of each process. All must be at the same `topic`."""
        return exchange(topic, value) if self.active else [value]

    def broadcast(self, topic: str, ask: Callable[[], _T]) -> _T:
        """Calls `ask` in process 0 alone, and returns its JSON answer in all."""
        return decide(topic, ask) if self.active else ask()

    def any(self, topic: str, flag: bool) -> bool:
        """Returns whether `flag` is true in any process."""
        return any(self.gather(topic, bool(flag)))

    def announce(self, error: BaseException) -> bool:
        """Tells the others of an error, once. Returns whether they can still be worked with."""
        return announce(error) if self.active else True

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Makes an error in a `with` block one of all processes."""
        return guarded(self._enabled)


def exists() -> bool:
    return jax.process_count() > 1


def exchange(topic: str, value: Any = None) -> list[Any]:
    """Returns the JSON value of each process. All must be at the same `topic`."""
    if not exists():
        return [value]
    replies = _gather(topic, value)
    error: BaseException | None = None
    if failed := [(index, reply) for index, (about, reply) in enumerate(replies) if about == _FAILED]:
        index, (kind, text) = failed[0]
        signals = {"Preempted": Preempted(), "KeyboardInterrupt": KeyboardInterrupt()}
        error = signals.get(kind) or PeerError(f"Process {index} failed with {kind}: {text}")
    elif others := [f"process {index} at {about!r}" for index, (about, _) in enumerate(replies) if about != topic]:
        error = PeerError(
            f"The processes are out of step: this one is at {topic!r}, and {others[0]}. All of them must call the "
            "same loops and checkpoint functions, with the same limits and intervals."
        )
    if error is not None:
        vars(error)["_announced"] = True
        raise error
    return [reply for _, reply in replies]


def decide(topic: str, ask: Callable[[], _T]) -> _T:
    """Calls `ask` in process 0 alone, and returns its JSON answer in all."""
    return exchange(topic, ask() if jax.process_index() == 0 else None)[0]


def announce(error: BaseException) -> bool:
    """Tells the others of an error, once. Returns whether they can still be worked with."""
    if exists() and not _Failure.is_cut_off and not hasattr(error, "_announced"):
        vars(error)["_announced"] = True
        _watch(error)
        with contextlib.suppress(Exception):
            replies = _gather(_FAILED, [type(error).__name__, str(error)[:2000]])
            if isinstance(error, Preempted | KeyboardInterrupt) or all(about == _FAILED for about, _ in replies):
                _unwatch()  # Nobody is left behind, so a last save may take its time.
    if _Failure.is_cut_off or isinstance(error, PeerError):
        _watch(error)
    return not _Failure.is_cut_off


@contextlib.contextmanager
def guarded(shared: bool = True) -> Iterator[None]:
    """Makes an error in the block one of all processes."""
    if not (shared and exists()):
        yield
        return
    exit_on_uncaught_errors()
    _Failure.depth += 1
    try:
        yield
    except BaseException as error:
        announce(error)
        raise
    finally:
        _Failure.depth -= 1
        if not (_Failure.depth or _Failure.is_cut_off):
            _unwatch()


@functools.cache
def exit_on_uncaught_errors() -> None:
    """On its usual way out, JAX waits for the other processes, which wait for this one."""
    earlier = sys.excepthook

    def hook(*exception: Any) -> None:
        try:
            earlier(*exception)
        finally:
            time.sleep(1)  # The others abort once process 0 is gone, and may still be printing.
            _exit(130 if exception[0] is KeyboardInterrupt else 1)

    sys.excepthook = hook


def _gather(topic: str, value: Any) -> list[Any]:
    message = json.dumps([topic, value]).encode()
    try:
        return [json.loads(reply) for reply in _collectives.gather(message)]
    except Exception as error:
        _Failure.is_cut_off = True
        error.add_note("Another process has ended or is out of step. Its own log has the cause.")
        raise


def _watch(error: BaseException) -> None:
    def leave() -> None:
        logging.error(
            "Process %d is ending the job.\n%s", jax.process_index(), "".join(traceback.format_exception(error))
        )
        _exit(1)

    if _Failure.watchdog is None:
        _Failure.watchdog = threading.Timer(_SECONDS_TO_FAIL, leave)
        _Failure.watchdog.start()


def _unwatch() -> None:
    if _Failure.watchdog is not None:
        _Failure.watchdog.cancel()
        _Failure.watchdog = None


def _exit(status: int) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
