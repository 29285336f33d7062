"""Metrics as JSON lines."""

import json
import math
from typing import Any

from jaxloop import _paths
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

    def write_scalars(self, step: int, scalars: Named) -> None:
        numbers = as_numbers(scalars)
        self._append(step, {name: x if math.isfinite(x) else json.dumps(x) for name, x in numbers.items()})

    def write_texts(self, step: int, texts: Named) -> None:
        self._append(step, {str(name): str(text) for name, text in texts.items()})

    def _append(self, step: int, values: dict[str, Any]) -> None:
        if "step" in values:
            raise ValueError('A metric cannot be named "step", which holds the step in the log. Rename it.')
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
