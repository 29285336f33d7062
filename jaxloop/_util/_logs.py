"""Reads metrics logs, as the writers leave them and as editors and spreadsheets save them again."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from absl import logging
from etils import epath

MOST_LINE_BYTES = 2**20
Row = tuple[int, dict[str, Any]]

# What a spreadsheet would take for a formula, and what reading a header would change.
_GUARDED = re.compile(r"'*(?:[\s=+\-@]|.*\s\Z|(?!step)(?i:step)\Z)", re.DOTALL)
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_HALF_A_NUMBER = re.compile(r"-|-?(in?|na?|[\d.]+e[-+]?)")
_MOST_TITLE_LINES = 50


def as_text(cell: str) -> str:
    """Returns a CSV cell that a spreadsheet will not take for a formula."""
    return f"'{cell}" if _GUARDED.match(cell) else cell


def check_size(path: epath.Path, line: bytes, what: str) -> None:
    if len(line) > MOST_LINE_BYTES:
        raise ValueError(f"{path}: {what} is longer than {MOST_LINE_BYTES:,} bytes, the limit for a line of a log.")


def rows(path: epath.Path) -> Iterator[Row]:
    """Yields each row's step and values. A line that was cut short is skipped with a warning."""
    return _Table(path).rows() if path.suffix.lower() in (".csv", ".tsv") else _json_rows(path)


def _lines(path: epath.Path) -> Iterator[str]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_BYTES + 1), b""), 1):
            if len(line) > MOST_LINE_BYTES:
                check_size(path, line, f"line {number}")
            try:
                # A power cut can leave zeros at the end.
                text = (re.sub(rb"\0+(?=\n?\Z)", b"", line) if 0 in line else line).decode().lstrip("\ufeff")
            except UnicodeDecodeError:
                text = "\0"
            if "\0" in text:
                raise ValueError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            yield from re.findall(r"[^\r]*\r\n?|[^\r]+", text) if "\r" in text else [text]


def _json_rows(path: epath.Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            if line.lstrip().startswith("{"):
                logging.warning("%s, line %d is cut short or is not JSON, and is skipped.", path, number)
            elif line.strip():
                raise ValueError(f"{path}, line {number}: {line.strip()[:40]!r} is not a JSON object.") from None
            continue
        step = row.pop("step", None) if isinstance(row, dict) else None
        yield _step(step, path, number), row


def _step(value: Any, path: epath.Path, number: int) -> int:
    if type(value) not in (int, float) or not abs(value) < 2**63 or value % 1:
        raise ValueError(f'{path}, line {number}: a row needs a whole number as its "step"; got {value!r:.40}.')
    return int(value)


class _Table:
    """A CSV file. Its header is the first line with a cell "step", which also shows the delimiter."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path

    def rows(self) -> Iterator[Row]:
        for number, cells in self._records():
            row = {name: self._number(name, cell, number) for name, cell in cells.items()}
            yield _step(row.pop("step", None), self._path, number), row

    def _records(self, quiet: bool = False) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each line's number, and its cells that are not empty."""
        lines, last = _lines(self._path), ""
        skipped, header, self._delimiter = self._find_header(lines)
        reader = csv.reader((last := line for line in itertools.chain([header], lines)), delimiter=self._delimiter)
        try:
            names = [self._name(cell) for cell in next(reader, ())]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r}")
            for cells in reader:
                number, found = skipped + reader.line_num, {n: c for n, c in itertools.zip_longest(names, cells) if c}
                if not last.endswith(("\n", "\r")) and found:
                    is_torn = len(cells) < len(names) or bool(_HALF_A_NUMBER.fullmatch(cells[-1]))
                    if not quiet:
                        fate = "is cut short, and is skipped" if is_torn else "has no line end, so it may be cut short"
                        logging.warning("%s, line %d %s.", self._path, number, fate)
                    if is_torn:
                        return
                if None in found or ("" in found and names[0]):
                    raise csv.Error(f"{found.get(None) or found['']!r:.40} is in a column without a name")
                if found := {name: text for name, cell in found.items() if name and (text := cell.strip())}:
                    yield number, found
        except csv.Error as error:
            raise ValueError(f"{self._path}, line {skipped + reader.line_num}: {error}.") from None

    def _find_header(self, lines: Iterator[str]) -> tuple[int, str, str]:
        is_empty = True
        for skipped, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES)):
            is_empty &= not line.strip()
            if found := re.search(r'(?i)(?:^|([,;\t|])) *"?step"? *(?:([,;\t|])|\r?$)', line):
                return skipped, line, found[2] or found[1] or ","
        if is_empty:
            return 0, "", ","
        raise ValueError(f'{self._path} has no header with a column "step" in its first {_MOST_TITLE_LINES} lines.')

    def _name(self, cell: str) -> str:
        if cell.startswith("'") and _GUARDED.match(cell):
            return cell[1:]
        return "step" if cell.strip().lower() == "step" else cell.strip()

    def _number(self, name: str, cell: str, line: int) -> int | float | str:
        try:
            if "," not in cell and (self._delimiter == "," or not _AMBIGUOUS.fullmatch(cell)):
                return int(cell) if cell.isdigit() else float(cell)
        except ValueError:
            pass
        text = re.sub(r"[\s'\u2019]", "", cell).replace("\u2212", "-")
        mark = _decimal_mark(text)
        if _AMBIGUOUS.fullmatch(text):
            mark = self._mark if name != "step" or (text.endswith("000") and self._mark) else "neither"
            if mark is None:
                raise ValueError(
                    f"{self._path}, line {line}: {cell!r} in the column {name!r} may have a decimal mark or a "
                    "thousands separator. Save the file with a decimal point, and without separators."
                )
        whole, _, fraction = text.rpartition(mark) if mark and mark in text else (text, "", "")
        try:
            if re.search("[.,]", whole) and not re.fullmatch(r"[-+]?\d{1,3}([.,]\d{3})+", whole):
                raise ValueError
            return float(re.sub("[.,]", "", whole) + (f".{fraction}" if fraction else ""))
        except ValueError:
            if name != "step" and name not in self._numeric:
                return cell  # Someone's remarks.
            raise ValueError(
                f"{self._path}, line {line}: {cell!r:.40} in the column {name!r} is not a number."
            ) from None

    @functools.cached_property
    def _numeric(self) -> set[str]:
        """The columns that have a number."""
        records = self._records(quiet=True)
        return {name for _, cells in records for name, cell in cells.items() if re.match(r"[-+]?[\d.,]+", cell)}

    @functools.cached_property
    def _mark(self) -> str | None:
        """The decimal mark of all the numbers that leave no doubt, if they agree."""
        marks = {_decimal_mark(cell) for _, cells in self._records(quiet=True) for cell in cells.values()} - {None}
        return marks.pop() if len(marks) == 1 else None


def _decimal_mark(text: str) -> str | None:
    marks = re.findall("[.,]", text)
    return marks[-1] if marks and marks.count(marks[-1]) == 1 and not _AMBIGUOUS.fullmatch(text) else None
