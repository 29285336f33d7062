"""The rules by which a value counts as a spike. They work on NumPy and on traced arrays."""

import math
from typing import Any

FEWEST_VALUES = 8
"""With fewer values before it, a leap cannot be told from the start of training."""

# Without a floor, any change in a value that has been constant would count.
_LEAST_RELATIVE_SPREAD = 1e-3
_LEAST_LEAP = 100.0
# One value alone may happen to be tiny.
_VALUES_IN_LEVEL = 4


def is_spike(values: Any, windows: Any, sigmas: float) -> Any:
    """Whether each value lies far above its window, or has leapt from where that ends.

    Args:
        values: Of any shape.
        windows: With a further last axis of the values before, the oldest first. NaN marks a place that is still empty.
    """
    return _is_outlier(values, windows, sigmas) | _is_leap(values, windows, sigmas)


def may_be_spike(values: Any, windows: Any, sigmas: float) -> Any:
    """The part of the rules that rules out nearly all values."""
    return _is_far_above(values, windows, sigmas) | (values > _LEAST_LEAP * abs(windows[..., -1]))


def _is_outlier(values: Any, windows: Any, sigmas: float) -> Any:
    """Whether it lies `sigmas` standard deviations above the mean of its window, once that is half full.

    That must hold for the logarithms too, if all are positive: a loss near zero has a long tail of harmless values.
    """
    has_no_logarithm = (windows <= 0).any(-1)
    is_above_in_logs = has_no_logarithm | _is_far_above(_log(values), _log(windows), sigmas)
    is_half_full = 2 * _count(windows) >= windows.shape[-1]
    return _is_far_above(values, windows, sigmas) & is_above_in_logs & is_half_full


def _is_leap(values: Any, windows: Any, sigmas: float) -> Any:
    """Whether it is 100 times the last few values, and that change is `sigmas` times the usual one from step to step.

    A steep descent widens the window's own spread until nothing lies far above it, but not that of the changes.
    """
    xp = windows.__array_namespace__()
    sizes = xp.where(xp.isnan(windows), 0, abs(windows))
    # Values that reach zero say nothing of their scale by being small.
    has_logarithm = ~(windows <= 0).any(-1)
    level = xp.where(has_logarithm, sizes[..., -_VALUES_IN_LEVEL:].max(-1), sizes.max(-1))
    _, spread = _mean_and_spread(xp.diff(_log(windows), axis=-1))
    count = _count(windows)
    # A spread from few values may be too low by chance.
    caution = xp.sqrt(xp.maximum(windows.shape[-1] / 2 / xp.maximum(count, 1), 1))
    least = xp.maximum(xp.where(has_logarithm, sigmas * caution * spread, 0), math.log(_LEAST_LEAP))
    has_leapt = _log(values) - _log(level) > least
    return has_leapt & (values > 0) & (level > 0) & (count >= FEWEST_VALUES)


def _is_far_above(values: Any, windows: Any, sigmas: float) -> Any:
    mean, spread = _mean_and_spread(windows)
    return values > mean + sigmas * windows.__array_namespace__().maximum(spread, _LEAST_RELATIVE_SPREAD * abs(mean))


def _mean_and_spread(windows: Any) -> tuple[Any, Any]:
    xp = windows.__array_namespace__()
    is_known = ~xp.isnan(windows)
    count = xp.maximum(is_known.sum(-1), 1)
    mean = xp.where(is_known, windows, 0).sum(-1) / count
    variance = (xp.where(is_known, windows - mean[..., None], 0) ** 2).sum(-1) / count
    return mean, xp.sqrt(variance)


def _count(windows: Any) -> Any:
    return (windows == windows).sum(-1)


def _log(array: Any) -> Any:
    xp = array.__array_namespace__()
    return xp.log(xp.where(array <= 0, 1, array))
