"""Turns the stacks of one output into series, merging metrics on the way."""

import dataclasses
import sys

import jax
import numpy as np

from jaxloop import metrics
from jaxloop._util import _arrays
from jaxloop.outputs._series import Reduction, Series, some_or_all, weighted_mean
from jaxloop.outputs._values import Averaged, Skipped, Stack, Value, flatten_outputs
from jaxloop.types import Output

_REDUCTIONS: dict[type, Reduction] = {metrics.Mean: "mean", metrics.Sum: "sum", metrics.Min: "min", metrics.Max: "max"}


def names_of(name: str, stack: Stack) -> list[str]:
    """Returns the names of the values that a metric computes in the last step of its stack."""
    (metric,) = stack.between(stack.stop - 1, stack.stop).unstacked()
    return list(values_of(name, metric))


def values_of(name: str, metric: Value) -> Output:
    """Returns a merged metric's values by their full names."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return _computed_if_defined(name, metric)


def merge(name: str, stacks: list[Stack], counts: np.ndarray, included: np.ndarray) -> tuple[dict[str, Series], Value]:
    """Returns an output's series by name, and its merged metric or None. A metric may give several series.

    For each step of the loop, `counts` has its examples, and `included` says whether it counts in summaries.
    """
    stacks = _of_one_kind(name, stacks)
    steps = np.arange(stacks[0].start, stacks[-1].stop)
    if len(steps) != sum([len(stack.counts) for stack in stacks]):  # Some steps in between lack this output.
        steps = np.concatenate([np.arange(stack.start, stack.stop) for stack in stacks])
    empty = Series([], steps, counts[steps], some_or_all(included[steps]))
    first = stacks[0].value
    if isinstance(first, metrics.Collect):
        entries = [entry for stack in stacks for entry in _entries(stack.value.values)]
        return {name: dataclasses.replace(empty, entries=entries)}, None
    if not metrics.is_metric(first):
        return {name: _plain_series(stacks, empty)}, None
    if type(first) in (Averaged, metrics.Mean) and first.total.ndim == 1:
        return _merge_means(name, stacks, empty)
    if isinstance(first, metrics.Metric) and first.vectorized:
        return _merge_at_once(name, stacks, empty)
    return _merge_one_by_one(name, stacks, empty)


def _of_one_kind(name: str, stacks: list[Stack]) -> list[Stack]:
    kinds = {type(stack.value) for stack in stacks}
    if len(kinds) == 1 or not any(issubclass(kind, metrics.Metric) for kind in kinds):
        return stacks
    if kinds in ({Averaged, np.ndarray}, {Skipped, np.ndarray}):
        # User code saw these as plain scalars, and was free to replace some of them.
        return [stack._replace(value=_computed_if_metric(stack.value)) for stack in stacks]
    names = sorted(kind.__name__ for kind in kinds)
    if len(set(names)) > 1:
        raise TypeError(f"The output {name!r} is not the same kind of metric in every step: {names}.")
    return stacks


def _computed_if_metric(value: Value) -> Value:
    return value.compute() if metrics.is_metric(value) else value


def _entries(array: np.ndarray) -> list[Value]:
    if array.ndim > 1:
        return list(array)
    if array.dtype.kind == "V":  # Such as bfloat16.
        array = array.astype(np.float32)
    return array.tolist()


def _plain_series(stacks: list[Stack], empty: Series) -> Series:
    values = [stack.value for stack in stacks]
    if all(isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biufcV" for value in values):
        scalars = np.concatenate(values)
        mean = weighted_mean(scalars[empty.included], empty.weights[empty.included])
        return dataclasses.replace(empty, entries=_entries(scalars), exact=mean)
    return dataclasses.replace(empty, entries=[entry for stack in stacks for entry in stack.unstacked()])


def _merge_means(name: str, stacks: list[Stack], empty: Series) -> tuple[dict[str, Series], Value]:
    """`_merge_at_once` for the commonest metric, without the cost of pytrees."""
    totals = _arrays.widen(np.concatenate([stack.value.total for stack in stacks]))
    weights = _arrays.widen(np.concatenate([stack.value.weight for stack in stacks]))
    with np.errstate(invalid="ignore", divide="ignore"):
        total = totals[empty.included].sum()
        weight = weights[empty.included].sum()
        means = np.where(weights != 0, totals / weights, np.nan)
        mean = (total / weight).item() if weight else np.nan
    series = Series(means.tolist(), empty.steps, weights, empty.included, "mean", mean)
    return {name: series}, stacks[0].value.from_fields(total=total, weight=weight)


def _merge_at_once(name: str, stacks: list[Stack], empty: Series) -> tuple[dict[str, Series], Value]:
    stacked = jax.tree.map(lambda *leaves: _arrays.widen(np.concatenate(leaves)), *(stack.value for stack in stacks))
    with np.errstate(invalid="ignore"):
        merged = jax.tree.map(lambda leaf: leaf[empty.included], stacked).reduce()
        by_step = flatten_outputs({name: stacked.compute()})
        summaries = _computed(name, merged)
    reduction = _reduction_of(stacked)
    weights = _weights_of(stacked, empty.weights)
    series = {
        key: Series(_entries(np.asarray(by_step[key])), empty.steps, weights, empty.included, reduction, summary)
        for key, summary in summaries.items()
    }
    return series, merged


def _weights_of(stacked: metrics.Metric, default: np.ndarray) -> np.ndarray:
    """Returns what each step counts for. One without weight has no value."""
    if isinstance(stacked, metrics.Confusion):
        return np.asarray(stacked.matrix).sum((-2, -1))
    if isinstance(stacked, metrics.Mean | metrics.Std | metrics.Min | metrics.Max):
        return np.asarray(stacked.weight)
    return default


def _reduction_of(metric: metrics.Metric) -> Reduction:
    for kind, reduction in _REDUCTIONS.items():
        if isinstance(metric, kind):
            return reduction
    return "other"


def _merge_one_by_one(name: str, stacks: list[Stack], empty: Series) -> tuple[dict[str, Series], Value]:
    widened = [stack._replace(value=jax.tree.map(_arrays.widen, stack.value)) for stack in stacks]
    of_steps = [metric for stack in widened for metric in stack.unstacked()]
    with np.errstate(invalid="ignore", divide="ignore"):
        # Before merging, since a `merge` may work in place.
        by_step = [_computed_if_defined(name, metric) for metric in of_steps]
        included = [jax.tree.map(np.copy, of_steps[row]) for row in np.flatnonzero(empty.included)]
        merged = metrics.merge_all(included)
        summaries = _computed(name, merged)
    series = {}
    for key, summary in summaries.items():
        entries = [values.get(key, np.nan) for values in by_step]
        series[key] = dataclasses.replace(empty, entries=entries, reduction="other", exact=summary)
    return series, merged


def _computed(name: str, metric: Value) -> Output:
    """Returns a metric's values by their full names, with Python numbers for scalars."""
    clu = sys.modules.get("clu.metrics")
    if clu and type(metric).compute is clu.Std.compute:
        # clu 0.0.12 calls `jnp.clip(a_min=)`, which JAX no longer has.
        variance = metric.sum_of_squares / metric.count - (metric.total / metric.count) ** 2
        return {name: np.sqrt(np.maximum(variance, 0)).item()}
    arrays = {key: np.asarray(value) for key, value in flatten_outputs({name: metric.compute()}).items()}
    return {key: array.item() if array.ndim == 0 else array for key, array in arrays.items()}


def _computed_if_defined(name: str, metric: Value) -> Output:
    try:
        return _computed(name, metric)
    except ValueError:
        # A metric that is sound over the loop may be undefined on one batch: an AUC with one class in it.
        return {}
