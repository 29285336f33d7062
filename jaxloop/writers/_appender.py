"""Appends lines to a log."""

import contextlib
from collections.abc import Iterator

from jaxloop._storage._log_file import LogFile


class Appender:
    """Writes each line at once, unless it is asked to gather them."""

    def __init__(self, file: LogFile) -> None:
        self._file = file
        self._is_batching = False
        self._waiting: list[bytes] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def append(self, line: bytes) -> None:
        self._waiting.append(line)
        if not self._is_batching:
            self.flush()

    @contextlib.contextmanager
    def batched(self) -> Iterator[None]:
        """Makes one write of the lines that are appended within the block."""
        self._is_batching = True
        try:
            yield
        finally:
            self._is_batching = False
            self.flush()

    def flush(self) -> None:
        content = b"".join(self._waiting)
        self._waiting = []
        if content:
            self._file.append(content)
