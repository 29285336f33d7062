"""Metrics in Comet."""

from typing import Any

from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Outcome, Scalars, Texts
from jaxloop.writers._tracker import Tracker, TrackerRun


class CometWriter(BackgroundWriter):
    """Logs to Comet, in a background thread. It needs the extra `comet`.

    A resumed run continues the same experiment. If Comet fails, writes are dropped with a warning.

    Args:
        project: The name of the Comet project.
        **options: Further arguments of `comet_ml.start`, such as `online=False`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Comet({"project_name": project, **options}), on_error="warn")


class _Comet(Tracker):
    _display_name = "CometWriter"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__("comet_ml", extra="comet", key=options.pop("experiment_key", None))
        self._options = options

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        self._ensure_run().log_metrics(dict(scalars), step=step)

    def write_images(self, step: int, images: Arrays) -> None:
        for name, image in images.items():
            self._ensure_run().log_image(_media.to_image(name, image), name, image_minmax=(0, 255), step=step)

    def write_audios(self, step: int, audios: Arrays, *, sample_rate: int) -> None:
        for name, clip in _media.to_clips(audios).items():
            self._ensure_run().log_audio(clip, sample_rate, file_name=name, step=step)

    def write_texts(self, step: int, texts: Texts) -> None:
        for name, text in texts.items():
            self._ensure_run().log_text(str(text), step, {"name": name})

    def write_histograms(self, step: int, arrays: Arrays, num_buckets: BucketCounts | None = None) -> None:
        for name, values in _media.finite_values(arrays).items():
            self._ensure_run().log_histogram_3d(values, name, step)

    def _open_run(self) -> TrackerRun:
        return self._package.start(experiment_key=self._key, **self._options)

    def _send_hparams(self, hparams: Hparams) -> None:
        self._run.log_parameters(dict(hparams))

    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        run.log_other("outcome", outcome)  # Comet has no status that a client can set.
        run.end()
