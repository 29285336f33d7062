"""Text for terminals and log files."""

import datetime
import math
import numbers
from collections.abc import Mapping
from typing import Any


def printable(text: Any) -> str:
    """Escapes control characters, so that a name cannot move the cursor or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, numbers.Integral) else f"{value:.4g}"


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{printable(name)} {number(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return str(datetime.timedelta(seconds=math.ceil(seconds)))


def size(count: float) -> str:
    """Returns a number of bytes as, say, `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def scaled(count: float) -> str:
    """Returns, say, `1.5 G`, for a unit to follow."""
    power = min(max(int(math.log(max(count, 1) * 1.0005, 1000)), 0), 6)
    return f"{count / 1000**power:.3g} {' kMGTPE'[power].strip()}"
