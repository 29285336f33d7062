"""Gathers the outputs of steps, a stack of them at a time, into `Outputs`."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging

from jaxloop import distributed, metrics
from jaxloop._util import _arrays, _tree
from jaxloop.outputs._outputs import Outputs, _average, _Total, _weighted_mean
from jaxloop.types import MetricType, MetricWithMetadata

_NO_ROWS = np.zeros(0, bool)


class Averaged(metrics.Mean):
    """The mean of an array that a `loss_fn` returned. Outside the loops it shows as a plain scalar."""


class Skipped(metrics.Sum):
    """Whether a step made no update. Such a step is left out of the other outputs' summaries."""


def flatten_outputs(outputs: Any) -> dict[str, Any]:
    """Flattens what a step returned into a dict, joining nested names with slashes."""
    if outputs is None:
        return {}
    if _parts(outputs) is None:
        raise TypeError(
            f"A step's outputs must be a dict from names to values, or None; got {_tree.describe(outputs)}. "
            'Return, say, `{"loss": loss}`.'
        )
    flat: dict[str, Any] = {}
    for name, value in _flatten("", outputs):
        if name in flat:
            raise ValueError(f"Two outputs are named {name!r}. Rename one of them.")
        flat[name] = value
    return flat


def _parts(value: Any) -> Mapping[Any, Any] | None:
    clu = sys.modules.get("clu.metrics")
    if clu and isinstance(value, clu.Collection):
        return {name: part for name, part in vars(value).items() if name != "_reduction_counter"}
    if isinstance(value, tuple) and hasattr(value, "_asdict") and not metrics._is_metric(value):
        return value._asdict()
    return value if isinstance(value, Mapping) else None


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if (parts := _parts(value)) is not None:
        for key, part in parts.items():
            yield from _flatten(f"{name}/{key}" if name else str(key), part)
    elif isinstance(value, MetricWithMetadata) and value.type is MetricType.SCALAR:
        yield name, value.value
    elif value is not None:
        yield name, value


def stack_outputs(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Brings one step's named outputs to the host, in the form that `Accumulator.add` takes."""

    def lift(leaf: Any) -> np.ndarray:
        if _tree.is_array(leaf) or isinstance(leaf, numbers.Number):
            return np.array(distributed.to_host(leaf))[None]
        box = np.empty(1, object)
        box[0] = leaf
        return box

    return {name: jax.tree.map(lift, value) for name, value in outputs.items()}


def last_of(stacked: Mapping[str, Any]) -> dict[str, Any]:
    return {name: jax.tree.map(lambda leaf: leaf[-1:], value) for name, value in stacked.items()}


class Stack(NamedTuple):
    """One output of consecutive steps: every leaf of `value` has a first axis as long as `counts`."""

    value: Any
    counts: Sequence[int]

    def steps(self) -> list[Any]:
        leaves, structure = jax.tree.flatten(self.value)
        return [jax.tree.unflatten(structure, [leaf[i] for leaf in leaves]) for i in range(len(self.counts))]


class Unshaped(NamedTuple):
    """The leaves of a stack that came from a checkpoint. The next step shows what kind of metric they are."""

    leaves: list[np.ndarray]


class Accumulator:
    """The outputs of one loop so far."""

    def __init__(self) -> None:
        self.stacks: dict[str, list[Stack]] = {}
        self.counts: list[int] = []

    def add(self, stacked: Mapping[str, Any], counts: Sequence[int]) -> None:
        """Adds some steps, given their stacked outputs and their numbers of examples."""
        for name, value in stacked.items():
            stacks = self.stacks.setdefault(name, [])
            if stacks and isinstance(stacks[0].value, Unshaped):
                structure = jax.tree.structure(value)
                stacks[:] = [Stack(jax.tree.unflatten(structure, old.value.leaves), old.counts) for old in stacks]
            stacks.append(Stack(value, counts))
        self.counts.extend(counts)

    def outputs(self, name: str, step: int) -> Outputs:
        outputs = Outputs(name=name, step=step, num_steps=len(self.counts), num_examples=sum(self.counts))
        outputs._counts = np.array(self.counts)
        flags = [stack.value.total for stack in self.stacks.get("skipped", ()) if isinstance(stack.value, Skipped)]
        kept = np.concatenate(flags) == 0 if any(map(np.any, flags)) else _NO_ROWS
        for key, stacks in sorted(self.stacks.items(), key=lambda item: (item[0] != "loss", item[0])):
            first = stacks[0].value
            if isinstance(first, Unshaped):
                logging.warning("The output %r of the loop that was interrupted could not be rebuilt.", key)
                continue
            applies = key != "skipped" and kept.any() and len(kept) == sum(len(stack.counts) for stack in stacks)
            rows = kept if applies else slice(None)
            if isinstance(first, metrics.Collect):
                totals = {key: _Total([x for stack in stacks for x in _entries(stack.value.values)], None)}
            elif metrics._is_metric(first):
                merge = _merge_own if isinstance(first, metrics.Metric) else _merge_foreign
                outputs.metrics[key], totals = merge(key, stacks, rows)
            else:
                totals = {key: _plain(stacks, rows)}
            outputs._totals.update(totals)
        outputs.update({key: total.entries for key, total in outputs._totals.items()})
        return outputs


def step_outputs(outputs: Mapping[str, Any], name: str, step: int, examples: int) -> Outputs:
    """Returns the stacked outputs of one step for its actions: each entry is a value, not a list."""
    record = Accumulator()
    record.add(outputs, [examples])
    result = record.outputs(name, step)
    result._totals = {key: _Total(total.entries[0], total.value) for key, total in result._totals.items()}
    result.update({key: total.entries for key, total in result._totals.items()})
    return result


def _entries(array: np.ndarray) -> list[Any]:
    if array.ndim > 1:
        return list(array)
    return (array.astype(np.float32) if array.dtype.kind == "V" else array).tolist()


def _plain(stacks: list[Stack], rows: Any) -> _Total:
    counts = np.concatenate([stack.counts for stack in stacks])
    values = [stack.value for stack in stacks]
    if all(isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype != object for value in values):
        scalars = np.concatenate(values)
        if scalars.dtype.kind in "biufcV":
            return _Total(_entries(scalars), _weighted_mean(scalars[rows], counts[rows]))
    entries = [entry for stack in stacks for entry in stack.steps()]
    return _Total(entries, _average(entries, counts))


def _merge_own(name: str, stacks: list[Stack], rows: Any) -> tuple[Any, dict[str, _Total]]:
    kinds = {type(stack.value).__name__ for stack in stacks}
    if len(kinds) > 1:
        raise TypeError(f"The output {name!r} is not the same kind of metric in every step: {sorted(kinds)}.")
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(stack.value for stack in stacks))._wide()
    with np.errstate(invalid="ignore"):
        merged = jax.tree.map(lambda leaf: leaf[rows], joined)._reduce()
        entries, values = flatten_outputs({name: joined._value(np)}), flatten_outputs({name: merged._value(np)})
    return merged, {key: _Total(entries[key].tolist(), value.item()) for key, value in values.items()}


def _merge_foreign(name: str, stacks: list[Stack], rows: Any) -> tuple[Any, dict[str, _Total]]:
    """Merges clu's metrics, or a user's, through their own methods."""
    wide = (Stack(jax.tree.map(_arrays.widen, stack.value), stack.counts) for stack in stacks)
    steps = [step for stack in wide for step in stack.steps()]
    with np.errstate(invalid="ignore", divide="ignore"):
        merged = metrics._merge_all([steps[i] for i in np.arange(len(steps))[rows]])
        values = _computed(name, merged)
        entries = [_computed_or_nothing(name, step) for step in steps]
    return merged, {key: _Total([e.get(key, np.nan) for e in entries], value) for key, value in values.items()}


def _computed(name: str, metric: Any) -> dict[str, Any]:
    clu = sys.modules.get("clu.metrics")
    if clu and type(metric).compute is clu.Std.compute:
        # clu 0.0.12 calls `jnp.clip(a_min=)`, which JAX no longer has.
        variance = metric.sum_of_squares / metric.count - (metric.total / metric.count) ** 2
        return {name: np.sqrt(np.maximum(variance, 0)).item()}
    arrays = {key: np.asarray(value) for key, value in flatten_outputs({name: metric.compute()}).items()}
    return {key: array.item() if array.ndim == 0 else array for key, array in arrays.items()}


def _computed_or_nothing(name: str, metric: Any) -> dict[str, Any]:
    try:
        return _computed(name, metric)
    except ValueError:
        # A metric that is sound over the loop may be undefined on one batch: an AUC with one class in it.
        return {}
