"""What both kinds of store do to a checkpoint directory, apart from saving."""

import jax
from absl import logging

from jaxloop._storage import _files, _paths
from jaxloop._util import _repr
from jaxloop.checkpoint import _listing
from jaxloop.checkpoint._folders import Folders
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError

STOPPED = "STOPPED"


class WritableDirectory:
    """Moves steps out of the way, and marks the end of a run. Only process 0 changes anything."""

    def __init__(self, directory: _paths.PathLike) -> None:
        self.directory = _paths.resolve("directory", directory)
        self._folders = Folders(self.directory)

    def __repr__(self) -> str:
        return _repr.of(self, directory=self.directory)

    def check_not_behind(self, step: int) -> None:
        """Raises `CheckpointError` if the directory holds a later step, which a restart would prefer.

        Args:
            step: The step that is about to be saved.
        """
        later = _listing.list_steps(self.directory, after=step)
        if later:
            raise CheckpointError(
                f"{self.directory} holds step {later[-1]}, so a checkpoint of step {step} would never be resumed. "
                f"Use another directory, or remove the later steps: {later}."
            )

    def quarantine(self, step: int) -> str:
        """Moves a damaged step into `damaged/`, where it is never deleted. All processes must call this.

        Args:
            step: The step to move.

        Returns:
            Its new path.
        """
        return Coordinator().broadcast("setting aside", lambda: str(self._folders.move_aside(step, "damaged")))

    def supersede(self, step: int) -> None:
        """Moves all later steps into `superseded/`, with a warning. All processes must call this.

        Args:
            step: The step that the run has gone back to.
        """
        Coordinator().broadcast("superseding checkpoints", lambda: self._supersede(step))

    def mark_stopped(self, text: str) -> None:
        """Writes the file `STOPPED`, which tells `follow` that no more checkpoints will come.

        Args:
            text: Why the run ended, such as "completed at step 1000". It is written as one line.
        """
        if jax.process_index() == 0:
            line = text.removesuffix("\n") + "\n"
            _files.write(self.directory / STOPPED, line.encode())

    def clear_stopped(self) -> None:
        """Removes the file `STOPPED`, if there is one. Call it when training goes on."""
        if jax.process_index() == 0:
            _files.remove(self.directory / STOPPED)

    @staticmethod
    def read_stopped(directory: _paths.PathLike) -> str | None:
        """Returns the text given to `mark_stopped`, or None if the run has not ended. It only reads.

        Args:
            directory: A directory of steps.
        """
        try:
            return _files.read(_paths.resolve("directory", directory) / STOPPED).decode().strip()
        except FileNotFoundError:
            return None

    def _supersede(self, step: int) -> None:
        steps = _listing.list_steps(self.directory, after=step)
        for later in steps:
            _listing.check_recognised(self.directory / str(later))
        for later in steps:
            new_path = self._folders.move_aside(later, "superseded")
            logging.warning("The run is back at step %d, so step %d was moved to %s.", step, later, new_path)
