"""Metrics in MLflow."""

import hashlib
import re
import time
from typing import Any

from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, Hparams, Outcome, Scalars, Texts
from jaxloop.writers._tracker import Tracker, TrackerRun

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "preempted": "KILLED"}
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000


class MlflowWriter(BackgroundWriter):
    """Logs to MLflow, in a background thread. It needs the extra `mlflow`.

    A resumed run continues the same MLflow run. If MLflow fails, writes are dropped with a warning.
    A name that MLflow would refuse is mended, and gets a short hash. MLflow cannot change a parameter, so new values
    of `lr` are logged as `lr v2`, `lr v3` and so on.

    Args:
        experiment: The name of the experiment, which is created if need be.
        tracking_uri: The server or store; by default, the one that MLflow is configured with.
        run_name: The name of a new run; by default, MLflow chooses one.
    """

    def __init__(
        self, experiment: str = "Default", *, tracking_uri: str | None = None, run_name: str | None = None
    ) -> None:
        super().__init__(_Mlflow(experiment, tracking_uri, run_name), on_error="warn")


class _Mlflow(Tracker):
    """The handle on a run is its id. The server chooses that, so the key is stored in a tag."""

    _display_name = "MlflowWriter"

    def __init__(self, experiment: str, tracking_uri: str | None, run_name: str | None) -> None:
        super().__init__("mlflow", extra="mlflow")
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._run_name = run_name

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_client": None}

    def write_scalars(self, step: int, scalars: Scalars) -> None:
        run_id = self._ensure_run()
        new_scalars = self._drop_logged(step, {_sanitize(name): value for name, value in scalars.items()})
        milliseconds = int(time.time() * 1000)
        make_metric = self._package.entities.Metric
        metrics = [make_metric(name, value, milliseconds, step) for name, value in new_scalars.items()]
        self._client.log_batch(run_id, metrics)

    def write_images(self, step: int, images: Arrays) -> None:
        run_id = self._ensure_run()
        for name, image in images.items():
            self._client.log_image(run_id, _media.to_image(name, image), f"{_sanitize(name)}/{step}.png")

    def write_texts(self, step: int, texts: Texts) -> None:
        run_id = self._ensure_run()
        for name, text in texts.items():
            self._client.log_text(run_id, str(text), f"{_sanitize(name)}/{step}.txt")

    def _open_run(self) -> TrackerRun:
        self._client = self._package.MlflowClient(self._tracking_uri)
        run = self._find_or_create_run(self._find_or_create_experiment())
        run_id = run.info.run_id
        self._client.update_run(run_id, "RUNNING")
        self._last_steps_at_open = {name: self._last_step(run_id, name) for name in run.data.metrics}
        return run_id

    def _find_or_create_experiment(self) -> str:
        experiment = self._client.get_experiment_by_name(self._experiment)
        if experiment:
            return experiment.experiment_id
        return self._client.create_experiment(self._experiment)

    def _find_or_create_run(self, experiment_id: str) -> TrackerRun:
        runs = self._client.search_runs([experiment_id], f"tags.jaxloop_key = '{self._key}'")
        if runs:
            return runs[0]
        return self._client.create_run(experiment_id, tags={"jaxloop_key": self._key}, run_name=self._run_name)

    def _last_step(self, run_id: str, name: str) -> int:
        return max(metric.step for metric in self._client.get_metric_history(run_id, name))

    def _send_hparams(self, hparams: Hparams) -> None:
        stored = self._client.get_run(self._run).data.params
        params = []
        for name, value in hparams.items():
            text = str(value)[:_LONGEST_VALUE]
            key = _sanitize(name)
            latest = None
            version = 1
            while key in stored:
                latest = stored[key]
                version += 1
                key = _sanitize(f"{name} v{version}")
            if text != latest:
                params.append(self._package.entities.Param(key, text))
        self._client.log_batch(self._run, params=params)

    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        self._client.set_terminated(run, _STATUSES[outcome])


def _sanitize(name: str) -> str:
    """Mends a name that MLflow refuses, or that could leave its directory. The hash keeps it apart from all others."""
    mended = re.sub(r"[^\w\-./ ]|^[./]|(?<=/)[./]|/$|^$", "_", name)
    if mended == name and len(name) <= _LONGEST_NAME:
        return name
    suffix = "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    return mended[: _LONGEST_NAME - len(suffix)] + suffix
