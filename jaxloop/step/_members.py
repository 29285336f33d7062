"""The outputs of a `VmapStep`: metrics whose totals have an axis of members."""

import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import metrics
from jaxloop.outputs import PARTS, Skipped, skips_covering
from jaxloop.types import MetricWithMetadata, Output

_ELEMENTWISE = (metrics.Mean, metrics.Sum, metrics.Min, metrics.Max)


class PerMember(metrics.Metric):
    """Any other metric, merged and computed for one member after the other."""

    def __init__(self, stacked: Any) -> None:
        self.stacked = stacked

    def merge(self, other: Self) -> Self:
        merged = [mine.merge(theirs) for mine, theirs in zip(self._members(), other._members(), strict=True)]
        return self.from_fields(stacked=_stack(merged))

    def compute(self) -> Any:
        return _stack([member.compute() for member in self._members()])

    def _members(self) -> list[Any]:
        size = len(jax.tree.leaves(self.stacked)[0])
        return [jax.tree.map(operator.itemgetter(index), self.stacked) for index in range(size)]


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def is_skipped(outputs: Output, name: str) -> jax.Array:
    """Whether the update was skipped to which the output of this name belongs."""
    found = jnp.array(False)
    for source in sorted(skips_covering(name)):
        skipped = outputs.get(source)
        if isinstance(skipped, Skipped):
            found |= skipped.total != 0
    return found


def as_metrics(outputs: Output, rows: int, has_diverged: jax.Array) -> Output:
    """Converts one member's outputs. Its means leave out a step that it skipped, and are NaN once it has diverged."""

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, Skipped):
            return metrics.Sum(value.total)
        if not (metrics.is_metric(value) or isinstance(value, MetricWithMetadata)):
            value = metrics.Mean(value) if jnp.ndim(value) else metrics.Mean(value, rows)
        if not isinstance(value, metrics.Mean):
            return value
        skipped = is_skipped(outputs, name)
        total = jnp.where(has_diverged, jnp.nan, jnp.where(skipped, 0, value.total))
        return metrics.Mean.from_fields(total=total, weight=jnp.where(skipped, 0, value.weight))

    return {name: convert(name, value) for name, value in outputs.items() if name != PARTS}


def for_host(outputs: Output) -> Output:
    """Converts the outputs of all members. Collected values get their rows first, and media are the first member's."""

    def convert(value: Any) -> Any:
        if isinstance(value, MetricWithMetadata):
            return jax.tree.map(operator.itemgetter(0), value)
        if isinstance(value, metrics.Collect):
            return metrics.Collect(jnp.swapaxes(value.values, 0, 1) if value.values.ndim > 1 else value.values[None])
        return value if type(value) in _ELEMENTWISE else PerMember(value)

    return {name: convert(value) for name, value in outputs.items()}
