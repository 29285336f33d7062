"""Turns SIGTERM, Ctrl-C and SIGUSR1 into requests that are acted on between two compiled calls."""

import contextlib
import dataclasses
import functools
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from absl import logging

from jaxloop import errors
from jaxloop._util import _repr
from jaxloop.run._monitor import MonitorHooks, RunView
from jaxloop.schedule import Clock
from jaxloop.types import Request, Snapshot

_SECONDS_FOR_A_READ = 1.0
_SECONDS_TO_CATCH_UP = 0.5
# A scheduler may signal a loader's workers one by one, and this process last.
_SECONDS_FOR_OUR_SIGNAL = 0.5
_ABOUT_THE_TRAINING = (
    errors.CheckpointError,
    errors.NonFiniteError,
    errors.PeerError,
    errors.Rollback,
    errors.StopTraining,
)

# The open handlers, the innermost last.
_entered: list["SignalHandler"] = []


class _CatchUp(NamedTuple):
    """The step that uses the last batch that was read when a signal came, and the time until which to try for it."""

    step: int
    until: float


@dataclasses.dataclass(frozen=True)
class _ChildGuard:
    """Wraps a handler of SIGCHLD. PyTorch's raises if a worker dies, wherever the main thread is, even in a save."""

    handler: Callable[[int, types.FrameType | None], object]
    is_exiting: Callable[[], bool]

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except Exception:
            if not self.is_exiting():
                time.sleep(_SECONDS_FOR_OUR_SIGNAL)
            if not self.is_exiting():
                raise


class SignalHandler:
    """Defers SIGTERM and Ctrl-C to a point at which the run can be saved, and makes SIGUSR1 ask for a save.

    As a monitor of a `RunContext`, it ends the run with `errors.Preempted` or `KeyboardInterrupt`, on the way out
    of which a `Checkpointer` saves. Alone it is a context manager: look at `requested` in your loop, and the
    exception is raised when the block ends. A second Ctrl-C is never deferred. Only the main thread can handle
    signals; in any other, this does nothing. The earlier handlers are put back afterwards.

    In a run, a signal takes effect within 2 seconds, or one step if that is longer. A compilation or an action that is
    under way finishes first. If the loader is still blocked a second after the signal, its read is interrupted.

    Example:
        >>> import signal
        >>> import jaxloop as jl
        >>> try:
        ...     with jl.SignalHandler() as signals:
        ...         signal.raise_signal(signal.SIGTERM)
        ...         if signals.requested:
        ...             print("saving")
        ... except jl.Preempted as error:
        ...     print(error.code)
        saving
        143
    """

    def __init__(self) -> None:
        self._run: RunView | None = None
        self._earlier_handlers: dict[int, Any] = {}
        self._reset()

    def __repr__(self) -> str:
        return _repr.of(self)

    def _reset(self) -> None:
        self._exit_request = Request.NONE
        self._save_request = Request.NONE
        self._signalled_at = 0.0
        self._catch_up: _CatchUp | None = None
        self._closed = threading.Event()
        self._nudger = threading.Thread(target=self._nudge, name="jaxloop-signals", daemon=True)

    @property
    def requested(self) -> Request:
        """What the signals so far have asked for: `TERMINATE` or `INTERRUPT`, and `SAVE` until it is `handle`d."""
        return self._exit_request | self._save_request

    def __enter__(self) -> Self:
        self._reset()
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM]
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell makes background jobs ignore Ctrl-C.
                numbers.append(signal.SIGINT)
            if hasattr(signal, "SIGUSR1"):
                numbers.append(signal.SIGUSR1)
            self._earlier_handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
            _spare_forked_children()
            _entered.append(self)
            self._guard_children()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._closed.set()
        if self._nudger.is_alive():
            self._nudger.join()
        if self._earlier_handlers and not self._exit_request:  # After a signal, more workers may yet die of it.
            self._release_children()
        _put_back(self._earlier_handlers)
        _entered[:] = [handler for handler in _entered if handler is not self]
        if kind is None and self._exit_request:
            raise self._exception()

    @contextlib.contextmanager
    def attach(self, run: RunView) -> Iterator[MonitorHooks]:
        """Handles signals for the length of a run."""
        self._run = run
        try:
            with self:
                yield MonitorHooks(finish=self._stop_catching_up)
        finally:
            self._run = None

    def deadline(self, clock: Clock) -> Mapping[str, float]:
        """After a signal, ends a call at the last batch that had been read by then."""
        if self._catch_up and self._catch_up.step > clock.steps:
            return {"steps": self._catch_up.step}
        return {}

    def poll(self, clock: Clock) -> Request:
        """Returns `requested`. Batches that were read before the signal are trained on first, if that is quick."""
        self._guard_children()
        catch_up = self._catch_up
        if catch_up and clock.steps < catch_up.step and self._seconds_without_compiling() <= catch_up.until:
            return self._save_request
        return self.requested

    def handle(self, agreed: Request, snapshot: Callable[[], Snapshot] | None = None) -> None:
        """Notes that a save which SIGUSR1 asked for is being made."""
        if Request.SAVE in agreed:
            self._save_request = Request.NONE

    def _stop_catching_up(self, error: BaseException | None) -> None:
        """The run is ending, so no further steps will come."""
        self._catch_up = None

    def _is_exiting(self) -> bool:
        return bool(self._exit_request)

    def _guard_children(self) -> None:
        """A loader sets its handler only when it starts workers, so this is called again and again."""
        if not self._earlier_handlers or not hasattr(signal, "SIGCHLD"):
            return
        current = signal.getsignal(signal.SIGCHLD)
        if not callable(current) or threading.current_thread() is not threading.main_thread():
            return
        guard = _ChildGuard(current.handler if isinstance(current, _ChildGuard) else current, self._is_exiting)
        if guard != current:
            signal.signal(signal.SIGCHLD, guard)

    def _release_children(self) -> None:
        if hasattr(signal, "SIGCHLD") and isinstance(current := signal.getsignal(signal.SIGCHLD), _ChildGuard):
            signal.signal(signal.SIGCHLD, current.handler)

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        if number == signal.SIGINT:
            # The second Ctrl-C must work even while Python waits in native code, but not kill a notebook.
            is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
            signal.signal(number, signal.default_int_handler if is_interactive else signal.SIG_DFL)
        if number not in (signal.SIGTERM, signal.SIGINT):
            self._save_request = Request.SAVE
        elif not self._exit_request:
            self._request_exit(Request.INTERRUPT if number == signal.SIGINT else Request.TERMINATE)
        elif self._is_reading() and time.perf_counter() - self._signalled_at >= _SECONDS_FOR_A_READ:
            raise self._exception()

    def _request_exit(self, request: Request) -> None:
        self._exit_request = request
        self._signalled_at = time.perf_counter()
        self._guard_children()
        run = self._run
        if run is None:
            return
        if self._is_reading() and run.data is not None and not run.coordinator.active:
            step = run.clock().steps + run.data.num_ahead
            self._catch_up = _CatchUp(step, self._seconds_without_compiling() + _SECONDS_TO_CATCH_UP)
        if hasattr(signal, "pthread_kill") and not self._closed.is_set():
            self._nudger.start()

    def _nudge(self) -> None:
        """Signals again while the loop waits for a loader, so that the handler can break into that wait."""
        while not self._closed.wait(_SECONDS_FOR_A_READ / 4):
            if self._is_reading():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _is_reading(self) -> bool:
        return self._run is not None and self._run.timer.purpose == "input"

    def _seconds_without_compiling(self) -> float:
        compiling = self._run.timer.spent("compile") if self._run else 0.0
        return time.perf_counter() - compiling

    def _exception(self) -> BaseException:
        return KeyboardInterrupt() if self._exit_request is Request.INTERRUPT else errors.Preempted()


@contextlib.contextmanager
def signal_before_errors() -> Iterator[None]:
    """Ends a run as a signal has asked, even if its loader fails first, because the signal has killed the workers."""
    try:
        yield
    except Exception as error:
        signalled = [handler for handler in _entered if handler._is_exiting()]
        if not signalled or isinstance(error, _ABOUT_THE_TRAINING):
            raise
        logging.warning("After the signal to stop, this was raised: %.500r", error)
        raise signalled[-1]._exception() from error


def _put_back(handlers: dict[int, Any]) -> None:
    while handlers:
        number, handler = handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _spare_forked_children() -> None:
    """A worker that inherited the handlers would ignore the SIGTERM with which its pool ends it."""
    if not hasattr(os, "register_at_fork"):
        return
    masks: dict[int, set[int | signal.Signals]] = {}

    def hold() -> None:
        # Python drops a signal that reaches the child before the handlers are back.
        masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident()))

    def in_child() -> None:
        while _entered:
            _put_back(_entered.pop()._earlier_handlers)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)
