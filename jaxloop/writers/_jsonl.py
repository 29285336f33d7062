"""Metrics as JSON lines."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging

from jaxloop import distributed
from jaxloop._storage import _files, _log_file, _logs, _paths
from jaxloop._storage._log_file import LogFile
from jaxloop.writers._appender import Appender
from jaxloop.writers._base import Hparams, Scalars, Texts, Writer
from jaxloop.writers._duplicates import DuplicateFilter
from jaxloop.writers._hparams import HparamsFile
from jaxloop.writers._scalars import check_names, to_numbers

_LINES_PER_WRITE = 10_000


class JsonlWriter(Writer):
    """Appends a line to `directory/metrics.jsonl` for each write: a JSON object with `"step"` and the values.

    JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and "-Infinity".
    Hyperparameters go to `hparams.json`; other ones that were there move to `superseded/`.

    Args:
        directory: The run's directory. It is created if need be.

    Attributes:
        path: The path of `metrics.jsonl`.

    Example:
        >>> from jaxloop import writers
        >>> writer = writers.JsonlWriter("runs/jsonl")
        >>> writer.write_scalars(10, {"loss": 0.5, "norm": float("inf")})
        >>> print(writer.path.read_text().strip())
        {"step": 10, "loss": 0.5, "norm": "Infinity"}
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        self.path = _paths.resolve("directory", directory) / "metrics.jsonl"
        _files.prepare(self.path.parent)
        self._file = LogFile(self.path)
        self._appender = Appender(self._file)
        self._hparams = HparamsFile(
            self.path.with_name("hparams.json"), lambda flat: json.dumps(flat, indent=1).encode()
        )
        self._has_appended = False
        self._duplicates = DuplicateFilter()

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        self._append(step, {name: _to_json_value(number) for name, number in to_numbers(scalars).items()})

    def write_texts(self, step: int, texts: Texts) -> None:
        self._append(step, {str(name): str(text) for name, text in texts.items()})

    def write_hparams(self, hparams: Hparams) -> None:
        self._hparams.add(hparams)

    def batched(self) -> contextlib.AbstractContextManager[None]:
        return self._appender.batched()

    def close(self) -> None:
        """In a bucket, merges the rows that were written as parts into the file."""
        if self._has_appended:
            self._file.merge()

    def last_step(self, prefix: str) -> int | None:
        rows = filter(None, map(_parse_row, self._lines()))
        return _logs.last_step(((int(row["step"]), row) for row in rows), prefix)

    def skip_logged(self, step: int) -> None:
        rows = [row for row in map(_parse_row, self._lines()) if row and row["step"] == step]
        self._duplicates = DuplicateFilter(step, [pair for row in rows for pair in row.items()])

    def rewind(self, step: int) -> None:
        """Cuts the log back to `step`. Later rows, and incomplete ones, move to `metrics.discarded.jsonl`.

        A value that the log already holds for `step` itself is not written a second time.
        """
        if not distributed.is_main():
            return
        logged_at_step: list[tuple[str, object]] = []
        discarded = set()
        for index, line in enumerate(self._lines()):
            row = _parse_row(line)
            if row is None or row["step"] > step:
                discarded.add(index)
            elif row["step"] == step:
                logged_at_step.extend(row.items())
        if discarded:
            archive = self.path.with_name("metrics.discarded.jsonl")
            moved = (line for index, line in enumerate(self._lines()) if index in discarded)
            archive_file = LogFile(archive)
            while lines := list(itertools.islice(moved, _LINES_PER_WRITE)):
                archive_file.append(b"".join(lines))
            archive_file.merge()
            self._file.replace(lambda: (line for index, line in enumerate(self._lines()) if index not in discarded))
            message = "Cut %s back to step %d; %d row(s) moved to %s."
            logging.warning(message, self.path, step, len(discarded), archive.name)
        self._duplicates = DuplicateFilter(step, logged_at_step)

    def _append(self, step: int, values: Mapping[str, float | str]) -> None:
        check_names(values)
        values = self._duplicates.drop_logged(step, values)
        if not values or not distributed.is_main():
            return
        line = json.dumps({"step": int(step), **values}).encode() + b"\n"
        _logs.check_size(self.path, line, f"the row of step {step}")
        if not self._has_appended and self._ends_mid_line():
            line = b"\n" + line
        self._appender.append(line)
        self._has_appended = True

    def _lines(self) -> Iterator[bytes]:
        """Yields the lines that are not blank, each with its end."""
        if _files.exists(self.path):
            yield from (line.rstrip("\r\n").encode() + b"\n" for line in _logs.lines(self.path) if line.strip())

    def _ends_mid_line(self) -> bool:
        """Whether a killed process left half a line, which would corrupt the next one."""
        if not self._file.size():
            return False
        with _log_file.opened(self.path) as file:
            file.seek(-1, os.SEEK_END)
            return bool(file.read(1) != b"\n")


def _to_json_value(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return json.dumps(number)  # "NaN", "Infinity" or "-Infinity".


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """Returns None unless the line is a JSON object with a step."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(row, dict) and isinstance(row.get("step"), int | float) and abs(row["step"]) < math.inf:
        return row
    return None
