"""Checks of arguments, so that every part words the same mistake alike.

Each takes the argument's name, for the message, and its value.
"""

import numbers
import re
from collections.abc import Sequence
from typing import Any

_LOSSES = {"loss", "error", "err", "mse", "mae", "rmse", "nll", "perplexity", "ppl", "wer", "cer"}


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Returns `value` as an int of at least `minimum`. `1e4` is accepted; `True` and `2.5` are not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise TypeError(f"`{name}` must be a whole number; got {value!r}.")
    if float(value) < minimum:
        raise ValueError(f"`{name}` must be {minimum} or more; got {value}.")
    return int(value)  # type: ignore[call-overload]


def optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    """Like `integer`, but lets None pass."""
    return None if value is None else integer(name, value, minimum)


def positive(name: str, value: object) -> float:
    """Returns `value` as a float above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number; got {value!r}.")
    if not float(value) > 0:  # Written so that NaN fails too.
        raise ValueError(f"`{name}` must be more than 0; got {value}.")
    return float(value)


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    """Returns `value`, if it is among `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def mode_of(name: str, mode: str | None, metric: str) -> str:
    """Returns "min" or "max". `mode` may be None only if the metric's name says that it is a loss or an error."""
    if mode is not None:
        return one_of(name, mode, ("min", "max"))
    words = set(re.findall("[a-z]+", metric.lower()))
    if words.isdisjoint(_LOSSES) or not words.isdisjoint({"neg", "negative"}):
        raise ValueError(
            f'The name {metric!r} does not say whether lower or higher is better. Pass `{name}="max"` or `{name}="min"`.'
        )
    return "min"


def listed(name: str, values: object) -> list[Any]:
    """Returns a list or a tuple as a new list, and None as an empty one."""
    if values is None:
        return []
    if not isinstance(values, list | tuple):
        raise TypeError(f"`{name}` must be a list; got a {type(values).__name__}. Write `{name}=[...]`.")
    return list(values)
