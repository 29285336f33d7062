"""Text for terminals and log files."""

import datetime
import math
import numbers
from collections.abc import Mapping

_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def printable(text: object) -> str:
    """Escapes control characters, so that a name cannot move the cursor or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def number(value: object) -> str:
    """Returns an integer in full, as `12,345`, and any other number to four digits."""
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    return f"{value:.4g}"


def pairs(values: Mapping[str, object]) -> str:
    """Returns, say, `loss 0.25  accuracy 0.9`."""
    return "  ".join(f"{printable(name)} {number(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    """Returns, say, `2.5 s` or `1:02:03`."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    return str(datetime.timedelta(seconds=math.ceil(seconds)))


def size(count: float) -> str:
    """Returns a number of bytes as, say, `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:  # Anything more would be printed as 1000.0.
            digits = 0 if unit == "B" else 1
            return f"{count:.{digits}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def scaled(count: float) -> str:
    """Returns, say, `1.5 G`, for a unit to follow."""
    rounded_up = max(count, 1) * 1.0005  # So that 999.6 becomes `1 k`, not `1e+03`.
    power = min(int(math.log(rounded_up, 1000)), len(_SI_PREFIXES) - 1)
    return f"{count / 1000**power:.3g} {_SI_PREFIXES[power]}"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Returns the lines of a table, after an empty one. The last column is aligned to the right."""
    if not rows:
        return ["", f"{header[0]}: none"]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [""]
    for row in [header, *rows]:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        cells[-1] = row[-1].rjust(widths[-1])
        lines.append("  ".join(cells))
    return lines
