"""Checkpoints without a loop."""

from jaxloop._state import _states
from jaxloop._storage import _paths
from jaxloop._util import _checks
from jaxloop.checkpoint import _listing, _reading, _retention
from jaxloop.checkpoint._reading import Checkpoint
from jaxloop.checkpoint._store import Store
from jaxloop.distributed import Coordinator
from jaxloop.types import State


def save(directory: _paths.PathLike, state: State, step: int | None = None) -> None:
    """Writes a state as a step of a directory, and returns once the files are complete.

    It deletes nothing, and no run ever deletes that step.
    It is an error if the directory holds a later step, or another state at this one, or if a parameter is NaN.
    In a job of several processes, all must call it.

    Args:
        directory: A directory of steps. It is made if need be.
        state: Any pytree of arrays, numbers and strings.
        step: The number of the checkpoint; by default, the state's own `step`.

    Example:
        >>> import numpy as np
        >>> from jaxloop import checkpoint
        >>> checkpoint.save("saved", {"step": 3, "w": np.ones(2)})
        >>> checkpoint.steps("saved")
        [3]
        >>> checkpoint.restore("saved", like={"step": 0, "w": np.zeros(2)})
        {'step': 3, 'w': array([1., 1.])}
    """
    if step is None:
        step = _states.step_of(state)
        if step is None:
            raise ValueError("The state has no `step`. Pass `step=`.")
    elif _states.counts_steps({"step": step}):  # It may be an array, such as `state.step`.
        step = _states.step_of({"step": step})
    step = _checks.integer("step", step, minimum=0)
    with Coordinator().guard(), Store(directory) as store:
        store.save(step, state, manual=True)
        store.wait()
        # No process may go on to read the directory before process 0 has finished with it.
        Coordinator().gather("having saved")


def restore(
    directory: _paths.PathLike, like: State, step: int | str | None = None, *, item: str | None = None
) -> State:
    """Returns a stored state, with its checksums verified.

    Args:
        directory: A directory of steps, or one checkpoint.
        like: A state, or `ShapeDtypeStruct`s, with the same leaves, shapes and dtypes. It gives the types and the
            shardings. If its `opt_state` is None, as an eval step's is, no optimizer state is read.
        step: A step, "best", or None for the latest.
        item: Of another trainer's Orbax checkpoint, the item to read, such as "state".

    Raises:
        FileNotFoundError: If there is no such step.
        CheckpointError: If it does not fit `like`, or is damaged.
    """
    return Checkpoint.find(directory, step, item=item).restore(like)


def steps(directory: _paths.PathLike) -> list[int]:
    """Returns the saved steps, sorted.

    Args:
        directory: A directory of steps. If it does not exist, the list is empty.
    """
    return _listing.list_steps(_paths.resolve("directory", directory))


def reasons_to_keep(directory: _paths.PathLike) -> dict[int, list[str]]:
    """Says why each step is kept, such as "latest" or "milestone", by the options of the run that saved last.

    A step without a reason is due to be deleted. One that is damaged, or that jaxloop did not write, is left out.

    Args:
        directory: A directory of steps.
    """
    manifests = _reading.readable_manifests(_paths.resolve("directory", directory))
    records = {step: _retention.Record.of(manifest) for step, manifest in manifests.items()}
    return _retention.reasons_to_keep(records, _retention.Policy.stored_in(records))
