"""Several writers as one."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from jaxloop._adapt import _writers
from jaxloop._util import _checks
from jaxloop.writers._base import Outcome, Writer
from jaxloop.writers._forwarding import ForwardingWriter


class MultiWriter(ForwardingWriter):
    """Writes to several writers, in order. A writer that lacks a method is skipped for it, with one warning.

    Args:
        *writers: Any writers, one by one or as a list.

    Example:
        >>> from jaxloop import writers
        >>> with writers.MultiWriter(writers.ConsoleWriter(), writers.JsonlWriter("runs/multi")) as writer:
        ...     writer.write_scalars(10, {"loss": 0.5})
        step 10  loss 0.5
    """

    def __init__(self, *writers: Any) -> None:
        if len(writers) == 1 and _checks.is_sequence(writers[0]):
            writers = tuple(writers[0])
        self._writers = _by_class_name(self._flatten(writers))
        if not self._writers:
            raise ValueError("`MultiWriter` needs at least one writer.")

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._writers.values()))

    def get_state(self) -> dict[str, Any]:
        """Returns the writers' states, keyed by class so that adding a writer does not break a resume."""
        states = {name: writer.get_state() for name, writer in self._writers.items() if hasattr(writer, "get_state")}
        return {name: state for name, state in states.items() if state is not None}

    def set_state(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self._writers.keys():
            self._writers[name].set_state(saved[name])

    @contextlib.contextmanager
    def batched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for writer in self._writers.values():
                if isinstance(writer, Writer):
                    stack.enter_context(writer.batched())
            yield

    def last_step(self, prefix: str) -> int | None:
        steps = [writer.last_step(prefix) for writer in self._writers.values() if isinstance(writer, Writer)]
        return max((step for step in steps if step is not None), default=None)

    def skip_logged(self, step: int) -> None:
        for writer in self._writers.values():
            if isinstance(writer, Writer):
                writer.skip_logged(step)

    def rewind(self, step: int) -> None:
        self._call_all("rewind", step)

    def set_outcome(self, outcome: Outcome) -> None:
        self._call_all("set_outcome", outcome)

    def flush(self) -> None:
        self._call_all("flush")

    def close(self) -> None:
        self._call_all("close")

    @staticmethod
    def _flatten(writers: Iterable[object]) -> Iterator[object]:
        for writer in writers:
            _writers.check_writer("MultiWriter", writer)
            if type(writer) is MultiWriter:  # A subclass may add behaviour, so it stays in one piece.
                yield from writer._writers.values()
            else:
                yield writer

    def _forward(self, method: str, *arguments: Any, **options: Any) -> None:
        values = arguments[-1]
        for name, writer in self._writers.items():
            if not hasattr(writer, method):
                self._warn_once((name, method), f"{name} has no method `{method}`, and skips {list(values)}.")
        self._call_all(method, *arguments, **options)

    def _call_all(self, method: str, *arguments: Any, **options: Any) -> None:
        """Calls every writer that has `method`, in order, even if one raises."""
        errors = []
        for writer in self._writers.values():
            try:
                if hasattr(writer, method):
                    getattr(writer, method)(*arguments, **options)
            except BaseException as error:
                errors.append(error)
        if errors:
            raise errors[-1]


def _by_class_name(writers: Iterable[object]) -> dict[str, Any]:
    """Names the writers `JsonlWriter`, `JsonlWriter#2` and so on. Checkpoints store these names."""
    named = {}
    counts = collections.Counter[str]()
    for writer in writers:
        name = type(writer).__name__
        counts[name] += 1
        if counts[name] > 1:
            name = f"{name}#{counts[name]}"
        named[name] = writer
    return named
