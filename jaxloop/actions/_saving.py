"""Actions that write the state to disk."""

from typing import Any

from jaxloop import checkpoint
from jaxloop._util import _checks, _extras, _paths, _states
from jaxloop.actions._base import Action
from jaxloop.checkpoint import _orbax, _store
from jaxloop.checkpoint._manifest import Packed
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError
from jaxloop.outputs import Outputs
from jaxloop.schedule import Interval
from jaxloop.types import Run, State


class CheckpointAction(Action):
    """Saves the state, for loops that are used alone. `checkpoint.restore` reads it back.

    In an `OuterLoop` whose `CheckpointSpec` has the same directory, this only says when to save, and the
    checkpoints hold all that an exact resume needs.

    Args:
        ckpt_manager: A directory; or an Orbax `CheckpointManager`, which writes the bare state, without checksums,
            and decides what to keep.
        interval: When to save. The last loop of an `OuterLoop` is always saved.
        keep: For a directory, how many of the latest checkpoints to keep; None keeps all.

    Attributes:
        directory: Where the checkpoints go.
    """

    run_at_end = True

    def __init__(self, ckpt_manager: Any, interval: Interval = 1, *, keep: int | None = None) -> None:
        super().__init__(interval)
        self._manager = ckpt_manager if _orbax.is_manager(ckpt_manager) else None
        if self._manager is not None and keep is not None:
            raise ValueError("An Orbax manager decides what to keep. Drop `keep`, or pass a directory.")
        self.directory = _paths.resolve("ckpt_manager", self._manager.directory if self._manager else ckpt_manager)
        self._keep = _checks.optional_integer("keep", keep)
        self._store: _store.Store | None = None
        self._request_save: Any = None

    def on_run_begin(self, run: Run) -> None:
        """Takes the directory, so that a clash shows before any training."""
        if self._manager is None and run.checkpoint_dir == self.directory:
            self._request_save = run.request_save
            return
        if run.checkpoint_dir is None:
            _store.refuse_rollback(self.directory, run.clock.steps)
        self._store = None if self._manager else _store.Store(self.directory, self._keep)
        if run.checkpoint_dir not in (None, self.directory):
            Coordinator().broadcast(
                "superseding checkpoints", lambda: _store.supersede(self.directory, run.clock.steps)
            )
            if self._manager:
                self._manager.reload()

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        if self._request_save:
            self._request_save()
        elif self._manager:
            self._save_with_manager(_step(state, outputs), state)
        elif self._store:
            # The action cannot know whether its loop donates.
            self._store.save(_step(state, outputs), state, donated=True)
        else:
            with _store.Store(self.directory, self._keep) as store:
                store.save(_step(state, outputs), state)

    def flush(self) -> None:
        """Waits for the saves."""
        if self._manager:
            self._manager.wait_until_finished()
        elif self._store:
            self._store.wait()

    def on_run_end(self, run: Run) -> None:
        """Waits for the saves, and frees the directory."""
        store, self._store, self._request_save = self._store, None, None
        if store:
            store.close()

    def _save_with_manager(self, step: int, state: State) -> None:
        assert self._manager is not None
        self._manager.wait_until_finished()
        _store.refuse_rollback(self.directory, step)
        packed = Packed(state)
        if packed.is_flat:
            raise CheckpointError("Orbax alone cannot tell this state's keys apart. Pass a directory, not a manager.")
        if bad := packed.finish():
            _store.refuse_nans(bad, step, strict=False)
        elif step not in checkpoint.steps(self.directory):
            _store.await_started()
            _orbax.save_with(self._manager, step, packed.tree)


class ExportAction(Action):
    """Writes the parameters to `directory/<step>.safetensors`, with `checkpoint.export_weights`.

    Args:
        directory: Where the files go. None is ever deleted.
        interval: When to write. The last loop of an `OuterLoop` is always written.
    """

    run_at_end = True

    def __init__(self, directory: _paths.PathLike, interval: Interval = 1) -> None:
        super().__init__(interval)
        _extras.require("safetensors", "export", "ExportAction")
        self._directory = _paths.resolve("directory", directory)
        _paths.make_directory(self._directory)

    def __call__(self, state: State, outputs: Outputs | None) -> None:
        checkpoint.export_weights(self._directory / f"{_step(state, outputs)}.safetensors", _states.params_of(state))


def _step(state: State, outputs: Outputs | None) -> int:
    step = outputs.step if isinstance(outputs, Outputs) else _states.step_of(state)
    if step is None:
        raise ValueError("The state has no `step` to name its file by. Use this action as a loop's end action.")
    return step
