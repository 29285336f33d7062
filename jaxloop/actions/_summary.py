"""Sends outputs to a writer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxloop import distributed
from jaxloop._util import _writers
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import MetricType, MetricWithMetadata, Run, State
from jaxloop.writers import MultiWriter


class SummaryAction(Action):
    """Writes a loop's metrics to a writer, under the names `"<loop name>/<metric>"`.

    Numbers come from the loop's summary. For images and other media (`MetricWithMetadata`), the last step's value
    is written. Only process 0 writes.

    Args:
        summary_writer: One of `jaxloop.writers`, one of clu's, or any object with the write methods that the run uses.
        interval: When to write. A run's last loop is always written.
        flush_each_call: Whether to flush after every write, and not only at saves and at the end of the run.
        per_step: At a train loop's end, write the scalars of each of its steps in place of their summary. The steps
            stay fused. A save within the loop writes the steps so far, as they are before any `end` hook. An
            evaluation is still written as its summary.

    Example:
        >>> import numpy as np
        >>> import jaxloop as jl
        >>> step = jl.FunctionStep(lambda state, x: ({"step": state["step"] + 1}, {"loss": x.mean()}))
        >>> log = jl.SummaryAction(jl.writers.ConsoleWriter())
        >>> loop = jl.TrainLoop(step, end_actions=[log])
        >>> state, outputs = loop({"step": 0}, [np.zeros(4), np.ones(4)])
        step 2  train/loss 0.5
    """

    keeps_state = False
    run_at_end = True

    def __init__(
        self, summary_writer: object, interval: Interval = 1, flush_each_call: bool = False, *, per_step: bool = False
    ) -> None:
        super().__init__(interval)
        _writers.check_writer("SummaryAction", summary_writer)
        self._writer = MultiWriter(summary_writer)  # It skips the methods that the writer lacks.
        self._flush_each_call = flush_each_call
        self._per_step = per_step
        self._logged_step = 0
        if per_step and interval != 1:
            raise ValueError(
                f"`per_step=True` writes every step, but `interval={interval!r}` would leave out whole loops. "
                "Drop one of them."
            )

    def on_run_begin(self, run: Run) -> None:
        """In a run with checkpoints, rewinds the log to the starting step, so that no step is logged twice."""
        self._logged_step = run.clock.steps
        if run.checkpoint_dir is not None and distributed.is_main():
            self._writer.rewind(run.clock.steps)

    def on_unfinished_loop(self, outputs: Callable[[], Outputs]) -> None:
        """With `per_step`, writes the steps so far, so that the log is whole up to each checkpoint."""
        if self._per_step and distributed.is_main():
            self._write_steps(outputs())

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        if not distributed.is_main():
            return
        prefix = _prefix_of(outputs)
        summary = outputs.summary(prefix)
        if self._per_step and outputs.trains:
            written = self._write_steps(outputs)
            summary = {name: value for name, value in summary.items() if name not in written}
        self._write_summary(outputs.step, summary)
        for name, value in outputs.items():
            if isinstance(value, list) and value:
                value = value[-1]
            if isinstance(value, MetricWithMetadata):
                self._write_media(outputs.step, prefix + name, value)
        if self._flush_each_call:
            self.flush()

    def get_state(self) -> dict[str, Any]:
        """Returns the writer's state, if it has one."""
        return self._writer.get_state()

    def set_state(self, saved: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._writer.set_state(saved)

    def flush(self) -> None:
        """Flushes the writer."""
        if distributed.is_main():
            self._writer.flush()

    def _write_steps(self, outputs: Outputs) -> set[str]:
        """Writes the steps that are not in the log yet. Returns the names of their scalars."""
        rows = outputs.by_step(_prefix_of(outputs))
        with self._writer.batched():
            for step, scalars in enumerate(rows, outputs.step - len(rows) + 1):
                if scalars and step > self._logged_step:
                    self._writer.write_scalars(step, scalars)
        self._logged_step = outputs.step
        return set().union(*rows)

    def _write_summary(self, step: int, summary: dict[str, Any]) -> None:
        scalars = {name: value for name, value in summary.items() if np.ndim(value) == 0}
        if scalars:
            self._writer.write_scalars(step, scalars)
        arrays = {name: value for name, value in summary.items() if name not in scalars}
        if arrays:
            self._writer.write_summaries(step, arrays)

    def _write_media(self, step: int, name: str, media: MetricWithMetadata) -> None:
        """Does nothing for a scalar, which is part of the summary."""
        values = {name: media.value}
        metadata = media.metadata or {}
        match media.type:
            case MetricType.IMAGE:
                self._writer.write_images(step, values)
            case MetricType.VIDEO:
                self._writer.write_videos(step, values)
            case MetricType.TEXT:
                self._writer.write_texts(step, values)
            case MetricType.HISTOGRAM:
                num_buckets = {name: metadata["num_buckets"]} if "num_buckets" in metadata else None
                self._writer.write_histograms(step, values, num_buckets)
            case MetricType.AUDIO:
                if "sample_rate" not in metadata:
                    raise ValueError(f"The audio {name!r} has no rate. Give it `metadata={{'sample_rate': ...}}`.")
                self._writer.write_audios(step, values, sample_rate=metadata["sample_rate"])


def _prefix_of(outputs: Outputs) -> str:
    return f"{outputs.name}/" if outputs.name else ""
