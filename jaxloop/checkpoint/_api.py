"""Checkpoints without a loop."""

from typing import Any

from jaxloop._util import _checks, _paths, _states
from jaxloop.checkpoint import _reading
from jaxloop.checkpoint._store import Store
from jaxloop.distributed import Coordinator
from jaxloop.types import State


def save(directory: _paths.PathLike, state: State, step: int | None = None) -> None:
    """Writes `state` as a step of `directory`, and returns once the files are whole. Deletes nothing.

    `step` defaults to the state's own. It is an error if the directory holds a later step, or another state at
    this one, or if a parameter is NaN. In a job of several processes, all must call it.
    """
    number: Any = _states.step_of(state if step is None else {"step": step})
    if number is None and step is None:
        raise ValueError("The state has no `step`. Pass `step=`.")
    number = _checks.integer("step", step if number is None else number, minimum=0)
    with Coordinator().guard(), Store(_paths.resolve("directory", directory)) as store:
        store.save(number, state, strict=True)
        store.wait()
        Coordinator().gather("having saved")


def restore(directory: _paths.PathLike, like: State, step: int | str | None = None) -> State:
    """Returns a stored state, with its checksums verified.

    Args:
        directory: A directory of steps, or one checkpoint.
        like: A state, or `ShapeDtypeStruct`s, with the same leaves, shapes and dtypes. It gives the types and the
            shardings. If its `opt_state` is None, as an eval step's is, no optimizer state is read.
        step: A step, "best", or None for the latest.
    """
    return _reading.locate(directory, step).restore(like)


def steps(directory: _paths.PathLike) -> list[int]:
    """Returns the steps in `directory`, sorted; none if it does not exist."""
    return _reading.list_steps(_paths.resolve("directory", directory))
