"""Metrics in Weights & Biases."""

from collections.abc import Mapping
from typing import Any

from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Outcome, Scalars, Texts
from jaxloop.writers._tracker import Tracker, TrackerRun


class WandbWriter(BackgroundWriter):
    """Logs to Weights & Biases, in a background thread. It needs the extra `wandb`.

    A resumed run continues the same W&B run. If W&B fails, writes are dropped with a warning.

    Args:
        project: The name of the W&B project.
        **options: Further arguments of `wandb.init`, such as `mode="offline"`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Wandb({"project": project, **options}), on_error="warn")


class _Wandb(Tracker):
    _display_name = "WandbWriter"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__("wandb", extra="wandb", key=options.pop("id", None))
        self._options = {"resume": "allow", "reinit": "create_new", **options}
        self._last_steps: dict[str, int] = {}

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        run = self._ensure_run()
        new_scalars = self._drop_logged(step, scalars)
        if new_scalars:
            self._log(step, new_scalars)
            self._last_steps.update(dict.fromkeys(new_scalars, step))
            run.summary["last_steps"] = dict(self._last_steps)  # The next launch reads this in `_open_run`.

    def write_images(self, step: int, images: Arrays) -> None:
        self._log(step, {name: self._package.Image(_media.to_image(name, image)) for name, image in images.items()})

    def write_audios(self, step: int, audios: Arrays, *, sample_rate: int) -> None:
        clips = _media.to_clips(audios)
        self._log(step, {name: self._package.Audio(clip, sample_rate) for name, clip in clips.items()})

    def write_texts(self, step: int, texts: Texts) -> None:
        self._log(step, {name: str(text) for name, text in texts.items()})

    def write_histograms(self, step: int, arrays: Arrays, num_buckets: BucketCounts | None = None) -> None:
        for name, values in _media.finite_values(arrays).items():
            histogram = self._package.Histogram(values, num_bins=_media.bucket_count(name, num_buckets))
            self._log(step, {name: histogram})

    def _log(self, step: int, values: Mapping[str, object]) -> None:
        self._ensure_run().log({**values, "step": step})

    def _open_run(self) -> TrackerRun:
        run = self._package.init(id=self._key, **self._options)
        # W&B's own step cannot go back, so it would refuse an evaluation that a resumed run has yet to log.
        # The training step is therefore logged as a metric, and made the x axis of all the others.
        run.define_metric("*", step_metric="step")
        self._last_steps_at_open = dict(run.summary.get("last_steps", {}))
        self._last_steps = dict(self._last_steps_at_open)
        return run

    def _send_hparams(self, hparams: Hparams) -> None:
        self._run.config.update(dict(hparams), allow_val_change=True)

    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        if outcome == "preempted":
            run.mark_preempting()
        run.finish(exit_code=0 if outcome == "finished" else 1)
