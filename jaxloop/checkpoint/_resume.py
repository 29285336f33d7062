"""Finds the checkpoints to go on from: the latest valid one, or each new one as it appears."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from absl import logging
from etils import epath

from jaxloop._state import _states
from jaxloop._storage import _files, _paths
from jaxloop._util import _tree
from jaxloop.checkpoint._directory import STOPPED
from jaxloop.checkpoint._format import Manifest
from jaxloop.checkpoint._listing import (
    agreed_steps,
    folder_of_item,
    hint,
    is_step,
    list_steps,
    numbers,
    step_in_name,
)
from jaxloop.checkpoint._reading import Checkpoint, is_one_checkpoint
from jaxloop.checkpoint._spec import CheckpointSpec
from jaxloop.distributed import Coordinator
from jaxloop.errors import DamagedCheckpointError
from jaxloop.types import State


class Restored(NamedTuple):
    """A checkpoint that has been read and verified.

    Attributes:
        step: Its step.
        state: Its state.
        manifest: What was saved beside the state; None if plain Orbax wrote it.
        damaged: The newer steps that were passed over, newest first, each with its error.
    """

    step: int
    state: State
    manifest: Manifest | None
    damaged: Mapping[int, DamagedCheckpointError]


def latest_valid(
    directory: _paths.PathLike, like: State, *, min_step: int = 0, donate: bool = False, any_notes: bool = False
) -> Restored | None:
    """Restores the newest checkpoint that is not damaged. It only reads. All processes must call it.

    Args:
        directory: A directory of steps. It need not exist.
        like: A state that gives the structure and the shardings, as for `restore`.
        min_step: If the directory has no step as late as this, nothing is read. If it has, but those steps are
            damaged, an earlier one is restored.
        donate: As for `Checkpoint.restore`.
        any_notes: Likewise.

    Returns:
        The checkpoint, or None if there is none. Its `step` is the state's own count, if the state has one.
        Before saving again, move its `damaged` steps away with `Store.quarantine`.

    Raises:
        DamagedCheckpointError: If every checkpoint is damaged.
        CheckpointError: If storage keeps failing. A step that cannot be read is never passed over.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> like = {"w": np.zeros(2)}
        >>> checkpoint.latest_valid("resumable", like) is None
        True
        >>> checkpoint.save("resumable", {"w": np.ones(2)}, step=5)
        >>> restored = checkpoint.latest_valid("resumable", like)
        >>> restored.step, restored.state
        (5, {'w': array([1., 1.])})
    """
    path = _paths.resolve("directory", directory)
    steps = agreed_steps(path)
    if not steps or steps[-1] < min_step:
        return None
    paths = [path / str(step) for step in steps]
    return _first_valid(paths, lambda checkpoint: checkpoint.restore(like, donate=donate, any_notes=any_notes))


def fork_point(
    source: _paths.PathLike, like: State, *, donate: bool = False, any_notes: bool = False, item: str | None = None
) -> tuple[epath.Path, Restored]:
    """Restores the checkpoint that a new run starts from. It only reads. All processes must call it.

    Args:
        source: A step's directory; or a directory of steps, of which the latest that is not damaged is taken.
        like: As for `restore`, but its optimizer may have gained or lost a schedule.
        donate: As for `Checkpoint.restore`.
        any_notes: Likewise.
        item: As for `restore`.

    Returns:
        The step's directory, and what it holds.

    Raises:
        FileNotFoundError: If there is no checkpoint.
    """
    path = _paths.resolve("start_from", source)
    paths = [path / str(step) for step in agreed_steps(path)]
    if not paths and (is_step(path) or (not path.name.isdigit() and is_one_checkpoint(path))):
        paths = [path]
    if not paths:
        near = list_steps(path.parent)
        advice = f" {path.parent} has the steps {_tree.some(map(str, near), 20, ', ')}." if near else hint(path)
        raise FileNotFoundError(f"`start_from` is {path}, which holds no checkpoint.{advice}")
    restored = _first_valid(
        paths, lambda found: found.restore(like, donate=donate, any_notes=any_notes, any_schedule=True), item
    )
    return paths[-1 - len(restored.damaged)], restored


def _first_valid(paths: list[epath.Path], restore: Callable[[Checkpoint], State], item: str | None = None) -> Restored:
    damaged = {}
    for path in reversed(paths):
        step = step_in_name(path)
        try:
            checkpoint = Checkpoint(folder_of_item(path, item), shared=True)
            state = restore(checkpoint)
        except DamagedCheckpointError as error:
            damaged[step] = error
            continue
        own_step = _states.step_of(state)
        return Restored(step if own_step is None else own_step, state, checkpoint.manifest, damaged)
    reasons = " ".join(str(error) for error in damaged.values())
    directory = paths[0].parent
    if len(paths) != len(list_steps(directory)):
        raise DamagedCheckpointError(reasons)
    raise DamagedCheckpointError(
        f"Every checkpoint in {directory} is damaged. To start afresh, move them away. {reasons}"
    )


def follow(spec: CheckpointSpec, like: State) -> Iterator[Restored]:
    """Yields the checkpoints that another run writes, oldest first, as they appear. It only reads.

    No optimizer state is read. A step that is damaged, or deleted before its turn, is skipped. The iteration ends
    when there is no new step, and either the run has ended or `spec.iterate_stop_fn` returns True.

    Args:
        spec: The directory, and how to wait: `iterate_interval_secs` and `iterate_stop_fn`.
        like: A state that gives the structure and the shardings, as for `restore`.

    Yields:
        Each checkpoint. Its `step` is the name of its directory, and its `damaged` is empty.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> for step in (1, 2):
        ...     checkpoint.save("followed", {"w": np.full(2, step)}, step)
        >>> spec = checkpoint.CheckpointSpec("followed", iterate_stop_fn=lambda: True)
        >>> [restored.step for restored in checkpoint.follow(spec, {"w": np.full(2, 0)})]
        [1, 2]
    """
    directory = _paths.resolve("checkpoint_dir", spec.checkpoint_dir)
    if not list_steps(directory):
        logging.warning("Waiting for the first checkpoint in %s.", directory)
    last_step = -1
    while True:
        step, has_ended = Coordinator().broadcast("following", functools.partial(_poll, spec, directory, last_step))
        if has_ended:
            return
        if step is None:
            time.sleep(spec.iterate_interval_secs)
            continue
        last_step = step
        path = directory / str(step)
        try:
            checkpoint = Checkpoint(path, shared=True)
            state = checkpoint.restore(like, for_evaluation=True, any_notes="model" in spec.allow_changes)
        except DamagedCheckpointError as error:
            reason = error if is_step(path) else f"The checkpoint {path} was deleted."
            logging.warning("%s It is skipped.", reason)
        else:
            yield Restored(step, state, checkpoint.manifest, {})


def _poll(spec: CheckpointSpec, directory: epath.Path, last_step: int) -> tuple[int | None, bool]:
    """Returns the next step after `last_step`, if there is one, and whether to stop waiting for one."""
    # Read before the listing, so that a run that ends in between still has its last step listed.
    is_stopped = _files.exists(directory / STOPPED)
    for step in numbers(directory):
        if step > last_step and is_step(directory / str(step)):
            return step, False
    if is_stopped or spec.iterate_stop_fn is None:
        return None, is_stopped
    return None, bool(spec.iterate_stop_fn())
