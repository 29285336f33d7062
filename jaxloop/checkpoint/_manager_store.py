"""Saves through a user's Orbax `CheckpointManager`."""

from jaxloop.checkpoint import _listing, _orbax
from jaxloop.checkpoint._directory import WritableDirectory
from jaxloop.checkpoint._packed import Packed
from jaxloop.checkpoint._store import Store, refuse_nans
from jaxloop.errors import CheckpointError
from jaxloop.types import State


class ManagerStore(WritableDirectory):
    """Like `Store`, but an Orbax `CheckpointManager` does the writing, and decides what to keep.

    It writes the bare state: no checksums, and no manifest.

    Args:
        manager: An `orbax.checkpoint.CheckpointManager`. It stays yours to close.

    Attributes:
        directory: The manager's directory.
    """

    def __init__(self, manager: _orbax.Manager) -> None:
        if not self.accepts(manager):
            raise TypeError(
                f"`manager` must be an Orbax `CheckpointManager`; got {manager!r}. For a directory, use `Store`."
            )
        super().__init__(manager.directory)
        self._manager = manager

    @staticmethod
    def accepts(value: object) -> bool:
        """Returns whether `value` is an Orbax `CheckpointManager`, without importing Orbax.

        Args:
            value: Anything.
        """
        return _orbax.is_manager(value)

    def save(self, step: int, state: State, metrics: dict[str, float] | None = None) -> None:
        """Starts a save, after waiting for the one before.

        A step that exists is left as it is. A state with NaN parameters is skipped, with a warning.

        Args:
            step: The number of the checkpoint.
            state: Any pytree.
            metrics: For the manager's `best_fn`.
        """
        self.wait()
        self.check_not_behind(step)
        packed = Packed(state)
        if packed.is_flat:
            raise CheckpointError("Orbax alone cannot tell this state's keys apart. Pass a directory, not a manager.")
        findings = packed.finish()
        if findings:
            refuse_nans(findings, step, strict=False)
        elif step not in _listing.list_steps(self.directory):
            Store.wait_until_started()
            _orbax.save_with(self._manager, step, packed.tree, metrics)

    def wait(self) -> None:
        """Returns once the last save is complete."""
        self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the last save. The manager stays open."""
        self.wait()

    def supersede(self, step: int) -> None:
        """Moves all later steps into `superseded/`, and tells the manager. All processes must call this.

        Args:
            step: The step that the run has gone back to.
        """
        super().supersede(step)
        self._manager.reload()
