"""The outputs of a `VmapStep`: metrics whose totals have an axis of members."""

import copy
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop import metrics
from jaxloop.outputs import PARTS, Averaged, Skipped, skips_covering
from jaxloop.types import MetricWithMetadata, Output

# Their totals may have any leading axes, and zero in all of them is the metric of nothing.
_ELEMENTWISE = (metrics.Mean, metrics.Sum, metrics.Min, metrics.Max, metrics.Std, metrics.Confusion)


class PerMember(metrics.Metric):
    """Any other metric, merged and computed for one member after the other.

    Attributes:
        stacked: The members' metrics.
        counts: For each member, whether its metric counts. If not, its value is NaN.
    """

    def __init__(self, stacked: Any, counts: Any) -> None:
        self.stacked = stacked
        self.counts = counts

    def merge(self, other: Self) -> Self:
        merged = []
        for index, (mine, theirs) in enumerate(zip(self._members(), other._members(), strict=True)):
            if self.counts[index] and other.counts[index]:
                merged.append(mine.merge(theirs))
            else:
                merged.append(mine if self.counts[index] else theirs)
        return self.from_fields(stacked=_stack(merged), counts=self.counts | other.counts)

    def compute(self) -> Any:
        members = self._members()
        values = {index: members[index].compute() for index in np.flatnonzero(self.counts).tolist() or [0]}
        nothing = jax.tree.map(lambda value: np.full(np.shape(value), np.nan), next(iter(values.values())))
        return _stack([values[index] if counts else nothing for index, counts in enumerate(self.counts)])

    def _members(self) -> list[Any]:
        return [jax.tree.map(operator.itemgetter(index), self.stacked) for index in range(len(self.counts))]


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


def as_metrics(outputs: Output, rows: int, has_diverged: jax.Array, has_stopped: jax.Array) -> Output:
    """Converts one member's outputs. They leave out a step that it skipped.

    Args:
        has_diverged: Then its means are NaN.
        has_stopped: Whether it took no step for that reason. Then its other metrics count nothing.
    """

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, MetricWithMetadata | metrics.Collect):
            return value
        if isinstance(value, Skipped):
            return metrics.Sum(value.total, ~has_stopped)
        if not metrics.is_metric(value):
            value = metrics.Mean(value) if jnp.ndim(value) else metrics.Mean(value, rows)
        if type(value) is Averaged:
            value = metrics.Mean.from_fields(total=value.total, weight=value.weight)
        counts = ~is_skipped(outputs, name) & ~has_stopped
        if isinstance(value, metrics.Mean):
            counts |= has_diverged
            value = copy.copy(value)
            vars(value).update(total=jnp.where(has_diverged, jnp.nan, value.total))
        if type(value) not in _ELEMENTWISE:
            return PerMember(value, counts)
        return jax.tree.map(lambda total: jnp.where(counts, total, jnp.zeros_like(total)), value)

    return {name: convert(name, value) for name, value in outputs.items() if name != PARTS}


def for_host(outputs: Output) -> Output:
    """Converts the outputs of all members. Collected values get their rows first, and media are the first member's."""

    def convert(value: Any) -> Any:
        if isinstance(value, MetricWithMetadata):
            return jax.tree.map(operator.itemgetter(0), value)
        if isinstance(value, metrics.Collect):
            return metrics.Collect(jnp.swapaxes(value.values, 0, 1) if value.values.ndim > 1 else value.values[None])
        return value

    return {name: convert(value) for name, value in outputs.items()}
