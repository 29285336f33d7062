"""How the processes of a job agree, and how they fail together.

A process that fails sends its error as its part in the others' next exchange, so that they raise as well.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax

from jaxloop.distributed import _collectives, _failure
from jaxloop.errors import PeerError, Preempted, Rollback

_T = TypeVar("_T")
Json = Any

_FAILED = "failed"
_ROLLBACK = "a rollback"
_MAX_ERROR_LENGTH = 2000
# An error may pass through several guards. This note keeps all but the first from sending it again.
_SHARED_NOTE = "This error is shared with the other processes of the job."

# A process has one sequence of collectives, so all of its coordinators fail together.
_failure_state = _failure.FailureState()


class _Message(NamedTuple):
    topic: str
    value: Json


class Coordinator:
    """Lets the processes of a job agree, and fail together.

    All processes must make the same calls, in the same order. In a job of one process, nothing is sent, so the same
    code runs there. A coordinator holds no resources: make one wherever you need it.

    Args:
        enabled: False makes this process act alone, as it does anyway in a job of one process.

    Example:
        >>> from jaxloop.distributed import Coordinator
        >>> coordinator = Coordinator()
        >>> with coordinator.guard():
        ...     rows = sum(coordinator.gather("counting rows", 32))
        ...     name = coordinator.broadcast("naming the run", lambda: "run-1")
        >>> rows, name
        (32, 'run-1')
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled

    @property
    def active(self) -> bool:
        """Whether other processes take part."""
        return self._enabled and jax.process_count() > 1

    def gather(self, topic: str, value: Json = None) -> list[Json]:
        """Waits for all processes, and returns the value of each, in their order.

        Args:
            topic: What the exchange is for, such as `"counting rows"`. It must be the same in all processes.
            value: Anything that JSON can hold.

        Raises:
            PeerError: Another process has failed, or is at another topic. If it was preempted or interrupted,
                `Preempted` or `KeyboardInterrupt` is raised instead; and so is its `Rollback`.
        """
        if not self.active:
            return [value]
        messages = _exchange(_Message(topic, value))
        error = _error_of_others(topic, messages)
        if error is not None:
            error.add_note(_SHARED_NOTE)
            raise error
        return [message.value for message in messages]

    def broadcast(self, topic: str, ask: Callable[[], _T]) -> _T:
        """Calls a function in process 0 alone, and returns its result in all processes.

        Args:
            topic: As for `gather`.
            ask: Returns anything that JSON can hold.
        """
        if not self.active:
            return ask()
        answer = ask() if jax.process_index() == 0 else None
        return self.gather(topic, answer)[0]

    def any(self, topic: str, flag: bool) -> bool:
        """Returns whether a flag is true in any process.

        Args:
            topic: As for `gather`.
            flag: This process's flag.
        """
        return any(self.gather(topic, bool(flag)))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Returns a context that announces any error raised in it, so that all processes raise."""
        if not self.active:
            yield
            return
        _failure.exit_on_uncaught_errors()
        with _failure_state.guarded():
            try:
                yield
            except BaseException as error:
                self.announce(error)
                raise

    def saving(self) -> contextlib.AbstractContextManager[None]:
        """Internal. Returns a context around a save. After an error, the job waits for that, for up to an hour."""
        return _failure_state.saving()

    def announce(self, error: BaseException) -> bool:
        """Internal. Makes the other processes raise at their next exchange.

        Call it within a `guard`, before cleaning up. If the outermost guard has not been left within 15 seconds, not
        counting those spent `saving`, this process logs the error and exits. There is no such limit after a signal, or
        when all processes have failed by themselves.

        Args:
            error: The error. It is sent only once, however often it is announced.

        Returns:
            Whether the processes can still work together, for example to save a last checkpoint.
        """
        if not self.active:
            return True
        is_shared = _SHARED_NOTE in getattr(error, "__notes__", ())
        if not (is_shared or _failure_state.is_cut_off):
            _share(error)
        if _failure_state.is_cut_off or isinstance(error, PeerError):
            _failure_state.start_watchdog(error)
        return not _failure_state.is_cut_off


def _exchange(message: _Message) -> list[_Message]:
    """Returns the message of each process."""
    encoded = json.dumps(message).encode()
    try:
        return [_Message(*json.loads(reply)) for reply in _collectives.gather(encoded)]
    except Exception as error:
        _failure_state.cut_off()
        error.add_note("Another process has ended or is out of step. Its own log has the cause.")
        raise


def _share(error: BaseException) -> None:
    """Sends an error in place of whatever the others expect next."""
    error.add_note(_SHARED_NOTE)
    _failure_state.start_watchdog(error)
    described: list[Json] = [type(error).__name__, str(error)[:_MAX_ERROR_LENGTH]]
    if isinstance(error, Rollback):
        fields = ("step", "skip_batches", "reason", "max_rollbacks")
        described = [_ROLLBACK, {name: getattr(error, name) for name in fields}]
    try:
        messages = _exchange(_Message(_FAILED, described))
    except Exception:
        return  # The first error is the one to report, and the watchdog keeps running.
    is_passed_on = isinstance(error, Preempted | KeyboardInterrupt | Rollback)
    if is_passed_on or all(message.topic == _FAILED for message in messages):
        _failure_state.cancel_watchdog()  # Nobody is left behind, so a last save may take its time.


def _error_of_others(topic: str, messages: list[_Message]) -> BaseException | None:
    """Returns what to raise if a process has failed, or is not at `topic`."""
    for index, message in enumerate(messages):
        if message.topic == _FAILED:
            kind, text = message.value
            if kind == _ROLLBACK:
                return Rollback(**text)
            if kind == "Preempted":
                return Preempted()
            if kind == "KeyboardInterrupt":
                return KeyboardInterrupt()
            return PeerError(f"Process {index} failed with {kind}: {text}")
    for index, message in enumerate(messages):
        if message.topic != topic:
            return PeerError(
                f"The processes are out of step: this one is at {topic!r}, and process {index} at {message.topic!r}. "
                "All of them must call the same loops and checkpoint functions, with the same limits and intervals."
            )
    return None
