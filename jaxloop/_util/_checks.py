"""Checks of arguments, so that every part words the same mistake alike.

Each takes the argument's name, for the message, and its value.
"""

import numbers
import re
import sys
from collections.abc import Mapping, MutableSequence, Sequence
from typing import Any, TypeGuard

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
            f'The name {metric!r} does not say whether low or high is good. Pass `{name}="max"` or `{name}="min"`.'
        )
    return "min"


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether it can stand for a list, as a config's own kind of list can. Text cannot."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def plain(value: Any) -> Any:
    """Returns a config's own kinds of list and dict as built-in ones, at any depth."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_sequence(value) and isinstance(value, MutableSequence):
        return [plain(item) for item in value]
    return value


def listed(name: str, values: object) -> list[Any]:
    """Returns any sequence as a new list, and None as an empty one."""
    if values is None:
        return []
    if not is_sequence(values):
        raise TypeError(f"`{name}` must be a list; got a {type(values).__name__}. Write `{name}=[...]`.")
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(values, omegaconf.ListConfig):
        values = omegaconf.OmegaConf.to_object(values)  # It has taken apart the items that were dataclasses.
    return list(values)
