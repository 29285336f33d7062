"""Keeps a resumed run from logging the same value twice."""

import collections
from collections.abc import Iterable, Mapping
from typing import TypeVar

Value = TypeVar("Value")


class DuplicateFilter:
    """Drops the values that a log already holds for the step that it was rewound to.

    Rewinding keeps that step's rows, but the resumed run may write some of them again: an evaluation that was
    interrupted is repeated, for example. Each logged value cancels one equal write. A different value is kept.

    Args:
        step: The step that the log was rewound to. The default matches no step.
        logged: The `(name, value)` pairs that the log holds for it.
    """

    def __init__(self, step: int = -1, logged: Iterable[tuple[str, object]] = ()) -> None:
        self._step = step
        self._counts = collections.Counter(_key(name, value) for name, value in logged)

    def drop_logged(self, step: int, values: Mapping[str, Value]) -> Mapping[str, Value]:
        """Returns those of `values` that still have to be written."""
        if step != self._step:
            return values
        new_values = {}
        for name, value in values.items():
            key = _key(name, value)
            if self._counts[key] > 0:
                self._counts[key] -= 1
            else:
                new_values[name] = value
        return new_values


def _key(name: str, value: object) -> tuple[str, str]:
    if isinstance(value, int):
        value = float(value)  # A CSV file may give 1 back as 1.0.
    return name, repr(value)  # As text, NaN equals NaN.
