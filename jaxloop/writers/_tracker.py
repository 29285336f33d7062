"""What the writers for experiment trackers have in common."""

import abc
import os
import uuid
from typing import Any

from jax.typing import ArrayLike

from jaxloop._util import _copies, _extras
from jaxloop.writers._base import Hparams, Outcome, Scalars, Writer

TrackerRun = Any
"""A tracker's own handle on a run. Its class belongs to the tracker's package, which is optional."""


_keys_taken: set[str] = set()


def key_from_environment(variable: str) -> str | None:
    """Returns the run that a launcher has named, but only once: two writers must not log to one run."""
    key = os.environ.get(variable)
    if not key or key in _keys_taken:
        return None
    _keys_taken.add(key)
    return key


class Tracker(Writer):
    """Logs to one run of an experiment tracker. The run is identified by a key, which checkpoints keep.

    The run is opened only at the first write that has a step, because until then a checkpoint may still supply the
    key. Hyperparameters that are written earlier are held back.

    Checkpoints store the key under the name of the subclass, so a subclass must never be renamed.

    Args:
        module: The tracker's package.
        extra: The extra of jaxloop that installs it.
        key: The key of the run; by default, a new one.
    """

    def __init__(self, module: str, extra: str, key: str | None = None) -> None:
        self._package = _extras.require(module, extra, self._display_name)
        self._is_named = bool(key)
        self._key = key or uuid.uuid4().hex
        self._run: TrackerRun = None
        self._outcome: Outcome = "finished"
        self._pending_hparams: dict[str, Any] = {}
        self._last_steps_at_open: dict[str, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy logs to a new run, unless the user has named one, or a checkpoint does so."""
        key = self._key if self._is_named else None
        return {**vars(self), "_key": key, "_run": None, "_last_steps_at_open": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _key=state["_key"] or uuid.uuid4().hex)

    __deepcopy__ = _copies.sharing_handles

    @abc.abstractmethod
    def _open_run(self) -> TrackerRun:
        """Creates or resumes the run. If the tracker can tell each scalar's last step, sets `_last_steps_at_open`."""

    @abc.abstractmethod
    def _send_hparams(self, hparams: Hparams) -> None:
        """Sends hyperparameters to the open run."""

    @abc.abstractmethod
    def _finish_run(self, run: TrackerRun, outcome: Outcome) -> None:
        """Tells the tracker how `run` has ended."""

    def get_state(self) -> dict[str, str]:
        return {"key": self._key}

    def set_state(self, saved: dict[str, str]) -> None:
        if saved["key"] != self._key:
            self._key = saved["key"]
            self._close_run()

    def write_hparams(self, hparams: Hparams) -> None:
        self._pending_hparams.update(hparams)
        if self._run is not None:
            self._send_pending_hparams()

    def set_outcome(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def close(self) -> None:
        if self._pending_hparams:
            self._ensure_run()
        self._close_run()

    def _ensure_run(self) -> TrackerRun:
        """Returns the run, opening it if need be."""
        if self._run is None:
            self._run = self._open_run()
        self._send_pending_hparams()
        return self._run

    def _close_run(self) -> None:
        run = self._run
        self._run = None
        if run is not None:
            self._finish_run(run, self._outcome)
        self._outcome = "finished"

    def _send_pending_hparams(self) -> None:
        hparams = self._pending_hparams
        self._pending_hparams = {}
        if hparams:
            self._send_hparams(hparams)

    def _drop_logged(self, step: int, scalars: Scalars) -> dict[str, ArrayLike]:
        """Leaves out the scalars that an earlier launch has logged up to this step. The run must be open."""
        return {name: value for name, value in scalars.items() if step > self._last_steps_at_open.get(name, -1)}
