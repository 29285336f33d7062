"""Yields the checkpoints of a run in another process as they appear."""

import time
from collections.abc import Iterator

from absl import logging

from jaxloop import _paths
from jaxloop._outer.resume import Restored
from jaxloop.checkpoint import CheckpointSpec
from jaxloop.checkpoint._reading import Checkpoint, list_steps
from jaxloop.checkpoint._store import STOPPED
from jaxloop.errors import DamagedCheckpointError
from jaxloop.types import State


def checkpoints(spec: CheckpointSpec, like: State) -> Iterator[Restored]:
    """Only reads. Ends once the run has, or once `iterate_stop_fn` says so while there is nothing new."""
    directory, last = _paths.resolve("checkpoint_dir", spec.checkpoint_dir), -1
    if not list_steps(directory):
        logging.warning("Waiting for the first checkpoint in %s.", directory)
    while True:
        # In this order, a run that ends in between still has its last step listed.
        ended = (directory / STOPPED).exists()
        last_before, last = last, next((step for step in list_steps(directory) if step > last), last)
        if last == last_before:
            if ended or (spec.iterate_stop_fn and spec.iterate_stop_fn()):
                return
            time.sleep(spec.iterate_interval_secs)
            continue
        path = directory / str(last)
        try:
            checkpoint = Checkpoint(path)
            state = checkpoint.restore(like, for_evaluation=True)
        except DamagedCheckpointError as error:
            logging.warning("%s It is skipped.", error if path.exists() else f"The checkpoint {path} was deleted.")
        else:
            yield Restored(last, state, checkpoint.manifest)
