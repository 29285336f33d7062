"""Reads, plots and reports the results of runs. Plots and reports need the extra `plot`."""

from jaxloop.report._diff import Difference, diff
from jaxloop.report._figures import render as render
from jaxloop.report._metrics import Series, read_metrics
from jaxloop.report._page import write_html
from jaxloop.report._plot import plot

__all__ = ["Difference", "Series", "diff", "plot", "read_metrics", "write_html"]
