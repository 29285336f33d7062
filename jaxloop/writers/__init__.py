"""Writers record metrics. They have the methods of `clu.metric_writers.MetricWriter`."""

from jaxloop.writers._base import Writer
from jaxloop.writers._console import ConsoleWriter
from jaxloop.writers._jsonl import JsonlWriter

__all__ = ["ConsoleWriter", "JsonlWriter", "Writer"]
