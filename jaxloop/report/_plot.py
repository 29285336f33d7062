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
from jaxloop.report._metrics import Metrics, median_of, read_metrics
from jaxloop.report._runs import Runs, label_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MAX_PANELS = 24
_LINESTYLES = ("-", "--", ":", "-.")


def plot(runs: Runs, metrics: str | Sequence[str] | None = None, *, smooth: float = 0, log: bool = False) -> "Figure":
    """Plots the metrics of one or more runs. It needs the extra `plot`.

    Long curves are thinned in a way that keeps their spikes. A cross at the top marks a value that is not finite.

    Args:
        runs: A run's directory or log, a list of them, or a dict from labels to them.
        metrics: Names such as `"loss"`, for all loops, or `"eval/loss"`, for one. By default, all metrics.
        smooth: The decay of an exponential moving average, at least 0 and below 1. The raw curve stays, faintly.
        log: Whether to use a logarithmic scale.

    Returns:
        A matplotlib figure with a panel for each metric, which holds the curves of all loops and runs.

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
    drawn_names = itertools.chain.from_iterable(panels.values())
    loops = list(dict.fromkeys(_loop_of(name) for name in drawn_names))
    for position, (title, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        legend = _draw_panel(axes, logs, names, loops, smooth)
        _decorate(axes, title, legend, log)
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


def _draw_panel(
    axes: "Axes", logs: dict[str, Metrics], names: list[str], loops: list[str], smooth: float
) -> dict["Line2D", str]:
    """Draws the curves of `names`, and returns their labels. Each run has a colour; with one run, each loop does."""
    legend = {}
    for run_index, (run, metrics) in enumerate(logs.items()):
        for name_index, name in enumerate(names):
            if name not in metrics:
                continue
            loop = _loop_of(name)
            if len(logs) > 1:
                style = LineStyle(f"C{run_index}", _LINESTYLES[name_index % len(_LINESTYLES)])
                label = f"{run}  {loop}".strip()
            else:
                style = LineStyle(f"C{loops.index(loop)}")
                label = loop or name
            line = draw_curve(axes, metrics[name], smooth, style)
            members = [series for other, series in metrics.items() if median_of(other, metrics) == name]
            if members:
                draw_spread(axes, members, style.color)
                label += f", median of {len(members)}"
            legend[line] = _wrap(label)
    return legend


def _decorate(axes: "Axes", title: str, legend: dict["Line2D", str], log: bool) -> None:
    # With `parse_math`, a name with dollar signs would be read as a formula.
    axes.set_title(_wrap(title), parse_math=False, loc="left", fontweight="bold", fontsize=11)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if log and any(_has_positive_value(line) for line in legend):
        axes.set_yscale("log")
    box = axes.legend(list(legend), list(legend.values()), frameon=False, fontsize=9)
    for text in box.get_texts():
        text.set_parse_math(False)


def _has_positive_value(line: "Line2D") -> bool:
    return bool((np.asarray(line.get_ydata()) > 0).any())


def _wrap(text: str) -> str:
    return textwrap.fill(_text.printable(text), width=42, max_lines=3, placeholder="...")
