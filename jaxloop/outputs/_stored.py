"""Outputs as plain data, so that a loop can be finished or reported after a restart."""

import numbers
from typing import Any

import jax
import numpy as np
from absl import logging

from jaxloop import metrics
from jaxloop._util import _json
from jaxloop.outputs import _accumulator
from jaxloop.outputs._accumulator import Accumulator, Averaged, Skipped
from jaxloop.outputs._outputs import Outputs, _Total
from jaxloop.types import MetricWithMetadata

_MOST_ARRAY_BYTES = 2**20
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Averaged,
        Skipped,
        *(getattr(metrics, name) for name in metrics.__all__ if name != "Metric"),
    )
}


def encode_record(record: Accumulator) -> dict[str, Any]:
    """Keeps the scalars of an unfinished loop, and other outputs while they are small."""
    kept, dropped = {}, []
    for name, stacks in record.stacks.items():
        if isinstance(stacks[0].value, MetricWithMetadata):
            continue  # Only the last is ever shown.
        leaves = [leaf for stack in stacks for leaf in jax.tree.leaves(stack.value)]
        if any(x.dtype == object for x in leaves) or sum(x.nbytes for x in leaves if x.ndim > 1) > _MOST_ARRAY_BYTES:
            dropped.append(name)
        else:
            kept[name] = [[_kind(s.value), jax.tree.leaves(s.value), np.array(s.counts)] for s in stacks]
    return _json.encode({"counts": np.array(record.counts), "stacks": kept, "dropped": dropped}, "outputs")


def decode_record(encoded: dict[str, Any]) -> Accumulator:
    saved, record = _json.decode(encoded), Accumulator()
    record.counts = saved["counts"].tolist()
    for name, stacks in saved["stacks"].items():
        record.stacks[name] = [_accumulator.Stack(_rebuilt(kind, leaves), n.tolist()) for kind, leaves, n in stacks]
    if saved["dropped"]:
        logging.warning(
            "The outputs %s were not saved, so in the loop that was interrupted they cover only the steps from here.",
            saved["dropped"],
        )
    return record


def _kind(value: Any) -> str:
    name = type(value).__name__
    return "array" if isinstance(value, np.ndarray) else name if _KINDS.get(name) is type(value) else "other"


def _rebuilt(kind: str, leaves: list[np.ndarray]) -> Any:
    if kind == "other":
        return _accumulator.Unshaped(leaves)
    return leaves[0] if kind == "array" else _KINDS[kind]._of(*leaves)


def scalars_of(outputs: Outputs) -> dict[str, float]:
    summary = outputs.summary(f"{outputs.name}/")
    return {name: float(value) for name, value in summary.items() if isinstance(value, numbers.Real)}


def encode_outputs(outputs: Outputs) -> dict[str, Any]:
    """Keeps the scalars of a finished loop."""
    kept = {}
    for name, value in outputs.summary().items():
        entries = outputs[name]
        if isinstance(entries, list) and all(isinstance(entry, numbers.Number) for entry in entries):
            kept[name] = [np.array(entries), value]
    sizes = {name: getattr(outputs, name) for name in ("name", "step", "num_steps", "num_examples")}
    return _json.encode({**sizes, "stats": outputs.stats, "scalars": kept}, "outputs")


def decode_outputs(encoded: dict[str, Any]) -> Outputs:
    saved = _json.decode(encoded)
    totals = {name: _Total(entries.tolist(), value) for name, (entries, value) in saved.pop("scalars").items()}
    stats = saved.pop("stats")
    outputs = Outputs({name: total.entries for name, total in totals.items()}, **saved)
    outputs.stats, outputs._totals = stats, totals
    return outputs
