"""The outputs of single steps: their names, their types, and their stacked form on the host."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxloop import distributed, metrics
from jaxloop._util import _tree
from jaxloop.types import MetricType, MetricWithMetadata, Output

Value: TypeAlias = Any
"""One output: a number, an array, a metric, or whatever else a host hook returned."""

MOST_SKIPS = 100
"""A model that skips this many steps in a row has stopped training."""


class Averaged(metrics.Mean):
    """The mean of an array that a `loss_fn` returned. Only loops see it; your own code gets a plain scalar.

    Args:
        values: The array.
        weights: As for `metrics.Mean`.
    """


class Skipped(metrics.Sum):
    """The output "skipped": whether a step made no update. Your own code gets a plain scalar.

    A skipped step is left out of the other outputs' summaries, and its loss may be NaN.

    Args:
        values: True if the step was skipped.
        weights: As for `metrics.Sum`.
    """


def skips_covering(name: str) -> set[str]:
    """Returns the names under which a `Skipped` applies to an output: "critic/skipped" covers "critic/loss"."""
    return {"skipped", f"{name.partition('/')[0]}/skipped"} - {name}


class Stack(NamedTuple):
    """One output of consecutive steps.

    Attributes:
        value: A pytree whose leaves have a first axis with a row for each step.
        counts: The examples in each step.
        start: The place of the first of these steps in the loop, from 0.
    """

    value: Value
    counts: Sequence[int] | np.ndarray
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.counts)

    def unstacked(self) -> list[Value]:
        """Returns the output of each step."""
        leaves, structure = jax.tree.flatten(self.value)
        return [jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]) for row in range(len(self.counts))]

    def between(self, start: int, stop: int) -> "Stack":
        """Returns the part that lies from step `start` up to step `stop` of the loop. They must overlap."""
        if start <= self.start and self.stop <= stop:
            return self
        start = max(start, self.start)
        rows = slice(start - self.start, stop - self.start)
        return Stack(jax.tree.map(lambda leaf: leaf[rows], self.value), self.counts[rows], start)


def has_names(outputs: object) -> bool:
    """Whether this is a group of named outputs: a mapping, a named tuple, or a collection of clu's metrics.

    Args:
        outputs: What a step returned, or a part of that.
    """
    return _members(outputs) is not None


def flatten_outputs(outputs: object) -> Output:
    """Flattens what a step returned into a dict, joining nested names with slashes.

    Args:
        outputs: A group of named outputs, or None. Entries that are None are left out.

    Example:
        >>> from jaxloop.outputs import flatten_outputs
        >>> flatten_outputs({"loss": 1.0, "accuracy": {"top1": 0.5, "top5": None}})
        {'loss': 1.0, 'accuracy/top1': 0.5}
    """
    if outputs is None:
        return {}
    if not has_names(outputs):
        raise TypeError(
            f"A step's outputs must be a dict from names to values, or None; got {_tree.describe(outputs)}. "
            'Return, say, `{"loss": loss}`.'
        )
    flat: Output = {}
    for name, value in _named_values("", outputs):
        if name in flat:
            raise ValueError(f"Two outputs are named {name!r}. Rename one of them.")
        flat[name] = value
    return flat


def stack_outputs(outputs: Mapping[str, Value]) -> Output:
    """Copies one step's outputs to the host, in the form that `Accumulator.add` takes.

    Args:
        outputs: The outputs by name, as `flatten_outputs` returns them.

    Returns:
        The same outputs, in which each leaf is a NumPy array with a new first axis of length one.
    """
    return {name: jax.tree.map(_as_row, value) for name, value in outputs.items()}


def _as_row(leaf: object) -> np.ndarray:
    if _tree.is_array(leaf) or isinstance(leaf, numbers.Number):
        return np.array(distributed.to_host(leaf))[None]
    row = np.empty(1, object)
    row[0] = leaf
    return row


def _members(value: object) -> Mapping[object, Value] | None:
    clu = sys.modules.get("clu.metrics")
    if clu and isinstance(value, clu.Collection):
        return {name: member for name, member in vars(value).items() if name != "_reduction_counter"}
    if isinstance(value, tuple) and hasattr(value, "_asdict") and not metrics.is_metric(value):
        return value._asdict()
    return value if isinstance(value, Mapping) else None


def _named_values(name: str, value: Value) -> Iterator[tuple[str, Value]]:
    members = _members(value)
    if members is not None:
        for key, member in members.items():
            yield from _named_values(f"{name}/{key}" if name else str(key), member)
    elif isinstance(value, MetricWithMetadata) and value.type is MetricType.SCALAR:
        yield name, value.value
    elif value is not None:
        yield name, value
