"""Metrics as a table."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from absl import logging

from jaxloop import distributed
from jaxloop._util import _config, _logs, _paths
from jaxloop.writers._base import Named, Repeats, Writer, as_numbers, check_names


class CsvWriter(Writer):
    """Appends a row to `directory/metrics.csv` for each write. A new name gets a new column.

    Hyperparameters go to `hparams.csv`. Text that a spreadsheet would take for a formula gets an apostrophe in front.

    Attributes:
        path: The file.
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        self.path = _paths.resolve("directory", directory) / "metrics.csv"
        _paths.make_directory(self.path.parent)
        self._columns: dict[str, None] = {}
        self._size: int | None = None
        self._repeats = Repeats()

    def write_scalars(self, step: int, scalars: Named) -> None:
        check_names(numbers := as_numbers(scalars))
        if not (values := self._repeats.left_out_of(step, numbers)) or not distributed.is_main():
            return
        # A file that another program has saved may have another delimiter, or a torn end.
        if values.keys() <= self._columns.keys() and self.path.exists() and self.path.stat().length == self._size:
            with self.path.open("ab") as file:
                self._size += file.write(_table([_cells(self._columns, int(step), values)]))
        else:
            self._replace([*self._rows(), (int(step), dict(values))])

    def write_hparams(self, hparams: Named) -> None:
        if distributed.is_main():
            table = _table([("name", "value"), *_config.flat(hparams).items()])
            _paths.write_atomic(self.path.with_name("hparams.csv"), table)

    def rewind(self, step: int) -> None:
        """Cuts the log back to `step`. Later rows move to `metrics.discarded.csv`."""
        if not distributed.is_main():
            return
        rows = self._rows()
        if cut := [row for row in rows if row[0] > step]:
            discarded = self.path.with_name("metrics.discarded.csv")
            _paths.write_atomic(discarded, _whole([*(_logs.rows(discarded) if discarded.exists() else ()), *cut])[1])
            self._replace([row for row in rows if row[0] <= step])
            logging.warning("Cut %s back to step %d; %d row(s) moved to %s.", self.path, step, len(cut), discarded.name)
        self._repeats = Repeats(step, (item for at, values in rows if at == step for item in values.items()))

    def _rows(self) -> list[_logs.Row]:
        return list(_logs.rows(self.path)) if self.path.exists() else []

    def _replace(self, rows: list[_logs.Row]) -> None:
        columns, content = _whole(rows)
        _logs.check_size(self.path, content[: content.index(b"\n") + 1], "the header")
        _paths.write_atomic(self.path, content)
        self._columns, self._size = columns, len(content)


def _whole(rows: list[_logs.Row]) -> tuple[dict[str, None], bytes]:
    columns = {name: None for _, values in rows for name in values}
    return columns, _table([["step", *columns], *(_cells(columns, *row) for row in rows)])


def _cells(columns: Iterable[str], step: int, values: Named) -> list[Any]:
    return [step, *map(values.get, columns)]


def _table(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_logs.as_text(x) if isinstance(x, str) else x for x in row] for row in rows)
    return text.getvalue().encode()
