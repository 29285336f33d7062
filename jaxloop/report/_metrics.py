"""Finds runs, and reads their logs into arrays."""

import array
import collections
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from jaxloop._util import _logs, _paths, _tree

Runs = _paths.PathLike | Sequence[_paths.PathLike] | Mapping[str, _paths.PathLike]
_LOGS = ("metrics.jsonl", "metrics.csv")
_NOT_FINITE = {name: float(name) for name in ("NaN", "Infinity", "-Infinity")}


class Series(NamedTuple):
    """One metric's values and their steps, in the order of the log."""

    steps: np.ndarray
    values: np.ndarray


def read_metrics(path: _paths.PathLike) -> dict[str, Series]:
    """Returns the numbers in a run's directory, or in a JSONL or CSV log, by name."""
    columns: dict[str, tuple[array.array[int], array.array[float]]] = {}
    for step, row in _logs.rows(log := log_of(path)):
        for name, value in row.items():
            if not isinstance(value, float | int) and (value := _NOT_FINITE.get(str(value))) is None:
                continue
            steps, values = columns.get(name) or columns.setdefault(name, (array.array("q"), array.array("d")))
            try:
                values.append(value)
            except OverflowError:
                raise ValueError(f"{log}: {name!r} is too large for a float at step {step}.") from None
            steps.append(step)
    return {name: Series(*map(np.asarray, column)) for name, column in columns.items()}


def log_of(path: _paths.PathLike) -> epath.Path:
    given = _paths.resolve("path", path)
    if found := next(
        (x for x in ([given / name for name in _LOGS] if given.is_dir() else [given]) if x.exists()), None
    ):
        return found
    place = next((x for x in (given, *given.parents) if x.is_dir()), given)
    entries = sorted(place.iterdir())
    runs = [x.name for x in entries if x.is_dir() and any((x / name).exists() for name in _LOGS)]
    problem = f"{given} has no {' or '.join(_LOGS)}" if place == given else f"There is no {given}"
    there = _tree.some(runs or [x.name for x in entries], 20, ", ") or "nothing"
    raise FileNotFoundError(f"{problem}. {place} {'has the runs' if runs else 'holds'}: {there}.")


def labelled(runs: Runs) -> dict[str, epath.Path]:
    """Names each run by as much of its path as tells it from the others."""
    if isinstance(runs, Mapping):
        found = {str(label): _paths.resolve("runs", path) for label, path in runs.items()}
    else:
        paths = [_paths.resolve("runs", path) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
        parts = {path: path.parts[:-1] if path.name in _LOGS else path.parts for path in paths}
        if max(collections.Counter(parts.values()).values(), default=0) > 1:
            parts = {path: path.parts for path in paths}
        depth = next(n for n in range(1, 4096) if len({own[-n:] for own in parts.values()}) == len(parts))
        found = {"/".join(own[-depth:]): path for path, own in parts.items()}
    if not found:
        raise ValueError("`runs` is empty. Give the directory of at least one run.")
    return found
