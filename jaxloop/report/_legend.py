"""Says which curve is which."""

import math
from typing import TYPE_CHECKING, Any

from jaxloop.report import _figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D

Labels = dict["Line2D", str]


def add_legend(parent: "Axes | Figure", labels: Labels, **options: Any) -> "Legend":
    legend = parent.legend(list(labels), list(labels.values()), frameon=False, fontsize=9, **options)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A name with dollar signs is no formula.
    return legend


def add_legend_below(figure: "Figure", labels: Labels) -> None:
    """Uses as many columns as fit, and makes the figure taller, so that the panels keep their size."""
    width, height = figure.get_size_inches()
    one_column = add_legend(figure, labels)
    column_width, _ = _size_in_inches(one_column, figure)
    one_column.remove()

    columns = max(1, math.floor(width / column_width))
    legend = add_legend(figure, labels, loc="outside lower center", ncols=columns, columnspacing=0.8)
    legend_width, legend_height = _size_in_inches(legend, figure)
    figure.set_size_inches(max(width, legend_width), height + legend_height)


def _size_in_inches(legend: "Legend", figure: "Figure") -> tuple[float, float]:
    with _figures.allowing_missing_glyphs():
        box = legend.get_window_extent()
    return box.width / figure.dpi, box.height / figure.dpi
