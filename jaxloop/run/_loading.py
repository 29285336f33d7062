"""Chooses the checkpoint from which a run goes on, and makes a snapshot of it."""

import dataclasses
from collections.abc import Callable

from absl import logging
from etils import epath

from jaxloop import checkpoint
from jaxloop._state import _states
from jaxloop._storage import _paths
from jaxloop.checkpoint import CheckpointSpec, Restored, Store
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError
from jaxloop.run import _format
from jaxloop.types import Attempt, History, Repair, Snapshot, State

_STAYS_STOPPED = ". That was decided earlier; to train on, use `CheckpointSpec(ignore_stop=True)`"


def steps(directory: epath.Path) -> list[int]:
    """Returns process 0's listing in all processes."""
    return Coordinator().broadcast("listing checkpoints", lambda: checkpoint.steps(directory))


def history(directory: epath.Path) -> History:
    """Returns what process 0 reads, in all processes."""
    saved = Coordinator().broadcast("reading the history", lambda: dataclasses.asdict(History.read(directory)))
    attempts = tuple(Attempt(**each) for each in saved["attempts"])
    return History(attempts, tuple(Repair(**each) for each in saved["rollbacks"]))


def finish_rollback(directory: epath.Path, open_store: Callable[[], Store]) -> None:
    """Moves away the checkpoints that the latest rollback has made void, unless that was done."""
    found = history(directory)
    if found.rollbacks and not found.rollbacks[-1].is_done:
        *earlier, last = found.rollbacks
        store = open_store()
        store.clear_stopped()
        store.supersede(last.step - 1)
        done = dataclasses.replace(found, rollbacks=(*earlier, dataclasses.replace(last, is_done=True)))
        Coordinator().broadcast("finishing a rollback", lambda: done.write(directory))


def newest(directory: epath.Path, like: State, min_step: int, donate: bool, any_notes: bool) -> Restored | None:
    given_step = _states.step_of(like) or 0
    restored = checkpoint.latest_valid(
        directory, like, min_step=min_step, donate=donate and not given_step, any_notes=any_notes
    )
    if restored is not None:
        _check_not_behind(given_step, restored.step, directory)
    return restored


def fork(
    start_from: _paths.PathLike, item: str | None, like: State, min_step: int, donate: bool, any_notes: bool
) -> tuple[str, Restored | None]:
    """Returns the path of another run's step, and what it holds."""
    given_step = _states.step_of(like) or 0
    donate = donate and not given_step
    source, restored = checkpoint.fork_point(start_from, like, donate=donate, any_notes=any_notes, item=item)
    if restored.step < min_step:
        return str(source), None
    _check_not_behind(given_step, restored.step, source)
    for damage in restored.damaged.values():
        logging.warning("%s Step %d is used instead.", damage, restored.step)
    return str(source), restored


def exactly(directory: epath.Path, like: State, step: int, any_notes: bool) -> Restored:
    saved = steps(directory)
    if step not in saved:
        raise CheckpointError(f"{directory} holds no step {step}. Its steps are {saved}.")
    found = checkpoint.Checkpoint(directory / str(step), shared=True)
    return Restored(step, found.restore(like, any_notes=any_notes), found.manifest, {})


def snapshot_of(restored: Restored, spec: CheckpointSpec, is_fork: bool) -> Snapshot:
    """A decision to stop is dropped, or says how to drop it."""
    snapshot = dataclasses.replace(_format.decode(restored), is_fork=is_fork)
    if is_fork and snapshot.position is not None:  # What the other run left out is none of this one's business.
        snapshot = dataclasses.replace(snapshot, position=dataclasses.replace(snapshot.position, passed=0))
    if is_fork or "data" in spec.allow_changes:
        snapshot = snapshot.allowing_other_data()
    if snapshot.progress is None or snapshot.progress["stop"] is None:
        return snapshot
    reason = (snapshot.progress["stop"] or "an action asked").partition(_STAYS_STOPPED)[0]
    stop = None if spec.ignore_stop else reason + _STAYS_STOPPED
    return dataclasses.replace(snapshot, progress={**snapshot.progress, "stop": stop})


def _check_not_behind(given_step: int, restored_step: int, source: epath.Path) -> None:
    if given_step > restored_step:
        raise CheckpointError(
            f"The state is at step {given_step}, but {source} would put it back to step {restored_step}. "
            "Pass a newly initialised state to resume, or use another directory to go on with this one."
        )
