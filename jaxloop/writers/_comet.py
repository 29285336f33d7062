"""Metrics in Comet."""

import copy
import threading
from typing import Any

from jaxloop._util import _checks
from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Outcome, Scalars, Texts
from jaxloop.writers._tracker import Tracker, TrackerRun, key_from_environment

# What the client would collect by itself can hold secrets.
_COLLECTORS = ("log_code", "log_env_host", "log_git_metadata", "log_git_patch", "parse_args")
_PARTS_OF_ENV_DETAILS = ("log_env_cpu", "log_env_disk", "log_env_gpu", "log_env_host", "log_env_network")

_start_lock = threading.Lock()


class CometWriter(BackgroundWriter):
    """Logs to Comet, in a background thread. It needs the extra `comet`.

    A resumed run continues the same experiment. If Comet fails, writes are dropped with a warning.
    The command line, the code, git's state, the environment and the console are sent only if Comet's settings ask for
    them. For the console, that takes `auto_output_logging="default"` or `"native"`.

    `COMET_EXPERIMENT_KEY` names the experiment of the program's first such writer, unless a checkpoint names another.

    Args:
        project: The name of the Comet project.
        **options: Further arguments of `comet_ml.start`, such as `online=False`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Comet(_checks.plain({"project_name": project, **options})), on_error="warn")


class _Comet(Tracker):
    _display_name = "CometWriter"

    def __init__(self, options: dict[str, Any]) -> None:
        key = options.pop("experiment_key", None) or key_from_environment("COMET_EXPERIMENT_KEY")
        super().__init__("comet_ml", extra="comet", key=key)
        self._given_config = options.pop("experiment_config", None)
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
        # A new experiment ends the client's global one, which is also sent the text of an uncaught exception.
        # So ours never stays global.
        registry = self._package.config
        with _start_lock:
            running = registry.get_global_experiment()
            registry.set_global_experiment(None)
            try:
                return self._package.start(experiment_key=self._key, experiment_config=self._config(), **self._options)
            finally:
                registry.set_global_experiment(running)

    def _config(self) -> Any:
        """Returns the user's `ExperimentConfig`, with all turned off that it and the environment leave open."""
        config = copy.copy(self._given_config or self._package.ExperimentConfig())
        if config.log_env_details is None:
            config.log_env_details = any(getattr(config, name) for name in _PARTS_OF_ENV_DETAILS)
        for name in _COLLECTORS:
            if getattr(config, name) is None:
                setattr(config, name, False)
        # "simple" is what the client fills in if nobody has asked.
        if config.auto_output_logging == "simple" and not self._package.get_config("comet.auto_log.output_logger"):
            config.auto_output_logging = False
        return config

    def _send_hparams(self, hparams: Hparams) -> None:
        self._run.log_parameters(dict(hparams))

    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        run.log_other("outcome", outcome)  # Comet has no status that a client can set.
        run.end()
