"""One output over the steps of a loop, and its summary, also after its entries were edited."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from absl import logging

from jaxloop._util import _arrays, _tree
from jaxloop.outputs._values import Value

# "other" is for a metric whose value does not follow from those of its steps, such as a standard deviation.
Reduction = Literal["mean", "sum", "min", "max", "other"]
_REDUCERS: dict[Reduction, Callable[[np.ndarray], Value]] = {"sum": np.sum, "min": np.min, "max": np.max}


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """An output as the steps made it.

    Attributes:
        entries: Its value in each step that had it.
        steps: The places of those steps in the loop.
        weights: What each entry counts for in a mean.
        included: Which entries count at all; not those of skipped steps.
        reduction: How entries are combined.
        exact: The summary from a metric's own totals. It holds as long as the entries are unchanged.
    """

    entries: list[Value]
    steps: np.ndarray
    weights: np.ndarray
    included: np.ndarray
    reduction: Reduction = "mean"
    exact: Value = None

    def handed_out(self) -> list[Value]:
        """Returns entries that may be edited without changing those that `summary` compares them with."""
        if not isinstance(self.exact, np.ndarray) or self.exact.ndim == 0:
            return list(self.entries)
        return [copied(entry) for entry in self.entries]

    def summary(self, name: str, entries: list[Value]) -> Value:
        """Returns the value over the loop, given an entry for each of `steps`; None if they are not numeric."""
        if self.is_exact_for(entries):
            return None if self._has_no_value(self.exact) else self.exact
        if self.reduction == "other":
            _warn_of_an_inexact_summary(name)
        if not _are_numeric(entries):
            return None
        arrays = [_arrays.widen(entry) for entry in entries]
        if any(array.ndim for array in arrays):
            return _mean_of_elements(arrays)
        scalars = np.stack(arrays)[self.included]
        if self.reduction in ("mean", "other"):
            mean = weighted_mean(scalars, self.weights[self.included])
            return None if self._has_no_value(mean) else mean
        # An entry without weight is NaN, unless it has been given a value.
        scalars = scalars[(self.weights[self.included] != 0) | (scalars == scalars)]
        return _REDUCERS[self.reduction](scalars).item() if scalars.size else None

    def edited(self, edits: Mapping[int, Value], counts: np.ndarray, included: np.ndarray) -> "Series":
        """Returns this series with other entries in some steps, where None removes one.

        `counts` and `included` have a value for every step of the loop.
        """
        entries = dict(zip(self.steps.tolist(), self.entries, strict=True)) | dict(edits)
        steps = sorted(step for step, entry in entries.items() if entry is not None)
        weights = counts.astype(float)
        weights[self.steps] = self.weights
        kept = [entries[step] for step in steps]
        return Series(kept, np.array(steps), weights[steps], some_or_all(included[steps]), self.reduction)

    def of_member(self, index: int) -> "Series":
        """Returns one member's part of a series of vectors."""
        entries = _picked(np.stack(self.entries)[:, index])
        weights = self.weights[:, index] if self.weights.ndim > 1 else self.weights
        return dataclasses.replace(self, entries=entries, weights=weights, exact=_picked(self.exact)[index])

    def is_exact_for(self, entries: list[Value]) -> bool:
        """Whether `exact` is the summary of these entries."""
        if self.exact is None:
            return False
        return all(map(operator.is_, entries, self.entries)) or all(map(is_same, entries, self.entries))

    def weightless_steps(self) -> set[int]:
        return set(self.steps[self.weights.reshape(len(self.steps), -1).sum(1) == 0].tolist())

    def _has_no_value(self, summary: Value) -> bool:
        is_nan = isinstance(summary, float | np.ndarray) and bool(np.all(summary != summary))
        return is_nan and not self.weights[self.included].any()


def _picked(array: np.ndarray) -> list[Value]:
    return array.tolist() if array.ndim == 1 else list(array)


def some_or_all(included: np.ndarray) -> np.ndarray:
    """If every step was skipped, a summary covers them all rather than none."""
    return included if included.any() else ~included


def copied(entry: Value) -> Value:
    return entry.copy() if isinstance(entry, np.ndarray | list) else entry


def is_same(one: Value, other: Value) -> bool:
    """Whether two entries are equal. NaN equals itself here."""
    if one is other:
        return True
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if not _are_numeric([one, other]):
        return False
    return np.array_equal(one, other, equal_nan=True)


def average(entries: list[Value], counts: Sequence[int] | None) -> Value:
    """Averages scalars over examples and arrays over elements. Returns None for anything else."""
    if not _are_numeric(entries):
        return None
    arrays = [_arrays.widen(entry) for entry in entries]
    if counts is not None and len(counts) == len(arrays) and not any(array.ndim for array in arrays):
        return weighted_mean(np.stack(arrays), np.array(counts))
    return _mean_of_elements(arrays)


def weighted_mean(scalars: np.ndarray, weights: np.ndarray) -> Value:
    with np.errstate(invalid="ignore"):
        weighted = _arrays.widen(scalars) * weights.astype(float)
        return (weighted[weights != 0].sum() / weights.sum()).item()


def _mean_of_elements(arrays: Sequence[np.ndarray]) -> Value:
    size = sum(array.size for array in arrays)
    if not size:
        return None
    with np.errstate(invalid="ignore"):
        return sum(array.sum().item() for array in arrays) / size


def is_scalar(entry: Value) -> bool:
    return _is_numeric(entry) and np.ndim(entry) == 0


def _are_numeric(entries: Sequence[Value]) -> bool:
    return bool(entries) and all(map(_is_numeric, entries))


def _is_numeric(entry: Value) -> bool:
    return isinstance(entry, numbers.Number) or (_tree.is_array(entry) and entry.dtype.kind in "biufcV")


@functools.cache
def _warn_of_an_inexact_summary(name: str) -> None:
    logging.warning(
        "The entries of the output %r were changed, and its metric cannot be merged from them, so its summary is "
        "now their mean. To keep it exact, change the metric in the step, or add the new values under another name.",
        name,
    )
