"""Reads a run's log into arrays."""

import array
import collections
import re
from typing import NamedTuple

import numpy as np

from jaxloop._storage import _logs, _paths
from jaxloop.report._runs import find_log

# Other programs quote their numbers, and `JsonlWriter` those that JSON lacks.
_QUOTED_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


class Series(NamedTuple):
    """One metric over time, in the order of the log.

    Attributes:
        steps: The step of each value, as integers.
        values: The values, as floats.
    """

    steps: np.ndarray
    values: np.ndarray


Metrics = dict[str, Series]


def median_of(name: str, metrics: Metrics) -> str | None:
    """Returns "train/loss" for "train/loss/member_3" from a `VmapStep`, and None for any other name."""
    median, _, last = name.rpartition("/")
    return median if median in metrics and re.fullmatch(r"member_\d+", last) else None


def read_metrics(path: _paths.PathLike) -> dict[str, Series]:
    """Reads the numbers in a run's log. A number in quotes counts, and other text is skipped.

    A log that an editor or a spreadsheet has saved can still be read, if it is UTF-8. A CSV file may have title rows,
    semicolons or tabs as delimiters, and decimal commas; if no number shows which mark is the decimal one, reading
    fails. `(12.5)` is -12.5, and a cell such as `12%` is an error.

    Args:
        path: A run's directory, or a JSONL or CSV log. The run may still be going.

    Returns:
        A `Series` for each metric, by name.

    Raises:
        FileNotFoundError: If there is no log.
        ValueError: If the log cannot be understood. The message gives the line.

    Example:
        >>> from jaxloop import report, writers
        >>> writer = writers.JsonlWriter("runs/read")
        >>> writer.write_scalars(10, {"loss": 0.5})
        >>> writer.write_scalars(20, {"loss": 0.25})
        >>> loss = report.read_metrics("runs/read")["loss"]
        >>> loss.steps.tolist(), loss.values.tolist()
        ([10, 20], [0.5, 0.25])
    """
    log = find_log(path)
    # For a long log, lists of Python numbers would take several times the memory of these arrays.
    steps: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    values: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for step, row in _logs.rows(log):
        for name, value in row.items():
            is_quoted_number = isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value.strip())
            if not (isinstance(value, float | int) or is_quoted_number):
                continue
            try:
                values[name].append(float(value))
            except OverflowError:
                raise ValueError(f"{log}: {name!r} is too large for a float at step {step}.") from None
            steps[name].append(step)
    return {name: Series(np.asarray(steps[name]), np.asarray(values[name])) for name in steps}
