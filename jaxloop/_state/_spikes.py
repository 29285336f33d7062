"""The one rule by which a value counts as a spike. It works on NumPy and on traced arrays."""

from typing import Any

# Without a floor, any change in a value that has been constant would count.
_LEAST_RELATIVE_SPREAD = 1e-3


def is_spike(values: Any, windows: Any, sigmas: float) -> Any:
    """Whether each value lies `sigmas` standard deviations above the mean of its window, once that is half full.

    The rule must hold for the logarithms too, if all are positive: a loss near zero has a long tail of harmless values.

    Args:
        values: Of any shape.
        windows: With a further last axis of the values before. NaN marks a place that is still empty.
    """
    xp = windows.__array_namespace__()

    def log(array: Any) -> Any:
        return xp.log(xp.where(array <= 0, 1, array))

    has_no_logarithm = (windows <= 0).any(-1)
    is_above_in_logs = has_no_logarithm | is_far_above(log(values), log(windows), sigmas)
    is_half_full = 2 * (~xp.isnan(windows)).sum(-1) >= windows.shape[-1]
    return is_far_above(values, windows, sigmas) & is_above_in_logs & is_half_full


def is_far_above(values: Any, windows: Any, sigmas: float) -> Any:
    """The part of the rule that rules out nearly all values."""
    xp = windows.__array_namespace__()
    is_known = ~xp.isnan(windows)
    count = xp.maximum(is_known.sum(-1), 1)
    mean = xp.where(is_known, windows, 0).sum(-1) / count
    variance = (xp.where(is_known, windows - mean[..., None], 0) ** 2).sum(-1) / count
    return values > mean + sigmas * xp.maximum(xp.sqrt(variance), _LEAST_RELATIVE_SPREAD * abs(mean))
