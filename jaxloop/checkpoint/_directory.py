"""What both kinds of store do to a checkpoint directory, apart from saving."""

import functools
import itertools

import jax
from absl import logging
from etils import epath

from jaxloop._util import _paths
from jaxloop.checkpoint import _listing
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError

STOPPED = "STOPPED"


class WritableDirectory:
    """Moves steps out of the way, and marks the end of a run. Only process 0 changes anything."""

    def __init__(self, directory: _paths.PathLike) -> None:
        self.directory = _paths.resolve("directory", directory)

    def check_not_behind(self, step: int) -> None:
        """Raises `CheckpointError` if the directory holds a later step, which a restart would prefer.

        Args:
            step: The step that is about to be saved.
        """
        check_not_behind(self.directory, step)

    def quarantine(self, step: int) -> str:
        """Moves a damaged step into `damaged/`, where it is never deleted. All processes must call this.

        Args:
            step: The step to move.

        Returns:
            Its new path.
        """
        return Coordinator().broadcast("setting aside", functools.partial(move_aside, self.directory, step, "damaged"))

    def supersede(self, step: int) -> None:
        """Moves all later steps into `superseded/`, with a warning. All processes must call this.

        Args:
            step: The step that the run has gone back to.
        """
        Coordinator().broadcast("superseding checkpoints", functools.partial(supersede, self.directory, step))

    def mark_stopped(self, text: str) -> None:
        """Writes the file `STOPPED`, which tells `follow` that no more checkpoints will come.

        Args:
            text: Why the run ended, such as "completed at step 1000". It is written as one line.
        """
        if jax.process_index() == 0:
            line = text.removesuffix("\n") + "\n"
            _paths.write_atomic(self.directory / STOPPED, line.encode())

    def clear_stopped(self) -> None:
        """Removes the file `STOPPED`, if there is one. Call it when training goes on."""
        if jax.process_index() == 0:
            (self.directory / STOPPED).unlink(missing_ok=True)

    @staticmethod
    def read_stopped(directory: _paths.PathLike) -> str | None:
        """Returns the text given to `mark_stopped`, or None if the run has not ended. It only reads.

        Args:
            directory: A directory of steps.
        """
        try:
            return (_paths.resolve("directory", directory) / STOPPED).read_text().strip()
        except FileNotFoundError:
            return None


def check_not_behind(directory: epath.Path, step: int) -> None:
    later = [found for found in _listing.list_steps(directory) if found > step]
    if later:
        raise CheckpointError(
            f"{directory} holds step {later[-1]}, so a checkpoint of step {step} would never be resumed. "
            f"Use another directory, or remove the later steps: {later}."
        )


def move_aside(directory: epath.Path, step: int, folder: str = "damaged") -> str:
    """Moves a step into a subdirectory, under a name that is free there. Returns the new path."""
    target = directory / folder / str(step)
    suffixes = itertools.count(1)
    while target.exists():
        target = directory / folder / f"{step}.{next(suffixes)}"
    target.parent.mkdir(exist_ok=True)
    (directory / str(step)).rename(target)
    return str(target)


def supersede(directory: epath.Path, step: int) -> None:
    for later in _listing.list_steps(directory):
        if later > step:
            new_path = move_aside(directory, later, "superseded")
            logging.warning("The run is back at step %d, so step %d was moved to %s.", step, later, new_path)
