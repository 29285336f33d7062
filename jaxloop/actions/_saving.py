"""Actions that write the state to disk."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
from absl import logging

from jaxloop import checkpoint, distributed
from jaxloop._adapt import _google
from jaxloop._state import _eval_weights, _states
from jaxloop._storage import _files, _paths
from jaxloop._util import _checks, _extras, _tree
from jaxloop.actions._base import Action
from jaxloop.checkpoint import ManagerStore, Store
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import PyTree, Run, State


class CheckpointAction(Action):
    """Saves the state, for loops that are used alone. `checkpoint.restore` reads it back.

    In a run whose `CheckpointSpec` has the same directory, this only says when to save, and the checkpoints hold all
    that an exact resume needs.

    Args:
        ckpt_manager: A directory; or an Orbax `CheckpointManager`, which writes the bare state, without checksums,
            and decides what to keep. Its `best_fn` gets the summary of the outputs.
        interval: When to save. The last loop of a run is always saved.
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

    def on_run_begin(self, run: Run) -> None:
        """Takes the directory, so that a clash shows before any training."""
        is_runs_directory = run.checkpoint_dir == self.directory
        if is_runs_directory and self._keep is not None:
            raise ValueError(
                f"The `CheckpointSpec` decides what is kept in {self.directory}. Move `keep=` from the action to it."
            )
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
        elif self._manager:
            self._manager.save(_step(state, outputs), state, _scalars(outputs))
        elif self._store:
            # The action cannot know whether its loop donates.
            self._store.save(_step(state, outputs), state, donated=True)
        else:
            with Store(self.directory, self._keep) as store:
                store.save(_step(state, outputs), state)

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
        if store:
            store.close()


class ExportAction(Action):
    """Writes the parameters to `directory/<step>.safetensors`, with `checkpoint.export_weights`.

    Args:
        directory: Where the files go. None is ever deleted.
        interval: When to write. The last loop of a run is always written.
        select: From the state to the tree to write. By default that is `state.params`, with a warning if those are
            not the whole trained model. For a `LoRA` model, pass its `merge`.
    """

    keeps_state = False
    run_at_end = True

    def __init__(
        self, directory: _paths.PathLike, interval: Interval = 1, *, select: Callable[[State], PyTree] | None = None
    ) -> None:
        super().__init__(interval)
        if not (select is None or callable(select)):
            raise TypeError(f"`select` must be a function of the state, such as `lambda s: s.params`; got {select!r}.")
        self._select = select
        self._has_checked = False
        _extras.require("safetensors", "export", "ExportAction")
        self._directory = _paths.resolve("directory", directory)
        _files.prepare(self._directory)

    def on_run_begin(self, run: Run) -> None:
        """After a rollback, moves the files of later steps to `superseded/`."""
        if run.history().rollbacks and distributed.is_main():
            for name in _files.names(self._directory):
                step = name.removesuffix(".safetensors")
                if step != name and step.isdecimal() and int(step) > run.clock.steps:
                    _files.make_directory(self._directory / "superseded")
                    _files.copy(self._directory / name, self._directory / "superseded" / name)
                    _files.remove(self._directory / name)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        if self._select is None and not self._has_checked:
            self._has_checked = True
            _warn_unless_params_are_whole(state)
        tree = (self._select or _states.params_of)(state)
        checkpoint.export_weights(self._directory / f"{_step(state, outputs)}.safetensors", tree)


def _warn_unless_params_are_whole(state: State) -> None:
    if _tree.has_unnamed_keys(_states.params_of(state)):
        logging.warning(
            "ExportAction writes the base weights under their own names, and the adapters beside them, so the file "
            "would load as the untuned model. For the tuned one, pass `select=model.merge`."
        )
    if _eval_weights.nodes_in(_states.field(state, "opt_state")):
        logging.warning(
            "ExportAction writes the weights that the optimizer trains, which are not those that it evaluates. "
            "Pass `select=step.eval_params`."
        )
    for name in ("batch_stats", "model_state"):
        if any(map(_tree.is_inexact, jax.tree.leaves(_states.field(state, name)))):
            logging.warning(
                "ExportAction writes only the parameters, but the model also needs `%s`. Pass "
                "`select=lambda state: {'params': state.params, %r: state.%s}`.",
                *[name] * 3,
            )


def _scalars(outputs: Outputs | None) -> dict[str, float] | None:
    if not isinstance(outputs, Outputs):
        return None
    return {name: float(value) for name, value in outputs.summary().items() if isinstance(value, numbers.Real)}


def _step(state: State, outputs: Outputs | None) -> int:
    step = outputs.step if isinstance(outputs, Outputs) else _states.step_of(state)
    if step is None:
        raise ValueError("The state has no `step` to name its file by. Use this action as a loop's end action.")
    return step
