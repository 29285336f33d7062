"""Several writers as one."""

import collections
import contextlib
from typing import Any

from jaxloop.writers._base import Forwarding, check_writer


class MultiWriter(Forwarding):
    """Writes to each of `writers`, given one by one or as a list. One that lacks a method is passed over."""

    def __init__(self, *writers: Any) -> None:
        self._writers: dict[str, Any] = {}
        seen = collections.Counter[str]()
        for given in writers[0] if len(writers) == 1 and isinstance(writers[0], list | tuple) else writers:
            check_writer("MultiWriter", given)
            for writer in given._writers.values() if type(given) is MultiWriter else [given]:
                seen[name := type(writer).__name__] += 1
                self._writers[name if seen[name] == 1 else f"{name}#{seen[name]}"] = writer
        if not self._writers:
            raise ValueError("`MultiWriter` needs at least one writer.")

    def get_state(self) -> dict[str, Any]:
        """Returns the states by class, so that adding a writer does not break a resume."""
        states = {name: writer.get_state() for name, writer in self._writers.items() if hasattr(writer, "get_state")}
        return {name: state for name, state in states.items() if state is not None}

    def set_state(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self._writers.keys():
            self._writers[name].set_state(saved[name])

    def rewind(self, step: int) -> None:
        self._each("rewind", step)

    def flush(self) -> None:
        self._each("flush")

    def close(self) -> None:
        self._each("close")

    def _forward(self, method: str, *arguments: Any, **options: Any) -> None:
        for name, writer in self._writers.items():
            if not hasattr(writer, method):
                self._say_once((name, method), f"{name} has no method `{method}`, and skips {list(arguments[-1])}.")
        self._each(method, *arguments, **options)

    def _each(self, method: str, *arguments: Any, **options: Any) -> None:
        """Calls all, in order, even if one raises."""
        with contextlib.ExitStack() as stack:
            for writer in reversed(self._writers.values()):
                if hasattr(writer, method):
                    stack.callback(getattr(writer, method), *arguments, **options)
