"""Metrics as a table."""

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from absl import logging
from etils import epath

from jaxloop import distributed
from jaxloop._storage import _files, _logs, _paths
from jaxloop._storage._log_file import LogFile
from jaxloop.writers._appender import Appender
from jaxloop.writers._base import Hparams, Scalars, Writer
from jaxloop.writers._duplicates import DuplicateFilter
from jaxloop.writers._hparams import HparamsFile
from jaxloop.writers._scalars import check_names, to_numbers


class CsvWriter(Writer):
    """Appends a row to `directory/metrics.csv` for each write. A new name gets a new column.

    Hyperparameters go to `hparams.csv`. Text that a spreadsheet would take for a formula gets an apostrophe in front.

    Args:
        directory: The run's directory. It is created if need be.

    Attributes:
        path: The path of `metrics.csv`.

    Example:
        >>> from jaxloop import writers
        >>> writer = writers.CsvWriter("runs/csv")
        >>> writer.write_scalars(10, {"loss": 0.5})
        >>> writer.write_scalars(20, {"loss": 0.25, "accuracy": 0.9})
        >>> writer.path.read_text().splitlines()
        ['step,loss,accuracy', '10,0.5,', '20,0.25,0.9']
    """

    def __init__(self, directory: _paths.PathLike) -> None:
        self.path = _paths.resolve("directory", directory) / "metrics.csv"
        _files.prepare(self.path.parent)
        self._file = LogFile(self.path)
        self._appender = Appender(self._file)
        self._hparams = HparamsFile(
            self.path.with_name("hparams.csv"), lambda flat: _to_csv([("name", "value"), *flat.items()])
        )
        self._columns: list[str] = []
        self._expected_size = 0
        self._has_appended = False
        self._duplicates = DuplicateFilter()

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        numbers = to_numbers(scalars)
        check_names(numbers)
        values = self._duplicates.drop_logged(step, numbers)
        if not values or not distributed.is_main():
            return
        if self._can_append(values):
            line = _to_csv([_cells(self._columns, int(step), values)])
            self._appender.append(line)
            self._expected_size += len(line)
            self._has_appended = True
        else:
            self._appender.flush()
            self._rewrite(lambda: itertools.chain(_read_rows(self.path), [(int(step), dict(values))]))

    def write_hparams(self, hparams: Hparams) -> None:
        self._hparams.add(hparams)

    def batched(self) -> contextlib.AbstractContextManager[None]:
        return self._appender.batched()

    def close(self) -> None:
        """In a bucket, merges the rows that were written as parts into the file."""
        if self._has_appended:
            self._file.merge()

    def last_step(self, prefix: str) -> int | None:
        return _logs.last_step(_read_rows(self.path), prefix)

    def skip_logged(self, step: int) -> None:
        rows = [values for row_step, values in _read_rows(self.path) if row_step == step]
        self._duplicates = DuplicateFilter(step, [pair for values in rows for pair in values.items()])

    def rewind(self, step: int) -> None:
        """Cuts the log back to `step`. Later rows move to `metrics.discarded.csv`."""
        if not distributed.is_main():
            return
        logged_at_step: list[tuple[str, object]] = []
        num_discarded = 0
        for row_step, values in _read_rows(self.path):
            if row_step > step:
                num_discarded += 1
            elif row_step == step:
                logged_at_step.extend(values.items())
        if num_discarded:
            archive = self.path.with_name("metrics.discarded.csv")

            def archived() -> Iterator[_logs.Row]:
                yield from _read_rows(archive)
                yield from (row for row in _read_rows(self.path) if row[0] > step)

            _write_table(archive, LogFile(archive), archived)
            self._rewrite(lambda: (row for row in _read_rows(self.path) if row[0] <= step))
            message = "Cut %s back to step %d; %d row(s) moved to %s."
            logging.warning(message, self.path, step, num_discarded, archive.name)
        self._duplicates = DuplicateFilter(step, logged_at_step)

    def _can_append(self, values: Mapping[str, float]) -> bool:
        if values.keys() - self._columns:
            return False
        if self._appender.has_waiting:
            return True
        # A file that another program has saved may have another delimiter, or an incomplete last line.
        return self._file.size() == self._expected_size

    def _rewrite(self, rows: Callable[[], Iterable[_logs.Row]]) -> None:
        self._columns = _write_table(self.path, self._file, rows)
        self._expected_size = self._file.size()


def _read_rows(path: epath.Path) -> Iterable[_logs.Row]:
    return _logs.rows(path) if _files.exists(path) else ()


def _cells(columns: list[str], step: int, values: Mapping[str, object]) -> list[object]:
    return [step, *(values.get(name) for name in columns)]


def _write_table(path: epath.Path, file: LogFile, rows: Callable[[], Iterable[_logs.Row]]) -> list[str]:
    """Replaces a log, and returns its metrics' names. The rows are read twice, so that they need not be held."""
    columns = list(dict.fromkeys(name for _, values in rows() for name in values))
    header = _to_csv([["step", *columns]])
    _logs.check_size(path, header, "the header")

    def lines() -> Iterator[bytes]:
        yield header
        for step, values in rows():
            yield _to_csv([_cells(columns, step, values)])

    file.replace(lines)
    return columns


def _to_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([_escape(cell) for cell in row])
    return text.getvalue().encode()


def _escape(cell: object) -> object:
    if isinstance(cell, str):
        return _logs.as_text(cell)
    return cell
