"""Writers for experiment trackers. A tracker's run is known by a key, which checkpoints keep."""

import abc
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

from jaxloop._util import _extras
from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Named, Writer


class CometWriter(BackgroundWriter):
    """Logs to Comet. `options` are those of `comet_ml.start`, such as `online=False`."""

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Comet({"project_name": project, **options}), on_error="warn")


class WandbWriter(BackgroundWriter):
    """Logs to Weights & Biases. `options` are those of `wandb.init`, such as `mode="offline"`."""

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Wandb({"project": project, **options}), on_error="warn")


class MlflowWriter(BackgroundWriter):
    """Logs to an MLflow experiment, which is made if need be."""

    def __init__(
        self, experiment: str = "Default", *, tracking_uri: str | None = None, run_name: str | None = None
    ) -> None:
        super().__init__(_Mlflow(experiment, tracking_uri, run_name), on_error="warn")


class _Tracker(Writer):
    """Opens its run at the first write with a step. Until then, a checkpoint may say which run that is."""

    def __init__(self, title: str, module: str, extra: str, key: str | None = None) -> None:
        self._title, self._package = title, _extras.require(module, extra, title)
        self._key = key or uuid.uuid4().hex
        self._run: Any = None
        self._hparams: dict[str, Any] = {}
        self._logged: dict[str, int] = {}

    @abc.abstractmethod
    def _open(self) -> Any:
        """Returns the run, and sets `_logged` to the last step of each scalar that it is known to hold."""

    @abc.abstractmethod
    def _send_hparams(self, hparams: Named) -> None: ...

    @abc.abstractmethod
    def _finish(self, run: Any) -> None: ...

    def get_state(self) -> dict[str, str]:
        return {"key": self._key}

    def set_state(self, saved: dict[str, str]) -> None:
        if saved["key"] != self._key:
            run, self._run, self._key = self._run, None, saved["key"]
            if run is not None:
                self._finish(run)

    def write_hparams(self, hparams: Named) -> None:
        self._hparams.update(hparams)
        if self._run is not None:
            self._opened()

    def close(self) -> None:
        if self._hparams:
            self._opened()
        run, self._run = self._run, None
        if run is not None:
            self._finish(run)

    def _opened(self) -> Any:
        if self._run is None:
            self._run = self._open()
        hparams, self._hparams = self._hparams, {}
        if hparams:
            self._send_hparams(hparams)
        return self._run

    def _new(self, step: int, scalars: Named) -> dict[str, Any]:
        self._opened()
        return {name: value for name, value in scalars.items() if step > self._logged.get(name, -1)}


class _Comet(_Tracker):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__("CometWriter", "comet_ml", "comet", options.pop("experiment_key", None))
        self._options = options

    def _open(self) -> Any:
        return self._package.start(experiment_key=self._key, **self._options)

    def _send_hparams(self, hparams: Named) -> None:
        self._run.log_parameters(dict(hparams))

    def _finish(self, run: Any) -> None:
        run.end()

    def write_scalars(self, step: int, scalars: Named) -> None:
        self._opened().log_metrics(dict(scalars), step=step)

    def write_images(self, step: int, images: Named) -> None:
        for name, image in images.items():
            self._opened().log_image(_media.picture(name, image), name, image_minmax=(0, 255), step=step)

    def write_audios(self, step: int, audios: Named, *, sample_rate: int) -> None:
        for name, audio in audios.items():
            for own, sound in _media.sounds(name, audio).items():
                self._opened().log_audio(sound, sample_rate, file_name=own, step=step)

    def write_texts(self, step: int, texts: Named) -> None:
        for name, text in texts.items():
            self._opened().log_text(str(text), step, {"name": name})

    def write_histograms(self, step: int, arrays: Named, num_buckets: Mapping[str, int] | None = None) -> None:
        for name, values in _media.finite(arrays).items():
            self._opened().log_histogram_3d(values, name, step)


class _Wandb(_Tracker):
    """The step is an axis of its own: W&B's would refuse the evaluation that a resumed run still owes."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__("WandbWriter", "wandb", "wandb", options.pop("id", None))
        self._options = options

    def _open(self) -> Any:
        run = self._package.init(id=self._key, **{"resume": "allow", "reinit": "create_new", **self._options})
        run.define_metric("*", step_metric="step")
        self._logged = dict(run.summary.get("last_steps", {}))
        self._last_steps = dict(self._logged)
        return run

    def _send_hparams(self, hparams: Named) -> None:
        self._run.config.update(dict(hparams), allow_val_change=True)

    def _finish(self, run: Any) -> None:
        run.finish()

    def _log(self, step: int, values: Named) -> None:
        self._opened().log({**values, "step": step})

    def write_scalars(self, step: int, scalars: Named) -> None:
        if scalars := self._new(step, scalars):
            self._log(step, scalars)
            self._last_steps.update(dict.fromkeys(scalars, step))
            self._run.summary["last_steps"] = dict(self._last_steps)

    def write_images(self, step: int, images: Named) -> None:
        self._log(step, {name: self._package.Image(_media.picture(name, x)) for name, x in images.items()})

    def write_audios(self, step: int, audios: Named, *, sample_rate: int) -> None:
        sounds = [item for name, audio in audios.items() for item in _media.sounds(name, audio).items()]
        self._log(step, {name: self._package.Audio(sound, sample_rate) for name, sound in sounds})

    def write_texts(self, step: int, texts: Named) -> None:
        self._log(step, {name: str(text) for name, text in texts.items()})

    def write_histograms(self, step: int, arrays: Named, num_buckets: Mapping[str, int] | None = None) -> None:
        for name, values in _media.finite(arrays).items():
            self._log(step, {name: self._package.Histogram(values, num_bins=(num_buckets or {}).get(name, 30))})


class _Mlflow(_Tracker):
    """The server chooses a run's id, so the key is a tag."""

    def __init__(self, experiment: str, uri: str | None, run_name: str | None) -> None:
        super().__init__("MlflowWriter", "mlflow", "mlflow")
        self._experiment, self._uri, self._run_name = experiment, uri, run_name

    def _open(self) -> Any:
        self._client = client = self._package.MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], f"tags.jaxloop_key = '{self._key}'")
        run = (
            runs[0] if runs else client.create_run(experiment, tags={"jaxloop_key": self._key}, run_name=self._run_name)
        )
        client.update_run(run.info.run_id, "RUNNING")
        histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        self._logged = {name: max(metric.step for metric in history) for name, history in histories.items()}
        return run.info.run_id

    def _send_hparams(self, hparams: Named) -> None:
        given, held = {_legal(name): str(x) for name, x in hparams.items()}, self._client.get_run(self._run).data.params
        if changed := [name for name in given.keys() & held.keys() if given[name] != held[name]]:
            self._say_once("changed", f"MLflow cannot change a run's parameters, and keeps the old {sorted(changed)}.")
        params = [self._package.entities.Param(name, text) for name, text in given.items() if name not in held]
        self._client.log_batch(self._run, params=params)

    def _finish(self, run: Any) -> None:
        self._client.set_terminated(run)

    def write_scalars(self, step: int, scalars: Named) -> None:
        new, now = self._new(step, {_legal(name): x for name, x in scalars.items()}), int(time.time() * 1000)
        self._client.log_batch(
            self._run, [self._package.entities.Metric(name, x, now, step) for name, x in new.items()]
        )

    def write_images(self, step: int, images: Named) -> None:
        run = self._opened()
        for name, image in images.items():
            self._client.log_image(run, _media.picture(name, image), f"{_legal(name)}/{step}.png")

    def write_texts(self, step: int, texts: Named) -> None:
        run = self._opened()
        for name, text in texts.items():
            self._client.log_text(run, str(text), f"{_legal(name)}/{step}.txt")


def _legal(name: str) -> str:
    """MLflow takes only some characters, and no name that could leave a directory."""
    return re.sub(r"[^\w\-./ ]|^[./]|(?<=/)[./]|/$", "_", name)
