"""Tells a checkpoint that is damaged from one that cannot be read at the moment."""

from collections.abc import Callable
from typing import TypeVar

import jax
from etils import epath

from jaxloop._storage import _files, _retry
from jaxloop.distributed import Coordinator
from jaxloop.errors import CheckpointError, DamagedCheckpointError

_T = TypeVar("_T")

_NOT_ABOUT_THE_FILES = (CheckpointError, MemoryError, ImportError, PermissionError, jax.errors.JaxRuntimeError)


def reading(path: epath.Path, read: Callable[[], _T], shared: bool) -> _T:
    """Runs `read` on the checkpoint at `path`. If `shared`, what one process finds is raised by all.

    Raises:
        DamagedCheckpointError: It failed twice, although storage gives out every file.
        CheckpointError: Storage keeps failing.
    """
    failure = None
    try:
        result = _twice(path, read)
    except _NOT_ABOUT_THE_FILES:
        raise
    except Exception as error:  # Orbax raises even a bare `Exception`.
        failure = error
    own = None if failure is None else (_is_storages_fault(failure), _retry.reason_of(failure))
    findings = [finding for finding in (own, *Coordinator(shared).gather("reading a checkpoint", own)) if finding]
    for is_storages_fault, reason in findings:
        if is_storages_fault:
            advice = "It was left as it is; try again once the storage works"
            raise CheckpointError(f"The checkpoint {path} could not be read: {reason}. {advice}.") from failure
    if findings:
        raise damaged(path, findings[0][1]) from failure
    return result


def damaged(path: epath.Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {reason}.")


def _twice(path: epath.Path, read: Callable[[], _T]) -> _T:
    try:
        return _retry.call(path, read)
    except _NOT_ABOUT_THE_FILES:
        raise
    except Exception as error:
        if _is_storages_fault(error):
            raise
    # Orbax takes a file that it fails to look up for one that is missing. Here, such a failure is raised as it is.
    for name, size in _files.files(path).items():
        if size:
            _files.read(path / name, most_bytes=1)
    return _retry.call(path, read)


def _is_storages_fault(error: Exception) -> bool:
    return _retry.code_of(error) not in (None, *_retry.MISSING)
