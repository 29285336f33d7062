"""Sends outputs to a writer."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from jaxloop import distributed
from jaxloop._adapt import _writers
from jaxloop._util import _repr
from jaxloop.actions._base import Action, needs_outputs
from jaxloop.actions._throughput import Throughput
from jaxloop.errors import Rollback
from jaxloop.outputs import Outputs, Totals, by_member
from jaxloop.schedule import Interval
from jaxloop.types import MetricType, MetricWithMetadata, Run, State
from jaxloop.writers import MultiWriter, outcome_of

# Checkpoints hold this key, beside the class names of the writers.
_UNWRITTEN = "unwritten totals"


class _Unwritten(NamedTuple):
    """The loops since the last write, of which the last ended at `step`."""

    totals: Totals
    step: int


class SummaryAction(Action):
    """Writes a loop's metrics to a writer, under the names `"<loop name>/<metric>"`.

    A train loop's numbers cover all steps since the last write, over any number of rounds and restarts. An evaluation's
    are its own summary, and as a step's action it writes that one step. For images and other media
    (`MetricWithMetadata`), the last step's value is written. Only process 0 writes.

    Args:
        summary_writer: One of `jaxloop.writers`, one of clu's, or any object with the write methods that the run uses.
        interval: When to write. A run's last round is always written.
        flush_each_call: Whether to flush after every write, and not only at saves and at the end of the run.
        per_step: At the end of a round, write the scalars of each of its steps in place of their summary. The steps
            stay fused. A save within a round writes the steps so far, as they are before any `end` hook. An
            evaluation is still written as its summary.
        stats: Also write a train loop's `steps_per_sec`, `examples_per_sec` and `total_examples`; and, where they are
            known, `tokens_per_sec`, `total_tokens` and `mfu`. The rates cover the rounds since the last write.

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
        self,
        summary_writer: object,
        interval: Interval = 1,
        flush_each_call: bool = False,
        *,
        stats: bool = False,
        per_step: bool = False,
    ) -> None:
        super().__init__(interval)
        _writers.check_writer("SummaryAction", summary_writer)
        self._writer = MultiWriter(summary_writer)  # It skips the methods that the writer lacks.
        self._flush_each_call = flush_each_call
        self._per_step = per_step
        self._stats = stats
        self._last_outcome = "finished"
        self._throughput: dict[str, Throughput] = collections.defaultdict(Throughput)
        self._logged_step = 0
        self._unwritten: dict[str, _Unwritten] = {}
        self._written_until: dict[str, int] = {}
        self._evaluates_only = False
        self._caught_up: set[str] = set()
        if per_step and interval != 1:
            raise ValueError(
                f"`per_step=True` writes every step, but `interval={interval!r}` would leave out whole loops. "
                "Drop one of them."
            )

    def __repr__(self) -> str:
        return _repr.of(self, writer=self._writer, interval=None if self.interval == 1 else self.interval)

    def on_run_begin(self, run: Run) -> None:
        """Rewinds the log to the starting step, so that no step is logged twice.

        In a run without checkpoints, that happens only if the log has later steps of this train loop.
        """
        self._logged_step = run.clock.steps
        self._evaluates_only = run.train_loop is None
        self._unwritten = {name: each for name, each in self._unwritten.items() if each.step <= run.clock.steps}
        if not distributed.is_main():
            return
        is_resumable = run.checkpoint_dir is not None or run.restored_step is not None
        if is_resumable or (run.train_loop and self._repeats_steps(run.train_loop, run.clock.steps)):
            self._writer.rewind(run.clock.steps)

    def on_run_end(self, run: Run) -> None:
        """Tells the writer how the run ended, unless it and the one before have finished."""
        if isinstance(run.error, Rollback):
            return
        outcome = outcome_of(run.error)
        if distributed.is_main() and not outcome == self._last_outcome == "finished":
            self._writer.set_outcome(outcome)
        self._last_outcome = outcome

    def on_skip(self, outputs: Outputs) -> None:
        """Keeps the totals of a train loop for the next write."""
        if not outputs.trains:
            return
        if self._stats:
            self._throughput[outputs.name].add(outputs)
        unwritten = self._unwritten.get(outputs.name)
        if unwritten is not None and unwritten.step == outputs.step:
            return  # A run's last loop is skipped, and then written after all.
        totals = unwritten.totals if unwritten and unwritten.step == outputs.step - outputs.num_steps else Totals()
        totals.add(outputs)
        self._unwritten[outputs.name] = _Unwritten(totals, outputs.step)

    def on_unfinished_loop(self, outputs: Callable[[], Outputs]) -> None:
        """With `per_step`, writes the steps so far, so that the log is whole up to each checkpoint."""
        if self._per_step and distributed.is_main():
            self._write_steps(outputs())

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        outputs = needs_outputs(self, outputs)
        prefix = _prefix_of(outputs)
        summary = by_member(self._take_totals(outputs).summary(prefix), outputs.num_members)
        stats = self._take_stats(outputs) if self._stats and outputs.trains else {}
        if outputs.name in self._written_until:
            self._written_until[outputs.name] = outputs.step
        if not distributed.is_main():
            return
        if self._evaluates_only and outputs.name not in self._caught_up:
            self._skip_logged(outputs)
        if self._per_step and outputs.trains:
            written = self._write_steps(outputs)
            summary = {name: value for name, value in summary.items() if name not in written}
        self._write_summary(outputs.step, {**{prefix + name: value for name, value in stats.items()}, **summary})
        for name, value in outputs.items():
            if isinstance(value, list) and value:
                value = value[-1]
            if isinstance(value, MetricWithMetadata):
                self._write_media(outputs.step, prefix + name, value)
        if self._flush_each_call:
            self.flush()

    def get_state(self) -> dict[str, Any]:
        """Returns the writer's state, if it has one, and the totals of the steps that are not written yet."""
        unwritten = {name: [each.totals.get_state(), each.step] for name, each in self._unwritten.items()}
        return {**self._writer.get_state(), **({_UNWRITTEN: unwritten} if unwritten else {})}

    def set_state(self, saved: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._writer.set_state(saved)
        self.on_fork(saved)

    def on_fork(self, saved: dict[str, Any]) -> None:
        """Takes over the totals, but not the writer's state, which would continue the other run in its tracker."""
        self._unwritten = {}
        for name, (state, step) in saved.get(_UNWRITTEN, {}).items():
            self._unwritten[name] = _Unwritten(Totals(), step)
            self._unwritten[name].totals.set_state(state)

    def flush(self) -> None:
        """Flushes the writer."""
        if distributed.is_main():
            self._writer.flush()

    def _take_totals(self, outputs: Outputs) -> Totals | Outputs:
        if outputs.name not in self._unwritten:
            return outputs
        self.on_skip(outputs)
        unwritten = self._unwritten[outputs.name]
        return self._unwritten.pop(outputs.name).totals if unwritten.step == outputs.step else outputs

    def _take_stats(self, outputs: Outputs) -> dict[str, float]:
        self._throughput[outputs.name].add(outputs)
        stats = self._throughput.pop(outputs.name).rates()
        if outputs.clock is not None:
            stats["total_examples"] = outputs.clock.examples
            if "tokens_per_sec" in outputs.stats:
                stats["total_tokens"] = outputs.clock.tokens
        return stats

    def _skip_logged(self, outputs: Outputs) -> None:
        """An earlier launch may have evaluated the same checkpoints. Once past its last, the log is not read again."""
        last = self._writer.last_step(_prefix_of(outputs))
        if last is None or last < outputs.step:
            self._caught_up.add(outputs.name)
        else:
            self._writer.skip_logged(outputs.step)

    def _repeats_steps(self, loop_name: str, start: int) -> bool:
        """A loop that is used alone begins a run with each call, so the log is read only the first time."""
        last = self._written_until.get(loop_name)
        if last is None:
            last = self._writer.last_step(f"{loop_name}/")
        self._written_until[loop_name] = start
        if last is None or last <= start:
            return False
        logging.warning(
            "The log has the loop %r up to step %d, but this run starts at step %d, so the later rows are set aside. "
            "To keep both runs, give each a directory of its own.",
            loop_name,
            last,
            start,
        )
        return True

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
            case MetricType.OTHER:
                self._writer.write_summaries(step, values)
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
