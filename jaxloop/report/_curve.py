"""Draws one metric's curve."""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxloop.report._metrics import Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MAX_POINTS = 4000
_MAX_POINTS_WITH_MARKERS = 29
_MAX_CROSSES = 200
_MAX_MAGNITUDE = 1e300  # Beyond that, an axis overflows.


class LineStyle(NamedTuple):
    color: str
    linestyle: str = "-"


def draw_curve(axes: "Axes", series: Series, smooth: float, style: LineStyle) -> "Line2D":
    """Draws a series, and returns its main line. A cross at the top marks where it is not finite."""
    is_drawable = np.abs(series.values) < _MAX_MAGNITUDE
    if not is_drawable.all():
        _draw_crosses(axes, series.steps[~is_drawable], style.color)
    series = Series(series.steps[is_drawable], series.values[is_drawable])
    if smooth:
        axes.plot(*_points_to_draw(series), alpha=0.25, linewidth=1, **style._asdict())
        series = Series(series.steps, _moving_average(series.values, smooth))
    marker = "." if len(series.steps) <= _MAX_POINTS_WITH_MARKERS else None
    (line,) = axes.plot(*_points_to_draw(series), linewidth=1.4, marker=marker, **style._asdict())
    return line


def draw_spread(axes: "Axes", members: list[Series], color: str) -> None:
    """Shades the range of a population's members, and their middle half. Values that are not finite are left out."""
    steps = functools.reduce(np.intersect1d, [member.steps for member in members])
    steps = steps[:: math.ceil(len(steps) / _MAX_POINTS) or 1]
    values = np.stack([each.values[np.intersect1d(each.steps, steps, return_indices=True)[1]] for each in members])
    values[~(np.abs(values) < _MAX_MAGNITUDE)] = np.nan
    has_value = ~np.isnan(values).all(0)
    if has_value.any():
        for bounds in ((0, 100), (25, 75)):
            lower, upper = np.nanpercentile(values[:, has_value], bounds, axis=0)
            axes.fill_between(steps[has_value], lower, upper, color=color, alpha=0.15, linewidth=0)


def _draw_crosses(axes: "Axes", steps: np.ndarray, color: str) -> None:
    stride = max(1, len(steps) // _MAX_CROSSES)
    steps = steps[::stride]
    top = np.ones(len(steps))
    axes.plot(steps, top, "x", color=color, transform=axes.get_xaxis_transform(), clip_on=False)


def _moving_average(values: np.ndarray, decay: float) -> np.ndarray:
    """Returns the exponential moving average, corrected for its start at zero."""
    averages = []
    average = 0.0
    for value in values.tolist():
        average = decay * average + (1 - decay) * value
        averages.append(average)
    counts = np.arange(1, len(values) + 1)
    return np.array(averages) / (1 - decay**counts)


def _points_to_draw(series: Series) -> Series:
    if len(series.steps) > _MAX_POINTS:
        series = _downsample(series)
    # Where the steps start over, a NaN breaks the line.
    restarts = np.flatnonzero(np.diff(series.steps) < 0) + 1
    steps = np.insert(series.steps, restarts, series.steps[restarts])
    values = np.insert(series.values, restarts, np.nan)
    return Series(steps, values)


def _downsample(series: Series) -> Series:
    """Keeps both ends, and the lowest and highest point of each block, so that spikes stay visible."""
    length = len(series.steps)
    block_size = math.ceil(2 * length / _MAX_POINTS)
    blocks = np.pad(series.values, (0, -length % block_size), "edge").reshape(-1, block_size)
    block_starts = np.arange(len(blocks)) * block_size
    lowest = block_starts + blocks.argmin(axis=1)
    highest = block_starts + blocks.argmax(axis=1)
    kept = np.unique([0, *lowest, *highest, length - 1])
    return Series(series.steps[kept], series.values[kept])
