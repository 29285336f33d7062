"""Saves the state of a loop that is used alone."""

import numbers
from collections.abc import Callable
from typing import Any

from jaxloop import checkpoint
from jaxloop._adapt import _google
from jaxloop._storage import _paths
from jaxloop._util import _checks, _copies
from jaxloop.actions._base import Action, step_for_file
from jaxloop.checkpoint import ManagerStore, Store
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import Run, State


class CheckpointAction(Action):
    """Saves the state, for loops that are used alone. `checkpoint.restore` reads it back.

    In a run whose `CheckpointSpec` has the same directory, this only says when to save, and the checkpoints hold all
    that an exact resume needs.

    When a run resumes from before the steps in this action's own directory, those move to `superseded/`.

    Args:
        ckpt_manager: A directory; or an Orbax `CheckpointManager`, which writes the bare state, without checksums,
            and decides what to keep. Its `best_fn` gets the summary of the outputs.
        interval: When to save. The last round of a run is always saved.
        keep: For a directory, how many of the latest checkpoints to keep; None keeps all.

    Attributes:
        ckpt_manager: As given.
        directory: Where the checkpoints go.
    """

    keeps_state = False
    run_at_end = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _google.refuse_hooks(cls, "save")

    def __init__(self, ckpt_manager: Any, interval: Interval = 1, *, keep: int | None = None) -> None:
        super().__init__(interval)
        self.ckpt_manager = ckpt_manager
        self._manager = ManagerStore(ckpt_manager) if ManagerStore.accepts(ckpt_manager) else None
        if self._manager is not None and keep is not None:
            raise ValueError("An Orbax manager decides what to keep. Drop `keep`, or pass a directory.")
        self.directory = self._manager.directory if self._manager else _paths.resolve("ckpt_manager", ckpt_manager)
        self._keep = _checks.optional_integer("keep", keep)
        self._store: Store | None = None
        self._request_save: Callable[[], None] | None = None
        self._find_spoilt: Callable[[State], list[str]] | None = None

    __getstate__ = _copies.resetting(_store=None, _request_save=None, _find_spoilt=None)

    def on_run_begin(self, run: Run) -> None:
        """Takes the directory, so that a clash shows before any training."""
        is_runs_directory = run.checkpoint_dir == self.directory
        if is_runs_directory and self._keep is not None:
            raise ValueError(
                f"The `CheckpointSpec` decides what is kept in {self.directory}. Move `keep=` from the action to it."
            )
        self._find_spoilt = run.find_spoilt
        self._request_save = run.declare_saves(self.directory, self._manager is not None)
        if is_runs_directory:
            return
        store = self._manager or Store(self.directory, self._keep)
        try:
            if run.checkpoint_dir is None and run.restored_step is None:
                store.check_not_behind(run.clock.steps)
            else:
                store.supersede(run.clock.steps)
        except BaseException:
            store.close()
            raise
        if isinstance(store, Store):
            self._store = store

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        if self._request_save:
            self._request_save()
        elif self._find_spoilt and (findings := self._find_spoilt(state)):
            checkpoint.refuse_nans(findings, step_for_file(state, outputs), strict=False)
        elif self._manager:
            self._manager.save(step_for_file(state, outputs), state, _scalars(outputs))
        elif self._store:
            # The action cannot know whether its loop donates.
            self._store.save(step_for_file(state, outputs), state, donated=True)
        else:
            with Store(self.directory, self._keep) as store:
                store.save(step_for_file(state, outputs), state)

    def flush(self) -> None:
        """Waits for the saves."""
        store = self._manager or self._store
        if store:
            store.wait()

    def on_run_end(self, run: Run) -> None:
        """Waits for the saves, and frees the directory."""
        store = self._store
        self._store = None
        self._request_save = None
        self._find_spoilt = None
        if store:
            store.close()


def _scalars(outputs: Outputs | None) -> dict[str, float] | None:
    if not isinstance(outputs, Outputs):
        return None
    return {name: float(value) for name, value in outputs.summary().items() if isinstance(value, numbers.Real)}
