"""The outputs of an unfinished loop, and their form in a checkpoint."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import metrics
from jaxloop._util import _json, _tree
from jaxloop.outputs._parts import Parts
from jaxloop.outputs._values import Averaged, Skipped, Stack, Value
from jaxloop.types import MetricWithMetadata

_MOST_ARRAY_BYTES = 2**20

# Checkpoints hold these names, and each metric's fields in this order. A field may only be added at the end.
_ARRAY = "array"
_OTHER = "other"
_METRICS: dict[str, tuple[type[metrics.Metric], tuple[str, ...]]] = {
    "Averaged": (Averaged, ("total", "weight")),
    "Collect": (metrics.Collect, ("values",)),
    "Confusion": (metrics.Confusion, ("matrix", "strays")),
    "Max": (metrics.Max, ("value", "weight")),
    "Mean": (metrics.Mean, ("total", "weight")),
    "Min": (metrics.Min, ("value", "weight")),
    "Skipped": (Skipped, ("total", "estimate")),
    "Std": (metrics.Std, ("weight", "mean", "squares")),
    "Sum": (metrics.Sum, ("total", "estimate")),
}
_KINDS: dict[type, str] = {np.ndarray: _ARRAY, **{cls: kind for kind, (cls, _) in _METRICS.items()}}


@dataclasses.dataclass
class Record:
    """All that an `Accumulator` holds.

    Attributes:
        counts: The examples in each step.
        stacks: The stacks of each output, in order. No list is empty.
        edits: For entries that are computed from a metric: their new values by step, with None for removed ones.
        num_members: For a population, the size of the first axis of its metrics.
        earlier: For a metric that was too large to save step by step: its merged leaves, from before its stacks.
    """

    counts: list[int] = dataclasses.field(default_factory=list)
    stacks: dict[str, list[Stack]] = dataclasses.field(default_factory=dict)
    edits: dict[str, dict[int, Value]] = dataclasses.field(default_factory=dict)
    num_members: int | None = None
    earlier: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)

    def note_parts(self, parts: Parts) -> None:
        self.num_members = parts.num_members

    def first_steps(self, stop: int) -> "Record":
        """Returns the record as it was after `stop` steps."""
        record = Record(self.counts[:stop], num_members=self.num_members, earlier=dict(self.earlier))
        for name, stacks in self.stacks.items():
            if stacks[0].start < stop:
                record.stacks[name] = [stack.between(0, stop) for stack in stacks if stack.start < stop]
        for name, edits in self.edits.items():
            record.edits[name] = {step: value for step, value in edits.items() if step < stop}
        return record

    def consolidate(self) -> None:
        """Joins consecutive stacks of scalars, so that the work of a save does not grow with the number of calls."""
        for stacks in self.stacks.values():
            stacks[:] = map(_joined, _runs_of(stacks))

    def only_step(self, last: int) -> "Record":
        """Returns a record of the last step alone, in a time that does not grow with the loop."""
        record = Record(self.counts[last:])
        for name, stacks in self.stacks.items():
            if stacks[-1].stop > last:
                record.stacks[name] = [stacks[-1].between(last, last + 1)._replace(start=0)]
        record.edits = {name: {0: edits[last]} for name, edits in self.edits.items() if last in edits}
        return record


def _runs_of(stacks: list[Stack]) -> Iterator[list[Stack]]:
    """Yields lists of stacks that follow each other, and hold scalars of the same types."""
    run: list[Stack] = []
    last_types = None
    for stack in stacks:
        leaves, structure = jax.tree.flatten(stack.value)
        types = (structure, [leaf.dtype for leaf in leaves]) if all(leaf.ndim == 1 for leaf in leaves) else None
        if run and (types is None or types != last_types or stack.start != run[-1].stop):
            yield run
            run = []
        run.append(stack)
        last_types = types
    yield run


def _joined(stacks: list[Stack]) -> Stack:
    if len(stacks) == 1:
        return stacks[0]
    value = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(stack.value for stack in stacks))
    return Stack(value, np.concatenate([stack.counts for stack in stacks]), stacks[0].start)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Restored:
    """The leaves of a stack from a checkpoint. The next step with that output shows the pytree that they belong in.

    Attributes:
        leaves: The arrays.
        layout: For a subclass of `Metric`, its name and its attributes, in case no such step comes.
    """

    leaves: list[np.ndarray]
    layout: dict[str, Any] | None = dataclasses.field(default=None, metadata={"static": True})


def encode(record: Record) -> dict[str, Any]:
    """Keeps the scalars, and other outputs while they are small."""
    kept = {}
    dropped = []
    for name, stacks in record.stacks.items():
        if isinstance(stacks[0].value, MetricWithMetadata):
            continue  # Only the last is ever shown.
        if can_be_stored(stacks):
            kept[name] = stacks
        else:
            dropped.append(name)
    saved = {
        "counts": _narrow(record.counts),
        "stacks": {name: [_encode_stack(stack) for stack in stacks] for name, stacks in kept.items()},
        "dropped": dropped,
    }
    # Most loops need none of these, and older checkpoints have none.
    optional: dict[str, dict[str, object]] = {"starts": {}, "layouts": {}, "edits": {}, "earlier": {**record.earlier}}
    for name, stacks in kept.items():
        if _has_gaps(stacks, record):
            optional["starts"][name] = [stack.start for stack in stacks]
        layout = _layout_of(stacks[0].value)
        if layout is not None:
            optional["layouts"][name] = layout
    for name, edits in record.edits.items():
        if edits:
            optional["edits"][name] = _encode_edits(edits)
    saved.update({key: value for key, value in optional.items() if value})
    if record.num_members:
        saved["num_members"] = record.num_members
    return _json.encode(saved, "outputs")


def decode(encoded: Mapping[str, Any]) -> Record:
    saved = _json.decode(encoded)
    record = Record(saved["counts"].tolist(), num_members=saved.get("num_members"), earlier=saved.get("earlier", {}))
    for name, stored in saved["stacks"].items():
        sizes = [len(counts) for _, _, counts in stored]
        starts = saved.get("starts", {}).get(name) or _starts_without_gaps(sizes, len(record.counts))
        layout = saved.get("layouts", {}).get(name)
        record.stacks[name] = [
            Stack(_decode_value(kind, leaves, layout), counts.tolist(), start)
            for (kind, leaves, counts), start in zip(stored, starts, strict=True)
        ]
    record.edits = {name: dict(edits) for name, edits in saved.get("edits", {}).items()}
    if saved["dropped"]:
        logging.warning(
            "The outputs %s were not saved, so in the loop that was interrupted they cover only the steps from here.",
            saved["dropped"],
        )
    return record


def rebuilt(stacks: list[Stack]) -> list[Stack] | None:
    """Returns the stacks with their metrics in place of `Restored` leaves; None if the class is unknown."""
    first = stacks[0].value
    if not isinstance(first, Restored):
        return stacks
    if first.layout is None:
        return None
    classes = [cls for cls in _subclasses(metrics.Metric) if _full_name(cls) == first.layout["class"]]
    if not classes:
        return None
    structure = jax.tree.structure(classes[-1].from_fields(**first.layout["fields"]))
    return [stack._replace(value=jax.tree.unflatten(structure, stack.value.leaves)) for stack in stacks]


def can_be_stored(stacks: list[Stack]) -> bool:
    leaves = [leaf for stack in stacks for leaf in jax.tree.leaves(stack.value)]
    array_bytes = sum(leaf.nbytes for leaf in leaves if leaf.ndim > 1)
    return array_bytes <= _MOST_ARRAY_BYTES and all(leaf.dtype != object for leaf in leaves)


def _has_gaps(stacks: list[Stack], record: Record) -> bool:
    return sum(len(stack.counts) for stack in stacks) < len(record.counts)


def _starts_without_gaps(sizes: list[int], num_steps: int) -> list[int]:
    """Returns where stacks of these sizes start, if the last one ends with the last step."""
    steps_from_each = np.cumsum(sizes[::-1])[::-1]
    return (num_steps - steps_from_each).tolist()


def _encode_stack(stack: Stack) -> list[object]:
    return [_KINDS.get(type(stack.value), _OTHER), jax.tree.leaves(stack.value), _narrow(stack.counts)]


def _narrow(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    array = np.asarray(counts)
    return array.astype(np.min_scalar_type(array.max(initial=0))) if array.min(initial=0) >= 0 else array


def _encode_edits(edits: dict[int, Value]) -> list[list[Value]]:
    """An entry that a checkpoint cannot hold is stored as removed."""
    return [[step, value if _survives_json(value) else None] for step, value in edits.items()]


def _decode_value(kind: str, leaves: list[np.ndarray], layout: dict[str, Any] | None) -> Value:
    if kind == _ARRAY:
        return leaves[0]
    if kind == _OTHER:
        return Restored(leaves, layout)
    cls, fields = _METRICS[kind]
    if kind in ("Max", "Min") and len(leaves) == 1:  # Older checkpoints hold no weight.
        leaves = [*leaves, np.ones(leaves[0].shape, np.float32)]
    return cls.from_fields(**dict(zip(fields, leaves, strict=True)))


def _layout_of(value: Value) -> dict[str, Any] | None:
    """Describes a user's subclass of `Metric`, if plain data is enough to rebuild it."""
    if isinstance(value, Restored):
        return value.layout
    if type(value) in _KINDS or not isinstance(value, metrics.Metric):
        return None
    skeleton = jax.tree.map(lambda _: 0, value)
    fields = dict(vars(skeleton))
    if dataclasses.is_dataclass(skeleton):
        fields.update({field.name: getattr(skeleton, field.name) for field in dataclasses.fields(skeleton)})
    return {"class": _full_name(type(value)), "fields": fields} if _survives_json(fields) else None


def _survives_json(value: object) -> bool:
    try:
        return _tree.same_structure(value, _json.decode(_json.encode(value, "")))
    except TypeError:
        return False


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(cls: type[metrics.Metric]) -> Iterator[type[metrics.Metric]]:
    """Yields those that this process has defined. A checkpoint never causes an import."""
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
