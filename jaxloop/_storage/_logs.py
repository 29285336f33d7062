"""Reads metrics logs, as the writers leave them and as editors and spreadsheets save them again."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from absl import logging
from etils import epath

from jaxloop._storage import _log_file
from jaxloop._util._json import Json

MOST_LINE_BYTES = 2**20

Row = tuple[int, dict[str, Json]]
"""A step, and the values that were logged at it."""

_MAX_TITLE_LINES = 50
# What a spreadsheet would take for a formula, and what reading a header would change.
_NEEDS_ESCAPE = re.compile(r"'*(?:[\s=+\-@]|.*\s\Z|(?!step)(?i:step)\Z)", re.DOTALL)
# The cell "step", with the delimiters before and after it.
_STEP_CELL = re.compile(r'(?i)(?:^|([,;\t|])) *"?step"? *(?:([,;\t|])|\r?$)')
# 1.234 and 1,234 may each be a little over one, or over a thousand.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_DIGITS = re.compile(r"[-+]?\d{1,3}([.,]\d{3})+")
# How a number begins, also in brackets, after a currency's sign, or as a spreadsheet's error.
_NUMBER_LIKE = re.compile(r"[-+\u2212($\u20ac\xa3\xa5]*[\d.,]+|##|#[A-Z/0]+[!?]")
_TRUNCATED_NUMBER = re.compile(r"-|-?(in?|na?|[\d.]+e[-+]?)")


def as_text(cell: str) -> str:
    """Returns a CSV cell that a spreadsheet will not take for a formula."""
    return f"'{cell}" if _NEEDS_ESCAPE.match(cell) else cell


def check_size(path: epath.Path, line: bytes | str, what: str) -> None:
    """Raises if a line is too long for a log. `what` names the line in the error."""
    if len(line) > MOST_LINE_BYTES:
        raise ValueError(f"{path}: {what} is longer than {MOST_LINE_BYTES:,} bytes, the limit for a line of a log.")


def rows(path: epath.Path) -> Iterator[Row]:
    """Yields each row's step and values. A line that was cut short is skipped with a warning."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return _CsvLog(path).rows()
    return _json_rows(path)


def last_step(rows: Iterable[Row], prefix: str) -> int | None:
    """Returns the latest step that has a name with that prefix."""
    return max((step for step, values in rows if any(name.startswith(prefix) for name in values)), default=None)


def lines(path: epath.Path) -> Iterator[str]:
    """Yields the lines with their ends, which may be LF, CRLF or CR."""
    line_number = 1
    with _log_file.opened(path) as binary, io.TextIOWrapper(binary, encoding="utf-8-sig", newline="") as file:
        try:
            while line := file.readline(MOST_LINE_BYTES + 1):
                check_size(path, line, f"line {line_number}")
                if "\0" in line:
                    line = re.sub(r"\0+(?=\n?\Z)", "", line)  # A power cut can leave zeros at the end.
                    if "\0" in line:
                        raise UnicodeError
                yield line
                line_number += 1
        except UnicodeError:
            place = f"{path}, at or after line {line_number}"
            raise ValueError(f"{place}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _json_rows(path: epath.Path) -> Iterator[Row]:
    for line_number, line in enumerate(lines(path), 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            if line.lstrip().startswith("{"):
                logging.warning("%s, line %d is cut short or is not JSON, and is skipped.", path, line_number)
            elif line.strip():
                raise ValueError(f"{path}, line {line_number}: {line.strip()[:40]!r} is not a JSON object.") from None
            continue
        step = row.pop("step", None) if isinstance(row, dict) else None
        yield _checked_step(step, path, line_number), row


def _checked_step(value: Json, path: epath.Path, line_number: int) -> int:
    is_integer = type(value) in (int, float) and abs(value) < 2**63 and value % 1 == 0
    if not is_integer:
        raise ValueError(f'{path}, line {line_number}: a row needs a whole number as its "step"; got {value!r:.40}.')
    return int(value)


class _Header(NamedTuple):
    line: str
    delimiter: str
    lines_before: int


class _CsvLog:
    """A CSV file. Its header is the first line with a cell "step", which also shows the delimiter."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._delimiter = ","

    def rows(self) -> Iterator[Row]:
        for line_number, cells in self._records():
            row = {name: self._parse(name, cell, line_number) for name, cell in cells.items()}
            step = _checked_step(row.pop("step", None), self._path, line_number)
            yield step, row

    def _records(self, quiet: bool = False) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each line's number, and its cells that are not empty."""
        remaining = lines(self._path)
        header = self._find_header(remaining)
        self._delimiter = header.delimiter
        last_line = ""

        def remembering_lines() -> Iterator[str]:
            # The reader of `csv` does not tell whether a line had its end.
            nonlocal last_line
            for line in itertools.chain([header.line], remaining):
                last_line = line
                yield line

        reader = csv.reader(remembering_lines(), delimiter=header.delimiter)
        try:
            names = _column_names(next(reader, []))
            for cells in reader:
                line_number = header.lines_before + reader.line_num
                if any(cells) and not last_line.endswith(("\n", "\r")):
                    is_torn = len(cells) < len(names) or bool(_TRUNCATED_NUMBER.fullmatch(cells[-1]))
                    if not quiet:
                        fate = "is cut short, and is skipped" if is_torn else "has no line end, so it may be cut short"
                        logging.warning("%s, line %d %s.", self._path, line_number, fate)
                    if is_torn:
                        return
                record = _named_cells(names, cells)
                if record:
                    yield line_number, record
        except csv.Error as error:
            raise ValueError(f"{self._path}, line {header.lines_before + reader.line_num}: {error}.") from None

    def _find_header(self, lines: Iterator[str]) -> _Header:
        """Consumes the lines up to the header, and the header itself."""
        is_empty = True
        for index, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES)):
            match = _STEP_CELL.search(line)
            if match:
                before, after = match.groups()
                return _Header(line, delimiter=after or before or ",", lines_before=index)
            if line.strip():
                is_empty = False
        if is_empty:
            return _Header("", delimiter=",", lines_before=0)
        raise ValueError(f'{self._path} has no header with a column "step" in its first {_MAX_TITLE_LINES} lines.')

    def _parse(self, name: str, cell: str, line_number: int) -> int | float | str:
        # The usual case: a number as Python writes it.
        if "," not in cell and (self._delimiter == "," or not _AMBIGUOUS.fullmatch(cell)):
            try:
                return int(cell) if cell.isdigit() else float(cell)
            except ValueError:
                pass
        # Spaces and apostrophes group digits in some locales, and some have a minus sign of their own.
        text = re.sub(r"[\s'\u2019]", "", cell).replace("\u2212", "-")
        if text.startswith("(") and text.endswith(")"):  # Accountants write negative numbers so.
            text = f"-{text[1:-1]}"
        if not _AMBIGUOUS.fullmatch(text):
            mark = _decimal_mark(text)
        elif name == "step" and not text.endswith("000"):
            mark = None  # A step is an integer, so this separates thousands.
        else:
            mark = self._file_mark
            if mark is None and name != "step":
                raise ValueError(
                    f"{self._path}, line {line_number}: {cell!r} in the column {name!r} may have a decimal mark or a "
                    "thousands separator. Save the file with a decimal point, and without separators."
                )
        number = _parse_localized(text, mark)
        if number is not None:
            return number
        if name != "step" and name not in self._numeric_columns:
            return cell  # Someone's remarks.
        raise ValueError(f"{self._path}, line {line_number}: {cell!r:.40} in the column {name!r} is not a number.")

    def _all_cells(self) -> Iterator[tuple[str, str]]:
        for _, record in self._records(quiet=True):
            yield from record.items()

    @functools.cached_property
    def _numeric_columns(self) -> set[str]:
        """The columns that have at least one number."""
        return {name for name, cell in self._all_cells() if _NUMBER_LIKE.match(cell)}

    @functools.cached_property
    def _file_mark(self) -> str | None:
        """The decimal mark of all the numbers that leave no doubt, if they agree."""
        marks = {_decimal_mark(cell) for _, cell in self._all_cells()} - {None}
        return marks.pop() if len(marks) == 1 else None


def _column_names(header: list[str]) -> list[str]:
    names = [_column_name(cell) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise csv.Error(f"two columns are named {name!r}")
    return names


def _column_name(cell: str) -> str:
    if cell.startswith("'") and _NEEDS_ESCAPE.match(cell):
        return cell[1:]
    name = cell.strip()
    return "step" if name.lower() == "step" else name


def _named_cells(names: list[str], cells: list[str]) -> dict[str, str]:
    """Returns the cells that are not blank, by the name of their column."""
    filled = {name: cell for name, cell in itertools.zip_longest(names, cells) if cell}
    stray = filled.get(None)
    # If the first column has no name, it is an index, as pandas writes one.
    if stray is None and "" in filled and names[0]:
        stray = filled[""]
    if stray is not None:
        raise csv.Error(f"{stray!r:.40} is in a column without a name")
    return {name: cell.strip() for name, cell in filled.items() if name and cell.strip()}


def _decimal_mark(text: str) -> str | None:
    """Returns the number's decimal mark; None if it has none, or if it is in doubt."""
    marks = re.findall("[.,]", text)
    if not marks or marks.count(marks[-1]) > 1 or _AMBIGUOUS.fullmatch(text):
        return None
    return marks[-1]


def _parse_localized(text: str, decimal_mark: str | None) -> float | None:
    """Reads a number in which any other dot or comma separates thousands. Returns None if it is no number."""
    integer = text
    fraction = ""
    if decimal_mark is not None and decimal_mark in text:
        integer, _, fraction = text.rpartition(decimal_mark)
    if re.search("[.,]", integer) and not _GROUPED_DIGITS.fullmatch(integer):
        return None
    digits = re.sub("[.,]", "", integer)
    try:
        return float(f"{digits}.{fraction}" if fraction else digits)
    except ValueError:
        return None
