"""Keeps two writers out of one local directory. The system frees the lock when its process dies."""

import errno
import os
import threading
from typing import IO

from absl import logging
from etils import epath

from jaxloop._storage import _files, _paths, _retry
from jaxloop.errors import CheckpointError

# A POSIX lock, unlike `flock`, does not live on in a loader's forked workers. But it lets its own process in again,
# so the locks of this process are listed here.
_held_paths: set[str] = set()
_held_paths_lock = threading.Lock()


class Lock:
    """Locks `directory` when it is made, or raises. It does nothing in an object store, or without POSIX."""

    def __init__(self, directory: epath.Path) -> None:
        self._file: IO[str] | None = None
        if not _paths.is_local(directory) or os.name != "posix":
            return
        self._lock_file = directory / ".lock"
        self._path = os.path.realpath(self._lock_file)
        with _held_paths_lock:
            if self._path in _held_paths or not self._acquire():
                raise CheckpointError(
                    f"Another run is writing checkpoints to {directory}. Stop it, or use another directory."
                )
            _held_paths.add(self._path)

    def _acquire(self) -> bool:
        """Returns False if another process has the lock."""
        import fcntl  # Windows has none.

        file = _retry.call(self._path, lambda: open(self._path, "a"))  # noqa: SIM115
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.close()
                return False
            logging.warning("%s cannot be locked (%s), so a second run there would go unnoticed.", self._path, error)
        self._file = file
        return True

    def is_in_place(self) -> bool:
        """Whether the file that was locked is still in the directory."""
        return self._file is None or _files.exists(self._lock_file)

    def release(self) -> None:
        if self._file is not None:
            with _held_paths_lock:
                self._file.close()
                self._file = None
                _held_paths.discard(self._path)
