"""Metrics as JSON lines."""

import collections
import json
import math
from typing import Any

from absl import logging

from jaxloop import _paths, distributed
from jaxloop.writers._base import Named, Writer, as_numbers


class JsonlWriter(Writer):
    """Appends to `directory/metrics.jsonl`: one object a line, with `"step"` and the names.

    JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and "-Infinity".

    Attributes:
        path: The file.
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        self.path = _paths.resolve("directory", directory) / "metrics.jsonl"
        _paths.make_directory(self.path.parent)
        self._appended = False
        self._written: tuple[int, collections.Counter[str]] = -1, collections.Counter()

    def write_scalars(self, step: int, scalars: Named) -> None:
        numbers = as_numbers(scalars)
        self._append(step, {name: x if math.isfinite(x) else json.dumps(x) for name, x in numbers.items()})

    def write_texts(self, step: int, texts: Named) -> None:
        self._append(step, {str(name): str(text) for name, text in texts.items()})

    def rewind(self, step: int) -> None:
        """Cuts the log back to `step`. Later rows, and torn ones, move to `metrics.discarded.jsonl`.

        What the log already holds for `step` itself is not written a second time.
        """
        if not distributed.is_main():
            return
        kept, cut, names = [], [], collections.Counter[str]()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            row = _parsed(line)
            if row is not None and row["step"] <= step:
                kept.append(line + b"\n")
                names.update(row.keys() if row["step"] == step else ())
            elif line.strip():
                cut.append(line + b"\n")
        if cut:
            with (discarded := self.path.with_name("metrics.discarded.jsonl")).open("ab") as file:
                file.writelines(cut)
            _paths.write_whole(self.path, b"".join(kept))
            logging.warning("Cut %s back to step %d; %d row(s) moved to %s.", self.path, step, len(cut), discarded.name)
        self._written = step, names

    def _append(self, step: int, values: dict[str, Any]) -> None:
        if "step" in values:
            raise ValueError('A metric cannot be named "step", which holds the step in the log. Rename it.')
        if step == self._written[0]:
            self._written[1].subtract(values.keys())
            if not (values := {name: x for name, x in values.items() if self._written[1][name] < 0}):
                return
        if not distributed.is_main():
            return
        line = json.dumps({"step": int(step), **values}) + "\n"
        if not self._appended and self._ends_torn():
            line = "\n" + line
        with self.path.open("a") as file:
            file.write(line)
        self._appended = True

    def _ends_torn(self) -> bool:
        """Whether a killed process left half a line, which would swallow the next one."""
        if not self.path.exists() or not (size := self.path.stat().length):
            return False
        with self.path.open("rb") as file:
            file.seek(size - 1)
            return bool(file.read(1) != b"\n")


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int | float) else None
