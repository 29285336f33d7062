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
    is_known = ~xp.isnan(windows)
    count = is_known.sum(-1)

    def is_far_above(values: Any, windows: Any) -> Any:
        mean = xp.where(is_known, windows, 0).sum(-1) / xp.maximum(count, 1)
        variance = (xp.where(is_known, windows - mean[..., None], 0) ** 2).sum(-1) / xp.maximum(count, 1)
        return values > mean + sigmas * xp.maximum(xp.sqrt(variance), _LEAST_RELATIVE_SPREAD * abs(mean))

    def log(array: Any) -> Any:
        return xp.log(xp.where(array > 0, array, 1))

    has_no_logarithm = (windows <= 0).any(-1)
    is_above = is_far_above(values, windows) & (has_no_logarithm | is_far_above(log(values), log(windows)))
    return is_above & (2 * count >= windows.shape[-1])
