"""Metrics in Weights & Biases."""

import os
from collections.abc import Mapping
from typing import Any

from jaxloop._util import _checks
from jaxloop.writers import _media
from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Arrays, BucketCounts, Hparams, Outcome, Scalars, Texts
from jaxloop.writers._tracker import Tracker, TrackerRun, key_from_environment

# What the client would collect by itself can hold secrets.
_PRIVATE_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,  # The command line.
    "x_save_requirements": False,
}
# The client takes only one of these and `resume`.
_BRANCHES = ("fork_from", "resume_from")


class WandbWriter(BackgroundWriter):
    """Logs to Weights & Biases, in a background thread. It needs the extra `wandb`.

    A resumed run continues the same W&B run. If W&B fails, writes are dropped with a warning.
    The command line, the code, git's state, the packages and the console are sent only if W&B's settings ask for them.

    `WANDB_RUN_ID` names the run of the program's first such writer, unless a checkpoint names another. `fork_from` and
    `resume_from` apply until there is a checkpoint. A job that is killed before its first checkpoint starts a new run.

    Args:
        project: The name of the W&B project.
        **options: Further arguments of `wandb.init`, such as `mode="offline"`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        super().__init__(_Wandb(_checks.plain({"project": project, **options})), on_error="warn")


class _Wandb(Tracker):
    _display_name = "WandbWriter"

    def __init__(self, options: dict[str, Any]) -> None:
        self._settings = _settings_from(options)
        key = options.pop("id", None) or self._settings.pop("run_id", None) or key_from_environment("WANDB_RUN_ID")
        if "resume_from" in self._settings:
            key = key or _run_of(self._settings["resume_from"])
        super().__init__("wandb", extra="wandb", key=key)
        self._options = options
        self._last_steps: dict[str, int] = {}

    def set_state(self, saved: dict[str, str]) -> None:
        super().set_state(saved)
        self._stop_branching()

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
        is_branch = any(name in self._settings for name in _BRANCHES)
        defaults = {"reinit": "create_new"} if is_branch else {"reinit": "create_new", "resume": "allow"}
        run = self._package.init(id=self._key, settings={**defaults, **self._settings}, **self._options)
        self._stop_branching()
        # W&B's own step cannot go back, so it would refuse an evaluation that a resumed run has yet to log.
        # The training step is therefore logged as a metric, and made the x axis of all the others.
        run.define_metric("*", step_metric="step")
        self._last_steps_at_open = {} if is_branch else dict(run.summary.get("last_steps", {}))
        self._last_steps = dict(self._last_steps_at_open)
        return run

    def _stop_branching(self) -> None:
        """A run is forked or rewound once. From then on, it is resumed."""
        for name in _BRANCHES:
            self._settings.pop(name, None)

    def _send_hparams(self, hparams: Hparams) -> None:
        self._run.config.update(dict(hparams), allow_val_change=True)

    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        if outcome == "preempted":
            run.mark_preempting()
        run.finish(exit_code=0 if outcome == "finished" else 1)


def _settings_from(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the settings out of the arguments of `wandb.init`, and adds ours where the user has given none."""
    given = options.pop("settings", None) or {}
    if not isinstance(given, Mapping):
        given = {name: getattr(given, name) for name in given.model_fields_set}
    given = dict(given)
    for name in _BRANCHES:
        # Left in the environment, it would apply to a resume too.
        from_environment = os.environ.pop(f"WANDB_{name.upper()}", None)
        given[name] = options.pop(name, None) or given.get(name) or from_environment
    defaults = {name: value for name, value in _PRIVATE_SETTINGS.items() if f"WANDB_{name.upper()}" not in os.environ}
    return {**defaults, **{name: value for name, value in given.items() if value is not None}}


def _run_of(moment: Any) -> str:
    """Returns the id in a `RunMoment`, or in its text, such as "abc?_step=5"."""
    return moment.partition("?")[0] if isinstance(moment, str) else moment.run
