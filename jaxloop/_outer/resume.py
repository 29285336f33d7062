"""Finds the checkpoint from which a run goes on."""

import functools
from typing import Any, NamedTuple

from absl import logging
from etils import epath

from jaxloop._util import _states
from jaxloop.checkpoint._manifest import Manifest
from jaxloop.checkpoint._reading import Checkpoint, agreed_steps
from jaxloop.checkpoint._store import quarantine
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError
from jaxloop.types import State


class Restored(NamedTuple):
    step: int
    state: State
    manifest: Manifest | None


def newest_whole(
    directory: epath.Path, like: State, limits: dict[str, Any], may_write: bool, continues: bool
) -> Restored | None:
    """Restores the newest checkpoint that is whole, and sets aside the damaged ones after it."""
    steps, given = agreed_steps(directory), _states.step_of(like) or 0
    if continues and given > max(steps, default=0):
        return None
    damaged = {}
    for step in reversed(steps):
        try:
            checkpoint = Checkpoint(directory / str(step), shared=True)
            state = checkpoint.restore(like)
        except DamagedCheckpointError as error:
            damaged[step] = error
            continue
        _check_order(directory, step, given, limits.get("steps", step))
        # Only now: with none left in place, the next launch would start afresh.
        for bad, damage in damaged.items():
            place = may_write and Coordinator().broadcast(
                "setting aside", functools.partial(quarantine, directory, bad)
            )
            moved = f" It was moved to {place}." if place else ""
            logging.warning("%s%s Step %d is used instead.", damage, moved, step)
        count = _states.step_of(state)
        return Restored(step if count is None else count, state, checkpoint.manifest)
    if damaged:
        raise DamagedCheckpointError(
            f"Every checkpoint in {directory} is damaged. To start afresh, move them away. "
            + " ".join(map(str, damaged.values()))
        )
    return None


def _check_order(directory: epath.Path, step: int, given: int, total: int) -> None:
    if step > total:
        raise CheckpointError(
            f"{directory} holds step {step}, which is past `train_total_steps={total}`. Raise the total; or, to go "
            "back to an earlier step, restore it and train into another directory."
        )
    if given > step:
        raise CheckpointError(
            f"The state is at step {given}, but {directory} would put it back to step {step}. Pass a newly "
            "initialised state to resume, or use another directory to go on with this one."
        )
