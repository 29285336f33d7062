"""One summary over several loops."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxloop._util import _arrays
from jaxloop.outputs import _merging
from jaxloop.outputs._outputs import Outputs
from jaxloop.outputs._values import Skipped, Value


@dataclasses.dataclass(frozen=True)
class _Total:
    """An output's summary so far, and what that counts for in a mean. Checkpoints hold these fields."""

    value: Value
    weight: float


class Totals:
    """Gathers the summaries of consecutive loops into the one that a single loop over all their steps would have.

    Its size does not grow with the steps.

    Example:
        >>> from jaxloop.outputs import Outputs, Totals
        >>> totals = Totals()
        >>> totals.add(Outputs({"loss": [1.0, 1.0]}, counts=[2, 1]))
        >>> totals.add(Outputs({"loss": [5.0]}, counts=[1]))
        >>> totals.summary()
        {'loss': 2.0}
    """

    def __init__(self) -> None:
        self._totals: dict[str, _Total] = {}
        # The leaves of each merged metric. The next loop shows the pytree that they belong in.
        self._metric_leaves: dict[str, list[np.ndarray]] = {}
        self._inexact_metrics: set[str] = set()

    def add(self, outputs: Outputs) -> None:
        """Adds a loop. An entry that is no list of steps, such as one that a hook has set, replaces the last.

        Args:
            outputs: The loop's outputs.
        """
        summary = outputs.summary()
        skipped = outputs.metrics.get("skipped")
        has_no_update = isinstance(skipped, Skipped) and skipped.total == outputs.num_steps
        for name, value in summary.items():
            weight = 0.0 if has_no_update and name != "skipped" else outputs._weight_of(name)
            self._totals[name] = _combined(self._totals.get(name), _Total(value, weight), outputs._reduction_of(name))
        for name, metric in outputs.metrics.items():
            if name == "skipped" or not has_no_update:
                self._merge_metric(name, metric, outputs)

    def summary(self, prefix: str = "") -> dict[str, Value]:
        """Returns each metric's value over all the loops.

        Args:
            prefix: Put before each name.
        """
        return {prefix + name: total.value for name, total in self._totals.items()}

    def get_state(self) -> dict[str, Any]:
        """Returns the totals as numbers and arrays."""
        return {
            "totals": {name: dataclasses.asdict(total) for name, total in self._totals.items()},
            "metrics": dict(self._metric_leaves),
            "inexact": sorted(self._inexact_metrics),
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Replaces all that has been added.

        Args:
            saved: What `get_state` returned.
        """
        self._totals = {name: _Total(**total) for name, total in saved["totals"].items()}
        self._metric_leaves = dict(saved["metrics"])
        self._inexact_metrics = set(saved["inexact"])

    def _merge_metric(self, name: str, metric: Value, outputs: Outputs) -> None:
        """Puts the metric's own values in place of the combined ones, as long as no hook has edited its entries."""
        leaves, structure = jax.tree.flatten(metric)
        earlier = self._metric_leaves.pop(name, None)
        keys = [key for key in outputs._series if key == name or key.startswith(f"{name}/")]
        fits = earlier is None or len(earlier) == len(leaves)
        if name in self._inexact_metrics or not (fits and all(map(outputs._is_as_computed, keys))):
            self._inexact_metrics.add(name)
            return
        if earlier is not None:
            try:
                # Copies, since a `merge` may work in place.
                metric = jax.tree.unflatten(structure, map(np.copy, earlier)).merge(jax.tree.map(np.copy, metric))
            except (TypeError, ValueError):  # Its shapes have changed, as with the length of the sequences.
                self._inexact_metrics.add(name)
                return
            for key, value in _merging.values_of(name, metric).items():
                if key in self._totals:
                    self._totals[key] = _Total(value, self._totals[key].weight)
        self._metric_leaves[name] = [_arrays.widen(leaf) for leaf in jax.tree.leaves(metric)]


def _combined(old: _Total | None, new: _Total, reduction: str) -> _Total:
    if old is None or not old.weight or reduction == "last" or np.shape(old.value) != np.shape(new.value):
        return new
    if not new.weight:
        return old
    weight = old.weight + new.weight
    if reduction == "sum":
        return _Total(old.value + new.value, weight)
    if reduction in ("min", "max"):
        return _Total(getattr(np, reduction)([old.value, new.value], axis=0), weight)
    return _Total((old.value * old.weight + new.value * new.weight) / weight, weight)
