"""Lays out the curves of runs in a matplotlib figure."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from absl import logging

from jaxloop._util import _extras, _text, _tree
from jaxloop.report import _figures
from jaxloop.report._curve import LineStyle, draw_curve, draw_spread
from jaxloop.report._legend import Labels, add_legend, add_legend_below
from jaxloop.report._metrics import Metrics, Series, median_of, read_metrics
from jaxloop.report._runs import Runs, label_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MAX_PANELS = 24
_LINESTYLES = ("-", "--", ":", "-.")
_DISTINCT_COLORS = 10  # In matplotlib's default cycle.


def plot(runs: Runs, metrics: str | Sequence[str] | None = None, *, smooth: float = 0, log: bool = False) -> "Figure":
    """Plots the metrics of one or more runs. It needs the extra `plot`.

    Long curves are thinned in a way that keeps their spikes. A cross at the top marks a value that is not finite.

    Args:
        runs: A run's directory or log, a list of them, or a dict from labels to them.
        metrics: Names such as `"loss"`, for all loops, or `"eval/loss"`, for one. By default, all metrics.
        smooth: The decay of an exponential moving average, at least 0 and below 1. The raw curve stays, faintly.
        log: Whether to use a logarithmic scale.

    Returns:
        A matplotlib figure with a panel for each metric, which holds the curves of all loops and runs. With
        several runs, each has a colour and each loop a line style, and one legend stands below the panels.

    Example:
        >>> from jaxloop import report, writers
        >>> writers.JsonlWriter("runs/plot").write_scalars(10, {"train/loss": 0.5, "eval/loss": 0.6})
        >>> figure = report.plot("runs/plot", "loss")
        >>> len(figure.axes), len(figure.axes[0].lines)
        (1, 2)
    """
    _extras.require("matplotlib", "plot", "Plotting")
    logs = {label: read_metrics(path) for label, path in label_runs(runs).items()}
    if isinstance(metrics, str):
        metrics = [metrics]
    return draw(logs, metrics or (), smooth, log)


def draw(logs: dict[str, Metrics], requested: Sequence[str] = (), smooth: float = 0, log: bool = False) -> "Figure":
    """Does the work of `plot`, for logs that have been read, by the label of their run."""
    if not 0 <= smooth < 1:
        raise ValueError(f"`smooth` must be at least 0 and less than 1, such as 0.9; got {smooth}.")
    panels = _choose_panels(logs, requested)
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = _new_figure(rows, columns)
    drawn_names = list(itertools.chain.from_iterable(panels.values()))
    loops = list(dict.fromkeys(_loop_of(name) for name in drawn_names))
    colors = dict(zip(logs, _colors(len(logs)), strict=True))
    for position, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        if len(logs) == 1:
            (metrics,) = logs.values()
            lines = _draw_one_run(axes, metrics, names, loops, smooth)
        else:
            lines = _draw_runs(axes, logs, names, loops, colors, smooth)
        _decorate(axes, title, lines, log)
    if len(logs) > 1:
        add_legend_below(figure, _shared_labels(logs, drawn_names, loops, colors))
    return figure


def _loop_of(name: str) -> str:
    """Returns "eval" for "eval/loss", and "" for "loss"."""
    loop, _, metric = name.partition("/")
    return loop if metric else ""


def _metric_of(name: str) -> str:
    """Returns "loss" for both "eval/loss" and "loss"."""
    _, _, metric = name.partition("/")
    return metric or name


def _choose_panels(logs: dict[str, Metrics], requested: Sequence[str]) -> dict[str, list[str]]:
    """Returns the names to draw in each panel, by its title."""
    names = list(dict.fromkeys(name for metrics in logs.values() for name in metrics))
    if not names:
        raise ValueError(f"There are no numbers yet in the log of {', '.join(logs)}.")
    if requested:
        return _group_by_metric(_select(names, requested))
    members = {name for metrics in logs.values() for name in metrics if median_of(name, metrics)}
    system_last = sorted((name for name in names if name not in members), key=lambda name: name.startswith("system/"))
    panels = _group_by_metric(system_last)
    if len(panels) > _MAX_PANELS:
        logging.warning("Only the first %d of %d metrics are drawn. Ask for others by name.", _MAX_PANELS, len(panels))
    return dict(itertools.islice(panels.items(), _MAX_PANELS))


def _select(names: list[str], requested: Sequence[str]) -> list[str]:
    selected = []
    for request in requested:
        matches = [name for name in names if request in (name, _metric_of(name))]
        if not matches:
            raise ValueError(f"There is no metric {request!r}. There are: {_tree.some(names, 60, ', ')}.")
        selected += matches
    return list(dict.fromkeys(selected))


def _group_by_metric(names: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_metric_of(name), []).append(name)
    return groups


def _new_figure(rows: int, columns: int) -> "Figure":
    # pyplot is avoided, since it keeps global state and may open a window.
    module = _extras.require("matplotlib.figure", "plot", "Plotting")
    figure = module.Figure(figsize=(4.8 * columns, 3.3 * rows), layout="constrained")
    figure._repr_png_ = lambda: _figures.render(figure)  # Without pyplot, a notebook would not show it.
    return figure


def _colors(count: int) -> list[str]:
    """More runs than there are distinct colours get a gradient, in their order."""
    if count <= _DISTINCT_COLORS:
        return [f"C{index}" for index in range(count)]
    matplotlib = _extras.require("matplotlib", "plot", "Plotting")
    gradient = matplotlib.colormaps["turbo"](np.linspace(0.02, 0.98, count))
    return [matplotlib.colors.to_hex(color) for color in gradient]


def _linestyle(loop: str, loops: list[str]) -> str:
    return _LINESTYLES[loops.index(loop) % len(_LINESTYLES)]


def _draw_one_run(axes: "Axes", metrics: Metrics, names: list[str], loops: list[str], smooth: float) -> list["Line2D"]:
    """Each loop has a colour, and the panel has a legend of its own."""
    labels = {}
    for name in names:
        loop = _loop_of(name)
        line = _draw_metric(axes, metrics, name, smooth, LineStyle(f"C{loops.index(loop)}"))
        labels[line] = _label(loop or name, len(_members_of(name, metrics)))
    add_legend(axes, labels)
    return list(labels)


def _draw_runs(
    axes: "Axes", logs: dict[str, Metrics], names: list[str], loops: list[str], colors: dict[str, str], smooth: float
) -> list["Line2D"]:
    lines = []
    for (run, metrics), name in itertools.product(logs.items(), names):
        if name in metrics:
            style = LineStyle(colors[run], _linestyle(_loop_of(name), loops))
            lines.append(_draw_metric(axes, metrics, name, smooth, style))
    return lines


def _shared_labels(logs: dict[str, Metrics], names: list[str], loops: list[str], colors: dict[str, str]) -> Labels:
    """Names each run's colour, and each loop's line style."""
    line = _extras.require("matplotlib.lines", "plot", "Plotting").Line2D
    labels = {}
    for run, metrics in logs.items():
        num_members = max(len(_members_of(name, metrics)) for name in names)
        labels[line([], [], color=colors[run], linewidth=3)] = _label(run, num_members)
    for loop in filter(None, loops):
        labels[line([], [], color="0.3", linestyle=_linestyle(loop, loops))] = _wrap(loop)
    return labels


def _draw_metric(axes: "Axes", metrics: Metrics, name: str, smooth: float, style: LineStyle) -> "Line2D":
    line = draw_curve(axes, metrics[name], smooth, style)
    if members := _members_of(name, metrics):
        draw_spread(axes, members, style.color)
    return line


def _members_of(name: str, metrics: Metrics) -> list[Series]:
    """Returns the curves of a population's members, if `name` is their median."""
    return [series for other, series in metrics.items() if median_of(other, metrics) == name]


def _label(text: str, num_members: int) -> str:
    if num_members:
        text += f", median of {num_members}"
    return _wrap(text)


def _decorate(axes: "Axes", title: str, lines: list["Line2D"], log: bool) -> None:
    # With `parse_math`, a name with dollar signs would be read as a formula.
    axes.set_title(_wrap(title), parse_math=False, loc="left", fontweight="bold", fontsize=11)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if log and any(_has_positive_value(line) for line in lines):
        axes.set_yscale("log")


def _has_positive_value(line: "Line2D") -> bool:
    return bool((np.asarray(line.get_ydata()) > 0).any())


def _wrap(text: str) -> str:
    return textwrap.fill(_text.printable(text), width=42, max_lines=3, placeholder="...")
