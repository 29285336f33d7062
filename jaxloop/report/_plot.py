"""Curves, with matplotlib."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import logging

from jaxloop._util import _extras, _text, _tree
from jaxloop.report._metrics import Runs, Series, labelled, read_metrics

_MOST_PANELS, _MOST_POINTS = 24, 4000
_DASHES = ("-", "--", ":", "-.")
Logs = dict[str, dict[str, Series]]


def plot(runs: Runs, metrics: str | Sequence[str] | None = None, *, smooth: float = 0, log: bool = False) -> Any:
    """Returns a matplotlib figure with a panel for each metric, in which all loops and runs lie together.

    Args:
        runs: A run's directory or log, a list of them, or a dict from labels to them.
        metrics: Names such as `"loss"` or `"eval/loss"`; by default, all.
        smooth: The weight of the past in a moving average, from 0 to below 1. The raw curve stays, faintly.
        log: Use a logarithmic scale.
    """
    _extras.require("matplotlib", "plot", "Plotting")
    return draw({label: read_metrics(path) for label, path in labelled(runs).items()}, metrics, smooth, log)


def draw(logs: Logs, metrics: str | Sequence[str] | None = None, smooth: float = 0, log: bool = False) -> Any:
    if not 0 <= smooth < 1:
        raise ValueError(f"`smooth` must be at least 0 and less than 1, such as 0.9; got {smooth}.")
    panels = _panels(logs, [metrics] if isinstance(metrics, str) else metrics)
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = _extras.require("matplotlib.figure", "plot", "Plotting").Figure(
        (4.8 * columns, 3.3 * rows), layout="constrained"
    )
    figure._repr_png_ = lambda: rendered(figure)  # Without pyplot, a notebook would not show it.
    loops = list(dict.fromkeys(_split(name)[0] for names in panels.values() for name in names))
    for index, (title, names) in enumerate(panels.items(), 1):
        axes, legend = figure.add_subplot(rows, columns, index), []
        for (i, (run, found)), (j, name) in itertools.product(enumerate(logs.items()), enumerate(names)):
            if name in found:
                loop = _split(name)[0]
                style = (
                    {"color": f"C{i}", "ls": _DASHES[j % 4]} if len(logs) > 1 else {"color": f"C{loops.index(loop)}"}
                )
                label = f"{run}  {loop}".strip() if len(logs) > 1 else loop or name
                legend.append((_curve(axes, found[name], smooth, style), _label(label)))
        _dress(axes, title, legend, log)
    return figure


def rendered(figure: Any, kind: str = "png") -> bytes:
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Its box in the picture says as much.
        figure.savefig(file, format=kind, dpi=130)
        return file.getvalue()


def _split(name: str) -> tuple[str, str]:
    loop, _, metric = name.partition("/")
    return (loop, metric) if metric else ("", name)


def _panels(logs: Logs, wanted: Sequence[str] | None) -> dict[str, list[str]]:
    names = list(dict.fromkeys(name for found in logs.values() for name in found))
    if not names:
        raise ValueError(f"There are no numbers yet in the log of {', '.join(logs)}.")
    chosen = [] if wanted else sorted(names, key=lambda name: name.startswith("system/"))
    for one in wanted or ():
        if not (matches := [name for name in names if one in (name, _split(name)[1])]):
            raise ValueError(f"There is no metric {one!r}. There are: {_tree.some(names, 60, ', ')}.")
        chosen += matches
    panels: dict[str, list[str]] = {}
    for name in dict.fromkeys(chosen):
        panels.setdefault(_split(name)[1], []).append(name)
    if not wanted and len(panels) > _MOST_PANELS:
        logging.warning("Only the first %d of %d metrics are drawn. Ask for others by name.", _MOST_PANELS, len(panels))
        return dict(itertools.islice(panels.items(), _MOST_PANELS))
    return panels


def _curve(axes: Any, series: Series, smooth: float, style: dict[str, str]) -> Any:
    """Draws a series. A cross at the top marks where it is not finite."""
    good = np.abs(series.values) < 1e300  # Beyond that, an axis overflows.
    if not good.all():
        bad = series.steps[~good][:: max(1, (~good).sum() // 200)]
        axes.plot(
            bad, np.ones(len(bad)), "x", color=style["color"], transform=axes.get_xaxis_transform(), clip_on=False
        )
    steps, values = series.steps[good], series.values[good]
    if smooth:
        axes.plot(*_thinned(steps, values), alpha=0.25, lw=1, **style)
        sums = itertools.accumulate(values.tolist(), lambda mean, x: smooth * mean + (1 - smooth) * x, initial=0.0)
        values = np.fromiter(sums, float)[1:] / (1 - smooth ** np.arange(1, len(values) + 1))
    return axes.plot(*_thinned(steps, values), lw=1.4, marker="." if len(steps) < 30 else None, **style)[0]


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keeps the extremes of each stretch, so that spikes show, and breaks the line where the steps start over."""
    if len(steps) > _MOST_POINTS:
        size = math.ceil(2 * len(steps) / _MOST_POINTS)
        blocks = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
        starts = np.arange(len(blocks)) * size
        kept = np.unique([0, *starts + blocks.argmin(1), *starts + blocks.argmax(1), len(steps) - 1])
        steps, values = steps[kept], values[kept]
    breaks = np.flatnonzero(np.diff(steps) < 0) + 1
    return np.insert(steps, breaks, steps[breaks]), np.insert(values, breaks, np.nan)


def _dress(axes: Any, title: str, legend: list[tuple[Any, str]], log: bool) -> None:
    axes.set_title(_label(title), parse_math=False, loc="left", fontweight="bold", fontsize=11)
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if log and any((np.asarray(line.get_ydata()) > 0).any() for line, _ in legend):
        axes.set_yscale("log")
    for text in axes.legend(*zip(*legend, strict=True), frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)


def _label(text: str) -> str:
    return textwrap.fill(_text.printable(text), 42, max_lines=3, placeholder="...")
