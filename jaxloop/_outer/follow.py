"""Yields the checkpoints of a run in another process as they appear."""

import functools
import time
from collections.abc import Iterator

from absl import logging
from etils import epath

from jaxloop._outer.resume import Restored
from jaxloop._util import _paths
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.checkpoint._reading import Checkpoint, list_steps
from jaxloop.checkpoint._store import STOPPED
from jaxloop.distributed import Coordinator
from jaxloop.errors import DamagedCheckpointError
from jaxloop.types import State


def checkpoints(spec: CheckpointSpec, like: State) -> Iterator[Restored]:
    """Only reads. Ends once the run has, or once `iterate_stop_fn` says so while there is nothing new."""
    directory, last = _paths.resolve("checkpoint_dir", spec.checkpoint_dir), -1
    if not list_steps(directory):
        logging.warning("Waiting for the first checkpoint in %s.", directory)
    while True:
        step, ended = Coordinator().broadcast("following", functools.partial(_look, spec, directory, last))
        if step is None:
            if ended:
                return
            time.sleep(spec.iterate_interval_secs)
            continue
        last = step
        path = directory / str(last)
        try:
            checkpoint = Checkpoint(path, shared=True)
            state = checkpoint.restore(like, for_evaluation=True)
        except DamagedCheckpointError as error:
            logging.warning("%s It is skipped.", error if path.exists() else f"The checkpoint {path} was deleted.")
        else:
            yield Restored(last, state, checkpoint.manifest)


def _look(spec: CheckpointSpec, directory: epath.Path, last: int) -> tuple[int | None, bool]:
    """Returns the next step after `last`, and whether to stop waiting for one."""
    # In this order, a run that ends in between still has its last step listed.
    ended = (directory / STOPPED).exists()
    step = next((step for step in list_steps(directory) if step > last), None)
    return step, step is None and bool(ended or (spec.iterate_stop_fn and spec.iterate_stop_fn()))
