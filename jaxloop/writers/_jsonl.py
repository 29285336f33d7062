"""Metrics as JSON lines."""

import json
import math
from typing import Any

from absl import logging

from jaxloop import distributed
from jaxloop._util import _config, _logs, _paths
from jaxloop.writers._base import Named, Repeats, Writer, as_numbers, check_names


class JsonlWriter(Writer):
    """Appends to `directory/metrics.jsonl`: one object a line, with `"step"` and the names.

    JSON has no NaN or infinity, so they are written as the strings "NaN", "Infinity" and "-Infinity".
    Hyperparameters go to `hparams.json`.

    Attributes:
        path: The file.
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        self.path = _paths.resolve("directory", directory) / "metrics.jsonl"
        _paths.make_directory(self.path.parent)
        self._appended = False
        self._repeats = Repeats()

    def write_scalars(self, step: int, scalars: Named) -> None:
        numbers = as_numbers(scalars)
        self._append(step, {name: x if math.isfinite(x) else json.dumps(x) for name, x in numbers.items()})

    def write_texts(self, step: int, texts: Named) -> None:
        self._append(step, {str(name): str(text) for name, text in texts.items()})

    def write_hparams(self, hparams: Named) -> None:
        if distributed.is_main():
            _paths.write_atomic(
                self.path.with_name("hparams.json"), json.dumps(_config.flat(hparams), indent=1).encode()
            )

    def rewind(self, step: int) -> None:
        """Cuts the log back to `step`. Later rows, and torn ones, move to `metrics.discarded.jsonl`.

        What the log already holds for `step` itself is not written a second time.
        """
        if not distributed.is_main():
            return
        kept, cut, held = [], [], list[tuple[str, Any]]()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            row = _parsed(line)
            if row is not None and row["step"] <= step:
                kept.append(line + b"\n")
                held.extend(row.items() if row["step"] == step else ())
            elif line.strip():
                cut.append(line + b"\n")
        if cut:
            with (discarded := self.path.with_name("metrics.discarded.jsonl")).open("ab") as file:
                file.writelines(cut)
            _paths.write_atomic(self.path, b"".join(kept))
            logging.warning("Cut %s back to step %d; %d row(s) moved to %s.", self.path, step, len(cut), discarded.name)
        self._repeats = Repeats(step, held)

    def _append(self, step: int, values: Named) -> None:
        check_names(values)
        if not (values := self._repeats.left_out_of(step, values)) or not distributed.is_main():
            return
        line = json.dumps({"step": int(step), **values}).encode() + b"\n"
        _logs.check_size(self.path, line, f"the row of step {step}")
        if not self._appended and self._ends_torn():
            line = b"\n" + line
        with self.path.open("ab") as file:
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
