"""What a loop returns."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxloop._util import _arrays, _tree
from jaxloop.types import Usage

STOP_LOOP = "stop_loop"
"""The output by which a loop asks `OuterLoop` to end the run."""


class _Total(NamedTuple):
    """The exact result of an output, which holds as long as nobody replaces its `entries`."""

    entries: Any
    value: Any


class Outputs(dict[str, Any]):
    """A dict from each output's name to a list with one entry for each step, on the host.

    Scalars are Python numbers; everything else is a NumPy array.

    Attributes:
        name: The loop's name.
        step: The global step at the loop's end.
        num_steps: How many steps the loop ran.
        num_examples: How many examples they saw.
        stats: `steps_per_sec`, `examples_per_sec`, `seconds`, and the parts of that time:
            `input_seconds`, `compile_seconds`, `action_seconds` and `save_seconds`.
        metrics: The merged metric behind each output that was one, such as a `Confusion` with its `matrix`.
        evals: From `OuterLoop` only: the last outputs of each eval loop, by name.
        stop_reason: From `OuterLoop` only: "completed", "data_exhausted", "time_limit" or "stopped".
        usage: From `OuterLoop` only: where the time of the whole call went.
    """

    def __init__(
        self,
        entries: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        step: int = 0,
        num_steps: int = 0,
        num_examples: int = 0,
    ) -> None:
        super().__init__(entries or {})
        self.name = name
        self.step = step
        self.num_steps = num_steps
        self.num_examples = num_examples
        self.stats: dict[str, float] = {}
        self.metrics: dict[str, Any] = {}
        self.evals: dict[str, Outputs] = {}
        self.stop_reason: str | None = None
        self.usage: Usage | None = None
        self._totals: dict[str, _Total] = {}
        self._counts: np.ndarray | None = None

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"{name!r} is not an output; there are: {_tree.some(self, 30, ', ') or 'none'}.")

    def summary(self, prefix: str = "") -> dict[str, Any]:
        """Returns each metric's exact value over the whole loop. Collected values and media are left out."""
        values = {name: self._summarise(name, entries) for name, entries in self.items() if name != STOP_LOOP}
        return {prefix + name: value for name, value in values.items() if value is not None}

    def concatenate(self, name: str) -> np.ndarray:
        """Joins an output's arrays along their first axis, in the order of the data."""
        arrays = [np.atleast_1d(entry) for entry in self[name]]
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) > 1:
            raise ValueError(
                f"The rows of {name!r} have different shapes, {sorted(shapes)}, so they cannot be joined. "
                f"Read them batch by batch from `outputs[{name!r}]`."
            )
        return np.concatenate(arrays)

    def _summarise(self, name: str, entries: Any) -> Any:
        total = self._totals.get(name)
        if total is not None and total.entries is entries:
            return total.value
        return _average(entries if isinstance(entries, list) else [entries], self._counts)

    def _with(self, entries: Mapping[str, Any] | None) -> "Outputs":
        """Returns these outputs with other entries: what a hook returned in their place."""
        other = Outputs(entries)
        vars(other).update(vars(self))
        return other


def _average(entries: list[Any], counts: np.ndarray | None) -> Any:
    """Averages scalars over examples and arrays over elements. Returns None for anything else."""
    numeric = (
        isinstance(entry, numbers.Number) or (_tree.is_array(entry) and entry.dtype.kind in "biufcV")
        for entry in entries
    )
    if not entries or not all(numeric):
        return None
    arrays = [_arrays.widen(entry) for entry in entries]
    if counts is not None and len(counts) == len(arrays) and all(array.ndim == 0 for array in arrays):
        return _weighted_mean(np.stack(arrays), counts)
    size = sum(array.size for array in arrays)
    with np.errstate(invalid="ignore"):
        return sum(array.sum().item() for array in arrays) / size if size else None


def _weighted_mean(scalars: np.ndarray, counts: np.ndarray) -> Any:
    with np.errstate(invalid="ignore"):
        return ((_arrays.widen(scalars) * counts.astype(float))[counts != 0].sum() / counts.sum()).item()
