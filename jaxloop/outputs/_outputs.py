"""What a loop returns."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxloop._util import _json, _tree
from jaxloop.outputs import _series
from jaxloop.outputs._members import by_member
from jaxloop.outputs._series import Series
from jaxloop.outputs._values import Value
from jaxloop.schedule import Clock
from jaxloop.types import History, Usage

STOP_LOOP = "stop_loop"
"""The output by which a loop asks `OuterLoop` to end the run."""


class Outputs(dict[str, Value]):
    """A dict from each output's name to a list with one entry for each step, on the host.

    Scalars are Python numbers; everything else is a NumPy array. A step's actions get the entry of that one step
    in place of a list. Entries may be added, removed or edited, and `summary` follows.

    After an edit that keeps a list's length, a mean keeps each step's weight, and a `Sum`, `Min` or `Max` stays one.
    Any other metric becomes the mean of its entries, with a warning. A list of another length, or under a new name, is
    averaged like the plain outputs of steps.

    Args:
        entries: The lists by name.
        name: The loop's name.
        step: The global step at the round's end.
        num_steps: How many steps the round had.
        num_examples: How many examples they saw; by default, the sum of `counts`.
        counts: The examples in each step, by which `summary` weights scalars.
        num_tokens: How many tokens they saw.

    Attributes:
        name: The loop's name.
        step: The global step at the round's end.
        num_steps: How many steps the round had.
        num_examples: How many examples they saw.
        num_tokens: How many tokens a loop's steps saw, if the step counts them.
        clock: The run's clock at the round's end, with the totals; None for a step's actions.
        num_members: From a `VmapStep`, the length of each entry and of each summary; otherwise None.
        trains: Whether they were train steps, which advanced the global step.
        stats: `steps_per_sec`, `examples_per_sec`, `seconds`, and the parts of that time:
            `input_seconds`, `compile_seconds`, `action_seconds` and `save_seconds`. Where they are known, also
            `tokens_per_sec` and `mfu`.
        evals: From `OuterLoop` only: the last outputs of each eval loop, by name.
        stop_reason: From `OuterLoop` only: "completed", "data_exhausted", "time_limit" or "stopped".
        usage: From `OuterLoop` only: where the time of the whole call went.
        history: From `OuterLoop` only: the attempts and the rollbacks of the run, over all restarts.

    Example:
        >>> from jaxloop import Outputs
        >>> outputs = Outputs({"loss": [1.0, 5.0]}, counts=[3, 1])
        >>> outputs.summary("train/")
        {'train/loss': 2.0}
    """

    def __init__(
        self,
        entries: Mapping[str, Value] | None = None,
        *,
        name: str = "",
        step: int = 0,
        num_steps: int = 0,
        num_examples: int = 0,
        counts: Sequence[int] | None = None,
        num_tokens: int = 0,
    ) -> None:
        super().__init__(entries or {})
        self.name = name
        self.step = step
        self.num_steps = num_steps
        self.num_examples = num_examples
        self.num_tokens = num_tokens
        self.clock: Clock | None = None
        self.num_members: int | None = None
        self.trains = False
        self.stats: dict[str, float] = {}
        self.evals: dict[str, Outputs] = {}
        self.stop_reason: str | None = None
        self.usage: Usage | None = None
        self.history: History | None = None
        self._counts: list[int] | None = None
        if counts is not None:
            self._counts = counts.copy() if isinstance(counts, list) else np.asarray(counts).tolist()
            self.num_examples = num_examples or sum(map(int, self._counts))
        self._collected: dict[str, Value] = {}
        self._is_one_step = False
        self._numbers: Mapping[str, float] = {}
        self._merge_metrics: Callable[[], Outputs] | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Value]:
        """The merged metric behind each output that was one, such as a `Confusion` with its `matrix`.

        Editing entries does not change it.
        """
        return self._merge_metrics().metrics if self._merge_metrics else {}

    @functools.cached_property
    def _series(self) -> dict[str, Series]:
        return self._merge_metrics()._series if self._merge_metrics else {}

    def __repr__(self) -> str:
        parts = [f"{self.name or 'loop'} at step {self.step}", f"{self.num_steps} step(s)"]
        parts += [self.stop_reason] if self.stop_reason else []
        summaries = [each._short_summary() for each in (self, *self.evals.values())]
        return f"Outputs({', '.join(parts)}: {'; '.join(dict.fromkeys(summaries))})"

    def _short_summary(self) -> str:
        summary = self.summary(f"{self.name}/" if self.name else "")
        scalars = {name: value for name, value in summary.items() if isinstance(value, int | float)}
        shown = [f"{name} {value:.4g}" for name, value in scalars.items()]
        others = [name for name in self if not any(key.endswith(name) for key in scalars)]
        return _tree.some(shown + others, 6, ", ") or "nothing"

    def __missing__(self, name: str) -> Value:
        raise KeyError(f"{name!r} is not an output; there are: {_tree.some(self, 30, ', ') or 'none'}.")

    def summary(self, prefix: str = "") -> dict[str, Value]:
        """Returns each metric's exact value over the whole round. Collected values and media are left out.

        So is a `Mean`, a `Max` or the like that had no weight, and so has no value.

        Args:
            prefix: Put before each name.
        """
        values = {name: self._summary_of(name) for name in self if name != STOP_LOOP}
        return {prefix + name: value for name, value in values.items() if value is not None}

    def value_of(self, metric: str) -> Value:
        """Returns one value of the summary; None for an average of nothing. An unknown name is a `ValueError`.

        Args:
            metric: Its name, with or without the loop's before it: `"loss"` or `"eval/loss"`.
        """
        name = metric if metric in self else metric.removeprefix(f"{self.name}/")
        value = self._summary_of(name) if name in self else None
        if value is None and not self.lacks_weight(name):
            known = ", ".join(self.summary(f"{self.name}/")) or "nothing"
            raise ValueError(
                f"An action monitors {metric!r}, but the loop that it is attached to reports only: {known}."
            )
        return value

    def member(self, index: int) -> "Outputs":
        """Returns the outputs of one member of a `VmapStep`.

        Args:
            index: The member's number.
        """
        if self.num_members is None:
            raise ValueError("These are not the outputs of a `VmapStep`, so they have no members.")
        if not 0 <= index < self.num_members:
            raise IndexError(f"There is no member {index}; they count from 0 to {self.num_members - 1}.")
        other = self.with_entries({})
        other.num_members = None
        other.metrics = {}
        other._series = {}
        other._collected = {}
        for name in self:
            series = self._series_of(name)
            if name in self._collected:
                entries = [entry[:, index] for entry in self._entries_of(name)]
                nothing = np.zeros(0)
                other._put(name, Series(entries, nothing, nothing, nothing), is_collected=True)
            elif series is not None and np.shape(series.exact)[:1] == (self.num_members,):
                other._put(name, series.of_member(index))
        return other

    def lacks_weight(self, name: str) -> bool:
        """Whether this is an average of nothing, which `summary` leaves out.

        Args:
            name: An output's name.
        """
        series = self._series_of(name) if name in self else None
        return series is not None and not series.weights[series.included].any() and self._summary_of(name) is None

    def by_step(self, prefix: str = "") -> list[dict[str, Value]]:
        """Returns the scalars of each step. A list that was edited to another length is left out.

        Args:
            prefix: Put before each name.
        """
        if self._is_one_step:
            return [{name: value for name, value in self.summary(prefix).items() if np.ndim(value) == 0}]
        rows: list[dict[str, Value]] = [{} for _ in range(self.num_steps)]
        for name, entries in self.items():
            if name == STOP_LOOP or name in self._collected or not isinstance(entries, list):
                continue
            series = self._series.get(name)
            places = range(self.num_steps) if series is None else series.steps.tolist()
            if len(places) == len(entries):
                key = prefix + name
                weightless = () if series is None else series.weightless_steps()
                for place, entry in zip(places, entries, strict=True):
                    if self.num_members and np.shape(entry) == (self.num_members,):
                        rows[place].update(by_member({key: entry}, self.num_members))
                    elif not (place in weightless and entry != entry) and (
                        type(entry) is float or _series.is_scalar(entry)
                    ):
                        rows[place][key] = entry
        return rows

    def concatenate(self, name: str) -> np.ndarray:
        """Joins an output's arrays along their first axis, in the order of the data.

        Args:
            name: The output, usually a `metrics.Collect`.
        """
        arrays = [np.atleast_1d(entry) for entry in self[name]]
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) > 1:
            raise ValueError(
                f"The rows of {name!r} have different shapes, {sorted(shapes)}, so they cannot be joined. "
                f"Return them with the rows on the first axis, or read them batch by batch from `outputs[{name!r}]`."
            )
        return np.concatenate(arrays)

    def with_entries(self, entries: Mapping[str, Value] | None) -> "Outputs":
        """Returns outputs with these attributes and other entries. An output that keeps its name keeps its weights.

        Args:
            entries: The new lists by name, such as the plain dict that a hook returned.
        """
        other = Outputs(entries)
        vars(other).update(vars(self), metrics=self.metrics, _series=self._series)
        return other

    def get_state(self) -> dict[str, Any]:
        """Returns the scalar outputs, their summaries, the sizes and the stats, as data that JSON can hold."""
        scalars = {}
        for name, summary in self.summary().items():
            entries = self[name]
            if isinstance(entries, list) and all(issubclass(kind, numbers.Number) for kind in set(map(type, entries))):
                scalars[name] = [np.array(entries), summary]
        saved = {
            "name": self.name,
            "step": self.step,
            "num_steps": self.num_steps,
            "num_examples": self.num_examples,
            "num_tokens": self.num_tokens,
            "stats": self.stats,
            "scalars": scalars,
        }
        if self.num_members:
            saved["num_members"] = self.num_members
        return _json.encode(saved, "outputs")

    @classmethod
    def from_state(cls, saved: Mapping[str, Any]) -> Self:
        """Rebuilds outputs after a restart.

        Args:
            saved: What `get_state` returned.
        """
        saved = _json.decode(saved)
        outputs = cls(
            name=saved["name"], step=saved["step"], num_steps=saved["num_steps"], num_examples=saved["num_examples"]
        )
        outputs.stats = saved["stats"]
        outputs.num_tokens = saved.get("num_tokens", 0)
        outputs.num_members = saved.get("num_members")
        for name, (entries, summary) in saved["scalars"].items():
            size = len(entries)
            outputs._put(
                name, Series(entries.tolist(), np.arange(size), np.ones(size), np.ones(size, bool), exact=summary)
            )
        return outputs

    def _put(self, name: str, series: Series, *, is_collected: bool = False) -> None:
        entries = series.handed_out()
        self[name] = _series.copied(entries[0]) if self._is_one_step else entries
        if is_collected:
            self._collected[name] = self[name]
        else:
            self._series[name] = series

    def _put_numbers(self, values: Mapping[str, float], merge_metrics: Callable[[], "Outputs"]) -> None:
        """Fills in one step. Most actions read only its numbers, so its metrics are merged when they are asked for."""
        self.update(values)
        self._numbers = values
        self._merge_metrics = merge_metrics

    def _summary_of(self, name: str) -> Value:
        number = self._numbers.get(name)
        if number is self[name] and type(number) is float and math.isfinite(number):
            return number
        if name in self._collected and self._collected[name] is self[name]:
            return None
        series = self._series_of(name)
        if series is None:
            return _series.average(self._entries_of(name), self._counts)
        return series.summary(name, self._entries_of(name))

    def _is_a_list_of_steps(self, name: str) -> bool:
        return isinstance(self[name], list) and not self._is_one_step

    def _entries_of(self, name: str) -> list[Value]:
        return self[name] if self._is_a_list_of_steps(name) else [self[name]]

    def _series_of(self, name: str) -> Series | None:
        """Returns the series behind an output, unless that was replaced by something of another length."""
        series = self._series.get(name)
        if series is None or not (self._is_a_list_of_steps(name) or self._is_one_step):
            return None
        return series if len(series.entries) == len(self._entries_of(name)) else None

    def _is_as_computed(self, name: str) -> bool:
        series = self._series_of(name) if name in self else None
        return series is not None and series.is_exact_for(self._entries_of(name))

    def _reduction_of(self, name: str) -> str:
        series = self._series_of(name)
        if series is not None:
            return series.reduction
        has_every_step = self._is_a_list_of_steps(name) and self.num_steps in (0, len(self[name]))
        return "mean" if has_every_step else "last"

    def _weight_of(self, name: str) -> float:
        """Returns what an output's summary counts for, beside that of another loop."""
        entries = self._entries_of(name)
        series = self._series_of(name)
        if np.ndim(entries[0]) and not self._is_as_computed(name):
            return float(sum(map(np.size, entries)))
        if series is not None:
            return float(series.weights[series.included].sum())
        has_counts = self._counts is not None and len(self._counts) == len(entries)
        return float(self.num_examples if has_counts else len(entries))
