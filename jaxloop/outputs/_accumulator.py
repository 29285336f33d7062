"""Gathers the outputs of steps, a stack of them at a time, into `Outputs`."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import metrics
from jaxloop.outputs import _merging, _series, _stored
from jaxloop.outputs._outputs import Outputs
from jaxloop.outputs._parts import PARTS
from jaxloop.outputs._stored import Record, Restored
from jaxloop.outputs._values import Averaged, Skipped, Stack, Value, flatten_outputs, skips_covering, stack_outputs
from jaxloop.types import Output

_ARRAY_LIKE = (jax.Array, np.ndarray, np.generic, int, float)
# A sum whose estimate is below this has not wrapped around in 32 bits.
_SMALL_SUM = 2**30


class Accumulator:
    """Gathers the outputs of one loop on the host, and can be saved and restored in mid-loop.

    Example:
        >>> from jaxloop.outputs import Accumulator, stack_outputs
        >>> accumulator = Accumulator()
        >>> accumulator.add(stack_outputs({"loss": 1.0}), counts=[3])
        >>> accumulator.add(stack_outputs({"loss": 2.5}), counts=[1])
        >>> accumulator.amend({"loss": 5.0})
        >>> outputs = accumulator.outputs("train", step=2)
        >>> outputs["loss"], outputs.summary()
        ([1.0, 5.0], {'loss': 2.0})
    """

    def __init__(self) -> None:
        self._record = Record()
        # The entries that `last_step` gave out, for `changes_in` to compare with.
        self._shown: Output = {}

    @property
    def num_steps(self) -> int:
        """How many steps have been added."""
        return len(self._record.counts)

    def add(self, stacked: Mapping[str, Value], counts: Sequence[int]) -> None:
        """Adds consecutive steps.

        Args:
            stacked: Their outputs by name. Each leaf is a NumPy array with a row for each step.
            counts: The examples in each step.
        """
        start = len(self._record.counts)
        for name, value in stacked.items():
            if name == PARTS:
                self._record.note_parts(value)
            else:
                self._append(name, Stack(value, counts, start))
        self._record.counts.extend(counts)

    def outputs(self, name: str, step: int) -> Outputs:
        """Returns the outputs of all steps so far.

        Args:
            name: The loop's name.
            step: The global step.
        """
        outputs = Outputs(name=name, step=step, num_steps=self.num_steps, counts=self._record.counts)
        outputs.num_members = self._record.num_members
        _fill(outputs, self._record)
        return outputs

    def last_step(self, name: str, step: int) -> Outputs:
        """Returns the outputs of the last step as a step's end action sees them: values in place of lists.

        Args:
            name: The loop's name.
            step: The global step.
        """
        record = self._record
        place = self._last_place()
        outputs = Outputs(name=name, step=step, num_steps=1, counts=record.counts[place:])
        outputs.num_members = record.num_members
        outputs._is_one_step = True
        numbers = _last_numbers(record)
        if numbers is None:
            self._shown = {key: series.entries[0] for key, series in _fill(outputs, record.only_step(place)).items()}
            return outputs
        self._shown, of_metrics = numbers
        outputs._put_numbers(self._shown, functools.partial(_merged_last_step, of_metrics, record.counts[place]))
        return outputs

    def changes_in(self, outputs: Mapping[str, Value]) -> tuple[Output, list[str]]:
        """Finds what actions did to the latest result of `last_step`, including edits inside its arrays.

        Args:
            outputs: That result.

        Returns:
            The arguments for `amend`: the new and the changed entries, and the names that were removed.
        """
        shown = self._shown
        changes = {}
        for name, value in outputs.items():
            if name not in shown or not _series.is_same(value, shown[name]):
                changes[name] = value
        if not changes and len(outputs) == len(shown):
            return {}, []
        return changes, [name for name in shown if name not in outputs]

    def amend(self, changes: Mapping[str, Value], removed: Iterable[str] = ()) -> None:
        """Replaces, adds or removes outputs of the last step. An output covers only the steps that have it.

        Args:
            changes: Values by name, in the form that `last_step` gives. A new value for a mean keeps its weight.
            removed: The names of outputs to take out of that step.
        """
        place = self._last_place()
        added = flatten_outputs(changes)
        for name in [*removed, *changes]:
            if name not in added:
                self._change(name, None, place)
        for name, value in added.items():
            self._change(name, value, place)

    def get_state(self, num_steps: int | None = None) -> dict[str, Any]:
        """Returns the outputs so far as data that JSON can hold. Media and large arrays are left out.

        Of a large metric, such as a `Confusion` of many classes, only the totals over all steps are kept.

        Args:
            num_steps: Keep only that many steps, from the first; by default all.
        """
        self._record.consolidate()
        if num_steps is None:
            num_steps = self.num_steps
        if not 0 <= num_steps <= self.num_steps:
            raise ValueError(f"`num_steps` must be from 0 to the {self.num_steps} steps added; got {num_steps}.")
        record = self._record.first_steps(num_steps)
        _merge_large_metrics(record)
        return _stored.encode(record)

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Replaces all that has been added.

        Args:
            saved: What `get_state` returned.
        """
        self._record = _stored.decode(saved)

    def _last_place(self) -> int:
        if not self._record.counts:
            raise ValueError("There is no last step yet. Call `add` first.")
        return len(self._record.counts) - 1

    def _append(self, name: str, stack: Stack) -> None:
        stacks = self._record.stacks.setdefault(name, [])
        if stacks and isinstance(stacks[0].value, Restored):
            leaves, structure = jax.tree.flatten(stack.value)
            fitting = [old for old in stacks if len(old.value.leaves) == len(leaves)]  # It may have changed.
            stacks[:] = [old._replace(value=jax.tree.unflatten(structure, old.value.leaves)) for old in fitting]
        stacks.append(stack)

    def _change(self, name: str, value: Value, place: int) -> None:
        """Sets an output of the last step, which is at `place`. None removes it."""
        if self._is_computed(name) and not metrics.is_metric(value):
            self._record.edits.setdefault(name, {})[place] = _as_entry(value)
            return
        stacks = self._record.stacks.get(name, [])
        if stacks and isinstance(stacks[-1].value, metrics.Collect) and isinstance(value, _ARRAY_LIKE):
            value = metrics.Collect.from_fields(values=value)
        if stacks and stacks[-1].stop > place:
            last = stacks.pop()
            if last.start < place:
                stacks.append(last.between(last.start, place))
        self._record.edits.get(name, {}).pop(place, None)
        if value is not None:
            self._append(name, Stack(stack_outputs({name: value})[name], self._record.counts[place:], place))
        elif not stacks:
            self._record.stacks.pop(name, None)

    def _is_computed(self, name: str) -> bool:
        """Whether the entries of this name are computed from a metric's totals, and so cannot be written back."""
        source = name
        while source and source not in self._record.stacks:
            source = source.rpartition("/")[0]  # A metric with several values gives "source/value".
        if source not in self._record.stacks:
            return False
        last = self._record.stacks[source][-1]
        if not metrics.is_metric(last.value) or isinstance(last.value, metrics.Collect):
            return False
        return source == name or name in _merging.names_of(source, last)


def _as_entry(value: Value) -> Value:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return value
    return value.item() if value.ndim == 0 else np.array(value)


def _not_skipped(record: Record, name: str) -> np.ndarray:
    """Returns for each step whether it counts in an output's summary."""
    included = np.ones(len(record.counts), bool)
    for source in skips_covering(name):
        for stack in record.stacks.get(source, ()):
            if isinstance(stack.value, Skipped):
                included[stack.start : stack.stop] &= stack.value.total == 0
    return included


@functools.lru_cache(64)
def _loss_first(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (name != "loss", name)))


def _last_numbers(record: Record) -> tuple[Output, dict[str, Stack]] | None:
    """The short way to the last step, since merging costs more than a small step does.

    Returns:
        The step's outputs as numbers, and the stacks of those that are metrics. None unless all are simple numbers.
    """
    num_steps = len(record.counts)
    if record.num_members:
        return None
    for edits in record.edits.values():
        if num_steps - 1 in edits:
            return None
    numbers = {}
    of_metrics = {}
    for name in _loss_first(tuple(record.stacks)):
        stack = record.stacks[name][-1]
        if stack.stop < num_steps:
            continue
        number = _last_number(stack.value)
        if number is None:
            return None
        numbers[name] = number
        if type(stack.value) is not np.ndarray:
            of_metrics[name] = stack
    return numbers, of_metrics


def _last_number(value: Value) -> float | None:
    """Returns the last step's value from a stack of scalars, of means or of sums; else None."""
    kind = type(value)
    if kind is np.ndarray:
        return value.item(-1) if value.ndim == 1 and value.dtype.kind in "biuf" else None
    if kind not in (Averaged, metrics.Mean, Skipped, metrics.Sum):
        return None
    total = _last_number(value.total)
    if total is None:
        return None
    if kind is Averaged or kind is metrics.Mean:
        weight = value.weight.item(-1)
        return total / weight if weight else math.nan
    return total if abs(value.estimate.item(-1)) < _SMALL_SUM else None


def _merged_last_step(stacks: dict[str, Stack], count: int) -> Outputs:
    """Returns the outputs of the step with which these stacks end."""
    record = Record([count])
    for name, stack in stacks.items():
        record.stacks[name] = [stack.between(stack.stop - 1, stack.stop)._replace(start=0)]
    outputs = Outputs()
    _fill(outputs, record)
    return outputs


def _merge_large_metrics(record: Record) -> None:
    """Puts the totals of each metric that is too large to save in place of its stacks, if they are of a fixed size."""
    for name, stacks in list(record.stacks.items()):
        first = stacks[0].value
        if not metrics.is_metric(first) or isinstance(first, metrics.Collect) or _stored.can_be_stored(stacks):
            continue
        _, merged = _merged(record, name, stacks, np.array(record.counts), _not_skipped(record, name))
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(merged)]
        if [leaf.shape for leaf in leaves] == [leaf.shape[1:] for leaf in jax.tree.leaves(first)]:
            record.earlier[name] = leaves
            del record.stacks[name]


def _merged(
    record: Record, name: str, stacks: list[Stack], counts: np.ndarray, included: np.ndarray
) -> tuple[dict[str, _series.Series], Value]:
    """`_merging.merge`, with the totals from before a restart."""
    by_name, merged = _merging.merge(name, stacks, counts, included)
    if name not in record.earlier:
        return by_name, merged
    leaves, structure = jax.tree.flatten(merged)
    if list(map(np.shape, leaves)) != list(map(np.shape, record.earlier[name])):  # The step has changed.
        return by_name, merged
    merged = jax.tree.unflatten(structure, map(np.copy, record.earlier[name])).merge(merged)
    values = _merging.values_of(name, merged)
    return {key: dataclasses.replace(series, exact=values.get(key)) for key, series in by_name.items()}, merged


def _fill(outputs: Outputs, record: Record) -> dict[str, _series.Series]:
    """Puts the record's entries and merged metrics into `outputs`, the loss first. Returns their series."""
    counts = np.array(record.counts)
    filled = {}
    for name in _loss_first(tuple(record.stacks)):
        stacks = _stored.rebuilt(record.stacks[name])
        if stacks is None:
            logging.warning("The output %r of the loop that was interrupted could not be rebuilt.", name)
            continue
        included = _not_skipped(record, name)
        by_name, merged = _merged(record, name, stacks, counts, included)
        if merged is not None:
            outputs.metrics[name] = merged
        for key, series in by_name.items():
            if record.edits.get(key):
                series = series.edited(record.edits[key], counts, included)
            if series.entries:
                outputs._put(key, series, is_collected=isinstance(stacks[0].value, metrics.Collect))
                filled[key] = series
    return filled
