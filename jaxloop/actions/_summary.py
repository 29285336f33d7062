"""Sends outputs to a writer."""

from typing import Any

import numpy as np

from jaxloop import distributed
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import MetricType, MetricWithMetadata, Run, State
from jaxloop.writers import MultiWriter
from jaxloop.writers._base import check_writer

_METHODS = {
    MetricType.IMAGE: "write_images",
    MetricType.HISTOGRAM: "write_histograms",
    MetricType.TEXT: "write_texts",
    MetricType.AUDIO: "write_audios",
    MetricType.VIDEO: "write_videos",
}


class SummaryAction(Action):
    """Writes a loop's summary as `"<loop name>/<metric>"`, and the last of each `MetricWithMetadata`.

    Args:
        summary_writer: One of `jaxloop.writers`, one of clu's, or any object with the methods that get used.
        interval: When to write. The run's last loop is always written.
        flush_each_call: Flush after every write, not only when the run ends.
    """

    run_at_end = True

    def __init__(self, summary_writer: Any, interval: Interval = 1, flush_each_call: bool = False) -> None:
        super().__init__(interval)
        check_writer("SummaryAction", summary_writer)
        self._writer = MultiWriter(summary_writer)
        self._flush_each_call = flush_each_call

    def on_run_begin(self, run: Run) -> None:
        """Cuts the log back to where a run with checkpoints starts, if the writer has `rewind(step)`."""
        if run.checkpoint_dir is not None and distributed.is_main():
            self._writer.rewind(run.clock.steps)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        if not distributed.is_main():
            return
        prefix = f"{outputs.name}/" if outputs.name else ""
        summary = outputs.summary(prefix)
        if scalars := {name: value for name, value in summary.items() if not np.ndim(value)}:
            self._writer.write_scalars(outputs.step, scalars)
        if arrays := {name: value for name, value in summary.items() if np.ndim(value)}:
            self._writer.write_summaries(outputs.step, arrays)
        for name, entries in outputs.items():
            last = entries[-1] if isinstance(entries, list) and entries else entries
            if isinstance(last, MetricWithMetadata) and last.type in _METHODS:
                self._write_media(outputs.step, prefix + name, last)
        if self._flush_each_call:
            self.flush()

    def get_state(self) -> dict[str, Any]:
        """Returns the writer's state, if it has one."""
        return self._writer.get_state()

    def set_state(self, saved: dict[str, Any]) -> None:
        """Undoes `get_state`."""
        self._writer.set_state(saved)

    def flush(self) -> None:
        """Flushes the writer."""
        if distributed.is_main():
            self._writer.flush()

    def _write_media(self, step: int, name: str, media: MetricWithMetadata) -> None:
        metadata, options = media.metadata or {}, {}
        if media.type is MetricType.AUDIO:
            if "sample_rate" not in metadata:
                raise ValueError(f"The audio {name!r} has no rate. Give it `metadata={{'sample_rate': ...}}`.")
            options["sample_rate"] = metadata["sample_rate"]
        if media.type is MetricType.HISTOGRAM and "num_buckets" in metadata:
            options["num_buckets"] = {name: metadata["num_buckets"]}
        getattr(self._writer, _METHODS[media.type])(step, {name: media.value}, **options)
